"""Splits addresses into a base and multiples of indices, and finds what power of two divides a value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value

Terms = tuple[tuple[Value, int], ...]
_PASSING = (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.PHI, Op.ZEXT, Op.SEXT, Op.TRUNC, Op.PTRTOINT, Op.ADDRSPACECAST)
"""Operations whose result is a multiple of any power of two that divides all their operands."""


class Address(NamedTuple):
    """`base + offset`, plus each index times its stride, modulo 2^64. An index of fewer bits is signed."""

    base: Value
    terms: Terms
    offset: int


def split(module: Module, address: Value) -> Address:
    strides: dict[Value, int] = {}
    offset = 0
    while address.op == Op.GEP:
        for index, stride in gep_terms(module, address):
            while index and index.type.bits == 64 and (step := _peeled(index)):
                index, factor, addend = step
                offset, stride = offset + addend * stride, factor * stride
            if index:
                strides[index] = strides.get(index, 0) + stride
            else:
                offset += stride
        address = address.operand(0)
    return Address(address, tuple(strides.items()), offset)


def offset_from(value: Value) -> tuple[Value, int]:
    """Gives `(x, b)` such that a value is `x + b`, with as much of it as can be in the constant `b`."""
    offset = 0
    while (step := _peeled(value)) and step[1] == 1:
        value, offset = step[0], offset + step[2]
    return value, offset


def _peeled(value: Value) -> tuple[Value, int, int] | None:
    """Gives `(x, a, b)` if a value is `a * x + b` for constants `a` and `b`, and the product does not wrap."""
    op = value.op
    if op not in (Op.ADD, Op.OR, Op.MUL, Op.SHL) or (number := value.operand(1).signed_constant) is None:
        return None
    if op in (Op.MUL, Op.SHL):
        return (value.operand(0), number if op == Op.MUL else 1 << number % 64, 0) if llvm.GetNUW(value) else None
    return (value.operand(0), 1, number) if op == Op.ADD or llvm.GetIsDisjoint(value) else None


class Alignments:
    """The greatest power of two, up to that of the widest access, that divides an address or an integer.

    Unlike LLVM's known bits, it follows a pointer round a loop, and to any depth. Changes outdate it.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._known: dict[Value, int] = {}

    def of(self, value: Value) -> int:
        rules, pending = {}, [value]
        while pending:
            if (each := pending.pop()) not in self._known:
                self._known[each] = ALIGNMENT  # Every value starts at the best, and falls until all the rules hold.
                rules[each] = self._rule(each)
                pending += rules[each][0]
        has_fallen = True
        while has_fallen:
            has_fallen = False
            for each, (parts, combine) in reversed(rules.items()):
                found = math.gcd(combine(*map(self._known.__getitem__, parts)), ALIGNMENT)
                has_fallen |= found != self._known[each]
                self._known[each] = found
        return self._known[value]

    def of_argument(self, call: Value, position: int) -> int:
        """Also takes into account what a call says of its argument, which rustc knew from the type."""
        return min(max(call.argument_alignment(position), self.of(call.arguments[position])), ALIGNMENT)

    def _rule(self, value: Value) -> tuple[list[Value], Callable[..., int]]:
        """Gives the values that a value's divisor depends on, and how."""
        op = value.op
        if op == Op.GEP:
            terms = list(gep_terms(self._module, value))
            strides = [1, *(stride for index, stride in terms if index)]
            offset = sum(stride for index, stride in terms if not index)
            parts = [value.operand(0), *(index for index, _ in terms if index)]
            return parts, lambda *known: math.gcd(offset, *(a * b for a, b in zip(known, strides, strict=True)))
        if op in _PASSING or op == Op.SELECT:
            return value.operands[op == Op.SELECT :], math.gcd
        if op in (Op.MUL, Op.AND):
            return value.operands, (lambda a, b: a * b) if op == Op.MUL else max
        if op == Op.SHL:
            shift = min(value.operand(1).constant or 0, ALIGNMENT)
            return [value.operand(0)], lambda known: known << shift
        if value.callee_name.startswith(("llvm.umin.", "llvm.umax.", "llvm.usub.sat.")):
            return value.arguments, math.gcd
        if op == Op.ALLOCA or value.kind in (Kind.GLOBAL, Kind.ARGUMENT):
            stated = value.parameter_alignment if value.kind == Kind.ARGUMENT else value.alignment or 1
        else:
            stated = 1 if (number := value.constant) is None else number
        return [], lambda: stated
