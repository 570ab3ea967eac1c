"""Matrix products by `mma.sync`, and the layouts of those that are made of multiply-adds.

The PTX manual draws the fragments under "Matrix Fragments for mma.m16n8k16" and its neighbours. With p elements in a
32-bit register, the bits of a lane's number and of a register's number stand for these indices:

                   lane % 4     lane / 4     registers
    A              k: p, 2p     m: 1, 2, 4   k below p; m: 8; k: 4p
    B              k: p, 2p     n: 1, 2, 4   k below p; k: 4p
    accumulator    n: 2, 4      m: 1, 2, 4   n: 1; m: 8

A tile with fewer than 16 rows or 8 columns repeats them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rutile.bundle.targets import Target
from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.codegen import products
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.codegen.products import Factor
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.layouts import filled
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.operations import Mma, Placement
from rutile.compiler.tile.ir.steps import MmaStep, ReadFactors, Step
from rutile.compiler.tile.ir.types import TileType

MULTIPLY_ADDS = "multiply-adds"
_TYPES = {"f16": "f16", "bf16": "bf16", "tf32": "tf32", "i8": "s8", "u8": "u8"}


@dataclass(frozen=True)
class MmaSync:
    """An instruction that takes both factors in registers, or else `MULTIPLY_ADDS`."""

    name: str
    depth: int
    """The K of one instruction."""
    operand_layouts: tuple[LinearLayout, LinearLayout]
    accumulator_layout: LinearLayout
    is_asynchronous: bool = False

    def takes_registers(self, side: int) -> bool:
        return True

    def reads_directly(self, side: int, placement: Placement) -> bool:
        return False

    def place(
        self, side: int, kind: TileType, onto: LinearLayout, order: Sequence[int], held: LinearLayout
    ) -> Placement:
        return Placement(layouts.for_matrix(kind, order))


def depth_on_tensor_cores(product: Mma, target: Target) -> int:
    """Gives the K of the instruction for a product's types and shape, or 0 if there is none."""
    a = product.a.type
    if a.element not in _TYPES or product.type.element != ("i32" if a.element_bits == 8 else "f32"):
        return 0
    if target.vendor != "nvidia" or (a.element != "f16" and not target.has_wide_mma):
        return 0
    depth = 8 if a.element == "f16" and (not target.has_wide_mma or a.shape[-1] == 8) else 256 // a.element_bits
    return depth if a.shape[-1] >= depth else 0


def select(product: Mma, target: Target, thread_bits: int, keeps_rows: bool) -> MmaSync:
    """Lays out a product. With `keeps_rows`, a warp has whole rows if it can, to reduce or multiply them again."""
    kind = product.type
    rows, columns, batches = kind.axis_bits(-2), kind.axis_bits(-1), kind.axis_bits(0) if kind.rank == 3 else []
    if depth := depth_on_tensor_cores(product, target):
        spare_rows, spare_columns, warps = rows[4:], columns[3:], list(batches)
        while spare_rows or spare_columns:
            is_by_row = spare_rows and (keeps_rows or len(spare_rows) + 1 >= len(spare_columns))
            warps.append((spare_rows if is_by_row else spare_columns).pop())
        accumulator = LinearLayout(filled([*filled(columns[1:], 2), *filled(rows, 3), *warps], thread_bits))
        name = f"mma_m16n8k{depth}_{_TYPES[product.a.type.element]}_{_TYPES[product.b.type.element]}"
        return MmaSync(name, depth, fragment_layouts(product, accumulator), accumulator)
    # Each thread has blocks of 4 x 4, for as long as that leaves no thread idle.
    wanted = [*columns[2:5], *rows[2:4], *itertools.chain(*itertools.zip_longest(rows[4:], columns[5:])), *batches]
    accumulator = LinearLayout(filled([*filter(None, wanted), *rows[1::-1], *columns[1::-1]], thread_bits))
    a, b = (accumulator.then(layouts.onto_operand(kind, each.type, side)) for side, each in enumerate(product.factors))
    return MmaSync(MULTIPLY_ADDS, 1, (a, b), accumulator)


