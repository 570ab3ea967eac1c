"""Runs one symbolic thread through a kernel, and finds the path condition of each block.

Paths are merged where they join, so a value that depends on the path becomes a choice. A loop is run as one iteration
whose number is unknown, or else unrolled. Everything is computed when it is first asked for.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.loops import Loop, innermost_loops
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Block, Compare, Op, Value
from rutile.compiler.safety.algebra.integers import Integers
from rutile.compiler.safety.algebra.launch import Launch
from rutile.compiler.safety.algebra.terms import FALSE, TRUE, NodeKind, Terms, Test, Varies, number
from rutile.compiler.safety.symbolic.barrier_phases import BarrierPhase
from rutile.compiler.safety.symbolic.evaluation import Evaluation
from rutile.compiler.safety.symbolic.iterations import Arrival, Iteration, Point
from rutile.compiler.safety.symbolic.recurrences import Recurrences
from rutile.compiler.safety.syntactic.arrays import FULL_MASK
from rutile.compiler.safety.syntactic.launch_classes import LaunchAssumptions

_MAX_ITERATIONS, _MAX_ALL_ITERATIONS = 66, 600
"""The most iterations that are unrolled in one loop, and in the whole kernel."""


class Site(NamedTuple):
    """An instruction in one iteration of the loops around it."""

    instruction: Value
    iteration: Iteration
    point: Point
    order: tuple[int, ...]


class Approach(NamedTuple):
    """The choices that one attempt at a proof makes."""

    assumptions: LaunchAssumptions
    unrolled: frozenset[Block] = frozenset()
    """The headers of the loops to unroll."""
    settled: frozenset[Value] = frozenset()
    """Atomic loads that are proven like plain ones, so that threads agree on what they give."""
    orders_grid: bool = True
    """Whether `grid::sync` orders different blocks, which takes a proof that all blocks reach it."""


class Execution:
    """The symbolic execution of a kernel by one arbitrary thread."""

    def __init__(self, facts: KernelFacts, approach: Approach, proven: set[Value]) -> None:
        """Prepares to prove the arrays in `proven`."""
        self.facts, self.flow, self._unrolled = facts, facts.flow, set(approach.unrolled)
        self.approach, self.terms = approach, Terms()
        self.launch = Launch(self.terms, approach.assumptions)
        self.integers = Integers(self.terms, self.launch)
        self.loop_of = innermost_loops(self.flow)
        self.values = Evaluation(self, proven, approach.settled)
        self.recurrences = Recurrences(self, self.values)
        self.body = Iteration(None, None, Point(frozenset(), frozenset()))
        self.counted: dict[int, Iteration] = {}
        """The iteration that each counter numbers."""
        self._spare_iterations = _MAX_ALL_ITERATIONS
        barriers = intrinsics.calls(facts.module, "sync_threads", "sync_cluster", "sync_grid")
        self.barrier_phases = [BarrierPhase(self, Varies.BLOCK, barriers)]
        """The phase of the block, and those of the grid and of the warp if they have barriers of their own."""
        self.grid_barriers = intrinsics.calls(facts.module, "sync_grid") if approach.orders_grid else []
        if self.grid_barriers:
            self.barrier_phases.append(BarrierPhase(self, Varies.LAUNCH, self.grid_barriers))
        if of_warps := [c for c in intrinsics.calls(facts.module, "sync_warp") if c.arguments[0].constant == FULL_MASK]:
            self.barrier_phases.append(BarrierPhase(self, Varies.WARP, barriers + of_warps))
        self.barriers = barriers + of_warps
        ends = [b for b in self.flow.order if self.flow.latches(b) or b in self.flow.returning]
        ends += [call.block for call in collectives(facts) if call.block in self.flow.dominator]
        self._alive = self.flow.reaching(ends)
        """The other blocks lead only to a panic."""

    def sites(self, wanted: Iterable[Value]) -> list[Site]:
        """Lists the executions of these instructions that a thread may reach, in program order."""
        instructions = set(wanted)
        blocks = {instruction.block for instruction in instructions}

        def walk(iteration: Iteration, order: tuple[int, ...]) -> Iterator[Site]:
            for rank, block in enumerate(iteration.loop.blocks if iteration.loop else self.flow.order):
                loop = self.loop_of.get(block)
                if loop is iteration.loop and block in blocks and (point := self.point(iteration, block)):
                    for index, instruction in enumerate(block.instructions()):
                        if instruction in instructions:
                            yield Site(instruction, iteration, point, (*order, rank, index))
                elif (
                    loop and loop.parent is iteration.loop and block == loop.header and blocks.intersection(loop.blocks)
                ):
                    for index, inner in enumerate(self.iterations(iteration, loop)):
                        yield from walk(inner, (*order, rank, index))

        return list(walk(self.body, ()))

    def point(self, iteration: Iteration, block: Block) -> Point | None:
        """Gives the path condition at the start of a block, or None if no thread gets there."""
        if block == (iteration.loop.header if iteration.loop else self.flow.entry):
            return iteration.start
        if block not in iteration.points:
            point, above = self._join(self.arrivals(iteration, block)), self.flow.dominator[block]
            if point and len(self.flow.predecessors[block]) > 1 and self.loop_of.get(above) is iteration.loop:
                start = self.point(iteration, above)
                if start and start.route != point.route and self._always_leads_to(above, block):
                    point = Point(start.route, point.known | point.route)  # The ways between them cover all cases.
            iteration.points[block] = point
        return iteration.points[block]

    def _always_leads_to(self, start: Block, end: Block) -> bool:
        """Tells whether a thread goes from one block to another in the same iteration, unless it panics or never leaves
        a loop.
        """
        between = self.flow.reaching([end], start) - {end}
        loop = self.loop_of.get(end)
        if end not in self._alive or (loop and not between <= set(loop.blocks)):
            return False
        targets = {target for block in between for target in self.flow.successors[block] if target in self._alive}
        return start not in targets and targets <= between | {end}

    def may_unroll(self, iteration: Iteration) -> bool:
        """Tells whether no attempt so far has tried to unroll an iteration's loop."""
        return iteration.loop is not None and iteration.loop.header not in self.approach.unrolled

    def is_doomed(self, block: Block) -> bool:
        """Tells whether every thread that gets to a block panics."""
        return block not in self._alive

    def unfinished_loops(self, block: Block) -> set[Loop]:
        """Gives the loops that a thread in a block may not have run to their end, because it is about to panic.

        Routes leave out the exits to a panic, so threads that agree on a loop's routes need not agree on its counter.
        """
        if not self.is_doomed(block):
            return set()
        doomed = {each for each in self.flow.reaching([block]) if self.is_doomed(each)}
        origins = {origin for each in doomed for origin in self.flow.predecessors[each]} - doomed
        return {
            loop
            for loop in set(self.loop_of.values())
            if any(origin in loop.blocks or not self.flow.dominates(loop.header, origin) for origin in origins)
        }

    def phases(self, iteration: Iteration, instruction: Value) -> tuple[Polynomial, ...]:
        """Gives the number of barriers before an instruction, for each of `barrier_phases`."""
        return tuple(barrier_phase.at(iteration, instruction) for barrier_phase in self.barrier_phases)

    def readers(self, load: Value) -> Varies:
        """Gives the group whose threads get the same value from a load of proven memory, in the same phase."""
        is_global = self.grid_barriers and not any(map(memory.is_shared, memory.roots(load.operand(0))))
        return Varies.LAUNCH if is_global else Varies.BLOCK

    def loop_variable(self, iteration: Iteration, phi: Value) -> Polynomial:
        """Gives the value of a phi in a loop's header."""
        return self.recurrences.variable(iteration, phi)

    def back(self, iteration: Iteration) -> Point | None:
        """Gives the path condition of a loop's back edge, or None if this iteration is the last."""
        assert iteration.loop
        return self._join(self.edge(iteration, iteration.loop.latch, iteration.loop.header))

    def arrivals(self, iteration: Iteration, block: Block) -> list[Arrival]:
        """Lists all the ways into a block."""
        sources = dict.fromkeys(self.flow.predecessors[block])
        return [arrival for source in sources for arrival in self.edge(iteration, source, block)]

    def pick(self, block: Block, ways: list[tuple[Point, Polynomial]]) -> Polynomial:
        """Merges values at the start of a block, by choosing that of the way by which the thread came."""
        if not ways:
            return number(0)
        common = frozenset.intersection(*(point.route for point, _ in ways))
        result = ways[-1][1]
        for index, (point, value) in reversed(list(enumerate(ways[:-1]))):
            tests = point.route - common
            is_exclusive = (any(-test in other.route for test in tests) for other, _ in ways[index + 1 :])
            if block not in self._alive and not all(is_exclusive):
                # A thread that is about to panic also passes the routes that go on from the check that it failed.
                tests |= {self.terms.is_odd(Polynomial.of(self.terms.fresh(NodeKind.UNKNOWN, 0, 1, Varies.THREAD)))}
            result = self.terms.choose(self.terms.all(tests), value, result)
        return result

    def _join(self, arrivals: list[Arrival]) -> Point | None:
        """Gives the disjunction of the path conditions of some arrivals."""
        points = [arrival.point for arrival in arrivals]
        if len(points) <= 1:
            return points[0] if points else None
        routes = _merged([point.route for point in points])
        common = frozenset.intersection(*routes)
        route = common | {self.terms.any(self.terms.all(route - common) for route in routes)} - {TRUE}
        possible = [point.known for point in points if point.is_possible]
        return Point(route, frozenset.intersection(*possible) if possible else frozenset([FALSE]))

    def edge(self, iteration: Iteration, source: Block, target: Block) -> list[Arrival]:
        """Lists the ways along an edge. One that leaves an unrolled loop has a way for each iteration."""
        if (source, target) not in iteration.edges:
            loop = self.loop_of.get(source)
            if loop is iteration.loop:
                found = self._branch(iteration, source, target)
            else:
                while loop and loop.parent is not iteration.loop:
                    loop = loop.parent
                assert loop
                found = [
                    each for inner in self.iterations(iteration, loop) for each in self._leave(inner, source, target)
                ]
            iteration.edges[source, target] = found
        return iteration.edges[source, target]

    def _branch(self, iteration: Iteration, source: Block, target: Block) -> list[Arrival]:
        """Gives the way along an edge whose source is in this iteration, if a thread can take it."""
        if (point := self.point(iteration, source)) is None:
            return []
        ways = self._ways(iteration, source)
        alive = [way for way in ways if way in self._alive]
        tests, known = ways[target], point.known
        if target in alive and len(alive) < len(ways):
            # A panic is no way past a barrier, so the routes to the other targets must cover all cases.
            tests, known = _cover([self.terms.all(ways[way]) for way in alive])[alive.index(target)], known | tests
        if FALSE in tests or any(-test in point.route or -test in point.known for test in tests):
            return []
        return [Arrival(iteration, source, Point(point.route | tests - point.known - {TRUE}, known - {TRUE}))]

    def _ways(self, iteration: Iteration, block: Block) -> dict[Block, frozenset[Test]]:
        """Gives the tests that send a thread to each successor of a block."""
        branch, targets = block.terminator, self.flow.successors[block]
        distinct = list(dict.fromkeys(targets[1:] + targets[:1]))
        if len(distinct) == 1:
            return {targets[0]: frozenset()}
        if branch.op == Op.BR:
            test = self.values.test(iteration, branch.operand(0))
            return {targets[0]: frozenset([test]), targets[1]: frozenset([-test])}
        subject = branch.operand(0)
        value, matches = self.values.of(iteration, subject), dict[Block, list[Test]]()
        for index, target in enumerate(targets[1:], 1):
            case = number(branch.case_value(index).constant or 0)
            matches.setdefault(target, []).append(self.integers.compare(Compare.EQ, value, case, subject.type.bits))
        cases = [target for target in distinct if target != targets[0]]
        routes = _cover([*(self.terms.any(matches[target]) for target in cases), TRUE])
        return dict(zip([*cases, targets[0]], routes, strict=True))

    def _leave(self, iteration: Iteration, source: Block, target: Block) -> list[Arrival]:
        """Lists the ways along an edge that leaves the loop of this iteration."""
        if not iteration.counter or target not in self._alive:
            return self.edge(iteration, source, target)
        return [arrival for arrival, to in self.exits(iteration) if (arrival.source, to) == (source, target)]

    def exits(self, iteration: Iteration) -> list[tuple[Arrival, Block]]:
        """Lists the exits of a counted loop. A thread that gets past the loop took one, so the last needs no test."""
        if iteration.exits is None:
            assert iteration.loop
            inside = set(iteration.loop.blocks)
            found = [
                (arrival, target)
                for source in iteration.loop.blocks
                for target in dict.fromkeys(self.flow.successors[source])
                if target not in inside and target in self._alive
                for arrival in self.edge(iteration, source, target)
            ]
            routes = _cover([self.terms.all(arrival.point.route - iteration.start.route) for arrival, _ in found])
            iteration.exits = []
            for (arrival, target), route in zip(found, routes, strict=True):
                was = arrival.point
                point = Point(iteration.start.route | route, was.known | was.route)
                iteration.exits.append((arrival._replace(point=point), target))
        return iteration.exits

    def iterations(self, outer: Iteration, loop: Loop) -> list[Iteration]:
        """Gives the iterations that stand for a loop: all if it is unrolled, or else a counted one, after any peeled
        one.
        """
        if loop not in outer.inner:
            start = self._join(self.edge(outer, loop.entry, loop.header))
            if start is None:
                outer.inner[loop] = []
            elif loop.header in self._unrolled and (found := self._unroll(outer, loop, start)):
                outer.inner[loop] = found
            elif self.recurrences.needs_peeling(loop):
                first = Iteration(outer, loop, start)
                back = self.back(first)
                outer.inner[loop] = [first, self._count(outer, loop, back, first)] if back else [first]
            else:
                outer.inner[loop] = [self._count(outer, loop, start, None)]
        return outer.inner[loop]

    def _unroll(self, outer: Iteration, loop: Loop, start: Point) -> list[Iteration]:
        """Gives every iteration of a loop, or none if there are too many."""
        found = [Iteration(outer, loop, start)]
        while following := self.back(found[-1]):
            self._spare_iterations -= 1
            if len(found) == _MAX_ITERATIONS or self._spare_iterations < 0:
                self._unrolled.discard(loop.header)
                return []
            found.append(Iteration(outer, loop, following, previous=found[-1]))
        return found

    def _count(self, outer: Iteration, loop: Loop, start: Point, previous: Iteration | None) -> Iteration:
        """Makes the iteration that stands for any iteration of a loop, and bounds its counter."""
        iteration = self.new_iteration(outer, loop, start, previous)
        self.recurrences.bound(iteration)
        return iteration

    def new_iteration(self, outer: Iteration, loop: Loop, start: Point, previous: Iteration | None) -> Iteration:
        """Makes an iteration with a counter of its own. No loop runs long enough to pass that counter's range."""
        iteration = Iteration(
            outer, loop, start, self.terms.fresh(NodeKind.COUNTER, 0, 1 << 64, Varies.THREAD), previous
        )
        self.terms.nodes[iteration.counter].loops = iteration.counters
        self.counted[iteration.counter] = iteration
        return iteration


def collectives(facts: KernelFacts) -> list[Value]:
    """Lists the calls that wait for other threads."""
    used = intrinsics.used(facts.module).items()
    return [c for name, f in used if intrinsics.TABLE[name].effect == intrinsics.Effect.COLLECTIVE for c in f.calls]


def _cover(tests: list[Test]) -> list[frozenset[Test]]:
    """Gives routes that exclude each other and cover all cases, for tests of which exactly one is true."""
    routes = []
    for index, test in enumerate(tests):
        route = [-earlier for earlier in tests[:index]]
        if index < len(tests) - 1:
            route.append(test)
        routes.append(frozenset(route) - {TRUE})
    return routes


def _merged(routes: list[frozenset[Test]]) -> list[frozenset[Test]]:
    """Joins the routes that differ only in the outcome of one test."""
    found: list[frozenset[Test]] = []
    for route in routes:
        while sibling := next((other for other in found if len(d := other ^ route) == 2 and not sum(d)), None):
            found.remove(sibling)
            route &= sibling
        found.append(route)
    return found
