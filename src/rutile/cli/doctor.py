"""`rutile doctor`: checks the installation, and says what is missing."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import platform
import sys
from collections.abc import Callable

import rutile
from rutile import settings
from rutile.bundle import cache, targets
from rutile.compiler.rustc import toolchain
from rutile.compiler.targets.nvidia import assembler, libdevice
from rutile.errors import Error, SetupError
from rutile.loading import trust
from rutile.runtime import cuda
from rutile.runtime.cuda import driver
from rutile.runtime.vulkan import adapters

_KERNEL = "#[kernel] fn count(out: &mut [usize]) { let i = thread::index_1d(); out[i] = i.get(); }"


class _Absent(Exception):
    """Something optional is not there."""


def examine() -> bool:
    """Prints a line for each check, and says whether all that is needed works."""
    checks: dict[str, Callable[[], str]] = {
        "Rutile": lambda: f"{rutile.__version__}, on Python {platform.python_version()} at {sys.executable}",
        "Rust": _rust,
        "LLVM": lambda: str(toolchain.require().llvm()),
        "cargo": lambda: _optional(toolchain.require().cargo),
        "C linker": lambda: toolchain.require().c_linker(),
        "libdevice": lambda: str(libdevice.find()),
        "ptxas": lambda: _optional(lambda: assembler.require_tool("ptxas"), "only `rutile inspect` uses it; "),
        "cache": lambda: str(cache.writable("bundles").parent),
        "CPU device": lambda: f"{targets.cpu_targets()[0]}, {settings.cpu_threads()} threads; {_try_kernel('cpu')}",
        "GPU": _gpus,
        "Vulkan": _vulkan_devices,
        "arrays": _array_libraries,
        "settings": lambda: (
            ", ".join(f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("RUTILE_")) or "none"
        ),
    }
    problems: dict[str, str] = {}
    for name, check in checks.items():
        try:
            verdict, text = "ok", check()
        except _Absent as absence:
            verdict, text = "absent", str(absence)
        except Error as error:
            first = problems.setdefault(str(error), name)
            verdict, text = "PROBLEM", str(error) if first == name else f"see {first}"
        print(f"{name:<11} {verdict:<8} {text}")
    if "Rust" in problems.values():
        print("Without Rust, only built bundles and a prepared cache can run.")
    return not problems


def _optional(find: Callable[[], str], note: str = "") -> str:
    """Runs a check whose failure is no problem."""
    try:
        return find()
    except SetupError as error:
        raise _Absent(f"{note}{error}") from None


def _rust() -> str:
    """Describes the Rust in use, and why any that came before it was passed over."""
    problems: list[str] = []
    found = trust.trusted()
    for other in itertools.takewhile(lambda each: each != found, toolchain.usable(problems)):
        problems.append(f"{other.version} at {other.rustc} failed its trial: {other.outcome()}")
    return "; passed over: ".join([f"{found.version} at {found.rustc}", *problems])


def _try_kernel(device: str) -> str:
    if toolchain.locate() is None:
        return "no kernel was tried"
    out = rutile.zeros(100, "uint64", device)
    rutile.compile(_KERNEL, device=device).count(out)
    if out.numpy().tolist() != list(range(100)):
        raise SetupError(f"a test kernel gave a wrong result on {device}")
    return "a test kernel ran"


def _gpus() -> str:
    if not (count := driver.device_count()):
        raise _Absent(
            f"{driver.why_no_gpu()}, so kernels run on the CPU device; with an NVIDIA GPU, install its driver"
        )
    version = driver.call("cuDriverGetVersion")
    gpus = (
        f"cuda:{n} is {cuda.device(n).name}, sm_{cuda.device(n).capability}; {_try_kernel(f'cuda:{n}')}"
        for n in range(count)
    )
    return f"driver for CUDA {version // 1000}.{version % 1000 // 10}; " + "; ".join(gpus)


def _vulkan_devices() -> str:
    """Describes each Vulkan device, and offers a real GPU to those who have no CUDA one.

    A device that fails is a problem only if it was asked for, since a program must choose Vulkan to use it.
    """
    if not (found := adapters.adapters()):
        if _wants_vulkan():
            raise SetupError(f"RUTILE_DEVICE asks for Vulkan, but {adapters.why_no_device()}")
        raise _Absent(f"{adapters.why_no_device()}; a GPU of AMD or Intel needs its Vulkan driver")
    lines, working = [], []
    for ordinal, adapter in enumerate(found):
        name = f"vulkan:{ordinal}"
        if adapter.lacks:
            lines.append(f"{name} is {adapter.name}, which lacks {', '.join(adapter.lacks)}")
            continue
        try:
            outcome = _try_kernel(name)
            working.append((name, adapter))
        except Error as error:
            outcome = f"a test kernel failed: {error}"
        kind = "" if adapter.is_gpu else ", which is no GPU"
        lines.append(f"{name} is {adapter.name}{kind}; {adapter.driver}; target {adapter.target.name}; {outcome}")
    real = [name for name, adapter in working if adapter.is_gpu]
    if real and not _wants_vulkan() and not _has_cuda_gpu():
        lines.append(f'to run kernels on that GPU, set RUTILE_DEVICE=vulkan, or pass device="{real[0]}"')
    text = f"\n{'':21}".join(lines)
    if not working:
        raise SetupError(text) if _wants_vulkan() else _Absent(text)
    return text


def _wants_vulkan() -> bool:
    return targets.is_vulkan(settings.device() or "")


def _has_cuda_gpu() -> bool:
    try:
        return bool(driver.device_count())
    except SetupError:
        return False


def _array_libraries() -> str:
    wanted = ("numpy", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x")
    return ", ".join(sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in wanted}))
