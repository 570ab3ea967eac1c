"""Compiles what a unit adds to an executable's kernels, and gathers those of all its crates for the link."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from rutile import settings
from rutile.bundle import archive, cache, program
from rutile.bundle.model import Bundle, scheduler_name
from rutile.cargo import cross, project
from rutile.cargo.units import Unit
from rutile.compiler.rustc.support import Support
from rutile.errors import SetupError
from rutile.loading import trust

_LISTING = "// Rutile's kernels for the package {} follow, each a module of its own.\n"
"""By this line, `load_module_from_file` knows to use the embedded kernels."""


def prepare(unit: Unit) -> list[str]:
    """Compiles a unit's kernels, and gives the flags that the host's run of rustc needs to link them."""
    os.environ["RUTILE_RUSTC"] = unit.rustc
    support = _support(unit)
    linker = cross.linker(unit)
    unit.file("json").parent.mkdir(parents=True, exist_ok=True)

    if unit.our_crates or any(each.has_generics for each in unit.below.values()):
        from rutile.cargo.kernels import compile_crate

        compiled = compile_crate(unit, support)
        # `#[cutile::module]` keeps this, so that the program can have further instances compiled.
        os.environ["RUTILE_BUILD"] = "\n".join([sys.executable, compiled.sources, str(unit.file("json"))])
        if settings.stage() and unit.is_primary:
            from rutile.cargo import prebuilt

            scheduler = _scheduler(support, linker).blobs[scheduler_name()]
            prebuilt.leave_record(Path(settings.stage()), unit, compiled, scheduler, support.processor)
        if compiled.bundle.kernels or unit.has_generics:
            unit.file("program").write_bytes(program.to_bytes(unit.package, compiled.bundle, compiled.keys))
            unit.file("ptx").write_bytes(_listing(compiled.bundle))

    sources = [each for each in (*unit.below.values(), unit) if each.file("program").exists()]
    if settings.listing() and sources and not unit.is_test and unit.is_primary:
        _leave_listing(unit, sources)
    if all(each.name != "cuda_core" for each in unit.below.values()) or not (unit.is_linked or unit in sources):
        return []
    flags, scheduler = [], program.to_bytes("", _scheduler(support, linker))
    if unit in sources and unit.kinds & {"lib", "rlib"}:  # For the links that the wrapper does not see: rustdoc's.
        library = unit.file("a").with_name(f"lib{unit.stem}.a")
        library.write_bytes(program.as_library([unit.file("program").read_bytes(), scheduler], support.processor))
        flags += [f"-Lnative={library.parent}", f"-lstatic:+bundle,+whole-archive={unit.stem}"]
    if unit.is_linked:
        programs = [each.file("program").read_bytes() for each in sources]
        if unit not in sources:  # So that `load_named` knows the package.
            programs.append(program.to_bytes(unit.package, Bundle()))
        unit.file("o").write_bytes(program.as_object([*dict.fromkeys(programs), scheduler], support.processor))
        flags.append(f"-Clink-arg={unit.file('o')}")
    return flags


def _support(unit: Unit) -> Support:
    """Prepares the toolchain for a unit's target, and makes sure that its copy of our crates is of this version."""
    for each in unit.our_crates:
        project.require_current(each.package_folder.parent)
    rust, target = trust.trusted(), unit.value("--target")
    if target not in ("", rust.host) and not re.fullmatch(r"(x86_64|aarch64)-\w+-linux-gnu", target):
        raise SetupError(
            f"Rutile cannot compile kernels for {target}: its hosts are x86_64-unknown-linux-gnu and "
            "aarch64-unknown-linux-gnu"
        )
    return Support.of(rust, target)


def _scheduler(support: Support, linker: str) -> Bundle:
    key = cache.scheduler_key() if support.is_native else cache.digest(cache.scheduler_key(), support.target, linker)
    with cache.locked(key):
        if (bundle := cache.read(key)) is None:
            cache.write(key, bundle := Bundle(blobs={scheduler_name(): support.build_scheduler(linker=linker)}))
    return bundle


def _listing(bundle: Bundle) -> bytes:
    """Joins each kernel's general PTX, for the newest of its targets."""
    names = (name.split("/") for name, code in bundle.code.items() if not code.refusal)
    newest = {symbol: target for target, variant, symbol in names if target.startswith("sm_") and variant == "general"}
    return b"".join(bundle.blobs[f"{target}/general/{symbol}"] for symbol, target in newest.items())


def _leave_listing(unit: Unit, sources: list[Unit]) -> None:
    path = unit.package_folder / f"{unit.name}.ptx"
    start = _LISTING.format(unit.package).encode()
    text = start + b"".join(each.file("ptx").read_bytes() for each in sources)
    if path.exists() and not is_listing(path):
        raise SetupError(f"{path} is not Rutile's, and the listing of the kernels would replace it; move it away")
    if not path.exists() or path.read_bytes() != text:  # A build script runs again when its package has been written.
        archive.write_atomically(path, text)


def is_listing(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_LISTING.partition("{")[0].encode())
