"""A device's memory. Drivers allocate slowly and only a few thousand times, so arrays share large buffers.

All work runs in one order. So the memory of an array that is dropped can go to the next one at once, and only giving a
buffer back to the driver has to wait.
"""

from __future__ import annotations

import bisect
import collections
import ctypes

from rutile.bundle.signature import align_up
from rutile.runtime.device.interface import Allocation
from rutile.runtime.vulkan import api
from rutile.runtime.vulkan import structures as vk
from rutile.runtime.vulkan.adapters import Adapter
from rutile.runtime.vulkan.queue import Queue

ALIGNMENT = 256
_BLOCK_BYTES = 64 << 20
"""The size of a buffer that arrays share. An array of more than half of it has a buffer to itself."""
_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 1, 2, 4, 8
_PLAIN = _DEVICE_LOCAL | _HOST_VISIBLE | _HOST_COHERENT | _HOST_CACHED
_USAGE = 0x1 | 0x2 | 0x20 | 0x20000
"""The source and the destination of transfers, storage, and access by address."""
_WITH_ADDRESS = 2


class Buffer:
    """A buffer with memory of its own: the device's, or else the host's, which is then mapped."""

    def __init__(self, functions: api.Functions, adapter: Adapter, size: int, on_host: bool = False) -> None:
        self._functions, self.size, device = functions, size, functions.handle
        if size > adapter.max_allocation_bytes:
            most = adapter.max_allocation_bytes - ALIGNMENT
            raise api.VulkanError(f"its driver's largest allocation has {most} bytes")
        self.handle, self._memory = functions.create("Buffer", vk.BufferCreateInfo(size=size, usage=_USAGE)), 0
        try:
            functions.run("vkGetBufferMemoryRequirements", device, self.handle, needs := vk.MemoryRequirements())
            description = vk.MemoryAllocateInfo(
                pNext=vk.MemoryAllocateFlagsInfo(flags=_WITH_ADDRESS),
                allocationSize=needs.size,
                memoryTypeIndex=_memory_type(adapter, needs, on_host),
            )
            functions.call("vkAllocateMemory", device, description, None, memory := ctypes.c_uint64())
            self._memory, mapped = memory.value, ctypes.c_void_p()
            functions.call("vkBindBufferMemory", device, self.handle, self._memory, 0)
            if on_host:
                functions.call("vkMapMemory", device, self._memory, 0, size, 0, mapped)
        except api.VulkanError:
            self.destroy()
            raise
        self.host_address = mapped.value or 0
        self.address = functions.run("vkGetBufferDeviceAddress", device, vk.BufferDeviceAddressInfo(buffer=self.handle))

    def destroy(self) -> None:
        self._functions.destroy("Buffer", self.handle)
        self._functions.run("vkFreeMemory", self._functions.handle, self._memory, None)


def _memory_type(adapter: Adapter, needs: vk.Structure, on_host: bool) -> int:
    """Chooses a type of memory. Drivers list them best first, and the host reads a cached one much faster."""
    kinds = adapter.memory.memoryTypes[: adapter.memory.memoryTypeCount]
    required, wished = (_HOST_VISIBLE | _HOST_COHERENT, _HOST_CACHED) if on_host else (_DEVICE_LOCAL, 0)
    usable = [
        number
        for number, kind in enumerate(kinds)
        if needs.memoryTypeBits >> number & 1 and kind.propertyFlags & (required | ~_PLAIN) == required
        if needs.size <= adapter.memory.memoryHeaps[kind.heapIndex].size
    ]
    if not usable:
        raise api.VulkanError("it has less memory than that")
    return max(usable, key=lambda number: kinds[number].propertyFlags & wished)


class _Piece(Allocation):
    """A part of a buffer, which goes back to its heap when it is dropped."""

    def __init__(self, address: int, size: int, dropped: collections.deque[tuple[int, int]]) -> None:
        super().__init__(address)
        self._size, self._dropped = size, dropped

    def __del__(self) -> None:
        self._dropped.append((self.address, self._size))


