"""`rutile.ops` against NumPy in double precision."""

import contextlib
import os

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.ops import tilings
from rutile_benchmarks.machine import Unavailable
from rutile_benchmarks.parts import gradients, matmuls, tiles
from rutile_benchmarks.peers import cutile, references
from tests.support import dev, floats, panics

pytestmark = [pytest.mark.usefixtures("tile_device"), pytest.mark.filterwarnings("error")]

BF16 = ml_dtypes.bfloat16
TOLERANCES = {np.float32: 1e-5, np.float16: 2e-3, BF16: 1e-2}


def inputs(dtype, *shapes):
    return [floats(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def check(operation, arrays, **options):
    result = getattr(ops, operation)(*map(dev, arrays), **options).numpy()
    expected = getattr(references, operation)(
        *(a.astype("f8") if a.dtype.kind != "i" else a for a in arrays), **options
    )
    assert result.shape == expected.shape
    tolerance = TOLERANCES[arrays[0].dtype.type]
    np.testing.assert_allclose(
        result.astype("f8"), expected, rtol=tolerance, atol=tolerance * np.abs(expected).max(initial=0)
    )


@pytest.mark.parametrize("shape", [(3, 1000), (7, 9), (0, 5)])
def test_add(shape):
    check("add", inputs(np.float32, shape, shape))


@pytest.mark.parametrize(("dtype", "shape"), [(np.float32, (128, 72)), (BF16, (77, 130))])
def test_transpose(dtype, shape):
    check("transpose", inputs(dtype, shape))


@pytest.mark.parametrize(("dtype", "shape"), [(np.float32, (2, 5, 100)), (BF16, (3, 4096)), (np.float16, (2, 40001))])
def test_rows(dtype, shape):
    x, weight, bias = inputs(dtype, shape, shape[-1:], shape[-1:])
    x = (x - 5).astype(dtype)  # So that zeros from padding would show.
    check("softmax", [x])
    check("rms_norm", [x, weight])
    check("layer_norm", [x, weight, bias])
    check("cross_entropy", [x, np.random.default_rng(0).integers(-1, shape[-1], shape[:-1])])


def test_a_label_that_is_no_class_panics():
    with panics("the label 100 is not one of the 100 classes"):
        ops.cross_entropy(dev(floats(2, 100)), dev([3, 100]))


@pytest.mark.parametrize("shape", [(2, 3, 48, 64), (5, 7, 20)])
def test_rotary(shape):
    check("rotary", inputs(np.float32, shape, *[(shape[-2], shape[-1] // 2)] * 2))


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (BF16, (130, 264), (264, 72)),
        (np.float16, (2, 70, 40), (2, 40, 136)),
        (np.float16, (1, 99), (99, 33)),
        (np.float32, (2, 33, 52), (52, 68)),
        (np.float32, (5, 0), (0, 4)),
    ],
)
def test_matmul(dtype, a, b):
    check("matmul", inputs(dtype, a, b))


@pytest.mark.parametrize(
    ("dtype", "q", "kv", "causal"),
    [
        (BF16, (1, 4, 200, 64), (1, 2, 200, 64), True),
        (BF16, (1, 1, 270, 32), (1, 1, 130, 32), False),
        (np.float16, (2, 1, 30, 40), (2, 1, 150, 40), False),
        (np.float32, (1, 2, 50, 16), (1, 1, 37, 16), True),
    ],
)
def test_attention(dtype, q, kv, causal):
    check("attention", inputs(dtype, q, kv, kv), causal=causal)


ON_HOPPER = pytest.mark.parametrize(
    "tile_device", [None, pytest.param("sm_90", marks=pytest.mark.needs_rust)], indirect=True
)


@ON_HOPPER
@pytest.mark.parametrize("size", [1, 1e5], ids=["usual scores", "huge scores"])
def test_one_query_of_grouped_heads_splits_its_keys(size):
    q, k, v = inputs(BF16, (1, 6, 1, 64), *[(1, 2, 4100, 64)] * 2)
    q, k = ((each * size).astype(BF16) for each in (q, k))
    assert tilings.split_keys("bf16", 2, 3, 4100, 64, 132, False)["spread"] > 1
    out, lse = ops.attention(dev(q), dev(k), dev(v), causal=True, return_lse=True)
    q, k, v = (each.astype("f8") for each in (q, k, v))
    expected = references.attention(q, k, v, causal=True)
    np.testing.assert_allclose(out.numpy().astype("f8"), expected, atol=1e-2 * np.abs(expected).max())
    scores = q @ k.repeat(3, axis=1).swapaxes(2, 3) / 8
    np.testing.assert_allclose(lse.numpy(), np.logaddexp.reduce(scores, axis=3), rtol=1e-4)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_attention_with_a_scale_that_is_not_positive(scale):
    q, k, v = inputs(BF16, (1, 4, 200, 64), *[(1, 2, 200, 64)] * 2)
    result = ops.attention(dev(q), dev(k), dev(v), causal=True, scale=scale).numpy()
    expected = references.attention(q.astype("f8") * scale * 8, k.astype("f8"), v.astype("f8"), causal=True)
    np.testing.assert_allclose(result.astype("f8"), expected, atol=0.03)


def test_wrong_shapes_and_types_are_named():
    with pytest.raises(rutile.LaunchError, match=r"matmul needs .* \(2, 3\), \(4, 5\)"):
        ops.matmul(rutile.zeros((2, 3)), rutile.zeros((4, 5)))
    with pytest.raises(rutile.LaunchError, match="not int32"):
        ops.softmax(rutile.zeros(3, "i4"))


@pytest.mark.parametrize("tile_device", [None], indirect=True)
@pytest.mark.usefixtures("host_arrays")
def test_subclasses_of_numpys_arrays(tile_device):
    x = np.ones((2, 4), "f4")
    assert ops.add(x, np.ma.array(x, mask=False)).tolist() == (x + x).tolist()
    assert ops.add(x.view(np.matrix), x).tolist() == (x + x).tolist()
    assert ops.matmul(x.view(np.matrix), x.T).tolist() == (x @ x.T).tolist()


def test_bad_arguments_are_named():
    x, heads = np.ones((2, 4), "f4"), np.ones((1, 1, 2, 4), "f4")
    for call, message in [
        (lambda: ops.add(x, np.ma.array(x, mask=True)), "ignore the mask"),
        (lambda: ops.softmax_backward([1.0], x), "not a list"),
        (lambda: ops.layer_norm(x, x[0], None), "not a NoneType"),
        (lambda: ops.rms_norm(x, x[0], None), "a number as `eps`"),
        (lambda: ops.rms_norm(x, x[0], np.ma.masked), "a number as `eps`"),
        (lambda: ops.attention(heads, heads, heads, scale="0.5"), "a number as `scale`"),
        (lambda: ops.attention(heads, heads, heads, scale=1e39), "`scale` to be finite"),
        (lambda: ops.attention(heads, heads, heads, causal="no"), "True or False as `causal`"),
        (lambda: ops.attention(heads, heads, heads, causal=np.tri(2, dtype=bool)), "True or False as `causal`"),
    ]:
        with pytest.raises(rutile.LaunchError, match=message):
            call()


@pytest.mark.slow
def test_the_benchmarks_instances(tile_device):
    """This also prepares them for a machine without Rust."""
    if tile_device:
        pytest.skip("they are too large to emulate quickly")
    for n in tiles.ROW_LENGTHS:
        x, weight, bias = inputs(BF16, (8, n), (n,), (n,))
        for name, rest in zip(tiles.ROW_OPERATIONS, ([], [weight], [weight, bias], [np.arange(8)]), strict=True):
            check(name, [x, *rest])
    check("add", inputs(np.float32, (64, 64), (64, 64)))
    check("transpose", inputs(np.float32, (64, 64)))
    if os.environ.get("RUTILE_PREBUILD"):
        matmuls.prepare()
        gradients.prepare()
        with contextlib.suppress(Unavailable):
            cutile.prepare()
