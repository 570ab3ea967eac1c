"""The inputs and launches of the kernels in `tuning.rs`: three each from eight fields."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rutile_benchmarks.kernels.applications.inputs import Application, along, graph, integers, offsets, over, uniform


def _options(count: int) -> Any:
    return np.array([80, 80, 0.25, 0.1], np.float32) + uniform(count, 4) * np.array([40, 40, 2, 0.4], np.float32)


def lattice_boltzmann(scale: int) -> Application:
    n = math.isqrt(scale)
    return over(n, n, n, 1.2, uniform(9 * scale, low=0.1, high=0.2), np.zeros(9 * scale, np.float32))


def shallow_water(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, n, n, 0.05, uniform(n * n, 3, low=1, high=2), np.zeros((n * n, 3), np.float32))


def advect(scale: int) -> Application:
    n = round((2 * scale) ** (1 / 3))
    return along(n**3, n, 1.5, uniform(n**3, 4, low=-1), uniform(n**3), np.zeros(n**3, np.float32))


def sph_density(scale: int) -> Application:
    n = scale // 8
    neighbours = ((np.arange(n, dtype=np.uint32) + integers(256, 48, n)) % n).ravel()
    return along(n, 0.8, uniform(n, 4), 32 + integers(17, n), neighbours, np.zeros(n, np.float32))


def boris_push(scale: int) -> Application:
    cells, fields = np.sort(integers(scale // 16, scale)), uniform(scale // 16, 2, 3, dtype=np.float64)
    return along(scale, 0.01, cells, fields, uniform(scale, 6, dtype=np.float64))


def cloud_in_cell(scale: int) -> Application:
    n = round((scale / 2) ** (1 / 3))
    bodies = uniform(scale, 4, high=0.99)
    bodies[:, 2::-1] += np.transpose(np.unravel_index(np.arange(scale) * n**3 // scale, (n, n, n)))
    return along(scale, n, bodies, np.zeros(n**3, np.float32))


def csr_product(scale: int) -> Application:
    starts, _, columns = graph(n := scale // 4, 16)
    values, x = uniform(len(columns), dtype=np.float64), uniform(n, dtype=np.float64)
    return along(n, starts, columns, values, x, np.zeros(n))


def block_product(scale: int) -> Application:
    starts, _, columns = graph(n := scale // 16, 12)
    blocks, x = uniform(len(columns), 3, 3, dtype=np.float64), uniform(n, 3, dtype=np.float64)
    return along(n, starts, columns, blocks, x, np.zeros((n, 3)))


def sampled_product(scale: int) -> Application:
    _, rows, columns = graph(n := scale // 16, 16)
    a = uniform(n, 32)
    return along(len(rows), np.stack([rows, columns], 1), a, 1 - a, np.zeros(len(rows), np.float32))


def relax_edges(scale: int) -> Application:
    starts, _, targets = graph(n := scale // 4, 16)
    old = np.where(uniform(n) < 0.9, integers(1000, n), np.uint32(2**32 - 1))
    return along(n, starts, targets, integers(500, len(targets)), old, old.copy(), tolerance=0)


def count_triangles(scale: int) -> Application:
    starts, sources, targets = graph(scale // 16, 16, 128)
    return along(len(sources), starts, sources, targets, np.zeros(len(sources), np.uint32), tolerance=0)


def find_parents(scale: int) -> Application:
    starts, _, targets = graph(n := scale // 2, 12)
    is_visited = uniform(n) < 0.15
    frontier, old = np.packbits(is_visited, bitorder="little").view(np.uint32), is_visited.astype(np.int32) - 1
    return along(n, starts, targets, frontier, old, np.zeros(n, np.int32), tolerance=0)


def trace_spheres(scale: int) -> Application:
    n, spheres = math.isqrt(scale), np.array([-5, -5, 8, 0.2]) + uniform(128, 4) * [10, 10, 6, 0.5]
    return over(n, n, n, spheres.astype(np.float32), np.zeros(scale, np.float32), items=128, tolerance=1e-2)


def traverse_boxes(scale: int) -> Application:
    levels, n = 15, math.isqrt(scale // 4)
    bits = np.arange(1 << levels)[:, None] >> np.arange(levels) & 1  # The leaves are in Morton's order.
    cells = np.stack([bits[:, axis::3] @ (1 << np.arange(levels // 3)) for axis in range(3)], 1)
    low = [(cells + uniform(1 << levels, 3, high=0.7)) / (1 << levels // 3)]
    high = [low[0] + 0.3 / (1 << levels // 3)]
    for _ in range(levels):
        low.insert(0, low[0].reshape(-1, 2, 3).min(1))
        high.insert(0, high[0].reshape(-1, 2, 3).max(1))
    nodes, inner = np.zeros((2 * (1 << levels) - 1, 8), np.float32), np.arange((1 << levels) - 1)
    nodes[:, :3], nodes[:, 4:7] = np.concatenate(low), np.concatenate(high)
    nodes.view(np.uint32)[inner, 3::4] = 2 * inner[:, None] + [1, 2]
    rays = np.tile(np.array([[0.5, 0.5, -1], [0, 0, 1]], np.float32), (n * n, 1, 1))
    rays[:, 1, :2] = (np.indices((n, n)).reshape(2, -1).T + 0.5) / n * 0.8 - 0.4
    return along(n * n, nodes, rays, np.zeros(n * n, np.float32), tolerance=1e-2)


def march_volume(scale: int) -> Application:
    side, n = math.isqrt(scale // 4), round((scale / 2) ** (1 / 3))
    return over(side, side, n, uniform(n**3, high=0.1), np.zeros(side * side, np.float32), tolerance=1e-3)


def bilateral_filter(scale: int) -> Application:
    n = math.isqrt(scale)
    return over(n, n, n, 4.0, uniform(scale), np.zeros(scale, np.float32), blocks=((16, 16),))


def median_filter(scale: int) -> Application:
    n = math.isqrt(4 * scale)
    return over(n, n, n, integers(256, n * n, dtype=np.uint8), np.zeros(n * n, np.uint8), tolerance=0)


def block_dct(scale: int) -> Application:
    n, k = math.isqrt(4 * scale), np.arange(8)
    basis = np.cos((2 * k + 1) * k[:, None] * np.pi / 16) * np.where(k[:, None], 0.5, 0.125**0.5)
    tables = basis.astype(np.float32), uniform(8, 8, low=2, high=20)
    image = integers(256, n * n, dtype=np.uint8)
    return over(n, n, *tables, image, np.zeros(n * n, np.int16), blocks=((32, 8),), tolerance=1e-2)


def sha256(scale: int) -> Application:
    primes = [p for p in range(2, 312) if all(p % d for d in range(2, p))]
    first, constants = ((roots % 1 * 2**32).astype(np.uint32) for roots in (np.sqrt(primes[:8]), np.cbrt(primes)))
    n = scale // 2
    return along(n, first, constants, integers(256, n, 64, dtype=np.uint8), np.zeros((n, 8), np.uint32), tolerance=0)


def hash_lookup(scale: int) -> Application:
    queries, hashes = integers(2**32, scale, 4), np.zeros(scale // 2, np.uint32)
    stored, keys = queries[::2], np.zeros((scale, 4), np.uint32)
    for word in stored.T:
        hashes = ((hashes << 5 | hashes >> 27) ^ word) * np.uint32(0x9E3779B1)
    order, rank = np.argsort(homes := hashes >> 4 & scale - 1), np.arange(scale // 2)
    slots = np.maximum.accumulate(homes[order] - rank) + rank  # Each key takes the first free slot from its home.
    keys[slots[slots < scale]] = stored[order][slots < scale]
    return along(scale, keys, integers(1000, scale), queries, np.zeros(scale, np.uint32), tolerance=0)


def min_hash(scale: int) -> Application:
    starts = offsets(n := scale // 8, 64)
    text = integers(128, int(starts[-1]), dtype=np.uint8)
    return along(n, starts, text, np.zeros((n, 8), np.uint32), tolerance=0)


def black_scholes(scale: int) -> Application:
    return along(2 * scale, 0.03, _options(2 * scale), np.zeros((2 * scale, 2), np.float32))


def binomial_tree(scale: int) -> Application:
    n = scale // 512
    return Application([0.03, _options(n), np.zeros(n, np.float32)], n, [((n, 1), (256, 1))], 1e-3)


def asian_option(scale: int) -> Application:
    return along(scale // 4, 64, 1e-4, 0.01, 100.0, np.zeros(scale // 4, np.float32), tolerance=1e-3)


ALL = [
    *(lattice_boltzmann, shallow_water, advect),
    *(sph_density, boris_push, cloud_in_cell),
    *(csr_product, block_product, sampled_product),
    *(relax_edges, count_triangles, find_parents),
    *(trace_spheres, traverse_boxes, march_volume),
    *(bilateral_filter, median_filter, block_dct),
    *(sha256, hash_lookup, min_hash),
    *(black_scholes, binomial_tree, asian_option),
]
