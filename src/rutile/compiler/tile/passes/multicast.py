"""Pairs blocks in clusters of two, one above the other, which fetch their common tiles once.

The two must keep step, so their row may decide no branch but a check. Each makes the other's checks too, so that where
one would panic, both stop. CUTLASS's GEMMs for Hopper share tiles in the same way.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.operations import Load, PointerAccess, Transfer
from rutile.compiler.tile.passes.plan import Plan


def multicast_common_loads(plan: Plan) -> None:
    can_pair = plan.scheduler.group_size > 1 and plan.scheduler.split == 1 and plan.producer_threads == 1
    if can_pair and plan.target.has_multicast and plan.schedule.cluster != 1:
        Multicast(plan).run()


class Multicast:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.program, self.flow = plan, plan.program, plan.program.flow
        calls = intrinsics.calls(self.program.module, "tile_block")
        self._rows = [call for call in calls if call.arguments[0].constant == plan.scheduler.row_axis]
        self._varying = scalars.dependents(self._rows, self.program.handles)
        """The scalars that differ between the two blocks, apart from those that come from tiles."""
        self._branches = [block for block in self.flow.order if block.terminator in self._varying]

    def run(self) -> None:
        if not self._can_keep_step():
            return
        is_shared = False
        for load in self.program.all(Load):
            repeats = self.program.depth(load.block) > 0
            if load.transfer and load.transfer.boxes and repeats and self._varying.isdisjoint(load.window.corner):
                if halves := load.transfer.boxes.halved():
                    load.transfer, is_shared = Transfer(halves.place, halves, is_multicast=True), True
        if is_shared:
            self._share_checks()

    def _can_keep_step(self) -> bool:
        program = self.program
        if any(value.op in (Op.STORE, Op.LOAD) for value in self._varying):
            return False
        # A block that stops for the other's sake goes the same way, so it would print what the other does.
        prints = [call for call in intrinsics.calls(program.module, "print") if call.function == program.function]
        if any(call.block not in self.flow.returning for call in prints):
            return False
        through_tiles = scalars.dependents(self._rows)
        if any(scalar.anchor in through_tiles or program.all(PointerAccess) for scalar in self.plan.forwarded):
            return False
        return all(map(self._is_shareable_check, self._branches))

    def _is_shareable_check(self, block: Block) -> bool:
        flow, pending = self.flow, [block.terminator.operand(0)]
        if block.terminator.op != Op.BR or sum(each in flow.returning for each in flow.successors[block]) != 1:
            return block not in flow.returning
        while pending:
            if (value := pending.pop()) in self._varying and value not in self._rows:
                if not scalars.can_copy(value):
                    return False
                pending += scalars.inputs(value)
        return flow.is_check(block)

    def _share_checks(self) -> None:
        flow, start = self.flow, Builder.at_entry(self.program.function)
        self.plan.stopped_for_peer = start.alloca(types.integer(1), 4)
        start.store(constant(1, 0), self.plan.stopped_for_peer)
        for block in self._branches:
            if block not in flow.returning:
                continue
            branch, builder = block.terminator, Builder(block.terminator)
            passing = constant(1, flow.successors[block][0] in flow.returning)
            size = intrinsics.call(builder, "cluster_size", types.integer(32))
            flip = builder.binary(Op.SUB, size, constant(32, 1))
            other_rows: dict[Value, Value] = {
                row: builder.binary(Op.XOR, row, flip) for row in self._rows if flow.dominates(row.block, block)
            }
            theirs = scalars.copy(builder, branch.operand(0), other_rows, self._varying.__contains__)
            i_pass, they_pass = (builder.compare(Compare.EQ, test, passing) for test in (branch.operand(0), theirs))
            builder.store(builder.select(they_pass, constant(1, 0), i_pass), self.plan.stopped_for_peer)
            branch.set_operand(0, builder.compare(Compare.EQ, builder.binary(Op.AND, i_pass, they_pass), passing))
