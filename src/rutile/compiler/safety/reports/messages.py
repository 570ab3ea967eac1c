"""Says why a kernel is refused: where, which two threads, and what would mend it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.diagnostics import FOREIGN, Diagnostic, Label, MayOwnSlices
from rutile.compiler.intrinsics import AXES
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.values import Kind, Value
from rutile.compiler.safety.algebra.terms import NodeKind, Varies, number
from rutile.compiler.safety.checks.divergence import Divergence, divergence_query, tests_of
from rutile.compiler.safety.checks.races import Conflict, overlap_query, place_atoms, query_kinds
from rutile.compiler.safety.reports import reasons, remedies, replay, witness
from rutile.compiler.safety.reports.witness import Witness
from rutile.compiler.safety.smt.formulas import all_of
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver
from rutile.compiler.safety.symbolic.accesses import SymbolicAccess
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.syntactic import slices
from rutile.compiler.safety.syntactic.arrays import VOUCH, ConfirmedFault, has_other_ordering
from rutile.errors import RaceError

_GAVE_UP = "note: the solver reached its limit of steps"
_WAITS = ("barrier_wait", "barrier_test", "barrier_try", "barrier_cluster_wait", "sync_group")
_MEETINGS = {
    Varies.LAUNCH: ("barrier", "grid"),
    Varies.BLOCK: ("barrier", "block"),
    Varies.WARP: ("warp operation", "warp"),
}
_ATOMICS = (
    "help: if threads must share elements, use atomics, such as `&[DeviceAtomicU32]` or `shared!([BlockAtomicU32; N])`"
)


def _label(instruction: Value, text: str, address: Value | None = None) -> list[Label]:
    """Labels the innermost line that is the user's, and the kernel's own line if that is another."""
    places = source.locations(instruction) or (source.locations(address) if address and address.op else [])
    labels = [Label(places[0], text)] if places else []
    if len({place.line for place in places}) > 1:
        labels.append(Label(places[-1], "in this call", is_main=False))
    return labels


def _opening_notes(found: Witness | None, answer: Answer) -> list[str]:
    """Gives the notes that show the counterexample's launch, and that say if the solver gave up."""
    return ([f"note: {found.launch()}"] if found else []) + [_GAVE_UP] * (answer == Answer.UNKNOWN)


def race(execution: Execution, solver: Solver, conflict: Conflict) -> Diagnostic:
    """Builds the diagnostic for two accesses that may race. It says that they do only if a replay confirms it."""
    array, accesses = conflict.array, conflict.accesses
    indices = place_atoms(accesses)
    guards = [test for each in accesses for test in sorted(each.site.point.route)]
    guards += [atom for each in accesses for phase in each.phases for atom in sorted(phase.atoms)]
    found = _example(execution, solver, conflict)
    data = reasons.data(execution, indices)
    may_be_ordered = _may_be_ordered(execution, conflict)
    is_slice = any(slices.is_mark(each.access) for each in accesses)
    is_certain = found is not None and found.is_real and not (data or may_be_ordered or is_slice)

    labels = []
    for thread, each in enumerate(accesses):
        verb = "write" if each.access.writes else "read"
        text = f"this {verb}"
        if found:
            action = f"{verb}s" if is_certain else f"might {verb}"
            text = f"{found.threads.thread(thread)} {action} {found.element}"
        labels += _label(each.access.instruction, text, each.access.address)
    notes = _opening_notes(found.threads if found else None, Answer.POSSIBLE if is_certain else conflict.answer)
    if data:
        notes.append("note: the index depends on data, which a proof must take to be anything")
        notes += [*reasons.borrowed(data), *remedies.for_data_dependent_writes(execution.facts, array)]
    elif not (is_slice or (found and found.is_real)):
        notes += reasons.not_followed(execution, indices, guards)
    if is_slice:
        notes.append("note: a call that cannot be inlined is taken to use all of each slice or reference that it gets")
    if may_be_ordered:
        notes.append(
            "note: in a proof, only barriers of a block or a full warp, and `grid::sync`, order accesses; "
            "atomics, fences and other barriers do not"
        )
    if found and not data:
        cures = [f"help: {_cure(execution, conflict, found)}"]
        flags = list(remedies.for_flags(array))
        notes += cures + flags if indices else flags + cures
    notes += [_ATOMICS, VOUCH]
    if is_certain and found:
        # Another way of proving may have the launcher rule out a launch so large that an index wraps.
        kind = Diagnostic if found.threads.is_huge else ConfirmedFault
        return kind(f"threads race on {array.label}", None, notes, RaceError, labels)
    is_walk = not (found and found.is_real) and any(_is_walk(each.access) for each in accesses)
    kind = MayOwnSlices if is_walk else Diagnostic
    return kind(f"cannot prove that threads do not race on {array.label}", None, notes, RaceError, labels)


