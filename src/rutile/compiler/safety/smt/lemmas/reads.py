"""Lemmas about what is read from memory that never changes."""

from __future__ import annotations

import itertools

from rutile.compiler.safety.algebra.terms import NodeKind
from rutile.compiler.safety.smt.formulas import all_of, implies, numeral
from rutile.compiler.safety.smt.queries import TwoThreadQuery
from rutile.compiler.safety.symbolic.evaluation import Read

_MAX_LISTED = 256
"""The most entries of a table that the solver is told."""
_MAX_READS = 8


def tables(query: TwoThreadQuery) -> None:
    """Lists the entries of each small table, and says of any whose entries differ that they tell indices apart."""
    require = query.formula.require
    reads = [(u, node.detail, query.value(node.parts[0], u % 2)) for u, node in query.nodes(NodeKind.TABLE)]
    for unknown, entries, index in reads:
        for place, entry in enumerate(entries if len(entries) <= _MAX_LISTED else ()):
            require(implies(f"(= {index} {place})", f"(= v{unknown} {numeral(entry)})"))
    for (a, entries, first), (b, others, second) in itertools.combinations(reads, 2):
        if entries == others and len(set(entries)) == len(entries):
            inside = all_of(*(f"(<= 0 {index} {len(entries) - 1})" for index in (first, second)))
            require(implies(inside, f"(= (= v{a} v{b}) (= {first} {second}))"))


def inputs(query: TwoThreadQuery) -> None:
    """Says that different loads agree at one address, as a cell's test of itself and its neighbour's test of it do."""
    reads = [(u, node) for u, node in query.nodes(NodeKind.FUNCTION) if isinstance(node.detail, Read)]
    for (a, first), (b, second) in itertools.combinations(reads[:_MAX_READS], 2):
        if first is not second and first.detail == second.detail:
            addresses = query.value(first.parts[0], a % 2), query.value(second.parts[0], b % 2)
            query.formula.require(implies(f"(= {' '.join(addresses)})", f"(= v{a} v{b})"))
