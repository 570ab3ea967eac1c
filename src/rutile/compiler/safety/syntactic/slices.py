"""Finds the slices that a thread hands to functions. One access to the whole slice can stand for all that they do.

That holds because safe code, and sound `unsafe` code, reach only a slice's own elements through it.
`frontend/slices.py` has marked them. Here each mark becomes a `freeze` of the address, through which the analyses can
trace it, and a `memset` of the slice, which they take for an access.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.memory import Access
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Op, Value, constant

_MARK, _READ_ONLY, _GIVEN_BACK = "rutile.slice", "rutile.slice.read_only", "rutile.slice.given_back"
_BARRIERS = ("sync_threads", "sync_cluster", "sync_grid", "sync_warp")


class Slice(NamedTuple):
    access: Access
    """It covers the whole slice. Its address is the one from which all uses of the slice are derived."""
    lasts: bool
    """Whether the slice may still be used after a barrier, and so must be the thread's own from then on."""


def expose(module: Module) -> None:
    """Rewrites the marks for the analyses. The module is then good only for a proof."""
    barriers = set(intrinsics.calls(module, *_BARRIERS))
    marks = intrinsics.calls(module, "slice")
    given_back = {mark for mark in marks if mark.arguments[4].constant == 1 and _ends_first(mark, barriers)}
    for end in intrinsics.calls(module, "slice_end"):
        end.erase()
    for mark in marks:
        (start, length, size, may_write, _), builder = mark.arguments, Builder(mark)
        address, count = builder.freeze(start), builder.binary(Op.MUL, length, size)
        access = builder.call_named(
            "llvm.memset.p0.i64", types.void(), [address, constant(8, 0), count, constant(1, 0)]
        )
        access.set_flag_metadata(_MARK)
        access.set_flag_metadata(_READ_ONLY, may_write.constant == 0)
        access.set_flag_metadata(_GIVEN_BACK, mark in given_back)
        mark.erase(address)


def _ends_first(mark: Value, barriers: set[Value]) -> bool:
    """Tells whether the call that a slice was marked for returns before any barrier, on every path."""
    pending, seen = [mark.following], set[Block]()
    while pending:
        instruction = pending.pop()
        if instruction in barriers:
            return False
        if instruction == instruction.block.terminator:
            fresh = set(instruction.block.successors) - seen
            pending += [block.first_non_phi for block in fresh]
            seen |= fresh
        elif intrinsics.name_of(instruction) != "slice_end" or instruction.arguments[0] != mark:
            pending.append(instruction.following)
    return True


def is_mark(access: Access) -> bool:
    return access.instruction.has_metadata(_MARK)


def find(facts: KernelFacts, marks: list[Access], accesses: list[Access]) -> list[Slice]:
    """Describes the slices of an array that are used, given their marks and the array's real accesses."""
    barriers = [call for call in intrinsics.calls(facts.module, *_BARRIERS) if call.function == facts.function]
    found = []
    for mark in marks:
        derived, is_lost = memory.derived(mark.address), bool(losses(facts, mark.address))
        inside = [access for access in accesses if access.address in derived]
        if inside or is_lost:
            may_write = is_lost and not mark.instruction.has_metadata(_READ_ONLY)
            may_be_kept = is_lost and not mark.instruction.has_metadata(_GIVEN_BACK)
            lasts = bool(barriers) and (may_be_kept or any(_is_live_at(facts.flow, v, barriers) for v in derived))
            found.append(Slice(mark._replace(writes=may_write or any(each.writes for each in inside)), lasts))
    return found


def losses(facts: KernelFacts, address: Value, stops: Collection[Value] = ()) -> list[Value]:
    """Lists the instructions after which the uses of an address cannot be followed, except by way of `stops`."""
    escapes = memory.escapes(address, stops)
    return [each for each in escapes if each.op == Op.CALL or each.function != facts.function or facts.untraced]


def _is_live_at(flow: ControlFlow, value: Value, barriers: list[Value]) -> bool:
    """Tells whether a thread may pass one of the barriers between computing a value and using it."""
    uses = [user for user in value.users if user.op != Op.PHI]
    uses += [
        block.terminator for phi in value.users if phi.op == Op.PHI for each, block in phi.incoming if each == value
    ]
    later = [use.block for use in uses if use.block != value.block and use.block in flow.predecessors]
    throughout = flow.reaching((source for block in later for source in flow.predecessors[block]), value.block)
    for barrier in barriers:
        order = list(barrier.block.instructions())
        after = order[order.index(barrier) :]
        if value not in after and (barrier.block in throughout or not set(after).isdisjoint(uses)):
            return True
    return False
