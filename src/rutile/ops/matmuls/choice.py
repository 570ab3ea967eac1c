"""Lists the plans that suit a matmul, and chooses the one with the least estimated time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rutile.bundle.targets import ALIGNMENT
from rutile.ops import tilings
from rutile.ops.arrays import element, is_contiguous
from rutile.ops.matmuls.costs import COSTS, Path, Work, estimate
from rutile.ops.matmuls.plans import LINE_BYTES, Plan, VectorPlan
from rutile.runtime.arguments import arrays

Tile = tuple[int, int, int]
"""`BM`, `BN` and `BK`."""

# fmt: off
_TILES: dict[Path, list[Tile]] = {
    Path.UNALIGNED: [
        (4, 8, 16), (4, 64, 16), (16, 64, 16), (64, 8, 16), (64, 64, 16), (64, 128, 16), (64, 64, 32),
        (4, 8, 64), (4, 64, 64), (16, 8, 64), (16, 32, 64), (16, 64, 64), (32, 64, 64), (64, 8, 64), (64, 32, 64),
        (4, 8, 256),
    ],
    Path.CP_ASYNC: [
        (4, 8, 16), (4, 256, 16), (16, 128, 16), (64, 32, 16), (64, 128, 16), (128, 32, 16), (256, 8, 16),
        (32, 128, 32), (128, 32, 32), (4, 8, 64), (4, 64, 64), (16, 32, 64), (64, 8, 64), (64, 32, 64), (4, 32, 128),
    ],
    Path.TMA: [
        (128, 256, 64), (256, 128, 64), (128, 128, 64), (64, 256, 64), (256, 64, 64), (64, 128, 64),
        (64, 64, 128), (128, 32, 128), (64, 32, 128), (64, 16, 128), (64, 8, 128), (32, 64, 128), (16, 64, 128),
        (16, 32, 128),
    ],
}
"""The tiles that were worth keeping out of a larger sweep. Each one is another kernel that a user may wait for."""
# fmt: on
_SMALLEST: Tile = (4, 8, 16)
_CLUSTERS: dict[Tile, int] = {(4, 32, 128): 8}
"""The tiles for which a cluster may split K, each with its count of parts. Elsewhere a workspace does as well."""
_FILLS = {Path.UNALIGNED: (0.25, 1, 3, 8), Path.CP_ASYNC: (0.25, 1, 3, 8), Path.TMA: (0.5, 1, 2, 4)}
"""The blocks for each multiprocessor that a split through a workspace may aim at."""
_SHALLOW = 32
"""A `BK` of no more is for a short K, which is not worth splitting."""
_SHORTEST_F32_PART = 256
_VECTOR_DEPTHS = (32, 128, 512, 2048, 8192)
_MOST_VECTOR_ELEMENTS, _FEW_OUTPUTS = 1 << 16, 16
"""A product with a vector is limited by latency if its matrix is this small, or if it has this few results."""


class Problem(NamedTuple):
    """All that the choice of a plan depends on."""

    kind: str
    batch: int
    rows: int
    columns: int
    depth: int
    alignments: tuple[int, int, int]
    """What the rows of `a`, `b` and `c` are aligned to in bytes: a line of the L2 cache, 16, or else 1."""
    multiprocessors: int
    """Those of a Hopper GPU, and 0 on any other device."""
    is_contiguous: bool = True
    """Whether `c` is, as the sum of a workspace needs."""

    @classmethod
    def of(cls, a: Any, b: Any, c: Any) -> Problem:
        count = tilings.hopper_multiprocessors(c)
        alignments = (alignment(a), alignment(b), alignment(c)) if count else (1, 1, 1)
        batch, rows, columns = c.shape
        return cls(element(a), batch, rows, columns, a.shape[2], alignments, count, is_contiguous(c))

    def tiles(self, height: int, width: int) -> int:
        return self.batch * math.ceil(self.rows / height) * math.ceil(self.columns / width)


def alignment(array: Any) -> int:
    """Gives what an array's rows are aligned to, by the rule with which a launch chooses its variant."""
    found, size = arrays.read(array), array.dtype.itemsize
    strides = [stride for extent, stride in zip(found.shape, found.strides, strict=True) if extent > 1]
    lengths = [
        extent for extent, stride in zip(found.shape, found.strides, strict=True) if extent > 1 and stride == size
    ]
    if not lengths or lengths[-1] * size % ALIGNMENT:
        return 1
    strides.remove(size)
    common = math.gcd(found.address, *strides)
    return next(each for each in (LINE_BYTES, ALIGNMENT, 1) if common % each == 0)


@functools.lru_cache(4096)
def choose(problem: Problem) -> Plan | VectorPlan:
    if not _suits_vector_plan(problem):
        return choose_tiles(problem)
    parts = 8 if problem.depth > _VECTOR_DEPTHS[-1] else 1
    return VectorPlan(problem.kind, next(each for each in _VECTOR_DEPTHS if each * parts >= problem.depth), parts)


def _suits_vector_plan(problem: Problem) -> bool:
    """Tells whether a product with a vector is small enough for one wave of blocks, which take one step each."""
    outputs = problem.batch * problem.rows * problem.columns
    is_small = outputs * problem.depth <= _MOST_VECTOR_ELEMENTS or outputs <= _FEW_OUTPUTS
    fits = 0 < outputs <= 8 * problem.multiprocessors and 0 < problem.depth <= 8 * _VECTOR_DEPTHS[-1]
    return 1 in (problem.rows, problem.columns) and is_small and fits


