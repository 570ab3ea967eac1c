"""Bounds a loop's variable that grows in some iterations and not in others, as the length of a list does.

After `if keep { at += 1 }` has run `k` times, `at` is its first value plus a total from 0 to `k`.
"""

from __future__ import annotations

import math

from rutile.bundle import expressions as expr
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.integers import Integers
from rutile.compiler.safety.algebra.terms import NodeKind, Varies, number
from rutile.compiler.safety.symbolic.iterations import Iteration

_MAX_STEPS = 16


class Growth:
    def __init__(self, integers: Integers) -> None:
        self.integers, self.terms = integers, integers.terms
        self._sums: dict[int, tuple[Polynomial, int]] = {}
        """For a variable's atom, a sum that it equals modulo its width, and that width."""

    def bound(self, iteration: Iteration, trial: Iteration, atom: int, start: Polynomial, step: Polynomial) -> None:
        """Says what is known of the atom for a variable, from the step that it takes in a trial iteration."""
        terms, bounds, count = self.terms, self.integers.bounds, Polynomial.of(iteration.counter)
        bits = terms.nodes[atom].high.bit_length()
        steps = self._alternatives(step, bits, trial)
        if (found := self._in_units(steps, trial)) is None:
            return
        unit, multiples = found
        most = max(terms.range(each)[1] for each in multiples)
        high = most * terms.nodes[iteration.counter].high
        total = terms.fresh(NodeKind.TOTAL, 0, high, Varies.THREAD, iteration.counters)
        terms.nodes[total].holds = (terms.at_most(Polynomial.of(total), count * number(most)),)
        bounds.greatest[total] = expr.multiply(bounds.most(count), expr.maximum(*map(bounds.most, multiples)))
        self._sums[atom] = start + terms.product(Polynomial.of(total), unit), bits
        value = self.integers.read(self._sums[atom][0], bits)
        terms.nodes[atom].holds = (terms.equal(Polynomial.of(atom), value),)
        bounds.greatest[atom] = bounds.most(value)

    def _alternatives(self, step: Polynomial, bits: int, trial: Iteration) -> list[Polynomial]:
        """Lists what a step can be, by taking its choices and the variables of inner loops apart."""
        found, pending = list[Polynomial](), [step]
        while pending:
            step = pending.pop()
            atoms = [m[0] for m in step if len(m) == 1 and trial.counter in self.terms.nodes[m[0]].loops]
            opened = next(((atom, ways) for atom in atoms if (ways := self._open(atom, bits))), None)
            if opened and len(found) + len(pending) < _MAX_STEPS:
                factor, rest = step.split(opened[0])
                pending += [factor * way + rest for way in opened[1]]
            elif (step := step.wrapped(bits)) not in found:
                found.append(step)
        return found

    def _open(self, atom: int, bits: int) -> tuple[Polynomial, ...]:
        """Gives the values that an atom is always one of, modulo a width, if it has any."""
        if self.terms.nodes[atom].kind == NodeKind.CHOICE:
            return self.terms.nodes[atom].parts
        return (self._sums[atom][0],) if atom in self._sums and self._sums[atom][1] >= bits else ()

    def _in_units(self, steps: list[Polynomial], trial: Iteration) -> tuple[Polynomial, list[Polynomial]] | None:
        """Gives a unit that all steps are multiples of, and those multiples, if none of them is negative."""
        moves = [step for step in steps if step]
        if len(moves) == 1 and not self.terms.changes_in(moves[0], trial.counter):
            return moves[0], [number(1)]
        size = math.gcd(*(coefficient for step in moves for coefficient in step.values()))
        for unit in (size, -size) if moves else ():
            multiples = [Polynomial((m, c // unit) for m, c in step.items()) for step in moves]
            if all(self.terms.range(each)[0] >= 0 for each in multiples):
                return number(unit), multiples
        return None