def _may_be_ordered(execution: Execution, conflict: Conflict) -> bool:
    """Tells whether something that a proof does not follow may come between two accesses."""
    used, (first, second) = intrinsics.used(execution.facts.module), conflict.accesses
    is_one_phase = first.phases[0] == second.phases[0] and first.phases[0].constant is not None
    if "sync_cluster" in used and not (conflict.array.storage or is_one_phase):
        return True
    return any(name.startswith(_WAITS) for name in used) or has_other_ordering(execution.facts)


def _is_walk(access: Access) -> bool:
    """Tells whether an access may be safe for a reason other than its bounds check, as those of an iterator are."""
    steps = (step for step in memory.derivation(access.address) if step.kind == Kind.INSTRUCTION)
    return any(frame.file.startswith(FOREIGN) for step in (access.instruction, *steps) for frame in debug.frames(step))


class _Example(NamedTuple):
    """A counterexample to the absence of races, and what the help needs to know about it."""

    threads: Witness
    element: str
    is_same_iteration: bool
    wraps: bool
    is_real: bool
    """Whether the two threads have been seen to race in a replay."""


def _example(execution: Execution, solver: Solver, conflict: Conflict) -> _Example | None:
    """Finds two threads that make the accesses. It prefers different blocks, since no barrier would order those."""
    array, accesses = conflict.array, conflict.accesses
    is_view = array.parameter is not None and array.parameter.kind == "view"
    if array.parameter in execution.values.real_views:  # Its strides may be any, so an offset names no element.
        return None
    attempts = (False,) if array.storage else (True, False)  # Blocks do not share a `shared!`.
    guards, best = [each.site.point.route | each.site.point.known for each in accesses], None
    kinds = [kind for kind in query_kinds(execution, accesses) if not kind.COUNTS_TO_TWO]
    for kind, apart in itertools.product(kinds, attempts):
        query = overlap_query(execution, array, accesses, guards, kind)
        if apart:
            query.formula.require(f"(not {query.together(Varies.BLOCK)})")
        width = execution.values.argument(array.parameter.offset + 16, 8) if array.parameter and is_view else number(1)
        wanted = [query.value(each.offset, thread) for thread, each in enumerate(accesses)]
        tests = (
            query.same_iterations(accesses[0].site.iteration.counters & accesses[1].site.iteration.counters),
            _wraps(query, accesses),
        )
        wanted += [query.value(width, 0), *(f"(ite {test} 1 0)" for test in tests)]
        solver.pose(query)
        if found := witness.find(solver, query, wanted):
            *offsets, columns, is_same_iteration, wraps = found.values
            index = max(offsets) // array.element
            place = divmod(index, columns or 1) if is_view else index
            element = (
                f"element {index}" if array.element in (t.access.size for t in accesses) else f"byte {max(offsets)}"
            )
            element = f"`{array.parameter.name}[{place}]`" if array.parameter else element
            is_real = replay.races(execution, conflict, found)
            if is_real or not best:
                best = _Example(found, element, bool(is_same_iteration), bool(wraps), is_real)
            if is_real or reasons.data(execution, sorted(accesses[0].offset.atoms | accesses[1].offset.atoms)):
                break
    return best


