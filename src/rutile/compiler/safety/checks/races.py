"""Proves that no two threads touch one byte, one of them writing, without a barrier of both in between."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.launch import ANY_COST, Assumption, Cost
from rutile.compiler.safety.algebra.terms import BITWISE, NodeKind, Test, Varies, number
from rutile.compiler.safety.smt.formulas import all_of, implies
from rutile.compiler.safety.smt.precise import BitQuery, useful_queries
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver
from rutile.compiler.safety.symbolic.accesses import SymbolicAccess
from rutile.compiler.safety.symbolic.barrier_phases import BarrierPhase
from rutile.compiler.safety.symbolic.evaluation import ROOM
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.symbolic.summaries import Group, groups
from rutile.compiler.safety.syntactic.arrays import Array, may_conflict

_FEW = 3
"""So few pairs of accesses are not worth a query about their groups' summaries."""
_MANY_TESTS = 16
_DATA = (NodeKind.FUNCTION, NodeKind.LOAD, NodeKind.UNKNOWN)


class Conflict(NamedTuple):
    """Two accesses that could not be told apart."""

    array: Array
    accesses: tuple[SymbolicAccess, SymbolicAccess]
    answer: Answer


def first_conflict(execution: Execution, solver: Solver, array: Array, adopted: list[Assumption]) -> Conflict | None:
    """Finds two accesses to an array that may race, or gives None if there are provably none."""
    return _Search(execution, solver, array, adopted).among(groups(execution, array))


class _Search:
    """Asks about the summaries of groups, and then about ever smaller parts of those that it cannot tell apart."""

    def __init__(self, execution: Execution, solver: Solver, array: Array, adopted: list[Assumption]) -> None:
        self.execution, self.solver, self.array, self.adopted = execution, solver, array, adopted
        self._favourite = TwoThreadQuery
        """The kind of query that last succeeded, which is tried first."""

    def among(self, found: list[Group]) -> Conflict | None:
        return self._first(itertools.combinations_with_replacement(found, 2))

    def _first(self, pairs: Iterable[tuple[Group, Group]]) -> Conflict | None:
        return next(filter(None, itertools.starmap(self._between, pairs)), None)

    def _between(self, first: Group, second: Group) -> Conflict | None:
        sizes = len(first.members), len(second.members)
        if sizes == (1, 1):
            accesses = first.summary, second.summary
            answer = self._ask(accesses, ANY_COST)
            return None if answer == Answer.IMPOSSIBLE else Conflict(self.array, accesses, answer)
        pairs = math.comb(sizes[0] + 1, 2) if first is second else math.prod(sizes)
        if pairs > _FEW and self._ask((first.summary, second.summary), Cost.NO_WRAP) == Answer.IMPOSSIBLE:
            return None
        return self.among(first.parts) if first is second else self._first(itertools.product(first.parts, second.parts))

    def _ask(self, accesses: tuple[SymbolicAccess, SymbolicAccess], most: Cost) -> Answer:
        """Tries to refute that two accesses race: in few steps from the essential guards, and then from all of them."""
        execution = self.execution
        if not _may_meet(execution, self.array, *accesses):
            return Answer.IMPOSSIBLE
        full = [each.site.point.route | each.site.point.known for each in accesses]
        lean = _essential(execution, accesses, full)
        kinds = sorted(query_kinds(execution, accesses), key=lambda kind: kind is not self._favourite)
        attempts = [(kind, full, most) for kind in kinds]
        if lean != full or (len(kinds) > 1 and most != Cost.NO_WRAP):
            attempts[:0] = [(kind, lean, Cost.NO_WRAP) for kind in kinds]
        answers: dict[type[TwoThreadQuery], Answer] = {}
        for kind, tests, cost in attempts:
            if kind is BitQuery and answers.get(TwoThreadQuery) == Answer.POSSIBLE and not self._has_bitwise(accesses):
                continue  # Constant shifts are exact already, so vectors help only if the solver gave up on them.
            query = overlap_query(execution, self.array, accesses, tests, kind)
            answers[kind] = self.solver.refute(query, self.adopted, cost)
            if answers[kind] == Answer.IMPOSSIBLE:
                self._favourite = kind if len(kinds) > 1 else self._favourite
                return Answer.IMPOSSIBLE
        return Answer.UNKNOWN if Answer.UNKNOWN in answers.values() else Answer.POSSIBLE

    def _has_bitwise(self, accesses: tuple[SymbolicAccess, SymbolicAccess]) -> bool:
        terms = self.execution.terms
        return any(terms.nodes[each].kind in BITWISE for each in terms.below(_subjects(accesses)))


