"""An array's accesses as terms, and groups of them that one question can cover."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.arrays import Array, is_block_atomic
from rutile.compiler.safety.evaluation import ROOM
from rutile.compiler.safety.execution import Execution, Site
from rutile.compiler.safety.rounds import Point
from rutile.compiler.safety.terms import Is, Varies, atom_of, number

_MAX_COMPARED = 32
_NEAR = 4096
"""Bytes. A choice of offsets within this is taken to be any of them."""


class Touch(NamedTuple):
    """An access in one round of the loops around it."""

    access: Access
    site: Site
    offset: Polynomial
    size: Polynomial
    phases: tuple[Polynomial, ...]
    others: tuple[Value, ...] = ()
    """The other instructions that it stands for."""


class Group(NamedTuple):
    members: list[Touch]
    summary: Touch
    """It can do whatever a member can."""


def touches(execution: Execution, array: Array) -> list[Touch]:
    by_instruction: dict[int, list[Access]] = {}
    for access in array.accesses:
        by_instruction.setdefault(access.instruction, []).append(access)
    return [
        _touch(execution, array, access, site)
        for site in execution.sites(access.instruction for access in array.accesses)
        if site.point.is_possible
        for access in by_instruction[site.instruction]
    ]


def _touch(execution: Execution, array: Array, access: Access, site: Site) -> Touch:
    offset = execution.values.offset(site.round, access, array.root)
    if access.size is not None:
        size = number(access.size)
    elif access.instruction.callee_name.startswith(("llvm.mem", "memcmp", "bcmp")):
        size = execution.values.read(site.round, access.instruction, access.instruction.arguments[2])
    else:
        size = number(ROOM)
    return Touch(access, site, offset, size, execution.phases(site.round, site.instruction))


def groups(execution: Execution, array: Array) -> list[Group]:
    """Accesses that differ by little more than constants, as those of unrolled code do, go together."""
    found, terms = touches(execution, array), execution.terms
    for first, second in itertools.combinations([each for each in found if each.access.writes][:_MAX_COMPARED], 2):
        execution.launch.note_writes(first.offset, second.offset)
    alike: dict[Hashable, list[tuple[Touch, Polynomial]]] = {}
    for touch in found:
        if not any(_covers(other, touch) for other in found):
            nodes = {monomial: terms.nodes[atom_of(Polynomial.of(*monomial))] for monomial in touch.offset}
            near = Polynomial(
                (m, c)
                for m, c in touch.offset.items()
                if not m or (nodes[m].kind == Is.CHOICE and abs(c) * (nodes[m].high - nodes[m].low) < _NEAR)
            )
            access, values = touch.access, (touch.offset - near, touch.size, *touch.phases)
            kind = (access.writes, access.atomic, is_block_atomic(access), touch.site.round.counters)
            alike.setdefault((*kind, *(frozenset(value.items()) for value in values)), []).append((touch, near))
    return [Group([touch for touch, _ in members], _summary(execution, members)) for members in alike.values()]


def _summary(execution: Execution, members: list[tuple[Touch, Polynomial]]) -> Touch:
    terms, (first, near) = execution.terms, members[0]
    if len(members) == 1:
        return first
    unit = math.gcd(*(coefficient for _, part in members for coefficient in part.values())) or 1
    spans = sorted({(low // unit, high // unit) for low, high in (terms.range(part) for _, part in members)})
    atom = terms.fresh(Is.MEMBER, spans[0][0], max(high for _, high in spans), Varies.THREAD)
    terms.nodes[atom].holds = (terms.any(terms.within(Polynomial.of(atom), *span) for span in spans),)
    points = [touch.site.point for touch, _ in members]
    point = Point(*(frozenset.intersection(*tests) for tests in zip(*points, strict=True)))
    others = tuple(touch.site.instruction for touch, _ in members[1:])
    offset = first.offset - near + Polynomial.of(atom, times=unit)
    return first._replace(offset=offset, site=first.site._replace(point=point), others=others)


def _covers(other: Touch, touch: Touch) -> bool:
    """Whether any conflict of a read is also one of a write: the read is the first half of `y[i] += 1`."""
    return (
        other.access.writes
        and not touch.access.writes
        and not other.access.atomic
        and (other.offset, other.size, other.phases) == (touch.offset, touch.size, touch.phases)
        and other.site.round is touch.site.round
        and other.site.instruction.block == touch.site.instruction.block
    )
