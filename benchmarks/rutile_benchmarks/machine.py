"""Finds what a part of the benchmark needs on this machine, and raises `Unavailable` where it is missing."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rutile.bundle import cache
from rutile.compiler.rustc import toolchain
from rutile.compiler.targets.nvidia import assembler
from rutile.errors import SetupError
from rutile.runtime import cuda, vulkan
from rutile.runtime.cuda import driver
from rutile.tools.timing import current_gpu


class Unavailable(Exception):
    """This machine cannot run a part of the benchmark."""


def require_gpu() -> cuda.Gpu:
    if not driver.device_count():
        raise Unavailable(driver.why_no_gpu())
    return current_gpu()


def require_vulkan() -> vulkan.VulkanGpu:
    """Gives the first Vulkan device, if it is a real GPU."""
    try:
        gpu = vulkan.device(0)
    except SetupError as error:
        raise Unavailable(str(error)) from None
    if not gpu.adapter.is_gpu:
        raise Unavailable(f"the Vulkan device is {gpu.name}, which is no GPU")
    return gpu


def require_nvcc() -> str:
    if (nvcc := assembler.find_tool("nvcc")) is None:
        raise Unavailable("there is no nvcc")
    return nvcc


def require_rust() -> None:
    if toolchain.locate() is None:
        raise Unavailable("there is no Rust")


def require_torch() -> Any:
    """Returns the module `torch`, if it is installed and there is a GPU."""
    require_gpu()
    try:
        import torch
    except ImportError:
        raise Unavailable("there is no PyTorch") from None
    return torch


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Provides a folder for sources, and a cache that holds only what is built once for a toolchain."""
    require_rust()
    support, before = cache.writable("support"), dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "support").symlink_to(support)
        os.environ.update(RUTILE_CACHE=folder, RUTILE_PREBUILD="")
        try:
            yield Path(folder)
        finally:
            os.environ.clear()
            os.environ.update(before)
