"""What a kernel takes: Rust's layouts, and how the arguments are packed into one buffer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    layout: Layout


@dataclass(frozen=True)
class Variant:
    """A variant of an enum."""

    name: str
    tag: int | None
    """The tag's bits. None in the variant whose own data fills the tag's place."""
    fields: tuple[Field, ...] = ()


@dataclass(frozen=True)
class Layout:
    """A Rust type, as rustc laid it out."""

    kind: Literal["scalar", "array", "struct", "union", "enum"]
    name: str
    size: int
    align: int
    scalar: str = ""
    """The primitive that a scalar is stored as: `u8`, `f32`, `bf16`, `bool`, `char`, `ptr` and so on."""
    fields: tuple[Field, ...] = ()
    """The fields in declaration order. An array has one, its element. An enum has its tag, if it needs one."""
    count: int = 0
    variants: tuple[Variant, ...] = ()
    nonzero: bool = False
    atomic: bool = False
    """Whether it holds an atomic, so that a shared reference can write it."""

    @property
    def borrows(self) -> bool:
        """Whether it holds a closure that has captured a reference."""
        return any(part.scalar == "ptr" and part.name.startswith("&") for part in self.parts())

    def parts(self) -> Iterator[Layout]:
        """Yields this type, and every type inside it."""
        yield self
        for field in (*self.fields, *(field for variant in self.variants for field in variant.fields)):
            yield from field.layout.parts()


ParameterKind = Literal["value", "pointer", "slice", "rows", "view", "tensor"]

WORDS: dict[ParameterKind, int] = {"pointer": 1, "slice": 2, "rows": 3, "view": 5}
"""The 64-bit words of each kind of array: the address, then the length; the length and the row width; or the rows,
the columns, and the two strides in elements."""


Access = Literal["", "scattered", "appended", "count", "segments", "offsets"]
"""What a slice is for: a `ScatterSlice`, either part of an `Appender`, or either part of a `SegmentsMut`."""


@dataclass(frozen=True)
class Part:
    """Where a parameter lies in a struct of arrays, which the kernel takes as one argument."""

    path: tuple[str, ...]
    """The argument's name, and then that of each field on the way."""
    offset: int
    spelling: str
    """The type of the whole argument. Its size and its alignment follow."""
    size: int
    align: int


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter, and its place in the argument buffer."""

    name: str
    spelling: str
    kind: ParameterKind
    layout: Layout
    """The type of the value, or of the array's element."""
    offset: int
    """Its place in the argument buffer."""
    writes: bool = False
    row_width: int = 0
    """The width that an `Index2D` slice fixes."""
    shape: tuple[int, ...] = ()
    """A tensor's shape as its type gives it: of the whole, or of a slab or tile. -1 is any extent."""
    role: Literal["input", "slab", "mapped"] = "input"
    order: tuple[int, ...] = ()
    """A mapped output's map."""
    optional: bool = False
    """Whether a tensor is inside an `Option`. Its last word is then 1 if it is absent."""
    access: Access = ""
    part: Part | None = None

    @property
    def size(self) -> int:
        if self.kind == "tensor":  # The address; the extents, the strides and the slab; and a mapped output's blocks.
            return 8 * (2 + 3 * len(self.shape))
        return self.layout.size if self.kind == "value" else 8 * WORDS[self.kind]

    @property
    def request_slot(self) -> int | None:
        """The buffer offset of the word in which an input tensor takes requests, which is the first of its slab."""
        is_input = self.kind == "tensor" and self.role == "input" and self.shape and not self.writes
        return self.offset + 8 * (1 + 2 * len(self.shape)) if is_input else None

    def slots(self) -> list[int]:
        """Gives the buffer offset of each PTX parameter that this one becomes."""
        if self.kind == "value":
            return [self.offset] if self.size else []
        return list(range(self.offset, self.offset + self.size, 8))


def align_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def end_of(parameters: tuple[Parameter, ...]) -> int:
    """Gives the offset at which the hidden parameters start in the argument buffer."""
    return align_up(max((p.offset + p.size for p in parameters), default=0), 8)
