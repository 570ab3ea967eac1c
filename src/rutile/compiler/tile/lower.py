"""From a Tile kernel's IR to per-thread IR, which the targets take as they take a SIMT kernel's."""

from __future__ import annotations

from typing import NamedTuple

from rutile.bundle.model import Kernel, Options
from rutile.bundle.targets import Variant
from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.llvm.module import Module
from rutile.compiler.simt import threads
from rutile.compiler.tile import cpu, elements, gpu, masks
from rutile.compiler.tile.assign import Assignment, choose_threads
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.ir import Program, Tile
from rutile.compiler.tile.lift import lift


class Lowered(NamedTuple):
    threads: int
    shared_bytes: int
    listing: str


def lower(
    module: Module, kernel: Kernel, arch: int | None, variant: Variant, options: Options, listed: bool
) -> Lowered:
    """`arch` is None for native loops on the CPU."""
    facts = Facts(module, kernel.parameters, variant)
    program = lift(module)
    masks.resolve(program)
    if options.fuse:
        elements.fuse(program)
    if arch is None:
        result = Lowered(1, 0, _listing(program, None, []) if listed else "")
        cpu.Lowering(program).run()
    else:
        count = kernel.launch.max_threads or choose_threads(program)
        lowering = gpu.Lowering(program, facts, arch, count)
        notes = [
            (load, f"in shared memory, by cp.async in {p.stages} stages")
            for p in lowering.pipelines
            for load in p.loads
        ]
        listing = _listing(program, lowering.assignment, notes) if listed else ""
        result = Lowered(count, lowering.run(), listing)
    program.erase_handles()
    for call in intrinsics.calls(module, "tile_multiple_of"):
        call.erase(call.arguments[0])
    intrinsics.declare_effects(module)
    threads.assume_block(module, (result.threads, 1, 1), result.threads, 1)
    for function in dict.fromkeys(filter(None, (tile.function for tile in program.tiles))):
        function.add_attribute("alwaysinline")
    module.run("always-inline,globaldce")
    return result


def _listing(program: Program, assignment: Assignment | None, notes: list[tuple[Tile, str]]) -> str:
    """Each operation with its layout, under the Rust line that it comes from."""
    numbers, lines, line = {tile: f"%{number}" for number, tile in enumerate(program.tiles)}, [], None
    bodies = [body for _, body in program.loops()]
    for tile in program.tiles:
        indent = "  " * (1 + sum(tile.anchor.block in body for body in bodies))
        if (where := source.location(tile.anchor)) and where[:2] != line:
            line = where[:2]
            lines.append(f"{indent[2:]}@ {where.file}:{where.line}")
        details = [numbers[operand] for operand in tile.inputs] + [f"axis {tile.axis}"] * (
            tile.kind in ("reduce", "scan", "cat")
        )
        text = f"{indent}{numbers[tile]}: {tile.type_name} = {tile.kind} {', '.join(details)}"
        lines.append(f"{text:<60}{dict(notes).get(tile) or assignment.describe(tile)}" if assignment else text.rstrip())
    return "\n".join(lines)
