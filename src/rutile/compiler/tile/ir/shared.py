"""The operations that put tiles in shared memory, read them back, and change their layout."""

from __future__ import annotations

from dataclasses import dataclass

from rutile.compiler.tile.ir.operations import Buffer, Effect, Operation, Placement, Tile, WithScratch


@dataclass(eq=False)
class ConvertLayout(WithScratch):
    """The same tile in another layout. The threads exchange its elements through shared memory."""

    source: Tile

    OPERANDS = ("source",)


@dataclass(eq=False)
class SharedTile(Tile):
    """A tile that lies in shared memory, and so has no register layout."""

    buffer: Buffer
    placement: Placement

    @property
    def buffers_referred_to(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class StoreShared(SharedTile):
    """Writes a tile from registers to a buffer. Barriers must come before it and before its first use."""

    source: Tile

    OPERANDS = ("source",)
    EFFECTS = Effect.WRITES_SHARED

    @property
    def buffers_started(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class SharedView(SharedTile):
    """A reshape or a permutation of a tile in shared memory."""

    source: SharedTile

    OPERANDS = ("source",)


@dataclass(eq=False)
class LoadShared(Tile):
    """Reads a tile from shared memory into registers."""

    source: SharedTile

    OPERANDS = ("source",)
    EFFECTS = Effect.READS_SHARED


@dataclass(eq=False)
class Barrier(Operation):
    """Waits for all the threads that compute."""

    EFFECTS = Effect.SYNCHRONIZES | Effect.ORDERED


@dataclass(eq=False)
class AsyncFence(Operation):
    """Makes the thread's writes to shared memory visible to tensor cores and copy engines."""

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class EndWarps(Operation):
    """Ends the threads whose numbers have any bit of a mask."""

    mask: int

    EFFECTS = Effect.ORDERED

    def details(self) -> list[str]:
        return [f"mask {self.mask}"]
