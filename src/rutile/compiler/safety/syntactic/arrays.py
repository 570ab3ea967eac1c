"""Finds the arrays whose accesses need a proof."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.contents import Contents, fragile_enums
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.memory import Access, SharedStorage
from rutile.compiler.diagnostics import Diagnostic, MayOwnSlices
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import scope_id
from rutile.compiler.llvm.values import Kind, Op, Ordering, Value
from rutile.compiler.safety.syntactic import slices
from rutile.compiler.safety.syntactic.slices import Slice
from rutile.errors import RaceError

FULL_MASK = (1 << 32) - 1
VOUCH = "help: to vouch for the kernel yourself, make it an `unsafe fn`"


class ConfirmedFault(Diagnostic):
    """A diagnostic that has a real counterexample, so that no other way of proving could succeed."""


class Array(NamedTuple):
    """A parameter, a `shared!` or a static that threads might race on, with all its accesses."""

    root: Value
    label: str
    accesses: list[Access]
    parameter: Parameter | None = None
    storage: SharedStorage | None = None
    contents: Contents | None = None
    """What a parameter's element, or the whole of a `shared!`, may hold."""
    slices: tuple[Slice, ...] = ()
    """The parts of it that threads hand to functions. Some accesses may be known only to lie in these."""

    @property
    def key(self) -> Hashable:
        """Identifies the array, also in a copy of the module."""
        return self.parameter or self.storage or self.label

    @property
    def element(self) -> int:
        """Gives the size of an element in bytes. For a `shared!`, its alignment stands in."""
        if self.storage:
            return self.storage.alignment
        return self.parameter.layout.size if self.parameter else 1


def find(
    facts: KernelFacts, mutable: list[str], shared: list[SharedStorage], contents: Mapping[str, Contents]
) -> list[Array]:
    """Lists the arrays that need a proof. Refuses the kernel if the accesses to one of them cannot all be seen."""
    can_lend = any(storage.can_lend for storage in shared)
    found = [
        Array(facts.word(p), f"`{p.name}`", facts.accesses_to(p), p, contents=contents[p.name])
        for p in facts.parameters
        if p.name in mutable or has_block_atomics(facts, p) or (can_lend and _may_be_lent(facts, p))
    ]
    for storage in shared:
        if root := facts.module.find(storage.symbol):
            accesses = [access for access, roots in facts.accesses if root in roots]
            found.append(Array(root, storage.label, accesses, storage=storage, contents=storage.contents))
    for root in block_atomic_statics(facts):
        accesses = [access for access, roots in facts.accesses if root in roots]
        found.append(Array(root, f"the static `{root.path.rpartition('::')[2]}`", accesses))
    found = [_with_slices(facts, array, can_lend) for array in found]
    for array in found:
        _refuse_escapes(facts, array)
    return found


def _with_slices(facts: KernelFacts, array: Array, can_lend: bool) -> Array:
    """Parts an array's marks from its accesses.

    A slice stands for nothing if another thread could get hold of it, or if the proof must see each access to an enum.
    """
    marks = list(filter(slices.is_mark, array.accesses))
    array = array._replace(accesses=[access for access in array.accesses if not slices.is_mark(access)])
    has_enums = bool(marks and array.contents and fragile_enums(array.contents))
    if can_lend or (has_enums and intrinsics.uses(facts.module, intrinsics.Effect.COLLECTIVE)):
        return array
    return array._replace(slices=tuple(slices.find(facts, marks, array.accesses)))


def with_plain_loads(facts: KernelFacts, found: list[Array], loads: frozenset[Value]) -> list[Array]:
    """Gives the arrays that some atomic loads read, as they would be if those loads were plain."""
    roots = {root for load in loads for root in memory.roots(load.operand(0))}
    result = [array for array in found if array.root in roots]
    for root in sorted(roots - {array.root for array in result}, key=str):
        result.append(Array(root, "an atomic", [access for access, each in facts.accesses if root in each]))
    return [
        array._replace(accesses=[a._replace(atomic=a.atomic and a.instruction not in loads) for a in array.accesses])
        for array in result
    ]


