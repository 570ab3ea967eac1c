"""`rutile build`."""

from __future__ import annotations

import sys
from pathlib import Path

from rutile.bundle import archive
from rutile.bundle.model import Bundle, Options
from rutile.errors import SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source, every_variant

FORMS = ("bundle", "ptx", "cubin", "header")


def build(path: Path, output: Path | None, targets: list[str], instances: list[str], options: Options) -> None:
    source = _source(path)
    name = Path(source.name).stem + ".rutile"
    output = output / name if output and output.is_dir() else output or Path(name)
    if output.suffix in (".rs", ".toml") or (output.exists() and output.samefile(path)):
        raise SetupError(f"the bundle would take the place of the source file {output}; give another name after -o")
    bundle = _export(source, targets, instances, options)
    if not bundle.kernels:
        raise SetupError(f"{path} has no kernel to build")
    _write(output, data := archive.to_bytes(bundle))
    built = ", ".join(dict(every_variant(targets)))
    print(f"{output}: {', '.join(bundle.kernels)} for {built} ({len(data) / 1e3:.0f} kB)")


def build_files(
    path: Path,
    folder: Path,
    targets: list[str],
    instances: list[str],
    options: Options,
    forms: list[str],
    exports: list[str],
) -> None:
    """Writes each of `forms`, and the PTX of the device functions that `exports` names."""
    from rutile.cpp import files

    if unknown := set(forms) - set(FORMS):
        raise SetupError(f"--emit takes {', '.join(FORMS)}, and not {min(unknown)!r}")
    source, gpus = _source(path), [target for target in targets if target.startswith("sm_")]
    if not gpus:
        raise SetupError("PTX, cubins and headers are for GPUs; name one with --arch, such as sm_90")
    stem = Path(source.name).stem
    bundle = _export(source, targets if "bundle" in forms else gpus, instances, options)
    if not bundle.kernels and not exports:
        raise SetupError(f"{path} has no kernel to build; --export names a `#[device]` function")
    functions = files.compile_functions(source, exports, gpus, options) if exports else None
    made, left_out = files.make(stem, bundle, functions, forms)
    for name, reason in left_out.items():
        print(f"warning: `{name}` is left out of the header: {reason}", file=sys.stderr)
    made |= {f"{stem}.rutile": archive.to_bytes(bundle)} if "bundle" in forms else {}
    for name, data in made.items():
        _write(folder / name, data)
        print(folder / name)


def _source(path: Path) -> Source:
    if not isinstance(source := open_source(path), Source):
        raise SetupError(f"{path} is a bundle already; give the Rust source")
    return source


def _export(source: Source, targets: list[str], instances: list[str], options: Options) -> Bundle:
    wanted = every_variant(targets)
    bundle = Cached(source, options).export(instances, wanted)
    for generic in bundle.generics:
        if not any(kernel.startswith(f"{generic}<") for kernel in bundle.kernels):
            print(f"warning: `{generic}` is generic, and no --instance names it, so it is left out", file=sys.stderr)
    return bundle


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write_atomically(path, data)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
