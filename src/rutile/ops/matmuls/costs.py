"""A formula for the time that a plan for a 16-bit matmul takes on Hopper, in microseconds.

The first block on a multiprocessor takes its whole latency. Each further one adds only what cannot overlap with that.
The kernel is never faster than the memory. `scripts/fit_matmul.py` fits the constants to timings.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rutile.ops.matmuls.work import Path, Work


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
    Path.UNALIGNED: Costs(1.95, 86.7, 0.24, 60.4, 0.00989, 0.281, 46.7, 32.8, 1.62, 0.617, 0.595, 1, 0.0204),
    Path.WORDS: Costs(2.19, 39.2, 0.087, 14.1, 0.371, 0.42, 12.9, 10.1, 1.05, 0.629, 3.47, 1, 2.38),
    Path.CP_ASYNC: Costs(2.12, 24.5, 0.147, 14.8, 0.349, 0.364, 23.1, 17.7, 0.625, 0.454, 0.608, 1, 1.56),
    Path.TMA: Costs(2.57, 35, 0.0961, 7.6, 0.117, 0.121, 40.4, 17.4, 0.306, 0.505, 0.738, 0.956, 1.51),
    Path.VECTOR: Costs(1.5, 54.3, 0.105, 49, 0.00923, 0.0812, 1200, 18, 0.01, 0.621, 0.378, 1, 0.0101),
}
_BY_PATH = np.array(list(COSTS.values()))
OVERHEADS = Overheads(1.71, 0.000766, 2.24, 0.664, 213, 0.178, 1.5, 1.3)


def estimate(work: Work, by_path: Any = _BY_PATH, overheads: Overheads = OVERHEADS) -> Any:
    """Estimates the times of many plans, whose fields in `work` are arrays."""
    costs = Costs(*by_path[np.array(work.path, int)].T)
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
