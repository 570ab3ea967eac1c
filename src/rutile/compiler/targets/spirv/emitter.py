"""Holds what is known while a module is written: the SPIR-V values that stand for each of LLVM's.

A value is a flat list of scalar *parts*. A vector or a struct has those of its members. An integer of up to 32 bits is
a `u32`, and one of up to 64 a `u64`, whose spare bits are zeros. A longer one is several `u32`, the lowest first. A
float of 16 bits is held as an integer, and a pointer as `spaces.py` describes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rutile.bundle.rules import WARP
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import bits_of
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type, TypeKind
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.targets.spirv.binary import Binary, Id
from rutile.compiler.targets.spirv.layout import Layout
from rutile.compiler.targets.spirv.spaces import TAGS, Spaces

Rule = Callable[["Emitter", Value], Sequence[Id]]
"""Writes one instruction of LLVM's, and gives the parts of its result."""
Field = tuple[Id, int]
"""A `u32`, and how many of its bits count."""


class Part(NamedTuple):
    kind: Id
    bits: int


class Emitter:
    def __init__(
        self, module: Module, device: VulkanTarget, out: Binary, layout: Layout, rules: dict[Op, Rule]
    ) -> None:
        self.module, self.device, self.out, self.layout, self.rules = module, device, out, layout, rules
        self.spaces = Spaces()
        self.values: dict[Value, Sequence[Id]] = {}
        self.functions: dict[Value, Id] = {}
        self.current = Value(0)
        """The instruction that is being written."""
        self.orders_global_memory = False
        """Whether threads may rely on each other's plain accesses to global memory, in the function at hand."""
        self._first_parts: dict[Type, list[int]] = {}
        self._shapes: dict[Type, list[Part]] = {}

    def refuse(self, what: str, *notes: str) -> Diagnostic:
        return Diagnostic(what, source.location(self.current) if self.current else None, notes)

    def require(self, feature: str, what: str) -> None:
        if feature not in self.device.features:
            raise self.refuse(f"uses {what}, which this Vulkan device lacks", f"note: it needs the feature `{feature}`")

    def shape(self, kind: Type) -> list[Part]:
        """Gives the parts of a type."""
        if kind not in self._shapes:
            self._shapes[kind] = self._shape(kind)
        return self._shapes[kind]

    def first_parts(self, kind: Type) -> list[int]:
        """Gives the place of each member's first part, in those of a struct, an array or a vector."""
        if kind not in self._first_parts:
            sizes = (len(self.shape(kind.member(index))) for index in range(kind.count))
            self._first_parts[kind] = list(itertools.accumulate(sizes, initial=0))
        return self._first_parts[kind]

    def _shape(self, kind: Type) -> list[Part]:
        out = self.out
        match kind.kind:
            case TypeKind.INTEGER if kind.bits > 64:
                return [Part(out.word, min(kind.bits - at, 32)) for at in range(0, kind.bits, 32)]
            case TypeKind.INTEGER:
                return [Part(out.boolean if kind.bits == 1 else out.word if kind.bits <= 32 else out.long, kind.bits)]
            case TypeKind.HALF | TypeKind.BFLOAT:
                return [Part(out.word, 16)]
            case TypeKind.FLOAT:
                return [Part(out.scalar("f32"), 32)]
            case TypeKind.DOUBLE:
                self.require("float64", "`f64`")
                return [Part(out.scalar("f64"), 64)]
            case TypeKind.POINTER:
                return [Part(out.long, 64)]
            case TypeKind.STRUCT | TypeKind.ARRAY | TypeKind.VECTOR | TypeKind.VOID:
                return [part for index in range(kind.count) for part in self.shape(kind.member(index))]
        raise self.refuse(f"uses the type `{kind}`, which Vulkan lacks")

    def is_narrow(self, value: Value) -> bool:
        """Tells whether a value is a pointer that is held as an offset."""
        return value.type.is_pointer and self.spaces.of(value) in TAGS

    def held(self, value: Value) -> Sequence[Id]:
        """Gives the parts of a value as they are held. A constant address is computed at each use."""
        if value in self.values:
            return self.values[value]
        kind, out = value.kind, self.out
        if kind == Kind.EXPRESSION:
            return self.rules[value.op](self, value)
        if kind == Kind.GLOBAL:
            return [self.layout.address_of(value)]
        shape = self.shape(value.type)
        if kind in (Kind.UNDEF, Kind.POISON):
            self.values[value] = [out.constant("Undef", part.kind) for part in shape]
        elif kind in (Kind.NULL, Kind.ZEROS):
            self.values[value] = [out.number(part.kind, 0) for part in shape]
        elif count := value.type.count:
            return [part for n in range(count) for part in self.parts(Value(llvm.GetAggregateElement(value, n)))]
        elif kind in (Kind.INTEGER, Kind.FLOAT):
            bits = bits_of(self.module, value)
            self.values[value] = [out.number(part.kind, bits >> 32 * n) for n, part in enumerate(shape)]
        else:
            raise self.refuse(f"uses `{value.name or value}`, which Vulkan lacks")
        return self.values[value]

    def parts(self, value: Value) -> Sequence[Id]:
        """Gives the parts of a value, in which a pointer has 64 bits."""
        held = self.held(value)
        if not self.is_narrow(value):
            return held
        return [self.out.op_with("IAdd", self.out.make("SConvert", self.out.long, *held), TAGS[self.spaces.of(value)])]

    def parts_for(self, user: Value, value: Value) -> Sequence[Id]:
        """Gives the parts of a value in the form that a phi or a selection holds."""
        return [self.low_word(value)] if self.is_narrow(user) else self.parts(value)

    def one(self, value: Value) -> Id:
        (only,) = self.parts(value)
        return only

    def low_word(self, value: Value) -> Id:
        """Gives the low 32 bits of an integer, or the offset of a pointer to shared or local memory."""
        if value.kind in (Kind.UNDEF, Kind.POISON):
            return self.out.constant("Undef", self.out.word)
        return self.as_word(self.held(value)[0])

    def as_word(self, number: Id) -> Id:
        out = self.out
        if out.type_of[number] == out.boolean:
            return out.select(number, out.u32(1), out.u32(0))
        return out.convert("UConvert", out.word, number)

    # Values as strings of bits

    def fields(self, parts: Sequence[Id], kind: Type) -> list[Field]:
        """Splits a value into words, the lowest bits first."""
        out, found = self.out, []
        for value, part in zip(parts, self.shape(kind), strict=True):
            if part.bits > 32:
                pair = out.make("Bitcast", out.vector(out.word, 2), value)
                found += [
                    (out.make("CompositeExtract", out.word, pair, n), min(part.bits - 32 * n, 32)) for n in (0, 1)
                ]
            else:
                word = self.as_word(value) if part.bits == 1 else out.convert("Bitcast", out.word, value)
                found.append((word, part.bits))
        return found

    def take(self, fields: Sequence[Field], start: int, count: int) -> Id:
        """Gives up to 32 bits of some fields. Bits outside them are zeros."""
        out, result, at = self.out, 0, -start
        for word, bits in fields:
            if -bits < at < count and word != out.u32(0):
                if at:
                    word = out.op_with("ShiftLeftLogical" if at > 0 else "ShiftRightLogical", word, abs(at))
                if at + bits > count and count < 32:
                    word = out.op_with("BitwiseAnd", word, (1 << count) - 1)
                result = out.op("BitwiseOr", result, word) if result else word
            at += bits
        return result or out.u32(0)

    def assemble(self, fields: Sequence[Field], kind: Type, start: int = 0) -> list[Id]:
        """Makes a value from the bits of some fields."""
        out, parts = self.out, []
        for part in self.shape(kind):
            value = self.take(fields, start, min(part.bits, 32))
            if part.bits > 32:
                value = self._joined(value, self.take(fields, start + 32, part.bits - 32))
            is_test = part.kind == out.boolean
            parts.append(
                out.test("INotEqual", value, out.u32(0)) if is_test else out.convert("Bitcast", part.kind, value)
            )
            start += part.bits
        return parts

    def _joined(self, low: Id, high: Id) -> Id:
        """Makes 64 bits of two words. With 16 lanes, lavapipe's compiler overruns its stack if they are a vector."""
        out = self.out
        if self.device.subgroup_size >= WARP:
            return out.make("CompositeConstruct", out.vector(out.word, 2), low, high)
        low, high = (out.make("UConvert", out.long, each) for each in (low, high))
        return out.op("BitwiseOr", low, out.op_with("ShiftLeftLogical", high, 32))
