"""What code is compiled for: one record for each GPU architecture, and the names of all targets."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rutile.errors import SetupError

Variant = str
"""`general` code is always right, and `aligned` code assumes that every array starts at a multiple of ALIGNMENT bytes.
A Tile kernel has more variants, which `variants.py` describes."""

ALIGNMENT = 16

VULKAN = "vulkan"
"""The portable Vulkan target, and the start of every other one's name. `vulkan.py` has their records."""
VULKAN_NAME = re.compile(r"vulkan-(\d+)-(\d+)k-(\d+)-([0-9a-f]+)((?:-\d+x\d+x\d+(?:_[hbfcyiueg]{2})+)*)")


@dataclass(frozen=True)
class Target:
    """A GPU architecture: its sizes, and the features that the compiler may use."""

    number: int
    """The compute capability, as 90 for `sm_90`."""
    shared_bytes: int
    """The shared memory that one block can have."""
    ptx_version: int
    """The lowest version of PTX that we can use for it, so that older drivers work."""
    has_cp_async: bool = True
    has_wide_mma: bool = True
    """Whether `mma.sync` takes `bf16`, `tf32` and bytes, and `f16` with a K of 16."""
    has_clusters: bool = False
    has_tma: bool = False
    has_wgmma: bool = False
    vendor: str = "nvidia"
    warp_size: int = 32
    registers: int = 1 << 16
    """The 32-bit registers of one multiprocessor."""

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def has_wide_atomics(self) -> bool:
        """Whether one instruction can add `bf16`, or 16 bytes of floats, to global memory."""
        return self.number >= 90

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one that it follows has ended."""
        return self.number >= 90

    @property
    def has_multicast(self) -> bool:
        """Whether TMA itself can copy to several blocks. From sm_120 on, the driver's software does that instead."""
        return self.has_tma and self.number < 120

    @property
    def warpgroup_size(self) -> int:
        return 4 * self.warp_size

    def shared_bytes_for_each(self, blocks: int) -> int:
        """Gives the shared memory of each of several blocks on one multiprocessor."""
        return (self.shared_bytes + _DRIVER_SHARED_BYTES) // blocks - _DRIVER_SHARED_BYTES

    def registers_for_each(self, threads: int, blocks: int) -> int:
        """Gives the registers that each thread starts with, if several blocks are on one multiprocessor."""
        return self.registers // blocks // threads & -8

    def role_registers(self, consumers: int, blocks: int, least_producer: int = 24) -> tuple[int, int]:
        """Shares out a block's registers between a producer's warpgroup and the consumers. Gives a thread's of each.

        `least_producer` is what the producer cannot do without.
        """
        group = self.warpgroup_size
        pool = self.registers_for_each(consumers + group, blocks) * (consumers + group)
        producer = max(40 if pool - 40 * group >= 232 * consumers else 24, least_producer)
        return producer, min((pool - producer * group) // consumers & -8, 240)


_DRIVER_SHARED_BYTES = 1 << 10
"""What the driver keeps of each block's shared memory."""

GPUS = {
    target.number: target
    for target in (
        Target(75, 64 << 10, 78, has_cp_async=False, has_wide_mma=False),
        Target(80, 163 << 10, 78),
        Target(86, 99 << 10, 78),
        Target(87, 163 << 10, 78),
        Target(89, 99 << 10, 78),
        Target(90, 227 << 10, 78, has_clusters=True, has_tma=True, has_wgmma=True),
        Target(100, 227 << 10, 86, has_clusters=True, has_tma=True),
        Target(103, 227 << 10, 88, has_clusters=True, has_tma=True),
        Target(110, 227 << 10, 90, has_clusters=True, has_tma=True),
        Target(120, 99 << 10, 87, has_clusters=True, has_tma=True),
        Target(121, 99 << 10, 88, has_clusters=True, has_tma=True),
    )
}
"""The architectures, by their numbers."""

DEFAULT_GPUS = ("sm_75", "sm_80", "sm_90")
"""What a build is for, unless it is told."""

SMALL_GPU = "sm_86"
"""The oldest GPU that runs the code of sm_80 with less shared memory. sm_89 and sm_120 have as little."""

_X86_LEVELS = {
    "x86-64-v3": {"avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"},
    "x86-64-v2": {"sse4_2", "popcnt", "cx16"},
    "x86-64": set(),
}


def gpu_number(target: str) -> int | None:
    """Gives a target's compute capability: 90 for `sm_90`, and None for a target that is not CUDA's."""
    return int(target.removeprefix("sm_").partition("+")[0]) if target.startswith("sm_") else None


def is_cpu(target: str) -> bool:
    return target.startswith("cpu")


def is_vulkan(target: str) -> bool:
    return target.startswith(VULKAN)


def architecture(capability: int) -> Target:
    """Gives the record of a GPU, or for one that we do not know, that of the newest before it."""
    return GPUS[max(number for number in GPUS if number <= capability)]


def max_shared_bytes(number: int) -> int:
    """Gives the shared memory that one block can have on an architecture."""
    return GPUS[number].shared_bytes


def gpu_targets(capability: int) -> list[str]:
    """Lists the targets that run on a GPU, best first."""
    return [f"sm_{number}" for number in sorted(GPUS, reverse=True) if number <= capability]


def device_targets(capability: int, shared_bytes: int) -> list[str]:
    """Lists the targets that run on a GPU, starting with the newest whose limit on shared memory the GPU meets.

    Code is compiled and chosen for the first. A GPU that we do not know may have less than the one before it.
    """
    known = [number for number in GPUS if number <= capability and max_shared_bytes(number) <= shared_bytes]
    return gpu_targets(max(known, default=0))


@functools.cache
def cpu_targets() -> list[str]:
    """Lists the targets that run on this machine's CPU, best first."""
    if os.uname().machine != "x86_64":
        return [f"cpu-{os.uname().machine}"]
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((set(line.split()) for line in lines if line.startswith("flags")), set())
    return [f"cpu-{level}" for level, needed in _X86_LEVELS.items() if needed <= flags]


def portable_cpu_targets(processor: str) -> list[str]:
    """Lists targets of which one runs on any machine with a kind of processor, such as `x86_64`."""
    return ["cpu-x86-64-v3", "cpu-x86-64"] if processor == "x86_64" else [f"cpu-{processor}"]


def emulating(own: str, gpu: str) -> str:
    """Names the target that runs a Tile kernel's lowering for a GPU on a CPU, or on an earlier GPU."""
    return f"{own}+{gpu}"


def checked(cpu: str) -> str:
    """Names the target whose code runs under the checker."""
    return f"{cpu}+check"


def is_checked(target: str) -> bool:
    return "check" in target.split("+")


def parse_target(name: str) -> str:
    """Checks a target that a user named. `cpu` is this machine's."""
    if name == "cpu":
        return cpu_targets()[0]
    if name == VULKAN or VULKAN_NAME.fullmatch(name):
        return name
    gpus = [f"sm_{number}" for number in GPUS]
    if name in gpus or name in cpu_targets():
        return name
    cpu, _, last = name.rpartition("+")
    if cpu.startswith("cpu") and last in gpus and "+sm_" not in cpu:
        return emulating(parse_target(cpu), last)
    if cpu.startswith("cpu") and last == "check" and "+" not in cpu:
        return checked(parse_target(cpu))
    choices = ", ".join([*gpus, VULKAN, "cpu", *cpu_targets(), checked("cpu")])
    raise SetupError(f"unknown architecture {name!r}; the choices are {choices}")


def variants(target: str) -> tuple[Variant, ...]:
    """Lists the variants that are built ahead of time for a target."""
    return ("general",) if is_cpu(target) else ("general", "aligned")
