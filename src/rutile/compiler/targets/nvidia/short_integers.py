"""Does the arithmetic of 8- and 16-bit integers in 32 bits, as C does.

PTX has instructions for 16 bits, but the GPU's registers do not. ptxas masks or permutes around each, and converts
such an integer to a float on a unit that is four times slower. This follows LLVM's optimiser, which narrows all it can.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Kind, Op, Value, constant

_WRAPPING, _BITWISE = (Op.ADD, Op.SUB, Op.MUL, Op.SHL), (Op.AND, Op.OR, Op.XOR, Op.SELECT)
_UNSIGNED = (Op.UDIV, Op.UREM, Op.LSHR, "llvm.umin", "llvm.umax", "llvm.usub.sat")
_SIGNED = (Op.SDIV, Op.SREM, Op.ASHR, "llvm.smin", "llvm.smax")
_COMPUTED = (*_WRAPPING, *_BITWISE, *_UNSIGNED, *_SIGNED, Op.PHI, Op.TRUNC, Op.ZEXT, Op.SEXT)
_CONSUMERS = (Op.ZEXT, Op.SEXT, Op.TRUNC, Op.UITOFP, Op.SITOFP, Op.ICMP)


def widen(module: Module) -> None:
    for function in module.definitions():
        instructions = (each for block in ControlFlow(function).order for each in block.instructions())
        users = [each for each in instructions if not _is_computed(each) and any(map(_is_short, each.operands))]
        words = _Words(function)
        results = [(each, words.replacement(each)) for each in users if each.op in _CONSUMERS]
        others = ((each, *use) for each in users if each.op not in _CONSUMERS for use in enumerate(each.operands))
        operands = [(user, at, words.any(short), short.type) for user, at, short in others if _is_computed(short)]
        for user, at, word, kind in operands:
            user.set_operand(at, Builder(user).cast(Op.TRUNC, word, kind))
        for old, new in results:
            old.replace_uses(new)
    module.run("function(adce)")


def _is_computed(value: Value) -> bool:
    return _is_short(value) and _operation(value) in _COMPUTED


def _is_short(value: Value) -> bool:
    return value.type.bits in (8, 16)


def _operation(value: Value) -> Op | str:
    if value.kind != Kind.INSTRUCTION:
        return ""
    return value.callee_name.rpartition(".")[0] if value.op == Op.CALL else value.op


class _Words:
    """Builds a word for each short integer on demand. Its upper bits are zeros, copies of the sign, or anything."""

    def __init__(self, function: Value) -> None:
        self._function, self._phis = function, dict[Value, Value]()
        self.unsigned, self.signed, self.any = map(functools.cache, (self._unsigned, self._signed, self._any))

    def replacement(self, user: Value) -> Value:
        """Builds a comparison or a conversion of short integers again, from their words."""
        op, builder = user.op, Builder(user)
        if op == Op.ICMP:
            word = self.signed if user.predicate >= Compare.SGT else self.unsigned
            return builder.compare(user.predicate, *map(word, user.operands))
        word = {Op.TRUNC: self.any, Op.ZEXT: self.unsigned, Op.UITOFP: self.unsigned}.get(op, self.signed)
        return builder.cast(Op.TRUNC if 0 < user.type.bits < 32 else op, word(user.operand(0)), user.type)

    def _after(self, value: Value) -> Builder:
        if value.kind != Kind.INSTRUCTION:
            return Builder.at_entry(self._function)
        return Builder(value.block.first_non_phi if value.op == Op.PHI else value.following)

    def _again(self, value: Value, word: Callable[[Value], Value]) -> Value:
        """Builds an instruction's operation on words."""
        op, builder = value.op, Builder(value)
        if op == Op.SELECT:
            return builder.select(value.operand(0), *map(word, value.operands[1:]))
        if op == Op.CALL:
            return builder.call_named(f"{_operation(value)}.i32", types.integer(32), list(map(word, value.arguments)))
        left, right = value.operands
        return builder.binary(op, word(left), (self.unsigned if op in (Op.SHL, Op.ASHR) else word)(right))

    def _any(self, value: Value) -> Value:
        operation = _operation(value)
        if operation == Op.TRUNC:
            source = value.operand(0)
            return self.any(source) if _is_short(source) else Builder(value).resize(source, 32)
        if operation in (*_WRAPPING, *_BITWISE):
            return self._again(value, self.any)
        return self.signed(value) if operation in (*_SIGNED, Op.SEXT) else self.unsigned(value)

    def _unsigned(self, value: Value) -> Value:
        operation = _operation(value)
        if operation == Op.PHI:
            if value not in self._phis:  # It is known before its inputs are built, since they may need it.
                self._phis[value] = Builder(value).phi(types.integer(32))
                for each, block in value.incoming:
                    add_incoming(self._phis[value], self.unsigned(each), block)
            return self._phis[value]
        if operation == Op.ZEXT and _is_short(value.operand(0)):
            return self.unsigned(value.operand(0))
        if operation in (*_UNSIGNED, *_BITWISE) or (operation in _WRAPPING and _cannot_wrap(value)):
            return self._again(value, self.unsigned)
        if operation in _COMPUTED and operation != Op.ZEXT:
            word = self.any(value)
            return self._after(word).binary(Op.AND, word, constant(32, (1 << value.type.bits) - 1))
        return self._after(value).resize(value, 32)

    def _signed(self, value: Value) -> Value:
        operation = _operation(value)
        if operation == Op.SEXT and _is_short(value.operand(0)):
            return self.signed(value.operand(0))
        if operation in (*_SIGNED, *_BITWISE) or (operation in _WRAPPING and llvm.GetNSW(value)):
            return self._again(value, self.signed)
        source = self.any(value) if operation in _COMPUTED and operation != Op.SEXT else value
        builder = self._after(source)
        return builder.cast(Op.SEXT, builder.resize(source, value.type.bits), types.integer(32))


def _cannot_wrap(value: Value) -> bool:
    return bool(llvm.GetNUW(value)) or is_distance(value)


def is_distance(value: Value) -> bool:
    """Tells whether a value is the greater of two unsigned numbers less the smaller, as `abs_diff` is."""
    if value.op != Op.SUB or list(map(_operation, value.operands)) != ["llvm.umax", "llvm.umin"]:
        return False
    return set(value.operand(0).arguments) == set(value.operand(1).arguments)
