"""Counts what a plan for a 16-bit matmul does, which is what its time is estimated from."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from rutile.bundle.targets import ALIGNMENT
from rutile.bundle.variants import WORD_BYTES
from rutile.ops.matmuls.plans import LINE_BYTES, SECTOR_BYTES, Plan
from rutile.ops.matmuls.problems import Problem

_ELEMENT_BYTES = 2


class Path(enum.IntEnum):
    """How a kernel fetches its factors."""

    UNALIGNED = 0
    """One element at a time, through registers."""
    WORDS = 1
    """With `cp.async`, two elements at a time."""
    CP_ASYNC = 2
    TMA = 3
    VECTOR = 4
    """Into registers, for a product without the tensor cores."""


class Work(NamedTuple):
    """What a plan does. Sizes are in millions of elements, and what is true or false is 1 or 0."""

    path: Path
    blocks: float
    """The blocks of the busiest multiprocessor."""
    mean_blocks: float
    steps: float
    """The steps along K of each block."""
    height: float
    width: float
    depth: float
    loaded: float
    """What a block loads in each step."""
    lines: float
    """How many lines of the L2 cache those loads touch."""
    sectors: float
    multiplied: float
    """The multiply-adds of each step."""
    stored: float
    """What a block stores at its end."""
    moved: float
    """All that the product must read and write."""
    rows: float
    """Those of the whole batch, which takes about as long as one tall product."""
    columns: float
    length: float
    """The extent of the product along K."""
    loads_singly: float
    """The share of the loads that move one element each."""
    is_k_major: float
    """The share of the loads whose rows lie along K."""
    straddles_lines: float
    """The share of the loads whose rows do not start at a line of the L2 cache."""
    multicasts: float
    stores_unaligned: float
    stores_singly: float
    transposes: float
    workspace_parts: float
    workspace: float
    cluster_parts: float
    copies: float
    """How many factors are first copied to aligned rows."""
    copied: float


class _Factor(NamedTuple):
    """How a block reads one factor in each step."""

    extent: int
    """That of the matrix along M or N."""
    size: int
    """That of the tile along the same axis."""
    alignment: int
    is_k_major: bool

    def touched(self, unit: int, length: int, depth: int) -> float:
        """Counts the sectors or the lines of `unit` bytes that a tile touches, on average."""
        across, along = (self.extent, self.size), (length, depth)
        (pitch, run), (extent, size) = (along, across) if self.is_k_major else (across, along)
        rows, run_bytes = extent / math.ceil(extent / size), _ELEMENT_BYTES * min(run, pitch)
        if run >= pitch:  # The tile is one piece of memory.
            return rows * run_bytes / unit + 1
        return rows * (run_bytes + unit - min(self.alignment, run_bytes, unit)) / unit


def portable_path(problem: Problem) -> Path:
    least = min(problem.alignments[:2])
    return Path.CP_ASYNC if least >= ALIGNMENT else Path.WORDS if least >= WORD_BYTES else Path.UNALIGNED


def work_of(problem: Problem, plan: Plan) -> Work:
    problem, tiling = problem.transposed() if plan.transposes else problem, dict(plan.tiling)
    height, width, depth = tiling["BM"], tiling["BN"] + tiling.get("EXTRA", 0), tiling["BK"]
    path = Path.VECTOR if width == 1 else portable_path(problem) if tiling.get("tma") == 0 else Path.TMA
    steps, cluster_parts = math.ceil(problem.depth / depth), tiling.get("PARTS", 1)
    workspace_parts = math.ceil(steps / plan.share) if plan.share else 1
    blocks = problem.tiles(height, width) * workspace_parts * cluster_parts / problem.multiprocessors
    extents = problem.rows, problem.columns
    a, b = (problem.batch * extent * problem.depth for extent in extents)
    c = problem.batch * problem.rows * problem.columns
    alignments = [LINE_BYTES if pads else own for own, pads in zip(problem.alignments, plan.pads, strict=False)]
    factors = list(map(_Factor, extents, (height, width), alignments, problem.are_k_major))
    may_pair = path == Path.TMA and tiling.get("cluster") != 1 and cluster_parts == 1
    return Work(
        path=path,
        blocks=math.ceil(blocks),
        mean_blocks=blocks,
        steps=plan.share or math.ceil(steps / cluster_parts),
        height=height,
        width=width,
        depth=depth,
        loaded=(height + width) * depth / 1e6,
        lines=sum(each.touched(LINE_BYTES, problem.depth, depth) for each in factors),
        sectors=sum(each.touched(SECTOR_BYTES, problem.depth, depth) for each in factors),
        multiplied=max(height, 16) * width * depth / 1e6,
        stored=height * width / 1e6,
        moved=(a + b + c) / 1e6,
        rows=problem.batch * problem.rows,
        columns=problem.columns,
        length=problem.depth,
        loads_singly=sum(each.size for each in factors if each.alignment < WORD_BYTES) / (height + width),
        is_k_major=sum(each.size for each in factors if each.is_k_major) / (height + width),
        straddles_lines=sum(each.size for each in factors if each.alignment < LINE_BYTES) / (height + width),
        multicasts=may_pair and math.ceil(problem.rows / height) % 2 == 0,
        stores_unaligned=problem.alignments[2] < ALIGNMENT,
        stores_singly=problem.alignments[2] < WORD_BYTES,
        transposes=plan.transposes,
        workspace_parts=workspace_parts,
        workspace=workspace_parts * c / 1e6,
        cluster_parts=cluster_parts,
        copies=sum(plan.pads),
        copied=(a * plan.pads[0] + b * plan.pads[1]) / 1e6,
    )
