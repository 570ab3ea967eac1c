"""Divides integers of 64 bits in 32 where both fit, as indices nearly always do. The PTX back end does the same.

A division by a constant becomes a product. NVIDIA's driver may give it the result of another by the same constant.
"""

from __future__ import annotations

from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module, machine
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.targets.spirv.numbers import Number

_UNSIGNED = {Op.UDIV: Op.UDIV, Op.SDIV: Op.UDIV, Op.UREM: Op.UREM, Op.SREM: Op.UREM}
_WORD = (1 << 32) - 1


def multiply_by_reciprocals(module: Module) -> None:
    for division in [each for each in module.instructions() if each.op in _UNSIGNED and 32 < each.type.bits <= 64]:
        is_signed, (a, b) = division.op in (Op.SDIV, Op.SREM), division.operands
        if not (divisor := b.signed_constant if is_signed else b.constant):
            continue
        x = Number(Builder(division), a).resized(64, is_signed)
        if is_signed:
            sign = x.apply(Op.ASHR, 63)
            own_sign = sign ^ -1 if divisor < 0 else sign
            quotient = (_quotient((x ^ sign) - sign, abs(divisor)) ^ own_sign) - own_sign
        else:
            quotient = _quotient(x, divisor)
        result = quotient if _UNSIGNED[division.op] == Op.UDIV else x - quotient * divisor
        division.erase(result.resized(division.type.bits).value)


def _quotient(x: Number, divisor: int) -> Number:
    """Divides an unsigned number by Granlund and Montgomery's method."""
    if divisor == 1:
        return x
    shift = (divisor - 1).bit_length()
    high = _high_product(x, ((1 << shift) - divisor << 64) // divisor + 1)
    return high + (x - high >> 1) >> shift - 1


def _high_product(x: Number, factor: int) -> Number:
    low, high = x & _WORD, x >> 32
    middle = high * (factor & _WORD) + (low * (factor & _WORD) >> 32)
    return high * (factor >> 32) + (middle >> 32) + (low * (factor >> 32) + (middle & _WORD) >> 32)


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
    return instruction.op in _UNSIGNED and instruction.type.bits == 64 and instruction.operand(1).constant is None
