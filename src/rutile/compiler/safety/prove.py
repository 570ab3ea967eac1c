"""Proves a kernel safe: no two threads conflict on a `&mut` parameter or in `shared!`, and all reach each barrier.

IR does not show `unsafe`, so every access derived from those is held to that, and whatever the analysis cannot follow
is refused. A kernel that is an `unsafe fn` is not examined.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rutile.bundle.rules import Condition
from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import loops, source
from rutile.compiler.analysis.contents import Contents
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.memory import SharedStorage
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics import AXES, Effect
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind
from rutile.compiler.safety.syntactic import arrays, launch_classes, slices, supported_ir
from rutile.compiler.safety.syntactic.arrays import VOUCH, Array, ConfirmedFault
from rutile.compiler.safety.syntactic.launch_classes import LaunchAssumptions, is_one_thread_wide
from rutile.compiler.safety.syntactic.own_element import own_element
from rutile.errors import RaceError


class Subject(NamedTuple):
    """A kernel's parameters and shared arrays, and what may be assumed of its launches."""

    parameters: tuple[Parameter, ...]
    mutable: list[str]
    shared: list[SharedStorage]
    assumptions: LaunchAssumptions
    contents: Mapping[str, Contents]
    """What each parameter's value, or each of its elements, may hold."""


@dataclass
class Proof:
    """What a successful proof asks of the launcher, and what it found out on the way."""

    conditions: list[Condition] = field(default_factory=list)
    """What the launcher must check for the proof to hold."""
    warnings: list[Condition] = field(default_factory=list)
    launch_class: str = ""
    trusts: tuple[str, ...] = ()
    written_first: set[str] = field(default_factory=set)
    """The symbols of the shared arrays that need no zeros."""


def prove(module: Module, subject: Subject) -> tuple[KernelFacts, Proof]:
    """Proves a kernel safe, or raises a diagnostic. It may optimise the module, so it also gives fresh facts."""
    supported_ir.refuse_unknown(module)
    facts = KernelFacts(module, subject.parameters, subject.assumptions.block)
    has_block_atomics = any(arrays.has_block_atomics(facts, parameter) for parameter in subject.parameters)
    if intrinsics.calls(module, "slice"):
        return facts, _prove_with_slices(module, subject)
    if subject.mutable or subject.shared or has_block_atomics or arrays.block_atomic_statics(facts):
        facts, proof = _prove_arrays(facts, subject)
    else:
        try:
            proof = Proof(warnings=_prove_symbolically(facts, subject, [], []).conditions)
        except Diagnostic as failure:
            where = f" at {failure.location}" if failure.location else ""
            return facts, Proof(warnings=[Condition(0, f"may hang or go wrong{where}: {failure.message}")])
    return facts, _described(facts, subject, proof)


def _described(facts: KernelFacts, subject: Subject, proof: Proof) -> Proof:
    proof.launch_class = launch_classes.describe(subject.assumptions, proof.conditions + proof.warnings)
    proof.trusts = tuple(_trusted(facts, subject))
    return proof


def _prove_with_slices(module: Module, subject: Subject) -> Proof:
    """Proves a kernel whose slices are marked, on a copy that shows them as accesses."""
    copy = module.clone()
    try:
        slices.expose(copy)
        facts = KernelFacts(copy, subject.parameters, subject.assumptions.block)
        return _described(facts, subject, _prove_symbolically(facts, subject, *_prove_without_solver(facts, subject)))
    finally:
        copy.dispose()


def _trusted(facts: KernelFacts, subject: Subject) -> Iterator[str]:
    """Yields what the kernel uses that the proof does not cover, and so remains its author's promise."""
    if any(p.kind == "pointer" or any(part.scalar == "ptr" for part in p.layout.parts()) for p in subject.parameters):
        yield "raw pointers"
    written = {root for access, roots in facts.accesses if access.writes and not access.atomic for root in roots}
    proven = {storage.symbol for storage in subject.shared}
    if any(root.kind == Kind.GLOBAL and root.name not in proven for root in written):
        yield "`static mut`"
    if intrinsics.calls(facts.module, "dynamic_shared"):
        yield "dynamic shared memory"


def _prove_arrays(facts: KernelFacts, subject: Subject) -> tuple[KernelFacts, Proof]:
    """Proves the arrays free of races. If that fails in a kernel with loops, it tries again after `O2`."""
    try:
        conditions, unproven = _prove_without_solver(facts, subject)
        if not any(_is_walked(facts, array) for array in unproven):
            return facts, _prove_symbolically(facts, subject, conditions, unproven)
        first_failure = None
    except Diagnostic as failure:
        if isinstance(failure, ConfirmedFault) or not any(map(facts.flow.latches, facts.flow.order)):
            raise
        first_failure = failure
    # An iterator over the thread's own element moves a pointer, and one over an array loads, until they are unrolled.
    facts.function.add_attribute("noimplicitfloat")  # This keeps LLVM from making vectors, which a proof cannot follow.
    facts.module.run("default<O2>")
    facts.function.remove_attributes("noimplicitfloat")
    supported_ir.refuse_unknown(facts.module)
    facts = KernelFacts(facts.module, subject.parameters, subject.assumptions.block)
    try:
        return facts, _prove_symbolically(facts, subject, *_prove_without_solver(facts, subject))
    except Diagnostic as failure:
        raise first_failure or failure from None


