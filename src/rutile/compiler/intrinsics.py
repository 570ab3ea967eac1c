"""The table of intrinsics: for each, its effect, its PTX, the least architecture, and its model on the CPU.

Our crates declare them as `rutile.<name>`. They stay opaque calls in the shared IR, and each target replaces them.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value

PREFIX = "rutile."
KERNEL = "rutile.kernel"
"""The kernel's own function, until a target names it."""


class Effect(enum.Enum):
    PURE = enum.auto()
    """The same in one thread wherever it is asked."""
    COLLECTIVE = enum.auto()
    """Waits for other threads of the block."""
    ATOMIC = enum.auto()
    REPORT = enum.auto()
    """Tells the host something."""
    INTERNAL = enum.auto()
    """Has an effect that no other thread can see."""


class Register(NamedTuple):
    """A PTX special register. These go through LLVM's own intrinsics, whose ranges it knows."""

    name: str


class Ptx(NamedTuple):
    text: str
    constraints: str = ""


class Routine(NamedTuple):
    """A function of the `rutile-routines` crate."""

    name: str


class PlaceField(NamedTuple):
    """A `u32` in the CPU scheduler's `Place`."""

    offset: int


class Half(NamedTuple):
    """A conversion between `f32` and the bits of a 16-bit float, by LLVM's own instructions."""

    kind: str
    widens: bool


class Special(NamedTuple):
    """Rewritten by a pass of its own, before the table is applied."""


Lowering = Register | Ptx | Routine | PlaceField | Half | Special


@dataclass(frozen=True)
class Intrinsic:
    effect: Effect
    gpu: Lowering = Special()  # noqa: RUF009
    cpu: Lowering = Special()  # noqa: RUF009
    min_arch: int = 75
    below: int = 0
    """What the result is known to be below, if anything."""


def _routine(effect: Effect, name: str, below: int = 0) -> Intrinsic:
    return Intrinsic(effect, Routine(name), Routine(name), below=below)


def _collective(name: str, text: str, constraints: str = "") -> Intrinsic:
    return Intrinsic(Effect.COLLECTIVE, Ptx(text, constraints), Routine(f"cpu_{name}"))


AXES = "xyz"
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = ((1 << 31) - 1, 65535, 65535)

_POSITIONS = {
    "thread": ("tid", 0, MAX_BLOCK),
    "block": ("ctaid", 12, MAX_GRID),
    "block_dim": ("ntid", 24, [most + 1 for most in MAX_BLOCK]),
    "grid_dim": ("nctaid", 36, [most + 1 for most in MAX_GRID]),
}

TABLE: dict[str, Intrinsic] = {
    **{
        f"{name}_{axis}": Intrinsic(Effect.PURE, Register(f"{register}.{axis}"), PlaceField(at + 4 * i), below=ends[i])
        for name, (register, at, ends) in _POSITIONS.items()
        for i, axis in enumerate(AXES)
    },
    **{f"global_{a}": _routine(Effect.PURE, f"global_{a}", MAX_GRID[i] * MAX_BLOCK[i]) for i, a in enumerate(AXES)},
    "index_1d": _routine(Effect.PURE, "index_1d"),
    "is_2d": _routine(Effect.PURE, "is_2d"),
    "lane": Intrinsic(Effect.PURE, Register("laneid"), Routine("cpu_lane"), below=32),
    "dynamic_shared": Intrinsic(Effect.PURE),
    "dynamic_shared_size": Intrinsic(Effect.PURE, Ptx("mov.u32 $0, %dynamic_smem_size;", "=r"), PlaceField(64)),
    "f16_to_f32": Intrinsic(Effect.PURE, Half("f16", True), Half("f16", True)),
    "f32_to_f16": Intrinsic(Effect.PURE, Half("f16", False), Half("f16", False)),
    "f32_to_bf16": Intrinsic(Effect.PURE, Half("bf16", False), Routine("cpu_f32_to_bf16")),
    "sync_threads": _collective("sync_threads", "bar.sync 0;"),
    "sync_warp": _collective("sync_warp", "bar.warp.sync $0;", "r"),
    **{
        f"shuffle_{mode}": _collective(f"shuffle_{mode}", f"shfl.sync.{mode}.b32 $0, $2, $3, {last}, $1;", "=r,r,r,r")
        for mode, last in {"idx": 31, "bfly": 31, "down": 31, "up": 0}.items()
    },
    "ballot": _collective("ballot", "vote.sync.ballot.b32 $0, $2, $1;", "=r,r,b"),
    **{
        name: Intrinsic(Effect.ATOMIC)
        for name in ("fence", "atomic_32", "atomic_64", "compare_exchange_32", "compare_exchange_64")
    },
    **{name: Intrinsic(Effect.REPORT) for name in ("panic", "print", "printf")},
    "poll": _routine(Effect.INTERNAL, "poll"),
    "check_stack": _routine(Effect.INTERNAL, "check_stack"),
    "exit": Intrinsic(Effect.INTERNAL, Ptx("exit;"), Routine("cpu_exit")),
    "pause": Intrinsic(Effect.INTERNAL, Ptx(""), Routine("cpu_pause")),
    "stack_used": Intrinsic(Effect.INTERNAL, cpu=Routine("cpu_stack_used")),
}


def name_of(call: Value) -> str:
    """The intrinsic that an instruction calls, or nothing."""
    name = call.callee_name
    return name[len(PREFIX) :] if name.startswith(PREFIX) else ""


def calls(module: Module, *names: str) -> list[Value]:
    return [call for name in names for call in module.calls_of(PREFIX + name)]


def used(module: Module) -> dict[str, Value]:
    """The declarations of the intrinsics that a module calls."""
    named = (
        (function.name.removeprefix(PREFIX), function)
        for function in module.declarations()
        if function.name.startswith(PREFIX)
    )
    return {name: function for name, function in named if name in TABLE}


def uses(module: Module, effect: Effect) -> bool:
    return any(TABLE[name].effect == effect for name in used(module))


def declare_effects(module: Module) -> None:
    """Tells LLVM what it may do with each intrinsic. This must come before any pass."""
    for name, function in used(module).items():
        function.add_attribute("nounwind")
        if TABLE[name].effect == Effect.PURE:
            mark_pure(function)
        elif TABLE[name].effect == Effect.COLLECTIVE:
            function.add_attribute("convergent")
        if TABLE[name].below and not function.has_attribute("range", 0):
            function.set_result_range(TABLE[name].below)


def mark_pure(function: Value) -> None:
    function.add_attribute("memory", 0)
    for attribute in ("nounwind", "willreturn", "nosync", "speculatable"):
        function.add_attribute(attribute)


def global_index(builder: Builder, axis: int) -> Value:
    call = builder.call_named(f"{PREFIX}global_{AXES[axis]}", types.integer(64))
    declare_effects(builder.module)
    return call


def assume_flat(module: Module) -> None:
    """For code that only runs in 1-D launches, where `index_1d` is always valid."""
    for call in calls(module, "index_1d"):
        call.erase(global_index(Builder(call), 0))
