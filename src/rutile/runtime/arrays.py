"""Reads where an array is and how it is laid out, whichever library it comes from. No data is copied."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rutile.runtime import dtypes
from rutile.runtime.device_array import DeviceArray, outline
from rutile.runtime.devices import CPU
from rutile.runtime.dtypes import DType
from rutile.runtime.values import BadValue

LEGACY_STREAM = 0
_DLPACK_HOST, _DLPACK_GPU = (1, 3), (2, 13)


@dataclass(slots=True)
class Array:
    owner: Any
    library: str
    """`numpy`, `torch`, `cupy`, `rutile`, `xla`, or `foreign` for what comes through a protocol."""
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int
    dtype: DType
    device: int
    """A GPU's number, or `CPU`."""
    read_only: bool = False
    stream: int = LEGACY_STREAM
    """The stream that its library is working on."""

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def is_contiguous(self, first_axis: int = 0) -> bool:
        expected = self.itemsize
        for extent, stride in zip(self.shape[first_axis:][::-1], self.strides[::-1], strict=False):
            if extent != 1 and stride != expected:
                return self.is_empty
            expected *= extent
        return True

    def overlaps(self, other: Array) -> bool:
        if self.is_empty or other.is_empty:
            return False
        (low, high), (other_low, other_high) = self.span(), other.span()
        return low < other_high and other_low < high and bool(np.shares_memory(self._outline(), other._outline()))

    def span(self) -> tuple[int, int]:
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(r for r in reaches if r < 0), self.address + self.itemsize + sum(
            r for r in reaches if r > 0
        )

    def _outline(self) -> Any:
        return outline(self.address, self.shape, self.strides, self.itemsize)


def read(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if isinstance(value, sys.modules["numpy.ma"].MaskedArray if "numpy.ma" in sys.modules else ()):
            raise BadValue("got a masked array, whose mask a kernel would ignore: pass its `.data` or `.filled()`")
        return _strided(value, "numpy", value.ctypes.data, CPU, read_only=not value.flags.writeable)
    if isinstance(value, DeviceArray):
        return _strided(value, "rutile", value._address, value._device)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _read_torch(torch, value)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        with value.device:
            return _strided(value, "cupy", value.data.ptr, value.device.id, stream=cupy.cuda.get_current_stream().ptr)
    if isinstance(value, Array):
        return value
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise BadValue("got an array that JAX is tracing, which has no memory yet: use `rutile.jax_op`")
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return _read_foreign(value)
    raise BadValue(
        "takes an array (NumPy, PyTorch, CuPy, or any with DLPack or the CUDA array interface), "
        f"not a {type(value).__name__}"
    )


def _strided(
    value: Any, library: str, address: int, device: int, read_only: bool = False, stream: int = LEGACY_STREAM
) -> Array:
    return Array(
        value,
        library,
        address,
        value.shape,
        value.strides,
        value.dtype.itemsize,
        dtypes.describe(value.dtype),
        device,
        read_only,
        stream,
    )


def _read_torch(torch: Any, tensor: Any) -> Array:
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_nested:
        raise BadValue(f"takes a dense tensor on a CPU or a CUDA GPU, not a {tensor.layout} one on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise BadValue("got a lazily conjugated or negated tensor: call `resolve_conj()` or `resolve_neg()` on it")
    if tensor.numel() and not tensor.data_ptr():
        raise BadValue(f"got a {type(tensor).__name__} that has no memory of its own")
    size, device = tensor.element_size(), tensor.get_device()
    stream = torch.cuda.current_stream(device).cuda_stream if device != CPU else LEGACY_STREAM
    strides = tuple(stride * size for stride in tensor.stride())
    return Array(
        tensor,
        "torch",
        tensor.data_ptr(),
        tuple(tensor.shape),
        strides,
        size,
        str(tensor.dtype).removeprefix("torch."),
        device,
        False,
        stream,
    )


def _read_foreign(value: Any) -> Array:
    """The producer makes its work visible to the legacy stream, which the launch then follows."""
    from cuda.core.utils import StridedMemoryView

    try:
        kind = value.__dlpack_device__()[0] if hasattr(value, "__dlpack__") else _DLPACK_GPU[0]
        if kind not in (*_DLPACK_HOST, *_DLPACK_GPU):
            raise BadValue(f"got an array on a device that is neither a CPU nor a CUDA GPU (DLPack type {kind})")
        on_gpu = kind in _DLPACK_GPU
        view = StridedMemoryView.from_any_interface(value, stream_ptr=1 if on_gpu else -1)
        shape, dtype = tuple(view.shape), view.dtype
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadValue(f"got a {type(value).__name__} that cannot be shared: {error}") from error
    steps = view.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    read_only = view.readonly or type(value).__module__.startswith(
        "jax"
    )  # JAX arrays are immutable, but do not say so.
    strides = tuple(step * dtype.itemsize for step in steps)
    return Array(
        view,
        "foreign",
        view.ptr,
        shape,
        strides,
        dtype.itemsize,
        dtypes.describe(dtype),
        max(view.device_id, 0) if on_gpu else CPU,
        read_only,
    )
