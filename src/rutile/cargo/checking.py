"""Finds the kernels that a build would refuse, for `cargo check` and so for editors. It makes no code."""

from __future__ import annotations

import os

from rutile.cargo import kernels, project
from rutile.cargo.units import DoesNotCompile, Unit
from rutile.compiler.rustc.support import Support
from rutile.errors import Error
from rutile.loading import trust


def diagnostics(unit: Unit) -> list[str]:
    """Gives an error for each refused kernel, or a warning if the kernels cannot be checked."""
    os.environ["RUTILE_RUSTC"] = unit.rustc
    try:
        for each in unit.our_crates:
            project.require_current(each.package_folder.parent)
        return list(kernels.refusals(unit, Support.of(trust.trusted(), unit.value("--target"))))
    except DoesNotCompile as error:
        return [str(error)]
    except Error as error:
        return [f"warning: the kernels of `{unit.package}` were not checked: {error}"]
