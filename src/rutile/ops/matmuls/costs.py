"""A model of the time that a plan for a 16-bit matmul takes on Hopper, in microseconds.

The first block on a multiprocessor takes its whole latency. Each further one adds only what cannot overlap with that.
The kernel is never faster than the memory. `scripts/fit_matmul.py` fits the constants to timings.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Path(enum.IntEnum):
    """How a kernel fetches its factors."""

    UNALIGNED = 0
    """One element at a time, through registers."""
    CP_ASYNC = 1
    TMA = 2


class Work(NamedTuple):
    """What a plan does. Sizes are in millions of elements, and what is true or false is 1 or 0."""

    blocks: float
    """The blocks of the busiest multiprocessor."""
    steps: float
    """The steps along K of each block."""
    loaded: float
    """What a block loads in each step."""
    multiplied: float
    """The multiply-adds of each step."""
    stored: float
    """What a block stores at its end."""
    moved: float
    """All that the product must read and write."""
    straddles_lines: float
    """The share of the loads whose rows do not start at a line of the L2 cache."""
    multicasts: float
    stores_unaligned: float
    workspace_parts: float
    workspace: float
    cluster_parts: float
    copies: float
    """How many factors are first copied to aligned rows."""
    copied: float


class Costs(NamedTuple):
    """The constants of one path. Each is a time, or a time for a million of what it names."""

    launch: float
    first_store: float
    first_step: float
    first_load: float
    first_multiply: float
    block: float
    store: float
    load: float
    multiply: float
    memory: float
    straddling: float
    """How much more a load costs if it straddles lines, as a share of its cost."""
    multicast: float
    """What a load costs with multicast, as a share of its cost without."""
    unaligned_store: float
    """How much more an unaligned store costs, as a share."""


class Overheads(NamedTuple):
    """The constants of what a plan does besides the product."""

    sum_launch: float
    sum_part: float
    workspace: float
    cluster: float
    cluster_fetch: float
    cluster_block: float
    copy_launch: float
    copy: float


COSTS = {
    Path.UNALIGNED: Costs(1.79, 139, 0.241, 111, 0.0106, 0.222, 50.5, 51.4, 2.18, 0.658, 0.01, 1, 0.01),
    Path.CP_ASYNC: Costs(2.12, 37.1, 0.123, 21.6, 0.252, 0.385, 13.4, 17.3, 0.903, 0.482, 0.419, 1, 0.8),
    Path.TMA: Costs(2.54, 42.9, 0.121, 5.64, 0.113, 0.185, 32.3, 17, 0.291, 0.5, 1.07, 0.92, 2.83),
}
OVERHEADS = Overheads(1.5, 0.00135, 1.84, 0.983, 40.1, 0.128, 1.44, 1.33)


def estimate(work: Work, costs: Costs, overheads: Overheads = OVERHEADS) -> float:
    """Estimates a plan's time. It uses only arithmetic, so the fields may also be arrays, for many plans."""
    loaded = work.loaded * (1 + work.straddles_lines * costs.straddling) * costs.multicast**work.multicasts
    stored = work.stored * (1 + work.stores_unaligned * costs.unaligned_store)
    first_step = costs.first_step + costs.first_load * loaded + costs.first_multiply * work.multiplied
    first = costs.first_store * stored + work.steps * first_step
    step = _smooth_maximum(costs.load * loaded, costs.multiply * work.multiplied)
    further = costs.block + costs.store * stored + work.steps * step
    product = _smooth_maximum(first + (work.blocks - 1) * further, costs.memory * work.moved)

    in_workspace = (work.workspace_parts > 1) * (
        overheads.sum_launch + overheads.sum_part * work.workspace_parts + overheads.workspace * work.workspace
    )
    in_cluster = (work.cluster_parts > 1) * (
        overheads.cluster
        + overheads.cluster_fetch * work.cluster_parts * work.stored
        + overheads.cluster_block * (work.blocks - 1)
    )
    copies = overheads.copy_launch * work.copies + overheads.copy * work.copied
    return costs.launch + product + in_workspace + in_cluster + copies


def _smooth_maximum(a: float, b: float) -> float:
    """Gives a little more than the greater time, since two limits that are close both slow the work."""
    result: float = (a**3 + b**3) ** (1 / 3)
    return result
