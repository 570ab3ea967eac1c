"""The operations on whole arrays give what NumPy does. Each dtype costs a compile, so most tests share two."""

import os

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.ops.primitives import launches
from tests.support import dev, floats, on_gpu

RANDOM = np.random.default_rng(0)
SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45], np.float32)
heavy = pytest.mark.skipif(not os.environ.get("RUTILE_TEST_HEAVY"), reason="it compiles many instances")


def same(found, expected):
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def whole(*shape):
    """Floats whose sums are exact in any order."""
    return RANDOM.integers(-9, 10, shape).astype(np.float32)


def with_specials(*shape):
    x = whole(*shape) / 4
    return np.where(RANDOM.random(shape) < 0.2, RANDOM.choice(SPECIAL, shape), x)


@pytest.mark.parametrize("length", [0, 1, 8191, 8192, 70 * 8192 + 5])
def test_sums_and_running_sums(length, monkeypatch):
    x = whole(length)
    same(ops.sum(dev(x)), np.asarray(x.sum()))
    same(ops.cumsum(dev(x)), x.cumsum())
    monkeypatch.setattr(launches, "_CACHED", 0)  # As for a long array.
    same(ops.cumsum(dev(x)), x.cumsum())


def test_sums_of_floats_are_accurate_and_repeatable():
    x = np.abs(floats(1 << 24 if on_gpu() else 1 << 19))
    first, second = (ops.cumsum(dev(x)).numpy() for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, x.cumsum(dtype=np.float64), rtol=2e-6)
    np.testing.assert_allclose(ops.sum(dev(x)).numpy(), x.sum(dtype=np.float64), rtol=1e-6)


def test_only_a_running_sum_keeps_the_sign_of_zero():
    x = dev(-np.zeros(3, np.float32))
    assert np.signbit([ops.sum(x).numpy(), *ops.cumsum(x).numpy()]).tolist() == [False, True, True, True]


@heavy
def test_every_byte_but_zero_is_true():
    x = np.frombuffer(b"\2\0\3\1", bool)
    assert ops.unique(dev(x), return_counts=True)[1].numpy().tolist() == [1, 3]
    assert ops.histogram(dev(x), 2)[0].numpy().tolist() == [1, 3]
    assert ops.argsort(dev(x), stable=True).numpy().tolist() == [1, 0, 2, 3]


def test_integers_are_added_as_wide_ones():
    x = RANDOM.integers(0, 1 << 31, 9000, np.int32)
    same(ops.cumsum(dev(x)), x.cumsum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((5, 3000), -1), ((3, 9001), 1), ((900, 3), 1), ((4, 0), 1), ((0, 4), 1), ((5, 1), 1)],
        *[((3, 700, 2), 1), ((5000, 3), 0), ((2, 2100, 12), 1), ((7, 300), 0), ((0, 4), 0)],
    ],
)
def test_sums_along_an_axis(shape, axis):
    x = whole(*shape)
    same(ops.sum(dev(x), axis), x.sum(axis))
    same(ops.cumsum(dev(x), axis), x.cumsum(axis))
    same(ops.sum(dev(x).swapaxes(0, -1), axis), x.swapaxes(0, -1).sum(axis))
    same(ops.cumsum(dev(x).swapaxes(0, -1), axis), x.swapaxes(0, -1).cumsum(axis))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(), (2, 0), (0, 1, 2), None])
def test_a_sum_may_have_several_axes(axes):
    x = whole(3, 4, 5)
    same(ops.sum(dev(x), axes, keepdims=True), x.sum(axes, keepdims=True))
    same(ops.sum(dev(x).swapaxes(0, 1).swapaxes(1, 2)[:, ::-1], axes), x.transpose(1, 2, 0)[:, ::-1].sum(axes))


@pytest.mark.parametrize(("length", "share"), [(0, 1), (1, 1), (8192, 0), (8192, 1), (34 * 8192 + 3, 0.3)])
def test_compress(length, share):
    x, condition = with_specials(length), RANDOM.random(length) < share
    same(ops.compress(dev(condition), dev(x)), np.compress(condition, x))


