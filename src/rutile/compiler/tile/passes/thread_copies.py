"""What it takes for threads to copy a load into shared memory, ahead of its use.

The copying threads have a layout of their own, and may be a producer that has no other tiles. So a gather's indices
are rematerialised for them: computed again, from the loads and the scalars that they come from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rutile.compiler.llvm.values import Kind, Value
from rutile.compiler.tile.ir import elements, layouts
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.alignment import AlignmentInfo
from rutile.compiler.tile.ir.asynchronous import Slot
from rutile.compiler.tile.ir.linear import LinearLayout, log2
from rutile.compiler.tile.ir.operations import Load, Operation, Tile
from rutile.compiler.tile.ir.program import Loop
from rutile.compiler.tile.ir.types import embedding
from rutile.compiler.tile.passes.layout_assignment import requests
from rutile.compiler.tile.passes.plan import Plan

_MOST_OPERATIONS = 64
"""An expression is copied as a tree, which could grow exponentially."""


def copy_layout(alignment: AlignmentInfo, slot: Slot, thread_bits: int) -> LinearLayout:
    """Gives the layout in which neighbouring threads copy neighbouring vectors.

    Eight lanes store at a time. If padded rows are shorter than that, they take rows whose banks do not overlap.
    """
    transfer = slot.transfer
    order = list(alignment.memory_order(slot.window)[log2(transfer.vector) :])
    is_widest = transfer.vector * slot.window.type.element_bytes == layouts.VECTOR_BYTES
    if is_widest and 0 < transfer.padded_row < layouts.LINE_BYTES:
        along = log2(transfer.padded_row // layouts.VECTOR_BYTES)
        rows = order[along : along + 3]
        order[along : along + 3] = [*rows[along:], *rows[:along]]
    return LinearLayout(layouts.filled(order, thread_bits))


def index_expressions(alignment: AlignmentInfo, load: Load, for_producer: bool = False) -> tuple[Tile, ...] | None:
    """Copies the expressions of a load's indices, or gives None if other threads could not compute them.

    A producer computes each part where the original stands, so it has the captures of a closure too. It may also run a
    function that can panic, because the consumers still run the original and report that.
    """
    for count, tile in enumerate(each for index in load.inputs for each in parts(index)):
        if count == _MOST_OPERATIONS or not _can_rematerialize(alignment, tile, for_producer):
            return None
    return tuple(map(_copy_tree, load.inputs))


def is_invariant(expression: Tile, loop: Loop) -> bool:
    """Tells whether an expression can be computed before a loop."""
    return not any(
        (isinstance(part, Load) and part in loop)
        or any(value.kind == Kind.INSTRUCTION and value.block in loop.body for value in scalars_of(part))
        for part in parts(expression)
    )


def parts(expression: Tile) -> Iterator[Tile]:
    """Yields an expression, and then all that it is made of."""
    yield expression
    for operand in expression.inputs:
        yield from parts(operand)


def scalars_of(tile: Tile) -> list[Value]:
    """Lists the scalar operands of one part of an expression."""
    found: list[Value] = []

    def note(value: Value) -> Value:
        found.append(value)
        return value

    _with_scalars(tile, note)
    return found


def rematerialize_indices(
    plan: Plan,
    slot: Slot,
    thread_bits: int,
    translate: Callable[[Value], Value],
    added: list[Operation],
    anchor: Value | None = None,
) -> list[Tile]:
    """Gives a slot's indices for the threads that copy it. The operations that compute them go into `added`.

    `translate` gives the copying threads' own version of each scalar, and of each anchor unless one is given.
    """

    def compute(tile: Tile, layout: LinearLayout) -> Tile:
        operands = {operand: compute(operand, wanted) for operand, wanted in requests(plan, tile, layout)}
        copy = _with_scalars(tile, translate).copy(anchor=anchor or translate(tile.anchor), layout=layout)
        copy.replace_operands(operands.__getitem__)
        added.append(copy)
        return copy

    layout, shape = copy_layout(plan.alignment, slot, thread_bits), slot.window.type.shape
    return [compute(index, layout.then(embedding(shape, index.shape))) for index in slot.transfer.indices]


def _can_rematerialize(alignment: AlignmentInfo, tile: Tile, for_producer: bool) -> bool:
    if isinstance(tile, Load):
        return tile.transfer is None and alignment.is_constant(tile.window)
    if isinstance(tile, ops.Map) and for_producer:
        return elements.can_be_silenced(tile.function.code)
    if isinstance(tile, ops.Map):
        return tile.function.is_pure and not tile.function.closure
    return isinstance(tile, ops.Splat | ops.Iota | ops.InBounds | ops.View)


def _copy_tree(tile: Tile) -> Tile:
    copy = tile.copy()
    if isinstance(tile, ops.Map) and not tile.function.is_pure:
        copy = tile.copy(function=elements.silenced(tile.function), mask=None)
    copy.replace_operands(_copy_tree)
    return copy


def _with_scalars(tile: Tile, replacement: Callable[[Value], Value]) -> Tile:
    match tile:
        case ops.Splat():
            return tile.copy(bits=replacement(tile.bits))
        case ops.InBounds():
            return tile.copy(counts=tuple(map(replacement, tile.counts)), skips=tuple(map(replacement, tile.skips)))
        case Load():
            return tile.copy(window=tile.window.with_scalars(replacement), padding=replacement(tile.padding))
        case ops.Map() if tile.function.closure:
            return tile.copy(function=tile.function._replace(closure=replacement(tile.function.closure)))
    return tile
