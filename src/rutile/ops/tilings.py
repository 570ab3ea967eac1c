"""Chooses the tile sizes of the operations. These rules were fitted to the benchmark's shapes, on Hopper."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rutile import settings
from rutile.runtime.arguments import arrays, devices

_NOMINAL_MULTIPROCESSORS = 132
_RATES = {(128, 256): 1.0, (256, 128): 0.99, (128, 128): 0.97, (64, 256): 0.9, (64, 128): 0.73, (64, 64): 0.52}
"""The relative throughput of a 16-bit matmul in each tile size on a busy Hopper, from the benchmark's `tilings`."""
SHARES = {"R": 16, "N": 256}
_LONGEST_ROW, _FEW_ROWS = 32768, 512
PLAN = {"N": 256, "warps": 8}
FUSED_SHARES = 4 * _NOMINAL_MULTIPROCESSORS
"""How many blocks share the rows when an RMS norm's gradients are computed in one pass."""
_MOST_PARTS = 8
_ROOMY = {("softmax", 2, 512), ("layer_norm", 2, 256), ("layer_norm", 4, 256), ("layer_norm", 4, 512)}
"""The kernels, sizes of elements and of blocks for which long rows are faster with 128 registers in each thread."""
SINGLE_WAVE = {"resident": 1, "cluster": 1, "stages": 5}
"""The schedule of a matmul in one wave. No second block could hide anything, and a cluster's start is not won back."""


def power_of_two(size: int, least: int = 1) -> int:
    return max(1 << max(size - 1, 0).bit_length(), least)


