"""Application kernels that were ported from CUDA without regard to the proof are accepted, and agree with NumPy."""

import zlib

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import rutile
from rutile_benchmarks.kernels.applications import FOLDER, solvers_and_searches
from rutile_benchmarks.kernels.applications.inputs import flat, graph, integers, uniform
from tests.simt import KERNELS
from tests.support import dev

pytestmark = [pytest.mark.slow, pytest.mark.needs_rust]


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "applications.rs")


@pytest.fixture(scope="module")
def run_application():
    """Runs one of the benchmark's kernels, and gives its arguments from before the launch and its arrays from after."""
    kernels = rutile.load(FOLDER / "solvers_and_searches.rs")

    def run(name):
        work, kernel = getattr(solvers_and_searches, name)(1024), kernels[name]
        values = work.on(rutile.zeros(1).device, kernel)
        work.launch(kernel, values)()
        return work.arguments, [value.numpy() for value in flat(values) if hasattr(value, "numpy")]

    return run


def rows_of(starts):
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def firsts_of(bins, count):
    """Gives the slot at which each bin starts in a counting sort."""
    return np.searchsorted(np.sort(bins), np.arange(count)).astype(np.uint32)


def test_red_black_sweep(run_application):
    (n, _, _, colour, omega, rhs, p), (*_, result) = run_application("red_black_sweep")
    p, at = p.reshape(n, n, n), np.indices((n, n, n))
    around = sum(np.roll(p, shift, axis) for shift in (-1, 1) for axis in range(3))
    is_swept = (at.sum(0) % 2 == colour) & ((at > 0) & (at < n - 1)).all(0)
    assert_allclose(result, (p + is_swept * omega * ((around - rhs.reshape(p.shape)) / 6 - p)).ravel(), atol=1e-6)


def test_euler_step(kernels):
    old = uniform(300, 3, dtype=np.float64) + np.array([1, -0.5, 2])
    density, momentum, energy = old.T
    speed, pressure = momentum / density, 0.4 * (energy - momentum**2 / density / 2)
    flux = np.stack([momentum, momentum * speed + pressure, (energy + pressure) * speed], 1)
    wave = (abs(speed) + np.sqrt(1.4 * pressure / density))[:, None]
    faces = (flux + np.roll(flux, -1, 0) - np.maximum(wave, np.roll(wave, -1)) * (np.roll(old, -1, 0) - old)) / 2
    gas = kernels.euler_step.dtype("old")
    kernels.euler_step[3, 128](0.1, dev(old.view(gas)[:, 0]), new := rutile.zeros(300, gas))
    assert_allclose(new.numpy().view(np.float64), (old - 0.1 * (faces - np.roll(faces, 1, 0))).ravel(), atol=1e-13)


def test_diffuse_columns(run_application):
    (n, diffusivity, old, _), (*_, new) = run_application("diffuse_columns")
    differences = np.diff(np.eye(64), axis=0)
    systems = np.eye(64) + differences.T * diffusivity.reshape(63, n).T[:, None] @ differences
    assert_allclose(new, np.linalg.solve(systems, old.reshape(64, n).T[..., None]).T.ravel(), 1e-5)


def test_bin_particles(kernels):
    def cells(positions):
        return (positions * 4).astype(int) @ [1, 4, 16]

    positions, moved = uniform(1000, 3), rutile.zeros((1000, 3))
    kernels.bin_particles(4, dev(positions), dev(firsts_of(cells(positions), 64)), moved)
    assert_array_equal(cells(moved.numpy()), np.sort(cells(positions)))
    assert sorted(moved.numpy().tolist()) == sorted(positions.tolist())


def test_lennard_jones(run_application):
    (side, cutoff, atoms, counts, neighbours, _), (*_, forces) = run_application("lennard_jones")
    apart = atoms[:, :3].astype(np.float64) - atoms[neighbours.reshape(-1, len(atoms)), :3]
    apart -= side * np.round(apart / side)
    r = np.linalg.norm(apart, axis=2, keepdims=True)
    acts = (r < cutoff) & (np.arange(len(r))[:, None] < counts)[..., None]
    expected = acts * np.concatenate([(48 * r**-14 - 24 * r**-8) * apart, 2 * (r**-12 - r**-6)], 2)
    assert_allclose(forces.view(np.float32), expected.sum(0).ravel(), 1e-4, 1e-3)


def test_keep_live_sparks(kernels):
    sparks, spark = uniform(1000, 7), kernels.keep_live_sparks.dtype("sparks")
    live, count = rutile.zeros(1000, spark), rutile.zeros(1, np.uint32)
    kernels.keep_live_sparks(0.25, dev(sparks.view(spark)[:, 0]), (live, count))
    sparks[:, 5:] -= [9.81 * 0.25, 0.25]
    sparks[:, :3] += 0.25 * sparks[:, 3:6]
    expected = sparks[(sparks[:, 6] > 0) & (sparks[:, 2] > 0)]
    result = live.numpy().view(np.float32).reshape(-1, 7)[: count.numpy()[0]]
    assert_allclose(result[result[:, 3].argsort()], expected[expected[:, 3].argsort()], atol=1e-6)


