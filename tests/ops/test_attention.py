"""Masks, lengths, windows, caps, packed sequences and paged caches, against NumPy in double precision.

Each case needs kernels of its own, so most run only on a GPU, or with `RUTILE_TEST_HEAVY=1`.
"""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.ops import operation, tilings
from tests.support import dev, floats, heavy, on_gpu, panics

pytestmark = pytest.mark.filterwarnings("error")

BF16 = ml_dtypes.bfloat16
TOLERANCES = {np.float32: 2e-5, np.float16: 3e-3, BF16: 2e-2}


def inputs(dtype, *shapes):
    return [floats(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def reference(grad, q, k, v, causal=False, mask=None, lengths=None, window=None, soft_cap=None):
    """Gives the result, `lse`, and the gradients of `q`, `k` and `v`."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5
    lengths = np.reshape(k.shape[2] if lengths is None else lengths, (-1, 1, 1, 1))
    key = np.arange(k.shape[2])
    grad, q = grad.astype("f8"), q.astype("f8")
    keys, values = (np.where(key[:, None] < lengths, x.astype("f8"), 0).repeat(group, 1) for x in (k, v))
    scores, slopes = q @ keys.mT * scale, 1
    if soft_cap:
        scores, slopes = soft_cap * np.tanh(scores / soft_cap), np.cosh(scores / soft_cap) ** -2
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype("f8")
    end = lengths - np.arange(q.shape[2])[::-1, None] * causal
    scores = np.where((key < end) & (key >= end - (window or 1 << 30)), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, 3, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0))
    out = weights @ values
    grad_scores = weights * (grad @ values.mT - (grad * out).sum(3, keepdims=True)) * slopes * scale
    shared = [x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2) for x in (grad_scores.mT @ q, weights.mT @ grad)]
    return out, lse[..., 0], grad_scores @ keys, *shared


def compare(results, expected, dtype):
    for result, wanted in zip(results, expected, strict=True):
        tolerance = TOLERANCES[dtype] * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result.numpy().astype("f8"), wanted, rtol=0, atol=tolerance)


def enlarge(q, k):
    """Small integers times a power of two have exact products, so many scores tie and the rest are far apart."""
    for x in (q, k):
        x[...] = np.sign(np.round(x.astype("f4"))) * 2.0**12


def check_batch(dtype, q, kv, value_size=None, deterministic=True, backward=True, huge=False, **options):
    """The heads are views, as they come from a model's projections. Whatever is past a length is NaN."""
    value_size = value_size or q[3]
    arrays = inputs(dtype, (*q[:3], value_size), q, kv, (*kv[:3], value_size))
    if huge:
        enlarge(arrays[1], arrays[2])
    for sequence, length in enumerate(options.get("lengths", ())):
        arrays[2][sequence, :, length:] = arrays[3][sequence, :, length:] = np.nan
    expected = reference(*arrays, **options)
    grad, *qkv = (dev(x.swapaxes(1, 2)).swapaxes(1, 2) for x in arrays)
    options = {name: dev(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    results = ops.attention(*qkv, return_lse=True, **options)
    if backward:
        results += ops.attention_backward(grad, *qkv, *results, deterministic=deterministic, **options)
    compare(results, expected[: len(results)], dtype)


def seen(*shape):
    """Makes a mask whose first row hides everything."""
    mask = floats(*shape, seed=7) > -0.5
    mask.reshape(-1, shape[-1])[0] = False
    return mask


def bias(dtype, *shape):
    return np.where(seen(*shape), floats(*shape, seed=8), -np.inf).astype(dtype)


@pytest.mark.parametrize(
    ("causal", "window", "lengths"), [(True, 40, [100, 0, 33]), (True, None, [7, 64, 100]), (False, None, [1, 99, 32])]
)
def test_all_options_together(causal, window, lengths):
    options = {"mask": seen(3, 1, 72, 100), "lengths": np.array(lengths), "window": window, "soft_cap": 2.0}
    check_batch(np.float32, (3, 4, 72, 24), (3, 2, 100, 24), 12, causal=causal, **options)


def test_huge_scores_under_all_options():
    """The cap is so high that it hardly changes a score."""
    options = {"mask": seen(3, 1, 72, 100), "lengths": np.array([100, 0, 33]), "window": 40, "soft_cap": 2.0**27}
    check_batch(np.float32, (3, 4, 72, 24), (3, 2, 100, 24), 12, causal=True, huge=True, **options)


@heavy
@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_mask_of_the_lowest_number_hides_keys_in_either_backward_pass(dtype, huge):
    arrays, mask = inputs(dtype, *[(1, 2, 150, 64)] * 4), seen(150, 150)
    if huge:
        enlarge(arrays[1], arrays[2])
    (grad, *qkv), lowest = map(dev, arrays), dev(np.where(mask, 0, ml_dtypes.finfo(dtype).min).astype(dtype))
    results = ops.attention(*qkv, mask=lowest, return_lse=True)
    compare(
        [*results, *ops.attention_backward(grad, *qkv, *results, mask=lowest)], reference(*arrays, mask=mask), dtype
    )


@heavy
@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (BF16, 128, {"mask": seen(2, 1, 1, 400), "causal": True}),
        (BF16, 64, {"mask": seen(2, 1, 300, 400)}),
        (BF16, 128, {"mask": bias(BF16, 4, 300, 400)}),
        (BF16, 128, {"mask": bias(np.float32, 300, 400)}),
        (BF16, 128, {"lengths": np.array([131, 0], "i4"), "causal": True}),
        (np.float16, 64, {"window": 150, "causal": True}),
        (BF16, 256, {"soft_cap": 3.0, "window": 129, "causal": True}),
        (BF16, 192, {"value_size": 128, "causal": True}),
    ],
)
def test_each_option_in_16_bits(dtype, size, options):
    check_batch(dtype, (2, 4, 300, size), (2, 2, 400, size), **options)


@pytest.mark.parametrize("lengths", [[1100, 0], [3, 700]])
def test_one_query_splits_its_keys(lengths):
    assert tilings.split_keys("f32", 4, 3, 1100, 16, 0, False)["spread"] > 1
    options = {"mask": seen(2, 6, 1, 1100), "lengths": np.array(lengths), "window": 1030, "causal": True}
    check_batch(np.float32, (2, 6, 1, 16), (2, 2, 1100, 16), backward=False, **options)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        pytest.param(np.float32, 16, marks=pytest.mark.slow),
        *(pytest.param(BF16, size, marks=heavy) for size in (64, 72, 128)),
    ],
)
def test_the_backward_pass_with_atomic_sums(dtype, size):
    check_batch(dtype, (2, 4, 201, size), (2, 2, 270, size), deterministic=False)


