"""Runs the two threads of a counterexample, to see whether they really do what the solver says.

The solver knows only some facts about products, loops and data, so its model may be one that no launch has. Here each
term is computed from the launch alone, and each loop is run from its start. What cannot be computed confirms nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from rutile.compiler.safety.algebra.terms import NodeKind, Test
from rutile.compiler.safety.algebra.valuation import NotKnown, Valuation
from rutile.compiler.safety.checks.divergence import Divergence, tests_of
from rutile.compiler.safety.checks.races import Conflict
from rutile.compiler.safety.reports.witness import Witness
from rutile.compiler.safety.symbolic.evaluation import Read
from rutile.compiler.safety.symbolic.execution import Execution, Site
from rutile.compiler.safety.symbolic.iterations import Iteration, Point

_MAX_ITERATIONS = 3000


def races(execution: Execution, conflict: Conflict, witness: Witness) -> bool:
    """Tells whether both threads make their accesses, to one byte, with no barrier between them."""
    memory: dict[int, int] = {}
    ends, phases = [], []
    try:
        for model, access in zip(witness.models, conflict.accesses, strict=True):
            thread = _Run(execution, model, memory).reach(access.site.iteration, access.site.point)
            if thread is None or thread.panics_before(access.site):
                return False
            ends.append((thread.value(access.offset), thread.value(access.offset + access.size)))
            phases.append([thread.value(phase) for phase in access.phases])
    except NotKnown:
        return False
    groups = (each.group for each in execution.barrier_phases)
    is_ordered = any(a != b and witness.is_together(group) for group, a, b in zip(groups, *phases, strict=True))
    return _is_launchable(execution, witness) and not is_ordered and max(ends)[0] < min(end for _, end in ends)


def diverges(execution: Execution, fault: Divergence, witness: Witness) -> bool:
    """Tells whether both threads start the step's iteration, and only the first takes the step."""
    step, memory = fault.step, dict[int, int]()
    first, second = (_Run(execution, model, memory) for model in witness.models)
    try:
        other = second.reach(step.iteration, step.iteration.start)
        is_left = other is not None and not all(map(other.passes, sorted(tests_of(step))))
        return is_left and first.reach(step.iteration, step.point) is not None and _is_launchable(execution, witness)
    except NotKnown:
        return False


def _is_launchable(execution: Execution, witness: Witness) -> bool:
    return math.prod(witness.block) <= execution.launch.assumptions.max_threads


class _Run:
    """One thread of the counterexample. Both threads share `memory`, the inputs that have been read so far."""

    def __init__(self, execution: Execution, model: dict[int, int], memory: dict[int, int]) -> None:
        self.execution, self.model, self.memory = execution, model, memory
        self._moments: dict[frozenset[tuple[int, int]], _Moment] = {}

    def at(self, counters: dict[int, int]) -> _Moment:
        """Gives the thread in these iterations of some nested loops."""
        if (key := frozenset(counters.items())) not in self._moments:
            if len(self._moments) > _MAX_ITERATIONS:
                raise NotKnown
            self._moments[key] = _Moment(self, counters)
        return self._moments[key]

    def reach(self, iteration: Iteration, point: Point) -> _Moment | None:
        """Runs the thread to a point, in the iterations that the model names. Gives None if it does not get there."""
        moment = self.at({})
        for each in reversed([each for each in iteration.outwards() if each.counter]):
            wanted = self.model.get(each.counter, 0)
            if not moment.is_at(each.start) or not all(moment.inside(each, n).repeats(each) for n in range(wanted)):
                return None
            moment = moment.inside(each, wanted)
        return moment if moment.is_at(point) else None


class _Moment(Valuation):
    """The values of a thread's terms in given iterations. It has run any other loop to its end."""

    def __init__(self, run: _Run, counters: dict[int, int]) -> None:
        super().__init__(run.execution.terms, counters)
        self.run, self.execution = run, run.execution

    def inside(self, iteration: Iteration, count: int) -> _Moment:
        """Gives the thread after `count` iterations of a loop."""
        outer = {counter: self.node(counter) for counter in iteration.counters - {iteration.counter}}
        return self.run.at({**outer, iteration.counter: count})

    def is_at(self, point: Point) -> bool:
        """Tells whether the thread is on a point's route. Suitable data is taken to pass the checks on the way."""
        return all(map(self.passes, sorted(point.route))) and False not in self._outcomes(point.known)

    def repeats(self, iteration: Iteration) -> bool:
        back = self.execution.back(iteration)
        return back is not None and self.is_at(back)

    def panics_before(self, goal: Site) -> bool:
        """Tells whether the thread is sure to panic before a site, in a branch that the site's checks do not show."""
        execution, flow = self.execution, self.execution.flow
        earlier = flow.reaching([goal.instruction.block]) - {goal.instruction.block}
        checks = (block for block in flow.order if block in earlier and block not in execution.loop_of)
        failures = (
            arrival.point
            for block in checks
            for target in flow.successors[block]
            if target not in earlier and execution.is_doomed(target) and target != goal.instruction.block
            for arrival in execution.edge(execution.body, block, target)
        )
        return any(all(self._outcomes(point.route | point.known)) for point in failures)

    def _outcomes(self, tests: Iterable[Test]) -> Iterable[bool | None]:
        for test in sorted(tests):
            try:
                yield self.passes(test)
            except NotKnown:
                yield None

    def _compute(self, atom: int) -> int:
        node, model = self.terms.nodes[atom], self.run.model
        match node.kind:
            case NodeKind.INPUT:
                return model.get(atom, node.high if node.detail.name.endswith(")") else max(node.low, 0))
            case NodeKind.COUNTER:
                iteration = self.execution.counted[atom]
                return next(n for n in range(_MAX_ITERATIONS + 1) if not self._goes_on(iteration, n))
            case NodeKind.CARRIED | NodeKind.PHASE:
                return self._carried(atom) % (node.high + 1)
            case NodeKind.FUNCTION if isinstance(node.detail, Read) and node.detail.is_input and atom in model:
                return self.run.memory.setdefault(self.value(node.parts[0]), model[atom]) % (node.high + 1)
        return super()._compute(atom)

    def _goes_on(self, iteration: Iteration, count: int) -> bool:
        """Tells whether the thread starts another iteration after this one."""
        if count == _MAX_ITERATIONS:
            raise NotKnown
        return self.inside(iteration, count).repeats(iteration)

    def _carried(self, atom: int) -> int:
        """Computes a loop's variable, or its count of barriers, from the iteration before."""
        node = self.terms.nodes[atom]
        iteration, subject = node.detail
        if node.kind == NodeKind.CARRIED:
            recurrences = self.execution.recurrences
            first, following = recurrences.first(iteration, subject), recurrences.following(iteration, subject)
        else:
            first, following = subject.entered(iteration), subject.following(iteration)
        count = self.node(iteration.counter)
        return self.inside(iteration, count - 1).value(following) if count else self.value(first)