def test_equilibrate_rows(run_application):
    (starts, columns, scales, (values, _)), (*_, result, _) = run_application("equilibrate_rows")
    scaled = values * scales[columns]
    assert_allclose(result, scaled / np.maximum.reduceat(abs(scaled), starts[:-1])[rows_of(starts)], 1e-6)


def test_transpose_csr(kernels):
    starts, rows, columns = graph(300, 8)
    values = uniform(len(rows), dtype=np.float64)
    moved = rutile.zeros(len(rows), np.uint32), rutile.zeros(len(rows), np.float64)
    kernels.transpose_csr(dev(starts), dev(columns), dev(values), dev(firsts_of(columns, 300)), *moved)
    entries = zip(np.sort(columns), *(each.numpy() for each in moved), strict=True)
    assert sorted(entries) == sorted(zip(columns, rows, values, strict=True))


def test_sparse_times_dense(run_application):
    (starts, columns, values, dense, _), (*_, product) = run_application("sparse_times_dense")
    assert_allclose(
        product, np.add.reduceat(values[:, None] * dense.reshape(-1, 64)[columns], starts[:-1]).ravel(), 1e-5
    )


def test_page_rank_step(kernels):
    starts, targets, sources = graph(600, 8)
    degrees, old = np.bincount(sources, minlength=600).astype(np.uint32), uniform(600, dtype=np.float64)
    change, new = rutile.zeros(1, np.float64), rutile.zeros(600, np.float64)
    kernels.page_rank_step[3, 256](0.85, dev(starts), dev(sources), dev(degrees), dev(old), change, new)
    expected = 0.15 / 600 + 0.85 * np.bincount(targets, old[sources] / degrees[sources])
    assert_allclose(new.numpy(), expected, 1e-13)
    assert_allclose(change.numpy(), abs(expected - old).sum(), 1e-13)


def test_expand_frontier(run_application):
    (depth, starts, targets, frontier, before, _), (*_, after, found, count) = run_application("expand_frontier")
    expected = np.unique(targets[np.isin(rows_of(starts), frontier) & (before[targets] == 2**32 - 1)])
    assert_array_equal(np.sort(found[: count[0]]), expected)
    assert_array_equal(after, np.where(np.isin(np.arange(len(before)), expected), depth, before))


def test_floyd_warshall_rest(kernels):
    before, pivot = uniform(48, 48), slice(16, 32)
    kernels.floyd_warshall_rest[(3, 3), (16, 16)](1, distances := dev(before.copy()))
    expected = np.minimum(before, (before[:, pivot, None] + before[pivot]).min(1))
    expected[pivot], expected[:, pivot] = before[pivot], before[:, pivot]
    assert_array_equal(distances.numpy(), expected)


def test_nearest_triangle(run_application):
    (far, triangles, rays, _), (*_, distances) = run_application("nearest_triangle")
    rays = rays[::7, None].astype(np.float64)
    systems = np.stack(np.broadcast_arrays(triangles[:, 3:6], triangles[:, 6:], -rays[..., 3:]), 3)
    u, v, along = np.linalg.solve(systems, (rays[..., :3] - triangles[:, :3])[..., None]).T[0]
    assert_allclose(distances[::7], np.where((u >= 0) & (v >= 0) & (u + v <= 1), along, far).min(0), 1e-4)


