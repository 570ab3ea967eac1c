"""Fits the constants in `rutile/ops/matmuls/costs.py`. It needs PyTorch and SciPy, and `time` needs a Hopper GPU.

python scripts/fit_matmul.py time timings.jsonl    # Times the likely plans for random shapes.
python scripts/fit_matmul.py fit timings.jsonl     # Prints the constants, and how well they choose.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from rutile.ops.matmuls import choice, costs
from rutile.ops.matmuls.choice import Problem
from rutile.ops.matmuls.plans import Plan
from rutile_benchmarks import contest
from rutile_benchmarks.parts.shapes import REPORTED_SEED, random_shapes

SEED, SHAPES = REPORTED_SEED + 1, 500
MULTIPLES = (1, 8, 64)
"""N and K are rounded up to each of these in turn, so that every alignment is well covered."""
SLOWEST = 2.5
"""A plan is timed if the present constants put it within this factor of the best."""
PULL = 0.05
"""How strongly a constant is held to its present value, which settles those that the timings say little about."""


def time_plans(m: int, n: int, k: int, is_transposed: bool) -> dict[str, Any]:
    a = contest.random_bf16(1, m, k)
    b = contest.random_bf16(1, n, k).mT if is_transposed else contest.random_bf16(1, k, n)
    c = a @ b
    problem = Problem.of(a, b, c)
    limit = SLOWEST * choice.estimated_time(problem, choice.choose_tiles(problem))
    plans = [plan for plan in choice.candidates(problem) if choice.estimated_time(problem, plan) <= limit]
    times = [1e6 * contest.timer(functools.partial(plan, c, a, b))() for plan in plans]
    return {"problem": problem, "plans": plans, "times": times, "cublas": 1e6 * contest.timer(lambda: a @ b)()}


def write_timings(path: Path) -> None:
    with path.open("x") as file:
        for number, (m, n, k) in enumerate(random_shapes(SEED, SHAPES)):
            for multiple in MULTIPLES:
                record = time_plans(m, n + -n % multiple, k + -k % multiple, is_transposed=number % 2 == 0)
                print(json.dumps(record), file=file, flush=True)


def read_timings(path: Path) -> list[tuple[Problem, dict[Plan, float], float]]:
    """Gives each problem, with the time of each plan and that of cuBLAS."""
    found = []
    for record in map(json.loads, path.read_text().splitlines()):
        plans = (
            Plan(kind, tuple(map(tuple, tiling)), share, tuple(pads)) for kind, tiling, share, pads in record["plans"]
        )
        found.append((Problem(*record["problem"]), dict(zip(plans, record["times"], strict=True)), record["cublas"]))
    return found


def fit(path: Path) -> None:
    """Fits the logarithms of the times by least squares. The plans that are nearly the best count most."""
    from scipy.optimize import least_squares

    timings = read_timings(path)
    rows = [(problem, plan, times) for problem, times, _ in timings for plan in times]
    work = costs.Work(*np.array([choice.work_of(problem, plan) for problem, plan, _ in rows], float).T)
    paths = np.array([choice.path_of(problem, plan) for problem, plan, _ in rows])
    measured = np.array([times[plan] for _, plan, times in rows])
    weights = (np.array([min(times.values()) for *_, times in rows]) / measured) ** 2

    def constants(logarithms: Any) -> tuple[Any, costs.Overheads]:
        by_path, overheads = np.split(np.exp(logarithms), [-len(costs.OVERHEADS)])
        return by_path.reshape(len(costs.Path), -1), costs.Overheads(*overheads)

    def predict(logarithms: Any) -> Any:
        by_path, overheads = constants(logarithms)
        return costs.estimate(work, costs.Costs(*by_path[paths].T), overheads)

    present = np.log(np.concatenate([*costs.COSTS.values(), costs.OVERHEADS]))

    def errors(logarithms: Any) -> Any:
        return np.append(weights * np.log(predict(logarithms) / measured), PULL * (logarithms - present))

    best = least_squares(errors, present, loss="soft_l1", f_scale=0.1).x

    by_path, overheads = constants(best)
    for each, values in zip(costs.Path, by_path, strict=True):
        print(f"    Path.{each.name}: Costs({', '.join(f'{value:.3g}' for value in values)}),")
    print(f"OVERHEADS = Overheads({', '.join(f'{value:.3g}' for value in overheads)})")
    predicted = iter(predict(best))
    chosen = [(min(times.values(), key=lambda _: next(predicted)), times, cublas) for _, times, cublas in timings]
    for name, ratios in {
        "the best plan": [time / min(times.values()) for time, times, _ in chosen],
        "cuBLAS": [time / cublas for time, _, cublas in chosen],
    }.items():
        print(f"The chosen plan over {name}: mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["time", "fit"])
    parser.add_argument("timings", type=Path)
    arguments = parser.parse_args()
    (write_timings if arguments.step == "time" else fit)(arguments.timings)
