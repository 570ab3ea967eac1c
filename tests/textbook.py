"""The textbook's kernels, and their broken twins from kernels/textbook_twins.toml."""

import re
import tomllib

import numpy as np

import rutile
from rutile.bench import textbook
from support import KERNELS

CASES = {make.__name__: make(small) for make, (small, _) in textbook.SIZES.items()}
TWINS = tomllib.loads((KERNELS / "textbook_twins.toml").read_text())


def twins_source(unsafe=False):
    """All twins in one file. As `unsafe fn`s they compile, and `launch` runs each with the case of its original."""
    originals, text = textbook.kernel_sources(), textbook.SOURCE.read_text()
    for original in originals.values():
        text = text.replace(original, "")
    text = re.sub(r"^///.*\n", "", text, flags=re.MULTILINE)
    for name, twin in TWINS.items():
        kernel = originals[twin["of"]].replace(f"pub fn {twin['of']}", f"pub {'unsafe ' * unsafe}fn {name}")
        for old, new in twin["edits"]:
            assert kernel.count(old) == 1, (name, old)
            kernel = kernel.replace(old, new)
        text += kernel
    return text


def launch(kernel, case, device=None):
    """Gives the output."""
    arguments = [rutile.to_device(a, device) if isinstance(a, np.ndarray) else a for a in case.arguments]
    kernel[case.grid, case.block](*arguments)
    return arguments[-1].numpy()