def place_atoms(accesses: tuple[SymbolicAccess, SymbolicAccess]) -> list[int]:
    """Lists the atoms that the offsets and the sizes of two accesses are made of."""
    return [atom for each in accesses for atom in sorted((each.offset + each.size).atoms)]


def _subjects(accesses: tuple[SymbolicAccess, SymbolicAccess]) -> list[int]:
    """Lists the atoms of two accesses' places, and the tests on the way to them."""
    atoms = place_atoms(accesses)
    return atoms + [test for each in accesses for test in sorted(each.site.point.route)]


def query_kinds(execution: Execution, accesses: tuple[SymbolicAccess, SymbolicAccess]) -> list[type[TwoThreadQuery]]:
    """Lists the kinds of query that are worth asking about two accesses, the cheapest first."""
    starts = place_atoms(accesses)
    nodes = (execution.terms.nodes[each] for each in execution.terms.below(starts))
    if any(node.kind == NodeKind.CARRIED and execution.may_unroll(node.detail[0]) for node in nodes):
        return [TwoThreadQuery]  # The next attempt will know that variable, or at least that it cannot.
    return useful_queries(execution.terms, _subjects(accesses), accesses[0].offset == accesses[1].offset)


def _may_meet(execution: Execution, array: Array, first: SymbolicAccess, second: SymbolicAccess) -> bool:
    """Tells whether two accesses may race, as far as intervals and phases show without the solver."""
    span = execution.terms.range
    if any(span(a.offset)[0] >= span(b.offset + b.size)[1] for a, b in ((first, second), (second, first))):
        return False
    sharers = Varies.BLOCK if array.storage else Varies.LAUNCH
    for barrier_phase, *phases in zip(execution.barrier_phases, first.phases, second.phases, strict=True):
        if barrier_phase.group <= sharers and _never_in_one_phase(execution, *phases):
            return False
    return may_conflict(array, first.access, second.access)


def _never_in_one_phase(execution: Execution, first: Polynomial, second: Polynomial) -> bool:
    """Tells whether two phases always differ, by their intervals or by the GCD test."""
    (low, high), (other_low, other_high) = map(execution.terms.range, (first, second))
    step = math.gcd(*(coefficient for phase in (first, second) for monomial, coefficient in phase.items() if monomial))
    return high < other_low or other_high < low or bool(step and (first.get((), 0) - second.get((), 0)) % step)


