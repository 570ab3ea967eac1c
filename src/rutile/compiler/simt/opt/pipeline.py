"""The passes that make a SIMT kernel fast on a GPU, in order. None changes a result or a panic."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from rutile import settings
from rutile.bundle.model import Groups, Kernel
from rutile.bundle.rules import Expression
from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.liveness import most_live_words
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.simt.opt.batch_loads import batch_loads
from rutile.compiler.simt.opt.canonicalize_loops import canonicalize_loops, finish_loops
from rutile.compiler.simt.opt.launch_checks import move_checks_to_launch
from rutile.compiler.simt.opt.launch_ranges import use_launch_ranges
from rutile.compiler.simt.opt.loop_versioning import version_loops
from rutile.compiler.simt.opt.merge_checks import merge_checks
from rutile.compiler.simt.opt.narrow_indices import narrow_indices, size_bounds
from rutile.compiler.simt.opt.promote_arrays import promote_arrays
from rutile.compiler.simt.opt.reuse_loads import reuse_loads
from rutile.compiler.simt.opt.select_elements import select_elements
from rutile.compiler.simt.opt.share_addresses import share_addresses
from rutile.compiler.simt.opt.share_guards import share_guards
from rutile.compiler.simt.opt.square_loops import square_loops
from rutile.compiler.simt.opt.trim_fills import trim_fills
from rutile.compiler.simt.opt.unroll_loops import keep_nests, unroll_loops
from rutile.compiler.simt.opt.vectorize import recognize_global_index, vectorize
from rutile.compiler.simt.opt.widen_copies import widen_copies

_MODEST_INSTRUCTIONS, _MODEST_BYTES = 500, 64
"""A kernel that is written with no more instructions and local arrays has no use for more than 64 registers."""
_MOST_REGISTERS, _SURELY_FIT = 64, 40
"""What each thread of the largest block can have, and the live words for which ptxas needs no more than that."""
_MANY_LOADS = 6
"""From so many in an iteration, ptxas makes some wait for others in order to keep to 32 registers."""


class Optimised(NamedTuple):
    """An optimised module, what a launch must meet to run it, and its groups of elements if it was vectorised."""

    module: Module
    conditions: tuple[Expression, ...]
    groups: Groups | None


def optimise(module: Module, kernel: Kernel, is_aligned: bool, without: Collection[str]) -> Optimised:
    """Runs the passes that are not named in `without`. Only the aligned variant may ask anything of a launch."""
    conditions: list[Expression] = []
    size_limits: list[Expression] = []
    groups, has_grown, (size, array_bytes) = None, False, _sizes(module)

    def runs(name: str) -> bool:
        return settings.OPTIMISATION_ALIASES[name] not in without

    def bounds_for_merging(flow: ControlFlow) -> ConstantBounds:
        if not narrows:
            return ConstantBounds(flow, kernel.launch.block, {})
        bounds, needs = size_bounds(module, kernel, flow)
        conditions.extend(needs)
        return bounds

    _promise_values(module)
    if runs("canonicalize_loops"):
        canonicalize_loops(module)
    if runs("unroll_loops"):
        square_loops(module.get(intrinsics.KERNEL), kernel.launch.block)
    if is_aligned:
        intrinsics.assume_flat(module)
        _promise_alignment(module, kernel)
        if runs("vectorize"):  # First, so that the checks on a signed index can move to the launch.
            conditions += recognize_global_index(module, kernel)
        if runs("launch_checks"):
            conditions += move_checks_to_launch(module, kernel)
        if runs("vectorize"):
            module, groups = vectorize(module, kernel)
    # Not sooner, since one condition serves all of a loop's rounds.
    if runs("unroll_loops") and unroll_loops(module, kernel.launch.block):
        has_grown = True
        if is_aligned and runs("launch_checks"):
            conditions += move_checks_to_launch(module, kernel)
    narrows = runs("narrow_indices") and is_aligned and not groups  # Groups wait only for memory, and may be very many.
    if runs("promote_arrays"):
        trim_fills(module)
    if runs("loop_versioning"):
        has_grown |= version_loops(module)
    if runs("reuse_loads"):  # Before narrowing, while an address is still a polynomial.
        reuse_loads(module, kernel)
    if runs("merge_checks"):  # Before narrowing, since an index whose check is implied needs only its low half.
        share_guards(module, bounds_for_merging)
        merge_checks(module, bounds_for_merging)
    if narrows:
        if runs("launch_checks"):
            conditions += use_launch_ranges(module, kernel)
        conditions += share_addresses(module, kernel)
        size_limits = narrow_indices(module, kernel)
    batches = batch_loads(module, kernel, lengths_fit=bool(size_limits)) if runs("batch_loads") else []
    if runs("canonicalize_loops"):
        finish_loops(module)
    if runs("promote_arrays"):  # Late, since it moves the test of each loop to its end.
        select_elements(module := promote_arrays(module))
    if runs("unroll_loops"):
        keep_nests(module)
    if size <= _MODEST_INSTRUCTIONS:
        _limit_registers(module, kernel, has_grown or bool(batches), any(batches), array_bytes)
    if runs("widen_copies"):  # Last, since no pass sees into its routines.
        widen_copies(module)
    return Optimised(module, tuple({repr(test): test for test in conditions + size_limits}.values()), groups)


def _promise_values(module: Module) -> None:
    """Tells LLVM that no address among the parameters is poison. One that it froze would no longer count as global."""
    function = module.get(intrinsics.KERNEL)
    for position, parameter in enumerate(function.parameters, 1):
        if parameter.type.is_pointer:
            function.add_attribute("noundef", 0, position)


def _promise_alignment(module: Module, kernel: Kernel) -> None:
    """Tells LLVM and the passes where the aligned variant's arrays start."""
    function, slots = module.get(intrinsics.KERNEL), kernel.slots()
    for parameter in kernel.parameters:
        if parameter.kind not in ("value", "pointer"):
            alignment = math.lcm(parameter.layout.align, ALIGNMENT)
            function.add_attribute("align", alignment, slots.index(parameter.offset) + 1)


