"""The operations on whole arrays against PyTorch's, on random `float32`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from rutile import Error, ops
from rutile.tools.timing import wall_time
from rutile_benchmarks.contest import Work, only, race, relative_error
from rutile_benchmarks.machine import require_torch
from rutile_benchmarks.measure import Row, interleaved, with_means
from rutile_benchmarks.parts.primitives import random

_SHAPES = ((1 << 22, 3), (1 << 18, 64), (16384, 1001), (4096, 4096), (128, 131072))
_POWERS = (16, 20, 24)
_CALLS = 10


def along_axes() -> Iterator[Row]:
    """Times the device's work alone."""
    for name in ("sum", "cumsum", "sort", "argsort"):
        rows = (row for shape in _SHAPES for axis in (0, 1) for row in _along(name, shape, axis))
        yield from with_means(f"{name} along an axis", rows)


def _along(name: str, shape: tuple[int, int], axis: int) -> Iterator[Row]:
    x = random("float32", shape[0] * shape[1]).view(shape)
    if (name, axis) == ("cumsum", 0) and shape[0] > 1 << 14:
        return  # PyTorch gives each column one thread, and takes a hundred times as long.

    def theirs(x: Any) -> Any:
        if "sum" in name:
            return getattr(x, name)(axis)
        return x.sort(dim=axis, stable=True)[name == "argsort"]

    work, ours = f"{name} of {shape[0]} x {shape[1]}, axis {axis}", functools.partial(getattr(ops, name), x, axis)
    yield from race(work, theirs(x.double()).double(), [ours], {"PyTorch": only(theirs, x)}, 1e-5 * ("sum" in name))


def waiting() -> Iterator[Row]:
    """Times whole calls on the host's clock, since these read from the device or write to it."""
    yield from with_means("Operations that wait", (row for power in _POWERS for row in _waiting(power)))


def _waiting(power: int) -> Iterator[Row]:
    torch, x = require_torch(), random("float32", 1 << power)
    flags, repeated, matrix = x < 0.5, (x * 2**14).floor(), x.view(-1, 256)
    rows, columns, cells = flags[: len(matrix)], flags[:256], (x * 256).floor()
    cells[:2] = torch.tensor([0, 256])  # Then all edges are whole numbers, and no element is near one.
    cells[2:] += 0.5
    contests: dict[str, tuple[Work, Work]] = {
        "compress": (lambda: ops.compress(flags, x), lambda: x[flags]),
        "compress of rows": (lambda: ops.compress(rows, matrix, 0), lambda: matrix[rows]),
        "compress of columns": (lambda: ops.compress(columns, matrix, 1), lambda: matrix[:, columns]),
        "unique": (lambda: ops.unique(repeated), repeated.unique),
        "unique with inverse and counts": (
            lambda: ops.unique(x, return_inverse=True, return_counts=True),
            lambda: x.unique(return_inverse=True, return_counts=True),
        ),
        "histogram of 256 bins": (lambda: ops.histogram(cells, 256)[0], lambda: cells.histc(256)),
        "histogram with a range": (lambda: ops.histogram(cells, 256, (0, 256))[0], lambda: cells.histc(256, 0, 256)),
    }

    def seconds(work: Work) -> float:
        return wall_time(lambda: ([work() for _ in range(_CALLS)], torch.cuda.synchronize())) / _CALLS

    for name, works in contests.items():
        ours, theirs = (work() for work in works)
        if relative_error(tuple(each.double() for each in (theirs if isinstance(theirs, tuple) else [theirs])), ours):
            raise Error(f"{name} is wrong")
        own, peer = interleaved(7, *(functools.partial(seconds, work) for work in works))
        yield Row(f"{name}, 2^{power}", own, "PyTorch", peer)
