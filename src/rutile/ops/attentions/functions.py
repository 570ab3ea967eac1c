"""Attention: over a batch, over packed sequences, and to a paged cache. These functions check their arguments."""

from __future__ import annotations

import math
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks, precision
from rutile.ops.arrays import FLOATS, element, library_of, merged, reshaped
from rutile.ops.attentions import launches
from rutile.ops.attentions.launches import NO_WINDOW, as_heads
from rutile.ops.operation import needs_operator

LARGEST_HEAD_SIZE = 256


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    lengths: Any = None,
    window: int | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
) -> Any:
    """Computes `softmax(q @ k.T * scale) @ v`. A query that sees no key gives zeros.

    The shapes are `q[batch, heads, queries, size]`, `k[batch, kv_heads, keys, size]` and
    `v[batch, kv_heads, keys, value_size]`, where `heads` is a multiple of `kv_heads`. `scale` is `1 / sqrt(size)` by
    default.

    If `causal`, the last query sees the last key, and each query before it stops one key sooner. A `window` then leaves
    each query only that many of its latest keys. With `lengths[batch]`, each sequence has only its first so many keys.
    `mask` broadcasts to `[batch, heads, queries, keys]`, and is true where a query sees a key, or else is added to the
    scores. Before that, a `soft_cap` turns each score into `soft_cap * tanh(score / soft_cap)`.

    With `return_lse`, it also returns `lse[batch, heads, queries]`, the logarithm of each softmax's denominator, which
    `attention_backward` needs. No gradient flows through that. Unless `deterministic`, the gradient of `q` may be
    summed in any order.
    """
    name = "attention"
    checks.operands(name, q, k, v, *(x for x in (mask, lengths) if x is not None))
    q, k, v = precision.narrowed(q, k, v)
    _check_batch(name, q, k, v)
    causal, window, scale, cap = _scoring(name, q, causal, window, scale, soft_cap)
    mask, lengths = _mask(name, mask, q, k), _lengths(name, lengths, q)
    return_lse = checks.flag(name, "return_lse", return_lse)
    deterministic, rows = checks.flag(name, "deterministic", deterministic), tuple(q.shape[:3])
    if rows[2] == 1:
        mask = _grouped(mask, k.shape[1]) if mask is not None and mask.shape[1] > 1 else mask
        q, causal = _grouped(q, k.shape[1]), False  # One query sees every key.
    if not _is_plain(q, v, mask, lengths, window, cap):
        out, lse = launches.masked(q, k, v, mask, lengths, causal, window, scale, cap)
    # A traced graph may be differentiated later, whatever its inputs were when it was traced.
    elif return_lse or needs_operator(q, k, v):
        out, lse = launches.plain[causal, deterministic].with_lse(q, k, v, scale)
    else:
        out = launches.plain[causal, deterministic].alone.call_directly(q, k, v, scale)
    out = reshaped(out, *rows, v.shape[3])
    return (out, reshaped(lse, *rows)) if return_lse else out


def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    lengths: Any = None,
    window: int | None = None,
    soft_cap: float | None = None,
    deterministic: bool = True,
) -> tuple[Any, ...]:
    """Computes the gradients of `q`, `k` and `v`. `out` and `lse` come from `attention(..., return_lse=True)`."""
    name = "attention_backward"
    checks.operands(name, grad, q, k, v, out, lse, *(x for x in (mask, lengths) if x is not None))
    _check_batch(name, q, k, v)
    causal, window, scale, cap = _scoring(name, q, causal, window, scale, soft_cap)
    mask, lengths = _mask(name, mask, q, k), _lengths(name, lengths, q)
    deterministic = checks.flag(name, "deterministic", deterministic)
    _check_results(name, grad, out, lse, q, v, q.shape[:3])
    if _is_plain(q, v, mask, lengths, window, cap):
        return launches.plain[causal, deterministic].gradients(grad, q, k, v, out, merged(lse, 1), scale)
    return launches.masked_gradients(grad, out, merged(lse, 1), q, k, v, mask, lengths, causal, window, scale, cap)


