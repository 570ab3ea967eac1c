"""Writes formulas of linear integer arithmetic as SMT-LIB text.

Solvers are erratic on products of unknowns. So each product is an unknown of its own, tied to its factors by a few true
statements. If there is no solution even so, there is none with real products.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from rutile.compiler.analysis.symbols import Monomial, Polynomial
from rutile.compiler.safety.algebra.terms import number

_MAX_PAIRS = 400


def numeral(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


def all_of(*tests: str) -> str:
    return f"(and true {' '.join(tests)})"


def implies(premise: str, conclusion: str) -> str:
    return f"(=> {premise} {conclusion})"


class Formula:
    """A list of declarations and assertions over numbered unknowns.

    Unknowns `2 * n` and `2 * n + 1` are two threads' values of the same atom.
    """

    def __init__(self, counts_to_two: bool) -> None:
        self._counts_to_two = counts_to_two
        self.lines: list[str] = []
        self.products: list[Monomial] = []
        self.differences: list[Polynomial] = []
        """The differences of indices that have been factored, and their parts."""
        self._known: set[Monomial] = set()
        self._ranges: dict[int, tuple[int, int]] = {}
        self._factored: set[frozenset[tuple[Monomial, int]]] = set()

    def require(self, test: str) -> None:
        self.lines.append(f"(assert {test})")

    def declare(self, unknown: int, low: int, high: int) -> str:
        """Declares an integer unknown with its range, and gives its name."""
        self._ranges[unknown] = low, high
        self.lines.append(f"(declare-const v{unknown} Int)(assert (<= {numeral(low)} v{unknown} {numeral(high)}))")
        return f"v{unknown}"

    def text(self, polynomial: Polynomial) -> str:
        """Writes a polynomial as a linear term."""
        terms = []
        for monomial, coefficient in polynomial.items():
            if not monomial:
                terms.append(numeral(coefficient))
            elif coefficient == 1:
                terms.append(self.name(monomial))
            else:
                terms.append(f"(* {numeral(coefficient)} {self.name(monomial)})")
        return terms[0] if len(terms) == 1 else f"(+ 0 0 {' '.join(terms)})"

    def name(self, monomial: Monomial) -> str:
        """Gives the name of a monomial. A new product is declared, with the lemmas that tie it to its factors."""
        name = "v" + "_".join(map(str, monomial))
        if len(monomial) > 1 and monomial not in self._known:
            self._known.add(monomial)
            self.products.append(monomial)
            ends = [math.prod(corner) for corner in itertools.product(*(self._ranges[each] for each in monomial))]
            self.lines.append(
                f"(declare-const {name} Int)(assert (<= {numeral(min(ends))} {name} {numeral(max(ends))}))"
            )
            for factor, rest in splits(monomial):
                other = self.name(rest)
                self._scale(other, f"v{factor}", name)
                self.require(f"(=> (= v{factor} 1) (= {name} {other}))")
        return name

    def _scale(self, unit: str, count: str, product: str, premise: str = "true") -> None:
        """Asserts a lemma about `product = count * unit`: a whole number of units is none, or at least one."""
        self.require(
            f"(=> {premise} (and (=> (= {count} 0) (= {product} 0))"
            f" (=> (and (>= {unit} 0) (> {count} 0)) (>= {product} {unit}))"
            f" (=> (and (>= {unit} 0) (< {count} 0)) (<= (+ {product} {unit}) 0))))"
        )
        if self._counts_to_two:
            for rows, size in ((count, product), (f"(- {count})", f"(- {product})")):
                several = implies(f"(and (>= {unit} 0) (> {rows} 1))", f"(>= {size} (* 2 {unit}))")
                self.require(implies(premise, all_of(implies(f"(= {rows} 1)", f"(= {size} {unit})"), several)))

    def factor(self, difference: Polynomial, rewrite: Callable[[Polynomial], Iterable[Polynomial]]) -> None:
        """Reads a difference of indices as `n * rows + columns` in each possible way, and adds lemmas for those."""
        key = frozenset(difference.items())
        if key in self._factored or len(self._factored) > _MAX_PAIRS:
            return
        self._factored.add(key)
        self.differences.append(difference)
        for unit in sorted({atom for monomial in difference if len(monomial) > 1 for atom in monomial}):
            count, rest = difference.split(unit)
            if len(count) > 1:
                count = Polynomial((m, c // math.gcd(*count.values())) for m, c in count.items())
                self._scale(f"v{unit}", self.text(count), self.text(count * Polynomial.of(unit)))
                self.factor(count, rewrite)
                self.factor(rest, rewrite)
        planes = collections.Counter(
            rest for monomial in difference if len(monomial) > 2 for _, rest in splits(monomial)
        )
        for plane in (plane for plane, uses in planes.items() if uses > 1):  # As `nx * ny` is in `z * nx * ny`.
            count = functools.reduce(lambda rest, unit: rest.split(unit)[0], plane, difference)
            count = Polynomial((m, c // math.gcd(*count.values())) for m, c in count.items())
            self._scale(self.name(plane), self.text(count), self.text(count * Polynomial.of(*plane)))
        for other in rewrite(difference):
            self.factor(other, rewrite)

    def relate_products(self) -> None:
        """Adds lemmas that order the products which share a factor."""
        groups: dict[int, list[tuple[int, Monomial, Monomial]]] = {}
        for monomial in self.products:
            for factor, rest in splits(monomial):
                groups.setdefault(factor // 2, []).append((factor, rest, monomial))
        pairs = [pair for group in groups.values() for pair in itertools.combinations(group[:_MAX_PAIRS], 2)]
        if len(pairs) > _MAX_PAIRS:
            pairs.sort(key=lambda pair: self._remoteness(pair[0][2], pair[1][2]))
        for (a, rest_a, of_a), (b, rest_b, of_b) in pairs[:_MAX_PAIRS]:
            count, product = (f"(- {self.name(x)} {self.name(y)})" for x, y in ((rest_a, rest_b), (of_a, of_b)))
            self._scale(f"v{a}", count, product, f"(= v{a} v{b})")

    def _remoteness(self, first: Monomial, second: Monomial) -> int:
        """Ranks two products by how seldom a proof compares such. Last come different ones in different threads."""
        if [unknown // 2 for unknown in first] == [unknown // 2 for unknown in second]:
            return 0
        return len({unknown % 2 for unknown in (*first, *second) if unknown ^ 1 in self._ranges})

    def fixing(self, unknown: int, value: int) -> str:
        """Writes the equations that the products of an unknown satisfy, given its value."""
        equations = [
            f"(= {self.name(monomial)} {self.text(Polynomial.of(*rest) * number(value))})"
            for monomial in self.products
            for factor, rest in splits(monomial)
            if factor == unknown
        ]
        return all_of(*equations)


def splits(monomial: Monomial) -> Iterator[tuple[int, Monomial]]:
    """Yields each distinct factor of a monomial, with the product of the others."""
    for index, factor in enumerate(monomial):
        if factor not in monomial[:index]:
            yield factor, monomial[:index] + monomial[index + 1 :]
