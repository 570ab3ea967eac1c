"""Finds what the producer of a warp-specialised kernel needs from the consumers.

The producer runs a copy of the kernel's scalar code, ahead of the consumers. It has no tiles, so it lacks every scalar
that is taken from one. Most such scalars only steer work on tiles, and the producer can take them to be zero. The
others, which decide where or whether a tile is fetched, are forwarded to it. This is program slicing, after Weiser,
along both data and control dependences.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.values import Block, Op, Value
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.asynchronous import BARRIER_BYTES, Mailbox
from rutile.compiler.tile.ir.operations import Buffer, Load, Map, ToScalar
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.plan import Plan, Unsuited
from rutile.compiler.tile.passes.thread_copies import parts, scalars_of


def slice_producer(plan: Plan) -> None:
    program = plan.program
    _require_separable(program)
    loads = [load for load in program.all(Load) if load.transfer]
    needed_values = {value for load in loads for value in _scalars_needed(load)}
    needed_blocks = {load.block for load in loads} | {loop.header for loop in program.loops}
    needed_blocks |= set(program.blocks) - program.flow.returning
    if any(map(_reads_a_closure, loads)):  # It may read any variable that is in memory.
        writes = [each.instruction for each in memory.accesses(program.module, program.function) if each.writes]
        needed_values.update(writes)
        needed_blocks.update(each.block for each in writes)
    influences = {each: _influence(program, each.anchor) for each in program.all(ToScalar)}
    while influences:
        found = [
            scalar
            for scalar, (values, blocks) in influences.items()
            if values & needed_values or blocks & needed_blocks or any(value.op == Op.LOAD for value in values)
        ]
        if not found:
            break
        for scalar in found:
            plan.forwarded.append(scalar)
            needed_blocks.add(scalar.block)
            del influences[scalar]
    if plan.forwarded:
        plan.mailbox = Mailbox(Buffer("the mailbox", 2 * BARRIER_BYTES + 8, BARRIER_BYTES))
        plan.permanent_buffers.append(plan.mailbox.buffer)


def choose_persistence(plan: Plan) -> None:
    """Makes each launched block take many places in the grid, if those have even work, or can be paired to have it.

    Other uneven work is left to the GPU, which starts a block wherever one has ended.
    """
    scheduler, uneven = plan.scheduler, _uneven_axes(plan.program)
    if scheduler.split > 1:
        return
    can_zigzag = scheduler.group_size > 1 and uneven == {scheduler.row_axis}
    plan.is_persistent = (
        can_zigzag or not uneven if plan.schedule.persistent is None else bool(plan.schedule.persistent)
    )
    plan.scheduler = scheduler._replace(is_zigzag=can_zigzag and plan.is_persistent)


def _scalars_needed(load: Load) -> list[Value]:
    assert load.transfer is not None
    if not load.transfer.vector:
        return list(load.window.corner)
    of_indices = (value for index in load.transfer.indices for part in parts(index) for value in scalars_of(part))
    return [*load.window.corner, *load.window.scalars, *of_indices]


def _reads_a_closure(load: Load) -> bool:
    assert load.transfer is not None
    indices = (part for index in load.transfer.indices for part in parts(index))
    return any(isinstance(part, Map) and part.function.closure for part in indices)


def _require_separable(program: Program) -> None:
    for operation in program.operations:
        if operation.block not in program.flow.returning:
            raise Unsuited("tiles are used on the way to a panic", operation.anchor)
    for access in memory.accesses(program.module, program.function):
        if access.writes and any(root.op != Op.ALLOCA for root in memory.roots(access.address)):
            raise Unsuited("scalar code writes memory", access.instruction)
    if call := next(filter(memory.is_opaque_call, program.function.instructions()), None):
        raise Unsuited("a function is not inlined", call)


def _influence(program: Program, scalar: Value) -> tuple[set[Value], set[Block]]:
    """Finds the values that may depend on a scalar, and the blocks that may run or not because of it."""
    accesses = list(memory.accesses(program.module, program.function))
    reads = [each.instruction for each in accesses if not each.writes and not intrinsics.name_of(each.instruction)]
    sources, blocks = {scalar}, set[Block]()
    while True:
        values, size = scalars.dependents(sources, program.handles), len(sources)
        for block in program.flow.order:
            if block.terminator in values:
                region, joins = _controlled_by(program.flow, block)
                blocks |= region
                sources |= {phi for each in region | joins for phi in _phis(each) if _differs(phi, region | {block})}
        if any(each.writes and (each.instruction in values or each.instruction.block in blocks) for each in accesses):
            sources.update(reads)
        if len(sources) == size:
            return values, blocks


def _controlled_by(flow: ControlFlow, branch: Block) -> tuple[set[Block], set[Block]]:
    """Gives the blocks between a branch and its nearest post-dominator, and then that block, if there is one."""
    region, pending = set(flow.successors[branch]), list(flow.successors[branch])
    join = flow.post_dominator(branch)
    while pending:
        if (block := pending.pop()) != join:
            pending += set(flow.successors[block]) - region
            region.update(flow.successors[block])
    return (region - {join}, {join}) if join else (region, set())


def _phis(block: Block) -> list[Value]:
    return [instruction for instruction in block.instructions() if instruction.op == Op.PHI]


def _differs(phi: Value, blocks: set[Block]) -> bool:
    """Tells whether a phi's value depends on which of these blocks it is reached from."""
    return len({value for value, block in phi.incoming if block in blocks}) > 1


def _uneven_axes(program: Program) -> set[int]:
    """Finds the axes of the grid along which some blocks go round a loop more often than others."""
    exits = [
        source.terminator for loop in program.loops for source, _ in loop.exits if not program.flow.is_check(source)
    ]
    calls = intrinsics.calls(program.module, "tile_block")
    return {call.arguments[0].constant or 0 for call in calls if not scalars.dependents([call]).isdisjoint(exits)}
