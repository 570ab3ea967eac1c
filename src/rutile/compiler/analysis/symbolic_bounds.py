"""Symbolic range analysis: bounds a value in a launch by expressions that the launcher can compute.

In `a[row * n + k]` under `row < n` and `k < n`, the index is at most `(n - 1) * n + n - 1`, provided that this is below
2^64. A range is only true where its conditions are, and where the value is computed at all.

A range holds whole numbers, one of which equals the value modulo its width. So sums and products need no conditions,
and an operation that reads the value as signed or unsigned asks that the range lies within that type.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Expression
from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow, Guard
from rutile.compiler.analysis.float_bounds import conversion_ceilings
from rutile.compiler.analysis.induction import InductionGuards, Variable, variables
from rutile.compiler.analysis.symbols import WrappingPolynomials
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.values import Block, Compare, Op, Value

_MOST_STEPS = 300
_NARROW_BITS = 8
"""A value of no more bits has a useful range, whatever it is."""
_SMALL_STEP = 1 << 16
_ORDERS = {Compare.ULE: 0, Compare.SLE: 0, Compare.ULT: 1, Compare.SLT: 1}
"""The least difference that each comparison leaves between its sides."""
_CHOICES = {"llvm.umin": "min", "llvm.umax": "max", "llvm.smin": "min", "llvm.smax": "max"}


class Range(NamedTuple):
    """The least and the greatest that a value can be, in a launch that meets the conditions."""

    low: Expression
    high: Expression
    conditions: tuple[Expression, ...] = ()

    def given(self, *conditions: Expression) -> Range:
        return self._replace(conditions=(*self.conditions, *(each for each in conditions if each != 1)))


class SymbolicBounds:
    """The ranges of values in one block of a kernel. Bounds checks do not count, as they are what is being proven."""

    def __init__(
        self, uniform: Callable[[Value], Expression | None], flow: ControlFlow, guards: InductionGuards, block: Block
    ) -> None:
        self._uniform, self._flow, self._all_guards = uniform, flow, guards
        self._guards = [guard for guard in guards.at(block) if not guard.is_check]
        self._open: set[Value] = set()
        self._steps, self._polynomials = 0, WrappingPolynomials()
        self.unused = set(self._guards)
        """The guards that no range has taken into account."""

    def unsigned(self, value: Value) -> Range | None:
        """Gives the range of a value's bits as an unsigned number, or None if no useful one is found."""
        return self._read(value, False)

    def signed(self, value: Value) -> Range | None:
        """Gives the range of a value's bits as a signed number, or None if no useful one is found."""
        return self._read(value, True)

    def _read(self, value: Value, is_signed: bool, or_any: bool = False) -> Range | None:
        """Gives the range of a value as a signed or unsigned number. With `or_any`, it may be the type's own."""
        whole = _whole(value, is_signed)
        if (exact := self._uniform(value)) is not None:
            return _exactly(expr.signed(value.type.bits, exact) if is_signed else exact)
        if found := self._of(value, whole if or_any else None):
            return found.given(expr.at_most(whole.low, found.low), expr.at_most(found.high, whole.high))
        return None

    def _of(self, value: Value, otherwise: Range | None = None) -> Range | None:
        if self._uniform(value) is not None:
            return self._read(value, True)
        self._steps += 1
        if value in self._open or self._steps > _MOST_STEPS or not value.type.bits:
            return otherwise
        self._open.add(value)
        found = self._guarded(value, self._computed(value) or otherwise)
        self._open.remove(value)
        return found or (_whole(value, False) if value.type.bits <= _NARROW_BITS else None)

    @contextlib.contextmanager
    def _under(self, guards: Iterable[Guard], alone: bool = False) -> Iterator[None]:
        """Assumes some more guards for a while, or only those."""
        before = self._guards
        self._guards = list(dict.fromkeys([*([] if alone else before), *(g for g in guards if not g.is_check)]))
        yield
        self._guards = before

    def _guarded(self, value: Value, found: Range | None) -> Range | None:
        """Tightens a range by the guards on its value, or on that plus a constant."""
        for guard in self._guards:
            if guard.predicate != Compare.NE and (step := _added(guard.left, value)) is not None:
                found = self._limited(found, guard, step, is_below=True)
        for guard in self._guards:
            if found and guard.predicate != Compare.NE and (step := _added(guard.right, value)) is not None:
                found = self._limited(found, guard, step, is_below=False)
        for guard in self._guards:
            for own, other in ((guard.left, guard.right), (guard.right, guard.left)):
                if found and guard.predicate == Compare.NE and (step := _added(own, value)) is not None:
                    if self._uniform(other) is not None and (end := self._of(other)):
                        self.unused.discard(guard)
                        found = _without(found, expr.subtract(end.low, step))
        return found

    def _limited(self, found: Range | None, guard: Guard, step: int, is_below: bool) -> Range | None:
        """Tightens a value's range by one guard, which has `value + step` on its left if `is_below`."""
        is_signed, other = guard.predicate >= Compare.SGT, guard.right if is_below else guard.left
        if not (end := self._read(other, is_signed)) or 0 in end.conditions:  # No launch meets that.
            return found
        self.unused.discard(guard)
        (low, high, _), gap = _whole(other, is_signed), int(guard.predicate in (Compare.ULT, Compare.SLT))
        if is_below or guard.predicate == Compare.EQ:
            high = expr.subtract(end.high, gap)
        if not is_below or guard.predicate == Compare.EQ:
            low = expr.add(end.low, gap)
        low, high, period = expr.subtract(low, step), expr.subtract(high, step), 1 << other.type.bits
        if not found:
            return Range(low, high, end.conditions)
        # The guard allows other numbers too, a period away. The range must hold none of those.
        least, most = (int(each) - step for each in _ends(other, is_signed))
        apart = expr.less(found.high, least + period) if is_below else expr.at_most(found.high, most)
        if is_below and isinstance(found.low, int) and found.low >= least:
            beneath: Expression = 1
        else:
            beneath = expr.less(expr.subtract(high, period), found.low)
        low = found.low if low == least and beneath == 1 else expr.maximum(found.low, low)
        high = found.high if high == most else expr.minimum(found.high, high)
        return Range(low, high, found.conditions).given(*end.conditions, apart, beneath)

    def _computed(self, value: Value) -> Range | None:
        """Derives the range of an instruction's result from those of its operands."""
        op = value.op
        if op == Op.CALL:
            return self._result(value)
        if op == Op.PHI:
            return self._variable(value) if value.block in self._flow.bodies else self._merged(value)
        if op == Op.SELECT:
            test, *choices = value.operands
            ways = (self._flow.implied(test, holds) for holds in (True, False))
            return self._either(zip(choices, ways, strict=True))
        if op in (Op.ZEXT, Op.SEXT):
            return self._read(value.operand(0), op == Op.SEXT)
        if op == Op.TRUNC:
            return self._of(value.operand(0))
        if op in (Op.AND, Op.UREM):
            return self._remainder(value)
        if op == Op.SREM or (op == Op.ADD and _wraps_remainder(value)):
            return self._signed_remainder(value)
        if op == Op.XOR and value.operand(1).signed_constant == -1 and (a := self._of(value.operand(0))):
            return _joined(expr.subtract(-1, a.high), expr.subtract(-1, a.low), a)
        if op in (Op.ADD, Op.SUB) and (found := self._difference(value)):
            return found
        if op in (Op.ADD, Op.SUB) or (op == Op.OR and llvm.GetIsDisjoint(value)):
            a, b = map(self._of, value.operands)
            if a and b and op == Op.SUB:
                return _joined(expr.subtract(a.low, b.high), expr.subtract(a.high, b.low), a, b)
            return _joined(expr.add(a.low, b.low), expr.add(a.high, b.high), a, b) if a and b else None
        if op in (Op.MUL, Op.SHL):
            return self._product(value)
        if op not in (Op.OR, Op.LSHR, Op.UDIV) or not (a := self.unsigned(value.operand(0))):
            return None
        if op == Op.OR:
            return _joined(0, expr.add(a.high, b.high), a, b) if (b := self.unsigned(value.operand(1))) else None
        if (divisor := _power(value) if op == Op.LSHR else self._uniform(value.operand(1))) is None:
            return None
        return _joined(expr.divide(a.low, divisor), expr.divide(a.high, divisor), a)

    def _difference(self, value: Value) -> Range | None:
        """Bounds `i - k`, plus any constant, under a guard `k <= i`."""
        for guard in (each for each in self._guards if each.predicate in _ORDERS):
            sides, bits = (guard.left, guard.right), value.type.bits
            if guard.left.type.bits != bits or any(self._uniform(each) is not None for each in sides):
                continue
            less, more, own = map(self._polynomials.of, (*sides, value))
            if (step := (own + less - more).wrapped(bits).constant) is not None:
                a, b = (self._read(each, guard.predicate >= Compare.SGT) for each in sides)
                if a and b:
                    self.unused.discard(guard)
                    least = expr.maximum(expr.subtract(b.low, a.high), _ORDERS[guard.predicate])
                    return _joined(expr.add(least, step), expr.add(expr.subtract(b.high, a.low), step), a, b)
        return None

    def _product(self, value: Value) -> Range | None:
        left, right = value.operands
        if value.op == Op.SHL:
            a, b = self._of(left), None if (power := _power(value)) is None else _exactly(power)
        else:
            a, b = map(self._of, (right, left) if self._uniform(left) is not None else (left, right))
        if not a or not b:
            return None
        if isinstance(b.high, int) and b.low == b.high and b.high < 0:
            return _joined(expr.multiply(a.high, b.high), expr.multiply(a.low, b.high), a)
        found = _joined(expr.multiply(a.low, b.low), expr.multiply(a.high, b.high), a, b).given(expr.at_most(0, b.low))
        return found if b.low == b.high else found.given(expr.at_most(0, a.low))

    def _remainder(self, value: Value) -> Range | None:
        """Bounds a remainder or a masked value by its divisor or its mask, if all threads have the same one."""
        if value.op == Op.AND and (mask := value.operand(1).signed_constant or 0) < 0:  # It takes off at most `!mask`.
            if whole := self.unsigned(value.operand(0)):
                return whole._replace(low=expr.maximum(expr.subtract(whole.low, ~mask), 0))
        for operand in value.operands[value.op == Op.UREM :][::-1]:
            if (most := self._uniform(operand)) is not None:
                return Range(0, expr.subtract(most, int(value.op == Op.UREM)))
        return None

    def _signed_remainder(self, value: Value) -> Range | None:
        """Bounds `x % n` or `x.rem_euclid(n)`, if all threads have the same `n` and that is positive."""
        dividend, divisor = (value if value.op == Op.SREM else value.operand(0)).operands
        if self._uniform(divisor) is None or not (size := self.signed(divisor)):
            return None
        most = expr.subtract(size.high, 1)
        found = Range(0, most).given(expr.at_most(0, most))
        if value.op != Op.SREM:
            return found
        least = expr.subtract(0, most)
        if not (whole := self.signed(dividend)):
            return found._replace(low=least)
        return _joined(expr.maximum(least, expr.minimum(whole.low, 0)), most, found, whole)

    def _result(self, call: Value) -> Range | None:
        family, _, letter = intrinsics.name_of(call).rpartition("_")
        if letter in intrinsics.AXES:
            axis = intrinsics.AXES.index(letter)
            if count := {"global": expr.threads, "thread": expr.block, "block": expr.grid}.get(family):
                return Range(0, expr.subtract(count(axis), 1))
            if size := {"block_dim": expr.block, "grid_dim": expr.grid}.get(family):
                return _exactly(size(axis))
        if call.callee_name.startswith("llvm.fptoui.sat"):
            return self._converted(call)
        if (name := call.callee_name.rpartition(".")[0]) not in (*_CHOICES, "llvm.usub.sat"):
            return None
        a, b = (self._read(each, name.startswith("llvm.s"), or_any=True) for each in call.arguments)
        assert a and b
        if name in _CHOICES:
            return _joined(expr.apply(_CHOICES[name], a.low, b.low), expr.apply(_CHOICES[name], a.high, b.high), a, b)
        ends = (expr.maximum(expr.subtract(*pair), 0) for pair in ((a.low, b.high), (a.high, b.low)))
        return _joined(next(ends), next(ends), a, b)

    def _converted(self, call: Value) -> Range | None:
        """Bounds a float's conversion by what the float was clamped to, if all threads have the same limit."""
        for size, offset, exact, _ in conversion_ceilings(self._flow, call):
            if (known := self._uniform(size)) is not None:
                return Range(0, expr.maximum(expr.add(known, offset), 0)).given(expr.at_most(known, exact))
        return None

    def _merged(self, phi: Value) -> Range | None:
        ways = ((value, block) for value, block in phi.incoming if block in self._flow.dominator)
        return self._either((value, self._all_guards.on_edge(block, phi.block)) for value, block in ways)

    def _either(self, choices: Iterable[tuple[Value, Iterable[Guard]]]) -> Range | None:
        """Gives a range that holds each of some values, under the guards that choose it."""
        found = []
        for value, guards in choices:
            with self._under(guards):
                if not (each := self._of(value)):
                    return None
            found.append(each)
        return _joined(expr.minimum(*(e.low for e in found)), expr.maximum(*(e.high for e in found)), *found)

    def _variable(self, phi: Value) -> Range | None:
        """Bounds a variable that moves by a fixed step: by the test of its loop, or else by the loop's counter."""
        carried = variables(phi.block, self._flow.bodies[phi.block])
        if (variable := carried.get(phi)) and variable.counts_down:
            return (first := self.unsigned(variable.first)) and first._replace(low=0)
        if not variable or not variable.step or len(self._flow.latches(phi.block)) != 1:
            return None
        if found := self._counter(phi, variable):
            return found
        first, step = self._of(variable.first), self._of(variable.step)
        for counter, (start, _, one, _) in carried.items():
            if first and step and one and one.constant == 1 and self._uniform(start) is not None:
                if (counted := self._counter(counter, carried[counter])) and (now := self._guarded(counter, counted)):
                    high = expr.add(first.high, expr.multiply(expr.subtract(now.high, counted.low), step.high))
                    return _joined(first.low, high, first, step, now).given(expr.at_most(0, step.low))
        return None

    def _counter(self, phi: Value, variable: Variable) -> Range | None:
        """Bounds a variable by its first value, given that its loop goes round only while the step cannot wrap it."""
        assert variable.step
        back = self._all_guards.on_edge(self._flow.latches(phi.block)[0], phi.block)
        falls = (variable.step.signed_constant or 0) < 0
        for guard in (each for each in back if not each.is_check):
            is_floor = guard.right == phi or (guard.left == phi and guard.predicate == Compare.NE)
            is_ceiling = _added(guard.left, phi) is not None and guard.predicate not in (Compare.EQ, Compare.NE)
            if not (is_floor if falls else is_ceiling):
                continue
            is_signed = guard.predicate >= Compare.SGT
            first, whole = self._read(variable.first, is_signed), _whole(phi, is_signed)
            with self._under(back, alone=True):  # The guards of this iteration say nothing of earlier ones.
                step, held = self._of(variable.step), self._guarded(phi, whole)
            if not first or not step or not held:
                return None
            if falls:
                low = expr.add(held.low, step.low)
                found = _joined(expr.minimum(first.low, low), first.high, first, step, held)
                return found.given(expr.at_most(whole.low, low))
            high = expr.add(held.high, step.high)
            found = _joined(first.low, expr.maximum(first.high, high), first, step, held)
            return found.given(expr.at_most(0, step.low), expr.at_most(high, whole.high))
        return None


