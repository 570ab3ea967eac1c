"""A device's one queue. Commands run in the order in which they are given, and go to the driver in batches.

A submission costs as much as several launches. So the first command after a pause is submitted at once, and those that
follow it closely gather in an open command buffer. A later command submits that, or a wait, or else a thread.
Each submission has a serial number, which it gives a timeline semaphore when it ends.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rutile.runtime.vulkan import api
from rutile.runtime.vulkan import structures as vk

_SECONDS_BETWEEN_SUBMISSIONS = 0.0005
_MOST_IN_FLIGHT = 64
_WAIT_NANOSECONDS = 20_000_000
"""How long the driver waits at a time. Ctrl-C is noticed in between."""
_POLLING_SECONDS = 0.01
"""How long a wait for a GPU polls, as CUDA's does. A thread that sleeps in the driver takes 0.2 ms to wake."""
_COMPUTE, _TRANSFER, _HOST = 0x800, 0x1000, 0x4000
_SHADER_READ, _SHADER_WRITE, _TRANSFER_READ, _TRANSFER_WRITE, _HOST_READ = 0x20, 0x40, 0x800, 0x1000, 0x2000
_RESETTABLE, _ONE_TIME, _SIMULTANEOUS, _TIMELINE = 2, 1, 4, 1


def _barrier(before: int, written: int, after: int, accessed: int) -> tuple[Any, ...]:
    """Gives the arguments of `vkCmdPipelineBarrier` that follow the command buffer."""
    memory = vk.MemoryBarrier(srcAccessMask=written, dstAccessMask=accessed)
    return before, after, 0, 1, ctypes.byref(memory), 0, None, 0, None


_WRITES = _SHADER_WRITE | _TRANSFER_WRITE
BETWEEN_LAUNCHES = _barrier(_COMPUTE, _SHADER_WRITE, _COMPUTE, _SHADER_READ | _SHADER_WRITE)
_BETWEEN_ANY = _barrier(_COMPUTE | _TRANSFER, _WRITES, _COMPUTE | _TRANSFER, _WRITES | _SHADER_READ | _TRANSFER_READ)
_BEFORE_HOST = _barrier(_COMPUTE | _TRANSFER, _WRITES, _HOST, _HOST_READ)


