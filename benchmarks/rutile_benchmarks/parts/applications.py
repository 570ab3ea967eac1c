"""Application kernels in plain safe Rust, against twins in tuned CUDA C++."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import rutile
from rutile.tools.timing import device_time
from rutile_benchmarks.kernels.applications import FOLDER, HALVES, SCALE, TWINS, Application
from rutile_benchmarks.machine import require_gpu
from rutile_benchmarks.measure import Row, check, with_means
from rutile_benchmarks.parts.simt import Launches, best_times, results_of
from rutile_benchmarks.peers import nvcc

_PEER = "its CUDA twin"
_WAIT_CYCLES = 4_000_000


def applications() -> Iterator[Row]:
    with require_gpu().current():
        for half, makers in HALVES.items():
            ours, twins = rutile.load(FOLDER / f"{half}.rs", device="cuda"), nvcc.load(TWINS / f"{half}.cu")
            works = ((make.__name__, make(SCALE)) for make in makers)
            rows = (_race(name, work, ours[name], twins) for name, work in works)
            yield from with_means(f"application kernels, {half} half", rows)


def _race(name: str, work: Application, kernel: Any, twins: Callable[[str], Any]) -> Row:
    """Checks that a kernel and its twin agree, and times both."""
    values = work.on("cuda", kernel)
    contenders: list[Launches] = [
        [work.launch(kernel, values)],
        [nvcc.launch(twins(name), *shape, [*values, work.items]) for shape in work.shapes],
    ]
    ours, theirs = (result.view(work.arguments[-1].dtype) for result in results_of(contenders, values[-1]))
    check(name, ours, theirs, work.tolerance)
    wait = nvcc.launch(twins("wait"), (1, 1), (1, 1), [_WAIT_CYCLES])

    def time(launch: Callable[[], object]) -> float:
        """Queues the launches behind a wait, so that the host's time does not count."""
        wait()
        return device_time(launch)

    own_time, twin_time = best_times(contenders, time)
    return Row(name, own_time, _PEER, twin_time)
