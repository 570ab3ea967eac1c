"""Arrays on a device, for programs that have neither PyTorch nor CuPy."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rutile.errors import ArgumentTypeError, ArgumentValueError
from rutile.runtime import cuda
from rutile.runtime.arguments import arrays, devices, dlpack, dtypes, host_copies
from rutile.runtime.arguments.values import is_masked, shown
from rutile.runtime.device.bound import LEGACY_STREAM, outline
from rutile.runtime.device.interface import Span
from rutile.runtime.device.naming import CPU, is_vulkan, vulkan_ordinal

_MAX_AXES, _MAX_BYTES = 64, 1 << 62
"""The largest array that NumPy can describe."""


class Transfer:
    """A copy between the host and a device that has been started."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def wait(self) -> None:
        """Waits for the copy, after which the host's array may be used again. It raises a pending `KernelPanic`."""
        self._wait()


class DeviceArray(arrays.OwnArray):
    """A C-contiguous array, or a view of one. It can be shared through DLPack or the CUDA array interface."""

    def __init__(self, shape: Any, dtype: Any, device: str | None, zeroed: bool = False) -> None:
        self.shape, self.dtype = _checked(shape, dtype)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.strides = _strides(self.shape, self.dtype.itemsize)
        self._is_contiguous = True
        self._device = devices.default(devices.parse(device))
        self._allocation = devices.get(self._device).allocate(self.nbytes, zeroed)
        """Keeps the memory alive. Views share it."""
        self._address = self._allocation.address

    @property
    def device(self) -> str:
        return devices.name(self._device)

    def numpy(self) -> Any:
        """Copies the array to the host. It waits for the device, and raises a pending `KernelPanic`."""
        host = host_copies.download(arrays.read(self), self.dtype)
        return host if self._is_contiguous else host.copy()

    def copy_from(self, host: Any) -> Transfer:
        """Starts to fill the array from a NumPy array, which must not change until the copy has been waited for.

        The copy comes after earlier launches on this memory and before later ones. If the NumPy array is `pinned`, the
        copy runs beside all other launches.
        """
        return self._start_copy(host, "copy_from", is_upload=True)

    def copy_to(self, host: Any) -> Transfer:
        """Starts to copy the array to a NumPy array, which must not be used until the copy has been waited for.

        It is ordered as `copy_from` is.
        """
        return self._start_copy(host, "copy_to", is_upload=False)

    def _start_copy(self, host: Any, name: str, is_upload: bool) -> Transfer:
        if not isinstance(host, np.ndarray) or is_masked(host):
            raise ArgumentTypeError(f"{name} takes a plain NumPy array, not a {type(host).__name__}")
        if (host.shape, host.dtype) != (self.shape, self.dtype):
            raise ArgumentValueError(
                f"{name} needs an array of {self.dtype} with the shape {self.shape}, not {host.dtype} with {host.shape}"
            )
        if not (self._is_contiguous and host.flags.c_contiguous):
            side = "NumPy" if self._is_contiguous else "device"
            raise ArgumentValueError(f"{name} copies between contiguous arrays, and the {side} array is not one")
        if not (is_upload or host.flags.writeable):
            raise ArgumentValueError(f"{name} got a read-only array")
        if not self.nbytes:
            return Transfer(lambda: None)
        return Transfer(devices.get(self._device).start_copy(self._allocation, self._span(), host, is_upload))

    def _use(self) -> int:
        allocation = self._allocation
        allocation.is_used = True
        if allocation.on_use:
            allocation.on_use(allocation, self._span())
        return self._address

    def _span(self) -> Span:
        if self._is_contiguous:
            return self._address, self._address + self.nbytes
        return np.lib.array_utils.byte_bounds(self._outline())

    def _lend(self) -> int:
        """Gives the address to another library, whose use of it cannot be followed."""
        self._allocation.is_lent = True
        return self._use()

    def reshape(self, shape: int | tuple[int, ...]) -> DeviceArray:
        """Views the same memory in another shape."""
        try:
            return self._view(self._outline().reshape(shape, copy=False))
        except ValueError as error:
            raise ArgumentValueError(
                f"cannot view an array of shape {self.shape} and strides {self.strides} as {shape}: {error}"
            ) from None

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        """Views the same memory with two axes exchanged."""
        return self._view(self._outline().swapaxes(first, second))

    def __getitem__(self, index: Any) -> DeviceArray:
        """Views a part of the array, by NumPy's rules."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if not (part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)):
                raise ArgumentTypeError(f"a device array's indices are integers, slices, `...` and None, not {part!r}")
        return self._view(self._outline()[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index: Any, values: Any) -> None:
        """Copies values from the host into a contiguous part, after the launches before it."""
        part = self[index]
        if not part._is_contiguous:
            raise ArgumentValueError(
                f"only a contiguous part of a device array can be assigned to, and {index!r} gives none"
            )
        # NumPy checks that Python's own numbers are in range, and takes tuples for the elements of a structured dtype.
        is_plain = isinstance(values, int | float | complex | list | tuple) and not host_copies.holds_mask(values)
        source = values if is_plain else host_copies.read(values, "an assignment to a device array")
        host = np.empty(part.shape, self.dtype)
        host[...] = source
        part._copy_from(host)

    def _copy_from(self, host: Any) -> None:
        """Fills a contiguous array from a C-contiguous NumPy array of the same shape and dtype."""
        # The copy has ended when this returns, so only earlier copies need to know of it.
        address = self._use() if self._allocation.on_use else self._address
        devices.get(self._device).copy_from_host(address, host.ctypes.data, host.nbytes)

    def _outline(self) -> Any:
        """Makes a NumPy array at the same addresses, whose elements must never be read."""
        return outline(self._address, self.shape, self.strides, self.dtype.itemsize, self)

    def _view(self, part: Any) -> DeviceArray:
        """Makes an array that shares this one's memory, and is laid out as an outline is."""
        view = object.__new__(DeviceArray)
        vars(view).update(vars(self))
        view.shape, view.size, view.nbytes = part.shape, part.size, part.nbytes
        view._is_contiguous = part.flags.c_contiguous
        view.strides = _strides(view.shape, self.dtype.itemsize) if view._is_contiguous else part.strides
        view._address = part.ctypes.data if view.size else self._address
        return view

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len() of an array without axes")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<rutile array of {self.dtype}, shape {self.shape}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the values, so that a copy owns its memory."""
        return to_device, (self.numpy(), self.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ArgumentValueError("a device array becomes a NumPy array only by copying")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._device == CPU:
            raise AttributeError("the array is on the CPU device")
        if is_vulkan(self._device):
            raise AttributeError("the array is on a Vulkan device")
        described = {"descr": self.dtype.descr} if self.dtype.names else {}
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if self._is_contiguous else self.strides,
            "typestr": self.dtype.str,
            "data": (self._lend() if self.size else 0, False),
            "stream": 1,
            **described,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        if is_vulkan(self._device):
            return dlpack.VULKAN, vulkan_ordinal(self._device)
        return (dlpack.CPU, 0) if self._device == CPU else (dlpack.CUDA, self._device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        own = self.__dlpack_device__()
        wanted = own if dl_device is None else tuple(dl_device)
        if wanted not in (own, (dlpack.CPU, 0)) or (wanted != own and copy is False):
            raise BufferError(f"an array on {self.device} cannot be shared with the DLPack device {wanted}")
        if wanted[0] == dlpack.VULKAN:
            raise BufferError(f"an array on {self.device} cannot be shared with another library; `numpy()` copies it")
        is_copy = bool(copy) or wanted != own
        array = to_device(self.numpy(), self.device if wanted == own else "cpu") if is_copy else self
        if array._device != CPU:
            array._lend()
            if min(array.strides, default=0) < 0:
                raise BufferError("a view with a negative step cannot be shared through DLPack")
            if stream not in (None, -1, 0, 1):
                gpu = cuda.device(array._device)
                with gpu.current():
                    gpu.order(LEGACY_STREAM, stream or 0)
        return dlpack.lend(array._outline(), array.dtype, array.__dlpack_device__(), max_version, is_copy)


def _checked(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Checks the shape and the dtype that a user gave for a new array."""
    try:
        element = np.empty((), dtypes.as_numpy(dtype))  # The axes of a subarray dtype become axes of the array.
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentTypeError(
            f'{dtype!r} is not a dtype; give one such as "float32", np.uint8 or torch.int64'
        ) from None
    if element.dtype.hasobject:
        raise ArgumentTypeError("a device array cannot hold Python objects")
    sizes = (*_sizes(shape), *element.shape)
    if len(sizes) > _MAX_AXES:
        raise ArgumentValueError(f"an array can have {_MAX_AXES} axes, not {len(sizes)}")
    if math.prod(filter(None, (*sizes, element.dtype.itemsize))) > _MAX_BYTES:
        raise ArgumentValueError(f"an array of {element.dtype} with the shape {shown(sizes)} is larger than any memory")
    return sizes, element.dtype


def _sizes(shape: Any) -> tuple[int, ...]:
    """Checks a shape that a user gave."""
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except (TypeError, RuntimeError):
        raise ArgumentTypeError(
            f"the shape of an array must be a whole number or a tuple of them, not {shown(shape)}"
        ) from None
    if min(sizes, default=0) < 0:
        raise ArgumentValueError(f"the shape of an array cannot have a negative size, as {shown(shape)} does")
    return sizes


def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Gives the strides of a C-contiguous array, in bytes."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def to_device(array: Any, device: str | None = None) -> DeviceArray:
    """Copies an array to a device: by default the GPU if there is one, and else the CPU device."""
    host = host_copies.read(array, "to_device")
    copy = DeviceArray(host.shape, host.dtype, device)
    copy._copy_from(np.asarray(host, order="C"))
    return copy


def zeros(shape: int | tuple[int, ...], dtype: Any = np.float32, device: str | None = None) -> DeviceArray:
    """Makes an array of zeros on a device: by default the GPU if there is one, and else the CPU device."""
    return DeviceArray(shape, dtype, device, zeroed=True)


def pinned(shape: int | tuple[int, ...], dtype: Any = np.float32, device: str | None = None) -> Any:
    """Makes a NumPy array of zeros in page-locked memory, which a GPU can copy while it runs kernels."""
    sizes, element = _checked(shape, dtype)
    size = math.prod(sizes) * element.itemsize
    allocation = devices.get(devices.default(devices.parse(device))).allocate_pinned(size)
    ctypes.memset(allocation.address, 0, size)
    return np.ndarray(sizes, element, outline(allocation.address, (size,), (1,), 1, allocation).view(np.uint8))
