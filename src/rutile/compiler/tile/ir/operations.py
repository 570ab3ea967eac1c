"""The operations of the tile IR that come from a kernel's source.

Each class names its operands in `OPERANDS` and declares its `EFFECTS`. Scalar operands are LLVM values.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.tile.ir.boxes import Boxes, TensorAxes
from rutile.compiler.tile.ir.elements import ElementFunction, Role
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of
from rutile.compiler.tile.ir.types import Shape, TileType, embedding


class Effect(enum.Flag):
    """What an operation does besides giving its result."""

    NONE = 0
    READS_GLOBAL = enum.auto()
    WRITES_GLOBAL = enum.auto()
    READS_SHARED = enum.auto()
    WRITES_SHARED = enum.auto()
    SYNCHRONIZES = enum.auto()
    """It starts with a barrier, at which all the threads that compute must meet."""
    WAITS_FOR_WARPS = enum.auto()
    """It waits until all the threads that compute have passed some earlier point."""
    REPORTS = enum.auto()
    """It may panic or print."""
    ORDERED = enum.auto()
    """It must run, and stay in its place among the others, although no operation may use its result."""


@dataclass(eq=False)
class Buffer:
    """A range of shared memory. The allocator gives it its offset."""

    purpose: str
    size: int
    alignment: int
    offset: int | None = None


@dataclass(eq=False)
class Operation:
    anchor: Value
    """The LLVM instruction that its code goes before. That also gives it its block and its line of Rust."""

    OPERANDS: ClassVar[tuple[str, ...]] = ()
    """The fields that hold operands. Each is an operation, a list of them, or None."""
    EFFECTS: ClassVar[Effect] = Effect.NONE

    @property
    def name(self) -> str:
        """The class's name as the printer spells it."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def block(self) -> Block:
        return self.anchor.block

    @property
    def effects(self) -> Effect:
        return self.EFFECTS

    @property
    def is_removable(self) -> bool:
        """Whether it may be dropped if nothing uses its result."""
        return not self.effects & (Effect.WRITES_GLOBAL | Effect.REPORTS | Effect.ORDERED)

    @property
    def operands(self) -> list[Operation]:
        found: list[Operation | None] = []
        for name in self.OPERANDS:
            value = getattr(self, name)
            found += value if isinstance(value, list) else [value]
        return [operand for operand in found if operand is not None]

    @property
    def inputs(self) -> list[Tile]:
        """The operands that are tiles."""
        return [operand for operand in self.operands if isinstance(operand, Tile)]

    @property
    def buffers_started(self) -> list[Buffer]:
        """The buffers whose lifetime starts here. What they held before is lost."""
        return []

    @property
    def buffers_used(self) -> list[Buffer]:
        """The buffers that must keep their contents up to here."""
        return [buffer for operand in self.operands for buffer in operand.buffers_referred_to]

    @property
    def buffers_referred_to(self) -> list[Buffer]:
        """The buffers that its result points into, which its users therefore use."""
        return []

    def details(self) -> list[str]:
        """Lists what the printer shows after the operands."""
        return []

    def replace_operands(self, replacement: Callable[[Any], Operation]) -> None:
        for name in self.OPERANDS:
            value = getattr(self, name)
            if isinstance(value, list):
                setattr(self, name, [each and replacement(each) for each in value])
            elif value is not None:
                setattr(self, name, replacement(value))

    def copy(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(eq=False)
class TileOperation(Operation):
    """An operation that the threads of a block share out by elements."""

    type: TileType
    layout: LinearLayout | None = field(default=None, kw_only=True)
    """Which thread takes which element, once layouts have been assigned."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def assigned_layout(self) -> LinearLayout:
        assert self.layout is not None, f"`{self.name}` has no layout yet"
        return self.layout


@dataclass(eq=False)
class Tile(TileOperation):
    """An operation that gives a tile. The same object stands for that result."""

    is_rematerialized: bool = field(default=False, kw_only=True)
    """Whether it is computed again for each layout that a user needs, which is cheaper than converting it."""


@dataclass(eq=False)
class WithScratch(Tile):
    """An operation whose threads may have to exchange elements through shared memory."""

    scratch: Buffer | None = field(default=None, kw_only=True)

    @property
    def effects(self) -> Effect:
        if self.scratch is None:
            return self.EFFECTS
        return self.EFFECTS | Effect.SYNCHRONIZES | Effect.WRITES_SHARED | Effect.READS_SHARED

    @property
    def buffers_started(self) -> list[Buffer]:
        return [self.scratch] if self.scratch else []


class Merge:
    """Marks an operation that takes one operand from each predecessor of its block."""

    blocks: list[Block]
    incoming: list[Any]


class IndexRange(NamedTuple):
    """How a tile of indices moves the elements of a window. One exists only if its index is from `low` up to `high`."""

    low: Value
    high: Value
    stride: Value


class Window(NamedTuple):
    """The part of a tensor that a load or a store covers."""

    type: TileType
    origin: Value
    counts: tuple[Value, ...]
    """How many elements exist along each axis. The rest of the tile lies outside the tensor."""
    strides: tuple[Value, ...]
    corner: tuple[Value, ...] = ()
    """The coordinates of the origin in the tensor, if a copy engine could use them."""
    skips: tuple[Value, ...] = ()
    """If the window may start at any element: how many of the first that `counts` includes do not exist."""
    is_cut: bool = False
    """Whether the tensor may have elements there that the window lacks, as past the end of a narrowed view."""
    ranges: tuple[IndexRange, ...] = ()
    """One for each tile of indices of a gather or a scatter."""

    @property
    def scalars(self) -> list[Value]:
        """The values that give the addresses and the mask."""
        return [self.origin, *self.counts, *self.strides, *self.skips, *(x for each in self.ranges for x in each)]

    def may_overhang(self, axis: int) -> bool:
        """Tells whether the tile may reach past the tensor's edge along an axis."""
        may_skip = bool(self.skips) and self.skips[axis].constant != 0
        return may_skip or self.counts[axis].constant != self.type.shape[axis]

    def with_scalars(self, replacement: Callable[[Value], Value]) -> Window:
        """Gives the window with other values for its addresses and its mask. It has no corner."""
        origin = replacement(self.origin)
        counts, strides, skips = (tuple(map(replacement, each)) for each in (self.counts, self.strides, self.skips))
        ranges = tuple(IndexRange(*map(replacement, each)) for each in self.ranges)
        return Window(self.type, origin, counts, strides, (), skips, self.is_cut, ranges)


class Transfer(NamedTuple):
    """How a load goes straight into shared memory, ahead of its use."""

    place: LinearLayout
    boxes: Boxes | None = None
    """What a copy engine moves, if one can."""
    is_multicast: bool = False
    vector: int = 0
    """The elements in one of a thread's copies, if threads ever copy it. With boxes, they copy only ragged tiles."""
    swizzle: int = 0
    """The bytes in a swizzled row, if that is not given by the boxes."""
    indices: tuple[Tile, ...] = ()
    """For a gather, its indices as expressions outside the program, which the copying threads compute."""

    padded_row: int = 0
    """As for a `Placement`."""

    @property
    def placement(self) -> Placement:
        return Placement(self.place, self.boxes.row_bytes if self.boxes else self.swizzle, self.padded_row)


class Placement(NamedTuple):
    """How a tile lies in shared memory."""

    place: LinearLayout
    """The map from positions to offsets, in elements."""
    swizzle: int = 0
    """The bytes in a row, if it is swizzled as copy engines and tensor cores expect."""
    padded_row: int = 0
    """The bytes in a row, if a gap follows each in place of a swizzle."""

    def through(self, onto: LinearLayout) -> Placement:
        """Gives the placement of a view, whose positions `onto` maps to the tile's."""
        return self._replace(place=onto.then(self.place))


class MmaInstruction(Protocol):
    """The instruction that was selected for a matrix product, and what it needs of its operands."""

    @property
    def name(self) -> str: ...

    @property
    def operand_layouts(self) -> tuple[LinearLayout, LinearLayout]: ...

    @property
    def accumulator_layout(self) -> LinearLayout: ...

    @property
    def is_asynchronous(self) -> bool:
        """Whether it runs in the background, until the thread waits for it."""

    def takes_registers(self, side: int) -> bool:
        """Tells whether an operand may be in registers. It can then also be read from any placement."""

    def reads_directly(self, side: int, placement: Placement) -> bool:
        """Tells whether the instruction itself can read an operand from shared memory."""

    def place(
        self, side: int, kind: TileType, onto: LinearLayout, order: Sequence[int], held: LinearLayout
    ) -> Placement:
        """Chooses where to put a tile that an operand is a view of.

        `onto` maps the operand's positions to the tile's. The tile is in the layout `held`, and `order` has the bits
        that should stay contiguous.
        """


@dataclass(eq=False)
class Splat(Tile):
    """A tile with one value everywhere."""

    bits: Value


@dataclass(eq=False)
class Iota(Tile):
    """Each element is its own position."""


@dataclass(eq=False)
class InBounds(Tile):
    """True for the elements whose index along every axis is below that axis's count, and not below its skip."""

    counts: tuple[Value, ...]
    skips: tuple[Value, ...] = ()


@dataclass(eq=False)
class Map(Tile):
    """Applies a function to the elements of its arguments."""

    function: ElementFunction
    arguments: list[Tile]
    mask: Tile | None = None
    """If the function may panic or print: the elements for which that counts, because they are not padding."""
    probes_first: bool = False
    """Whether to test all elements for a panic first, so that the usual path has no branch."""

    OPERANDS = ("arguments", "mask")

    @property
    def effects(self) -> Effect:
        return Effect.NONE if self.function.is_pure else Effect.REPORTS

    @property
    def is_select(self) -> bool:
        return len(self.arguments) == 3 and self.arguments[0].type.element == "bool" and not self.type.is_tuple


@dataclass(eq=False)
class PointerAccess(WithScratch):
    """Runs a function that accesses memory, once for each element and in program order."""

    function: ElementFunction
    arguments: list[Tile]
    """The addresses, a mask, and two tiles of values. A load gives the first of those where the mask is false."""
    vector: int = 0
    """If it is a plain load or store in global memory: how many neighbours to try to move in one instruction."""

    OPERANDS = ("arguments",)

    @property
    def effects(self) -> Effect:
        written = Effect.WRITES_GLOBAL if self.function.role in (Role.WRITES, Role.STORES) else Effect.NONE
        return super().effects | Effect.READS_GLOBAL | Effect.ORDERED | written


@dataclass(eq=False)
class View(Tile):
    """A reshape, a permutation or a broadcast. It moves no data."""

    source: Tile
    onto: LinearLayout
    """The map from its own positions to its source's."""

    OPERANDS = ("source",)

    @classmethod
    def reshape(cls, anchor: Value, source: Tile, shape: Sequence[int]) -> View:
        return cls(anchor, source.type.with_shape(shape), source, LinearLayout.identity(source.type.size))

    @property
    def is_broadcast(self) -> bool:
        return self.type.size != self.source.type.size


@dataclass(eq=False)
class Opaque(Tile):
    """The same tile, in a way that the compilers below cannot see through. So they share nothing between the two."""

    source: Tile
    number: int
    """What tells it from the kernel's others."""

    OPERANDS = ("source",)


@dataclass(eq=False)
class Extract(WithScratch):
    """Cuts a tile into pieces of the result's shape, and takes one."""

    source: Tile
    piece: tuple[Value, ...]

    OPERANDS = ("source",)


@dataclass(eq=False)
class Concat(Tile):
    """Joins two tiles of one shape along an axis."""

    first: Tile
    second: Tile
    axis: int

    OPERANDS = ("first", "second")

    def details(self) -> list[str]:
        return [f"axis {self.axis}"]


@dataclass(eq=False)
class Flip(WithScratch):
    """Reverses a tile along an axis."""

    source: Tile
    axis: int

    OPERANDS = ("source",)

    @property
    def mask(self) -> int:
        """The bits of a position that it inverts."""
        return sum(self.type.axis_bits(self.axis))

    def details(self) -> list[str]:
        return [f"axis {self.axis}"]


@dataclass(eq=False)
class AlongAxis(WithScratch):
    """An operation that combines the elements along one axis with an associative function."""

    function: ElementFunction
    source: Tile
    axis: int

    OPERANDS = ("source",)

    @property
    def effects(self) -> Effect:
        return super().effects | (Effect.NONE if self.function.is_pure else Effect.REPORTS)

    def details(self) -> list[str]:
        return [f"axis {self.axis}"]


@dataclass(eq=False)
class Reduce(AlongAxis):
    """Combines each line into one element. The axis stays, with an extent of one."""

    spreading_lanes: int = field(default=0, kw_only=True)
    """How many bits of a thread's number may share out its lines, so that fewer threads end with the same results."""

    def spread(self, held: LinearLayout) -> LinearLayout:
        """Has the lanes that a line lies across take different lines, of those that were in one thread's registers."""
        axis = self.source.type.axis_bits(self.axis)
        lines = [bit for bit in bits_of(self.source.type.size - 1) if bit not in held and bit not in axis]
        lanes = [bit in axis and index < self.spreading_lanes for index, bit in enumerate(held)]
        taken = lines[max(len(lines) - sum(lanes), 0) :]
        return LinearLayout(
            taken.pop(0) if is_free and taken else bit for bit, is_free in zip(held, lanes, strict=True)
        )

    def layout_after(self, held: LinearLayout) -> LinearLayout:
        """Gives the result's layout, which follows from the source's."""
        return self.spread(held).then(embedding(self.source.shape, self.shape))


@dataclass(eq=False)
class Scan(AlongAxis):
    """An inclusive prefix scan."""

    is_reversed: bool


@dataclass(eq=False)
class Sort(WithScratch):
    """Puts each line along an axis in ascending order, and keeps as much of its start as the result's shape holds."""

    source: Tile
    axis: int
    key_words: int
    """How many of an element's first words make the unsigned integer that is compared. The rest are a payload.

    Elements with equal keys must be equal, since the network may copy one of them over the other.
    """

    OPERANDS = ("source",)

    def renumbering(self, held: LinearLayout) -> LinearLayout:
        """Maps the source's positions to those that the network takes them for, given the source's layout.

        The order of the input does not matter. So the low bits of the axis, which are compared most often, are taken
        to be those in registers, and the high ones those in warps.
        """
        bits = self.source.type.axis_bits(self.axis)
        by_cost = [*(bit for bit in bits if bit not in held), *(bit for bit in held if bit in bits)]
        moved = dict(zip(by_cost, bits, strict=True))
        return LinearLayout(moved.get(bit, bit) for bit in LinearLayout.identity(self.source.type.size))

    def layout_after(self, held: LinearLayout) -> LinearLayout:
        """Gives the result's layout, which follows from the source's."""
        return held.then(self.renumbering(held)).then(embedding(self.source.shape, self.shape))

    def details(self) -> list[str]:
        return [f"axis {self.axis}"]


@dataclass(eq=False)
class Mma(Tile):
    """The matrix product `a · b + accumulator`."""

    function: ElementFunction
    """One multiply-add, for where there is no tensor core instruction."""
    a: Tile
    b: Tile
    accumulator: Tile
    instruction: MmaInstruction | None = None

    OPERANDS = ("a", "b", "accumulator")

    @property
    def factors(self) -> tuple[Tile, Tile]:
        return self.a, self.b

    @property
    def selected(self) -> MmaInstruction:
        assert self.instruction is not None, "no instruction has been selected"
        return self.instruction

    @property
    def effects(self) -> Effect:
        return Effect.READS_SHARED if self.buffers_used else Effect.NONE

    def details(self) -> list[str]:
        return [self.instruction.name] if self.instruction else []


@dataclass(eq=False)
class Load(Tile):
    """Reads a window of a tensor. Elements outside the tensor get the padding."""

    window: Window
    padding: Value
    is_padding_chosen: bool
    transfer: Transfer | None = None
    """Set if the load is to be pipelined."""
    is_versioned: bool = field(default=False, kw_only=True)
    """Whether it has a second form without masks, for a tile that lies wholly inside the tensor."""

    EFFECTS = Effect.READS_GLOBAL

    @property
    def may_have_padding(self) -> bool:
        """Whether it has indices, or may reach past the tensor's edge."""
        return bool(self.inputs) or any(map(self.window.may_overhang, range(self.type.rank)))


@dataclass(eq=False)
class Store(TileOperation):
    """Writes a tile to a window of a tensor, up to the tensor's edge."""

    window: Window
    value: Tile
    tensor: TensorAxes | None = None
    """Set if a copy engine may write it, given a layout that suits one."""
    is_versioned: bool = field(default=False, kw_only=True)
    """As for a load."""

    OPERANDS: ClassVar[tuple[str, ...]] = ("value",)
    EFFECTS = Effect.WRITES_GLOBAL


@dataclass(eq=False)
class Gather(Load):
    """A load whose elements are moved by tiles of indices. Each of those has the load's extents, or 1 to repeat.

    If it is to be pipelined, its transfer takes the indices over.
    """

    indices: list[Tile] = field(default_factory=list)

    OPERANDS = ("indices",)


class Combine(enum.IntEnum):
    """What a scatter does to an element. The numbers are those of the crate's `intrinsics::write`."""

    REPLACE = 0
    ADD = 1
    MAX = 2
    MIN = 3


@dataclass(eq=False)
class Scatter(Store):
    """A store to a tensor that any block may write, and none reads. It may have indices, as a gather does."""

    indices: list[Tile] = field(default_factory=list)
    combine: Combine = Combine.REPLACE
    function: ElementFunction | None = None
    """Unless it replaces: the atomic update of one element, which takes its address and the value."""
    instruction: tuple[str, int] | None = None
    """The family of intrinsics that writes several elements at once, if there is one, and the most that it takes."""

    OPERANDS = ("value", "indices")

    def details(self) -> list[str]:
        return [self.combine.name.lower()]


@dataclass(eq=False)
class ToScalar(TileOperation):
    """Gives the one element of a tile to the scalar code. Its anchor is the call that stands for that value."""

    source: Tile

    OPERANDS = ("source",)
    EFFECTS = Effect.ORDERED


@dataclass(eq=False)
class Valid(Tile):
    """True for the elements of a tile that are not padding. The pass `masks` replaces it."""

    source: Tile

    OPERANDS = ("source",)


@dataclass(eq=False)
class Phi(Tile, Merge):
    """The tile that came from whichever predecessor ran last."""

    blocks: list[Block]
    incoming: list[Tile]
    is_accumulator: bool = False
    """Whether its registers stay with the tensor cores, so that a product may still be writing them."""

    OPERANDS = ("incoming",)


@dataclass(eq=False)
class Choose(Tile):
    """One of two tiles, by a scalar condition."""

    condition: Value
    if_true: Tile
    if_false: Tile

    OPERANDS = ("if_true", "if_false")


def indices_of(operation: Operation) -> list[Tile]:
    """Lists the tiles of indices of a gather or a scatter. Any other operation has none."""
    return operation.indices if isinstance(operation, Gather | Scatter) else []


def strip_views(tile: Tile) -> tuple[Tile, LinearLayout]:
    """Gives the tile under any reshapes and permutations, and the map of positions onto it."""
    if not isinstance(tile, View) or tile.is_broadcast:
        return tile, LinearLayout.identity(tile.type.size)
    base, onto = strip_views(tile.source)
    return base, tile.onto.then(onto)


def is_zero(tile: Tile) -> bool:
    base = strip_views(tile)[0]
    return isinstance(base, Splat) and base.bits.constant == 0
