"""Runs the checks on a device, and prints the report."""

from __future__ import annotations

import collections
import importlib.metadata
import os
import platform
import queue
import re
import textwrap
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from pathlib import Path

import rutile
from rutile.conformance import operations, simt, tile  # noqa: F401 (each lists its checks)
from rutile.conformance.checks import CHECKS, Check
from rutile.conformance.workers import PASSED, REFUSED, Outcome, Worker
from rutile.errors import SetupError
from rutile.loading import trust
from rutile.runtime import cuda, vulkan
from rutile.runtime.arguments import devices

_MOST_WORKERS, _MOST_DETAIL_LINES = 4, 6
_PACKAGES = ("numpy", "ml-dtypes", "cuda-bindings", "nvidia-nvvm", "z3-solver")
_GROUPS = ("simt", "maths", "warps", "shared memory", "atomics", "panics", "tile", "products", "ops")


def run(device: str | None, only: list[str], most_seconds: float) -> bool:
    """Prints the report on the checks whose names contain any of `only`, or on all. Says whether none went wrong."""
    if unknown := [text for text in only if not any(text in name for name in CHECKS)]:
        raise SetupError(f"no check has {unknown[0]!r} in its name; their groups are {', '.join(_GROUPS)}")
    names = [name for name in CHECKS if not only or any(text in name for text in only)]
    names.sort(key=lambda name: _GROUPS.index(name.partition(":")[0]))
    number = devices.default(devices.parse(device))
    for subject, text in list(_describe(number)):
        print(f"{subject:<10} {text}")
    print(flush=True)
    return report({name: CHECKS[name] for name in names}, devices.name(number), most_seconds)


def report(checks: Mapping[str, Check], device: str, most_seconds: float) -> bool:
    """Prints each check's outcome as it comes, and then their counts."""
    started, counts = time.monotonic(), collections.Counter[str]()
    for name, (verdict, detail, seconds) in zip(checks, _outcomes(checks, device, most_seconds), strict=True):
        counts[verdict] += 1
        lines = "\n".join(detail.splitlines()[:_MOST_DETAIL_LINES])
        print(f"{verdict:<8} {seconds:5.1f} s  {name}\n{textwrap.indent(lines, ' ' * 20)}".rstrip(), flush=True)
    summary = ", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.most_common())
    print(f"\nOf {len(checks)} checks, in {time.monotonic() - started:.0f} s: {summary}.")
    return counts.keys() <= {PASSED, REFUSED}


def _outcomes(checks: Mapping[str, Check], device: str, most_seconds: float) -> Iterator[Outcome]:
    workers = [Worker(device, most_seconds) for _ in range(min(len(os.sched_getaffinity(0)), _MOST_WORKERS))]
    idle, threads = queue.LifoQueue[Worker](), futures.ThreadPoolExecutor(len(workers))
    for worker in workers:
        idle.put(worker)

    def run_one(check: Check) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(check)
        finally:
            idle.put(worker)

    try:
        yield from threads.map(run_one, checks.values())
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


def _describe(number: int) -> Iterator[tuple[str, str]]:
    """Yields what the outcomes may depend on. It names no user, machine or folder."""
    device = devices.get(number)
    yield "Device", f"{devices.name(number)}, {device.model()}"
    yield "Target", device.mode(None).targets[0]
    if isinstance(device, cuda.Gpu | vulkan.VulkanGpu):
        yield "Driver", _nvidia_driver() if isinstance(device, cuda.Gpu) else device.adapter.driver
        yield "Shared", f"{device.max_shared_bytes >> 10} KB for a block"
    yield "Rutile", rutile.__version__
    yield "Rust", trust.trusted().version
    found = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    yield "Python", ", ".join([platform.python_version(), *(f"{n} {found[n]}" for n in _PACKAGES if n in found)])
    yield "System", platform.platform()


def _nvidia_driver() -> str:
    version, listing = cuda.driver.call("cuDriverGetVersion"), Path("/proc/driver/nvidia/version")
    release = re.search(r"\d{3}\.[\d.]+", listing.read_text()) if listing.exists() else None
    return f"{release[0] if release else 'An unknown release'}, for CUDA {version // 1000}.{version % 1000 // 10}"
