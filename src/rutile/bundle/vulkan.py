"""Vulkan targets. Devices differ too much for a table, so a target's name spells out the properties that code may use.

    vulkan                                any device; code is refused at loading if it uses a feature that is absent
    vulkan-32-48k-256-7ff-16x16x16_hh_hf  subgroups of 32, 48 KiB of shared memory, 256 bytes of push constants, the
                                          first 11 of `FEATURES`, and matrices of one shape, which take `f16` and give
                                          `f16` or `f32`

`crates/core/src/host/program/choice.rs` reads the same names.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from rutile.bundle.targets import VULKAN, VULKAN_NAME, Target
from rutile.errors import SetupError

FEATURES = (
    "float16",
    "float64",
    "int64_atomics",
    "shared_int64_atomics",
    "float32_atomic_add",
    "shared_float32_atomic_add",
    "float64_atomic_add",
    "explicit_shared_layout",
    "maximal_reconvergence",
    "float_controls2",
    "bfloat16",
    "float8",
    "denormals16",
    "denormals32",
    "denormals64",
    "clock",
    "fma",
    "untyped_pointers",
    "special_values",  # Signed zeros, infinities and NaNs are kept, at every width.
    "round_to_even",
    "fusing",  # GLSL's `Fma` rounds once.
    "exact_division",  # Division and square roots are IEEE's.
    "even_by_default",  # Arithmetic rounds to even without being asked to.
)
"""What a device may lack. Names hold a bit for each, so a new one goes at the end.

Every device has Vulkan 1.2, device addresses, the memory model with device scope, scalar block layout, integers and
buffer accesses of 8, 16 and 64 bits, and shuffles, votes and ballots in subgroups.
"""

_LETTERS = {"f16": "h", "bf16": "b", "f32": "f", "i8": "c", "u8": "y", "i32": "i", "u32": "u", "e4m3": "e", "e5m2": "g"}
_TYPES = {letter: name for name, letter in _LETTERS.items()}


class Matrix(NamedTuple):
    """A cooperative matrix product that one subgroup can compute."""

    m: int
    n: int
    k: int
    factors: str
    """The type of A and B, as Rust spells it."""
    accumulator: str


@dataclass(frozen=True)
class VulkanTarget(Target):
    """A Vulkan device. To the tile compiler it is a GPU with warps of 32 and none of NVIDIA's own instructions."""

    number: int = 75
    shared_bytes: int = 32 << 10
    ptx_version: int = 0
    has_cp_async: bool = False
    has_wide_mma: bool = False
    vendor: str = VULKAN
    subgroup_size: int = 0
    """The size that the runtime holds subgroups to, which is 32 wherever it can be. 0 means that it is not known."""
    push_bytes: int = 128
    features: frozenset[str] = frozenset({"float16", "float64", "int64_atomics"})
    matrices: tuple[Matrix, ...] = ()

    @property
    def name(self) -> str:
        if self == PORTABLE:
            return VULKAN
        mask = sum(1 << bit for bit, feature in enumerate(FEATURES) if feature in self.features)
        shapes = (
            f"-{m}x{n}x{k}" + "".join(f"_{_LETTERS[each.factors]}{_LETTERS[each.accumulator]}" for each in group)
            for (m, n, k), group in itertools.groupby(self.matrices, lambda each: each[:3])
        )
        return f"{VULKAN}-{self.subgroup_size}-{self.shared_bytes >> 10}k-{self.push_bytes}-{mask:x}{''.join(shapes)}"

    @property
    def rank(self) -> tuple[int, ...]:
        """Orders the targets that one device runs. The higher uses more of it."""
        return len(self.matrices), self.subgroup_size, len(self.features)

    def runs(self, other: VulkanTarget) -> bool:
        """Tells whether this device can be offered the code of another target."""
        return other == PORTABLE or (
            other.subgroup_size in (0, self.subgroup_size)
            and other.push_bytes <= self.push_bytes
            and other.features <= self.features
            and set(other.matrices) <= set(self.matrices)
        )

    def shared_bytes_for_each(self, blocks: int) -> int:
        """Gives a whole block's, since Vulkan does not say how much a multiprocessor has."""
        return self.shared_bytes


PORTABLE = VulkanTarget()
"""What a build for `vulkan` assumes."""


@functools.cache
def parse(name: str) -> VulkanTarget:
    """Gives the record that a name spells."""
    if name == VULKAN:
        return PORTABLE
    if not (match := VULKAN_NAME.fullmatch(name)):
        raise SetupError(f"{name!r} is no Vulkan target; give `{VULKAN}`, or the name that `rutile doctor` shows")
    mask, matrices = int(match[4], 16), []
    unknown = (f"feature {bit}" for bit in range(len(FEATURES), mask.bit_length()))  # From a later release.
    for shape, *kinds in (part.split("_") for part in match[5].split("-")[1:]):
        m, n, k = map(int, shape.split("x"))
        matrices += [Matrix(m, n, k, _TYPES[kind[0]], _TYPES[kind[1]]) for kind in kinds]
    return VulkanTarget(
        subgroup_size=int(match[1]),
        shared_bytes=int(match[2]) << 10,
        push_bytes=int(match[3]),
        features=frozenset(name for bit, name in enumerate((*FEATURES, *unknown)) if mask >> bit & 1),
        matrices=tuple(matrices),
    )
