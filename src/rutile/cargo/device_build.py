"""Compiles crates a second time, for the device.

A device build has its crate's `-C metadata`, so its types are the host's types. Only two kinds of crate need one: those
whose code a kernel reaches, and those that depend on such a crate. For all others, such as tokio, the host's build
serves.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Collection
from pathlib import Path

from rutile.bundle import cache
from rutile.cargo.units import Unit
from rutile.compiler.rustc import arguments, invoke
from rutile.compiler.rustc.crate import Crate
from rutile.compiler.rustc.packages import HOST_CRATES, KERNEL_CRATES
from rutile.errors import CompileError

_DROPPED_FLAGS = ("--emit", "--out-dir", "--error-format", "--json", "--color", "--diagnostic-width", "--cap-lints")
_KEPT_CODEGEN = ("metadata", "target-cpu", "target-feature")


class DeviceBuild:
    """The device's view of one crate's dependencies."""

    def __init__(self, root: Unit, reached: Collection[str]) -> None:
        self.root = root
        seeds = [unit for unit in root.below.values() if unit.name in reached]
        if root.is_check:  # A check's libraries have no code, and the statics of this one need some of theirs.
            seeds += [unit for unit in root.below.values() if unit.name == "cuda_core"]
        stems = {stem for unit in seeds for stem in (unit.stem, *unit.below)}
        stems |= {unit.stem for unit in root.below.values() if unit.name == "cuda_device"}
        self.units = {stem: unit for stem, unit in root.below.items() if stem in stems or stems & unit.below.keys()}

    def crate(self) -> Crate:
        """Builds the dependencies that are out of date, and gives the root's command."""
        for unit in self.units.values():
            self._build(unit)
        needed = (unit for unit in self.units.values() if unit.name not in HOST_CRATES)
        bitcode = [self._folder(unit) / f"{unit.name}.bc" for unit in needed]
        environment = {name: value for name, value in os.environ.items() if name != "CARGO_MAKEFLAGS"}
        if self.root.is_check:  # A library has no `main`, so nothing but its kernels is compiled.
            command = [*self._command(self.root, ("--crate-type",)), "--crate-type=rlib"]
        else:
            command = self._command(self.root, ())
        return Crate(command, Path(self.root.folder), environment, bitcode, overrides=_overrides(self.root))

    def _below(self, unit: Unit) -> list[Unit]:
        return [each for stem, each in unit.below.items() if stem in self.units]

    def _folder(self, unit: Unit) -> Path:
        return unit.file(cache.digest(sorted(each.stem for each in self._below(unit)))[:16])

    def _command(self, unit: Unit, dropped: tuple[str, ...]) -> list[str]:
        command = [unit.rustc, "--cap-lints=allow"]
        for flag, value in unit.options:
            name = value.partition("=")[0]
            if flag == "--extern" and (dependency := unit.dependencies.get(name)) and dependency.stem in self.units:
                value = f"{name}={self._folder(dependency) / f'lib{dependency.name}.rlib'}"
            # A device build has no `.rmeta` file, so its metadata must be in its library.
            if arguments.is_host_only(flag, value) or (flag, name) == ("-Z", "embed-metadata"):
                continue
            if flag not in (*_DROPPED_FLAGS, *dropped) and (flag != "-C" or name in _KEPT_CODEGEN):
                command.append(arguments.spell(flag, value))
        command += [f"-Ldependency={self._folder(each)}" for each in self._below(unit)]
        # By these prefixes the compiler tells the user's lines from those of libraries. The last match wins.
        shown = {os.environ.get("CARGO_HOME") or str(Path.home() / ".cargo"): "/cargo"}
        if unit.name in (*KERNEL_CRATES, *HOST_CRATES):
            shown[os.path.normpath(Path(unit.value("")).parent / "../..")] = "/rutile"
            shown[str(unit.package_folder.parent)] = "/rutile"
        elif not os.path.isabs(unit.value("")):
            shown[unit.folder] = "."
        return command + [f"--remap-path-prefix={real}={prefix}" for real, prefix in shown.items()]

    def _build(self, unit: Unit) -> None:
        folder = self._folder(unit)
        folder.mkdir(exist_ok=True)
        stamp = cache.digest(unit.stamp, [each.stamp for each in unit.below.values()], cache.fingerprint("cargo"))
        with (folder / "stamp").open("a+") as record:
            with contextlib.suppress(OSError):  # Cargo builds several crates at once, and they share these.
                fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            if record.read() == stamp:
                return
            record.truncate(0)
            output = ["--crate-type=rlib", "--emit=link", "-Clinker-plugin-lto", f"--out-dir={folder}", "--color=never"]
            command = [*self._command(unit, ("--crate-type",)), *invoke.DEVICE_FLAGS, *_overrides(unit), *output]
            if diagnostics := invoke.failure(invoke.start(command, Path(unit.folder), unit.environment())):
                raise CompileError(f"error: `{unit.package}` does not compile for the device:\n{diagnostics}")
            record.write(stamp)


def _overrides(unit: Unit) -> list[str]:
    """Gives the flags that follow the device flags."""
    flags = ["-Zinline-mir=no"]  # So that the functions of other crates are still there to be recognised.
    if unit.name in KERNEL_CRATES:
        return flags
    # `cfg(debug_assertions)` can change a type, so it must be the host's. The checks that it brings need not be.
    asserts = arguments.has_debug_assertions(unit.options)
    flags += [f"-Cdebug-assertions={'on' if asserts else 'off'}", "-Coverflow-checks=off", "-Zub-checks=no"]
    if not unit.is_check:  # Or each crate would compile again all the host code that it calls. A check compiles none.
        flags.append("-Zcross-crate-inline-threshold=100")
    if unit.is_test:
        flags.append("-Zpanic-abort-tests")
    return flags