def can_settle(facts: KernelFacts, found: list[Array], load: Value) -> bool:
    """Tells whether an instruction is an atomic load from memory to which all accesses can be seen."""
    if load.op != Op.LOAD or not load.is_atomic:
        return False
    known = {array.root for array in found} | {facts.word(p) for p in facts.parameters if p.kind == "slice"}
    return all(root in known and not memory.escapes(root) for root in memory.roots(load.operand(0)))


def _refuse_escapes(facts: KernelFacts, array: Array) -> None:
    """Raises if an address in the array goes where its uses cannot be followed."""
    in_helpers = (a for a in facts.untraced if a.instruction.function != facts.function)
    handed_down = [access.instruction for access in in_helpers if array.root in memory.roots(access.address)]
    for escape in (*handed_down, *slices.losses(facts, array.root, {each.access.address for each in array.slices})):
        if escape.op == Op.CALL or escape.function != facts.function:
            reason = "a part of it is passed to a call that cannot be inlined: a recursive, dynamic or very large one"
        else:
            reason = "an address in it is stored or cast here, so its later uses cannot be followed"
        message = f"cannot prove that threads do not race on {array.label}"
        advice = "help: hand the thread's own part to a function as a slice, such as `work(&mut y[i * n..][..n])`"
        failure = MayOwnSlices(message, source.location(escape), [f"note: {reason}", advice, VOUCH], RaceError)
        failure.is_vague = True
        raise failure


def _may_be_lent(facts: KernelFacts, parameter: Parameter) -> bool:
    """Tells whether a thread may hand its own part of a `DisjointSlice` to the others, by storing its address."""
    is_output = parameter.kind in ("slice", "rows") and parameter.writes and not parameter.layout.atomic
    return is_output and bool(facts.untraced) and bool(memory.escapes(facts.word(parameter)))


def has_block_atomics(facts: KernelFacts, parameter: Parameter) -> bool:
    """Tells whether an array of atomics may be accessed at the scope of a block, whatever its type is called."""
    if parameter.kind not in ("slice", "view") or not parameter.layout.atomic:
        return False
    if any(map(is_block_atomic, facts.accesses_to(parameter))):
        return True
    return any(map(is_block_atomic, facts.untraced)) and bool(memory.escapes(facts.word(parameter)))


def block_atomic_statics(facts: KernelFacts) -> list[Value]:
    """Finds the statics that all blocks share and that may hold a `BlockAtomic`. Safe code can race on them."""
    reached = {root for access, roots in facts.accesses if is_block_atomic(access) for root in roots}
    hidden = {root for access in facts.untraced if is_block_atomic(access) for root in memory.roots(access.address)}
    is_anywhere = any(root.kind != Kind.GLOBAL for root in hidden)
    return [
        variable
        for variable in facts.module.globals()
        if not (variable.is_read_only or variable.is_declaration or memory.is_shared(variable))
        if variable in reached | hidden or (is_anywhere and memory.escapes(variable))
    ]


def has_other_ordering(facts: KernelFacts) -> bool:
    """Tells whether threads may order their accesses by something that a proof does not follow."""
    for instruction in facts.module.instructions():
        if intrinsics.name_of(instruction) == "sync_warp" and instruction.arguments[0].constant != FULL_MASK:
            return True
        if instruction.op != Op.CALL and memory.synchronises(instruction):
            if instruction.op in (Op.FENCE, Op.CMPXCHG) or llvm.GetOrdering(instruction) != Ordering.RELAXED:
                return True
    return False


def is_block_atomic(access: Access) -> bool:
    """Tells whether an access is atomic only among the threads of one block."""
    return access.atomic and llvm.GetAtomicSyncScopeID(access.instruction) == scope_id("block")


def may_conflict(array: Array, first: Access, second: Access) -> bool:
    """Tells whether it would be a race for two threads to make these accesses to one place."""
    if first.atomic and second.atomic and first.size == second.size:
        if array.storage or not (is_block_atomic(first) or is_block_atomic(second)):
            return False
    return first.writes or second.writes
