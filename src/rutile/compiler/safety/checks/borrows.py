"""Refuses a kernel in which one thread may change the variant of an enum while another has borrowed its fields.

Every thread has the same `&mut`, so Rust does not rule that out, and barriers keep it from being a race. The borrower
would take one variant's bytes for another's. A borrow leaves no trace in the IR, but one that has outlived a barrier
shows as an access to the fields without one to the tag. Where the tag is all that can be invalid,
`frontend/typed_loads.py` sees to it.

This check needs the array to be free of races, so it comes after that proof.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rutile.compiler.analysis import contents, source
from rutile.compiler.analysis.contents import Address, Enum, Number, Struct, Union
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.diagnostics import Diagnostic, Label
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.algebra.terms import NodeKind, number
from rutile.compiler.safety.checks.races import overlap_query
from rutile.compiler.safety.smt.queries import TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver
from rutile.compiler.safety.symbolic.accesses import SymbolicAccess, symbolic_accesses
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.syntactic.arrays import VOUCH, Array
from rutile.errors import RaceError

_ENDING = (Op.TRUNC, Op.UITOFP, Op.SITOFP, Op.SWITCH, Op.ADD, Op.SUB, Op.MUL)
"""The uses of an integer after which it is no longer the bits of an address."""


def refuse_stale_borrows(execution: Execution, solver: Solver, array: Array, adopted: list[Assumption]) -> None:
    """Raises unless no borrow of an enum's fields can outlive its variant. The array must be free of races."""
    fragile = contents.fragile_enums(array.contents) if array.contents else []
    decided = {enum: contents.is_decided_by_tag(enum) for enum in {enum for _, enum in fragile}}
    if not (enums := [(start, enum) for start, enum in fragile if not decided[enum]]):
        return
    found, order = symbolic_accesses(execution, array), _Order(execution.flow, execution.barriers)
    rewrites = [
        write
        for write in found
        if write.access.writes and any(order.has_barrier_between(earlier, write) for earlier in found)
    ]
    for use in found:
        for enum, position in _places(array, enums, use):
            if _is_fresh(execution, solver, use, (enum, position), found):
                continue
            tag = use._replace(offset=use.offset + number(enum.tag_offset - position), size=number(enum.tag_size))
            for write in rewrites:
                if order.has_barrier_between(write, use) and _may_overlap(
                    execution, solver, array, (tag, write), adopted
                ):
                    raise _diagnostic(array, use, write)


def _places(array: Array, enums: list[tuple[int, Enum]], access: SymbolicAccess) -> Iterator[tuple[Enum, int]]:
    """Yields each kind of enum in which an access may start, with each offset in it at which it may."""
    strides = [coefficient for monomial, coefficient in access.offset.items() if monomial]
    step = math.gcd(*strides, array.element if array.parameter else 0)
    distances = ((enum, access.offset.get((), 0) - start) for start, enum in enums)
    for enum, first in dict.fromkeys((enum, distance % step if step else distance) for enum, distance in distances):
        if first >= 0:
            yield from ((enum, position) for position in range(first, enum.size, step or enum.size))


def _is_fresh(
    execution: Execution, solver: Solver, use: SymbolicAccess, place: tuple[Enum, int], found: list[SymbolicAccess]
) -> bool:
    """Tells whether the thread reads or writes the enum's tag between the same two barriers.

    It cannot do that while it has an older `&mut` to the fields. It can with an older `&`, but then the numbers that it
    reads are checked. Only what no check would catch needs more care.
    """
    enum, position = place
    parts = list(contents.parts(enum))
    tags = list(_tag_accesses(use, enum, position, found))
    if not tags or any(isinstance(part, Struct) and part.is_cell for part in parts):
        return False
    if not any(isinstance(part, Address | Union) for part in parts):
        return True
    if enum.untagged:  # A write to the field that has the niche would pass for one to the tag.
        return False
    if use.access.writes or (position == enum.tag_offset and use.size == number(enum.tag_size)):
        return True
    return _reads_current_address(execution, solver, use, place, tags, found)


def _tag_accesses(
    use: SymbolicAccess, enum: Enum, position: int, found: list[SymbolicAccess]
) -> Iterator[SymbolicAccess]:
    """Yields the accesses to the enum's tag that a thread always makes in the same phase as an access to the enum."""
    for other in found:
        if (
            other.site.iteration not in use.site.iteration.outwards()
            or not other.site.point.route <= use.site.point.route
        ):
            continue
        start = (other.offset - use.offset + number(position)).constant
        if other.phases == use.phases and start is not None and start <= enum.tag_offset:
            if other.size.constant is None or enum.tag_offset + enum.tag_size <= start + other.size.constant:
                yield other


