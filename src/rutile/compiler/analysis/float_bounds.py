"""Bounds an index that comes from a clamped or tested float, such as `x.min(n as f32 - 1.001) as usize`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.enums import FloatCompare
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Op, Value, constant

_PRECISIONS = {TypeKind.FLOAT: 24, TypeKind.DOUBLE: 53}
_DEPTH = 6


class Ceiling(NamedTuple):
    """A float's whole part is at most zero or `size + offset`, provided that the unsigned `size` is at most `exact`.

    A greater size may be rounded up, by less than a thousandth.
    """

    size: Value
    offset: int
    exact: int
    may_be_nan: bool = False


def conversion_ceilings(flow: ControlFlow, call: Value) -> list[Ceiling]:
    """Finds what the float of a conversion to an integer has been clamped to, or is below by a guard."""
    number = call.operand(0)
    found, names = _ceilings(number), {number}
    if number.callee_name.startswith(("llvm.floor.", "llvm.trunc.")):
        names.add(number.operand(0))
    if any(user.op == Op.FCMP for each in names for user in each.users) and call.block in flow.dominator:
        for low, high, is_strict in (e for _, test, holds in flow.decisions(call.block) for e in _orders(test, holds)):
            for each in _ceilings(high) if low in names else ():
                gap = is_strict and high.op in (Op.UITOFP, Op.SITOFP)
                found += [] if each.may_be_nan else [each._replace(offset=each.offset - gap)]
    return found


def _orders(test: Value, holds: bool) -> Iterator[tuple[Value, Value, bool]]:
    """Yields floats `a` and `b` for which a test's result shows `a <= b` or a NaN, and whether it shows `a < b`."""
    if test.op == Op.FCMP and (name := test.float_predicate.name[1:]) in ("LT", "LE", "GT", "GE"):
        low, high = test.operands[:: 1 if name.startswith("L") == holds else -1]
        yield low, high, name.endswith("T") == holds
    elif test.op == (Op.AND if holds else Op.OR):
        yield from (each for part in test.operands for each in _orders(part, holds))
    elif test.op == Op.SELECT and test.operand(2 if holds else 1).constant == (not holds):
        yield from (each for at in (0, 1 if holds else 2) for each in _orders(test.operand(at), holds))


def _ceilings(value: Value, depth: int = _DEPTH) -> list[Ceiling]:
    """Finds what a float has been clamped to: constants, and converted integers less a constant."""
    if not depth or not (precision := _PRECISIONS.get(value.type.kind)):
        return []
    if (number := value.float_constant) is not None:
        return [Ceiling(constant(64, 0), math.floor(number), 0)] if math.isfinite(number) else []
    op, name = value.op, value.callee_name.removeprefix("llvm.").rpartition(".")[0]
    if op in (Op.UITOFP, Op.SITOFP):
        return [Ceiling(value.operand(0), 0, 1 << precision)]
    if op == Op.FADD and -math.inf < (added := value.operand(1).float_constant or 0) < 0:
        if value.operand(0).op not in (Op.UITOFP, Op.SITOFP):
            return _ceilings(value.operand(0), depth - 1)
        # The sum is this far below a whole number. It is not rounded up to that while half its last place is less.
        gap = math.floor(added) + 1 - added
        exact = 1 << max(precision + math.ceil(math.log2(gap)), 0)
        return [Ceiling(value.operand(0).operand(0), math.floor(added), exact)]
    is_floored = name == "maxnum" and (least := value.operand(1).float_constant) is not None and least < 1
    if is_floored or name in ("floor", "trunc"):
        return _ceilings(value.operand(0), depth - 1)
    if name == "minnum":
        return [each for part in value.arguments for each in _ceilings(part, depth - 1) if not each.may_be_nan]
    if op == Op.SELECT and (test := value.operand(0)).op == Op.FCMP:  # `clamp` has `if x > most { most } else { x }`.
        _, most, other = value.operands
        order = {FloatCompare.OGT: [other, most], FloatCompare.OLT: [most, other]}.get(test.float_predicate)
        if order == test.operands:
            return [each._replace(may_be_nan=True) for each in _ceilings(most, depth - 1) if not each.may_be_nan]
    return []
