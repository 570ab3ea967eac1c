"""Starts the system's Vulkan loader, calls its functions, and turns their results into errors."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from rutile.errors import SetupError
from rutile.runtime.vulkan import structures as vk

VERSION_1_2, VERSION_1_3, VERSION_1_4 = (1 << 22 | minor << 12 for minor in (2, 3, 4))
COMPUTE_STAGE = 0x20
TIMEOUT, DEVICE_LOST, INCOMPATIBLE_DRIVER = 2, -4, -9
OUT_OF_MEMORY = (-1, -2, -10)
FORKED = (
    'Vulkan was started before this process was forked, and cannot be used in it; start workers with the "spawn" method'
)
Direct = Callable[..., Any]
_LIBRARY = "libvulkan.so.1"
_RESULTS = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "the driver could not set it up",
    DEVICE_LOST: "the device is lost",
    -5: "memory could not be mapped",
    -6: "a layer that the environment asks for is not installed",
    -7: "an extension is missing",
    -8: "a feature is missing",
    INCOMPATIBLE_DRIVER: "no Vulkan driver is installed",
    -10: "the driver has too many objects",
    -13: "the driver does not say why",
}


class VulkanError(SetupError):
    """A call of the driver that failed, with its `VkResult`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def error(doing: str, status: int) -> VulkanError:
    """Makes the error for a result, saying what was being done."""
    message = f"{doing} failed: {_RESULTS.get(status, 'an unknown error')} (VkResult {status})"
    if status == DEVICE_LOST:
        message += (
            ". Either a kernel faulted through `unsafe` code, or it ran for longer than the driver allows, which may "
            "be a few seconds. This process cannot use the device again"
        )
    return VulkanError(message, status)


class Functions:
    """The functions of an instance or of a device.

    Every argument of those that we use is an integer or a pointer, so each is passed as 64 bits.
    """

    def __init__(self, handle: int | None, finder: int) -> None:
        """Takes the address of `vkGetInstanceProcAddr` or of `vkGetDeviceProcAddr`."""
        self.handle = handle
        self._find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(finder)
        self._known: dict[str, Any] = {}

    def address(self, name: str) -> int:
        if not (address := self._find(self.handle, name.encode())):
            raise SetupError(f"the Vulkan driver lacks {name}; update it")
        return int(address)

    def run(self, name: str, *arguments: Any) -> int:
        """Calls a function and gives its result unchecked, which means nothing if the function returns none."""
        if name not in self._known:
            kinds = [ctypes.c_void_p] * len(arguments)
            self._known[name] = ctypes.CFUNCTYPE(ctypes.c_uint64, *kinds)(self.address(name))
        return int(self._known[name](*map(vk.address_of, arguments)))

    def call(self, name: str, *arguments: Any) -> int:
        """Calls a function that returns a `VkResult`, and raises if that is an error."""
        if (status := ctypes.c_int32(self.run(name, *arguments)).value) < 0:
            raise error(name, status)
        return status

    def create(self, kind: str, description: Any) -> int:
        """Calls a device's `vkCreate<kind>`, and gives the handle."""
        self.call(f"vkCreate{kind}", self.handle, description, None, handle := ctypes.c_uint64())
        return handle.value

    def destroy(self, kind: str, handle: int) -> None:
        self.run(f"vkDestroy{kind}", self.handle, handle, None)

    def direct(self, name: str, has_result: bool = False) -> Direct:
        """Gives a function that does not convert its arguments, for the calls of every launch.

        One without a result only records a command, and so need not release the GIL.
        """
        function = (ctypes.CFUNCTYPE(ctypes.c_int32) if has_result else ctypes.PYFUNCTYPE(None))(self.address(name))
        function.argtypes = None  # type: ignore[assignment]
        return function


def enumerated(call: Callable[..., int], name: str, kind: Any, *arguments: Any) -> list[Any]:
    """Calls a function that lists things: once for their number, and once for them."""
    call(name, *arguments, count := ctypes.c_uint32(), None)
    items = vk.array(kind, [kind() for _ in range(count.value)])
    call(name, *arguments, count, items)
    return list(items[: count.value])


@functools.cache
def _start() -> tuple[Functions | None, str, int]:
    """Makes the instance. Gives its functions or why there is none, and the process that asked."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None, f"there is no Vulkan loader ({_LIBRARY})", 0
    finder = ctypes.cast(library.vkGetInstanceProcAddr, ctypes.c_void_p).value or 0
    application = vk.ApplicationInfo(pEngineName=b"Rutile", apiVersion=VERSION_1_4)
    description, handle = vk.InstanceCreateInfo(pApplicationInfo=application), ctypes.c_void_p()
    try:
        Functions(None, finder).call("vkCreateInstance", description, None, handle)
    except VulkanError as problem:
        return None, _RESULTS[INCOMPATIBLE_DRIVER] if problem.status == INCOMPATIBLE_DRIVER else str(problem), 0
    return Functions(handle.value, finder), "", os.getpid()


def instance() -> Functions | None:
    """Gives the functions of this process's instance, or None if Vulkan does not start."""
    functions, _, process = _start()
    if functions and process != os.getpid():
        raise SetupError(FORKED)
    return functions


def why_no_instance() -> str:
    return _start()[1]
