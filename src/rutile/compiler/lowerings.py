"""What an entry in the table of intrinsics is made of."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple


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
    """As in LLVM's inline assembly. `s` is an address in shared memory."""
    touches_memory: bool = False


class Routine(NamedTuple):
    """A function of the `rutile-routines` crate."""

    name: str


class Model(NamedTuple):
    """A routine that takes the arguments as an array of 64-bit words, room for 32-bit results, and `constants`."""

    name: str
    constants: tuple[int, ...] = ()


class PlaceField(NamedTuple):
    """A `u32` in the CPU scheduler's `Place`."""

    offset: int


class Half(NamedTuple):
    """A conversion between `f32` and the bits of a 16-bit float, by LLVM's own instructions."""

    kind: str
    widens: bool


class Special(NamedTuple):
    """Rewritten by a pass of its own, before the table is applied."""


Lowering = Register | Ptx | Routine | Model | PlaceField | Half | Special


@dataclass(frozen=True)
class Intrinsic:
    effect: Effect
    gpu: Lowering = Special()  # noqa: RUF009
    cpu: Lowering = Special()  # noqa: RUF009
    min_arch: int = 75
    below: int = 0
    """What the result is known to be below, if anything."""


def registers(first: int, count: int) -> str:
    """Operands of inline PTX, as a vector."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"
