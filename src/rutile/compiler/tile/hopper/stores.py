"""Stores by TMA. Each warp writes a box at a time to one of its two buffers, and goes on while that is copied out."""

from __future__ import annotations

from rutile.compiler.llvm.values import Compare, Op, Value, constant
from rutile.compiler.tile import layouts
from rutile.compiler.tile.emitter import Registers, Shared
from rutile.compiler.tile.hopper.boxes import STORE_BYTES, Boxes
from rutile.compiler.tile.hopper.emitter import Emitter
from rutile.compiler.tile.layouts import LANE_BITS
from rutile.compiler.tile.linear import Linear, bits_of

_BUFFERS = 2


class Stores:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self._start = emitter, emitter.unsettled()
        self.bytes = 0

    def store(self, boxes: Boxes, layout: Linear, values: Registers) -> None:
        emitter, builder, tile = self.emitter, self.emitter.builder, boxes.tile
        firsts, warps = boxes.firsts(layouts.register_mask(layout, tile.size)), emitter.consumers // 32
        self.bytes = max(self.bytes, min(len(firsts), _BUFFERS) * warps * STORE_BYTES)
        own = emitter.warp_part(Linear([*[0] * LANE_BITS, *(STORE_BYTES * bit for bit in bits_of(warps - 1))]))
        indices = dict(boxes.coordinates())
        corner = [
            builder.binary(Op.ADD, start, emitter.warp_part(layout.then(indices[axis])))
            for axis, start in enumerate(tile.corner)
        ]
        place = Linear(
            image if bit in boxes.bits else 0 for bit, image in zip(bits_of(tile.size - 1), boxes.place, strict=True)
        )
        is_leader = builder.compare(Compare.EQ, emitter.lane, constant(32, 0))
        for number, first in enumerate(firsts):
            offset = builder.binary(Op.ADD, own, constant(32, number % _BUFFERS * warps * STORE_BYTES))
            buffer = emitter.shared_at(builder.binary(Op.ADD, self._start, offset))
            if number == 0 or number >= _BUFFERS:
                self.wait(min(number, _BUFFERS - 1))
                emitter.sync_warp()
            part = {position: value for position, value in values.items() if position & ~sum(boxes.bits) == first}
            emitter.write_shared(tile, Shared(buffer, place), layout, part)
            emitter.call("fence_async")
            emitter.sync_warp()
            operands: list[Value] = [is_leader, emitter.descriptor(boxes.descriptor), buffer]
            emitter.call(
                f"tensor_store_{len(tile.shape)}", None, [*operands, *emitter.coordinates(boxes, corner, first)]
            )
            emitter.call("commit_stores")

    def wait(self, pending: int = 0) -> None:
        """Until the buffers of all but the latest boxes have been read."""
        self.emitter.call("wait_stores_read", None, [constant(32, pending)])

    def settle(self, start: int) -> None:
        self._start.erase(constant(32, start))
