"""Multi-buffers the loads that instruction selection has marked, so that they can be fetched ahead of their use.

Each group of loads gets a ring of stages in shared memory, an `Acquire` that waits for the next stage, and a
`PipelinedLoad` for each tile in it. Who fills the ring is decided later: the threads themselves in `prefetch.py`, or a
producer warp in `warp_specialization.py`. This is the multi-stage pipeline of CUTLASS and of Triton.
"""

from __future__ import annotations

from rutile.bundle.signature import align_up
from rutile.compiler.llvm.values import Block
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import (
    BARRIER_BYTES,
    Acquire,
    MmaOperands,
    PipelinedLoad,
    Release,
    Ring,
    Slot,
    stages_read,
)
from rutile.compiler.tile.ir.operations import Buffer, Load, Merge
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.ir.shared import SharedView
from rutile.compiler.tile.passes.layout_assignment import readers
from rutile.compiler.tile.passes.plan import Plan


def pipeline_loads(plan: Plan) -> None:
    program, loads = plan.program, [load for load in plan.program.all(Load) if load.transfer]
    if not loads:
        return
    groups = _neighbours(program, loads) if plan.is_specialized else _by_loop(program, loads)
    replacements = {}
    for group in groups:
        ring = _make_ring(plan, group)
        # The consumers may wait only once the producer has passed the checks of all the loads.
        acquire = Acquire(group[-1 if plan.is_specialized else 0].anchor, ring)
        program.insert_before(group[-1 if plan.is_specialized else 0], acquire)
        for load, slot in zip(group, ring.slots, strict=True):
            replacements[load] = PipelinedLoad(
                acquire.anchor,
                load.type,
                ring.buffer,
                slot.transfer.placement,
                acquire,
                slot,
                layout=load.layout,
                is_rematerialized=True,
            )
            program.insert_after(acquire, replacements[load])
            program.remove(load)
    program.replace_uses(replacements)
    _sink_below_operands(program)


def insert_releases(plan: Plan) -> None:
    """Releases each stage where it dies: after its last reader, or on a branch that leaves its readers behind."""
    program, flow = plan.program, plan.program.flow
    for stage in program.all(Acquire):
        last_readers = {
            operation.block: operation
            for operation in program.operations
            if stage in stages_read(operation) and not isinstance(operation, SharedView | MmaOperands)
        }
        live = flow.reaching(last_readers, stop=stage.block) - {stage.block}
        for block in (stage.block, *(block for block in flow.order if block in live)):
            dead = [successor for successor in flow.successors[block] if successor not in live]
            if len(dead) == len(flow.successors[block]):
                last = last_readers.get(block, stage)
                program.insert_after(last, Release(last.anchor, stage))
            else:
                for successor in dead:
                    program.prepend(successor, Release(program.start_of(successor), stage))


def _make_ring(plan: Plan, loads: list[Load]) -> Ring:
    slots, size = [], 0
    for load in loads:
        assert load.transfer is not None
        slots.append(Slot(load.window, load.transfer, size, load.block))
        size += align_up(layouts.padded(load.type.bytes, load.transfer.padded_row), plan.shared_alignment)
    ring = Ring(
        len(plan.rings), slots, size, plan.program.depth(loads[0].block), Buffer("a ring", 0, plan.shared_alignment)
    )
    if plan.is_specialized:
        ring.barriers = Buffer("a ring's barriers", 0, BARRIER_BYTES)
        plan.permanent_buffers += [ring.buffer, ring.barriers]
    plan.rings.append(ring)
    return ring


def _by_loop(program: Program, loads: list[Load]) -> list[list[Load]]:
    groups = ([load for load in loads if program.loop_of(load.block) is loop] for loop in program.loops)
    return [group for group in groups if group]


def _neighbours(program: Program, loads: list[Load]) -> list[list[Load]]:
    """Groups loads that follow each other, with none of them read in between."""
    users, operations = program.users(), program.operations
    groups = [[loads[0]]]
    for load in loads[1:]:
        before = set(operations[: operations.index(load)])
        is_read = any(
            reader in before and not isinstance(reader, Merge)
            for each in groups[-1]
            for _, reader in readers(each, users)
        )
        if _only_checks_between(program, groups[-1][-1].block, load.block) and not is_read:
            groups[-1].append(load)
        else:
            groups.append([load])
    return groups


def _only_checks_between(program: Program, first: Block, then: Block) -> bool:
    flow = program.flow
    while then != first and len(flow.predecessors[then]) == 1 and flow.is_check(flow.predecessors[then][0]):
        (then,) = flow.predecessors[then]
    return then == first


def _sink_below_operands(program: Program) -> None:
    """Moves the lazy tiles that now come before a load that they use."""
    numbers, operations = program.instruction_numbers(), program.operations
    for operation in operations:
        if not isinstance(operation, Merge):
            operation.anchor = max((each.anchor for each in (operation, *operation.operands)), key=numbers.__getitem__)
    program.rebuild(operations)
