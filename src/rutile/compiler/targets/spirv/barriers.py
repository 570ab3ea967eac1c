"""Finds out what a kernel's barriers must do: which memory they order, and whether every thread is sure to come."""

from __future__ import annotations

import functools
import operator

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Ordering, Value, constant
from rutile.compiler.targets.gpu import reconvergence
from rutile.compiler.targets.spirv import atomics, calls, spaces
from rutile.compiler.targets.spirv.binary import BuiltIn, Scope
from rutile.compiler.targets.spirv.spaces import Space

_OWN_BUILTINS = (BuiltIn.LOCAL_INVOCATION, BuiltIn.SUBGROUP_LANE)
"""`LocalInvocationId` and `SubgroupLocalInvocationId`."""


def add(builder: Builder, scope: Scope = Scope.WORKGROUP) -> None:
    """Builds a barrier that orders shared memory."""
    calls.native(builder, "spirv.barrier", types.void(), [constant(32, scope), constant(1, 0)])


def reconverge_after_loops(function: Value) -> None:
    """Puts a barrier of a subgroup's active lanes after each loop with checks."""
    for join in reconvergence.joins_after_loops(function):
        add(Builder(join.first_non_phi), Scope.SUBGROUP)


def of_block(module: Module) -> list[Value]:
    return [call for call in calls.native_calls(module, "spirv.barrier") if call.operand(0).constant == Scope.WORKGROUP]


def narrow(module: Module, function: Value, arrays: set[Value]) -> None:
    """Has a barrier order only shared memory, unless some array may be written before it and accessed after it.

    `arrays` are the parameters that the launcher keeps from overlapping. Any other address may be in any of them.
    Positions are in reverse post-order, and all of a loop counts as both before and after anything in it.
    """
    if not (barriers := calls.native_calls(module, "spirv.barrier")) or any(map(_is_ordered, function.instructions())):
        return
    flow, known = ControlFlow(function), spaces.Spaces()
    position = {each: n for n, each in enumerate(i for block in flow.order for i in block.instructions())}
    loops: dict[Block, tuple[int, int]] = {}
    for header, body in flow.bodies.items():
        extent = position[next(header.instructions())], max(position[block.terminator] for block in body)
        loops = dict.fromkeys(body, extent) | loops

    def span(instruction: Value) -> tuple[int, int]:
        return loops.get(instruction.block, (position[instruction],) * 2)

    found = [
        (access, memory.roots(spaces.address_of(access)))
        for access in spaces.accesses(module)
        if access in position and access.block in flow.returning and not access.has_metadata("invariant.load")
        if known.accessed_by(access) & (Space.GLOBAL | Space.UNKNOWN)
    ]
    are_apart = all(roots <= arrays for _, roots in found)
    written: dict[Value | None, int] = {}
    accessed: dict[Value | None, int] = {}
    for access, roots in found:
        for root in roots if are_apart else [None]:
            accessed[root] = max(accessed.get(root, 0), span(access)[1])
            if access.op != Op.LOAD:
                written[root] = min(written.get(root, len(position)), span(access)[0])
    for barrier in filter(position.__contains__, barriers):
        if not any(first <= span(barrier)[1] and accessed[root] >= span(barrier)[0] for root, first in written.items()):
            barrier.set_operand(1, constant(1, 0))


def _is_ordered(instruction: Value) -> bool:
    """Tells whether an instruction is a fence or an atomic operation that may show this block's writes to another."""
    return (instruction.op == Op.FENCE or instruction.is_atomic) and atomics.ordering_of(instruction) > Ordering.RELAXED


def order_global_memory(function: Value) -> bool:
    """Tells whether a function has a barrier, a fence or an atomic operation that orders accesses to global memory."""

    def orders(each: Value) -> bool:
        if calls.native_name(each.callee_name) == "spirv.barrier":
            return bool(each.operand(1).constant)
        return _is_ordered(each)

    return any(map(orders, function.instructions()))


def are_uniform(function: Value, barriers: list[Value]) -> bool:
    """Tells whether all the threads of a block are sure to reach each barrier together, even if some panic.

    This is the usual divergence analysis. A branch on a value that differs between threads makes all that is computed
    before its paths meet again differ too. A Tile kernel marks the scalars that it takes from tiles as the same.
    """
    flow, known = ControlFlow(function), spaces.Spaces()
    later, meetings = _post_dominators(flow), {barrier.block for barrier in barriers}
    bit = {block: 1 << n for n, block in enumerate(flow.order)}
    pending = [each for each in function.instructions() if _differs_by_itself(each, known)]
    differing, divergent = set(pending), set[Block]()
    while pending:
        value = pending.pop()
        found = [each for each in value.users if intrinsics.name_of(each) != "same_in_block"]
        if value.op == Op.BR and value.block not in divergent:
            ends, ahead, seen = later[value.block] & ~bit[value.block], [value.block], set[Block]()
            while ahead:
                for block in set(flow.successors[ahead.pop()]) - seen:
                    seen.add(block)
                    if ends & bit[block]:
                        found += [each for each in block.instructions() if each.op == Op.PHI]
                    elif block in meetings:
                        return False
                    else:
                        ahead.append(block)
                        found += [] if block in divergent else block.instructions()
                        divergent.add(block)
        pending += (fresh := [each for each in dict.fromkeys(found) if each not in differing])
        differing.update(fresh)
    return True


def computed_from_thread(function: Value) -> set[Value]:
    """Finds the values that differ between threads whichever way the branches go."""
    known = spaces.Spaces()
    sources = (each for each in function.instructions() if _differs_by_itself(each, known))
    return set(reached(sources, lambda each: each.users))


def _differs_by_itself(instruction: Value, known: spaces.Spaces) -> bool:
    op = instruction.op
    if op == Op.LOAD:
        return memory.synchronises(instruction) or known.accessed_by(instruction) == Space.LOCAL
    if op == Op.CALL and instruction.callee.kind == Kind.FUNCTION:
        name = calls.native_name(instruction.callee_name)
        if name == "spirv.builtin":
            return instruction.operand(0).constant in _OWN_BUILTINS
        return not calls.is_pure(name) or calls.is_collective(instruction)
    return op in (Op.ATOMICRMW, Op.CMPXCHG)


def _post_dominators(flow: ControlFlow) -> dict[Block, int]:
    """Gives the blocks that every way out of the function passes, as bits by their places in the order."""
    ending = flow.reaching(block for block in flow.order if not flow.successors[block])
    found, has_changed = {block: -1 if block in ending else 0 for block in flow.order}, True
    while has_changed:
        has_changed = False
        for n, block in reversed(list(enumerate(flow.order))):
            following = [found[each] for each in flow.successors[block]] if block in ending else []
            common = functools.reduce(operator.and_, following) if following else 0
            has_changed |= found[block] != common | 1 << n
            found[block] = common | 1 << n
    return found
