"""Times work on any kind of device, and measures the device's own limits."""

from __future__ import annotations

import abc
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import rutile
from rutile import ops, settings
from rutile.ops import operation, tilings
from rutile.runtime import cuda, vulkan
from rutile.runtime.arguments import devices, dtypes
from rutile.runtime.cuda import driver
from rutile.runtime.cuda.driver import call, seconds_between
from rutile.runtime.device.interface import Copy
from rutile.tools import inputs

Work = Callable[[], object]

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.3, 5, 200
_COPIED_BYTES, _FLUSHED_BYTES = 1 << 29, 256 << 20
_GPU_MATMUL_SIZE, _CPU_MATMUL_SIZE = 4096, 1024


def wall_time(work: Work) -> float:
    """Measures the seconds that one run takes on the host."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def device_time(work: Work, repeats: int = 5) -> float:
    """Measures the seconds that one run takes on the default device.

    The first run is not timed, and keeps a GPU busy while the others are queued.
    """
    return meter().mean_time(work, repeats)


def current_gpu() -> cuda.Gpu:
    return cuda.device(driver.current_device())


def meter() -> Meter:
    """Gives the meter of the default device."""
    match devices.get(devices.default(devices.parse(None))):
        case cuda.Gpu() as gpu:
            return _CudaMeter(gpu)
        case vulkan.VulkanGpu() as gpu:
            return _VulkanMeter(gpu)
    return _CpuMeter()


class Meter(abc.ABC):
    """Takes measurements on one device."""

    name: str

    @abc.abstractmethod
    def times(self, work: Work) -> list[float]:
        """Measures the seconds of several runs.

        On a GPU, each run follows a write that empties the L2 cache and hides the host's part of the launch.
        """

    @abc.abstractmethod
    def mean_time(self, work: Work, repeats: int) -> float:
        """Measures runs that follow each other closely, after one that is not timed."""

    @abc.abstractmethod
    def bandwidth(self) -> float:
        """Measures the bytes that a copy reads and writes in a second."""

    @abc.abstractmethod
    def matrix_rate(self) -> tuple[float, str]:
        """Measures a matmul's operations in a second, and names their type."""


class _CpuMeter(Meter):
    """Its limits are those of NumPy."""

    name = "the CPU device"

    def times(self, work: Work) -> list[float]:
        return _repeated(functools.partial(wall_time, work))

    def mean_time(self, work: Work, repeats: int) -> float:
        work()
        return wall_time(lambda: [work() for _ in range(repeats)]) / repeats

    def bandwidth(self) -> float:
        size = _COPIED_BYTES // 8
        parts = [np.array_split(np.ones(size, np.uint8), settings.cpu_threads()) for _ in range(2)]
        with ThreadPoolExecutor(settings.cpu_threads()) as pool:
            return 2 * size / min(wall_time(lambda: list(pool.map(np.copyto, *parts))) for _ in range(_FEWEST_RUNS))

    def matrix_rate(self) -> tuple[float, str]:
        matrix = _random_matrix(_CPU_MATMUL_SIZE, "float32")
        return 2 * len(matrix) ** 3 / min(wall_time(lambda: matrix @ matrix) for _ in range(_FEWEST_RUNS)), "float32"


class _GpuMeter(Meter):
    """Its matmul is that of `rutile.ops`."""

    _matmul_size, _matmul_type = _GPU_MATMUL_SIZE, "float16"

    @abc.abstractmethod
    def _copy(self, copy: Copy) -> None:
        """Enqueues a copy within the device."""

    @abc.abstractmethod
    def _product(self, a: Any, b: Any) -> Work:
        """Gives what multiplies two batches of square matrices."""

    def bandwidth(self) -> float:
        source, target = (rutile.zeros(_COPIED_BYTES, np.uint8) for _ in range(2))
        copy = Copy(target._address, source._address, _COPIED_BYTES)
        return 2 * copy.size / self.mean_time(lambda: self._copy(copy), 20)

    def matrix_rate(self) -> tuple[float, str]:
        size, kind = self._matmul_size, self._matmul_type
        matrix = _random_matrix(size, kind)
        a, b = (rutile.to_device(matrix[None]) for _ in range(2))
        return 2 * size**3 / self.mean_time(self._product(a, b), 20), kind


class _CudaMeter(_GpuMeter):
    def __init__(self, gpu: cuda.Gpu) -> None:
        self._gpu, self.name = gpu, gpu.model()
        self._matmul_type = "bfloat16" if gpu.architecture.has_wide_mma else "float16"

    def times(self, work: Work) -> list[float]:
        flushed = rutile.zeros(_FLUSHED_BYTES, np.uint8)

        def flush() -> None:
            for _ in range(3):
                call("cuMemsetD8Async", flushed._address, 1, _FLUSHED_BYTES, 0)

        seconds = _repeated(lambda: self._after(flush, work, 1))
        rutile.synchronize()
        return seconds

    def mean_time(self, work: Work, repeats: int) -> float:
        return self._after(work, work, repeats)

    def _after(self, first: Work, work: Work, repeats: int) -> float:
        with self._gpu.current():
            start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
            first()
            call("cuEventRecord", start, 0)
            for _ in range(repeats):
                work()
            call("cuEventRecord", end, 0)
            call("cuEventSynchronize", end)
            seconds = seconds_between(start, end) / repeats
            for event in (start, end):
                call("cuEventDestroy", event)
        return seconds

    def _copy(self, copy: Copy) -> None:
        call("cuMemcpyDtoDAsync", copy.destination, copy.source, copy.size, 0)

    def _product(self, a: Any, b: Any) -> Work:
        out, name = rutile.zeros(a.shape, a.dtype), "bf16" if self._matmul_type == "bfloat16" else "f16"
        tiling = tilings.matmul(name, *out.shape, tilings.hopper_multiprocessors(out))
        return functools.partial(rutile.load(operation.SOURCE).matmul.specialize(E=name, **tiling), out, a, b)


class _VulkanMeter(_GpuMeter):
    def __init__(self, gpu: vulkan.VulkanGpu) -> None:
        self._gpu, self.name = gpu, gpu.model()
        self._matmul_size = _GPU_MATMUL_SIZE if gpu.adapter.is_gpu else _CPU_MATMUL_SIZE

    def times(self, work: Work) -> list[float]:
        return _repeated(functools.partial(self._gpu.timer(is_cold=self._gpu.adapter.is_gpu), (), work))

    def mean_time(self, work: Work, repeats: int) -> float:
        work()
        return self._gpu.timer(is_cold=False)((), lambda: [work() for _ in range(repeats)]) / repeats

    def _copy(self, copy: Copy) -> None:
        self._gpu.copy_within(copy)

    def _product(self, a: Any, b: Any) -> Work:
        return functools.partial(ops.matmul, a, b)  # It fits its tiles to the device's shared memory.


def _repeated(measure: Callable[[], float]) -> list[float]:
    count = min(max(int(_SECONDS / max(measure(), 1e-9)), _FEWEST_RUNS), _MOST_RUNS)
    return [measure() for _ in range(count)]


def _random_matrix(size: int, kind: str) -> Any:
    inputs.fill(matrix := np.zeros((size, size), dtypes.as_numpy(kind)), np.random.default_rng(0))
    return matrix
