"""What a proof talks about: polynomials in whole numbers, and tests on them.

A polynomial's atoms number the nodes of one table. So does a test, whose negation is its negative. Nothing here wraps,
and every node has a value in every thread, whether or not the thread computes it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rutile.compiler.analysis.symbols import Polynomial

Test: TypeAlias = int
TRUE, FALSE = 1, -1


class Varies(enum.IntEnum):
    """The largest group of threads that is known to agree on a value."""

    LAUNCH = 0
    BLOCK = 1
    WARP = 2
    THREAD = 3


class NodeKind(enum.Enum):
    """What a node stands for."""

    AT_MOST_ZERO = enum.auto()
    ZERO = enum.auto()
    ALL = enum.auto()

    INPUT = enum.auto()
    """A parameter, or a part of the thread's position."""
    NAMED = enum.auto()
    """Equal to its part. It keeps a long sum from being multiplied out."""
    CHOICE = enum.auto()
    """Its first part if its test is true, and otherwise its second."""
    QUOTIENT = enum.auto()
    """Rounded down. It says nothing if the divisor is not positive."""
    REMAINDER = enum.auto()
    WRAPPED = enum.auto()
    """Its part, moved into its own range by a multiple of that range's length."""
    XOR = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    POWER = enum.auto()
    """Two to the power of its part."""
    BITS = enum.auto()
    """An intrinsic that counts or moves the bits of its parts."""
    TABLE = enum.auto()
    """The entry of a constant table that its part is the index of. It says nothing if there is no such entry."""

    COUNTER = enum.auto()
    """The iterations that a loop has finished: so far, or before the one in which the thread left it."""
    PHASE = enum.auto()
    """The barriers passed before a loop's iteration, where iterations differ in how many they have."""
    CARRIED = enum.auto()
    """A variable of a loop that follows no known pattern."""
    TOTAL = enum.auto()
    """The steps that such a variable has taken."""
    FUNCTION = enum.auto()
    """Known only to follow from its parts, as a float or an element of an input does."""
    LOAD = enum.auto()
    """From memory that is proven free of races. Its parts are the address and the phases."""
    VOTE = enum.auto()
    """The result of a ballot of the full warp."""
    UNKNOWN = enum.auto()
    MEMBER = enum.auto()
    """Which of several accesses a thread makes."""


DIVISIONS = (NodeKind.QUOTIENT, NodeKind.REMAINDER)
BITWISE = (NodeKind.XOR, NodeKind.AND, NodeKind.OR, NodeKind.POWER, NodeKind.BITS)


@dataclass(eq=False)
class Node:
    """An atom or a test, with the interval that its value lies in."""

    kind: NodeKind
    parts: tuple[Polynomial, ...]
    tests: tuple[Test, ...]
    low: int
    high: int
    varies: Varies
    loops: frozenset[int]
    """The counters of the loops in which it may change."""
    detail: Any = None
    holds: tuple[Test, ...] = ()
    """What is always true of it."""

    def children(self) -> Iterator[int]:
        for part in self.parts:
            yield from sorted(part.atoms)
        yield from map(abs, self.tests)


def number(value: int) -> Polynomial:
    return Polynomial.of(times=value)


def atom_of(polynomial: Polynomial) -> int:
    """Gives the atom that a polynomial consists of, or 0 if it is anything else."""
    match list(polynomial.items()):
        case [((atom,), 1)]:
            return atom
    return 0


