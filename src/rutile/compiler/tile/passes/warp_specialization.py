"""Splits a kernel's threads into consumers, which keep its code, and a producer, which runs a copy without the tiles.

This is the producer and consumer pattern of CUTLASS's kernels for Hopper, which goes back to CudaDMA.

    start       one thread sets up the barriers; all wait for the block, or for the cluster
    consumers   take more registers; for each of this block's places in the grid, run the kernel
    producer    give up registers; in one thread, for the same places, run the scalar code and fill the rings

If the copy engine cannot fetch every tile, all threads of the producer's warpgroup run its code, and copy those tiles.
"""

from __future__ import annotations

from collections.abc import Iterable

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.tile.ir.asynchronous import (
    Acquire,
    BulkStore,
    BulkSum,
    CommitCopies,
    Fill,
    PassTurn,
    Receive,
    Send,
    SetUp,
    StartReduce,
    TakeTurn,
    WaitCopies,
    WaitStores,
)
from rutile.compiler.tile.ir.linear import log2
from rutile.compiler.tile.ir.operations import Operation, ToScalar
from rutile.compiler.tile.passes.plan import Plan
from rutile.compiler.tile.passes.thread_copies import rematerialize_indices


def specialize_warps(plan: Plan) -> None:
    WarpSpecialization(plan).run()


