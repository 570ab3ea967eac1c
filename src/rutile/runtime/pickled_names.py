"""Keeps the names by which the pickles of Rutile 0.1 refer to classes and functions that now live elsewhere.

`pickle` imports a module and reads a name from it. Each old module is registered here as a stand-in, which imports the
new one only when a name is read.
"""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

_MOVED = {
    "arrays": {"Array": "device.bound:Array"},
    "device_array": {"to_device": "arguments.device_array:to_device", "zeros": "arguments.device_array:zeros"},
    "devices": {"synchronize": "arguments.devices:synchronize"},
    "driver": {"DriverError": "cuda.driver:DriverError"},
    "generics": {"GenericLauncher": "launch.generics:GenericLauncher"},
    "launcher": {"Home": "launch.state:ModuleState", "_restore": "launch.launcher:_restore"},
    "module": {"Module": "launch.module:Module"},
    "recording": {"Recording": "launch.recording:Recording", "record": "launch.recording:record"},
    "shapes": {"Request": "device.grids:Request"},
    "tensors": {"Partitioned": "arguments.tensors:Partitioned", "partition": "arguments.tensors:partition"},
    "tma": {"TmaDescriptor": "arguments.tma:TmaDescriptor", "tma_descriptor": "arguments.tma:tma_descriptor"},
}
"""For each old module of `rutile.runtime`, where each of its names is now."""


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        place = _MOVED[self.__name__.rpartition(".")[2]].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = place.partition(":")
        return getattr(importlib.import_module(f"rutile.runtime.{module}"), attribute)


def moved_to(module: str, names: Collection[str]) -> Callable[[str], Any]:
    """Makes the `__getattr__` of a module that still exists, but has lost some names to another."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return getattr(importlib.import_module(module), name)

    return find


def register() -> None:
    """Makes the old modules importable."""
    for module in _MOVED:
        sys.modules[f"rutile.runtime.{module}"] = _StandIn(f"rutile.runtime.{module}")