def test_a_condition_may_be_shorter_than_the_array_or_end_in_false():
    x = whole(4, 5)
    for condition in ([True, False, True], [False] * 19 + [True, False, False]):
        same(ops.compress(condition, dev(x)[::-1]), np.compress(condition, x[::-1]))
    with pytest.raises(rutile.LaunchError, match="no true condition past the end"):
        ops.compress(dev([True] * 21), dev(x))


@pytest.mark.parametrize("length", [0, 1, 6144, 11 * 6144 + 77])
def test_sort_puts_nan_last_and_keeps_the_order_of_zeros(length):
    x = np.where(RANDOM.random(length) < 0.5, floats(length), with_specials(length))
    found = ops.sort(dev(x), kind="stable").numpy()
    np.testing.assert_array_equal(found.view(np.uint32), x[np.argsort(x, kind="stable")].view(np.uint32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((9000,), -1), ((300, 7), 1), ((5, 4, 3), 0), ((5, 4), None), ((0, 3), 1)],
        *[((130, 33), 1), ((1000, 5), 0), ((2, 4096), 1)],
        pytest.param((3, 7001), 1, marks=heavy),
    ],
)
def test_argsort_is_stable_along_any_axis(shape, axis):
    x = with_specials(*shape)
    same(ops.argsort(dev(x), axis), np.argsort(x, axis, kind="stable"))
    same(ops.sort(dev(x), axis), np.sort(x, axis))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0,), (1,), (100, 90)])
def test_unique(shape):
    x = with_specials(*shape)
    same(ops.unique(dev(x)), np.unique(x))
    for found, expected in zip(ops.unique(dev(x), True, True, True), np.unique(x, True, True, True), strict=True):
        same(found, expected)


@pytest.mark.parametrize(
    ("x", "bins", "limits"),
    [
        (floats(9000), 10, None),
        (whole(9000) / 10, 18, None),
        (whole(9000) / 10, 18, (-0.9, 0.9)),
        (with_specials(9000), 5000, (-2, 1.5)),
        (with_specials(9000), [-np.inf, -1, 0, 0, 0.25, 2], None),
        (whole(0), 3, None),
        pytest.param(2**60 + np.arange(10), 2**60 + np.array([1, 2, 5, 8]), None, marks=pytest.mark.slow),
        (np.ones(5, np.float32), 4, None),
    ],
)
def test_histogram(x, bins, limits):
    for found, expected in zip(ops.histogram(dev(x), bins, limits), np.histogram(x, bins, limits), strict=True):
        same(found, expected)


def test_a_histogram_takes_its_range_from_the_device():
    x, limits = floats(9000), np.array([-1, 2], np.float32)
    for given in (dev(limits), (dev(limits[:1]).reshape(()), dev(limits[1:]).reshape(()))):
        same(ops.histogram(dev(x), 10, given)[0], np.histogram(x, 10, limits)[0])


def test_bad_arguments_are_refused():
    x = dev(with_specials(10, 10))
    for call, reason in [
        (lambda: ops.sum(x, 2), r"an axis of the shape \(10, 10\)"),
        (lambda: ops.sort(x, (0, 1)), "takes None or an axis"),
        (lambda: ops.sum(x, np.arange(2)), "takes None or an axis"),
        (lambda: ops.histogram(x, ["a", "b"]), "edges that are numbers"),
        (lambda: ops.sum(x, (0, -2)), "different axes"),
        (lambda: ops.cumsum(x, dtype=bool), "not bool"),
        (lambda: ops.sort(dev([1j])), "not complex128"),
        (lambda: ops.sort(x, kind="bubble"), "one of quicksort"),
        (lambda: ops.sum(np.ones(3, ">f4")), "byte order"),
        (lambda: ops.compress(x, x), "a condition with one axis"),
        (lambda: ops.histogram(x), "needs a `range`"),
        (lambda: ops.histogram(x, 0, (0, 1)), "must be positive"),
        (lambda: ops.histogram(x, [2, 1]), "must increase"),
        (lambda: rutile.record(ops.compress, dev([True]), x), "cannot be recorded"),
    ]:
        with pytest.raises(rutile.LaunchError, match=reason):
            call()


@pytest.mark.slow
def test_the_checker_finds_no_fault(monkeypatch, host_arrays):
    monkeypatch.setenv("RUTILE_CHECK", "1")
    x = whole(17000)
    np.testing.assert_array_equal(ops.cumsum(x), x.cumsum())
    np.testing.assert_array_equal(ops.sort(x[:6200]), np.sort(x[:6200]))


