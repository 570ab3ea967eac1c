"""Application kernels in plain safe Rust, against twins in tuned CUDA C++."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import rutile
from rutile.runtime.cuda.driver import call
from rutile.tools.timing import device_time
from rutile_benchmarks.kernels.applications import FOLDER, SCALE, SETS, TWINS
from rutile_benchmarks.kernels.applications.inputs import Application, flat
from rutile_benchmarks.machine import require_gpu
from rutile_benchmarks.measure import Row, check, with_means
from rutile_benchmarks.parts.simt import Launches, best_times
from rutile_benchmarks.peers import nvcc

_PEER = "its CUDA twin"
_WAIT_CYCLES = 4_000_000


def applications() -> Iterator[Row]:
    with require_gpu().current():
        yield from in_sets(_rows)


def in_sets(rows: Callable[[Iterable[str]], Iterable[Row]], prefix: str = "") -> Iterator[Row]:
    """Yields the rows of the tuning set's sources and of the held-out one's, each with its own mean."""
    for is_held_out, sources in itertools.groupby(SETS, lambda source: source == "held_out"):
        which = "held-out" if is_held_out else "tuning"
        yield from with_means(f"{prefix}application kernels, {which} set", rows(sources))


def _rows(sources: Iterable[str]) -> Iterator[Row]:
    for source in sources:
        ours, twins = rutile.load(FOLDER / f"{source}.rs", device="cuda"), nvcc.load(TWINS / f"{source}.cu")
        for make in SETS[source]:
            yield _race(make.__name__, make(SCALE), ours[make.__name__], twins)


def _race(name: str, work: Application, kernel: Any, twins: Callable[[str], Any]) -> Row:
    """Checks that a kernel and its twin agree, and times both."""
    values, originals = work.on("cuda", kernel), flat(work.on("cuda", kernel))
    arrays = flat(values)
    contenders: list[Launches] = [
        [work.launch(kernel, values)],
        [nvcc.launch(twins(name), *shape, [*arrays, *work.lengths, work.items]) for shape in work.shapes],
    ]

    def restore(places: Iterable[int]) -> None:
        for place in places:
            call("cuMemcpyDtoDAsync", arrays[place]._address, originals[place]._address, arrays[place].nbytes, 0)

    def result(launch: Callable[[], object]) -> Any:
        restore([*work.spent, len(flat(values[:-1]))])
        launch()
        return work.result(values)

    check(name, result(contenders[0][0]), result(contenders[1][0]), work.tolerance)
    wait = nvcc.launch(twins("wait"), (1, 1), (1, 1), [_WAIT_CYCLES])
    renew = functools.partial(restore, work.spent)

    def time(launch: Callable[[], object]) -> float:
        """Queues the launches behind a wait, so that the host's time does not count. Nor does that of `renew`."""
        wait()
        both = device_time(lambda: (renew(), launch()))
        if not work.spent:
            return both
        wait()
        return both - device_time(renew)

    own_time, twin_time = best_times(contenders, time)
    return Row(name, own_time, _PEER, twin_time)
