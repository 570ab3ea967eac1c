"""Products and attention by `mma.sync`, as GPUs other than Hopper run them. A Hopper stands in for several in turn."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from rutile import ops
from rutile_benchmarks.contest import only, race
from rutile_benchmarks.machine import require_gpu, require_torch
from rutile_benchmarks.measure import Row

_CARDS = ("sm_80", "sm_86", "sm_120", "sm_75")
_SIZE, _CHECKED_ROWS = 4096, 256


def mma_sync() -> Iterator[Row]:
    """Times each card's code in a process of its own, since both Rutile and Triton read their settings only once."""
    require_torch()
    gpu = require_gpu()
    for card in _CARDS if gpu.architecture.has_wgmma else [gpu.architecture.name]:
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield from pool.submit(rows_as, card).result()


def rows_as(card: str) -> list[Row]:
    os.environ.update(RUTILE_RUN_AS=card, DISABLE_MMA_V3="1", DISABLE_MMA_V5="1")
    if not require_gpu().architecture.has_wide_mma:
        return list(_without_bf16(card))
    return [*_product(card), *(row for size in (64, 128) for row in _attention(card, size))]


def _triton() -> Any:
    return importlib.import_module("rutile_benchmarks.peers.triton_mma_sync")


def _random(*shape: int) -> Any:
    return require_torch().randn(shape, device="cuda").half()


def _product(card: str) -> Iterator[Row]:
    a, b = _random(2, _SIZE, _SIZE)
    peers = {"cuBLAS": only(a.matmul, b), "Triton, mma.sync": lambda: _triton().matmul(a, b)}
    expected = a[-_CHECKED_ROWS:].double() @ b.double()
    yield from race(f"ops.matmul as {card}, f16, {_SIZE}", expected, only(ops.matmul, a, b)(), peers)


def _attention(card: str, size: int) -> Iterator[Row]:
    q, k, v = _random(3, 4, 2048 // size, _SIZE, size)
    scores = q[-1, -1, -_CHECKED_ROWS:].double() @ k[-1, -1].double().T * size**-0.5
    expected, work = scores.softmax(-1) @ v[-1, -1].double(), f"ops.attention as {card}, f16, heads of {size}"
    peers = {"Triton, mma.sync": lambda: _triton().attention(q, k, v)}
    yield from race(work, expected, only(ops.attention, q, k, v)(), peers)


def _without_bf16(card: str) -> Iterator[Row]:
    """Times what it costs that the tensor cores take no `bf16`. Both types get the same numbers."""
    a, b = _random(2, _SIZE, _SIZE).bfloat16()
    expected, halves = a[-_CHECKED_ROWS:].double() @ b.double(), only(ops.matmul, a.half(), b.half())
    peers = {"the same in f16": halves, "cuBLAS": only(a.matmul, b)}
    yield from race(f"ops.matmul as {card}, bf16, {_SIZE}", expected, only(ops.matmul, a, b)(), peers)
