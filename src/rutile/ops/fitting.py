"""Shrinks the tiles of a launch until they fit a device that has less shared memory than our rules assume.

Vulkan devices have from 32 KiB, and what a kernel needs there depends on their matrix units. So the compiler is asked.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from rutile.errors import CompileError, LaunchError

_LEAST = {"BK": 16, "BN": 8, "BM": 8}
_fitted: dict[Hashable, Mapping[str, Any]] = {}
"""The generics that took the place of others, for a kernel on a device."""


def launch_fitted(
    kernel: Hashable, like: Any, launch: Callable[[Mapping[str, Any]], object], generics: Mapping[str, Any]
) -> None:
    """Calls `launch` with some generics, or with smaller tiles. `like` is an array on the device."""

    def key() -> Hashable:
        return kernel, str(like.device), *generics.items()

    chosen = _fitted.get(key(), generics) if _fitted else generics
    while True:
        try:
            launch(chosen)
            return
        except (CompileError, LaunchError) as error:
            if "shared memory" not in str(error) or not (smaller := halved(chosen)):
                raise
        _fitted[key()] = chosen = smaller


def halved(generics: Mapping[str, Any]) -> dict[str, Any] | None:
    """Halves a product's step along K, or else the longer side of a tile. Gives None if nothing can be halved.

    A grid that is given depends on the sides, so those then stay.
    """
    names = ["BK"] if "BK" in generics else [] if "grid" in generics else ["BN", "BM"]
    if not (names := [name for name in names if generics.get(name, 0) > _LEAST[name]]):
        return None
    name = max(names, key=generics.__getitem__)
    scales = {"BM": "SA", "BN": "SB"}.get(name, "")  # An FP8 product may have a scale for each row of a tile.
    return {
        each: value // 2 if each == name or (each == scales and value > 1) else value
        for each, value in generics.items()
    }
