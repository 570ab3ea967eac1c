"""Matrix products by Vulkan's cooperative matrices, in whatever shapes the device has.

A subgroup multiplies small matrices, called fragments here. It reads both factors from shared memory, where each row of
a fragment must be contiguous, so rows are padded where CUDA's would be swizzled.

Vulkan does not say which lane holds which element of an accumulator. So a product takes and gives a tile that is
*scrambled*: it has the usual registers, but each fragment's elements are in the device's own order. Zeros need no
order, and a loop carries its accumulator as it is. Any other use goes through shared memory, a fragment at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rutile.bundle.vulkan import Matrix, VulkanTarget
from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.codegen import products
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.codegen.gpu import Rules
from rutile.compiler.tile.codegen.shared_memory import SharedMemory
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.linear import LinearLayout, log2, subsets
from rutile.compiler.tile.ir.operations import Buffer, Load, Mma, Operation, Phi, Placement, Splat, Tile, strip_views
from rutile.compiler.tile.ir.shared import SharedTile
from rutile.compiler.tile.ir.types import TileType
from rutile.compiler.tile.passes.plan import Plan

_ACCUMULATORS = {"f32": ("f32",), "i32": ("i32", "u32")}
"""The device's types that can hold each of a tile's."""


@dataclass(frozen=True)
class Cooperative:
    """A product of fragments."""

    matrix: Matrix
    lane_bits: int
    """The bits of a thread's number that tell the lanes of a subgroup apart."""
    factors: tuple[TileType, TileType]
    operand_layouts: tuple[LinearLayout, LinearLayout]
    accumulator_layout: LinearLayout
    is_asynchronous: bool = False

    @property
    def name(self) -> str:
        m, n, k, factors, accumulator = self.matrix
        return f"matrix_{m}x{n}x{k}_{factors}_{accumulator}"

    def takes_registers(self, side: int) -> bool:
        return False

    def reads_directly(self, side: int, placement: Placement) -> bool:
        return self.lines_of(side, placement) is not None

    def lines_of(self, side: int, placement: Placement) -> tuple[int, bool] | None:
        """Gives the bytes between a fragment's contiguous lines, and whether those are its columns, if it has any."""
        kind, place, (m, n, k) = self.factors[side], placement.place, self.matrix[:3]
        rows, columns = (
            kind.axis_bits(axis)[: log2(size)] for axis, size in zip((-2, -1), (k, n) if side else (m, k), strict=True)
        )
        for along, across in ((columns, rows), (rows, columns)):
            step = place(across[0])
            is_plain = [place(bit) for bit in (*along, *across)] == [*_powers(1, along), *_powers(step, across)]
            if is_plain and place.is_permutation(kind.size) and step * kind.element_bytes >= placement.padded_row:
                return layouts.padded(step * kind.element_bytes, placement.padded_row), along is rows
        return None

    def place(
        self, side: int, kind: TileType, onto: LinearLayout, order: Sequence[int], held: LinearLayout
    ) -> Placement:
        factor, first = self.factors[side], next(filter(None, order), 0)
        axes = [[onto(bit) for bit in factor.axis_bits(axis)] for axis in reversed(range(factor.rank))]
        if first in axes[1]:
            axes[:2] = axes[1], axes[0]
        row_bytes = kind.element_bytes << len(axes[0])
        place = LinearLayout.ordering(bit for axis in axes for bit in axis)
        return Placement(place, padded_row=row_bytes if row_bytes > layouts.VECTOR_BYTES else 0)

    def fragment(self, kind: TileType) -> list[int]:
        """Lists the bits of a position within a fragment of the accumulator, row by row."""
        return [*kind.axis_bits(-1)[: log2(self.matrix.n)], *kind.axis_bits(-2)[: log2(self.matrix.m)]]

    def own_positions(self, kind: TileType) -> list[int]:
        """Lists a lane's registers in the first fragment."""
        return subsets(sum(self.fragment(kind)) & ~self.accumulator_layout.span)

    def fragments(self, kind: TileType) -> list[int]:
        """Lists where each of a subgroup's fragments starts."""
        return subsets(layouts.register_mask(self.accumulator_layout, kind.size) & ~sum(self.fragment(kind)))

    @property
    def subgroups(self) -> LinearLayout:
        """The map from a thread to the position of its subgroup's first fragment."""
        return LinearLayout([*[0] * self.lane_bits, *self.accumulator_layout[self.lane_bits :]])


def _powers(first: int, bits: Sequence[int]) -> list[int]:
    return [first << n for n in range(len(bits))]