def _essential(
    execution: Execution, accesses: tuple[SymbolicAccess, SymbolicAccess], tests: list[frozenset[Test]]
) -> list[frozenset[Test]]:
    """Leaves out the tests that bring in more products or data, as the bounds checks of other arrays do.

    Where there are many tests, the same goes for other indices, since each access has the checks of all earlier ones.
    """
    terms = execution.terms
    kinds = (*_DATA, NodeKind.WRAPPED) if max(map(len, tests)) > _MANY_TESTS else _DATA

    def burdens(starts: list[int]) -> set[object]:
        below = terms.below(starts)
        products = (m for each in below for part in terms.nodes[each].parts for m in part if len(m) > 1)
        return {*products, *(each for each in below if terms.nodes[each].kind in kinds)}

    values = [value for each in accesses for value in (each.offset, each.size, *each.phases)]
    values += map(execution.launch.global_index, range(3))
    first_tests = sorted(tests[0] & tests[1], key=abs)[: _MANY_TESTS // 2] if kinds != _DATA else []
    needed = burdens([atom for value in values for atom in value.atoms]).union(*values)
    needed |= {each for each in terms.below(first_tests) if terms.nodes[each].kind == NodeKind.WRAPPED}
    return [frozenset(test for test in group if burdens([test]) <= needed) for group in tests]


def overlap_query(
    execution: Execution,
    array: Array,
    accesses: tuple[SymbolicAccess, SymbolicAccess],
    tests: list[frozenset[Test]],
    kind: type[TwoThreadQuery] = TwoThreadQuery,
) -> TwoThreadQuery:
    """Builds the query whether two threads can make these accesses to one byte, with no barrier between them."""
    first, second = accesses
    places = [place for each in accesses for place in (each.site.instruction, *each.others)]
    query = kind(execution, (first.site.iteration, second.site.iteration), bool(array.storage), places)
    require = query.formula.require
    # In whole elements, the solver need not reason about divisibility.
    unit = math.gcd(*(c for each in accesses for value in (each.offset, each.size) for c in value.values())) or 1
    offsets, sizes = (
        [Polynomial((m, c // unit) for m, c in value.items()) for value in values]
        for values in ((first.offset, second.offset), (first.size, second.size))
    )
    require(f"(< (- {query.value(sizes[0], 0)}) {query.compare(*offsets)} {query.value(sizes[1], 1)})")
    # A view's elements may lie before its first one.
    below = ROOM // unit if array.parameter in execution.values.real_views else 1
    for thread in THREADS:
        require(f"(< (- {below}) {query.value(offsets[thread], thread)} {ROOM // unit})")
        require(f"(< 0 {query.value(sizes[thread], thread)})")
        query.require_route(tests[thread], thread)
    require(query.differ())
    if first.access.atomic and second.access.atomic and first.size == second.size:
        require(f"(not {query.together(Varies.BLOCK)})")
    for barrier_phase, phases in zip(
        execution.barrier_phases, zip(first.phases, second.phases, strict=True), strict=True
    ):
        at_once = f"(= {query.value(phases[0], 0)} {query.value(phases[1], 1)})"
        require(
            implies(
                query.together(barrier_phase.group), all_of(at_once, *_order(query, barrier_phase, accesses, phases))
            )
        )
    return query


def _order(
    query: TwoThreadQuery,
    barrier_phase: BarrierPhase,
    accesses: tuple[SymbolicAccess, SymbolicAccess],
    phases: tuple[Polynomial, ...],
) -> Iterator[str]:
    """Relates the phases of two threads of a group, in loops whose iterations may differ in their barriers."""
    met = [{counter for atom in phase.atoms for counter in query.terms.nodes[atom].loops} for phase in phases]
    for counter in sorted(met[0] & met[1]):
        iteration = query.execution.counted[counter]
        if not iteration.loop or barrier_phase.is_fixed(iteration.loop):
            continue
        start, count = barrier_phase.start(iteration), Polynomial.of(iteration.counter)
        entered = [query.passes(iteration.start.route, thread) for thread in THREADS]
        meet = all_of(query.same_iterations(iteration.counters - {iteration.counter}), *entered)
        yield implies(all_of(meet, query.agree(count)), query.agree(start))
        for thread, site in enumerate(each.site for each in accesses):
            if iteration in site.iteration.outwards():
                after = min(
                    barrier_phase.fewest_after(each, iteration.loop)
                    for each in (site.instruction, *accesses[thread].others)
                )
                end = query.value(phases[thread] + number(after), thread)
                is_behind = f"(< {query.value(count, thread)} {query.value(count, 1 - thread)})"
                yield implies(all_of(meet, is_behind), f"(<= {end} {query.value(start, 1 - thread)})")
