"""The folder in which a package carries its kernels. `crates/macros/src/prebuilt.rs` reads its index.

`cargo rutile prebuild` has Cargo build the package once for each processor and set of features. In each build the
wrapper leaves a `Record` of each crate in a temporary folder, and `write` then gathers them.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rutile.bundle import program
from rutile.bundle.model import Kernel
from rutile.cargo import instances
from rutile.cargo.kernels import Compiled
from rutile.cargo.project import PREBUILT
from rutile.cargo.units import Unit
from rutile.compiler.driver.embedded import Declaration
from rutile.compiler.rustc import invoke
from rutile.compiler.rustc.packages import PACKAGES
from rutile.errors import CompileError, SetupError
from rutile.version import __version__

FORMAT = 1
_HEADING = "# Written by `cargo rutile prebuild`"
_TILE_PREFIX = "__rutile_tile_"


@dataclass
class Record:
    """One build of one crate."""

    crate: str
    """`lib` or `bin`, and its name."""
    root: str
    """Its first source file."""
    processor: str
    features: list[str]
    program: str
    scheduler: str
    """The names of two files, which are the digests of their contents."""
    sources: dict[str, str]
    """The checksum of each file that it was made from, by its path from the package."""
    dependency_sources: dict[str, str]
    """The same, for the local crates that its kernels reach. A published package leaves those behind."""
    kernels: list[tuple[str, str, str]]
    """For each instance: the kernel's identity, the generic arguments, and its name without its module."""
    matched: list[str]
    """The paths in the manifest's `instances` that name a kernel of this crate."""


def leave_record(folder: Path, unit: Unit, compiled: Compiled, scheduler: bytes, processor: str) -> None:
    """Saves a crate's own kernels. The instances that it launches of other crates' kernels are theirs to carry."""
    identities = {each.identity for each in compiled.declared}
    own = [each for each in compiled.wanted if each.identity in identities]
    for foreign in (each for each in compiled.wanted if each.identity not in identities):
        _require_carried(unit, foreign)
    listed = instances.listed(unit)
    for entry in compiled.declared:
        if entry.is_tile and not any(each.identity == entry.identity for each in own):
            raise _refusal(entry, "is generic, and no instance of it is listed", _listing_cure(entry))
    if not own:
        return
    described = [_describe(unit, each, any(one.is_instance(unit.name, each) for one in listed)) for each in own]
    kernels = {each.name: compiled.bundle.kernels[each.name] for each in own}
    for each in own:
        _require_fixed_layouts(each, kernels[each.name])
    content = program.to_bytes(unit.package, dataclasses.replace(compiled.bundle, kernels=kernels))
    record = Record(
        crate=f"{'bin' if 'bin' in unit.kinds else 'lib'} {unit.name}",
        root=os.path.join(unit.folder, unit.value("")),
        processor=processor,
        features=sorted(re.findall(r'feature="(.*)"', "\n".join(unit.values("--cfg")))),
        program=_save(folder, content),
        scheduler=_save(folder, scheduler),
        sources=_checksums(unit, [*(Path(unit.folder, name) for name in unit.device_files), *_script_inputs(unit)]),
        dependency_sources=_checksums(unit, _dependency_files(unit)),
        kernels=list(dict.fromkeys(described)),
        matched=[each.path for each in listed if any(each.names(unit.name, entry) for entry in compiled.declared)],
    )
    (folder / f"{unit.stem}.json").write_text(json.dumps(dataclasses.asdict(record)))


def _save(folder: Path, content: bytes) -> str:
    name = hashlib.sha256(content).hexdigest()[:16]
    (folder / f"{name}.bin").write_bytes(content)
    return name


def _refusal(kernel: Declaration, problem: str, cure: str) -> CompileError:
    return CompileError(
        f"error: `{kernel.name}` cannot be prebuilt: it {problem}\n --> {kernel.location}\n  = help: {cure}"
    )


