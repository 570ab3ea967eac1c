"""The operations of language models, other than attention, against NumPy in double precision."""

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile import ops
from rutile_benchmarks.peers import references
from tests.support import dev, floats, panics

pytestmark = pytest.mark.filterwarnings("error")

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def inputs(*shapes):
    return [floats(*shape, seed=seed).astype(BF16) for seed, shape in enumerate(shapes)]


def exact(array):
    return np.asarray(array).astype("f8")


def integers(high, *shape, low=0):
    return np.random.default_rng(0).integers(low, high, shape)


def check(result, expected, tolerance=1e-2):
    assert result.shape == expected.shape
    np.testing.assert_allclose(exact(result), expected, atol=tolerance * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    ("shape", "tables"),
    [
        ((2, 3, 37), (2, 1, 37)),
        ((2, 37, 3), (2, 37, 1)),
        ((2, 3, 1), (2, 1, 1)),
        ((2, 2, 3, 5), (2, 1, 1, 5)),
        ((2, 0, 3), (2, 0, 1)),
        ((), ()),
    ],
)
def test_rotary_at_each_sequences_own_positions(shape, tables):
    x, cos, sin = inputs((*shape, 40), (50, 20), (50, 20))
    positions = integers(50, *tables)
    expected = references.rotary(exact(x), exact(cos[positions]), exact(sin[positions]))
    check(ops.rotary(dev(x), dev(cos[positions]), dev(sin[positions])), expected)
    check(ops.rotary(dev(x), dev(cos), dev(sin), dev(positions)), expected)


def test_rotary_reads_a_transposed_part_of_an_array():
    x, cos, sin = inputs((2, 9, 5, 40), (9, 20), (9, 20))
    expected = references.rotary(exact(x[:, :, 1:4].swapaxes(1, 2)), exact(cos), exact(sin))
    check(ops.rotary(dev(x)[:, :, 1:4].swapaxes(1, 2), dev(cos), dev(sin)), expected)


@pytest.mark.parametrize("shape", [(3, 7, 100), (0, 100)])
@pytest.mark.parametrize("size", [1, 1e30], ids=["usual", "huge"])
def test_add_rms_norm(shape, size):
    x, residual, weight = inputs(shape, shape, shape[-1:])
    x = (x * size).astype(BF16)
    out, total = ops.add_rms_norm(dev(x), dev(residual), dev(weight))
    np.testing.assert_array_equal(total.numpy(), x + residual)
    check(out, references.rms_norm(exact(x + residual), exact(weight)))


@pytest.mark.parametrize("rows", [5, 0])
def test_swiglu_of_the_halves_of_one_array(rows):
    (x,) = inputs((rows, 602))
    x[:, :2] = -200, 200
    gate, up = np.split(exact(x), 2, axis=1)
    result = exact(ops.swiglu(dev(x)[:, :301], dev(x)[:, 301:]))
    np.testing.assert_allclose(result, gate / (1 + np.exp(-gate)) * up, rtol=1e-2, atol=1e-30)


@pytest.mark.parametrize("shape", [(3, 7), (0,), ()])
def test_embedding(shape):
    (table,), ids = inputs((50, 310)), integers(50, *shape)
    np.testing.assert_array_equal(ops.embedding(dev(table)[:, :300], dev(ids)).numpy(), table[ids][..., :300])


@pytest.mark.parametrize("index", [-1, 50, 1 << 32])
def test_an_index_outside_its_table_panics(index):
    table, x = map(dev, inputs((50, 20), (2, 40)))
    with panics(f"the index {index} is outside a table of 50 rows"):
        ops.embedding(table, dev([3, index]))
    with panics(f"the index {index} is outside a table of 50 rows"):
        ops.rotary(x, table, table, dev([3, index]))


def chances(logits, temperature=1.0, top_k=None, top_p=1.0):
    ordered = np.sort(logits)[::-1][:top_k]
    ordered = np.sort(logits[logits >= ordered[-1]])[::-1]
    before = np.cumsum(references.softmax(ordered / temperature))[:-1]
    least = ordered[np.count_nonzero(before < top_p)]
    return references.softmax(np.where(logits >= least, logits / temperature, -np.inf))


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 1}, {"top_k": 40, "temperature": 3}, {"top_p": 0.6}, {"top_k": 2400, "top_p": 0.3}]
)
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_sample_inverts_the_distribution_of_the_kept_words(dtype, options):
    logits = (floats(2500) * 3 - 12).astype(dtype)
    logits[::7] = -np.inf
    draws = np.linspace(0, 1, 41, dtype="f4")
    words = ops.sample(dev(np.tile(logits, (41, 1))), dev(draws), **options).numpy()
    wanted = chances(exact(logits), **options)
    ends = np.cumsum(wanted)[words]
    assert np.all(wanted[words] > 0)
    assert np.all((ends - wanted[words] - 1e-5 <= draws) & (draws <= ends + 1e-5))


