"""Calls our own routines for the arithmetic that Vulkan lacks, or computes too loosely.

They are in `crates/routines/src/vulkan`. Floats of 16 bits are only ever stored: their arithmetic is done in `f32`.
"""

from __future__ import annotations

import re

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import mathematics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import FastMath
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Op, Value, undefined
from rutile.compiler.targets.reports import ROUTINE
from rutile.compiler.targets.spirv import calls
from rutile.compiler.targets.spirv.numbers import Number

ABSENT = ("j0", "j1", "y0", "y1")
"""The functions of the C library that have no routine."""

_FAST = {"sinf": "Sin", "cosf": "Cos", "tanf": "Tan", "expf": "Exp", "exp2f": "Exp2", "logf": "Log", "log2f": "Log2"}
_OF_ROUTINES = intrinsics.PREFIX + "float."
"""How routines name LLVM's intrinsics, which stable Rust cannot."""
_HALVES = (TypeKind.HALF, TypeKind.BFLOAT)
_ARITHMETIC = (Op.FADD, Op.FSUB, Op.FMUL, Op.FDIV, Op.FREM, Op.FNEG, Op.FCMP)
_CONVERSIONS = (Op.FPEXT, Op.FPTRUNC, Op.FPTOUI, Op.FPTOSI, Op.UITOFP, Op.SITOFP)
_DIVISIONS = (Op.UDIV, Op.UREM, Op.SDIV, Op.SREM)
_SATURATING = re.compile(r"llvm\.fpto([su])i\.sat\.")


def supply(module: Module, device: VulkanTarget, fast_math: bool) -> None:
    """Rewrites what needs a routine. The routines may need more, so this is repeated after each linking."""
    for function in module.declarations():
        name = function.name.replace(_OF_ROUTINES, "llvm.")
        if mathematics.is_c_function(in_c := name.removeprefix(mathematics.LIBDEVICE)):
            name = mathematics.canonical(in_c)
        if name != function.name:
            function.replace_uses(module.declare(name, function.value_type))
    widen_halves(module)
    for function in module.declarations():
        if match := _SATURATING.match(function.name):
            for call in function.calls:
                call.erase(_saturated(Number(Builder(call), call.operand(0)), call.type, match[1] == "s").value)
        elif function.name.startswith("llvm.sincos."):
            for call in function.calls:
                sine, cosine = (_call_function(call, name, fast_math, call.type.member(0)) for name in ("sin", "cos"))
                builder = Builder(call)
                call.erase(builder.insert(builder.insert(undefined(call.type), sine, 0), cosine, 1))
        elif routine := _routine_for(function.name, device):
            for call in function.calls:
                call.erase(_call_function(call, routine, fast_math, call.type))
    is_exact = "exact_division" in device.features
    for each in list(module.instructions()):
        op = each.op
        if op == Op.FREM or (op == Op.FDIV and not is_exact and not _may_approximate(each)):
            each.erase(_call(each, "fmod" if op == Op.FREM else _division(each, device), each.type, each.operands))
        elif (op in _DIVISIONS or op in _CONVERSIONS) and max(each.type.bits, each.operand(0).type.bits) > 64:
            each.erase(_on_wide_integers(each))


def _routine_for(function: str, device: VulkanTarget) -> str:
    if function.startswith("llvm.sqrt."):
        return "" if "exact_division" in device.features else "sqrt"
    if function.startswith("llvm.fma."):
        # The portable target is for real GPUs, which all fuse.
        return "" if device.features & {"fma", "fusing"} or not device.subgroup_size else "fused"
    name = mathematics.library_name(function) or ""
    stem = name if name in (*mathematics.LIBRARY, "powi", "ldexp") else name.removesuffix("f")
    return "" if stem in ABSENT else stem


def _division(instruction: Value, device: VulkanTarget) -> str:
    """Where subnormal numbers may be flushed anyway, the rare path of each division can be a fifth as long."""
    return (
        "divide_normal"
        if instruction.type.kind == TypeKind.FLOAT and "denormals32" not in device.features
        else "divide"
    )


