"""Lemmas about products, beyond those that every query has."""

from __future__ import annotations

import itertools

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.guesses import likely
from rutile.compiler.safety.algebra.terms import BITWISE, DIVISIONS, NodeKind
from rutile.compiler.safety.smt.formulas import all_of, implies, splits
from rutile.compiler.safety.smt.queries import TwoThreadQuery


def plain_factors(query: TwoThreadQuery) -> None:
    """Equates `q * |n|`, which a signed division has, with `q * n`. Other lemmas need a shared factor."""
    terms, formula = query.terms, query.formula
    for product in list(formula.products):
        for factor, rest in splits(product):
            own = Polynomial.of(factor // 2)
            if terms.nodes[factor // 2].kind in (NodeKind.CHOICE, NodeKind.WRAPPED) and terms.is_argument(own):
                if (guess := query.lift(terms.named(likely(terms, own)), 0)) != Polynomial.of(factor):
                    same = f"(= {formula.name(product)} {formula.text(guess * Polynomial.of(*rest))})"
                    formula.require(implies(f"(= v{factor} {formula.text(guess)})", same))


def operands(query: TwoThreadQuery) -> None:
    """Factors the difference of two threads' operands, which may show that they are not equal."""
    for unknown, node in query.nodes(*BITWISE, *DIVISIONS, NodeKind.TABLE):
        if unknown % 2:
            query.compare(node.parts[0], node.parts[0])


def squares(query: TwoThreadQuery) -> None:
    """Says how much a product grows when both its factors do, which packs the rows of a triangle."""
    formula = query.formula
    products = [each for each in formula.products if query.terms.is_quadratic([unknown // 2 for unknown in each])]
    for small, large in itertools.permutations(products, 2):
        if [unknown // 2 for unknown in small] == [unknown // 2 for unknown in large]:
            grow = all_of(*(f"(< (- 1) v{a} v{b})" for a, b in zip(small, large, strict=True)))
            formula.require(
                implies(grow, f"(< (+ {formula.name(small)} v{small[0]} v{small[1]}) {formula.name(large)})")
            )