@pytest.mark.parametrize("shape", [(2, 3, 2500), (2, 70001), (0, 5)])
def test_sample_without_chance_takes_the_first_of_the_likeliest(shape):
    logits = np.minimum(floats(*shape) - 9, -5.5).astype(BF16)
    np.testing.assert_array_equal(ops.sample(dev(logits)).numpy(), exact(logits).argmax(-1))
    cold = ops.sample(dev(logits), rutile.zeros(shape[:-1]), temperature=0)
    np.testing.assert_array_equal(cold.numpy(), exact(logits).argmax(-1))


@pytest.mark.parametrize("row", [[-np.inf, -np.inf], [0, np.inf], [0, np.nan]])
def test_sample_panics_if_a_row_is_no_distribution(row):
    with panics("the greatest logit of row 1 is not finite"):
        ops.sample(dev([[0, 1], row], "f4"), rutile.zeros(2))


@pytest.mark.parametrize("layout", ["channels last", "gaps", "a transposed gradient"])
def test_adamw_takes_any_strides(layout):
    def laid_out(values, is_grad=False):
        if layout == "gaps":
            return dev(np.repeat(values, 2, axis=2))[:, :, ::2]
        is_turned = layout == "channels last" or is_grad
        return dev(values.swapaxes(1, 2).copy()).swapaxes(1, 2) if is_turned else dev(values)

    start, grad = floats(2, 3, 5), floats(2, 3, 5, seed=1)
    parameter, mean, variance = map(laid_out, (start, 0 * start, 0 * start))
    ops.adamw([parameter], [laid_out(grad.astype(BF16), True)], [mean], [variance], 1, lr=0.1, weight_decay=0)
    check(parameter, exact(start) - 0.1 * np.sign(grad), 1e-5)
    check(mean, 0.1 * exact(grad.astype(BF16)), 1e-5)


def test_adamw_takes_three_steps():
    shapes = (3, 1500), (7,), (0, 2), ()
    expected = [[exact(floats(*shape)), np.zeros(shape), np.zeros(shape)] for shape in shapes]
    parameters, means, variances = ([dev(item[part], "f4") for item in expected] for part in range(3))
    for step in (1, 2, 3):
        grads = [floats(*shape, seed=step).astype(BF16) for shape in shapes]
        given = [dev(grads[0]), None if step == 2 else dev(grads[1]), *map(dev, grads[2:])]
        ops.adamw(parameters, given, means, variances, step, lr=0.1, betas=(0.8, 0.9), weight_decay=0.5)
        for item, grad in zip(expected, given, strict=True):
            if grad is not None:
                m, v = 0.8 * item[1] + 0.2 * exact(grad), 0.9 * item[2] + 0.1 * exact(grad) ** 2
                item[:] = item[0] * 0.95 - 0.1 * m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.9**step)) + 1e-8), m, v
    for results, item in zip(zip(parameters, means, variances, strict=True), expected, strict=True):
        for result, wanted in zip(results, item, strict=True):
            check(result, np.asarray(wanted), 1e-5)


@pytest.mark.parametrize("shape", [(3, 50), (0,)])
def test_linear_cross_entropy(shape):
    x, weight = inputs((*shape, 24), (2101, 24))
    labels = integers(2101, *shape, low=-500)
    losses = references.cross_entropy(exact(x) @ exact(weight).T, labels)
    arrays = dev(x), dev(weight), dev(labels)
    check(ops.linear_cross_entropy(*arrays, "none"), losses)
    check(ops.linear_cross_entropy(*arrays, "sum"), np.asarray(losses.sum()), 1e-3)
    mean = losses[labels >= 0].mean() if labels.size else np.nan
    np.testing.assert_allclose(ops.linear_cross_entropy(*arrays).numpy(), mean, rtol=1e-3)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("tokens", [(2, 21), (0,)])
def test_route(tokens, normalize):
    logits = np.round(floats(*tokens, 20) * 2 - 9).astype(BF16)
    weights, experts = ops.route(dev(logits), 3, normalize)
    chosen = np.argsort(-exact(logits), stable=True)[..., :3]
    np.testing.assert_array_equal(experts.numpy(), chosen)
    shares = np.take_along_axis(references.softmax(exact(logits)), chosen, -1)
    check(weights, shares / shares.sum(-1, keepdims=True) if normalize else shares, 1e-5)


@pytest.mark.parametrize("tile_device", [None, pytest.param("sm_90", marks=pytest.mark.needs_rust)], indirect=True)
@pytest.mark.parametrize("tokens", [700, 3, 0])
def test_expert_matmul(tile_device, tokens):
    x, own, weights = inputs((tokens, 72), (tokens, 3, 72), (6, 40, 72))
    experts = np.array([0, 0, 0, 2, 3, 5])[integers(6, tokens, 3)]
    chosen, matrices = exact(weights)[experts], dev(weights).swapaxes(1, 2)
    check(ops.expert_matmul(dev(x), matrices, dev(experts)), np.einsum("tk,tcnk->tcn", exact(x), chosen))
    check(ops.expert_matmul(dev(own), matrices, dev(experts)), np.einsum("tck,tcnk->tcn", exact(own), chosen))


def test_an_expert_that_does_not_exist_panics():
    x, weights = map(dev, inputs((1, 8), (6, 8, 8)))
    with panics("the expert 6 is not one of the 6 experts"):
        ops.expert_matmul(x, weights, dev([[0, 6]]))


