"""Loads code on any device: connects it to the mailbox, its statics and its constants, and unloads it when idle."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import Shape
from rutile.errors import LaunchError

Handle = TypeVar("Handle")

_MAX_IDLE = 64
"""The pieces of code that no source uses, and that stay loaded in case one is loaded again."""


@dataclass
class Loaded:
    """One variant of a kernel, loaded on one device."""

    kernel: Kernel
    code: Code
    function: int
    stack_bytes: int
    """The stack that recursion may use."""
    scheduler: Any = None
    """On the CPU device, the library that runs its threads."""
    shared_allowed: int = 0
    """The dynamic shared memory that the driver has been asked to allow."""
    capacity: dict[bool, int] = field(default_factory=dict)
    """The blocks that can run at once, alone and in pairs."""
    may_be_in_graph: bool = False
    """Whether a CUDA graph may hold it. Nothing says when a graph is destroyed, so such code is never unloaded."""
    best_threads: int = 0
    """The block with which most threads run at once, or 0 until that has been asked."""


class Statics(dict[tuple[int, str], int]):
    """The address of each mutable static of one loaded source, by device and name; and its constant memory."""

    def __init__(self) -> None:
        super().__init__()
        self.token = object()
        """Stands for this source, without keeping it alive."""
        self.constants: dict[str, bytes] = {}
        self.copies: list[tuple[str, Loader[Any], int]] = []
        """Each loaded kernel has its own copy of the constants that it reads: their paths, devices and addresses."""

    def set_constant(self, path: str, data: bytes) -> None:
        """Sets a constant in all code that is loaded, and in all that will be."""
        self.constants[path] = data
        for name, loader, address in list(self.copies):
            if name == path:
                loader.overwrite(address, data)

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def too_many_cooperative_blocks(loaded: Loaded, shape: Shape, most: int) -> LaunchError:
    """Makes the error for a cooperative launch whose blocks cannot all run at once."""
    return LaunchError(
        f"kernel `{loaded.kernel.name}` is cooperative, so all its blocks must run at once; "
        f"this device holds {most} of them at most, and the grid is {shape.grid}"
    )


@dataclass
class _Resident(Generic[Handle]):
    """Loaded code, with the sources that use it."""

    handle: Handle
    loaded: Loaded
    owner: Hashable
    """Stands for the one source whose statics or constants it holds. None if sources can share it."""
    users: weakref.WeakSet[Statics] = field(default_factory=weakref.WeakSet)


class Loader(abc.ABC, Generic[Handle]):
    """The part of a device that keeps its loaded code.

    Loading the same code again reuses it. The code of sources that were dropped makes way when more is loaded.
    """

    number: int
    max_shared_bytes: int

    def __init__(self) -> None:
        self._loaded: dict[Hashable, _Resident[Handle]] = {}
        self._has_grown = False

    def _load(
        self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, stack_bytes: int, scheduler: Any = None
    ) -> Loaded:
        """Finds code among what is loaded, or else opens it and fills in its variables."""
        owner = statics.token if code.statics or code.constants else None
        described = code.shader and repr((kernel, code))  # SPIR-V does not spell out a kernel's parameters.
        key = (blob, kernel.name, kernel.sites, owner, stack_bytes, scheduler, described)
        if key not in self._loaded:
            handle, function = self._open(kernel, code, blob)
            if scheduler and (services := self._address(scheduler, "rutile_cpu_services")):
                self._set(handle, "rutile_services", services.to_bytes(8, "little"))
            if code.shader or b"rutile_link" in blob:  # compute-sanitizer reports a search that fails.
                self._set(handle, "rutile_link", self._link(kernel, stack_bytes))
            for index, name in enumerate(code.statics):
                address = statics.setdefault((self.number, name), self._address(handle, f"rutile_static_{index}") or 0)
                self._set(handle, f"rutile_slot_{index}", address.to_bytes(8, "little"))
            for index, name in enumerate(code.constants):
                if copy := self._address(handle, f"rutile_constant_{index}"):
                    statics.copies.append((name, self, copy))
                    if name in statics.constants:
                        self._write(copy, statics.constants[name])
            self._loaded[key] = _Resident(handle, Loaded(kernel, code, function, stack_bytes, scheduler), owner)
            self._has_grown = True
        self._loaded[key].users.add(statics)
        return self._loaded[key].loaded

    def _unload_idle(self) -> None:
        """Unloads code that no source uses.

        A source's kernels point into each other's statics, so one of them in a graph keeps them all.
        """
        self._has_grown = False
        kept = {each.owner for each in self._loaded.values() if each.owner and each.loaded.may_be_in_graph}
        idle = [
            (key, each)
            for key, each in self._loaded.items()
            if not each.users and not each.loaded.may_be_in_graph and each.owner not in kept
        ]
        reusable = [key for key, each in idle if not each.owner]
        for key in [*(key for key, each in idle if each.owner), *reusable[:-_MAX_IDLE]]:
            self._close(self._loaded.pop(key).handle)

    def check_shared(self, loaded: Loaded, dynamic_bytes: int) -> None:
        """Refuses a launch that needs more shared memory than a block can have."""
        if loaded.code.shared_bytes + dynamic_bytes > self.max_shared_bytes:
            raise LaunchError(
                f"kernel `{loaded.kernel.name}` at {loaded.kernel.location} would use {loaded.code.shared_bytes} "
                f"bytes of static and {dynamic_bytes} of dynamic shared memory, and a block on this device has "
                f"{self.max_shared_bytes}"
            )

    def _set(self, handle: Handle, name: str, data: bytes) -> None:
        """Writes a variable of some code, unless the code has no use for it and so lacks it."""
        if address := self._address(handle, name):
            self._write(address, data)

    @abc.abstractmethod
    def overwrite(self, address: int, data: bytes) -> None:
        """Writes to the device's memory, after waiting for the launches that may read what is there."""

    @abc.abstractmethod
    def _open(self, kernel: Kernel, code: Code, blob: bytes) -> tuple[Handle, int]:
        """Loads a blob, and gives its module and the kernel's entry."""

    @abc.abstractmethod
    def _close(self, handle: Handle) -> None:
        """Unloads a module."""

    @abc.abstractmethod
    def _address(self, handle: Handle, name: str) -> int | None:
        """Finds a module's variable."""

    @abc.abstractmethod
    def _write(self, address: int, data: bytes) -> None:
        """Writes to memory that no launch is reading."""

    @abc.abstractmethod
    def _link(self, kernel: Kernel, stack_bytes: int) -> bytes:
        """Gives the value of `rutile_link`, which connects a kernel to the mailbox."""
