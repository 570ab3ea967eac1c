"""The contents of a bundle."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import MutableMapping
from dataclasses import dataclass, field

from rutile.bundle.messages import Location, Site
from rutile.bundle.rules import Expression, LaunchRules, Verdicts
from rutile.bundle.signature import Layout, Parameter, align_up, end_of
from rutile.bundle.targets import Variant

DESCRIPTOR_BYTES = 128
MAX_ITEMS = 512
"""The most items that a `Table` has."""
WRITTEN_MEANWHILE = "changed while compiling"
"""Stands in `Inputs` for the hash of a file whose time falls within the compile."""


@dataclass(frozen=True)
class Options:
    """The choices that can change a kernel's results."""

    fuse: bool = True
    fast_math: bool = False
    debug: bool = False
    """Whether the code is unoptimised, with all that a debugger needs."""
    without: tuple[str, ...] = ()
    """The optimisations of SIMT kernels that are left out. They change no result."""
    features: tuple[str, ...] = ()
    """The Cargo features that a crate has beside its default ones."""


@dataclass(frozen=True)
class Kernel:
    """A plain kernel, or one instance of a generic one."""

    name: str
    """Its path within the crate, with any generic arguments: `blas::scale<f32, 4>`."""
    symbol: str
    location: Location
    parameters: tuple[Parameter, ...]
    launch: LaunchRules
    sites: tuple[Site, ...]

    def spellings(self) -> dict[str, str]:
        """Gives the name and the type of each argument, as the source has them. A struct of arrays is one argument."""
        return dict((p.part.path[0], p.part.spelling) if p.part else (p.name, p.spelling) for p in self.parameters)

    def limit_slots(self) -> list[int]:
        """Gives the buffer offsets of the hidden extents, if the kernel takes them."""
        start = end_of(self.parameters)
        return [start, start + 8, start + 16] if self.launch.inference and self.launch.inference.limited else []

    def descriptor_slot(self) -> int:
        """Gives the buffer offset of the descriptors or the table, for code that takes either."""
        return align_up(end_of(self.parameters) + 8 * len(self.limit_slots()), DESCRIPTOR_BYTES)

    def slots(self, descriptors: bool = False) -> list[int]:
        """Gives the buffer offset of each PTX parameter."""
        slots = [slot for parameter in self.parameters for slot in parameter.slots()] + self.limit_slots()
        if descriptors:
            slots.append(self.descriptor_slot())
        return slots


@dataclass(frozen=True)
class GenericKernel:
    """A kernel with generic parameters, of which instances are compiled as they are asked for."""

    name: str
    identity: str
    """How `#[kernel]` knows that an instance is asked of it."""
    generics: dict[str, str | None]
    """The name of each generic parameter, with its type if it is a constant."""
    spellings: dict[str, str]
    """The name of each parameter, with its type as written."""
    tiled: bool = False


@dataclass(frozen=True)
class Descriptor:
    """How TMA moves boxes of a tensor. The launcher encodes it, with the tensor's address, extents and strides."""

    parameter: int
    axes: tuple[int, ...]
    """The tensor's axes, the one with stride 1 first."""
    box: tuple[int, ...]
    swizzle: int
    """The width of the swizzle in bytes: 0, 32, 64 or 128."""


@dataclass(frozen=True)
class Groups:
    """How a thread of an element-wise kernel takes several elements, in a launch that is inferred."""

    width: int
    bounds: tuple[tuple[int, ...], ...]
    """The buffer offset and the size of each number that a whole group must be below."""


@dataclass(frozen=True)
class Table:
    """The parameter through which one launch serves many items of some lists of tensors.

    It starts with `MAX_ITEMS` numbers of 32 bits: the first block of each item, and then all ones. A row of 64-bit
    words for each item follows.
    """

    offsets: tuple[int, ...]
    """For each word of a row, the buffer offset of the word that it replaces."""
    capacity: int
    """The number of rows."""

    @property
    def size(self) -> int:
        return 4 * MAX_ITEMS + 8 * len(self.offsets) * self.capacity


@dataclass(frozen=True)
class Shader:
    """How to load and launch code for Vulkan. Its blob is a SPIR-V module, followed by a data segment."""

    module_bytes: int
    variables: dict[str, int] = field(default_factory=dict)
    """The offset in the data segment of each variable that the runtime sets, such as `rutile_link`."""
    relocations: tuple[int, ...] = ()
    """The offsets of the segment's 64-bit words to which the segment's address must be added."""
    words: tuple[int, ...] = ()
    """The 64-bit words of the packed arguments that go into the push constants, by their indices."""
    is_indirect: bool = False
    """Whether it takes the address of all the packed arguments instead."""
    uses_subgroups: bool = False
    """Whether it relies on the size that its target gives a subgroup."""
    omits_large_arrays: bool = False
    """Whether only branches for other targets use the arrays of `own_shared_bytes`, which then need no room."""


