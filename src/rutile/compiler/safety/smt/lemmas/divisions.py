"""Lemmas that relate one division to another."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.guesses import likely
from rutile.compiler.safety.algebra.terms import DIVISIONS, NodeKind, Terms, Test, number
from rutile.compiler.safety.smt.formulas import all_of, implies
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery

_MAX_DIVISIONS = 24


class _Division(NamedTuple):
    value: Polynomial
    divisor: Polynomial


def order(query: TwoThreadQuery) -> None:
    """Says that division by a variable keeps the order, as it must for `i * n / threads` to share out a range."""
    found = [(u, node) for u, node in query.nodes(NodeKind.QUOTIENT) if query.terms.is_argument(node.parts[1])]
    for (a, first), (b, second) in itertools.permutations(found[:_MAX_DIVISIONS], 2):
        if first.parts[1] == second.parts[1] and first is not second:
            values = query.value(first.parts[0], a % 2), query.value(second.parts[0], b % 2)
            premise = all_of(f"(< 0 {query.value(first.parts[1], 0)})", f"(<= {' '.join(values)})")
            query.formula.require(implies(premise, f"(<= v{a} v{b})"))


def nesting(query: TwoThreadQuery) -> None:
    """Relates `i / (a * b)` to `i / a / b`, and then the divisions that are likely to be the same."""
    for rule in (_nested, _same):
        for thread in THREADS:
            _apply(query, rule, thread)


def _apply(query: TwoThreadQuery, rule: Callable[[Terms, _Division, _Division], Test | None], thread: int) -> None:
    """States a rule's lemma for each two divisions that a thread is likely to make of one value."""
    terms, divisions = query.terms, list[_Division]()
    for unknown, node in query.nodes(*DIVISIONS):
        if unknown % 2 == thread and _Division(*node.parts) not in divisions:
            divisions.append(_Division(*node.parts))
    for first, second in itertools.permutations(divisions[:_MAX_DIVISIONS], 2):
        if likely(terms, first.value) == likely(terms, second.value) and (lemma := rule(terms, first, second)):
            query.formula.require(query.test(lemma, thread))


def _nested(terms: Terms, inner: _Division, outer: _Division) -> Test | None:
    """Gives the lemma for two divisions of one value, if the outer divisor may be a multiple of the inner."""
    small, large = (terms.named(likely(terms, each.divisor)) for each in (inner, outer))
    if large.constant is not None or (ratio := _ratio(large, small)) is None:
        return None
    premises = [terms.equal(inner.value, outer.value), terms.less(number(0), small), terms.less(number(0), large)]
    premises += [terms.equal(inner.divisor, small), terms.equal(outer.divisor, large)]
    rows = terms.quotient(*inner)
    rest = terms.product(terms.remainder(rows, ratio), inner.divisor) + terms.remainder(*inner)
    facts = terms.equal(terms.quotient(*outer), terms.quotient(rows, ratio)), terms.equal(terms.remainder(*outer), rest)
    return terms.implies(terms.all(premises), terms.all(facts))


def _same(terms: Terms, first: _Division, second: _Division) -> Test | None:
    """Gives the lemma that equal operands have equal results, if the divisors may be equal."""
    if first.divisor.constant is not None or likely(terms, first.divisor) != likely(terms, second.divisor):
        return None
    premises = [*map(terms.equal, first, second), terms.less(number(0), first.divisor)]
    facts = (terms.equal(divide(*first), divide(*second)) for divide in (terms.quotient, terms.remainder))
    return terms.implies(terms.all(premises), terms.all(facts))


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
