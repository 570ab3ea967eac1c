"""Times a user's own kernel for `rutile bench`, and compares it with the device's measured limits."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rutile
from rutile import settings
from rutile.bundle.instances import find_instance, split_schedule
from rutile.bundle.model import Options
from rutile.errors import LaunchError, SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source
from rutile.ops import operation, tilings
from rutile.runtime import cuda, vulkan
from rutile.runtime.arguments import devices, dtypes
from rutile.runtime.cuda import driver
from rutile.runtime.cuda.driver import call, seconds_between
from rutile.runtime.device.interface import Copy
from rutile.runtime.launch.launcher import Launcher
from rutile.runtime.launch.state import ModuleState
from rutile.tools import inputs

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.3, 5, 200
_COPIED_BYTES, _FLUSHED_BYTES = 1 << 29, 256 << 20
_GPU_MATMUL_SIZE, _CPU_MATMUL_SIZE = 4096, 1024


class Shape(NamedTuple):
    """A launch's shape, as the options of the command line give it."""

    grid: str | None
    block: str | None
    shared_bytes: int | None


def run(path: Path, name: str, values: Sequence[str], shape: Shape, moved: str | None, operations: str | None) -> None:
    """Times a kernel, and prints its rates against those of a copy and of a matmul, as in a roofline model.

    `moved` and `operations` are the bytes and the floating-point operations of one launch.
    """
    kernel = _find(path, name)
    arguments, launch = list(_arguments(kernel, values)), _with_shape(kernel, shape)
    size = sum(getattr(each, "nbytes", 0) for each in arguments) if moved is None else inputs.count("--bytes", moved)
    flops = 0 if operations is None else inputs.count("--flops", operations)
    on_gpu = _number() != devices.CPU
    launch(*arguments)
    rutile.synchronize()
    times = _times(functools.partial(launch, *arguments), on_gpu)
    low, seconds, high = statistics.quantiles(times, n=4)
    print(f"{kernel.name} on {devices.get(_number()).model() if on_gpu else 'the CPU device'}")
    if shapes := [f"{name} {'x'.join(map(str, each.shape))}" for name, each in _arrays(kernel, arguments)]:
        print(f"  arrays      {', '.join(shapes)}")
    middle = f"half took {low * 1e6:,.1f} to {high * 1e6:,.1f}"
    print(f"  time        {seconds * 1e6:,.1f} µs, the median of {len(times)}; {middle}")
    floors = {"memory": size / (bandwidth := _bandwidth(on_gpu))}
    share = f"{floors['memory'] / seconds:.0%} of a copy's {bandwidth / 1e9:,.1f}"
    print(f"  memory      {size / seconds / 1e9:,.1f} GB/s, {share}{'' if moved else '; each array counts once'}")
    if operations is not None:
        rate, kind = _matrix_rate(on_gpu)
        floors["arithmetic"] = flops / rate
        share = f"{flops / rate / seconds:.0%} of a matrix product's {rate / 1e12:,.4g} in {kind}"
        print(f"  arithmetic  {flops / seconds / 1e12:,.4g} TFLOP/s, {share}")
        limit = max(floors, key=floors.__getitem__)
        print(f"  floor       {floors[limit] * 1e6:,.1f} µs, set by {limit}")


def wall_time(work: Callable[[], object]) -> float:
    """Measures the seconds that one run takes on the host."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def device_time(work: Callable[[], object], repeats: int = 5) -> float:
    """Measures the seconds that one run takes on the GPU.

    The first run is not timed, and keeps the GPU busy while the others are queued.
    """
    if gpu := _vulkan_gpu():
        work()
        return gpu.timer(is_cold=False)((), lambda: [work() for _ in range(repeats)]) / repeats
    start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
    work()
    call("cuEventRecord", start, 0)
    for _ in range(repeats):
        work()
    call("cuEventRecord", end, 0)
    call("cuEventSynchronize", end)
    seconds = seconds_between(start, end) / repeats
    for event in (start, end):
        call("cuEventDestroy", event)
    return seconds


def current_gpu() -> cuda.Gpu:
    return cuda.device(driver.current_device())


def _number() -> int:
    return devices.default(devices.parse(None))


def _vulkan_gpu() -> vulkan.VulkanGpu | None:
    """Gives the default device if it is one of Vulkan's."""
    device = devices.get(_number())
    return device if isinstance(device, vulkan.VulkanGpu) else None


def _find(path: Path, name: str) -> Launcher:
    """Finds the one kernel or generic instance that a name, with any schedule, stands for."""
    source, (name, schedule) = open_source(path), split_schedule(name)
    provider = Cached(source, Options()) if isinstance(source, Source) else source
    bundle = provider.bundle
    found = [kernel for kernel in bundle.kernels.values() if f"::{kernel.name}".endswith(f"::{name}")]
    if "<" in name:
        found = [provider.instance(*find_instance(bundle.generics, name, bundle.source))]
    if len(found) != 1:
        generics = (f"{generic.name}<{', '.join(generic.generics)}>" for generic in bundle.generics.values())
        raise SetupError(f"name one kernel of {path}: {', '.join([*bundle.kernels, *generics]) or 'it has none'}")
    if str(schedule) and not found[0].launch.tiled:
        raise SetupError(f"`{name}` is no Tile kernel, so it takes no schedule")
    return Launcher(ModuleState(provider, devices.parse(None), False), found[0], schedule)


