"""The instances of generic kernels that a build embeds: those that the package's manifest lists."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from typing import NamedTuple

from rutile.bundle.instances import alternatives, split_schedule
from rutile.bundle.model import instance_name, normalise_arguments
from rutile.bundle.schedule import Schedule
from rutile.cargo.units import Unit
from rutile.compiler.driver.embedded import Declaration
from rutile.errors import SetupError


class Listed(NamedTuple):
    """`kernels::matmul<bf16, 128>+stages=4`, taken apart."""

    path: str
    arguments: str
    schedule: Schedule

    @classmethod
    def parse(cls, text: str) -> Listed:
        name, schedule = split_schedule(text)
        path, _, arguments = name.removesuffix(">").partition("<")
        return cls(path.strip().removesuffix("::"), normalise_arguments(arguments), schedule)

    def names(self, crate: str, entry: Declaration) -> bool:
        """Tells whether this is an instance of an entry.

        A path may leave out its start, or begin with the crate's name.
        """
        return f"::{crate}::{entry.path}".endswith(f"::{self.path}")

    def is_instance(self, crate: str, instance: Declaration) -> bool:
        return self.names(crate, instance) and instance_name(instance.path, self.arguments) == instance.name


def parse(text: str) -> list[Listed]:
    """Reads one item of the list, which may offer alternatives."""
    return [Listed.parse(each) for each in alternatives(text)]


def listed(unit: Unit) -> list[Listed]:
    manifest = unit.package_folder / "Cargo.toml"
    text = manifest.read_text(encoding="utf-8-sig") if manifest.exists() else ""
    if "instances" not in text:  # Cargo reads a newer TOML than Python does, so no manifest is parsed needlessly.
        return []
    try:
        names = tomllib.loads(text).get("package", {}).get("metadata", {}).get("rutile", {}).get("instances", [])
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{manifest} must be TOML 1.0 for Rutile to read its `instances`: {error}") from None
    except AttributeError:
        raise SetupError(f"`package.metadata.rutile` in {manifest} must be a table") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SetupError(f'`instances` in {manifest} must be a list of strings, such as ["kernels::add<f32, 128>"]')
    return [each for name in names for each in parse(name)]


def requests(crate: str, wanted: Iterable[Listed], declared: list[Declaration]) -> tuple[tuple[str, str], ...]:
    """Lists what to ask the macro for. A name that fits no entry may be meant for another crate of the package."""
    pairs = ((each, entry) for each in wanted for entry in declared if not entry.entry and each.names(crate, entry))
    return tuple(dict.fromkeys((entry.identity, each.arguments) for each, entry in pairs if each.arguments))


def schedules(crate: str, wanted: Iterable[Listed], entry: Declaration) -> list[Schedule]:
    return [each.schedule for each in wanted if entry.is_tile and each.is_instance(crate, entry)]