def _may_approximate(instruction: Value) -> bool:
    return instruction.type.kind == TypeKind.FLOAT and FastMath.APPROXIMATE in llvm.GetFastMathFlags(instruction)


def _call_function(call: Value, routine: str, fast_math: bool, kind: types.Type) -> Value:
    own = _FAST.get(f"{routine}f") if fast_math and kind.kind == TypeKind.FLOAT else None
    if own or (routine == "sqrt" and _may_approximate(call)):
        return calls.native(Builder(call), f"glsl.{own or 'Sqrt'}", kind, call.arguments)
    return _call(call, routine, kind, call.arguments)


def _call(before: Value, routine: str, kind: types.Type, arguments: list[Value]) -> Value:
    """Calls a routine for the type of its result, or else of its first argument."""
    width = calls.suffix(arguments[0].type if kind.bits else kind)
    return Builder(before).call_named(f"{ROUTINE}vulkan_{routine}_{width}", kind, arguments)


def _saturated(x: Number, kind: types.Type, is_signed: bool) -> Number:
    """Converts a float as Rust's `as` does."""
    end = 1 << kind.bits - is_signed
    result = x.cast(Op.FPTOSI if is_signed else Op.FPTOUI, kind).unless(x.test("oge", float(end)), end - 1)
    if is_signed:
        return result.unless(x.test("ole", -float(end)), -end).unless(x.test("uno", x), 0)
    return result.unless(x.test("ule", 0.0), 0)


def _on_wide_integers(instruction: Value) -> Value:
    op, kind, builder, wide = instruction.op, instruction.type, Builder(instruction), types.integer(128)
    if op in (Op.FPTOUI, Op.FPTOSI):
        return builder.resize(_call(instruction, "to_i128", wide, instruction.operands), kind.bits)
    is_signed = op in (Op.SDIV, Op.SREM, Op.SITOFP)
    operands = [Number(builder, each).resized(128, is_signed).value for each in instruction.operands]
    if op in _DIVISIONS:
        return builder.resize(builder.call_named(f"{ROUTINE}vulkan_{op.name.lower()}", wide, operands), kind.bits)
    return _call(instruction, "from_i128" if is_signed else "from_u128", kind, operands)


def widen_halves(module: Module) -> None:
    """Computes on `half` and `bfloat` in `f32`. That rounds sums, products, quotients and roots as if only once."""
    for each in list(module.instructions()):
        op = each.op
        if op not in _ARITHMETIC and op not in _CONVERSIONS and not each.callee_name.startswith("llvm."):
            continue
        operands = each.arguments if op == Op.CALL else each.operands
        if not any(value.type.kind in _HALVES for value in (each, *operands)):
            continue
        builder, single = Builder(each), types.floating("f32")
        wide = [_widened(Number(builder, x)) if x.type.kind in _HALVES else x for x in operands]
        kind = single if each.type.kind in _HALVES else each.type
        if op == Op.CALL:
            result = builder.call_named(re.sub(r"\.b?f16\b", ".f32", each.callee_name), kind, wide)
        elif op == Op.FCMP:
            result = builder.compare_floats(each.float_predicate, *wide)
        elif op in _CONVERSIONS:
            result = builder.cast(op, wide[0], kind)
        else:
            result = builder.negate(*wide) if op == Op.FNEG else builder.binary(op, *wide)
        each.erase(result if kind == each.type else _narrowed(Number(builder, result), each.type))


def _widened(half: Number) -> Value:
    if half.value.type.kind == TypeKind.BFLOAT:
        return (half.to_bits().resized(32) << 16).cast(Op.BITCAST, types.floating("f32")).value
    return half.builder.call_named(intrinsics.PREFIX + "f16_to_f32", types.floating("f32"), [half.to_bits().value])


def _narrowed(single: Number, kind: types.Type) -> Value:
    if kind.kind == TypeKind.BFLOAT:
        bits = single.to_bits()
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return nearest.unless(single.test("uno", single), 0x7FFF).resized(16).cast(Op.BITCAST, kind).value
    half = single.builder.call_named(intrinsics.PREFIX + "f32_to_f16", types.integer(16), [single.value])
    return single.builder.cast(Op.BITCAST, half, kind)
