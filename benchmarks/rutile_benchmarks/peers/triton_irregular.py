"""Triton's gathers, scatters and quantiser. Each function returns its candidates."""
# mypy: ignore-errors
# Triton reads these functions as its own language, which has no Python types.

import functools
import itertools

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _experts(
    out, x, weights, slots, owners, n: tl.constexpr, k: tl.constexpr, choices: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, SPECIALIZED: tl.constexpr,
):  # fmt: skip
    """Gathers tokens through pointers, and reads the weights of all experts by TMA, as one tall matrix."""
    column, block = tl.program_id(0) * BN, tl.program_id(1)
    slot, first = tl.load(slots + block * BM + tl.arange(0, BM))[:, None], tl.load(owners + block) * k
    tokens = x + (slot // choices).to(tl.int64) * k + tl.arange(0, 64)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for step in tl.range(0, k, 64, warp_specialize=SPECIALIZED):
        total = tl.dot(tl.load(tokens + step, slot >= 0, 0), weights.load([first + step, column]), total)
    tl.store(out + slot.to(tl.int64) * n + column + tl.arange(0, BN)[None, :], total, slot >= 0)


def experts(out, x, weights, routes, choices):
    """`routes` gives the slots and their owners for each height of a tile."""
    _, k, n = weights.shape

    def run(height, width, warps, stages, is_specialized=False):
        slots, owners = routes[height]
        described = TensorDescriptor.from_tensor(weights.flatten(0, 1), [64, width])
        arguments = out, x, described, slots, owners, n, k, choices, height, width, is_specialized
        _experts[n // width, len(owners)](*arguments, num_warps=warps, num_stages=stages)
        return out

    tilings = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 8, 4), (128, 256, 8, 3), (128, 256, 8, 4)]
    tilings += [(128, 128, 4, 4, True), (128, 256, 4, 3, True)]  # Each of two warpgroups takes half the rows.
    return [functools.partial(run, *tiling) for tiling in tilings]


@triton.jit
def _scatter(table, ids, values, width: tl.constexpr, ADDS: tl.constexpr, R: tl.constexpr, N: tl.constexpr):
    rows = (tl.program_id(1) * R + tl.arange(0, R))[:, None]
    columns = (tl.program_id(0) * N + tl.arange(0, N))[None, :]
    places, tile = table + tl.load(ids + rows) * width + columns, tl.load(values + rows * width + columns)
    if ADDS:
        tl.atomic_add(places, tile.to(tl.float32), sem="relaxed")
    else:
        tl.store(places, tile)


def scatter(table, ids, values, adds):
    """Stores rows in a table, or clears the table and adds them to it."""
    count, width = values.shape

    def run(rows, columns):
        if adds:
            table.zero_()
        _scatter[width // columns, count // rows](table, ids, values, width, adds, rows, columns)
        return table

    return [functools.partial(run, *tiling) for tiling in ((1, 1024), (4, 1024), (8, 256))]


@triton.jit
def _quantise(out, scales, x, R: tl.constexpr):
    rows = tl.program_id(0) * R + tl.arange(0, R)
    places = rows[:, None] * 128 + tl.arange(0, 128)[None, :]
    tile = tl.load(x + places).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(tile), 1), 1e-10) * (1 / 448)
    tl.store(out + places, (tile * (1 / scale)[:, None]).to(tl.float8e4nv))
    tl.store(scales + rows, scale)


def quantise(out, scales, x):
    def run(rows, warps):
        _quantise[(len(x) // rows,)](out, scales, x, rows, num_warps=warps)
        return out, scales

    return [functools.partial(run, *tiling) for tiling in itertools.product((16, 32, 64), (4, 8))]