def _exactly(value: Expression) -> Range:
    return Range(value, value)


def _joined(low: Expression, high: Expression, *parts: Range) -> Range:
    """Makes a range that rests on the conditions of others."""
    return Range(low, high, tuple(test for part in parts for test in part.conditions))


def _ends(value: Value, is_signed: bool) -> tuple[int, int]:
    least = -(1 << value.type.bits - 1) if is_signed else 0
    return least, least + (1 << value.type.bits) - 1


def _whole(value: Value, is_signed: bool) -> Range:
    return Range(*_ends(value, is_signed))


def _without(found: Range, number: Expression) -> Range:
    """Takes a number off whichever end of a range it is at. Zero is looked for only at the lower end."""
    high = found.high if number == 0 else expr.subtract(found.high, expr.equal(found.high, number))
    is_high = not isinstance(number, int) and isinstance(found.low, int)
    return found._replace(low=found.low if is_high else expr.add(found.low, expr.equal(found.low, number)), high=high)


def _wraps_remainder(total: Value) -> bool:
    """Tells whether a sum is `r + if r < 0 { n.abs() } else { 0 }` for `r = x % n`, or that with a positive `n`."""
    rest, added = total.operands
    if rest.op != Op.SREM or added.op != Op.SELECT:
        return False
    test, size, zero = added.operands
    size = size.operand(0) if size.callee_name.startswith("llvm.abs.") else size
    is_negative = test.op == Op.ICMP and test.predicate == Compare.SLT and test.operand(1).constant == 0
    return is_negative and test.operand(0) == rest and size == rest.operand(1) and zero.constant == 0


def _power(shift: Value) -> int | None:
    """Gives the power of two that a shift by a constant multiplies or divides by."""
    amount = shift.operand(1).constant
    return None if amount is None or amount >= shift.type.bits else 1 << amount


def _added(total: Value, value: Value) -> int | None:
    """Gives the small constant that was added to `value` to make `total`, if there is one."""
    if total == value:
        return 0
    step = total.operand(1).signed_constant if total.op == Op.ADD and total.operand(0) == value else None
    return step if step is not None and abs(step) < _SMALL_STEP else None
