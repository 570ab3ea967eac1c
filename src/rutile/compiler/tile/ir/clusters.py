"""The operations that pass a tile from one block of a cluster to another, through distributed shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from rutile.compiler.llvm.values import Value
from rutile.compiler.tile.ir.operations import Buffer, Effect, Tile

WORD_BYTES = 4
"""The least that one block can send to another."""


@dataclass(eq=False)
class Publish(Tile):
    """Writes a tile to a buffer, for the cluster's other blocks to read after its next meeting. It gives that tile.

    If results are sent, the buffer goes on with a slot for each block's tile.
    """

    source: Tile
    buffer: Buffer | None = None

    OPERANDS = ("source",)
    EFFECTS = Effect.WRITES_SHARED | Effect.ORDERED

    @property
    def slot_bytes(self) -> int:
        return max(self.type.bytes, WORD_BYTES)


@dataclass(eq=False)
class Fetch(Tile):
    """Reads the tile that the same `Publish` has written in another block."""

    source: Tile
    rank: Value

    OPERANDS = ("source",)
    EFFECTS = Effect.READS_SHARED
