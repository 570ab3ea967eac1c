"""The code of TMA's copies, and of the mbarriers through which the producer and the consumers meet.

Both roles step through a ring's stages in the same order, and the ring's phase flips each time round. See the PTX
manual's "cp.async.bulk.tensor" and "Parallel Synchronization and Communication Instructions: mbarrier".
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from rutile.bundle.model import DESCRIPTOR_BYTES, Descriptor
from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.codegen import global_memory
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.codegen.reductions import PartialResults
from rutile.compiler.tile.codegen.shared_memory import SharedMemory, slot_address
from rutile.compiler.tile.ir import asynchronous as ops
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import BARRIER_BYTES, Mailbox, Ring, Slot
from rutile.compiler.tile.ir.boxes import STORE_BYTES, Boxes
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.operations import Window
from rutile.compiler.tile.ir.shared import AsyncFence
from rutile.compiler.tile.nvidia import cp_async
from rutile.compiler.tile.nvidia.tma import STORE_BUFFERS

_FULL, _EMPTY, _VALUE = 0, BARRIER_BYTES, 2 * BARRIER_BYTES
"""The offsets of a stage's two barriers, which the mailbox also has, and of the mailbox's value."""


def set_up(emitter: Emitter, operation: ops.SetUp) -> None:
    one, warps = constant(32, 1), constant(32, emitter.plan.threads >> emitter.plan.lane_bits)
    for ring in operation.rings:
        readers = emitter.builder.binary(Op.MUL, _blocks_sharing(emitter, ring), warps)
        writers = constant(32, 1 + emitter.plan.producer_threads) if ring.has_thread_copies else one
        for stage in range(ring.stages):
            emitter.call("barrier_init", None, [_barrier(emitter, ring, constant(32, stage), _FULL), writers])
            emitter.call("barrier_init", None, [_barrier(emitter, ring, constant(32, stage), _EMPTY), readers])
    if operation.mailbox:
        for offset, count in ((_FULL, one), (_EMPTY, constant(32, emitter.plan.producer_threads))):
            emitter.call("barrier_init", None, [_in_mailbox(emitter, operation.mailbox, offset), count])
    for buffer in operation.reductions:
        emitter.call("barrier_init", None, [emitter.address_of(buffer), warps])
    for descriptor in emitter.plan.descriptors:
        emitter.call("prefetch_descriptor", None, [_descriptor(emitter, descriptor)])
    emitter.call("fence_barrier_init")


def fill(emitter: Emitter, operation: ops.Fill) -> None:
    """The producer's first thread drives TMA. If there are others, they wait only for the rings that they copy to."""
    ring, (stage, phase) = operation.ring, _advance(emitter, operation.ring)
    full = _barrier(emitter, ring, stage, _FULL)
    slots = [
        (slot, window, _takes_tma(emitter, slot, window))
        for slot, window in zip(ring.slots, operation.windows, strict=True)
    ]

    def wait_until_empty() -> None:
        emitter.call("barrier_wait", None, [_barrier(emitter, ring, stage, _EMPTY), _flipped(emitter, phase)])

    if ring.has_thread_copies:
        wait_until_empty()
    is_first = emitter.builder.compare(Compare.EQ, emitter.thread, constant(32, emitter.plan.threads))
    with emitter.only_if(is_first) if emitter.plan.producer_threads > 1 else contextlib.nullcontext():
        if not ring.has_thread_copies:
            wait_until_empty()
        builder, zero = emitter.builder, constant(32, 0)
        sizes = (builder.select(by_tma, constant(32, window.type.bytes), zero) for _, window, by_tma in slots)
        emitter.call("barrier_expect", None, [full, functools.reduce(functools.partial(builder.binary, Op.ADD), sizes)])
        for slot, window, by_tma in slots:
            if slot.transfer.boxes:
                _load_boxes(emitter, ring, slot, window, stage, by_tma)
    if not ring.has_thread_copies:
        return
    indices = iter(operation.indices)
    for slot, window, by_tma in slots:
        if slot.transfer.vector:
            own = list(itertools.islice(indices, len(window.ranges)))
            copy = ops.CopyAsync(operation.anchor, ring, slot, window, stage, constant(1, 1), own)
            with emitter.only_if(emitter.builder.binary(Op.XOR, by_tma, constant(1, 1))):
                cp_async.copy_with(emitter, copy, log2(emitter.plan.producer_threads))
    emitter.call("barrier_after_copies_noinc", None, [full])


