"""Ends the warps that have nothing left to store, once no barrier needs them.

After a reduction across warps, all of them hold the same few results, and each would compute the rest of the kernel
although only one stores. In a block that is short, that can be a fifth of its instructions.
"""

from __future__ import annotations

from rutile.bundle.targets import VULKAN
from rutile.compiler.tile.ir.operations import Effect, Map, Store, ToScalar
from rutile.compiler.tile.ir.shared import EndWarps
from rutile.compiler.tile.passes.plan import Plan


def end_idle_warps(plan: Plan) -> None:
    if plan.target.vendor == VULKAN:  # Its shuffles may be made of barriers.
        return
    program, operations = plan.program, plan.program.operations
    meetings = [each for each in operations if Effect.SYNCHRONIZES in each.effects]
    if not meetings or program.depth(meetings[-1].block) or plan.scheduler.split > 1:
        return
    later = operations[operations.index(meetings[-1]) + 1 :]
    stores = [each for each in later if isinstance(each, Store)]
    if not any(isinstance(each, Map) for each in later):
        return
    if any(each.effects & ~Effect.READS_GLOBAL for each in later if not isinstance(each, Store | ToScalar)):
        return
    warp_bits = range(plan.lane_bits, plan.thread_bits)
    if idle := sum(1 << bit for bit in warp_bits if not any(store.assigned_layout[bit] for store in stores)):
        program.insert_after(meetings[-1], EndWarps(meetings[-1].anchor, idle))
