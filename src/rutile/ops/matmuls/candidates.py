"""Lists the plans that suit a 16-bit matmul on Hopper."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rutile.bundle.targets import ALIGNMENT
from rutile.ops import tilings
from rutile.ops.matmuls.plans import LINE_BYTES, Plan
from rutile.ops.matmuls.problems import Problem
from rutile.ops.matmuls.work import Path, portable_path

Tile = tuple[int, int, int]
"""The extents of a tile along M, N and K."""

# fmt: off
TILES: dict[Path, list[Tile]] = {
    Path.UNALIGNED: [
        (4, 8, 16), (4, 64, 16), (4, 256, 16), (16, 64, 16), (64, 8, 16), (64, 64, 16), (64, 128, 16), (4, 256, 32),
        (64, 64, 32), (128, 8, 32), (4, 8, 64), (4, 64, 64), (16, 8, 64), (16, 32, 64), (16, 64, 64), (32, 64, 64),
        (64, 8, 64), (64, 32, 64), (4, 8, 256),
    ],
    Path.WORDS: [
        (4, 8, 16), (4, 64, 16), (4, 256, 16), (16, 64, 16), (64, 8, 16), (64, 64, 16), (64, 128, 16), (4, 128, 32),
        (32, 128, 32), (128, 32, 32), (128, 64, 32), (128, 128, 32), (4, 8, 64), (4, 64, 64), (16, 8, 64),
        (16, 32, 64), (16, 64, 64), (32, 16, 64), (32, 64, 64), (64, 8, 64), (64, 32, 64), (4, 8, 256),
    ],
    Path.CP_ASYNC: [
        (4, 8, 16), (4, 256, 16), (64, 32, 16), (64, 128, 16), (128, 32, 16), (256, 8, 16), (128, 32, 32),
        (4, 8, 64), (4, 64, 64), (16, 32, 64), (16, 64, 64), (64, 8, 64), (4, 32, 128),
    ],
    Path.TMA: [
        (128, 256, 64), (256, 128, 64), (128, 128, 64), (64, 256, 64), (256, 64, 64), (64, 128, 64), (128, 64, 64),
        (64, 64, 128), (64, 32, 128), (64, 16, 128), (64, 8, 128), (32, 64, 128), (16, 64, 128), (16, 32, 128),
        (128, 192, 64), (128, 160, 64), (64, 192, 64), (64, 96, 64),
    ],
    Path.VECTOR: [
        (256, 1, 8), (4, 1, 32), (32, 1, 32), (128, 1, 32), (16, 1, 64), (64, 1, 64), (1, 1, 128), (16, 1, 256),
        (1, 1, 512), (4, 1, 512), (1, 1, 2048), (2, 1, 2048),
    ],
}
"""The tiles that were worth keeping out of a larger sweep. Each one is another kernel that a user may wait for."""
# fmt: on
_SMALLEST: Tile = (4, 8, 32)
_FOR_BATCHES: list[Tile] = [(16, 16, 16), (32, 32, 32)]
"""More tiles for the portable paths. One small product does as well with smaller tiles, but many do not."""
_CLUSTERS: dict[Tile, int] = {(4, 32, 128): 8}
"""The tiles for which a cluster may split K, each with its count of parts. Elsewhere a workspace does as well."""
_TRANSPOSED = ((128, 192, 64), (128, 160, 64), (64, 192, 64))
"""The tiles that also serve the transposed product, for a height that is no power of two."""
VECTOR_PARTS = 8
_FILLS, _TMA_FILLS = (0.25, 1, 3, 8), (0.5, 1, 2, 4)
"""The blocks for each multiprocessor that a split through a workspace may aim at."""
_SHALLOW = 16
"""A `BK` of no more is for a short K, which is not worth splitting."""


def candidates(problem: Problem) -> Iterator[Plan]:
    for tile in _suited(problem, path := portable_path(problem)):
        yield from _splits(problem, tile, path, (False, False))
    for pads in _paddings(problem):
        for tile in _suited(problem, Path.TMA):
            yield from _splits(problem, tile, Path.TMA, pads)
    if problem.columns == 1:
        yield from _vector_plans(problem)
    yield from (plan._replace(transposes=True) for plan in _when_transposed(problem.transposed()))


def _when_transposed(problem: Problem) -> Iterator[Plan]:
    """Yields the plans that have no counterpart along the other axis."""
    if problem.columns == 1:
        yield from _vector_plans(problem)
    elif min(problem.alignments) >= ALIGNMENT:
        for tile in _suited(problem, Path.TMA):
            if tile in _TRANSPOSED:
                yield from _splits(problem, tile, Path.TMA, (False, False))


def _paddings(problem: Problem) -> list[tuple[bool, bool]]:
    a, b, _ = problem.alignments
    return list(dict.fromkeys((a < needed, b < needed) for needed in (ALIGNMENT, LINE_BYTES)))


def _suited(problem: Problem, path: Path) -> Iterator[Tile]:
    """Leaves out the tiles that are far larger than the product along some axis."""
    extents = problem.rows, problem.columns, problem.depth
    limits = [max(2 * tilings.power_of_two(extent), least) for extent, least in zip(extents, _SMALLEST, strict=True)]
    more = _FOR_BATCHES if problem.batch > 1 and path == portable_path(problem) else []
    return (tile for tile in TILES[path] + more if all(size <= limit for size, limit in zip(tile, limits, strict=True)))


def vector_plan(kind: str, height: int, depth: int, parts: int) -> Plan:
    warps = min(max(height * depth // 256, 1), 16 if height == 1 else 8)
    return Plan(kind, (("BM", height), ("BN", 1), ("BK", depth), ("PARTS", parts), ("warps", warps)))


def _vector_plans(problem: Problem) -> Iterator[Plan]:
    for height, _, depth in _suited(problem, Path.VECTOR):
        yield vector_plan(problem.kind, height, depth, 1)
        if problem.depth > 2 * depth and problem.tiles(height, 1) <= 4 * problem.multiprocessors:
            yield vector_plan(problem.kind, height, depth, VECTOR_PARTS)


def _splits(problem: Problem, tile: Tile, path: Path, pads: tuple[bool, bool]) -> Iterator[Plan]:
    """Yields a tile's plans: with K whole, split through a workspace, and split in a cluster."""
    height, width, depth = tile
    tiles, steps = problem.tiles(height, width), math.ceil(problem.depth / depth)
    tiling = {"BM": height, "BN": width, "BK": depth}
    if path != Path.TMA:
        tiling |= {"tma": 0, "warps": 4 if (height + width) * depth <= 6144 and height * width <= 8192 else 8}
    elif width.bit_count() > 1:
        tiling |= {"BN": width & (width - 1), "EXTRA": width & -width}

    def plan(share: int = 0, **more: int) -> Plan:
        return Plan(problem.kind, tuple((tiling | more).items()), share, pads)

    yield plan(**tilings.SINGLE_WAVE) if path == Path.TMA and tiles <= problem.multiprocessors else plan()
    if depth > _SHALLOW and problem.is_contiguous and "EXTRA" not in tiling:
        fills = _TMA_FILLS if path == Path.TMA else _FILLS
        counts = (int(fill * problem.multiprocessors) // tiles for fill in fills)
        for share in dict.fromkeys(math.ceil(steps / count) for count in counts if count > 1):
            if share < steps:
                yield plan(share, cluster=1) if path == Path.TMA else plan(share)
    if path != Path.TMA and tile in _CLUSTERS and _CLUSTERS[tile] <= steps:
        yield plan(PARTS=_CLUSTERS[tile])