def _takes_tma(emitter: Emitter, slot: Slot, window: Window) -> Value:
    """Tests whether TMA fetches a tile. Past the end of a narrowed view, it would read the neighbour's data."""
    if slot.transfer.boxes and slot.transfer.vector:
        return global_memory.is_whole(emitter, window)
    return constant(1, slot.transfer.boxes is not None)


def _load_boxes(emitter: Emitter, ring: Ring, slot: Slot, window: Window, stage: Value, enabled: Value) -> None:
    builder, boxes, rank = emitter.builder, slot.transfer.boxes, window.type.rank
    assert boxes is not None
    # For sm_120, ptxas makes a call to the driver of any load whose target could be another block's memory.
    load = f"tensor_load_{rank}" if emitter.plan.target.has_multicast else f"tensor_load_own_{rank}"
    for number, first in enumerate(boxes.starts()):
        target = builder.offset(slot_address(emitter, ring, slot, stage), number * boxes.bytes)
        operands = [
            _descriptor(emitter, boxes.descriptor),
            target,
            _barrier(emitter, ring, stage, _FULL),
            *_coordinates(emitter, boxes, window.corner, first),
        ]
        if not slot.transfer.is_multicast:
            emitter.call(load, None, [enabled, *operands])
            continue
        # In a cluster, each block fetches every other box for both. A launch may also have no clusters.
        is_alone = builder.compare(Compare.EQ, _blocks_sharing(emitter, ring), constant(32, 1))
        is_mine = builder.compare(Compare.EQ, emitter.call("cluster_rank", emitter.word), constant(32, number % 2))
        emitter.call(load, None, [is_alone, *operands])
        emitter.call(f"tensor_load_pair_{rank}", None, [builder.select(is_alone, constant(1, 0), is_mine), *operands])


def acquire(emitter: Emitter, operation: ops.Acquire) -> list[Value]:
    stage, phase = _advance(emitter, operation.ring)
    emitter.call("barrier_wait", None, [_barrier(emitter, operation.ring, stage, _FULL), phase])
    if operation.ring.has_thread_copies and emitter.plan.target.has_wgmma:  # It needs a fence to see ordinary writes.
        emitter.call("fence_async")
    return [stage]


def release(emitter: Emitter, operation: ops.Release) -> None:
    """One lane arrives for each block that shares the ring."""
    builder, ring, (stage,) = emitter.builder, operation.stage.ring, emitter.values[operation.stage]
    speaks = builder.compare(Compare.ULT, emitter.lane, _blocks_sharing(emitter, ring))
    enabled = builder.binary(Op.AND, speaks, builder.compare(Compare.SGE, stage, constant(32, 0)))
    if not emitter.plan.target.has_wgmma:  # The threads' own reads must end before TMA writes there again.
        emitter.call("fence_async")
    emitter.sync_warp()
    if ring.is_multicast:
        emitter.call("barrier_arrive_in", None, [_barrier(emitter, ring, stage, _EMPTY), enabled, emitter.lane])
    else:
        emitter.call("barrier_arrive", None, [_barrier(emitter, ring, stage, _EMPTY), enabled])


def send(emitter: Emitter, operation: ops.Send) -> None:
    """The whole first warp takes part, since ptxas would serialise the products after a branch that splits a warp."""
    mailbox, phase = operation.mailbox, _next_phase(emitter, operation.mailbox)
    is_leader = emitter.builder.compare(Compare.EQ, emitter.lane, constant(32, 0))
    with emitter.only_if(emitter.builder.compare(Compare.EQ, emitter.first_thread, constant(32, 0))):
        emitter.call("barrier_wait", None, [_in_mailbox(emitter, mailbox, _EMPTY), _flipped(emitter, phase)])
        emitter.builder.store(emitter.values[operation.scalar][0], _in_mailbox(emitter, mailbox, _VALUE))
        emitter.sync_warp()
        emitter.call("barrier_arrive", None, [_in_mailbox(emitter, mailbox, _FULL), is_leader])


