"""Every thread gets the same `&mut` parameter, so each must keep to its own element of it.

IR does not show `unsafe`, so every access derived from such a parameter is held to that, and whatever the analysis
cannot follow is refused. A kernel that is an `unsafe fn` is not examined.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rutile.bundle.rules import Condition
from rutile.bundle.signature import Parameter
from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.memory import Access
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.intrinsics import AXES
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.safety.own_element import Own, own_element
from rutile.errors import RaceError

_WAYS_OUT = (
    "help: index it with `thread::index_1d()`, or with `row * n + col` under `col < n`",
    "help: if threads must share elements, take a slice of atomics such as `&[DeviceAtomicU32]`",
    "help: to vouch for the kernel yourself, make it an `unsafe fn`",
)


def prove(facts: KernelFacts, mutable: Iterable[Parameter]) -> list[Condition]:
    """Gives the conditions on the launch under which no two threads conflict."""
    return [condition for parameter in mutable for condition in _prove_parameter(facts, parameter)]


def is_one_thread_wide(axis: int, message: str) -> Condition:
    return Condition(["==", ["threads", axis], 1], message)


def _prove_parameter(facts: KernelFacts, parameter: Parameter) -> list[Condition]:
    name = parameter.name
    for escape in memory.escapes(facts.word(parameter)):
        if escape.op == Op.CALL:
            raise _refusal(
                escape,
                name,
                f"part of `{name}` is passed to a call that cannot be inlined: a recursive, dynamic or very large one",
            )
        if facts.untraced:
            raise _refusal(
                escape, name, f"an address in `{name}` is stored or cast here, so its later uses cannot be followed"
            )
    accesses = sorted(facts.accesses_to(parameter), key=lambda access: not access.writes)
    if not parameter.layout.size or not any(access.writes for access in accesses) or all(a.atomic for a in accesses):
        return []
    numbering: Own | None = None
    conditions = []
    for access in accesses:
        what = f"this {'write' if access.writes else 'read'}"
        if (found := own_element(facts, parameter, access)) is None:
            reason = f"{what} is not known to stay in the thread's own element"
            raise _refusal(access.instruction, name, reason, _hints(facts, parameter, access))
        if numbering not in (None, found[0]):
            raise _refusal(
                access.instruction, name, f"{what} numbers the elements by thread in another way than the first write"
            )
        numbering = found[0]
        conditions += found[1]
    for axis in set(range(3)) - (numbering.axes if numbering else set()):
        message = f"needs a launch of one thread along {AXES[axis]}, or threads would share elements of `{name}`"
        conditions.append(is_one_thread_wide(axis, message))
    return conditions


def _hints(facts: KernelFacts, parameter: Parameter, access: Access) -> Iterator[str]:
    """For the ways in which a correct kernel can hide its index."""
    offsets = facts.symbols.offsets(access.address, facts.word(parameter))
    unknowns = [Value(atom) for offset in offsets or () for atom in offset.polynomial.atoms if atom > 0]
    moves = offsets is None or any(value.op == Op.PHI and facts.flow.latches(value.block) for value in unknowns)
    if moves and parameter.layout.kind != "scalar":
        yield f"help: an iterator over a long element cannot be followed; index it, as in `{parameter.name}[i][k]`"
    loads = [value.operand(0) if value.op in (Op.ZEXT, Op.SEXT) else value for value in unknowns]
    places = [root for load in loads if load.op == Op.LOAD for root in memory.roots(load.operand(0))]
    if any(place.op == Op.ALLOCA and memory.escapes(place) for place in places):
        yield (
            "help: the index is borrowed by a call that cannot be inlined, which might change it; "
            "lend a copy instead, with a `move` closure or `{ i }`"
        )


def _refusal(instruction: Value, name: str, reason: str, hints: Iterable[str] = ()) -> Refusal:
    message = f"cannot prove that threads do not race on `{name}`"
    return Refusal(message, source.location(instruction), [f"note: {reason}", *hints, *_WAYS_OUT], RaceError)
