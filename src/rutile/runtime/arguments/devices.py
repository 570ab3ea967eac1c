"""Which device a launch or an allocation goes to. A device is a number, as `naming.py` gives it."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
from collections.abc import Sequence

from rutile import settings
from rutile.errors import LaunchError, SetupError
from rutile.runtime import cuda
from rutile.runtime.cuda import driver
from rutile.runtime.device import naming
from rutile.runtime.device.interface import Device
from rutile.runtime.device.naming import ANY_GPU, ANY_VULKAN, CPU, is_vulkan, name
from rutile.runtime.device.notices import warn

__all__ = [
    "CPU",
    "choose",
    "default",
    "get",
    "is_vulkan",
    "name",
    "own_pin",
    "parse",
    "synchronize",
    "warn",
    "warn_of_idle_gpu",
]


def get(number: int) -> Device:
    """Gives the device that has a number, and starts it if need be."""
    if is_vulkan(number):
        from rutile.runtime import vulkan

        return vulkan.device(naming.vulkan_ordinal(number))
    if number != CPU:
        return cuda.device(number)
    from rutile.runtime import cpu

    return cpu.device()


def parse(device: object, check: bool | None = None) -> int | None:
    """Gives the device that the program or else the environment pins launches to, if any. The checker pins the CPU."""
    if check and device is not None and parse(device) != CPU:
        raise SetupError(f"the checker runs on the CPU device, so check=True cannot go with device={str(device)!r}")
    if device is None and (settings.check() if check is None else check):
        return CPU
    text = settings.device() if device is None else str(device)
    if text is None:
        return None
    if not (match := re.fullmatch(r"cpu|(cuda|vulkan)(?::(\d+))?", text)):
        raise SetupError(f'the device must be "cpu", "cuda" or "cuda:N", or "vulkan" or "vulkan:N", not {text!r}')
    if text == "cpu":
        return CPU
    if match[1] == "vulkan":
        return naming.vulkan(int(match[2])) if match[2] else ANY_VULKAN
    return int(match[2]) if match[2] else ANY_GPU


def own_pin(device: object, check: bool | None) -> int | None:
    """Gives the pin that a program itself asks for. The environment's is only checked, since each launch reads it."""
    pinned = parse(device, check)
    return pinned if device is not None or check else None


def default(pinned: int | None) -> int:
    """Chooses a device when no array decides.

    A GPU that is there but does not work is an error, never a reason to use the CPU. Vulkan is only by request.
    """
    if pinned == CPU:
        return CPU
    if pinned == ANY_VULKAN:
        return naming.vulkan(0)
    if pinned is None and not driver.device_count():
        return CPU
    return driver.current_device() if pinned in (None, ANY_GPU) else pinned or 0


def choose(kernel: str, pinned: int | None, places: Sequence[tuple[str, int]]) -> int:
    """Chooses a launch's device, and refuses arrays that are elsewhere.

    `places` has the device of each array, by parameter.
    """
    if not places:
        return default(pinned)
    first, device = places[0]
    for parameter, other in places:
        if other != device:
            raise LaunchError(
                f"kernel `{kernel}`: parameter `{first}` is on {name(device)}, but `{parameter}` is on {name(other)}"
            )
    if not naming.satisfies(device, pinned):
        default(pinned)
        raise LaunchError(
            f"kernel `{kernel}` is pinned to {name(pinned or 0)}, but parameter `{first}` is on {name(device)}; "
            "rutile.to_device copies an array"
        )
    return device


@functools.cache
def warn_of_idle_gpu() -> None:
    """Warns once that a kernel runs on the CPU though there is a GPU.

    It looks at the device files, since starting CUDA for this would be slow and would spoil a later fork.
    """
    if glob.glob("/dev/nvidia[0-9]*") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        warn(
            "this kernel runs on the CPU, because its arrays are there, though there is a GPU; use rutile.to_device, "
            'or pin device="cpu"'
        )


def synchronize() -> None:
    """Waits for the GPUs that have been used, shows what their kernels printed, and raises a pending `KernelPanic`."""
    vulkan = sys.modules.get("rutile.runtime.vulkan.gpu")
    for gpu in (*cuda.started(), *getattr(vulkan, "started", list)()):  # Another thread may be importing it.
        gpu.synchronize()
