"""`rutile-rustc`, which Cargo runs in place of rustc. It adds the device's half to a build, and then runs rustc.

Most crates have no kernels, so this module imports little.
"""

from __future__ import annotations

import os
import subprocess
import sys

from rutile.cargo import cross, diagnostics
from rutile.cargo.units import DoesNotCompile, Unit
from rutile.compiler.rustc import cudarc
from rutile.compiler.rustc.packages import PACKAGES
from rutile.errors import CompileError, Error
from rutile.version import __version__

OPTIONS = (
    *("RUTILE_ARCH", "RUTILE_CHECK", "RUTILE_DEBUG", "RUTILE_FAST_MATH", "RUTILE_LISTING", "RUTILE_NO_FMAD"),
    *("RUTILE_UNCHECKED_INDEXING", "RUTILE_INSPECTION", "RUTILE_STAGE"),
)
"""The variables that a crate with kernels is built again for."""


def main() -> None:
    command = sys.argv[1:]
    if not command:
        sys.exit("rutile-rustc is for Cargo to run, as its `build.rustc-wrapper`; see `cargo rutile --help`")
    if command == ["--on-demand"]:
        from rutile.cargo import on_demand

        sys.exit(on_demand.main())
    if command[-1] == "-vV":
        # Cargo keeps apart the builds of compilers that answer differently, so no crate will lack its record.
        status = subprocess.call(command)
        print(f"rutile: {__version__}")
        sys.exit(status)
    # A second wrapper, such as clippy's, stands before rustc.
    start = 1 if len(command) > 1 and os.path.basename(command[1]) == "rustc" else 0
    unit = Unit.parse(command[start], command[start + 1 :])
    if flags := cudarc.extra_flags(unit.options) + cross.extra_flags(unit):
        command += flags
        unit = Unit.parse(command[start], command[start + 1 :])
    if unit.is_of_program and (unit.package not in PACKAGES or PACKAGES[unit.package].role == "library"):
        if not unit.is_check and any(each.name == "cuda_device" for each in unit.below.values()):
            sys.exit(_build(unit, command))
        # Cargo caps the lints of a package that the user cannot edit. A test has the kernels of its crate again.
        is_edited = unit.package not in PACKAGES and not unit.values("--cap-lints") and not unit.is_test
        if unit.is_check and is_edited and unit.our_crates and not _keeps_to_prebuilt(unit):
            sys.exit(_check(unit, command))
    if unit.is_of_program:
        unit.save()
    os.execvp(command[0], command)


def _build(unit: Unit, command: list[str]) -> int:
    from rutile.cargo import embedding

    sys.setrecursionlimit(100_000)
    for suffix in ("program", "ptx"):
        unit.file(suffix).unlink(missing_ok=True)
    is_prebuilt = _keeps_to_prebuilt(unit)
    os.environ["RUTILE_EMBEDS"] = "0" if is_prebuilt else "1"  # The macros read it.
    try:
        flags = [] if is_prebuilt else embedding.prepare(unit)
    except Error as error:
        # rustc's own errors come first, since they are the likelier cause and Cargo can show them best.
        if isinstance(error, DoesNotCompile) and (status := subprocess.call(command, close_fds=False)):
            return status
        diagnostics.report(unit, str(error) if isinstance(error, CompileError) else f"error: {error}")
        return 1
    unit.save()
    if status := subprocess.call([*command, *flags], close_fds=False):
        return status
    _add_inputs(unit)
    return 0


def _check(unit: Unit, command: list[str]) -> int:
    """Checks a crate's kernels while rustc checks the crate. Its errors come first, and make ours needless."""
    sys.setrecursionlimit(100_000)
    if earlier := unit.earlier():
        unit.reached = earlier.reached
    unit.save()  # Cargo starts the crates above this one as soon as rustc has written its metadata.
    with subprocess.Popen(command, close_fds=False) as host:
        from rutile.cargo import checking

        found = checking.diagnostics(unit)
    unit.save()
    if host.returncode:
        return host.returncode
    for text in found:
        diagnostics.report(unit, text)
    _add_inputs(unit)
    return int(any(not text.startswith("warning") for text in found))


def _keeps_to_prebuilt(unit: Unit) -> bool:
    """Tells whether a crate is built as under plain Cargo, with no kernels but those that its package carries."""
    from rutile import settings
    from rutile.cargo import project

    if settings.stage() == project.VERIFYING:
        return True
    is_prebuilt = (unit.package_folder / project.PREBUILT).is_dir()
    if not all(project.is_current(each.package_folder.parent) for each in unit.our_crates):
        return is_prebuilt and not unit.is_primary  # Or else the user is told to update the copy.
    if any(each.variables.get("CARGO_PKG_VERSION", "").partition("+")[0] != __version__ for each in unit.our_crates):
        return True
    # `cargo package` tries the package in a copy, and should meet what the package's users will.
    is_packaging = unit.is_primary and unit.package_folder.parent.name == "package"
    is_packaging &= (unit.package_folder / "Cargo.toml.orig").exists()
    if is_packaging and not is_prebuilt and unit.our_crates:
        diagnostics.report(unit, "warning: its users will need Rutile, unless you first run `cargo rutile prebuild`")
    return is_packaging and is_prebuilt


def _add_inputs(unit: Unit) -> None:
    """Extends rustc's list of what the crate is built again for. Of its rules, Cargo reads the first."""
    path = unit.out / f"{unit.stem}.d"
    rule, _, rest = os.fsdecode(path.read_bytes()).partition("\n")
    # An upgrade of Rutile writes this very file.
    files = [os.path.join(unit.folder, name) for name in (*unit.device_files, __file__)]
    rule += "".join(" " + name.replace(" ", "\\ ") for name in files if os.path.exists(name))
    for name in (*OPTIONS, *unit.device_variables):
        value = f"={os.environ[name]}" if name in os.environ else ""
        rest += f"# env-dep:{name}" + value.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r") + "\n"
    path.write_bytes(os.fsencode(f"{rule}\n{rest}"))


if __name__ == "__main__":
    main()
