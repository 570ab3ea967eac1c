"""Gives an array's accesses as terms."""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.algebra.terms import NodeKind, Varies, number
from rutile.compiler.safety.symbolic.evaluation import ROOM
from rutile.compiler.safety.symbolic.execution import Execution, Site
from rutile.compiler.safety.syntactic import slices
from rutile.compiler.safety.syntactic.arrays import Array


class SymbolicAccess(NamedTuple):
    """An access in one iteration of the loops around it."""

    access: Access
    site: Site
    offset: Polynomial
    size: Polynomial
    phases: tuple[Polynomial, ...]
    others: tuple[Value, ...] = ()
    """The other instructions that it stands for."""


def symbolic_accesses(execution: Execution, array: Array) -> list[SymbolicAccess]:
    """Lists the accesses to an array that a thread may make, in program order."""
    by_instruction: dict[int, list[Access]] = {}
    for access in array.accesses:
        by_instruction.setdefault(access.instruction, []).append(access)
    return [
        _evaluate(execution, array, access, site)
        for site in execution.sites(access.instruction for access in array.accesses)
        if site.point.is_possible
        for access in by_instruction[site.instruction]
    ]


def _evaluate(execution: Execution, array: Array, access: Access, site: Site) -> SymbolicAccess:
    """Evaluates an access at one site."""
    offset = execution.values.offset(site.iteration, access, array.root)
    execution.integers.offer_under(offset, site.point.route | site.point.known)
    phases = execution.phases(site.iteration, site.instruction)
    if any(each.lasts and each.access == access for each in array.slices):
        phases = tuple(_or_later(execution, phase) for phase in phases)
    if access.size is not None:
        size = number(access.size)
    elif slices.is_mark(access):  # No slice is so long that its size wraps.
        count = access.instruction.arguments[2]
        size = execution.terms.product(*(execution.values.read(site.iteration, count, part) for part in count.operands))
    elif access.instruction.callee_name.startswith(("llvm.mem", "memcmp", "bcmp")):
        size = execution.values.read(site.iteration, access.instruction, access.instruction.arguments[2])
    else:
        size = number(ROOM)
    return SymbolicAccess(access, site, offset, size, phases)


def _or_later(execution: Execution, phase: Polynomial) -> Polynomial:
    """Makes an atom that can be any phase from this one on."""
    terms = execution.terms
    later = Polynomial.of(atom := terms.fresh(NodeKind.MEMBER, 0, 1 << 256, Varies.THREAD))
    terms.nodes[atom].holds = (terms.at_most(phase, later),)
    return later
