"""Finds reductions that take in a load's zero padding, so that a launch with such a tensor can warn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler.tile import elements
from rutile.compiler.tile.ir import Program, Tile, axis_bits
from rutile.compiler.tile.masks import may_overhang


class Overhang(NamedTuple):
    load: Tile
    axis: int
    bit: int
    """The highest bit of that axis, in the positions of the tile at hand."""
    is_zero: bool = True
    is_masked: bool = False


def spoiled_reductions(program: Program) -> Iterator[tuple[Tile, Overhang]]:
    """A sum of what is still zero does no harm. A `select`, or a chosen padding, is taken as the author's care."""
    found: dict[Tile, set[Overhang]] = {}
    blank: set[Tile] = set()
    for tile in (*program.tiles, *program.tiles):  # Twice, for what goes round a loop.
        if _starts_as_zeros(tile, [operand in blank for operand in tile.operands if operand in found]):
            blank.add(tile)
        found[tile] = set(_overhangs(tile, [found.get(operand, set()) for operand in tile.operands], blank))
    for tile in program.of_kind("reduce"):
        assert tile.function is not None
        bits = axis_bits(tile.operands[0].shape, tile.axis)
        for overhang in sorted(found[tile.operands[0]], key=lambda o: (program.tiles.index(o.load), *o[1:])):
            if (
                overhang.bit in bits
                and not overhang.is_masked
                and not (overhang.is_zero and elements.adds(tile.function))
            ):
                yield tile, overhang


def _starts_as_zeros(tile: Tile, operands: list[bool]) -> bool:
    """As an accumulator does."""
    if tile.kind == "splat":
        return tile.scalars[0].constant == 0
    return tile.kind in ("view", "phi") and all(operands)


def _overhangs(tile: Tile, inputs: list[set[Overhang]], blank: set[Tile]) -> Iterator[Overhang]:
    if tile.kind == "load" and not tile.flag:
        axes = (axis for axis, extent in enumerate(tile.shape) if extent > 1 and may_overhang(tile, axis))
        yield from (Overhang(tile, axis, axis_bits(tile.shape, axis)[-1]) for axis in axes)
    elif tile.kind == "view":
        yield from (each._replace(bit=1 << tile.source.index(each.bit)) for each in inputs[0])
    elif tile.kind in ("phi", "choose"):
        masked = {each[:3] for each in set().union(*inputs) if each.is_masked}  # As under `if is_last_tile`.
        yield from (each._replace(is_masked=each[:3] in masked) for each in set().union(*inputs))
    elif tile.kind == "map" and len(inputs) == 3 and tile.operands[0].element == "bool":
        yield from (each._replace(is_masked=True) for each in set().union(*inputs))
    elif tile.kind == "map" and tile.function:
        is_product = elements.keeps_zero(tile.function)
        all_padded = all(each or operand in blank for operand, each in zip(tile.operands, inputs, strict=True))
        keeps_zero = is_product or (elements.adds(tile.function) and all_padded)
        # A product is harmless where either factor is zero, as after masking by multiplication.
        zeros = {each.bit for each in set().union(*inputs) if each.is_zero and is_product}
        yield from (
            each._replace(is_zero=each.bit in zeros or (each.is_zero and keeps_zero)) for each in set().union(*inputs)
        )
    elif tile.kind == "mma":
        rank = len(tile.shape)
        for axis, operand, overhangs in zip((rank - 2, rank - 1), tile.operands, inputs, strict=False):
            moved = dict(zip(axis_bits(operand.shape, axis), axis_bits(tile.shape, axis), strict=True))
            yield from (each._replace(bit=moved[each.bit]) for each in overhangs if each.bit in moved)
