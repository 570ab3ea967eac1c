"""The `Device` of an NVIDIA GPU. A launch is enqueued, and its panics and prints arrive later through the mailbox."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rutile import settings
from rutile.bundle import targets
from rutile.bundle.model import DESCRIPTOR_BYTES, Code, Kernel
from rutile.bundle.rules import Shape
from rutile.errors import Error, LaunchError, SetupError
from rutile.runtime.cuda import descriptors, driver, stand_in
from rutile.runtime.cuda.context import Context
from rutile.runtime.cuda.copies import Copies
from rutile.runtime.cuda.driver import DriverError, call
from rutile.runtime.cuda.launch_format import ArgumentBuffer, configuration
from rutile.runtime.cuda.timing import EventStopwatch
from rutile.runtime.device import grids, watcher
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import Allocation, DescribedTensor, Mode, Span, Stopwatch
from rutile.runtime.device.loaded import Loaded, Loader, Statics, too_many_cooperative_blocks
from rutile.runtime.device.reports import COUNTER_BYTES, MAILBOX_BYTES, Mailbox

_RECURSION_BYTES, _SPARE_STACK = 4096, 1024
_OUT_OF_RESOURCES, _GRID_TOO_LARGE, _PTX_TOO_NEW = 701, 720, 222
_FAULTS = range(700, 720)
_MAPPED_AND_PORTABLE, _NON_BLOCKING = 3, 1


class Gpu(Context, Loader[Any]):
    """One GPU. `device` gives the only instance for each."""

    def __init__(self, number: int) -> None:
        Loader.__init__(self)
        self._handle = call("cuDeviceGet", number)
        self.name: str = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode().strip()
        self.capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.max_shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.targets = targets.device_targets(self.capability, self.max_shared_bytes)
        if other := stand_in.chosen(self.name, self.capability, self.max_shared_bytes):
            self.name, self.targets = f"{self.name} as {other.name}", stand_in.targets_as(other, self.capability)
            self.capability, self.max_shared_bytes = other.number, other.shared_bytes
        if not self.targets:
            raise SetupError(f"{self.name} is sm_{self.capability}, and Rutile needs sm_75 or newer")
        self.architecture = targets.architecture(self.capability)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        Context.__init__(self, number, self._handle)
        self.launch_kernel = driver.direct("cuLaunchKernelEx", 11060)
        self.needs_attention = False
        """Whether the next launch must take the general path, and empty the mailbox first."""
        self.copies = Copies(self)
        self._mode = Mode(tuple(self.targets), runs_aligned_simt=True)
        self._lock = threading.RLock()
        self._borrowed: collections.deque[tuple[Any, Sequence[Any]]] = collections.deque()
        """Foreign arrays that are kept alive, each group with the event after which the GPU is done with it."""
        with self.setting_up():
            self._stream = call("cuStreamCreate", _NON_BLOCKING)
            self._counters = int(call("cuMemAlloc", COUNTER_BYTES))
            self._write(self._counters, bytes(COUNTER_BYTES))
            address = int(call("cuMemHostAlloc", MAILBOX_BYTES, _MAPPED_AND_PORTABLE))
        ctypes.memset(address, 0, MAILBOX_BYTES)
        self.mailbox = Mailbox(address)
        os.register_at_fork(after_in_child=lambda: setattr(self, "needs_attention", True))
        watcher.watch(self)

    def model(self) -> str:
        return self.name

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    # Loading code.

    def mode(self, check: bool | None) -> Mode:
        return self._mode

    def load(self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, scheduler: Callable[[], bytes]) -> Loaded:
        stack_bytes = settings.stack_bytes(_RECURSION_BYTES) if code.recursive else 0
        with self._lock, self.setting_up():
            loaded = self._load(kernel, code, blob, statics, stack_bytes)
            if code.recursive:  # The driver sizes the stack itself, unless there is recursion.
                limit = driver.api().CUlimit.CU_LIMIT_STACK_SIZE
                needed = loaded.stack_bytes + code.stack_bytes + _SPARE_STACK + self.local_bytes(loaded)
                if call("cuCtxGetLimit", limit) < needed:
                    call("cuCtxSetLimit", limit, needed)
            return loaded

    def local_bytes(self, loaded: Loaded) -> int:
        with self.setting_up():
            return self._function_attribute(loaded, "LOCAL_SIZE_BYTES")

    def overwrite(self, address: int, data: bytes) -> None:
        with self._lock, self.setting_up():
            self.synchronize()
            self._write(address, data)

    def _function_attribute(self, loaded: Loaded, name: str) -> int:
        attribute = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(call("cuFuncGetAttribute", attribute, loaded.function))

    def _open(self, kernel: Kernel, code: Code, blob: bytes) -> tuple[Any, int]:
        log, option = bytearray(4096), driver.api().CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            module = call("cuModuleLoadDataEx", blob + b"\0", len(options), options, [log, len(log)])
        except DriverError as error:
            problem = f"cannot load kernel `{kernel.name}`: {error}"
            if error.status == _PTX_TOO_NEW:
                problem += "; the NVIDIA driver is too old for this GPU's code, so update it"
            details = log.partition(b"\0")[0].decode()
            raise SetupError(f"{problem}\n{details}".strip()) from None
        return module, int(call("cuModuleGetFunction", module, kernel.symbol.encode()))

    def _close(self, handle: Any) -> None:
        call("cuModuleUnload", handle)  # The driver waits for the kernels that are running.

    def _address(self, handle: Any, name: str) -> int | None:
        status, address, _ = driver.api().cuModuleGetGlobal(handle, name.encode())
        return None if status else int(address)

    def _write(self, address: int, data: bytes) -> None:
        call("cuMemcpyHtoDAsync", address, data, len(data), self._stream)
        call("cuStreamSynchronize", self._stream)

    def _link(self, kernel: Kernel, stack_bytes: int) -> bytes:
        return self.mailbox.link(kernel, self._counters, stack_bytes)

    # Occupancy.

    def with_best_block(self, loaded: Loaded, plan: grids.Plan, arguments: bytes) -> grids.Plan:
        # Registers go to whole blocks, so a kernel that needs many may fit more threads in smaller ones.
        if not loaded.best_threads:
            usual, smaller = grids.USUAL_THREADS, grids.USUAL_THREADS // 2
            with_usual, with_smaller = self._resident_threads(loaded, usual), self._resident_threads(loaded, smaller)
            loaded.best_threads = smaller if with_smaller > 1.1 * with_usual else usual
        room = grids.Room(loaded.best_threads, self.multiprocessors)
        return grids.in_smaller_blocks(loaded.kernel, loaded.code, arguments, plan, room)

    def fitted(self, loaded: Loaded, shape: Shape) -> Shape:
        if not loaded.code.persistent:
            return shape
        if shape.is_paired not in loaded.capacity:
            self.allow_shared_memory(loaded, shape)
            loaded.capacity[shape.is_paired] = self._resident_blocks(loaded, shape)
        return shape._replace(grid=(min(shape.grid[0], loaded.capacity[shape.is_paired]), 1, 1))

    def allow_shared_memory(self, loaded: Loaded, shape: Shape) -> None:
        """Raises a function's limit on dynamic shared memory to what a launch needs."""
        if shape.shared_bytes > loaded.shared_allowed:
            self.check_shared(loaded, shape.shared_bytes)
            attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._lock, self.current():
                most = max(shape.shared_bytes, loaded.shared_allowed)  # Another thread may have asked for more.
                call("cuFuncSetAttribute", loaded.function, attribute, most)
                loaded.shared_allowed = most

    def _resident_threads(self, loaded: Loaded, block: int) -> int:
        """Counts the threads that can run at once in blocks of some size."""
        return block * self._resident_blocks(loaded, Shape((1, 1, 1), (block, 1, 1), loaded.kernel.launch.shared_bytes))

    def _resident_blocks(self, loaded: Loaded, shape: Shape) -> int:
        """Counts the blocks of a launch that can run at once."""
        with self.current():
            if not shape.is_paired:
                threads, shared = math.prod(shape.block), shape.shared_bytes
                each = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", loaded.function, threads, shared)
                return max(int(each), 1) * self.multiprocessors
            clusters, function = ctypes.c_int(), ctypes.c_void_p(loaded.function)
            count = driver.direct("cuOccupancyMaxActiveClusters", 11080)
            if status := count(ctypes.byref(clusters), function, configuration(shape, 0)):
                raise driver.error("cuOccupancyMaxActiveClusters", status)
            return 2 * max(clusters.value, 1)

    # Launching.

    def bind_launch(self, loaded: Loaded, shape: Shape, bound: Bound, mode: Mode) -> GpuLaunch:
        return GpuLaunch(self, loaded, shape, bound, bound.streams(self.number))

    def configuration(self, loaded: Loaded, shape: Shape, stream: int) -> bytes:
        """Packs the configuration for a fast path's launches, which will not ask if the stream is being captured."""
        self.allow_shared_memory(loaded, shape)
        if stream:  # Only the default stream is never captured.
            loaded.may_be_in_graph = True
        return configuration(shape, stream)

    def argument_buffer(self, loaded: Loaded, arguments: bytes | bytearray) -> ArgumentBuffer:
        with self.current():
            return ArgumentBuffer(loaded, arguments)

    def launch(
        self, loaded: Loaded, shape: Shape, arguments: bytearray, streams: Sequence[int], borrowed: Sequence[Any]
    ) -> None:
        """Enqueues a launch. `in_order` describes `streams` and `borrowed`."""
        self.allow_shared_memory(loaded, shape)
        with self.in_order(streams, borrowed) as stream:
            buffer = ArgumentBuffer(loaded, arguments)
            loaded.may_be_in_graph |= self.is_capturing(stream)
            function = ctypes.c_void_p(loaded.function)
            if status := self.launch_kernel(configuration(shape, stream), function, buffer.pointers, None):
                raise self._launch_error(loaded, shape, status)

    @contextlib.contextmanager
    def in_order(self, streams: Sequence[int], borrowed: Sequence[Any]) -> Iterator[int]:
        """Gives the first of `streams`, for work that comes after that on the others, and before what follows there.

        `borrowed` are the arrays whose libraries know nothing of our stream. They are kept alive until the work ends.
        While a graph is captured, nothing is ordered or kept.
        """
        stream, *others = streams
        with self.current():
            if self.is_capturing(stream):
                yield stream
                return
            self._collect_if_needed()
            for other in others:
                self.order(other, stream)
            yield stream
            for other in others:
                self.order(stream, other)
            if borrowed:
                self._borrowed.append((self.record_event(stream), borrowed))

    def stopwatch(self, kernel: str, bound: Bound) -> Stopwatch:
        stream, *others = bound.streams(self.number)
        with self.current():
            if self.is_capturing(stream):
                raise LaunchError(f"kernel `{kernel}` cannot be tuned while a graph is captured; launch it once before")
            for other in others:
                self.order(other, stream)
        self.synchronize()
        return EventStopwatch(self, stream, self.synchronize)

    def _launch_error(self, loaded: Loaded, shape: Shape, status: int) -> Error:
        if status == _GRID_TOO_LARGE:
            return too_many_cooperative_blocks(loaded, shape, self._resident_blocks(loaded, shape))
        if status == _OUT_OF_RESOURCES:
            most = self._function_attribute(loaded, "MAX_THREADS_PER_BLOCK")
            registers = self._function_attribute(loaded, "NUM_REGS")
            return LaunchError(
                f"kernel `{loaded.kernel.name}` uses {registers} registers, so its block can have {most} threads, "
                f"not {shape.block}; `#[launch_bounds]` makes it use fewer"
            )
        return _explained(driver.error(f"launching kernel `{loaded.kernel.name}`", status))

    # Waiting, and what needs a wait.

    def synchronize(self) -> None:
        """Waits for all work, shows what kernels printed, and raises a pending `KernelPanic`."""
        driver.require(self.number)
        with self._lock, self.current():
            try:
                self._wait_for_all_streams()
            except DriverError as error:
                if trapped := self.mailbox.panic():
                    trapped.add_note(
                        "It had waits that cannot be called off, so this process cannot use the GPU again."
                    )
                raise trapped or _explained(error) from None
            panic, self.needs_attention = self.mailbox.panic(), False
            if self.mailbox.show_prints() or panic:
                counters = ctypes.create_string_buffer(COUNTER_BYTES)
                call("cuMemcpyDtoH", ctypes.addressof(counters), self._counters, COUNTER_BYTES)
                self.mailbox.empty(counters.raw)
                self._write(self._counters, bytes(COUNTER_BYTES))
            self._release_borrowed()
            self.copies.release_finished()
        if panic:
            raise panic

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        self.synchronize()
        with self.current():
            call("cuMemcpyDtoH", host_address, address, size)

    def start_copy(self, allocation: Allocation, part: Span, host: Any, is_upload: bool) -> Callable[[], None]:
        wait_for_copy = self.copies.start(allocation, part, host, is_upload)

        def wait() -> None:
            try:
                wait_for_copy()
            except DriverError:
                self.synchronize()  # It explains a fault.
                raise
            if self.mailbox.ready.value:
                self.synchronize()

        return wait

    def encode_descriptor(self, tensor: DescribedTensor) -> bytes:
        if not self.architecture.has_tma:
            raise LaunchError(f"TMA needs sm_90, and {self.name} is sm_{self.capability}")
        storage = ctypes.create_string_buffer(2 * DESCRIPTOR_BYTES)
        aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % DESCRIPTOR_BYTES
        with self.current():
            descriptors.encode_one(tensor, aligned, "the array")
        return ctypes.string_at(aligned, DESCRIPTOR_BYTES)

    def _collect_if_needed(self) -> None:
        """Raises an earlier launch's panic, and releases the arrays and the code that are no longer needed."""
        if self.needs_attention or self.mailbox.ready.value:
            self.synchronize()
        if self._borrowed:
            self._release_borrowed()
        if self._has_grown:
            with self._lock, self.setting_up():
                self._unload_idle()

    def _release_borrowed(self) -> None:
        with self._lock:
            while self._borrowed and not driver.api().cuEventQuery(self._borrowed[0][0])[0]:
                call("cuEventDestroy", self._borrowed.popleft()[0])


class GpuLaunch(NamedTuple):
    """A launch that is ready. Calling it enqueues it."""

    gpu: Gpu
    loaded: Loaded
    shape: Shape
    bound: Bound
    streams: Sequence[int]

    def __call__(self) -> None:
        borrowed = [array.owner for _, array in self.bound.arrays if array.library == "foreign"]
        self.gpu.launch(self.loaded, self.shape, self.bound.buffer, self.streams, borrowed)


def _explained(error: DriverError) -> Error:
    """Adds the likely cause to the error of a kernel's fault."""
    if error.status not in _FAULTS:
        return error
    return Error(
        f"{error}. A kernel has faulted, through `unsafe` code or in another library, "
        "and this process cannot use the GPU again"
    )


_gpus: dict[int, Gpu] = {}
_creation = threading.Lock()


def device(number: int) -> Gpu:
    """Gives a GPU by its ordinal, and starts it if need be."""
    driver.require(number)
    with _creation:
        if number not in _gpus:
            _gpus[number] = Gpu(number)
        return _gpus[number]


def started() -> list[Gpu]:
    """Lists the GPUs that this process has used."""
    return list(_gpus.values())
