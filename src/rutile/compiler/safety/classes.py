"""Launch classes: how far a proof may narrow the launches that a kernel accepts, and the words for what is left."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rutile.bundle.rules import Condition
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import AXES
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value

WARP = 32
WHOLE_WARPS = Condition(
    ["==", ["%", ["block", 0], WARP], 0],
    f"is proven safe only for blocks of whole warps: a multiple of {WARP} threads along x",
)
_LEVELS = {
    "thread": ("block",),
    "block_dim": ("block",),
    "block": ("grid",),
    "grid_dim": ("grid",),
    "global": ("block", "grid"),
}
_BLOCK_MODULE = "/rutile/device/src/block.rs"
_OF_WARPS = ("lane", "ballot", "sync_warp", "shuffle_")


class Latitude(NamedTuple):
    """What a kernel says of its launches, by its contract and by the positions that it asks for."""

    block: tuple[int, ...] | None
    max_threads: int
    domain: int
    is_declared: bool
    required: tuple[Condition, ...]
    asked: frozenset[str]
    """The intrinsics that the kernel calls."""
    has_whole_warps: bool = False
    """Whether that is assumed of an undeclared block."""

    def without_unused(self, module: Module) -> Latitude:
        """Asking about y or z counts only if the answer is used. A kernel that ignores its x has forgotten it."""
        unused = {name for name in self.asked if name.endswith(("_y", "_z"))} - intrinsics.used(module).keys()
        return self._replace(asked=self.asked - unused)

    @property
    def is_flat(self) -> bool:
        """Whether a 1-D launch is assumed, because `index_1d` is invalid in any other."""
        return "index_1d" in self.asked and self.may_flatten(1, 2)

    @property
    def assumed(self) -> list[Condition]:
        flat = [at_most(level, axis, 1) for level in ("block", "grid") for axis in (1, 2)]
        return flat * self.is_flat + [WHOLE_WARPS] * self.has_whole_warps

    @property
    def uses_warps(self) -> bool:
        return any(name.startswith(_OF_WARPS) for name in self.asked)

    def asks(self, level: str, axis: int) -> bool:
        names = {f"{family}_{AXES[axis]}" for family, levels in _LEVELS.items() if level in levels}
        if axis == 0 and ("index_1d" in self.asked or (level == "block" and (self.uses_warps or "rank" in self.asked))):
            return True
        return bool(names & self.asked)

    def may_narrow(self, level: str, axis: int) -> bool:
        """Whether the block or the grid may be held to 1 along an axis. If the kernel uses it, that hides a race."""
        if axis >= self.domain or (level == "block" and self.block):
            return level == "grid" or not self.block or self.block[axis] == 1
        is_ignored = not self.asks("block", axis) and not self.asks("grid", axis)
        return not self.asks(level, axis) and not (self.is_declared and axis and is_ignored)

    def may_flatten(self, *axes: int) -> bool:
        return all(self.may_narrow(level, axis) for axis in axes for level in ("block", "grid"))


def asked_for(module: Module) -> frozenset[str]:
    """This must come before any pass, which would drop an index that the kernel forgot to use."""
    return frozenset(
        name if _is_meant(call) else "rank" for name, f in intrinsics.used(module).items() for call in f.calls
    )


def _is_meant(call: Value) -> bool:
    """`block::rank` and `block::size` ask about all axes, whether or not the kernel has any use for them."""
    is_position = intrinsics.name_of(call).startswith(("thread_", "block_dim_"))
    return not is_position or not any(frame.file == _BLOCK_MODULE for frame in debug.frames(call))


def is_one_thread_wide(axis: int, message: str) -> Condition:
    return Condition(["==", ["threads", axis], 1], message)


def at_most(level: str, axis: int, size: int) -> Condition:
    unit = "block" if level == "grid" else "thread"
    amount = f"one {unit}" if size == 1 else f"at most {size} {unit}s"
    message = f"is proven safe only for a {level} of {amount} along {AXES[axis]}"
    return Condition(["<=", [level, axis], size], message)


def _limits(conditions: Iterable[Condition]) -> dict[tuple[str, int], int]:
    found: dict[tuple[str, int], int] = {}
    for condition in conditions:
        match condition.test:
            case ["==", ["threads", axis], 1]:
                found["block", axis] = found["grid", axis] = 1
            case ["<=", ["block" | "grid" as level, axis], int(size)]:
                found[level, axis] = min(size, found.get((level, axis), size))
    return found


def merged(conditions: list[Condition]) -> list[Condition]:
    """With one condition for each axis that has a single thread, and none that a stricter one implies."""
    limits = _limits(conditions)
    thin = [axis for axis in range(3) if limits.get(("block", axis)) == limits.get(("grid", axis)) == 1]
    message = "is proven safe only for a launch of one thread along "
    found = [is_one_thread_wide(axis, message + AXES[axis]) for axis in thin]
    found += [at_most(level, axis, size) for (level, axis), size in sorted(limits.items()) if axis not in thin]
    return found + [c for c in conditions if c.test[0] != "<=" or not _limits([c])]  # type: ignore[index]


def describe(latitude: Latitude, conditions: list[Condition]) -> str:
    """The class of the launches that meet the contract and the conditions."""
    limits = _limits([*latitude.required, *conditions])
    limits |= {("block", axis): size for axis, size in enumerate(latitude.block or ())}
    single = {level: [limits.get((level, axis)) == 1 for axis in range(3)] for level in ("block", "grid")}
    thin = [a and b for a, b in zip(*single.values(), strict=True)]
    if all(thin):
        return "one thread"
    rank = 3 if not thin[2] else 2 if not thin[1] else 1
    parts = ["one block"] if all(single["grid"]) else []
    parts += [f"{rank}-D"] if rank < 3 else []
    if latitude.block:
        parts.append(f"blocks of {' x '.join(map(str, latitude.block[:rank]))}")
    for (level, axis), size in sorted(limits.items()):
        if axis < rank and not (latitude.block if level == "block" else all(single["grid"])):
            parts.append(f"{level}.{AXES[axis]} {'=' if size == 1 else '<='} {size}")
    if WHOLE_WARPS in conditions:
        parts.append("whole warps")
    return ", ".join(parts) or "any"
