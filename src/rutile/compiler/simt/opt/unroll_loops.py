"""Unrolls the loops whose trip count is a constant, or surely very small, about as readily as nvcc does.

That folds constant tables and shifts, and gives the later passes each index as it really is.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import unextended, variables
from rutile.compiler.llvm import api, control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Value, constant
from rutile.compiler.simt.opt.promote_arrays import deciding_loops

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
    _keep_outer_loops(flow)
    with api.changed_option("unroll-threshold-aggressive", _MOST_COST, _USUAL_COST):
        module.run(f"function({_UNROLL},{_TIDY},{_UNROLL},{_TIDY})")  # An outer loop may give an inner one its bounds.
    return len(ControlFlow(function).bodies) != len(flow.bodies)


def _keep_outer_loops(flow: ControlFlow) -> None:
    """Forbids unrolling a loop around one whose end is loaded, as that over a particle's neighbouring cells is.

    The copies would only fill the instruction cache and the registers. A local array may need them, though.
    """
    addresses = [each for block in flow.order for each in block.instructions() if each.op == Op.GEP]
    local = [each for each in addresses if any(root.op == Op.ALLOCA for root in memory.roots(each))]
    needed = {header for each in local for header in deciding_loops(flow, [each])}
    for header, body in flow.bodies.items():
        ends = (end for each in flow.bodies if each != header and each in body for end in _ends(flow, each))
        if header not in needed and any(end.op == Op.LOAD and end.block in body for end in ends):
            _keep(flow.latches(header))


def keep_nests(module: Module) -> None:
    """Forbids unrolling the loops that still hold others. LLVM would, though no loads could then start any sooner."""
    flow = ControlFlow(module.get(intrinsics.KERNEL))
    for header in (each for each in flow.bodies if not flow.is_innermost(each)):
        _keep(flow.latches(header))


def _keep(latches: list[Block]) -> None:
    if not any(each.terminator.has_metadata("llvm.loop") for each in latches):  # `#[unroll(n)]` has the last word.
        control.ask_to_unroll(latches, 1)


def _ends(flow: ControlFlow, header: Block) -> Iterator[Value]:
    """Yields what a loop's own test compares its counter with, or the two ends whose difference that is."""
    edges = [(header, way) for way in flow.successors[header]] + [(latch, header) for latch in flow.latches(header)]
    for guard in (each for edge in edges for each in flow.edge_guards(*edge) if not each.is_check):
        end = unextended(guard.right)
        yield from map(unextended, end.operands) if end.op == Op.SUB else [end]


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
