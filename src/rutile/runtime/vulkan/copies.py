"""Copies between the host and a device. They take their turn in the queue, among the launches."""

from __future__ import annotations

import ctypes
import functools
import weakref

from rutile.runtime.device.interface import Allocation, Copy
from rutile.runtime.vulkan import structures as vk
from rutile.runtime.vulkan.adapters import Adapter
from rutile.runtime.vulkan.memory import Buffer, Heap
from rutile.runtime.vulkan.queue import Queue

MOST_INLINE_BYTES = 65536
"""What a command can carry in itself."""
_CHUNK_BYTES = 4 << 20

Place = tuple[Buffer, int]


class Copies:
    """Copies go through the halves of a staging buffer, so that the host fills one while the device reads the other.

    Pinned memory is a buffer already, and needs no staging.
    """

    def __init__(self, queue: Queue, adapter: Adapter, heap: Heap) -> None:
        self._queue, self._adapter, self._heap = queue, adapter, heap
        self._lock = queue.lock
        self._pinned = weakref.WeakKeyDictionary[Allocation, Buffer]()
        self._half, self._last_uses = 0, [0, 0]
        """The half that was used last, and the submission that last used each."""

    @functools.cached_property
    def _staging(self) -> Buffer:
        return Buffer(self._queue.functions, self._adapter, 2 * _CHUNK_BYTES, on_host=True)

    def allocate_pinned(self, size: int) -> Allocation:
        buffer = Buffer(self._queue.functions, self._adapter, max(size, 1), on_host=True)
        allocation = Allocation(buffer.host_address)
        with self._lock:
            self._pinned[allocation] = buffer
        weakref.finalize(allocation, self._queue.after_work, buffer.destroy).atexit = False
        return allocation

    def start_if_pinned(self, address: int, host_address: int, size: int, is_upload: bool) -> int | None:
        """Starts a copy if the host's side is pinned, and gives its submission."""
        with self._lock:
            found = [each for each in self._pinned.values() if 0 <= host_address - each.host_address < each.size]
        if not found:
            return None
        host, own = (found[0], host_address - found[0].host_address), self._heap.locate(address)
        self._copy(*((own, host) if is_upload else (host, own)), size)
        return self._queue.submit()

    def upload(self, address: int, host_address: int, size: int) -> None:
        """Enqueues a copy from the host, whose memory has been read when this returns."""
        if 0 < size <= MOST_INLINE_BYTES and not (address | size) % 4:
            buffer, offset = self._heap.locate(address)
            self._queue.add("vkCmdUpdateBuffer", buffer.handle, offset, size, host_address)
            return
        with self._lock:
            for done in range(0, size, _CHUNK_BYTES):
                offset, length = self._next_half(), min(_CHUNK_BYTES, size - done)
                ctypes.memmove(self._staging.host_address + offset, host_address + done, length)
                self._copy(self._heap.locate(address + done), (self._staging, offset), length)
                self._last_uses[self._half] = self._queue.submit()

    def write(self, address: int, data: bytes | bytearray) -> None:
        self.upload(address, vk.address_of(held := bytes(data)) or 0, len(held))

    def download(self, host_address: int, address: int, size: int) -> None:
        """Copies to the host, and waits for that."""
        with self._lock:
            arriving = None
            for done in [*range(0, size, _CHUNK_BYTES), size]:
                previous, length = arriving, min(_CHUNK_BYTES, size - done)
                if length:
                    offset = self._next_half()
                    self._copy((self._staging, offset), self._heap.locate(address + done), length)
                    self._last_uses[self._half] = serial = self._queue.submit()
                    arriving = serial, (host_address + done, self._staging.host_address + offset, length)
                if previous:
                    self._queue.wait(previous[0])
                    ctypes.memmove(*previous[1])

    def within_device(self, copy: Copy) -> None:
        self._copy(self._heap.locate(copy.destination), self._heap.locate(copy.source), copy.size)

    def zero(self, address: int, size: int) -> None:
        """Zeroes a whole allocation, which has room for the rest of its last word."""
        if size:
            buffer, offset = self._heap.locate(address)
            self._queue.add("vkCmdFillBuffer", buffer.handle, offset, size + -size % 4, 0)

    def _next_half(self) -> int:
        """Waits until the other half of the staging buffer is free, and gives its offset."""
        self._half ^= 1
        self._queue.wait(self._last_uses[self._half])
        return self._half * _CHUNK_BYTES

    def _copy(self, destination: Place, source: Place, size: int) -> None:
        region = vk.BufferCopy(srcOffset=source[1], dstOffset=destination[1], size=size)
        self._queue.add("vkCmdCopyBuffer", source[0].handle, destination[0].handle, 1, region)
