"""Finds the statics that live in shared memory, by the marker in their initialisers."""

from __future__ import annotations

from rutile.bundle.messages import Location
from rutile.compiler.analysis import source
from rutile.compiler.analysis.memory import SHARED_SECTION
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import large_shared
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import holders, read_data, split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Value, undefined

MARKER = "rutile.shared"


def place_shared_statics(module: Module) -> None:
    """Makes the marked statics into uninitialised globals in a section of their own.

    Each target maps that section to its shared memory.
    """
    if (marker := module.find(MARKER)) is None:
        return
    for holder in holders(marker):
        if holder.kind != Kind.GLOBAL or holder.is_read_only:
            raise Diagnostic("`SharedArray::UNINIT` can only initialise a `static mut`", _where(holder))
        data = read_data(module, holder.initializer)
        alignments = {at: split_address(module, pointer) for at, pointer in data.pointers.items()}
        if any(data.content) or any(base != marker or at % wanted for at, (base, wanted) in alignments.items()):
            raise _mixed(holder)
        name, alignment = holder.name, max(holder.alignment, *(wanted for _, wanted in alignments.values()))
        holder.rename("")
        shared = module.add_global(name, undefined(types.byte_array(len(data.content))), alignment)
        llvm.SetSection(shared, SHARED_SECTION.encode())
        holder.replace_uses(shared)
        llvm.DeleteGlobal(holder)


def _mixed(variable: Value) -> Diagnostic:
    message = (
        f"the shared static `{variable.path}` must hold only `SharedArray`s, each at the alignment that it asks for"
    )
    return Diagnostic(message, _where(variable))


def _where(holder: Value) -> Location | None:
    user = holder if holder.kind == Kind.INSTRUCTION else source.first_instruction_using(holder)
    return source.location(user) if user else None


def check_statics(module: Module, can_move: bool = False) -> None:
    """Refuses a constant that holds a mutable static's address, and shared memory that is too large.

    Each block has its own shared statics, and kernels find the others at run time, so no such address is a constant.
    """
    for variable in module.globals():
        if variable.is_read_only or variable.is_declaration:
            continue
        for holder in holders(variable):
            if holder.kind == Kind.GLOBAL:
                message = f"the address of the mutable static `{variable.path}` is stored in another static or constant"
                raise Diagnostic(message, _where(holder), ["help: take the address in the kernel's code"])
    large_shared.check_size(module, can_move)