def _listing_cure(kernel: Declaration) -> str:
    example = f"{kernel.path}<{', '.join(kernel.generics)}>"
    return f'list it as `instances = ["{example}"]` under `[package.metadata.rutile]`, as it would be written beside it'


def _identity(kernel: Declaration) -> str:
    """Tells a kernel from its crate's others, wherever the package has been unpacked."""
    function, _, place = kernel.identity.partition("@")
    return f"{function.removeprefix('r#').removeprefix(_TILE_PREFIX)}@{place.rpartition('/')[2]}"


def _require_no_closure(kernel: Declaration) -> None:
    """Refuses a closure. Another build has no name for its type, and may lay out what it captures differently."""
    if re.search(r"\{closure|\bfn\(", kernel.instance):
        cure = "write a kernel with no generics that calls this one with the closure, and launch that"
        raise _refusal(kernel, "takes a closure, whose type has no name in another build", cure)


def _require_carried(unit: Unit, kernel: Declaration) -> None:
    """Refuses a launch of another crate's kernel, unless that crate has it prebuilt.

    Only that crate's launcher can find the code, and the last build of `prebuild` shows whether it has the instance.
    """
    owner = next((each for each in unit.below.values() if each.name == kernel.crate), unit)
    if owner.package in PACKAGES:
        cure = "write the kernel in this crate, or leave the package to users who build with `cargo rutile`"
        raise _refusal(kernel, f"is a kernel of `{owner.package}`, which is always compiled from its source", cure)
    _require_no_closure(kernel)
    index = owner.package_folder / PREBUILT / "index"
    if owner.package != unit.package and not (index.is_file() and f"\t{_identity(kernel)}\t" in index.read_text()):
        cure = (
            f"list the instance under `[package.metadata.rutile]` in `{owner.package}` and run `cargo rutile prebuild` "
            "there, or else launch a kernel of this crate's that calls it"
        )
        raise _refusal(kernel, f"is a kernel of `{owner.package}`, which does not carry it", cure)


def _describe(unit: Unit, kernel: Declaration, is_listed: bool) -> tuple[str, str, str]:
    """Names an instance in a way that another build of the same source can follow."""
    identity, name = _identity(kernel), kernel.path.rpartition("::")[2]
    if "#" in name:
        raise _refusal(kernel, "has the same path as another kernel", "give them different names")
    # `#[kernel(f32)]` makes a plain kernel, whose name ends in the argument.
    arguments = kernel.instance or name.removeprefix(identity.partition("@")[0]).removeprefix("_")
    if kernel.instance and not is_listed:  # Host code launches it, and debug information has spelt its arguments.
        _require_no_closure(kernel)
        if set(re.findall(r"(?<![:\w])(\w+)::", arguments)) - {unit.name}:
            raise _refusal(kernel, "takes another crate's type, whose public path is not known", _listing_cure(kernel))
        arguments = re.sub(rf"(?<![:\w]){unit.name}::", "crate::", arguments)
    return identity, arguments, name + kernel.name.removeprefix(kernel.path)


def _require_fixed_layouts(declaration: Declaration, kernel: Kernel) -> None:
    """Refuses a struct whose fields rustc has reordered, since the user's rustc may choose another order."""
    for parameter in kernel.parameters:
        for part in parameter.layout.parts():
            offsets = [field.offset for field in part.fields if field.layout.size]
            if part.kind == "struct" and offsets != sorted(offsets):
                problem = f"takes `{part.name}` in `{parameter.name}`, which another rustc may lay out differently"
                raise _refusal(declaration, problem, "use a struct with `#[repr(C)]`")


