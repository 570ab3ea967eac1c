"""Builds LLVM's instructions with Python's operators, for the expansions that are formulas."""

from __future__ import annotations

from dataclasses import dataclass

from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import FloatCompare
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.targets.spirv import calls


@dataclass(frozen=True)
class Number:
    """An integer or a float. The operators are those of unsigned integers, and a constant takes the other's type."""

    builder: Builder
    value: Value

    @property
    def bits(self) -> int:
        return self.value.type.bits or 8 * self.builder.module.stored_size(self.value.type)

    def like(self, other: Number | float) -> Number:
        if isinstance(other, Number):
            return other
        kind = self.value.type
        return self._with(constant(kind.bits, int(other)) if kind.bits else Value(llvm.ConstReal(kind, other)))

    def _with(self, value: Value) -> Number:
        return Number(self.builder, value)

    def apply(self, op: Op, other: Number | float) -> Number:
        return self._with(self.builder.binary(op, self.value, self.like(other).value))

    def __add__(self, other: Number | int) -> Number:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Number | int) -> Number:
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Number | int) -> Number:
        return self.apply(Op.MUL, other)

    def __and__(self, other: Number | int) -> Number:
        return self.apply(Op.AND, other)

    def __or__(self, other: Number | int) -> Number:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Number | int) -> Number:
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Number | int) -> Number:
        return self.apply(Op.SHL, other) if other else self

    def __rshift__(self, other: Number | int) -> Number:
        return self.apply(Op.LSHR, other) if other else self

    def test(self, predicate: str, other: Number | float) -> Number:
        """Compares by one of LLVM's predicates, such as `slt` for integers or `oge` for floats."""
        right = self.like(other).value
        if self.value.type.bits:
            return self._with(self.builder.compare(Compare[predicate.upper()], self.value, right))
        return self._with(self.builder.compare_floats(FloatCompare[predicate.upper()], self.value, right))

    def unless(self, test: Number, other: Number | float) -> Number:
        """Gives `other` where the test holds."""
        return self._with(self.builder.select(test.value, self.like(other).value, self.value))

    def cast(self, op: Op, kind: types.Type) -> Number:
        return self._with(self.builder.cast(op, self.value, kind))

    def resized(self, bits: int, is_signed: bool = False) -> Number:
        return self.cast(Op.TRUNC if bits < self.bits else Op.SEXT if is_signed else Op.ZEXT, types.integer(bits))

    def to_bits(self) -> Number:
        return self.cast(Op.BITCAST, types.integer(self.bits))

    def native(self, name: str, *others: Number) -> Number:
        """Applies an instruction of SPIR-V whose result has this number's type."""
        operands = [self.value, *(other.value for other in others)]
        return self._with(calls.native(self.builder, name, self.value.type, operands))
