"""Launches the kernels whose outputs do not settle their grid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rutile.ops.operation import instance


def on_grid(kernel: str) -> Callable[..., Any]:
    """Makes the `instantiate` of an operation whose rule for generics also gives a `grid`."""
    return lambda grid, **generics: instance(kernel, **generics)[grid]


def tile_count(extent: int, tile: int) -> int:
    return -(-extent // tile)
