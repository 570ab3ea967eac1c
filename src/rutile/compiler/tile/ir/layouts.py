"""Which thread holds which element of a tile, and where elements lie in shared memory.

A register layout maps the bits of a thread's number, first those of its lane and then those of its warp, to bits of a
position. The remaining bits of a position number the thread's registers. Where a bit of the thread's number maps to 0,
two threads hold the same elements. A shared layout, called a place, maps positions to offsets in elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.types import TileType

BANK_BYTES, LINE_BYTES, VECTOR_BYTES = 4, 128, 16
"""The width of one bank of shared memory, of all banks together, and of the widest access of one thread."""


def register_mask(layout: LinearLayout, size: int) -> int:
    """Gives the bits of a position that number a thread's registers."""
    return (size - 1) & ~layout.span


def registers(layout: LinearLayout, size: int) -> list[int]:
    """Lists the positions that thread 0 holds. Another thread holds these XORed with the image of its number."""
    return subsets(register_mask(layout, size))


def filled(bits: Sequence[int], count: int) -> list[int]:
    """Cuts a list of bits to a length, or fills it up with zeros."""
    return [*bits, *[0] * count][:count]


def blocked(order: Sequence[int], vector: int, thread_bits: int) -> LinearLayout:
    """Gives the layout in which each thread takes `vector` neighbours in the order, and the next thread the next."""
    skipped = min(log2(vector), max(len(order) - thread_bits, 0))
    return LinearLayout(filled(order[skipped:], thread_bits))


def run_length(layout: LinearLayout, order: Sequence[int]) -> int:
    """Counts the neighbours in the order that one thread holds."""
    return 1 << len(list(itertools.takewhile(lambda bit: bit not in layout, order)))


def warp_run_length(layout: LinearLayout, order: Sequence[int], lane_bits: int) -> int:
    """Counts the neighbours in the order that one warp reaches with one vector access."""
    rest = order[log2(run_length(layout, order)) :]
    return run_length(layout, order) << len(list(itertools.takewhile(lambda bit: bit in layout[:lane_bits], rest)))


def with_vectors(layout: LinearLayout, order: Sequence[int], vector: int) -> LinearLayout:
    """Gives each thread `vector` neighbours in the order. Any bit of a thread within them trades with a register's."""
    within = order[: log2(vector)]
    spare = (bit for bit in order[len(within) :] if bit not in layout)
    return LinearLayout(next(spare, bit) if bit in within else bit for bit in layout)


def traded_lanes(kind: TileType, old: LinearLayout, new: LinearLayout, lane_bits: int) -> list[int]:
    """Lists the bits of a lane that trade places with a register's, if a few such shuffles convert a layout."""
    changed = [index for index, (was, now) in enumerate(zip(old, new, strict=True)) if was != now]
    trades = all(index < lane_bits and old[index] not in (0, *new) and new[index] not in (0, *old) for index in changed)
    return changed if trades and len(changed) <= 2 and kind.element_bits in (16, 32) and not kind.is_tuple else []


def onto_operand(result: TileType, operand: TileType, side: int) -> LinearLayout:
    """Maps a position in a matrix product to the start of its row of A (side 0), or of its column of B (side 1)."""
    axes = [*range(result.rank - 2), result.rank - 2 + side]
    moved = dict(pair for axis in axes for pair in zip(result.axis_bits(axis), operand.axis_bits(axis), strict=True))
    return LinearLayout(moved.get(bit, 0) for bit in bits_of(result.size - 1))


def swizzled(order: Sequence[int], element_bytes: int, vector: int, readers: Sequence[int]) -> LinearLayout:
    """Gives a place that stores the bits in `order`, and XORs higher bits into those that choose the bank.

    Lanes that differ in the bits `readers` then use different banks, and runs of `vector` elements stay whole.
    """
    plain = LinearLayout.ordering(order)
    banks = bits_of((LINE_BYTES // element_bytes - 1) & -max(vector, BANK_BYTES // element_bytes))
    offsets = [plain(bit) for bit in readers[: len(banks)]]
    free_banks = [bank for bank in banks if bank not in offsets]
    conflicting = (offset for offset in offsets if offset * element_bytes >= LINE_BYTES)
    twist = dict(zip(conflicting, free_banks, strict=False))
    return LinearLayout(offset ^ twist.get(offset, 0) for offset in plain)


def padded(offset: int, row_bytes: int) -> int:
    """Moves an offset in bytes past the gaps that follow each row, which put the next in other banks. 0 means none."""
    return offset + offset // row_bytes * VECTOR_BYTES if row_bytes else offset


def for_exchange(kind: TileType, writer: LinearLayout, reader: LinearLayout, lane_bits: int) -> LinearLayout:
    """Gives a place for a tile that one layout writes and another reads, both without bank conflicts."""
    size = kind.plane.element_bytes
    own = bits_of(register_mask(writer, kind.size))
    common = [bit for bit in own if bit not in reader][: log2(VECTOR_BYTES // size)]
    word = list(dict.fromkeys([*common, *own]))[: max(len(common), log2(max(BANK_BYTES // size, 1)))]
    order = [bit for bit in dict.fromkeys([*word, *writer, *own]) if bit]
    return swizzled(order, size, 1 << len(word), reader[:lane_bits])


def for_matrix(kind: TileType, order: Sequence[int]) -> LinearLayout:
    """Gives a place for an operand of a matrix product. The axis of the first bit in `order` stays contiguous."""
    first_bit = next(filter(None, order), 0)
    axes = sorted(range(kind.rank), key=lambda axis: (first_bit not in kind.axis_bits(axis), -axis))
    bits = [bit for axis in axes for bit in kind.axis_bits(axis)]
    rows = bits[log2(kind.shape[axes[0]]) :] if axes else []
    return swizzled(bits, kind.element_bytes, VECTOR_BYTES // kind.element_bytes, rows)
