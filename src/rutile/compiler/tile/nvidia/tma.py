"""Chooses the loads and the stores that TMA, Hopper's tensor memory accelerator, makes.

The producer's threads copy the factors that TMA cannot address, with `cp.async`, as FlashAttention-3 does for pages.
"""

from __future__ import annotations

import itertools

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.ir import boxes, layouts
from rutile.compiler.tile.ir.alignment import AlignmentInfo
from rutile.compiler.tile.ir.asynchronous import BulkStore, BulkSum
from rutile.compiler.tile.ir.linear import log2
from rutile.compiler.tile.ir.operations import (
    Buffer,
    Combine,
    Load,
    Mma,
    Scatter,
    Store,
    Transfer,
    indices_of,
    strip_views,
)
from rutile.compiler.tile.nvidia import mma_sync, wgmma
from rutile.compiler.tile.passes.plan import Plan, Unsuited
from rutile.compiler.tile.passes.thread_copies import index_expressions

STORE_BUFFERS = 2
"""Each warp fills one of its buffers while another is copied out."""
_SMALL_BYTES = 4096
"""A load of no more is fetched ahead wherever it is, since its stage costs little and its latency is then hidden."""
_ROOMY_BYTES = 128 << 10
"""On a GPU with less shared memory, the buffers of stores would cost the loads a stage."""
_NEEDS = "which must come from an input whose rows are aligned to 16 bytes, and be padded with zeros"


def could_use_wgmma(plan: Plan) -> bool:
    """Tells whether the GPU has `wgmma`, and any product has types and a shape for it."""
    return plan.target.has_wgmma and any(wgmma.suits(each.type, each.a.type) for each in plan.program.all(Mma))


def select_loads(plan: Plan) -> None:
    """Marks the factors of products, and whatever else repeats or is small."""
    program, products = plan.program, plan.program.all(Mma)
    if not could_use_wgmma(plan) and not any(
        mma_sync.depth_on_tensor_cores(product, plan.target) for product in products
    ):
        raise Unsuited("no product has types and a shape for tensor cores")
    factors = {strip_views(factor)[0] for product in products for factor in product.factors}
    for load in reversed(program.all(Load)):  # A gather comes before the loads of its indices.
        repeats, found = program.depth(load.block) > 0, _boxes_of(plan.alignment, load)
        if found and not load.window.is_cut:
            if repeats or load in factors or load.type.bytes <= _SMALL_BYTES:
                load.transfer = Transfer(found.place, found)
        elif load in factors and (transfer := _by_threads(plan, load, found)):
            load.transfer = transfer
            indices_of(load).clear()
        elif repeats and load in factors and not load.inputs:
            is_chosen = len(memory.roots(load.window.origin)) > 1
            needs = "whose tensor is chosen as the kernel runs; load from each tensor in its own branch"
            raise Unsuited(f"TMA cannot fetch an operand, {needs if is_chosen else _NEEDS}", load.anchor)
    program.remove_dead_code()
    if not any(load.transfer for load in program.all(Load)):
        raise Unsuited(f"TMA can fetch none of its loads, {_NEEDS}", products[0].anchor)


def _boxes_of(alignment: AlignmentInfo, load: Load) -> boxes.Boxes | None:
    tensor = alignment.tensor_axes(load.window)
    if tensor is None or load.padding.constant != 0 or not alignment.is_constant(load.window):
        return None
    return boxes.for_load(load.type, tensor)


def _by_threads(plan: Plan, load: Load, whole: boxes.Boxes | None) -> Transfer | None:
    """Has the producer's threads copy what TMA cannot. It still fetches the tiles that are whole, if it has boxes."""
    alignment, window = plan.alignment, load.window
    vector, indices = alignment.vector(window), index_expressions(alignment, load, for_producer=True)
    if indices is None or load.padding.constant != 0 or vector * load.type.element_bytes < layouts.VECTOR_BYTES:
        return None
    if not alignment.is_constant(window) and (alignment.is_in_parameter(window) or _may_follow_a_write(plan, load)):
        return None
    like = whole or boxes.for_threads(load.type, alignment.axes_in_memory_order(window))
    return like and Transfer(like.place, whole, vector=vector, swizzle=like.row_bytes, indices=indices)


def _may_follow_a_write(plan: Plan, load: Load) -> bool:
    program = plan.program
    earlier = program.flow.reaching(program.flow.predecessors[load.block])
    writes = (each for each in program.operations if plan.alignment.may_conflict(load, each))
    return any(each.block in earlier or program.precedes(each, load) for each in writes)


