"""Checks shapes, chooses tile sizes, and launches."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

from rutile.errors import LaunchError
from rutile.loading import load
from rutile.ops import tilings
from rutile.ops.arrays import element, empty, is_contiguous, merged, reshaped

SOURCE = Path(__file__).with_name("kernels.rs")
_LONGEST_TILE = 32768


@functools.cache
def _kernels() -> Any:
    return load(SOURCE)


@functools.cache
def _kernel(name: str, **generics: Any) -> Any:
    return _kernels()[name].specialize(**generics)


def _power_of_two(size: int, least: int = 1) -> int:
    return max(1 << max(size - 1, 0).bit_length(), least)


def _require(condition: bool, operation: str, needs: str, *arrays: Any) -> None:
    if not condition:
        raise LaunchError(
            f"{operation} needs {needs}, but got the shapes {', '.join(str(tuple(a.shape)) for a in arrays)}"
        )


def add(a: Any, b: Any) -> Any:
    """`a + b`, for arrays of one shape and dtype."""
    kind = element(a, floats_only=False)
    element(b, floats_only=False)
    _require(a.shape == b.shape, "add", "arrays of one shape", a, b)
    out, size = empty(a, tuple(a.shape)), math.prod(a.shape)
    columns = size if is_contiguous(a) and is_contiguous(b) else a.shape[-1]
    if size:
        width = 1024 if columns >= 1024 else 64
        _kernel("add", E=kind, S=(1024 // width, width))(*(reshaped(x, size // columns, columns) for x in (out, a, b)))
    return out


def transpose(x: Any) -> Any:
    """A contiguous copy of a matrix's transpose."""
    kind = element(x, floats_only=False)
    _require(len(x.shape) == 2, "transpose", "a matrix", x)
    out = empty(x, (x.shape[1], x.shape[0]))
    _kernel("transpose", E=kind, T=64)(out, x)
    return out


def _along_rows(name: str, x: Any, vectors: tuple[Any, ...] = (), *scalars: float) -> Any:
    kind = element(x)
    for vector in vectors:
        element(vector)
    _require(
        bool(x.shape) and all(tuple(v.shape) == (x.shape[-1],) for v in vectors),
        name,
        "rows, and vectors of their length",
        x,
        *vectors,
    )
    out, length = empty(x, tuple(x.shape)), x.shape[-1]
    width = _power_of_two(length, 32) if length <= _LONGEST_TILE else 8192
    if vectors and length % 8 and width <= 8192:  # Unaligned, each element of each array takes a register of its own.
        width = min(width, 1024)
    kernel = _kernel(name, E=kind, R=max(1024 // width, 1), N=width, WHOLE=length <= width)
    kernel(merged(out, 1), merged(x, 1), *vectors, *scalars)
    return out


def softmax(x: Any) -> Any:
    """Along the last axis."""
    return _along_rows("softmax", x)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """`x / sqrt(mean(x²) + eps) * weight`, along the last axis."""
    return _along_rows("rms_norm", x, (weight,), eps)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    return _along_rows("layer_norm", x, (weight, bias), eps)


def cross_entropy(logits: Any, labels: Any) -> Any:
    """The loss of each row, as `float32`. A row with a negative label has none; a label that is too large panics."""
    kind, label_kind = element(logits), element(labels, floats_only=False)
    _require(
        bool(logits.shape) and logits.shape[-1] > 0 and tuple(logits.shape[:-1]) == tuple(labels.shape),
        "cross_entropy",
        "at least one class, and one label for each row",
        logits,
        labels,
    )
    if label_kind[0] not in "iu":
        raise LaunchError(f"cross_entropy takes integer labels, not {labels.dtype}")
    out, rows = empty(logits, tuple(labels.shape), "float32"), math.prod(labels.shape)
    # Each element is used once, so there is no gain in holding a whole row.
    classes = logits.shape[-1]
    width = min(_power_of_two(classes, 32), 1024 if classes % 8 else 2048)
    kernel = _kernel("cross_entropy", E=kind, L=label_kind, N=width, WHOLE=classes <= width)
    kernel(reshaped(out, rows), merged(logits, 1), reshaped(labels, rows))
    return out


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    """Rotary embedding of `x[..., positions, size]` by `cos` and `sin` of `[positions, size / 2]`.

    Element `d` is paired with element `d + size / 2`.
    """
    kind, table_kind = element(x), element(cos)
    element(sin)
    fits = (
        len(x.shape) >= 2
        and x.shape[-1] % 2 == 0
        and tuple(cos.shape) == tuple(sin.shape) == (x.shape[-2], x.shape[-1] // 2)
    )
    _require(fits, "rotary", "x[..., positions, size] and tables of [positions, size / 2]", x, cos, sin)
    out, (positions, half) = empty(x, tuple(x.shape)), cos.shape
    width = _power_of_two(half, 8)
    # A block's rows must not span two sequences.
    kernel = _kernel("rotary", E=kind, T=table_kind, ROWS=math.gcd(positions, max(1024 // width, 1)), HALF=width)
    kernel(*(reshaped(array, math.prod(x.shape[:-1]), 2, half) for array in (out, x)), cos, sin)
    return out


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, summed in `float32`. Either both have the same leading axes, or `b` is one matrix."""
    kind = element(a)
    element(b)
    fits = (
        min(len(a.shape), len(b.shape)) >= 2
        and a.shape[-1] == b.shape[-2]
        and tuple(b.shape[:-2]) in ((), tuple(a.shape[:-2]))
    )
    _require(fits, "matmul", "a[..., m, k] and b[..., k, n]", a, b)
    out = empty(a, (*a.shape[:-1], b.shape[-1]))
    c, a = (merged(merged(x, 1) if len(b.shape) == 2 else x, 2) for x in (out, a))
    tiling = tilings.matmul(kind, *c.shape, tilings.hopper_multiprocessors(c))
    _kernel("matmul", E=kind, **tiling)(c, a, merged(b, 2))
    return out


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Any:
    """`softmax(q @ k.T * scale) @ v`, for `q[batch, heads, queries, size]` and `k, v[batch, kv_heads, keys, size]`.

    `heads` is a multiple of `kv_heads`. `scale` is `1 / sqrt(size)` by default. If `causal`, the last query sees every
    key, and each query before it one fewer; a query that sees none gives zeros.
    """
    kind = element(q)
    element(k), element(v)
    fits = (
        len(q.shape) == len(k.shape) == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    )
    _require(
        fits and k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0,
        "attention",
        "q[b, heads, n, size] and k, v[b, kv_heads, m, size]",
        q,
        k,
        v,
    )
    _require(0 < q.shape[3] <= 256, "attention", "a head size from 1 to 256", q)
    out, size = empty(q, tuple(q.shape)), _power_of_two(q.shape[3], 16)
    tiling = tilings.attention(kind, q.shape[2], size, bool(causal), bool(tilings.hopper_multiprocessors(out)))
    kernel = _kernel("attention", E=kind, D=size, CAUSAL=bool(causal), **tiling)
    kernel(
        *(merged(x, 2) for x in (out, q, k, v)),
        q.shape[1] // k.shape[1],
        q.shape[3] ** -0.5 if scale is None else scale,
    )
    return out
