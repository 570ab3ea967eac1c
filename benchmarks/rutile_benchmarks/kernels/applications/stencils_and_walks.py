"""The inputs and launches of the kernels in `stencils_and_walks.rs`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rutile_benchmarks.kernels.applications.inputs import Application, along, graph, integers, offsets, over, uniform


def _pattern(rows: int, is_kept: Any) -> tuple[Any, Any]:
    """Gives the offsets and columns of a banded CSR matrix, from a mask over its band."""
    row, place = np.nonzero(is_kept)
    return np.searchsorted(row, np.arange(rows + 1)).astype(np.uint32), (row + place).astype(np.uint32)


def weno_burgers(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, n, n, 0.4, uniform(n * n, low=0.5), np.zeros(n * n, np.float32))


def eddy_viscosity(scale: int) -> Application:
    n = round((4 * scale) ** (1 / 3))
    blocks = (32, 4, 2), (32, 8, 1), (64, 2, 2), (128, 1, 1)
    arguments = [n, 0.03, *uniform(3, n**3, low=-1), np.zeros(n**3, np.float32)]
    return Application(arguments, n**3, [(tuple(-(-n // size) for size in block), block) for block in blocks])


def cloth_step(scale: int) -> Application:
    n = math.isqrt(scale)
    before, now = positions = uniform(2, n * n, 4, low=0.5, high=0.7)
    positions[..., 1::-1] += np.indices((n, n)).reshape(2, -1).T
    return over(n, n, 50.0, 0.1, before, now, np.zeros_like(now), tolerance=1e-6)


def pair_histogram(scale: int) -> Application:
    n, probes = scale // 8, 1000
    arguments = uniform(n, 4), uniform(probes, 4), np.zeros(256, np.uint32)
    return along(n, *arguments, blocks=(256,), tolerance=1e-3, lengths=(probes,))


def add_sparse(scale: int) -> Application:
    in_a, in_b = uniform(2, n := scale // 4, 24) < 0.3
    matrices = [_pattern(n, mask) for mask in (in_a, in_b)]
    a, b = ((starts, columns, uniform(len(columns), dtype=np.float64)) for starts, columns in matrices)
    starts, columns = _pattern(n, in_a | in_b)
    return along(n, *a, *b, starts, np.zeros_like(columns), np.zeros(len(columns)), tolerance=0)


def colour_vertices(scale: int) -> Application:
    starts, _, targets = graph(n := scale // 2, 12)
    colours = np.maximum(integers(16, n, dtype=np.int32) - 6, -1)
    return along(n, starts, targets, integers(2**32, n), colours, np.zeros_like(colours), tolerance=0)


def random_walks(scale: int) -> Application:
    starts, sources, targets = graph(n := scale // 4, 16)
    shares = (np.arange(1, len(targets) + 1) - starts[sources]) / np.diff(starts)[sources]
    arguments = starts, targets, (shares**2).astype(np.float32), np.arange(n, dtype=np.uint32)
    return along(n, 20, *arguments, np.zeros(20 * n, np.uint32), tolerance=0)


def shade_hits(scale: int) -> Application:
    points, normals = uniform(2, scale, 4, low=-1)
    points[:, 2] += 10
    normals[:, 2] -= 2
    normals[:, 3] = uniform(scale, low=0.2)
    lights = uniform(24, 4, low=-8, high=8)
    lights[:, 3] += 20
    arguments = points, normals, integers(64, scale), uniform(64, 4), lights, np.zeros_like(points)
    return along(scale, *arguments, lengths=(len(lights),))


def warp_perspective(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    homography = np.array([0.97, 0.13, -0.031 * n, -0.11, 1.02, 0.043 * n, 0.05 / n, 0.03 / n, 1], np.float32)
    image = integers(256, n * n, 4, dtype=np.uint8)
    return over(n, n, n, homography, image, np.zeros_like(image), tolerance=2e-3)


def harris_corners(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, n, n, uniform(n * n), np.zeros(n * n, np.float32), blocks=((32, 8),))


def hash_strings(scale: int) -> Application:
    starts = offsets(scale, 24)
    text = integers(256, int(starts[-1]), dtype=np.uint8)
    return along(scale, 42, starts, text, np.zeros(scale, np.uint32), tolerance=0)


def mortgage_values(scale: int) -> Application:
    n = scale // 8
    rates = uniform(360, low=0.003, high=0.005, dtype=np.float64)
    balances, coupons = uniform(2, n, low=1, high=3, dtype=np.float64) * [[1e5], [0.002]]
    return along(n, rates, balances, coupons, 360 - integers(120, n), np.zeros(n), tolerance=1e-10)


ALL = [
    *(weno_burgers, eddy_viscosity, cloth_step, pair_histogram, add_sparse, colour_vertices),
    *(random_walks, shade_hits, warp_perspective, harris_corners, hash_strings, mortgage_values),
]
