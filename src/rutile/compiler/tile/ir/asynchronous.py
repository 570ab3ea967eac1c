"""The operations that start work in the background, wait for it, and pass it between warps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.tile.ir.boxes import Boxes
from rutile.compiler.tile.ir.operations import (
    Buffer,
    Effect,
    Merge,
    MmaInstruction,
    Operation,
    Reduce,
    Scatter,
    Tile,
    TileOperation,
    ToScalar,
    Transfer,
    Window,
)
from rutile.compiler.tile.ir.shared import SharedTile, SharedView

BARRIER_BYTES = 8
"""The size of a barrier that lives in shared memory."""


class Slot(NamedTuple):
    """One load's part of each stage of a ring."""

    window: Window
    transfer: Transfer
    offset: int
    block: Block
    """Where the load stood in the source."""


@dataclass(eq=False)
class Ring:
    """A circular queue of buffers in shared memory. Loads fill its stages ahead of the iterations that use them.

    If a producer warp fills it, each stage has two barriers. `full` completes when its bytes have landed, and `empty`
    when every consumer warp has released it.
    """

    number: int
    slots: list[Slot]
    stage_bytes: int
    depth: int
    """How many loops its loads are in."""
    buffer: Buffer
    barriers: Buffer | None = None
    stages: int = 0

    @property
    def is_multicast(self) -> bool:
        return any(slot.transfer.is_multicast for slot in self.slots)

    @property
    def has_thread_copies(self) -> bool:
        """Whether threads copy any of its tiles, and not only a copy engine."""
        return any(slot.transfer.vector for slot in self.slots)

    def set_stages(self, stages: int) -> None:
        self.stages, self.buffer.size = stages, stages * self.stage_bytes
        if self.barriers:
            self.barriers.size = stages * 2 * BARRIER_BYTES


@dataclass(eq=False)
class Stage(Operation):
    """An operation that gives the number of a stage of a ring. A negative number stands for none."""

    ring: Ring

    def details(self) -> list[str]:
        return [f"ring {self.ring.number}"]


@dataclass(eq=False)
class Acquire(Stage):
    """Waits until the next stage of a ring is full."""

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class KnownStage(Stage):
    """A stage whose number the scalar code has computed."""

    number: Value


@dataclass(eq=False)
class StagePhi(Stage, Merge):
    """The stage that came from whichever predecessor ran last."""

    blocks: list[Block]
    incoming: list[Stage | None]

    OPERANDS = ("incoming",)


@dataclass(eq=False)
class Release(Operation):
    """Tells the producer that this warp has finished reading a stage."""

    stage: Stage

    OPERANDS = ("stage",)
    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class PipelinedLoad(SharedTile):
    """A tile that a ring has fetched."""

    stage: Stage
    slot: Slot

    OPERANDS = ("stage",)
    EFFECTS = Effect.READS_GLOBAL

    @property
    def window(self) -> Window:
        return self.slot.window

    @property
    def transfer(self) -> Transfer:
        return self.slot.transfer

    def details(self) -> list[str]:
        transfer = self.transfer
        means = [name for name, is_used in (("TMA", transfer.boxes), ("cp.async", transfer.vector)) if is_used]
        text = f"by {' or '.join(means)} in {self.stage.ring.stages} stage{'s' * (self.stage.ring.stages != 1)}"
        return [text, "with multicast"] if transfer.is_multicast else [text]


@dataclass(eq=False)
class StartRing(Operation):
    """Starts the lifetime of a ring that the threads fill for themselves."""

    ring: Ring

    EFFECTS = Effect.ORDERED

    @property
    def buffers_started(self) -> list[Buffer]:
        return [self.ring.buffer]


@dataclass(eq=False)
class RingOperation(Operation):
    """An operation that needs a ring's buffer to be alive."""

    ring: Ring

    EFFECTS = Effect.ORDERED

    @property
    def buffers_used(self) -> list[Buffer]:
        return [self.ring.buffer]