def _is_walked(facts: KernelFacts, array: Array) -> bool:
    """Tells whether a pointer moves through a parameter's elements, which launch inference cannot follow."""
    if not array.parameter or array.parameter.layout.kind == "scalar":
        return False
    return any(facts.symbols.offsets(access.address, array.root) is None for access in array.accesses)


def _prove_without_solver(facts: KernelFacts, subject: Subject) -> tuple[list[Condition], list[Array]]:
    """Proves the arrays that need no solver. Gives the conditions for those, and the other arrays."""
    conditions, unproven = list[Condition](), list[Array]()
    for array in arrays.find(facts, subject.mutable, subject.shared, subject.contents):
        writes = [access for access in array.accesses if access.writes]
        if array.slices:
            unproven.append(array)
        elif array.element and any(arrays.may_conflict(array, a, b) for a in writes for b in array.accesses):
            found = _own_elements(facts, subject.assumptions, array)
            if found is None:
                unproven.append(array)
            else:
                conditions += found
    return conditions, unproven


def _own_elements(facts: KernelFacts, assumptions: LaunchAssumptions, array: Array) -> list[Condition] | None:
    """Gives the conditions under which every access stays in the thread's own element, if they all do."""
    if (parameter := array.parameter) is None:
        return None
    readings = (own_element(facts, parameter, access) for access in array.accesses)
    found = list(filter(None, itertools.takewhile(bool, readings)))
    if len(found) < len(array.accesses) or any(own != found[0][0] for own, _ in found):
        return None
    if found[0][0].axes != {0} and intrinsics.calls(facts.module, "index_1d"):
        return None  # The rule takes `index_1d` for the global index along x, which it is only in a 1-D launch.
    conditions = [condition for _, own in found for condition in own]
    for axis in sorted(set(range(3)) - found[0][0].axes):
        if not assumptions.may_flatten(axis):
            _refuse_invalid_index(facts, assumptions)
            return None
        message = f"needs a launch of one thread along {AXES[axis]}, or threads would share elements of {array.label}"
        conditions.append(is_one_thread_wide(axis, message))
    return conditions


def _refuse_invalid_index(facts: KernelFacts, assumptions: LaunchAssumptions) -> None:
    """Raises if the kernel calls `index_1d` although its contract declares a 2-D or 3-D block."""
    calls, block = intrinsics.calls(facts.module, "index_1d"), assumptions.block
    if calls and block and max(block[1:]) > 1:
        notes = [
            f"note: the contract declares the block {block}, in which all threads get the same invalid index",
            "help: use `thread::index_2d_row()` and `thread::index_2d_col()`, or declare `domain = 1`",
            VOUCH,
        ]
        message = "`index_1d` does not tell the threads of a 2-D launch apart"
        raise Diagnostic(message, source.location(calls[0]), notes, RaceError)


def _prove_symbolically(
    facts: KernelFacts, subject: Subject, conditions: list[Condition], unproven: list[Array]
) -> Proof:
    """Proves the barriers and the remaining arrays, if there are any, with two symbolic threads."""
    module, assumptions = facts.module, subject.assumptions
    if not unproven and not subject.shared and not intrinsics.uses(module, Effect.COLLECTIVE):
        return Proof(conditions)
    # These are imported late, since most kernels need neither.
    from rutile.compiler.safety import two_thread_proof
    from rutile.compiler.safety.checks import divergence

    for call in divergence.convergent_calls(facts):
        if call.function != facts.function:
            note = "note: it is in a call that cannot be inlined: a recursive, dynamic or very large one"
            raise Diagnostic("cannot prove that all threads get here", source.location(call), [note, VOUCH], RaceError)
    _refuse_invalid_index(facts, assumptions)
    with _canonical(facts) as copy:
        found = arrays.find(copy, subject.mutable, subject.shared, subject.contents)
        keys = {array.key for array in unproven}
        outcome = two_thread_proof.examine(copy, assumptions, found, [array for array in found if array.key in keys])
    return Proof([*launch_classes.merged(outcome.conditions), *conditions], written_first=outcome.written_first)


@contextlib.contextmanager
def _canonical(facts: KernelFacts) -> Iterator[KernelFacts]:
    """Makes a temporary copy of the kernel whose loops are in the form that symbolic execution needs."""
    copy = facts.module.clone()
    try:
        copy.run(loops.CANONICAL)
        yield KernelFacts(copy, facts.parameters, facts.symbols.block)
    finally:
        copy.dispose()
