"""Times launches with the device's timestamps, each from a cold cache."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Callable, Sequence

from rutile.runtime.device.interface import Allocation, Copy
from rutile.runtime.vulkan import structures as vk
from rutile.runtime.vulkan.adapters import Adapter
from rutile.runtime.vulkan.copies import Copies
from rutile.runtime.vulkan.queue import Queue

FLUSH_BYTES = 256 << 20
"""Twice the largest last-level cache."""
_TIMESTAMP, _END_OF_PIPELINE, _WHOLE_AND_AWAITED = 2, 0x2000, 3


class TimestampStopwatch:
    """The `Stopwatch` of a Vulkan device. It uses the host's clock for a device that has none."""

    def __init__(
        self, queue: Queue, adapter: Adapter, copies: Copies, flush: Allocation | None, synchronize: Callable[[], None]
    ) -> None:
        """Takes in `flush` the memory that is filled to empty the cache, if it should be."""
        self._queue, self._adapter, self._copies, self._flush = queue, adapter, copies, flush
        self._synchronize, functions = synchronize, queue.functions
        self._pool = pool = functions.create("QueryPool", vk.QueryPoolCreateInfo(queryType=_TIMESTAMP, queryCount=2))
        weakref.finalize(self, queue.after_work, lambda: functions.destroy("QueryPool", pool)).atexit = False

    def __call__(self, copies: Sequence[Copy], launch: Callable[[], object]) -> float:
        for copy in copies:
            self._copies.within_device(copy)
        if self._flush:
            self._copies.zero(self._flush.address, FLUSH_BYTES)
        return self._by_timestamps(launch) if self._adapter.timestamp_bits else self._by_host(launch)

    def _by_timestamps(self, launch: Callable[[], object]) -> float:
        queue, functions, ticks = self._queue, self._queue.functions, (ctypes.c_uint64 * 2)()
        with queue.together():
            queue.add("vkCmdResetQueryPool", self._pool, 0, 2)
            queue.add("vkCmdWriteTimestamp", _END_OF_PIPELINE, self._pool, 0)
            launch()
            queue.add("vkCmdWriteTimestamp", _END_OF_PIPELINE, self._pool, 1)
        self._synchronize()
        functions.call("vkGetQueryPoolResults", functions.handle, self._pool, 0, 2, 16, ticks, 8, _WHOLE_AND_AWAITED)
        elapsed = (ticks[1] - ticks[0]) % (1 << self._adapter.timestamp_bits)
        return float(elapsed * self._adapter.limits.timestampPeriod / 1e9)

    def _by_host(self, launch: Callable[[], object]) -> float:
        self._synchronize()
        started = time.perf_counter()
        launch()
        self._synchronize()
        return time.perf_counter() - started
