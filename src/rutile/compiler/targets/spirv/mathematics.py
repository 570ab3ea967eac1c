"""Calls our own routines for the arithmetic that Vulkan lacks, or computes too loosely.

They are in `crates/routines/src/vulkan`. Floats of 16 bits are only ever stored: their arithmetic is done in `f32`.
"""

from __future__ import annotations

import re

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import mathematics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Block, Op, Value, undefined
from rutile.compiler.targets.reports import ROUTINE
from rutile.compiler.targets.spirv import calls, divisions, fusing
from rutile.compiler.targets.spirv.numbers import Number

ABSENT = ("j0", "j1", "y0", "y1")
"""The functions of the C library that have no routine."""

_FAST = {"sinf": "Sin", "cosf": "Cos", "tanf": "Tan", "expf": "Exp", "exp2f": "Exp2", "logf": "Log", "log2f": "Log2"}
_SINES = ("sin", "cos")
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
    divisions.lower(module, device)
    _join_sines(module, fast_math)
    fusing.lower(module, device)
    for function in module.declarations():
        if match := _SATURATING.match(function.name):
            for call in function.calls:
                call.erase(_saturated(Number(Builder(call), call.operand(0)), call.type, match[1] == "s").value)
        elif routine := _routine_for(function.name, device):
            for call in function.calls:
                call.erase(_call_function(call, routine, fast_math, call.type))
    for each in list(module.instructions()):
        op = each.op
        if op == Op.FREM:
            each.erase(_call(each, "fmod", each.type, each.operands))
        elif (op in _DIVISIONS or op in _CONVERSIONS) and max(each.type.bits, each.operand(0).type.bits) > 64:
            each.erase(_on_wide_integers(each))


def _join_sines(module: Module, fast_math: bool) -> None:
    """Has the sine and the cosine of one angle share its reduction."""
    for function in module.declarations():
        for call in function.calls if function.name.startswith("llvm.sincos.") else ():
            builder, kind = Builder(call), call.operand(0).type
            sine, cosine = (builder.call_named(f"llvm.{n}.{calls.suffix(kind)}", kind, call.arguments) for n in _SINES)
            call.erase(builder.insert(builder.insert(undefined(call.type), sine, 0), cosine, 1))
    names = {each: (mathematics.library_name(each.name) or "").removesuffix("f") for each in module.declarations()}
    groups: dict[tuple[Block, Value], list[Value]] = {}
    for each in module.instructions() if set(_SINES) <= set(names.values()) else ():
        if each.op == Op.CALL and names.get(each.callee) in _SINES:
            groups.setdefault((each.block, each.operand(0)), []).append(each)
    for first, *others in groups.values():
        if others and not (fast_math and first.type.kind == TypeKind.FLOAT):
            routine = f"{ROUTINE}vulkan_sincos_{calls.suffix(first.type)}"
            both = Builder(first).call_named(routine, types.struct([first.type] * 2), first.arguments)
            for call in (first, *others):
                call.erase(Builder(call).extract(both, _SINES.index(names[call.callee])))


def _routine_for(function: str, device: VulkanTarget) -> str:
    if function.startswith("llvm.fma."):
        return "fused" if fusing.is_lacking(device) else ""
    name = mathematics.library_name(function) or ""
    stem = name if name in (*mathematics.LIBRARY, "powi", "ldexp") else name.removesuffix("f")
    return "" if stem in ABSENT else stem


def _call_function(call: Value, routine: str, fast_math: bool, kind: types.Type) -> Value:
    own = _FAST.get(f"{routine}f") if fast_math and kind.kind == TypeKind.FLOAT else None
    if own:
        return calls.native(Builder(call), f"glsl.{own}", kind, call.arguments)
    return _call(call, routine, kind, call.arguments)


def _call(before: Value, routine: str, kind: types.Type, arguments: list[Value]) -> Value:
    """Calls a routine for the type of its result, or else of its first argument."""
    width = calls.suffix(arguments[0].type if kind.bits else kind)
    return Builder(before).call_named(f"{ROUTINE}vulkan_{routine}_{width}", kind, arguments)


def _saturated(x: Number, kind: types.Type, is_signed: bool) -> Number:
    """Converts a float as Rust's `as` does."""
    end = 1 << kind.bits - is_signed
    within = x.native("glsl.NMax", x.like(-float(end) if is_signed else 0.0))
    if is_exact := end <= 1 << (24 if x.bits == 32 else 53):
        within = within.native("glsl.NMin", x.like(float(end - 1)))
    result = within.cast(Op.FPTOSI if is_signed else Op.FPTOUI, kind)
    result = result if is_exact else result.unless(x.test("oge", float(end)), end - 1)
    return result.unless(x.test("uno", x), 0) if is_signed else result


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
    return intrinsics.call(half.builder, "f16_to_f32", types.floating("f32"), [half.to_bits().value])


def _narrowed(single: Number, kind: types.Type) -> Value:
    if kind.kind == TypeKind.BFLOAT:
        bits = single.to_bits()
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return nearest.unless(single.test("uno", single), 0x7FFF).resized(16).cast(Op.BITCAST, kind).value
    half = intrinsics.call(single.builder, "f32_to_f16", types.integer(16), [single.value])
    return single.builder.cast(Op.BITCAST, half, kind)
