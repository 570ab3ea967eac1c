"""The choices of the operations that differ on a Vulkan device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from rutile.bundle import vulkan
from rutile.ops.arrays import element
from rutile.ops.grids import tile_count
from rutile.ops.matmuls.plans import Plan
from rutile.ops.operation import instance
from rutile.ops.tilings import power_of_two
from rutile.runtime.arguments import devices
from rutile.runtime.arguments.device_array import DeviceArray
from rutile.runtime.device.interface import QueuedDevice

_LARGE_TILING = (("BM", 128), ("BN", 128), ("BK", 64))
"""One stage of this fits in 48 KiB, and is faster than two stages of half the depth."""
_MOST_DEPTH, _BLOCK_ELEMENTS = 4096, 8192
LONG_SEARCH = {"N": 32768, "SPLIT": 1, "warps": 16}
"""With no cluster to share a long row, one large block searches it in few steps."""
_FEW_QUERIES, _KEYS_OF_A_PART, _MOST_PARTS = 16, 128, 64


def holds(array: Any) -> bool:
    return isinstance(array, DeviceArray) and devices.is_vulkan(array._device)


def lacks_shared_memory(array: Any, size: int) -> bool:
    return holds(array) and vulkan.parse(_gpu_of(array).mode(None).targets[0]).shared_bytes < size


def multiprocessors(array: Any) -> int:
    return _gpu_of(array).multiprocessors if holds(array) else 0


def _gpu_of(array: Any) -> QueuedDevice:
    return cast(QueuedDevice, devices.get(array._device))


def matmul_plan(a: Any, b: Any) -> Plan | Callable[[Any, Any, Any], None] | None:
    """Gives what launches a product on a Vulkan device, unless the rule for any other device serves."""
    if not holds(a):
        return None
    if a.shape[1] == 1 and a.shape[2] >= 128 and b.strides[1] == b.dtype.itemsize:  # As in decoding one sequence.
        return _vector_product
    if min(a.shape[1], b.shape[2]) < 512 or element(a) == "f32":
        return None
    # Four warps do best if a second block works while they wait. A block that is alone needs more.
    is_alone = a.shape[0] * tile_count(a.shape[1], 128) * tile_count(b.shape[2], 128) <= multiprocessors(a)
    return Plan(element(a), (*_LARGE_TILING, ("warps", 8 if is_alone else 4)))


def _vector_product(c: Any, a: Any, b: Any) -> None:
    """Multiplies without tiles of the matrix in shared memory, since each element is used once."""
    depth = min(power_of_two(a.shape[2]), _MOST_DEPTH)
    kernel = instance("matvec", E=element(a), R=min(_BLOCK_ELEMENTS // depth, 16), BK=depth, PARTS=1, warps=4)
    kernel(c.swapaxes(1, 2), b.swapaxes(1, 2), a)


def long_rows(kernel: str, x: Any, tiling: dict[str, int]) -> dict[str, int]:
    """Keeps Hopper's tiling of a long row if one block holds it, as 16-bit numbers that are widened at each use.

    A softmax would then compute each exponential twice, which with the rounding of `bf16` is too much work.
    """
    is_held = tiling.get("WHOLE") and "PARTS" not in tiling
    return tiling if is_held and (kernel, element(x)) != ("softmax", "bf16") else {}


def split_keys(q: Any, keys: int) -> dict[str, int]:
    """Tiles attention that has few queries for each head, as `tilings.split_keys` does, or else gives nothing."""
    if q.shape[2] > _FEW_QUERIES:
        return {}
    blocks = 4 * _gpu_of(q).multiprocessors
    parts = min(blocks // max(q.shape[0] * q.shape[1], 1), keys // _KEYS_OF_A_PART, _MOST_PARTS)
    return {"BM": _FEW_QUERIES, "BN": 64, "spread": max(parts, 1)}