def offer_stores(plan: Plan) -> None:
    """Marks the stores that TMA could make. Its writes are not ordered with the threads', so it must be alone there."""
    if plan.target.shared_bytes < _ROOMY_BYTES:
        return
    operations = plan.program.operations
    for store in plan.program.all(Store):
        if not any(other is not store and plan.alignment.may_conflict(store, other) for other in operations):
            store.tensor = plan.alignment.tensor_axes(store.window)


def select_stores(plan: Plan) -> None:
    """Gives TMA the marked stores whose layout suits it."""
    program, buffer = plan.program, Buffer("bulk stores", 0, boxes.ALIGNMENT)
    for store in program.all(Store):
        layout = store.assigned_layout
        bulk: BulkStore | BulkSum | None = None
        if found := store.tensor and boxes.for_store(store.type, store.tensor, layout, plan.lane_bits):
            bits = found.bits
            bulk = BulkStore(store.anchor, store.type, store.window, store.value, found, buffer, layout=layout)
        elif isinstance(store, Scatter) and (bits := _run_to_sum(plan, store)):
            bulk = BulkSum(**vars(store), run=bits, buffer=buffer)
        if bulk:
            program.insert_before(store, bulk)
            program.remove(store)
            count = min(1 << (layouts.register_mask(layout, store.type.size) & ~sum(bits)).bit_count(), STORE_BUFFERS)
            buffer.size = max(buffer.size, count * (plan.threads >> plan.lane_bits) * boxes.STORE_BYTES)
    if buffer.size:
        plan.permanent_buffers.insert(0, buffer)


def _run_to_sum(plan: Plan, scatter: Scatter) -> list[int]:
    """Gives the bits of the positions that TMA can add in one copy, if each warp has such runs to fill its buffers.

    It does this only in a loop without turns, where the threads' own atomics would hold up the next products.
    """
    alignment, window, layout, size = (
        plan.alignment,
        scatter.window,
        scatter.assigned_layout,
        scatter.type.element_bytes,
    )
    if scatter.combine != Combine.ADD or scatter.type.element != "f32" or scatter.indices or 0 in layout:
        return []
    if not plan.program.depth(scatter.block) or plan.schedule.turns != 0:
        return []
    if alignment.vector(window) * size < layouts.VECTOR_BYTES:
        return []
    if any(alignment.may_conflict(scatter, other) for other in plan.program.operations):
        return []
    run = scatter.type.axis_bits(alignment.axes_in_memory_order(window)[0])[: log2(boxes.STORE_BYTES // size)]
    is_in_warp = set(layout[: plan.lane_bits]) <= set(run) and set(layout[plan.lane_bits :]).isdisjoint(run)
    return run if is_in_warp and size << len(run) == boxes.STORE_BYTES else []


def collect_descriptors(plan: Plan) -> None:
    """Lists the descriptors that the launcher must encode."""
    loaded = [slot.transfer.boxes for ring in plan.rings for slot in ring.slots if slot.transfer.boxes]
    stored = [store.boxes for store in plan.program.all(BulkStore)]
    plan.descriptors = list(dict.fromkeys(each.descriptor for each in (*loaded, *stored)))


def read_single_element(alignment: AlignmentInfo, load: Load) -> Value | None:
    """Reads a tile of one element as a scalar, so that the producer can follow a table of pages by itself."""
    kind = load.type
    if kind.size > 1 or not alignment.is_constant(load.window):
        return None
    builder, word, is_inside = Builder(load.anchor), types.integer(32), constant(1, 1)
    for count, skip in itertools.zip_longest(load.window.counts, load.window.skips, fillvalue=constant(32, 0)):
        is_inside = builder.binary(Op.AND, is_inside, builder.compare(Compare.SGT, count, skip))
    name, operands = f"{intrinsics.PREFIX}load_constant_{kind.element_bytes}", [load.window.origin, is_inside]
    if kind.element_bits <= 32:
        return kind.from_word(builder, builder.call_named(name, word, [*operands, builder.resize(load.padding, 32)]))
    padding = [builder.resize(builder.binary(Op.LSHR, load.padding, constant(64, shift)), 32) for shift in (0, 32)]
    pair = builder.call_named(name, types.struct([word, word]), [*operands, *padding])
    low, high = (builder.resize(builder.extract(pair, index), 64) for index in range(2))
    return kind.from_word(builder, builder.binary(Op.OR, low, builder.binary(Op.SHL, high, constant(64, 32))))
