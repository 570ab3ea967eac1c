"""Application kernels in plain safe Rust, against twins in tuned CUDA C++."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import rutile
from rutile_benchmarks.kernels.applications import FOLDER, HALVES, SCALE, TWINS, Application
from rutile_benchmarks.machine import require_gpu
from rutile_benchmarks.measure import Row, check, with_means
from rutile_benchmarks.parts.simt import best_times, results_of
from rutile_benchmarks.peers import nvcc

_PEER = "its CUDA twin"


def applications() -> Iterator[Row]:
    with require_gpu().current():
        for half, makers in HALVES.items():
            ours, twins = rutile.load(FOLDER / f"{half}.rs", device="cuda"), nvcc.load(TWINS / f"{half}.cu")
            works = ((make.__name__, make(SCALE)) for make in makers)
            rows = (_race(name, work, ours[name], twins(name)) for name, work in works)
            yield from with_means(f"application kernels, {half} half", rows)


def _race(name: str, work: Application, kernel: Any, twin: Any) -> Row:
    """Checks that a kernel and its twin agree, and times both."""
    values = work.on("cuda", kernel)
    contenders = [
        [work.launch(kernel, values)],
        [nvcc.launch(twin, *shape, [*values, work.count]) for shape in work.shapes],
    ]
    ours, theirs = (result.view(work.arguments[-1].dtype) for result in results_of(contenders, values[-1]))
    check(name, ours, theirs, work.tolerance)
    own_time, twin_time = best_times(contenders)
    return Row(name, own_time, _PEER, twin_time)