def packed_attention(
    q: Any,
    k: Any,
    v: Any,
    starts: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes `attention` within each of several sequences that lie one after another.

    The shapes are `q[tokens, heads, size]` and `k, v[tokens, kv_heads, size]`. Sequence `s` has the tokens from
    `starts[s]` up to `starts[s + 1]`, so `starts` runs from 0 to `tokens`. `lse` is `[heads, tokens]`.
    """
    name = "packed_attention"
    checks.operands(name, q, k, v, starts)
    q, k, v = precision.narrowed(q, k, v)
    _check_packed(name, q, k, v, starts)
    scoring, return_lse = (
        _scoring(name, q, causal, window, scale, soft_cap),
        checks.flag(name, "return_lse", return_lse),
    )
    out, lse = launches.packed(starts, as_heads(q), as_heads(k), as_heads(v), *scoring)
    return (out, lse) if return_lse else out


def packed_attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    starts: Any,
    out: Any,
    lse: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> tuple[Any, ...]:
    """Computes the gradients of `q`, `k` and `v`, given the results of `packed_attention(..., return_lse=True)`."""
    name = "packed_attention_backward"
    checks.operands(name, grad, q, k, v, starts, out, lse)
    _check_packed(name, q, k, v, starts)
    _check_results(name, grad, out, lse, q, v, (q.shape[1], q.shape[0]))
    scoring = _scoring(name, q, causal, window, scale, soft_cap)
    return launches.packed_gradients(grad, out, lse, starts, as_heads(q), as_heads(k), as_heads(v), *scoring)


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes the causal `attention` of each sequence's last queries, `q[batch, heads, queries, size]`, to a cache.

    The caches are `[pages, page_size, kv_heads, size]`. Sequence `s` has `lengths[s]` positions, and its position `p`
    is in the page `page_table[s, p // page_size]`. No other entry of the table or the caches is used.
    """
    name = "paged_attention"
    checks.operands(name, q, k_cache, v_cache, page_table, lengths)
    _check_cache(name, q, k_cache, v_cache, page_table, lengths)
    _check_heads(name, q, k_cache, v_cache, k_cache.shape[2])
    _, window, scale, cap = _scoring(name, q, True, window, scale, soft_cap)
    rows, (page_size, kv_heads), return_lse = (
        q.shape[:3],
        k_cache.shape[1:3],
        checks.flag(name, "return_lse", return_lse),
    )
    checks.require(math.prod(k_cache.shape[:3]) < 1 << 31, name, "fewer than 2^31 keys in its cache", k_cache)
    arrays = _grouped(q, kv_heads) if rows[2] == 1 else q, merged(k_cache, 1), merged(v_cache, 1), page_table, lengths
    out, lse = launches.paged(*arrays, page_size, kv_heads, bool(rows[2] > 1), window, scale, cap)
    out = reshaped(out, *rows, v_cache.shape[3])
    return (out, reshaped(lse, *rows)) if return_lse else out


def append_to_cache(k_cache: Any, v_cache: Any, k: Any, v: Any, page_table: Any, lengths: Any) -> None:
    """Writes `k, v[batch, kv_heads, n, size]` as the last `n` positions of each sequence of a paged cache.

    The other arguments are those of `paged_attention`, so `lengths` counts the new positions too. If a sequence has
    fewer than `n`, the first rows are left out.
    """
    name = "append_to_cache"
    checks.operands(name, k_cache, v_cache, k, v, page_table, lengths)
    _check_cache(name, k, k_cache, v_cache, page_table, lengths)
    _check_heads(name, k, k_cache, v_cache, k_cache.shape[2])
    checks.alike(name, k, v)
    fits = k.shape[1] == k_cache.shape[2] and tuple(v.shape) == (*k.shape[:3], v_cache.shape[3])
    checks.require(fits, name, "k and v[batch, kv_heads, n, size], as in the caches", k_cache, v_cache, k, v)
    launches.append(k_cache=k_cache, v_cache=v_cache, k=k, v=v, page_table=page_table, lengths=lengths)


def _grouped(one_query: Any, kv_heads: int) -> Any:
    """Makes the heads that share keys the queries of one head, which then reads those keys once."""
    batch, heads, _, width = one_query.shape
    return reshaped(one_query, batch, kv_heads, heads // kv_heads, width)


def _is_plain(q: Any, v: Any, mask: Any, lengths: Any, window: int, cap: float) -> bool:
    return mask is None and lengths is None and window == NO_WINDOW and cap == 0 and q.shape[3] == v.shape[3]


def _check_heads(name: str, q: Any, k: Any, v: Any, kv_heads: int) -> None:
    """Requires queries, keys and values that fit together. The heads of `q` are its second axis."""
    checks.alike(name, q, k, v)
    fits = kv_heads > 0 and q.shape[1] % kv_heads == 0
    checks.require(fits, name, "a count of heads that is a multiple of the keys' heads", q, k, v)
    checks.require(q.shape[-1] == k.shape[-1], name, "queries and keys of one size", q, k)
    fits = 0 < q.shape[-1] <= LARGEST_HEAD_SIZE and 0 < v.shape[-1] <= LARGEST_HEAD_SIZE
    checks.require(fits, name, f"a head size from 1 to {LARGEST_HEAD_SIZE}", q, v)


def _check_batch(name: str, q: Any, k: Any, v: Any) -> None:
    fits = len(q.shape) == len(k.shape) == len(v.shape) == 4 and k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0]
    checks.require(fits, name, "q[b, heads, n, size] and k, v[b, kv_heads, m, size]", q, k, v)
    _check_heads(name, q, k, v, k.shape[1])


def _check_packed(name: str, q: Any, k: Any, v: Any, starts: Any) -> None:
    fits = len(q.shape) == len(k.shape) == len(v.shape) == 3 and k.shape[:2] == v.shape[:2] and q.shape[0] == k.shape[0]
    checks.require(fits, name, "q[tokens, heads, size] and k, v[tokens, kv_heads, size]", q, k, v)
    _check_heads(name, q, k, v, k.shape[1])
    checks.indices(name, "starts", starts)
    fits = len(starts.shape) == 1 and starts.shape[0] > min(q.shape[0], 1)
    checks.require(fits, name, "`starts` to list where each sequence starts, and where the last ends", starts)


def _check_cache(name: str, new: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any) -> None:
    fits = len(k_cache.shape) == len(v_cache.shape) == 4 and k_cache.shape[:3] == v_cache.shape[:3]
    checks.require(
        fits and k_cache.shape[1] > 0, name, "caches of [pages, page_size, kv_heads, size]", k_cache, v_cache
    )
    checks.require(len(new.shape) == 4, name, "the new positions as [batch, heads, n, size]", new)
    checks.indices(name, "page_table", page_table)
    fits = len(page_table.shape) == 2 and page_table.shape[0] == new.shape[0]
    checks.require(fits, name, "a row of `page_table` for each sequence", new, page_table)
    _lengths(name, lengths, new)


def _check_results(name: str, grad: Any, out: Any, lse: Any, q: Any, v: Any, lse_shape: Any) -> None:
    checks.shaped(name, "grad", grad, (*q.shape[:-1], v.shape[-1]), element(q))
    checks.shaped(name, "out", out, grad.shape, element(q))
    checks.shaped(name, "lse", lse, lse_shape, "f32")


def _lengths(name: str, lengths: Any, q: Any) -> Any:
    if lengths is not None:
        checks.indices(name, "lengths", lengths)
        checks.require(tuple(lengths.shape) == (q.shape[0],), name, "one of `lengths` for each sequence", q, lengths)
    return lengths


def _mask(name: str, mask: Any, q: Any, k: Any) -> Any:
    """Gives a mask four axes, of which the last has an element for each key."""
    if mask is None:
        return None
    if element(mask, floats_only=False) not in ("bool", *FLOATS.values()):
        raise LaunchError(f"{name} takes a `mask` of bool, {', '.join(FLOATS)}, not {mask.dtype}")
    scores, shape = (*q.shape[:3], k.shape[2]), (1,) * (4 - len(mask.shape)) + tuple(mask.shape)
    fits = len(shape) == 4 and all(own == 1 or own == whole for own, whole in zip(shape, scores, strict=False))
    checks.require(fits, name, "a `mask` that broadcasts to [batch, heads, queries, keys]", q, k, mask)
    mask = reshaped(mask, *shape)
    if shape[3] == scores[3]:
        return mask
    library = library_of(mask)
    checks.require(library is not None, name, "a `mask` with a column for each key, if it is a Rutile array", k, mask)
    return library.broadcast_to(mask, (*shape[:3], scores[3]))


def _scoring(name: str, q: Any, causal: Any, window: Any, scale: Any, soft_cap: Any) -> tuple[bool, int, float, float]:
    """Checks the options that say how scores are made, and gives them as the kernels take them."""
    causal = checks.flag(name, "causal", causal)
    scale = float(q.shape[-1] ** -0.5) if scale is None else checks.number(name, "scale", scale)
    cap = 0.0 if soft_cap is None else checks.number(name, "soft_cap", soft_cap)
    if soft_cap is not None and not cap > 0:
        raise LaunchError(f"{name} needs `soft_cap` to be positive, but it is {soft_cap}")
    if window is None:
        return causal, NO_WINDOW, scale, cap
    if not causal:
        raise LaunchError(f"{name} needs `causal=True` with a `window`")
    return causal, min(checks.count(name, "window", window), NO_WINDOW), scale, cap
