"""Puts similar accesses into groups, each with one access that can do whatever a member can.

Unrolled code makes many accesses that differ only in constants. Those to the planes of a structure of arrays, `y[i]`,
`y[n + i]`, `y[2 * n + i]` and so on, are all `y[member * n + i]`. So one query covers all their pairs. Finding that
form is known as anti-unification.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable

from rutile.compiler.analysis.symbols import Monomial, Polynomial
from rutile.compiler.safety.algebra.terms import NodeKind, Terms, Varies, atom_of, number
from rutile.compiler.safety.symbolic.accesses import SymbolicAccess, symbolic_accesses
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.symbolic.iterations import Point
from rutile.compiler.safety.syntactic.arrays import Array, is_block_atomic

_MAX_COMPARED = 32
_NEAR = 4096
"""Bytes. A choice of offsets within this is taken to be any of them."""
_FEW = 3
"""So few groups are not worth joining into one."""
_REBUILT = (NodeKind.WRAPPED, NodeKind.NAMED, NodeKind.QUOTIENT, NodeKind.REMAINDER)


class Group:
    """Similar accesses. Their summary and the smaller groups are built when they are asked for."""

    def __init__(self, members: list[SymbolicAccess], generalise: Callable[[list[Polynomial]], Polynomial]) -> None:
        self.members, self._generalise = members, generalise

    @functools.cached_property
    def summary(self) -> SymbolicAccess:
        """Gives one access that can do whatever a member can."""
        first, *others = self.members
        if not others:
            return first
        points = [member.site.point for member in self.members]
        point = Point(*(frozenset.intersection(*tests) for tests in zip(*points, strict=True)))
        return first._replace(
            offset=self._generalise([member.offset for member in self.members]),
            site=first.site._replace(point=point),
            others=tuple(member.site.instruction for member in others),
        )

    @functools.cached_property
    def parts(self) -> list[Group]:
        """Divides the group into as many parts as each has members, about. One access is its own only part."""
        if len(self.members) == 1:
            return [self]
        size = math.isqrt(len(self.members)) if len(self.members) > _FEW**2 else 1
        return [Group(self.members[at : at + size], self._generalise) for at in range(0, len(self.members), size)]


def groups(execution: Execution, array: Array) -> list[Group]:
    """Groups an array's accesses. A read is left out if a write stands for it, as in `y[i] += 1`."""
    found, terms, shapes = symbolic_accesses(execution, array), execution.terms, _Shapes(execution)
    for first, second in itertools.combinations([each for each in found if each.access.writes][:_MAX_COMPARED], 2):
        execution.launch.note_writes(first.offset, second.offset)
    written = {_place(each) for each in found if each.access.writes and not each.access.atomic}
    found = [each for each in found if each.access.writes or _place(each) not in written]
    result, rest = [], set[int]()
    for family in _alike(found, shapes.of):
        if len(_alike(family, lambda offset: _key(_split_near(terms, offset)[0]))) > _FEW:
            result.append(Group(family, shapes.generalise))
        else:
            rest.update(map(id, family))
    neighbours = _alike(
        (each for each in found if id(each) in rest), lambda offset: _key(_split_near(terms, offset)[0])
    )
    return [*(Group(members, functools.partial(_any_near, terms)) for members in neighbours), *result]


def _key(value: Polynomial) -> Hashable:
    return frozenset(value.items())


def _place(each: SymbolicAccess) -> Hashable:
    """Gives what two accesses share if any conflict of one is at the same bytes and time as one of the other."""
    return (*map(_key, (each.offset, each.size, *each.phases)), each.site.iteration, each.site.instruction.block)


def _alike(accesses: Iterable[SymbolicAccess], form: Callable[[Polynomial], Hashable]) -> list[list[SymbolicAccess]]:
    """Gathers the accesses whose offsets have the same form, and that differ in nothing else but their guards."""
    found: dict[Hashable, list[SymbolicAccess]] = {}
    for each in accesses:
        kind = (each.access.writes, each.access.atomic, is_block_atomic(each.access), each.site.iteration.counters)
        found.setdefault((*kind, form(each.offset), *map(_key, (each.size, *each.phases))), []).append(each)
    return list(found.values())