class WarpSpecialization:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.program, self.function = plan, plan.program, plan.program.function
        self.kernel_blocks = list(self.program.flow.order)
        self.added: list[Operation] = []
        """Operations in new blocks, which the program does not know yet."""
        self.producer_end, self.consumer_end = self._new_block(), self._new_block()

    def _new_block(self) -> Builder:
        return Builder.in_new_block(self.function)

    def run(self) -> None:
        program = self.program
        places = intrinsics.calls(program.module, "tile_block")
        clones, copies = control.copy_blocks(self.kernel_blocks)
        self._write_producer(copies)
        self._forward_scalars(copies)
        producer, consumers = self._write_start()

        copied_places = [copies[call] for call in places if call in copies]
        self._visit_places(producer, list(clones.values()), self.producer_end.block, copied_places)
        before_first_tile = self._visit_places(consumers, self.kernel_blocks, self.consumer_end.block, places)
        if program.all(TakeTurn):
            self.added.append(PassTurn(before_first_tile, is_first=True))
        self._write_consumer_exits()
        program.refresh(self.added)

    def _write_producer(self, copies: dict[Value, Value]) -> None:
        """Turns the copy of the kernel into the producer's code."""
        program, thread_bits = self.program, log2(self.plan.producer_threads)

        def translate(value: Value) -> Value:
            return copies.get(value, value)

        for acquire in program.all(Acquire):
            windows, indices = [], []
            for slot in acquire.ring.slots:
                corner = tuple(map(translate, slot.window.corner))
                windows.append(slot.window.with_scalars(translate)._replace(corner=corner))
                if slot.transfer.indices:
                    indices += rematerialize_indices(self.plan, slot, thread_bits, translate, self.added)
            self.added.append(Fill(copies[acquire.anchor], acquire.ring, windows, indices))
        program.handles += [copies[handle] for handle in program.handles if handle in copies]
        # It stops where the consumers will panic. They wait for all that it has fetched by then.
        for call in intrinsics.calls(program.module, "panic", "print"):
            if call in copies:
                if intrinsics.name_of(call) == "panic":
                    Builder(copies[call]).branch(self.producer_end.block)
                    copies[call].block.terminator.erase()
                copies[call].erase()

    def _forward_scalars(self, copies: dict[Value, Value]) -> None:
        program, forwarded = self.program, {scalar.anchor for scalar in self.plan.forwarded}
        for scalar in program.all(ToScalar):
            if scalar.anchor in forwarded:
                assert self.plan.mailbox is not None
                program.insert_after(scalar, Send(scalar.anchor, self.plan.mailbox, scalar))
                self.added.append(Receive(copies[scalar.anchor], self.plan.mailbox))

    def _write_start(self) -> tuple[Builder, Builder]:
        """Writes the code up to where the roles part. Gives the block where each goes on, the producer's first."""
        plan, word = self.plan, types.integer(32)
        # The producers' block comes first. The other order makes LLVM invert the branch between the roles, and ptxas
        # then takes the producer's code to diverge, and keeps none of it in uniform registers.
        set_up, meet, producers, consumers, elect, producer, idle = (self._new_block() for _ in range(7))
        start = control.new_entry_block(self.function)
        thread = intrinsics.call(start, "thread_x", word)
        # After a shuffle, ptxas knows that a value is the same in the whole warp, and keeps it in a uniform register.
        plan.first_thread = intrinsics.call(start, "shuffle_idx", word, [constant(32, -1), thread, constant(32, 0)])
        start.branch_if(start.compare(Compare.EQ, thread, constant(32, 0)), set_up.block, meet.block)
        reductions = [each.buffer for each in self.program.all(StartReduce)]
        self.added.append(SetUp(set_up.branch(meet.block), plan.rings, plan.mailbox, reductions))

        intrinsics.call(meet, "sync_cluster" if plan.is_multicast else "sync_threads")
        count = constant(32, plan.threads)
        meet.branch_if(meet.compare(Compare.ULT, plan.first_thread, count), consumers.block, producers.block)
        if plan.role_registers:
            intrinsics.call(producers, "lower_registers", None, [constant(32, plan.role_registers[0])])
            intrinsics.call(consumers, "raise_registers", None, [constant(32, plan.role_registers[1])])
        if plan.producer_threads == 1:
            producers.branch_if(producers.compare(Compare.EQ, plan.first_thread, count), elect.block, idle.block)
            elect.branch_if(intrinsics.call(elect, "elect", types.integer(1)), producer.block, idle.block)
        else:
            producers.branch(elect.block)
            elect.branch(producer.block)
        if plan.is_multicast:  # The other block's consumers release stages here, so this one must outlive them.
            intrinsics.call(self.producer_end, "outlive_cluster")
        end = self.producer_end.branch(idle.block)
        if ring := next((ring for ring in plan.rings if ring.has_thread_copies), None):
            self.added += [CommitCopies(end, ring), WaitCopies(end, ring, 0)]  # A thread must outlive its copies.
        idle.ret()
        return producer, consumers

    def _visit_places(self, start: Builder, body: list[Block], end: Block, places: Iterable[Value]) -> Value:
        """Wraps a role's code in a loop over this block's places in the grid. Gives the branch that leaves `start`.

        In a zigzag order it takes two neighbouring numbers at a time. It runs once unless the kernel is persistent.
        """
        scheduler, word = self.plan.scheduler, types.integer(32)
        head, enter, latch = (self._new_block() for _ in range(3))
        zigzag = constant(32, scheduler.is_zigzag)
        block, blocks = scheduler.block_number(start), intrinsics.call(start, "grid_dim_x", word)
        count, number = scheduler.count(start), head.phi(word)
        add_incoming(number, start.binary(Op.SHL, block, zigzag), start.block)
        head.branch_if(head.compare(Compare.ULT, number, count), enter.block, end)
        scheduler.resolve(self.program, places, enter, number)
        enter.branch(body[0])
        for last in [each.terminator for each in body if each.terminator.op == Op.RET]:
            self.program.move_anchors(last, Builder(last).branch(latch.block))
            last.erase()
        leap = latch.binary(Op.SUB, latch.binary(Op.SHL, blocks, zigzag), zigzag)
        is_halfway = latch.compare(Compare.ULT, latch.binary(Op.AND, number, zigzag), zigzag)
        add_incoming(number, latch.binary(Op.ADD, number, latch.select(is_halfway, constant(32, 1), leap)), latch.block)
        latch.branch_if(constant(1, self.plan.is_persistent), head.block, end)
        return start.branch(head.block)

    def _write_consumer_exits(self) -> None:
        program = self.program
        if self.plan.is_multicast:
            # The other block ends once these threads have. A release that reached it after that would be a fault.
            intrinsics.call(self.consumer_end, "fence_remote_arrivals")
        self.consumer_end.ret()
        panics = [call for call in intrinsics.calls(program.module, "panic") if call.block in program.blocks]
        # A block's shared memory goes with its threads.
        if any(isinstance(each, BulkStore | BulkSum) for each in program.operations):
            self.added.append(WaitStores(self.consumer_end.block.terminator, until_written=False))
            for panic in panics:
                program.append(panic.block, WaitStores(panic, until_written=False))
        if self.plan.stopped_for_peer:
            for panic in panics:
                self._suppress_peer_panic(panic, self.plan.stopped_for_peer)

    def _suppress_peer_panic(self, panic: Value, stopped_for_peer: Value) -> None:
        """Has a block that stops only for the other's sake report nothing."""
        head = control.split_before(panic)
        branch = head.branch_if(head.load(types.integer(1), stopped_for_peer), self.consumer_end.block, panic.block)
        self.program.move_anchors(panic, branch)