def receive(emitter: Emitter, operation: ops.Receive) -> None:
    mailbox = operation.mailbox
    emitter.call("barrier_wait", None, [_in_mailbox(emitter, mailbox, _FULL), _next_phase(emitter, mailbox)])
    value = emitter.builder.load(types.integer(64), _in_mailbox(emitter, mailbox, _VALUE))
    emitter.call("barrier_arrive", None, [_in_mailbox(emitter, mailbox, _EMPTY), constant(1, 1)])
    emitter.plan.program.replace_scalar(operation.anchor, value)


def start_reduce(emitter: Emitter, start: ops.StartReduce) -> list[Value]:
    partial, phase = PartialResults(emitter, start), _next_phase(emitter, start)
    _partial_results(emitter, start, partial, phase).write(partial.written, partial.compute())
    emitter.sync_warp()
    is_leader = emitter.builder.compare(Compare.EQ, emitter.lane, constant(32, 0))
    emitter.call("barrier_arrive", None, [emitter.address_of(start.buffer), is_leader])
    return [phase]


def finish_reduce(emitter: Emitter, finish: ops.FinishReduce) -> Registers:
    for tile in finish.meanwhile:  # Without this, LLVM would sink their arithmetic past the wait.
        if tile.type.element == "f32":
            for value in dict.fromkeys(emitter.registers[tile].values()):
                emitter.call("computed_f32", None, [value])
    partial, (phase,) = PartialResults(emitter, finish.start), emitter.values[finish.start]
    emitter.call("barrier_wait_as_warp", None, [emitter.address_of(finish.start.buffer), phase])
    return partial.combine(_partial_results(emitter, finish.start, partial, phase).read(partial.read))


def _partial_results(emitter: Emitter, start: ops.StartReduce, partial: PartialResults, phase: Value) -> SharedMemory:
    offset = emitter.builder.binary(Op.MUL, phase, constant(32, partial.type.bytes))
    address = emitter.builder.offset(emitter.address_of(start.buffer, offset), layouts.VECTOR_BYTES)
    place = layouts.for_exchange(partial.type, partial.written, partial.read, emitter.plan.lane_bits)
    return SharedMemory(emitter, partial.type, address, place)


def bulk_store(emitter: Emitter, store: ops.BulkStore) -> None:
    builder, boxes, kind = emitter.builder, store.boxes, store.type
    corner = [
        builder.binary(Op.ADD, start, emitter.warp_part(store.assigned_layout.then(kind.coordinate(axis))))
        for axis, start in enumerate(store.window.corner)
    ]
    for first, is_leader, buffer in _through_buffers(emitter, store, boxes.bits, boxes.place):
        descriptor, coordinates = _descriptor(emitter, boxes.descriptor), _coordinates(emitter, boxes, corner, first)
        emitter.call(f"tensor_store_{kind.rank}", None, [is_leader, descriptor, buffer, *coordinates])


def bulk_sum(emitter: Emitter, scatter: ops.BulkSum) -> None:
    window, kind = scatter.window, scatter.type
    place = LinearLayout.ordering(dict.fromkeys([*scatter.run, *bits_of(kind.size - 1)]))

    def emit(is_whole: bool) -> list[Value]:
        if not is_whole:
            global_memory.scatter(emitter, scatter)
            return []
        builder, element = emitter.builder, types.integer(kind.element_bits)
        for first, is_leader, buffer in _through_buffers(emitter, scatter, scatter.run, place):
            address = window.origin
            for axis, stride in enumerate(window.strides):
                index = kind.coordinate(axis)
                own = builder.resize(emitter.warp_part(scatter.assigned_layout.then(index)), 64)
                steps = builder.binary(Op.ADD, own, constant(64, index(first)))
                address = builder.gep(element, address, [builder.binary(Op.MUL, steps, stride)])
            emitter.call("bulk_sum_f32", None, [is_leader, address, buffer, constant(32, STORE_BYTES)])
        return []

    emitter.choose(global_memory.is_whole(emitter, window), emit)


