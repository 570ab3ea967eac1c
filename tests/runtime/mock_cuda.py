"""Stands in for the CUDA driver under the Python runtime. Device memory is host memory, and launches are only noted.

It cannot be taken out again, so a test installs it in a process of its own.
"""

import collections
import ctypes
import itertools
import os
import struct
from typing import NamedTuple

from rutile.runtime.cuda import driver

NOT_READY = 600
ATTRIBUTES = {
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 9,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 0,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 4,
}


class Launch(NamedTuple):
    grid: tuple
    block: tuple
    stream: int
    arguments: bytes
    """The start of the argument buffer."""


def _pairs(before, after):
    """Reads the ends of some edges as the positions of their launches."""
    return zip(*([node - 1 for (node,) in struct.iter_unpack("<Q", ends)] for ends in (before, after)), strict=True)


class Names:
    """An enum whose members are their own names."""

    def __getattr__(self, name):
        return name


class MockDriver:
    """Each function gives a status and its results, as in cuda-bindings. Those that are not defined only succeed."""

    CUdevice_attribute = CUfunction_attribute = CUjit_option = CUstreamCaptureMode = CUlimit = Names()

    def __init__(self):
        self.launches, self.calls, self.memory, self.local_bytes = [], [], {}, 0
        self._handles = itertools.count(1)
        self.edges, self._captured = {}, []
        """The edges of the last graph, by the positions of their launches, each with whether it is programmatic."""
        self.waits, self._events = [], {}
        """Each wait of a stream for an event: the stream, the event's stream, and the work on that at the event."""
        self.work, self.is_busy = collections.Counter(), False

    def install(self):
        driver.api = lambda: self
        driver.direct = lambda name, version: getattr(self, f"direct_{name}")
        driver._start = lambda: (1, "", os.getpid())
        return self

    def __getattr__(self, name):
        def succeed(*arguments):
            self.calls.append(name)
            return 0, next(self._handles)

        return succeed

    def cuDeviceGetName(self, size, device):
        return 0, b"Mock GPU"

    def cuDeviceGetAttribute(self, name, device):
        return 0, ATTRIBUTES[name]

    def cuFuncGetAttribute(self, name, function):
        assert name == "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES"
        return 0, self.local_bytes

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return 0, 2048 // threads

    def cuCtxGetCurrent(self):
        return 0, 0

    def cuStreamIsCapturing(self, stream):
        return 0, 0

    def cuDriverGetVersion(self):
        return 0, 13000

    def cuEventRecord(self, event, stream):
        self._events[event] = (stream, self.work[stream])
        return (0,)

    def cuEventQuery(self, event):
        return (NOT_READY if self.is_busy else 0,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, *self._events[event]))
        return (0,)

    def cuStreamBeginCapture(self, stream, mode):
        self.edges, self._captured = {}, []
        return (0,)

    def direct_cuStreamGetCaptureInfo(self, stream, status, number, graph, last, count):
        if node := len(self._captured):
            self.edges[node - 1, node] = False
        self._captured.append(ctypes.c_void_p(node + 1))
        last._obj.contents, count._obj.value = self._captured[-1], 1
        return 0

    def direct_cuGraphRemoveDependencies(self, graph, before, after, count):
        for pair in _pairs(before, after):
            del self.edges[pair]
        return 0

    def direct_cuGraphAddDependencies(self, graph, before, after, *rest):
        for pair in _pairs(before, after):
            assert pair not in self.edges
            self.edges[pair] = len(rest) == 2
        return 0

    def cuModuleGetGlobal(self, module, name):
        return *self.cuMemAlloc(64), 64

    def cuMemAlloc(self, size, flags=0):
        storage = ctypes.create_string_buffer(size + 256)
        address = ctypes.addressof(storage) + -ctypes.addressof(storage) % 256
        self.memory[address] = storage
        return 0, address

    def cuMemFree(self, address):
        del self.memory[address]
        return (0,)

    def cuMemsetD8(self, address, value, size):
        ctypes.memset(address, value, size)
        return (0,)

    def cuMemcpyHtoD(self, destination, source, size, stream=0):
        ctypes.memmove(destination, source, size)
        self.work[stream] += 1
        return (0,)

    cuMemHostAlloc = cuMemAlloc
    cuMemFreeHost = cuMemFree
    cuMemcpyDtoH = cuMemcpyDtoHAsync = cuMemcpyHtoDAsync = cuMemcpyDtoDAsync = cuMemcpyHtoD

    def direct_cuLaunchKernelEx(self, configuration, function, pointers, extra):
        *sizes, _, stream = struct.unpack_from("<7I4xQ", configuration)
        first = ctypes.cast(pointers, ctypes.POINTER(ctypes.c_void_p))[0]
        self.launches.append(Launch(tuple(sizes[:3]), tuple(sizes[3:]), stream, ctypes.string_at(first, 40)))
        self.work[stream] += 1
        return 0

    def direct_cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds._obj.value = 10
        return 0

    def direct_cuOccupancyMaxActiveClusters(self, clusters, function, configuration):
        clusters._obj.value = 2
        return 0

    def direct_cuTensorMapReplaceAddress(self, place, address):
        return self.direct_cuTensorMapEncodeTiled(place, None, None, address)

    def direct_cuTensorMapEncodeTiled(self, place, kind, rank, address, *rest):
        assert place.value % 64 == 0
        ctypes.c_uint64.from_address(place.value).value = address.value
        return 0