def unscaled(numbers, scales, height, width):
    return exact(numbers) * exact(scales).repeat(height, 0).repeat(width, 1)[: len(numbers), : numbers.shape[1]]


@pytest.mark.parametrize("rows", [150, 0])
def test_fp8_in_blocks(rows):
    a, b = inputs((rows, 304), (200, 304))
    a[:, 128:256], b[128:] = a[:, 128:256] * 50, b[128:] / 50
    a[:1] = 0
    left, right = ops.quantize_fp8(dev(a)), ops.quantize_fp8(dev(b), (128, 128))
    factors = unscaled(*left, 1, 128), unscaled(*right, 128, 128)
    for factor, original in zip(factors, (a, b), strict=True):
        np.testing.assert_allclose(factor, exact(original), rtol=1 / 16, atol=1e-3)
    assert np.abs(exact(right[0])[128:, 256:]).max() == 448
    check(ops.fp8_matmul(*left, *right), factors[0] @ factors[1].T)


def test_fp8_with_scales_for_a_tensor_and_for_rows():
    a, b, scales = floats(5, 304).astype(FP8), floats(200, 304, seed=1).astype(FP8), floats(200, 1)
    result = ops.fp8_matmul(dev(a), dev([[3]], "f4"), dev(b), dev(scales), np.float32)
    check(result, 3 * exact(a) @ (exact(b) * scales).T, 1e-3)


@pytest.mark.parametrize("tile_device", [None, pytest.param("sm_90", marks=pytest.mark.needs_rust)], indirect=True)
def test_int4(tile_device):
    x, weight = inputs((3, 1088), (70, 1088))
    weight[0] = 0
    packed, scales = ops.quantize_int4(dev(weight), 64)
    numbers = np.stack([packed.numpy() << 4, packed.numpy()], -1).view("i1").reshape(70, -1) >> 4
    restored = unscaled(numbers, scales, 1, 64)
    assert np.all(np.abs(restored - exact(weight)) <= exact(scales).repeat(64, 1) / 2)
    assert np.all(np.abs(numbers[1:]).reshape(-1, 64).max(1) == 7)
    check(ops.int4_matmul(dev(x), packed, scales), exact(x) @ restored.T)
    assert ops.int4_matmul(dev(x[:0]), packed, scales).shape == (0, 70)
    weight[5, 9] = np.nan
    assert np.isnan(ops.int4_matmul(dev(x), *ops.quantize_int4(dev(weight), 64)).numpy()[:, 5]).all()


def test_bad_arguments_are_named():
    x, ids, fp8 = np.ones((2, 4), "f4"), np.zeros(2, "i4"), np.ones((2, 4), FP8)
    for call, message in [
        (lambda: ops.rotary(x, x, x), r"tables of \[..., size / 2\]"),
        (lambda: ops.rotary(x, x[:, :2], x[:, :2], ids.astype("f4")), "int32 or int64 as `positions`"),
        (lambda: ops.rotary(x, x[:, :2], x[:, :2], np.zeros(3, "i4")), "positions that broadcast"),
        (lambda: ops.add_rms_norm(x, x[:1], x[0]), "one shape"),
        (lambda: ops.swiglu(x, x.astype("f2")), "one dtype"),
        (lambda: ops.embedding(x[0], ids), r"\[words, width\]"),
        (lambda: ops.sample(x, x[0]), r"`uniform` to be f32 of shape \(2,\)"),
        (lambda: ops.sample(x, x[:, 0], top_k=0), "a positive integer as `top_k`"),
        (lambda: ops.sample(x, x[:, 0], top_p=0), "0 < top_p <= 1"),
        (lambda: ops.adamw([x], [x[0]], [x], [x], 1), "one shape"),
        (lambda: ops.swiglu(x[0, 0, ...], x[0, 0, ...]), "rows of one shape"),
        (lambda: ops.adamw([x], [x], [x], [x], 1, betas=0.9), "two numbers as `betas`"),
        (lambda: ops.adamw([x], [], [x], [x], 1), "lists of one length"),
        (lambda: ops.adamw([x], [x], [x], [x], 0), "a positive integer as `step`"),
        (lambda: ops.linear_cross_entropy(x, x.T, ids), r"weight\[classes, width\]"),
        (lambda: ops.linear_cross_entropy(x, x, ids, "max"), "as `reduction`"),
        (lambda: ops.route(x, 5), "from k = 5"),
        (lambda: ops.expert_matmul(x, x[None], ids[:, None]), r"weights\[count, depth, width\]"),
        (lambda: ops.quantize_fp8(x, (2, 128)), "as `block`"),
        (lambda: ops.fp8_matmul(x, x, x, x), "takes float8_e4m3fn"),
        (lambda: ops.fp8_matmul(fp8, x, fp8, x), "scales of"),
        (lambda: ops.quantize_int4(x), "whole groups of 128"),
        (lambda: ops.int4_matmul(x, x, x), "packed in uint8"),
    ]:
        with pytest.raises(rutile.LaunchError, match=message):
            call()
