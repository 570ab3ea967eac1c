"""A block's place in the grid.

Blocks are launched along x alone, which has no practical limit, and which lets each lowering choose their order.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.ir import Program

_PLACE = intrinsics.PREFIX + "tile_block"


def _rank(parameters: tuple[Parameter, ...]) -> int:
    """Of the grid that the outputs give, or 0 if there are none."""
    outputs = (p for p in parameters if p.kind == "tensor" and p.role != "input")
    return min((1 if p.role == "mapped" else min(max(len(p.shape), 1), 3) for p in outputs), default=0)


def _extents(builder: Builder, rank: int) -> list[Value]:
    sizes = builder.function.parameters[-3:]
    return [builder.resize(size, 32) if axis < (rank or 3) else constant(32, 1) for axis, size in enumerate(sizes)]


def settle_shape(module: Module, parameters: tuple[Parameter, ...]) -> None:
    """Puts in the grid's extents, and leaves one call of `tile_block` for each axis that it has."""
    function, rank = module.get(intrinsics.KERNEL), _rank(parameters)
    asked = {name: intrinsics.calls(module, name) for name in ("tile_block", "tile_grid")}
    builder = Builder.at_entry(function)
    place = [
        builder.call_named(_PLACE, types.integer(32), [constant(32, axis)]) if axis < (rank or 3) else constant(32, 0)
        for axis in range(3)
    ]
    for name, values in (("tile_block", place), ("tile_grid", _extents(builder, rank))):
        for call in asked[name]:
            if call.function != function:
                raise Refusal(
                    "the block's place cannot be asked for inside `map`, or in a function that is not inlined",
                    source.location(call),
                )
            call.erase(values[call.arguments[0].constant or 0])
    intrinsics.declare_effects(module)
    module.get(_PLACE).set_result_range(intrinsics.MAX_GRID[0])


class Order(NamedTuple):
    """Where outputs give the grid, its last axis goes fastest, as memory does."""

    rank: int
    band: int
    """If not 0, that many rows of blocks run together, so that they share their operands in the L2 cache."""
    is_folded: bool = False
    """Rows are taken from both ends in turn, so that any two in a row even out work that grows along them."""

    @classmethod
    def of(cls, program: Program, parameters: tuple[Parameter, ...], band: int | None) -> Order:
        rank, products = _rank(parameters), program.of_kind("mma")
        if rank < 2 or not products:
            return cls(rank, 0)
        height, width = products[-1].shape[-2:]
        return cls(rank, band or (16 if width > height else 8))

    def count(self, builder: Builder) -> Value:
        x, y, z = _extents(builder, self.rank)
        return builder.binary(Op.MUL, builder.binary(Op.MUL, x, y), z)

    def answer(self, calls: Iterable[Value], builder: Builder, number: Value) -> None:
        """Replaces calls of `tile_block` by the place of the block with a number."""
        rank, grid, place = self.rank, _extents(builder, self.rank), [constant(32, 0)] * 3

        def divide(value: Value, by: Value) -> tuple[Value, Value]:
            return builder.binary(Op.UDIV, value, by), builder.binary(Op.UREM, value, by)

        def least(a: Value, b: Value) -> Value:
            return builder.select(builder.compare(Compare.ULT, a, b), a, b)

        if self.band:
            rows, columns = grid[rank - 2 : rank]
            if rank == 3:
                place[0], number = divide(number, builder.binary(Op.MUL, rows, columns))
            tall = least(rows, constant(32, self.band))
            band, number = divide(number, builder.binary(Op.MUL, columns, tall))
            first = builder.binary(Op.MUL, band, tall)
            place[rank - 1], row = divide(number, least(builder.binary(Op.SUB, rows, first), tall))
            place[rank - 2] = row = builder.binary(Op.ADD, first, row)
            if self.is_folded:
                half, one = builder.binary(Op.LSHR, row, constant(32, 1)), constant(32, 1)
                mirrored = builder.binary(Op.SUB, builder.binary(Op.SUB, rows, one), half)
                place[rank - 2] = builder.select(builder.resize(row, 1), half, mirrored)
        else:
            *inner, outer = reversed(range(rank)) if rank else range(3)
            for axis in inner:
                number, place[axis] = divide(number, grid[axis])
            place[outer] = number
        # The mask tells LLVM that they are not negative.
        place = [builder.binary(Op.AND, value, constant(32, (1 << 31) - 1)) for value in place]
        for call in calls:
            call.erase(place[call.arguments[0].constant or 0])
