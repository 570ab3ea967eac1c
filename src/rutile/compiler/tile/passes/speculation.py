"""Hoists the integer divisions in a function of elements above the checks that guard them.

LLVM turns a cheap check into a `select`, but it never speculates a division, which is undefined for some operands. Each
element would then keep a branch, and equal divisions would not be merged. With its operands made harmless, a division
can run first, and the check only chooses whether its result is used.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Kind, Op, Value, constant
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.operations import Map
from rutile.compiler.tile.passes.plan import Plan


def speculate_divisions(plan: Plan) -> None:
    for function in dict.fromkeys(each.function.code for each in plan.program.all(Map) if each.probes_first):
        for division in [each for each in function.instructions() if each.op in scalars.DIVISIONS]:
            if _is_guarded(division) and all(map(_can_hoist, division.operands)):
                _hoist(division)


def _is_guarded(value: Value) -> bool:
    return value.kind == Kind.INSTRUCTION and value.block != value.function.blocks[0]


def _can_hoist(value: Value) -> bool:
    return not _is_guarded(value) or (scalars.can_copy(value) and all(map(_can_hoist, scalars.inputs(value))))


def _hoist(division: Value) -> None:
    builder, bits = Builder(division.function.blocks[0].terminator), division.type.bits
    dividend, divisor = (builder.freeze(scalars.copy(builder, each, {}, _is_guarded)) for each in division.operands)
    if division.op in (Op.SDIV, Op.SREM):
        is_least = builder.compare(Compare.EQ, dividend, constant(bits, 1 << bits - 1))
        overflows = builder.binary(Op.AND, is_least, builder.compare(Compare.EQ, divisor, constant(bits, -1)))
        dividend = builder.select(overflows, constant(bits, 0), dividend)
    divisor = builder.select(builder.compare(Compare.EQ, divisor, constant(bits, 0)), constant(bits, 1), divisor)
    result = builder.binary(division.op, dividend, divisor)
    # Without a use here, LLVM would sink the division under its check again.
    pinned = builder.cast(Op.BITCAST, builder.resize(result, 32), types.floating("f32"))
    intrinsics.call(builder, "computed_f32", types.void(), [pinned])
    division.erase(result)