class Terms:
    """The table of nodes, and constructors that fold what intervals alone decide. Nodes are hash-consed."""

    def __init__(self) -> None:
        self.nodes = [Node(NodeKind.ALL, (), (), 0, 1, Varies.LAUNCH, frozenset())] * 2
        self._known: dict[Hashable, int] = {}

    def add(
        self,
        kind: NodeKind,
        low: int,
        high: int,
        parts: tuple[Polynomial, ...] = (),
        tests: tuple[Test, ...] = (),
        detail: Hashable = None,
    ) -> int:
        """Gives the node that these parts determine. Asking twice gives the same one."""
        key = (kind, low, high, tuple(frozenset(part.items()) for part in parts), tests, detail)
        if key not in self._known:
            node = Node(kind, parts, tests, low, high, Varies.LAUNCH, frozenset(), detail)
            for child in node.children():
                node.varies = max(node.varies, self.nodes[child].varies)
                node.loops |= self.nodes[child].loops
            self._known[key] = len(self.nodes)
            self.nodes.append(node)
        return self._known[key]

    def fresh(
        self,
        kind: NodeKind,
        low: int,
        high: int,
        varies: Varies,
        loops: frozenset[int] = frozenset(),
        detail: Any = None,
    ) -> int:
        """Makes a node that is distinct from every other."""
        self.nodes.append(Node(kind, (), (), low, high, varies, loops, detail))
        return len(self.nodes) - 1

    def below(self, starts: Iterable[int]) -> list[int]:
        """Lists these nodes, and all that they are made of."""
        found = list(dict.fromkeys(map(abs, starts)))
        seen = set(found)
        for each in found:
            for child in self.nodes[each].children():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def changes_in(self, polynomial: Polynomial, counter: int) -> bool:
        """Tells whether a polynomial may change between the iterations of a counter's loop."""
        return any(counter in self.nodes[atom].loops for atom in polynomial.atoms)

    def is_argument(self, value: Polynomial) -> bool:
        """Tells whether a value is the same in all threads, and yet not a constant."""
        return bool(value.atoms) and all(self.nodes[atom].varies == Varies.LAUNCH for atom in value.atoms)

    def is_quadratic(self, factors: Sequence[int]) -> bool:
        """Tells whether a monomial has two factors, and neither is the same in all threads."""
        return len(factors) == 2 and all(self.nodes[atom].varies > Varies.LAUNCH for atom in factors)

    def range(self, polynomial: Polynomial) -> tuple[int, int]:
        """Gives the least and the greatest value of a polynomial, by interval arithmetic."""
        least = most = 0
        for monomial, coefficient in polynomial.items():
            low = high = coefficient
            for atom in monomial:
                node = self.nodes[atom]
                ends = (low * node.low, low * node.high, high * node.low, high * node.high)
                low, high = min(ends), max(ends)
            least, most = least + low, most + high
        return least, most

    def at_most(self, left: Polynomial, right: Polynomial) -> Test:
        difference = left - right
        low, high = self.range(difference)
        if high <= 0 or low > 0:
            return TRUE if high <= 0 else FALSE
        if difference[max(difference)] < 0:  # One node serves a comparison and its opposite.
            return -self.add(NodeKind.AT_MOST_ZERO, 0, 1, (number(1) - difference,))
        return self.add(NodeKind.AT_MOST_ZERO, 0, 1, (difference,))

    def less(self, left: Polynomial, right: Polynomial) -> Test:
        return -self.at_most(right, left)

    def equal(self, left: Polynomial, right: Polynomial) -> Test:
        difference = left - right
        low, high = self.range(difference)
        if low > 0 or high < 0 or low == high:
            return TRUE if low == high == 0 else FALSE
        if low == 0 or high == 0:
            return self.at_most(left, right) if low == 0 else self.at_most(right, left)
        return self.add(NodeKind.ZERO, 0, 1, (difference if difference[max(difference)] > 0 else right - left,))

    def within(self, value: Polynomial, low: int, high: int) -> Test:
        return self.all([self.at_most(number(low), value), self.at_most(value, number(high))])

    def all(self, tests: Iterable[Test]) -> Test:
        parts = set(tests) - {TRUE}
        if FALSE in parts or any(-part in parts for part in parts):
            return FALSE
        if len(parts) <= 1:
            return max(parts, default=TRUE)
        return self.add(NodeKind.ALL, 0, 1, tests=tuple(sorted(parts)))

    def any(self, tests: Iterable[Test]) -> Test:
        return -self.all(-test for test in tests)

    def implies(self, premise: Test, conclusion: Test) -> Test:
        return self.any([-premise, conclusion])

    def choose(self, test: Test, first: Polynomial, second: Polynomial) -> Polynomial:
        """Gives `first` where a test is true, and `second` elsewhere. Their common terms stay outside the choice."""
        if abs(test) == TRUE or first == second:
            return second if test == FALSE else first
        if test < 0:
            test, first, second = -test, second, first
        common = Polynomial((m, c) for m, c in first.items() if m and second.get(m) == c)
        first, second = first - common, second - common
        ends = (*self.range(first), *self.range(second))
        return common + Polynomial.of(self.add(NodeKind.CHOICE, min(ends), max(ends), (first, second), (test,)))

    def conjuncts(self, tests: Iterable[Test]) -> set[Test]:
        """Gives these tests, and the members of each that is a conjunction."""
        found = list(tests)
        for test in found:
            if test > 0 and self.nodes[test].kind == NodeKind.ALL:
                found += self.nodes[test].tests
        return set(found)

    def given(self, value: Polynomial, tests: set[Test]) -> Polynomial:
        """Simplifies a value by making the choices that these tests decide."""
        result = Polynomial()
        for monomial, coefficient in value.items():
            term = Polynomial.of(*monomial)
            if (node := self.nodes[atom_of(term)]).kind == NodeKind.CHOICE and tests & {node.tests[0], -node.tests[0]}:
                term = self.given(node.parts[node.tests[0] not in tests], tests)
            result += term * number(coefficient)
        return result

    def extreme(self, first: Polynomial, second: Polynomial, is_least: bool) -> Polynomial:
        """Gives the minimum of two values, or their maximum."""
        test = self.at_most(first, second) if is_least else self.at_most(second, first)
        if abs(test) == TRUE:
            return first if test == TRUE else second
        low, high = map(min if is_least else max, self.range(first), self.range(second))
        return Polynomial.of(
            self.add(NodeKind.CHOICE, low, high, (first, second), (test,), "min" if is_least else "max")
        )

    def absolute(self, value: Polynomial) -> Polynomial:
        (low, high), negated = self.range(value), number(0) - value
        if low >= 0 or high <= 0:
            return value if low >= 0 else negated
        test = self.at_most(number(0), value)
        return Polynomial.of(self.add(NodeKind.CHOICE, 0, max(high, -low), (value, negated), (test,), "max"))

    def as_number(self, test: Test) -> Polynomial:
        """Gives 1 where a test is true, and 0 elsewhere."""
        return self.choose(test, number(1), number(0))

    def is_odd(self, value: Polynomial) -> Test:
        """Tests the lowest bit of a value, which undoes `as_number`."""
        node = self.nodes[atom_of(value)]
        if node.kind == NodeKind.CHOICE and [part.constant for part in node.parts] in ([0, 1], [1, 0]):
            return node.tests[0] if node.parts[0] else -node.tests[0]
        return -self.equal(self.remainder(value, number(2)), number(0))

    def named(self, value: Polynomial) -> Polynomial:
        """Gives a value as one term, through a new atom if it has several."""
        if len(value) <= 1 and all(len(monomial) <= 3 for monomial in value):
            return value
        return Polynomial.of(self.add(NodeKind.NAMED, *self.range(value), (value,)))

    def product(self, left: Polynomial, right: Polynomial) -> Polynomial:
        """Multiplies two values. Sums are not multiplied out, so that `row * n` stays one term whatever `row` is."""
        if left.constant is not None or right.constant is not None:
            return left * right
        sizes = [math.gcd(*side.values()) for side in (left, right)]
        left, right = (
            Polynomial((m, c // size) for m, c in side.items()) for side, size in zip((left, right), sizes, strict=True)
        )
        return self.named(left) * self.named(right) * number(math.prod(sizes))

    def quotient(self, value: Polynomial, divisor: Polynomial) -> Polynomial:
        """Divides and rounds down. The multiples of a constant divisor are taken out first."""
        if (known := divisor.constant) is None or known <= 0:
            return self._divided(value, divisor)[0]
        whole, rest = _multiples(value, known)
        low, high = (end // known for end in self.range(rest))
        if low == high:
            return whole + number(low)
        inner = self.nodes[atom_of(rest)]
        if inner.kind == NodeKind.QUOTIENT and (earlier := inner.parts[1].constant):
            return whole + self.quotient(inner.parts[0], number(earlier * known))
        if self.range(rest)[0] < 0 <= self.range(value)[0] or self.range(whole)[0] + low < 0 <= self.range(value)[0]:
            whole, rest, (low, high) = Polynomial(), value, (end // known for end in self.range(value))
        return whole + Polynomial.of(self.add(NodeKind.QUOTIENT, low, high, (rest, divisor)))

    def remainder(self, value: Polynomial, divisor: Polynomial) -> Polynomial:
        """Gives what `quotient` leaves."""
        if (known := divisor.constant) is None or known <= 0:
            return self._divided(value, divisor)[1]
        rest = _multiples(value, known)[1]
        low, high = (end // known for end in self.range(rest))
        if low == high:
            return rest - number(low * known)
        return Polynomial.of(self.add(NodeKind.REMAINDER, 0, known - 1, (rest, divisor)))

    def _divided(self, value: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """Gives the quotient and the remainder for a divisor that is not a positive constant."""
        (low, high), parts = self.range(value), (value, divisor)
        largest = max(self.range(divisor)[1] - 1, 0)
        atoms = (
            self.add(NodeKind.QUOTIENT, min(low, 0), max(high, 0), parts),
            self.add(NodeKind.REMAINDER, 0, largest if low < 0 else min(largest, high), parts),
        )
        quotient, remainder = map(Polynomial.of, atoms)
        divides = [self.equal(value, self.product(quotient, divisor) + remainder), self.less(remainder, divisor)]
        for atom in atoms:
            self.nodes[atom].holds = (self.implies(self.less(number(0), divisor), self.all(divides)),)
        return quotient, remainder


def _multiples(value: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial]:
    """Splits a value into `(a, b)` such that it is `a * divisor + b`."""
    whole = Polynomial((m, c // divisor) for m, c in value.items() if (not m or c % divisor == 0) and c // divisor)
    return whole, value - whole * number(divisor)