def test_march_torus(kernels):
    kernels.march_torus(40, 30, rgba := rutile.zeros(30 * 40 * 4, np.uint8))
    row, col = np.indices((30, 40)).reshape(2, -1)
    directions = np.stack([col / 40 - 0.5, 0.2 - row / 30, np.ones(1200)])
    directions /= np.linalg.norm(directions, axis=0)
    travelled, goes_on = np.zeros(1200), np.ones(1200, bool)
    for _ in range(64):
        x, y, z = directions * travelled + [[0], [1], [0]]
        step = np.minimum(np.hypot(np.hypot(x, z - 4) - 1, y) - 0.4, y + 1)
        travelled += goes_on * step
        goes_on &= (step >= 1e-4) & (travelled <= 10)
    grey = np.maximum(255 - 25.5 * travelled, 0).astype(int)
    assert_allclose(rgba.numpy(), np.stack([grey, grey, grey // 2, np.full(1200, 255)], 1).ravel(), atol=1)


def test_walk_voxels(run_application):
    (side, solid, origins, directions, _), (*_, hits) = run_application("walk_voxels")
    voxels = np.flatnonzero(solid)
    corners = np.stack(np.unravel_index(voxels, (side,) * 3)[::-1], 1)
    planes = np.stack([(corners + face - origins[:, None]) / directions[:, None] for face in (0, 1)])
    enters, leaves = planes.min(0).max(2), planes.max(0).min(2)
    enters[enters >= leaves] = np.inf
    assert_array_equal(hits, np.where(np.isfinite(enters.min(1)), voxels[enters.argmin(1)], -1))


def test_sobel(kernels):
    image, weights = integers(256, 37, 45, dtype=np.uint8), np.outer([1, 2, 1], [-1, 0, 1])
    kernels.sobel(dev(image), edges := rutile.zeros((37, 45)))
    windows = sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    assert_allclose(edges.numpy(), np.hypot(np.tensordot(windows, weights), np.tensordot(windows, weights.T)), 1e-6)


def test_stereo_disparity(run_application):
    (n, _, left, right, _), (*_, disparities) = run_application("stereo_disparity")
    differences = [abs(left.astype(int) - np.roll(right, shift)).reshape(n, n) for shift in range(32)]
    best = sliding_window_view(differences, (5, 5), (1, 2)).sum((3, 4)).argmin(0)
    assert_array_equal(disparities, np.pad(best[:, 32:], ((2, 2), (34, 2))).ravel())


def test_rgb_to_nv12(kernels):
    rgb = integers(256, 20 * 70, 3, dtype=np.uint8)
    kernels.rgb_to_nv12(70, 20, dev(rgb), luma := rutile.zeros(1400, np.uint8), chroma := rutile.zeros(700, np.uint8))
    sums = rgb.reshape(10, 2, 35, 2, 3).sum((1, 3), int) @ [[-38, 112], [-74, -94], [112, -18]]
    assert_array_equal(luma.numpy(), (rgb @ [66, 129, 25] + 128) // 256 + 16)
    assert_array_equal(chroma.numpy(), (sums.ravel() + 512) // 1024 + 128)


def test_hash_insert(run_application):
    (keys, values, *_), (*_, table, stored) = run_application("hash_insert")
    assert sorted(zip(table[table > 0], stored[table > 0], strict=True)) == sorted(zip(keys, values, strict=True))
    homes = (keys ^ keys >> 16) * np.uint32(0x85EBCA6B)
    homes = (homes ^ homes >> 13) * np.uint32(0xC2B2AE35)
    for key, home in zip(keys, (homes ^ homes >> 16) % len(table), strict=True):
        probes = np.roll(table, -int(home))
        assert key in probes[: probes.argmin()]


def test_chacha20(kernels):
    key, nonce, words = integers(2**32, 8), integers(2**32, 3), integers(2**32, 16 * 300 - 5)
    kernels.chacha20(key.tolist(), nonce.tolist(), result := dev(words.copy()))
    start = np.tile(np.concatenate([np.frombuffer(b"expand 32-byte k", np.uint32), key, nonce[:1], nonce]), (300, 1))
    start[:, 12] = np.arange(300)
    a, b, c, d = start.T.reshape(4, 4, 300)
    for turn in (-1, 1) * 10:
        for first, second in ((16, 12), (8, 7)):
            d = d ^ (a := a + b)
            d = d << first | d >> 32 - first
            b = b ^ (c := c + d)
            b = b << second | b >> 32 - second
        b, c, d = np.roll(b, turn, 0), np.roll(c, 2, 0), np.roll(d, -turn, 0)
    assert_array_equal(result.numpy(), words ^ (np.concatenate([a, b, c, d]).T + start).ravel()[:-5])


def test_crc32_sectors(run_application):
    (words, _), (_, checksums) = run_application("crc32_sectors")
    assert checksums.tolist() == [zlib.crc32(sector) for sector in words.reshape(-1, 128)]


def test_bond_yields(kernels):
    rates, coupons = uniform(500, low=0.01, high=0.08, dtype=np.float64), uniform(500, high=8, dtype=np.float64)
    years, when = 1 + integers(30, 500), np.arange(1, 31)[:, None]
    worths = (coupons * (when <= years) + 100 * (when == years)) / (1 + rates) ** when
    yields, durations = rutile.zeros(500, np.float64), rutile.zeros(500, np.float64)
    kernels.bond_yields[2, 64]((dev(worths.sum(0)), dev(coupons), dev(years)), yields, durations)
    assert_allclose(yields.numpy(), rates, 1e-10)
    assert_allclose(durations.numpy(), (when * worths).sum(0) / worths.sum(0) / (1 + rates), 1e-10)


def test_libor_swaption(run_application):
    (period, strike, initial, volatilities, normals, _), (*_, payoffs) = run_application("libor_swaption")
    rates = np.tile(initial.astype(np.float64)[:, None], len(payoffs))
    for n, shocks in enumerate(normals.reshape(20, -1) * period**0.5):
        live, volatility = rates[n + 1 :], volatilities[: 39 - n, None]
        drift = np.cumsum(period * volatility * live / (1 + period * live), 0)
        live *= np.exp(volatility * (period * (drift - volatility / 2) + shocks))
    bonds = 1 / np.cumprod(1 + period * rates, 0)
    swaps = bonds[19] - bonds[-1] - strike * period * bonds[20:].sum(0)
    assert_allclose(payoffs, 100 * np.maximum(swaps, 0), atol=1e-3)


def test_expected_shortfall(kernels):
    holdings, returns = uniform(5, 20), uniform(20, 256, low=-1)
    kernels.expected_shortfall[5, 256](dev(holdings), dev(returns), shortfalls := rutile.zeros(5))
    assert_allclose(shortfalls.numpy(), -np.sort(holdings @ returns)[:, :8].mean(1), 1e-5)
