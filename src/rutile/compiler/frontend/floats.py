"""Decides how floats are computed. It happens once, in the shared IR, so that all devices agree bit for bit."""

from __future__ import annotations

import functools

from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import FastMath
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Op, Value

_NAMES = {TypeKind.FLOAT: "f32", TypeKind.DOUBLE: "f64"}
_OPTIONAL = "rutile-contracted"
_FAST = FastMath.REASSOCIATE | FastMath.NO_SIGNED_ZEROS | FastMath.RECIPROCAL | FastMath.APPROXIMATE


def fuse(module: Module) -> None:
    """Turns `a * b + c` into one operation with one rounding, where the product is used only in sums.

    This is the contraction of C's `FP_CONTRACT` and of nvcc's `-fmad`.
    """
    _multiply_out_powers(module)
    sums = [i for i in module.instructions() if i.op in (Op.FADD, Op.FSUB) and i.type.kind in _NAMES]
    fusable = {
        p for addition in sums for p in addition.operands if p.op == Op.FMUL and all(map(_is_plain_sum, p.users))
    }
    for addition in sums:
        left, right = addition.operands
        if left not in fusable and right not in fusable:
            continue
        builder = Builder(addition)
        negated = builder.negate if addition.op == Op.FSUB else lambda value: value
        if right in fusable:
            operands = [negated(right.operand(0)), right.operand(1), left]
        else:
            operands = [*left.operands, negated(right)]
        name = f"llvm.fma.{_NAMES[TypeKind(addition.type.kind)]}"
        addition.erase(optional(builder.call_named(name, addition.type, operands)))


def optional(multiply_add: Value) -> Value:
    """Marks a call of `llvm.fma` that stands for a plain product and sum. A device that cannot fuse may part them."""
    multiply_add.add_attribute(_OPTIONAL, "true")
    return multiply_add


def may_round_twice(multiply_add: Value) -> bool:
    return bool(multiply_add.string_attribute(_OPTIONAL))


def _multiply_out_powers(module: Module) -> None:
    """Writes `x.powi(3)` as the products that every target's routine would make, so that the last can be fused."""
    for call in (each for name in _NAMES.values() for each in module.calls_of(f"llvm.powi.{name}.i32")):
        builder, (square, exponent) = Builder(call), call.arguments
        if (count := exponent.signed_constant or 0) > 0:
            factors = []
            for bit in range(count.bit_length()):
                square = builder.binary(Op.FMUL, square, square) if bit else square
                factors += [square] * (count >> bit & 1)
            call.erase(functools.reduce(functools.partial(builder.binary, Op.FMUL), factors))


def _is_plain_sum(user: Value) -> bool:
    """Tells whether an instruction adds or subtracts two different values. `p - p` must stay zero."""
    return user.op in (Op.FADD, Op.FSUB) and user.operand(0) != user.operand(1)


def allow_fast_math(module: Module) -> None:
    """Lets LLVM reorder and approximate.

    NaN and infinity keep their meaning: assuming them away would be undefined behaviour in safe code.
    """
    for instruction in module.instructions():
        if llvm.CanValueUseFastMathFlags(instruction):
            llvm.SetFastMathFlags(instruction, _FAST)
