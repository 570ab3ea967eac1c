"""Replaces a kernel's tile operations by native loops. One thread runs a whole block, with each tile in a buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile.ir import OWNER, Program, Tile, apply, axis_bits, from_word, to_word

_STRIP = 32
"""The columns of a product that stay in registers while K runs."""


class _Nest:
    """Loops, one inside the other, before an instruction."""

    def __init__(self, anchor: Value, counts: Sequence[int]) -> None:
        self.indices: list[Value] = []
        for count in counts:
            index, anchor = control.loop_before(anchor, constant(64, count)) if count > 1 else (constant(64, 0), anchor)
            self.indices.append(index)
        self.anchor, self.builder = anchor, Builder(anchor)

    def offset(self, steps: Sequence[int | Value], indices: Sequence[Value] | None = None) -> Value:
        total = constant(64, 0)
        for index, step in zip(indices or self.indices, steps, strict=True):
            factor = step if isinstance(step, Value) else constant(64, step)
            total = self.builder.binary(Op.ADD, total, self.builder.binary(Op.MUL, index, factor))
        return total


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Lowering:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.buffers: dict[Tile, Value] = {}

    def run(self) -> None:
        program = self.program
        arrivals = {phi: self._new_buffer(phi) for phi in program.of_kind("phi")}
        for tile in program.tiles:
            is_alias = (
                tile.kind == "view"
                and list(tile.source) == [1 << k for k in range(len(tile.source))]
                and tile.size == tile.operands[0].size
            )
            if tile.kind not in ("store", "scalar"):
                self.buffers[tile] = self.buffers[tile.operands[0]] if is_alias else self._new_buffer(tile)
        # A phi has two buffers, since the old value may still be needed where the new one is handed over.
        ends = [
            (phi, operand, block.terminator)
            for phi in arrivals
            for operand, block in zip(phi.operands, phi.blocks, strict=True)
        ]
        for phi, arrival in arrivals.items():
            self._copy(Builder(phi.anchor.block.first_non_phi), phi, self.buffers[phi], arrival)
        for tile in program.tiles:
            if tile.kind != "phi" and not (
                tile.kind == "view" and self.buffers[tile] == self.buffers[tile.operands[0]]
            ):
                getattr(self, f"_{tile.kind}")(tile)
        for phi, operand, terminator in ends:
            self._copy(Builder(terminator), phi, arrivals[phi], self.buffers[operand])

    def _new_buffer(self, tile: Tile) -> Value:
        return Builder.at_entry(self.program.function).alloca(types.array_of(tile.register, tile.size), 64)

    def _copy(self, builder: Builder, tile: Tile, target: Value, source: Value) -> None:
        builder.call_named(
            "llvm.memcpy.p0.p0.i64",
            types.void(),
            [target, source, constant(64, tile.size * tile.bits // 8), constant(1, 0)],
        )

    def _get(self, nest: _Nest, tile: Tile, position: Value) -> Value:
        return nest.builder.load(tile.register, nest.builder.gep(tile.register, self.buffers[tile], [position]))

    def _set(self, nest: _Nest, tile: Tile, position: Value, value: Value) -> None:
        nest.builder.store(value, nest.builder.gep(tile.register, self.buffers[tile], [position]))

    def _splat(self, tile: Tile) -> None:
        nest = _Nest(tile.anchor, [tile.size])
        self._set(nest, tile, nest.indices[0], from_word(nest.builder, tile, tile.scalars[-1]))

    def _iota(self, tile: Tile) -> None:
        nest = _Nest(tile.anchor, [tile.size])
        self._set(nest, tile, nest.indices[0], nest.builder.resize(nest.indices[0], 32))

    def _inside(self, tile: Tile) -> None:
        nest, result = _Nest(tile.anchor, tile.shape), constant(1, 1)
        for index, count in zip(nest.indices, tile.counts, strict=True):
            result = nest.builder.binary(
                Op.AND, result, nest.builder.compare(Compare.ULT, index, nest.builder.resize(count, 64))
            )
        self._set(nest, tile, nest.offset(_steps(tile.shape)), nest.builder.resize(result, 8))

    def _map(self, tile: Tile) -> None:
        nest = _Nest(tile.anchor, [tile.size])
        builder, (position,) = nest.builder, nest.indices
        flags = None
        if tile.mask:
            flags = builder.resize(self._get(nest, tile.mask, position), 32)
            flags = builder.binary(Op.OR, flags, constant(32, OWNER))
        self._set(
            nest,
            tile,
            position,
            apply(builder, tile, [self._get(nest, operand, position) for operand in tile.operands], flags),
        )

    _access = _map

    def _choose(self, tile: Tile) -> None:
        builder = Builder(tile.anchor)
        self._copy(
            builder,
            tile,
            self.buffers[tile],
            builder.select(tile.scalars[0], *(self.buffers[operand] for operand in tile.operands)),
        )

    def _scalar(self, tile: Tile) -> None:
        nest = _Nest(tile.anchor, [])
        self.program.replace_scalar(
            tile, to_word(nest.builder, tile, self._get(nest, tile.operands[0], constant(64, 0)))
        )

    def _view(self, tile: Tile) -> None:
        """Each axis comes from one run of the operand's bits, or from none."""
        nest = _Nest(tile.anchor, tile.shape)
        steps = [
            tile.source(bits[0]) if (bits := axis_bits(tile.shape, axis)) else 0 for axis in range(len(tile.shape))
        ]
        self._set(nest, tile, nest.offset(_steps(tile.shape)), self._get(nest, tile.operands[0], nest.offset(steps)))

    def _extract(self, tile: Tile) -> None:
        nest, (operand,) = _Nest(tile.anchor, tile.shape), tile.operands
        steps, builder = _steps(operand.shape), nest.builder
        start = nest.offset(
            [step * extent for step, extent in zip(steps, tile.shape, strict=True)],
            [builder.resize(p, 64) for p in tile.scalars],
        )
        position = builder.binary(
            Op.AND, builder.binary(Op.ADD, start, nest.offset(steps)), constant(64, operand.size - 1)
        )
        self._set(nest, tile, nest.offset(_steps(tile.shape)), self._get(nest, operand, position))

    def _cat(self, tile: Tile) -> None:
        for half, operand in enumerate(tile.operands):
            nest = _Nest(tile.anchor, operand.shape)
            start = constant(64, half * axis_bits(tile.shape, tile.axis)[-1])
            position = nest.builder.binary(Op.ADD, start, nest.offset(_steps(tile.shape)))
            self._set(nest, tile, position, self._get(nest, operand, nest.offset(_steps(operand.shape))))

    def _reduce(self, tile: Tile) -> None:
        """Halves the axis again and again, which vectorises, and keeps the rounding error of a sum small."""
        source = tile.operands[0]
        outer, length, inner = (
            math.prod(source.shape[: tile.axis]),
            source.shape[tile.axis],
            _steps(source.shape)[tile.axis],
        )
        while length > 1:
            length //= 2
            target = tile if length == 1 else Tile("reduce", (outer, length, inner), tile.element, tile.anchor)
            self.buffers[target] = self.buffers.get(target) or self._new_buffer(target)
            nest = _Nest(tile.anchor, [outer, length, inner])
            first = nest.offset([2 * length * inner, 2 * inner, 1])
            pair = [
                self._get(nest, source, position)
                for position in (first, nest.builder.binary(Op.ADD, first, constant(64, inner)))
            ]
            self._set(nest, target, nest.offset([length * inner, inner, 1]), apply(nest.builder, tile, pair))
            source = target
        if source is not tile:
            self._copy(Builder(tile.anchor), tile, self.buffers[tile], self.buffers[source])

    def _scan(self, tile: Tile) -> None:
        length, inner = tile.shape[tile.axis], _steps(tile.shape)[tile.axis]
        self._copy(Builder(tile.anchor), tile, self.buffers[tile], self.buffers[tile.operands[0]])
        if length > 1:
            nest, step = (
                _Nest(tile.anchor, [math.prod(tile.shape[: tile.axis]), length - 1, inner]),
                -inner if tile.flag else inner,
            )
            before = nest.builder.binary(
                Op.ADD, nest.offset([length * inner, step, 1]), constant(64, (length - 1) * inner * tile.flag)
            )
            position = nest.builder.binary(Op.ADD, before, constant(64, step))
            self._set(
                nest,
                tile,
                position,
                apply(nest.builder, tile, [self._get(nest, tile, before), self._get(nest, tile, position)]),
            )

    def _mma(self, tile: Tile) -> None:
        a, b, total = tile.operands
        batches, (rows, columns), depth = math.prod(tile.shape[:-2]), tile.shape[-2:], a.shape[-1]
        width, height = min(columns, _STRIP), min(rows, 2)
        outer = _Nest(tile.anchor, [batches, columns // width, rows // height])
        builder = outer.builder
        corner = outer.offset([rows * columns, width, height * columns])
        places = [builder.binary(Op.ADD, corner, constant(64, row * columns)) for row in range(height)]
        strips = [Tile("mma", (width,), tile.element, tile.anchor) for _ in places]
        for strip, place in zip(strips, places, strict=True):
            self.buffers[strip] = self._new_buffer(strip)
            self._copy(builder, strip, self.buffers[strip], builder.gep(tile.register, self.buffers[total], [place]))
        left, right = outer.offset([rows * depth, 0, height * depth]), outer.offset([depth * columns, width, 0])
        nest = _Nest(outer.anchor, [depth, width])
        factor = self._get(nest, b, nest.builder.binary(Op.ADD, right, nest.offset([columns, 1])))
        for row, strip in enumerate(strips):
            position = nest.builder.binary(
                Op.ADD, nest.builder.binary(Op.ADD, left, nest.indices[0]), constant(64, row * depth)
            )
            self._set(
                nest,
                strip,
                nest.indices[1],
                apply(
                    nest.builder, tile, [self._get(nest, a, position), factor, self._get(nest, strip, nest.indices[1])]
                ),
            )
        builder = Builder(outer.anchor)
        for strip, place in zip(strips, places, strict=True):
            self._copy(builder, strip, builder.gep(tile.register, self.buffers[tile], [place]), self.buffers[strip])

    def _present(self, tile: Tile) -> tuple[_Nest, Value, Value]:
        """Loops over the elements that exist. Gives each one's position and address."""
        builder = Builder(tile.anchor)
        counts = [builder.resize(count, 64) for count in tile.counts]
        nest = _Nest(tile.anchor, [])
        for count in counts:
            index, nest.anchor = control.loop_before(nest.anchor, count)
            nest.indices.append(index)
        nest.builder = Builder(nest.anchor)
        return (
            nest,
            nest.offset(_steps(tile.shape)),
            nest.builder.gep(tile.register, tile.origin, [nest.offset(tile.strides)]),
        )

    def _load(self, tile: Tile) -> None:
        if any(count.constant != extent for count, extent in zip(tile.counts, tile.shape, strict=True)):
            self._splat(tile)
        nest, position, address = self._present(tile)
        self._set(nest, tile, position, nest.builder.load(tile.register, address))

    def _store(self, tile: Tile) -> None:
        nest, position, address = self._present(tile)
        nest.builder.store(self._get(nest, tile.operands[0], position), address)
