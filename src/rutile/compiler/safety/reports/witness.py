"""Finds a counterexample for a query that the solver could not refute: two real threads in a small launch."""

from __future__ import annotations

import math
from typing import NamedTuple

from rutile.bundle.rules import WARP
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.terms import Node, NodeKind, Varies
from rutile.compiler.safety.smt.formulas import numeral
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver

_SMALL = (0, 1, 2, 3, 4, 8, 16, 32, 64, 256)
_HUGE = 1 << 16
_MAX_TRIES = 400
_UNDECIDED = 200
"""How many tries a value counts as if the solver cannot decide it."""


class Witness(NamedTuple):
    """A launch, and two threads of it."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    places: list[tuple[tuple[int, ...], tuple[int, ...]]]
    """For each thread, its block and its place in that block."""
    arguments: dict[str, int]
    values: list[int]
    """The values of the terms that were asked for."""
    models: list[dict[int, int]]
    """For each thread, the values of its inputs, its loops' counters and its data."""

    @property
    def is_huge(self) -> bool:
        return any(abs(value) > _HUGE for value in (*self.grid, *self.arguments.values()))

    def is_together(self, group: Varies) -> bool:
        """Tells whether both threads are in one launch, block or warp."""
        (first, one), (second, other) = self.places
        width, height, _ = self.block
        warps = {(x + width * (y + height * z)) // WARP for x, y, z in (one, other)}
        return group == Varies.LAUNCH or (first == second and (group == Varies.BLOCK or len(warps) == 1))

    def thread(self, which: int) -> str:
        """Names one of the two threads in a message."""
        rank = max((axis + 1 for axis in range(3) if self.grid[axis] * self.block[axis] > 1), default=1)
        block, thread = (str(place[:rank] if rank > 1 else place[0]) for place in self.places[which])
        return f"thread {thread} of block {block}"

    def launch(self) -> str:
        """Describes the launch in a message."""
        arguments = "".join(f", {name} = {value}" for name, value in self.arguments.items())
        return f"for example with grid {self.grid}, block {self.block}{arguments}"


def _is_argument(node: Node) -> bool:
    return node.kind == NodeKind.INPUT and node.varies == Varies.LAUNCH and node.low < 1


class _Search:
    """A backtracking search for small values that satisfy the current query."""

    def __init__(self, solver: Solver, query: TwoThreadQuery) -> None:
        self.solver, self.query, self.tries = solver, query, 0

    def fix(self, unknowns: list[int], switches: list[str]) -> bool:
        """Gives each unknown a small value. The solver has a model when this starts, and again if it succeeds."""
        if not unknowns:
            return True
        solver, node = self.solver, self.query.terms.nodes[unknowns[0] // 2]
        small = [value for value in _SMALL if node.low <= value <= node.high and (value > 1 or not _is_argument(node))]
        for value in dict.fromkeys([*small, *solver.values(f"v{unknowns[0]}")]):
            if self.tries >= _MAX_TRIES:
                return False
            name, self.tries = f"f{self.tries}", self.tries + 1
            equation = f"(and (= v{unknowns[0]} {numeral(value)}) {self.query.formula.fixing(unknowns[0], value)})"
            solver.send(f"(declare-const {name} Bool)(assert (=> {name} {equation}))")
            chosen = [*switches, name]
            answer = solver.check(chosen, is_optional=True)
            self.tries += _UNDECIDED * (answer == Answer.UNKNOWN)
            if answer == Answer.POSSIBLE and self.fix(unknowns[1:], chosen):
                return True
        return False


def find(solver: Solver, query: TwoThreadQuery, wanted: list[str]) -> Witness | None:
    """Searches for a counterexample to a query, which must be the solver's current one.

    The solver takes products for unknowns of their own, so a model is real only once their factors are fixed.
    """
    nodes, launch = query.terms.nodes, query.launch
    inputs = [
        u for u in query.used if nodes[u // 2].kind == NodeKind.INPUT and not nodes[u // 2].detail.name.endswith(")")
    ]
    counters = [unknown for unknown in query.used if nodes[unknown // 2].kind == NodeKind.COUNTER]
    factors = sorted({unknown for product in query.formula.products for unknown in product})
    order = list(dict.fromkeys([*sorted(inputs), *counters, *factors]))
    order.sort(key=lambda u: (nodes[u // 2].varies > Varies.LAUNCH, not _is_argument(nodes[u // 2])))
    solver.send("".join(f"(assert {tie})" for tie in query.ties()))
    switches = sorted(query.switches.keys() - solver.vacuous(query, query.switches))
    if solver.check(switches, is_optional=query.EFFORT > 1) != Answer.POSSIBLE:
        return None
    if not _Search(solver, query).fix(order, switches):
        return None

    def read(values: list[Polynomial], thread: int) -> tuple[int, ...]:
        def fixed(atom: int) -> int:
            unknown = query.unknown(atom, thread)
            return solver.values(f"v{unknown}")[0] if unknown in query.used else nodes[atom].low

        return tuple(sum(c * math.prod(map(fixed, monomial)) for monomial, c in value.items()) for value in values)

    def model(thread: int) -> dict[int, int]:
        free = (u for u in query.used if nodes[u // 2].kind in (NodeKind.INPUT, NodeKind.COUNTER, NodeKind.FUNCTION))
        return {u // 2: solver.values(f"v{u}")[0] for u in free if u == query.unknown(u // 2, thread)}

    named = [unknown for unknown in sorted(inputs) if nodes[unknown // 2].detail.name]
    return Witness(
        read(launch.grid_dim, 0),
        read(launch.block_dim, 0),
        [(read(launch.block, thread), read(launch.thread, thread)) for thread in THREADS],
        {nodes[unknown // 2].detail.name: solver.values(f"v{unknown}")[0] for unknown in named},
        solver.values(*wanted),
        [model(thread) for thread in THREADS],
    )