@heavy
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.uint64, np.int64, np.float16, np.float64])
def test_every_dtype(dtype):
    x = RANDOM.integers(0, 256, 30000 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    x = x.view(np.uint8) > 99 if dtype is bool else x
    small = RANDOM.integers(-1, 2, 30000).astype(dtype)
    same(ops.sum(dev(small)), np.asarray(small.sum()))
    same(ops.cumsum(dev(small)), small.cumsum())
    same(ops.sort(dev(x)), np.sort(x))
    same(ops.argsort(dev(x)), np.argsort(x, kind="stable"))
    same(ops.compress(dev(small), dev(x)), np.compress(small, x))
    same(ops.unique(dev(x)), np.unique(x))
    same(ops.argsort(dev(rows := x.reshape(-1, 300))), np.argsort(rows, kind="stable"))
    same(ops.cumsum(dev(rows := small.reshape(-1, 300)), 0), rows.cumsum(0))


@heavy
def test_slices_along_an_axis_and_other_dtypes():
    x, condition = whole(3, 50, 4), RANDOM.random(50) < 0.5
    same(ops.compress(dev(condition), dev(x), 1), np.compress(condition, x, 1))
    same(ops.compress(dev(condition), dev(x).swapaxes(1, 2), -1), np.compress(condition, x.swapaxes(1, 2), -1))
    same(ops.compress(dev([False] * 4), dev(x), 2), x[:, :, :0])
    same(ops.sum(dev(x), dtype=np.int8), np.asarray(x.astype(np.int8).sum(dtype=np.int8)))
    same(ops.sort(dev(halves := x.astype(ml_dtypes.bfloat16).ravel())), np.sort(halves))


@heavy
def test_a_sort_with_wide_counts(monkeypatch):
    monkeypatch.setattr(launches, "_MOST_NARROW", 0)
    same(ops.sort(dev(x := floats(40000))), np.sort(x))


@heavy
def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    for scale in range(1, 13):  # Later calls take the fast paths, and are replayed if they can be.
        x = torch.tensor(scale * whole(40, 300), device="cuda" if on_gpu() else "cpu")
        assert torch.equal(ops.sum(x.T, 1), x.sum(0))
        assert torch.equal(ops.cumsum(x), x.flatten().cumsum(0))
        assert torch.equal(ops.argsort(x), x.argsort(stable=True))
        assert torch.equal(ops.compress(x.flatten() > 0, x), x[x > 0])
        assert torch.equal(ops.unique(x, return_counts=True)[1], x.unique(return_counts=True)[1])
        for limits in (None, (-20, 20)):
            found, expected = ops.histogram(x, 4, limits), np.histogram(x.cpu().numpy(), 4, limits)
            assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    assert torch.equal(torch.compile(lambda y: ops.cumsum(2 * y), backend="eager")(x), 2 * x.flatten().cumsum(0))
    with pytest.raises(rutile.LaunchError, match="no tracer or transform"):
        torch.vmap(ops.sum)(x)
    with pytest.raises(rutile.LaunchError, match="has no gradient"):
        ops.sum(x.requires_grad_())


@heavy
@pytest.mark.needs_gpu
def test_arrays_past_two_billion_elements():
    torch = pytest.importorskip("torch")
    length = (1 << 31) + 12345
    x = torch.arange(251, dtype=torch.uint8, device="cuda").repeat(length // 251 + 1)[:length]
    counts = np.full(251, length // 251) + (np.arange(251) < length % 251)
    total = int(counts @ np.arange(251))
    assert int(ops.sum(x).view(torch.int64)) == total
    assert ops.cumsum(x, dtype=np.uint8)[-1] == total % 256
    assert ops.histogram(x, 251, (0, 251))[0].tolist() == counts.tolist()
    kept = ops.compress(x, x)
    assert (len(kept), kept[-1]) == (length - counts[0], x[-1])
    del kept
    ordered = ops.sort(x)
    assert bool((ordered[1:] >= ordered[:-1]).all())
    assert ops.histogram(ordered, 251, (0, 251))[0].tolist() == counts.tolist()
