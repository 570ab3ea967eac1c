"""What an entry in the table of intrinsics is made of."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rutile.bundle.targets import Target

_HOPPER, _HOPPER_PTX_VERSION = 90, 80
"""The instructions that came with sm_90 take PTX 8.0, though the target itself is older."""


class Effect(enum.Enum):
    PURE = enum.auto()
    """The same in one thread wherever it is asked."""
    COLLECTIVE = enum.auto()
    """Waits for other threads of the block."""
    ATOMIC = enum.auto()
    REPORT = enum.auto()
    """Tells the host something."""
    MEMORY = enum.auto()
    TILE = enum.auto()
    """An operation on whole tiles, which the tile compiler removes."""
    INTERNAL = enum.auto()
    """Has an effect that no other thread can see."""


class Register(NamedTuple):
    """A PTX special register. These go through LLVM's own intrinsics, whose ranges it knows."""

    name: str


class Ptx(NamedTuple):
    text: str
    constraints: str = ""
    """As in LLVM's inline assembly. `p` is an address, and `s` is one in shared memory."""
    touches_memory: bool = False
    version: int = 0
    """The version of PTX, if it needs a later one than its architecture does."""
    has_effects: bool = True
    """False if it may be removed when its results are not used. That always holds for a pure intrinsic."""


class Routine(NamedTuple):
    """A function of the `rutile-routines` crate."""

    name: str
    constants: tuple[int, ...] = ()
    """What it takes after the intrinsic's own operands."""


class Model(NamedTuple):
    """A routine that takes the arguments as an array of 64-bit words, room for 32-bit results, and `constants`."""

    name: str
    constants: tuple[int, ...] = ()
    is_numbered: bool = False
    """Whether a last constant tells its calls apart."""


class PlaceField(NamedTuple):
    """A `u32` in the CPU scheduler's `Place`."""

    offset: int


class Half(NamedTuple):
    """A conversion between `f32` and the bits of a 16-bit float, by LLVM's own instructions."""

    kind: str
    widens: bool


class Spirv(NamedTuple):
    """A SPIR-V instruction with the same operands, such as `spirv.FDiv` or `glsl.Exp2`."""

    name: str


class Special(NamedTuple):
    """A lowering that a pass of its own does, before the table is applied."""


class NoModel(NamedTuple):
    """Says that the CPU device cannot run an instruction."""


Lowering = Register | Ptx | Routine | Model | PlaceField | Half | Spirv | Special | NoModel


@dataclass(frozen=True)
class Intrinsic:
    effect: Effect
    gpu: Lowering = Special()  # noqa: RUF009
    cpu: Lowering = Special()  # noqa: RUF009
    min_arch: int = 75
    below: int = 0
    """What the result is known to be below, if anything."""
    is_specific: bool = False
    """Whether it takes a target with an `a`, whose code no other architecture runs."""
    only_on: tuple[int, ...] = ()
    """If it is specific, the architectures that have it, where those are more than `min_arch`."""
    meeting: Literal["none", "mask", "warp", "block"] = "warp"
    """The threads that must reach a collective operation together. A mask of lanes is its first operand."""
    constants_below: int = 0
    """What its constant operands must be below, if anything."""
    vulkan: Lowering | None = None
    """None if Vulkan has nothing like it."""

    def runs_on(self, gpu: Target) -> bool:
        return gpu.number in (self.min_arch, *self.only_on) if self.is_specific else gpu.number >= self.min_arch

    @property
    def ptx_version(self) -> int:
        """The lowest version of PTX that has it, or 0 if any that has the target will do."""
        own = self.gpu.version if isinstance(self.gpu, Ptx) else 0
        return max(own, _HOPPER_PTX_VERSION) if self.min_arch >= _HOPPER else own


Maker = Callable[..., Intrinsic]


class Families(list[tuple[str, Maker]]):
    """Patterns of names, each with a function that makes an entry from the pattern's groups."""

    def add(self, pattern: str) -> Callable[[Maker], Maker]:
        def register(maker: Maker) -> Maker:
            self.append((pattern, maker))
            return maker

        return register


class Table(dict[str, Intrinsic]):
    """The intrinsics by name. Families have thousands of members, so each is made when it is first asked for."""

    def __init__(self, entries: dict[str, Intrinsic], families: Iterable[tuple[str, Maker]]) -> None:
        super().__init__(entries)
        self._families = list(families)

    def find(self, name: str) -> Intrinsic | None:
        if name and name not in self:
            for pattern, maker in self._families:
                if match := re.fullmatch(pattern, name):
                    return self.setdefault(name, maker(*match.groups("")))
        return self.get(name)

    def __missing__(self, name: str) -> Intrinsic:
        if (entry := self.find(name)) is None:
            raise KeyError(name)
        return entry


def qualifier(name: str, is_present: object) -> str:
    """Writes an optional part of a PTX opcode, such as `.relu`."""
    return f".{name}" if is_present else ""


def registers(first: int, count: int) -> str:
    """Writes consecutive operands of inline PTX as a vector."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"
