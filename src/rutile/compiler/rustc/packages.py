"""Our own Cargo packages. Every run of the rustc wrapper reads this list, so the module imports little."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

CRATES = Path(__file__).parents[2] / "crates"


class Package(NamedTuple):
    folder: str
    crate: str
    """The name that Rust code knows it by."""
    role: Literal["kernel", "host", "library", "internal"]
    """Whether a user's kernels import it, or their host code, or neither. A library has kernels of its own."""

    @property
    def is_published(self) -> bool:
        """Whether a Cargo build can need it. The others are for Rutile's own compiler."""
        return self.role != "internal" or self.folder == "macros"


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

NO_REGISTRY = "file:///rutile/is-in-no-public-registry"
"""The index of the registry that manifests name for our packages. Nothing is there, so Cargo can never fetch a
stranger's package of the same name. `cargo rutile` and the projects of `rutile new` put our own in its place."""


def registry_flags(empty: Path) -> list[str]:
    """Gives the flags that define the registry `rutile`, as one whose packages are those in an empty folder."""
    settings = {
        "registries.rutile.index": NO_REGISTRY,
        "source.rutile.registry": NO_REGISTRY,
        "source.rutile.replace-with": "rutile-crates",
        "source.rutile-crates.directory": str(empty),
    }
    return [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def patch_flags(dependencies: Iterable[Mapping[str, Any]]) -> list[str]:
    """Gives the flags that have Cargo take our packages from this installation, for dependencies from `cargo metadata`.

    One that names a path, Git or a registry of the user's stays as it is.
    """
    flags = set()
    for each in dependencies:
        registry = {None: "crates-io", NO_REGISTRY: "rutile"}.get(each["registry"])
        if each["name"] in PACKAGES and registry and (each["source"] or "").startswith("registry+"):
            path = json.dumps(str(CRATES / PACKAGES[each["name"]].folder), ensure_ascii=False)
            flags.add(f"--config=patch.{registry}.{each['name']}.path={path}")
    return sorted(flags)
