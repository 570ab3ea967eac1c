"""Every environment variable that Rutile reads. Each is read when it is needed, and an empty one counts as unset."""

from __future__ import annotations

import os
from pathlib import Path

from rutile.errors import SetupError

OPTIMISATION_ALIASES = {
    "canonicalize_loops": "straightening",
    "launch_checks": "settling",
    "vectorize": "widening",
    "loop_versioning": "hoisting",
    "narrow_indices": "narrowing",
    "batch_loads": "batching",
    "promote_arrays": "registers",
    "unroll_loops": "flattening",
    "merge_checks": "merging",
    "widen_copies": "copying",
    "reuse_loads": "reusing",
    "prefetch": "prefetching",
}
"""RUTILE_WITHOUT takes a pass's name or its short name. A compile's options hold the short one."""
OPTIMISATIONS = tuple(OPTIMISATION_ALIASES.values())
COMPILE_SECONDS, COMPILE_MEGABYTES = 300, 4096
"""The limits of a compile, unless they are set."""


def cache_folder() -> Path:
    """RUTILE_CACHE: where compiled kernels are kept."""
    try:
        if folder := os.environ.get("RUTILE_CACHE"):
            return Path(folder).expanduser().absolute()
        import platformdirs

        return platformdirs.user_cache_path("rutile")
    except RuntimeError:
        raise SetupError(
            f"the cache would be in {folder or '~/.cache'}, and there is no such home folder; set RUTILE_CACHE"
        ) from None


def cache_megabytes() -> int:
    """RUTILE_CACHE_MEGABYTES: the size that the cache keeps itself under."""
    return _count("RUTILE_CACHE_MEGABYTES", 4096)


def device() -> str | None:
    """RUTILE_DEVICE: pins the device wherever the program does not."""
    return os.environ.get("RUTILE_DEVICE") or None


def vulkan_target() -> str | None:
    """RUTILE_VULKAN_TARGET: a target, such as `vulkan`, whose code a Vulkan device runs in place of its own."""
    return os.environ.get("RUTILE_VULKAN_TARGET") or None


def check() -> bool:
    """RUTILE_CHECK: 1 runs kernels on the CPU device under the checker, wherever the program does not choose."""
    return _switch("RUTILE_CHECK")


def debug() -> bool:
    """RUTILE_DEBUG: 1 compiles kernels for a debugger."""
    return _switch("RUTILE_DEBUG")


def architectures() -> list[str]:
    """RUTILE_ARCH: the targets of a Cargo build."""
    return os.environ.get("RUTILE_ARCH", "").replace(",", " ").split()


def no_fmad() -> bool:
    """RUTILE_NO_FMAD: 1 keeps a Cargo build from fusing multiplies and adds."""
    return _switch("RUTILE_NO_FMAD")


def fast_math() -> bool:
    """RUTILE_FAST_MATH: 1 lets a Cargo build use approximate functions and reorder sums."""
    return _switch("RUTILE_FAST_MATH")


def unchecked_indexing() -> bool:
    """RUTILE_UNCHECKED_INDEXING: 1 drops the index checks of every SIMT kernel in a Cargo build."""
    return _switch("RUTILE_UNCHECKED_INDEXING")


def listing() -> bool:
    """RUTILE_LISTING: 1 has a Cargo build leave `NAME.ptx` in the package's folder."""
    return _switch("RUTILE_LISTING")


def verbose() -> bool:
    """RUTILE_VERBOSE: 1 has a Cargo build name each kernel that it compiles."""
    return _switch("RUTILE_VERBOSE")


def stage() -> str:
    """RUTILE_STAGE: `cargo rutile prebuild` sets it to the folder for their kernels or to `verifying`."""
    return os.environ.get("RUTILE_STAGE", "")


def check_megabytes() -> int:
    """RUTILE_CHECK_MEGABYTES: the most memory that the checker may take for one launch."""
    return _count("RUTILE_CHECK_MEGABYTES", 4096)


def rustc() -> str | None:
    """RUTILE_RUSTC: the Rust compiler to use."""
    return os.environ.get("RUTILE_RUSTC") or None


def prebuild() -> list[str]:
    """RUTILE_PREBUILD: targets to compile everything for, so that the cache can go to a machine without Rust."""
    return os.environ.get("RUTILE_PREBUILD", "").replace(",", " ").split()


def compile_seconds() -> int:
    """RUTILE_COMPILE_SECONDS: the longest that one compile may take."""
    return _count("RUTILE_COMPILE_SECONDS", COMPILE_SECONDS)


def compile_megabytes() -> int:
    """RUTILE_COMPILE_MEGABYTES: the most memory that one process of a compile may take."""
    return _count("RUTILE_COMPILE_MEGABYTES", COMPILE_MEGABYTES)


def cpu_threads() -> int:
    """RUTILE_CPU_THREADS: how many cores the CPU device uses."""
    return _count("RUTILE_CPU_THREADS", len(os.sched_getaffinity(0)))


def stack_bytes(default: int) -> int:
    """RUTILE_STACK_BYTES: the stack that recursion may use in each thread."""
    return _count("RUTILE_STACK_BYTES", default)


def emulate() -> str | None:
    """RUTILE_EMULATE: a GPU, such as sm_80, whose lowering of Tile kernels the CPU device runs in place of its own."""
    return os.environ.get("RUTILE_EMULATE") or None


def run_as() -> str | None:
    """RUTILE_RUN_AS: a GPU, such as sm_86, whose code and limits the GPU at hand takes in place of its own."""
    return os.environ.get("RUTILE_RUN_AS") or None


def without() -> tuple[str, ...]:
    """RUTILE_WITHOUT: optimisations of SIMT kernels to leave out, to see what they gain or whether one is at fault."""
    given = os.environ.get("RUTILE_WITHOUT", "").replace(",", " ").split()
    names = {OPTIMISATION_ALIASES.get(name, name) for name in given}
    if unknown := names - set(OPTIMISATIONS):
        known = ", ".join(f"{name} (or {short})" for name, short in OPTIMISATION_ALIASES.items())
        raise SetupError(f"RUTILE_WITHOUT names {min(unknown)!r}; the optimisations are {known}")
    return tuple(sorted(names))


def verify_ir() -> bool:
    """RUTILE_VERIFY_IR: checks the IR after every compiler stage."""
    return os.environ.get("RUTILE_VERIFY_IR", "") not in ("", "0")


def _switch(name: str) -> bool:
    if (text := os.environ.get(name) or "0") not in ("0", "1"):
        raise SetupError(f"{name} must be 0 or 1, not {text!r}")
    return text == "1"


def _count(name: str, default: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise SetupError(f"{name} must be a positive whole number, not {text!r}")
    return int(text)