@functools.lru_cache(1024)
def rows(length: int, matrices: int = 1, vectors: bool = False) -> dict[str, int]:
    """Tiles rows whole if the registers can hold one row of each matrix that is read, and otherwise in parts."""
    width = power_of_two(length, 32) if length * matrices**2 <= _LONGEST_ROW else 8192 // matrices
    if vectors and length % 8 and width <= 8192:  # Unaligned, each element of each array takes a register of its own.
        width = min(width, 1024)
    return {"R": max(1024 // width, 1), "N": width, "WHOLE": length <= width}


def softmax(shape: tuple[int, int], matrices: int = 1) -> dict[str, int]:
    """Tiles a softmax. A few short rows take as long as the launch in any tile, so one serves all their lengths."""
    count, length = shape
    return rows(max(length, 1024) if count <= _FEW_ROWS else length, matrices)


@functools.lru_cache(1024)
def norm(length: int, matrices: int = 1) -> dict[str, int]:
    """Tiles the rows of a norm. Its careful pass takes narrower tiles, which need fewer registers than the usual."""
    tiling = rows(length, matrices, vectors=True)
    schedule = {"warps": 2} if tiling["N"] == 1024 and not tiling["WHOLE"] else {}
    if 2048 <= tiling["N"] <= 8192 and tiling["WHOLE"] and matrices == 1:
        schedule = {"resident": _LONGEST_ROW // tiling["N"]}  # With 64 registers, ptxas neither spills nor takes more.
    return {**tiling, "NARROW": min(tiling["N"], max(tiling["N"] // 8, 256)), **schedule}


@functools.lru_cache(1024)
def long_rows(kernel: str, length: int, element_bytes: int) -> dict[str, int]:
    """Tiles a long row on Hopper, where the blocks of a cluster can share it. For any other row it gives nothing.

    A thread holds 32 words of the row in its 64 registers, so that a multiprocessor holds 128 KB in several blocks.
    """
    is_aligned, is_norm = length * element_bytes % 16 == 0, kernel != "softmax"
    if length * element_bytes <= 16384 or (length <= _LONGEST_ROW and not is_aligned):
        return {}
    in_thread = 128 // element_bytes if is_aligned else 32  # Unaligned, each element takes a register of its own.
    threads = power_of_two(-(-length // in_thread), 256)
    is_split = threads > 512
    threads = max(threads // _MOST_PARTS, 256) if is_split else threads
    tiling = {"N": 8192, "WHOLE": not is_aligned and threads == 256}
    if is_norm and not is_aligned:
        tiling = {"N": 2048, "WHOLE": False, "warps": 4}
    elif is_aligned and threads <= 1024:
        tiling = {"N": threads * in_thread, "WHOLE": True, "warps": threads // 32, "resident": 1024 // threads}
        if (kernel, element_bytes, threads) in _ROOMY and (is_split or element_bytes == 4):
            tiling["warps" if is_split else "resident"] //= 2
    tiles = -(-length // tiling["N"])
    parts = -(-tiles // -(-tiles // _MOST_PARTS))  # No part may be empty.
    narrow = {"NARROW": min(tiling["N"] // 8, 1024)} if is_norm else {}
    return {"R": 1, **tiling, **narrow, **({"PARTS": parts} if parts > 1 else {})}


def forward_norm(kernel: str, length: int) -> dict[str, int]:
    """Tiles a norm itself. An RMS norm of unaligned rows has the registers for wider steps than a layer norm."""
    tiling = norm(length)
    return {**tiling, "N": 2048} if kernel == "rms_norm" and tiling["N"] == 1024 and length > 4096 else tiling


def rms_norm_grad(length: int) -> dict[str, int]:
    width = power_of_two(length, 1024)
    return {"R": max(2048 // width, 1), "N": width, "NARROW": width // 4, "warps": max(width, 2048) // 512}


def shares(rows: int, columns: int) -> int:
    """Counts the partial sums of a sum over rows: enough to fill a GPU, and no more than there are tiles of rows."""
    return max(min(-(-rows // SHARES["R"]), 1024 // (1 + columns // SHARES["N"]), 256), 1)


def classes(count: int) -> dict[str, int]:
    """Tiles the logits of cross entropy. Each is used once, so there is no gain in holding a whole row."""
    width = min(power_of_two(count, 32), 1024 if count % 8 else 2048)
    return {"N": width, "WHOLE": count <= width}


def hopper_multiprocessors(array: Any) -> int:
    """Counts the SMs of an array's Hopper GPU, or of one that its CPU emulates or prebuilds for. Others give 0."""
    device = array.get_device() if hasattr(array, "get_device") else arrays.read(array).device
    if device == devices.CPU:
        targets = [settings.emulate()] if settings.emulate() else settings.prebuild()
        return _NOMINAL_MULTIPROCESSORS if "sm_90" in targets else 0
    if devices.is_vulkan(device):
        return 0
    from rutile.runtime import cuda

    gpu = cuda.device(device)
    return gpu.multiprocessors if gpu.architecture.has_wgmma else 0


@functools.lru_cache(1024)
def matmul(kind: str, batch: int, rows: int, columns: int, multiprocessors: int) -> dict[str, int]:
    """Tiles a matmul. On Hopper it picks the size with the least estimated time, given the waves of blocks."""
    is_large = min(rows, columns) >= 512
    if kind == "f32":
        return {"BM": 128, "BN": 128, "BK": 16} if is_large else {"BM": 64, "BN": 64, "BK": 16}
    if not multiprocessors:
        return {"BM": 128, "BN": 128, "BK": 64} if is_large else {"BM": 16 if rows <= 16 else 64, "BN": 64, "BK": 64}
    if rows <= 32:
        return {"BM": 16 if rows <= 16 else 32, "BN": 64, "BK": 128}

    def tiles(shape: tuple[int, int]) -> int:
        return batch * -(-rows // shape[0]) * -(-columns // shape[1])

    def time(shape: tuple[int, int]) -> float:
        """Estimates the time, taking the last wave of tiles to last as long as a full one."""
        return -(-tiles(shape) // multiprocessors) * shape[0] * shape[1] / _RATES[shape]

    height, width = best = min(_RATES, key=time)
    alone = SINGLE_WAVE if tiles(best) <= multiprocessors else {}
    return {"BM": height, "BN": width, "BK": 64, **alone}


@functools.lru_cache(1024)
def split_keys(
    kind: str, heads: int, queries: int, keys: int, size: int, multiprocessors: int, is_paged: bool
) -> dict[str, int]:
    """Tiles attention that has only one tile of queries for each head, as in decoding, or else gives nothing.

    The keys are split into `spread` parts, whose results a second kernel merges. Sequences in pages have uneven
    lengths, and need more parts to share out the work.
    """
    tiling = attention(kind, min(queries, 64), size, False, bool(multiprocessors))
    if queries > tiling["BM"]:
        return {}
    parts = min(
        (multiprocessors or _NOMINAL_MULTIPROCESSORS) * (16 if is_paged else 1) // max(heads, 1), keys // 256, 64
    )
    if multiprocessors and kind != "f32" and queries <= 16 and size <= 128 and (parts > 1 or not is_paged):
        if heads > multiprocessors and not is_paged:  # Without TMA's deep rings, several blocks share a multiprocessor.
            return {"BM": 16, "BN": 64, "spread": 1, "tma": 0}
        return {"BM": 16, "BN": 128, "spread": max(parts, 1), **({"tma": 0} if is_paged else {"persistent": 0})}
    return {**tiling, "spread": parts} if parts > 1 else {}


@functools.lru_cache(1024)
def whole_pages(
    kind: str, q_shape: tuple[int, ...], keys: int, page_size: int, size: int, multiprocessors: int
) -> dict[str, int]:
    """Tiles paged attention so that a block takes all heads, if the pages suit that and there is enough work."""
    (batch, kv_heads, group), rows = q_shape, 8192 // size
    suits = kv_heads == power_of_two(kv_heads) and 0 < kv_heads * group <= 64 and page_size * kv_heads % rows == 0
    if not (multiprocessors and kind != "f32" and size in (64, 128) and suits) or batch * keys < 32 * multiprocessors:
        return {}
    if batch * keys * kv_heads >= 1 << 30:  # The kernel counts the tiles of all sequences together.
        return {}
    step, resident = (128, 1) if size == 128 and page_size * kv_heads % 128 == 0 else (rows, 2)
    blocks = max(min(resident * multiprocessors, batch * keys * kv_heads // (2 * step)), 1)
    parts = 8 if blocks <= 8 * batch else 64  # How many of a sequence's parts are merged at a time.
    schedule = {"resident": resident, "persistent": 0}
    return {"BM": 64, "BN": step, "KV_HEADS": kv_heads, "blocks": blocks, "parts": parts, **schedule}


def few_keys(kind: str, heads: int, keys: int, size: int, multiprocessors: int) -> dict[str, int]:
    """Tiles paged attention with one query so that each head has its own SMs, if that takes only a few steps."""
    parts = 1 if size <= 64 else 2
    suits = kind != "f32" and 0 < heads * parts <= multiprocessors and keys <= 512 and size <= 128
    return {"BN": 256 // parts, "CLUSTER": parts, "warps": 16, "resident": 1} if suits else {}


def attention(kind: str, queries: int, size: int, causal: bool, is_hopper: bool) -> dict[str, int]:
    if kind == "f32":
        return {"BM": 32, "BN": 32 if size <= 128 else 16}
    height = 128 if queries > 64 else 64
    if not is_hopper:
        return {"BM": 64, "BN": 16} if size > 128 else {"BM": height, "BN": 64}
    if size <= 64 and queries >= 256 and not causal:  # The softmax outweighs the products, and more warps hide it.
        return {"BM": 256, "BN": 64, "warps": 16}
    return {"BM": height, "BN": 128 if size <= 128 and height == 128 else 64}


def attention_grad_q(kind: str, queries: int, size: int, causal: bool, is_hopper: bool) -> dict[str, int]:
    if kind == "f32" or not is_hopper:
        return _portable_gradient(kind, size)
    return {"BM": 128, "BN": 128 if size <= 64 else 64} if size <= 128 else {"BM": 64, "BN": 32}


def attention_grad_kv(kind: str, queries: int, size: int, causal: bool, is_hopper: bool) -> dict[str, int]:
    if kind == "f32" or not is_hopper:
        return _portable_gradient(kind, size)
    if size <= 64:
        return {"BM": 128, "BN": 128, "turns": 0}
    return {"BM": 64, "BN": 128} if size <= 128 else {"BM": 32, "BN": 64, "warps": 8}


def attention_grad_atomic(kind: str, size: int, is_hopper: bool) -> dict[str, int]:
    """Multicast would keep two blocks in step, and so have them add to the same addresses at the same time."""
    schedule = {"turns": 1} if size <= 64 else {"turns": 0, "cluster": 1}
    return attention_grad_kv(kind, 0, size, False, is_hopper) | schedule


def with_options(
    kernel: str, tiling: dict[str, int], size: int, mask_rows: int, is_capped: bool, is_mask_wide: bool = False
) -> dict[str, int]:
    """Shortens the steps of attention's loop where a mask, or the slopes of a cap, need room."""
    if tiling["BM"] <= 16 or not (mask_rows or (is_capped and kernel != "attention")):
        return tiling
    step = "BM" if kernel == "attention_grad_kv" else "BN"
    is_tight = (mask_rows > 1 and size > 128) or (is_mask_wide and step == "BM")
    return {**tiling, step: min(tiling[step], 32 if is_tight else 64)}


def packed(kernel: str, kind: str, size: int, is_hopper: bool) -> dict[str, int]:
    """Tiles packed attention. Two stages of keys leave room to fetch the next tile of queries ahead."""
    stages = {"stages": 2} if kernel == "attention" and size == 128 and is_hopper else {}
    return {**ATTENTION[kernel](kind, 128, size, True, is_hopper), "persistent": 1, **stages}


@functools.lru_cache(1024)
def packed_grid(heads: int, entries: int, multiprocessors: int) -> tuple[int, int, int]:
    """Puts the heads of packed attention in small groups that share out the work evenly.

    Small groups keep their keys in the L2 cache. Work is taken to fall evenly from the first entry to the last.
    """

    def imbalance(members: int) -> float:
        falling = np.arange(entries, 0, -1).repeat(members)
        work = np.resize([falling, falling[::-1]], heads * entries)
        shares = np.bincount(np.arange(len(work)) % max(multiprocessors, 1), work, 1)
        return float(shares.max() / max(shares.mean(), 1e-9))

    # Real work falls less evenly, which favours more heads, and the cache favours fewer. Four did best.
    costs = {size: imbalance(size) + 0.004 * abs(size - 4) for size in range(1, min(heads, 9)) if heads % size == 0}
    members = min(costs, key=costs.__getitem__) if min(costs.values(), default=2) <= 1.06 else max(heads, 1)
    return members, entries, heads // members


def attention_grad_careful(kind: str, size: int) -> dict[str, int]:
    """Tiles the kernel that usually returns at once. It takes the simplest schedule, which compiles soonest."""
    return {"B": _portable_gradient(kind, size)["BM"], "tma": 0, "stages": 2, "overlap": 0}


def _portable_gradient(kind: str, size: int) -> dict[str, int]:
    """Chooses tiles of which four fit the shared memory of any GPU."""
    count = min(32 if kind == "f32" else 64, (2048 if kind == "f32" else 4096) // size)
    return {"BM": count, "BN": count}


ATTENTION = {
    "attention": attention,
    "attention_with_lse": attention,
    "attention_grad_q": attention_grad_q,
    "attention_grad_kv": attention_grad_kv,
}
