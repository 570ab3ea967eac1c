"""The inputs of the benchmark's kernels, and their right answers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SOURCE = Path(__file__).with_name("kernels.rs")
TWINS = Path(__file__).with_name("twins.cu")


class Workload(NamedTuple):
    inputs: list[Any]
    output_shape: tuple[int, ...]
    launch: Callable[..., None]
    """Takes our kernel, the inputs and the output."""
    twin_shapes: list[tuple[tuple[int, int], tuple[int, int]]]
    """Grids and blocks for the twin, which is timed at its best."""
    expected: Any
    """The first rows of the output, and the same rows from its end."""


_CHECKED = 64


def ends(array: Any) -> Any:
    return np.concatenate([array[:_CHECKED], array[-_CHECKED:]])


def _random(*shape: int) -> Any:
    return np.random.default_rng().random(shape, np.float32)


def _any_block(n: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    return [((-(-n // block), 1), (block, 1)) for block in (128, 256, 512)]


def vector_add(n: int) -> Workload:
    a, b = _random(n), _random(n)
    return Workload([a, b], (n,), lambda kernel, *arrays: kernel(*arrays), _any_block(n), ends(a) + ends(b))


def block_sums(n: int) -> Workload:
    values = _random(n)
    expected = ends(values.reshape(-1, 256)).sum(axis=1, dtype=np.float64)
    return Workload(
        [values],
        (n // 256,),
        lambda kernel, *arrays: kernel[n // 256, 256](*arrays),
        [((n // 256, 1), (256, 1))],
        expected,
    )


def sgemm(n: int) -> Workload:
    a, b = _random(n, n) - 0.5, _random(n, n) - 0.5
    return Workload(
        [a, b],
        (n, n),
        lambda kernel, *arrays: kernel(n, *arrays),
        [((n // 32, n // 32), (32, 32))],
        ends(a).astype(np.float64) @ b,
    )


def nbody(n: int) -> Workload:
    bodies = _random(n, 4)
    offsets = bodies[None, :, :3].astype(np.float64) - ends(bodies)[:, None, :3]
    pulls = bodies[:, 3] * ((offsets**2).sum(axis=2) + 1e-4) ** -1.5
    return Workload(
        [bodies],
        (n, 3),
        lambda kernel, *arrays: kernel(*arrays),
        _any_block(n),
        (offsets * pulls[..., None]).sum(axis=1),
    )


SIZES = {vector_add: 1 << 27, block_sums: 1 << 27, sgemm: 4096, nbody: 1 << 16}
