"""Lemmas about the usual uses of powers of two. They spare the solver most bit vectors, which are slow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.guesses import likely
from rutile.compiler.safety.algebra.terms import TRUE, NodeKind, Terms, Test, atom_of, number
from rutile.compiler.safety.smt.formulas import all_of, implies, splits
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery

_MAX_POWERS, _MAX_GAP = 24, 7


def masks(query: TwoThreadQuery) -> None:
    """Says that `i & (n - 1)` is `i % n`, and `i & n` a digit of `i`, where `n` is tested to be a power of two."""
    terms = query.terms
    masked = [(u, node.parts[side], node.parts[1 - side]) for u, node in query.nodes(NodeKind.AND) for side in (0, 1)]
    for (unknown, value, mask), (power, is_power) in itertools.product(masked, _powers_of_two(query)):
        bits = terms.range(value)[1].bit_length() or 1
        if fits := _match(terms, mask, power - number(1), bits):
            result = terms.remainder(value, power)
        elif fits := _match(terms, mask, power, bits):
            result = terms.choose(terms.is_odd(terms.quotient(value, power)), power, number(0))
        else:
            continue
        facts = [terms.less(number(0), power), terms.equal(Polynomial.of(unknown // 2), result)]
        query.formula.require(query.test(terms.implies(terms.all([is_power, fits]), terms.all(facts)), unknown % 2))


def _match(terms: Terms, mask: Polynomial, wanted: Polynomial, bits: int) -> Test | None:
    """Gives a test that shows the low bits of a mask to be those of a value, if they are likely to be."""
    node = terms.nodes[atom_of(mask)]
    is_wide = node.kind == NodeKind.WRAPPED and (node.high - node.low).bit_length() >= bits
    if not ((node.parts[0] if is_wide else mask) - wanted).wrapped(bits):
        return TRUE
    return terms.equal(mask, wanted) if likely(terms, mask) == likely(terms, wanted) else None


def _powers_of_two(query: TwoThreadQuery) -> Iterator[tuple[Polynomial, Test]]:
    """Yields the values that the kernel may test for having one bit, each with a test that shows it."""
    terms = query.terms
    for atom, node in {u // 2: node for u, node in query.nodes(NodeKind.BITS, NodeKind.POWER, NodeKind.AND)}.items():
        if node.kind == NodeKind.POWER:
            yield Polynomial.of(atom), terms.at_most(node.parts[0], number(node.high.bit_length() - 1))
        elif node.kind == NodeKind.AND:
            for value, mask in (node.parts, node.parts[::-1]):
                if likely(terms, mask + number(1)) == likely(terms, value):
                    is_zero = terms.equal(Polynomial.of(atom), number(0))
                    yield value, terms.all([is_zero, terms.equal(mask + number(1), value)])
        elif node.detail.name == "ctpop":
            yield node.parts[0], terms.equal(Polynomial.of(atom), number(1))


def logarithms(query: TwoThreadQuery) -> None:
    """Says what a count of leading or trailing zeros shows of a value, and which values have one bit."""
    counts = [(u, node) for u, node in query.nodes(NodeKind.BITS) if node.detail.name in ("ctlz", "cttz", "ctpop")]
    if all(node.detail.name == "ctpop" for _, node in counts):
        return
    for unknown, node in counts:
        (name, bits), value = node.detail, query.value(node.parts[0], unknown % 2)
        is_power = [f"(= {value} {1 << bit})" for bit in range(bits)]
        if name == "ctpop":
            query.formula.require(f"(= (= v{unknown} 1) (or {' '.join(is_power)}))")
        for bit in range(bits):
            if name == "cttz":
                query.formula.require(implies(is_power[bit], f"(= v{unknown} {bit})"))
            elif name == "ctlz":
                query.formula.require(f"(= (<= {1 << bit} {value}) (< v{unknown} {bits - bit}))")


def reversals(query: TwoThreadQuery) -> None:
    """Says that `i.reverse_bits() >> shift` tells apart any two indices that the shift takes no bits from."""
    for unknown, node in query.nodes(NodeKind.QUOTIENT):
        inner = query.terms.nodes[atom_of(node.parts[0])]
        if unknown % 2 and inner.kind == NodeKind.BITS and inner.detail.name == "bitreverse":
            same, bits = query.agree(Polynomial.of(unknown // 2), node.parts[1]), inner.detail.bits
            for shift in range(bits):
                fit = (f"(< {query.value(inner.parts[0], thread)} {1 << bits - shift})" for thread in THREADS)
                premise = all_of(same, f"(= {query.value(node.parts[1], 0)} {1 << shift})", *fit)
                query.formula.require(implies(premise, query.agree(inner.parts[0])))


def doublings(query: TwoThreadQuery) -> None:
    """Says that `1 << k + 1` is twice `1 << k`, also in a product."""
    terms, formula = query.terms, query.formula
    for (a, small), (b, large) in itertools.permutations(query.nodes(NodeKind.POWER)[:_MAX_POWERS], 2):
        gap = (likely(terms, large.parts[0]) - likely(terms, small.parts[0])).constant
        if gap is None or not 0 <= gap <= _MAX_GAP:
            continue
        lower, upper = query.value(small.parts[0], a % 2), query.value(large.parts[0], b % 2)
        premise = all_of(f"(= (+ {lower} {gap}) {upper})", f"(< {upper} {min(small.high, large.high).bit_length()})")
        others = [rest for product in formula.products for factor, rest in splits(product) if factor == b and gap]
        for rest in ((), *others):
            scaled = Polynomial.of(a, *rest, times=1 << gap) - Polynomial.of(b, *rest)
            formula.require(implies(premise, f"(= {formula.text(scaled)} 0)"))