def _reads_current_address(
    execution: Execution,
    solver: Solver,
    use: SymbolicAccess,
    place: tuple[Enum, int],
    tags: list[SymbolicAccess],
    found: list[SymbolicAccess],
) -> bool:
    """Tells whether what a read gives is taken for an address only if the present variant has one there."""
    (enum, position), read = place, use.site.instruction
    holders = [
        bits
        for bits, variant in enum.tagged
        for start, part in contents.outermost(variant)
        if not isinstance(part, Number) and start <= position < start + part.size
    ]
    loads = [
        tag
        for tag in tags
        if tag.site.instruction.op == Op.LOAD and tag.site.instruction.type.bits == 8 * enum.tag_size
    ]
    is_followed = read.op == Op.LOAD and bool(loads)
    if is_followed:
        dereferences, goes_further = _uses(read)
        tag = execution.values.of(loads[0].site.iteration, loads[0].site.instruction)
        is_other = [-execution.terms.equal(tag, number(bits)) for bits in holders]
        for site in execution.sites(dereferences):
            if use.site.iteration not in site.iteration.outwards():
                continue
            query = TwoThreadQuery(execution, (site.iteration, site.iteration), in_one_block=True)
            query.formula.require(query.passes([*site.point.route, *site.point.known, *is_other], 0))
            if solver.refute(query, [], None) != Answer.IMPOSSIBLE:
                return False
        is_followed = not goes_further and len(holders) <= 1
    return is_followed or not _follows_older_read(execution, use, found)


def _uses(read: Value) -> tuple[list[Value], bool]:
    """Gives the instructions that go through the address that a load gives, and whether it is also passed on."""
    dereferences, goes_further, addresses = [], False, [read]
    for address in addresses:
        for user in address.users:
            if user.op == Op.INTTOPTR or (user.op == Op.GEP and user.operand(0) == address):
                addresses.append(user)
            elif user.op == Op.LOAD or (user.op == Op.CALL and user.callee == address):
                dereferences.append(user)
            elif user.op not in (Op.ICMP, Op.PTRTOINT) and (address.type.is_pointer or user.op not in _ENDING):
                goes_further = True
    return dereferences, goes_further


def _follows_older_read(execution: Execution, use: SymbolicAccess, found: list[SymbolicAccess]) -> bool:
    """Tells whether the way to an access, or its address, may depend on what the array held before a barrier."""
    terms, reads = execution.terms, {each.site.instruction for each in found}
    for atom in terms.below([*sorted(use.site.point.route | use.site.point.known), *sorted(use.offset.atoms)]):
        node = terms.nodes[atom]
        if node.kind == NodeKind.CARRIED:
            return True
        if node.kind in (NodeKind.LOAD, NodeKind.UNKNOWN) and node.detail and node.detail[1].op == Op.LOAD:
            if node.detail[1] in reads and execution.phases(*node.detail) != use.phases:
                return True
    return False


def _may_overlap(
    execution: Execution,
    solver: Solver,
    array: Array,
    accesses: tuple[SymbolicAccess, SymbolicAccess],
    adopted: list[Assumption],
) -> bool:
    """Tells whether two threads can make these accesses to one byte, at any times."""
    first, second = (each._replace(phases=tuple(number(0) for _ in each.phases)) for each in accesses)
    tests = [each.site.point.route | each.site.point.known for each in accesses]
    return solver.refute(overlap_query(execution, array, (first, second), tests), adopted) != Answer.IMPOSSIBLE


class _Order:
    """Which accesses may come before which, going by the paths through the kernel."""

    def __init__(self, flow: ControlFlow, barriers: list[Value]) -> None:
        self.flow, self.barriers = flow, [call for call in barriers if call.block in flow.dominator]
        self._known: dict[tuple[Value, Value], bool] = {}

    def has_barrier_between(self, first: SymbolicAccess, second: SymbolicAccess) -> bool:
        start, end = first.site.instruction, second.site.instruction
        return any(self._leads_to(start, barrier) and self._leads_to(barrier, end) for barrier in self.barriers)

    def _leads_to(self, start: Value, end: Value) -> bool:
        """Tells whether some path runs one instruction and later another."""
        if (start, end) not in self._known:
            is_earlier_in_block = start.block == end.block and start == next(
                each for each in start.block.instructions() if each in (start, end)
            )
            is_earlier = is_earlier_in_block or start.block in self.flow.reaching(self.flow.predecessors[end.block])
            self._known[start, end] = is_earlier
        return self._known[start, end]


def _diagnostic(array: Array, use: SymbolicAccess, write: SymbolicAccess) -> Diagnostic:
    texts = {
        write.site.instruction: "one thread may change the variant here",
        use.site.instruction: "another may use a borrow of the old variant's fields here",
    }
    labels = [Label(place, text) for each, text in texts.items() if (place := source.location(each))]
    notes = [
        "note: every thread has the same `&mut`, so Rust does not keep one from writing what another has borrowed",
        "help: copy the enum out before the barrier; if it holds references, store indices in their place",
        VOUCH,
    ]
    message = (
        f"cannot prove that no enum in {array.label} changes its variant while another thread has borrowed from it"
    )
    return Diagnostic(message, None, notes, RaceError, labels)
