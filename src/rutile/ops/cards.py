"""The choices of the operations that differ on NVIDIA's GPUs other than Hopper.

Their warps wait for their own products, so a multiprocessor needs eight, each with a large share of the tile. One block
has all eight here, since two would not fit in 99 KB. The sizes come from sweeps on a Hopper that stood in for each.
"""

from __future__ import annotations

from typing import Any

from rutile.ops.arrays import element
from rutile.ops.grids import tile_count
from rutile.ops.matmuls.plans import Plan
from rutile.runtime import cuda
from rutile.runtime.arguments import arrays, devices

_WAVES = 2
"""With fewer waves of such blocks, the last would leave too many multiprocessors idle."""
_THREE_DEEP_STAGES = 3 * (128 + 256) * 64 * 2


def _gpu_of(array: Any) -> cuda.Gpu | None:
    """Gives an array's GPU, if it is one of these."""
    device = array.get_device() if hasattr(array, "get_device") else arrays.read(array).device
    if device == devices.CPU or devices.is_vulkan(device):
        return None
    gpu = cuda.device(device)
    return None if gpu.architecture.has_wgmma else gpu


def _card_of(array: Any) -> cuda.Gpu | None:
    """Gives the GPU of an array of 16-bit floats, if it is one of these from sm_80 on."""
    gpu = _gpu_of(array)
    return gpu if gpu and gpu.architecture.has_wide_mma and element(array) != "f32" else None


def for_two_accumulators(array: Any) -> dict[str, int]:
    """Gives the schedule of a product that holds 128 x 128 totals twice, which four warps would spill."""
    return {"warps": 8} if _gpu_of(array) else {}


def for_large_attention(q: Any) -> dict[str, int]:
    """Gives the schedule of attention in its largest tiles. Without tensor cores, four warps would spill those."""
    gpu = _gpu_of(q)
    return {"warps": 8} if gpu and not gpu.architecture.has_wide_mma and element(q) == "bf16" else {}


def matmul_plan(a: Any, b: Any) -> Plan | None:
    """Gives the plan of a large product, unless the rule for any other device serves."""
    (batch, rows, _), columns = a.shape, b.shape[2]
    if min(rows, columns) < 512 or not (card := _card_of(a)):
        return None
    if batch * tile_count(rows, 128) * tile_count(columns, 256) < _WAVES * card.multiprocessors:
        return None
    # A producer does well with two stages, but threads that copy for themselves need three.
    is_deep = card.architecture.has_tma or card.max_shared_bytes >= _THREE_DEEP_STAGES
    return Plan(element(a), (("BM", 128), ("BN", 256), ("BK", 64 if is_deep else 32)))


def attention(q: Any) -> dict[str, int]:
    """Tiles plain attention over long sequences with heads of about 128, or else gives nothing."""
    batch, heads, queries, size = q.shape
    if not 64 < size <= 128 or queries < 1024 or not (card := _card_of(q)):
        return {}
    is_busy = batch * heads * tile_count(queries, 256) >= _WAVES * card.multiprocessors
    return {"BM": 256, "BN": 32, "warps": 8} if is_busy else {}
