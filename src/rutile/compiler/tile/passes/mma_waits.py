"""Waits for each asynchronous product as late as it can, and delays the release of the stages that the product reads.

Products finish in the order in which they start, so one count says how many may still be running. The pass walks the
blocks in order, and keeps that queue. A product stays in it across a merge, or round a loop, if a phi takes its result.
"""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.tile.ir.asynchronous import (
    Defer,
    FromAccumulator,
    IssueMma,
    Release,
    Resume,
    Ring,
    Stage,
    StagePhi,
    WaitMma,
    stages_read,
)
from rutile.compiler.tile.ir.operations import Merge, Operation, Phi, Tile
from rutile.compiler.tile.ir.program import Loop, Program
from rutile.compiler.tile.ir.shared import SharedView, StoreShared
from rutile.compiler.tile.passes.async_mma import loop_carried
from rutile.compiler.tile.passes.plan import Plan


class PendingMma(NamedTuple):
    """A product that may not have finished."""

    result: Tile
    stages: frozenset[Stage]
    """The stages that it may be reading."""
    staged: frozenset[StoreShared]
    """The other factors in shared memory that it may be reading."""
    uses_registers: bool
    releases: dict[Ring, Stage]
    """The stages that wait only for it."""
    aliases: frozenset[Tile] = frozenset()
    """If its result is a phi, the tiles that the phi may have taken."""

    def gives(self, tile: Tile) -> bool:
        return tile is self.result or tile in self.aliases


def insert_waits(plan: Plan) -> None:
    _Walk(plan.program).run()


class _Queue:
    """The products in flight at the end of a list of operations, to which it adds waits and releases."""

    def __init__(self, output: list[Operation], pending: list[PendingMma]) -> None:
        self.output, self.pending = output, list(pending)

    def wait(self, anchor: Value, left: int = 0) -> None:
        """Waits for all products but the latest few."""
        if (count := len(self.pending) - left) > 0:
            finished, self.pending = self.pending[:count], self.pending[count:]
            self.output.append(WaitMma(anchor, left, [store.buffer for each in finished for store in each.staged]))
            self.output += [Release(anchor, stage) for each in finished for stage in each.releases.values()]

    def wait_for(self, anchor: Value, index: int) -> None:
        self.wait(anchor, len(self.pending) - 1 - index)

    def index_of(self, tile: Tile) -> int | None:
        return next((index for index, each in enumerate(self.pending) if each.gives(tile)), None)

    def release(self, release: Release) -> None:
        """Leaves a release to the latest product that reads its stage, or else makes it now."""
        ring = release.stage.ring
        readers = [index for index, each in enumerate(self.pending) if release.stage in each.stages]
        if readers and ring not in (last := self.pending[readers[-1]]).releases:
            self.pending[readers[-1]] = last._replace(releases=last.releases | {ring: release.stage})
            return
        # An earlier stage must go first. Held through a run of skipped iterations, it would stop the producer for ever.
        holders = [index for index, each in enumerate(self.pending) if ring in each.releases]
        if readers or holders:
            self.wait_for(release.anchor, max(readers + holders))
        self.output.append(release)


