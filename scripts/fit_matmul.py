"""Fits the model that chooses the plan of `ops.matmul`. It needs PyTorch and SciPy, and `time` needs a Hopper GPU.

python scripts/fit_matmul.py time timings.jsonl    # Times the likely plans for random shapes.
python scripts/fit_matmul.py fit timings.jsonl     # Prints the constants of costs.py, and rewrites corrections.json.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rutile import ops
from rutile.ops.matmuls import choice, corrections, costs
from rutile.ops.matmuls.candidates import candidates
from rutile.ops.matmuls.plans import Plan
from rutile.ops.matmuls.problems import Problem
from rutile.ops.matmuls.work import Work, work_of
from rutile.tools.timing import device_time
from rutile_benchmarks import contest
from rutile_benchmarks.parts.shapes import REPORTED_SEED, random_shapes

SEED, SHAPES = REPORTED_SEED + 1, 200
MULTIPLES = (1, 2, 8, 64)
"""N and K are rounded up to each pair of these in turn, so that every alignment is well covered."""
SLOWEST = 1.8
"""A plan is timed if the present model puts it within this factor of the best."""
GRAPH_MICROSECONDS, MOST_IN_GRAPH = 100, 10
PULL = 0.05
"""How strongly a constant is held to its present value, which settles those that the timings say little about."""
WIDTHS, TRAINING_STEPS, BATCH = (40, 20, 1), 12_000, 512
HELD_OUT = 5
"""One in this many problems is left out of the fit, to judge it by."""


class Trial:
    """The likely plans for one product, and cuBLAS, each in a CUDA graph."""

    def __init__(self, c: Any, a: Any, b: Any) -> None:
        self.problem, self._result = Problem.of(a, b, c), c[0, -4:]
        plans = list(candidates(self.problem))
        estimates = choice.estimated_times(self.problem, plans)
        self.plans = list(itertools.compress(plans, estimates <= SLOWEST * estimates.min()))
        self._count = int(np.clip(GRAPH_MICROSECONDS / estimates.min(), 1, MOST_IN_GRAPH))
        with ops.precompile():
            for plan in self.plans:
                plan(c, a, b)
        pool = torch.cuda.graph_pool_handle()
        self._cublas = contest.captured(lambda: torch.matmul(a[0], b[0], out=c[0]), self._count, pool)
        self._graphs = [contest.captured(lambda plan=plan: plan(c, a, b), self._count, pool) for plan in self.plans]

    def run(self) -> dict[str, Any]:
        times, results = [], []
        for graph in (self._cublas, *self._graphs):
            self._result.zero_()
            times.append(1e6 * device_time(graph.replay, 1 if self._count == 1 else 2) / self._count)
            results.append(self._result.float())
        errors = (torch.stack(results[1:]) - results[0]).flatten(1).norm(dim=1) / results[0].norm()
        if not errors.max() < 0.02:
            raise SystemExit(f"{self.plans[errors.argmax()]} is wrong for {self.problem}")
        return {"problem": self.problem, "plans": self.plans, "times": times[1:], "cublas": times[0]}


def shapes() -> Iterator[tuple[int, int, int, bool]]:
    """Yields M, N and K, and whether B is transposed."""
    kinds = itertools.cycle(itertools.product(MULTIPLES, MULTIPLES, (False, True)))
    for m, n, k in random_shapes(SEED, SHAPES * len(MULTIPLES) ** 2 * 2):
        across, along, is_transposed = next(kinds)
        yield m, n + -n % across, k + -k % along, is_transposed


def write_timings(path: Path, count: int | None) -> None:
    with path.open("x") as file, contest.require_gpu().current():
        for m, n, k, is_transposed in itertools.islice(shapes(), count):
            a = contest.random_bf16(1, m, k) + 0.25
            b = (contest.random_bf16(1, n, k).mT if is_transposed else contest.random_bf16(1, k, n)) + 0.25
            print(json.dumps(Trial(a @ b, a, b).run()), file=file, flush=True)
            torch.cuda.empty_cache()


class Timings(NamedTuple):
    """Every timed plan. Each field is an array, or a tuple of them, with an element for each."""

    work: Work
    problems: Any
    """The number of the plan's problem."""
    times: Any
    best: Any
    cublas: Any

    @classmethod
    def read(cls, path: Path) -> Timings:
        works, rows = [], []
        for number, record in enumerate(map(json.loads, path.read_text().splitlines())):
            for (kind, tiling, *rest), time in zip(record["plans"], record["times"], strict=True):
                works.append(work_of(Problem(*record["problem"]), Plan(kind, tuple(map(tuple, tiling)), *rest)))
                rows.append((number, time, min(record["times"]), record["cublas"]))
        return cls(Work(*np.array(works, float).T), *np.array(rows).T)

    @property
    def is_held_out(self) -> Any:
        return self.problems % HELD_OUT == 0

    @property
    def weights(self) -> Any:
        """The plans that are nearly the best count most."""
        return (self.best / self.times) ** 2 * ~self.is_held_out

    def report(self, model: str, estimates: Any) -> None:
        order = np.lexsort((estimates, self.problems))
        chosen = order[np.unique(self.problems[order], return_index=True)[1]]
        chosen = chosen[self.is_held_out[chosen]]
        for name, others in {"the best plan": self.best, "cuBLAS": self.cublas}.items():
            ratios = (self.times / others)[chosen]
            print(f"{model}, over {name}: mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


def fit_costs(timings: Timings) -> Any:
    """Fits the logarithms of the times by least squares. It prints the constants, and gives the estimates."""
    from scipy.optimize import least_squares

    def constants(logarithms: Any) -> tuple[Any, costs.Overheads]:
        by_path, overheads = np.split(np.exp(logarithms), [-len(costs.OVERHEADS)])
        return by_path.reshape(len(costs.COSTS), -1), costs.Overheads(*overheads)

    def errors(logarithms: Any) -> Any:
        misses = np.log(costs.estimate(timings.work, *constants(logarithms)) / timings.times)
        return np.append(weights * misses, PULL * (logarithms - present))

    present, weights = np.log(np.concatenate([*costs.COSTS.values(), costs.OVERHEADS])), timings.weights
    by_path, overheads = constants(least_squares(errors, present, loss="soft_l1", f_scale=0.1, max_nfev=12).x)
    for path, values in zip(costs.COSTS, by_path, strict=True):
        print(f"    Path.{path.name}: Costs({', '.join(f'{value:.3g}' for value in values)}),")
    print(f"OVERHEADS = Overheads({', '.join(f'{value:.3g}' for value in overheads)})")
    return costs.estimate(timings.work, by_path, overheads)


def train_corrections(timings: Timings, estimates: Any) -> corrections.Layers:
    torch.manual_seed(SEED)
    inputs = torch.tensor(corrections.features(timings.work, estimates)).float()
    mean, spread = inputs.mean(0), inputs.std(0).clamp(min=0.1)
    inputs = (inputs - mean) / spread
    wanted, weights = torch.tensor(np.log(timings.times / estimates)).float(), torch.tensor(timings.weights).float()
    linears = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in itertools.pairwise((inputs.shape[1], *WIDTHS)))
    optimizer = torch.optim.AdamW(linears.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        batch = torch.randint(len(wanted), (BATCH,))
        found = corrections.logarithms(inputs[batch], [(each.weight.T, each.bias) for each in linears], torch.tanh)
        losses = torch.nn.functional.smooth_l1_loss(found, wanted[batch], reduction="none", beta=0.05)
        optimizer.zero_grad()
        (weights[batch] * losses).mean().backward()
        optimizer.step()
        schedule.step()
    (first, biases), *rest = ((each.weight.detach().T, each.bias.detach()) for each in linears)
    first = first / spread[:, None]  # The first layer takes over the scaling of the inputs.
    return [
        (w.double().numpy().round(4), b.double().numpy().round(4)) for w, b in [(first, biases - mean @ first), *rest]
    ]


def fit(path: Path) -> None:
    timings = Timings.read(path)
    estimates = fit_costs(timings)
    timings.report("The formula's choice", estimates)
    layers = train_corrections(timings, estimates)
    factors = np.exp(corrections.logarithms(corrections.features(timings.work, estimates), layers))
    timings.report("With the corrections", estimates * factors)
    corrections.WEIGHTS.write_text(
        json.dumps([(weights.tolist(), biases.tolist()) for weights, biases in layers]) + "\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["time", "fit"])
    parser.add_argument("timings", type=Path)
    parser.add_argument("--count", type=int, help="Time only this many shapes.")
    arguments = parser.parse_args()
    write_timings(arguments.timings, arguments.count) if arguments.step == "time" else fit(arguments.timings)
