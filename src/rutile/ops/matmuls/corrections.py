"""A small neural network that corrects the times of `costs.py`, for the effects that its formula leaves out.

Its factor is bounded, so the formula still decides far from the shapes that were timed.
`scripts/fit_matmul.py` trains it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rutile.ops.matmuls import work as works
from rutile.ops.matmuls.work import Work

WEIGHTS = Path(__file__).with_suffix(".json")
Layers = Sequence[tuple[Any, Any]]
"""The weights and the biases of each layer."""


def features(work: Work, estimates: Any) -> Any:
    """Gives a row of the network's inputs for each plan. The fields of `work` are arrays."""
    sizes = [estimates, work.blocks, work.mean_blocks, work.steps, work.height, work.width, work.depth, work.lines]
    sizes += [work.sectors, work.moved, work.rows, work.columns, work.length, work.workspace_parts, work.cluster_parts]
    shares = [work.mean_blocks / work.blocks, work.loads_singly, work.is_k_major, work.straddles_lines]
    shares += [work.multicasts, work.stores_unaligned, work.stores_singly, work.transposes, work.copies]
    return np.column_stack([*np.log(sizes), *shares, *(work.path == path for path in works.Path)])


def logarithms(inputs: Any, layers: Layers, tanh: Callable[[Any], Any] = np.tanh) -> Any:
    """Gives the logarithm of each plan's factor, which is between -1 and 1."""
    for weights, biases in layers:
        inputs = tanh(inputs @ weights + biases)
    return inputs[:, 0]


@functools.cache
def trained() -> Layers:
    return [(np.array(weights), np.array(biases)) for weights, biases in json.loads(WEIGHTS.read_text())]
