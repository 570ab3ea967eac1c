"""Puts a thread's instructions in the order that takes the fewest registers: each just before its first use.

They are emitted one tile at a time, and ptxas spills rather than stray far from that order.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import Effect
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Op, Value

_FIXED = (Op.PHI, Op.ALLOCA, Op.LOAD, Op.STORE, Op.ATOMICRMW, Op.CMPXCHG, Op.FENCE)
_PURE_CALLS = ("llvm.fma", "llvm.fabs", "llvm.maxnum", "llvm.minnum", "llvm.maximumnum", "llvm.minimumnum")
_LOADS_IN_A_BATCH = 4


def order_by_use(function: Value, batches_loads: bool) -> None:
    """Batches are for Vulkan, where a masked store is a branch, and NVIDIA's driver moves no load up past one."""
    for block in function.blocks:
        loads = _order(block)
        for start in range(0, len(loads), _LOADS_IN_A_BATCH) if batches_loads else ():
            _start_together(*loads[start : start + _LOADS_IN_A_BATCH])


def _start_together(first: Value, *others: Value) -> None:
    """Moves loads of inputs up to an earlier one, each with the arithmetic that gives its address and its mask."""
    for load in others:
        instructions, needed = list(first.block.instructions()), [load]
        between = instructions[instructions.index(first) + 1 : instructions.index(load)]
        for instruction in reversed(between):
            if any(instruction in each.operands for each in needed):
                needed.insert(0, instruction)
        if all(map(_is_pure, needed[:-1])):
            builder = Builder(next((each for each in between if each not in needed), load.following))
            for instruction in needed:
                builder.move_here(instruction)
            first = load


def _effect(instruction: Value) -> Effect | None:
    entry = intrinsics.TABLE.find(intrinsics.name_of(instruction))
    return entry.effect if entry else None


def _is_pure(instruction: Value) -> bool:
    if instruction.op == Op.CALL:
        return instruction.callee_name.startswith(_PURE_CALLS) or _effect(instruction) == Effect.PURE
    return instruction.op not in _FIXED


def _order(block: Block) -> list[Value]:
    """Loads of inputs move too, if only stores follow. Those before a reduction must all be in flight together.

    Gives the loads that have moved, in their new order.
    """
    *instructions, end = block.instructions()
    waiting, only_stores_follow = set(filter(_is_pure, instructions)), False
    for instruction in reversed(instructions):
        name = intrinsics.name_of(instruction)
        only_stores_follow |= name.startswith(("store_global", "scatter"))
        if _effect(instruction) == Effect.COLLECTIVE:
            break
        if only_stores_follow and name.startswith("load_constant"):
            waiting.add(instruction)
    builder, loads = Builder(end), {each for each in waiting if not _is_pure(each)}

    def place(instruction: Value) -> None:
        path = [instruction]
        while path:
            if operand := next((each for each in path[-1].operands if each in waiting), None):
                waiting.remove(operand)
                path.append(operand)
            else:
                builder.move_here(path.pop())

    for instruction in [each for each in instructions if each not in waiting and each.op != Op.PHI]:
        place(instruction)
    for instruction in instructions:
        if instruction in waiting:
            waiting.remove(instruction)
            place(instruction)
    return [each for each in block.instructions() if each in loads]
