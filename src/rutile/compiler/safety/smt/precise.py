"""Queries that say more about their terms, for what the plain one cannot refute. They cost the solver more steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.terms import BITWISE, TRUE, Node, NodeKind, Terms, Test, Varies, atom_of, number
from rutile.compiler.safety.smt.bit_vectors import BitVectors
from rutile.compiler.safety.smt.formulas import all_of, implies, numeral, splits
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery

_DIVISIONS = (NodeKind.QUOTIENT, NodeKind.REMAINDER)
_MAX_LISTED = 256
"""The most entries of a table that the solver is told."""
_MAX_DIVISIONS = 24


def useful_queries(terms: Terms, starts: Iterable[int]) -> list[type[TwoThreadQuery]]:
    """Lists the kinds of query that each say more about these nodes than the one before."""
    nodes = [terms.nodes[each] for each in terms.below(starts)]
    kinds = {node.kind for node in nodes}
    divisors = {frozenset(node.parts[1].items()) for node in nodes if _is_variable_division(node)}
    has_rules = (
        not kinds.isdisjoint((NodeKind.TABLE, NodeKind.BITS, NodeKind.POWER))
        or any(node.kind == NodeKind.AND and any(_is_argument(terms, part) for part in node.parts) for node in nodes)
        or len(divisors) > 1
        or any(len(monomial) > 1 or c > 1 for divisor in divisors for monomial, c in divisor)
        or any(_is_quadratic(terms, monomial) for node in nodes for part in node.parts for monomial in part)
    )
    shifts = [node for node in nodes if node.kind in _DIVISIONS and (node.parts[1].constant or 0).bit_count() == 1]
    has_bits = len(shifts) > 1 or not kinds.isdisjoint(BITWISE)
    return [TwoThreadQuery, *[PreciseQuery] * has_rules, *[BitQuery] * has_bits]


def _is_argument(terms: Terms, value: Polynomial) -> bool:
    """Tells whether a value is the same in all threads, and yet not a constant."""
    return bool(value.atoms) and all(terms.nodes[atom].varies == Varies.LAUNCH for atom in value.atoms)


def _is_variable_division(node: Node) -> bool:
    return node.kind in _DIVISIONS and node.parts[1].constant is None


def _is_quadratic(terms: Terms, atoms: tuple[int, ...]) -> bool:
    """Tells whether a monomial has two factors, and neither is the same in all threads."""
    return len(atoms) == 2 and all(terms.nodes[atom].varies > Varies.LAUNCH for atom in atoms)


class _Division(NamedTuple):
    value: Polynomial
    divisor: Polynomial


class PreciseQuery(TwoThreadQuery):
    """Adds the entries of tables, and rules for masks, for nested divisions and for squares."""

    EFFORT = 4

    def _describe(self) -> None:
        rules = self._describe_masks, self._describe_shares, self._describe_divisions, self._describe_reversals
        for describe in (*rules, self._describe_tables):
            self._settle()
            describe()
        for unknown, node in self._nodes():
            if unknown % 2 and node.kind in (*BITWISE, *_DIVISIONS, NodeKind.TABLE):
                self.compare(node.parts[0], node.parts[0])  # Its lemmas show that two threads' operands differ.
        super()._describe()
        self._describe_squares()

    def _nodes(self) -> list[tuple[int, Node]]:
        return [(unknown, self.terms.nodes[unknown // 2]) for unknown in self.used]

    def _describe_masks(self) -> None:
        """Says that `i & (n - 1)` is `i % n`, and `i & n` a digit of `i`, where `n` is tested to be a power of two."""
        terms = self.terms
        masked = [
            (u, node.parts[side], node.parts[1 - side])
            for u, node in self._nodes()
            if node.kind == NodeKind.AND
            for side in (0, 1)
        ]
        for (unknown, value, mask), (power, is_power) in itertools.product(masked, self._powers_of_two()):
            bits = terms.range(value)[1].bit_length() or 1
            if fits := self._match(mask, power - number(1), bits):
                result = terms.remainder(value, power)
            elif fits := self._match(mask, power, bits):
                result = terms.choose(terms.is_odd(terms.quotient(value, power)), power, number(0))
            else:
                continue
            facts = [terms.less(number(0), power), terms.equal(Polynomial.of(unknown // 2), result)]
            lemma = terms.implies(terms.all([is_power, fits]), terms.all(facts))
            self.formula.require(self.test(lemma, unknown % 2))

    def _match(self, mask: Polynomial, wanted: Polynomial, bits: int) -> Test | None:
        """Gives a test that shows the low bits of a mask to be those of a value, if they are likely to be."""
        node = self.terms.nodes[atom_of(mask)]
        is_wide = node.kind == NodeKind.WRAPPED and (node.high - node.low).bit_length() >= bits
        if not ((node.parts[0] if is_wide else mask) - wanted).wrapped(bits):
            return TRUE
        return self.terms.equal(mask, wanted) if self._likely(mask) == self._likely(wanted) else None

    def _powers_of_two(self) -> Iterator[tuple[Polynomial, Test]]:
        """Yields the values that the kernel may test for having one bit, each with a test that shows it."""
        terms = self.terms
        for atom, node in {unknown // 2: node for unknown, node in self._nodes()}.items():
            if node.kind == NodeKind.BITS and node.detail.name == "ctpop":
                yield node.parts[0], terms.equal(Polynomial.of(atom), number(1))
            elif node.kind == NodeKind.POWER:
                yield Polynomial.of(atom), terms.at_most(node.parts[0], number(node.high.bit_length() - 1))
            elif node.kind == NodeKind.AND:
                for value, mask in (node.parts, node.parts[::-1]):
                    if self._likely(mask + number(1)) == self._likely(value):
                        is_zero = terms.equal(Polynomial.of(atom), number(0))
                        yield value, terms.all([is_zero, terms.equal(mask + number(1), value)])

    def _describe_products(self) -> None:
        """Says that `1 << k + 1` is twice `1 << k`, also in a product, in place of going through all exponents."""
        formula, powers = self.formula, [(u, node) for u, node in self._nodes() if node.kind == NodeKind.POWER]
        for (a, small), (b, large) in itertools.permutations(powers[:_MAX_DIVISIONS], 2):
            gap = (self._likely(large.parts[0]) - self._likely(small.parts[0])).constant
            if gap is None or not 0 <= gap < 8:
                continue
            exponents = self.value(small.parts[0], a % 2), self.value(large.parts[0], b % 2)
            end = min(small.high, large.high).bit_length()
            premise = f"(and (= (+ {exponents[0]} {gap}) {exponents[1]}) (< {exponents[1]} {end}))"
            others = [
                (),
                *(rest for product in list(formula.products) for factor, rest in splits(product) if factor == b),
            ]
            for rest in others if gap else [()]:
                scaled = Polynomial.of(a, *rest, times=1 << gap) - Polynomial.of(b, *rest)
                formula.require(implies(premise, f"(= {formula.text(scaled)} 0)"))
        formula.relate_products()

    def _describe_reversals(self) -> None:
        """Says that `i.reverse_bits() >> shift` tells apart any two indices that the shift takes no bits from."""
        for unknown, node in self._nodes():
            inner = self.terms.nodes[atom_of(node.parts[0]) if node.kind == NodeKind.QUOTIENT else 0]
            if (
                unknown % 2
                and unknown - 1 in self.used
                and inner.kind == NodeKind.BITS
                and inner.detail.name == "bitreverse"
            ):
                same = self.agree(Polynomial.of(unknown // 2), node.parts[1])
                for shift in range(inner.detail.bits):
                    fit = (
                        f"(< {self.value(inner.parts[0], thread)} {1 << inner.detail.bits - shift})"
                        for thread in THREADS
                    )
                    premise = all_of(same, f"(= {self.value(node.parts[1], 0)} {1 << shift})", *fit)
                    self.formula.require(implies(premise, self.agree(inner.parts[0])))

    def _describe_tables(self) -> None:
        """Lists the entries of each small table, and says of any whose entries differ that they tell indices apart."""
        reads = [
            (u, node.detail, self.value(node.parts[0], u % 2))
            for u, node in self._nodes()
            if node.kind == NodeKind.TABLE
        ]
        for unknown, entries, index in reads:
            if len(entries) <= _MAX_LISTED:
                for place, entry in enumerate(entries):
                    self.formula.require(implies(f"(= {index} {place})", f"(= v{unknown} {numeral(entry)})"))
        for (a, entries, first), (b, others, second) in itertools.combinations(reads, 2):
            if entries == others and len(set(entries)) == len(entries):
                inside = all_of(*(f"(<= 0 {index} {len(entries) - 1})" for index in (first, second)))
                self.formula.require(implies(inside, f"(= (= v{a} v{b}) (= {first} {second}))"))

    def _describe_squares(self) -> None:
        """Says how much a product grows when both its factors do, which packs the rows of a triangle."""
        products = [m for m in self.formula.products if _is_quadratic(self.terms, tuple(u // 2 for u in m))]
        for small, large in itertools.permutations(products, 2):
            if [u // 2 for u in small] == [u // 2 for u in large]:
                grow = all_of(*(f"(< (- 1) v{a} v{b})" for a, b in zip(small, large, strict=True)))
                least = f"(+ {self.formula.name(small)} v{small[0]} v{small[1]})"
                self.formula.require(implies(grow, f"(< {least} {self.formula.name(large)})"))

    def _describe_divisions(self) -> None:
        """Relates `i / (a * b)` to `i / a / b`, and then the divisions that are likely to be the same."""
        for rule in (self._nested, self._same):
            for thread, divisions in self._divisions().items():
                for first, second in itertools.permutations(divisions, 2):
                    if self._likely(first.value) == self._likely(second.value) and (lemma := rule(first, second)):
                        self.formula.require(self.test(lemma, thread))

    def _describe_shares(self) -> None:
        """Says that division by a variable keeps the order, as it must for `i * n / threads` to share out a range."""
        found = [
            (u, node)
            for u, node in self._nodes()
            if node.kind == NodeKind.QUOTIENT and _is_argument(self.terms, node.parts[1])
        ]
        for (a, first), (b, second) in itertools.permutations(found[:_MAX_DIVISIONS], 2):
            if first.parts[1] == second.parts[1] and a // 2 != b // 2:
                values = self.value(first.parts[0], a % 2), self.value(second.parts[0], b % 2)
                premise = all_of(f"(< 0 {self.value(first.parts[1], 0)})", f"(<= {' '.join(values)})")
                self.formula.require(implies(premise, f"(<= v{a} v{b})"))

    def _divisions(self) -> dict[int, list[_Division]]:
        """Lists the divisions that each thread makes."""
        found: dict[int, list[_Division]] = {0: [], 1: []}
        for unknown, node in self._nodes():
            if node.kind in _DIVISIONS and len(own := found[unknown % 2]) < _MAX_DIVISIONS:
                if (division := _Division(*node.parts)) not in own:
                    own.append(division)
        return found

    def _nested(self, inner: _Division, outer: _Division) -> Test | None:
        """Gives the lemma for two divisions of one value, if the outer divisor may be a multiple of the inner."""
        terms = self.terms
        small, large = (terms.named(self._likely(each.divisor)) for each in (inner, outer))
        if large.constant is not None or (ratio := _ratio(large, small)) is None:
            return None
        premises = [terms.equal(inner.value, outer.value), terms.less(number(0), small), terms.less(number(0), large)]
        premises += [terms.equal(inner.divisor, small), terms.equal(outer.divisor, large)]
        rows = terms.quotient(*inner)
        rest = terms.product(terms.remainder(rows, ratio), inner.divisor) + terms.remainder(*inner)
        facts = [
            terms.equal(terms.quotient(*outer), terms.quotient(rows, ratio)),
            terms.equal(terms.remainder(*outer), rest),
        ]
        return terms.implies(terms.all(premises), terms.all(facts))

    def _same(self, first: _Division, second: _Division) -> Test | None:
        """Gives the lemma that equal operands have equal results, if the divisors may be equal."""
        terms = self.terms
        if first.divisor.constant is not None or self._likely(first.divisor) != self._likely(second.divisor):
            return None
        premises = [*map(terms.equal, first, second), terms.less(number(0), first.divisor)]
        facts = (terms.equal(divide(*first), divide(*second)) for divide in (terms.quotient, terms.remainder))
        return terms.implies(terms.all(premises), terms.all(facts))

    def _likely(self, value: Polynomial) -> Polynomial:
        """Guesses what a value is if nothing wraps or is negative. A guess only chooses which lemmas to state."""
        terms, total = self.terms, Polynomial()
        for monomial, coefficient in value.items():
            factors = [self._likely_atom(atom) for atom in monomial]
            total += math.prod(factors if len(factors) == 1 else map(terms.named, factors), start=number(coefficient))
        return total

    def _likely_atom(self, atom: int) -> Polynomial:
        terms, node = self.terms, self.terms.nodes[atom]
        is_shift = node.kind == NodeKind.REMAINDER and node.parts[1].constant in (32, 64)
        if is_shift or node.kind in (NodeKind.WRAPPED, NodeKind.NAMED):
            return self._likely(node.parts[0])
        if node.kind == NodeKind.CHOICE and not node.parts[0] + node.parts[1]:  # A signed division chooses a sign.
            return self._likely(max(node.parts, key=lambda part: part[max(part)]))
        if _is_variable_division(node):
            divide = terms.quotient if node.kind == NodeKind.QUOTIENT else terms.remainder
            return divide(*map(self._likely, node.parts))
        return Polynomial.of(atom)


class BitQuery(PreciseQuery):
    """Also makes the bitwise operations exact."""

    def _describe(self) -> None:
        stated, self.logic = list(self.used), "ALL"
        self._settle()
        self._vectors = BitVectors(self)
        self._vectors.describe(self._comparisons(stated), self.formula.differences)
        super()._describe()

    def ties(self) -> list[str]:
        return self._vectors.ties

    def _comparisons(self, stated: list[int]) -> list[int]:
        """Lists the comparisons in the question itself, in the assumptions and in the limits of the loops."""
        limits = (test for _, node in self._nodes() if node.kind == NodeKind.COUNTER for test in node.holds)
        assumed = (each.test for each in self.switches.values())
        wanted = set(self.terms.below([*(unknown // 2 for unknown in stated), *limits, *assumed, *self.launch.given]))
        kinds = (NodeKind.AT_MOST_ZERO, NodeKind.ZERO)
        return [unknown for unknown, node in self._nodes() if unknown // 2 in wanted and node.kind in kinds]


def _ratio(large: Polynomial, small: Polynomial) -> Polynomial | None:
    """Divides one term by another, if that leaves a term other than 1."""
    if len(large) != 1 or len(small) != 1 or large == small:
        return None
    ((factors, unit),) = small.items()
    for atom in factors:
        large = large.split(atom)[0]
    if not large or any(coefficient % unit for coefficient in large.values()):
        return None
    return Polynomial((monomial, coefficient // unit) for monomial, coefficient in large.items())
