"""`rutile.ops` and its gradients on huge, tiny, constant and infinite values, against NumPy in double precision."""

import numpy as np
import pytest

from rutile import ops
from rutile_benchmarks.peers import references
from tests.ops import test_gradients as formulas
from tests.ops.test_gradients import BF16, TOLERANCES
from tests.support import dev, floats, flushes_subnormals, panics

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")


def check(results, expected, tolerance=1e-5, floor=0.0):
    """Each row is judged by its own largest element, or by the floor."""
    for result, wanted in zip(results, expected, strict=True):
        size = np.maximum(np.abs(np.nan_to_num(wanted, posinf=0)).max(-1, keepdims=True), floor).clip(1e-37)
        np.testing.assert_allclose(result.numpy().astype("f8") / size, wanted / size, rtol=0, atol=tolerance)


def hard_rows(length):
    noise, ones = floats(length), np.ones(length)
    outlier = np.r_[1e6, noise[1:]]
    constants = [value * ones for value in (0, 1.1e-3, 12.3, -54321.7, 3.3e20, 3e38)]
    scaled = [size * noise for size in (1e-40, 1e-25, 1, 1e19, 1e30)]
    nearly_constant = [1e4 + noise * 1e-2, -1e7 + noise, 1e30 + noise * 1e24, 1e8 + outlier]
    return np.array([*constants, *scaled, *nearly_constant, outlier], "f4")


@pytest.mark.parametrize("length", [100, 9000])
def test_layer_norm(length):
    x, (weight, bias) = hard_rows(length), floats(2, length, seed=1)
    grad = floats(*x.shape, seed=2)
    exact = [each.astype("f8") for each in (grad, x, weight, bias)]
    check(ops.layer_norm_backward(*map(dev, (grad, x, weight))), formulas.layer_norm(*exact))
    if length == 100:
        out = ops.layer_norm(*map(dev, (x, weight, bias)))
        check([out], [references.layer_norm(*exact[1:])])
        assert (out.numpy()[:6] == bias).all()


@pytest.mark.needs_rust
@pytest.mark.parametrize("tile_device", ["sm_80"], indirect=True)
def test_layer_norm_as_lowered_for_a_gpu(tile_device):
    x, (weight, bias) = hard_rows(100), floats(2, 100, seed=1)
    check([ops.layer_norm(*map(dev, (x, weight, bias)))], [references.layer_norm(x.astype("f8"), weight, bias)])


@pytest.mark.parametrize("eps", [1e-6, 0.0])
def test_rms_norm(eps):
    x, weight = hard_rows(100), floats(100, seed=1)
    x = x[np.abs(x).max(1) > 1e-30]
    x = x[np.abs(x).max(1) < 2.0**126] if flushes_subnormals() else x  # The scale of a larger row is subnormal.
    grad, wide = floats(*x.shape, seed=2), x.astype("f8")
    check([ops.rms_norm(dev(x), dev(weight), eps)], [wide * ((wide**2).mean(1, keepdims=True) + eps) ** -0.5 * weight])
    check(ops.rms_norm_backward(*map(dev, (grad, x, weight)), eps), formulas.rms_norm(grad, wide, weight, eps))


def test_a_row_that_is_not_finite_spoils_no_other():
    x, weight = floats(4, 100), floats(100, seed=1)
    x[0, 3], x[1, 5] = np.inf, np.nan
    wide = x.astype("f8")
    check([ops.rms_norm(dev(x), dev(weight))], [references.rms_norm(wide, weight)])
    check([ops.layer_norm(*map(dev, (x, weight, weight)))], [references.layer_norm(wide, weight, weight)])


def test_the_gradients_of_rows_without_elements():
    x = dev(floats(3, 0))
    assert [each.shape for each in ops.layer_norm_backward(x, x, dev(floats(0)))] == [(3, 0), (0,), (0,)]


def test_weights_of_another_dtype():
    grad, x = floats(2, 5, 100).astype(BF16)
    weight = floats(100, seed=1)
    exact = [each.astype("f8") for each in (grad, x, weight)]
    grad_x, grad_weight = ops.rms_norm_backward(*map(dev, (grad, x, weight)))
    assert (grad_x.dtype, grad_weight.dtype) == (BF16, np.float32)
    check([grad_x], formulas.rms_norm(*exact)[:1], TOLERANCES[BF16])
    check([grad_weight], formulas.rms_norm(*exact)[1:])


def test_softmax_and_cross_entropy():
    lowest, some = np.finfo("f4").min, np.arange(100) % 3 == 0
    masked = [np.where(some, floats(100), filler) for filler in (-np.inf, lowest, np.nan)]
    x = np.array([*hard_rows(100), *masked, np.full(100, lowest), np.full(100, -np.inf)], "f4")
    labels, grad, wide = np.full(len(x), 3), floats(len(x)), x.astype("f8")
    check([ops.softmax(dev(x))], [references.softmax(wide)])
    shifted = wide - wide.max(1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(1)) - shifted[:, 3]
    np.testing.assert_allclose(ops.cross_entropy(dev(x), dev(labels)).numpy(), losses, rtol=1e-5, atol=1e-6)
    check([ops.cross_entropy_backward(*map(dev, (grad, x, labels)))], formulas.cross_entropy(grad, wide, labels))


