"""Attention as language models use it: with one query, on packed sequences, on a paged cache, and with atomic sums."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from rutile import ops
from rutile_benchmarks.contest import at_copy_speed, only, race, random_bf16
from rutile_benchmarks.machine import require_torch
from rutile_benchmarks.measure import Row
from rutile_benchmarks.parts.gradients import backward_step, exact_gradients

PACKED_LENGTHS = (97, 3000, 512, 1333, 40, 2047, 700, 2560, 1999, 4096)
_PAGE = 16


def _attend(*arrays: Any, **options: Any) -> Any:
    return require_torch().nn.functional.scaled_dot_product_attention(*arrays, **options)


def _cudnn(*arrays: Any, **options: Any) -> Any:
    attention = require_torch().nn.attention
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        return _attend(*arrays, **options)


def _integers(values: Sequence[int]) -> Any:
    return require_torch().tensor(values, device="cuda").int()


def one_query(batch: int, keys: int) -> Iterator[Row]:
    """Times attention with Llama 3's 32 heads of queries and 8 of keys."""
    q, (k, v) = random_bf16(batch, 32, 1, 128), random_bf16(2, batch, 8, keys, 128)
    expected = _attend(q[-1:, -4:].double(), k[-1:, -1:].double(), v[-1:, -1:].double(), enable_gqa=True)
    work = f"ops.attention with one query, {batch} x {keys:,} keys"
    return race(work, expected, only(ops.attention, q, k, v)(), {"cuDNN": only(_cudnn, q, k, v, enable_gqa=True)})


def paged_arguments(batch: int, longest: int, size: int) -> tuple[Any, ...]:
    """Draws lengths evenly up to the longest, and gives each sequence pages from all over the cache."""
    lengths, pages = random.Random(0).choices(range(1, longest + 1), k=batch), longest // _PAGE
    page_table = require_torch().randperm(batch * pages, device="cuda").view(batch, pages).int()
    return (
        random_bf16(batch, 32, 1, size),
        *random_bf16(2, batch * pages, _PAGE, 8, size),
        page_table,
        _integers(lengths),
    )


def paged(batch: int, longest: int, size: int) -> Iterator[Row]:
    q, *caches, page_table, lengths = arguments = paged_arguments(batch, longest, size)
    last = [cache[page_table[-1]].flatten(0, 1)[None, : lengths[-1]].transpose(1, 2).double() for cache in caches]
    expected, read = _attend(q[-1:].double(), *last, enable_gqa=True), 2 * caches[0][0, 0].nbytes * int(lengths.sum())
    work = f"ops.paged_attention, size {size}, {batch} sequences of up to {longest:,}"
    return at_copy_speed(work, expected, functools.partial(ops.paged_attention, *arguments), read)


def decoding() -> Iterator[Row]:
    yield from one_query(1, 32768)
    yield from one_query(32, 4096)
    yield from paged(64, 4096, 128)
    yield from paged(64, 8192, 64)


def packed(lengths: Sequence[int] = PACKED_LENGTHS, heads: int = 32) -> Iterator[Row]:
    """Compares with dense attention on sequences of the last length, whose time is scaled to as many FLOPs."""
    arrays, starts = random_bf16(3, sum(lengths), heads, 128), _integers([0, *itertools.accumulate(lengths)])
    last, squares = lengths[-1], sum(length**2 for length in lengths)
    # The dense batch ends with the same sequence. Both results end with the last head of its last token.
    dense = random_bf16(3, max(round(squares / last**2), 1), heads, last, 128)
    dense[:, -1] = arrays[:, -last:].transpose(1, 2)
    expected = _attend(*dense[:, -1, -1:].double(), is_causal=True)[:, -1]
    ours = only(ops.packed_attention, *arrays, starts, causal=True)()
    peers = {"ops.attention, dense": only(ops.attention, *dense, causal=True)}
    for row in race("ops.packed_attention, causal", expected, ours, peers):
        yield row._replace(theirs=row.theirs * squares / (dense.shape[1] * last**2))


def _atomic_backward(size: int, length: int = 4096) -> Iterator[Row]:
    grad, *qkv = arrays = random_bf16(4, 4, 2048 // size, length, size)
    saved = ops.attention(*qkv, return_lse=True)
    ours = functools.partial(ops.attention_backward, grad, *qkv, *saved)
    return race(
        f"ops.attention_backward with atomic sums, size {size}, length {length:,}",
        exact_gradients(_attend, *arrays[:, -1:, -1:]),
        only(ours, deterministic=False)(),
        {
            "cuDNN": only(backward_step(_cudnn, grad, *qkv)),
            "Rutile, deterministic": only(ours),
        },
    )


def atomic_backward() -> Iterator[Row]:
    for size in (64, 128):
        yield from _atomic_backward(size)
