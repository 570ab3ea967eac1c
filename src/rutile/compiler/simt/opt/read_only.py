"""Loads from the slices that a kernel only reads, which may be made earlier than the source makes them."""

from __future__ import annotations

import math
from typing import NamedTuple

from rutile.bundle.model import Kernel
from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant


class Slice(NamedTuple):
    """A slice that the kernel only reads."""

    address: Value
    length: Value
    stride: int
    piece: int
    """The widest access that is aligned in every element."""

    def index_of(self, builder: Builder, element: Value) -> Value:
        ends = (builder.cast(Op.PTRTOINT, each, types.integer(64)) for each in (element, self.address))
        return builder.binary(Op.UDIV, builder.binary(Op.SUB, *ends), constant(64, self.stride))


def read_only_slices(module: Module, kernel: Kernel) -> dict[Value, Slice]:
    """Finds them, by their addresses."""
    words = dict(zip(kernel.slots(), module.get(intrinsics.KERNEL).parameters, strict=True))
    return {
        address: Slice(address, words[p.offset + 8], size, math.gcd(size, address.parameter_alignment, ALIGNMENT))
        for p in kernel.parameters
        if p.kind in ("slice", "rows") and not p.writes and (size := p.layout.size) and (address := words[p.offset])
    }


def fetch(builder: Builder, address: Value, size: int, is_wanted: Value) -> list[Value]:
    """Builds a predicated load of `size` bytes, and gives its words. They are zero if it is not wanted."""
    word, count = types.integer(64 if size == 8 else 32), 4 if size == 16 else 1
    name = f"{intrinsics.PREFIX}load_constant_{'u64' if size == 8 else size}"
    kind = types.struct([word] * count) if count > 1 else word
    result = builder.call_named(name, kind, [address, is_wanted, *[constant(word.bits, 0)] * count])
    return [builder.extract(result, each) for each in range(count)] if count > 1 else [result]


def part_of(builder: Builder, words: list[Value], offset: int, kind: types.Type, size: int) -> Value:
    """Extracts a value of `size` bytes from fetched words."""
    word_bits = words[0].type.bits
    first, shift = divmod(8 * offset, word_bits)
    bits = max(8 * size, word_bits)
    joined = constant(bits, 0)
    for place, word in enumerate(words[first:][: bits // word_bits]):
        shifted = builder.binary(Op.SHL, builder.resize(word, bits), constant(bits, word_bits * place))
        joined = builder.binary(Op.OR, joined, shifted)
    joined = builder.binary(Op.LSHR, joined, constant(bits, shift))
    return builder.cast(Op.BITCAST, builder.resize(joined, 8 * size), kind)


def is_number(kind: types.Type, size: int) -> bool:
    """Tells whether `part_of` can give a value of this type, which takes `size` bytes."""
    return kind.bits == 8 * size or kind.kind in (types.TypeKind.FLOAT, types.TypeKind.DOUBLE)
