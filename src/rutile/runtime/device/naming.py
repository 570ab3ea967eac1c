"""How devices are numbered and named. A CUDA GPU goes by its ordinal, and all else is negative."""

from __future__ import annotations

CPU = -1
ANY_GPU, ANY_VULKAN = -2, -3
"""The pins of `device="cuda"` and `device="vulkan"`, which any device of that kind satisfies."""
_FIRST_VULKAN = -4


def vulkan(ordinal: int) -> int:
    """Gives the number of `vulkan:N`."""
    return _FIRST_VULKAN - ordinal


def is_vulkan(device: int) -> bool:
    return device <= ANY_VULKAN


def vulkan_ordinal(device: int) -> int:
    return _FIRST_VULKAN - device


def satisfies(device: int, pinned: int | None) -> bool:
    return pinned in (None, device) or pinned == (ANY_VULKAN if is_vulkan(device) else ANY_GPU if device >= 0 else CPU)


def name(device: int) -> str:
    """Spells a device's number as users write it, such as `cpu`, `cuda` or `vulkan:0`."""
    numbered = f"vulkan:{vulkan_ordinal(device)}" if is_vulkan(device) else f"cuda:{device}"
    return {CPU: "cpu", ANY_GPU: "cuda", ANY_VULKAN: "vulkan"}.get(device, numbered)
