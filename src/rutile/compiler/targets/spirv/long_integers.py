"""Computes on integers of more than 64 bits, as lists of 32-bit words. Routines divide them."""

from __future__ import annotations

from collections.abc import Sequence

from rutile.compiler.llvm.values import Compare, Op, Value
from rutile.compiler.targets.spirv.binary import Binary, Id
from rutile.compiler.targets.spirv.emitter import Emitter, Field


def compute(emitter: Emitter, instruction: Value, name: str) -> Sequence[Id]:
    """Writes a binary operator, whose instruction for one word is `name`."""
    out, op, kind = emitter.out, instruction.op, instruction.type
    if op in (Op.SHL, Op.LSHR, Op.ASHR):
        return _shift(emitter, instruction)
    a, b = (_words(emitter, each) for each in instruction.operands)
    if op == Op.MUL:
        words = _product(out, a, b)
    elif op in (Op.ADD, Op.SUB):
        words, carry = [], out.number(out.long, 0)
        for x, y in zip(a, b, strict=True):
            total = out.op("IAdd", out.op(name, _long(out, x), _long(out, y)), carry)
            words.append(out.make("UConvert", out.word, total))
            carry = out.op_with("ShiftRightArithmetic", total, 32)
    else:
        words = [out.op(name, x, y) for x, y in zip(a, b, strict=True)]
    return emitter.assemble([(word, 32) for word in words], kind)


def _words(emitter: Emitter, value: Value) -> list[Id]:
    return [word for word, _ in emitter.fields(emitter.parts(value), value.type)]


def _long(out: Binary, word: Id) -> Id:
    return out.make("UConvert", out.long, word)


def _product(out: Binary, a: list[Id], b: list[Id]) -> list[Id]:
    """Multiplies as at school. Most such products are of numbers that were widened, whose zeros cost nothing."""
    zero = out.u32(0)
    words = [zero] * len(a)
    for row, x in enumerate(a):
        carry = zero
        for place, y in enumerate(b[: len(a) - row] if x != zero else (), row):
            if y != zero or carry != zero:
                total = out.op("IMul", _long(out, x), _long(out, y))
                for addend in (each for each in (words[place], carry) if each != zero):
                    total = out.op("IAdd", total, _long(out, addend))
                words[place] = out.make("UConvert", out.word, total)
                carry = out.make("UConvert", out.word, out.op_with("ShiftRightLogical", total, 32))
    return words


def sign_extended(emitter: Emitter, fields: list[Field], bits: int) -> list[Field]:
    """Adds at least `bits` copies of the sign."""
    out, (top, count) = emitter.out, fields[-1]
    sign = out.op_with("ShiftRightArithmetic", out.op_with("ShiftLeftLogical", top, 32 - count), 31)
    return fields + [(sign, 32)] * (bits // 32 + 1)


def _shift(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    """Shifts by a constant by regrouping the bits, and by anything else in one step for each bit of the count."""
    out, op, kind, (value, count) = emitter.out, instruction.op, instruction.type, instruction.operands

    def moved(parts: Sequence[Id], distance: int) -> Sequence[Id]:
        fields = emitter.fields(parts, kind)
        fields = sign_extended(emitter, fields, distance) if op == Op.ASHR else fields
        return emitter.assemble(fields, kind, -distance if op == Op.SHL else distance)

    parts = emitter.parts(value)
    if (known := count.constant) is not None:
        return moved(parts, min(known, kind.bits))
    for distance in (1 << bit for bit in range((kind.bits - 1).bit_length())):
        is_set = out.test("INotEqual", out.op_with("BitwiseAnd", emitter.low_word(count), distance), out.u32(0))
        parts = [out.select(is_set, a, b) for a, b in zip(moved(parts, distance), parts, strict=True)]
    return parts


def compare(emitter: Emitter, instruction: Value, name: str) -> Id:
    """Lets the highest words that differ decide. `name` is the instruction for the highest of all."""
    out, sides = emitter.out, [_words(emitter, each) for each in instruction.operands]
    if instruction.predicate >= Compare.SGT and (spare := -instruction.operand(0).type.bits % 32):
        sides = [[*words[:-1], out.op_with("ShiftLeftLogical", words[-1], spare)] for words in sides]
    result = 0
    for index, (a, b) in enumerate(zip(*sides, strict=True), 1):
        own = out.test(name if index == len(sides[0]) else name.replace("S", "U"), a, b)
        result = out.select(out.test("IEqual", a, b), result, own) if result else own
    return result
