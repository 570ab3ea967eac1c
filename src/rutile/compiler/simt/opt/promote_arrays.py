"""Keeps local arrays in registers, by unrolling the loops that index them so that LLVM's SROA can split them."""

from __future__ import annotations

from collections.abc import Collection

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.frontend import inline
from rutile.compiler.llvm import control
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Value

_MOST_ARRAY_BYTES, _MOST_UNROLLED = 768, 12_000
_COUNTING = (Op.PHI, Op.GEP, Op.ZEXT, Op.SEXT, Op.TRUNC, Op.ICMP, Op.SELECT, Op.FREEZE, *range(Op.ADD, Op.XOR + 1))


def promote_arrays(module: Module) -> Module:
    """Unrolls the loops that walk a local array, however long they are, if it then needs no memory."""
    if not _arrays(module):
        return module
    inline.unroll_keeping_widths(module)
    trial = module.clone()
    flow = ControlFlow(trial.get(intrinsics.KERNEL))
    accesses = list(memory.accesses(trial, trial.get(intrinsics.KERNEL)))
    headers: set[Block] = set()
    for array in _arrays(trial):
        addresses = [access.address for access in accesses if array in memory.roots(access.address)]
        if not memory.escapes(array):
            headers |= deciding_loops(flow, addresses)
    latches = [flow.latches(header) for header in flow.bodies if header in headers]
    for each in latches:
        if not any(latch.terminator.has_metadata("llvm.loop") for latch in each):  # `#[unroll(n)]` has the last word.
            control.ask_to_unroll(each)
    if latches:
        inline.unroll_keeping_widths(trial)
    is_better = len(_arrays(trial)) < len(_arrays(module)) and len(list(trial.instructions())) <= _MOST_UNROLLED
    return trial if is_better else module


def _arrays(module: Module) -> list[Value]:
    """Lists the kernel's local arrays that are small enough for registers."""
    slots = (each for each in module.get(intrinsics.KERNEL).blocks[0].instructions() if each.op == Op.ALLOCA)
    return [slot for slot in slots if module.size_of(slot.allocated_type) <= _MOST_ARRAY_BYTES]


def deciding_loops(flow: ControlFlow, addresses: list[Value], known: Collection[Value] = ()) -> set[Block]:
    """Gives the loops whose counters the addresses are made of, or none if they are made of anything else.

    It does not ask what the `known` values are made of.
    """
    pending, seen = list(addresses), {*addresses, *known}
    while pending:
        value = pending.pop()
        if value.op == Op.ALLOCA or value.kind not in (Kind.INSTRUCTION, Kind.ARGUMENT):
            continue
        if value.op not in _COUNTING and not value.callee_name.startswith("llvm."):
            return set()
        parts = value.arguments if value.op == Op.CALL else value.operands
        pending += [part for part in parts if part not in seen]
        seen.update(parts)
    return {value.block for value in seen if value.op == Op.PHI and value.block in flow.bodies}
