"""Splits a kernel's threads into consumers, which keep its code, and a producer, which runs a copy without the tiles.

start       set up the barriers; wait for the block, or the cluster
consumers   take more registers; for each of this block's places in the grid: the kernel
producer    give up registers; in one thread, for the same places: the scalar code, filling a ring at each stream
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant, undefined
from rutile.compiler.tile.grid import Order
from rutile.compiler.tile.hopper.emitter import GROUP, Emitter
from rutile.compiler.tile.hopper.rings import Ring
from rutile.compiler.tile.ir import Program

_REGISTER_FILE, _MOST_REGISTERS = 1 << 16, 240


def first_registers(consumers: int, resident: int) -> int:
    """What each thread starts with, if that many blocks are on an SM. No one instruction may need more."""
    return _REGISTER_FILE // resident // (consumers + GROUP) & -8


def share_registers(consumers: int, resident: int) -> tuple[int, int]:
    """The registers of a producer's thread, and of a consumer's."""
    pool = first_registers(consumers, resident) * (consumers + GROUP)
    producer = 40 if pool - 40 * GROUP >= 232 * consumers else 24
    return producer, min((pool - producer * GROUP) // consumers & -8, _MOST_REGISTERS)


class Roles:
    def __init__(self, program: Program, consumers: int) -> None:
        self.program, function = program, program.function
        self._set_up, self._consume, self._produce, self._leave, self.end = (
            Builder.in_new_block(function) for _ in range(5)
        )
        start = Builder.in_new_block(function)
        llvm.MoveBasicBlockBefore(start.block, program.flow.entry)
        self._started = start.branch(self._set_up.block)
        self.emitter = Emitter(Builder(self._started), consumers)
        self._door = Builder.in_new_block(function)  # Splitting the kernel's first block leaves this one alone.
        self._door.branch(program.flow.entry)
        self._exits: list[Value] = []
        self._entry: Block | None = None
        self._copies: dict[Value, Value] = {}

    def write_producer(self, rings: list[Ring]) -> None:
        """This comes before the consumers' code, so that it copies only what rustc wrote."""
        program = self.program
        blocks, copies = control.copy_blocks(program.flow.order)
        self._entry, self._copies = blocks[program.flow.entry], copies
        for ring in rings:
            self.emitter.move_to(copies[ring.last.anchor])
            ring.fill(copies)
        # It stops where the consumers will panic. They wait for all that it has fetched by then.
        for call in intrinsics.calls(program.module, "panic", "print"):
            if call in copies:
                if intrinsics.name_of(call) == "panic":
                    Builder(copies[call]).branch(self._leave.block)
                    copies[call].block.terminator.erase()
                copies[call].erase()
        for handle in program.handles:
            if handle in copies:
                copies[handle].erase(undefined(handle.type) if handle.is_used else None)
        self._exits = [block.terminator for block in blocks.values() if block.terminator.op == Op.RET]

    def begin_set_up(self) -> None:
        """What the emitter writes next runs in one thread, before any other code."""
        function, emitter, head = self.program.function, self.emitter, self._set_up
        once, self._set_up = Builder.in_new_block(function), Builder.in_new_block(function)
        head.branch_if(head.compare(Compare.EQ, emitter.thread, constant(32, 0)), once.block, self._set_up.block)
        emitter.move_to(once.branch(self._set_up.block))

    def assemble(self, order: Order, resident: int, is_paired: bool, is_persistent: bool) -> Builder:
        """Gives the place for what the consumers do before their first tile."""
        program, emitter, function = self.program, self.emitter, self.program.function
        for descriptor in emitter.descriptors:
            emitter.call("prefetch_descriptor", None, [emitter.descriptor(descriptor)])
        emitter.call("fence_barrier_init")
        emitter.builder = self._set_up
        emitter.call("sync_cluster" if is_paired else "sync_threads")
        is_consumer = self._set_up.compare(Compare.ULT, emitter.first_thread, constant(32, emitter.consumers))
        self._set_up.branch_if(is_consumer, self._consume.block, self._produce.block)

        if (emitter.consumers, resident) != (GROUP, 1):  # Otherwise every thread has all that it can use.
            fewer, more = share_registers(emitter.consumers, resident)
            for emitter.builder, name, count in ((self._produce, "lower", fewer), (self._consume, "raise", more)):
                emitter.call(f"{name}_registers", None, [constant(32, count)])
        elect, fetch, idle = (Builder.in_new_block(function) for _ in range(3))
        is_first = self._produce.compare(Compare.EQ, emitter.first_thread, constant(32, emitter.consumers))
        self._produce.branch_if(is_first, elect.block, idle.block)
        emitter.builder = elect
        elect.branch_if(emitter.call("elect", types.integer(1)), fetch.block, idle.block)
        emitter.builder = self._leave
        if is_paired:  # The other block's consumers release stages here, so this one must outlive them.
            emitter.call("outlive_cluster")
        self._leave.branch(idle.block)
        idle.ret()
        self.end.ret()

        assert self._entry is not None
        places = intrinsics.calls(program.module, "tile_block")
        theirs = [self._copies[call] for call in places if call in self._copies]
        returns = [block.terminator for block in program.flow.order if block.terminator.op == Op.RET]
        walk = _Walk(order, is_persistent)
        walk.wrap(fetch, self._entry, self._exits, self._leave.block, theirs)
        first = walk.wrap(self._consume, self._door.block, returns, self.end.block, set(places) - set(theirs))
        for slot in [i for i in function.instructions() if i.op == Op.ALLOCA]:
            Builder(next(i for i in self._started.block.instructions() if i != slot)).move_here(slot)
        return Builder(first)


class _Walk(NamedTuple):
    """The places in the grid that one launched block takes: one at a time, or two in a folded order."""

    order: Order
    is_persistent: bool

    def wrap(self, start: Builder, body: Block, returns: list[Value], end: Block, places: Iterable[Value]) -> Value:
        """Gives the branch that leaves `start`."""
        head, enter, latch = (Builder.in_new_block(start.function) for _ in range(3))
        word, folded = types.integer(32), constant(32, self.order.is_folded)
        block, blocks = (start.call_named(intrinsics.PREFIX + name, word) for name in ("block_x", "grid_dim_x"))
        count, number = self.order.count(start), head.phi(word)
        add_incoming(number, start.binary(Op.SHL, block, folded), start.block)
        head.branch_if(head.compare(Compare.ULT, number, count), enter.block, end)
        self.order.answer(places, enter, number)
        enter.branch(body)
        for instruction in returns:
            Builder(instruction).branch(latch.block)
            instruction.erase()
        leap = latch.binary(Op.SUB, latch.binary(Op.SHL, blocks, folded), folded)
        is_halfway = latch.compare(Compare.ULT, latch.binary(Op.AND, number, folded), folded)
        add_incoming(number, latch.binary(Op.ADD, number, latch.select(is_halfway, constant(32, 1), leap)), latch.block)
        latch.branch_if(constant(1, self.is_persistent), head.block, end)
        return start.branch(head.block)
