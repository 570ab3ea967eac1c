"""Tile products on cooperative matrices, in whatever shapes the device has."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.runtime import vulkan
from tests.support import TESTS, Strided, dev, in_process

SOURCE = TESTS / "vulkan/kernels/products.rs"


@pytest.fixture(scope="module")
def kernels():
    if not vulkan.device(0).adapter.target.matrices:
        pytest.skip("this device has no cooperative matrices")
    return rutile.load(SOURCE)


def whole(*shape, dtype="f2", low=-3, end=4):
    """Gives small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(low, end, shape).astype(dtype)


@pytest.mark.needs_vulkan
@pytest.mark.parametrize(
    ("dtype", "sizes", "order"),
    [("f2", (70, 40, 104), "C"), ("f2", (33, 47, 21), "F"), ("bfloat16", (64, 32, 96), "C")],
)
def test_a_product_of_any_size_and_order(kernels, dtype, sizes, order):
    (m, n, k), dtype = sizes, np.dtype(getattr(ml_dtypes, dtype, dtype))
    a, b, c = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype), rutile.zeros((m, n))
    factors = [dev(each) if order == "C" else Strided(each.T.copy().T).array for each in (a, b)]
    kernels.product.specialize(M=32, N=32, K=32)(c, *factors)
    np.testing.assert_array_equal(c.numpy(), a.astype("f4") @ b.astype("f4"))


@pytest.mark.needs_vulkan
def test_a_pipeline_whose_two_stages_do_not_fit_has_one(kernels, monkeypatch, capsys):
    target = dataclasses.replace(vulkan.device(0).adapter.target, shared_bytes=12 << 10).name
    monkeypatch.setenv("RUTILE_VULKAN_TARGET", target)
    a, b, c = whole(40, 208), whole(208, 48), rutile.zeros((40, 48))
    rutile.load(SOURCE).product.specialize(M=32, N=16, K=64)(c, dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), a.astype("f4") @ b.astype("f4"))
    in_process("inspect", SOURCE, "product<f16, 32, 16, 64>", "--arch", target, "--stage", "tile")
    assert "in 1 stage" in capsys.readouterr().out


@pytest.mark.needs_vulkan
def test_an_accumulator_can_be_used_between_products(kernels):
    a, b, expected = whole(16, 96), whole(32, 96), whole(16, 32, dtype="f4")
    kernels.chained(c := dev(expected), dev(a), dev(b))
    a, b = a.astype("f4"), b.astype("f4")
    for k in range(0, 96, 32):
        expected = expected / 2 + a[:, k : k + 32] @ b[:, k : k + 32].T
    np.testing.assert_array_equal(c.numpy(), expected + expected.astype("f2").astype("f4") @ b[:, :32])


@pytest.mark.needs_vulkan
def test_products_of_two_shapes_share_a_buffer(kernels):
    a, start = whole(32, 32), whole(32, 8, dtype="f4")
    kernels.narrowing(c := dev(start), dev(a))
    a = a.astype("f4")
    np.testing.assert_array_equal(c.numpy(), start + a @ a @ a[:, :8])


@pytest.mark.needs_vulkan
@pytest.mark.parametrize(("dtype", "low"), [("i1", -128), ("u1", 0)])
def test_batches_of_bytes(kernels, dtype, low):
    a, b = (whole(2, *shape, dtype=dtype, low=low, end=low + 256) for shape in ((16, 32), (32, 16)))
    kernels.bytes(c := dev(whole(2, 16, 16, dtype="i4")), dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), whole(2, 16, 16, dtype="i4") + a.astype("i4") @ b.astype("i4"))


@pytest.mark.needs_vulkan
def test_a_pipeline_leaves_room_for_emulated_warps(monkeypatch):
    monkeypatch.setenv("RUTILE_VULKAN_TARGET", "vulkan")
    a, b = whole(32, 192, dtype="f4"), whole(192, 32, dtype="f4")
    rutile.load(SOURCE).crowded(c := rutile.zeros((32, 1)), dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), (a @ b).sum(1, keepdims=True))


@pytest.mark.slow
@pytest.mark.needs_rust
def test_a_loop_keeps_its_accumulator_in_the_devices_order(capsys):
    target = "vulkan-64-64k-128-1-16x16x16_hf"
    in_process("inspect", SOURCE, "product<f16, 64, 64, 32>", "--arch", target, "--stage", "tile")
    listing = capsys.readouterr().out
    assert "matrix_16x16x16_f16_f32" in listing
    assert (listing.count("into the device's order"), listing.count("out of the device's order")) == (0, 1)
