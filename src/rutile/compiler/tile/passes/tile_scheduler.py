"""The order in which blocks take their places in the grid.

Blocks are launched along x alone, which has no practical limit, and each works out its place from its number. The last
axis varies fastest, as memory does. The blocks of a matrix product go in groups of rows, so that they share their
operands in the L2 cache, as in the grouped ordering of Triton's matrix tutorial and in CUTLASS's tile schedulers.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.ir.operations import Mma
from rutile.compiler.tile.ir.program import Program


def grid_rank(parameters: tuple[Parameter, ...]) -> int:
    """Counts the axes of the grid that the outputs give. It is 0 if there are no outputs."""
    outputs = [p for p in parameters if p.kind == "tensor" and p.role != "input"]
    if any(p.role == "mapped" for p in outputs):
        return 1
    ranks = [len(p.shape) for p in outputs] or [0]
    return 3 if max(ranks) > 3 else min(ranks)


def grid_extents(builder: Builder, rank: int) -> list[Value]:
    """Gives the grid's three extents, which are the kernel's last parameters."""
    sizes = builder.function.parameters[-3:]
    return [builder.resize(size, 32) if axis < (rank or 3) else constant(32, 1) for axis, size in enumerate(sizes)]


class TileScheduler(NamedTuple):
    rank: int
    group_size: int
    """How many rows of blocks run together, or 0 for plain row-major order."""
    is_zigzag: bool = False
    """Whether rows are taken from both ends in turn, so that each pair evens out work that grows with the row."""
    split: int = 1
    """How many blocks share each place, as the cluster of a split reduction."""

    @classmethod
    def choose(cls, program: Program, parameters: tuple[Parameter, ...], group_size: int | None) -> TileScheduler:
        rank, products = grid_rank(parameters), program.all(Mma)
        if rank < 2 or not products:
            return cls(rank, 0)
        height, width = products[-1].shape[-2:]
        if width == 1 and not group_size:  # A vector stays in the cache in any order.
            return cls(rank, 0)
        return cls(rank, group_size or (16 if width > height else 8))

    @property
    def row_axis(self) -> int:
        return self.rank - 2

    def block_number(self, builder: Builder) -> Value:
        """Gives the number of the launched block, or that of its cluster if the cluster shares a place."""
        number = intrinsics.call(builder, "block_x", types.integer(32))
        return number if self.split == 1 else builder.binary(Op.UDIV, number, constant(32, self.split))

    def count(self, builder: Builder) -> Value:
        """Gives the number of places in the grid."""
        x, y, z = grid_extents(builder, self.rank)
        return builder.binary(Op.MUL, builder.binary(Op.MUL, x, y), z)

    def resolve(self, program: Program, calls: Iterable[Value], builder: Builder, number: Value) -> None:
        """Answers calls of `tile_block` with the place that has the given number."""
        place = self._grouped(builder, number) if self.group_size else self._row_major(builder, number)
        # The mask tells LLVM that they are not negative.
        place = [builder.binary(Op.AND, value, constant(32, (1 << 31) - 1)) for value in place]
        for call in calls:
            program.handles.append(call)
            program.replace_scalar(call, place[call.arguments[0].constant or 0])

    def _row_major(self, builder: Builder, number: Value) -> list[Value]:
        grid, place = grid_extents(builder, self.rank), [constant(32, 0)] * 3
        *inner, outer = reversed(range(self.rank)) if self.rank else range(3)
        for axis in inner:
            number, place[axis] = _divide(builder, number, grid[axis])
        place[outer] = number
        return place

    def _grouped(self, builder: Builder, number: Value) -> list[Value]:
        rank, place = self.rank, [constant(32, 0)] * 3
        rows, columns = grid_extents(builder, rank)[rank - 2 : rank]
        if rank == 3:
            place[0], number = _divide(builder, number, builder.binary(Op.MUL, rows, columns))
        height = _least(builder, rows, constant(32, self.group_size))
        group, number = _divide(builder, number, builder.binary(Op.MUL, columns, height))
        first_row = builder.binary(Op.MUL, group, height)
        place[rank - 1], row = _divide(
            builder, number, _least(builder, builder.binary(Op.SUB, rows, first_row), height)
        )
        place[rank - 2] = row = builder.binary(Op.ADD, first_row, row)
        if self.is_zigzag:
            half = builder.binary(Op.LSHR, row, constant(32, 1))
            mirrored = builder.binary(Op.SUB, builder.binary(Op.SUB, rows, constant(32, 1)), half)
            place[rank - 2] = builder.select(builder.resize(row, 1), half, mirrored)
        return place


def give_each_block_one_place(program: Program, scheduler: TileScheduler) -> None:
    """Computes the place of the block at the kernel's start, for a kernel that is not persistent."""
    builder = control.new_entry_block(program.function)
    number = scheduler.block_number(builder)
    scheduler.resolve(program, intrinsics.calls(program.module, "tile_block"), builder, number)
    builder.branch(program.flow.entry)
    program.refresh()


def _divide(builder: Builder, value: Value, by: Value) -> tuple[Value, Value]:
    return builder.binary(Op.UDIV, value, by), builder.binary(Op.UREM, value, by)


def _least(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.compare(Compare.ULT, a, b), a, b)
