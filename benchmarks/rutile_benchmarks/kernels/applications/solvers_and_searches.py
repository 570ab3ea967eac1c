"""The inputs and launches of the kernels in `solvers_and_searches.rs`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rutile_benchmarks.kernels.applications.inputs import (
    Application,
    Segments,
    along,
    graph,
    integers,
    over,
    uniform,
)


def _camera(count: int) -> Any:
    """Gives the directions of rays that fan out around the z axis, row by row. None lies in a plane of two axes."""
    n = 2 * math.isqrt(count // 4)
    directions = np.ones((n * n, 3), np.float32)
    directions[:, 1::-1] = (np.indices((n, n)).reshape(2, -1).T + 0.5) / n - 0.5
    return directions


def red_black_sweep(scale: int) -> Application:
    n = round((8 * scale) ** (1 / 3))
    blocks = (32, 4, 2), (32, 8, 1), (64, 2, 2), (128, 1, 1)
    arguments = [n, n, n, 1, 1.5, uniform(n**3, high=0.1), uniform(n, n * n).ravel()]
    return Application(arguments, n**3, [(tuple(-(-n // size) for size in block), block) for block in blocks])


def diffuse_columns(scale: int) -> Application:
    n = scale // 8
    return along(n, n, uniform(63 * n, high=4), uniform(64 * n), np.zeros(64 * n, np.float32))


def lennard_jones(scale: int) -> Application:
    side, spacing = round((scale / 8) ** (1 / 3)), 1.1
    sites, cube = np.indices((side,) * 3).reshape(3, -1), np.indices((5, 5, 5)).reshape(3, -1).T - 2
    steps = [step for step in cube if 0 < step @ step <= 6]
    near = [np.ravel_multi_index(tuple(sites + step[:, None]), (side,) * 3, "wrap").astype(np.uint32) for step in steps]
    atoms = uniform(n := side**3, 4, high=0.15)
    atoms[:, :3] += spacing * sites.T
    counts = len(steps) - integers(16, n)
    return along(n, side * spacing, 2.5, atoms, counts, np.concatenate(near), np.zeros((n, 4), np.float32))


def equilibrate_rows(scale: int) -> Application:
    starts, _, columns = graph(n := scale // 4, 16)
    return along(n, starts, columns, uniform(n, low=0.9, high=1.1), Segments(uniform(len(columns), low=-1), starts))


def sparse_times_dense(scale: int) -> Application:
    starts, _, columns = graph(n := scale // 16, 32)
    arguments = starts, columns, uniform(len(columns)), uniform(64 * n), np.zeros(64 * n, np.float32)
    return along(32 * n, *arguments, blocks=(128,))


def expand_frontier(scale: int) -> Application:
    starts, _, targets = graph(n := scale // 2, 12)
    depths = np.array([1, 2, 2**32 - 1, 2**32 - 1], np.uint32)[integers(4, n)]
    frontier = np.flatnonzero(depths == 2).astype(np.uint32)
    arguments = 3, starts, targets, frontier, depths, (np.zeros(n, np.uint32), np.zeros(1, np.uint32))
    return along(len(frontier), *arguments, tolerance=0, spent=(4, 6), is_ordered=False)


def nearest_triangle(scale: int) -> Application:
    triangles = uniform(500, 9, low=-1)
    triangles[:, :3] = triangles[:, :3] * 5 + [0, 0, 12]
    directions = _camera(n := scale // 4)
    rays = np.hstack([np.zeros_like(directions), directions])
    return along(n, 20.0, triangles, rays, np.zeros(n, np.float32), blocks=(128,), tolerance=1e-2, lengths=(500,))


def walk_voxels(scale: int) -> Application:
    side, directions = round((4 * scale) ** (1 / 3)), _camera(scale // 2)
    solid = (uniform(side**3) < 2 / side).astype(np.uint8)
    solid[: side**3 // 4] = 0
    origins = np.tile(np.array([side / 2 + 0.3, side / 2 + 0.6, 0.5], np.float32), (n := len(directions), 1))
    return along(n, side, solid, origins, directions, np.zeros(n, np.int32), tolerance=0)


def stereo_disparity(scale: int) -> Application:
    n = max(math.isqrt(scale), 64)
    right = integers(200, n, n, dtype=np.uint8)
    left = np.concatenate([np.roll(row, y // 8 % 32) for y, row in enumerate(right)]) + integers(56, n * n, dtype="u1")
    return over(n, n, n, left, right.ravel(), np.zeros(n * n, np.uint8), tolerance=0)


def hash_insert(scale: int) -> Application:
    keys = np.arange(1, scale + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    values, table = integers(2**50, scale, dtype=np.uint64), np.zeros(2 * scale, np.uint32)
    arguments = keys, values, table, np.zeros(len(table), np.uint64)
    return along(scale, *arguments, tolerance=0, lengths=(len(table),), spent=(2,), is_ordered=False)


def crc32_sectors(scale: int) -> Application:
    n = scale // 8
    return along(n, integers(2**32, 128 * n), np.zeros(n, np.uint32), blocks=(256,), tolerance=0)


def libor_swaption(scale: int) -> Application:
    n = scale // 8
    curves = uniform(40, low=0.04, high=0.06), uniform(39, low=0.15, high=0.25)
    normals = np.random.default_rng(0).standard_normal(20 * n, np.float32)
    return along(n, 0.25, 0.05, *curves, normals, np.zeros(n, np.float32))


ALL = [
    *(red_black_sweep, diffuse_columns, lennard_jones, equilibrate_rows, sparse_times_dense, expand_frontier),
    *(nearest_triangle, walk_voxels, stereo_disparity, hash_insert, crc32_sectors, libor_swaption),
]
