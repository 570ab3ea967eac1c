"""Compiles and launches kernels in CUDA C++."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rutile.runtime.cuda.driver import call
from rutile_benchmarks.machine import require_gpu, require_nvcc

_SCALARS = {int: ctypes.c_int, float: ctypes.c_float}


def load(source: Path) -> Callable[[str], Any]:
    """Compiles a file for the current GPU, and returns a function that finds a kernel of it by name."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "peer.cubin")
        arch = f"-arch=sm_{require_gpu().capability}"
        subprocess.run([require_nvcc(), "-O3", arch, "-cubin", source, "-o", cubin], check=True)
        module = call("cuModuleLoadData", cubin.read_bytes())
    return lambda name: call("cuModuleGetFunction", module, name.encode())


def launch(kernel: Any, grid: Sequence[int], block: Sequence[int], values: Sequence[Any]) -> Callable[[], object]:
    """Returns a launch whose arguments are arrays on the GPU, and numbers that become `int` or `float`."""
    kinds = tuple(_SCALARS.get(type(value), ctypes.c_void_p) for value in values)
    arguments = tuple(value if type(value) in _SCALARS else value._address for value in values), kinds
    shape = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3]
    return lambda: call("cuLaunchKernel", kernel, *shape, 0, 0, arguments, 0)
