"""Guesses what a term is if nothing wraps or is negative. A guess only chooses which lemmas are worth stating."""

from __future__ import annotations

import math

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.terms import DIVISIONS, NodeKind, Terms, number

_WIDTHS = (32, 64)
"""Rust takes the count of a shift modulo the width."""


def likely(terms: Terms, value: Polynomial) -> Polynomial:
    total = Polynomial()
    for monomial, coefficient in value.items():
        factors = [_likely_atom(terms, atom) for atom in monomial]
        total += math.prod(factors if len(factors) == 1 else map(terms.named, factors), start=number(coefficient))
    return total


def _likely_atom(terms: Terms, atom: int) -> Polynomial:
    node = terms.nodes[atom]
    is_shift = node.kind == NodeKind.REMAINDER and node.parts[1].constant in _WIDTHS
    if is_shift or node.kind in (NodeKind.WRAPPED, NodeKind.NAMED):
        return likely(terms, node.parts[0])
    if node.kind == NodeKind.CHOICE and not node.parts[0] + node.parts[1]:  # A signed division chooses a sign.
        return likely(terms, max(node.parts, key=lambda part: part[max(part)]))
    if node.kind in DIVISIONS and node.parts[1].constant is None:
        divide = terms.quotient if node.kind == NodeKind.QUOTIENT else terms.remainder
        return divide(*(likely(terms, part) for part in node.parts))
    return Polynomial.of(atom)
