"""Models LLVM's operations on machine integers with whole numbers.

A polynomial equals its value only modulo the value's width, so sums and products need no care. Whatever looks at the
value itself, as a comparison or a division does, first reads it into the type's range.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Condition, Expression
from rutile.compiler.analysis.symbols import Polynomial, wrap_message
from rutile.compiler.llvm.values import Compare, Op
from rutile.compiler.safety.algebra.launch import Assumption, Cost, Launch
from rutile.compiler.safety.algebra.launch_bounds import LaunchBounds, is_usually_true
from rutile.compiler.safety.algebra.terms import TRUE, NodeKind, Terms, Test, Varies, atom_of, number

_NARROW = 31
"""Fewer bits than this are meant to wrap, so no launch is asked to prevent it."""
_MAX_RUNS = 4
"""The most runs of ones in a mask that is followed exactly."""
_COUNTING, _MOVING = ("ctpop", "ctlz", "cttz"), ("bitreverse", "bswap", "fshl", "fshr")


class BitOperation(NamedTuple):
    """The detail of a `NodeKind.BITS`: one of LLVM's intrinsics, and the width of its operands."""

    name: str
    bits: int


def limits(bits: int, signed: bool) -> tuple[int, int]:
    """Gives the least and the greatest value of an integer type."""
    low = -(1 << bits - 1) if signed else 0
    return low, low + (1 << bits) - 1


