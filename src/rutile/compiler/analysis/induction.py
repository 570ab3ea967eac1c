"""Finds a loop's induction variables, and recovers `i < end` in a loop over `(start..end).step_by(step)`.

Rust computes that loop's trip count beforehand, as `(end - start).div_ceil(step)`, and tests only a counter.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler.analysis.control_flow import ControlFlow, Guard
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant


class Variable(NamedTuple):
    """What a loop carries from one iteration to the next."""

    first: Value
    following: Value
    step: Value | None
    """What is added to it, if that is the same each iteration."""
    counts_down: bool
    """Whether it goes down by one in each iteration, and no further than zero."""


def variables(header: Block, body: set[Block]) -> dict[Value, Variable]:
    """Gives the variables of a loop, by the phis of its header."""
    found = {}
    for phi in header.instructions():
        if phi.op != Op.PHI:
            continue
        before = {value for value, block in phi.incoming if block not in body}
        after = {value for value, block in phi.incoming if block in body}
        if len(before) == len(after) == 1:
            following, step = after.pop(), None
            if following.op == Op.ADD and phi in following.operands:
                other = following.operand(1 - following.operands.index(phi))
                step = None if other.kind == Kind.INSTRUCTION and other.block in body else other
            found[phi] = Variable(before.pop(), following, step, _counts_down(phi, following, step, body))
    return found


def _counts_down(counter: Value, following: Value, step: Value | None, body: set[Block]) -> bool:
    if following.callee_name.startswith("llvm.usub.sat"):
        return following.operand(0) == counter and following.operand(1).constant == 1
    if not step or step.signed_constant != -1:
        return False
    # Every iteration must pass a test that leaves the loop at zero, as one in the header does.
    branch = counter.block.terminator
    if branch.op != Op.BR or len(ways := counter.block.successors) != 2 or (test := branch.operand(0)).op != Op.ICMP:
        return False
    is_zero_test = (
        test.predicate in (Compare.EQ, Compare.NE) and test.operand(0) == counter and _is_zero(test.operand(1))
    )
    return is_zero_test and ways[test.predicate == Compare.NE] not in body


class InductionGuards:
    """The guards of `ControlFlow`, and the bounds on induction variables that they imply."""

    def __init__(self, flow: ControlFlow) -> None:
        self._flow = flow
        self._implied: dict[Value, list[Guard]] = {}
        self._orders: dict[Guard, Guard] = {}
        for header, body in flow.bodies.items():
            carried = variables(header, body)
            for counter, variable in carried.items():
                for test in _ends_of_count(flow, header, variable):
                    self._orders[test] = test._replace(predicate=Compare.ULT)
                if variable.counts_down:
                    self._implied[counter] = list(_bounds(carried, variable.first))

    def at(self, block: Block) -> list[Guard]:
        return self._completed(self._flow.guards(block))

    def on_edge(self, source: Block, target: Block) -> list[Guard]:
        return self._completed([*self._flow.guards(source), *self._flow.edge_guards(source, target)])

    def _completed(self, guards: list[Guard]) -> list[Guard]:
        """Adds the bounds of each loop whose counter these guards show not to be at its end."""
        counters = (
            g.left for g in guards if g.left in self._implied and g.predicate == Compare.NE and _is_zero(g.right)
        )
        orders = [self._orders[guard] for guard in guards if guard in self._orders] if self._orders else []
        return guards + orders + [guard for counter in counters for guard in self._implied[counter]]


def _ends_of_count(flow: ControlFlow, header: Block, variable: Variable) -> Iterator[Guard]:
    """Yields `i + 1 != n` if that is how a loop from zero goes round, as `fold` does, and `n` is not zero."""
    if not _is_zero(variable.first) or not variable.step or variable.step.constant != 1:
        return
    latch, *others = flow.latches(header)
    for test in () if others else flow.edge_guards(latch, header):
        end = test.right
        if test.predicate == Compare.NE and test.left == variable.following:
            sides = set(map(unextended, end.operands)) if end.op == Op.SUB else {end, constant(end.type.bits, 0)}
            unequal = ({each.left, each.right} for each in flow.guards(header) if each.predicate == Compare.NE)
            if sides in unequal:
                yield test


def _bounds(carried: dict[Value, Variable], trip_count: Value) -> Iterator[Guard]:
    """Yields an upper bound for each induction variable of a loop with this trip count, where one can be found."""
    for index, (start, _, step, _) in carried.items():
        if step is None:
            continue
        if trip_count.constant and start.constant is not None and step.constant is not None:
            if (last := start.constant + (trip_count.constant - 1) * step.constant) < 1 << index.type.bits:
                yield Guard(Compare.ULE, index, constant(index.type.bits, last), False)
        elif end := _constant_end(trip_count, start, step):
            yield Guard(Compare.ULT, index, constant(index.type.bits, end), False)
        elif (distance := _dividend(trip_count, step)) and (end := _end(distance, start)):
            yield Guard(Compare.ULT, index, end, False)


def _constant_end(trip_count: Value, start: Value, step: Value) -> int | None:
    """Gives the end of a range whose trip count LLVM has folded to `(end + step - 1 - start) / step`."""
    whole = _divided(_without_casts(trip_count), step, Op.UDIV)
    if not whole or not step.constant or (whole := unextended(whole)).op != Op.SUB or not llvm.GetNUW(whole):
        return None
    total = whole.operand(0).constant or 0
    return (
        total - step.constant + 1
        if step.constant <= total < 1 << start.type.bits and _is_same(whole.operand(1), start)
        else None
    )


def _dividend(trip_count: Value, step: Value) -> Value | None:
    """Finds a value such that the trip count is at most `value.div_ceil(step)`."""
    trip_count = _without_casts(trip_count)
    if (rounded_up := _divided(trip_count, step, Op.UDIV)) and rounded_up.op == Op.ADD and step.constant:
        return rounded_up.operand(0) if rounded_up.operand(1).constant == step.constant - 1 else None
    if trip_count.op != Op.ADD:
        return None
    for quotient, carry in (trip_count.operands, trip_count.operands[::-1]):
        test, whole = unextended(carry), _divided(_without_casts(quotient), step, Op.UDIV)
        if whole and test.op == Op.ICMP and test.predicate == Compare.NE and _is_zero(test.operand(1)):
            if _divided(unextended(test.operand(0)), step, Op.UREM) == whole:
                return whole
    return None


def _divided(value: Value, step: Value, op: Op) -> Value | None:
    """Gives the dividend, if a value is a quotient or a remainder by `step`, perhaps as a shift or a mask."""
    if value.op == op and _is_same(value.operand(1), step):
        return value.operand(0)
    if value.op == (Op.LSHR if op == Op.UDIV else Op.AND) and (number := value.operand(1).constant) is not None:
        size = 1 << min(number, 64) if op == Op.UDIV else number + 1
        return value.operand(0) if size == step.constant and size.bit_count() == 1 else None
    return None


def _end(distance: Value, start: Value) -> Value | None:
    """Gives the end of a range, from its start and its length."""
    if _is_zero(start):
        return distance
    distance = _without_casts(distance)
    is_difference = distance.callee_name.startswith("llvm.usub.sat") or (
        distance.op == Op.SUB and llvm.GetNUW(distance)
    )
    return distance.operand(0) if is_difference and _is_same(distance.operand(1), start) else None


def unextended(value: Value) -> Value:
    return unextended(value.operand(0)) if value.op == Op.ZEXT else value


def _without_casts(value: Value) -> Value:
    """Strips zero extensions, truncations and constant limits, which gives a value that is no smaller."""
    is_limited = value.callee_name.startswith("llvm.umin.") and value.operand(1).constant is not None
    return _without_casts(value.operand(0)) if is_limited or value.op in (Op.ZEXT, Op.TRUNC) else value


def _is_same(a: Value, b: Value) -> bool:
    return unextended(a) == unextended(b) or (a.constant is not None and a.constant == b.constant)


def _is_zero(value: Value) -> bool:
    return value.constant == 0
