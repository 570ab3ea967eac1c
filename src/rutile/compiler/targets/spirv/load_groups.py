"""Keeps the loads of a short loop in flight together.

To save registers, NVIDIA's driver spreads them among their uses, and Vulkan has no way to offer it more. Each iteration
then waits for memory several times. So every loaded value is made to seem to depend on all the others.
"""

from __future__ import annotations

import functools
import operator

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type, TypeKind
from rutile.compiler.llvm.values import Block, Op, Value
from rutile.compiler.targets.spirv import workarounds
from rutile.compiler.targets.spirv.numbers import Number

_LEAST_LOADS, _MOST_BYTES, _MOST_WORK = 6, 128, 6
"""A group's loads, their bytes, and the instructions that their block may have for each."""
_FIXED = (Op.LOAD, Op.STORE, Op.ATOMICRMW, Op.CMPXCHG, Op.CALL)


def tie(module: Module, function: Value) -> None:
    flow = ControlFlow(function)
    for block in filter(set[Block]().union(*flow.bodies.values()).__contains__, flow.order):
        loads, early_uses = _independent_loads(block)
        is_short = len(list(block.instructions())) <= _MOST_WORK * len(loads)
        if len(loads) >= _LEAST_LOADS and is_short and sum(module.size_of(x.type) for x in loads) <= _MOST_BYTES:
            _tie(loads, early_uses)


def _is_read_only_load(instruction: Value) -> bool:
    return instruction.op == Op.LOAD and instruction.has_metadata("invariant.load")


def _is_whole_words(kind: Type) -> bool:
    """Tells whether a type is a number of 32 or 64 bits, or a vector of those."""
    number = kind.element if kind.kind == TypeKind.VECTOR else kind
    return number.bits in (32, 64) or number.kind in (TypeKind.FLOAT, TypeKind.DOUBLE)


def _independent_loads(block: Block) -> tuple[list[Value], list[Value]]:
    """Gives the first loads whose addresses need no other, and what uses them before the last, which can be put off."""
    loads, uses, early_uses = dict[Value, None](), dict[Value, None](), list[Value]()
    for each in block.instructions():
        if any(operand in uses or operand in loads for operand in each.operands):
            if each.op in _FIXED and not _is_read_only_load(each) and not each.callee_name.startswith("llvm.f"):
                break
            uses[each] = None
        elif _is_read_only_load(each) and _is_whole_words(each.type):
            loads[each], early_uses = None, list(uses)
    return list(loads), early_uses


def _tie(loads: list[Value], early_uses: list[Value]) -> None:
    builder, uses = Builder(loads[-1].following), [load.uses for load in loads]
    bits = [Number(builder, load).to_bits() for load in loads]
    zero = functools.reduce(operator.xor, (each.resized(32) for each in bits)) & workarounds.hidden_zero(builder)
    for load, whole, own in zip(loads, bits, uses, strict=True):
        tied = (whole | zero.resized(whole.bits)).cast(Op.BITCAST, load.type).value
        for user, _, index in own:
            user.set_operand(index, tied)
    for each in early_uses:
        builder.move_here(each)
