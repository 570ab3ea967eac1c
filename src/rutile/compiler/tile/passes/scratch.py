"""Gives a scratch buffer to each operation whose threads must exchange elements through shared memory."""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.elements import Role
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2
from rutile.compiler.tile.ir.operations import Buffer, WithScratch
from rutile.compiler.tile.ir.shared import ConvertLayout
from rutile.compiler.tile.ir.types import TileType
from rutile.compiler.tile.passes.plan import Plan

_ROUND_BYTES = 32 << 10
"""Warps exchange a larger tile in several rounds, so that it fits in any GPU's shared memory."""


class ReductionSteps(NamedTuple):
    """A reduction works within each warp first. What is left is a smaller tile, which the warps exchange."""

    within_warp: list[int]
    """The bits of the axis that are reduced first."""
    across_warps: list[int]
    partial: TileType


def reserve_scratch(plan: Plan) -> None:
    users = plan.program.users()
    for operation in plan.program.all(WithScratch):
        if size := _bytes_needed(plan, operation, bool(users[operation])):
            operation.scratch = Buffer(f"`{operation.name}`", size, layouts.LINE_BYTES)


def is_shuffled(plan: Plan, conversion: ConvertLayout) -> bool:
    """Tells whether shuffles make a conversion. A barrier would bring warpgroups into step, where those take turns."""
    old, new = conversion.source.assigned_layout, conversion.assigned_layout
    return plan.is_specialized and bool(layouts.traded_lanes(conversion.type, old, new, plan.lane_bits))


def round_bits(conversion: ConvertLayout) -> list[int]:
    """Lists the bits that number registers in both layouts, highest first. Each can halve what is exchanged at once."""
    in_threads = conversion.source.assigned_layout.span | conversion.assigned_layout.span
    return bits_of((conversion.type.size - 1) & ~in_threads)[::-1]


def reduction_steps(reduction: ops.Reduce, lane_bits: int) -> ReductionSteps:
    source = reduction.source
    bits = source.type.axis_bits(reduction.axis)
    in_warps = [bit for bit in bits if bit in source.assigned_layout[lane_bits:]]
    if reduction.function.role != Role.COMMUTES and in_warps:
        # Elements must be combined in order, so only what is below the first bit of a warp can be done first.
        first = bits[: bits.index(in_warps[0])]
    else:
        first = [bit for bit in bits if bit not in in_warps]
    rest = [bit for bit in bits if bit not in first]
    return ReductionSteps(first, rest, source.type.with_shape([source.type.size >> len(first)]))


def scan_stretches(scan: ops.Scan, bit: int) -> LinearLayout:
    """Gives the register bits that tell apart a thread's stretches, once the axis is scanned up to `bit`."""
    done = [each for each in scan.type.axis_bits(scan.axis) if each < bit]
    registers = bits_of(layouts.register_mask(scan.assigned_layout, scan.type.size))
    return LinearLayout(each for each in registers if each not in done)


def _bytes_to_exchange(plan: Plan, tile: ops.Tile, mask: int) -> int:
    """Gives the room for an exchange between positions that differ in the bits of a mask, if it crosses warps."""
    layout = tile.assigned_layout
    if not any(bit & mask for bit in layout[plan.lane_bits :]):
        return 0
    slot = plan.threads * tile.type.element_bytes
    return slot * min(len(layouts.registers(layout, tile.type.size)), 1 << log2(max(_ROUND_BYTES // slot, 1)))


def _bytes_needed(plan: Plan, operation: WithScratch, is_used: bool) -> int:
    match operation:
        case ops.Reduce():
            steps = reduction_steps(operation, plan.lane_bits)
            return steps.partial.bytes if steps.across_warps else 0
        case ops.Scan():
            warp_bits = operation.assigned_layout[plan.lane_bits :]
            crossing = [bit for bit in operation.type.axis_bits(operation.axis) if bit in warp_bits]
            slots = plan.threads << len(scan_stretches(operation, crossing[0])) if crossing else 0
            return slots * operation.type.element_bytes
        case ops.Flip():
            return _bytes_to_exchange(plan, operation.source, operation.mask)
        case ops.Sort(source=source, axis=axis):
            return _bytes_to_exchange(plan, source, sum(source.type.axis_bits(axis)))
        case ConvertLayout() if is_shuffled(plan, operation):
            return 0
        case ConvertLayout():  # It leaves half of the shared memory to other buffers, or to another block.
            sizes = [operation.type.bytes >> count for count in range(len(round_bits(operation)) + 1)]
            return next((size for size in sizes if 2 * size <= plan.target.shared_bytes), sizes[-1])
        case ops.Extract():
            return operation.source.type.bytes
        case ops.PointerAccess():  # Only an element's owner goes to memory, so threads with copies get it from there.
            return operation.type.bytes if is_used and 0 in operation.assigned_layout and not operation.vector else 0
    return operation.type.bytes
