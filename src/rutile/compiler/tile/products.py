"""Matrix products: `mma.sync` where there is an instruction for the types, and multiply-adds otherwise."""

from __future__ import annotations

from rutile.compiler.llvm.values import Value
from rutile.compiler.tile import layouts
from rutile.compiler.tile.emitter import Emitter, Registers, Shared
from rutile.compiler.tile.ir import Tile, apply, axis_bits
from rutile.compiler.tile.layouts import LANE_BITS, Product
from rutile.compiler.tile.linear import Linear, bits_of, log2, subsets


class Operand:
    """One side of a product. From shared memory, each part is read when it is first needed, which spares registers."""

    def __init__(
        self, emitter: Emitter, tile: Tile, layout: Linear, depth_axis: int, source: Registers | Shared
    ) -> None:
        self.emitter, self.tile, self.layout = emitter, tile, layout
        self.depth = axis_bits(tile.shape, depth_axis)
        self.shared = source if isinstance(source, Shared) else None
        self._elements: Registers = {} if isinstance(source, Shared) else source
        self._words: Registers = {}
        self._mask = layouts.register_mask(layout, tile.size)

    def element(self, position: int) -> Value:
        if position not in self._elements:
            assert self.shared is not None
            self._elements |= self.emitter.read_shared(self.tile, self.shared, self.layout, self._mask, position)
        return self._elements[position]

    def word(self, position: int) -> Value:
        """The 32-bit register that starts at a position, and runs along K."""
        if position not in self._words and not self._load_matrices(position):
            packed = Linear(self.depth[: log2(32 // self.tile.bits)])
            (self._words[position],) = self.emitter.pack(
                self.tile, [self.element(position | packed(k)) for k in range(1 << len(packed))]
            )
        return self._words[position]

    def _load_matrices(self, position: int) -> bool:
        """`ldmatrix` reads 8 rows of 16 bytes. K must be contiguous, or for 16-bit elements either axis."""
        if self.shared is None:
            return False
        packed = self.depth[: log2(32 // self.tile.bits)]
        along, across = [*packed, *self.layout[:2]], list(self.layout[2:LANE_BITS])
        if self._is_row(along):
            rows, suffix = across, ""
        elif self.tile.bits == 16 and self._is_row(across):
            rows, suffix = along, "_trans"
        else:
            return False
        # The other matrices are the next registers that the same instruction needs, or else the next instruction.
        deeper = self.depth[len(along) : len(along) + 1]
        beside = [bit for bit in bits_of(self._mask) if bit not in self.depth]
        more = Linear(([*beside[:1], *deeper] if self.depth[:1] == [1] else [*deeper, *beside[:1]]) + beside[1:])
        more = Linear(more[:2])
        first, count = position & ~more.span, 1 << len(more)
        lanes = Linear([*rows, *layouts.filled(more, 2), *self.layout[LANE_BITS:]])
        address = self.emitter.shared_address(self.tile, self.shared, lanes, first)
        words = self.emitter.call_for_words(f"ldmatrix_x{count}{suffix}", self.emitter.word, count, [address])
        self._words |= {first | more(index): word for index, word in enumerate(words)}
        return True

    def _is_row(self, bits: list[int]) -> bool:
        assert self.shared is not None
        place, row = self.shared.place, (1 << len(bits)) - 1
        others = (bit for bit in bits_of(self.tile.size - 1) if bit not in bits)
        return [place(bit) for bit in bits] == bits_of(row) and not any(place(bit) & row for bit in others)


def multiply(emitter: Emitter, tile: Tile, product: Product, a: Operand, b: Operand, totals: Registers) -> Registers:
    rank, totals = len(tile.shape), dict(totals)
    rows, columns = axis_bits(tile.shape, rank - 2), axis_bits(tile.shape, rank - 1)
    in_a, in_b = (layouts.onto_operand(tile, side) for side in range(2))
    along_a, along_b = Linear(a.depth), Linear(b.depth)
    steps = range(0, a.tile.shape[-1], product.depth)
    if not product.instruction:
        for k in steps:
            for position, total in totals.items():
                factors = a.element(in_a(position) | along_a(k)), b.element(in_b(position) | along_b(k))
                totals[position] = apply(emitter.builder, tile, [*factors, total])
        return totals

    (lower,), (right,) = layouts.filled(rows[3:], 1), layouts.filled(columns, 1)
    halves = range(0, product.depth, 128 // a.tile.bits)
    firsts = subsets(layouts.register_mask(product.total, tile.size) & ~(lower | right))
    for k in steps:
        for first in sorted(firsts, key=in_b):
            places = [first, first | right, first | lower, first | lower | right]
            operands = [a.word(in_a(first | row) | along_a(k + half)) for half in halves for row in (0, lower)]
            operands += [b.word(in_b(first) | along_b(k + half)) for half in halves]
            results = emitter.call_for_words(
                product.instruction, tile.register, 4, [*operands, *(totals[p] for p in places)]
            )
            totals.update(reversed(list(zip(places, results, strict=True))))
    return totals