@dataclass(eq=False)
class Reorder(Tile):
    """Scrambles a tile for a product, or undoes that. Each subgroup uses its own part of a buffer."""

    source: Tile
    instruction: Cooperative
    scrambles: bool
    buffer: Buffer

    OPERANDS = ("source",)

    def details(self) -> list[str]:
        return ["into the device's order" if self.scrambles else "out of the device's order"]


# The passes


def select_products(plan: Plan) -> None:
    """Replaces multiply-adds by the largest fragments that fit."""
    target = plan.target
    if not isinstance(target, VulkanTarget) or not 0 < target.subgroup_size <= plan.threads:
        return
    for product in plan.program.all(Mma):
        if suitable := [matrix for matrix in target.matrices if _suits(matrix, product, target.subgroup_size)]:
            matrix = max(suitable, key=lambda each: each.m * each.n * each.k)
            product.instruction = _laid_out(product, matrix, log2(target.subgroup_size), plan.thread_bits)


def _suits(matrix: Matrix, product: Mma, lanes: int) -> bool:
    kind, sizes = product.type, matrix[:3]
    extents = (*kind.shape[-2:], product.a.shape[-1])
    fits = all(1 < size <= extent and size.bit_count() == 1 for size, extent in zip(sizes, extents, strict=True))
    has_types = matrix.accumulator in _ACCUMULATORS.get(kind.element, ()) and all(
        factor.type.element == matrix.factors for factor in product.factors
    )
    are_whole = all(strip_views(factor)[1].is_permutation(factor.type.size) for factor in product.factors)
    return fits and has_types and are_whole and matrix.m * matrix.n >= lanes


def _laid_out(product: Mma, matrix: Matrix, lane_bits: int, thread_bits: int) -> Cooperative:
    """Gives each lane a run of a fragment's row, and each subgroup a part of the tile that is nearly square."""
    kind = product.type
    rows, columns = kind.axis_bits(-2), kind.axis_bits(-1)
    within = [*columns[: log2(matrix.n)], *rows[: log2(matrix.m)]]
    groups = kind.axis_bits(0) if kind.rank == 3 else []
    while (has_rows := len(rows) > log2(matrix.m)) | (has_columns := len(columns) > log2(matrix.n)):
        groups.append((rows if has_rows and (not has_columns or len(rows) >= len(columns)) else columns).pop())
    layout = LinearLayout(layouts.filled([*within[-lane_bits:], *groups], thread_bits))
    # The factors pass through shared memory, so these are only the layouts that they would be written from.
    a, b = (layouts.blocked(LinearLayout.identity(f.type.size), 8, thread_bits) for f in product.factors)
    return Cooperative(matrix, lane_bits, (product.a.type, product.b.type), (a, b), layout)


def place_loads(plan: Plan) -> None:
    """Has each pipelined load land where its product can read it."""
    for product in plan.program.all(Mma):
        for side, factor in enumerate(product.factors):
            load, onto = strip_views(factor)
            if isinstance(product.selected, Cooperative) and isinstance(load, Load) and load.transfer:
                order = plan.alignment.memory_order(load.window)
                placement = product.selected.place(side, load.type, onto, order, onto)
                run = [placement.place(bit) for bit in order[: log2(load.transfer.vector)]]
                if run == _powers(1, run):
                    load.transfer = load.transfer._replace(place=placement.place, padded_row=placement.padded_row)


def scramble_accumulators(plan: Plan) -> None:
    """Finds the tiles that stay scrambled, and reorders a tile wherever it passes between those and the others."""
    program = plan.program
    scrambled: dict[Operation, Cooperative] = {
        each: each.selected for each in program.all(Mma) if isinstance(each.selected, Cooperative)
    }
    if not scrambled:
        return
    phis = program.all(Phi)
    while found := [(phi, tile) for phi in phis if phi not in scrambled for tile in phi.incoming if tile in scrambled]:
        scrambled.update((phi, scrambled[tile]) for phi, tile in found)
    size = max(4 * each.matrix.m * each.matrix.n << plan.thread_bits - each.lane_bits for each in scrambled.values())
    plan.permanent_buffers.append(buffer := Buffer("reordering accumulators", size, layouts.LINE_BYTES))

    def steps(tile: Tile, user: Operation, anchor: Value) -> list[Tile]:
        """Lists a tile, and the operations that bring it into the order that its user has."""
        chain, orders = [tile], [scrambled[each].matrix[:2] if each in scrambled else None for each in (tile, user)]
        if orders[0] != orders[1] and not isinstance(tile, Splat):
            for owner in filter(scrambled.__contains__, (tile, user)):
                chain.append(
                    Reorder(anchor, tile.type, chain[-1], scrambled[owner], owner is user, buffer, layout=tile.layout)
                )
        return chain

    plain: dict[Tile, list[Tile]] = {}

    def unscrambled(user: Operation, tile: Tile) -> Tile:
        if tile not in scrambled:
            return tile
        for earlier in plain.setdefault(tile, []):
            if program.flow.dominates(earlier.block, user.block):
                return earlier
        plain[tile].append(steps(tile, user, user.anchor)[-1])
        program.insert_before(user, plain[tile][-1])
        return plain[tile][-1]

    for user in program.operations:
        if isinstance(user, Phi):
            for index, block in enumerate(user.blocks):
                chain = steps(user.incoming[index], user, block.terminator)
                program.append(block, *chain[1:])
                user.incoming[index] = chain[-1]
        elif isinstance(user, Mma) and user in scrambled:
            chain = steps(user.accumulator, user, user.anchor)
            program.insert_before(user, *chain[1:])
            user.accumulator = chain[-1]
        else:
            user.replace_operands(functools.partial(unscrambled, user))


