"""Copies between the host and a GPU that run beside its kernels.

Uploads and downloads each have a stream. Rutile's own arrays are used on the legacy stream, and a copy is ordered with
only the work that shares its memory. To that end, an allocation that has been in such a copy keeps a history of which
of its parts were used when. No event is recorded for a launch: the next copy records one for all since the last.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rutile.runtime.cuda import driver
from rutile.runtime.cuda.context import Context, poll
from rutile.runtime.cuda.driver import call
from rutile.runtime.device.bound import LEGACY_STREAM
from rutile.runtime.device.interface import Allocation, Span

_NON_BLOCKING = 1
_MOST_PARTS = 256
"""The parts of one allocation that a history tells apart."""
_EVERYTHING = (0, 1 << 64)


class _Event:
    """The end of what is on a stream now."""

    def __init__(self, context: Context, stream: int) -> None:
        self.handle = context.record_event(stream)
        context.release_with(self, "cuEventDestroy", self.handle)


class _Period:
    """The work that one thread enqueues between two of its copies."""

    end: _Event | None = None


@dataclass
class _Copy:
    """A copy that may not have ended."""

    stream: int
    written: Span
    read: Span
    end: _Event
    owners: tuple[Any, ...]
    is_awaited: bool = False
    """Whether the legacy stream has been made to wait for it."""


def _overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


class Copies:
    """The copies of one GPU."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock, self._threads = context, threading.RLock(), threading.local()
        self._pending: list[_Copy] = []

    @functools.cached_property
    def _streams(self) -> tuple[int, int]:
        return int(call("cuStreamCreate", _NON_BLOCKING)), int(call("cuStreamCreate", _NON_BLOCKING))

    @property
    def has_begun(self) -> bool:
        return "_streams" in vars(self)

    def start(self, allocation: Allocation, part: Span, host: Any, is_upload: bool) -> Callable[[], None]:
        """Starts a copy between a part of an allocation and a NumPy array. Gives a function that waits for it."""
        on_host = (host.ctypes.data, host.ctypes.data + host.nbytes)
        written, read = (part, on_host) if is_upload else (on_host, part)
        with self._lock, self._context.current():
            self.release_finished()
            stream = self._streams[is_upload]
            for event in self._uses_of(allocation, part):
                call("cuStreamWaitEvent", stream, event.handle, 0)
            for other in self._pending:
                pairs = ((written, other.written), (written, other.read), (read, other.written))
                if other.stream != stream and any(_overlap(*pair) for pair in pairs):
                    call("cuStreamWaitEvent", stream, other.end.handle, 0)
            call("cuMemcpyHtoDAsync" if is_upload else "cuMemcpyDtoHAsync", written[0], read[0], host.nbytes, stream)
            copy = _Copy(stream, written, read, _Event(self._context, stream), (allocation, host))
            self._pending.append(copy)
            if allocation.is_lent:  # Another library may use it at any time, and knows only of the legacy stream.
                self.before_use(allocation, part)
        return functools.partial(self._wait, copy.end)

    def before_use(self, allocation: Allocation, part: Span) -> None:
        """Puts the legacy stream's next work after the copies of a part, and later copies of it after that work."""
        with self._lock:
            for copy in self._pending:
                if not copy.is_awaited and (_overlap(part, copy.written) or _overlap(part, copy.read)):
                    with self._context.current():
                        call("cuStreamWaitEvent", LEGACY_STREAM, copy.end.handle, 0)
                    copy.is_awaited = True
            if len(allocation.history) >= _MOST_PARTS:
                allocation.history = {(_EVERYTHING, None): _Period()}
            period = vars(self._threads).setdefault("period", _Period())
            allocation.history[part, threading.get_ident()] = period

    def release_finished(self) -> None:
        """Lets go of the arrays of the copies that have ended. It needs a current context."""
        with self._lock:
            self._pending = [copy for copy in self._pending if driver.api().cuEventQuery(copy.end.handle)[0]]

    def _uses_of(self, allocation: Allocation, part: Span) -> set[_Event]:
        """Gives the events that follow the work on a part so far. From now on, the allocation keeps a history."""
        now = _Event(self._context, LEGACY_STREAM)
        vars(self._threads).pop("period", _Period()).end = now
        if allocation.on_use is None:
            allocation.on_use = self.before_use
            if allocation.is_used:
                allocation.history[_EVERYTHING, None] = _Period()
        if allocation.is_lent:
            return {now}
        if (unknown := allocation.history.get((_EVERYTHING, None))) and not unknown.end:
            unknown.end = now
        # Another thread's period has no end yet if that thread has made no copy since.
        return {period.end or now for (used, _), period in allocation.history.items() if _overlap(used, part)}

    def _wait(self, end: _Event) -> None:
        with self._context.current():
            poll(lambda: driver.api().cuEventQuery(end.handle))
            call("cuEventSynchronize", end.handle)
            self.release_finished()
