"""Starts the CUDA driver, and turns its status codes into errors."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
from typing import Any

from rutile.errors import SetupError

_NO_DEVICE, _NOT_INITIALIZED = 100, 3
_FORKED = (
    'CUDA was started before this process was forked, and cannot be used in it; start workers with the "spawn" method'
)


class DriverError(SetupError):
    """A call of the driver that failed, with its `CUresult`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def api() -> Any:
    """Imports the driver's functions from cuda-bindings, which is slow."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function, raises if it fails, and gives the results that follow its status."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise error(name, status)
    return results[0] if len(results) == 1 else results


def call_direct(name: str, version: int, *arguments: Any) -> None:
    """Calls a driver function as it was in some version of CUDA, and raises if it fails."""
    if status := direct(name, version)(*arguments):
        raise error(name, status)


def error(doing: str, status: int) -> DriverError:
    """Makes the error for a status, saying what was being done."""
    code = api().CUresult(status)
    text = api().cuGetErrorString(code)[1] or b"unknown error"
    return DriverError(f"{doing} failed: {text.decode()} ({code.name})", int(status))


@functools.cache
def _start() -> tuple[int, str, int]:
    """Starts the driver. Gives the number of GPUs, why there is none, and the process that asked."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as problem:
        if glob.glob("/dev/nvidia[0-9]*") or "libcuda.so.1: cannot open" not in str(problem):
            raise SetupError(f'the NVIDIA driver cannot be loaded ({problem}); mend it, or pin device="cpu"') from None
        return 0, "there is no NVIDIA driver", 0
    try:
        call("cuInit", 0)
    except DriverError as problem:
        if problem.status == _NO_DEVICE:
            return 0, "the NVIDIA driver sees no GPU", 0
        cause = _FORKED if problem.status == _NOT_INITIALIZED else 'mend it, or pin device="cpu"'
        raise SetupError(f"the NVIDIA driver does not start: {problem}; {cause}") from None
    return call("cuDeviceGetCount"), "", os.getpid()


def device_count() -> int:
    """Counts the GPUs. It raises in a process that was forked after CUDA started."""
    count, _, process = _start()
    if count and process != os.getpid():
        raise SetupError(_FORKED)
    return count


def why_no_gpu() -> str:
    return _start()[1]


def require(number: int) -> None:
    """Raises unless a GPU exists and this process can use it."""
    if number >= (count := device_count()):
        raise SetupError(
            f"cuda:{number} is needed, but {why_no_gpu() or f'there are only {count} GPUs'}; `rutile doctor` says more"
        )


def current_device() -> int:
    """Gives the GPU that this thread has been using, or else the first."""
    require(0)
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


@functools.cache
def version() -> int:
    """Gives the newest CUDA that the driver supports, such as 12080 for 12.8."""
    return int(call("cuDriverGetVersion"))


def seconds_between(start: Any, end: Any) -> float:
    """Gives the time between two events. cuda-bindings 13 would call a newer function, which needs a driver of 12.8."""
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    call_direct("cuEventElapsedTime", 12000, ctypes.byref(milliseconds), *events)
    return milliseconds.value / 1e3


@functools.cache
def direct(name: str, version: int) -> Any:
    """Gives a driver function without cuda-bindings' conversion of arguments, which costs as much as a launch."""
    address, _ = call("cuGetProcAddress", name.encode(), version, 0)
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = None  # type: ignore[assignment]
    return function