class _Walk:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._queues: dict[Block, _Queue] = {}
        self._loops = {loop.header: loop for loop in program.loops}
        self._carried = {loop.header: found for loop in program.loops if (found := self._carried_product(loop))}
        """By a loop's header, the product that may be in flight as an iteration starts."""

    def run(self) -> None:
        program = self.program
        for block, operations in program.blocks.items():
            queue = self._queues[block] = _Queue([each for each in operations if isinstance(each, Merge)], [])
            self._enter(block, queue)
            for operation in operations:
                if not isinstance(operation, Merge):
                    self._visit(operation, queue)
            successors = program.flow.successors[block]
            if not successors:
                queue.wait(block.terminator)
            elif len(successors) == 1 and successors[0] in self._loops:
                is_latch = block in self._loops[successors[0]].latches
                self._leave_for(block, self._carried.get(successors[0]) if is_latch else None)
        program.blocks = {block: queue.output for block, queue in self._queues.items()}

    def _visit(self, operation: Operation, queue: _Queue) -> None:
        if isinstance(operation, Release):
            queue.release(operation)
            return
        if isinstance(operation, FromAccumulator):
            if (index := queue.index_of(operation.source)) is not None:
                queue.wait_for(operation.anchor, index)
            operation.pending = len(queue.pending)
        elif isinstance(operation, Defer):  # The factors that it replaces must no longer be in use.
            queue.wait(operation.anchor)
        queue.output.append(operation)
        if isinstance(operation, IssueMma | Resume):
            queue.pending.append(_started(operation))
            # Outside a loop, a factor that was staged takes scratch space, which is better given back at once.
            if queue.pending[-1].staged and not self.program.depth(operation.block):
                queue.wait(operation.anchor)

    def _enter(self, block: Block, queue: _Queue) -> None:
        flow = self.program.flow
        predecessors = flow.predecessors[block]
        if block in self._carried:
            queue.pending = [self._carried[block]]
        elif len(predecessors) == 1:
            queue.pending = list(self._queues[predecessors[0]].pending)
        elif predecessors and block not in self._loops:
            queue.pending = self._merge(block, predecessors)
        if block in self._carried or len(predecessors) > 1:
            stages = (stage for each in queue.pending for stage in each.releases.values())
            queue.output += [stage for stage in stages if isinstance(stage, StagePhi) and stage.block == block]
        if block not in flow.returning or (len(predecessors) == 1 and self.program.phis(block)):
            queue.wait(self.program.start_of(block))

    def _merge(self, block: Block, predecessors: list[Block]) -> list[PendingMma]:
        queues = [self._queues[each] for each in predecessors]
        arriving = {
            phi: [queue.pending[index] for queue, index in self._arrivals(phi)] for phi in self.program.phis(block)
        }
        merged = [phi for phi, products in arriving.items() if products]
        if merged:
            phi = max(merged, key=lambda phi: max(index - len(queue.pending) for queue, index in self._arrivals(phi)))
            product = _joined(phi, arriving[phi], {ring for each in arriving[phi] for ring in each.releases})
            for predecessor in predecessors:
                self._leave_for(predecessor, product)
            return [product]
        common = queues[0].pending
        while common and any(queue.pending[-len(common) :] != common for queue in queues):
            common = common[1:]
        for predecessor, queue in zip(predecessors, queues, strict=True):
            queue.wait(predecessor.terminator, len(common))
        return list(common)

    def _arrivals(self, phi: Phi) -> list[tuple[_Queue, int]]:
        """Lists the queues of a phi's predecessors that have its operand in flight, each with its place there."""
        pairs = ((self._queues[block], tile) for tile, block in zip(phi.incoming, phi.blocks, strict=True))
        return [(queue, index) for queue, tile in pairs if (index := queue.index_of(tile)) is not None]

    def _leave_for(self, block: Block, merged: PendingMma | None) -> None:
        """Ends a block with at most one product in flight, which then becomes the given product of its successor."""
        queue, kept = self._queues[block], None
        if merged and queue.pending:
            phi, last = merged.result, queue.pending[-1]
            assert isinstance(phi, Phi)
            is_covered = last.releases.keys() <= merged.releases.keys() and last.staged <= merged.staged
            is_covered &= last.stages <= merged.stages | set(last.releases.values())
            is_covered &= merged.uses_registers or not last.uses_registers
            takers = [
                each for each in self.program.phis(phi.block) if last.gives(each.incoming[each.blocks.index(block)])
            ]
            kept = last if is_covered and takers == [phi] else None
        queue.wait(block.terminator, 1 if kept else 0)
        if merged and kept:
            for ring, stage in merged.releases.items():
                assert isinstance(stage, StagePhi)
                stage.incoming[stage.blocks.index(block)] = kept.releases.get(ring)

    def _carried_product(self, loop: Loop) -> PendingMma | None:
        """A loop's last product stays in flight into the next iteration, unless that would overwrite its factors."""
        program = self.program
        products = [each for each in program.operations if each in loop and isinstance(each, IssueMma | Defer)]
        if not products or not isinstance(products[-1], IssueMma):
            return None
        last = _started(products[-1])
        if last.uses_registers or any(store in loop for store in last.staged):
            return None
        for phi in program.phis(loop.header):
            if last.result in loop_carried(program, loop, phi)[1]:
                outer = last._replace(stages=frozenset(stage for stage in last.stages if stage not in loop))
                rings = {stage.ring for stage in last.stages if stage in loop}
                return _joined(phi, [outer], rings)._replace(aliases=frozenset())
        return None


def _started(issue: IssueMma | Resume) -> PendingMma:
    if isinstance(issue, Resume):
        return PendingMma(issue, frozenset(stages_read(issue)), frozenset(), True, {})
    staged = frozenset(store for factor in issue.factors.inputs if (store := _store_under(factor)))
    return PendingMma(issue, frozenset(stages_read(issue)), staged, issue.factors.uses_registers, {})


def _store_under(factor: Tile) -> StoreShared | None:
    base = factor.source if isinstance(factor, SharedView) else factor
    return base if isinstance(base, StoreShared) else None


def _joined(phi: Phi, products: list[PendingMma], rings: set[Ring]) -> PendingMma:
    """Gives the product that stands for whichever of several a phi takes. It holds a stage of each of the rings."""
    held = {stage for each in products for stage in each.releases.values()}
    stages = frozenset(stage for each in products for stage in each.stages) - held
    staged = frozenset(store for each in products for store in each.staged)
    in_order = sorted(rings, key=lambda ring: ring.number)
    releases: dict[Ring, Stage] = {
        ring: StagePhi(phi.anchor, ring, phi.blocks, [None] * len(phi.blocks)) for ring in in_order
    }
    aliases = frozenset(tile for each in products for tile in (each.result, *each.aliases))
    return PendingMma(phi, stages, staged, any(each.uses_registers for each in products), releases, aliases)
