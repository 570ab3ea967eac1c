"""The boxes in which a copy engine such as TMA moves a tile, and where they lie in shared memory.

A box has at most 256 elements along each axis. With a swizzle, its rows are 32, 64 or 128 bytes, and the low bits of
each 128-byte line's number are XORed into the number of the 16-byte chunk. A wider tile is a row of such boxes. The
PTX manual describes this under "Tensors", in "Swizzling Modes".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rutile.bundle.model import Descriptor
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.types import TileType

ALIGNMENT = 1024
"""What a swizzled buffer's address must be a multiple of, since the pattern follows the address."""
STORE_BYTES = 2048
"""The size of the largest box that one warp stores."""
MAX_RANK = 5
_LINE_BYTES, _CHUNK_BYTES, _MAX_EXTENT = 128, 16, 256


class TensorAxes(NamedTuple):
    """The kernel's parameter that a window is a box of."""

    parameter: int
    axes: dict[int, int]
    """The tensor's axis for each of the tile's. The contiguous axis comes first."""


def swizzle(kind: TileType, row_bytes: int) -> LinearLayout:
    """Gives the swizzle as a map of offsets in elements. It is its own inverse."""
    lines = bits_of(max(row_bytes // _CHUNK_BYTES - 1, 0) * _LINE_BYTES // kind.element_bytes)
    return LinearLayout(
        bit ^ (bit * _CHUNK_BYTES // _LINE_BYTES if bit in lines else 0) for bit in bits_of(kind.size - 1)
    )


def place(kind: TileType, first: Sequence[int], row_bytes: int) -> LinearLayout:
    """Gives the swizzled place in which the bits in `first` vary fastest."""
    order = dict.fromkeys([*first, *bits_of(kind.size - 1)])
    return LinearLayout.ordering(order).then(swizzle(kind, row_bytes))


class Boxes(NamedTuple):
    type: TileType
    tensor: TensorAxes
    bits: list[int]
    """The bits of the positions within one box, in the order of shared memory."""
    row_bytes: int
    """The bytes in a swizzled row, or 0 without a swizzle."""

    @property
    def bytes(self) -> int:
        """The size of one box."""
        return self.type.element_bytes << len(self.bits)

    @property
    def place(self) -> LinearLayout:
        return place(self.type, self.bits, self.row_bytes)

    @property
    def descriptor(self) -> Descriptor:
        box = (1 << len(set(self.type.axis_bits(axis)) & set(self.bits)) for axis in self.tensor.axes)
        return Descriptor(self.tensor.parameter, tuple(self.tensor.axes.values()), tuple(box), self.row_bytes)

    def starts(self) -> list[int]:
        """Lists the position at which each box starts."""
        return subsets((self.type.size - 1) & ~sum(self.bits))

    def halved(self) -> Boxes | None:
        """Gives an even number of boxes, so that two blocks can fetch half each, or None if they would be too small."""
        if len(self.starts()) > 1:
            return self
        return self._replace(bits=self.bits[:-1]) if self.bytes >= 2 * ALIGNMENT and self.row_bytes else None


def for_load(kind: TileType, tensor: TensorAxes) -> Boxes | None:
    """Gives the largest boxes that cover a tile, or None if its rows are too short."""
    (unit, *others), size = tensor.axes, kind.element_bytes
    if (row_bytes := kind.shape[unit] * size) < _CHUNK_BYTES:
        return None
    is_swizzled = row_bytes > _CHUNK_BYTES and math.prod(kind.shape[axis] for axis in others) >= 8
    bits = kind.axis_bits(unit)[: log2(_LINE_BYTES // size if is_swizzled else _MAX_EXTENT)]
    bits += [bit for axis in others for bit in kind.axis_bits(axis)[: log2(_MAX_EXTENT)]]
    return Boxes(kind, tensor, bits, min(row_bytes, _LINE_BYTES) if is_swizzled else 0)


def for_threads(kind: TileType, axes: Sequence[int]) -> Boxes | None:
    """Gives the boxes that a copy engine would use for a tile that threads copy, so that it lies the same way.

    `axes` starts with the contiguous one.
    """
    return for_load(kind, TensorAxes(-1, dict(zip(axes, axes, strict=True))))


def for_store(kind: TileType, tensor: TensorAxes, layout: LinearLayout, lane_bits: int) -> Boxes | None:
    """Gives boxes that each lie within one warp, so that no warp waits for another, or None if there are none."""
    if 0 in layout:
        return None

    def within_warp(axis: int) -> list[int]:
        bits = kind.axis_bits(axis)
        return bits[: next((index for index, bit in enumerate(bits) if bit in layout[lane_bits:]), None)]

    (unit, *others), size = tensor.axes, kind.element_bytes
    row = within_warp(unit)[: log2(_LINE_BYTES // size)]
    bits = [*row, *(bit for axis in others for bit in within_warp(axis))][: log2(STORE_BYTES // size)]
    fits = size << len(row) > _CHUNK_BYTES and len(bits) - len(row) >= 3 and set(layout[:lane_bits]) <= set(bits)
    return Boxes(kind, tensor, bits, size << len(row)) if fits else None
