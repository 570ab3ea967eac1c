"""Triton's matmul and attention as its tutorials write them for GPUs without TMA: with tiles of pointers."""
# mypy: ignore-errors
# Triton reads these functions as its own language, which has no Python types.

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rutile_benchmarks.machine import require_gpu


def _require_same_means(compiled):
    """Rules out a candidate that uses what the GPU, or the one that it stands in for, does not have."""
    if "wgmma" in compiled.asm["ptx"] or compiled.metadata.shared > require_gpu().max_shared_bytes:
        raise ValueError(f"it has wgmma, or needs {compiled.metadata.shared} bytes of shared memory")


@triton.jit
def _matmul(c, a, b, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    """Multiplies matrices that are whole numbers of tiles, which spares it all masks."""
    tile, columns = tl.program_id(0), n // BN
    first = tile // (8 * columns) * 8
    height = min(m // BM - first, 8)
    row, column = (first + tile % (8 * columns) % height) * BM, tile % (8 * columns) // height * BN
    down, across, deep = row + tl.arange(0, BM), column + tl.arange(0, BN), tl.arange(0, BK)
    accumulator = tl.zeros((BM, BN), tl.float32)
    if TMA:
        for step in range(k // BK):
            accumulator = tl.dot(a.load([row, step * BK]), b.load([step * BK, column]), accumulator)
    else:
        left, right = a + down[:, None] * k + deep[None, :], b + deep[:, None] * n + across[None, :]
        for _ in range(k // BK):
            accumulator = tl.dot(tl.load(left), tl.load(right), accumulator)
            left += BK
            right += BK * n
    tl.store(c + down[:, None] * n + across[None, :], accumulator)


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]

    def run(height, width, depth, warps, stages, tma):
        c, boxes = a.new_empty(m, n), ([height, depth], [depth, width])
        factors = map(TensorDescriptor.from_tensor, (a, b), boxes) if tma else (a, b)
        launch = _matmul[(m // height * (n // width),)]
        _require_same_means(launch(c, *factors, m, n, k, height, width, depth, tma, num_warps=warps, num_stages=stages))
        return c

    tilings = [
        (128, 256, 64, 8, 3),
        (128, 256, 64, 8, 4),
        (256, 128, 64, 8, 3),
        (128, 256, 32, 8, 4),
        (256, 128, 32, 8, 4),
        (128, 128, 64, 4, 3),
        (128, 128, 32, 4, 4),
    ]
    ways = (False, True) if require_gpu().architecture.has_tma else (False,)
    return [functools.partial(run, *tiling, tma) for tiling in tilings for tma in ways]


@triton.jit
def _attention(out, q, k, v, n, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    start, row = tl.program_id(1) * n * D, tl.program_id(0) * BM
    own = start + (row + tl.arange(0, BM))[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + own)
    top, weight = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    accumulator = tl.zeros((BM, D), tl.float32)
    for key in range(0, n, BN):
        keys = key + tl.arange(0, BN)
        scores = tl.dot(queries, tl.load(k + start + keys[None, :] * D + tl.arange(0, D)[:, None]))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        powers, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        top, weight = higher, weight * shrink + tl.sum(powers, 1)
        values = tl.load(v + start + keys[:, None] * D + tl.arange(0, D)[None, :])
        accumulator = tl.dot(powers.to(queries.dtype), values, accumulator * shrink[:, None])
    tl.store(out + own, accumulator / weight[:, None])


def attention(q, k, v):
    n, size = q.shape[-2:]

    def run(height, width, warps, stages):
        out, launch = torch.empty_like(q), _attention[n // height, q.numel() // n // size]
        scale = size**-0.5 * 1.442695
        _require_same_means(launch(out, q, k, v, n, scale, height, width, size, num_warps=warps, num_stages=stages))
        return out

    tilings = [(64, 64, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8)]
    return [functools.partial(run, *tiling, stages) for tiling in tilings for stages in (2, 3)]
