"""`rutile build`."""

from __future__ import annotations

import sys
from pathlib import Path

from rutile.bundle import archive
from rutile.bundle.model import Options
from rutile.errors import SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source, every_variant


def build(path: Path, output: Path | None, targets: list[str], instances: list[str], options: Options) -> None:
    wanted, source = every_variant(targets), open_source(path)
    if not isinstance(source, Source):
        raise SetupError(f"{path} is a bundle already; give the Rust source")
    name = Path(source.name).stem + ".rutile"
    output = output / name if output and output.is_dir() else output or Path(name)
    if output.suffix in (".rs", ".toml") or (output.exists() and output.samefile(path)):
        raise SetupError(f"the bundle would take the place of the source file {output}; give another name after -o")
    bundle = Cached(source, options).export(instances, wanted)
    for generic in bundle.generics:
        if not any(kernel.startswith(f"{generic}<") for kernel in bundle.kernels):
            print(f"warning: `{generic}` is generic, and no --instance names it, so it is left out", file=sys.stderr)
    if not bundle.kernels:
        raise SetupError(f"{path} has no kernel to build")
    data = archive.to_bytes(bundle)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        archive.write_atomically(output, data)
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
    print(f"{output}: {', '.join(bundle.kernels)} for {', '.join(dict(wanted))} ({len(data) / 1e3:.0f} kB)")