# The code


class _Factor:
    """One side of a product, in shared memory."""

    def __init__(self, emitter: Emitter, product: Mma, instruction: Cooperative, side: int) -> None:
        tile, own = product.factors[side], sum(product.type.axis_bits(side - 2))
        assert isinstance(tile, SharedTile)
        self.lines = instruction.lines_of(side, tile.placement) or ()
        self.starts = [start for start in instruction.fragments(product.type) if not start & ~own]
        """The accumulator's fragments that differ only along this side's axis."""
        self._memory, self._depth = SharedMemory.of(emitter, tile), LinearLayout(tile.type.axis_bits(-1 - side))
        self._onto = layouts.onto_operand(product.type, tile.type, side)
        self._threads = instruction.subgroups.then(self._onto)

    def addresses(self, batch: int, k: int) -> list[Value]:
        return [self._memory.address(self._threads, self._onto(batch | each) | self._depth(k)) for each in self.starts]


def multiply(emitter: Emitter, product: Mma) -> Registers:
    """Emits one call for each step along K, which multiplies some fragments of A by some of B, each by each."""
    instruction, kind, results = product.selected, product.type, dict(emitter.registers[product.accumulator])
    if not isinstance(instruction, Cooperative):
        return products.multiply_and_add(emitter, product)
    a, b = (_Factor(emitter, product, instruction, side) for side in range(2))
    name, own = f"{instruction.name}_{len(a.starts)}x{len(b.starts)}", instruction.own_positions(kind)
    lines = [constant(32, number) for number in (*a.lines, *b.lines)]
    for batch in (start for start in instruction.fragments(kind) if not start % math.prod(kind.shape[-2:])):
        positions = [batch | row | column | each for row in a.starts for column in b.starts for each in own]
        for k in range(0, product.a.shape[-1], instruction.matrix.k):
            operands = [*lines, *a.addresses(batch, k), *b.addresses(batch, k), *(results[at] for at in positions)]
            sums = emitter.call_for_words(name, kind.register, len(positions), operands)
            results.update(zip(positions, sums, strict=True))
    return results


def reorder(emitter: Emitter, tile: Reorder) -> Registers:
    instruction, kind, before, after = tile.instruction, tile.type, emitter.registers[tile.source], Registers()
    (m, n, _, _, accumulator), lanes, layout = instruction.matrix, instruction.lane_bits, instruction.accumulator_layout
    # The buffer is a tile of its own, with a fragment for each subgroup.
    within = LinearLayout(instruction.fragment(kind))
    whole = kind.with_shape([tile.buffer.size // kind.element_bytes])
    groups = _powers(whole.size >> len(layout[lanes:]), layout[lanes:])
    threads = LinearLayout([*(1 << within.index(bit) for bit in layout[:lanes]), *groups])
    memory = SharedMemory(emitter, whole, emitter.address_of(tile.buffer), LinearLayout.identity(whole.size))
    start, own = memory.address(LinearLayout([*[0] * lanes, *groups]), 0), instruction.own_positions(kind)
    if tile.scrambles:  # Another lane may still be reading a fragment of another shape.
        emitter.sync_warp()
    for first in instruction.fragments(kind):
        values = [before[first | position] for position in own]
        if tile.scrambles:
            memory.write(threads, dict(enumerate(values)))
            values = emitter.call_for_words(f"matrix_load_{m}x{n}_{accumulator}", kind.register, len(own), [start])
        else:
            emitter.call(f"matrix_store_{m}x{n}_{accumulator}", None, [start, *values])
            values = [memory.read_vector(threads, n)[n] for n in range(len(own))]
        after.update(zip((first | position for position in own), values, strict=True))
    return after


RULES: Rules = {Mma: multiply, Reorder: reorder}
