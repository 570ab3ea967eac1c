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


def order_by_use(function: Value) -> None:
    for block in function.blocks:
        _order(block)


def _effect(instruction: Value) -> Effect | None:
    entry = intrinsics.TABLE.find(intrinsics.name_of(instruction))
    return entry.effect if entry else None


def _is_pure(instruction: Value) -> bool:
    if instruction.op == Op.CALL:
        return instruction.callee_name.startswith(_PURE_CALLS) or _effect(instruction) == Effect.PURE
    return instruction.op not in _FIXED


def _order(block: Block) -> None:
    """Loads of inputs move too, if only stores follow. Those before a reduction must all be in flight together."""
    *instructions, end = block.instructions()
    waiting, only_stores_follow = set(filter(_is_pure, instructions)), False
    for instruction in reversed(instructions):
        name = intrinsics.name_of(instruction)
        only_stores_follow |= name.startswith(("store_global", "scatter"))
        if _effect(instruction) == Effect.COLLECTIVE:
            break
        if only_stores_follow and name.startswith("load_constant"):
            waiting.add(instruction)
    builder = Builder(end)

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
