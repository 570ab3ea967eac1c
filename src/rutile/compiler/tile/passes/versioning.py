"""Gives loads and stores that move one element at a time a second form, without masks, for whole tiles.

Such an access is to rows that are not aligned. Each element then has a mask and a padding value of its own, which take
more instructions than the access itself, though only the tiles at a tensor's edge need them.
"""

from __future__ import annotations

from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.operations import Load, Scatter, Store
from rutile.compiler.tile.passes.plan import Plan

_FEWEST_ELEMENTS = 16
"""For fewer elements in a thread, the branch would cost about as much as the masks."""


def version_accesses(plan: Plan) -> None:
    for access in plan.program.operations:
        if not isinstance(access, Load | Store) or isinstance(access, Scatter) or access.window.ranges:
            continue
        window, elements = access.window, len(layouts.registers(access.assigned_layout, access.type.size))
        is_unaligned = plan.alignment.unit_axis(window) is not None and plan.alignment.vector(window) == 1
        access.is_versioned = is_unaligned and elements >= _FEWEST_ELEMENTS
