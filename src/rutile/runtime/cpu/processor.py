"""The `Device` of the CPU. A launch runs to its end before it returns."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import math
import mmap
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rutile import settings
from rutile.bundle import targets
from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import Shape
from rutile.errors import CheckError, LaunchError, SetupError
from rutile.runtime.cpu import checker
from rutile.runtime.cpu.libraries import open_library
from rutile.runtime.cuda import descriptors
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.grids import Plan
from rutile.runtime.device.interface import Allocation, Copy, DescribedTensor, Mode, Span, Stopwatch
from rutile.runtime.device.loaded import Loaded, Loader, Statics, too_many_cooperative_blocks
from rutile.runtime.device.naming import CPU
from rutile.runtime.device.reports import COUNTER_BYTES, MAILBOX_BYTES, Mailbox

_RECURSION_BYTES = 256 << 10
_MAX_RESIDENT = 132 * 2048
"""The threads of a cooperative launch, as on an H100."""
_ALLOCATION_ALIGNMENT = 256
_PAGE_BYTES = 4096
_OUT_OF_MEMORY = 2
_FAULT_KINDS = dict(
    enumerate(("deadlock", "instruction", "race", "bounds", "alignment", "uninitialised", "divergence", "limit"), 3)
)
"""The kinds of `CheckError`, by their numbers in `Status`, in `crates/cpu/src/interface.rs`."""


class _Outcome(ctypes.Structure):
    _fields_ = (("status", ctypes.c_uint32), ("message", ctypes.c_char * 2044))


class Cpu(Loader[ctypes.CDLL]):
    """The CPU device. `device` gives the only instance."""

    number = CPU
    max_shared_bytes = max(gpu.shared_bytes for gpu in targets.GPUS.values())

    def __init__(self) -> None:
        super().__init__()
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
        self._memory = mmap.mmap(-1, _PAGE_BYTES + MAILBOX_BYTES, mmap.MAP_PRIVATE)
        self._counters = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._mailbox = Mailbox(self._counters + _PAGE_BYTES)
        self._schedulers: dict[bytes, ctypes.CDLL] = {}
        """The schedulers by their contents. Code runs with that of the version that made it, and none is closed."""
        self._lock = threading.Lock()
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._lock.release
        )

    def model(self) -> str:
        return f"{targets.cpu_targets()[0]} x {settings.cpu_threads()}"

    # Loading code.

    def mode(self, check: bool | None) -> Mode:
        return _mode(settings.emulate(), bool(settings.check() if check is None else check))

    def load(self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, scheduler: Callable[[], bytes]) -> Loaded:
        content = scheduler()
        stack_bytes = settings.stack_bytes(_RECURSION_BYTES) if code.recursive else 0
        with self._lock:
            if content not in self._schedulers:
                self._schedulers[content] = open_library(content, stays_open=True)
            self._unload_idle()
            return self._load(kernel, code, blob, statics, stack_bytes, self._schedulers[content])

    def local_bytes(self, loaded: Loaded) -> int:
        return 0

    def overwrite(self, address: int, data: bytes) -> None:
        with self._lock:
            self._write(address, data)

    def _open(self, kernel: Kernel, code: Code, blob: bytes) -> tuple[ctypes.CDLL, int]:
        library = open_library(blob, stays_open=b"\0.debug_info\0" in blob)
        return library, self._address(library, "rutile_entry") or 0

    def _close(self, handle: ctypes.CDLL) -> None:
        _ctypes.dlclose(handle._handle)

    def _address(self, handle: ctypes.CDLL, name: str) -> int | None:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(handle, name))
        except ValueError:
            return None

    def _write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def _link(self, kernel: Kernel, stack_bytes: int) -> bytes:
        return self._mailbox.link(kernel, self._counters, stack_bytes)

    # Launching.

    def with_best_block(self, loaded: Loaded, plan: Plan, arguments: bytes) -> Plan:
        return plan

    def fitted(self, loaded: Loaded, shape: Shape) -> Shape:
        if not loaded.code.persistent:
            return shape
        # They are few, so that even a small launch has each block work through several tiles.
        return shape._replace(grid=(min(shape.grid[0], 4 if shape.is_paired else 3), 1, 1))

    def bind_launch(self, loaded: Loaded, shape: Shape, bound: Bound, mode: Mode) -> CpuLaunch:
        return CpuLaunch(self, loaded, shape, bound, mode.check)

    def launch(self, loaded: Loaded, shape: Shape, bound: Bound, check: bool) -> None:
        """Runs a launch, and raises its fault or its panic."""
        self.check_shared(loaded, shape.shared_bytes)
        kernel, code = loaded.kernel, loaded.code
        if shape.is_cooperative and math.prod(shape.grid) > (most := _MAX_RESIDENT // math.prod(shape.block)):
            raise too_many_cooperative_blocks(loaded, shape, most)
        given = checker.describe(kernel, bound) if check else None
        arguments = descriptors.for_models(kernel, code, bound.buffer) if code.descriptors else bound.buffer
        alignment = max([8, *(parameter.layout.align for parameter in kernel.parameters)])
        storage = ctypes.create_string_buffer(len(arguments) + alignment)
        start = ctypes.addressof(storage) + -ctypes.addressof(storage) % alignment
        ctypes.memmove(start, bytes(arguments), len(arguments))
        launch = _pack_launch(loaded, shape, start, ctypes.addressof(given) if given else 0)

        scheduler, outcome = loaded.scheduler, _Outcome()
        run = scheduler.rutile_cpu_launch_interruptibly if _interrupt_raises() else scheduler.rutile_cpu_launch
        with self._lock:
            try:
                run(launch, ctypes.byref(outcome))
                panic = self._mailbox.panic()
            finally:
                if any(counters := self._memory[:COUNTER_BYTES]):
                    self._memory[:COUNTER_BYTES] = bytes(COUNTER_BYTES)
                    self._mailbox.empty(counters)
        # A fault comes first, since it may be the cause of a panic.
        if outcome.status in _FAULT_KINDS:
            raise CheckError(f"kernel `{kernel.name}` {outcome.message.decode()}", _FAULT_KINDS[outcome.status])
        if outcome.status == _OUT_OF_MEMORY:
            raise LaunchError(f"kernel `{kernel.name}` {outcome.message.decode()}")
        if panic:
            raise panic

    def stopwatch(self, kernel: str, bound: Bound) -> Stopwatch:
        return _time

    # Memory.

    def allocate(self, size: int, zeroed: bool = False) -> Allocation:
        try:
            storage = np.zeros(size + _ALLOCATION_ALIGNMENT, np.uint8)
        except MemoryError:
            raise SetupError(f"cannot allocate {size} bytes on cpu: out of memory") from None
        start = storage.ctypes.data
        return Allocation(start + -start % _ALLOCATION_ALIGNMENT, storage)

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        ctypes.memmove(host_address, address, size)

    def copy_from_host(self, address: int, host_address: int, size: int) -> None:
        ctypes.memmove(address, host_address, size)

    def allocate_pinned(self, size: int) -> Allocation:
        return self.allocate(size)

    def start_copy(self, allocation: Allocation, part: Span, host: Any, is_upload: bool) -> Callable[[], None]:
        destination, source = (part[0], host.ctypes.data) if is_upload else (host.ctypes.data, part[0])
        ctypes.memmove(destination, source, host.nbytes)
        return lambda: None

    def encode_descriptor(self, tensor: DescribedTensor) -> bytes:
        return descriptors.for_model(tensor)


class CpuLaunch(NamedTuple):
    """A launch that is ready. Calling it runs it."""

    cpu: Cpu
    loaded: Loaded
    shape: Shape
    bound: Bound
    check: bool

    def __call__(self) -> None:
        self.cpu.launch(self.loaded, self.shape, self.bound, self.check)


@functools.cache
def _mode(emulated_gpu: str | None, check: bool) -> Mode:
    names = targets.cpu_targets()
    if check:
        names = [targets.checked(name) for name in names]
    if emulated_gpu:
        names = [targets.parse_target(targets.emulating(name, emulated_gpu)) for name in names]
    return Mode(tuple(names), runs_aligned_simt=bool(emulated_gpu), check=check)


def _pack_launch(loaded: Loaded, shape: Shape, arguments_address: int, check_address: int) -> bytes:
    """Packs the `Launch` of `crates/cpu/src/interface.rs`."""
    code = loaded.code
    sizes = (code.shared_bytes, shape.shared_bytes, code.stack_bytes + loaded.stack_bytes)
    cluster = loaded.kernel.launch.cluster or (2 if shape.is_paired else code.split, 1, 1)
    return struct.pack(
        "<2Q8IQ2IQ4I",
        *(loaded.function, arguments_address, *shape.grid, *shape.block, *sizes),
        *(code.fibers, settings.cpu_threads(), check_address, *cluster, shape.is_cooperative),
    )


def _time(copies: Sequence[Copy], launch: Callable[[], object]) -> float:
    for copy in copies:
        ctypes.memmove(copy.destination, copy.source, copy.size)
    started = time.perf_counter()
    launch()
    return time.perf_counter() - started


def _interrupt_raises() -> bool:
    """Tells whether Ctrl-C would raise here. If not, a launch that it cut short would pass for a finished one."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


_creation = threading.Lock()
_create = functools.cache(Cpu)


def device() -> Cpu:
    """Gives the CPU device, and starts it if need be."""
    with _creation:
        return _create()
