"""Matrix products by `wgmma`, in which four warps multiply 64 x K by K x N, and a K is 32 bytes.

The total and an A in registers are laid out as for `mma.sync`, with 16 rows to a warp. An operand in shared memory is
known by a descriptor: its start, its swizzle, and two strides. In the PTX manual's terms, with rows of W bytes:

                     along a row    8 rows     stride byte offset    leading byte offset
    K-major          K              M or N     to the next 8         unused
    MN-major         M or N         K          to the next 8 of K    to the next W bytes of M or N
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from rutile.compiler.llvm.values import Op, Value, constant, undefined
from rutile.compiler.tile import elements, layouts
from rutile.compiler.tile.emitter import Registers, Shared
from rutile.compiler.tile.hopper import boxes
from rutile.compiler.tile.hopper.emitter import GROUP_BITS, Emitter
from rutile.compiler.tile.ir import WIDENS, Program, Tile, axis_bits, beneath
from rutile.compiler.tile.layouts import Product
from rutile.compiler.tile.linear import Linear, log2, subsets
from rutile.compiler.tile.products import Operand

HEIGHT = 64
_MAX_WIDTH, _DEPTH_BYTES = 256, 32
_TYPES = {"f16": "f16", "bf16": "bf16", "tf32": "tf32", "i8": "s8", "u8": "u8", "f8e4m3fn": "e4m3", "f8e5m2": "e5m2"}
_MOST_TWICE = 128 * 128
"""The largest total that the registers can hold twice."""
_SWIZZLES = {128: 1, 64: 2, 32: 3}


def suits(product: Tile, a: Tile) -> bool:
    """`a` is the first operand."""
    is_large = product.shape[-2] >= HEIGHT and product.shape[-1] >= 8 and a.shape[-1] * a.bits >= 8 * _DEPTH_BYTES
    return is_large and a.element in _TYPES and product.element == ("i32" if a.element in ("i8", "u8") else "f32")


def take_narrow_operands(program: Program, fast_math: bool) -> None:
    """FP8 needs no widening here. But `wgmma` then keeps only some 14 bits of a running total.

    So each product starts from zero, and is added in full precision, which takes a second set of registers.
    """
    roots = program.roots()
    for product in program.of_kind("mma"):
        *wide, before = product.operands
        narrow = [operand.operands[0] for operand in wide if operand.kind == "map" and operand.role == WIDENS]
        if len(narrow) != 2 or not suits(product, narrow[0]):
            continue
        if fast_math or is_zero(before):
            product.operands[:2] = narrow
        elif product.size <= _MOST_TWICE:
            zeros = Tile("splat", product.shape, product.element, product.anchor, scalars=[constant(64, 0)])
            alone = dataclasses.replace(product, operands=[*narrow, zeros])
            add = elements.define(program.module, "add", product.register, 2, lambda b, xs: b.binary(Op.FADD, *xs))
            product.kind, product.operands, product.function = "map", [before, alone], add
    program.sort(roots)


def is_zero(tile: Tile) -> bool:
    base = beneath(tile)[0]
    return base.kind == "splat" and base.scalars[0].constant == 0


def is_used_by(product: Product) -> bool:
    return product.instruction.startswith("wgmma")


def lay_out(tile: Tile, thread_bits: int) -> Product:
    """Warpgroups share out the rows if they can, since each reads all of its B."""
    (a, b, _), rank = tile.operands, len(tile.shape)
    rows, columns = axis_bits(tile.shape, rank - 2), axis_bits(tile.shape, rank - 1)
    groups = [*axis_bits(tile.shape, 0) * (rank == 3), *rows[:5:-1], *columns[:2:-1]]
    total = Linear(layouts.filled([*columns[1:3], *rows[:3], *rows[4:6], *groups], thread_bits))
    instruction = f"wgmma_n{_width(tile, total)}_{_TYPES[a.element]}_{_TYPES[b.element]}"
    return layouts.product_layouts(tile, total, instruction, 8 * _DEPTH_BYTES // a.bits)


def _width(tile: Tile, total: Linear) -> int:
    columns = axis_bits(tile.shape, len(tile.shape) - 1)
    return min(
        tile.shape[-1] >> sum(bit in total[GROUP_BITS:] for bit in columns), _MAX_WIDTH >> (len(total) > GROUP_BITS + 1)
    )


def registers_needed(tile: Tile, product: Product) -> int:
    """By one instruction, as ptxas counts them. Four warpgroups start with too few for the widest."""
    return _width(tile, product.total) // 2 + 32 if is_used_by(product) else 0


def _axes(tile: Tile, side: int) -> tuple[list[int], list[int]]:
    """An operand's bits along K, and along M or N."""
    shape = tile.operands[side].shape
    return axis_bits(shape, len(shape) - 1 - side), axis_bits(shape, len(shape) - 2 + side)


class Matrix(NamedTuple):
    """An operand in shared memory."""

    start: Value
    offsets: Linear
    """From positions to bytes, before the swizzle."""
    fields: int
    """The descriptor without its address."""
    is_transposed: bool


