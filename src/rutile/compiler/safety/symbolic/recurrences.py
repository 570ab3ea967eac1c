"""Expresses a loop's induction variables in terms of its counter, and bounds its trip count.

This is a small counterpart of LLVM's scalar evolution. A trial iteration, in which each variable is an atom, shows what
one iteration does to them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Expression
from rutile.compiler.analysis.control_flow import Guard
from rutile.compiler.analysis.loops import Loop
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Compare, Kind, Op, Value
from rutile.compiler.safety.algebra.integers import limits
from rutile.compiler.safety.algebra.terms import TRUE, NodeKind, Test, atom_of, number
from rutile.compiler.safety.symbolic.evaluation import Evaluation
from rutile.compiler.safety.symbolic.growth import Growth
from rutile.compiler.safety.symbolic.iterations import Iteration
from rutile.compiler.safety.symbolic.protocol import SymbolicThread


class _Affine(NamedTuple):
    """The affine recurrence `start + counter * step`."""

    start: Polynomial
    step: Polynomial


class _Limit(NamedTuple):
    """An upper bound on a counter, as a test for the solver, as a constant, and as a launch expression."""

    test: Test
    most: int
    on_host: Expression


class Recurrences:
    def __init__(self, execution: SymbolicThread, values: Evaluation) -> None:
        self.values = values
        self.execution, self.terms, self.integers = execution, execution.terms, execution.integers
        self._trials: dict[Iteration, Iteration] = {}
        self._growth = Growth(self.integers)

    def needs_peeling(self, loop: Loop) -> bool:
        """Tells whether the first iteration sets an integer for good, as in `step_by`, and so must run apart."""
        return any(phi.type.bits and self._is_set_once(loop, phi) for phi in _variables(loop))

    def _is_set_once(self, loop: Loop, phi: Value) -> bool:
        """Tells whether the back edge gives a variable a loop-invariant value."""
        following = _incoming(phi, loop, is_first=False)
        return following.kind != Kind.INSTRUCTION or following.block not in loop.blocks

    def first(self, iteration: Iteration, phi: Value) -> Polynomial:
        """Gives a variable's value before an iteration, or before the first of those that it stands for."""
        assert iteration.outer and iteration.loop
        if iteration.previous:
            return self.following(iteration.previous, phi)
        return self.values.of(iteration.outer, _incoming(phi, iteration.loop, is_first=True))

    def following(self, iteration: Iteration, phi: Value) -> Polynomial:
        """Gives the value that an iteration leaves in a variable for the next."""
        assert iteration.loop
        following = _incoming(phi, iteration.loop, is_first=False)
        return self.values.operand(iteration, iteration.loop.latch.terminator, following)

    def variable(self, iteration: Iteration, phi: Value) -> Polynomial:
        """Gives the value of a phi in a loop's header: a closed form in the counter, or failing that an atom."""
        assert iteration.loop
        terms, values = self.terms, self.values
        if not iteration.counter or (iteration.previous and self._is_set_once(iteration.loop, phi)):
            return self.first(iteration, phi)
        if iteration in self._trials and (phi.type.bits or phi.type.is_pointer):
            count = Polynomial.of(iteration.counter)
            if affine := self._affine(iteration, phi):
                return affine.start + terms.product(count, affine.step)
            if turns := self._in_turn(iteration, phi):
                turn, value = terms.remainder(count, number(len(turns))), turns[0]
                for place, other in enumerate(turns[1:], 1):
                    value = terms.choose(terms.equal(turn, number(place)), other, value)
                return value
            if (taken := self._by_chunks(iteration, phi)) is not None:
                return self.first(iteration, phi) + taken
            if phi.type.bits != 1 and (affine := self._affine(iteration, phi, before_last=True)):
                goes_on = terms.all(values.test(iteration, flag) * sign for flag, sign in self._flags(iteration))
                last = Polynomial.of(values.unknown(iteration, phi, NodeKind.CARRIED))
                return terms.choose(goes_on, affine.start + terms.product(count, affine.step), last)
        atom = values.unknown(iteration, phi, NodeKind.CARRIED)
        if (trial := self._trials.get(iteration)) and (phi.type.bits > 1 or phi.type.is_pointer):
            step = terms.given(self.following(trial, phi) - values.of(trial, phi), self._passed(iteration))
            self._growth.bound(iteration, trial, atom, self.first(iteration, phi), step)
        return Polynomial.of(atom)

    def _passed(self, iteration: Iteration) -> set[Test]:
        """Gives what is true of a trial iteration that is not the last."""
        back = self.execution.back(self._trials[iteration])
        return self.terms.conjuncts(back.route | back.known if back else ())

    def _flags(self, iteration: Iteration) -> list[tuple[Value, int]]:
        """Finds the flags that end the loop, as that of `a..=b` does. The sign is 1 if the loop goes on while it is
        set.
        """
        assert iteration.loop
        trial, passed, test = self._trials[iteration], self._passed(iteration), self.values.test
        flags = (phi for phi in _variables(iteration.loop) if phi.type.bits == 1)
        return [(flag, sign) for flag in flags for sign in (1, -1) if test(trial, flag) * sign in passed]

    def _affine(self, iteration: Iteration, phi: Value, before_last: bool = False) -> _Affine | None:
        """Gives a variable's recurrence, if its step is the same in every iteration.

        With `before_last`, the recurrence need not hold in an iteration that a flag ends.
        """
        terms, trial = self.terms, self._trials[iteration]
        step = self.following(trial, phi) - self.values.of(trial, phi)
        if terms.changes_in(step, trial.counter):
            flags = self._flags(iteration) if before_last else []
            later = terms.conjuncts(terms.is_odd(self.following(trial, flag)) * sign for flag, sign in flags)
            step = self._with_trip_counts(trial, terms.given(step, self._passed(iteration) | later))
            if terms.changes_in(step, trial.counter):
                return None
        return _Affine(self.first(iteration, phi), step.wrapped(phi.type.bits) if phi.type.bits else step)

    def _with_trip_counts(self, trial: Iteration, step: Polynomial) -> Polynomial:
        """Replaces the counters of inner loops, which have ended, in the step of an index that runs through them."""
        for inner in [each for each in self._trials if each.outer is trial and each.counter in step.atoms]:
            if (count := self._trip_count(inner)) is not None:
                factor, rest = step.split(inner.counter)
                step = self.terms.product(count, factor) + rest
        return step

    def _trip_count(self, iteration: Iteration) -> Polynomial | None:
        """Gives the counter's value after a loop, if one linear test of the counter is all that ends it."""
        terms, back = self.terms, self.execution.back(iteration)
        if back is None or len(tests := back.route - iteration.start.route) != 1:
            return None
        (test,) = tests
        if (node := terms.nodes[abs(test)]).kind == NodeKind.AT_MOST_ZERO:
            rises = test > 0
        elif node.kind == NodeKind.ZERO and test < 0:  # A loop that has ended at an equality was short of it before.
            rises = node.parts[0].get((iteration.counter,), 0) > 0
        else:
            return None
        # The loop goes on while this is at most zero.
        excess = node.parts[0] + number(test < 0) if rises else number(1) - node.parts[0]
        factor, rest = excess.split(iteration.counter)
        if (factor.constant or 0) <= 0 or terms.changes_in(rest, iteration.counter):
            return None
        return terms.extreme(terms.quotient(factor - rest, factor), number(0), is_least=False)

    def _in_turn(self, iteration: Iteration, phi: Value) -> list[Polynomial]:
        """Lists the values that a variable takes in turn, if it does, as the index of a double or triple buffer."""
        assert iteration.loop
        ring = [phi]
        while (following := _incoming(ring[-1], iteration.loop, is_first=False)) not in ring:
            if following.op != Op.PHI or following.block != phi.block:
                second = self._alternating(iteration, phi) if len(ring) == 1 else None
                return [] if second is None else [self.first(iteration, phi), second]
            ring.append(following)
        return [self.first(iteration, each) for each in ring] if following == phi else []

    def _alternating(self, iteration: Iteration, phi: Value) -> Polynomial | None:
        """Gives a variable's value in odd iterations, if it is computed so as to alternate between two."""
        assert iteration.loop
        trial, values = self._trials[iteration], self.values
        following = _incoming(phi, iteration.loop, is_first=False)
        if following.op == Op.XOR and following.operand(0) == phi:
            flips = values.of(trial, following.operand(1))
            if not self.terms.changes_in(flips, trial.counter):
                return self.integers.binary(Op.XOR, self.first(iteration, phi), flips, phi.type.bits)
        both = self.following(trial, phi) + values.of(trial, phi)
        return None if self.terms.changes_in(both, trial.counter) else both - self.first(iteration, phi)

    def _by_chunks(self, iteration: Iteration, phi: Value) -> Polynomial | None:
        """Gives how far a variable has moved, if its step is `left.min(n)` and `left` falls by it, as in `chunks`."""
        terms, trial = self.terms, self._trials[iteration]

        def step(variable: Value) -> Polynomial:
            return self.following(trial, variable) - self.values.of(trial, variable)

        match list(step(phi).items()):
            case [((chunk,), times)] if terms.nodes[chunk].detail == "min":
                for left, size in itertools.permutations(terms.nodes[chunk].parts):
                    node = terms.nodes[atom_of(left)]
                    if node.kind != NodeKind.CARRIED or node.detail[0] is not trial or terms.range(size)[0] < 0:
                        continue
                    if step(node.detail[1]) == Polynomial.of(chunk, times=-1) and not terms.changes_in(
                        size, trial.counter
                    ):
                        whole = self.integers.read(self.first(iteration, node.detail[1]), node.high.bit_length())
                        taken = terms.product(Polynomial.of(iteration.counter), size)
                        return terms.extreme(taken, whole, is_least=True) * number(times)
        return None

    def bound(self, iteration: Iteration) -> None:
        """Limits a new iteration's counter by the tests that every earlier iteration has passed."""
        assert iteration.outer and iteration.loop
        trial = self._trials[iteration] = self.execution.new_iteration(
            iteration.outer, iteration.loop, iteration.start, iteration.previous
        )
        found = [
            limit
            for guard in dict.fromkeys(self._guards(trial, iteration.loop))
            if all(self._is_visible(trial, side) for side in (guard.left, guard.right))
            for limit in self._limits(iteration, guard)
        ]
        node = self.terms.nodes[iteration.counter]
        node.holds = tuple(limit.test for limit in found)
        self.integers.bounds.greatest[iteration.counter] = expr.minimum(node.high, *(limit.on_host for limit in found))
        node.high = min([node.high, *(limit.most for limit in found)])

    def _guards(self, trial: Iteration, loop: Loop) -> Iterator[Guard]:
        """Yields the guards on the way to the loop's back edge. Ways that this iteration cannot take are left out."""
        flow, block = self.execution.flow, loop.latch
        yield from flow.edge_guards(block, loop.header)
        while block != loop.header:
            arrivals = self.execution.arrivals(trial, block) if self.execution.loop_of[block] is loop else []
            if len(arrivals) == 1 and arrivals[0].iteration is trial:
                yield from flow.edge_guards(arrivals[0].source, block)
                block = arrivals[0].source
            else:
                block = flow.dominator[block]

    def _is_visible(self, iteration: Iteration, value: Value) -> bool:
        """Tells whether a value is defined in this iteration or in one around it."""
        loop = self.execution.loop_of.get(value.block) if value.kind == Kind.INSTRUCTION else None
        return any(each.loop is loop for each in iteration.outwards())

    def _affine_operand(self, iteration: Iteration, value: Value) -> _Affine | None:
        """Gives a value's recurrence, if it grows by one step, modulo its width, in each iteration but the last."""
        trial = self._trials[iteration]
        affine = _Affine(Polynomial(), Polynomial())
        simplified = self.terms.given(self.values.of(trial, value), self._passed(iteration))
        for monomial, coefficient in simplified.items():
            term = Polynomial({monomial: coefficient})
            start, step = term, Polynomial()
            if self.terms.changes_in(term, trial.counter):
                node = self.terms.nodes[atom_of(Polynomial({monomial: 1}))]
                if node.kind != NodeKind.CARRIED or node.detail[0] is not trial:
                    return None
                phi = node.detail[1]
                if (phi.type.bits or 64) < (value.type.bits or 64):
                    return None
                part = self._affine(iteration, phi, before_last=True)
                if part is None:
                    return None
                start, step = part.start * number(coefficient), part.step * number(coefficient)
            affine = _Affine(affine.start + start, affine.step + step)
        return affine

    def _limits(self, iteration: Iteration, guard: Guard) -> Iterator[_Limit]:
        """Yields the bounds on the counter that follow from one guard of the back edge."""
        sides, signed = [guard.left, guard.right], guard.predicate >= Compare.SGT
        if guard.predicate == Compare.NE:
            yield from self._until_equal(iteration, *sides)
        elif guard.predicate != Compare.EQ and guard.left.type.bits:
            for moving, direction in ((0, 1), (1, -1)):
                value, end = sides[moving], sides[1 - moving]
                if value.op == (Op.SEXT if signed else Op.ZEXT):
                    value = value.operand(0)
                if (
                    self._is_visible(iteration, value)
                    and (affine := self._affine_operand(iteration, value))
                    and affine.step
                ):
                    if (fixed := self._affine_operand(iteration, end)) and not fixed.step:
                        last = self.integers.read(fixed.start, end.type.bits, signed) * number(direction)
                        last -= number(guard.predicate in (Compare.ULT, Compare.SLT))
                        yield self._until_past(iteration, affine, last, value.type.bits, signed, direction)

    def _until_equal(self, iteration: Iteration, left: Value, right: Value) -> Iterator[_Limit]:
        """Bounds the counter of a loop that goes on while two values differ."""
        if left.type.is_pointer and not self.values.is_comparable(left, right):
            return
        if (a := self._affine_operand(iteration, left)) and (b := self._affine_operand(iteration, right)):
            bits = left.type.bits or 64
            step, gap = (a.step - b.step).wrapped(bits).constant, (b.start - a.start).wrapped(bits)
            if step and all(coefficient % step == 0 for coefficient in gap.values()):
                trip_count = self.integers.read(Polynomial((m, c // step) for m, c in gap.items()), bits)
                test = self.terms.at_most(Polynomial.of(iteration.counter), trip_count)
                yield _Limit(test, self.terms.range(trip_count)[1], self.integers.bounds.most(trip_count))

    def _until_past(
        self, iteration: Iteration, affine: _Affine, last: Polynomial, bits: int, signed: bool, sign: int
    ) -> _Limit:
        """Bounds the counter of a loop that goes on while `sign * affine` is at most `last`, unless a step wraps."""
        terms, integers, bounds = self.terms, self.integers, self.integers.bounds
        count, zero, (low, high) = Polynomial.of(iteration.counter), number(0), limits(bits, signed)
        start = integers.read(affine.start, bits, signed) * number(sign)
        step = integers.read(affine.step * number(sign), bits)
        edge = high if sign > 0 else -low
        never_wraps = terms.at_most(last + step, number(edge))
        if bits >= 32:
            integers.offer(iteration.counter, last + step, None, edge)
        previous = start + terms.product(count, step) - step
        test = terms.implies(never_wraps, terms.any([terms.equal(count, zero), terms.at_most(previous, last)]))
        unbounded, least_step = terms.nodes[iteration.counter].high, terms.range(step)[0]
        most = (
            max(terms.range(last - start)[1] // least_step + 1, 0) if never_wraps == TRUE and least_step else unbounded
        )
        stride = bounds.least(step)
        holds = expr.all_of(expr.at_most(bounds.most(last + step), edge), expr.less(0, stride))
        trip_count = expr.maximum(0, expr.add(expr.divide(bounds.most(last - start), stride), 1))
        return _Limit(test, most, expr.select(holds, trip_count, unbounded))


def _variables(loop: Loop) -> Iterator[Value]:
    """Yields the phis of a loop's header."""
    return itertools.takewhile(lambda instruction: instruction.op == Op.PHI, loop.header.instructions())


def _incoming(phi: Value, loop: Loop, is_first: bool) -> Value:
    """Gives what a phi takes on entry to its loop, or else from the back edge."""
    return next(value for value, block in phi.incoming if (block == loop.entry) == is_first)
