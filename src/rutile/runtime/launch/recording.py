"""`rutile.record`: launches that are checked once, and then run as often as wanted.

On a CUDA GPU they are a graph, and on a Vulkan device a command buffer.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rutile.bundle.signature import Parameter
from rutile.errors import ArgumentTypeError, LaunchError
from rutile.runtime import cuda
from rutile.runtime.arguments import arrays, devices, torch_modes
from rutile.runtime.cuda.driver import call
from rutile.runtime.device.bound import LEGACY_STREAM, Array, Bound
from rutile.runtime.device.interface import Prepared
from rutile.runtime.launch import dependencies, overlap

Result = TypeVar("Result")


class Launch(NamedTuple):
    """A launch that has been checked and prepared, and not run."""

    device: int
    bound: Bound
    run: Prepared
    statics: object
    """The statics of its source, which keep its code loaded."""
    storages: dict[int, Any]
    """Its tensors' storages, by address. A tensor can be given other memory, so holding it is not enough."""


def storages_of(bound: Bound) -> dict[int, Any]:
    """Gives the storages of a launch's PyTorch tensors, by address."""
    storages = (array.owner.untyped_storage() for _, array in bound.arrays if array.library == "torch")
    return {storage.data_ptr(): storage for storage in storages}


Deferrer = Callable[[Callable[..., None], Any, Sequence[Any]], None]
"""Takes the place of a launch that has not been checked yet. It gets the launch's function, request and arguments."""

recorders: dict[int, list[Launch] | Deferrer] = {}
"""For each thread whose launches do not run, those that it has recorded so far, or what takes them."""


@contextlib.contextmanager
def intercepted(recorder: list[Launch] | Deferrer) -> Iterator[None]:
    """Keeps this thread's launches from running for a while."""
    thread = threading.get_ident()
    outer, recorders[thread] = recorders.get(thread), recorder
    try:
        yield
    finally:
        if outer is None:
            del recorders[thread]
        else:
            recorders[thread] = outer


def is_recording() -> bool:
    return bool(recorders) and isinstance(recorders.get(threading.get_ident()), list)


def deferrer() -> Deferrer | None:
    recorder = recorders.get(threading.get_ident()) if recorders else None
    return None if isinstance(recorder, list) else recorder


def keep(*launches: Launch) -> bool:
    """Adds launches to this thread's recording, and says whether they must not run.

    Those on XLA's arrays always run, since XLA lends its memory only for one call.
    """
    recorder = recorders.get(threading.get_ident())
    if recorder is None or any(array.library == "xla" for each in launches for _, array in each.bound.arrays):
        return False
    if isinstance(recorder, list):
        recorder += launches
    return True


def require_view(view: Result, of: Any) -> Result:
    """Refuses a copy that Rutile made for a recorded launch, since it would miss all later changes to its original."""
    if is_recording() and view is not of and not (new := arrays.read(view)).is_empty:
        if new.address != (old := arrays.read(of)).address:
            raise LaunchError(
                f"an array of shape {old.shape} and strides {old.strides} would be copied for this launch, "
                "and a recording would not see it change; pass a contiguous one"
            )
    return view


def record(function: Callable[..., Result], /, *values: Any, **named: Any) -> Recording[Result]:
    """Calls a function, and keeps its launches instead of running them.

    Each call of the result runs them, with the same arrays and the same numbers, and returns what the function did.
    """
    if not callable(function):
        raise ArgumentTypeError(f"rutile.record takes a function that launches kernels, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ArgumentTypeError("rutile.record takes a plain function; calling this one would run none of its launches")
    launches: list[Launch] = []
    with intercepted(launches):
        result = function(*values, **named)
    return Recording(launches, result)


class Recording(Generic[Result]):
    """The result of `record`. Calling it runs the launches."""

    _tensors: Sequence[tuple[Parameter, Array]] = ()
    """The PyTorch tensors of the launches. A recording that Rutile 0.1 pickled lacks this, and has none."""

    def __init__(self, launches: list[Launch], result: Result) -> None:
        """Keeps the launches, which keep their arrays and their code alive."""
        self._launches, self._result = launches, result
        places = {launch.device for launch in launches}
        if len(places) > 1:
            raise LaunchError(f"a recording is for one device, not {' and '.join(sorted(map(devices.name, places)))}")
        used = [pair for launch in launches for pair in launch.bound.arrays]
        self._tensors = [(parameter, array) for parameter, array in used if array.library == "torch"]
        self._written = list({id(a.owner): a.owner for p, a in used if p.writes and a.library == "torch"}.values())
        self._storages = {address: storage for launch in launches for address, storage in launch.storages.items()}
        kind = _CommandBuffer if any(map(devices.is_vulkan, places)) else _Graph
        self._graph = None if places <= {devices.CPU} else kind(launches)

    def __repr__(self) -> str:
        return f"<recording of {len(self._launches)} launches>"

    def __call__(self) -> Result:
        if [storage.data_ptr() for storage in self._storages.values()] != list(self._storages):
            raise LaunchError("a tensor of this recording has been resized, which moved it; record it again")
        if self._tensors and torch_modes.interception_test()():
            torch_modes.check_launch("a recording", self._tensors)
        if not keep(*self._launches):
            if self._written:
                sys.modules["torch"].autograd.graph.increment_version(self._written)
            if self._graph:
                self._graph.run()
            else:
                for launch in self._launches:
                    launch.run()
        return self._result


class _CommandBuffer:
    """Launches on a Vulkan device, with a barrier only where one needs another's results."""

    def __init__(self, launches: list[Launch]) -> None:
        from rutile.runtime.vulkan import VulkanLaunch

        runs = [typing.cast(VulkanLaunch, launch.run) for launch in launches]
        stages = dependencies.stages([dependencies.accesses_of(run.loaded.code, run.bound) for run in runs])
        self.run = runs[0].gpu.record([[runs[number] for number in stage] for stage in stages])


class _Graph:
    """Launches on a GPU, captured as a CUDA graph."""

    def __init__(self, launches: list[Launch]) -> None:
        self._gpu = gpu = cuda.device(launches[0].device)
        used = [array for launch in launches for _, array in launch.bound.arrays]
        self._borrowed = [array.owner for array in used if array.library == "foreign"]
        self._followed = list({a.library: a.owner for a in used if a.library in ("torch", "cupy")}.values())
        """An array of each library that has a current stream."""
        self._uses_legacy = not used or any(array.library not in ("torch", "cupy") for array in used)
        self._own = list({id(array.owner): array.owner for array in used if array.library == "rutile"}.values())
        self._handle = overlap.make_graph(gpu, [typing.cast(cuda.GpuLaunch, launch.run) for launch in launches])
        gpu.release_with(self, "cuGraphExecDestroy", self._handle)

    def run(self) -> None:
        streams = [arrays.read(array).stream for array in self._followed]
        if self._uses_legacy:
            streams.append(LEGACY_STREAM)
        streams += [arrays.producer_stream(owner.producer) for owner in self._borrowed]
        if self._gpu.copies.has_begun:
            for array in self._own:
                array._use()
        with self._gpu.in_order(list(dict.fromkeys(streams)), self._borrowed) as stream:
            if self._gpu.is_capturing(stream):
                raise LaunchError("a recording cannot run while a graph is captured; call the function itself there")
            call("cuGraphLaunch", self._handle, stream)
