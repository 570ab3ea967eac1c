"""The copies of a pipeline on a GPU without `cp.async`: double buffering through registers, as in CUTLASS for Turing.

A copy starts as a load into registers, and the wait for it stores those in shared memory. So only one iteration's
copies can be under way, and a ring has two stages, or one. Nobody reads the stage that a wait writes, since a barrier
has come after its last reader.
"""

from __future__ import annotations

from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.codegen.emitter import Emitter
from rutile.compiler.tile.codegen.global_memory import Run, bounds_tests
from rutile.compiler.tile.codegen.shared_memory import SharedMemory, slot_address
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import CopyAsync, Ring, Slot
from rutile.compiler.tile.ir.linear import LinearLayout, log2, subsets
from rutile.compiler.tile.passes.thread_copies import copy_layout


def with_one_test(emitter: Emitter, copy: CopyAsync, layout: LinearLayout) -> CopyAsync:
    """Gives the same copy with one comparison for each run, if a thread's runs all lie along one axis.

    What the runs have in common then goes into the count along that axis, which is zero if none of them is to be read.
    """
    window, builder, kind = copy.window, emitter.builder, copy.window.type
    firsts = layouts.register_mask(layout, kind.size) & ~_within_run(emitter, copy.slot)
    axes = [axis for axis in range(kind.rank) if firsts & sum(kind.axis_bits(axis))]
    if len(axes) != 1 or window.ranges or any(skip.constant != 0 for skip in window.skips):
        return copy
    (axis,), others, own = axes, list(window.counts), [constant(32, extent) for extent in kind.shape]
    others[axis] = own[axis]
    is_inside = bounds_tests(emitter, window._replace(counts=tuple(others)), layout, [0])[0]
    is_read = builder.select(copy.enabled, is_inside, constant(1, 0))
    own[axis] = builder.select(is_read, window.counts[axis], constant(32, 0))
    return copy.copy(window=window._replace(counts=tuple(own)), enabled=constant(1, 1))


def start(emitter: Emitter, copy: CopyAsync, runs: list[Run]) -> None:
    builder, count = emitter.builder, _words_in_a_run(copy.slot)
    name = "load_constant" if emitter.plan.alignment.is_constant(copy.window) else "load_global"
    builder.store(copy.stage, _stage(emitter, copy.ring))
    for positions, address, is_inside in runs:
        operands = [address, builder.select(copy.enabled, is_inside, constant(1, 0)), *[constant(32, 0)] * count]
        for index, word in enumerate(emitter.call_for_words(f"{name}_{4 * count}", emitter.word, count, operands)):
            builder.store(word, _word(emitter, copy.ring, copy.slot, positions[0], index))


def finish(emitter: Emitter, ring: Ring) -> None:
    stage = emitter.builder.load(emitter.word, _stage(emitter, ring))
    for slot in ring.slots:
        kind, layout = slot.window.type, copy_layout(emitter.plan.alignment, slot, emitter.plan.thread_bits)
        start = slot_address(emitter, ring, slot, stage)
        memory = SharedMemory(emitter, kind, start, slot.transfer.place, slot.transfer.padded_row)
        for first in subsets(layouts.register_mask(layout, kind.size) & ~_within_run(emitter, slot)):
            builder, count = emitter.builder, _words_in_a_run(slot)
            words = [builder.load(emitter.word, _word(emitter, ring, slot, first, index)) for index in range(count)]
            vector = emitter.vector(kind.with_element("u32"), words)
            builder.store(vector, memory.address(layout, first)).set_alignment(4 * count)


def _within_run(emitter: Emitter, slot: Slot) -> int:
    return sum(emitter.plan.alignment.memory_order(slot.window)[: log2(slot.transfer.vector)])


def _words_in_a_run(slot: Slot) -> int:
    return slot.transfer.vector * slot.window.type.element_bytes // 4


def _stage(emitter: Emitter, ring: Ring) -> Value:
    """Gives the variable that says which stage the copies that are under way are for."""
    return emitter.variable(ring, "filling", constant(32, 0))


def _word(emitter: Emitter, ring: Ring, slot: Slot, position: int, index: int) -> Value:
    return emitter.variable(ring, f"{slot.offset} {position} {index}", constant(32, 0))
