"""Converts floats to integers with the GPU's own instructions, which saturate as Rust's `as` does.

LLVM adds two comparisons and up to four selections to each.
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
