"""The code of casts that convert two elements in one 32-bit word. Each is exact, or rounds as its function does.

| From        | How it becomes a pair of 16-bit floats                                                                |
|-------------|-------------------------------------------------------------------------------------------------------|
| An integer  | Its bits go into the fraction of a float whose last place is 1, and that float is subtracted again    |
| FP4, `e4m3` | Its bits go to the low end of the exponent, and a product with a power of two corrects the bias       |
| `e5m2`      | It is the upper byte of an `f16`                                                                      |

From sm_89 on, `cvt` converts pairs to FP8, and from `e4m3`.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Op, Value, constant, undefined
from rutile.compiler.tile.codegen import bit_fields
from rutile.compiler.tile.codegen.bit_fields import BitField
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.nvidia.casts import FP8, INTEGERS, Cast

_BOTH = 0x0001_0001
"""Times a 16-bit constant, it gives that constant in both halves of a word."""
_AND_THEN_XOR, _AND_THEN_OR = 0x6A, 0xEA
"""The truth tables, for `lop3`, of `(a & b) ^ c` and `(a & b) | c`."""
_MOST_BIAS = 256
"""An `f16` holds the sum of such a bias and any of the constants here exactly."""


class Small(NamedTuple):
    """A number within one byte of a word. If it is an integer, its value is `(bits ^ flipped) + bias`."""

    word: Value
    offset: int
    width: int
    bias: int
    is_lone_byte: bool
    """Whether the word's other bytes are zero."""
    flipped: int = 0

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


def cast(emitter: Emitter, tile: Cast) -> Registers:
    values, group, converter = emitter.registers[tile.source], tile.group, _Converter(emitter, tile)
    results: Registers = {}
    known: dict[tuple[Value, ...], list[Value]] = {}  # Equal elements, as after a broadcast, are converted once.
    for first in layouts.registers(tile.assigned_layout, tile.type.size):
        if not first & group.span:
            positions = [first | group(index) for index in range(1 << len(group))]
            elements = tuple(values[position] for position in positions)
            if elements not in known:
                known[elements] = converter.convert(elements if group else elements * 2)
            results.update(zip(positions, known[elements], strict=False))
    return results


def _bits(kind: str, *numbers: float) -> int:
    """Gives the word that holds some numbers exactly. A single 16-bit float fills both halves."""
    if kind == "f32":
        return int.from_bytes(struct.pack("<f", *numbers), "little")
    low, high = (struct.pack("<e", x) if kind == "f16" else struct.pack("<f", x)[2:] for x in (numbers * 2)[:2])
    return int.from_bytes(low + high, "little")


