"""Plans a launch's grid and block, and holds them to the kernel's rules."""

from __future__ import annotations

import math
import numbers
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import Condition, Inference, LaunchRules, Shape, Triple, evaluate, reads
from rutile.errors import LaunchError
from rutile.runtime.device import notices

MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
USUAL_THREADS, _LEAST_THREADS = 256, 64
_NO_LIMITS = struct.pack("<3Q", *[1 << 62] * 3)


class Plan(NamedTuple):
    """The grid and the block of a launch, before any code has been chosen."""

    shape: Shape
    limits: bytes
    """The kernel's hidden extents, if it takes them."""

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape.grid

    def for_code(self, code: Code) -> Shape:
        """Gives the shape to launch. A Tile kernel's code decides its block, its shared memory and its clusters."""
        if not code.threads:
            return self.shape
        # The lowest byte of an extent says whether it is even.
        is_paired = code.paired_axis is not None and self.limits[8 * code.paired_axis] % 2 == 0
        grid = (min(self.shape.grid[0] * code.split, MAX_GRID[0] + 1), 1, 1)  # The driver refuses that many.
        return Shape(grid, (code.threads, 1, 1), code.dynamic_shared_bytes, is_paired)

    def meets(self, code: Code, arguments: bytes | bytearray) -> bool:
        """Tells whether this launch meets the conditions that some code was compiled under."""
        if not code.conditions:
            return True
        whole = bytes(arguments[: len(arguments) - len(self.limits)]) + self.limits
        return code.verdicts.on(whole, self.shape)

    def in_groups(self, code: Code, arguments: bytes | bytearray) -> Plan:
        """Plans fewer threads, if the code can give each several elements.

        The hidden extent along y then counts the groups.
        """
        if not code.groups:
            return self
        extent, width = struct.unpack("<3Q", self.limits)[0], code.groups.width
        ends = (int.from_bytes(arguments[at : at + size], "little") for at, size in code.groups.bounds)
        count = 0 if self.limits == _NO_LIMITS else min([extent, *ends]) // width
        blocks = -(-(extent - count * (width - 1)) // self.shape.block[0])
        shape = self.shape._replace(grid=(blocks, 1, 1)) if count else self.shape
        return Plan(shape, struct.pack("<3Q", extent, count, 1))

    @property
    def is_flat(self) -> bool:
        return self.shape.grid[1:] == self.shape.block[1:] == (1, 1)


class Room(NamedTuple):
    """What a GPU can run of one kernel."""

    threads: int
    """The block with which most threads run at once."""
    multiprocessors: int


class Request(NamedTuple):
    """The launch that a user wrote between the square brackets."""

    grid: Triple
    block: Triple
    shared_bytes: int | None


def parse(kernel: str, items: Any) -> Request:
    """Checks the square brackets of a SIMT launch."""
    if not isinstance(items, tuple) or len(items) not in (2, 3):
        raise LaunchError(
            f"launch kernel `{kernel}` as kernel[grid, block](...) or kernel[grid, block, shared_bytes](...)"
        )
    if len(items) == 3 and not _is_count(items[2]):
        raise LaunchError(f"kernel `{kernel}`: the shared bytes must be a whole number, not {items[2]!r}")
    return Request(
        _triple(kernel, "grid", items[0]), _triple(kernel, "block", items[1]), int(items[2]) if items[2:] else None
    )


def parse_grid(kernel: str, items: Any) -> Request:
    """Checks the square brackets of a Tile launch, which has a grid and no block."""
    return Request(_triple(kernel, "grid", items), (1, 1, 1), None)


def _triple(kernel: str, what: str, value: Any) -> Triple:
    parts = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(parts) <= 3 or not all(map(_is_count, parts)):
        raise LaunchError(f"kernel `{kernel}`: the {what} must be a whole number or up to three of them, not {value!r}")
    x, y, z = (*map(int, parts), 1, 1)[:3]
    return x, y, z


def _is_count(value: Any) -> bool:
    return (
        (type(value) is int or isinstance(value, numbers.Integral)) and not isinstance(value, bool) and int(value) >= 0
    )


def plan(kernel: Kernel, arguments: bytes, request: Request | None, threads: int = USUAL_THREADS) -> Plan:
    """Takes the requested grid and block or infers them, and refuses a launch that breaks the kernel's rules.

    An inferred block aims at `threads`.
    """
    rules, inference = kernel.launch, kernel.launch.inference
    if rules.tiled and inference:
        return _plan_tiles(kernel, inference, arguments, request)
    explicit = f"; launch it as {kernel.name.partition('<')[0].rpartition(':')[2]}[grid, block](...)"
    if request:
        shape = Shape(
            request.grid,
            request.block,
            rules.shared_bytes if request.shared_bytes is None else request.shared_bytes or rules.own_shared_bytes,
            is_cooperative=rules.cooperative,
        )
        limits = _NO_LIMITS
    elif inference:
        extents = [evaluate(extent, arguments) for extent in inference.extents]
        if 0 in extents:
            extents = [0, 1, 1]
        block = _choose_block(rules, extents, threads)
        x, y, z = (-(-extent // size) for extent, size in zip(extents, block, strict=True))
        shape = Shape((x, y, z), block, rules.shared_bytes)
        _require(kernel, inference.conditions, arguments, shape, explicit)
        limits = struct.pack("<3Q", *(min(extent, (1 << 64) - 1) for extent in extents))
    else:
        raise LaunchError(
            f"the launch of kernel `{kernel.name}` cannot be inferred, because {rules.why_not_inferred}{explicit}"
        )
    _check_limits(kernel, shape)
    if 0 not in shape.grid:
        _require(
            kernel, rules.conditions, arguments, shape, f"; the grid is {shape.grid} and the block is {shape.block}"
        )
        _warn(kernel, arguments, shape)
    return Plan(shape, limits if kernel.limit_slots() else b"")


def in_smaller_blocks(kernel: Kernel, code: Code, arguments: bytes, usual: Plan, room: Room) -> Plan:
    """Plans an inferred launch again with smaller blocks, if that lets more threads or multiprocessors work at once."""
    shape, threads = usual.in_groups(code, arguments).shape, room.threads
    while threads > _LEAST_THREADS and math.prod((*shape.grid, *shape.block)) < threads * room.multiprocessors:
        threads //= 2
    if kernel.launch.block or threads >= math.prod(shape.block):
        return usual
    try:
        smaller = plan(kernel, arguments, None, threads)
    except LaunchError:  # Such as for a kernel that is proven for one block.
        return usual
    return smaller if smaller.meets(code, arguments) else usual


def _plan_tiles(kernel: Kernel, inference: Inference, arguments: bytes, request: Request | None) -> Plan:
    """Plans the launch of a Tile kernel, whose blocks all go along x.

    Its code decides the block and the shared memory.
    """
    inferred = tuple(evaluate(extent, arguments) for extent in inference.extents)
    if not inferred and not request:
        name = kernel.name.partition("<")[0].rpartition(":")[2]
        raise LaunchError(
            f"the grid of kernel `{kernel.name}` cannot be inferred, because {kernel.launch.why_not_inferred}; "
            f"launch it as {name}[grid](...)"
        )
    grid = request.grid if request else inferred
    if inferred and grid != inferred:
        raise LaunchError(f"the outputs of kernel `{kernel.name}` give the grid {inferred}, but the launch has {grid}")
    shape = Shape((math.prod(grid), 1, 1), (1, 1, 1), 0)
    if shape.grid[0] > MAX_GRID[0]:
        raise LaunchError(f"kernel `{kernel.name}`: the grid {grid} is past the limit of {MAX_GRID[0]} blocks in all")
    if max(grid) >> 64:
        raise LaunchError(f"kernel `{kernel.name}`: the grid {grid} is past the limit of {MAX_GRID[0]} blocks")
    _require(kernel, inference.conditions, arguments, shape, "")
    _warn(kernel, arguments, shape)
    return Plan(shape, struct.pack("<3Q", *grid))


def _warn(kernel: Kernel, arguments: bytes, shape: Shape) -> None:
    """Warns of each condition that the kernel only advises, and that this launch fails."""
    for warning in kernel.launch.warnings:
        if not evaluate(warning.test, arguments, shape):
            notices.warn(f"kernel `{kernel.name}` {warning.message}")


def _choose_block(rules: LaunchRules, extents: list[int], threads: int) -> Triple:
    """Chooses a block of powers of two for some extents."""
    if rules.block:
        return rules.block[0], rules.block[1], rules.block[2]
    block = [1, 1, 1]
    # First what the grid's limits demand, then a warp along x, then the rest where there are threads to put in it.
    # A block of a volume is two planes thick, so that a stencil finds half of its neighbours along z in the L1 cache.
    goals = [(axis, -(-extents[axis] // MAX_GRID[axis]), rules.max_threads) for axis in (2, 1, 0)]
    usual = min(threads, rules.max_threads)
    goals += [(0, min(extents[0], 32), usual), (2, min(extents[2], 2), usual)]
    goals += [(axis, extents[axis], usual) for axis in (1, 2, 0)]
    for axis, goal, most in goals:
        while block[axis] < min(goal, MAX_BLOCK[axis]) and 2 * math.prod(block) <= most:
            block[axis] *= 2
    return block[0], block[1], block[2]


def _check_limits(kernel: Kernel, shape: Shape) -> None:
    """Refuses a shape that the kernel's declarations or any GPU's limits rule out."""
    rules, grid, block = kernel.launch, shape.grid, shape.block
    if rules.block and block != tuple(rules.block):
        raise LaunchError(f"kernel `{kernel.name}` declares the block {tuple(rules.block)}, but the launch has {block}")
    if not 1 <= math.prod(block) <= rules.max_threads or block[2] > MAX_BLOCK[2]:
        raise LaunchError(
            f"kernel `{kernel.name}` takes a block of 1 to {rules.max_threads} threads, "
            f"at most {MAX_BLOCK[2]} along z, not {block}"
        )
    if rules.cluster and any(size % each for size, each in zip(grid, rules.cluster, strict=True)):
        raise LaunchError(f"kernel `{kernel.name}`: the grid {grid} is not made of whole clusters of {rules.cluster}")
    if any(size > most for size, most in zip(grid, MAX_GRID, strict=True)):
        raise LaunchError(f"kernel `{kernel.name}`: the grid {grid} is past the limit of {MAX_GRID} blocks")


def _require(kernel: Kernel, conditions: Iterable[Condition], arguments: bytes, shape: Shape, advice: str) -> None:
    """Refuses a launch that fails one of the conditions, and adds `advice` to the error."""
    for condition in conditions:
        try:
            holds = evaluate(condition.test, arguments, shape)
        except OverflowError:
            raise LaunchError(
                f"kernel `{kernel.name}` {condition.message}, which overflows with these arguments"
            ) from None
        if not holds:
            raise LaunchError(
                f"kernel `{kernel.name}` {condition.message}{_read_by(kernel, condition, arguments)}{advice}"
            )


def _read_by(kernel: Kernel, condition: Condition, arguments: bytes) -> str:
    """Lists the integer arguments and the lengths of slices that a condition depends on, for its error."""
    offsets, found = set(reads(condition.test)), []
    for parameter in kernel.parameters:
        name, at, scalar = parameter.name, parameter.offset, parameter.layout.scalar or ""
        if parameter.kind == "value" and at in offsets and scalar.startswith(("i", "u")):
            value = int.from_bytes(arguments[at : at + parameter.size], "little", signed=scalar.startswith("i"))
            found.append(f"{name} = {value}")
        elif parameter.kind == "slice" and at + 8 in offsets:
            found.append(f"{name}.len() = {int.from_bytes(arguments[at + 8 : at + 16], 'little')}")
    return f" (here {', '.join(found)})" if found else ""
