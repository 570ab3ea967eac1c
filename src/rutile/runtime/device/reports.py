"""The host's side of the mailbox through which kernels report panics and prints."""

from __future__ import annotations

import ctypes
import struct
import sys
import threading

from rutile.bundle.messages import MESSAGE_WORDS, Site
from rutile.bundle.model import Kernel
from rutile.errors import KernelPanic

COUNTER_BYTES = 24
PRINT_BYTES = 16 << 20
_HEADER_BYTES = 8 * (4 + MESSAGE_WORDS + MESSAGE_WORDS + 2)
MAILBOX_BYTES = _HEADER_BYTES + PRINT_BYTES


class Mailbox:
    """Host memory into which kernels write their reports. `crates/routines/src/reports.rs` has the device's side."""

    def __init__(self, address: int, device_address: int | None = None) -> None:
        """Takes the memory's address, and the one by which kernels reach it if that is another."""
        self.address, self._device_address = address, device_address or address
        self.ready = ctypes.c_uint64.from_address(address)
        self._kernels: list[tuple[str, tuple[Site, ...]]] = []
        self._numbers: dict[tuple[str, tuple[Site, ...]], int] = {}
        self._printed = 0
        self._lock = threading.Lock()

    def link(self, kernel: Kernel, counters: int, stack_bytes: int) -> bytes:
        """Gives a newly loaded kernel a number, and packs the value of its `rutile_link`."""
        if (key := (kernel.name, kernel.sites)) not in self._numbers:
            self._numbers[key] = len(self._kernels)
            self._kernels.append(key)
        return struct.pack("<5Q", counters, self._device_address, PRINT_BYTES // 8, self._numbers[key], stack_bytes)

    def panic(self) -> KernelPanic | None:
        """Reads the pending panic, if there is one."""
        if not self.ready.value:
            return None
        _, origin, block, thread = struct.unpack("<4Q", ctypes.string_at(self.address, 32))
        kernel, site, text = self._render(origin, ctypes.string_at(self.address + 32, 8 * MESSAGE_WORDS))
        block_place = (block & 0xFFFF_FFFF, block >> 32 & 0xFFFF, block >> 48)
        return KernelPanic(
            text, kernel, *site.location, block_place, (thread & 0x7FF, thread >> 11 & 0x7FF, thread >> 22)
        )

    def show_prints(self) -> int:
        """Shows the complete records that have not been shown. Gives the bytes of the buffer that are used up."""
        with self._lock:
            shown = self._printed
            while self._printed < PRINT_BYTES:
                start = self.address + _HEADER_BYTES + self._printed
                if not (words := ctypes.c_uint64.from_address(start).value):
                    break
                record = ctypes.string_at(start, 8 * words)
                self._printed += 8 * words
                _, site, text = self._render(int.from_bytes(record[8:16], "little"), record[16:])
                (sys.stderr if site.kind == "stderr" else sys.stdout).write(text)
            if self._printed > shown:
                sys.stdout.flush()
            return self._printed

    def empty(self, counters: bytes) -> None:
        """Makes the mailbox as new. No kernel may be running, and the caller zeroes the counters."""
        _, words, dropped = struct.unpack("<3Q", counters)
        try:
            self.show_prints()
        finally:  # Ctrl-C may cut the prints short, and they must not come back with a later launch.
            with self._lock:
                ctypes.memset(self.address + _HEADER_BYTES, 0, min(8 * words, PRINT_BYTES))
                self._printed = self.ready.value = 0
        if dropped:
            print(
                f"rutile: {dropped} prints were dropped, because the buffer of {PRINT_BYTES >> 20} MiB was full",
                file=sys.stderr,
            )

    def _render(self, origin: int, words: bytes) -> tuple[str, Site, str]:
        """Formats a record, and gives its kernel's name, its site and its text."""
        from rutile.runtime.device.formatting import render

        kernel, sites = self._kernels[origin >> 32]
        site = sites[origin & 0xFFFF_FFFF]
        return kernel, site, render(site, words)
