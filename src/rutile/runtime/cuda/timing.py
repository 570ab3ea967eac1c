"""Times single launches on a GPU with events, each from a cold L2 cache, as Triton's `do_bench` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rutile.runtime.cuda import driver
from rutile.runtime.cuda.context import Context
from rutile.runtime.cuda.driver import call
from rutile.runtime.device.interface import Copy

_FLUSH_BYTES = 256 << 20
"""Several times any L2 cache. Filling them also keeps the GPU busy while the launch is queued."""


class EventStopwatch:
    """The `Stopwatch` of a GPU, for launches on one stream."""

    def __init__(self, context: Context, stream: int, synchronize: Callable[[], None]) -> None:
        self._context, self._stream, self._synchronize = context, stream, synchronize
        self._flush = context.allocate(_FLUSH_BYTES)

    def __call__(self, copies: Sequence[Copy], launch: Callable[[], object]) -> float:
        with self._context.current():
            start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
            try:
                for copy in copies:
                    call("cuMemcpyDtoDAsync", copy.destination, copy.source, copy.size, self._stream)
                for _ in range(2):
                    call("cuMemsetD8Async", self._flush.address, 0, _FLUSH_BYTES, self._stream)
                call("cuEventRecord", start, self._stream)
                launch()
                call("cuEventRecord", end, self._stream)
                self._synchronize()
                return driver.seconds_between(start, end)
            finally:
                call("cuEventDestroy", start)
                call("cuEventDestroy", end)
