"""What the code for every operation shares: the values so far, thread arithmetic, packing and barriers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Compare, Op, Value, constant, undefined
from rutile.compiler.tile.ir import tuples
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2
from rutile.compiler.tile.ir.operations import Buffer, Operation, Tile
from rutile.compiler.tile.ir.types import TileType
from rutile.compiler.tile.passes.plan import Plan

Registers = dict[int, Value]
"""A thread's elements of a tile, by their positions in thread 0."""

_ALL_CONSUMERS = 1
"""The named barrier that stands in for the block's own, which a producer would have to join."""


class Emitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.word = plan, types.integer(32)
        self.anchor = plan.program.flow.entry.terminator
        self.builder = self._start = Builder(self.anchor)
        """`_start` takes what is computed only once."""
        self.thread = self.call("thread_x", self.word)
        self.first_thread = plan.first_thread or self.thread
        self._shared = self.call("dynamic_shared", types.pointer(), [constant(64, plan.shared_alignment)])
        self._thread_parts: dict[LinearLayout, Value] = {}
        self._variables: dict[tuple[object, str], Value] = {}
        self.registers: dict[Tile, Registers] = {}
        self.values: dict[Operation, list[Value]] = {}
        """The results of the other operations, such as a stage's number, or the address of a tile in shared memory."""

    def move_to(self, anchor: Value) -> None:
        self.anchor, self.builder = anchor, Builder(anchor)

    def call(self, name: str, result: Type | None = None, arguments: Sequence[Value] = ()) -> Value:
        return intrinsics.call(self.builder, name, result, arguments)

    def call_for_words(self, name: str, kind: Type, count: int, arguments: Sequence[Value]) -> list[Value]:
        """Calls an intrinsic that gives several values of one type."""
        if count == 1:
            return [self.call(name, kind, arguments)]
        results = self.call(name, types.struct([kind] * count), arguments)
        return [self.builder.extract(results, index) for index in range(count)]

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """Puts the code that is emitted meanwhile under a condition."""
        anchor = self.anchor
        head, body = control.split_before(anchor), Builder.in_new_block(anchor.function)
        head.branch_if(condition, body.block, anchor.block)
        body.take_line_of(anchor)
        self.move_to(body.branch(anchor.block))
        yield
        self.move_to(anchor)

    def choose(self, condition: Value, emit: Callable[[bool], list[Value]]) -> list[Value]:
        """Emits code for where a condition holds and for where it does not, and merges the values that they give."""
        anchor, head, arms = self.anchor, control.split_before(self.anchor), []
        starts = [Builder.in_new_block(anchor.function) for _ in range(2)]
        head.branch_if(condition, *(start.block for start in starts))
        for start, holds in zip(starts, (True, False), strict=True):
            start.take_line_of(anchor)
            self.move_to(start.branch(anchor.block))
            arms.append([(value, self.anchor.block) for value in emit(holds)])
        self.move_to(anchor)
        return [self.builder.phi(pair[0][0].type, list(pair)) for pair in zip(*arms, strict=True)]

    def repeat(self, count: int, values: list[Value], emit: Callable[[Value, list[Value]], list[Value]]) -> list[Value]:
        """Emits a loop that is not to be unrolled. `emit` takes its counter and some values, and gives their next."""
        anchor, head, body = self.anchor, control.split_before(self.anchor), Builder.in_new_block(self.anchor.function)
        head.branch(body.block)
        body.take_line_of(anchor)
        counter, *carried = (body.phi(each.type, [(each, head.block)]) for each in (constant(32, 0), *values))
        following = body.binary(Op.ADD, counter, constant(32, 1))
        self.move_to(
            body.branch_if(body.compare(Compare.ULT, following, constant(32, count)), body.block, anchor.block)
        )
        results = emit(counter, carried)
        for phi, value in zip((counter, *carried), (following, *results), strict=True):
            add_incoming(phi, value, self.anchor.block)
        control.ask_to_unroll([self.anchor.block], 1)
        self.move_to(anchor)
        return results

    def variable(self, owner: object, name: str, first: Value) -> Value:
        """Gives the address of one of a thread's variables, which is made with its first value when first asked for."""
        if (owner, name) not in self._variables:
            self._variables[owner, name] = self._start.alloca(first.type, 4)
            self._start.store(first, self._variables[owner, name])
        return self._variables[owner, name]

    def barrier(self) -> None:
        """Waits for all the threads that compute."""
        if self.plan.is_specialized:
            self.call("sync_group", None, [constant(32, _ALL_CONSUMERS), constant(32, self.plan.threads)])
        else:
            self.call("sync_threads")

    def end_threads(self, mask: int) -> None:
        """Ends the threads whose numbers have any bit of a mask."""
        bits = self.builder.binary(Op.AND, self.thread, constant(32, mask))
        control.leave_if(self.builder.compare(Compare.NE, bits, constant(32, 0)), self.anchor).ret()

    def sync_warp(self) -> None:
        self.call("sync_warp", None, [constant(32, -1)])

    def address_of(self, buffer: Buffer, offset: Value | None = None) -> Value:
        """Gives the address of a buffer, or of a byte at a 32-bit offset in it."""
        assert buffer.offset is not None
        if offset is None:
            return self.builder.offset(self._shared, buffer.offset)
        total = self.builder.binary(Op.ADD, constant(32, buffer.offset), offset)
        return self.builder.gep(types.integer(8), self._shared, [self.builder.resize(total, 64)])

    # The thread's place

    @functools.cached_property
    def lane(self) -> Value:
        return self._start.binary(Op.AND, self.thread, constant(32, self.plan.target.warp_size - 1))

    def thread_part(self, linear: LinearLayout) -> Value:
        """Applies a map to the thread's number, once for the whole kernel."""
        if linear not in self._thread_parts:
            self._thread_parts[linear] = apply_map(self._start, linear, self.thread)
        return self._thread_parts[linear]

    def warp_part(self, linear: LinearLayout) -> Value:
        """Applies a map to the number of the warp's first thread."""
        return apply_map(self._start, linear, self.first_thread)

    def is_owner(self, layout: LinearLayout) -> Value:
        """Gives a test that holds in just one of the threads that have the same elements."""
        copies = LinearLayout(0 if image else 1 << index for index, image in enumerate(layout))
        return self.builder.compare(Compare.EQ, self.thread_part(copies), constant(32, 0))

    def has_bit(self, layout: LinearLayout, bit: int) -> Value:
        """Gives a test that the thread's elements have a bit set in their positions."""
        own = self.thread_part(LinearLayout(int(image == bit) for image in layout))
        return self.builder.compare(Compare.NE, own, constant(32, 0))

    # Elements and words

    def pack(self, kind: TileType, elements: Sequence[Value]) -> list[Value]:
        """Gives elements as 32-bit words."""
        builder, bits = self.builder, kind.element_bits
        if len(elements) == 1 and bits <= 32:
            return [kind.to_word(builder, elements[0], 32)]
        step = max(32 // bits, 1)
        groups = [self.vector(kind, elements[at : at + step]) for at in range(0, len(elements), step)]
        if bits == 64:
            halves = [builder.cast(Op.BITCAST, group, types.vector(self.word, 2)) for group in groups]
            return [builder.extract(pair, index) for pair in halves for index in range(2)]
        packed = types.integer(min(len(elements) * bits, 32))
        return [builder.resize(builder.cast(Op.BITCAST, group, packed), 32) for group in groups]

    def unpack(self, kind: TileType, words: Sequence[Value], count: int) -> list[Value]:
        """Gives the elements that some 32-bit words hold."""
        builder, bits = self.builder, kind.element_bits
        if bits == 64:
            empty = undefined(types.vector(self.word, 2))
            pairs = (
                builder.insert(builder.insert(empty, low, 0), high, 1)
                for low, high in zip(words[::2], words[1::2], strict=True)
            )
            return [builder.cast(Op.BITCAST, pair, kind.register) for pair in pairs]
        if bits == 32 or count == 1:
            return [kind.from_word(builder, word) for word in words]
        if kind.element == "bf16":  # Widening either half is then one shift or mask.
            halves = (half for word in words for half in (word, builder.binary(Op.LSHR, word, constant(32, 16))))
            return [kind.from_word(builder, half) for half in halves]
        step = 32 // bits
        vectors = [builder.cast(Op.BITCAST, word, types.vector(kind.register, step)) for word in words]
        return [builder.extract(vectors[index // step], index % step) for index in range(count)]

    def vector(self, kind: TileType, elements: Sequence[Value]) -> Value:
        """Gives elements as one LLVM vector, or a single one as it is."""
        if len(elements) == 1:
            return elements[0]
        vector = undefined(types.vector(kind.register, len(elements)))
        for index, element in enumerate(elements):
            vector = self.builder.insert(vector, element, index)
        return vector

    def shuffle(self, kind: TileType, element: Value, lanes: int) -> Value:
        """Gives the element of the lane whose number is this one's XORed with `lanes`."""
        if kind.is_tuple:
            parts = tuples.words_of(self.builder, kind, element)
            return tuples.join(self.builder, [self.shuffle(kind.plane, part, lanes) for part in parts])
        words = [
            self.call("shuffle_bfly", self.word, [constant(32, -1), word, constant(32, lanes)])
            for word in self.pack(kind, [element])
        ]
        return self.unpack(kind, words, 1)[0]


def apply_map(builder: Builder, linear: LinearLayout, number: Value) -> Value:
    """Applies a map to a 32-bit value, with one mask and one shift for all the bits that move equally far."""
    masks: dict[int, int] = collections.defaultdict(int)
    for index, image in enumerate(linear):
        for bit in bits_of(image):
            masks[log2(bit) - index] |= 1 << index
    result = constant(32, 0)
    for shift, mask in masks.items():
        masked = builder.binary(Op.AND, number, constant(32, mask))
        part = builder.binary(Op.SHL if shift > 0 else Op.LSHR, masked, constant(32, abs(shift)))
        result = builder.binary(Op.XOR, result, part)
    return result