@pytest.mark.slow
@pytest.mark.needs_rust
def test_a_product_takes_the_registers_of_those_that_are_dead():
    """All five accumulators of the atomic backward pass would need four warpgroups, which then spill."""
    kernel = operation.kernels().attention_grad_atomic
    ptx = kernel.specialize(E="bf16", BM=64, BN=128, D=128, RAGGED=False).ptx("sm_90")
    assert re.search(r"\.(req|max)ntid 384", ptx)


@heavy
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    check_batch(np.float32, (1, 2, queries, 16), (1, 2, keys, 16), mask=np.ones((queries, keys), bool))


def check_packed(dtype, lengths, size=16, value_size=16, huge=(), **options):
    """The second sequence is all NaN, which must not reach its neighbours."""
    starts, tokens = np.cumsum([0, *lengths]), sum(lengths)
    arrays = inputs(dtype, (tokens, 4, value_size), (tokens, 4, size), (tokens, 2, size), (tokens, 2, value_size))
    for sequence in huge:
        enlarge(*(x[starts[sequence] : starts[sequence + 1]] for x in arrays[1:3]))
    for array in arrays:
        array[starts[1] : starts[2]] = np.nan
    grad, *qkv = map(dev, arrays)
    out, lse = ops.packed_attention(*qkv, dev(starts), return_lse=True, **options)
    results = out, lse.swapaxes(0, 1), *ops.packed_attention_backward(grad, *qkv, dev(starts), out, lse, **options)
    for start, end in itertools.pairwise(starts):
        if start < end and start != starts[1]:
            expected = reference(*(x[None, start:end].swapaxes(1, 2) for x in arrays), **options)
            if end - start == 1:  # The gradients of `q` and `k` are zero but for rounding.
                compare([results[0][start:end]], [expected[0][0].swapaxes(0, 1)], dtype)
            else:
                compare([x[start:end] for x in results], [x[0].swapaxes(0, 1) for x in expected], dtype)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 20}])
