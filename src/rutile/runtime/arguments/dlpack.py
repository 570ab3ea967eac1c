"""Reads and writes DLPack capsules, on either device and for every element type that a kernel can take.

NumPy knows neither a GPU's memory nor bfloat16 and the FP8 types. It still makes our capsules, since it has a deleter
that is safe to call from any thread; only their device and their type are then corrected.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from rutile.runtime.arguments import dtypes

CPU, CUDA, CUDA_HOST, VULKAN, CUDA_MANAGED = 1, 2, 3, 7, 13
"""The types of device."""

_VERSION = (1, 1)
_READ_ONLY, _IS_COPY = 1, 2
_PLAIN_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_FP8_FORMS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bool": (6, 8),
    **{f"float8_{form}": (code, 8) for code, form in enumerate(_FP8_FORMS, 7)},
}
"""The code and the bits of each dtype, by its name in NumPy."""
_NAMES = {kind: name for name, kind in _TYPES.items()}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Shared(NamedTuple):
    """An array that another library has shared. Its memory is valid while the capsule lives."""

    capsule: Any
    address: int
    shape: tuple[int, ...]
    steps: tuple[int, ...] | None
    """The strides in elements, or None for a C-contiguous array."""
    dtype: np.dtype[Any]
    device_id: int
    read_only: bool


def borrow(producer: Any, stream: int | None) -> Shared:
    """Asks an object for its array, to be used on a stream. Raises `BufferError` if no kernel could take it."""
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # It is older than DLPack 1.0.
        capsule = producer.__dlpack__(**options)
    tensor, flags = _open(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _NAMES:
        raise BufferError(f"its DLPack type {(tensor.code, tensor.bits, tensor.lanes)} is not one that Rutile knows")
    return Shared(
        capsule,
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtypes.as_numpy(_NAMES[tensor.code, tensor.bits]),
        tensor.device_id,
        bool(flags & (_READ_ONLY | _IS_COPY)),  # What a kernel wrote to a copy would be lost.
    )


def lend(outline: Any, dtype: np.dtype[Any], device: tuple[int, int], max_version: Any, is_copy: bool) -> Any:
    """Makes a capsule for the memory that a writable NumPy array outlines. The capsule keeps that array alive."""
    if not dtype.isnative or dtype.name not in _TYPES:
        raise BufferError(f"DLPack has no type for {dtype}")
    carrier = outline.view("c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}")
    capsule = carrier.__dlpack__(max_version=max_version)
    tensor = _open(capsule)[0]
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = _TYPES[dtype.name]
    if _capsule_name(capsule) == _VERSIONED_NAME:
        versioned = _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED_NAME))
        versioned.flags = _IS_COPY if is_copy else 0
    return capsule


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """Gives the tensor in a capsule, and its flags. The capsule is not consumed, so it still calls the deleter."""
    name = _capsule_name(capsule)
    if name == _PLAIN_NAME:
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != _VERSIONED_NAME:
        raise BufferError("its DLPack capsule has been used already")
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    if versioned.major != _VERSION[0]:
        raise BufferError(f"it has DLPack {versioned.major}.{versioned.minor}, and Rutile reads version 1")
    return versioned.tensor, versioned.flags
