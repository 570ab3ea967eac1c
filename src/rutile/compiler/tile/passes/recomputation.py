"""Computes a tile again after a reduction, if it does not fit in the registers and its inputs are smaller.

A softmax of `bf16` then keeps its row as it was loaded, and not as `f32`, so twice as many rows share a multiprocessor:

    before                       after
    x = cast h                   x = cast h
    top = reduce x               top = reduce x
    y = x - top                  y = (cast (opaque h)) - top
"""

from __future__ import annotations

from rutile.bundle.targets import VULKAN
from rutile.compiler.tile.ir.operations import Map, Merge, Opaque, Operation, Reduce, Tile, View
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes import register_pressure
from rutile.compiler.tile.passes.plan import Plan
from rutile.compiler.tile.passes.register_pressure import held_by, registers_of

_SPARE_REGISTERS, _SPARE_ON_VULKAN = 16, 40
"""What a thread needs besides its largest tile. A Vulkan driver takes more, since it cannot be given a limit."""
_MOST_MAPS = 8
"""A longer computation costs more than its spills would."""


def recompute_wide_tiles(plan: Plan) -> None:
    spare = _SPARE_ON_VULKAN if plan.target.vendor == VULKAN and plan.resident_blocks else _SPARE_REGISTERS
    program, room = plan.program, register_pressure.most_registers(plan) - spare
    reductions = program.all(Reduce)
    live = register_pressure.live_tiles(program) if reductions else {}
    for reduction in reductions:
        # LLVM would merge a later widening of a narrow tile with an earlier one, and so keep the wide form.
        narrow = {tile for tile in live[reduction] if tile.type.element_bytes == 2 and registers_of(tile) > 1}
        if any(registers_of(tile) * (2 if tile in narrow else 1) > room for tile in live[reduction]):
            if chosen := narrow | set(filter(_is_worth_recomputing, live[reduction])):
                _Recomputation(program, reduction).run(chosen)
                live = register_pressure.live_tiles(program)


def _can_repeat(tile: Tile) -> bool:
    if isinstance(tile, Map):
        return tile.function.is_pure and not tile.function.closure and not tile.is_rematerialized
    return isinstance(tile, Opaque) or (isinstance(tile, View) and not tile.is_broadcast)


def _steps(tile: Tile) -> list[Tile]:
    """Lists what gives a tile again, up to the tiles that are narrower than it. It stops early if that is too much."""
    steps = [tile] if tile.type.element_bytes > 2 else []
    for step in steps:
        if len(steps) > 4 * _MOST_MAPS:
            break
        for each in dict.fromkeys(step.inputs):
            is_kept = isinstance(each, Map) and each.type.bytes < tile.type.bytes
            if _can_repeat(each) and not is_kept and each not in steps:
                steps.append(each)
    return steps


def _is_worth_recomputing(tile: Tile) -> bool:
    if not isinstance(tile, Map) or not _can_repeat(tile) or not (steps := _steps(tile)):
        return False
    kept = held_by([each for step in steps for each in step.inputs if each not in steps])
    is_short = sum(isinstance(step, Map) for step in steps) <= _MOST_MAPS
    return is_short and 4 * sum(map(registers_of, kept)) <= 3 * registers_of(tile)


class _Recomputation:
    """Gives the operations after one reduction copies of some tiles."""

    def __init__(self, program: Program, reduction: Reduce) -> None:
        self.program, self.reduction = program, reduction
        self._copies: dict[Tile, list[Tile]] = {}

    def run(self, chosen: set[Tile]) -> None:
        program, depth = self.program, self.program.depth(self.reduction.block)
        for user in program.operations:
            if isinstance(user, Merge | Opaque) or chosen.isdisjoint(user.inputs):
                continue
            if program.depth(user.block) <= depth and program.precedes(self.reduction, user):
                operands = {each: each for each in user.operands}
                operands |= {tile: self._copy(tile, user, _steps(tile)) for tile in user.inputs if tile in chosen}
                user.replace_operands(operands.__getitem__)
        program.remove_dead_code()

    def _copy(self, tile: Tile, user: Operation, steps: list[Tile]) -> Tile:
        if isinstance(tile, Opaque):
            return self._copy(tile.source, user, steps)
        if tile not in steps and (tile.is_rematerialized or isinstance(tile, View) or registers_of(tile) <= 1):
            return tile
        earlier = self._copies.setdefault(tile, [])
        if found := next((each for each in earlier if self.program.precedes(each, user)), None):
            return found
        if tile in steps:
            inputs: dict[Operation, Tile] = {each: self._copy(each, user, steps) for each in tile.inputs}
            copy = tile.copy(anchor=user.anchor)
            copy.replace_operands(inputs.__getitem__)
        else:
            copy = Opaque(user.anchor, tile.type, tile, len(self.program.all(Opaque)), layout=tile.layout)
        self.program.insert_before(user, copy)
        earlier.append(copy)
        return copy