def _wraps(query: TwoThreadQuery, accesses: tuple[SymbolicAccess, SymbolicAccess]) -> str:
    """States that a part of an index was cut to a type's width."""
    kept = [
        f"(= {query.value(Polynomial.of(atom), thread)} {query.value(node.parts[0], thread)})"
        for thread, each in enumerate(accesses)
        for atom in query.terms.below(sorted(each.offset.atoms))
        if (node := query.terms.nodes[atom]).kind in (NodeKind.WRAPPED, NodeKind.REMAINDER)
        and node.high - node.low >= 255
    ]
    return f"(not {all_of(*kept)})"


def _cure(execution: Execution, conflict: Conflict, found: _Example) -> str:
    """Chooses the advice that fits a counterexample."""
    (first, second), places = conflict.accesses, found.threads.places
    differing = [axis for axis in (1, 2) if [at[axis] for at in places[0]] != [at[axis] for at in places[1]]]
    if first.access.atomic and second.access.atomic:
        return "a `BlockAtomic` is atomic only within a block; use a `DeviceAtomic`"
    if first.access.writes != second.access.writes:
        if places[0][0] != places[1][0] and execution.grid_barriers:
            return "they are in different blocks; put `grid::sync()` between the two, in every round of any loop"
        if places[0][0] != places[1][0]:
            return "no barrier orders different blocks; write the results to another array than the one that is read"
        if found.is_same_iteration:
            return "put `thread::sync_threads()` between the two"
        return "they are in different rounds of the loop; put `thread::sync_threads()` at the end of its body"
    if ignored := [axis for axis in differing if not _depends(execution, first, axis)]:
        return f"the index ignores the thread's place along {AXES[ignored[0]]}; use it, or guard against it"
    if found.wraps:
        return "the index wraps; compute it in `usize`, and without a mask or a remainder"
    if first.site.instruction != second.site.instruction and places[0][0] == places[1][0]:
        return "keep the two ranges apart, or put `thread::sync_threads()` between the writes"
    return "give each thread elements of its own, as `row * n + col` does under `col < n`, or let only one thread write"


def _depends(execution: Execution, access: SymbolicAccess, axis: int) -> bool:
    """Tells whether an access's offset depends on the thread's position along an axis."""
    place = execution.launch.block[axis] + execution.launch.thread[axis]
    return bool(place.atoms.intersection(execution.terms.below(access.offset.atoms)))


def divergence(execution: Execution, solver: Solver, fault: Divergence) -> Diagnostic:
    """Builds the diagnostic for a barrier or a warp operation that only some threads may reach."""
    query = divergence_query(execution, fault.step, fault.group)
    solver.pose(query)
    found = witness.find(solver, query, []) if fault.answer == Answer.POSSIBLE else None
    tests = sorted(tests_of(fault.step))
    data = reasons.data(execution, tests)
    is_certain = found is not None and not data and replay.diverges(execution, fault, found)
    what, group = _MEETINGS[fault.group]
    text = f"this {what}"
    if found:
        first, second = map(found.thread, THREADS)
        if fault.step.is_repeat:
            text = f"{first} {'goes' if is_certain else 'might go'} round this loop again after {second} has left it"
        else:
            text = f"{first} {'gets' if is_certain else 'might get'} here without {second}"
    notes = _opening_notes(found, fault.answer)
    if fault.group == Varies.WARP and reasons.is_shuffled(execution, tests):
        notes += [
            "note: the way here depends on a shuffle or a reduction, whose result the proof takes to differ by lane",
            "help: if all lanes get the same, make the test a vote, as in `if warp::any(sum > 0.0)`",
        ]
    elif data:
        notes.append("note: the way here depends on data that may differ between threads")
    elif not is_certain:
        notes += reasons.not_followed(execution, tests, [])
    if fault.step.is_repeat:
        notes.append(f"help: give the loop the same rounds in the whole {group}, and guard the work inside it")
    else:
        notes.append(f"help: move the {what} out of the branch; in place of an early `return`, guard the other work")
    notes.append(VOUCH)
    labels = _label(fault.site.instruction, text)
    if is_certain:
        message = f"this {what} is reached by only some threads of a {group}"
        return ConfirmedFault(message, None, notes, RaceError, labels)
    message = f"cannot prove that all threads of a {group} reach this {what}"
    return Diagnostic(message, None, notes, RaceError, labels)
