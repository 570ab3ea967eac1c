"""Compiles the kernels of some launches side by side, and launches none of them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from typing import Any

from rutile.bundle.model import Kernel
from rutile.runtime import progress
from rutile.runtime.device.grids import Request
from rutile.runtime.launch import recording
from rutile.runtime.launch.fast_paths import tile

_MOST_AT_ONCE = 16


@contextlib.contextmanager
def precompiling() -> Iterator[list[Kernel]]:
    """Hands this thread's launches to others, which check, compile and load them.

    Its end waits for those, and fills the list that it gave with their kernels.
    """
    pool = futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE), "rutile-compile")
    tasks: dict[Hashable, futures.Future[list[Kernel]]] = {}
    kernels: list[Kernel] = []

    def defer(launch: Callable[..., None], request: Request | None, values: Sequence[Any]) -> None:
        key = object()
        with contextlib.suppress(RuntimeError):  # A tensor has no memory, and the launch will say so.
            key = tile.key_and_addresses(request, values)[0] or key
        if (launch, key) not in tasks:
            tasks[launch, key] = pool.submit(_prepare, launch, request, values)

    torch = sys.modules.get("torch")
    # Autograd would otherwise run a GPU's backward passes in a thread of its own.
    in_this_thread = torch.autograd.set_multithreading_enabled(False) if torch else contextlib.nullcontext()
    try:
        with progress.shown("Compiling kernels") as advance:
            with in_this_thread, recording.intercepted(defer):
                yield kernels
            for task in futures.as_completed(tasks.values()):
                kernels += task.result()
                advance(1 / len(tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(launch: Callable[..., None], request: Request | None, values: Sequence[Any]) -> list[Kernel]:
    torch, launches = sys.modules.get("torch"), list[recording.Launch]()
    with torch.no_grad() if torch else contextlib.nullcontext(), recording.intercepted(launches):
        launch(request, values)
    return [each.run.loaded.kernel for each in launches]
