"""Tells from their corners whether two windows of one tensor are apart, as the tiles of a block's slab are."""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.operations import Window


def are_apart(a: Window, b: Window) -> bool:
    """Tells whether, along some axis, one window ends before the other starts, whenever a block accesses them."""
    if not (a.corner and b.corner) or a.strides != b.strides or a.ranges or b.ranges:
        return False
    for axis, corners in enumerate(zip(a.corner, b.corner, strict=True)):
        (base, first), (other_base, second) = map(_split, corners)
        has_gap = first + a.type.shape[axis] <= second or second + b.type.shape[axis] <= first
        if base == other_base and has_gap and (base is None or _is_fixed(base)):
            return True
    return False


def _split(coordinate: Value) -> tuple[Value | None, int]:
    """Writes a coordinate as a value, if it needs one, plus a constant."""
    if (number := coordinate.signed_constant) is not None:
        return None, number
    is_sum = coordinate.op == Op.ADD or (coordinate.op == Op.OR and llvm.GetIsDisjoint(coordinate))
    if is_sum and (offset := coordinate.operand(1).signed_constant) is not None:
        return coordinate.operand(0), offset
    return coordinate, 0


def _is_fixed(value: Value) -> bool:
    """Tells whether a scalar depends only on the arguments and on the block's place, so that no loop changes it."""
    pending, seen = [value], {value}
    while pending:
        each = pending.pop()
        if each.kind != Kind.INSTRUCTION or intrinsics.name_of(each) == "tile_block":
            continue
        if not scalars.can_copy(each) and each.op not in scalars.DIVISIONS:
            return False
        pending += set(scalars.inputs(each)) - seen
        seen.update(scalars.inputs(each))
    return True