def test_packed_sequences(options):
    check_packed(np.float32, [37, 5, 0, 130, 1, 64, 0], **options)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 20}])
@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 16), pytest.param(BF16, 128, marks=heavy)])
def test_huge_scores_in_some_packed_sequences(dtype, size, options):
    check_packed(dtype, [70, 5, 0, 130, 37, 45], size, size, huge=[0, 3, 5], **options)


@pytest.mark.parametrize("starts", [[0], pytest.param([0, 0, 0], marks=heavy)])
def test_no_packed_tokens(starts):
    x = rutile.zeros((0, 4, 16))
    assert ops.packed_attention(x, x, x, dev(np.array(starts))).shape == x.shape


def test_more_packed_sequences_than_one_block_plans():
    check_packed(np.float32, [40, 2, *[0, 3, 9] * 100], causal=True)


@heavy
@pytest.mark.parametrize(
    ("size", "value_size", "options"),
    [(128, 128, {"causal": True}), (64, 64, {}), (192, 128, {"causal": True, "window": 140, "soft_cap": 3.0})],
)
def test_packed_sequences_in_16_bits(size, value_size, options):
    check_packed(BF16, [137, 50, 0, 400, 1, 256], size, value_size, **options)


def paged(dtype, lengths, page, size, value_size, capacity):
    """Appends sequences to caches of NaN. Gives their keys and values, and the arguments that describe the caches."""
    batch, longest, count = len(lengths), max(lengths), -(-capacity // page)
    table = np.random.default_rng(0).permutation(batch * count).reshape(batch, count).astype("i4")
    table[np.arange(count) * page >= np.array(lengths)[:, None]] = -7
    k, v = inputs(dtype, (batch, 2, longest, size), (batch, 2, longest, value_size))
    caches = [dev(np.full((batch * count, page, 2, width), np.nan, dtype)) for width in (size, value_size)]
    padded_left = [np.stack([np.roll(x[s], longest - n, 1) for s, n in enumerate(lengths)]) for x in (k, v)]
    ops.append_to_cache(*caches, *map(dev, padded_left), dev(table), dev(np.array(lengths)))
    assert np.isfinite(caches[0].numpy().astype("f4")).sum() == sum(lengths) * 2 * size
    return k, v, (*caches, dev(table), dev(np.array(lengths)))


@pytest.mark.parametrize(
    ("dtype", "queries", "page", "size", "value_size", "options"),
    [
        (np.float32, 1, 16, 16, 16, {}),
        (np.float32, 1, 16, 16, 16, {"window": 550}),
        (np.float32, 5, 16, 16, 16, {}),
        pytest.param(BF16, 1, 16, 128, 128, {}, marks=heavy),
        pytest.param(BF16, 1, 1, 64, 64, {"window": 50}, marks=heavy),
        pytest.param(np.float16, 200, 24, 96, 64, {"soft_cap": 3.0}, marks=heavy),
    ],
)
def test_a_paged_cache(dtype, queries, page, size, value_size, options):
    lengths = [600, 0, 3, 64]
    k, v, cache = paged(dtype, lengths, page, size, value_size, 640)
    grad, q = inputs(dtype, (4, 6, queries, value_size), (4, 6, queries, size))
    expected = reference(grad, q, k, v, causal=True, lengths=lengths, **options)
    compare(ops.paged_attention(dev(q), *cache, return_lse=True, **options), expected[:2], dtype)


@heavy
@pytest.mark.parametrize(("size", "page", "options"), [(128, 64, {}), (64, 64, {"soft_cap": 3.0})])
def test_whole_pages(size, page, options):
    """On Hopper, a block takes all the heads of these. The table's room for many positions leads to that."""
    assert tilings.whole_pages("bf16", (4, 2, 3), 1280, page, size, 132)
    lengths = [600, 0, 3, 64]
    k, v, cache = paged(BF16, lengths, page, size, size, 1280)
    grad, q = inputs(BF16, *[(4, 6, 1, size)] * 2)
    expected = reference(grad, q, k, v, lengths=lengths, **options)
    compare(ops.paged_attention(dev(q), *cache, return_lse=True, **options), expected[:2], BF16)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 7, 50])
