"""Divides integers of 64 bits in 32 where both fit, as indices nearly always do. The PTX back end does the same."""

from __future__ import annotations

from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module, machine
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.targets.spirv.numbers import Number

_UNSIGNED = {Op.UDIV: Op.UDIV, Op.SDIV: Op.UDIV, Op.UREM: Op.UREM, Op.SREM: Op.UREM}


def bypass(module: Module) -> None:
    if not any(map(_is_long, module.instructions())):
        return
    module.run("function(div-rem-pairs)", machine())
    for division in list(filter(_is_long, module.instructions())):
        head, rest = control.split_before(division), division.block
        short, long = (Builder.in_new_block(division.function) for _ in range(2))
        a, b = division.operands
        head.branch_if(
            ((Number(head, a) | Number(head, b)) >> 32).resized(32).test("eq", 0).value, short.block, long.block
        )
        narrow = Number(short, a).resized(32).apply(_UNSIGNED[division.op], Number(short, b).resized(32))
        results = [(narrow.resized(64).value, short.block), (long.copy(division, {}), long.block)]
        for way in (short, long):
            way.branch(rest)
        division.erase(Builder(division).phi(division.type, results))


def _is_long(instruction: Value) -> bool:
    """A driver divides by a constant with a product."""
    return instruction.op in _UNSIGNED and instruction.type.bits == 64 and instruction.operand(1).constant is None
