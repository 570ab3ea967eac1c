"""Rutile: GPU kernels in real Rust, launched from Python.

kernels = rutile.load("kernels.rs")
kernels.axpy(2.0, x, y)

Only the names in `__all__` are public. Importing the package starts neither CUDA nor a compiler.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from rutile.errors import CheckError, CompileError, Error, KernelPanic, LaunchError, RaceError, SetupError
from rutile.version import __version__

if TYPE_CHECKING:
    from rutile.frameworks.pytorch import torch_op
    from rutile.frameworks.xla import jax_op
    from rutile.loading import compile, load
    from rutile.patching import patch_model
    from rutile.runtime.arguments.device_array import pinned, to_device, zeros
    from rutile.runtime.arguments.devices import synchronize
    from rutile.runtime.arguments.segments import segments
    from rutile.runtime.arguments.tensors import partition
    from rutile.runtime.arguments.tma import tma_descriptor
    from rutile.runtime.launch.recording import record
    from rutile.runtime.tuning.autotuner import autotune

__all__ = [
    "CheckError",
    "CompileError",
    "Error",
    "KernelPanic",
    "LaunchError",
    "RaceError",
    "SetupError",
    "__version__",
    "autotune",
    "compile",
    "jax_op",
    "load",
    "partition",
    "patch_model",
    "pinned",
    "record",
    "segments",
    "synchronize",
    "tma_descriptor",
    "to_device",
    "torch_op",
    "zeros",
]

# The compiler's child process imports this package too, and must not pay for NumPy.
_HOMES = {
    "autotune": "runtime.tuning",
    "compile": "loading",
    "jax_op": "frameworks.xla",
    "load": "loading",
    "partition": "runtime.arguments.tensors",
    "patch_model": "patching",
    "pinned": "runtime.arguments.device_array",
    "record": "runtime.launch.recording",
    "segments": "runtime.arguments.segments",
    "synchronize": "runtime.arguments.devices",
    "tma_descriptor": "runtime.arguments.tma",
    "to_device": "runtime.arguments.device_array",
    "torch_op": "frameworks.pytorch",
    "zeros": "runtime.arguments.device_array",
}


def load_ipython_extension(shell: object) -> None:
    """`%load_ext rutile` calls this, to add the cell magic `%%rutile`."""
    from rutile.frameworks import notebook

    notebook.register(shell)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rutile' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"rutile.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
