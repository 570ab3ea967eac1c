"""Which elements of a tile come from padding.

The answer is a tile of `bool`, built from the same operations as the tile itself, and only where something asks:
`valid()`, or a `map` that may panic.
"""

from __future__ import annotations

import dataclasses
import functools

from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Op, Value, constant
from rutile.compiler.tile import elements
from rutile.compiler.tile.ir import COMMUTES, Program, Tile, embedding, view, without


def resolve(program: Program) -> None:
    masks = _Masks(program)
    roots = program.roots()
    for tile in program.tiles:
        if tile.kind == "map" and not tile.is_pure:
            tile.mask = masks.of(tile)
    answers = {tile: masks.required(tile.operands[0], tile.anchor) for tile in program.of_kind("valid")}
    for tile, answer in answers.items():
        vars(tile).update(vars(view(answer, tile.shape, tile.anchor)))
    program.sort(roots)


def may_overhang(load: Tile, axis: int) -> bool:
    return load.counts[axis].constant != load.shape[axis]


class _Masks:
    def __init__(self, program: Program) -> None:
        self.module = program.module
        self.known: dict[Tile, Tile] = {}
        self.padded = {t for t in program.of_kind("load") if any(may_overhang(t, axis) for axis in range(len(t.shape)))}
        size = 0
        while size != len(self.padded):
            size = len(self.padded)
            self.padded |= {t for t in program.tiles if t.kind != "valid" and self.padded.intersection(t.operands)}

    def required(self, tile: Tile, anchor: Value) -> Tile:
        return self.of(tile) or Tile("splat", tile.shape, "bool", anchor, scalars=[constant(64, 1)])

    def of(self, tile: Tile) -> Tile | None:
        """None if no element is padding."""
        if tile not in self.padded:
            return None
        if tile not in self.known:
            self.known[tile] = self._build(tile)
        return self.known[tile]

    def _build(self, tile: Tile) -> Tile:
        at = tile.anchor
        if tile.kind == "load":
            return Tile("inside", tile.shape, "bool", at, scalars=tile.scalars[: 1 + len(tile.shape)])
        if tile.kind in ("map", "access", "scan"):
            return self._all([self.of(operand) for operand in tile.operands], at)
        if tile.kind == "reduce":
            return self._any(self.required(tile.operands[0], at), tile.axis, at)
        if tile.kind == "mma":
            a, b, total = map(self.of, tile.operands)
            rank = len(tile.shape)
            lines = [mask and self._any(mask, axis, at) for mask, axis in ((a, rank - 1), (b, rank - 2))]
            return self._all(
                [total, *(line and view(line, tile.shape, at, embedding(tile.shape, line.shape)) for line in lines)], at
            )
        self.known[tile] = mask = dataclasses.replace(tile, element="bool", operands=[])
        places = [block.terminator for block in tile.blocks] or [at] * len(tile.operands)
        mask.operands = [self.required(operand, place) for operand, place in zip(tile.operands, places, strict=True)]
        return mask

    def _all(self, masks: list[Tile | None], anchor: Value) -> Tile:
        def both(a: Tile, b: Tile) -> Tile:
            return Tile("map", a.shape, "bool", anchor, [a, b], function=self._function(Op.AND))

        return functools.reduce(both, dict.fromkeys(filter(None, masks)))

    def _any(self, mask: Tile, axis: int, anchor: Value) -> Tile:
        if mask.kind == "inside":  # If any element along the axis is there, the first is.
            return dataclasses.replace(mask, shape=without(mask.shape, axis))
        return Tile(
            "reduce",
            without(mask.shape, axis),
            "bool",
            anchor,
            [mask],
            function=self._function(Op.OR),
            role=COMMUTES,
            axis=axis,
        )

    def _function(self, op: Op) -> Value:
        return elements.define(
            self.module, op.name.lower(), types.integer(8), 2, lambda builder, xs: builder.binary(op, *xs)
        )
