"""What `rutile.ops` does differently on a Vulkan device. `tests/ops` runs there too."""

import warnings

import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.ops import fitting
from rutile.ops.primitives import launches
from rutile.runtime.arguments import devices
from rutile_benchmarks.peers import references
from tests.support import dev, floats

pytestmark = pytest.mark.needs_vulkan


@pytest.fixture(autouse=True)
def no_kernel_waits_for_another_block():
    with warnings.catch_warnings(action="error"):  # The compiler warns of such a wait.
        yield


@pytest.mark.parametrize("length", [1, 32 * 8192, 70 * 8192 + 5])
def test_a_scan_has_the_bits_that_it_has_with_look_back(length, monkeypatch):
    monkeypatch.setattr(launches, "_CACHED", 0)  # As for a long array.
    x = floats(length)
    found = ops.cumsum(dev(x)).numpy()
    np.testing.assert_allclose(found, x.cumsum(dtype="f8"), atol=0.01)
    monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    assert np.array_equal(found, ops.cumsum(rutile.to_device(x)).numpy())


def test_a_selection_keeps_its_order():
    x = floats(300_001)
    assert np.array_equal(ops.compress(dev(x > 0.5), dev(x)).numpy(), x[x > 0.5])


@pytest.mark.parametrize("shape", [(1,), (130_001,), (3, 700)])
def test_a_sort_is_stable_though_its_tile_would_not_fit_in_shared_memory(shape):
    x = np.random.default_rng(0).integers(-999, 999, shape, "i2")
    assert np.array_equal(ops.argsort(dev(x)).numpy(), np.argsort(x, kind="stable"))


def test_a_sort_of_keys_alone_takes_no_room_for_its_tile():
    x = np.random.default_rng(0).integers(-999, 999, 20_001, "i2")
    assert np.array_equal(ops.sort(dev(x)).numpy(), np.sort(x))


def test_attention_halves_its_tiles_until_they_fit():
    q, k, v = floats(3, 1, 1, 40, 256)
    for _ in range(2):
        found = ops.attention(*map(dev, (q, k, v)), causal=True).numpy()
        np.testing.assert_allclose(found, references.attention(q, k, v, causal=True), atol=1e-4)
    assert fitting._fitted or devices.get(dev(q)._device).max_shared_bytes > 50 << 10


def test_a_long_row_of_halves_is_widened_again_after_its_sums():
    x = floats(3, 9000).astype("f2")
    found, (x, weight, bias) = ops.layer_norm(*map(dev, (x[:1], x[1], x[2]))).numpy(), x.astype("f4")
    np.testing.assert_allclose(found[0], (x - x.mean()) / x.std() * weight + bias, atol=0.01)


def test_one_row_times_a_matrix():
    x, weights = floats(1, 300), floats(77, 300, seed=1)
    np.testing.assert_allclose(ops.matmul(dev(x), dev(weights).swapaxes(0, 1)).numpy(), x @ weights.T, atol=1e-4)
