"""A thread's part of a tile's loads and stores in global memory. Each is masked, and up to 16 bytes wide."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.elements import OWNER
from rutile.compiler.tile.ir.linear import LinearLayout, log2, subsets
from rutile.compiler.tile.ir.operations import InBounds, Load, Scatter, Store, Tile, Window, indices_of
from rutile.compiler.tile.ir.scalars import index_test
from rutile.compiler.tile.ir.types import embedding


class Run(NamedTuple):
    """The elements that one instruction moves."""

    positions: list[int]
    address: Value
    is_inside: Value


def bounds_tests(emitter: Emitter, box: Window | InBounds, layout: LinearLayout, positions: Sequence[int]) -> Registers:
    """Tests, for each position, whether the thread's element there is within a box."""
    builder, kind, tests = emitter.builder, box.type, []
    limits = [(a, n, Compare.SGT) for a, n in enumerate(box.counts) if (n.constant or 0) < kind.shape[a]]
    limits += [(axis, skip, Compare.SLE) for axis, skip in enumerate(box.skips) if skip.constant != 0]
    for axis, count, order in limits:
        index = kind.coordinate(axis)
        own = layout.then(index)
        # Neighbours below the count's divisor are all in or all out, so they share a test.
        together = min(emitter.plan.alignment.divisor(count), own.span & -own.span or kind.shape[axis])
        room = builder.binary(Op.SUB, count, emitter.thread_part(own))
        steps = sorted({index(position) & -together for position in positions})
        by_step = {step: builder.compare(order, room, constant(32, step)) for step in steps}
        tests.append({position: by_step[index(position) & -together] for position in positions})
    both = functools.cache(lambda a, b: builder.binary(Op.AND, a, b))
    return {p: functools.reduce(both, (test[p] for test in tests), constant(1, 1)) for p in positions}


def runs(
    emitter: Emitter, window: Window, layout: LinearLayout, vector: int, indices: Sequence[Tile] = ()
) -> Iterator[Run]:
    """Yields the thread's accesses to a window, each of at most `vector` elements. `indices` are a gather's."""
    builder, alignment, kind = emitter.builder, emitter.plan.alignment, window.type
    order = alignment.memory_order(window)
    group = LinearLayout(order[: log2(min(vector, layouts.run_length(layout, order)))])
    firsts = subsets(layouts.register_mask(layout, kind.size) & ~group.span)
    coordinates = [kind.coordinate(axis) for axis in range(kind.rank)]
    own = constant(64, 0)
    for index, stride in zip(coordinates, window.strides, strict=True):
        along = builder.resize(emitter.thread_part(layout.then(index)), 64)
        own = builder.binary(Op.ADD, own, builder.binary(Op.MUL, along, stride))
    element = types.integer(kind.element_bits)
    base, masks = builder.gep(element, window.origin, [own]), bounds_tests(emitter, window, layout, firsts)
    # The contiguous axis is added last, so that it becomes an instruction's immediate.
    axes = sorted(range(kind.rank), key=lambda axis: axis == alignment.unit_axis(window))

    @functools.cache
    def moved(values: tuple[Value, ...]) -> tuple[Value, Value]:
        """Moves the thread's first address by some indices, and tests that they are in range."""
        start, exists = base, constant(1, 1)
        for value, (low, high, stride) in zip(values, window.ranges, strict=True):
            index, is_in_range = index_test(builder, value, low, high)
            start = builder.gep(element, start, [builder.binary(Op.MUL, index, stride)])
            exists = builder.binary(Op.AND, exists, is_in_range)
        return start, exists

    @functools.cache
    def address(start: Value, steps: tuple[int, ...]) -> Value:
        if not steps:
            return start
        offset = builder.binary(Op.MUL, constant(64, steps[-1]), window.strides[axes[len(steps) - 1]])
        before = address(start, steps[:-1])
        return builder.gep(element, before, [offset]) if steps[-1] else before

    for first in firsts:
        positions = [first | group(index) for index in range(1 << len(group))]
        start, exists = moved(tuple(emitter.registers[i][embedding(kind.shape, i.shape)(first)] for i in indices))
        is_inside = builder.binary(Op.AND, masks[first], exists) if indices else masks[first]
        yield Run(positions, address(start, tuple(coordinates[axis](first) for axis in axes)), is_inside)


