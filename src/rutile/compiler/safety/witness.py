"""Finds two real threads, in a small launch, for a pair that the solver could not rule out."""

from __future__ import annotations

import math
from typing import NamedTuple

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.formulas import numeral
from rutile.compiler.safety.pairs import THREADS, Pair
from rutile.compiler.safety.solver import Answer, Solver
from rutile.compiler.safety.terms import Is, Node, Varies

_SMALL = (0, 1, 2, 3, 4, 8, 16, 32, 64, 256)
_MAX_TRIES = 400


class Witness(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    places: list[tuple[tuple[int, ...], tuple[int, ...]]]
    """Of each thread: its block, and its place in that."""
    arguments: dict[str, int]
    values: list[int]
    """Those that were asked for."""

    def thread(self, which: int) -> str:
        rank = max((axis + 1 for axis in range(3) if self.grid[axis] * self.block[axis] > 1), default=1)
        block, thread = (str(place[:rank] if rank > 1 else place[0]) for place in self.places[which])
        return f"thread {thread} of block {block}"

    def launch(self) -> str:
        arguments = "".join(f", {name} = {value}" for name, value in self.arguments.items())
        return f"for example with grid {self.grid}, block {self.block}{arguments}"


def _is_argument(node: Node) -> bool:
    return node.kind == Is.INPUT and node.varies == Varies.LAUNCH and node.low < 1


class _Search:
    def __init__(self, solver: Solver, pair: Pair) -> None:
        self.solver, self.pair, self.tries = solver, pair, 0

    def fix(self, unknowns: list[int], switches: list[str]) -> bool:
        """Gives each a small value. The solver has a solution when this starts, and again if it succeeds."""
        if not unknowns:
            return True
        solver, node = self.solver, self.pair.terms.nodes[unknowns[0] // 2]
        small = [value for value in _SMALL if node.low <= value <= node.high and (value > 1 or not _is_argument(node))]
        for value in dict.fromkeys([*small, *solver.values(f"v{unknowns[0]}")]):
            if self.tries == _MAX_TRIES:
                return False
            name, self.tries = f"f{self.tries}", self.tries + 1
            equation = f"(and (= v{unknowns[0]} {numeral(value)}) {self.pair.formula.fixing(unknowns[0], value)})"
            solver.send(f"(declare-const {name} Bool)(assert (=> {name} {equation}))")
            if solver.check([*switches, name], is_optional=True) == Answer.POSSIBLE and self.fix(
                unknowns[1:], [*switches, name]
            ):
                return True
        return False


def find(solver: Solver, pair: Pair, wanted: list[str]) -> Witness | None:
    """The pair must be the one that is posed. Products are unknowns of their own until their factors are fixed."""
    nodes, launch = pair.terms.nodes, pair.launch
    inputs = [u for u in pair.used if nodes[u // 2].kind == Is.INPUT and not nodes[u // 2].detail.name.endswith(")")]
    counters = [unknown for unknown in pair.used if nodes[unknown // 2].kind == Is.COUNTER]
    factors = sorted({unknown for product in pair.formula.products for unknown in product})
    order = list(dict.fromkeys([*sorted(inputs), *counters, *factors]))
    order.sort(key=lambda u: (nodes[u // 2].varies > Varies.LAUNCH, not _is_argument(nodes[u // 2])))
    if solver.check(pair.assumptions) != Answer.POSSIBLE or not _Search(solver, pair).fix(order, [*pair.assumptions]):
        return None

    def read(values: list[Polynomial], thread: int) -> tuple[int, ...]:
        def fixed(atom: int) -> int:
            unknown = pair.unknown(atom, thread)
            return solver.values(f"v{unknown}")[0] if unknown in pair.used else nodes[atom].low

        return tuple(sum(c * math.prod(map(fixed, monomial)) for monomial, c in value.items()) for value in values)

    named = [unknown for unknown in sorted(inputs) if nodes[unknown // 2].detail.name]
    return Witness(
        read(launch.grid_dim, 0),
        read(launch.block_dim, 0),
        [(read(launch.block, thread), read(launch.thread, thread)) for thread in THREADS],
        {nodes[unknown // 2].detail.name: solver.values(f"v{unknown}")[0] for unknown in named},
        solver.values(*wanted),
    )
