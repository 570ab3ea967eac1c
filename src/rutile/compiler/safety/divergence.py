"""Proves that a barrier is reached by all of a block or by none, and an operation on a full warp by all of that warp.

Threads must agree on entering each loop around it, on going round again, and on getting to it within a round.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.agreement import agreement
from rutile.compiler.safety.arrays import FULL_MASK
from rutile.compiler.safety.execution import Execution, Site, collectives
from rutile.compiler.safety.launches import Assumption
from rutile.compiler.safety.pairs import Pair
from rutile.compiler.safety.rounds import Point, Round
from rutile.compiler.safety.solver import Answer, Solver
from rutile.compiler.safety.terms import Is, Test, Varies


class Step(NamedTuple):
    """A part of the way to a site, within one round."""

    round: Round
    point: Point
    is_repeat: bool = False


class Split(NamedTuple):
    """A step that the threads of a group may not all take."""

    site: Site
    step: Step
    group: Varies
    answer: Answer


def meetings(facts: KernelFacts) -> dict[Value, Varies]:
    """The calls that a whole group must reach. One with a mask of its own is its author's business."""
    found = {}
    for call in collectives(facts):
        meeting = intrinsics.TABLE[intrinsics.name_of(call)].meeting
        if meeting == "block":
            found[call] = Varies.BLOCK
        elif meeting == "warp" or (meeting == "mask" and call.arguments[0].constant == FULL_MASK):
            found[call] = Varies.WARP
    return found


def first_split(execution: Execution, solver: Solver, adopted: list[Assumption]) -> Split | None:
    groups, done = meetings(execution.facts), set[tuple[frozenset[Test], Varies]]()
    for site in execution.sites(groups):
        group = groups[site.instruction]
        for step in _steps(execution, site):
            if done & {(step.point.route, group), (step.point.route, Varies.BLOCK)}:
                continue
            done.add((step.point.route, group))
            if agreement(execution, sorted(tests_of(step)), step.round.counters) > group:
                if (answer := solver.refute(parting(execution, step, group), adopted)) != Answer.IMPOSSIBLE:
                    return Split(site, step, group, answer)
    return None


def _steps(execution: Execution, site: Site) -> Iterator[Step]:
    counted = [execution.body, *reversed([round for round in site.round.outwards() if round.counter])]
    for round, inner in zip(counted, [*(round.start for round in counted[1:]), site.point], strict=True):
        if round.counter and (back := execution.back(round)):
            yield Step(round, back, is_repeat=True)
        yield Step(round, inner)


def tests_of(step: Step) -> frozenset[Test]:
    return step.point.route - step.round.start.route


def parting(execution: Execution, step: Step, group: Varies) -> Pair:
    """Asks whether two threads can start a round together, and only the first take the step."""
    pair, start = Pair(execution, (step.round, step.round), in_one_block=True), step.round.start
    require, terms = pair.formula.require, execution.terms
    require(pair.together(group))
    require(pair.differ())
    require(pair.same_rounds(step.round.counters))
    require(pair.passes(step.point.route | step.point.known, 0))
    require(pair.passes(start.route | start.known, 1))
    require(f"(not {pair.passes(tests_of(step), 1)})")
    for counter in terms.below(sorted(tests_of(step))):
        if terms.nodes[counter].kind == Is.COUNTER and counter not in step.round.counters:
            round = execution.counted[counter]
            if back := execution.back(round):  # A thread that entered this loop has left it.
                require(f"(not {pair.passes(back.route, 1)})")
    return pair