def _with_shape(kernel: Launcher, shape: Shape) -> Callable[..., None]:
    """Applies the launch's shape, if the options give one."""
    if shape == (None, None, None):
        return kernel
    if kernel._kernel.launch.tiled:
        if not shape.grid or shape.block is not None or shape.shared_bytes is not None:
            raise LaunchError("a Tile kernel takes only --grid")
        return kernel[inputs.sizes("--grid", shape.grid)]
    if not shape.grid or not shape.block:
        raise LaunchError("give both --grid and --block, or neither")
    grid, block = inputs.sizes("--grid", shape.grid), inputs.sizes("--block", shape.block)
    return kernel[grid, block] if shape.shared_bytes is None else kernel[grid, block, shape.shared_bytes]


def _arguments(kernel: Launcher, values: Sequence[str]) -> Iterator[Any]:
    """Makes the kernel's arguments from words such as `a=2.0` and `x=4096x4096`."""
    given, parameters = dict(value.partition("=")[::2] for value in values), kernel._kernel.parameters
    if part := next((parameter.part for parameter in parameters if parameter.part), None):
        raise LaunchError(f"`{part.path[0]}: {part.spelling}` holds several arrays, which a command line cannot give")
    if len(given) != len(values) or given.keys() != {parameter.name for parameter in parameters}:
        wanted = (f"{p.name}={'VALUE' if p.kind == 'value' else 'SHAPE'}" for p in parameters)
        raise LaunchError(f"{repr(kernel)[1:-1]} takes: {' '.join(wanted)}")
    generator = np.random.default_rng(0)
    for parameter in parameters:
        text = given[parameter.name]
        if parameter.kind == "value":
            yield inputs.value(parameter.name, text)
        elif parameter.optional and text == "None":
            yield None
        else:
            yield rutile.to_device(inputs.array(parameter, text, generator))


def _arrays(kernel: Launcher, arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for parameter, argument in zip(kernel._kernel.parameters, arguments, strict=True):
        if parameter.kind != "value" and argument is not None:
            yield parameter.name, argument


def _times(work: Callable[[], object], on_gpu: bool) -> list[float]:
    """Measures the seconds of several runs.

    On a GPU, each run follows a write that empties the L2 cache and hides the host's part of the launch.
    """
    if not on_gpu:
        return _repeated(functools.partial(wall_time, work))
    if gpu := _vulkan_gpu():
        return _repeated(functools.partial(gpu.timer(is_cold=gpu.adapter.is_gpu), (), work))
    with current_gpu().current():
        flushed, start, end = rutile.zeros(_FLUSHED_BYTES, np.uint8), call("cuEventCreate", 0), call("cuEventCreate", 0)

        def measure() -> float:
            for _ in range(3):
                call("cuMemsetD8Async", flushed._address, 1, _FLUSHED_BYTES, 0)
            call("cuEventRecord", start, 0)
            work()
            call("cuEventRecord", end, 0)
            rutile.synchronize()
            return seconds_between(start, end)

        return _repeated(measure)


def _repeated(measure: Callable[[], float]) -> list[float]:
    count = min(max(int(_SECONDS / max(measure(), 1e-9)), _FEWEST_RUNS), _MOST_RUNS)
    return [measure() for _ in range(count)]


def _bandwidth(on_gpu: bool) -> float:
    """Measures the bytes that a copy reads and writes in a second."""
    size = _COPIED_BYTES if on_gpu else _COPIED_BYTES // 8
    if on_gpu:
        source, target = rutile.zeros(size, np.uint8), rutile.zeros(size, np.uint8)
        if gpu := _vulkan_gpu():
            return (
                2 * size / device_time(functools.partial(gpu.copy_within, Copy(target._address, source._address, size)))
            )
        with current_gpu().current():
            seconds = device_time(lambda: call("cuMemcpyDtoDAsync", target._address, source._address, size, 0), 20)
        return 2 * size / seconds
    parts = [np.array_split(np.ones(size, np.uint8), settings.cpu_threads()) for _ in range(2)]
    with ThreadPoolExecutor(settings.cpu_threads()) as pool:
        return 2 * size / min(wall_time(lambda: list(pool.map(np.copyto, *parts))) for _ in range(_FEWEST_RUNS))


def _matrix_rate(on_gpu: bool) -> tuple[float, str]:
    """Measures a matmul's operations in a second, and names their type.

    The matmul is that of `rutile.ops` on a GPU, and NumPy's on the CPU.
    """
    other = _vulkan_gpu()
    size = _GPU_MATMUL_SIZE if on_gpu and (not other or other.adapter.is_gpu) else _CPU_MATMUL_SIZE
    has_bf16 = on_gpu and not other and current_gpu().architecture.has_wide_mma
    kind = "bfloat16" if has_bf16 else "float16" if on_gpu else "float32"
    inputs.fill(matrix := np.zeros((size, size), dtypes.as_numpy(kind)), np.random.default_rng(0))
    if not on_gpu:
        return 2 * size**3 / min(wall_time(lambda: matrix @ matrix) for _ in range(_FEWEST_RUNS)), kind
    out = rutile.zeros((1, size, size), kind)
    a, b = (rutile.to_device(matrix[None]) for _ in range(2))
    name = "bf16" if kind == "bfloat16" else "f16"
    tiling = tilings.matmul(name, *out.shape, tilings.hopper_multiprocessors(out))
    kernel = rutile.load(operation.SOURCE).matmul.specialize(E=name, **tiling)
    with contextlib.nullcontext() if other else current_gpu().current():
        return 2 * size**3 / device_time(lambda: kernel(out, a, b), 20), kind
