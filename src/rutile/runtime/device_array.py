"""Arrays on a device, for programs that have neither PyTorch nor CuPy."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import weakref
from typing import Any

import numpy as np

from rutile.errors import Error, SetupError
from rutile.runtime import devices, driver, dtypes
from rutile.runtime.devices import CPU

_HOST_ALIGNMENT = 256


class DeviceArray:
    """A C-contiguous array. Other libraries can share it through DLPack or the CUDA array interface."""

    def __init__(self, shape: Any, dtype: Any, device: str | None) -> None:
        try:
            outline = np.empty((), dtypes.as_numpy(dtype))  # The axes of a subarray dtype become axes of the array.
        except (TypeError, ValueError):
            raise TypeError(f'{dtype!r} is not a dtype; give one such as "float32", np.uint8 or torch.int64') from None
        if outline.dtype.hasobject:
            raise TypeError("a device array cannot hold Python objects")
        self.shape: tuple[int, ...] = (*_sizes(shape), *outline.shape)
        self.dtype = outline.dtype
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.strides = _strides(self.shape, self.dtype.itemsize)
        self._device = devices.default(devices.parse(device))
        self._host: Any = None
        if self._device == CPU:
            storage = np.zeros(self.nbytes + _HOST_ALIGNMENT, np.uint8)
            self._host = np.ndarray(self.shape, self.dtype, storage, -storage.ctypes.data % _HOST_ALIGNMENT)
            self._address: int = self._host.ctypes.data
            return
        from rutile.runtime import cuda

        self._gpu = cuda.device(self._device)
        with self._gpu.setting_up():
            try:
                self._address = int(driver.call("cuMemAlloc", max(self.nbytes, 1)))
            except driver.DriverError as error:
                raise SetupError(f"cannot allocate {self.nbytes} bytes on {self.device}: {error}") from None
        weakref.finalize(self, _free, self._gpu, self._address, os.getpid()).atexit = False

    @property
    def device(self) -> str:
        return devices.name(self._device)

    def numpy(self) -> Any:
        """A copy on the host. Waits for the device, and raises a pending `KernelPanic`."""
        if self._device == CPU:
            return self._host.copy()
        self._gpu.synchronize()
        host = np.empty(self.shape, self.dtype)
        with self._gpu.current():
            driver.call("cuMemcpyDtoH", host.ctypes.data, self._address, self.nbytes)
        return host

    def reshape(self, shape: int | tuple[int, ...]) -> DeviceArray:
        """The same memory in another shape."""
        view = object.__new__(DeviceArray)
        vars(view).update(vars(self), _base=self)
        view.shape = np.broadcast_to(np.empty((), bool), self.size).reshape(shape).shape
        view.strides = _strides(view.shape, self.dtype.itemsize)
        view._host = None if self._host is None else self._host.reshape(shape)
        return view

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<rutile array of {self.dtype}, shape {self.shape}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must own its memory."""
        return to_device, (self.numpy(), self.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a device array becomes a NumPy array only by copying")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._device == CPU:
            raise AttributeError("the array is on the CPU device")
        described = {"descr": self.dtype.descr} if self.dtype.names else {}
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._address, False),
            "stream": 1,
            **described,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._device == CPU else (2, self._device)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self._device == CPU:
            return self._host.__dlpack__(**options)
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        with self._gpu.current():
            if stream not in (None, -1, 0, 1):
                self._gpu.order(0, stream or 0)
            memory = Buffer.from_handle(self._address, max(self.nbytes, 1), owner=self)
            return StridedMemoryView.from_buffer(memory, self.shape, dtype=self.dtype).__dlpack__(**options)


def _sizes(shape: Any) -> tuple[int, ...]:
    message = f"the shape of an array must be a whole number or a tuple of them, not {shape!r}"
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(message) from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape of an array cannot have a negative size, as {shape!r} does")
    return sizes


def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _free(gpu: Any, address: int, process: int) -> None:
    """The driver waits for the kernels that may still use the memory."""
    if os.getpid() == process:
        with contextlib.suppress(Error), gpu.setting_up():
            driver.call("cuMemFree", address)


def to_device(array: Any, device: str | None = None) -> DeviceArray:
    """Copies a host array to a device: by default the GPU if there is one, and else the CPU device."""
    try:
        host = np.asarray(array, order="C")
    except ValueError as error:
        raise ValueError(f"to_device takes an array, or nested lists whose rows have one length: {error}") from None
    copy = DeviceArray(host.shape, host.dtype, device)
    if copy._device == CPU:
        copy._host[...] = host
    else:
        with copy._gpu.current():
            driver.call("cuMemcpyHtoD", copy._address, host.ctypes.data, host.nbytes)
            driver.call("cuStreamSynchronize", 0)
    return copy


def zeros(shape: int | tuple[int, ...], dtype: Any = np.float32, device: str | None = None) -> DeviceArray:
    """An array of zeros on a device: by default the GPU if there is one, and else the CPU device."""
    array = DeviceArray(shape, dtype, device)
    if array._device != CPU:
        with array._gpu.current():
            driver.call("cuMemsetD8", array._address, 0, array.nbytes)
            driver.call("cuStreamSynchronize", 0)
    return array
