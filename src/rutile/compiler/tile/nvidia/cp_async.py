"""Pipelines in which the threads copy to shared memory in the background: from sm_80 on, with `cp.async`.

The PTX manual describes it under "Data Movement and Conversion Instructions: cp.async". `register_copies.py` has the
code for earlier GPUs.
"""

from __future__ import annotations

import math

from rutile.bundle.targets import VULKAN
from rutile.compiler.llvm.values import constant
from rutile.compiler.tile.codegen import global_memory
from rutile.compiler.tile.codegen.emitter import Emitter
from rutile.compiler.tile.codegen.shared_memory import SharedMemory, slot_address
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import CommitCopies, CopyAsync, WaitCopies
from rutile.compiler.tile.ir.linear import LinearLayout
from rutile.compiler.tile.ir.operations import Load, Mma, Tile, Transfer, indices_of, strip_views
from rutile.compiler.tile.ir.program import Loop
from rutile.compiler.tile.ir.shared import SharedView, StoreShared
from rutile.compiler.tile.nvidia import register_copies
from rutile.compiler.tile.nvidia.mma_sync import MULTIPLY_ADDS
from rutile.compiler.tile.passes.plan import Plan
from rutile.compiler.tile.passes.prefetch import can_run_ahead
from rutile.compiler.tile.passes.thread_copies import copy_layout, index_expressions, is_invariant

_MOST_STAGES = 4
"""Enough to hide the latency of global memory, unless the schedule asks for more."""
_ROOMY_BYTES = 200 << 10
_OTHER_REGISTERS, _BESIDE_COOPERATIVE_MATRICES = 80, 64
"""A guess at what a thread needs for addresses, and for the factors of the instructions at hand."""


def select_loads(plan: Plan) -> None:
    """Marks the loads that every iteration of an innermost loop makes for its products, where they can run ahead."""
    program, alignment = plan.program, plan.alignment
    if plan.most_stages is not None and plan.most_stages < plan.fewest_stages:
        return
    factors = {
        (strip_views(factor)[0], program.loop_of(each.block)) for each in program.all(Mma) for factor in each.factors
    }
    for load in program.all(Load):
        loop, window = program.loop_of(load.block), load.window
        if loop is None or (load, loop) not in factors or not _has_registers(plan, loop, factors):
            continue
        is_plain = load.padding.constant == 0 and alignment.vector(window) * load.type.element_bytes >= 4
        is_stable = not any(other in loop and alignment.may_conflict(load, other) for other in program.operations)
        always_runs = all(program.flow.dominates(load.block, latch) for latch in loop.latches)
        indices = index_expressions(alignment, load)
        if indices is None or not all(is_invariant(index, loop) for index in indices):
            continue
        if is_plain and is_stable and always_runs and can_run_ahead(program, loop, window.scalars):
            place = layouts.for_matrix(load.type, alignment.memory_order(window))
            load.transfer = Transfer(place, vector=alignment.vector(window), indices=indices)
            indices_of(load).clear()
    program.remove_dead_code()


def _has_registers(plan: Plan, loop: Loop, factors: set[tuple[Tile, Loop | None]]) -> bool:
    """Tells whether a loop's factors can wait in registers beside its accumulators, if they have to."""
    waiting = sum(
        tile.type.bytes for tile, where in factors if where is loop and isinstance(tile, Load) and tile in loop
    )
    products = [each for each in plan.program.all(Mma) if each in loop]
    totals = sum({each.shape: each.type.bytes for each in products}.values())
    is_cooperative = plan.target.vendor == VULKAN and all(each.selected.name != MULTIPLY_ADDS for each in products)
    others = _BESIDE_COOPERATIVE_MATRICES if is_cooperative else _OTHER_REGISTERS
    most = min(plan.target.registers_for_each(plan.threads, 1), 256) - others
    return plan.target.has_cp_async or waiting + totals <= 4 * most * plan.threads


def choose_stages(plan: Plan) -> None:
    """Makes each ring deep enough to hide the latency, and if it can, small enough for two blocks or for any GPU."""
    program, budget = plan.program, plan.target.shared_bytes
    factors = (f.source if isinstance(f, SharedView) else f for each in program.all(Mma) for f in each.factors)
    staged = {each for each in factors if isinstance(each, StoreShared)}
    readers = {
        store: max(program.depth(m.block) for m in program.all(Mma) if store.buffer in m.buffers_used)
        for store in staged
    }
    invariant = sum(store.buffer.size for store, depth in readers.items() if program.depth(store.block) < depth)
    is_light = budget > _ROOMY_BYTES and plan.threads < 256
    room = (budget // 2 - 1024 if is_light else budget * 3 // 4) - invariant
    for ring in plan.rings:
        # If two stages leave no room for a second block, a third costs nothing.
        is_alone = invariant + 2 * ring.stage_bytes > plan.target.shared_bytes_for_each(2)
        wanted = plan.schedule.stages or min(max(room // ring.stage_bytes, 3 * is_alone), _MOST_STAGES)
        wanted = wanted if plan.target.has_cp_async else 2
        fitting = min(wanted, (budget - invariant) // ring.stage_bytes, plan.most_stages or wanted)
        ring.set_stages(max(fitting, plan.fewest_stages))


def copy_async(emitter: Emitter, copy: CopyAsync) -> None:
    if emitter.plan.target.has_cp_async:
        copy_with(emitter, copy, emitter.plan.thread_bits)
    else:
        layout = copy_layout(emitter.plan.alignment, copy.slot, emitter.plan.thread_bits)
        if emitter.plan.target.vendor == VULKAN:  # Its drivers test each mask in turn, just before the load.
            copy = register_copies.with_one_test(emitter, copy, layout)
        register_copies.start(emitter, copy, _runs(emitter, copy, layout))


def _runs(emitter: Emitter, copy: CopyAsync, layout: LinearLayout) -> list[global_memory.Run]:
    """Lists the thread's accesses that are in a copy's share."""
    runs = list(global_memory.runs(emitter, copy.window, layout, copy.slot.transfer.vector, copy.indices))
    number, shares = copy.share
    return runs[math.ceil(len(runs) * number / shares) : math.ceil(len(runs) * (number + 1) / shares)]


def copy_with(emitter: Emitter, copy: CopyAsync, thread_bits: int) -> None:
    """Has `2 ** thread_bits` threads make a copy. If there are more threads than runs of elements, some stay out."""
    kind, transfer = copy.window.type, copy.slot.transfer
    layout = copy_layout(emitter.plan.alignment, copy.slot, thread_bits)
    memory = SharedMemory(emitter, kind, slot_address(emitter, copy.ring, copy.slot, copy.stage), transfer.place)
    size = transfer.vector * kind.element_bytes

    def start_copies() -> None:
        builder = emitter.builder
        for positions, address, is_inside in _runs(emitter, copy, layout):
            is_read = builder.select(copy.enabled, is_inside, constant(1, 0))
            emitter.call(f"copy_async_if_{size}", None, [memory.address(layout, positions[0]), address, is_read])

    if 0 in layout:
        with emitter.only_if(emitter.is_owner(layout)):
            start_copies()
    else:
        start_copies()


def commit_copies(emitter: Emitter, _: CommitCopies) -> None:
    if emitter.plan.target.has_cp_async:
        emitter.call("commit_copies")


def wait_copies(emitter: Emitter, wait: WaitCopies) -> None:
    if emitter.plan.target.has_cp_async:
        emitter.call("wait_copies", None, [constant(32, wait.pending)])
    else:
        register_copies.finish(emitter, wait.ring)
