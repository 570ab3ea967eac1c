"""Finds kernels by the statics that `#[kernel]` leaves beside them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rutile.bundle import cache
from rutile.bundle.messages import Location
from rutile.bundle.model import GenericKernel, instance_name
from rutile.compiler.llvm.constants import constant_bytes, holders, read_data
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Value


@dataclass(frozen=True)
class Declaration:
    path: str
    """The kernel's path within the crate, without generic arguments."""
    identity: str
    instance: str
    location: Location
    is_unsafe: bool
    is_tile: bool
    generics: dict[str, str | None]
    parameters: list[tuple[str, str]]
    contract: str | None
    """The keys of `#[launch_contract]`, or the options of `#[cutile::entry]`."""
    max_threads: int | None
    min_blocks: int
    entry: str
    """The function that reads the arguments and calls the kernel. A generic kernel has none."""
    cluster: str | None = None
    """The options of `#[cluster_launch]`."""
    is_cooperative: bool = False
    checks_indices: bool = True
    key: str = ""
    """The function that gives the number by which a Rust host asks for the kernel."""
    tile_key: int = 0
    """That number itself, for a Tile kernel."""
    wanted_symbol: str = ""
    crate: str = field(default="", repr=False)
    """The crate that defines it."""

    @property
    def name(self) -> str:
        return instance_name(self.path, self.instance)

    @property
    def symbol(self) -> str:
        """A PTX name. One that is not the kernel's own carries a hash, to keep it distinct."""
        own = self.wanted_symbol or self.name
        if re.fullmatch(r"[A-Za-z]\w*", own, re.ASCII) and not own.startswith(("rutile_", "WARP_SZ")):
            return own
        readable = "_".join(re.findall(r"[A-Za-z0-9]+", self.name))[:100]
        return f"{readable if readable[:1].isalpha() else 'kernel_' + readable}_{cache.digest(self.name)[:10]}"

    def as_generic(self) -> GenericKernel:
        return GenericKernel(self.path, self.identity, self.generics, dict(self.parameters), self.is_tile)


def find(module: Module) -> list[Declaration]:
    """Lists the kernels that a crate defines, in source order."""
    return _in_order(_read(module, variable) for variable in module.globals() if "__RUTILE_KERNEL" in variable.name)


def find_launched(module: Module) -> list[Declaration]:
    """Lists the kernels and instances that the crate's host code launches. It leaves `instance` empty."""
    entries = (function for function in module.functions() if "14___rutile_entry" in function.name)
    records = (holder for entry in entries for holder in holders(entry) if holder.kind == Kind.GLOBAL)
    return _in_order(_read(module, record) for record in records if "__RUTILE_KERNEL" not in record.name)


def _in_order(found: Iterable[Declaration]) -> list[Declaration]:
    return sorted(found, key=lambda declaration: (declaration.location, declaration.name))


def _read(module: Module, variable: Value) -> Declaration:
    fields = read_data(module, variable.initializer)  # A `cuda_device::__private::Kernel`.
    text = (constant_bytes(module, fields.pointers[0]) or b"")[: fields.integer(8, 8)].decode()
    crate_path, _, description = text.partition("\n")
    said = json.loads(description)
    file, line, column = said["location"]
    max_threads = fields.integer(24, 4)
    return Declaration(
        path="::".join([*crate_path.replace("r#", "").split("::")[1:], said["name"]]),
        crate=crate_path.partition("::")[0],
        identity=said["identity"],
        instance=said["instance"],
        location=Location(os.path.normpath(file), line, column),
        is_unsafe=said["unsafe"],
        is_tile=said["tile"],
        generics=dict(said["generics"]),
        parameters=[(name, _tidy(spelling)) for name, spelling in said["parameters"]],
        contract=said["contract"],
        max_threads=None if max_threads == 0xFFFF_FFFF else max_threads,
        min_blocks=fields.integer(28, 4),
        entry=fields.pointers[16].name if 16 in fields.pointers else "",
        cluster=said.get("cluster"),
        is_cooperative=said.get("cooperative", False),
        checks_indices=not said.get("unchecked", False),
        tile_key=said.get("key", 0),
        key=fields.pointers[32].name if 32 in fields.pointers else "",
    )


def _tidy(spelling: str) -> str:
    """Respells a type as it was written.

    A macro's tokens are printed with spaces between them, and shapes have been rewritten.
    """
    spelling = re.sub(
        r":: ?cutile ?:: ?core ?:: ?Dims\d ?<([^<>]*)>",
        lambda m: "{[" + re.sub(r"[{} ]", "", m[1]).replace(",", ", ") + "]}",
        " ".join(spelling.split()),
    )
    return re.sub(r"(?<=[&*<]) | (?=[<>,;])| (?=::)|(?<=::) ", "", spelling)