def _through_buffers(
    emitter: Emitter, store: ops.BulkStore | ops.BulkSum, bits: list[int], place: LinearLayout
) -> Iterator[tuple[int, Value, Value]]:
    """Has each warp write a box at a time to one of its buffers, and go on while that is copied out.

    For each box it yields the first position, a test for the lane that must start the copy, and the buffer.
    """
    builder, plan, kind, layout = emitter.builder, emitter.plan, store.type, store.assigned_layout
    warps, within_box = plan.threads >> plan.lane_bits, sum(bits)
    own = emitter.warp_part(LinearLayout([*[0] * plan.lane_bits, *(STORE_BYTES * bit for bit in bits_of(warps - 1))]))
    place = LinearLayout(place(bit & within_box) for bit in bits_of(kind.size - 1))
    is_leader = builder.compare(Compare.EQ, emitter.lane, constant(32, 0))
    for number, first in enumerate(subsets(layouts.register_mask(layout, kind.size) & ~within_box)):
        offset = builder.binary(Op.ADD, own, constant(32, number % STORE_BUFFERS * warps * STORE_BYTES))
        buffer = emitter.address_of(store.buffer, offset)
        if number == 0 or number >= STORE_BUFFERS:
            emitter.call("wait_stores_read", None, [constant(32, min(number, STORE_BUFFERS - 1))])
            emitter.sync_warp()
        part = {p: value for p, value in emitter.registers[store.value].items() if p & ~within_box == first}
        SharedMemory(emitter, kind, buffer, place).write(layout, part)
        emitter.call("fence_async")
        emitter.sync_warp()
        yield first, is_leader, buffer
        emitter.call("commit_stores")


def wait_stores(emitter: Emitter, wait: ops.WaitStores) -> None:
    emitter.call("wait_stores" if wait.until_written else "wait_stores_read", None, [constant(32, 0)])


def async_fence(emitter: Emitter, _: AsyncFence) -> None:
    emitter.call("fence_async")


def _advance(emitter: Emitter, ring: Ring) -> tuple[Value, Value]:
    """Gives the stage whose turn it is and its phase, and moves on to the next."""
    builder, variables = emitter.builder, [emitter.variable(ring, name, constant(32, 0)) for name in ("stage", "phase")]
    stage, phase = (builder.load(emitter.word, variable) for variable in variables)
    following = builder.binary(Op.ADD, stage, constant(32, 1))
    wraps = builder.compare(Compare.EQ, following, constant(32, ring.stages))
    builder.store(builder.select(wraps, constant(32, 0), following), variables[0])
    builder.store(builder.binary(Op.XOR, phase, builder.resize(wraps, 32)), variables[1])
    return stage, phase


def _next_phase(emitter: Emitter, owner: Mailbox | ops.StartReduce) -> Value:
    variable = emitter.variable(owner, "phase", constant(32, 0))
    phase = emitter.builder.load(emitter.word, variable)
    emitter.builder.store(_flipped(emitter, phase), variable)
    return phase


def _flipped(emitter: Emitter, phase: Value) -> Value:
    return emitter.builder.binary(Op.XOR, phase, constant(32, 1))


def _barrier(emitter: Emitter, ring: Ring, stage: Value, which: int) -> Value:
    assert ring.barriers is not None
    offset = emitter.builder.binary(Op.MUL, stage, constant(32, 2 * BARRIER_BYTES))
    return emitter.builder.offset(emitter.address_of(ring.barriers, offset), which)


def _in_mailbox(emitter: Emitter, mailbox: Mailbox, offset: int) -> Value:
    return emitter.builder.offset(emitter.address_of(mailbox.buffer), offset)


def _blocks_sharing(emitter: Emitter, ring: Ring) -> Value:
    return emitter.call("cluster_size", emitter.word) if ring.is_multicast else constant(32, 1)


def _descriptor(emitter: Emitter, descriptor: Descriptor) -> Value:
    offset = DESCRIPTOR_BYTES * emitter.plan.descriptors.index(descriptor)
    return emitter.builder.offset(emitter.call("descriptors", types.pointer()), offset)


def _coordinates(emitter: Emitter, boxes: Boxes, corner: Sequence[Value], first: int) -> list[Value]:
    """Gives the coordinates of the box that starts at a position, with the contiguous axis first."""
    steps = {axis: constant(32, boxes.type.coordinate(axis)(first)) for axis in boxes.tensor.axes}
    return [emitter.builder.binary(Op.ADD, corner[axis], step) for axis, step in steps.items()]
