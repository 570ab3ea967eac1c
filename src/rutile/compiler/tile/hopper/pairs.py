"""Clusters of two blocks, one above the other, that fetch their common tiles once, by multicast.

The two must keep step, so their row may decide no branch but a check. Where one would fail a check, both stop there.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.tile import scalars
from rutile.compiler.tile.grid import Order
from rutile.compiler.tile.hopper.boxes import Boxes
from rutile.compiler.tile.hopper.emitter import Emitter
from rutile.compiler.tile.ir import Program, Tile


class Pairs:
    def __init__(self, program: Program, order: Order, streams: dict[Tile, Boxes]) -> None:
        self.program, self.axis = program, order.rank - 2
        calls = intrinsics.calls(program.module, "tile_block")
        self._rows = [call for call in calls if call.arguments[0].constant == self.axis]
        self._varying = scalars.dependents(program, self._rows)
        self._checks = [block for block in program.flow.order if block.terminator in self._varying]
        self._is_stopped: Value | None = None
        in_memory = any(value.op in (Op.STORE, Op.LOAD) for value in self._varying)
        # A block that stops for the other's sake goes the same way, so it would print what the other does.
        last_words = any(call.block not in program.flow.returning for call in self._prints())
        self.shared: dict[Tile, Boxes] = {}
        """The loads that are the same in both, and are worth it because they repeat."""
        if order.band > 1 and not in_memory and not last_words and all(map(self._can_share, self._checks)):
            for load, boxes in streams.items():
                is_common = self._varying.isdisjoint(load.corner) and program.depth(load.anchor.block)
                self.shared |= {load: halves} if is_common and (halves := boxes.halved()) else {}

    def _prints(self) -> list[Value]:
        return [c for c in intrinsics.calls(self.program.module, "print") if c.function == self.program.function]

    def _can_share(self, block: Block) -> bool:
        flow, pending = self.program.flow, [block.terminator.operand(0)]
        if block.terminator.op != Op.BR or sum(each in flow.returning for each in flow.successors[block]) != 1:
            return block not in flow.returning
        while pending:
            if (value := pending.pop()) in self._varying and value not in self._rows:
                if not scalars.can_copy(value):
                    return False
                pending += scalars.inputs(value)
        return flow.is_check(block)

    def share_checks(self, emitter: Emitter) -> None:
        """Has each block make the other's checks too."""
        flow, self._is_stopped = self.program.flow, emitter.variable(constant(1, 0))
        for block in (block for block in self._checks if block in flow.returning):
            branch = block.terminator
            emitter.move_to(branch)
            builder, passing = emitter.builder, constant(1, flow.successors[block][0] in flow.returning)
            other = builder.binary(Op.SUB, emitter.call("cluster_size", emitter.word), constant(32, 1))
            rows = {row: builder.binary(Op.XOR, row, other) for row in self._rows if self._reaches(row, block)}
            theirs = scalars.copy(builder, branch.operand(0), rows, self._varying.__contains__)
            i_pass, they_pass = (builder.compare(Compare.EQ, test, passing) for test in (branch.operand(0), theirs))
            builder.store(builder.select(they_pass, constant(1, 0), i_pass), self._is_stopped)
            branch.set_operand(0, builder.compare(Compare.EQ, builder.binary(Op.AND, i_pass, they_pass), passing))

    def _reaches(self, row: Value, block: Block) -> bool:
        return self.program.flow.dominates(row.block, block)

    def spare_the_innocent(self, panics: list[Value], end: Block) -> None:
        """A block that stops for the other's sake reports nothing."""
        for panic in panics if self._is_stopped else ():
            assert self._is_stopped is not None
            head: Builder = control.split_before(panic)
            head.branch_if(head.load(constant(1, 0).type, self._is_stopped), end, panic.block)
