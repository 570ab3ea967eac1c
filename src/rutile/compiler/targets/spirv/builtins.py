"""Writes calls: of the module's own functions, and of those that stand for something in SPIR-V.

A call of `rutile.spirv.Op` or `rutile.glsl.Op` is that instruction, with the call's operands and result. Whatever needs
more has a rule in `BUILTINS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import cooperative_instructions
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.targets.spirv import accesses, calls, matrices
from rutile.compiler.targets.spirv.binary import GLSL, OPCODES, Id, Scope, Semantics
from rutile.compiler.targets.spirv.emitter import Emitter, Rule

_NEEDS = {
    "GroupNonUniformShuffle": ("GroupNonUniformShuffle", ""),
    "GroupNonUniformShuffleXor": ("GroupNonUniformShuffle", ""),
    "FmaKHR": ("FMAKHR", "SPV_KHR_fma"),
}
"""The capability and the extension that an instruction needs."""


_FAMILIES: dict[str, Callable[..., Sequence[Id]]] = {
    cooperative_instructions.PRODUCT: matrices.product,
    cooperative_instructions.TRANSFER: matrices.transfer,
}


def result_type(emitter: Emitter, function: Value) -> Id:
    """Gives what a function returns: nothing, its one part, or a struct of its parts."""
    kinds = [part.kind for part in emitter.shape(function.value_type.result)]
    return kinds[0] if len(kinds) == 1 else emitter.out.type("TypeStruct" if kinds else "TypeVoid", *kinds)


def _call(emitter: Emitter, call: Value) -> Sequence[Id]:
    out, callee = emitter.out, call.callee
    if callee in emitter.functions:
        return _call_function(emitter, callee, call.arguments)
    name = calls.native_name(call.callee_name) or intrinsics.name_of(call)
    if name in BUILTINS:
        return BUILTINS[name](emitter, call)
    for pattern, write in _FAMILIES.items():
        if match := re.fullmatch(pattern, name):
            return write(emitter, call, *match.groups())
    family, _, op = name.partition(".")
    if op not in {"spirv": OPCODES, "glsl": GLSL}.get(family, {}):
        raise emitter.refuse(f"calls `{callee.path or 'inline assembly'}`, which Vulkan lacks")
    if op in _NEEDS:
        out.need(*_NEEDS[op])
    (part,), operands = emitter.shape(call.type), map(emitter.one, call.arguments)
    result = (out.make if family == "spirv" else out.extended)(op, part.kind, *operands)
    if op.startswith("Fma"):
        out.decorate(result, "NoContraction")
    return [result]


def _call_function(emitter: Emitter, function: Value, arguments: list[Value]) -> Sequence[Id]:
    out, shape = emitter.out, emitter.shape(function.value_type.result)
    operands = [part for argument in arguments for part in emitter.parts(argument)]
    result = out.make("FunctionCall", result_type(emitter, function), emitter.functions[function], *operands)
    return (
        [result] if len(shape) == 1 else [out.make("CompositeExtract", p.kind, result, n) for n, p in enumerate(shape)]
    )


def _constants(call: Value) -> list[int]:
    return [argument.constant or 0 for argument in call.arguments]


def _barrier(emitter: Emitter, call: Value) -> Sequence[Id]:
    out, (scope, orders_all) = emitter.out, _constants(call)
    semantics = accesses.ORDERS_ALL if orders_all else Semantics.ACQUIRE_RELEASE | Semantics.WORKGROUP
    if scope == Scope.SUBGROUP:
        out.need("GroupNonUniform")
    out.add("ControlBarrier", out.u32(scope), out.u32(scope), out.u32(semantics))
    return []


def _ballot(emitter: Emitter, call: Value) -> Sequence[Id]:
    out, (predicate, word) = emitter.out, map(emitter.one, call.arguments)
    out.need("GroupNonUniformBallot")
    votes = out.make("GroupNonUniformBallot", out.vector(out.word, 4), out.u32(Scope.SUBGROUP), predicate)
    return [out.make("VectorExtractDynamic", out.word, votes, word)]


def _clock(emitter: Emitter, _: Value) -> Sequence[Id]:
    emitter.require("clock", "a clock")
    emitter.out.need("ShaderClockKHR", "SPV_KHR_shader_clock")
    return [emitter.out.make("ReadClockKHR", emitter.out.long, emitter.out.u32(Scope.SUBGROUP))]


def _set(emitter: Emitter, call: Value) -> Sequence[Id]:
    value = emitter.one(call.operand(0))
    emitter.out.add("Store", emitter.layout.private(call.callee_name.split(".")[3], emitter.out.type_of[value]), value)
    return []


def _get(emitter: Emitter, call: Value) -> Sequence[Id]:
    (part,) = emitter.shape(call.type)
    return [emitter.out.make("Load", part.kind, emitter.layout.private(call.callee_name.split(".")[3], part.kind))]


def _convert_half(emitter: Emitter, call: Value) -> Sequence[Id]:
    emitter.require("float16", "`f16`")
    out, value = emitter.out, emitter.one(call.operand(0))
    half, short = out.scalar("f16"), out.scalar("u16")
    if call.type.bits:
        converted = out.make("FConvert", half, value)
    else:
        converted = out.make(
            "FConvert", out.scalar("f32"), out.make("Bitcast", half, out.make("UConvert", short, value))
        )
    out.decorate(converted, "NoContraction")  # Otherwise a driver drops a conversion there and back.
    return [out.make("UConvert", out.word, out.make("Bitcast", short, converted)) if call.type.bits else converted]


def _upper_halves(emitter: Emitter, call: Value) -> Sequence[Id]:
    """Makes a word of the upper halves of two. As shifts and masks, it would not become one permutation of bytes."""
    out = emitter.out
    pair = out.vector(out.scalar("u16"), 2)
    low, high = (out.make("Bitcast", pair, emitter.one(each)) for each in call.arguments)
    return [out.make("Bitcast", out.word, out.make("VectorShuffle", pair, low, high, 1, 3))]


BUILTINS: dict[str, Rule] = {
    "spirv.builtin": lambda emitter, call: [emitter.layout.builtin(*_constants(call))],
    "spirv.specialized": lambda emitter, call: [emitter.layout.specialized(*_constants(call))],
    "spirv.pushed": lambda e, call: [e.layout.pushed(_constants(call)[0], e.shape(call.type)[0].kind)],
    **{
        f"spirv.in_{space}": lambda e, call: e.parts_for(call, call.operand(0))
        for space in ("global", "shared", "local")
    },
    "spirv.barrier": _barrier,
    "spirv.ballot": _ballot,
    "spirv.clock": _clock,
    "spirv.upper_halves": _upper_halves,
    "spirv.set": _set,
    "spirv.get": _get,
    "spirv.body": lambda emitter, _: _call_function(emitter, emitter.module.get(intrinsics.KERNEL), []),
    "dynamic_shared": lambda emitter, _: [emitter.out.u32(emitter.layout.shared_bytes)],
    "same_in_block": lambda emitter, call: emitter.parts(call.operand(0)),
    "f16_to_f32": _convert_half,
    "f32_to_f16": _convert_half,
    "exit": lambda *_: [],  # The return that follows it ends the thread.
}

RULES: dict[Op, Rule] = {Op.CALL: _call}