def describe(tile: Tile, product: Product, side: int, shared: Shared) -> Matrix | None:
    """None if no descriptor can say how an operand lies."""
    operand, row = tile.operands[side], shared.swizzle
    if not row:
        return None
    size = operand.bits // 8
    offsets = Linear(size * offset for offset in shared.place.then(boxes.swizzle(operand, row)))
    deep, wide = ([offsets(bit) for bit in bits] for bits in _axes(tile, side))
    deep, wide = deep[: log2(product.depth)], wide[: log2(_width(tile, product.total) if side else HEIGHT)]

    def doubles(steps: list[int], first: int) -> bool:
        return steps == [first << index for index in range(len(steps))]

    is_transposed, in_row = deep[0] != size, log2(row // size)
    if is_transposed:
        rest, stride = wide[in_row:], deep[-1]
        leading = rest[0] if rest else row
        fits = size == 2 and len(wide) >= in_row and doubles(wide[:in_row], size) and doubles(deep[:3], row)
    else:
        rest, leading = wide[3:], 16
        stride = rest[0] if rest else 8 * row
        fits = doubles(deep, size) and doubles(wide[:3], row)
    if not fits or not doubles(rest, leading if is_transposed else stride):
        return None
    return Matrix(shared.start, offsets, leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLES[row] << 62, is_transposed)


def places(tile: Tile, side: int, base: Tile, onto: Linear, held: Linear) -> list[tuple[Linear, int]]:
    """Where an operand that threads hold could go, with its swizzle. The last suits every product."""
    deep, wide = ([onto(bit) for bit in bits] for bits in _axes(tile, side))
    found, size = [], base.bits // 8
    for along, across in [(wide, deep)] * (size == 2 and deep[0] in held and len(wide) >= 4) + [(deep, wide)]:
        row = along[: log2(128 // size)]
        found.append((boxes.place(base, [*row, *across], size << len(row)), size << len(row)))
    return found


class Issue:
    """A product whose operands are ready."""

    def __init__(self, emitter: Emitter, tile: Tile, product: Product, sources: list[Registers | Shared]) -> None:
        self.emitter, self.tile, self.product = emitter, tile, product
        rows, columns = (axis_bits(tile.shape, len(tile.shape) - 2 + side) for side in range(2))
        self._own = Linear([columns[0], rows[3], *columns[3 : log2(_width(tile, product.total))]])
        self._matrices = [
            describe(tile, product, side, source) if isinstance(source, Shared) else None
            for side, source in enumerate(sources)
        ]
        self._starts = [self._start(side, matrix) if matrix else None for side, matrix in enumerate(self._matrices)]
        firsts = subsets(layouts.register_mask(product.total, tile.size) & ~self._own.span)
        self._steps = [(k, first) for k in range(0, tile.operands[0].shape[-1], product.depth) for first in firsts]
        self._words: dict[int, Value] = {}
        if not self._matrices[0]:
            a = Operand(emitter, tile.operands[0], product.a, len(tile.shape) - 1, sources[0])
            wanted = dict.fromkeys(position for step in self._steps for position in self._word_positions(*step))
            self._words = {p: emitter.call("wgmma_give_operand", emitter.word, [a.word(p)]) for p in wanted}

    @property
    def words(self) -> list[Value]:
        """The registers of A, which nothing may write until the product has finished."""
        return list(self._words.values())

    def carry(self, through: Callable[[Value], Value]) -> None:
        """Replaces each value that it would read."""
        self._words = {position: through(word) for position, word in self._words.items()}
        self._starts = [start and through(start) for start in self._starts]

    def _position(self, side: int, k: int, first: int) -> int:
        return layouts.onto_operand(self.tile, side)(first) | Linear(_axes(self.tile, side)[0])(k)

    def _word_positions(self, k: int, first: int) -> list[int]:
        halves = (k, k + self.product.depth // 2)
        return [self._position(0, half, first | row) for half in halves for row in (0, self._own[1])]

    def _start(self, side: int, matrix: Matrix) -> Value:
        """The address field for this warpgroup's part."""
        emitter, builder = self.emitter, self.emitter.builder
        groups = Linear([*[0] * GROUP_BITS, *self.product.operand(side)[GROUP_BITS:]]).then(matrix.offsets)
        address = builder.binary(
            Op.AND, emitter.call("shared_offset", emitter.word, [matrix.start]), constant(32, 0x3FFFF)
        )
        return builder.binary(Op.LSHR, builder.binary(Op.ADD, address, emitter.warp_part(groups)), constant(32, 4))

    def _operand(self, side: int, k: int, first: int) -> list[Value]:
        builder, matrix, start = self.emitter.builder, self._matrices[side], self._starts[side]
        if matrix is None or start is None:
            return [self._words[position] for position in self._word_positions(k, first)]
        offset = matrix.offsets(self._position(side, k, first)) >> 4
        low = builder.binary(Op.ADD, start, constant(32, matrix.fields + offset))
        return [builder.binary(Op.OR, builder.resize(low, 64), constant(64, matrix.fields >> 32 << 32))]

    def run(self, totals: Registers | None) -> Registers:
        """Both the totals and the result belong to the tensor cores. Without totals, the product starts from zero.

        The caller commits it.
        """
        emitter, name = self.emitter, self.product.instruction + "_registers" * bool(self._words)
        results = dict(totals or {})
        flags = [constant(32, bool(matrix and matrix.is_transposed)) for matrix in self._matrices]
        emitter.call("wgmma_fence")
        for k, first in self._steps:
            positions = [first | self._own(index) for index in range(1 << len(self._own))]
            before = [results.get(position) or undefined(self.tile.register) for position in positions]
            operands = [*self._operand(0, k, first), *self._operand(1, k, first), constant(1, first in results)]
            after = emitter.call_for_words(name, self.tile.register, len(before), [*before, *operands, *flags])
            results.update(zip(positions, after, strict=True))
        return results
