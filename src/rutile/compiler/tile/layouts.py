"""Which thread holds which element, and where elements sit in shared memory.

A layout maps the bits of a thread's number, five of lane and then those of warp, to bits of a position. The other bits
number the thread's registers. A thread bit that maps to 0 means that two threads hold the same elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rutile.compiler.tile.ir import Tile, axis_bits
from rutile.compiler.tile.linear import Linear, bits_of, log2, subsets

LANE_BITS = 5
_BANK_BYTES, _LINE_BYTES, _VECTOR_BYTES = 4, 128, 16


def register_mask(layout: Linear, size: int) -> int:
    return (size - 1) & ~layout.span


def registers(layout: Linear, size: int) -> list[int]:
    """The positions that thread 0 holds. Another thread's are these, XORed with its own part."""
    return subsets(register_mask(layout, size))


def filled(bits: Sequence[int], count: int) -> list[int]:
    return [*bits, *[0] * count][:count]


def blocked(order: Sequence[int], vector: int, thread_bits: int) -> Linear:
    """Each thread takes `vector` neighbours in the order, and the next thread the next ones."""
    skipped = min(log2(vector), max(len(order) - thread_bits, 0))
    return Linear(filled(order[skipped:], thread_bits))


def run_length(layout: Linear, order: Sequence[int]) -> int:
    """How many neighbours in the order one thread holds."""
    return 1 << len(list(itertools.takewhile(lambda bit: bit not in layout, order)))


def warp_run_length(layout: Linear, order: Sequence[int]) -> int:
    """How many neighbours in the order one warp reaches with one instruction for each of its vectors."""
    rest = order[log2(run_length(layout, order)) :]
    return run_length(layout, order) << len(list(itertools.takewhile(lambda bit: bit in layout[:LANE_BITS], rest)))


class Product(NamedTuple):
    """The layouts of a matrix product's tiles."""

    a: Linear
    b: Linear
    total: Linear
    instruction: str
    """Empty if it is made of scalar multiply-adds."""
    depth: int
    """The K of one instruction."""

    def operand(self, side: int) -> Linear:
        return self.b if side else self.a


def tensor_core_instruction(product: Tile, arch: int) -> tuple[str, int]:
    a, b, _ = product.operands
    names = {"f16": "f16", "bf16": "bf16", "tf32": "tf32", "i8": "s8", "u8": "u8"}
    if (
        a.element not in names
        or product.element != ("i32" if a.bits == 8 else "f32")
        or (arch < 80 and a.element != "f16")
    ):
        return "", 1
    depth = 256 // a.bits
    depth = 8 if a.element == "f16" and (arch < 80 or a.shape[-1] == 8) else depth
    return (f"mma_m16n8k{depth}_{names[a.element]}_{names[b.element]}", depth) if a.shape[-1] >= depth else ("", 1)


def for_total(product: Tile, on_tensor_cores: bool, thread_bits: int, keep_rows: bool) -> Linear:
    """For `mma.sync`, as the PTX manual draws its fragments, with p elements in a 32-bit register:

                 lane % 4          lane / 4     registers
        A        k: p, 2p          m: 1, 2, 4   k below p; m: 8; k: 4p
        B        k: p, 2p          n: 1, 2, 4   k below p; k: 4p
        total    n: 2, 4           m: 1, 2, 4   n: 1; m: 8

    A tile with fewer than 16 rows or 8 columns repeats them. With `keep_rows`, a warp has whole rows if it can, so that
    they can be reduced, or multiplied again, without leaving its registers.
    """
    rank = len(product.shape)
    rows, columns = axis_bits(product.shape, rank - 2), axis_bits(product.shape, rank - 1)
    batches = axis_bits(product.shape, 0) if rank == 3 else []
    if on_tensor_cores:
        lanes = [*filled(columns[1:], 2), *filled(rows, 3)]
        spare_rows, spare_columns, warps = rows[4:], columns[3:], list(batches)
        while spare_rows or spare_columns:
            by_row = spare_rows and (keep_rows or len(spare_rows) + 1 >= len(spare_columns))
            warps.append((spare_rows if by_row else spare_columns).pop())
        return Linear(filled(lanes + warps, thread_bits))
    # Each thread has blocks of 4 x 4, for as long as that leaves no thread idle.
    wanted = [*columns[2:5], *rows[2:4], *itertools.chain(*itertools.zip_longest(rows[4:], columns[5:])), *batches]
    return Linear(filled([*filter(None, wanted), *rows[1::-1], *columns[1::-1]], thread_bits))


def onto_operand(product: Tile, side: int) -> Linear:
    """From a position in a product to where its row of A, or its column of B, starts."""
    rank, operand = len(product.shape), product.operands[side]
    axes = [0] * (rank == 3) + [rank - 2 + side]
    moved = dict(
        pair for k in axes for pair in zip(axis_bits(product.shape, k), axis_bits(operand.shape, k), strict=True)
    )
    return Linear(moved.get(bit, 0) for bit in bits_of(product.size - 1))


def product_layouts(product: Tile, total: Linear, instruction: str, depth: int) -> Product:
    """The operands' layouts follow from the total's."""
    (a, b, _), rank = product.operands, len(product.shape)
    left, right = (list(total.then(onto_operand(product, side))) for side in range(2))
    if instruction:
        packed = log2(32 // a.bits)
        left[:2] = axis_bits(a.shape, rank - 1)[packed:][:2]
        right[:LANE_BITS] = [*axis_bits(b.shape, rank - 2)[packed:][:2], *filled(axis_bits(b.shape, rank - 1), 3)]
    return Product(Linear(left), Linear(right), total, instruction, depth)


def swizzled(order: Sequence[int], element_bytes: int, vector: int, readers: Sequence[int]) -> Linear:
    """Stores the bits in `order`, then XORs higher bits into those that choose the bank.

    Lanes that differ in the bits `readers` then hit different banks, and runs of `vector` elements stay whole.
    """
    plain = Linear.ordering(order)
    banks = bits_of((_LINE_BYTES // element_bytes - 1) & -max(vector, _BANK_BYTES // element_bytes))
    phase = [plain(bit) for bit in readers[: len(banks)]]
    free = [bank for bank in banks if bank not in phase]
    twist = dict(zip((offset for offset in phase if offset * element_bytes >= _LINE_BYTES), free, strict=False))
    return Linear(offset ^ twist.get(offset, 0) for offset in plain)


def for_exchange(tile: Tile, writer: Linear, reader: Linear) -> Linear:
    """A place for a tile that one layout writes and another reads, both without bank conflicts."""
    size = tile.bits // 8
    own = bits_of(register_mask(writer, tile.size))
    common = [bit for bit in own if bit not in reader][: log2(_VECTOR_BYTES // size)]
    word = list(dict.fromkeys([*common, *own]))[: max(len(common), log2(max(_BANK_BYTES // size, 1)))]
    order = [bit for bit in dict.fromkeys([*word, *writer, *own]) if bit]
    return swizzled(order, size, 1 << len(word), reader[:LANE_BITS])


def for_matrix(tile: Tile, first_bit: int) -> Linear:
    """A place for an operand of a product, in which the axis of `first_bit` is contiguous."""
    axes = sorted(range(len(tile.shape)), key=lambda axis: (first_bit not in axis_bits(tile.shape, axis), -axis))
    order = [bit for axis in axes for bit in axis_bits(tile.shape, axis)]
    rows = order[log2(tile.shape[axes[0]]) :] if axes else []
    return swizzled(order, tile.bits // 8, _VECTOR_BYTES * 8 // tile.bits, rows)
