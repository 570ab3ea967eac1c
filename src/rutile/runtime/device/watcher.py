"""Makes sure that no panic on a GPU goes unseen, though the program may never call us again.

A thread shows prints and panics as they arrive. A panic that nothing has raised by the time the program ends makes it
exit with status 1.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading

from rutile.errors import Error, KernelPanic
from rutile.runtime.device.interface import QueuedDevice
from rutile.runtime.device.reports import PRINT_BYTES

_SECONDS_BETWEEN_LOOKS = 0.1


def watch(device: QueuedDevice) -> None:
    """Watches a GPU's mailbox until the program ends."""
    watcher = _Watcher(device)
    watcher.start()
    atexit.register(watcher.finish)


class _Watcher(threading.Thread):
    def __init__(self, device: QueuedDevice) -> None:
        super().__init__(name="rutile-watcher", daemon=True)
        self._device, self._process = device, os.getpid()
        self._finished = threading.Event()
        self._shown: str | None = None

    def run(self) -> None:
        previous = None
        while not self._finished.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                if self._device.mailbox.show_prints() > PRINT_BYTES // 2:
                    self._device.needs_attention = True
            except (OSError, ValueError):  # The stream is closed.
                continue
            # A panic is shown on the second look, so that one which the program raises at once is not shown twice.
            panic = self._device.mailbox.panic()
            if panic is None:
                self._shown = None
            elif str(panic) == previous:
                self._show(panic)
            previous = panic and str(panic)

    def finish(self) -> None:
        """Waits for the GPU as the program ends, and makes an unseen panic its failure."""
        if os.getpid() != self._process:
            return
        self._finished.set()
        self.join()
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):  # A kernel may be running still.
            if panic := self._device.mailbox.panic():
                self._show(panic)
            return
        try:
            self._device.synchronize()
        except KernelPanic as raised:
            self._show(raised)
            # An exception here would not change the status. This ends the process after Python has shut down.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        except Error as error:
            print(f"rutile: {error}", file=sys.stderr)

    def _show(self, panic: KernelPanic) -> None:
        if str(panic) != self._shown:
            self._shown = str(panic)
            print(f"rutile: {panic}", file=sys.stderr, flush=True)
