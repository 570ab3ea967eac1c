"""Takes the code of `core` out of the precompiled standard library, whose objects carry their bitcode."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module, machine
from rutile.compiler.llvm.values import Linkage, Value
from rutile.compiler.rustc.toolchain import INSTALL, Toolchain
from rutile.errors import SetupError

FORMATTED_PANICS = ("core::panicking::panic_fmt", "core::panicking::panic_nounwind_fmt")
"""Every panic ends in one of these. They get no body: the compiler rewrites their calls."""
_STRING_FAILURE = "core::str::slice_error_fail"

HOST_ATTRIBUTES = (
    "target-cpu",
    "target-features",
    "tune-cpu",
    "probe-stack",
    "frame-pointer",
    "uwtable",
    "nonlazybind",
)


def extract(toolchain: Toolchain, target: str = "") -> dict[str, Module]:
    """Gives the libraries `core` and `panics`.

    The second has the functions that never return, so that linking them drags no formatting along.
    """
    core = _read(toolchain.library("core", target))
    for name in ("alloc", "std"):
        # rustc reuses the instances of core's generics that these happen to hold, such as `assert_failed::<u32, u32>`.
        other = _read(toolchain.library(name, target))
        _keep(other, lambda function: function.path.startswith(("core::", "<core::")))
        make_linkable(other, Linkage.WEAK)
        core.link(other)
    core.run("function(lower-invoke,simplifycfg)")
    for function in core.definitions():
        llvm.SetPersonalityFn(function, None)
    panics = core.clone()
    _cut_recursion(panics)
    _keep(panics, lambda function: function.has_attribute("noreturn") and function.path not in FORMATTED_PANICS)
    _keep(core, lambda function: not function.has_attribute("noreturn"))
    return {"core": core, "panics": panics}


def _cut_recursion(panics: Module) -> None:
    """Keeps the slicing of a `str` from making a kernel recursive, which Vulkan would refuse.

    Its panic slices the string for the message, at places where that cannot fail.
    """
    failures = [function for function in panics.definitions() if function.path == _STRING_FAILURE]
    for call in [call for function in failures for call in function.calls]:
        if call.function.path.startswith(_STRING_FAILURE):
            Builder(call).call_named("llvm.trap", types.void())
            call.erase()


def make_linkable(module: Module, linkage: Linkage = Linkage.LINK_ONCE) -> None:
    """Prepares a library, so that LLVM's linker takes only those of its symbols that are used."""
    retarget(module)
    for value in (*module.definitions(), *module.aliases(), *module.globals()):
        if not value.is_declaration and not value.is_local:
            value.set_linkage(linkage)


def retarget(module: Module) -> None:
    """Relabels host code for the GPU. Types are laid out alike on both, so nothing else changes."""
    module.retarget(machine())
    for function in module.functions():
        function.remove_attributes(*HOST_ATTRIBUTES)


def _keep(module: Module, wanted: Callable[[Value], bool]) -> None:
    """Leaves the exported functions that are `wanted`. Other exported ones become declarations."""
    roots = {value for value in module.globals() if not value.is_local and value.path.startswith("core::")}
    for alias in module.aliases():
        target = Value(llvm.AliasGetAliasee(alias))
        alias.replace_uses(target)
        if not alias.is_local and wanted(target):
            roots.add(alias)
        else:
            llvm.AliasSetAliasee(alias, module.add_global("", Value(llvm.ConstNull(alias.type)), 8))
    for function in module.definitions():
        if function.is_local:
            continue
        if wanted(function):
            roots.add(function)
        else:
            module.drop_body(function)
    module.keep_only(roots)


def _read(rlib: Path) -> Module:
    modules = [Module.read(bitcode) for member in _members(rlib.read_bytes()) if (bitcode := _bitcode_section(member))]
    if not modules:
        raise SetupError(f"{rlib} carries no bitcode; {INSTALL}")
    for other in modules[1:]:
        modules[0].link(other)
    llvm.StripModuleDebugInfo(modules[0])  # It is full debug information, which would put the PTX in debug mode.
    retarget(modules[0])
    return modules[0]


def _members(archive: bytes) -> Iterator[bytes]:
    """Yields the files in an `ar` archive."""
    position = len(b"!<arch>\n")
    while position + 60 <= len(archive):
        size = int(archive[position + 48 : position + 58])
        yield archive[position + 60 : position + 60 + size]
        position += 60 + size + size % 2


def _bitcode_section(elf: bytes) -> bytes | None:
    if not elf.startswith(b"\x7fELF"):
        return None
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    sections = [struct.unpack_from("<I20xQQ", elf, table + index * entry_size) for index in range(count)]
    names = sections[names_index][1]
    return next(
        (elf[at : at + size] for name, at, size in sections if elf.startswith(b".llvmbc\0", names + name)), None
    )
