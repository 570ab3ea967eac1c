"""Expands `rutile.panic` and `rutile.print` into the routines that write their records."""

from __future__ import annotations

from rutile.bundle.messages import RUN_BYTES
from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Op, Value, constant, undefined

ROUTINE = intrinsics.PREFIX + "routine."
SHORT = 2
"""The values that the `panic` routine takes: enough for a bounds check."""


def expand(module: Module) -> None:
    for call in intrinsics.calls(module, "panic"):
        site, *operands = call.arguments
        builder = Builder(call)
        if len(operands) <= SHORT and not any(operand.type.is_pointer for operand in operands):
            padding = [undefined(types.integer(64))] * (SHORT - len(operands))
            _call(builder, "panic", types.void(), [site, *operands, *padding])
        else:
            _write(builder, _call(builder, "panic_begin", types.pointer(), []), operands)
            _call(builder, "panic_end", types.void(), [site])
        call.erase()
    for call in intrinsics.calls(module, "panic_and_resume"):
        site, *operands = call.arguments
        builder = Builder(call)
        values = _call(builder, "report_begin", types.pointer(), [])
        _write(builder, values, operands)
        _call(builder, "report_end", types.void(), [site, values])
        call.erase()
    for call in intrinsics.calls(module, "print"):
        site, *operands = call.arguments
        builder = Builder(call)
        words = constant(64, sum(RUN_BYTES // 8 if operand.type.is_pointer else 1 for operand in operands))
        values = _call(builder, "print_begin", types.pointer(), [site, words])
        _write(builder, values, operands)
        _call(builder, "print_end", types.void(), [values, words])
        call.erase()


def _write(builder: Builder, values: Value, operands: list[Value]) -> None:
    """Stores a message's operands in its record. A pointer and its length are copied as a run of bytes."""
    offset, rest = 0, iter(operands)
    for operand in rest:
        place = builder.offset(values, offset)
        if operand.type.is_pointer:
            _call(builder, "copy_run", types.void(), [place, operand, next(rest)])
            offset += RUN_BYTES
        else:
            builder.store(operand, place)
        offset += 8


def _call(builder: Builder, name: str, result: Type, arguments: list[Value]) -> Value:
    return builder.call_named(ROUTINE + name, result, arguments)


def inline_panics(module: Module) -> None:
    """Inlines the panic routine, so that each site writes its values and jumps to one copy of the rest.

    Were the values passed to shared code too, ptxas would move the copying into the path that does not panic.
    """
    _inline(module, "panic")
    merged: dict[Value, tuple[Builder, Value]] = {}
    for call in module.calls_of(ROUTINE + "panic_end"):
        function, end = call.function, call.following
        if end.op != Op.UNREACHABLE or not call.arguments:  # LLVM drops an argument that is always the same.
            continue
        if function not in merged:
            builder = Builder.in_new_block(function)
            builder.take_line_of(call)
            merged[function] = builder, builder.phi(types.integer(32))
        builder, site = merged[function]
        add_incoming(site, call.arguments[0], call.block)
        Builder(call).branch(builder.block)
        call.erase()
        end.erase()
    for builder, site in merged.values():
        _call(builder, "panic_end", types.void(), [site])
        builder.unreachable()
    _inline(module, "panic_end")


def _inline(module: Module, name: str) -> None:
    if routine := module.find(ROUTINE + name):
        for value in (routine, *routine.calls):
            value.remove_attributes("noinline")
        routine.add_attribute("alwaysinline")
    module.run("always-inline,globaldce")
