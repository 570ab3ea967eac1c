"""The boxes in which TMA moves a tile, and where they sit in shared memory.

A box is at most 256 elements along each axis. With a swizzle, its rows are 32, 64 or 128 bytes, and the low bits of
each 128-byte line's number are XORed into the number of the 16-byte chunk. A wider tile is a row of such boxes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rutile.bundle.model import Descriptor
from rutile.compiler.tile.accesses import coordinate
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.ir import Tile, axis_bits
from rutile.compiler.tile.layouts import LANE_BITS
from rutile.compiler.tile.linear import Linear, bits_of, log2, subsets

ALIGNMENT = 1024
"""Of whatever is swizzled, since the pattern follows the address."""
STORE_BYTES = 2048
"""The largest box that a warp stores."""
_LINE_BYTES, _CHUNK_BYTES, _MAX_EXTENT, _MAX_RANK = 128, 16, 256, 5


def swizzle(tile: Tile, row_bytes: int) -> Linear:
    """On offsets in elements. It is its own inverse."""
    size = tile.bits // 8
    lines = bits_of(max(row_bytes // _CHUNK_BYTES - 1, 0) * _LINE_BYTES // size)
    return Linear(bit ^ (bit * _CHUNK_BYTES // _LINE_BYTES if bit in lines else 0) for bit in bits_of(tile.size - 1))


def place(tile: Tile, first: Sequence[int], row_bytes: int) -> Linear:
    """The bits in `first` go fastest."""
    order = dict.fromkeys([*first, *bits_of(tile.size - 1)])
    return Linear.ordering(order).then(swizzle(tile, row_bytes))


class Boxes(NamedTuple):
    tile: Tile
    parameter: int
    axes: dict[int, int]
    """The tensor's axis for each of the tile's, the unit axis first."""
    bits: list[int]
    """Of the positions within a box, in the order of shared memory."""
    row_bytes: int
    """0 without a swizzle."""

    @property
    def bytes(self) -> int:
        return self.tile.bits // 8 << len(self.bits)

    @property
    def place(self) -> Linear:
        return place(self.tile, self.bits, self.row_bytes)

    @property
    def descriptor(self) -> Descriptor:
        box = (1 << len(set(axis_bits(self.tile.shape, axis)) & set(self.bits)) for axis in self.axes)
        return Descriptor(self.parameter, tuple(self.axes.values()), tuple(box), self.row_bytes)

    def firsts(self, mask: int = -1) -> list[int]:
        """The position at which each box starts, of those that differ only in `mask`."""
        return subsets((self.tile.size - 1) & mask & ~sum(self.bits))

    def coordinates(self) -> Iterator[tuple[int, Linear]]:
        return ((axis, coordinate(self.tile.shape, axis)) for axis in self.axes)

    def halved(self) -> Boxes | None:
        """An even number of boxes, so that two blocks can fetch half each."""
        if len(self.firsts()) > 1:
            return self
        return self._replace(bits=self.bits[:-1]) if self.bytes >= 2 * ALIGNMENT and self.row_bytes else None


def _axes(facts: Facts, tile: Tile) -> tuple[int, dict[int, int]] | None:
    unit, found = facts.unit_axis(tile), facts.tensor_axes(tile)
    if unit is None or found is None or len(tile.shape) > _MAX_RANK:
        return None
    order = sorted(range(len(tile.shape)), key=lambda axis: (axis != unit, -axis))
    return found[0], {axis: found[1][axis] for axis in order}


def for_load(facts: Facts, tile: Tile) -> Boxes | None:
    if (found := _axes(facts, tile)) is None or tile.scalars[-1].constant != 0 or not facts.is_constant(tile):
        return None
    (unit, *others), size = found[1], tile.bits // 8
    if (row_bytes := tile.shape[unit] * size) < _CHUNK_BYTES:
        return None
    is_swizzled = row_bytes > _CHUNK_BYTES and math.prod(tile.shape[axis] for axis in others) >= 8
    bits = axis_bits(tile.shape, unit)[: log2(_LINE_BYTES // size if is_swizzled else _MAX_EXTENT)]
    bits += [bit for axis in others for bit in axis_bits(tile.shape, axis)[: log2(_MAX_EXTENT)]]
    return Boxes(tile, *found, bits, min(row_bytes, _LINE_BYTES) * is_swizzled)


def for_store(facts: Facts, tile: Tile, layout: Linear) -> Boxes | None:
    """Each warp stores boxes of its own, so it waits for no other."""
    if (found := _axes(facts, tile)) is None or 0 in layout:
        return None

    def in_warp(axis: int) -> list[int]:
        bits = axis_bits(tile.shape, axis)
        return bits[: next((index for index, bit in enumerate(bits) if bit in layout[LANE_BITS:]), None)]

    (unit, *others), size = found[1], tile.bits // 8
    row = in_warp(unit)[: log2(_LINE_BYTES // size)]
    bits = [*row, *(bit for axis in others for bit in in_warp(axis))][: log2(STORE_BYTES // size)]
    fits = size << len(row) > _CHUNK_BYTES and len(bits) - len(row) >= 3 and set(layout[:LANE_BITS]) <= set(bits)
    return Boxes(tile, *found, bits, size << len(row)) if fits else None
