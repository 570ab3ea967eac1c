"""Launch classes: how far a proof may narrow the launches that a kernel accepts, and the words for what is left."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import ONE_BLOCK, WHOLE_WARPS, Condition
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import AXES
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value

_LEVELS = {
    "thread": ("block",),
    "block_dim": ("block",),
    "block": ("grid",),
    "grid_dim": ("grid",),
    "global": ("block", "grid"),
}
"""For each family of position intrinsics, the parts of the launch's shape that it depends on."""
_BLOCK_MODULE = "/rutile/device/src/block.rs"
_WARP_INTRINSICS = ("lane", "ballot", "sync_warp", "shuffle_")


class LaunchAssumptions(NamedTuple):
    """What a proof may assume of a kernel's launches, from its contract and the positions that it asks for."""

    block: tuple[int, ...] | None
    max_threads: int
    domain: int
    is_declared: bool
    required: tuple[Condition, ...]
    asked: frozenset[str]
    """The intrinsics that the kernel calls."""
    has_whole_warps: bool = False
    """Whether an undeclared block is assumed to consist of whole warps."""

    def without_unused(self, module: Module) -> LaunchAssumptions:
        """Drops the queries about y and z whose answers are unused. A kernel that ignores its x has forgotten it."""
        unused = {name for name in self.asked if name.endswith(("_y", "_z"))} - intrinsics.used(module).keys()
        return self._replace(asked=self.asked - unused)

    @property
    def is_flat(self) -> bool:
        """Tells whether a 1-D launch is assumed, because `index_1d` is invalid in any other."""
        return "index_1d" in self.asked and self.may_flatten(1, 2)

    @property
    def conditions(self) -> list[Condition]:
        """Gives what the launcher must check beyond the contract, for these assumptions to hold."""
        found = []
        if self.is_flat:
            found += [at_most(level, axis, 1) for level in ("block", "grid") for axis in (1, 2)]
        if self.has_whole_warps:
            found.append(WHOLE_WARPS)
        return found

    @property
    def uses_warps(self) -> bool:
        return any(name.startswith(_WARP_INTRINSICS) for name in self.asked)

    def asks(self, level: str, axis: int) -> bool:
        """Tells whether the kernel asks for a position or a size along an axis of the block or the grid."""
        names = {f"{family}_{AXES[axis]}" for family, levels in _LEVELS.items() if level in levels}
        if axis == 0 and ("index_1d" in self.asked or (level == "block" and (self.uses_warps or "rank" in self.asked))):
            return True
        return bool(names & self.asked)

    def may_narrow(self, level: str, axis: int) -> bool:
        """Tells whether the block or the grid may be held to 1 along an axis. If the kernel uses that axis, doing so
        would hide a race.
        """
        if axis >= self.domain or (level == "block" and self.block):
            return level == "grid" or not self.block or self.block[axis] == 1
        is_ignored = not self.asks("block", axis) and not self.asks("grid", axis)
        return not self.asks(level, axis) and not (self.is_declared and axis and is_ignored)

    def may_flatten(self, *axes: int) -> bool:
        """Tells whether the launch may be held to one thread along these axes."""
        return all(self.may_narrow(level, axis) for axis in axes for level in ("block", "grid"))


def asked_for(module: Module) -> frozenset[str]:
    """Gives the intrinsics that a kernel calls.

    This must come before any pass, which would drop an index that the kernel forgot to use.
    """
    return frozenset(
        name if _is_meant(call) else "rank" for name, f in intrinsics.used(module).items() for call in f.calls
    )


def _is_meant(call: Value) -> bool:
    """Tells whether a call shows that the kernel cares about its axis.

    `block::rank` and `block::size` ask about all axes, whether or not the kernel has any use for them.
    """
    is_position = intrinsics.name_of(call).startswith(("thread_", "block_dim_"))
    return not is_position or not any(frame.file == _BLOCK_MODULE for frame in debug.frames(call))


def is_one_thread_wide(axis: int, message: str) -> Condition:
    """Builds the condition that a launch has one thread along an axis."""
    return Condition(expr.equal(expr.threads(axis), 1), message)


def at_most(level: str, axis: int, size: int) -> Condition:
    """Builds the condition that the block or the grid is at most `size` along an axis."""
    unit = "block" if level == "grid" else "thread"
    amount = f"one {unit}" if size == 1 else f"at most {size} {unit}s"
    message = f"is proven safe only for a {level} of {amount} along {AXES[axis]}"
    extent = expr.grid(axis) if level == "grid" else expr.block(axis)
    return Condition(expr.at_most(extent, size), message)


def _limits(conditions: Iterable[Condition]) -> dict[tuple[str, int], int]:
    """Gives the least upper limit that the conditions set for each axis of the block and the grid."""
    found: dict[tuple[str, int], int] = {}
    for condition in conditions:
        match condition.test:
            case ["==", ["threads", axis], 1]:
                found["block", axis] = found["grid", axis] = 1
            case ["<=", ["block" | "grid" as level, axis], int(size)]:
                found[level, axis] = min(size, found.get((level, axis), size))
    return found


def merged(conditions: list[Condition]) -> list[Condition]:
    """Simplifies conditions to one for each axis that has a single thread, and none that a stricter one implies."""
    limits = _limits(conditions)
    thin = [axis for axis in range(3) if limits.get(("block", axis)) == limits.get(("grid", axis)) == 1]
    message = "is proven safe only for a launch of one thread along "
    found = [is_one_thread_wide(axis, message + AXES[axis]) for axis in thin]
    found += [at_most(level, axis, size) for (level, axis), size in sorted(limits.items()) if axis not in thin]
    return found + [condition for condition in conditions if not _is_upper_limit(condition)]


def _is_upper_limit(condition: Condition) -> bool:
    """Tells whether a condition has the form that `at_most` gives."""
    match condition.test:
        case ["<=", ["block" | "grid", _], int()]:
            return True
    return False


def describe(assumptions: LaunchAssumptions, conditions: list[Condition]) -> str:
    """Names the class of the launches that meet the contract and the conditions, such as "1-D, whole warps"."""
    limits = _limits([*assumptions.required, *conditions])
    limits |= {("block", axis): size for axis, size in enumerate(assumptions.block or ())}
    single = {level: [limits.get((level, axis)) == 1 for axis in range(3)] for level in ("block", "grid")}
    thin = [a and b for a, b in zip(*single.values(), strict=True)]
    if all(thin):
        return "one thread"
    rank = 1 + max(axis for axis in range(3) if not thin[axis])
    parts = [ONE_BLOCK] if all(single["grid"]) else []
    if rank < 3:
        parts.append(f"{rank}-D")
    if assumptions.block:
        parts.append(f"blocks of {' x '.join(map(str, assumptions.block[:rank]))}")
    for (level, axis), size in sorted(limits.items()):
        if axis < rank and not (assumptions.block if level == "block" else all(single["grid"])):
            parts.append(f"{level}.{AXES[axis]} {'=' if size == 1 else '<='} {size}")
    if WHOLE_WARPS in conditions:
        parts.append("whole warps")
    return ", ".join(parts) or "any"
