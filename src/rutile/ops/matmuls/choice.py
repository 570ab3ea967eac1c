"""Chooses the plan for a matmul: on Hopper in 16 bits, the one with the least estimated time, and otherwise by rule."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rutile.ops import tilings
from rutile.ops.matmuls import corrections, costs
from rutile.ops.matmuls.candidates import VECTOR_PARTS, candidates, vector_plan
from rutile.ops.matmuls.plans import Plan
from rutile.ops.matmuls.problems import Problem
from rutile.ops.matmuls.work import Work, work_of

_SHORTEST_F32_PART = 256
_VECTOR_DEPTHS = (32, 128, 512, 2048, 8192)
_MOST_VECTOR_ELEMENTS, _FEW_OUTPUTS = 1 << 16, 16
"""A product with a vector is limited by latency if its matrix is this small, or if it has this few results."""


@functools.lru_cache(4096)
def choose(problem: Problem) -> Plan:
    if problem.multiprocessors and problem.kind != "f32" and 0 not in problem[1:5]:
        plans = list(candidates(problem))
        return plans[int(estimated_times(problem, plans).argmin())]
    return _for_small_vector(problem) or _by_rule(problem)


def estimated_times(problem: Problem, plans: list[Plan]) -> Any:
    work = Work(*np.array([work_of(problem, plan) for plan in plans], float).T)
    times = costs.estimate(work)
    return times * np.exp(corrections.logarithms(corrections.features(work, times), corrections.trained()))


def _for_small_vector(problem: Problem) -> Plan | None:
    """Plans a product with a vector, if it is small enough for one wave of blocks that take one step each."""
    outputs = problem.batch * problem.rows * problem.columns
    is_small = outputs * problem.depth <= _MOST_VECTOR_ELEMENTS or outputs <= _FEW_OUTPUTS
    fits = 0 < outputs <= 8 * problem.multiprocessors and 0 < problem.depth <= VECTOR_PARTS * _VECTOR_DEPTHS[-1]
    if 1 not in (problem.rows, problem.columns) or not is_small or not fits:
        return None
    parts = VECTOR_PARTS if problem.depth > _VECTOR_DEPTHS[-1] else 1
    depth = next(each for each in _VECTOR_DEPTHS if each * parts >= problem.depth)
    return vector_plan(problem.kind, max(128 // depth, 1), depth, parts)._replace(transposes=problem.columns != 1)


def _by_rule(problem: Problem) -> Plan:
    """Plans what the model does not cover. On Hopper, a long K is split among multiprocessors that would be idle."""
    tiling = tilings.matmul(problem.kind, problem.batch, problem.rows, problem.columns, problem.multiprocessors)
    tiles = problem.tiles(tiling["BM"], tiling["BN"])
    parts = min(2 * problem.multiprocessors // tiles, problem.depth // _SHORTEST_F32_PART) if tiles else 0
    share = math.ceil(problem.depth / tiling["BK"] / parts) if parts > 2 and problem.is_contiguous else 0
    return Plan(problem.kind, tuple(tiling.items()), share)
