"""The `Device` of a Vulkan GPU. A launch is enqueued, and its panics and prints arrive later through the mailbox."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rutile import settings
from rutile.bundle import vulkan
from rutile.bundle.model import Code, Kernel, Shader
from rutile.bundle.rules import Shape, Triple
from rutile.bundle.signature import align_up
from rutile.errors import LaunchError, SetupError
from rutile.runtime.device import grids, naming, watcher
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import Allocation, Copy, DescribedTensor, Mode, Span, Stopwatch
from rutile.runtime.device.loaded import Loaded, Loader, Statics
from rutile.runtime.device.reports import COUNTER_BYTES, MAILBOX_BYTES, Mailbox
from rutile.runtime.vulkan import adapters, api, pipelines, timing
from rutile.runtime.vulkan.copies import MOST_INLINE_BYTES, Copies
from rutile.runtime.vulkan.dispatch import ArgumentBuffer, Commands, Dispatch
from rutile.runtime.vulkan.memory import Buffer, Heap
from rutile.runtime.vulkan.queue import BETWEEN_LAUNCHES, Queue


@dataclass
class _Module:
    """A loaded shader, with its data segment and its pipeline for each block and size of dynamic shared memory."""

    spirv: bytes
    shader: Shader
    segment: Allocation | None
    pipelines: dict[tuple[Triple, int], int] = field(default_factory=dict)


class VulkanGpu(Loader[_Module]):
    """One Vulkan device. `device` gives the only instance for each."""

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.adapter = adapter = adapters.require(ordinal)
        self.number, self.name = naming.vulkan(ordinal), adapter.name
        self.max_shared_bytes, self.multiprocessors = adapter.target.shared_bytes, adapter.multiprocessors
        self.needs_attention = False
        """Whether the next launch must take the general path, and empty the mailbox first."""
        self._modes: dict[str | None, Mode] = {}
        self._modules: dict[int, _Module] = {}
        self._functions = adapter.open()
        self._queue = Queue(self._functions, adapter.family, polls=adapter.is_gpu)
        self._lock = self._queue.lock
        self._heap = Heap(self._queue, adapter)
        self._copies = Copies(self._queue, adapter, self._heap)
        self._pipelines = pipelines.Pipelines(self._functions, adapter)
        self._commands = Commands.of(
            self._functions, self._pipelines.layout, adapter.limits.maxComputeWorkGroupCount[0]
        )
        self._counters = self.allocate(COUNTER_BYTES, zeroed=True)
        self._arguments = self.allocate(MOST_INLINE_BYTES)
        """Where a launch finds arguments that do not fit in the push constants."""
        with self._allocating(MAILBOX_BYTES, "of pinned memory for"):
            reports = Buffer(self._functions, adapter, MAILBOX_BYTES, on_host=True)
        ctypes.memset(reports.host_address, 0, MAILBOX_BYTES)
        self.mailbox = Mailbox(reports.host_address, reports.address)
        os.register_at_fork(after_in_child=lambda: setattr(self, "needs_attention", True))
        watcher.watch(self)

    def model(self) -> str:
        return f"{self.name} through Vulkan"

    # Loading code.

    def mode(self, check: bool | None) -> Mode:
        if (asked := settings.vulkan_target()) not in self._modes:
            own = self.adapter.target
            target = vulkan.parse(asked) if asked else own
            if not own.runs(target):
                raise SetupError(f"RUTILE_VULKAN_TARGET is {asked}, which {self.name} cannot run: it is {own.name}")
            self._modes[asked] = Mode((target.name,), runs_aligned_simt=True)
        return self._modes[asked]

    def load(self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, scheduler: Callable[[], bytes]) -> Loaded:
        with self._lock:
            return self._load(kernel, code, blob, statics, 0)

    def local_bytes(self, loaded: Loaded) -> int:
        return 0

    def overwrite(self, address: int, data: bytes) -> None:
        self._write(address, data)

    def _open(self, kernel: Kernel, code: Code, blob: bytes) -> tuple[_Module, int]:
        assert code.shader
        spirv, data = blob[: code.shader.module_bytes], bytearray(blob[code.shader.module_bytes :])
        if lacking := set(pipelines.features_of(spirv)) - self.adapter.target.features:
            raise SetupError(
                f"kernel `{kernel.name}` at {kernel.location} needs {' and '.join(sorted(lacking))}, which {self.name} "
                "lacks; load its source to see which line does"
            )
        module = _Module(spirv, code.shader, self.allocate(len(data)) if data else None)
        if module.segment:
            for offset in code.shader.relocations:
                address = module.segment.address + struct.unpack_from("<q", data, offset)[0]
                struct.pack_into("<Q", data, offset, address)
            self._copies.write(module.segment.address, data)
        self._modules[id(module)] = module
        return module, id(module)

    def _close(self, handle: _Module) -> None:
        del self._modules[id(handle)]
        for pipeline in handle.pipelines.values():
            self._queue.after_work(functools.partial(self._functions.destroy, "Pipeline", pipeline))

    def _address(self, handle: _Module, name: str) -> int | None:
        offset = handle.shader.variables.get(name)
        return None if offset is None or not handle.segment else handle.segment.address + offset

    def _write(self, address: int, data: bytes) -> None:
        self._copies.write(address, data)

    def _link(self, kernel: Kernel, stack_bytes: int) -> bytes:
        return self.mailbox.link(kernel, self._counters.address, stack_bytes)

    # Launching.

    def with_best_block(self, loaded: Loaded, plan: grids.Plan, arguments: bytes) -> grids.Plan:
        room = grids.Room(min(grids.USUAL_THREADS, self._most_threads(loaded)), self.multiprocessors)
        return grids.in_smaller_blocks(loaded.kernel, loaded.code, arguments, plan, room)

    def fitted(self, loaded: Loaded, shape: Shape) -> Shape:
        return shape

    def bind_launch(self, loaded: Loaded, shape: Shape, bound: Bound, mode: Mode) -> VulkanLaunch:
        return VulkanLaunch(self, loaded, shape, bound, self.configuration(loaded, shape, 0))

    def configuration(self, loaded: Loaded, shape: Shape, stream: int) -> Dispatch:
        """Checks a launch against the device's limits, and has the driver compile the code for its block."""
        module = self._modules[loaded.function]
        shared_bytes = 0 if module.shader.omits_large_arrays else align_up(shape.shared_bytes, 16)
        with self._lock:
            if (key := (shape.block, shared_bytes)) not in module.pipelines:
                self.check_shared(loaded, shared_bytes)
                if math.prod(shape.block) > (most := self._most_threads(loaded)):
                    raise LaunchError(
                        f"kernel `{loaded.kernel.name}` can have blocks of {most} threads on {self.name}, "
                        f"not {shape.block}"
                    )
                try:
                    module.pipelines[key] = self._pipelines.make(module.spirv, *key, self._required_size(loaded))
                except api.VulkanError as error:
                    raise SetupError(f"cannot load kernel `{loaded.kernel.name}` on {self.name}: {error}") from None
        segment = module.segment.address if module.segment else 0
        return Dispatch(self._commands, module.pipelines[key], module.shader, segment, shape.grid)

    def _required_size(self, loaded: Loaded) -> int:
        """Gives the size of subgroup that a pipeline must ask for, or 0."""
        must_ask = self.adapter.max_subgroups and self._modules[loaded.function].shader.uses_subgroups
        return self.adapter.subgroup_size if must_ask else 0

    def _most_threads(self, loaded: Loaded) -> int:
        limits, in_subgroups = self.adapter.limits, self._required_size(loaded) * self.adapter.max_subgroups
        return min(
            filter(None, [limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], in_subgroups])
        )

    def argument_buffer(self, loaded: Loaded, arguments: bytes | bytearray) -> ArgumentBuffer:
        return ArgumentBuffer(arguments)

    def launch_kernel(self, dispatch: Dispatch, function: Any, words: Any, extra: None) -> int:
        """Enqueues a launch. It has the form of CUDA's call, so that the fast paths serve both."""
        queue = self._queue
        with queue.lock:
            if dispatch.is_indirect:
                self._copies.write(self._arguments.address, words.obj)
                words = (self._arguments.address,)
            dispatch.record(queue.next(True), words)
            queue.submit_if_due()
        return 0

    def launch(self, dispatch: Dispatch, arguments: bytearray) -> None:
        self._collect_if_needed()
        self.launch_kernel(dispatch, None, ArgumentBuffer(arguments).pointers, None)

    def record(self, stages: Sequence[Sequence[VulkanLaunch]]) -> Callable[[], None]:
        """Records launches in a command buffer, and gives a function that runs it. Those of one stage may overlap."""
        held: list[Allocation] = []

        def words_of(launch: VulkanLaunch) -> Sequence[int]:
            arguments = ArgumentBuffer(launch.bound.buffer)
            if not launch.dispatch.is_indirect:
                return arguments.pointers
            held.append(self.allocate(len(arguments.data)))
            self._copies.write(held[-1].address, arguments.data)
            return (held[-1].address,)

        def fill(buffer: ctypes.c_void_p) -> None:
            for number, stage in enumerate(ready):
                if number:
                    self._queue.barrier(buffer, *BETWEEN_LAUNCHES)
                for dispatch, words in stage:
                    dispatch.record(buffer, words)

        def run() -> None:
            self._collect_if_needed()
            self._queue.run(commands)

        ready = [[(launch.dispatch, words_of(launch)) for launch in stage] for stage in stages]
        commands = self._queue.reusable(fill)
        weakref.finalize(run, self._queue.recycle, commands).atexit = False
        weakref.finalize(run, held.clear).atexit = False
        return run

    def stopwatch(self, kernel: str, bound: Bound) -> Stopwatch:
        self.synchronize()
        return self.timer(is_cold=self.adapter.is_gpu)

    def timer(self, is_cold: bool) -> Stopwatch:
        flush = self.allocate(timing.FLUSH_BYTES) if is_cold else None
        return timing.TimestampStopwatch(self._queue, self.adapter, self._copies, flush, self.synchronize)

    # Memory.

    def allocate(self, size: int, zeroed: bool = False) -> Allocation:
        with self._allocating(size, "on"):
            allocation = self._heap.allocate(size)
        if zeroed:
            self._copies.zero(allocation.address, size)
        return allocation

    def allocate_pinned(self, size: int) -> Allocation:
        with self._allocating(size, "of pinned memory for"):
            return self._copies.allocate_pinned(size)

    @contextlib.contextmanager
    def _allocating(self, size: int, place: str) -> Iterator[None]:
        try:
            yield
        except api.VulkanError as error:
            raise SetupError(f"cannot allocate {size} bytes {place} {naming.name(self.number)}: {error}") from None

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        self._copies.download(host_address, address, size)
        self.synchronize()

    def copy_from_host(self, address: int, host_address: int, size: int) -> None:
        self._copies.upload(address, host_address, size)

    def copy_within(self, copy: Copy) -> None:
        self._copies.within_device(copy)

    def start_copy(self, allocation: Allocation, part: Span, host: Any, is_upload: bool) -> Callable[[], None]:
        address, size = part[0], part[1] - part[0]
        serial = self._copies.start_if_pinned(address, host.ctypes.data, size, is_upload)
        if serial is None and is_upload:
            self._copies.upload(address, host.ctypes.data, size)
        elif serial is None:
            self._copies.download(host.ctypes.data, address, size)
        last = self._queue.submit()

        def wait() -> None:
            self._queue.wait(last)
            if self.mailbox.ready.value:
                self.synchronize()

        return wait

    def encode_descriptor(self, tensor: DescribedTensor) -> bytes:
        raise LaunchError("TMA needs CUDA and sm_90, and this array is on a Vulkan device")

    # Waiting, and what needs a wait.

    def synchronize(self) -> None:
        """Waits for all work, shows what kernels printed, and raises a pending `KernelPanic`."""
        api.instance()  # It refuses a process that was forked.
        self._heap.tidy()
        self._queue.wait()
        self.needs_attention = False
        if not (self.mailbox.show_prints() or self.mailbox.ready.value):
            return
        with self._lock:  # No other thread may launch while the mailbox is emptied.
            counters = ctypes.create_string_buffer(COUNTER_BYTES)
            self._copies.download(ctypes.addressof(counters), self._counters.address, COUNTER_BYTES)
            panic = self.mailbox.panic()
            self._copies.zero(self._counters.address, COUNTER_BYTES)
            self.mailbox.empty(counters.raw)
        if panic:
            raise panic

    def _collect_if_needed(self) -> None:
        """Raises an earlier launch's panic, and unloads the code that is no longer needed."""
        if self.needs_attention or self.mailbox.ready.value:
            self.synchronize()
        if self._has_grown:
            with self._lock:
                self._unload_idle()


class VulkanLaunch(NamedTuple):
    """A launch that is ready. Calling it enqueues it."""

    gpu: VulkanGpu
    loaded: Loaded
    shape: Shape
    bound: Bound
    dispatch: Dispatch

    def __call__(self) -> None:
        self.gpu.launch(self.dispatch, self.bound.buffer)


_gpus: dict[int, VulkanGpu] = {}
_creation = threading.Lock()


def device(ordinal: int) -> VulkanGpu:
    """Gives a device by its place in `adapters`, and starts it if need be."""
    api.instance()
    with _creation:
        if ordinal not in _gpus:
            _gpus[ordinal] = VulkanGpu(ordinal)
        return _gpus[ordinal]


def started() -> list[VulkanGpu]:
    """Lists the devices that this process has used."""
    return list(_gpus.values())
