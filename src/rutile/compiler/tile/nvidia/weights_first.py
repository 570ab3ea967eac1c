"""Has a kernel load its weights before it waits for the launch that it follows.

A kernel that multiplies a matrix by a vector takes only the vector from the launch before. So its tile of the matrix
can be on its way to the registers while that one still runs:

    wait                        wait, unless the launch says that `matrix` is ready
    x = load(vector)     ─►     m = load(matrix) if n > 0
    assert n > 0                wait
    m = load(matrix)            x = load(vector)
                                assert n > 0

The waits split the code, and early loads hold registers for longer. So this is done only where one input's tile, which
differs from block to block, is at least twice as large as whatever else the kernel loads. That input also stays out of
the L1 cache, which keeps the vector there. The pass works on the code of one thread.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from rutile.bundle import requests
from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.intrinsics.lowerings import Effect
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.tile.ir import scalars

_CONSTANT = "load_constant_"
_SET_UP = ("barrier_init", "fence_barrier_init", "barrier_cluster_arrive_relaxed")
_LEAST_BYTES, _MOST_BYTES = 64, 512
"""What each thread must load of the largest input, and what it may load early of all."""

Guard = tuple[Value, bool]
"""The test of a branch, and how it must turn out."""


class Move(NamedTuple):
    """What it takes to make some loads of one input at the kernel's start."""

    guards: dict[Value, list[Guard]]
    """For each load, the tests of the branches that lead to it, in order."""
    operands: list[Value]
    """The instructions that must move with them, each after those that it uses."""


def load_early(module: Module, kernel: Kernel) -> tuple[int, ...]:
    """Moves the loads, adds the waits, and gives the request slots of the inputs that it has moved."""
    function = module.get(intrinsics.KERNEL)
    flow, words = ControlFlow(function), dict(zip(kernel.slots(), function.parameters, strict=False))
    slots = {words[each.offset]: each.request_slot for each in kernel.parameters if each.request_slot}
    loads, sizes = collections.defaultdict[Value, list[Value]](list), collections.Counter[Value]()
    for load in function.instructions():
        if intrinsics.name_of(load).startswith((_CONSTANT, "load_global_")):
            for tensor in memory.roots(load.arguments[0]):
                loads[tensor].append(load)
                sizes[tensor] += _size(load)
    numbers = intrinsics.calls(module, "block_x")
    if len(sizes) < 2 or not numbers:
        return ()
    start = numbers[0].block  # It works out the block's place. Only a cluster's set-up may come before it.
    before = flow.reaching([start])
    if not all(block in before or flow.dominates(start, block) for block in flow.order):
        return ()
    if not all(_is_private(each) for block in before for each in block.instructions()):
        return ()
    (_, most), (_, second) = sizes.most_common(2)
    if most < max(_LEAST_BYTES, 2 * second):
        return ()

    own = scalars.dependents(numbers)
    moved, room = [], _MOST_BYTES
    # One input that is not ready holds up those after it. Of two as large, the one with more axes is likelier to be.
    ranks = {words[each.offset]: len(each.shape) for each in kernel.parameters if each.request_slot}
    for tensor, size in sorted(sizes.items(), key=lambda each: (-each[1], -ranks.get(each[0], 0))):
        is_own = all(load in own and memory.roots(load.arguments[0]) == {tensor} for load in loads[tensor])
        if tensor in slots and is_own and size <= room and (move := _plan(flow, start, loads[tensor])):
            _make(start, move, words[slots[tensor]])
            moved.append(slots[tensor])
            room -= size
        elif not moved:
            return ()
    _wait(Builder(start.terminator), constant(1, 1))
    # Such a block is short, and would spend much of its life waiting for one load after another. So the others follow
    # at once: first those whose addresses are known, and then those that need what these give.
    others = [load for each in loads.values() for load in each if intrinsics.name_of(load).startswith(_CONSTANT)]
    for _ in range(2):
        for load in [each for each in others if each.block != start and _plan(flow, start, [each])]:
            if _size(load) <= room and load.block != start and (move := _plan(flow, start, [load])):
                _make(start, move)
                room -= _size(load)
    for load in loads[sizes.most_common(1)[0][0]]:
        if _size(load) == 16:
            load.erase(intrinsics.call(Builder(load), "load_once_16", load.type, load.arguments))
    intrinsics.declare_effects(module)
    return tuple(moved)


def _size(load: Value) -> int:
    return int(intrinsics.name_of(load).rpartition("_")[2])


def _plan(flow: ControlFlow, start: Block, loads: list[Value]) -> Move | None:
    move, seen = Move({}, []), set[Value]()

    def can_move(value: Value) -> bool:
        if value.kind != Kind.INSTRUCTION or flow.dominates(value.block, start) or value in seen:
            return True
        if not (scalars.can_copy(value) or _is_pure_intrinsic(value)) or not all(map(can_move, scalars.inputs(value))):
            return False
        seen.add(value)
        move.operands.append(value)
        return True

    for load in loads:
        guards = _guards(flow, start, load.block)
        if guards is None or not all(map(can_move, [*load.arguments, *(test for test, _ in guards)])):
            return None
        move.guards[load] = guards
    return move


def _guards(flow: ControlFlow, start: Block, block: Block) -> list[Guard] | None:
    """Lists the tests that decide whether a thread gets from `start` to a block, if it does so at most once."""
    guards: list[Guard] = []
    while block != start:
        if (above := flow.dominator.get(block, block)) == block:
            return None
        ways = flow.successors[above]
        if flow.predecessors[block] == [above] and len(ways) == 2 and above.terminator.op == Op.BR:
            guards.insert(0, (above.terminator.operand(0), ways[0] == block))
        else:
            between = {above, *flow.reaching(flow.predecessors[block], above)}
            if block in between or not {block, *between}.issuperset(w for b in between for w in flow.successors[b]):
                return None
            if not between.isdisjoint(flow.bodies):
                return None
        block = above
    return guards


def _make(start: Block, move: Move, request: Value | None = None) -> None:
    """Moves some loads to the end of a block. With their input's request, it puts a wait before them."""
    builder = Builder(start.terminator)
    for operand in move.operands:
        builder.move_here(operand)
    if request:
        is_ready = builder.binary(Op.AND, request, constant(64, requests.IS_READY))
        _wait(builder, builder.compare(Compare.EQ, is_ready, constant(64, 0)))
    for load, guards in move.guards.items():
        # A later test may be poison where an earlier one fails. Unlike `and`, a `select` then ignores it.
        is_enabled, never = load.arguments[1], constant(1, 0)
        for test, holds in reversed(guards):
            is_enabled = builder.select(test, *((is_enabled, never) if holds else (never, is_enabled)))
        load.set_operand(1, is_enabled)
        builder.move_here(load)


def _wait(builder: Builder, is_needed: Value) -> None:
    intrinsics.call(builder, "wait_for_launch", types.void(), [is_needed])


def _is_pure_intrinsic(instruction: Value) -> bool:
    return bool(name := intrinsics.name_of(instruction)) and intrinsics.TABLE[name].effect == Effect.PURE


def _is_private(instruction: Value) -> bool:
    """Tells whether an instruction has nothing to do with other launches, so that it needs no wait."""
    if instruction.op == Op.STORE:
        return all(root.op == Op.ALLOCA for root in memory.roots(instruction.operand(1)))
    is_plain = instruction.op in (Op.ALLOCA, Op.BR, *scalars.DIVISIONS)
    is_plain |= intrinsics.name_of(instruction) in _SET_UP
    return is_plain or scalars.can_copy(instruction) or _is_pure_intrinsic(instruction)
