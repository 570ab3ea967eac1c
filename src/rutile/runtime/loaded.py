"""What loading a kernel means on any device."""

from __future__ import annotations

import abc
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import Shape
from rutile.errors import LaunchError

Handle = TypeVar("Handle")


@dataclass
class Loaded:
    kernel: Kernel
    code: Code
    function: int
    stack_bytes: int
    """What recursion may use."""
    shared_allowed: int = 0
    capacity: dict[bool, int] = field(default_factory=dict)
    """The blocks that can run at once, alone and in pairs."""


class Statics(dict[tuple[int, str], int]):
    """The address of each mutable static of one loaded source, by device and name; and its constant memory."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[str, bytes] = {}
        self.copies: list[tuple[str, Loader[Any], int]] = []
        """Each loaded kernel has its own copy of the constants that it reads: their paths, devices and addresses."""

    def set_constant(self, path: str, data: bytes) -> None:
        self.constants[path] = data
        for name, loader, address in list(self.copies):
            if name == path:
                loader.overwrite(address, data)

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def crowded(loaded: Loaded, shape: Shape, most: int) -> LaunchError:
    return LaunchError(
        f"kernel `{loaded.kernel.name}` is cooperative, so all its blocks must run at once; "
        f"this device holds {most} of them at most, and the grid is {shape.grid}"
    )


class Loader(abc.ABC, Generic[Handle]):
    """Code is never unloaded, since a captured graph may outlive its module. Loading the same code again reuses it."""

    number: int
    max_shared_bytes: int

    def __init__(self) -> None:
        self._loaded: dict[Hashable, Loaded] = {}

    def _load(self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, stack_bytes: int) -> Loaded:
        key = (blob, kernel.name, kernel.sites, statics if code.statics or code.constants else None, stack_bytes)
        if key not in self._loaded:
            handle, function = self._open(kernel, blob)
            if b"rutile_link" in blob:  # compute-sanitizer reports any search for a variable that fails.
                self._set(handle, "rutile_link", self._link(kernel, stack_bytes))
            for index, name in enumerate(code.statics):
                address = statics.setdefault((self.number, name), self._address(handle, f"rutile_static_{index}") or 0)
                self._set(handle, f"rutile_slot_{index}", address.to_bytes(8, "little"))
            for index, name in enumerate(code.constants):
                if copy := self._address(handle, f"rutile_constant_{index}"):
                    statics.copies.append((name, self, copy))
                    if name in statics.constants:
                        self._write(copy, statics.constants[name])
            self._loaded[key] = Loaded(kernel, code, function, stack_bytes)
        return self._loaded[key]

    def check_shared(self, loaded: Loaded, dynamic_bytes: int) -> None:
        if loaded.code.shared_bytes + dynamic_bytes > self.max_shared_bytes:
            raise LaunchError(
                f"kernel `{loaded.kernel.name}` would use {loaded.code.shared_bytes} bytes of static and "
                f"{dynamic_bytes} of dynamic "
                f"shared memory, and a block on this device has {self.max_shared_bytes}"
            )

    def _set(self, handle: Handle, name: str, data: bytes) -> None:
        """Code that has no use for a variable lacks it."""
        if address := self._address(handle, name):
            self._write(address, data)

    @abc.abstractmethod
    def overwrite(self, address: int, data: bytes) -> None:
        """Waits for the launches that may read what is there."""

    @abc.abstractmethod
    def _open(self, kernel: Kernel, blob: bytes) -> tuple[Handle, int]:
        """Gives the module and its entry."""

    @abc.abstractmethod
    def _address(self, handle: Handle, name: str) -> int | None: ...

    @abc.abstractmethod
    def _write(self, address: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def _link(self, kernel: Kernel, stack_bytes: int) -> bytes: ...
