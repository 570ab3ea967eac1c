"""Proves what the own-element rule leaves, with two symbolic threads and a solver.

A failed attempt is repeated with another `Approach`: with the loops unrolled that it could not follow, with the atomic
loads settled that decide whether a barrier is reached, and for blocks of whole warps.
"""

from __future__ import annotations

from typing import NamedTuple

from rutile.bundle.rules import WARP, Condition
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.llvm.values import Block
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.algebra.terms import BITWISE, NodeKind, Varies
from rutile.compiler.safety.checks.borrows import refuse_stale_borrows
from rutile.compiler.safety.checks.divergence import Divergence, first_divergence, tests_of
from rutile.compiler.safety.checks.owned_slices import first_conflict_of_slices
from rutile.compiler.safety.checks.races import Conflict, first_conflict
from rutile.compiler.safety.checks.written_first import is_written_first
from rutile.compiler.safety.reports import messages
from rutile.compiler.safety.smt.solver import Solver
from rutile.compiler.safety.symbolic.execution import Approach, Execution
from rutile.compiler.safety.symbolic.preconditions import assume_contract
from rutile.compiler.safety.symbolic.uniformity import sources
from rutile.compiler.safety.syntactic.arrays import Array, can_settle, with_plain_loads
from rutile.compiler.safety.syntactic.launch_classes import LaunchAssumptions


class Outcome(NamedTuple):
    """What the proof asks of the launcher, and what it found out on the way."""

    conditions: list[Condition]
    written_first: set[str]
    """The symbols of the shared arrays that need no zeros."""


def examine(facts: KernelFacts, assumptions: LaunchAssumptions, arrays: list[Array], unproven: list[Array]) -> Outcome:
    """Proves the barriers and the `unproven` arrays, or raises a diagnostic. The kernel's loops must be canonical."""
    solver, approach = Solver(), Approach(assumptions)
    cause: tuple[Execution, Divergence] | None = None
    """The barrier for whose sake the approach asks more of the arrays. It is the reason if one of them then fails."""
    while True:
        settled = with_plain_loads(facts, arrays, approach.settled)
        execution = Execution(facts, approach, {array.root for array in (*arrays, *settled)})
        assume_contract(execution)
        adopted: list[Assumption] = []
        fault = _first_fault(execution, solver, [*unproven, *settled], adopted)
        if fault is None:
            break
        following = _next_approach(execution, approach, arrays, fault)
        if following is None:
            if (
                isinstance(fault, Conflict)
                and cause
                and (any(fault.array is each for each in settled) or not approach.orders_grid)
            ):
                execution, fault = cause
            if isinstance(fault, Divergence):
                raise messages.divergence(execution, solver, fault)
            raise messages.race(execution, Solver(), fault)  # The proof may have used up its own solver's steps.
        if isinstance(fault, Divergence) and following[2:] != approach[2:]:
            cause = execution, fault
        approach = following
    assumptions = approach.assumptions
    for array in unproven:
        refuse_stale_borrows(execution, solver, array, adopted)
    written_first = {
        array.storage.symbol
        for array in arrays
        if array.storage and array.storage.is_fresh and array.storage.takes_any_bits and not array.slices
        if is_written_first(execution, solver, array, adopted)
    }
    return Outcome([*assumptions.conditions, *(assumption.condition for assumption in adopted)], written_first)


def _next_approach(
    execution: Execution, approach: Approach, arrays: list[Array], fault: Divergence | Conflict
) -> Approach | None:
    """Chooses how to try again after a failure, if there is a way left that might get past it."""
    assumptions = approach.assumptions
    if more := _unfollowed_loops(execution, fault) - approach.unrolled:
        return approach._replace(unrolled=approach.unrolled | more)
    if isinstance(fault, Divergence):
        unknown = (node for node in sources(execution, sorted(tests_of(fault.step))) if node.kind == NodeKind.UNKNOWN)
        loads = {
            node.detail[1] for node in unknown if node.detail and can_settle(execution.facts, arrays, node.detail[1])
        }
        if loads - approach.settled:
            return approach._replace(settled=approach.settled | loads)
        if fault.group == Varies.LAUNCH:
            return approach._replace(orders_grid=False)
    if assumptions.uses_warps and assumptions.max_threads >= WARP:
        if not (assumptions.block or assumptions.has_whole_warps):
            return approach._replace(assumptions=assumptions._replace(has_whole_warps=True), unrolled=frozenset())
    return None


def _first_fault(
    execution: Execution, solver: Solver, arrays: list[Array], adopted: list[Assumption]
) -> Divergence | Conflict | None:
    """Finds a barrier or a pair of accesses that cannot be proven safe. Barriers come first, as races rest on them."""
    if divergence := first_divergence(execution, solver, adopted):
        return divergence
    for array in arrays:
        search = first_conflict_of_slices if array.slices else first_conflict
        if conflict := search(execution, solver, array, adopted):
            return conflict
    return None


def _unfollowed_loops(execution: Execution, fault: Divergence | Conflict) -> set[Block]:
    """Gives the headers of the loops whose variables a failed proof depends on, and that unrolling may make known."""
    if isinstance(fault, Divergence):
        starts = [*tests_of(fault.step)]
    else:
        starts = [test for each in fault.accesses for test in each.site.point.route]
        values = (value for each in fault.accesses for value in (each.offset, each.size, *each.phases))
        starts += [atom for value in values for atom in value.atoms]
        starts += [test for each in fault.accesses for test in each.site.point.known]
    nodes = (execution.terms.nodes[each] for each in execution.terms.below(starts))
    counters = {c for node in nodes if node.kind in (NodeKind.CARRIED, NodeKind.TABLE, *BITWISE) for c in node.loops}
    return {loop.header for counter in counters if (loop := execution.counted[counter].loop)}
