"""Converts floats to integers with the GPU's own instructions, which saturate as Rust's `as` does.

LLVM adds two comparisons and up to four selections to each. It also takes twice the instructions for `round`.
"""

from __future__ import annotations

import re

from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant

_NAME = re.compile(r"llvm\.fpto([su])i\.sat\.i(8|16|32|64)\.f(32|64)")


def lower(module: Module) -> None:
    for function in module.declarations():
        if match := _NAME.fullmatch(function.name):
            for call in function.calls:
                call.erase(_converted(Builder(call), call.arguments[0], match[1], int(match[2]), int(match[3])))
        elif function.name in ("llvm.round.f32", "llvm.round.f64"):
            for call in function.calls:
                call.erase(_rounded(Builder(call), call.arguments[0], function.name[-3:]))


def _rounded(builder: Builder, value: Value, kind: str) -> Value:
    """Rounds a half away from zero. The sum is rounded towards zero, so that just under a half does not become one."""
    half, letter = ("0f3F000000", "f") if kind == "f32" else ("0d3FE0000000000000", "d")
    steps = f"copysign.{kind} t, $1, {half}; add.rz.{kind} t, $1, t; cvt.rzi.{kind}.{kind} $0, t;"
    return builder.assembly(f"{{ .reg .{kind} t; {steps} }}", f"={letter},{letter}", value.type, [value], effects=False)


def _converted(builder: Builder, value: Value, sign: str, bits: int, float_bits: int) -> Value:
    width = max(bits, 32)
    text = f"cvt.rzi.{sign}{width}.f{float_bits} $0, $1;"
    if 64 in (width, float_bits):  # Only the conversion between 32 bits gives 0 for NaN.
        text = f"{{ .reg .pred p; setp.nan.f{float_bits} p, $1, $1; {text} selp.b{width} $0, 0, $0, p; }}"
    constraints = f"={'r' if width == 32 else 'l'},{'f' if float_bits == 32 else 'd'}"
    result = builder.assembly(text, constraints, types.integer(width), [value], effects=False)
    if bits < width:
        ends = {"smin": (1 << bits - 1) - 1, "smax": -(1 << bits - 1)} if sign == "s" else {"umin": (1 << bits) - 1}
        for name, end in ends.items():
            result = builder.call_named(f"llvm.{name}.i32", result.type, [result, constant(32, end)])
    return builder.cast(Op.TRUNC, result, types.integer(bits))