def test_an_unsigned_label_is_never_negative():
    with panics(f"the label {2**64 - 1} is not one of the 100 classes"):
        ops.cross_entropy(dev(floats(2, 100)), dev([3, 2**64 - 1], "u8"))


def check_attention(dtype, q_shape, kv_shape, causal, size):
    """Small integers times a power of two have exact products, so many scores tie and the rest are far apart."""
    random = np.random.default_rng(0)
    q, k = ((random.integers(-1, 2, shape) * size).astype(dtype) for shape in (q_shape, kv_shape))
    q[:, :, 1] = 0  # An ordinary query among them.
    q[:, :, 2], k[..., 0] = 0, size
    q[:, :, 2, 0] = -size  # All of its scores are the same, and far below zero.
    grad, v = floats(*q_shape, seed=1).astype(dtype), floats(*kv_shape, seed=2).astype(dtype)
    exact, tolerance = [each.astype("f8") for each in (grad, q, k, v)], 2 * TOLERANCES[dtype]

    grad, *qkv = (dev(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (grad, q, k, v))
    out, lse = ops.attention(*qkv, causal=causal, return_lse=True)
    check([out], [references.attention(*exact[1:], causal=causal)], tolerance, floor=1)
    *grad_qk, grad_v = ops.attention_backward(grad, *qkv, out, lse, causal=causal)
    *wanted_qk, wanted_v = formulas.attention(*exact, causal=causal)
    check([grad_v], [wanted_v], tolerance, floor=1)
    check(grad_qk, wanted_qk, tolerance, floor=size)


@pytest.mark.parametrize("size", [2.0**5, 2.0**10, 2.0**13, 2.0**14, 2.0**40])
def test_attention_on_huge_scores(size):
    check_attention(np.float32, (1, 2, 50, 16), (1, 2, 37, 16), causal=False, size=size)


def test_attention_on_huge_scores_with_shared_keys_and_queries_that_see_none():
    check_attention(np.float32, (2, 6, 50, 16), (2, 2, 37, 16), causal=True, size=2.0**14)


@pytest.mark.needs_rust
@pytest.mark.parametrize("tile_device", ["sm_90"], indirect=True)
@pytest.mark.slow
def test_attention_on_huge_scores_as_lowered_for_hopper(tile_device):
    check_attention(BF16, (1, 2, 201, 72), (1, 1, 270, 72), causal=True, size=2.0**14)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_kernel_of_attention_rounds_a_huge_score_alike(dtype):
    """One key takes all of each query's weight. A score that differed in its last bit would make that 0 or infinite."""
    q, k = (dev((floats(1, 2, 256, 64, seed=seed) * 8000).astype(dtype)) for seed in (0, 1))
    grad, v = (dev(floats(1, 2, 256, 64, seed=seed).astype(dtype)) for seed in (2, 3))
    *grad_qk, grad_v = ops.attention_backward(grad, q, k, v, *ops.attention(q, k, v, return_lse=True))
    exact = [each.numpy().astype("f8") for each in (grad, q, k, v)]
    check([grad_v], formulas.attention(*exact)[2:], TOLERANCES[dtype], floor=1)
    assert all(np.isfinite(each.numpy().astype("f8")).all() for each in grad_qk)


@pytest.mark.parametrize("tile_device", [None, pytest.param("sm_90", marks=pytest.mark.needs_rust)], indirect=True)
def test_rows_that_a_cluster_shares(tile_device):
    noise, weight = floats(33000), floats(33000, seed=1)
    ramp, late = np.linspace(-40, 9, 33000), np.arange(33000) > 32900
    x = np.array([noise + ramp, noise + 1e6, noise * 1e30, noise * 1e-30, noise * late], "f4")
    for name, vectors in (("rms_norm", [weight]), ("layer_norm", [weight, noise])):
        expected = getattr(references, name)(x.astype("f8"), *vectors, eps=0)
        result = getattr(ops, name)(dev(x), *map(dev, vectors), eps=0).numpy()
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    constant = ops.layer_norm(dev(np.full((1, 33000), 1e30, "f4")), dev(weight), dev(noise))
    np.testing.assert_array_equal(constant.numpy()[0], noise)
    x[4, :20000] = -np.inf
    np.testing.assert_allclose(ops.softmax(dev(x)).numpy(), references.softmax(x.astype("f8")), rtol=2e-5, atol=1e-30)
    assert ops.softmax(dev(x[:0])).shape == (0, 33000)


@pytest.mark.needs_gpu
@pytest.mark.parametrize(("dtype", "length"), [(BF16, 12000), (np.float16, 32768), (BF16, 50257), (BF16, 152064)])
def test_long_rows_in_16_bits(dtype, length):
    """There are enough rows for some to be prefetched. One is so far from zero that a norm must take care."""
    x, vectors = floats(200, length).astype(dtype), floats(2, length, seed=1).astype(dtype)
    x[1] += 64
    for name, count in (("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)):
        expected = getattr(references, name)(x.astype("f8"), *vectors[:count].astype("f8"))
        check([getattr(ops, name)(dev(x), *map(dev, vectors[:count]))], [expected], TOLERANCES[dtype])
