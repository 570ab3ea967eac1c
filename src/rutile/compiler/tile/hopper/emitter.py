"""What the code of both roles shares, beyond the portable emitter."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.model import DESCRIPTOR_BYTES, Descriptor
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Op, Value, constant
from rutile.compiler.tile import emitter
from rutile.compiler.tile.hopper.boxes import ALIGNMENT, Boxes
from rutile.compiler.tile.linear import Linear

GROUP_BITS = 7
GROUP = 1 << GROUP_BITS
"""The threads of a warpgroup."""
_ALL_CONSUMERS = 1
"""The named barrier that stands in for the block's own, which the producer would have to join."""


class Emitter(emitter.Emitter):
    def __init__(self, start: Builder, consumers: int) -> None:
        super().__init__(start, ALIGNMENT)
        self.consumers = consumers
        # After a shuffle, ptxas knows that a value is the same in the whole warp, and keeps it in a uniform register.
        self.first_thread = self.call("shuffle_idx", self.word, [constant(32, -1), self.thread, constant(32, 0)])
        self.lane = start.binary(Op.AND, self.thread, constant(32, 31))
        self.descriptors: list[Descriptor] = []
        self._descriptors = self.call("descriptors", types.pointer())
        self.blocks_with_barriers: set[Block] = set()

    def barrier(self) -> None:
        self.blocks_with_barriers.add(self.builder.block)
        self.call("sync_group", None, [constant(32, _ALL_CONSUMERS), constant(32, self.consumers)])

    def hand_to_products(self) -> None:
        self.call("fence_async")
        self.barrier()

    def sync_warp(self) -> None:
        self.call("sync_warp", None, [constant(32, -1)])

    def warp_part(self, linear: Linear) -> Value:
        """A map of the number of the warp's first thread."""
        return self.mapped(self._start, linear, self.first_thread)

    def unsettled(self) -> Value:
        """A word that is chosen later, and then takes this one's place."""
        return self._start.freeze(self.thread)

    def variable(self, first: Value) -> Value:
        slot = self._start.alloca(first.type, 4)
        self._start.store(first, slot)
        return slot

    def shared_at(self, offset: Value) -> Value:
        return self.builder.gep(types.integer(8), self._shared, [self.builder.resize(offset, 64)])

    def descriptor(self, descriptor: Descriptor) -> Value:
        self.descriptors += [descriptor] * (descriptor not in self.descriptors)
        return self.builder.offset(self._descriptors, DESCRIPTOR_BYTES * self.descriptors.index(descriptor))

    def coordinates(self, boxes: Boxes, corner: list[Value], first: int) -> Iterator[Value]:
        for axis, index in boxes.coordinates():
            yield self.builder.binary(Op.ADD, corner[axis], constant(32, index(first)))
