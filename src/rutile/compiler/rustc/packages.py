"""Our own Cargo packages. Every run of the rustc wrapper reads this list, so the module imports little."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Literal, NamedTuple

CRATES = Path(__file__).parents[2] / "crates"


class Package(NamedTuple):
    folder: str
    crate: str
    """The name that Rust code knows it by."""
    role: Literal["kernel", "host", "library", "internal"]
    """Whether a user's kernels import it, or their host code, or neither. A library has kernels of its own."""


PACKAGES = {
    "rutile-device": Package("device", "cuda_device", "kernel"),
    "rutile-intrinsics": Package("intrinsics", "cuda_intrinsics", "kernel"),
    "rutile-tile": Package("tile", "cutile", "kernel"),
    "rutile-core": Package("core", "cuda_core", "host"),
    "rutile-host": Package("host", "cuda_host", "host"),
    "rutile-async": Package("async", "cuda_async", "host"),
    "rutile-primitives": Package("primitives", "cuda_primitives", "library"),
    "rutile-macros": Package("macros", "cuda_macros", "internal"),
    "rutile-prelude": Package("prelude", "rutile_prelude", "internal"),
    "rutile-routines": Package("routines", "rutile_routines", "internal"),
    "rutile-cpu": Package("cpu", "rutile_cpu", "internal"),
}
KERNEL_CRATES = tuple(package.crate for package in PACKAGES.values() if package.role == "kernel")
HOST_CRATES = tuple(package.crate for package in PACKAGES.values() if package.role == "host")


def patch_flag(name: str) -> str:
    """Gives the flag that has Cargo take one of our packages, which are in no registry, from this installation."""
    path = json.dumps(str(CRATES / PACKAGES[name].folder), ensure_ascii=False)
    return f"--config=patch.crates-io.{name}.path={path}"