def _limit_registers(module: Module, kernel: Kernel, has_grown: bool, walks_rows: bool, array_bytes: int) -> None:
    """Keeps a kernel whose loops have grown from taking more registers than the largest block can have.

    Told only the block's size, ptxas would spill so that two such blocks fit. Given a limit, it uses more registers
    than it would have, which keeps an iteration's loads in flight. So any loop with many loads gets one too. Threads
    that share a row, or go down neighbouring columns, gain more from more warps. They get no limit if they are far
    from it.
    """
    rules, function = kernel.launch, module.get(intrinsics.KERNEL)
    if rules.block or rules.min_blocks or rules.max_threads < intrinsics.MAX_BLOCK[0]:
        return
    loads_much = walks_rows or _has_loop_with_many_loads(function)
    wants_more = loads_much and not intrinsics.uses(module, intrinsics.Effect.COLLECTIVE)
    if not (wants_more or has_grown):
        return
    surely_fits = most_live_words(module, function) <= _SURELY_FIT
    if (surely_fits and wants_more) or (not surely_fits and array_bytes <= _MODEST_BYTES):
        function.add_attribute("nvvm.maxnreg", str(_MOST_REGISTERS))


def _has_loop_with_many_loads(function: Value) -> bool:
    for body in ControlFlow(function).bodies.values():
        loads = (each for block in body for each in block.instructions() if each.op == Op.LOAD)
        if sum(not memory.roots(each.operand(0)).isdisjoint(function.parameters) for each in loads) >= _MANY_LOADS:
            return True
    return False


def _sizes(module: Module) -> tuple[int, int]:
    """Gives the number of instructions, and the bytes of the local variables that are in memory."""
    instructions = list(module.instructions())
    slots = (each.allocated_type for each in instructions if each.op == Op.ALLOCA)
    return len(instructions), sum(map(module.size_of, slots))