@dataclass(eq=False)
class CopyAsync(RingOperation):
    """Has each thread start copying its part of a window into a stage. It fills in zeros unless it is enabled."""

    slot: Slot
    window: Window
    stage: Value
    enabled: Value
    indices: list[Tile]
    share: tuple[int, int] = (0, 1)
    """Which share of a thread's copies it starts, and out of how many."""

    OPERANDS = ("indices",)
    EFFECTS = Effect.READS_GLOBAL | Effect.WRITES_SHARED | Effect.ORDERED


@dataclass(eq=False)
class CommitCopies(RingOperation):
    """Closes a group of copies, so that it can be waited for."""


@dataclass(eq=False)
class WaitCopies(RingOperation):
    """Waits until at most `pending` groups of the thread's copies are unfinished."""

    pending: int

    def details(self) -> list[str]:
        return [f"{self.pending} pending"]


@dataclass(eq=False)
class Fill(RingOperation):
    """In the producer, waits until the next stage is empty, and starts the copies that fill it."""

    windows: list[Window]
    """Each slot's window, in the producer's own scalars."""
    indices: list[Tile]
    """The indices of all the slots that gather, in order."""

    OPERANDS = ("indices",)
    EFFECTS = Effect.READS_GLOBAL | Effect.WRITES_SHARED | Effect.ORDERED


@dataclass(eq=False)
class BulkStore(TileOperation):
    """A store that each warp sends through a buffer of its own to the copy engine, without waiting for it."""

    window: Window
    value: Tile
    boxes: Boxes
    buffer: Buffer

    OPERANDS = ("value",)
    EFFECTS = Effect.WRITES_GLOBAL | Effect.WRITES_SHARED

    @property
    def buffers_used(self) -> list[Buffer]:
        return [self.buffer]

    def details(self) -> list[str]:
        return ["by TMA"]


@dataclass(eq=False)
class BulkSum(Scatter):
    """An atomic sum that goes the way of a bulk store if its tile is whole, and is otherwise made by the threads."""

    run: list[int] = field(kw_only=True)
    """The bits of the positions that one copy takes. They lie within a warp, and are consecutive in memory."""
    buffer: Buffer = field(kw_only=True)

    EFFECTS = Effect.WRITES_GLOBAL | Effect.WRITES_SHARED

    @property
    def buffers_used(self) -> list[Buffer]:
        return [self.buffer]

    def details(self) -> list[str]:
        return [*super().details(), "by TMA"]


@dataclass(eq=False)
class WaitStores(Operation):
    """Waits until the thread's bulk stores have read their buffers, or until they have also written the tensor."""

    until_written: bool

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class MmaOperands(Operation):
    """The factors of an asynchronous product, made ready for its instruction."""

    instruction: MmaInstruction
    a: Tile
    b: SharedTile

    OPERANDS = ("a", "b")
    EFFECTS = Effect.READS_SHARED

    @property
    def uses_registers(self) -> bool:
        """Whether A goes to the instruction in registers, which nothing may write until the product has finished."""
        return not isinstance(self.a, SharedTile) or not self.instruction.reads_directly(0, self.a.placement)

    @property
    def buffers_referred_to(self) -> list[Buffer]:
        return self.buffers_used


@dataclass(eq=False)
class ToAccumulator(Tile):
    """Hands a tile's registers to the tensor cores."""

    source: Tile

    OPERANDS = ("source",)


@dataclass(eq=False)
class FromAccumulator(Tile):
    """Takes a tile's registers back from the tensor cores. Its product must have finished."""

    source: Tile
    pending: int = 0
    """How many later products may still be running."""

    OPERANDS = ("source",)


@dataclass(eq=False)
class IssueMma(Tile):
    """Starts a product in the background. Without an accumulator it starts from zero."""

    factors: MmaOperands
    accumulator: Tile | None

    OPERANDS = ("factors", "accumulator")
    EFFECTS = Effect.READS_SHARED | Effect.ORDERED

    def details(self) -> list[str]:
        return [self.factors.instruction.name]


@dataclass(eq=False)
class WaitMma(Operation):
    """Waits until at most `pending` of the warp's products are unfinished."""

    pending: int
    buffers: list[Buffer] = field(default_factory=list)
    """What the products that finish here have been reading."""

    EFFECTS = Effect.ORDERED

    @property
    def buffers_used(self) -> list[Buffer]:
        return self.buffers

    def details(self) -> list[str]:
        return [f"{self.pending} pending"]


