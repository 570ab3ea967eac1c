"""Chooses the linker for another processor, so that a cross build needs no configuration."""

from __future__ import annotations

import os
import shutil

from rutile.cargo.units import Unit
from rutile.errors import SetupError


def _usual_linker(unit: Unit) -> str:
    """Names the distribution's C compiler for a unit's target, or nothing if that is this machine's."""
    processor, _, rest = unit.value("--target").partition("-")
    return f"{processor}-linux-gnu-gcc" if rest.endswith("-linux-gnu") and processor != os.uname().machine else ""


def extra_flags(unit: Unit) -> list[str]:
    """Gives what to add to a run of rustc for which Cargo names no linker."""
    found = not unit.codegen("linker") and (usual := _usual_linker(unit)) and shutil.which(usual)
    return [f"-Clinker={found}"] if found else []


def linker(unit: Unit) -> str:
    """Gives the linker of a unit that has those flags, or nothing if it is for this machine."""
    if (usual := _usual_linker(unit)) and not unit.codegen("linker"):
        target = unit.value("--target")
        raise SetupError(
            f"a build for {target} needs a linker: install {usual}, or name one as `target.{target}.linker` in "
            "Cargo's configuration"
        )
    return (usual and unit.codegen("linker")) or ""