def _split_near(terms: Terms, offset: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Splits an offset into its main part, and its constant with any choices between close values."""
    nodes = {monomial: terms.nodes[atom_of(Polynomial.of(*monomial))] for monomial in offset}
    near = Polynomial(
        (m, c)
        for m, c in offset.items()
        if not m or (nodes[m].kind == NodeKind.CHOICE and abs(c) * (nodes[m].high - nodes[m].low) < _NEAR)
    )
    return offset - near, near


def _any_near(terms: Terms, offsets: list[Polynomial]) -> Polynomial:
    """Gives an offset that can be any of some with the same main part."""
    parts = [_split_near(terms, offset)[1] for offset in offsets]
    unit = math.gcd(*(coefficient for part in parts for coefficient in part.values())) or 1
    member = _member(terms, [(low // unit, high // unit) for low, high in map(terms.range, parts)])
    return offsets[0] - parts[0] + member * number(unit)


def _member(terms: Terms, spans: list[tuple[int, int]]) -> Polynomial:
    """Makes an atom that can be any number in some intervals."""
    runs: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if runs and low <= runs[-1][1] + 1:
            runs[-1] = runs[-1][0], max(runs[-1][1], high)
        else:
            runs.append((low, high))
    member = Polynomial.of(atom := terms.fresh(NodeKind.MEMBER, runs[0][0], runs[-1][1], Varies.THREAD))
    terms.nodes[atom].holds = (terms.any(terms.within(member, *run) for run in runs),)
    return member


class _Shapes:
    """Numbers terms by their shape, which leaves out constants and the coefficients of what all threads agree on."""

    def __init__(self, execution: Execution) -> None:
        self.terms, self.integers = execution.terms, execution.integers
        self._numbers: dict[Hashable, int] = {}
        self._atoms: dict[int, int] = {}

    def of(self, value: Polynomial) -> Hashable:
        return tuple(shape for shape, _, _ in self._terms(value))

    def _terms(self, value: Polynomial) -> list[tuple[tuple[int, ...], Monomial, int]]:
        """Lists the shape, the atoms and the coefficient of each term but the constant, in the order of the shapes."""
        found = []
        for monomial, coefficient in value.items():
            if monomial:
                atoms = tuple(sorted(monomial, key=self._of_atom))
                is_uniform = all(self.terms.nodes[atom].varies == Varies.LAUNCH for atom in atoms)
                found.append(((0 if is_uniform else coefficient, *map(self._of_atom, atoms)), atoms, coefficient))
        return sorted(found)

    def _of_atom(self, atom: int) -> int:
        if atom not in self._atoms:
            node = self.terms.nodes[atom]
            shape: Hashable = atom
            if node.kind in _REBUILT:
                ends = (node.low, node.high) if node.kind == NodeKind.WRAPPED else None
                shape = (node.kind, ends, self.of(node.parts[0]), *map(_key, node.parts[1:]))
            self._atoms[atom] = self._numbers.setdefault(shape, len(self._numbers))
        return self._atoms[atom]

    def generalise(self, values: list[Polynomial]) -> Polynomial:
        """Gives a polynomial that can equal any of some with the same shape."""
        terms, members = self.terms, dict[tuple[int, ...], Polynomial]()

        def numbers(column: list[int]) -> Polynomial:
            """Columns that move in step share their atom."""
            least = min(column)
            if not (unit := math.gcd(*(each - least for each in column))):
                return number(least)
            first = least // unit if least > 0 else 0
            if (steps := tuple((each - least) // unit + first for each in column)) not in members:
                members[steps] = _member(terms, [(step, step) for step in steps])
            return members[steps] * number(unit) + number(least - first * unit)

        def atoms(column: tuple[int, ...]) -> Polynomial:
            if len(set(column)) == 1:
                return Polynomial.of(column[0])
            node, part = terms.nodes[column[0]], sums([terms.nodes[atom].parts[0] for atom in column])
            if node.kind == NodeKind.WRAPPED:
                return self.integers.read(part, (node.high - node.low).bit_length(), node.low < 0)
            if node.kind == NodeKind.NAMED:
                return terms.named(part)
            return (terms.quotient if node.kind == NodeKind.QUOTIENT else terms.remainder)(part, node.parts[1])

        def sums(column: list[Polynomial]) -> Polynomial:
            total = numbers([value.get((), 0) for value in column])
            for alike in zip(*map(self._terms, column), strict=True):
                factors = map(atoms, zip(*(monomial for _, monomial, _ in alike), strict=True))
                total += math.prod(factors, start=numbers([coefficient for _, _, coefficient in alike]))
            return total

        return sums(values)
