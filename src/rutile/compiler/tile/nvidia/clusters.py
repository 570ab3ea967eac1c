"""The code of the operations that pass tiles between blocks. See the PTX manual's "mapa"."""

from __future__ import annotations

from rutile.compiler.llvm import types
from rutile.compiler.llvm.values import Op, Value, constant
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.codegen.shared_memory import SharedMemory
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.clusters import Fetch, Publish


def publish(emitter: Emitter, tile: Publish) -> Registers:
    values = emitter.registers[tile.source]
    _memory(emitter, tile, None).write(tile.assigned_layout, values)
    return values


def fetch(emitter: Emitter, tile: Fetch) -> Registers:
    assert isinstance(tile.source, Publish)
    return _memory(emitter, tile.source, tile.rank).read(tile.assigned_layout)


def _memory(emitter: Emitter, tile: Publish, rank: Value | None) -> SharedMemory:
    """Gives this block's published tile, or that of another, wherever it can be read."""
    assert tile.buffer is not None
    start, layout = emitter.address_of(tile.buffer), tile.assigned_layout
    if rank is not None and emitter.plan.inbox:
        slot = emitter.builder.binary(Op.ADD, rank, constant(32, 1))
        start = emitter.address_of(tile.buffer, emitter.builder.binary(Op.MUL, slot, constant(32, tile.slot_bytes)))
    elif rank is not None:
        start = emitter.call("map_shared", types.pointer(), [start, rank])
    return SharedMemory(
        emitter, tile.type, start, layouts.for_exchange(tile.type, layout, layout, emitter.plan.lane_bits)
    )
