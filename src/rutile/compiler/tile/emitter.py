"""The per-thread code that every part of the GPU lowering shares: thread arithmetic, packing, and shared memory."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Compare, Op, Value, constant, undefined
from rutile.compiler.tile import layouts
from rutile.compiler.tile.ir import Tile, from_word, to_word
from rutile.compiler.tile.linear import Linear, bits_of, log2, subsets

Registers = dict[int, Value]
"""A thread's elements of a tile, by their positions in thread 0."""


class Shared(NamedTuple):
    """A tile in shared memory."""

    start: Value
    place: Linear
    """From positions to offsets, in elements."""
    swizzle: int = 0
    """The bytes of a row, if it is laid out as TMA and `wgmma` swizzle."""

    def through(self, onto: Linear) -> Shared:
        """For a view of the tile."""
        return self._replace(place=onto.then(self.place))


class Emitter:
    def __init__(self, start: Builder, alignment: int = 128) -> None:
        """`start` takes what is computed only once."""
        self._start, self.alignment = start, alignment
        self.builder = self._start
        self.word = types.integer(32)
        self.thread = self.call("thread_x", self.word)
        self._shared = self.call("dynamic_shared", types.pointer(), [constant(64, alignment)])
        self._parts: dict[Linear, Value] = {}
        self.conditional: list[tuple[Value, Value]] = []
        """Conditions, each with an instruction to put under it once blocks may be split."""
        self.shared_bytes = 0
        self.scratch_start = 0
        """Where the operation at hand may put what it needs only for a moment."""

    def move_to(self, instruction: Value) -> None:
        self.builder = Builder(instruction)

    def call(self, name: str, result: Type | None = None, arguments: Sequence[Value] = ()) -> Value:
        return self.builder.call_named(intrinsics.PREFIX + name, result or types.void(), arguments)

    def call_for_words(self, name: str, kind: Type, count: int, arguments: Sequence[Value]) -> list[Value]:
        if count == 1:
            return [self.call(name, kind, arguments)]
        results = self.call(name, types.struct([kind] * count), arguments)
        return [self.builder.extract(results, index) for index in range(count)]

    def barrier(self) -> None:
        self.call("sync_threads")

    def hand_to_products(self) -> None:
        """Lets every thread's products read what this one has written to shared memory."""
        self.barrier()

    def mapped(self, builder: Builder, linear: Linear, number: Value) -> Value:
        """Applies a map to a 32-bit value: one mask and shift for all the bits that move equally far."""
        masks: dict[int, int] = collections.defaultdict(int)
        for index, image in enumerate(linear):
            for bit in bits_of(image):
                masks[log2(bit) - index] |= 1 << index
        parts = (
            builder.binary(
                Op.SHL if shift > 0 else Op.LSHR,
                builder.binary(Op.AND, number, constant(32, mask)),
                constant(32, abs(shift)),
            )
            for shift, mask in masks.items()
        )
        return functools.reduce(lambda a, b: builder.binary(Op.XOR, a, b), parts, constant(32, 0))

    def own_part(self, linear: Linear) -> Value:
        """A map of the thread's number, computed once."""
        if linear not in self._parts:
            self._parts[linear] = self.mapped(self._start, linear, self.thread)
        return self._parts[linear]

    def is_owner(self, layout: Linear) -> Value:
        """True in one of the threads that hold the same elements."""
        copies = Linear(0 if image else 1 << index for index, image in enumerate(layout))
        return self.builder.compare(Compare.EQ, self.own_part(copies), constant(32, 0))

    def has_bit(self, layout: Linear, bit: int) -> Value:
        return self.builder.compare(
            Compare.NE, self.own_part(Linear(int(image == bit) for image in layout)), constant(32, 0)
        )

    def pack(self, tile: Tile, elements: Sequence[Value]) -> list[Value]:
        """As 32-bit words."""
        if len(elements) == 1 and tile.bits <= 32:
            return [to_word(self.builder, tile, elements[0], 32)]
        bits, step = len(elements) * tile.bits, max(32 // tile.bits, 1)
        groups = [self._vector(tile, elements[at : at + step]) for at in range(0, len(elements), step)]
        if tile.bits == 64:
            halves = [self.builder.cast(Op.BITCAST, group, types.vector(self.word, 2)) for group in groups]
            return [self.builder.extract(pair, index) for pair in halves for index in range(2)]
        return [
            self.builder.resize(self.builder.cast(Op.BITCAST, group, types.integer(min(bits, 32))), 32)
            for group in groups
        ]

    def unpack(self, tile: Tile, words: Sequence[Value], count: int) -> list[Value]:
        builder = self.builder
        if tile.bits == 64:
            pairs = (
                builder.insert(builder.insert(undefined(types.vector(self.word, 2)), words[at], 0), words[at + 1], 1)
                for at in range(0, len(words), 2)
            )
            return [builder.cast(Op.BITCAST, pair, tile.register) for pair in pairs]
        if tile.bits == 32 or count == 1:
            return [from_word(builder, tile, word) for word in words]
        if tile.element == "bf16":  # Widening either half is then one shift or mask.
            halves = (half for word in words for half in (word, builder.binary(Op.LSHR, word, constant(32, 16))))
            return [from_word(builder, tile, half) for half in halves]
        step = 32 // tile.bits
        vectors = [builder.cast(Op.BITCAST, word, types.vector(tile.register, step)) for word in words]
        return [builder.extract(vectors[index // step], index % step) for index in range(count)]

    def _vector(self, tile: Tile, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        vector = undefined(types.vector(tile.register, len(elements)))
        for index, element in enumerate(elements):
            vector = self.builder.insert(vector, element, index)
        return vector

    def shuffle(self, tile: Tile, element: Value, lanes: int) -> Value:
        """The element of the lane whose number differs by XOR with `lanes`."""
        words = [
            self.call("shuffle_bfly", self.word, [constant(32, -1), word, constant(32, lanes)])
            for word in self.pack(tile, [element])
        ]
        return self.unpack(tile, words, 1)[0]

    def allocate(self, start: int, size: int) -> Value:
        self.shared_bytes = max(self.shared_bytes, start + size)
        return self.builder.offset(self._shared, start)

    def shared_address(
        self, tile: Tile, shared: Shared, threads: Linear, position: int, moved: Value | None = None
    ) -> Value:
        """`threads` maps the thread's number to a position, which is XORed with `position`, and with `moved`."""
        builder, size = self.builder, tile.bits // 8
        own, offset = Linear(size * image for image in threads.then(shared.place)), size * shared.place(position)
        part, mixed = self.own_part(own), own.span
        if moved is not None:
            part, mixed = (
                builder.binary(Op.XOR, part, self.mapped(builder, Linear(size * i for i in shared.place), moved)),
                -1,
            )
        # The bits that the thread's part cannot have are added, so that they become an instruction's immediate.
        part = builder.binary(Op.XOR, part, constant(32, offset & mixed))
        return builder.offset(builder.gep(types.integer(8), shared.start, [builder.resize(part, 64)]), offset & ~mixed)

    def vector_bits(self, tile: Tile, shared: Shared, layout: Linear, mask: int) -> list[int]:
        """The register bits, out of `mask`, that are neighbours in shared memory."""
        found: list[int] = []
        offsets = {shared.place(bit): bit for bit in bits_of(mask)}
        while (offset := 1 << len(found)) in offsets and offset * tile.bits < 128:
            if any(shared.place(bit) & offset for bit in (*layout, *bits_of(mask)) if bit != offsets[offset]):
                break
            found.append(offsets[offset])
        return found

    def write_shared(self, tile: Tile, shared: Shared, layout: Linear, values: Registers) -> list[Value]:
        """`values` may be a part of the thread's elements. Gives the stores."""
        mask = functools.reduce(operator.or_, values) & ~min(values)
        group, stores = Linear(self.vector_bits(tile, shared, layout, mask)), []
        for first in (position for position in sorted(values) if not position & group.span):
            elements = [values[first | group(index)] for index in range(1 << len(group))]
            stores.append(
                self.builder.store(self._vector(tile, elements), self.shared_address(tile, shared, layout, first))
            )
            stores[-1].set_alignment(len(elements) * tile.bits // 8)
        return stores

    def read_shared(
        self, tile: Tile, shared: Shared, layout: Linear, mask: int, position: int, moved: Value | None = None
    ) -> Registers:
        """The element at a position, with its neighbours out of the register bits in `mask`."""
        group = Linear(self.vector_bits(tile, shared, layout, mask) if moved is None else ())
        first, count = position & ~group.span, 1 << len(group)
        address = self.shared_address(tile, shared, layout, first, moved)
        loaded = self.builder.load(
            types.vector(tile.register, count) if group else tile.register, address, count * tile.bits // 8
        )
        return {
            first | group(index): self.builder.extract(loaded, index) if group else loaded for index in range(count)
        }

    def read_all(self, tile: Tile, shared: Shared, layout: Linear, moved: Value | None = None) -> Registers:
        values: Registers = {}
        mask = layouts.register_mask(layout, tile.size)
        for position in subsets(mask):
            if position not in values:
                values |= self.read_shared(tile, shared, layout, mask, position, moved)
        return values

    def publish(self, tile: Tile, place: Linear, layout: Linear, values: Registers) -> Shared:
        """Puts a tile in the scratch space, for all threads to read."""
        shared = Shared(self.allocate(self.scratch_start, tile.size * tile.bits // 8), place)
        self.barrier()
        self.write_shared(tile, shared, layout, values)
        self.barrier()
        return shared

    def convert(self, tile: Tile, values: Registers, old: Linear, new: Linear) -> Registers:
        if old == new:
            return values
        return self.read_all(tile, self.publish(tile, layouts.for_exchange(tile, old, new), old, values), new)
