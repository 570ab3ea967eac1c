"""Counts the shared memory that the back end takes for shuffles, where a subgroup is smaller than a warp."""

from __future__ import annotations

from rutile.bundle.signature import align_up
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.tile.passes import allocation
from rutile.compiler.tile.passes.plan import Plan

_VOTE_BYTES = 16
"""What the loops take that hold a shuffle's barriers, if threads may leave them apart."""


def check_room(plan: Plan) -> None:
    """Refuses tiles that leave no word for each thread. It follows code generation, which decides on the shuffles."""
    target, module = plan.target, plan.program.module
    if not isinstance(target, VulkanTarget) or target.subgroup_size >= target.warp_size:
        return
    distances = (call.operand(2).constant for call in intrinsics.calls(module, "shuffle_bfly"))
    leaves_subgroup = any(lanes is None or lanes >= target.subgroup_size for lanes in distances)
    if leaves_subgroup or intrinsics.calls(module, "shuffle_idx"):
        allocation.check_room(plan, align_up(4 * plan.threads + _VOTE_BYTES, plan.shared_alignment))