@dataclass(eq=False)
class DeferredMma:
    """A product that each iteration of a loop prepares, and that the next iteration or the loop's exit starts."""

    factors: MmaOperands
    ring: Ring
    """The ring that B lies in."""


@dataclass(eq=False)
class ClearDeferred(Operation):
    """Before a loop, notes that no product is waiting."""

    deferred: DeferredMma

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class Defer(Operation):
    """Keeps a product's factors, and the stage that they lie in, for the next `Resume`."""

    deferred: DeferredMma
    factors: MmaOperands
    stage: Stage
    copies_a: bool = False
    """Whether A is copied to other registers here, because it was computed while the last iteration's was in use."""

    OPERANDS = ("factors", "stage")
    EFFECTS = Effect.ORDERED

    def details(self) -> list[str]:
        return ["copies A"] if self.copies_a else []


@dataclass(eq=False)
class DeferredStage(Stage):
    """Takes the stage of the product that is waiting, if there is one. None is waiting afterwards."""

    deferred: DeferredMma

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class Resume(Tile):
    """Starts the product that is waiting. If there is none, it gives its accumulator unchanged."""

    stage: DeferredStage
    accumulator: Tile

    OPERANDS = ("stage", "accumulator")
    EFFECTS = Effect.READS_SHARED | Effect.ORDERED

    def details(self) -> list[str]:
        return [self.stage.deferred.factors.instruction.name]


@dataclass(eq=False)
class TakeTurn(Operation):
    """Waits until it is this warpgroup's turn with the tensor cores."""

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class PassTurn(Operation):
    """Gives the turn to the next warpgroup."""

    is_first: bool = False
    """Whether it is the first turn of the launch, which only the last warpgroup gives."""

    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class StartReduce(Reduce):
    """Reduces within each warp, and publishes the partial results without waiting for the other warps."""

    buffer: Buffer
    """It holds a barrier, and two sets of partial results, since one warp may be a round ahead of another."""

    EFFECTS = Effect.WRITES_SHARED | Effect.ORDERED


@dataclass(eq=False)
class FinishReduce(Tile):
    """Waits until every warp has published its partial results, and combines them."""

    start: StartReduce
    meanwhile: list[Tile]
    """The tiles that a thread must compute before it waits."""

    OPERANDS = ("start", "meanwhile")
    EFFECTS = Effect.WAITS_FOR_WARPS | Effect.READS_SHARED | Effect.ORDERED


@dataclass(eq=False)
class Mailbox:
    """A place in shared memory through which the consumers send one scalar at a time to the producer."""

    buffer: Buffer
    """It holds the barrier `full`, the barrier `empty`, and the value."""


@dataclass(eq=False)
class Send(Operation):
    """Has the first consumer warp put a scalar in the mailbox."""

    mailbox: Mailbox
    scalar: ToScalar

    OPERANDS = ("scalar",)
    EFFECTS = Effect.WRITES_SHARED | Effect.ORDERED


@dataclass(eq=False)
class Receive(Operation):
    """In the producer, waits for the next scalar. Its anchor is the call that stands for that value."""

    mailbox: Mailbox

    EFFECTS = Effect.READS_SHARED | Effect.ORDERED


@dataclass(eq=False)
class SetUp(Operation):
    """In one thread, before all other code, initialises the barriers that live in shared memory."""

    rings: list[Ring]
    mailbox: Mailbox | None
    reductions: list[Buffer]

    EFFECTS = Effect.WRITES_SHARED | Effect.ORDERED


def is_accumulator(tile: Operation) -> bool:
    """Tells whether a tile's registers belong to the tensor cores."""
    return isinstance(tile, IssueMma | Resume | ToAccumulator) or getattr(tile, "is_accumulator", False)


def stages_read(operation: Operation) -> list[Stage]:
    """Lists the stages of rings whose contents an operation reads or refers to."""
    if isinstance(operation, Resume):
        return [operation.stage]
    found: list[Stage] = []
    for operand in operation.operands:
        if isinstance(operand, PipelinedLoad):
            found.append(operand.stage)
        elif isinstance(operand, SharedView | MmaOperands):
            found += stages_read(operand)
    return list(dict.fromkeys(found))
