"""Writes the intrinsics of `intrinsics/cooperative_instructions.py`, by the extension `SPV_KHR_cooperative_matrix`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler.llvm.values import Value
from rutile.compiler.targets.spirv import accesses
from rutile.compiler.targets.spirv.binary import Id, Scope, Semantics
from rutile.compiler.targets.spirv.emitter import Emitter
from rutile.compiler.targets.spirv.spaces import Space

_A, _B, _ACCUMULATOR = range(3)
_ALL_SIGNED = 0b1111
_BFLOAT_ENCODING = 0
_VERSION = 0x0001_0600
"""From SPIR-V 1.6 on, all subgroups are full, as these instructions need."""


def product(
    emitter: Emitter, call: Value, m: str, n: str, k: str, factors: str, total: str, *counts: str
) -> Sequence[Id]:
    out, arguments = emitter.out, iter(call.arguments)
    lines = [[each.constant or 0 for each in itertools.islice(arguments, 2)] for _ in (_A, _B)]
    fragments = []
    for use, shape in ((_A, (int(m), int(k))), (_B, (int(k), int(n)))):
        kind, (stride, is_by_column) = _type(emitter, factors, *shape, use), lines[use]
        line_bytes = shape[1 - is_by_column] * int(factors.lstrip("bfiu")) // 8
        places = [
            _place(emitter, each, line_bytes, stride, is_by_column)
            for each in itertools.islice(arguments, int(counts[use]))
        ]
        fragments.append(
            [out.make("CooperativeMatrixLoadKHR", kind, *each, *accesses.shared_operands(out, True)) for each in places]
        )
    kind, results = _type(emitter, total, int(m), int(n), _ACCUMULATOR), list[Id]()
    length, signs = int(m) * int(n) // emitter.device.subgroup_size, [_ALL_SIGNED] * (factors == "i8")
    for a, b in itertools.product(*fragments):
        before = _joined(emitter, kind, itertools.islice(arguments, length))
        results += _elements(emitter, out.make("CooperativeMatrixMulAddKHR", kind, a, b, before, *signs), total, length)
    return results


def transfer(emitter: Emitter, call: Value, way: str, m: str, n: str, total: str) -> Sequence[Id]:
    out, (address, *elements), results = emitter.out, call.arguments, list[Id]()
    kind, scope = _type(emitter, total, int(m), int(n), _ACCUMULATOR), out.u32(Scope.SUBGROUP)
    barrier = "ControlBarrier", scope, scope, out.u32(Semantics.ACQUIRE_RELEASE | Semantics.WORKGROUP)
    pointer, *layout = _place(emitter, address, 4 * int(n), 4 * int(n), False)
    out.add(*barrier)
    if way == "load":
        loaded = out.make("CooperativeMatrixLoadKHR", kind, pointer, *layout, *accesses.shared_operands(out, True))
        results = _elements(emitter, loaded, total, len(emitter.shape(call.type)))
    else:
        matrix = _joined(emitter, kind, iter(elements))
        out.add("CooperativeMatrixStoreKHR", pointer, matrix, *layout, *accesses.shared_operands(out, False))
    out.add(*barrier)
    return results


def _component(emitter: Emitter, name: str) -> Id:
    out = emitter.out
    if name != "bf16":
        return out.scalar(name.replace("i", "u"))
    for capability in ("BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"):
        out.need(capability, "SPV_KHR_bfloat16")
    return out.type("TypeFloat", 16, _BFLOAT_ENCODING)


def _type(emitter: Emitter, component: str, rows: int, columns: int, use: int) -> Id:
    out = emitter.out
    out.need("CooperativeMatrixKHR", "SPV_KHR_cooperative_matrix")
    out.version = _VERSION
    numbers = map(out.u32, (Scope.SUBGROUP, rows, columns, use))
    return out.type("TypeCooperativeMatrixKHR", _component(emitter, component), *numbers)


def _place(emitter: Emitter, address: Value, line_bytes: int, stride: int, is_by_column: int) -> tuple[Id, Id, Id]:
    """Gives a matrix's pointer, layout and stride. The stride counts what the pointer points to."""
    out, place = emitter.out, accesses.Place(emitter, address, Space.SHARED)
    unit = 4 if place.has_only_words else math.gcd(line_bytes, ALIGNMENT)
    return place.pointer(0, out.vector(out.word, unit // 4), unit), out.u32(is_by_column), out.u32(stride // unit)


def _joined(emitter: Emitter, kind: Id, elements: Iterator[Value]) -> Id:
    matrix = emitter.out.constant("Undef", kind)
    for index, element in enumerate(elements):
        matrix = emitter.out.make("CompositeInsert", kind, emitter.one(element), matrix, index)
    return matrix


def _elements(emitter: Emitter, matrix: Id, component: str, length: int) -> list[Id]:
    return [emitter.out.make("CompositeExtract", _component(emitter, component), matrix, n) for n in range(length)]
