"""The inputs and launches of the kernels in `held_out.rs`."""

from __future__ import annotations

import itertools
import math

import numpy as np

from rutile_benchmarks.kernels.applications.inputs import Application, along, graph, integers, offsets, over, uniform


def spectral_laplacian(scale: int) -> Application:
    shapes = (64,), (scale, 6), (scale,)
    arrays = [uniform(*shape, low=-1, dtype=np.float64) for shape in shapes]
    return Application([*arrays, np.zeros(scale)], scale, [((scale // 512, 1, 1), (8, 8, 8))], tolerance=1e-12)


def separate_phases(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, 0.02, 0.5, uniform(n, n, low=-1), np.zeros((n, n), np.float32), lengths=(n, n))


def shake_waters(scale: int) -> Application:
    n = scale // 2
    water = np.array([[0, 0, 0], [0.625**0.5, 0.375**0.5, 0], [-(0.625**0.5), 0.375**0.5, 0]], np.float32)
    old = (uniform(n, 1, 3, high=8) + water).reshape(-1, 3)
    return along(n, 1e-4, old, old + uniform(3 * n, 3, low=-0.03, high=0.03), np.zeros_like(old))


def jacobi_sliced(scale: int) -> Application:
    n = scale // 2
    starts = 32 * offsets(n // 32, 14)
    entries = np.arange(starts[-1], dtype=np.uint32)
    slices = np.repeat(np.arange(n // 32, dtype=np.uint32), np.diff(starts))
    places = (entries - starts[slices]) // 32
    columns = (32 * slices + entries % 32 + places * (97 + integers(4, len(entries)))) % n
    values = uniform(len(entries), low=0.1, dtype=np.float64)
    return along(n, starts, columns, values, *uniform(2, n, dtype=np.float64), np.zeros(n), tolerance=1e-12)


def elastic_forces(scale: int) -> Application:
    n = round((scale / 8) ** (1 / 3))
    cubes = np.arange(n**3).reshape(n, n, n)[:-1, :-1, :-1].reshape(-1, 1, 1)
    paths = np.cumsum([(0, *steps) for steps in itertools.permutations((1, n, n * n))], axis=1)
    tetrahedra = (cubes + paths).reshape(-1, 4).astype(np.uint32)
    points, displacements = uniform(2, n**3, 3, high=0.2)
    points += np.indices((n, n, n)).reshape(3, -1).T
    return along(len(tetrahedra), 1.5, 0.8, tetrahedra, points, displacements, np.zeros(3 * n**3, np.float32))


def refine_cores(scale: int) -> Application:
    starts, _, targets = graph(n := scale // 2, 16)
    return along(n, starts, targets, np.diff(starts), np.zeros(n, np.uint32), tolerance=0)


def trace_lenses(scale: int) -> Application:
    lens = [[0, 0.03, 9, 1 / 1.6], [3, -0.01, 9, 1.6], [6, -0.03, 8, 1 / 1.5], [8, 0.01, 8, 1.5]]
    surfaces = np.concatenate([np.add(lens, [12 * k, 0, 0, 0]) for k in range(4)]).astype(np.float32)
    rays = uniform(scale, 6, low=-1) * np.array([6, 6, 0, 0.05, 0.05, 0], np.float32)
    rays[:, 2], rays[:, 5] = -10, np.sqrt(1 - rays[:, 3] ** 2 - rays[:, 4] ** 2)
    return along(scale, 80.0, surfaces, rays, np.zeros((scale, 2), np.float32), tolerance=2e-3, lengths=(16,))


def back_project(scale: int) -> Application:
    n, angles = math.isqrt(scale // 4), np.linspace(0, 2 * np.pi, 180, endpoint=False, dtype=np.float32)
    views, bins = np.stack([np.cos(angles), np.sin(angles)], 1), 5 * n // 4
    readings = (uniform(180, bins) * np.hanning(bins)).astype(np.float32).ravel()
    return over(n, n, bins, 2.0 * n, views, readings, np.zeros(n * n, np.float32), lengths=(180,))


def demosaic(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, n, n, integers(4096, n * n, dtype=np.uint16), np.zeros((n * n, 4), np.uint16), tolerance=0)


def compress_texture(scale: int) -> Application:
    n = math.isqrt(scale)
    return over(n, n, n, integers(256, 16 * n * n, 4, dtype=np.uint8), np.zeros((n * n, 2), np.uint32), tolerance=0)


def merkle_level(scale: int) -> Application:
    n = scale // 4
    return along(n, integers(2**64, 2 * n, 4, dtype=np.uint64), np.zeros((n, 4), np.uint64), tolerance=0)


def heston_calls(scale: int) -> Application:
    n, (points, weights) = scale // 8, np.polynomial.legendre.leggauss(64)
    nodes = (20 * np.stack([points + 1, weights], 1)).astype(np.float32)
    options = uniform(n, low=0.7, high=1.3), 0.5 + integers(8, n).astype(np.float32) / 4
    return along(n, 0.04, 1.5, 0.05, 0.5, -0.7, nodes, *options, np.zeros(n, np.float32), lengths=(64,))


ALL = [
    *(spectral_laplacian, separate_phases, shake_waters, jacobi_sliced, elastic_forces, refine_cores),
    *(trace_lenses, back_project, demosaic, compress_texture, merkle_level, heston_calls),
]
