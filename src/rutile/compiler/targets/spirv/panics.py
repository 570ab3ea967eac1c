"""Keeps panics out of the way of a kernel's usual path.

Each is a call of one function, and a return. A driver inlines every call, so if there are many short panics, each only
notes its site and its values, and one report follows the kernel's own function. That costs a few registers.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, constant
from rutile.compiler.targets.reports import ROUTINE, SHORT
from rutile.compiler.targets.spirv import calls

_MOST_CALLS = 32
_HELD = intrinsics.PREFIX + "spirv.panic"
BODY = intrinsics.PREFIX + "spirv.body"
"""Stands in the entry for the kernel's own function."""


def outline(module: Module) -> None:
    """Makes each panic with several numbers a call too, of one function for each count of them."""
    for call in intrinsics.calls(module, "panic"):
        kinds = [argument.type for argument in call.arguments]
        if len(kinds) <= 1 + SHORT or any(kind.is_pointer for kind in kinds):
            continue
        function = module.declare(f"rutile_panic_{len(kinds)}", types.function(types.void(), kinds))
        if function.is_declaration:
            for attribute in ("noinline", "noreturn", "cold"):
                function.add_attribute(attribute)
            body = Builder.in_new_block(function)
            body.call(call.callee, function.parameters)
            body.unreachable()
        Builder(call).call(function, call.arguments)
        call.erase()


def hold(module: Module) -> None:
    """Keeps the routine from being linked, so that LLVM sees only a call that does not return."""
    if routine := module.find(ROUTINE + "panic"):
        routine.rename(_HELD)
        for attribute in ("noreturn", "cold"):
            routine.add_attribute(attribute)


def report(module: Module, at_once: bool) -> None:
    """Lowers the panics that were held. They must report `at_once` if other threads may be waiting for the flag."""
    if not (held := module.find(_HELD)) or not held.is_used:
        return
    if at_once or len(held.calls) <= _MOST_CALLS:
        held.rename(ROUTINE + "panic")
        return
    kinds = held.value_type.parameters
    for call in held.calls:
        builder, (site, *values) = Builder(call), call.arguments
        for index, value in enumerate([builder.binary(Op.ADD, site, constant(32, 1)), *values]):
            builder.call_named(f"{intrinsics.PREFIX}spirv.set.{index}", types.void(), [value])
        intrinsics.call(builder, "exit", types.void()).add_attribute("noreturn")
        call.erase()
    entry = module.declare(calls.ENTRY, types.function(types.void(), []))
    start, failed, end = (Builder.in_new_block(entry) for _ in range(3))
    start.call_named(BODY, types.void())
    site, *values = (start.call_named(f"{intrinsics.PREFIX}spirv.get.{n}", kind) for n, kind in enumerate(kinds))
    start.branch_if(start.compare(Compare.NE, site, constant(32, 0)), failed.block, end.block)
    failed.call_named(ROUTINE + "panic", types.void(), [failed.binary(Op.SUB, site, constant(32, 1)), *values])
    failed.unreachable()
    end.ret()
