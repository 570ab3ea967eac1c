"""A GPU's primary context: making it current, ordering its streams, waiting for it, and its memory.

We share the context with other libraries, and leave each thread's current context as it was.
"""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from rutile.errors import Error, SetupError
from rutile.runtime.cuda import driver
from rutile.runtime.cuda.driver import DriverError, call
from rutile.runtime.device import naming
from rutile.runtime.device.bound import LEGACY_STREAM
from rutile.runtime.device.interface import Allocation

_NOT_READY = 600
_NO_TIMING, _PORTABLE = 2, 1
_SPIN_SECONDS, _LONGEST_SLEEP = 0.002, 0.005


class Context:
    """The primary context of one GPU."""

    def __init__(self, number: int, device_handle: Any) -> None:
        self.number = number
        self.context = call("cuDevicePrimaryCtxRetain", device_handle)

    def is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == int(self.context)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current in this thread for a while."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            driver.api().cuCtxPopCurrent()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Makes the context current for work that must neither join nor spoil a graph that is being captured."""
        with self.current():
            relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                driver.api().cuThreadExchangeStreamCaptureMode(previous)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream) and bool(call("cuStreamIsCapturing", stream))

    def order(self, first: int, then: int) -> None:
        """Makes one stream wait for what is on another, without the host waiting."""
        event = self.record_event(first)
        call("cuStreamWaitEvent", then, event, 0)
        call("cuEventDestroy", event)

    def allocate(self, size: int, zeroed: bool = False) -> Allocation:
        with self.setting_up():
            try:
                allocation = Allocation(int(call("cuMemAlloc", max(size, 1))))
            except DriverError as error:
                raise SetupError(f"cannot allocate {size} bytes on {naming.name(self.number)}: {error}") from None
        self.release_with(allocation, "cuMemFree", allocation.address)
        if zeroed:
            with self._on_legacy_stream():
                call("cuMemsetD8", allocation.address, 0, size)
        return allocation

    def allocate_pinned(self, size: int) -> Allocation:
        """Allocates host memory that every GPU can copy to and from by itself."""
        with self.setting_up():
            try:
                allocation = Allocation(int(call("cuMemHostAlloc", max(size, 1), _PORTABLE)))
            except DriverError as error:
                raise SetupError(f"cannot allocate {size} bytes of pinned memory: {error}") from None
        self.release_with(allocation, "cuMemFreeHost", allocation.address)
        return allocation

    def copy_from_host(self, address: int, host_address: int, size: int) -> None:
        with self._on_legacy_stream():
            call("cuMemcpyHtoD", address, host_address, size)

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        """Has a driver function release a handle when `owner` is dropped. The driver lets work that uses it finish."""
        weakref.finalize(owner, self._release, function, handle, os.getpid()).atexit = False

    def _release(self, function: str, handle: Any, process: int) -> None:
        if os.getpid() == process:
            with contextlib.suppress(Error), self.setting_up():
                call(function, handle)

    @contextlib.contextmanager
    def _on_legacy_stream(self) -> Iterator[None]:
        """Surrounds a copy or a fill on the legacy stream with waits, so that it has ended when the block does."""
        with self.current():
            poll(lambda: driver.api().cuStreamQuery(LEGACY_STREAM))
            yield
            call("cuStreamSynchronize", LEGACY_STREAM)

    def _wait_for_all_streams(self) -> None:
        """Waits for the context's work. With a driver before 12.5, Ctrl-C ends only a wait for the legacy stream."""
        api, event = driver.api(), call("cuEventCreate", _NO_TIMING)
        try:
            if driver.version() >= 12050:
                api.cuCtxRecordEvent(self.context, event)
            else:
                api.cuEventRecord(event, LEGACY_STREAM)
            poll(lambda: api.cuEventQuery(event))
        finally:
            api.cuEventDestroy(event)
        call("cuCtxSynchronize")

    def record_event(self, stream: int) -> Any:
        """Gives a new event after what is on a stream. The caller must destroy it."""
        event = call("cuEventCreate", _NO_TIMING)
        call("cuEventRecord", event, stream)
        return event


def poll(query: Callable[[], tuple[int]]) -> None:
    """Waits in a way that Ctrl-C can end, which the driver's own waits are not. The one that follows reports errors."""
    started = time.monotonic()
    while query()[0] == _NOT_READY:
        if (waited := time.monotonic() - started) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, _LONGEST_SLEEP))
