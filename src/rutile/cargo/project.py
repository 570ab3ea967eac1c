"""A project's own copy of our crates, which lets plain Cargo and editors find them wherever it is cloned."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from rutile.bundle import cache
from rutile.compiler.rustc.packages import CRATES, PACKAGES
from rutile.errors import SetupError

COPY = Path(".rutile", "crates")
CONFIG = Path(".cargo", "rutile-rustc")
"""The script that Cargo's configuration names as its wrapper."""
PREBUILT = "rutile-prebuilt"
"""The folder in which a package carries its kernels."""
VERIFYING = "verifying"
"""The value of RUTILE_STAGE with which the wrapper leaves each crate to its prebuilt kernels, as plain Cargo would."""
_STAMP = "fingerprint"


def copy_crates(project: Path) -> None:
    """Copies our crates into a project, over an older copy.

    Cargo refuses two packages at different paths with one name and version. So the copy's version has the project's
    name as its build metadata, as in `0.1.0+hello`, and two projects can meet in one build.
    """
    copy = project / COPY
    if copy.exists() and not (copy / _STAMP).exists():
        raise SetupError(f"{copy} is not a copy that Rutile made, so it is left as it is; move it away")
    manifest = copy / "Cargo.toml"
    earlier = re.search(r'(?m)^version = ".*\+(.+)"', manifest.read_text()) if manifest.exists() else None
    name = earlier[1] if earlier else re.sub("[^A-Za-z0-9]", "-", project.resolve().name)
    copy_plain_crates(copy)
    manifest.write_text(re.sub(r'(?m)^(version = ".*)"', rf'\1+{name}"', manifest.read_text()))


def copy_plain_crates(copy: Path) -> None:
    """Copies our crates as they are. The files get today's time, since that is what Cargo goes by."""
    shutil.rmtree(copy, ignore_errors=True)
    ignored = shutil.ignore_patterns("target", "Cargo.lock", "__pycache__")
    shutil.copytree(CRATES, copy, ignore=ignored, copy_function=shutil.copyfile)
    for package in PACKAGES.values():  # With these, the copy can stand in for a registry.
        (copy / package.folder / ".cargo-checksum.json").write_text('{"files":{}}\n')
    (copy / _STAMP).write_text(cache.fingerprint("crates") + "\n")


def is_current(crates: Path) -> bool:
    """Tells whether a copy of our crates is of this version.

    Crates that are not a copy of ours, such as a checkout's, are taken on trust.
    """
    stamp = crates / _STAMP
    return not stamp.exists() or stamp.read_text().strip() == cache.fingerprint("crates")


def require_current(crates: Path) -> None:
    if not is_current(crates):
        raise SetupError(f"the crates in {crates} come from another version of Rutile; run `cargo rutile update`")
