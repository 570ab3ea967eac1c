"""Lets the threads of a block wait for each other in loops, as they do for a lock or a flag.

A subgroup leaves a loop only when all its lanes have. So a lane that has taken a lock would wait at the loop's end for
those that wait for the lock. Instead, the whole kernel becomes one loop, in which a thread that has to wait skips the
rest of the round, and takes up its wait in the next. ElTantawy and Aamodt describe this in "MIMD Synchronization on
SIMT Architectures".
"""

from __future__ import annotations

from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.targets.spirv import barriers, calls, spaces
from rutile.compiler.targets.spirv.variables import Variables

_START, _DONE = -1, -2


def take_turns(function: Value) -> list[str]:
    """Rewrites the loops that wait. Where threads also meet, that would part them, so it gives warnings instead."""
    flow = ControlFlow(function)
    waits = {header: access for header, body in flow.bodies.items() if (access := _awaited(flow, body))}
    if not waits:
        return []
    if any(map(calls.is_collective, function.instructions())):
        places = filter(None, dict.fromkeys(map(source.location, waits.values())))
        return [
            f"may hang on Vulkan, which does not promise that other threads run while it waits at {at}" for at in places
        ]
    entry = control.new_entry_block(function)
    variables = Variables(function)
    variables.demote_phis(flow.order)
    state, (start, end, done) = variables.new(types.integer(32)), (Builder.in_new_block(function) for _ in range(3))
    entry.store(constant(32, _START), state)
    entry.branch(start.block)
    barriers.add(end)  # It gives other subgroups their turn, and keeps a driver from undoing all this.
    end.branch_if(
        end.compare(Compare.EQ, end.load(types.integer(32), state), constant(32, _DONE)), done.block, start.block
    )
    done.ret()
    for last in (block.terminator for block in flow.order if block.terminator.op == Op.RET):
        Builder(last).store(constant(32, _DONE), state)
        Builder(last).branch(end.block)
        last.erase()
    for number, header in enumerate(waits):
        pause, others = Builder.in_new_block(function), Builder.in_new_block(function)
        pause.store(constant(32, number), state)
        pause.branch(end.block)
        for latch in flow.latches(header):
            for index in (n for n, target in enumerate(flow.successors[latch]) if target == header):
                llvm.SetSuccessor(latch.terminator, index, pause.block)
        start.branch_if(
            start.compare(Compare.EQ, start.load(types.integer(32), state), constant(32, number)), header, others.block
        )
        start = others
    start.branch(flow.entry)
    variables.repair()
    start.module.run("function(mem2reg)")
    return []


def _awaited(flow: ControlFlow, body: set[Block]) -> Value | None:
    """Finds an access to one place, on which a loop's end depends. A loop that retries with what it saw is no wait."""

    def varies(value: Value) -> bool:
        return value.kind == Kind.INSTRUCTION and value.block in body

    exits = (b for b in flow.order if b in body and not body.issuperset(flow.successors[b]) and not flow.is_check(b))
    found = [block.terminator for block in exits]
    for value in found:
        found += [each for each in value.operands if varies(each) and each not in found]
    accesses = [each for each in found if each.op in (Op.LOAD, Op.ATOMICRMW, Op.CMPXCHG) and memory.synchronises(each)]
    if any(each.op == Op.CMPXCHG and varies(each.operand(1)) for each in accesses):
        return None
    return next((each for each in accesses if not varies(spaces.address_of(each))), None)