class _Converter:
    def __init__(self, emitter: Emitter, tile: Cast) -> None:
        self.emitter, self.builder, self.tile = emitter, emitter.builder, tile
        self.source, self.result, self.single = tile.source.type.element, tile.type.element, types.floating("f32")
        self._words: dict[tuple[Value | None, int], Value] = {}

    def convert(self, elements: Sequence[Value]) -> list[Value]:
        """Converts two elements, or four if they become FP8."""
        if self.result in FP8:
            return self._to_fp8(elements)
        if self.source not in INTEGERS:
            return self._from_small_floats(*map(self._small_float, elements))
        first, second = map(self._small_integer, elements)
        if first and second:
            return self._from_integers(first, second)
        return [self.tile.function.apply(self.builder, [element]) for element in elements]

    # Finding the bits

    def _small(self, field: BitField) -> Small | None:
        if field.source is None or field.offset % 8 + field.width > 8 or abs(field.bias) > _MOST_BIAS:
            return None
        if (key := (field.source, field.offset // 32)) not in self._words:
            self._words[key] = field.word(self.builder)
        return Small(self._words[key], field.offset % 32, field.width, field.bias, field.source.type.bits == 8)

    def _small_integer(self, element: Value) -> Small | None:
        bits, is_signed = INTEGERS[self.source], self.source.startswith("i")
        for field in (bit_fields.trace(element).cut(bits), bit_fields.whole(element).cut(bits)):
            if is_signed and field.width == bits and not field.bias and (small := self._small(field)):
                return small._replace(flipped=1 << bits - 1, bias=-(1 << bits - 1))
            if (number := field.as_number(bits, is_signed)) and (small := self._small(number)):
                return small
        return None

    def _small_float(self, element: Value) -> Small:
        bits = 8 if self.source in FP8 else 4
        field = bit_fields.trace(element).cut(bits)
        is_plain = field.width == bits and not field.bias and not field.offset % bits
        small = self._small(field if is_plain else bit_fields.whole(element).cut(bits))
        assert small is not None
        return small

    # From integers

    def _from_integers(self, a: Small, b: Small) -> list[Value]:
        if self.result == "f32":
            return [self._integer_as_f32(a), self._integer_as_f32(b)]
        if self.result == "f16":
            return self._unpack(self._integers_as_f16(a, b))
        if self._has("fma_bf16x2"):
            if all(each.width < 8 and -128 <= each.bias <= 128 for each in (a, b)):
                return self._unpack(self._integers_as_bf16(a, b))
            if a.flipped == b.flipped == 0x80:  # The top bit counts -128, so it chooses between 128 and 256.
                both, base = self._side_by_side(a, b, 0), _bits("bf16", 128)
                rest, top = (self._logic(_AND_THEN_OR, both, mask * _BOTH, base) for mask in (0x7F, 0x80))
                return self._unpack(self._fma("bf16", top, _bits("bf16", -1), rest))
        return [self._as_bf16(self._integer_as_f32(each)) for each in (a, b)]

    def _integer_as_f32(self, number: Small) -> Value:
        shift = 0 if number.width == 8 else number.offset % 16
        base = 2.0 ** (23 - shift)
        if number.width == 8:
            placed = self._permute(self._flipped_bytes(number), _bits("f32", base), (number.offset // 8, 5, 6, 7))
        else:
            word, pattern = (
                self._shifted(number.word, shift - number.offset),
                _bits("f32", base) | number.flipped << shift,
            )
            placed = self._logic(_AND_THEN_XOR, word, number.mask << shift, pattern)
        terms = (placed, constant(32, _bits("f32", number.bias - base)))
        # Unlike LLVM's own sum, this one is never reordered with its neighbours under fast maths.
        return self.emitter.call(
            "add_rn_f32", self.single, [self.builder.cast(Op.BITCAST, x, self.single) for x in terms]
        )

    def _flipped_bytes(self, byte: Small) -> Value:
        """Flips a bit in all four bytes of a word, which then share that work."""
        return self._binary(Op.XOR, byte.word, byte.flipped * 0x0101_0101)

    def _integers_as_f16(self, a: Small, b: Small) -> Value:
        base, shift = _bits("f16", 1024), a.offset % 8 if a.offset % 8 == b.offset % 8 else 0
        if a.word == b.word and a.width == b.width == 8 and a.flipped == b.flipped:
            placed = self._permute(self._flipped_bytes(a), base, (a.offset // 8, 5, b.offset // 8, 5))
        else:
            mask, flipped = (a.mask | b.mask << 16) << shift, (a.flipped | b.flipped << 16) << shift
            placed = self._logic(_AND_THEN_XOR, self._side_by_side(a, b, shift), mask, base | flipped)
        excess = _bits("f16", a.bias - (1024 >> shift), b.bias - (1024 >> shift))
        if shift:
            return self._fma("f16", placed, _bits("f16", 2.0**-shift), excess)
        return self._on_words("add_f16x2", placed, excess)

    def _integers_as_bf16(self, a: Small, b: Small) -> Value:
        pattern, excess = _bits("bf16", 128) | a.flipped | b.flipped << 16, _bits("bf16", a.bias - 128, b.bias - 128)
        placed = self._logic(_AND_THEN_XOR, self._side_by_side(a, b, 0), a.mask | b.mask << 16, pattern)
        if self._has("add_bf16x2"):
            return self._on_words("add_bf16x2", placed, excess)
        return self._fma("bf16", placed, _bits("bf16", 1), excess)

    # From FP8 and FP4

    def _from_small_floats(self, a: Small, b: Small) -> list[Value]:
        if self.source == "f4e2m1fn":
            kind = "bf16" if self.result == "bf16" and self._has("fma_bf16x2") else "f16"
            pair = self._fp4_as(kind, a, b)
        else:
            kind, pair = "f16", self._e5m2_as_f16(a, b) if self.source == "f8e5m2" else self._e4m3_as_f16(a, b)
        fixes_nan = self.source == "f8e4m3fn" and self.tile.minds_nan
        if kind == self.result:
            if fixes_nan:  # The GPU's NaN is 0x7fff, and no number of `e4m3` has that last bit. Rust's is 0x7e00.
                excess = self._binary(Op.MUL, self._binary(Op.AND, pair, _BOTH), 0x1FF)
                pair = self.builder.binary(Op.SUB, pair, excess)
            return self._unpack(pair)
        halves = self.emitter.unpack(self.tile.type.with_element("f16"), [pair], 2)
        wide = [self.emitter.call("f16_to_f32", self.single, [half]) for half in halves]
        if self.result == "bf16":
            return [self._as_bf16(each) for each in wide]
        return [self._with_rusts_nan(each) for each in wide] if fixes_nan else wide

    def _with_rusts_nan(self, number: Value) -> Value:
        """Replaces the GPU's NaN by `f32::NAN`, which as a signed integer is below it and above every number."""
        operands = [self.builder.cast(Op.BITCAST, number, self.emitter.word), constant(32, 0x7FC0_0000)]
        least = self.builder.call_named("llvm.smin.i32", self.emitter.word, operands)
        return self.builder.cast(Op.BITCAST, least, self.single)

    def _fp4_as(self, kind: str, a: Small, b: Small) -> Value:
        both = self._side_by_side(a, b, 12)
        distance, scale = (3, 2.0**14) if kind == "f16" else (6, 2.0**126)
        size = self._binary(Op.AND, self._shifted(both, -distance), (0x7000 >> distance) * _BOTH)
        placed = self._logic(_AND_THEN_OR, both, 0x8000 * _BOTH, size)
        return self._fma(kind, placed, _bits(kind, scale), _bits(kind, -0.0))

    def _e5m2_as_f16(self, a: Small, b: Small) -> Value:
        if a.word == b.word:
            return self._permute(a.word, 0, (4, a.offset // 8, 4, b.offset // 8))
        return self._binary(Op.AND, self._side_by_side(a, b, 8), 0xFF00 * _BOTH)

    def _e4m3_as_f16(self, a: Small, b: Small) -> Value:
        if self._has(name := "cvt_rn_f16x2_e4m3x2"):
            if a.word == b.word and a.offset % 16 == 0 and b.offset == a.offset + 8:
                both = self._shifted(a.word, -a.offset)
            else:
                both = self._permute(a.word, b.word, (a.offset // 8, 4 + b.offset // 8, 0, 0))
            return self.emitter.call(name, self.emitter.word, [self.builder.resize(both, 16)])
        both = self._side_by_side(a, b, 8)
        size = self._binary(Op.AND, self._shifted(both, -1), 0x3F80 * _BOTH)
        carried = self._binary(Op.ADD, size, 0x80 * _BOTH)  # Only a NaN carries into the top bit of the exponent.
        size = self._logic(_AND_THEN_OR, carried, 0x4000 * _BOTH, size)
        placed = self._logic(_AND_THEN_OR, both, 0x8000 * _BOTH, size)
        return self._fma("f16", placed, _bits("f16", 256), _bits("f16", -0.0))

    # To FP8

    def _to_fp8(self, elements: Sequence[Value]) -> list[Value]:
        emitter, kind, half = self.emitter, self.tile.source.type, types.integer(16)
        name, pairs = f"cvt_rn_satfinite_{FP8[self.result]}x2", undefined(types.vector(half, 2))
        signs = []
        for index in range(len(elements) // 2):
            pair = elements[2 * index :][:2]
            words = emitter.pack(kind, pair)
            if self.source == "f16":
                converted = emitter.call(f"{name}_f16x2", half, words)
            else:
                converted = emitter.call(f"{name}_f32", half, [self._as_f32(each) for each in pair])
            pairs = self.builder.insert(pairs, converted, index)
            if self.tile.minds_nan and self.source != "f16":  # Widening an `f16` already drops the sign of a NaN.
                signs.append(self._permute(words[0], words[1], (0, 3, 0, 7)) if self.source == "f32" else words[0])
        if len(elements) == 2:
            pairs = self.builder.insert(pairs, constant(16, 0), 1)
        word = self.builder.cast(Op.BITCAST, pairs, emitter.word)
        if signs:
            word = self._logic(_AND_THEN_OR, self._permute(signs[0], signs[-1], (1, 3, 5, 7)), 0x8080_8080, word)
        return emitter.unpack(self.tile.type, [word], len(elements))

    # Single instructions

    def _has(self, name: str) -> bool:
        return intrinsics.TABLE[name].runs_on(self.emitter.plan.target)

    def _on_words(self, name: str, *operands: Value | int) -> Value:
        words = [each if isinstance(each, Value) else constant(32, each) for each in operands]
        return self.emitter.call(name, self.emitter.word, words)

    def _logic(self, table: int, *operands: Value | int) -> Value:
        return self._on_words(f"lop3_{table}", *operands)

    def _fma(self, kind: str, *operands: Value | int) -> Value:
        return self._on_words(f"fma_{kind}x2", *operands)

    def _permute(self, first: Value, second: Value | int, chosen: Sequence[int]) -> Value:
        """Makes a word of four of the eight bytes of two words."""
        return self._on_words("prmt", first, second, sum(byte << 4 * index for index, byte in enumerate(chosen)))

    def _side_by_side(self, a: Small, b: Small, at: int) -> Value:
        """Gives a word with one number in each half, from the bit `at` up. The other bits may be anything."""
        if a.word == b.word and a.is_lone_byte and (a.offset, b.offset) == (0, 4):
            return self._binary(Op.MUL, a.word, 0x1001 << at)
        if a.word == b.word and b.offset == a.offset + 16:
            return self._shifted(a.word, at - a.offset)
        low, high = (self._shifted(each.word, at % 8 - each.offset % 8) for each in (a, b))
        first, second = a.offset // 8, 4 + b.offset // 8
        return self._permute(low, high, (first, first, second, second))

    def _binary(self, op: Op, word: Value, number: int) -> Value:
        return self.builder.binary(op, word, constant(32, number))

    def _shifted(self, word: Value, left: int) -> Value:
        return self._binary(Op.SHL if left > 0 else Op.LSHR, word, abs(left)) if left else word

    def _as_f32(self, element: Value) -> Value:
        if self.source == "bf16":
            element = self._shifted(self.builder.resize(element, 32), 16)
        return self.builder.cast(Op.BITCAST, element, self.single)

    def _as_bf16(self, number: Value) -> Value:
        return self.emitter.call("f32_to_bf16", types.integer(16), [number])

    def _unpack(self, pair: Value) -> list[Value]:
        return self.emitter.unpack(self.tile.type, [pair], 2)
