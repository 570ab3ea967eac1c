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
from rutile.runtime.device.bound import LEGACY_STREAM, Array, Bound
from rutile.runtime.device.grids import Request
from rutile.runtime.device.interface import Arguments, QueuedDevice
from rutile.runtime.device.loaded import Loaded
from rutile.runtime.launch.fast_paths import common

_MAX_ENTRIES, _MAX_STREAMS = 256, 64
_ADDRESS = struct.Struct("<Q")


class TileFastPath:
    """Repeats the launches that it has been told of, with other addresses."""

    def __init__(self) -> None:
        self._entries = common.Memo[Repeatable](_MAX_ENTRIES)

    def remember(
        self,
        gpu: QueuedDevice,
        loaded: Loaded,
        shape: Shape,
        request: Request | None,
        values: Sequence[Any],
        bound: Bound,
    ) -> None:
        """Keeps a launch that the general path has accepted, unless it is unusual."""
        key, arrays = key_and_addresses(request, values)[0], [array for _, array in bound.arrays]
        if key is None or len({array.library for array in arrays}) != 1 or any(array.is_empty for array in arrays):
            return
        self._entries.remember(key, Repeatable(gpu, loaded, shape, bound))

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
        if not entry.try_launch(addresses, torch.current_stream(gpu.number) if torch else LEGACY_STREAM):
            return False
        if torch and written:
            torch.bump_versions(written)
        return True


class Repeatable:
    """All that is known of a launch but for its arrays' addresses. Arrays go by their positions among the arrays."""

    def __init__(self, gpu: QueuedDevice, loaded: Loaded, shape: Shape, bound: Bound) -> None:
        kernel, library = loaded.kernel, bound.arrays[0][1].library
        parameters = [parameter for parameter, _ in bound.arrays]
        spans = [_relative_span(array) for _, array in bound.arrays]
        self.gpu, self._function = gpu, ctypes.c_void_p(loaded.function)
        self.torch = common.torch_calls() if library == "torch" else None
        self.overlap_ranges = [
            (first, second, *common.overlap_range(spans[first], spans[second]))
            for first, second in common.exclusive_pairs(parameters)
        ]
        # A pointer may have been given as a plain address, which is no array.
        self.written = [kernel.parameters.index(parameters[at]) for at in common.written_tensors(parameters, library)]
        self._configurations = common.Memo[Any](_MAX_STREAMS)
        self._free_buffers: list[tuple[Arguments, list[int]]] = []
        """The buffers that no thread is launching with, each with the addresses that it holds."""
        self._loaded, self._shape, self._template = loaded, shape, bytes(bound.buffer)
        self._offsets = [parameter.offset for parameter in parameters]
        described = enumerate(kernel.parameters[each.parameter] for each in loaded.code.descriptors)
        self._described = [(number, parameters.index(each)) for number, each in described if each in parameters]
        """The number and the array of each TMA descriptor, but for those of absent tensors."""

    def try_launch(self, addresses: list[int], stream: int) -> bool:
        """Launches on some addresses, and says whether the driver took it. It may not if the thread has no context."""
        try:
            buffer, held = self._free_buffers.pop()
        except IndexError:
            buffer, held = self.gpu.argument_buffer(self._loaded, self._template), [-1] * len(addresses)
        if held != addresses:
            for offset, address in zip(self._offsets, addresses, strict=False):
                _ADDRESS.pack_into(buffer.data, offset, address)
            try:
                for number, array in self._described:
                    if held[array] != addresses[array]:
                        descriptors.move(buffer.descriptors, number, addresses[array])
            except DriverError:
                return False
        configuration = self._configurations.get(stream) or self._configure(stream)
        failed = self.gpu.launch_kernel(configuration, self._function, buffer.pointers, None)
        self._free_buffers.append((buffer, addresses))
        return not failed

    def launch(self, addresses: list[int], stream: int) -> None:
        """Launches on some addresses, or raises the reason why it cannot."""
        if not self.try_launch(addresses, stream):
            assert isinstance(self.gpu, Gpu)  # No other device declines.
            arguments = bytearray(self._template)
            for offset, address in zip(self._offsets, addresses, strict=True):
                _ADDRESS.pack_into(arguments, offset, address)
            self.gpu.launch(self._loaded, self._shape, arguments, [stream], ())

    def _configure(self, stream: int) -> Any:
        return self._configurations.remember(stream, self.gpu.configuration(self._loaded, self._shape, stream))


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
