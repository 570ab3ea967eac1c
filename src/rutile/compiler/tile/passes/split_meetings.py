"""Writes the threads' code through which the blocks of a split reduction meet, even if some of them panic.

Large results stay where they are published. The cluster then meets at its barrier twice: when they are ready, and when
they have been read. Each meeting is also a fence for all of the GPU's memory, which is slow.

Small results are therefore sent. Each block writes its own to every block with `st.async`, and waits at an mbarrier
for all of theirs. Only the set-up of that mbarrier needs the cluster's barrier, and the block works while it waits.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.ir.clusters import WORD_BYTES, Publish
from rutile.compiler.tile.ir.operations import Buffer
from rutile.compiler.tile.passes.plan import Plan

_MEETINGS = 2


def write_meetings(plan: Plan) -> None:
    """A block that panics publishes zeros, and then meets the others as usual. Reaching an ended block is a fault."""
    module, function = plan.program.module, plan.program.function
    sender = _Sender(plan, plan.inbox) if plan.inbox else None
    if sender:
        for meeting in intrinsics.calls(module, "sync_cluster"):
            sender.send_once(meeting)
            meeting.erase()
    if not (panics := [each for each in intrinsics.calls(module, "panic") if each.function == function]):
        return
    farewell = Builder.in_new_block(function)
    farewell.ret()
    block, end = farewell.block, farewell.block.terminator
    for panic in panics:
        resumable = module.declare(intrinsics.PREFIX + "panic_and_resume", panic.callee.value_type)
        Builder(panic).call(resumable, panic.arguments)
        unreachable = panic.block.terminator
        Builder(unreachable).branch(block)
        unreachable.erase()
        panic.erase()
    if sender:
        sender.send_once(end, has_panicked=True)
    else:
        _publish_zeros(plan, end)
        for _ in range(_MEETINGS):
            intrinsics.call(Builder(end), "sync_cluster")


def _address(builder: Builder, buffer: Buffer | None) -> Value:
    assert buffer is not None and buffer.offset is not None
    return builder.offset(intrinsics.call(builder, "dynamic_shared", types.pointer(), [constant(64, 1)]), buffer.offset)


def _thread(builder: Builder) -> Value:
    return intrinsics.call(builder, "thread_x", types.integer(32))


def _only_if(condition: Value, before: Value) -> Value:
    """Adds a block that runs under a condition, and gives the instruction that its code goes before."""
    return control.leave_if(condition, before).branch(before.block)


def _in_first_thread(before: Value) -> Builder:
    builder = Builder(before)
    return Builder(_only_if(builder.compare(Compare.EQ, _thread(builder), constant(32, 0)), before))


def _publish_zeros(plan: Plan, before: Value) -> None:
    builder = _in_first_thread(before)
    for publish in plan.program.all(Publish):
        operands = [_address(builder, publish.buffer), constant(8, 0), constant(64, publish.type.bytes), constant(1, 0)]
        builder.call_named("llvm.memset.p0.i64", types.void(), operands)


class _Sender:
    def __init__(self, plan: Plan, barrier: Buffer) -> None:
        self.plan, self.barrier, self.published = plan, barrier, plan.program.all(Publish)
        first = plan.program.function.blocks[0]
        start = control.new_entry_block(plan.program.function)
        self._has_sent = start.alloca(types.integer(1), 1)
        """LLVM can tell its value at every meeting, so only a panic tests it."""
        start.store(constant(1, 0), self._has_sent)
        end = start.branch(first)
        alone = _in_first_thread(end)
        intrinsics.call(alone, "barrier_init", None, [_address(alone, barrier), constant(32, 1)])
        intrinsics.call(alone, "fence_barrier_init")
        intrinsics.call(Builder(end), "barrier_cluster_arrive_relaxed")

    def send_once(self, before: Value, has_panicked: bool = False) -> None:
        builder = Builder(before)
        end = _only_if(builder.binary(Op.XOR, builder.load(types.integer(1), self._has_sent), constant(1, 1)), before)
        Builder(end).store(constant(1, 1), self._has_sent)
        if has_panicked:
            intrinsics.call(Builder(end), "sync_threads")
            _publish_zeros(self.plan, end)
        intrinsics.call(Builder(end), "sync_threads")
        intrinsics.call(Builder(end), "barrier_cluster_wait")
        alone, total = _in_first_thread(end), sum(each.slot_bytes for each in self.published)
        intrinsics.call(
            alone,
            "barrier_expect",
            None,
            [_address(alone, self.barrier), constant(32, total * self.plan.scheduler.split)],
        )
        for publish in self.published:
            self._send(publish, end)
        intrinsics.call(Builder(end), "barrier_wait", None, [_address(Builder(end), self.barrier), constant(32, 0)])

    def _send(self, publish: Publish, before: Value) -> None:
        """Has each thread send one word to one block, as often as it takes."""
        words, threads = constant(32, publish.slot_bytes // WORD_BYTES), constant(32, self.plan.threads)
        count = constant(32, publish.slot_bytes // WORD_BYTES * self.plan.scheduler.split)
        number, inside = control.loop_before(before, count, _thread(Builder(before)), threads)
        builder, size = Builder(inside), min(publish.type.bytes, WORD_BYTES)

        def moved(address: Value, steps: Value, step_bytes: int) -> Value:
            offset = builder.resize(builder.binary(Op.MUL, steps, constant(32, step_bytes)), 64)
            return builder.gep(types.integer(8), address, [offset])

        source = moved(_address(builder, publish.buffer), builder.binary(Op.UREM, number, words), WORD_BYTES)
        word = builder.resize(builder.load(types.integer(8 * size), source, size), 32)
        own_rank = intrinsics.call(builder, "cluster_rank", word.type)
        target = moved(builder.offset(source, publish.slot_bytes), own_rank, publish.slot_bytes)
        rank = builder.binary(Op.UDIV, number, words)
        intrinsics.call(builder, "store_async_in", None, [target, word, _address(builder, self.barrier), rank])