def fragment_layouts(product: Mma, accumulator: LinearLayout) -> tuple[LinearLayout, LinearLayout]:
    """Gives the layouts of the factors. Their warps follow the accumulator's, and their lanes the table above."""
    a, b = product.a.type, product.b.type
    left, right = (
        list(accumulator.then(layouts.onto_operand(product.type, each, side))) for side, each in enumerate((a, b))
    )
    packed = log2(32 // a.element_bits)
    left[:2] = a.axis_bits(-1)[packed:][:2]
    right[:5] = [*b.axis_bits(-2)[packed:][:2], *filled(b.axis_bits(-1), 3)]
    return LinearLayout(left), LinearLayout(right)


class Fragments:
    """A factor as 32-bit registers, each of which runs along K."""

    def __init__(self, factor: Factor) -> None:
        self.factor, self.emitter = factor, factor.emitter
        self._packed = LinearLayout(factor.depth[: log2(32 // factor.type.element_bits)])
        self._words: Registers = {}

    def word(self, position: int) -> Value:
        """Gives the register that starts at a position."""
        if position not in self._words and not self._load_matrices(position):
            elements = [self.factor.element(position | self._packed(k)) for k in range(1 << len(self._packed))]
            (self._words[position],) = self.emitter.pack(self.factor.type, elements)
        return self._words[position]

    def _load_matrices(self, position: int) -> bool:
        """Tries `ldmatrix`, which reads 8 rows of 16 bytes. K must be contiguous, or for halves either axis."""
        memory, layout, depth = self.factor.memory, self.factor.layout, self.factor.depth
        if memory is None:
            return False
        along, across = [*self._packed, *layout[:2]], list(layout[2:5])
        if _is_row(memory.place, along):
            rows, suffix = across, ""
        elif memory.type.element_bits == 16 and _is_row(memory.place, across):
            rows, suffix = along, "_trans"
        else:
            return False
        # The other matrices are the next registers that the same instruction needs, or else the next instruction.
        deeper = depth[len(along) : len(along) + 1]
        beside = [bit for bit in bits_of(layouts.register_mask(layout, memory.type.size)) if bit not in depth]
        nearest = [*beside[:1], *deeper] if depth[:1] == (1,) and memory.type.shape[-1] > 1 else [*deeper, *beside[:1]]
        others = LinearLayout([*nearest, *beside[1:]][:2])
        first, count = position & ~others.span, 1 << len(others)
        address = memory.address(LinearLayout([*rows, *filled(others, 2), *layout[5:]]), first)
        words = self.emitter.call_for_words(f"ldmatrix_x{count}{suffix}", self.emitter.word, count, [address])
        self._words |= {first | others(index): word for index, word in enumerate(words)}
        return True


def _is_row(place: LinearLayout, bits: list[int]) -> bool:
    """Tells whether the elements that differ in some bits lie together and in order, whatever the other bits are."""
    row = (1 << len(bits)) - 1
    others = (bit for bit in bits_of((1 << len(place)) - 1) if bit not in bits)
    return [place(bit) for bit in bits] == bits_of(row) and not any(place(bit) & row for bit in others)


def multiply(emitter: Emitter, product: Mma) -> Registers:
    instruction = _instruction_of(product)
    if instruction.name == MULTIPLY_ADDS:
        return products.multiply_and_add(emitter, product)
    (a, b), results = map(Fragments, products.factors_of(emitter, product)), emitter.registers[product.accumulator]
    return _add_steps(emitter, product, range(0, product.a.shape[-1], instruction.depth), (a.word, b.word), results)


def read_factors(emitter: Emitter, read: ReadFactors) -> None:
    step = read.step
    operand_layouts = _instruction_of(step.product).operand_layouts
    fragments = {
        side: Fragments(Factor(emitter, tile, operand_layouts[side], side))
        for side, tile in zip(step.sides, read.factors, strict=True)
    }
    words = (word for each in _instructions(step.product, step.start) for word in each.words)
    for side, position in dict.fromkeys(words):
        if side in fragments:
            emitter.builder.store(fragments[side].word(position), _waiting(emitter, step, side, position))


def multiply_step(emitter: Emitter, product: MmaStep) -> Registers:
    step = product.step

    def read_ahead(side: int, position: int) -> Value:
        return emitter.builder.load(emitter.word, _waiting(emitter, step, side, position))

    sources = [
        functools.cache(functools.partial(read_ahead, side)) if side in step.sides else Fragments(factor).word
        for side, factor in enumerate(products.factors_of(emitter, product))
    ]
    return _add_steps(emitter, product, [step.start], sources, emitter.registers[product.accumulator])


def _waiting(emitter: Emitter, step: Step, side: int, position: int) -> Value:
    """Gives the variable in which a word of a factor waits for its step."""
    return emitter.variable(step, f"{side} {position}", constant(32, 0))


def _instruction_of(product: Mma) -> MmaSync:
    assert isinstance(product.selected, MmaSync)
    return product.selected


class _Operands(NamedTuple):
    """The operands of one instruction."""

    words: list[tuple[int, int]]
    """For each register of the factors, its side and the position that it starts at."""
    places: list[int]
    """The positions in the accumulator."""


def _instructions(product: Mma, start: int) -> Iterator[_Operands]:
    """Yields a warp's instructions for the step that starts at an index along K."""
    instruction, kind = _instruction_of(product), product.type
    in_a, in_b = (layouts.onto_operand(kind, each.type, side) for side, each in enumerate(product.factors))
    along_a, along_b = (LinearLayout(each.type.axis_bits(-1 - side)) for side, each in enumerate(product.factors))
    (lower,), (right,) = filled(kind.axis_bits(-2)[3:], 1), filled(kind.axis_bits(-1), 1)
    halves = range(start, start + instruction.depth, 128 // product.a.type.element_bits)
    firsts = subsets(layouts.register_mask(instruction.accumulator_layout, kind.size) & ~(lower | right))
    for first in sorted(firsts, key=in_b):
        words = [(0, in_a(first | row) | along_a(k)) for k in halves for row in (0, lower)]
        words += [(1, in_b(first) | along_b(k)) for k in halves]
        yield _Operands(words, [first, first | right, first | lower, first | lower | right])


def _add_steps(
    emitter: Emitter, product: Mma, starts: Sequence[int], sources: Sequence[Callable[[int], Value]], before: Registers
) -> Registers:
    """Adds some steps to an accumulator. `sources` give the word of each factor that starts at a position."""
    name, results = _instruction_of(product).name, dict(before)
    sums: dict[tuple[int, ...], list[Value]] = {}
    for words, places in (each for start in starts for each in _instructions(product, start)):
        operands = [sources[side](position) for side, position in words]
        operands += sums.get(tuple(places)) or [before[place] for place in places]
        after = sums[tuple(places)] = emitter.call_for_words(name, product.type.register, 4, operands)
        results.update(reversed(list(zip(places, after, strict=True))))  # A repeated row keeps its first value.
    return results
