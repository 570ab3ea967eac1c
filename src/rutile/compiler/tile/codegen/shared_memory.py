"""A thread's part of reading and writing tiles in shared memory."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Op, Value, constant
from rutile.compiler.tile.codegen.emitter import Emitter, Registers, apply_map
from rutile.compiler.tile.ir import layouts, tuples
from rutile.compiler.tile.ir.asynchronous import PipelinedLoad, Ring, Slot
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.operations import Buffer
from rutile.compiler.tile.ir.shared import LoadShared, SharedTile, SharedView, StoreShared
from rutile.compiler.tile.ir.types import TileType


class SharedMemory(NamedTuple):
    """A tile in shared memory, at a known address."""

    emitter: Emitter
    type: TileType
    start: Value
    place: LinearLayout
    padded_row: int = 0
    moved: Value | None = None
    """A position that is known only as the kernel runs, and that every other is XORed with."""

    @classmethod
    def of(cls, emitter: Emitter, tile: SharedTile) -> SharedMemory:
        return cls(emitter, tile.type, emitter.values[tile][0], tile.placement.place, tile.placement.padded_row)

    def address(self, threads: LinearLayout, position: int, moved: Value | None = None) -> Value:
        """Gives the address of the position that `threads` maps the thread to, XORed with `position` and `moved`."""
        builder, size = self.emitter.builder, self.type.element_bytes
        own, offset = LinearLayout(size * image for image in threads.then(self.place)), size * self.place(position)
        part, mixed = self.emitter.thread_part(own), own.span
        for each in filter(None, (self.moved, moved)):
            in_bytes = LinearLayout(size * image for image in self.place)
            part, mixed = builder.binary(Op.XOR, part, apply_map(builder, in_bytes, each)), -1
        # The bits that the thread's part cannot have are added, so that they become an instruction's immediate.
        part = builder.binary(Op.XOR, part, constant(32, offset & mixed))
        if self.padded_row:
            row = builder.binary(Op.LSHR, part, constant(32, log2(self.padded_row)))
            part = builder.binary(Op.ADD, part, builder.binary(Op.MUL, row, constant(32, layouts.VECTOR_BYTES)))
        rest = layouts.padded(offset & ~mixed, self.padded_row)
        return builder.offset(builder.gep(types.integer(8), self.start, [builder.resize(part, 64)]), rest)

    def _vector_bits(self, layout: LinearLayout, mask: int) -> LinearLayout:
        """Gives the register bits, out of `mask`, whose elements are neighbours in shared memory."""
        found: list[int] = []
        offsets = {self.place(bit): bit for bit in bits_of(mask)}
        while (offset := 1 << len(found)) in offsets and offset * self.type.element_bytes < layouts.VECTOR_BYTES:
            if any(self.place(bit) & offset for bit in (*layout, *bits_of(mask)) if bit != offsets[offset]):
                break
            found.append(offsets[offset])
        return LinearLayout(found)

    def _planes(self) -> list[SharedMemory]:
        """Gives the array of each word of a tile of tuples."""
        plane, builder = self.type.plane, self.emitter.builder
        return [
            self._replace(type=plane, start=builder.offset(self.start, k * plane.bytes)) for k in range(self.type.words)
        ]

    def write(self, layout: LinearLayout, values: Registers) -> None:
        """Writes the thread's elements, or a part of them."""
        if self.type.is_tuple:
            for index, plane in enumerate(self._planes()):
                plane.write(layout, {at: self.emitter.builder.extract(value, index) for at, value in values.items()})
            return
        group = self._vector_bits(layout, functools.reduce(operator.or_, values) & ~min(values))
        for first in sorted(values):
            if not first & group.span:
                elements = [values[first | group(index)] for index in range(1 << len(group))]
                store = self.emitter.builder.store(
                    self.emitter.vector(self.type, elements), self.address(layout, first)
                )
                store.set_alignment(len(elements) * self.type.element_bytes)

    def read_vector(self, layout: LinearLayout, position: int) -> Registers:
        """Reads the thread's element at a position, with those of its others that one instruction can fetch too."""
        if self.type.is_tuple:
            parts = [plane.read_vector(layout, position) for plane in self._planes()]
            return {at: tuples.join(self.emitter.builder, [part[at] for part in parts]) for at in parts[0]}
        builder, group = self.emitter.builder, self._vector_bits(layout, layouts.register_mask(layout, self.type.size))
        if not group:
            return {position: self.read_one(layout, position)}
        first, count = position & ~group.span, 1 << len(group)
        kind = types.vector(self.type.register, count)
        loaded = builder.load(kind, self.address(layout, first), count * self.type.element_bytes)
        return {first | group(index): builder.extract(loaded, index) for index in range(count)}

    def read_one(self, layout: LinearLayout, position: int, moved: Value | None = None) -> Value:
        if self.type.is_tuple:
            return tuples.join(
                self.emitter.builder, [plane.read_one(layout, position, moved) for plane in self._planes()]
            )
        return self.emitter.builder.load(
            self.type.register, self.address(layout, position, moved), self.type.element_bytes
        )

    def read(self, layout: LinearLayout, other: int = 0) -> Registers:
        """Reads all the thread's elements, or those of the thread whose positions differ in the bits `other`."""
        values: Registers = {}
        for position in subsets(layouts.register_mask(layout, self.type.size)):
            if position not in values:
                values |= {at ^ other: value for at, value in self.read_vector(layout, position ^ other).items()}
        return values


def publish(
    emitter: Emitter,
    scratch: Buffer | None,
    kind: TileType,
    place: LinearLayout,
    layout: LinearLayout,
    values: Registers,
) -> SharedMemory:
    """Puts a tile in a scratch buffer, for all threads to read."""
    assert scratch is not None and kind.bytes <= scratch.size
    memory = SharedMemory(emitter, kind, emitter.address_of(scratch), place)
    emitter.barrier()
    memory.write(layout, values)
    emitter.barrier()
    return memory


def exchange(
    emitter: Emitter, scratch: Buffer | None, kind: TileType, values: Registers, old: LinearLayout, new: LinearLayout
) -> Registers:
    """Takes a tile from one layout to another."""
    place = layouts.for_exchange(kind, old, new, emitter.plan.lane_bits)
    return publish(emitter, scratch, kind, place, old, values).read(new)


def slot_address(emitter: Emitter, ring: Ring, slot: Slot, stage: Value) -> Value:
    """Gives the address of one load's part of a stage."""
    offset = emitter.builder.binary(Op.MUL, stage, constant(32, ring.stage_bytes))
    return emitter.builder.offset(emitter.address_of(ring.buffer, offset), slot.offset)


def store_shared(emitter: Emitter, tile: StoreShared) -> list[Value]:
    start = emitter.address_of(tile.buffer)
    memory = SharedMemory(emitter, tile.type, start, tile.placement.place, tile.placement.padded_row)
    memory.write(tile.source.assigned_layout, emitter.registers[tile.source])
    return [start]


def shared_view(emitter: Emitter, tile: SharedView) -> list[Value]:
    return emitter.values[tile.source]


def pipelined_load(emitter: Emitter, tile: PipelinedLoad) -> list[Value]:
    return [slot_address(emitter, tile.stage.ring, tile.slot, emitter.values[tile.stage][0])]


def load_shared(emitter: Emitter, tile: LoadShared) -> Registers:
    return SharedMemory.of(emitter, tile.source).read(tile.assigned_layout)
