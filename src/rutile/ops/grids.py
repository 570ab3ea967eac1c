"""Launches the kernels whose outputs do not settle their grid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rutile.ops.operation import instance


def on_grid(kernel: str) -> Callable[..., Any]:
    """Makes the `instantiate` of an operation whose rule for generics may also give a `grid`."""

    def instantiate(grid: Any = None, **generics: Any) -> Any:
        return instance(kernel, **generics) if grid is None else instance(kernel, **generics)[grid]

    return instantiate


def tile_count(extent: int, tile: int) -> int:
    return -(-extent // tile)
