"""Unrolls the loops whose trip count is a constant, or surely very small, about as readily as nvcc does.

That folds constant tables and shifts, and gives the later passes each index as it really is.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import variables
from rutile.compiler.llvm import api, control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, constant

_MOST_COST, _USUAL_COST = 1000, 300
"""The limit for the size of an unrolled loop, roughly in instructions, and LLVM's own limit."""
_FEW_ITERATIONS = 7
"""The most for which LLVM unrolls a loop that may end sooner."""
_UNROLL = "loop-unroll<O3;upperbound;no-runtime;no-partial;no-peeling>"
_TIDY = "sroa<modify-cfg>,instsimplify,early-cse<memssa>,simplifycfg,adce"
"""It leaves out `instcombine`, since narrowing needs each index whole."""


def unroll_loops(module: Module, block: tuple[int, ...] | None) -> bool:
    """Tells whether any loop was unrolled."""
    function = module.get(intrinsics.KERNEL)
    flow = ControlFlow(function)
    if not flow.bodies or any(map(control.has_unroll_factor, flow.order)):
        return False  # LLVM would also follow `#[unroll(n)]` now, which would hide that loop from the later passes.
    _state_small_counts(flow, block)
    with api.changed_option("unroll-threshold-aggressive", _MOST_COST, _USUAL_COST):
        module.run(f"function({_UNROLL},{_TIDY},{_UNROLL},{_TIDY})")  # An outer loop may give an inner one its bounds.
    return len(ControlFlow(function).bodies) != len(flow.bodies)


def _state_small_counts(flow: ControlFlow, block: tuple[int, ...] | None) -> None:
    """Shows LLVM how few iterations a loop such as `(thread..300).step_by(256)` can have."""
    carried = (each for header, body in flow.bodies.items() for each in variables(header, body).items())
    counts = [(phi, each.first) for phi, each in carried if each.counts_down and each.first.kind == Kind.INSTRUCTION]
    if not counts:
        return
    bounds = ConstantBounds(flow, block, {})
    for phi, first, most in [(phi, first, bounds.most(first)) for phi, first in counts]:
        if most <= _FEW_ITERATIONS:
            position, bits = phi.operands.index(first), first.type.bits
            builder = Builder(phi.incoming[position][1].terminator)
            phi.set_operand(
                position, builder.call_named(f"llvm.umin.i{bits}", first.type, [first, constant(bits, most)])
            )
