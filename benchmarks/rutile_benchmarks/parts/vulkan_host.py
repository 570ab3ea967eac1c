"""What a Vulkan device's runtime costs, beside the same calls on a CUDA GPU, or else on the CPU device."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable, Iterator

import numpy as np

import rutile
from rutile.runtime.arguments import devices
from rutile.runtime.cuda import driver
from rutile_benchmarks.kernels import KERNELS
from rutile_benchmarks.machine import require_vulkan
from rutile_benchmarks.measure import Row, check, interleaved

SOURCE = KERNELS / "vulkan_launch.rs"
_COPIED_BYTES = 64 << 20


def launch() -> Iterator[Row]:
    """Times the host's part of a launch, with its share of the submissions; a launch with a wait; and copies."""
    require_vulkan()
    other, peer = ("cuda", "through CUDA") if driver.device_count() else ("cpu", "on the CPU device")
    ours, theirs = _timers("vulkan"), _timers(other)
    for work in ours:
        mine, its = interleaved(15, ours[work], theirs[work])
        yield Row(f"Vulkan: {work}", mine, f"the same {peer}", its)


def _timers(device: str) -> dict[str, Callable[[], float]]:
    module, values = rutile.load(SOURCE, device=device), np.random.default_rng(0).random((3, 1024), np.float32)
    a, b, c = (rutile.to_device(each, device) for each in values)
    for kernel in (module.add, module.add_tiles):
        c[...] = 0
        kernel(a, b, c)
        check(kernel.name, c.numpy(), values[0] + values[1])
    chain = rutile.record(lambda: [module.add(a, b, c) for _ in range(100)])
    large, host = rutile.zeros(_COPIED_BYTES, np.uint8, device), np.ones(_COPIED_BYTES, np.uint8)
    # `rutile.synchronize` would wait for both devices. The CPU device's launches have ended when they return.
    wait = getattr(devices.get(a._device), "synchronize", lambda: None)
    works: dict[str, tuple[Callable[[], object], int]] = {
        "host time of a SIMT launch": (lambda: module.add(a, b, c), 500),
        "host time of a Tile launch": (lambda: module.add_tiles(a, b, c), 500),
        "a launch and a wait": (lambda: (module.add(a, b, c), wait()), 50),
        "a recording of 100 dependent launches, and a wait": (lambda: (chain(), wait()), 5),
        "64 MiB from a NumPy array": (lambda: large.copy_from(host).wait(), 1),
        "64 MiB to a NumPy array": (lambda: large.copy_to(host).wait(), 1),
    }
    return {name: functools.partial(_seconds_each, *work) for name, work in works.items()}


def _seconds_each(work: Callable[[], object], count: int) -> float:
    rutile.synchronize()
    return timeit.timeit(work, number=count) / count
