"""Converts floats to integers with the GPU's own instructions, which saturate as Rust's `as` does.

LLVM adds two comparisons and up to four selections to each. It also takes twice the instructions for `round`.
"""

from __future__ import annotations

import re

from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import FloatCompare
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant

_NAME = re.compile(r"llvm\.fpto([su])i\.sat\.i(8|16|32|64)\.f(32|64)")


def lower(module: Module) -> None:
    for function in module.declarations():
        if match := _NAME.fullmatch(function.name):
            for call in function.calls:
                value = _unclamped(call.arguments[0], match[1], int(match[2]))
                call.erase(_converted(Builder(call), value, match[1], int(match[2]), int(match[3])))
    for function in module.declarations():
        if function.name in ("llvm.round.f32", "llvm.round.f64"):
            for call in function.calls:
                call.erase(_rounded(Builder(call), call.arguments[0], function.name[-3:]))


def extract_bytes(module: Module) -> None:
    """Takes a byte out of a word before it is converted to a float. ptxas would do both at once, on a slower unit."""
    for conversion in [each for each in module.instructions() if each.op == Op.UITOFP]:
        word = byte = conversion.operand(0)
        if is_masked := byte.op == Op.AND and byte.operand(1).constant == 255:
            word = byte.operand(0)
        word, shift = (word.operand(0), word.operand(1).constant) if word.op == Op.LSHR else (word, 0)
        if word.type.bits == 32 and shift is not None and shift in ((0, 8, 16, 24) if is_masked else (24,)):
            text = f"prmt.b32 $0, $1, 0, {0x7770 + shift // 8};"
            conversion.set_operand(0, Builder(conversion).assembly(text, "=r,r", word.type, [word], effects=False))


def _unclamped(value: Value, sign: str, bits: int) -> Value:
    """Leaves out a `clamp` whose ends are no nearer than those at which the conversion saturates."""
    if value.op != Op.SELECT or (test := value.operand(0)).op != Op.FCMP:
        return value
    _, end, inner = value.operands
    least, most = (0, (1 << bits) - 1) if sign == "u" else (-(1 << bits - 1), (1 << bits - 1) - 1)
    if test.operands != [inner, end] or (number := end.float_constant) is None:
        return value
    is_beyond = {FloatCompare.OLT: number <= least, FloatCompare.OGT: number >= most}.get(test.float_predicate)
    return _unclamped(inner, sign, bits) if is_beyond else value


def _rounded(builder: Builder, value: Value, kind: str) -> Value:
    """Rounds a half away from zero. The sum is rounded towards zero, so that just under a half does not become one."""
    half, letter = ("0f3F000000", "f") if kind == "f32" else ("0d3FE0000000000000", "d")
    steps = f"copysign.{kind} t, $1, {half}; add.rz.{kind} t, $1, t; cvt.rzi.{kind}.{kind} $0, t;"
    return builder.assembly(f"{{ .reg .{kind} t; {steps} }}", f"={letter},{letter}", value.type, [value], effects=False)


def _converted(builder: Builder, value: Value, sign: str, bits: int, float_bits: int) -> Value:
    width = max(bits, 32)
    text = f"cvt.rzi.{sign}{width}.f{float_bits} $0, $1;"
    if (sign, width, float_bits) == ("u", 64, 32):  # Only the conversion between 32 bits gives 0 for NaN.
        text = "{ .reg .f32 t; max.f32 t, $1, 0f00000000; cvt.rzi.u64.f32 $0, t; }"
    elif 64 in (width, float_bits):
        text = f"{{ .reg .pred p; setp.nan.f{float_bits} p, $1, $1; {text} selp.b{width} $0, 0, $0, p; }}"
    constraints = f"={'r' if width == 32 else 'l'},{'f' if float_bits == 32 else 'd'}"
    result = builder.assembly(text, constraints, types.integer(width), [value], effects=False)
    if bits < width:
        ends = {"smin": (1 << bits - 1) - 1, "smax": -(1 << bits - 1)} if sign == "s" else {"umin": (1 << bits) - 1}
        for name, end in ends.items():
            result = builder.call_named(f"llvm.{name}.i32", result.type, [result, constant(32, end)])
    return builder.cast(Op.TRUNC, result, types.integer(bits))
