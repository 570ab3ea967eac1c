"""The runs of rustc that Cargo asks for. Each leaves a record, from which its crate can be compiled for the device."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rutile.compiler.rustc import arguments
from rutile.compiler.rustc.packages import PACKAGES
from rutile.errors import CompileError

_CARGO_VARIABLES = re.compile(r"CARGO_(PKG_\w+|MANIFEST_\w+|CRATE_NAME|BIN_NAME|PRIMARY_PACKAGE)|OUT_DIR")


class DoesNotCompile(CompileError):
    """rustc refused the crate. Most likely it will for the host too, and say why in Cargo's own format."""


@dataclass
class Unit:
    rustc: str
    options: list[tuple[str, str]]
    """Each flag with its value. The source has an empty flag."""
    folder: str
    variables: dict[str, str]
    stamp: str = ""
    """New for each run."""
    has_generics: bool = False
    """Whether it has generic kernels, which any crate above it may instantiate."""
    reached: list[str] = field(default_factory=list)
    """The other crates whose code its kernels are known to use."""
    device_files: list[str] = field(default_factory=list)
    device_variables: list[str] = field(default_factory=list)
    """What its run for the device read. By `cfg(rutile_device)`, that can be more than the host's run reads."""

    @classmethod
    def parse(cls, rustc: str, words: list[str]) -> Unit:
        """Makes the unit of a run of rustc, in this process's folder and environment."""
        variables = {name: value for name, value in os.environ.items() if _CARGO_VARIABLES.fullmatch(name)}
        return cls(rustc, list(arguments.parse(words)), os.getcwd(), variables, os.urandom(8).hex())

    def values(self, flag: str) -> list[str]:
        return [value for name, value in self.options if name == flag]

    def value(self, flag: str) -> str:
        return ["", *self.values(flag)][-1]

    def codegen(self, key: str) -> str | None:
        return arguments.codegen(self.options, key)

    @property
    def name(self) -> str:
        return self.value("--crate-name")

    @property
    def package(self) -> str:
        return self.variables.get("CARGO_PKG_NAME", self.name)

    @property
    def package_folder(self) -> Path:
        return Path(self.variables.get("CARGO_MANIFEST_DIR", self.folder))

    @property
    def is_primary(self) -> bool:
        """Whether the user asked for its package, which is not merely a dependency."""
        return "CARGO_PRIMARY_PACKAGE" in self.variables

    @property
    def stem(self) -> str:
        """The stem of its outputs' names, which tells it from every other unit."""
        return self.name + (self.codegen("extra-filename") or "")

    @property
    def out(self) -> Path:
        return Path(self.folder, self.value("--out-dir"))

    @property
    def kinds(self) -> set[str]:
        return {kind for kinds in self.values("--crate-type") for kind in kinds.split(",")}

    @property
    def is_test(self) -> bool:
        return bool(self.values("--test"))

    @property
    def is_linked(self) -> bool:
        """Whether it gives a file that runs."""
        return self.is_test or bool(self.kinds & {"bin", "cdylib"})

    @property
    def is_of_program(self) -> bool:
        """Whether it builds or checks a crate of the program, unlike a query, a build script and a macro."""
        is_tool = self.name.startswith("build_script_") or "proc-macro" in self.kinds
        return bool(self.values("--out-dir") and self.values("--emit")) and not is_tool

    @property
    def is_check(self) -> bool:
        return "link" not in self.value("--emit").split(",")

    @property
    def externs(self) -> dict[str, Path]:
        pairs = (value.partition("=") for value in self.values("--extern"))
        return {name: Path(self.folder, path) for name, _, path in pairs if path}

    def file(self, suffix: str) -> Path:
        """Names one of our files about it."""
        return self.out / "rutile" / f"{self.stem}.{suffix}"

    def save(self) -> None:
        self.file("json").parent.mkdir(parents=True, exist_ok=True)
        draft = self.file(f"{self.stamp}.draft")  # The crates above it may be reading the record.
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(self.file("json"))

    @functools.cached_property
    def dependencies(self) -> dict[str, Unit]:
        """Its direct dependencies, by the names that it knows them by. Macros have no records."""
        found = {name: _load(path.parent, path.stem.removeprefix("lib")) for name, path in self.externs.items()}
        return {name: unit for name, unit in found.items() if unit}

    @functools.cached_property
    def below(self) -> dict[str, Unit]:
        """All that it depends on, by stem, each after its own dependencies."""
        found: dict[str, Unit] = {}
        for unit in self.dependencies.values():
            found |= {**unit.below, unit.stem: unit}
        return found

    @property
    def our_crates(self) -> list[Unit]:
        """Those of its direct dependencies that are Rutile's."""
        return [each for each in self.dependencies.values() if each.package in PACKAGES]

    def earlier(self) -> Unit | None:
        """Reads the record of its last run."""
        return _load(self.out, self.stem)

    def environment(self) -> dict[str, str]:
        """Rebuilds the environment of its run, as far as rustc and its macros read it."""
        own = {name: value for name, value in os.environ.items() if not _CARGO_VARIABLES.fullmatch(name)}
        own.pop("CARGO_MAKEFLAGS", None)
        listing = self.out / f"{self.stem}.d"
        text = listing.read_text(errors="replace") if listing.exists() else ""
        read = re.findall(r"^# env-dep:([^=\n]+)=(.*)$", text, re.M)
        unescape = functools.partial(re.sub, r"\\(.)", lambda match: {"n": "\n", "r": "\r"}.get(match[1], match[1]))
        return own | {name: unescape(value) for name, value in read} | self.variables


def read_record(path: Path) -> Unit | None:
    return _load(path.parent.parent, path.stem)


@functools.cache
def _load(out: Path, stem: str) -> Unit | None:
    try:
        return Unit(**json.loads((out / "rutile" / f"{stem}.json").read_text()))
    except (OSError, ValueError, TypeError):
        return None
