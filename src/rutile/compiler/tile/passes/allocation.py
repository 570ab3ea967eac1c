"""Gives every buffer its place in shared memory.

Buffers that are never alive together may share bytes. The largest is placed first, each at the lowest offset that is
free throughout its lifetime: the greedy first fit that Triton's `Allocation` also starts from.
"""

from __future__ import annotations

from rutile.bundle.signature import align_up
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.tile.ir import liveness
from rutile.compiler.tile.ir.operations import Buffer
from rutile.compiler.tile.passes.plan import Plan


class OutOfSharedMemory(Diagnostic):
    """The kernel's buffers do not fit. They may with fewer stages."""


def allocate_shared_memory(plan: Plan) -> None:
    offsets, plan.shared_bytes = arrange(plan)
    for buffer, offset in offsets.items():
        buffer.offset = offset
    check_room(plan)


def check_room(plan: Plan, for_shuffles: int = 0) -> None:
    if plan.shared_bytes + for_shuffles > plan.target.shared_bytes:
        shuffles = f"its shuffles need {for_shuffles} more, " if for_shuffles else ""
        message = (
            f"the kernel's tiles need {plan.shared_bytes} bytes of shared memory, {shuffles}"
            f"and a block on {plan.target.name} has {plan.target.shared_bytes}"
        )
        raise OutOfSharedMemory(message, notes=["help: use smaller tiles"])


def arrange(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """Gives the offset of each buffer at its present size, and the bytes that they take in all."""
    interference, offsets = liveness.interference(plan.program), dict[Buffer, int]()
    for buffer in sorted(interference, key=lambda buffer: -buffer.size):
        offset = 0
        for start, size in sorted((offsets[other], other.size) for other in interference[buffer] if other in offsets):
            if offset + buffer.size > start:
                offset = max(offset, align_up(start + size, buffer.alignment))
        offsets[buffer] = offset
    end = max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
    for buffer in sorted(plan.permanent_buffers, key=lambda buffer: -buffer.alignment):
        offsets[buffer] = align_up(end, buffer.alignment)
        end = offsets[buffer] + buffer.size
    return offsets, end