@dataclass(frozen=True)
class Code:
    """What the runtime must know of one compiled kernel. The code itself is the blob of the same name."""

    shared_bytes: int = 0
    statics: tuple[str, ...] = ()
    """The mutable statics. The n-th is stored at `rutile_static_<n>`, and reached through `rutile_slot_<n>`."""
    stack_bytes: int = 0
    """The stack that one thread needs on the CPU, recursion aside."""
    recursive: bool = False
    fibers: bool = False
    """Whether its threads wait for each other, so that each needs a stack of its own on the CPU."""
    threads: int = 0
    """The threads in each block of a Tile kernel."""
    dynamic_shared_bytes: int = 0
    """The dynamic shared memory that a Tile kernel must be launched with."""
    descriptors: tuple[Descriptor, ...] = ()
    table: Table | None = None
    """What the code of a variant for lists takes in the place of descriptors."""
    conditions: tuple[Expression, ...] = ()
    """Tests that replace some of its bounds checks. A launch that fails one must run the general variant."""
    groups: Groups | None = None
    persistent: bool = False
    """Whether each block works through many tiles, so that a launch should have no more than can run at once."""
    paired_axis: int | None = None
    """If the grid is even along this axis, the launch should be in clusters of two."""
    constants: tuple[str, ...] = ()
    """The paths of the `#[constant]` statics. The n-th is stored at `rutile_constant_<n>`."""
    is_specific: bool = False
    """Whether the code runs on its target alone, and on no later GPU."""
    refusal: str = ""
    """Why the target cannot run the kernel, which then has no code. The source's other kernels are not affected."""
    warnings: tuple[str, ...] = ()
    """What the user should know of this code, such as why it is slow. Each completes "kernel `k` ..."."""
    split: int = 1
    """How many blocks to launch for each place in a Tile kernel's grid. The code itself makes them a cluster."""
    is_confined: bool = False
    """Whether it shares nothing with other launches but its arrays, so that it may run beside them."""
    waits_at_start: bool = False
    """Whether it waits by itself for the launch before it, so that it may be started early."""
    takes_requests: bool = False
    """Whether it reads each input's `request_slot`, which may ask for a prefetch and to let the next launch start."""
    shader: Shader | None = None
    early_slots: tuple[int, ...] = ()
    """The request slots of the inputs that it loads before it waits, if their requests say that they are ready."""

    @property
    def needed_shared_bytes(self) -> int:
        return self.shared_bytes + self.dynamic_shared_bytes

    @functools.cached_property
    def verdicts(self) -> Verdicts:
        """Remembers which launches meet `conditions`, for only as long as this code is in use."""
        return Verdicts(self.conditions)


@dataclass(frozen=True)
class Inputs:
    """What a compile read, besides what the cache key covers."""

    toolchain: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """Hashes, by path relative to the source's folder. A file that must not exist has an empty hash."""
    environment: dict[str, str | None] = field(default_factory=dict)
    folder: str = ""
    """Where the source was, for a debug build, which tells the debugger."""


@dataclass
class Bundle:
    """The kernels of one source, with their code for some targets."""

    source: str = ""
    options: Options = Options()
    inputs: Inputs = field(default_factory=Inputs)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    generics: dict[str, GenericKernel] = field(default_factory=dict)
    constants: dict[str, Layout] = field(default_factory=dict)
    """The type of each `#[constant]` static, by its path, the crate's name included."""
    code: dict[str, Code] = field(default_factory=dict)
    blobs: MutableMapping[str, bytes] = field(default_factory=dict, metadata={"stored_apart": True})

    @property
    def format(self) -> int:
        """The oldest format that can hold it."""
        if any(parameter.part for kernel in self.kernels.values() for parameter in kernel.parameters):
            return 3
        return 2 if any(code.split > 1 for code in self.code.values()) else 1

    def part_of(self, kernel: Kernel) -> Bundle:
        """Gives a bundle with only one kernel and its code. It is empty if the kernel is not one of this bundle's."""
        if self.kernels.get(kernel.name) != kernel:
            return Bundle()
        code = {name: each for name, each in self.code.items() if name.endswith(f"/{kernel.symbol}")}
        return Bundle(kernels={kernel.name: kernel}, code=code, blobs={name: self.blobs[name] for name in code})

    def merge(self, other: Bundle) -> None:
        """Adds the kernels and the code of another bundle of the same source."""
        self.kernels.update(other.kernels)
        self.generics.update(other.generics)
        self.constants.update(other.constants)
        self.blobs.update(other.blobs)  # First, since another thread that sees the code will ask for its blob.
        self.code.update(other.code)


def code_name(kernel: Kernel, target: str, variant: Variant) -> str:
    """Names a kernel's code for a target and a variant, and the blob that holds it."""
    return f"{target}/{variant}/{kernel.symbol}"


def ir_name(kernel: Kernel) -> str:
    """Names the blob that targets are compiled from. Only the cache keeps it."""
    return f"ir/{kernel.symbol}"


def scheduler_name() -> str:
    """Names the blob with the CPU device's scheduler for this machine."""
    return f"scheduler/{os.uname().machine}"


def instance_name(kernel: str, arguments: str) -> str:
    return f"{kernel}<{arguments}>" if arguments else kernel


def normalise_arguments(text: str) -> str:
    """Gives generic arguments one spelling, however they were spaced."""
    tight = re.sub(r"\s*([][<>(),;:])\s*", r"\1", " ".join(text.split()))
    return re.sub(r"([,;])", r"\1 ", tight)
