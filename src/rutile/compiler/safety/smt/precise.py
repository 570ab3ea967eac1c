"""Queries that say more about their terms, for what the plain one cannot refute. They cost the solver more steps."""

from __future__ import annotations

from collections.abc import Iterable

from rutile.compiler.safety.algebra.terms import BITWISE, DIVISIONS, NodeKind, Terms
from rutile.compiler.safety.smt.bit_vectors import BitVectors
from rutile.compiler.safety.smt.lemmas import bits, divisions, products, reads
from rutile.compiler.safety.smt.queries import TwoThreadQuery

_LEMMAS = (
    # These bring in terms that the later ones describe.
    *(reads.inputs, bits.masks, divisions.nesting),
    *(divisions.order, bits.logarithms, bits.reversals, reads.tables),
    # These make products.
    *(products.operands, products.plain_factors, bits.doublings),
)


def useful_queries(terms: Terms, starts: Iterable[int], is_one_index: bool) -> list[type[TwoThreadQuery]]:
    """Lists the kinds of query that say more about these nodes than a plain one, after that, the cheapest first."""
    nodes = [terms.nodes[each] for each in terms.below(starts)]
    kinds, divisors = {node.kind for node in nodes}, [node.parts[1] for node in nodes if node.kind in DIVISIONS]
    has_lemmas = (
        not kinds.isdisjoint((NodeKind.TABLE, NodeKind.BITS, NodeKind.POWER))
        or any(node.kind == NodeKind.AND and any(map(terms.is_argument, node.parts)) for node in nodes)
        or any(divisor.atoms for divisor in divisors)
        or any(terms.is_quadratic(monomial) for node in nodes for part in node.parts for monomial in part)
    )
    shifts = [divisor for divisor in divisors if (divisor.constant or 0).bit_count() == 1]
    has_bits = len(shifts) > 1 or not kinds.isdisjoint(BITWISE)
    has_neighbours = not is_one_index and any(divisor.atoms for divisor in divisors)
    return [TwoThreadQuery, *[PreciseQuery] * has_lemmas, *[NeighbourQuery] * has_neighbours, *[BitQuery] * has_bits]


class PreciseQuery(TwoThreadQuery):
    """Adds the statements of `lemmas/`."""

    EFFORT = 8

    def _describe(self) -> None:
        for add in _LEMMAS:
            self._settle()
            add(self)
        super()._describe()
        products.squares(self)

    def _describe_products(self) -> None:
        """Leaves out the value of each product with each power of two, since going through those is often too slow."""
        self.formula.relate_products()


class NeighbourQuery(PreciseQuery):
    """Also shows that `i + n` is exactly one row after `i`, which takes many more lemmas."""

    COUNTS_TO_TWO = True


class BitQuery(PreciseQuery):
    """Also makes the bitwise operations exact."""

    EFFORT = 4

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
        limits = (test for _, node in self.nodes(NodeKind.COUNTER) for test in node.holds)
        assumed = (each.test for each in self.switches.values())
        wanted = set(self.terms.below([*(unknown // 2 for unknown in stated), *limits, *assumed, *self.launch.given]))
        return [unknown for unknown, _ in self.nodes(NodeKind.AT_MOST_ZERO, NodeKind.ZERO) if unknown // 2 in wanted]