def test_blocks_share_out_whole_pages_of_many_sequences(monkeypatch, blocks):
    """There are more sequences than the kernel sums at once, and more parts of the long ones than it merges at once."""
    tiling = {"BM": 16, "BN": 32, "KV_HEADS": 2, "blocks": blocks, "parts": 2}
    monkeypatch.setattr(tilings, "whole_pages", lambda *_: tiling)
    lengths = [0, 320, *[0, 3, 16, 17] * 70, 300, 0]
    k, v, cache = paged(np.float32, lengths, 16, 16, 16, 320)
    grad, q = inputs(np.float32, *[(len(lengths), 6, 1, 16)] * 2)
    expected = reference(grad, q, k, v, lengths=lengths)
    compare(ops.paged_attention(dev(q), *cache, return_lse=True), expected[:2], np.float32)
    for length, message in [(321, r"`lengths\[280\]` is 321"), (-1, "is -1"), (17, "has the page -7")]:
        cache[3][280] = length
        with panics(message):
            ops.paged_attention(dev(q), *cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "value_size", "options"), [(64, 64, {}), pytest.param(96, 128, {"soft_cap": 3.0}, marks=heavy)]
)
def test_few_keys(monkeypatch, size, value_size, options):
    """On Hopper, a block takes one head of these. Elsewhere the test asks for that."""
    tiling = tilings.few_keys("bf16", 24, 320, max(size, value_size), 132)
    assert tiling
    monkeypatch.setattr(tilings, "few_keys", lambda *_: tiling)
    lengths = [300, 0, 3, 256]
    k, v, cache = paged(BF16, lengths, 16, size, value_size, 320)
    grad, q = inputs(BF16, (4, 6, 1, value_size), (4, 6, 1, size))
    expected = reference(grad, q, k, v, lengths=lengths, **options)
    compare(ops.paged_attention(dev(q), *cache, return_lse=True, **options), expected[:2], BF16)
    for length, message in [((1 << 32) + 3, "is 4294967299"), (321, "is 321"), (-1, "is -1"), (17, "the page -7")]:
        cache[3][2] = length
        with panics(message):
            ops.paged_attention(dev(q), *cache, **options)


@pytest.mark.slow
@pytest.mark.needs_rust
def test_whole_pages_as_lowered_for_hopper(monkeypatch, machine_code_searched):
    for name, value in {"RUTILE_EMULATE": "sm_90", "RUTILE_DEVICE": "cpu"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tilings, "_NOMINAL_MULTIPROCESSORS", 2)  # That leaves few blocks to emulate.
    test_whole_pages(128, 64, {})


def test_bad_lengths_pages_and_starts_are_named():
    _, _, (k_cache, v_cache, table, lengths) = paged(np.float32, [600, 0, 3, 64], 16, 16, 16, 640)
    q, new = rutile.zeros((4, 6, 1, 16)), rutile.zeros((4, 2, 1, 16))
    for length, message in [
        (641, r"`lengths\[2\]` is 641, but must be from 0 to 640"),
        ((1 << 32) + 3, "is 4294967299"),
        (-1, "is -1"),
        (17, "`page_table` has the page -7, but the cache has 160 pages"),
    ]:
        lengths[2] = length
        with panics(message):
            ops.paged_attention(q, k_cache, v_cache, table, lengths)
        with panics(message):
            ops.append_to_cache(k_cache, v_cache, new, new, table, lengths)
    x = rutile.zeros((8, 4, 16))
    for starts, message in [([0, 5, 3, 8], "goes from 5 to 3"), ([0, 7], "8 tokens, but it runs from 0 to 7")]:
        with panics(message):
            ops.packed_attention(x, x, x, dev(np.array(starts)))


