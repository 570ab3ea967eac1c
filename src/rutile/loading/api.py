"""`rutile.load` and `rutile.compile`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rutile import settings
from rutile.bundle import cache
from rutile.bundle.model import Options
from rutile.errors import CompileError, SetupError
from rutile.loading.built import Built
from rutile.loading.cached import Cached, Source
from rutile.runtime.arguments import devices
from rutile.runtime.launch.module import Module


def load(
    source: str | os.PathLike[str],
    *,
    device: str | None = None,
    check: bool | None = None,
    fuse: bool | None = None,
    fast_math: bool | None = None,
    features: str | Iterable[str] = (),
) -> Module:
    """Loads the kernels of a Rust file, a Cargo library's folder, or a built bundle.

    `device` is "cpu", "cuda", "cuda:N", "vulkan" or "vulkan:N"; without it, a kernel runs where its arrays are.
    `fuse` (on by default) makes `a * b + c` round once. `fast_math` (off by default) allows approximate functions and
    reordered sums. `check` runs kernels on the CPU device under the checker, which raises `CheckError` for races and
    other faults. `features` turns on features of a Cargo library, beside its default ones.
    """
    if not isinstance(source, str | os.PathLike):
        raise SetupError(f"rutile.load takes the path of a Rust file, a crate or a bundle, not {type(source).__name__}")
    _require_switches(check=check, fuse=fuse, fast_math=fast_math)
    pinned = devices.own_pin(device, check)
    found = open_source(Path(os.fsdecode(source)))
    names = _feature_names(features)
    if names and not (isinstance(found, Source) and found.path and found.path.is_dir()):
        raise SetupError(f"`features` is for a Cargo library's folder, and {source} is not one")
    if isinstance(found, Source):
        is_ours = bool(found.path and found.path.is_relative_to(cache.PACKAGE.resolve()))  # As `rutile.ops` is.
        options = _options(Options(debug=settings.debug() and not is_ours, features=names), fuse, fast_math)
        return Module(Cached(found, options), pinned, check)
    if _options(found.bundle.options, fuse, fast_math) != found.bundle.options:
        raise SetupError(
            f"{source} was built with {found.bundle.options}, and loading cannot change that; build it again"
        )
    return Module(found, pinned, check)


def compile(
    text: str,
    *,
    device: str | None = None,
    check: bool | None = None,
    fuse: bool | None = None,
    fast_math: bool | None = None,
) -> Module:
    """Loads the kernels of Rust source in a string. `load` describes the options."""
    if not isinstance(text, str):
        raise CompileError(
            f"rutile.compile takes Rust source as a string, not {type(text).__name__}; rutile.load takes a path"
        )
    _require_switches(check=check, fuse=fuse, fast_math=fast_math)
    pinned = devices.own_pin(device, check)
    options = _options(Options(debug=settings.debug()), fuse, fast_math)
    return Module(Cached(Source(None, text.encode(errors="surrogatepass")), options), pinned, check)


def open_source(path: Path) -> Source | Built:
    """Reads a Rust file, a crate's manifest or a bundle."""
    path = Path(os.path.expanduser(path))
    path = path.parent if path.name == "Cargo.toml" else path
    try:
        is_crate = path.is_dir()
        if path.is_char_device() or path.is_block_device():
            raise SetupError(f"cannot read {path}: it is a device, and not a file")
        content = (path / "Cargo.toml" if is_crate else path).read_bytes()
    except OSError as error:
        hint = "; rutile.compile takes source text" if re.search(r"#\[(kernel|cutile)", str(path)) else ""
        raise SetupError(f"cannot read {error.filename or path}: {error.strerror}{hint}") from None
    except ValueError as error:
        raise SetupError(f"cannot read {str(path)!r}: {error}") from None
    if not is_crate and (path.suffix == ".rutile" or content.startswith(b"PK\x03\x04")):
        return Built(path, content)
    if path.is_fifo():
        raise SetupError(f"{path} is a pipe, and rustc needs a file; save the source as one")
    path = path.resolve() if is_crate else path.parent.resolve() / path.name
    if re.search("[\n\ud800-\udfff]", str(path)):
        raise SetupError(f"rustc cannot take a path that has a line break or is not UTF-8: {str(path)!r}")
    if b"\n" not in content.rstrip() and re.search(rb"//[^\r]*\r\s*\S", content):
        raise CompileError(
            f"the lines of {path} end in a carriage return alone, so to rustc its first comment would hide all that "
            "follows; save it with LF or CRLF"
        )
    return Source(path, content)


def _feature_names(features: str | Iterable[str]) -> tuple[str, ...]:
    """Reads features as Cargo does, with commas or spaces between them."""
    given = list(features) if isinstance(features, Iterable) and not isinstance(features, str) else [features]
    if not all(isinstance(each, str) for each in given):
        raise SetupError(f"`features` is a list of names, not {features!r}")
    return tuple(sorted(set(" ".join(given).replace(",", " ").split())))


def _require_switches(**switches: object) -> None:
    """Refuses text, since "false" and "0" would count as true."""
    for name, value in switches.items():
        if isinstance(value, str | bytes):
            raise SetupError(f"`{name}` is True or False, not {value!r}")


def _options(base: Options, fuse: bool | None, fast_math: bool | None) -> Options:
    """Applies the switches that were given to some options."""
    return dataclasses.replace(
        base,
        fuse=base.fuse if fuse is None else bool(fuse),
        fast_math=base.fast_math if fast_math is None else bool(fast_math),
    )
