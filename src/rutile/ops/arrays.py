"""Allocates, reshapes and inspects the arrays of each library that the operations take."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from rutile.errors import LaunchError
from rutile.runtime.arguments import dtypes
from rutile.runtime.arguments.device_array import DeviceArray
from rutile.runtime.launch.recording import deferrer, require_view

FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def library_of(array: Any) -> Any:
    """Gives the module that an array comes from, or None for Rutile's own."""
    if isinstance(array, DeviceArray):
        return None
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        return torch
    if isinstance(array, np.ndarray):
        return np
    if (cupy := sys.modules.get("cupy")) is not None and isinstance(array, cupy.ndarray):
        return cupy
    raise LaunchError(f"rutile.ops takes NumPy, PyTorch, CuPy and Rutile arrays, not a {type(array).__name__}")


_name = functools.lru_cache(64)(str)
"""Names a dtype, through a cache because NumPy takes microseconds to do it."""


def dtype_name(array: Any) -> str:
    """Names an array's dtype as NumPy would, whatever its library."""
    dtype = array.dtype
    return _name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def element(array: Any, floats_only: bool = True) -> str:
    """Gives the name in Rust of an array's element type."""
    name = dtype_name(array)
    if name not in (FLOATS if floats_only else dtypes.RUST_NAMES):
        raise LaunchError(f"this operation takes {', '.join(FLOATS) if floats_only else 'numbers'}, not {name}")
    return dtypes.RUST_NAMES[name]


def empty(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    """Allocates a contiguous array in the library and on the device of another, by default with its dtype."""
    array = _uninitialized(like, shape, dtype)
    if deferrer():  # No kernel will fill it, and the caller may take its contents for indices.
        array[...] = 0
    return array


def _uninitialized(like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
    library = library_of(like)
    if library is None:
        return DeviceArray(shape, dtype or like.dtype, like.device)
    if library.__name__ == "torch":
        return like.new_empty(shape, dtype=getattr(library, dtype)) if dtype else like.new_empty(shape)
    if type(like) is np.matrix and len(shape) != 2:
        like = np.asarray(like)
    return library.empty_like(like, dtype=dtype or like.dtype, shape=shape, order="C")


def reshaped(array: Any, *shape: int) -> Any:
    """Gives a view in another shape where the strides allow one, and otherwise a copy, if the library makes those."""
    if array.shape == shape:
        return array
    if type(array) is np.matrix and len(shape) != 2:  # This class would keep two axes.
        array = np.asarray(array)
    return require_view(array.reshape(shape), array)


def merged(array: Any, kept: int) -> Any:
    """Flattens all but the last `kept` axes into one."""
    shape = tuple(array.shape)
    return array if len(shape) == kept + 1 else reshaped(array, math.prod(shape[:-kept]), *shape[-kept:])


def as_batch(array: Any, right: Any) -> Any:
    """Gives an operand three axes, for a matmul with `right`. If that is one matrix, all the rows form one too."""
    return merged(merged(array, 1) if len(right.shape) == 2 else array, 2)


def is_contiguous(array: Any) -> bool:
    if isinstance(array, DeviceArray):
        return array._is_contiguous
    return bool(array.is_contiguous() if hasattr(array, "is_contiguous") else array.flags.c_contiguous)
