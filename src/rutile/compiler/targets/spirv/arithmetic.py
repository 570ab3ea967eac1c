"""Writes the instructions that compute on numbers, or move them between vectors and structs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.enums import FastMath
from rutile.compiler.llvm.values import Compare, Kind, Op, Value
from rutile.compiler.targets.spirv import long_integers
from rutile.compiler.targets.spirv.binary import Id
from rutile.compiler.targets.spirv.emitter import Emitter, Rule

_INTEGER = {
    Op.ADD: "IAdd",
    Op.SUB: "ISub",
    Op.MUL: "IMul",
    Op.UDIV: "UDiv",
    Op.SDIV: "SDiv",
    Op.UREM: "UMod",
    Op.SREM: "SDiv",
    Op.SHL: "ShiftLeftLogical",
    Op.LSHR: "ShiftRightLogical",
    Op.ASHR: "ShiftRightArithmetic",
    Op.AND: "BitwiseAnd",
    Op.OR: "BitwiseOr",
    Op.XOR: "BitwiseXor",
}
_LOGICAL = {
    **dict.fromkeys((Op.AND, Op.MUL), "LogicalAnd"),
    **dict.fromkeys((Op.XOR, Op.ADD, Op.SUB), "LogicalNotEqual"),
    Op.OR: "LogicalOr",
}
_FLOAT = {Op.FADD: "FAdd", Op.FSUB: "FSub", Op.FMUL: "FMul", Op.FDIV: "FDiv", Op.FNEG: "FNegate"}
_CONVERSIONS = {
    Op.FPTOUI: "ConvertFToU",
    Op.FPTOSI: "ConvertFToS",
    Op.UITOFP: "ConvertUToF",
    Op.SITOFP: "ConvertSToF",
    Op.FPEXT: "FConvert",
    Op.FPTRUNC: "FConvert",
}
_RELATIONS = {
    "EQ": "Equal",
    "NE": "NotEqual",
    "GT": "GreaterThan",
    "GE": "GreaterThanEqual",
    "LT": "LessThan",
    "LE": "LessThanEqual",
}


def _unsigned(emitter: Emitter, value: Value) -> Id:
    return emitter.low_word(value) if value.type.bits == 1 else emitter.one(value)


def signed(emitter: Emitter, value: Value) -> Id:
    """Gives an integer of up to 64 bits with its sign in the spare ones."""
    out, bits = emitter.out, value.type.bits or 64
    number, spare = _unsigned(emitter, value), -bits % 32
    if value.kind == Kind.INTEGER:
        return out.number(out.type_of[number], value.signed_constant or 0)
    if not spare:
        return number
    return out.op_with("ShiftRightArithmetic", out.op_with("ShiftLeftLogical", number, spare), spare)


def _fitted(emitter: Emitter, number: Id, kind: types.Type) -> Id:
    """Cuts or widens an integer to a type of up to 64 bits."""
    out, (part,) = emitter.out, emitter.shape(kind)
    number = out.convert("UConvert", out.word if part.bits <= 32 else out.long, number)
    if part.bits % 32:
        number = out.op_with("BitwiseAnd", number, (1 << part.bits) - 1)
    return out.test("INotEqual", number, out.u32(0)) if part.bits == 1 else number


def _integer(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    out, op, kind, operands = emitter.out, instruction.op, instruction.type, instruction.operands
    if kind.bits > 64:
        return long_integers.compute(emitter, instruction, _INTEGER[op])
    if kind.bits == 1 and op in _LOGICAL:
        return [out.op(_LOGICAL[op], *map(emitter.one, operands))]
    read = signed if op in (Op.SDIV, Op.SREM, Op.ASHR) else _unsigned
    a, b = read(emitter, operands[0]), (_unsigned if op == Op.ASHR else read)(emitter, operands[1])
    # A driver folds a sum into an address, and cannot know that these bits are apart.
    is_sum = op == Op.OR and operands[1].kind == Kind.INTEGER and llvm.GetIsDisjoint(instruction)
    result = out.op("IAdd" if is_sum else _INTEGER[op], a, b)
    if op == Op.SREM:  # Vulkan's own remainder is undefined for negative numbers.
        result = out.op("ISub", a, out.op("IMul", result, b))
    stays_within = op in (Op.AND, Op.OR, Op.XOR, Op.LSHR, Op.UDIV, Op.UREM) and kind.bits > 1
    return [result if stays_within else _fitted(emitter, result, kind)]


def _compare(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    predicate, (a, b) = instruction.predicate, instruction.operands
    name = (predicate.name[0] if len(predicate.name) == 3 else "I") + _RELATIONS[predicate.name[-2:]]
    if a.type.bits > 64:
        return [long_integers.compare(emitter, instruction, name)]
    if emitter.is_narrow(a) and emitter.spaces.of(a) == emitter.spaces.of(b):
        return [emitter.out.test(name.replace("U", "S"), emitter.low_word(a), emitter.low_word(b))]
    read = signed if predicate >= Compare.SGT else _unsigned
    return [emitter.out.test(name, read(emitter, a), read(emitter, b))]


def _resize(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    out, source, kind = emitter.out, instruction.operand(0), instruction.type
    if max(source.type.bits, kind.bits) > 64:
        fields = emitter.fields(emitter.parts(source), source.type)
        if instruction.op == Op.SEXT:
            fields = long_integers.sign_extended(emitter, fields, kind.bits)
        return emitter.assemble(fields, kind)
    if instruction.op == Op.SEXT:
        return [_fitted(emitter, out.convert("SConvert", emitter.shape(kind)[0].kind, signed(emitter, source)), kind)]
    if instruction.op == Op.ZEXT:
        return [out.convert("UConvert", emitter.shape(kind)[0].kind, _unsigned(emitter, source))]
    return [_fitted(emitter, _unsigned(emitter, source), kind)]


def _reinterpret(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    source, kind = instruction.operand(0), instruction.type
    parts, before, after = emitter.parts(source), emitter.shape(source.type), emitter.shape(kind)
    if [part.bits for part in before] == [part.bits for part in after] and all(part.bits > 1 for part in after):
        return [emitter.out.convert("Bitcast", part.kind, value) for part, value in zip(after, parts, strict=True)]
    return emitter.assemble(emitter.fields(parts, source.type), kind)


def _float(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    name, operands = _FLOAT[instruction.op], instruction.operands
    if name == "FDiv" and (zero := operands[1].float_constant) == 0:  # lavapipe takes this quotient for undefined.
        name, operands[1] = "FMul", Value(llvm.ConstReal(instruction.type, math.copysign(math.inf, zero)))
    result = emitter.out.op(name, *map(emitter.one, operands))
    if instruction.op != Op.FNEG and FastMath.REASSOCIATE not in llvm.GetFastMathFlags(instruction):
        emitter.out.decorate(result, "NoContraction")
    return [result]


def _compare_floats(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    out, name, operands = emitter.out, instruction.float_predicate.name, instruction.operands
    if name not in ("ORD", "UNO"):
        return [out.test(("FOrd" if name[0] == "O" else "FUnord") + _RELATIONS[name[1:]], *map(emitter.one, operands))]
    either = out.op("LogicalOr", *(out.test("IsNan", emitter.one(each)) for each in operands))
    return [either if name == "UNO" else out.op("LogicalNot", either)]


def _convert(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    out, op, source, (part,) = emitter.out, instruction.op, instruction.operand(0), emitter.shape(instruction.type)
    if op == Op.UITOFP and source.type.bits == 1:  # A selection is faster.
        one, zero = (emitter.one(Value(llvm.ConstReal(instruction.type, each))) for each in (1.0, 0.0))
        return [out.select(emitter.one(source), one, zero)]
    kind = out.word if part.kind == out.boolean else part.kind
    result = out.make(_CONVERSIONS[op], kind, (signed if op == Op.SITOFP else _unsigned)(emitter, source))
    out.decorate(result, "NoContraction")  # Otherwise a driver drops a conversion there and back.
    return [_fitted(emitter, result, instruction.type) if instruction.type.bits else result]


def _select(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    test, *sides = instruction.operands
    first, second = (emitter.parts_for(instruction, side) for side in sides)
    return [emitter.out.select(emitter.one(test), a, b) for a, b in zip(first, second, strict=True)]


def _freeze(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    """Clears the spare bits, which an undefined value may have set."""
    parts, kind = emitter.parts_for(instruction, instruction.operand(0)), instruction.type
    return [_fitted(emitter, parts[0], kind)] if 1 < kind.bits < 64 else parts


def _member(emitter: Emitter, instruction: Value) -> slice:
    """Finds the parts of the member that an instruction extracts or inserts."""
    kind, start = instruction.operand(0).type, 0
    is_vector = instruction.op in (Op.EXTRACTELEMENT, Op.INSERTELEMENT)
    for index in [(instruction.operands[-1].constant or 0) % kind.count] if is_vector else instruction.indices:
        start += emitter.first_parts(kind)[index]
        kind = kind.member(index)
    return slice(start, start + len(emitter.shape(kind)))


def _insert(emitter: Emitter, instruction: Value) -> Sequence[Id]:
    parts = list(emitter.parts(instruction.operand(0)))
    parts[_member(emitter, instruction)] = emitter.parts(instruction.operand(1))
    return parts


RULES: dict[Op, Rule] = {
    **dict.fromkeys(_INTEGER, _integer),
    **dict.fromkeys(_FLOAT, _float),
    **dict.fromkeys((Op.TRUNC, Op.ZEXT, Op.SEXT, Op.PTRTOINT, Op.INTTOPTR), _resize),
    **dict.fromkeys(_CONVERSIONS, _convert),
    **dict.fromkeys((Op.EXTRACTVALUE, Op.EXTRACTELEMENT), lambda e, each: e.parts(each.operand(0))[_member(e, each)]),
    **dict.fromkeys((Op.INSERTVALUE, Op.INSERTELEMENT), _insert),
    Op.BITCAST: _reinterpret,
    Op.ICMP: _compare,
    Op.FCMP: _compare_floats,
    Op.SELECT: _select,
    Op.FREEZE: _freeze,
}
