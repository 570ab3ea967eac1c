"""Times contenders on the GPU, each at the fastest of its candidates, such as its tile sizes.

CUDA graphs replay the runs, so host time does not count.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import rutile
from rutile.tools.timing import device_time
from rutile_benchmarks.machine import Unavailable, require_gpu, require_torch
from rutile_benchmarks.measure import Row, interleaved

Work = Callable[[], Any]
Candidates = Callable[[], Sequence[Work]]
COPY = "Its bytes at a copy's bandwidth"
_GRAPH_SECONDS, _MOST_IN_GRAPH = 2e-3, 40


def random_bf16(*shape: int) -> Any:
    torch = require_torch()
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def only(work: Callable[..., Any], *arguments: Any, **named: Any) -> Candidates:
    """Makes the candidates of a contender that has only one way to do the work."""
    return lambda: [functools.partial(work, *arguments, **named)]


def into(kernel: Callable[..., object], out: Any, *arguments: Any) -> Work:
    """Wraps a kernel that writes its first argument as work that returns that argument."""

    def run() -> Any:
        kernel(out, *arguments)
        return out

    return run


def timer(work: Work) -> Callable[[], float]:
    """Captures some runs of the work in a CUDA graph, and returns a function that measures the seconds of one run."""
    count = max(min(int(_GRAPH_SECONDS / device_time(work, 2)), _MOST_IN_GRAPH), 1)
    graph = captured(work, count)
    return lambda: device_time(graph.replay, 2) / count


def captured(work: Work, count: int, pool: Any = None) -> Any:
    """Gives a CUDA graph that does the work `count` times. Graphs with one `pool` share their temporary memory."""
    torch = require_torch()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    gc.disable()  # Collecting an old graph would spoil the capture.
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool)
            for _ in range(count):
                work()
            graph.capture_end()
    finally:
        gc.enable()
    return graph


def _fastest(
    what: str, candidates: Sequence[Work], error_of: Callable[[Any], float], tolerance: float
) -> Callable[[], float]:
    """Checks the result of each candidate that can run, and returns the timer of the fastest."""
    timers, problems = [], []
    for work in candidates:
        try:
            result = work()
        except rutile.Error:
            raise
        except Exception as problem:  # Not every tiling of a peer fits the chip.
            problems.append(f"{type(problem).__name__}: {problem}")
            continue
        if not (error := error_of(result)) <= tolerance:
            raise rutile.Error(f"{what} is wrong: its relative error is {error:.2g}")
        timers.append(timer(work))
    if not timers:
        raise rutile.Error(f"{what} cannot run: {problems[0]}")
    times = interleaved(2, *timers) if len(timers) > 1 else [0.0]
    return timers[times.index(min(times))]


def race(
    work: str,
    expected: Any,
    ours: Sequence[Work],
    peers: Mapping[str, Candidates],
    tolerance: float = 1e-2,
    charted: bool = False,
) -> Iterator[Row]:
    """Checks and times Rutile and each peer, and yields a row for each peer that is installed.

    `expected` is the last part of the result, in a higher precision, or a tuple of those for several results.
    """
    error_of = functools.partial(relative_error, expected)
    with require_gpu().current():
        timers = {"Rutile": _fastest(work, ours, error_of, tolerance)}
        for peer, candidates in peers.items():
            with _skipping(peer):
                timers[peer] = _fastest(f"{peer}'s {work}", candidates(), error_of, tolerance)
        own, *others = interleaved(7, *timers.values())
    for peer, time in zip(list(timers)[1:], others, strict=True):
        yield Row(work, own, peer, time, charted=charted)


def copy_bandwidth() -> float:
    """Measures the bytes that a copy of 1 GiB reads and writes in a second, by the driver or by a kernel."""
    source, target = random_bf16(2, 1 << 29)
    with require_gpu().current():
        copies = lambda: target.copy_(source), lambda: require_torch().neg(source, out=target)
        return float(2 * source.nbytes / min(interleaved(5, *map(timer, copies))))


def at_copy_speed(work: str, expected: Any, ours: Work, traffic: int) -> Iterator[Row]:
    """Checks and times some work, beside the time that its bytes of `traffic` take at the bandwidth of a copy."""
    with require_gpu().current():
        (time,) = interleaved(7, _fastest(work, [ours], functools.partial(relative_error, expected), 1e-2))
    yield Row(work, time, COPY, traffic / copy_bandwidth())


def relative_error(expected: Any, results: Any) -> float:
    """Compares the last part of each result with what is expected of it, and gives the largest error."""
    # A step of autograd may give more results than are expected, for inputs that are absent.
    pairs = zip(_as_tuple(results), _as_tuple(expected), strict=False)
    ends = [(result.flatten()[-end.numel() :].to(end.dtype), end.flatten()) for result, end in pairs]
    errors = [(found - end).norm() / end.norm() for found, end in ends]
    return float(require_torch().stack(errors).max())


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@contextlib.contextmanager
def _skipping(peer: str) -> Iterator[None]:
    try:
        yield
    except (Unavailable, ImportError) as reason:
        _say_once(f"Skipped {peer}: {reason}.")


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)