class Heap:
    """Hands out the device's own memory: of the runs of bytes that are free, the smallest that is large enough."""

    def __init__(self, queue: Queue, adapter: Adapter) -> None:
        self._queue, self._adapter = queue, adapter
        self._buffers: list[Buffer] = []
        """In the order of their addresses."""
        self._runs: list[tuple[int, int]] = []
        """The size and the address of each free run, in order."""
        self._run_from: dict[int, int] = {}
        self._run_to: dict[int, int] = {}
        """The end of each free run by its start, and its start by its end."""
        self._dropped = collections.deque[tuple[int, int]]()
        self._unused: dict[Buffer, None] = {}
        """The buffers that hold no array, starting with the one that has been so for longest."""
        heaps = adapter.memory.memoryHeaps[: adapter.memory.memoryHeapCount]
        self._most_unused_bytes = max(heap.size for heap in heaps if heap.flags & _DEVICE_LOCAL) // 8

    def allocate(self, size: int) -> Allocation:
        size = align_up(max(size, 1), ALIGNMENT)
        with self._queue.lock:
            self.tidy()
            if (address := self._find(size)) is None:
                address = self._grow(size)
            end = self._take(address)
            self._unused.pop(self.locate(address)[0], None)
            if end > address + size:
                self._give(address + size, end)
            return _Piece(address, size, self._dropped)

    def locate(self, address: int) -> tuple[Buffer, int]:
        """Gives the buffer that holds an address, and the offset in it."""
        with self._queue.lock:
            buffer = self._buffers[bisect.bisect(self._buffers, address, key=lambda each: each.address) - 1]
        return buffer, address - buffer.address

    def tidy(self, keeps_unused: bool = True) -> None:
        """Takes back the memory of arrays that were dropped, and gives the driver what is too much to keep."""
        if keeps_unused and not self._dropped:
            return
        with self._queue.lock:
            while self._dropped:
                start, size = self._dropped.popleft()
                end, buffer = start + size, self.locate(start)[0]
                first, last = _bounds(buffer)
                if start != first and start in self._run_to:
                    self._take(start := self._run_to[start])
                if end != last and end in self._run_from:
                    end = self._take(end)
                self._give(start, end)
                if (start, end) == (first, last):
                    self._unused[buffer] = None
            while sum(each.size for each in self._unused) > (self._most_unused_bytes if keeps_unused else 0):
                del self._unused[buffer := next(iter(self._unused))]
                self._take(_bounds(buffer)[0])
                self._buffers.remove(buffer)
                self._queue.after_work(buffer.destroy)

    def _find(self, size: int) -> int | None:
        """Finds a run. A small array never goes into a large one's buffer, which it would keep from being freed."""
        for index in range(bisect.bisect(self._runs, (size, 0)), len(self._runs)):
            address = self._runs[index][1]
            if self.locate(address)[0].size <= max(_BLOCK_BYTES, 2 * size):
                return address
        return None

    def _grow(self, size: int) -> int:
        """Adds a buffer, and gives its free run. Short of memory, it frees what it can and asks for the least."""
        functions, least = self._queue.functions, size + ALIGNMENT
        try:
            buffer = Buffer(functions, self._adapter, least if size > _BLOCK_BYTES // 2 else _BLOCK_BYTES)
        except api.VulkanError as error:
            if error.status not in api.OUT_OF_MEMORY:
                raise
            self.tidy(keeps_unused=False)
            self._queue.wait()
            buffer = Buffer(functions, self._adapter, least)
        bisect.insort(self._buffers, buffer, key=lambda each: each.address)
        self._give(*_bounds(buffer))
        return _bounds(buffer)[0]

    def _give(self, start: int, end: int) -> None:
        bisect.insort(self._runs, (end - start, start))
        self._run_from[start], self._run_to[end] = end, start

    def _take(self, start: int) -> int:
        """Removes a free run, and gives its end."""
        del self._run_to[end := self._run_from.pop(start)]
        del self._runs[bisect.bisect_left(self._runs, (end - start, start))]
        return end


def _bounds(buffer: Buffer) -> tuple[int, int]:
    """Gives the first aligned address of a buffer, and the last."""
    return align_up(buffer.address, ALIGNMENT), buffer.address + buffer.size & -ALIGNMENT