def test_bad_arguments_are_named():
    x, one, table = np.ones((1, 2, 3, 4), "f4"), np.ones(1, "i4"), np.ones((1, 1), "i4")
    for call, message in [
        (lambda: ops.attention(x, x, x, mask=np.ones((2, 3), bool)), "a `mask` that broadcasts"),
        (lambda: ops.attention(x, x, x, mask=table), "a `mask` of bool, .* not int32"),
        (lambda: ops.attention(x, x, x, lengths=[3]), "not a list"),
        (lambda: ops.attention(x, x, x, lengths=one.astype("f4")), "int32 or int64 as `lengths`"),
        (lambda: ops.attention(x, x, x, lengths=table), "one of `lengths` for each sequence"),
        (lambda: ops.attention(x, x, x, window=2), "`causal=True` with a `window`"),
        (lambda: ops.attention(x, x, x, window=0, causal=True), "positive integer as `window`"),
        (lambda: ops.attention(x, x, x, soft_cap=0), "`soft_cap` to be positive"),
        (lambda: ops.attention(x, x[..., :2], x), "queries and keys of one size"),
        (lambda: ops.packed_attention(x[0], x[0], x[0], one), "where the last ends"),
        (lambda: ops.paged_attention(x, x, x, table, one), "a multiple of the keys' heads"),
        (lambda: ops.paged_attention(x, x, x, one, one), "a row of `page_table` for each sequence"),
        (lambda: ops.append_to_cache(x, x, x.swapaxes(1, 2), x, table, one), "as in the caches"),
    ]:
        with pytest.raises(rutile.LaunchError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=heavy)])
def test_under_autograd(compiled):
    torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")
    attend, device = torch.nn.functional.scaled_dot_product_attention, "cuda" if on_gpu() else "cpu"
    torch.manual_seed(0)
    q, k, v = (torch.randn(40, heads, 16, device=device, requires_grad=True) for heads in (4, 2, 2))
    starts, key = torch.tensor([0, 9, 40], device=device), torch.arange(40, device=device)
    mask = ((key < 9) == (key[:, None] < 9)) & (key <= key[:, None])

    def batch(function, *arrays, **options):
        return function(*(x.transpose(0, 1)[None] for x in arrays), **options)[0].transpose(0, 1)

    expected = batch(attend, q.double(), k.double(), v.double(), attn_mask=mask, enable_gqa=True)
    grad = torch.randn_like(q)
    expected = expected, *torch.autograd.grad(expected, (q, k, v), grad.double())
    for ours in (
        lambda: ops.packed_attention(q, k, v, starts, causal=True),
        lambda: batch(ops.attention, q, k, v, mask=mask),
    ):
        out = (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)()
        for result, wanted in zip((out, *torch.autograd.grad(out, (q, k, v), grad)), expected, strict=True):
            torch.testing.assert_close(result, wanted.float(), atol=2e-5, rtol=0)


@heavy
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_of_decoding_on_tensors(compiled):
    torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")
    device = "cuda" if on_gpu() else "cpu"
    torch.manual_seed(0)
    caches, (q, k, v) = torch.randn(2, 3, 16, 2, 16, device=device), torch.randn(3, 1, 2, 1, 16, device=device)
    table, lengths = torch.tensor([[2, 0]], device=device), torch.tensor([20], device=device)
    k_cache, v_cache = (each.clone() for each in caches)

    def step():
        ops.append_to_cache(k_cache, v_cache, k, v, table, lengths)
        return ops.paged_attention(q, k_cache, v_cache, table, lengths)

    out = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)()
    earlier = caches[:, table[0]].flatten(1, 2)[:, None, :19].transpose(2, 3)
    keys, values = torch.cat([earlier, torch.stack([k, v])], 3)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, keys, values))
    assert torch.equal(k_cache[0, 3], k[0, :, 0])
