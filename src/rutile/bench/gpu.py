"""The parts of the benchmark that need a GPU."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rutile
from rutile.bench import workloads
from rutile.bench.measure import Row, Unavailable, check, interleaved, wall_time, with_means
from rutile.compiler import assembler
from rutile.runtime import cuda, driver
from rutile.runtime.driver import call


def require_gpu() -> cuda.Gpu:
    if not driver.device_count():
        raise Unavailable(driver.why_no_gpu())
    return cuda.device(driver.current_device())


def require_nvcc() -> str:
    if (nvcc := assembler.find_tool("nvcc")) is None:
        raise Unavailable("there is no nvcc")
    return nvcc


def device_time(work: Callable[[], object], repeats: int = 5) -> float:
    """Seconds for one run. The first run is not timed, and keeps the GPU busy while the others are queued."""
    start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
    work()
    call("cuEventRecord", start, 0)
    for _ in range(repeats):
        work()
    call("cuEventRecord", end, 0)
    call("cuEventSynchronize", end)
    seconds = float(call("cuEventElapsedTime", start, end)) / 1e3 / repeats
    for event in (start, end):
        call("cuEventDestroy", event)
    return seconds


def kernels() -> Iterator[Row]:
    gpu = require_gpu()
    rows: list[Row] = []
    with gpu.current(), tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "twins.cubin")
        subprocess.run(
            [require_nvcc(), "-O3", f"-arch=sm_{gpu.capability}", "-cubin", workloads.TWINS, "-o", cubin], check=True
        )
        twins = call("cuModuleLoadData", cubin.read_bytes())
        for make, n in workloads.SIZES.items():
            name, work = make.__name__, make(n)
            inputs = [rutile.to_device(array, "cuda") for array in work.inputs]
            ours, theirs = (rutile.to_device(work.output, "cuda") for _ in range(2))
            twin, launches = call("cuModuleGetFunction", twins, name.encode()), work.launches(name, [*inputs, ours])
            others = [_twin_launch(twin, grid, block, [*inputs, theirs], n) for grid, block in work.shapes]
            launches[0](), others[0]()
            result = ours.numpy().astype(np.float32)
            check(name, workloads.ends(result), work.expected, work.tolerance)
            check(f"{name}, against its twin,", result, theirs.numpy().astype(np.float32), work.tolerance)
            times = interleaved(7, *(functools.partial(device_time, launch) for launch in (*launches, *others)))
            own, goal = len(launches), "0.833" if len(rows) < 3 else "1.053"
            rows.append(Row(f"{name}, n = {n:,}", min(times[:own]), "nvcc -O3", min(times[own:]), goal=goal))
    yield from with_means("SIMT kernels", rows, {"nvcc -O3": "0.952"})


def _twin_launch(
    function: Any, grid: tuple[int, int], block: tuple[int, int], arrays: list[Any], n: int
) -> Callable[[], object]:
    arguments = ((*(array._address for array in arrays), n), (*[ctypes.c_void_p] * len(arrays), ctypes.c_int))
    return lambda: call("cuLaunchKernel", function, *grid, 1, *block, 1, 0, 0, arguments, 0)


def require_torch() -> Any:
    require_gpu()
    try:
        import torch
    except ImportError:
        raise Unavailable("there is no PyTorch") from None
    return torch


def launch() -> Iterator[Row]:
    torch = require_torch()
    add = rutile.load(workloads.SOURCE, device="cuda").vector_add

    def per_call(work: Callable[[], object], count: int = 500) -> Callable[[], float]:
        """Few enough calls that the driver's queue does not fill."""

        def measure() -> float:
            work()
            torch.cuda.synchronize()
            return wall_time(lambda: [work() for _ in range(count)] and None) / count

        return measure

    a, b, c, theirs = (torch.rand(1024, device="cuda") for _ in range(4))
    contenders = {
        "PyTorch tensors": lambda: add(a, b, c),
        "PyTorch tensors, explicit shape": lambda: add[4, 256](a, b, c),
    }
    x, y, z = (rutile.to_device(tensor.cpu().numpy(), "cuda") for tensor in (a, b, c))
    contenders["Rutile arrays"] = lambda: add(x, y, z)
    results: list[Any] = [lambda: c.cpu().numpy(), z.numpy]
    try:
        import cupy
    except ImportError:
        pass
    else:
        p, q, r = (cupy.array(tensor.cpu().numpy()) for tensor in (a, b, c))
        contenders["CuPy arrays"] = lambda: add(p, q, r)
        results.append(r.get)
    peer, *times = interleaved(30, per_call(lambda: torch.add(a, b, out=theirs)), *map(per_call, contenders.values()))
    for result in results:
        check("vector_add", result(), theirs.cpu().numpy())
    for name, seconds in zip(contenders, times, strict=True):
        yield Row(
            f"host time of a launch: {name}", seconds, "torch.add(out=)", peer, goal="1.25" * name.startswith("PyTorch")
        )
