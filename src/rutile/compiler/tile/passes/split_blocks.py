"""Gives each part of a `split_reduce` a block of its own, in one cluster, as split-K and flash decoding do.

All blocks of the cluster run the kernel up to the reduction. The first then reads the others' results from shared
memory, in order, and goes on alone. In `split_all_reduce` every block reads them, and finishes its own part first.
Where there are no clusters, one block computes the parts one after another.
"""

from __future__ import annotations

import itertools

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.frontend import inline
from rutile.compiler.llvm import debug, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Op, Value, constant
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import BARRIER_BYTES
from rutile.compiler.tile.ir.clusters import Publish
from rutile.compiler.tile.ir.lift import lift
from rutile.compiler.tile.ir.operations import Buffer, Effect, Scatter
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.plan import Plan

_MOST_BYTES_TO_SEND = 2048
"""Larger results are read where they lie. `split_meetings.py` describes both ways."""
_CELLS = "/core/src/cell.rs"


def rule_out_for_cells(module: Module) -> list[str]:
    """Keeps the parts in one block if the kernel has a `Cell`, through which one part could affect the next.

    It takes rustc's own IR, since optimisation leaves no trace of a cell. It gives any warning.
    """
    if not (questions := intrinsics.calls(module, "tile_splits")):
        return []
    changes = (each for each in module.instructions() if each.op in (Op.STORE, Op.CALL))
    if not (cell := next((each for each in changes if any(f.file.endswith(_CELLS) for f in debug.frames(each))), None)):
        return []
    warning = _slower(questions, f"they might share the cell at {source.location(cell)}")
    for call in questions:
        call.erase(constant(1, False))
    return [warning]


def _slower(questions: list[Value], reason: str) -> str:
    start = f"computes the parts of `split_reduce` at {source.location(questions[-1])} one after another"
    return f"{start}, which is slower, because {reason}"


def resolve_split(module: Module, has_clusters: bool) -> tuple[int, list[str]]:
    """Leaves one of the two forms of each reduction. Gives the size of the cluster, and any warning."""
    questions = intrinsics.calls(module, "tile_splits")
    if not questions:
        return 1, []
    blocks = max(call.arguments[0].constant or 1 for call in questions) if has_clusters else 1
    warnings = []
    if blocks > 1 and (reason := _obstacle(module, questions)):
        blocks, warnings = 1, [_slower(questions, reason)]
    for call in questions:
        call.erase(constant(1, blocks > 1))
    for call in intrinsics.calls(module, "tile_split_part"):
        call.erase(intrinsics.call(Builder(call), "cluster_rank", call.type))
    for call in intrinsics.calls(module, "tile_split_meet"):
        intrinsics.call(Builder(call), "sync_cluster", types.void())
        call.erase()
    for call in intrinsics.calls(module, "tile_split_leave"):
        _return_in_place_of(call)
    intrinsics.declare_effects(module)
    inline.simplify(module)
    return blocks, warnings


def _obstacle(module: Module, questions: list[Value]) -> str:
    """Says why the blocks of a cluster cannot all run the kernel up to its reduction."""
    program = lift(module)
    if len(questions) > 1 or program.depth(questions[0].block):
        return "a kernel can split only one reduction, outside any loop"
    if any(map(memory.is_opaque_call, module.instructions())):
        return "a function is not inlined"
    before = program.flow.reaching([call.block for call in intrinsics.calls(module, "tile_split_leave")])
    # After the meeting, each block may scatter its own results. What it reads then, the first must not go on to write.
    finishing = _after_meeting(program, before)
    writes = [each for each in program.operations if Effect.WRITES_GLOBAL in each.effects]
    if any(Effect.READS_GLOBAL in each.effects and each.anchor in finishing for each in program.operations):
        if owned := [each.anchor for each in writes if not isinstance(each, Scatter)]:
            return f"other blocks might read what is written at {source.location(owned[0])}"
    effects = [each.anchor for each in writes if not (isinstance(each, Scatter) and each.anchor in finishing)]
    effects += intrinsics.calls(module, "print")
    for access in memory.accesses(module, program.function):
        if access.writes and any(root.op != Op.ALLOCA for root in memory.roots(access.address)):
            effects.append(access.instruction)
    for effect in effects:
        if effect.function != program.function or effect.block in before:
            return f"every block would write or print at {source.location(effect)}"
    return ""


def _after_meeting(program: Program, blocks: set[Block]) -> set[Value]:
    """Gives the instructions of some basic blocks that no meeting of the cluster can follow."""
    meetings = set(intrinsics.calls(program.module, "tile_split_meet"))
    earlier = program.flow.reaching([each for call in meetings for each in program.flow.predecessors[call.block]])
    found: set[Value] = set()
    for block in blocks - earlier:
        found.update(itertools.takewhile(lambda each: each not in meetings, list(block.instructions())[::-1]))
    return found


def reserve_published(plan: Plan) -> None:
    """Gives each published tile a buffer that nothing else uses, since another block may reach it at any time."""
    published, slots = plan.program.all(Publish), 1
    size = plan.scheduler.split * sum(each.slot_bytes for each in published)
    if 0 < size <= _MOST_BYTES_TO_SEND and not plan.is_specialized:
        plan.inbox, slots = Buffer("the inbox's barrier", BARRIER_BYTES, BARRIER_BYTES), 1 + plan.scheduler.split
        plan.permanent_buffers.append(plan.inbox)
    for publish in published:
        publish.buffer = Buffer("a part's result", slots * publish.slot_bytes, layouts.LINE_BYTES)
        plan.permanent_buffers.append(publish.buffer)


def _return_in_place_of(call: Value) -> None:
    """Replaces a call that never returns."""
    end = call.block.terminator
    Builder(end).ret()
    end.erase()
    call.erase()
