"""A kernel on its way to a GPU: its program, and what the passes have decided about the kernel as a whole."""

from __future__ import annotations

from dataclasses import dataclass, field

from rutile.bundle.model import Descriptor
from rutile.bundle.schedule import Schedule
from rutile.bundle.targets import VULKAN, Target
from rutile.compiler.analysis import source
from rutile.compiler.llvm.values import Value
from rutile.compiler.tile.ir import boxes
from rutile.compiler.tile.ir.alignment import AlignmentInfo
from rutile.compiler.tile.ir.asynchronous import Mailbox, Ring
from rutile.compiler.tile.ir.layouts import LINE_BYTES
from rutile.compiler.tile.ir.linear import log2
from rutile.compiler.tile.ir.operations import Buffer, Load, ToScalar
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.tile_scheduler import TileScheduler


class Unsuited(Exception):
    """Says why a kernel cannot be warp-specialised, and so takes the portable lowering."""

    def __init__(self, reason: str, at: Value | None = None) -> None:
        places = dict.fromkeys(map(str, source.locations(at))) if at else {}
        super().__init__(f"{reason}, at {', called from '.join(places)}" if places else reason)


@dataclass
class Plan:
    program: Program
    target: Target
    schedule: Schedule
    alignment: AlignmentInfo
    scheduler: TileScheduler
    fast_math: bool = False
    is_specialized: bool = False
    """Whether a producer warp fetches tiles for the others, which are then called the consumers."""
    most_stages: int | None = None
    """A limit on the stages of the rings that the threads fill. Below `fewest_stages`, nothing is pipelined."""

    threads: int = 0
    """The threads that compute. A producer's warpgroup comes after them."""
    accumulator_elements: int = 0
    """The elements of all accumulators that are alive together."""
    has_layouts: bool = False
    """Whether every operand is in the layout that its user needs."""
    rings: list[Ring] = field(default_factory=list)
    permanent_buffers: list[Buffer] = field(default_factory=list)
    """The buffers that live as long as the kernel, because something may use them in the background at any time."""
    shared_bytes: int = 0
    warnings: list[str] = field(default_factory=list)
    resident_blocks: int = 0
    """How many blocks must fit on one multiprocessor, or 0 if that is left open."""
    inbox: Buffer | None = None
    """If the blocks of a split reduction send each other their results, the barrier that counts what has come."""

    forwarded: list[ToScalar] = field(default_factory=list)
    """The scalars from tiles that the producer needs."""
    mailbox: Mailbox | None = None
    is_persistent: bool = False
    descriptors: list[Descriptor] = field(default_factory=list)
    role_registers: tuple[int, int] | None = None
    """The registers of a producer's thread and of a consumer's, if they are shared out unevenly."""
    first_thread: Value | None = None
    """The number of the first thread of this warp, in a form that the assembler knows to be the same in all lanes."""
    stopped_for_peer: Value | None = None
    """With multicast, a variable that is set if this block leaves only because the other one of its cluster panics."""

    @property
    def thread_bits(self) -> int:
        return log2(self.threads)

    @property
    def lane_bits(self) -> int:
        return log2(self.target.warp_size)

    @property
    def fewest_stages(self) -> int:
        """Loads that wait in registers need only one stage, which is worth its second barrier where memory is short."""
        return 1 if self.target.vendor == VULKAN else 2

    @property
    def shared_alignment(self) -> int:
        """What the address of every buffer of tiles is a multiple of."""
        return boxes.ALIGNMENT if self.is_specialized else LINE_BYTES

    @property
    def producer_threads(self) -> int:
        """One thread is enough to drive a copy engine. If threads must copy tiles, a whole warpgroup does."""
        transfers = [slot.transfer for ring in self.rings for slot in ring.slots]
        transfers += [load.transfer for load in self.program.all(Load) if load.transfer]
        return self.target.warpgroup_size if any(transfer.vector for transfer in transfers) else 1

    @property
    def is_multicast(self) -> bool:
        return any(ring.is_multicast for ring in self.rings)
