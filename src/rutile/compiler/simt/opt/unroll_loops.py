"""Unrolls the loops whose trip count is a constant, about as readily as nvcc does.

That folds constant tables and shifts, and gives the later passes each index as it really is.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import api, control
from rutile.compiler.llvm.module import Module

_MOST_COST, _USUAL_COST = 1000, 300
"""The limit for the size of an unrolled loop, roughly in instructions, and LLVM's own limit."""
_UNROLL = "loop-unroll<O3;no-upperbound;no-runtime;no-partial;no-peeling>"
_TIDY = "sroa<modify-cfg>,instsimplify,early-cse<memssa>,simplifycfg,adce"
"""It leaves out `instcombine`, since narrowing needs each index whole."""


def unroll_loops(module: Module) -> bool:
    """Tells whether any loop was unrolled."""
    function = module.get(intrinsics.KERNEL)
    flow = ControlFlow(function)
    if not flow.bodies or any(map(control.has_unroll_factor, flow.order)):
        return False  # LLVM would also follow `#[unroll(n)]` now, which would hide that loop from the later passes.
    with api.changed_option("unroll-threshold-aggressive", _MOST_COST, _USUAL_COST):
        module.run(f"function({_UNROLL},{_TIDY},{_UNROLL},{_TIDY})")  # An outer loop may give an inner one its bounds.
    return len(ControlFlow(function).bodies) != len(flow.bodies)