def choose_tiles(problem: Problem) -> Plan:
    if not problem.multiprocessors or problem.kind == "f32" or 0 in problem[1:5]:
        return _by_rule(problem)
    return min(candidates(problem), key=functools.partial(estimated_time, problem))


def estimated_time(problem: Problem, plan: Plan) -> float:
    return estimate(work_of(problem, plan), COSTS[path_of(problem, plan)])


def _by_rule(problem: Problem) -> Plan:
    """Plans what the model does not cover. On Hopper, a long K is split among multiprocessors that would be idle."""
    tiling = tilings.matmul(problem.kind, problem.batch, problem.rows, problem.columns, problem.multiprocessors)
    tiles = problem.tiles(tiling["BM"], tiling["BN"])
    parts = min(2 * problem.multiprocessors // tiles, problem.depth // _SHORTEST_F32_PART) if tiles else 0
    share = math.ceil(problem.depth / tiling["BK"] / parts) if parts > 2 and problem.is_contiguous else 0
    return Plan(problem.kind, tuple(tiling.items()), share)


def candidates(problem: Problem) -> Iterator[Plan]:
    a, b, _ = problem.alignments
    paddings = dict.fromkeys((a < needed, b < needed) for needed in (ALIGNMENT, LINE_BYTES))
    for path, pads in [(_portable_path(problem), (False, False)), *((Path.TMA, each) for each in paddings)]:
        for tile in _TILES[path]:
            if _suits(problem, tile):
                yield from _splits(problem, tile, path, pads)


def _suits(problem: Problem, tile: Tile) -> bool:
    """Rules out a tile that is far larger than the product along some axis."""
    extents = problem.rows, problem.columns, problem.depth
    return all(
        size <= max(2 * tilings.power_of_two(extent), least)
        for size, extent, least in zip(tile, extents, _SMALLEST, strict=True)
    )


def _splits(problem: Problem, tile: Tile, path: Path, pads: tuple[bool, bool]) -> Iterator[Plan]:
    """Yields a tile's plans: with K whole, split through a workspace, and split in a cluster."""
    height, width, depth = tile
    tiles, steps = problem.tiles(height, width), math.ceil(problem.depth / depth)
    tiling = {"BM": height, "BN": width, "BK": depth}
    if path != Path.TMA:
        tiling |= {"tma": 0, "warps": 4 if (height + width) * depth <= 6144 and height * width <= 8192 else 8}

    def plan(share: int = 0, **more: int) -> Plan:
        return Plan(problem.kind, tuple((tiling | more).items()), share, pads)

    yield plan(**tilings.SINGLE_WAVE) if path == Path.TMA and tiles <= problem.multiprocessors else plan()
    if depth > _SHALLOW and problem.is_contiguous:
        counts = (int(fill * problem.multiprocessors) // tiles for fill in _FILLS[path])
        for share in dict.fromkeys(math.ceil(steps / count) for count in counts if count > 1):
            if share < steps:
                yield plan(share, cluster=1) if path == Path.TMA else plan(share)
    if tile in _CLUSTERS and _CLUSTERS[tile] <= steps:
        yield plan(PARTS=_CLUSTERS[tile])


def path_of(problem: Problem, plan: Plan) -> Path:
    return _portable_path(problem) if ("tma", 0) in plan.tiling else Path.TMA


def _portable_path(problem: Problem) -> Path:
    return Path.CP_ASYNC if min(problem.alignments[:2]) >= ALIGNMENT else Path.UNALIGNED


def work_of(problem: Problem, plan: Plan) -> Work:
    tiling = dict(plan.tiling)
    height, width, depth, cluster_parts = tiling["BM"], tiling["BN"], tiling["BK"], tiling.get("PARTS", 1)
    steps = math.ceil(problem.depth / depth)
    workspace_parts = math.ceil(steps / plan.share) if plan.share else 1
    a, b = (problem.batch * extent * problem.depth for extent in (problem.rows, problem.columns))
    c = problem.batch * problem.rows * problem.columns
    factors = list(zip((height, width), problem.alignments, plan.pads, strict=False))
    may_pair = ("tma", 0) not in plan.tiling and tiling.get("cluster") != 1 and cluster_parts == 1
    return Work(
        blocks=math.ceil(problem.tiles(height, width) * workspace_parts * cluster_parts / problem.multiprocessors),
        steps=plan.share or math.ceil(steps / cluster_parts),
        loaded=(height + width) * depth / 1e6,
        multiplied=max(height, 16) * width * depth / 1e6,
        stored=height * width / 1e6,
        moved=(a + b + c) / 1e6,
        straddles_lines=sum(size for size, each, pads in factors if each < LINE_BYTES and not pads) / (height + width),
        multicasts=may_pair and math.ceil(problem.rows / height) % 2 == 0,
        stores_unaligned=problem.alignments[2] < ALIGNMENT,
        workspace_parts=workspace_parts,
        workspace=workspace_parts * c / 1e6,
        cluster_parts=cluster_parts,
        copies=sum(plan.pads),
        copied=(a * plan.pads[0] + b * plan.pads[1]) / 1e6,
    )
