"""Reads where an array is and how it is laid out, whichever library it comes from. No data is copied."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from typing import Any, NamedTuple

import numpy as np

from rutile.runtime.arguments import dlpack, dtypes, torch_modes
from rutile.runtime.arguments.values import BadValue, is_masked
from rutile.runtime.cuda import driver
from rutile.runtime.device.bound import LEGACY_STREAM, Array
from rutile.runtime.device.naming import CPU

_LEGACY_IN_PROTOCOLS = 1
"""How DLPack and the CUDA array interface name the legacy stream."""
_REFUSALS = (AttributeError, BufferError, LookupError, OverflowError, RuntimeError, TypeError, ValueError)
"""What a producer raises for an array that it cannot share, and what reading a malformed description does."""


class OwnArray:
    """The base of `DeviceArray`, by which this module knows one."""

    _address: int
    _device: int

    def _use(self) -> int:
        """Gives the address, for work that is about to be enqueued."""
        raise NotImplementedError


def read(value: Any) -> Array:
    """Describes an array of any library that Rutile knows, or raises `BadValue`."""
    if isinstance(value, np.ndarray):
        if is_masked(value) and (value.dtype.names or np.ma.is_masked(value)):
            raise BadValue("got a masked array, whose mask a kernel would ignore: pass its `.data` or `.filled()`")
        return _strided(value, "numpy", value.ctypes.data, CPU, read_only=not value.flags.writeable)
    if isinstance(value, OwnArray):
        return _strided(value, "rutile", value._use(), value._device)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _read_torch(torch, value)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        with value.device:
            return _strided(value, "cupy", value.data.ptr, value.device.id, stream=cupy.cuda.get_current_stream().ptr)
    if isinstance(value, Array):
        return value
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise BadValue("got an array that JAX is tracing, which has no memory yet: use `rutile.jax_op`")
    if is_shared_by_protocol(value):
        return _read_foreign(value)
    raise BadValue(
        "takes an array (NumPy, PyTorch, CuPy, or any with DLPack or the CUDA array interface), "
        f"not a {type(value).__name__}"
    )


def _strided(
    value: Any, library: str, address: int, device: int, read_only: bool = False, stream: int = LEGACY_STREAM
) -> Array:
    """Describes an array that has NumPy's attributes."""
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
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise BadValue("got a parameter of a lazy module, which has no memory until the module has run")
    if tensor.is_conj() or tensor.is_neg():
        raise BadValue("got a lazily conjugated or negated tensor: call `resolve_conj()` or `resolve_neg()` on it")
    if not torch_modes.has_memory(tensor):
        raise BadValue(
            f"got a {type(tensor).__name__} that has no memory of its own, as under a tracer or a transform: "
            "use `rutile.torch_op`"
        )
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


class Borrowed(NamedTuple):
    """The owner of a foreign array: the object that shared it, and its DLPack capsule if it has one."""

    producer: Any
    capsule: Any = None


def is_shared_by_protocol(value: Any) -> bool:
    """Tells whether an object offers DLPack or the CUDA array interface, without asking it for either."""
    return any(
        hasattr(type(value), name) or hasattr(value, name) for name in ("__dlpack__", "__cuda_array_interface__")
    ) and not isinstance(value, type)


def producer_stream(producer: Any) -> int:
    """Gives the stream that an object's CUDA array interface names now, or else the legacy one."""
    if not _is_immutable(producer):
        with contextlib.suppress(*_REFUSALS):  # It may have DLPack alone for this array.
            return _stream_of(producer.__cuda_array_interface__)
    return LEGACY_STREAM


def _read_foreign(value: Any) -> Array:
    try:
        return _read_dlpack(value) if hasattr(value, "__dlpack__") else _read_cuda_interface(value)
    except _REFUSALS as error:
        reason = f"its interface lacks {error}" if isinstance(error, KeyError) else error
        raise BadValue(f"got a {type(value).__name__} that cannot be shared: {reason}") from error


def _read_dlpack(value: Any) -> Array:
    """Reads an array whose producer makes its work visible to the legacy stream, which a launch then follows."""
    kind = value.__dlpack_device__()[0]
    if kind not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise BadValue(f"got an array on a device that is neither a CPU nor a CUDA GPU (DLPack type {kind})")
    on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    shared = dlpack.borrow(value, _LEGACY_IN_PROTOCOLS if on_gpu else None)
    shape, size = shared.shape, shared.dtype.itemsize
    steps = shared.steps or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Array(
        Borrowed(value, shared.capsule),
        "foreign",
        shared.address,
        shape,
        tuple(step * size for step in steps),
        size,
        dtypes.describe(shared.dtype),
        max(shared.device_id, 0) if on_gpu else CPU,
        read_only=shared.read_only or _is_immutable(value),
        producer_stream=producer_stream(value) if on_gpu else LEGACY_STREAM,
    )


def _read_cuda_interface(value: Any) -> Array:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BadValue("got an array with a mask, which a kernel would ignore")
    address, read_only = operator.index(interface["data"][0] or 0), bool(interface["data"][1])
    shape, dtype = tuple(map(operator.index, interface["shape"])), np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(name for name, *_ in interface.get("descr", ())):
        dtype = np.lib.format.descr_to_dtype(interface["descr"])
    packed = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(map(operator.index, interface.get("strides") or packed))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"no array has the shape {shape} and the strides {strides}")
    return Array(
        Borrowed(value),
        "foreign",
        address,
        shape,
        strides,
        dtype.itemsize,
        dtypes.describe(dtype),
        _device_at(address, is_empty=0 in shape),
        read_only=read_only,
        producer_stream=_stream_of(interface),
    )


def _device_at(address: int, is_empty: bool) -> int:
    """Asks the driver which GPU has some memory. An empty array may have none."""
    driver.require(0)
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, number = driver.api().cuPointerGetAttribute(attribute, address)
    if status and not is_empty:
        raise ValueError(f"no GPU has memory at {address:#x}")
    return driver.current_device() if status else int(number)


def _stream_of(interface: Any) -> int:
    """Reads the stream of a CUDA array interface."""
    stream = operator.index(interface.get("stream") or LEGACY_STREAM)
    if not 0 <= stream < 1 << 64:
        raise ValueError(f"{stream} is not a stream")
    return LEGACY_STREAM if stream == _LEGACY_IN_PROTOCOLS else stream


def _is_immutable(value: Any) -> bool:
    """Tells whether an array is JAX's. Those must not be written, but do not say so."""
    return type(value).__module__.startswith("jax")
