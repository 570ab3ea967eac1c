"""Limits a kernel's registers, and warns if its tiles cannot fit in them, and so must spill to local memory.

The estimate errs low. It counts only the tiles that are alive where the assembler cannot interleave their operations:
at a loop's header, at a reduction, at a sort and at a product.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.analysis import source
from rutile.compiler.llvm.values import Block
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import FromAccumulator, IssueMma, ToAccumulator
from rutile.compiler.tile.ir.operations import AlongAxis, Mma, Operation, Phi, Sort, Tile, View
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.plan import Plan

_MOST_REGISTERS, _THREADS_OF_ANY_MULTIPROCESSOR = 255, 1024
_TOLERANCE = 1.25
"""Spills are slight below this much of the limit, and the estimate may be that far off."""


def limit_registers(plan: Plan) -> None:
    """Has the assembler leave room for as many blocks on a multiprocessor as the schedule asks, if any GPU has it."""
    plan.resident_blocks = min(plan.schedule.resident or 0, _THREADS_OF_ANY_MULTIPROCESSOR // plan.threads)


def most_registers(plan: Plan) -> int:
    """Gives the registers that a thread of a kernel without a producer can have."""
    return min(plan.target.registers_for_each(plan.threads, plan.resident_blocks or 1), _MOST_REGISTERS)


def warn_of_spills(plan: Plan) -> None:
    limit = min(plan.target.registers_for_each(plan.threads, 1), _MOST_REGISTERS)
    if plan.role_registers:
        limit = plan.role_registers[1]
    needed, operation = max(pressures(plan.program), key=lambda each: each[0], default=(0, None))
    if operation and needed > limit * _TOLERANCE:
        plan.warnings.append(
            f"spills registers on {plan.target.name}, which is slower, because at {source.location(operation.anchor)} "
            f"its tiles take {needed} in each thread, and a thread has {limit}; use smaller tiles, or more warps"
        )


def pressures(program: Program) -> Iterator[tuple[int, Operation]]:
    """Yields the registers that a thread's tiles take at each place where they are counted, and the operation there."""
    return ((sum(map(registers_of, tiles)), operation) for operation, tiles in live_tiles(program).items())


def registers_of(tile: Tile) -> int:
    return len(layouts.registers(tile.assigned_layout, tile.type.size)) * tile.type.element_bytes // 4


def held_by(tiles: list[Tile]) -> set[Tile]:
    """Gives the tiles whose registers some others are in. What is rematerialised or in shared memory has none."""
    found = set()
    for tile in tiles:
        while isinstance(tile, View | FromAccumulator | ToAccumulator):
            tile = tile.source
        if tile.layout is not None and not tile.is_rematerialized:
            found.add(tile)
    return found


def live_tiles(program: Program) -> dict[Operation, set[Tile]]:
    """Gives each operation at which the pressure is measured, with the tiles that are alive after it."""
    live_in: dict[Block, set[Tile]] = {block: set() for block in program.blocks}
    found: dict[Operation, set[Tile]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for block, operations in reversed(program.blocks.items()):
            live: set[Tile] = set()
            for successor in program.flow.successors[block]:
                live |= live_in[successor] | held_by(
                    [phi.incoming[phi.blocks.index(block)] for phi in program.phis(successor)]
                )
            for operation in reversed(operations):
                is_header = isinstance(operation, Phi) and block in program.flow.bodies
                if is_header or isinstance(operation, AlongAxis | Sort | Mma | IssueMma):
                    found[operation] = live
                live = (
                    live - {operation}
                    if isinstance(operation, Phi)
                    else (live | held_by(operation.inputs)) - {operation}
                )
            has_changed |= live != live_in[block]
            live_in[block] = live
    return found
