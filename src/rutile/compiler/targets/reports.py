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
_SHORT = 2
"""The values that the `panic` routine takes: enough for a bounds check."""


def expand(module: Module) -> None:
    for call in intrinsics.calls(module, "panic"):
        site, *operands = call.arguments
        builder = Builder(call)
        if len(operands) <= _SHORT and not any(operand.type.is_pointer for operand in operands):
            padding = [undefined(types.integer(64))] * (_SHORT - len(operands))
            _call(builder, "panic", types.void(), [site, *operands, *padding])
        else:
            _write(builder, _call(builder, "panic_begin", types.pointer(), [site]), operands)
            _call(builder, "panic_end", types.void(), [])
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


def merge_panics(module: Module) -> None:
    """Gives each function one copy of the `panic` routine, which all its short panics jump to."""
    if (routine := module.find(ROUTINE + "panic")) is None:
        return
    merged: dict[Value, tuple[Builder, list[Value]]] = {}
    for call in routine.calls:
        function, end = call.function, call.following
        if end.op != Op.UNREACHABLE:
            continue
        if function not in merged:
            builder = Builder.in_new_block(function)
            builder.take_line_of(call)
            phis = [builder.phi(argument.type) for argument in call.arguments]
            builder.call(routine, phis)
            builder.unreachable()
            merged[function] = builder, phis
        builder, phis = merged[function]
        for phi, argument in zip(phis, call.arguments, strict=True):
            add_incoming(phi, argument, call.block)
        Builder(call).branch(builder.block)
        call.erase()
        end.erase()
    routine.remove_attributes("noinline")
    routine.add_attribute("alwaysinline")
    for call in routine.calls:
        call.remove_attributes("noinline")