def in_bounds(emitter: Emitter, tile: InBounds) -> Registers:
    layout = tile.assigned_layout
    tests = bounds_tests(emitter, tile, layout, layouts.registers(layout, tile.type.size))
    widened = {test: emitter.builder.resize(test, 8) for test in dict.fromkeys(tests.values())}
    return {position: widened[test] for position, test in tests.items()}


def load(emitter: Emitter, tile: Load) -> Registers:
    alignment, kind = emitter.plan.alignment, tile.type
    padding = kind.from_word(emitter.builder, tile.padding)
    name = "load_constant" if alignment.is_constant(tile.window) else "load_global"
    groups: dict[int, tuple[list[int], int]] = {}

    def read(is_unmasked: bool) -> list[Value]:
        words: list[Value] = []
        for positions, address, is_inside in runs(
            emitter, tile.window, tile.assigned_layout, alignment.vector(tile.window), indices_of(tile)
        ):
            filler, size = emitter.pack(kind, [padding] * len(positions)), len(positions) * kind.element_bytes
            operands = [address, constant(1, 1) if is_unmasked else is_inside, *filler]
            groups[len(words)] = positions, len(filler)
            words += emitter.call_for_words(f"{name}_{size}", emitter.word, len(filler), operands)
        return words

    words = _versioned(emitter, tile, read)
    values: Registers = {}
    for first, (positions, count) in groups.items():
        values.update(zip(positions, emitter.unpack(kind, words[first : first + count], len(positions)), strict=True))
    return values


def store(emitter: Emitter, operation: Store) -> None:
    layout, window, values = operation.assigned_layout, operation.window, emitter.registers[operation.value]
    is_owner = emitter.is_owner(layout)

    def write(is_unmasked: bool) -> list[Value]:
        for positions, address, is_inside in runs(emitter, window, layout, emitter.plan.alignment.vector(window)):
            words = emitter.pack(window.type, [values[position] for position in positions])
            enabled = is_owner if is_unmasked else emitter.builder.binary(Op.AND, is_inside, is_owner)
            emitter.call(f"store_global_{len(positions) * window.type.element_bytes}", None, [address, enabled, *words])
        return []

    _versioned(emitter, operation, write)


def _versioned(emitter: Emitter, access: Load | Store, emit: Callable[[bool], list[Value]]) -> list[Value]:
    """Emits an access with masks. If it is versioned, a tile that lies wholly inside its tensor takes one without."""
    return emitter.choose(is_whole(emitter, access.window), emit) if access.is_versioned else emit(False)


def is_whole(emitter: Emitter, window: Window) -> Value:
    """Tests that every element of a window exists."""
    builder, result = emitter.builder, constant(1, 1)
    for value, whole in (*zip(window.counts, window.type.shape, strict=True), *((skip, 0) for skip in window.skips)):
        result = builder.binary(Op.AND, result, builder.compare(Compare.EQ, value, constant(32, whole)))
    return result


def scatter(emitter: Emitter, operation: Scatter) -> None:
    layout, window, values = operation.assigned_layout, operation.window, emitter.registers[operation.value]
    builder, is_owner, (family, most) = emitter.builder, emitter.is_owner(layout), operation.instruction or ("", 1)
    vector = min(emitter.plan.alignment.vector(window), most)
    for positions, address, is_inside in runs(emitter, window, layout, vector, operation.indices):
        elements, enabled = [values[position] for position in positions], builder.binary(Op.AND, is_inside, is_owner)
        if family:
            emitter.call(f"{family}_x{len(positions)}", None, [address, enabled, *emitter.pack(window.type, elements)])
        else:
            assert operation.function is not None
            flags = builder.select(enabled, constant(32, OWNER), constant(32, 0))
            operation.function.apply(builder, [address, *elements], flags)
