"""The fast path of a Tile kernel, for arrays that are laid out as in an earlier launch.

All that the general path decided depends only on the layouts, the alignments and the values. So only the addresses are
new, and with them whether the arrays overlap.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import Any

from rutile.bundle.rules import Shape
from rutile.bundle.targets import ALIGNMENT
from rutile.runtime.arguments.device_array import DeviceArray
from rutile.runtime.cuda import Gpu, descriptors
from rutile.runtime.cuda.driver import DriverError
from rutile.runtime.cuda.launch_format import ArgumentBuffer
from rutile.runtime.device.bound import LEGACY_STREAM, Array, Bound
from rutile.runtime.device.grids import Request
from rutile.runtime.device.loaded import Loaded
from rutile.runtime.launch.fast_paths import common

_MAX_ENTRIES, _MAX_STREAMS = 256, 64
_ADDRESS = struct.Struct("<Q")


class TileFastPath:
    """Repeats the launches that it has been told of, with other addresses."""

    def __init__(self) -> None:
        self._entries = common.Memo[_Entry](_MAX_ENTRIES)

    def remember(
        self, gpu: Gpu, loaded: Loaded, shape: Shape, request: Request | None, values: Sequence[Any], bound: Bound
    ) -> None:
        """Keeps a launch that the general path has accepted, unless it is unusual."""
        key, arrays = key_and_addresses(request, values)[0], [array for _, array in bound.arrays]
        if key is None or len({array.library for array in arrays}) != 1 or any(array.is_empty for array in arrays):
            return
        self._entries.remember(key, _Entry(gpu, loaded, shape, bound))

    def __call__(self, request: Request | None, values: Sequence[Any]) -> bool:
        try:
            key, addresses = key_and_addresses(request, values)
        except RuntimeError:  # A tensor is sparse, or has no memory.
            return False
        if (entry := self._entries.get(key)) is None:
            return False
        gpu, torch = entry.gpu, entry.torch
        if gpu.needs_attention or gpu.mailbox.ready.value or (torch and torch.is_intercepting()):
            return False
        for first, second, low, high in entry.overlap_ranges:
            if low < addresses[second] - addresses[first] < high:
                return False
        written = [values[position] for position in entry.written]
        for tensor in written:
            if tensor.requires_grad:
                return False
        try:
            buffer = entry.take_buffer(addresses)
        except DriverError:  # The thread has no context.
            return False
        stream = torch.current_stream(gpu.number) if torch else LEGACY_STREAM
        configuration = entry.configurations.get(stream) or entry.configure(stream)
        failed = gpu.launch_kernel(configuration, entry.function, buffer.pointers, None)
        entry.free_buffers.append((buffer, addresses))
        if torch and written and not failed:
            torch.bump_versions(written)
        return not failed


class _Entry:
    """All that is known of a launch but for its arrays' addresses. Arrays go by their positions among the arrays."""

    def __init__(self, gpu: Gpu, loaded: Loaded, shape: Shape, bound: Bound) -> None:
        kernel, library = loaded.kernel, bound.arrays[0][1].library
        parameters = [parameter for parameter, _ in bound.arrays]
        spans = [_relative_span(array) for _, array in bound.arrays]
        self.gpu, self.function = gpu, ctypes.c_void_p(loaded.function)
        self.torch = common.torch_calls() if library == "torch" else None
        self.overlap_ranges = [
            (first, second, *common.overlap_range(spans[first], spans[second]))
            for first, second in common.exclusive_pairs(parameters)
        ]
        # A pointer may have been given as a plain address, which is no array.
        self.written = [kernel.parameters.index(parameters[at]) for at in common.written_tensors(parameters, library)]
        self.configurations = common.Memo[bytes](_MAX_STREAMS)
        self.free_buffers: list[tuple[ArgumentBuffer, list[int]]] = []
        """The buffers that no thread is launching with, each with the addresses that it holds."""
        self._loaded, self._shape, self._template = loaded, shape, bytes(bound.buffer)
        self._offsets = [parameter.offset for parameter in parameters]
        described = enumerate(kernel.parameters[each.parameter] for each in loaded.code.descriptors)
        self._described = [(number, parameters.index(each)) for number, each in described if each in parameters]
        """The number and the array of each TMA descriptor, but for those of absent tensors."""

    def configure(self, stream: int) -> bytes:
        return self.configurations.remember(stream, common.configuration(self._loaded, self._shape, stream))

    def take_buffer(self, addresses: list[int]) -> ArgumentBuffer:
        """Takes a free buffer or makes one, and points its arguments and its descriptors at some addresses."""
        try:
            buffer, held = self.free_buffers.pop()
        except IndexError:
            with self.gpu.current():
                buffer, held = ArgumentBuffer(self._loaded, self._template), [-1] * len(addresses)
        if held != addresses:
            for offset, address in zip(self._offsets, addresses, strict=True):
                _ADDRESS.pack_into(buffer.data, offset, address)
            for number, array in self._described:
                if held[array] != addresses[array]:
                    descriptors.move(buffer.descriptors, number, addresses[array])
        return buffer


def _relative_span(array: Array) -> tuple[int, int]:
    low, high = array.span()
    return low - array.address, high - array.address


def key_and_addresses(request: Request | None, values: Sequence[Any]) -> tuple[Any, list[int]]:
    """Gives a launch's key and its arrays' addresses. The key is None if an argument is of an unusual type."""
    tensors = (torch.Tensor, torch.nn.Parameter) if (torch := sys.modules.get("torch")) else ()
    key: list[object] = [request]
    addresses = []
    for value in values:
        kind = type(value)
        if kind in tensors and not value.is_neg():
            addresses.append(address := value.data_ptr())
            alignment = address % ALIGNMENT if address else None  # A tensor without memory has a null address.
            key.append((value.dtype, value.shape, value.stride(), value.get_device(), alignment))
        elif kind is DeviceArray:
            addresses.append(value._use())
            key.append((value.dtype, value.shape, value.strides, value._device, value._address % ALIGNMENT))
        elif kind in (int, float, bool, str) or value is None:
            key.append(repr(value))
        else:
            return None, []
    return tuple(key), addresses