def _script_inputs(unit: Unit) -> Iterator[Path]:
    """Yields a crate's build script, and the package's files that it names with `rerun-if-changed`.

    They stand for what it generates, which may differ from one build to the next in ways that change no kernel.
    """
    package = unit.package_folder
    if "OUT_DIR" not in unit.variables:
        return
    yield package / "build.rs"
    output = Path(unit.variables["OUT_DIR"]).with_name("output")
    said = output.read_text(errors="replace") if output.is_file() else ""
    for name in re.findall(r"^cargo::?rerun-if-changed=(.*)$", said, re.MULTILINE):
        path = Path(os.path.normpath(package / name))
        if package in path.parents:
            files = (path, *path.rglob("*"))
            yield from (file for file in files if not any(part[0] == "." for part in file.relative_to(package).parts))


def _dependency_files(unit: Unit) -> Iterator[Path]:
    for each in unit.below.values():
        is_local = not each.values("--cap-lints")  # Cargo caps the lints of a package that the user cannot edit.
        if each.name in unit.reached and each.package not in PACKAGES and is_local:
            yield from invoke.read_dependencies(each.out / f"{each.stem}.d", Path(each.folder))[0]
            yield from _script_inputs(each)


def _checksums(unit: Unit, files: Iterable[Path]) -> dict[str, str]:
    return {
        os.path.relpath(file, unit.package_folder): _checksum(file)
        for file in sorted(Path(os.path.normpath(file)) for file in files)
        # Cargo rewrites its own files, and each build makes its own outputs.
        if file.name not in ("Cargo.toml", "Cargo.lock") and not file.is_relative_to(unit.out.parent) and file.is_file()
    }


def _checksum(file: Path) -> str:
    """Gives FNV-1a of 64 bits, which a macro with no dependencies can compute too."""
    content = file.read_bytes()
    if file.suffix in (".rs", ".md"):  # Git may convert the ends of lines, which mean nothing in code and its docs.
        content = content.replace(b"\r\n", b"\n")
    total = functools.reduce(lambda old, byte: (old ^ byte) * 0x100_0000_01B3 % 2**64, content, 0xCBF2_9CE4_8422_2325)
    return f"{total:016x}"


def needed_files(package: Path) -> list[str]:
    """Lists what a published copy of a prebuilt package must have."""
    lines = (line.split("\t") for line in (package / PREBUILT / "index").read_text(encoding="utf-8").splitlines())
    carried = [package / PREBUILT / "index", *sorted((package / PREBUILT).glob("*.bin"))]
    return [os.path.relpath(file, package) for file in carried] + [each[1] for each in lines if each[0] == "source"]


def read_records(folder: Path) -> list[Record]:
    records = (Record(**json.loads(path.read_text())) for path in folder.glob("*.json"))
    return sorted(records, key=lambda record: (record.crate, record.processor, record.features))


def write(package: Path, folder: Path, records: list[Record], host_features: Collection[str]) -> None:
    """Replaces a package's prebuilt kernels by those of the records, whose files are in `folder`."""
    destination, index = package / PREBUILT, package / PREBUILT / "index"
    if destination.exists() and not (index.is_file() and index.read_bytes().startswith(_HEADING.encode())):
        raise SetupError(f"{destination} is not a folder that Rutile made, so it is left as it is; move it away")
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir()
    lines: list[tuple[str, ...]] = [(f"{_HEADING}, of Rutile {__version__}.",), ("format", str(FORMAT))]
    lines += [("host-feature", name) for name in sorted(host_features)]
    for record in records:
        features = ",".join(name for name in record.features if name not in host_features)
        lines.append(("program", record.crate, record.processor, features, record.program, record.scheduler))
        lines += [("source", *pair) for pair in record.sources.items()]
        lines += [("dependency-source", *pair) for pair in record.dependency_sources.items()]
        lines += [("kernel", *kernel) for kernel in record.kernels]
    index.write_text("".join("\t".join(line) + "\n" for line in lines), encoding="utf-8")
    for record in records:
        for name in (record.program, record.scheduler):
            shutil.copyfile(folder / f"{name}.bin", destination / f"{name}.bin")
        os.utime(record.root)  # Cargo does not know that an earlier build of the crate looked for the index.
