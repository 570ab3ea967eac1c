"""Importing this registers the operations with PyTorch. `torch.compile` runs an import, where it would trace a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rutile.bundle import cache
from rutile.frameworks import pytorch, torch_traces
from rutile.ops.definitions import DEFINITIONS, Definition

_PACKAGE = Path(__file__).parent.parent
_VERSION = cache.digest(
    [cache.file_hash(path) for folder in ("ops", "frameworks") for path in sorted(_PACKAGE.glob(f"{folder}/**/*.py"))]
)
"""Changes with any code that the backward passes run."""


def _register(definition: Definition) -> Any:
    operator = pytorch.describe(definition.load_kernel(), outputs=definition.outputs, specialize=definition.generics)
    operator.instantiate = definition.instantiate
    return pytorch.register(operator, definition.backward, version=_VERSION, prelude=definition.prelude)


OPERATORS = [_register(each) for each in DEFINITIONS]


def call(number: int, directly: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Calls an operation's operator. While a replay is being made, it only adds the call to that."""
    if not torch.compiler.is_compiling() and (trace := torch_traces.current()):
        return trace.add_call(directly, inputs, OPERATORS[number])
    return OPERATORS[number](*inputs)


WIDENED_BY_AUTOCAST = {
    (operation, device): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{theirs}", f"Autocast{device.upper()}")
    for operation, theirs in (("softmax", "softmax.int"), ("rms_norm", "rms_norm"), ("layer_norm", "layer_norm"))
    for device in ("cpu", "cuda")
}
"""Says whether PyTorch's own operation gives `float32` under autocast. That varies by device and version."""