class Queue:
    """A queue, with its command buffers. A caller holds `lock` from `next` until it has recorded its command."""

    def __init__(self, functions: api.Functions, family: int, polls: bool) -> None:
        """A wait `polls` unless the device needs the host's cores."""
        self.functions, self.lock = functions, threading.RLock()
        self._polling_seconds = _POLLING_SECONDS if polls else 0
        self.barrier = functions.direct("vkCmdPipelineBarrier")
        self.failure: api.VulkanError | None = None
        """What lost the device or some of its work. Every later use raises it."""
        self._handle = ctypes.c_void_p()
        functions.run("vkGetDeviceQueue", functions.handle, family, 0, self._handle)
        pool = vk.CommandPoolCreateInfo(flags=_RESETTABLE, queueFamilyIndex=family)
        self._pool = functions.create("CommandPool", pool)
        timeline = vk.SemaphoreCreateInfo(pNext=vk.SemaphoreTypeCreateInfo(semaphoreType=_TIMELINE))
        self._semaphore = ctypes.c_uint64(functions.create("Semaphore", timeline))
        self._serial = self._submitted = 0
        """The last number that was taken, and the last that reached the driver. Ctrl-C can come between the two."""
        self._reached = 0
        """A number that the semaphore has been seen to reach."""
        self._open: ctypes.c_void_p | None = None
        self._ended: list[ctypes.c_void_p] = []
        self._spare: list[ctypes.c_void_p] = []
        self._deferred = collections.deque[tuple[int, Callable[[], object]]]()
        self._last_was_launch, self._due = False, 0.0
        self._describe_submissions()
        self._has_opened = threading.Event()
        threading.Thread(target=self._submit_stragglers, name="rutile-vulkan", daemon=True).start()

    def _describe_submissions(self) -> None:
        self._signalled = ctypes.c_uint64()
        self._submission = vk.SubmitInfo(
            pNext=vk.TimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._signalled),
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        self._beginnings = {
            flags: ctypes.byref(vk.CommandBufferBeginInfo(flags=flags)) for flags in (_ONE_TIME, _SIMULTANEOUS)
        }
        self._device, self._submissions = ctypes.c_void_p(self.functions.handle), ctypes.byref(self._submission)
        names = ("vkBeginCommandBuffer", "vkEndCommandBuffer", "vkQueueSubmit", "vkGetSemaphoreCounterValue")
        self._direct = {name: self.functions.direct(name, has_result=True) for name in names}

    # Recording.

    def next(self, is_launch: bool = False) -> ctypes.c_void_p:
        """Gives the command buffer for one more command, which will run after all earlier ones."""
        if (commands := self._open) is None:
            commands = self._open = self._begin(_ONE_TIME)
            self._has_opened.set()
        else:
            self.barrier(commands, *(BETWEEN_LAUNCHES if is_launch and self._last_was_launch else _BETWEEN_ANY))
        self._last_was_launch = is_launch
        return commands

    def add(self, name: str, *arguments: Any) -> None:
        """Enqueues a command that is not a launch."""
        with self.lock:
            self.functions.run(name, self.next().value, *arguments)

    def reusable(self, record: Callable[[ctypes.c_void_p], None]) -> ctypes.c_void_p:
        """Makes a command buffer for `run`, which `recycle` takes back."""
        with self.lock:
            record(commands := self._begin(_SIMULTANEOUS))
            self._end(commands)
            return commands

    def run(self, commands: ctypes.c_void_p) -> None:
        """Enqueues a reusable command buffer."""
        with self.lock:
            self._close()
            self._ended.append(commands)
            if self._due != math.inf:
                self.submit()

    def recycle(self, commands: ctypes.c_void_p) -> None:
        self.after_work(lambda: self._spare.append(commands))

    def _begin(self, flags: int) -> ctypes.c_void_p:
        if self.failure:
            raise self.failure
        if self._spare:
            commands = self._spare.pop()
        else:
            description = vk.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            self._call("vkAllocateCommandBuffers", self.functions.handle, description, commands := ctypes.c_void_p())
        self._call_direct("vkBeginCommandBuffer", commands, self._beginnings[flags])
        self.barrier(commands, *_BETWEEN_ANY)
        return commands

    def _end(self, commands: ctypes.c_void_p) -> None:
        self.barrier(commands, *_BEFORE_HOST)
        self._call_direct("vkEndCommandBuffer", commands)

    def _close(self) -> None:
        if commands := self._open:
            self.recycle(commands)
            self._ended.append(commands)
            self._open = None
            self._end(commands)

    # Submitting.

    def submit_if_due(self) -> None:
        if time.perf_counter() > self._due:
            self.submit()

    def submit(self) -> int:
        """Hands the driver all that has been enqueued, and gives the serial number that marks its end."""
        with self.lock:
            if self.failure:
                raise self.failure
            self._close()
            if self._ended or self._submitted != self._serial:
                self._signalled.value = self._serial = self._serial + 1
                batch, self._ended = vk.array(ctypes.c_void_p, self._ended), []
                self._submission.commandBufferCount, self._submission.pCommandBuffers = len(batch), vk.address_of(batch)
                self._call_direct("vkQueueSubmit", self._handle, 1, self._submissions, None)
                self._submitted = self._serial
                if self._serial > self._reached + 1:  # No wait has followed the last submission.
                    self._wait_until(self._serial - _MOST_IN_FLIGHT)
                self._due = time.perf_counter() + _SECONDS_BETWEEN_SUBMISSIONS
            return self._serial

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Keeps commands in one batch, so that the device does not wait for the host between them."""
        with self.lock:
            self._due = math.inf
            try:
                yield
            finally:
                self._due = 0.0

    def _submit_stragglers(self) -> None:
        while self._has_opened.wait():
            time.sleep(2 * _SECONDS_BETWEEN_SUBMISSIONS)
            self._has_opened.clear()
            with contextlib.suppress(api.VulkanError):  # The next use raises it.
                self.submit()

    # Waiting.

    def wait(self, serial: int | None = None) -> None:
        """Waits for a submission, or for all that has been enqueued."""
        self._wait_until(self.submit() if serial is None else serial)

    def after_work(self, action: Callable[[], object]) -> None:
        """Has something done once all that has been enqueued has ended. A finaliser may call this at any time."""
        self._deferred.append((bool(self._open or self._ended) + self._serial, action))

    def _wait_until(self, serial: int) -> None:
        """Waits for a serial number, and then does whatever was waiting for the work that has ended."""
        reached, patience = ctypes.c_uint64(), time.perf_counter() + self._polling_seconds
        asking = "vkGetSemaphoreCounterValue", self._device, self._semaphore, ctypes.byref(reached)
        self._call_direct(*asking)
        while reached.value < serial and time.perf_counter() < patience:
            self._call_direct(*asking)
        if reached.value < serial:
            reached.value = serial
            description = vk.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=self._semaphore, pValues=reached)
            while self._call("vkWaitSemaphores", self._device.value, description, _WAIT_NANOSECONDS) == api.TIMEOUT:
                pass
        with self.lock:
            self._reached = reached.value
            while self._deferred and self._deferred[0][0] <= reached.value:
                self._deferred.popleft()[1]()

    def _call_direct(self, name: str, *arguments: Any) -> None:
        if (status := self._direct[name](*arguments)) < 0:
            self.failure = api.error(name, status)
            raise self.failure

    def _call(self, name: str, *arguments: Any) -> int:
        try:
            return self.functions.call(name, *arguments)
        except api.VulkanError as error:
            self.failure = error
            raise
