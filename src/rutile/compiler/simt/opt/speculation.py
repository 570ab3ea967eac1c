"""Computes integers and addresses earlier than the kernel does, where the checks before them may yet fail."""

from __future__ import annotations

from collections.abc import Callable

from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Op, Value, constant

_CASTS = (Op.ZEXT, Op.SEXT, Op.TRUNC, Op.BITCAST, Op.PTRTOINT)
_CHOICES = ("llvm.umin", "llvm.umax", "llvm.smin", "llvm.smax", "llvm.usub.sat", "llvm.uadd.sat")


def is_speculatable(instruction: Value) -> bool:
    """Tells whether an instruction gives some number whatever its operands are, once its flags are dropped."""
    op, bits = instruction.op, instruction.type.bits
    if op in (Op.SHL, Op.LSHR, Op.ASHR, Op.UDIV, Op.UREM):
        return bool(bits and instruction.operand(1).constant)
    if op == Op.GEP:
        return True
    if op == Op.CALL:
        return instruction.callee_name.rpartition(".")[0] in _CHOICES
    return op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.ICMP, Op.SELECT, Op.FREEZE, *_CASTS) and bool(bits)


def inputs(instruction: Value) -> list[Value]:
    return instruction.arguments if instruction.op == Op.CALL else instruction.operands


def speculate(builder: Builder, instruction: Value, early: Callable[[Value], Value]) -> Value:
    """Builds such an instruction from the early forms of its inputs, without the flags that could make it poison."""
    op, parts = instruction.op, list(map(early, inputs(instruction)))
    builder.take_line_of(instruction)
    match op:
        case Op.ICMP:
            return builder.compare(instruction.predicate, *parts)
        case Op.SELECT:
            return builder.select(*parts)
        case Op.FREEZE:
            return builder.freeze(*parts)
        case Op.GEP:
            return builder.gep(Type(llvm.GetGEPSourceElementType(instruction)), parts[0], parts[1:])
        case Op.CALL:
            return builder.call(instruction.callee, parts)
    return builder.cast(op, parts[0], instruction.type) if op in _CASTS else builder.binary(op, *parts)


def both(builder: Builder, first: Value, second: Value, holds: bool = True) -> Value:
    """Builds the test that `first` is true and `second` is `holds`. The second may be poison unless the first is."""
    return builder.select(first, second if holds else builder.binary(Op.XOR, second, constant(1, 1)), constant(1, 0))