class Integers:
    def __init__(self, terms: Terms, launch: Launch) -> None:
        self.terms, self.launch, self.bounds = terms, launch, LaunchBounds(terms)
        self.offers: dict[int, list[Assumption]] = {}
        """For a node, the assumptions that would keep it from wrapping."""
        self._unbounded: set[int] = set()
        """The nodes for which everyday launches would fail the check."""

    def read(self, value: Polynomial, bits: int, signed: bool = False) -> Polynomial:
        """Gives the number that a machine integer stands for, by wrapping a polynomial into the type's range."""
        terms, (low, high) = self.terms, limits(bits, signed)
        least, most = terms.range(value)
        if least < low or most > high:
            value = value.wrapped(bits)
            least, most = terms.range(value)
        self.launch.note_strides(value)
        if (wraps := (least - low) >> bits) == (most - low) >> bits:
            return value - number(wraps << bits)
        if bits < _NARROW:
            return terms.remainder(value - number(low), number(1 << bits)) + number(low)
        atom = terms.add(NodeKind.WRAPPED, low, high, (value,))
        if atom not in self.offers:
            # The solver follows a value below zero. Only `n - 1` and the like may be assumed not to go there.
            is_simple = len(value.keys() - {()}) == 1 and value[max(value)] > 0 and self.bounds.value(value) is not None
            self.offers[atom] = []
            self.offer(atom, value, low if signed or is_simple else -1 << bits, high)
            if not (signed or is_simple) and any(len(monomial) > 1 for monomial in value):
                # Where there are no rows, `(rows - 1) * n + i` wraps to far beyond the others, unless `n` is huge.
                floor = -1 << bits - 2
                check = expr.at_most(floor, self.bounds.least(value))
                self._offer(atom, terms.at_most(number(floor), value), check, wrap_message(bits), Cost.NOT_NEGATIVE)
        return Polynomial.of(atom)

    def offer(self, atom: int, value: Polynomial, low: int | None, high: int | None) -> None:
        """Lets a proof that uses the atom assume that the value is in a range."""
        terms, bounds, (least, most) = self.terms, self.bounds, self.terms.range(value)
        bits = max(abs(low or 0) - 1, high or 0).bit_length()
        if high is not None and most > high:
            check = expr.at_most(bounds.most(value), high)
            if not self._offer(atom, terms.at_most(value, number(high)), check, wrap_message(bits)):
                self._unbounded.add(atom)
        if low is not None and least < low:
            message = wrap_message(bits) if low else self._below_zero_message(value)
            self._offer(atom, terms.at_most(number(low), value), expr.at_most(low, bounds.least(value)), message)

    def _below_zero_message(self, value: Polynomial) -> str:
        """Words the condition that an unsigned value, such as `n - 1`, does not go below zero."""
        least = -value.get((), 0)
        node = self.terms.nodes[atom_of(value + number(least))]
        if node.kind == NodeKind.INPUT and node.detail.name:
            return f"is proven safe only if `{node.detail.name}` is {f'at least {least}' if least else 'not negative'}"
        return "computes an index that would wrap below zero in this launch: check the sizes"

    def _offer(self, atom: int, test: Test, check: Expression, message: str, cost: Cost = Cost.NO_WRAP) -> bool:
        """Offers an assumption, unless everyday launches would fail its check. Tells whether it did."""
        if abs(test) == TRUE or not is_usually_true(check):
            return False
        assumption = Assumption(cost, test, Condition(check, message))
        if assumption not in self.offers.setdefault(atom, []):
            self.offers[atom].append(assumption)
        return True

    def offer_under(self, value: Polynomial, guards: Iterable[Test]) -> None:
        """Lets a proof rule out wrapping in a value that only its guards bound, as `k < n` does `i * n + k`."""
        terms = self.terms
        for atom in sorted(self._unbounded.intersection(terms.below(value.atoms))):
            if (node := terms.nodes[atom]).kind == NodeKind.WRAPPED:
                inside = set(terms.below(node.parts[0].atoms))
                limits = {free: (guard, most) for free, guard, most in self._upper_limits(guards) if free in inside}
                bounds = self.bounds.under({free: most for free, (_, most) in limits.items()})
                test = terms.implies(
                    terms.all(guard for guard, _ in limits.values()), terms.at_most(node.parts[0], number(node.high))
                )
                check = expr.at_most(bounds.most(node.parts[0]), node.high)
                self._offer(atom, test, check, wrap_message(node.high.bit_length()))

    def _upper_limits(self, guards: Iterable[Test]) -> Iterator[tuple[int, Test, Expression]]:
        """Yields each unsigned atom that a guard keeps below a value that the launcher knows, with both of those."""
        nodes = self.terms.nodes
        for test in sorted(self.terms.conjuncts(guards), key=abs, reverse=True):
            if nodes[abs(test)].kind == NodeKind.AT_MOST_ZERO:
                excess = nodes[abs(test)].parts[0] if test > 0 else number(1) - nodes[abs(test)].parts[0]
                for atom in sorted(excess.atoms):
                    factor, rest = excess.split(atom)
                    if factor.constant == 1 and nodes[atom].varies > Varies.LAUNCH and nodes[atom].low >= 0:
                        if (most := self.bounds.value(number(0) - rest)) is not None:
                            yield atom, test, most

    def compare(self, predicate: Compare, left: Polynomial, right: Polynomial, bits: int) -> Test:
        """Compares two machine integers, as `icmp` does."""
        signed = predicate >= Compare.SGT
        return self.ordered(predicate, self.read(left, bits, signed), self.read(right, bits, signed))

    def ordered(self, predicate: Compare, left: Polynomial, right: Polynomial) -> Test:
        """Compares two whole numbers."""
        if predicate in (Compare.EQ, Compare.NE):
            equal = self.terms.equal(left, right)
            return equal if predicate == Compare.EQ else -equal
        if "G" in predicate.name:
            left, right = right, left
        return self.terms.at_most(left, right) if predicate.name.endswith("E") else self.terms.less(left, right)

    def binary(self, op: int, left: Polynomial, right: Polynomial, bits: int) -> Polynomial | None:
        """Applies one of LLVM's binary operations. Gives None for one that is not modelled."""
        terms = self.terms
        match op:
            case Op.ADD:
                return left + right.wrapped(bits) if right.constant else left + right
            case Op.SUB:
                return left - right
            case Op.MUL:
                return terms.product(left, right).wrapped(bits)
            case Op.SHL:
                return terms.product(left, self._power(right, bits)).wrapped(bits)
            case Op.LSHR | Op.ASHR:
                return terms.quotient(self.read(left, bits, op == Op.ASHR), self._power(right, bits))
            case Op.UDIV | Op.UREM:
                divide = terms.quotient if op == Op.UDIV else terms.remainder
                return divide(self.read(left, bits), self.read(right, bits))
            case Op.SDIV | Op.SREM:
                return self._signed_division(op, self.read(left, bits, True), self.read(right, bits, True))
            case Op.AND | Op.OR | Op.XOR:
                if left.constant is not None:
                    left, right = right, left
                return self._bitwise(op, left, right, bits)
        return None

    def _signed_division(self, op: int, left: Polynomial, right: Polynomial) -> Polynomial:
        """Gives a quotient that is rounded towards zero, or its remainder."""
        terms, zero = self.terms, number(0)
        negative = [terms.less(side, zero) for side in (left, right)]
        sizes = [terms.absolute(side) for side in (left, right)]
        if op == Op.SREM:
            result, flips = terms.remainder(*sizes), negative[0]
        else:
            result = terms.quotient(*sizes)
            flips = terms.any([terms.all([negative[0], -negative[1]]), terms.all([-negative[0], negative[1]])])
        return terms.choose(flips, zero - result, result)

    def _power(self, exponent: Polynomial, bits: int) -> Polynomial:
        """Gives two to the power of a shift. A shift by the width or more has no value, so any will do."""
        terms, exponent = self.terms, self.read(exponent, bits)
        low, high = (min(end, bits - 1) for end in terms.range(exponent))
        if low == high:
            return number(1 << low)
        atom = terms.add(NodeKind.POWER, 1 << low, 1 << high, (exponent,))
        terms.nodes[atom].holds = tuple(
            terms.implies(terms.equal(exponent, number(n)), terms.equal(Polynomial.of(atom), number(1 << n)))
            for n in range(low, high + 1)
        )
        return Polynomial.of(atom)

    def _bitwise(self, op: int, left: Polynomial, right: Polynomial, bits: int) -> Polynomial:
        """Applies `and`, `or` or `xor`: exactly for a simple mask, and otherwise as an atom with known bounds."""
        terms = self.terms
        if right.constant is not None and (both := self._masked(left, right.constant % (1 << bits), bits)) is not None:
            if op == Op.XOR and right.constant % (1 << bits) == (1 << bits) - 1:
                return number(-1) - left
            return both if op == Op.AND else left + right - both * number(1 if op == Op.OR else 2)
        left, right = self.read(left, bits), self.read(right, bits)
        if op == Op.AND:
            for value, mask in ((left, right), (right, left)):
                if terms.nodes[atom_of(mask + number(1))].kind == NodeKind.POWER:
                    return terms.remainder(value, mask + number(1))
        highs = [terms.range(side)[1] for side in (left, right)]
        if op == Op.XOR:
            atom = terms.add(NodeKind.XOR, 0, (1 << max(highs).bit_length()) - 1, (left, right))
            own = Polynomial.of(atom)
            terms.nodes[atom].holds = tuple(
                terms.at_most(a, b + c) for a, b, c in ((own, left, right), (left, right, own), (right, own, left))
            )
            return own
        atom = terms.add(NodeKind.AND, 0, min(highs), (left, right))
        own = Polynomial.of(atom)
        terms.nodes[atom].holds = (terms.at_most(own, left), terms.at_most(own, right))
        if op == Op.AND:
            return own
        if not all(any(terms.nodes[each].varies > Varies.LAUNCH for each in side.atoms) for side in (left, right)):
            return left + right - own
        # As a sum, the steps of a Morton code would each be an adder to the solver.
        union = terms.add(NodeKind.OR, 0, (1 << max(highs).bit_length()) - 1, (left, right))
        terms.nodes[union].holds = (terms.equal(Polynomial.of(union), left + right - own),)
        return Polynomial.of(union)

    def _masked(self, value: Polynomial, mask: int, bits: int) -> Polynomial | None:
        """Gives `value & mask` as a sum of bit fields, unless the mask has too many."""
        runs = [run.span() for run in re.finditer("1+", f"{mask:b}"[::-1])]
        is_merged = any(self.terms.nodes[atom].kind == NodeKind.OR for atom in value.atoms)
        if len(runs) > (1 if is_merged else _MAX_RUNS) and value.constant is None:
            return None
        fields = (self.terms.quotient(self.read(value, end), number(1 << at)) * number(1 << at) for at, end in runs)
        return sum(fields, Polynomial())

    def exactly(self, name: str, left: Polynomial, right: Polynomial, bits: int) -> tuple[Polynomial, int, int]:
        """Gives the true result of `uadd`, `ssub`, `smul` and so on, and the range in which it fits."""
        left, right = (self.read(side, bits, name[0] == "s") for side in (left, right))
        if "mul" in name:
            result = self.terms.product(left, right)
        elif "add" in name:
            result = left + right
        else:
            result = left - right
        return result, *limits(bits, name[0] == "s")

    def intrinsic(self, name: str, operands: list[Polynomial], bits: int) -> Polynomial | None:
        """Applies one of LLVM's integer intrinsics, such as `umin`. Gives None for one that is not modelled."""
        terms = self.terms
        if name in ("umin", "umax", "smin", "smax"):
            left, right = (self.read(operand, bits, name[0] == "s") for operand in operands)
            return terms.extreme(left, right, is_least=name.endswith("min"))
        if name in ("uadd.sat", "usub.sat", "sadd.sat", "ssub.sat"):
            result, low, high = self.exactly(name, operands[0], operands[1], bits)
            return terms.extreme(terms.extreme(result, number(low), is_least=False), number(high), is_least=True)
        if name == "abs":
            return terms.absolute(self.read(operands[0], bits, signed=True))
        if name in (*_COUNTING, *_MOVING) and bits > 1:
            parts = tuple(self.read(operand, bits) for operand in operands[: 1 if name in _COUNTING else 3])
            high = bits if name in _COUNTING else (1 << bits) - 1
            return Polynomial.of(terms.add(NodeKind.BITS, 0, high, parts, detail=BitOperation(name, bits)))
        return None
