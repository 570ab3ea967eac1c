"""Keeps the user's variables where a debugger can read them, in a debug build.

rustc gives each variable a stack slot, and describes it. A slot whose address goes to the opaque `keep` outlives every
pass. Most slots only hold a copy of a value that never changes, so constants and tiles still flow past them.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.diagnostics import FOREIGN
from rutile.compiler.llvm import debug, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.debug import NAME, Node, Tag
from rutile.compiler.llvm.enums import Operand
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value


def keep(module: Module, is_tile: bool) -> None:
    """Pins the slots of the user's variables, before any pass.

    The tile compiler must see through all but copies of plain numbers.
    """
    for function in module.definitions():
        if "__rutile_" in function.name or debug.file_of(function).startswith(FOREIGN):
            continue
        for slot, variable in list(debug.variables(function)):
            kind = variable.child(Operand.VARIABLE_TYPE)
            if slot.op != Op.ALLOCA or kind is None or _is_for_formatting(kind):
                continue
            if not is_tile or (_is_numbers(kind) and _is_only_written(slot)):
                intrinsics.call(Builder(slot.following), "keep", types.void(), [slot])


def release(module: Module) -> None:
    """Unpins the slots, once no pass that could remove one is left."""
    for call in intrinsics.calls(module, "keep"):
        call.erase()


def _is_for_formatting(kind: Node) -> bool:
    """Tells whether a variable is one of `format_args!`, which the rewriting of messages must see through."""
    while kind.tag in (Tag.ARRAY, Tag.POINTER) and (inner := kind.child(Operand.BASE)):
        kind = inner
    return kind.text(NAME) in ("Argument", "Arguments")


def _is_numbers(kind: Node) -> bool:
    if kind.tag == Tag.STRUCT and kind.text(NAME).startswith("("):
        return all(
            (part := member.child(Operand.BASE)) and _is_numbers(part) for member in kind.children(Operand.ELEMENTS)
        )
    return kind.tag == Tag.BASE


def _is_only_written(pointer: Value) -> bool:
    return all(
        (user.op == Op.STORE and user.operand(0) != pointer) or (user.op == Op.GEP and _is_only_written(user))
        for user in pointer.users
    )
