"""Chooses the slices that stand for their accesses, and proves an array free of races with them.

In `y[i * n..][..n].sort_unstable()`, three slices are handed on: `y`, its tail, and the row. The search starts with the
outermost, and replaces each that conflicts with what is inside it. The row is the first that no other thread touches,
so nothing that the sort does is looked at.
"""

from __future__ import annotations

from rutile.compiler.analysis import memory
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.checks.races import Conflict, first_conflict
from rutile.compiler.safety.smt.solver import Solver
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.syntactic import slices
from rutile.compiler.safety.syntactic.arrays import Array


def first_conflict_of_slices(
    execution: Execution, solver: Solver, array: Array, adopted: list[Assumption]
) -> Conflict | None:
    """Finds a conflict that no choice of slices gets past, or gives None if the array is provably free of races."""
    whole, tried = {each.access.address: each.access for each in array.slices}, set[Value]()
    while True:
        outer = memory.derived(array.root, whole)
        visible = [access for address, access in whole.items() if address in outer]
        alone = next((access for access in visible if access.address not in tried), None)
        outside = outer - whole.keys()
        accesses = [alone] if alone else visible + [a for a in array.accesses if a.address in outside]
        assumed = list(adopted)
        conflict = first_conflict(execution, solver, array._replace(accesses=accesses), assumed)
        if alone:
            tried.add(alone.address)
        elif conflict is None:
            adopted[:] = assumed
            return None
        if conflict:
            involved = sorted(
                (each.access for each in conflict.accesses if each.access in visible), key=lambda a: a.writes
            )
            opened = (
                a.address for a in involved if not slices.losses(execution.facts, a.address, whole.keys() - {a.address})
            )
            if (address := next(opened, None)) is None:
                return conflict
            del whole[address]
