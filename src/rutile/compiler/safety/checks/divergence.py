"""Proves that each barrier, and each operation on a full warp, is reached by all of its group or by none.

Threads must agree on entering each loop around it, on starting another iteration, and on getting to it within an
iteration. The solver is asked only where uniformity analysis does not show that they do.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.algebra.terms import NodeKind, Test, Varies
from rutile.compiler.safety.smt.queries import TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver
from rutile.compiler.safety.symbolic.execution import Execution, Site, collectives
from rutile.compiler.safety.symbolic.iterations import Iteration, Point
from rutile.compiler.safety.symbolic.uniformity import uniformity
from rutile.compiler.safety.syntactic.arrays import FULL_MASK


class Step(NamedTuple):
    """A part of the way to a site, within one iteration."""

    iteration: Iteration
    point: Point
    is_repeat: bool = False


class Divergence(NamedTuple):
    """A step that the threads of a group may not all take."""

    site: Site
    step: Step
    group: Varies
    answer: Answer


def convergent_calls(facts: KernelFacts) -> dict[Value, Varies]:
    """Gives the calls that a whole group must reach, with that group. A partial mask is its author's business."""
    found = {}
    for call in collectives(facts):
        meeting = intrinsics.TABLE[intrinsics.name_of(call)].meeting
        if meeting == "block":
            found[call] = Varies.BLOCK
        elif meeting == "warp" or (meeting == "mask" and call.arguments[0].constant == FULL_MASK):
            found[call] = Varies.WARP
    return found


def first_divergence(execution: Execution, solver: Solver, adopted: list[Assumption]) -> Divergence | None:
    """Finds a convergent call that only some of its group may reach, or gives None if there is provably none."""
    groups, done = convergent_calls(execution.facts), set[tuple[frozenset[Test], Varies]]()
    calls = [(site, groups[site.instruction]) for site in execution.sites(groups)]
    for site, group in calls + [(site, Varies.LAUNCH) for site in execution.sites(execution.grid_barriers)]:
        for step in _steps(execution, site):
            if done & {(step.point.route, larger) for larger in Varies if larger <= group}:
                continue
            done.add((step.point.route, group))
            if uniformity(execution, sorted(tests_of(step)), step.iteration.counters) > group:
                if (answer := solver.refute(divergence_query(execution, step, group), adopted)) != Answer.IMPOSSIBLE:
                    return Divergence(site, step, group, answer)
    return None


def _steps(execution: Execution, site: Site) -> Iterator[Step]:
    """Yields the parts of the way to a site, from the kernel's body inwards."""
    counted = [execution.body, *reversed([iteration for iteration in site.iteration.outwards() if iteration.counter])]
    for iteration, inner in zip(counted, [*(iteration.start for iteration in counted[1:]), site.point], strict=True):
        if iteration.counter and (back := execution.back(iteration)):
            yield Step(iteration, back, is_repeat=True)
        yield Step(iteration, inner)


def tests_of(step: Step) -> frozenset[Test]:
    """Gives the tests that a step adds to those at the start of its iteration."""
    return step.point.route - step.iteration.start.route


def divergence_query(execution: Execution, step: Step, group: Varies) -> TwoThreadQuery:
    """Builds the query whether two threads can start an iteration together, and only the first take the step."""
    query = TwoThreadQuery(execution, (step.iteration, step.iteration), in_one_block=group >= Varies.BLOCK)
    start = step.iteration.start
    require, terms = query.formula.require, execution.terms
    require(query.together(group))
    require(query.differ())
    require(query.same_iterations(step.iteration.counters))
    query.require_route(step.point.route | step.point.known, 0)
    require(query.passes(start.route | start.known, 1))
    require(f"(not {query.passes(tests_of(step), 1)})")
    for counter in terms.below(sorted(tests_of(step))):
        if terms.nodes[counter].kind == NodeKind.COUNTER and counter not in step.iteration.counters:
            iteration = execution.counted[counter]
            if back := execution.back(iteration):  # A thread that entered this loop has left it.
                require(f"(not {query.passes(back.route, 1)})")
    return query
