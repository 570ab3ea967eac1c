"""Counts the barriers that a thread has passed. Two accesses can only race at the same count, which is their phase.

The code between two barriers is also known as a barrier interval.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from rutile.compiler.analysis.loops import Loop
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.safety.algebra.terms import NodeKind, Varies, number
from rutile.compiler.safety.symbolic.iterations import Arrival, Iteration
from rutile.compiler.safety.symbolic.protocol import SymbolicThread


class _Counts(NamedTuple):
    """The barriers in an iteration of a loop."""

    fewest: dict[Block, int]
    """The fewest barriers on a way from the start of each block to the end of the iteration."""
    is_fixed: bool


class BarrierPhase:
    """The number of barriers of one kind that a thread has passed, as a polynomial at each place in the kernel."""

    def __init__(self, execution: SymbolicThread, group: Varies, barriers: list[Value]) -> None:
        """Prepares to count `barriers`, which order the threads of one `group`."""
        self.execution, self.group, self.barriers = execution, group, barriers
        self._barriers: dict[Block, list[Value]] = {}
        for call in barriers:
            self._barriers.setdefault(call.block, []).append(call)
        self._phases: dict[tuple[Iteration, Block], Polynomial] = {}
        self._counts: dict[Loop, _Counts] = {}

    def at(self, iteration: Iteration, instruction: Value) -> Polynomial:
        """Gives the phase in which an instruction runs."""
        return self._entering(iteration, instruction.block) + number(self._before(instruction))

    def start(self, iteration: Iteration) -> Polynomial:
        """Gives the phase in which an iteration starts."""
        return self._entering(iteration, iteration.loop.header) if iteration.loop else number(0)

    def entered(self, iteration: Iteration) -> Polynomial:
        """Gives the phase before an iteration, or before the first of those that it stands for."""
        assert iteration.outer and iteration.loop
        if iteration.previous:
            return self.following(iteration.previous)
        loop = iteration.loop
        return self._after(loop.header, self.execution.edge(iteration.outer, loop.entry, loop.header))

    def following(self, iteration: Iteration) -> Polynomial:
        """Gives the phase that an iteration leaves for the next."""
        assert iteration.loop
        loop = iteration.loop
        return self._after(loop.header, self.execution.edge(iteration, loop.latch, loop.header))

    def is_fixed(self, loop: Loop) -> bool:
        """Tells whether all iterations of a loop have the same number of barriers."""
        return self._count(loop).is_fixed

    def fewest_after(self, instruction: Value, loop: Loop) -> int:
        """Gives the fewest barriers on a way from an instruction to the end of its iteration."""
        return self._count(loop).fewest[instruction.block] - self._before(instruction)

    def _entering(self, iteration: Iteration, block: Block) -> Polynomial:
        """Gives the phase at the start of a block."""
        if not self._barriers or block == self.execution.flow.entry:
            return number(0)
        if (iteration, block) not in self._phases:
            if iteration.loop and block == iteration.loop.header:
                self._phases[iteration, block] = self._first(iteration, iteration.loop)
            else:
                self._phases[iteration, block] = self._after(block, self.execution.arrivals(iteration, block))
        return self._phases[iteration, block]

    def _after(self, block: Block, arrivals: list[Arrival]) -> Polynomial:
        """Merges the phases at the ends of the blocks that these arrivals come from."""
        ways = [(a.point, self._entering(a.iteration, a.source) + number(self._within(a.source))) for a in arrivals]
        return self.execution.pick(block, ways)

    def _first(self, iteration: Iteration, loop: Loop) -> Polynomial:
        """Gives the phase at a loop's header. If iterations differ in their barriers, only a lower bound is known."""
        terms, entered = self.execution.terms, self.entered(iteration)
        if not iteration.counter:
            return entered
        count = Polynomial.of(iteration.counter)
        least = entered + count * number(self._count(loop).fewest[loop.header])
        if self.is_fixed(loop):
            return least
        atom = terms.fresh(NodeKind.PHASE, 0, 1 << 256, Varies.THREAD, iteration.counters, (iteration, self))
        phase = Polynomial.of(atom)
        at_first = terms.implies(terms.equal(count, number(0)), terms.equal(phase, entered))
        terms.nodes[atom].holds = (at_first, terms.at_most(least, phase))
        return phase

    def _count(self, loop: Loop) -> _Counts:
        """Counts the barriers on the shortest ways through a loop's body, by Bellman-Ford relaxation."""
        if loop not in self._counts:
            successors = self.execution.flow.successors
            steps = [(a, b) for a in reversed(loop.blocks) for b in successors[a] if b != loop.header]
            fewest, changed = {loop.latch: self._within(loop.latch)}, True
            while changed:
                changed = False
                for a, b in steps:
                    if b in fewest and (a not in fewest or self._within(a) + fewest[b] < fewest[a]):
                        fewest[a], changed = self._within(a) + fewest[b], True
            is_fixed = all(fewest[a] == self._within(a) + fewest[b] for a, b in steps if b in fewest)
            self._counts[loop] = _Counts(fewest, is_fixed)
        return self._counts[loop]

    def _within(self, block: Block) -> int:
        return len(self._barriers.get(block, ()))

    def _before(self, instruction: Value) -> int:
        """Counts the barriers that come before an instruction in its block."""
        if not (barriers := self._barriers.get(instruction.block)):
            return 0
        earlier = itertools.takewhile(instruction.__ne__, instruction.block.instructions())
        return sum(each in barriers for each in earlier)
