"""The checks of `rutile.ops`, against NumPy in double precision. Their shapes make it choose its largest tiles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from rutile import ops
from rutile.conformance.checks import DTYPES, Bench, check, close, equal
from rutile_benchmarks.peers import references

_TOLERANCES = {"f32": 1e-4, "f16": 5e-3, "bf16": 4e-2}


@check("ops: add and transpose")
def copies(bench: Bench) -> None:
    a, b = bench.rng.integers(-99, 99, (2, 150, 1100))
    equal("the sum", ops.add(bench.put(a), bench.put(b)), a + b)
    equal("the transpose", ops.transpose(bench.put(a)), a.T)


@check(
    "ops: matmul of {0}, {1} x {2} x {3}",
    [("f16", 4096, 2560, 136), ("bf16", 520, 520, 264), ("f32", 520, 520, 100), ("f16", 9, 333, 2001)],
)
def matmul(bench: Bench, kind: str, rows: int, columns: int, depth: int) -> None:
    (a, left), (b, right) = bench.normal(kind, rows, depth), bench.normal(kind, depth, columns)
    close("the product", ops.matmul(a, b), left @ right, _TOLERANCES[kind])


@check("ops: matmul's gradients")
def matmul_backward(bench: Bench) -> None:
    on_device, (grad, a, b) = zip(*(bench.normal("f16", 520, 520) for _ in range(3)), strict=True)
    _all_close("ab", ops.matmul_backward(*on_device), [grad @ b.T, a.T @ grad], "f16")


@check("ops: softmax and norms of {0}, in rows of {1:,}", [("f32", 1001), ("f16", 32768), ("bf16", 70000)])
def rows(bench: Bench, kind: str, length: int) -> None:
    on_device, values = zip(*(bench.normal(kind, *shape) for shape in ([5, length], [length], [length])), strict=True)
    for count, name in enumerate(("softmax", "rms_norm", "layer_norm"), 1):
        expected = getattr(references, name)(*values[:count])
        close(f"`{name}`", getattr(ops, name)(*on_device[:count]), expected, _TOLERANCES[kind])


@check("ops: the gradients of softmax and norms")
def rows_backward(bench: Bench) -> None:
    shapes = [40, 2048], [40, 2048], [2048]
    on_device, (grad, x, weight) = zip(*(bench.normal("f32", *shape) for shape in shapes), strict=True)
    expected = x * (grad - (grad * x).sum(1, keepdims=True))
    close("softmax's gradient", ops.softmax_backward(*on_device[:2]), expected, _TOLERANCES["f32"])
    for backward, centres, epsilon in ((ops.rms_norm_backward, 0, 1e-6), (ops.layer_norm_backward, 1, 1e-5)):
        centred, pulled = x - centres * x.mean(1, keepdims=True), grad * weight
        spread = np.sqrt((centred**2).mean(1, keepdims=True) + epsilon)
        unit = centred / spread
        of_x = pulled - centres * pulled.mean(1, keepdims=True) - unit * (pulled * unit).mean(1, keepdims=True)
        _all_close(["x", "weight"], backward(*on_device)[:2], [of_x / spread, (grad * unit).sum(0)], "f32")


@check("ops: cross entropy")
def losses(bench: Bench) -> None:
    (x, inputs), (w, weight), (grad, slopes) = (bench.normal("f16", *s) for s in ([520, 16], [1000, 16], [520]))
    labels, logits = bench.rng.integers(0, 1000, 520), inputs @ weight.T
    expected, operands = references.cross_entropy(logits, labels), (bench.put(logits.astype("f4")), bench.put(labels))
    close("the losses", ops.cross_entropy(*operands), expected, _TOLERANCES["f32"])
    close("the fused losses", ops.linear_cross_entropy(x, w, operands[1], "none"), expected, _TOLERANCES["f16"])
    gradient = (references.softmax(logits) - np.eye(1000)[labels]) * slopes[:, None]
    found = ops.cross_entropy_backward(bench.put(grad.numpy().astype("f4")), *operands)
    close("the gradient", found, gradient, _TOLERANCES["f32"])


def _attend(operands: Iterable[Any], seen: Any) -> tuple[Any, list[Any]]:
    """Gives attention and its gradients, where `seen` says which keys each query sees."""
    q, k, v, grad = operands
    scale = q.shape[-1] ** -0.5
    weights = references.softmax(np.where(seen, q @ k.swapaxes(-1, -2) * scale, -np.inf))
    out = weights @ v
    slopes = weights * (grad @ v.swapaxes(-1, -2) - (grad * out).sum(-1, keepdims=True)) * scale
    return out, [slopes @ k, slopes.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ grad]


def _all_close(names: Any, found: Any, expected: list[Any], kind: str) -> None:
    for name, gradient, values in zip(names, found, expected, strict=True):
        close(f"the gradient of `{name}`", gradient, values, 4 * _TOLERANCES[kind])


@check(
    "ops: {2} attention of {0} and its gradients, with heads of {1}",
    [("f16", 128, "causal"), ("bf16", 64, "plain"), ("f32", 256, "causal"), ("bf16", 256, "masked")],
)
def attention(bench: Bench, kind: str, size: int, form: str) -> None:
    (q, k, v, grad), values = zip(*(bench.normal(kind, 1, 2, 300, size) for _ in range(4)), strict=True)
    random = (bench.rng.random((300, 300)) < 0.7) | np.eye(300, dtype=bool)
    seen = {"causal": np.tri(300, dtype=bool), "masked": random}.get(form, np.True_)
    options: dict[str, Any] = {"mask": bench.put(seen)} if form == "masked" else {"causal": form == "causal"}
    expected, gradients = _attend(values, seen)
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    close("the result", out, expected, 2 * _TOLERANCES[kind])
    found = ops.attention_backward(grad, q, k, v, out, lse, deterministic=form != "plain", **options)
    _all_close("qkv", found, gradients, kind)


@check("ops: attention of many long sequences")
def long_attention(bench: Bench) -> None:
    (q, queries), (k, keys), (v, values) = (bench.normal("f16", 1, 96, length, 128) for length in (1030, 70, 70))
    close("the result", ops.attention(q, k, v), references.attention(queries, keys, values), 2 * _TOLERANCES["f16"])


@check("ops: packed attention of {0} and its gradients, with heads of {1}", [("f16", 128)])
def packed_attention(bench: Bench, kind: str, size: int) -> None:
    (q, k, v, grad), values = zip(*(bench.normal(kind, 300, 2, size) for _ in range(4)), strict=True)
    sequence, starts = np.repeat([0, 1, 2], [170, 3, 127]), bench.put(np.array([0, 170, 173, 300], "i4"))
    seen = np.tri(300, dtype=bool) & (sequence[:, None] == sequence)
    expected, gradients = _attend((each.swapaxes(0, 1) for each in values), seen)
    out, lse = ops.packed_attention(q, k, v, starts, causal=True, return_lse=True)
    close("the result", out, expected.swapaxes(0, 1), 2 * _TOLERANCES[kind])
    found = ops.packed_attention_backward(grad, q, k, v, starts, out, lse, causal=True)
    _all_close("qkv", found, [each.swapaxes(0, 1) for each in gradients], kind)


@check("ops: a paged cache of {0}, with heads of {1}", [("bf16", 128)])
def paged_attention(bench: Bench, kind: str, size: int) -> None:
    table, lengths = bench.rng.permutation(128).reshape(2, 64).astype("i4"), np.array([1000, 37], "i4")
    (k_cache, v_cache), stored = zip(*(bench.normal(kind, 128, 16, 2, size) for _ in range(2)), strict=True)
    (new_k, new_v), added = zip(*(bench.normal(kind, 2, 2, 1, size) for _ in range(2)), strict=True)
    (q, queries), where = bench.normal(kind, 2, 8, 1, size), (bench.put(table), bench.put(lengths))
    ops.append_to_cache(k_cache, v_cache, new_k, new_v, *where)
    found = ops.paged_attention(q, k_cache, v_cache, *where).numpy()
    for number, length in enumerate(lengths):
        earlier = (each[table[number]].reshape(-1, 2, size)[: length - 1].swapaxes(0, 1) for each in stored)
        k, v = (np.concatenate([old, new[number]], 1)[None] for old, new in zip(earlier, added, strict=True))
        expected = references.attention(queries[number][None], k, v)[0]
        close(f"sequence {number}", found[number], expected, _TOLERANCES[kind])


@check("ops: embedding, rotary, swiglu and add_rms_norm")
def layers(bench: Bench) -> None:
    (x, first), (y, second), (w, weight) = (bench.normal("f16", *shape) for shape in ([50, 128], [50, 128], [128]))
    (cos, cosines), (sin, sines), tolerance = bench.normal("f16", 50, 64), bench.normal("f16", 50, 64), 5e-3
    ids = bench.rng.integers(0, 50, 77)
    equal("`embedding`", ops.embedding(x, bench.put(ids)), first[ids])
    close("`rotary`", ops.rotary(x, cos, sin), references.rotary(first, cosines, sines), tolerance)
    close("`swiglu`", ops.swiglu(x, y), first / (1 + np.exp(-first)) * second, tolerance)
    close("`add_rms_norm`", ops.add_rms_norm(x, y, w)[0], references.rms_norm(first + second, weight), tolerance)


@check("ops: experts of {0}, for {1} tokens", [("bf16", 500), ("f16", 8)])
def experts(bench: Bench, kind: str, tokens: int) -> None:
    (logits, scores), (x, inputs) = bench.normal("f32", tokens, 4), bench.normal(kind, tokens, 136)
    (w, weights), best = bench.normal(kind, 4, 136, 264), np.argsort(-scores)[:, :2]
    shares, chosen = ops.route(logits, 2)
    equal("the choices", chosen, best)
    close("the shares", shares, references.softmax(np.take_along_axis(scores, best, 1)), _TOLERANCES["f32"])
    every = (inputs @ weights).swapaxes(0, 1)
    close("the products", ops.expert_matmul(x, w, chosen), every[np.arange(tokens)[:, None], best], _TOLERANCES[kind])


@check("ops: FP8")
def fp8(bench: Bench) -> None:
    operands, factors = [], []
    for x, values in (bench.normal("bf16", 520, 512) for _ in range(2)):
        narrow, scales = ops.quantize_fp8(x)
        operands += [narrow, scales]
        factors.append(narrow.numpy().astype("f8") * scales.numpy().repeat(128, 1))
        close("the quantised matrix", factors[-1], values, 1 / 15)
    close("the product", ops.fp8_matmul(*operands), factors[0] @ factors[1].T, _TOLERANCES["bf16"])


@check("ops: int4, for {0} rows", [(1,), (100,)])
def int4(bench: Bench, rows: int) -> None:
    (x, inputs), (w, weight) = bench.normal("f16", rows, 1024), bench.normal("f16", 200, 1024)
    packed, scales = ops.quantize_int4(w, 256)
    nibbles = np.stack([packed.numpy() << 4, packed.numpy()], 2).view("i1").reshape(weight.shape) >> 4
    restored = nibbles * scales.numpy().astype("f8").repeat(256, 1)
    close("the quantised matrix", restored, weight, 0.5)
    close("the product", ops.int4_matmul(x, packed, scales), inputs @ restored.T, _TOLERANCES["f16"])


@check("ops: sampling")
def sampling(bench: Bench) -> None:
    logits, values = bench.normal("f32", 6, 50_000)
    equal("the likeliest words", ops.sample(logits), values.argmax(1))
    kept = np.sort(np.argsort(-values)[:, :2])
    draws = ops.sample(logits, bench.put(np.array([0.01, 0.99] * 3, "f4")), top_k=2)
    equal("the drawn words", draws, kept[np.arange(6), [0, 1] * 3])


@check("ops: AdamW")
def adamw(bench: Bench) -> None:
    (parameter, before), (grad, slope) = bench.normal("f32", 5000), bench.normal("f32", 5000)
    ops.adamw([parameter], [grad], [bench.zeros(5000)], [bench.zeros(5000)], 1, lr=0.1)
    close("the parameter", parameter, before * (1 - 0.1 * 0.01) - 0.1 * slope / (abs(slope) + 1e-8), 1e-4)


@check("ops: sums and scans")
def scans(bench: Bench) -> None:
    x = bench.rng.integers(-99, 99, 1_000_003, DTYPES["i32"])
    equal("`sum`", ops.sum(bench.put(x)), x.sum())
    equal("`cumsum`", ops.cumsum(bench.put(x)), x.cumsum())
    equal("`compress`", ops.compress(bench.put(x > 0), bench.put(x)), x[x > 0])
    equal("`histogram`", ops.histogram(bench.put(x), 8, (-128, 128))[0], np.histogram(x, 8, (-128, 128))[0])


@check("ops: sorts")
def sorts(bench: Bench) -> None:
    x = bench.rng.integers(-9999, 9999, 300_007, DTYPES["i32"])
    equal("`sort`", ops.sort(bench.put(x)), np.sort(x))
    equal("`argsort`", ops.argsort(bench.put(x)), np.argsort(x, kind="stable"))
    equal("`unique`", ops.unique(bench.put(x)), np.unique(x))
