"""What kernels cost a Cargo program: in a rebuild, and in a launch."""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rutile import settings
from rutile.bundle import cache
from rutile.cargo import project
from rutile.compiler.driver import client
from rutile.compiler.rustc import toolchain
from rutile.errors import Error
from rutile.tools.timing import wall_time
from rutile_benchmarks.kernels import KERNELS
from rutile_benchmarks.machine import require_gpu, require_rust
from rutile_benchmarks.measure import Row, interleaved

_MANIFEST = """[package]
name = "{}"
edition = "2024"

[dependencies]
rutile-core = {{ version = "0.1", registry = "rutile" }}
rutile-device = {{ version = "0.1", registry = "rutile" }}
{}
[workspace]
"""
_TILE = 'rutile-tile = { version = "0.1", registry = "rutile" }\n'


def _package(folder: Path, source: str, more_dependencies: str = "") -> Path:
    """Writes a Cargo package with one source file."""
    require_rust()
    (folder / "src").mkdir(parents=True)
    (folder / "Cargo.toml").write_text(_MANIFEST.format(folder.name, more_dependencies))
    (folder / "src" / "main.rs").write_text(source)
    return folder


def _target() -> Path:
    return cache.writable(f"cargo/{cache.digest('bench')}")


def _output(*command: str | Path, folder: Path | None = None) -> str:
    environment = {**os.environ, "PYTHONPATH": client.python_path(), "CARGO_TARGET_DIR": str(_target())}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"`{' '.join(map(str, command))}` failed:\n{done.stderr}")
    return done.stdout


def _build(folder: Path, *options: str) -> None:
    _output(sys.executable, "-P", "-m", "rutile.cli.cargo", "build", *options, folder=folder)


def rebuild() -> Iterator[Row]:
    """Times a build and a check after an edit to the kernel of `rutile new`.

    The baseline is the same program with a loop on the host in place of the kernel.
    """
    ours = (Path(project.__file__).with_name("templates") / "simt.rs").read_text()
    end = ours.index("fn main")
    loop = "fn axpy(a: f32, x: &[f32], y: &[f32]) -> Result<Vec<f32>, DriverError> {\n"
    loop += "    Ok((0..x.len()).map(|i| y[i] + a * x[i]).collect())\n}\n"
    theirs = "use std::io::Error as DriverError;\n" + loop + ours[end:].partition("#[test]")[0]
    numbers = itertools.count(int.from_bytes(os.urandom(2)) << 6)  # No earlier run's kernels are to be in the cache.
    with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
        with_kernels, without = _package(Path(folder, "kernels"), ours), _package(Path(folder, "plain"), theirs)
        (without / "Cargo.toml").write_text(_MANIFEST.format("plain", "").replace("rutile-", "# "))

        def edit(package: Path, source: str, *command: str) -> float:
            number = next(numbers)
            (package / "src" / "main.rs").write_text(source.replace("a * x[i]", f"a * x[i] + {number}.0"))
            seconds = wall_time(lambda: _output(*command, folder=package) if command else _build(package))
            if f"[{number + 12}.0," not in _output(_target() / "debug" / package.name):
                raise Error(f"the program `{package.name}` was not rebuilt")
            return seconds

        cargo = toolchain.require().cargo()
        times = interleaved(7, lambda: edit(with_kernels, ours), lambda: edit(without, theirs, cargo, "build"))
        yield Row("cargo rutile build, after an edit to a kernel", times[0], "no kernels", times[1], charted=True)

        def check(package: Path, source: str, *command: str) -> float:
            (package / "src" / "main.rs").write_text(source.replace("a * x[i]", f"a * x[i] + {next(numbers)}.0"))
            return wall_time(lambda: _output(*command, "check", folder=package))

        wrapped = (sys.executable, "-P", "-m", "rutile.cli.cargo")
        times = interleaved(7, lambda: check(with_kernels, ours, *wrapped), lambda: check(without, theirs, cargo))
        yield Row("cargo rutile check, after an edit to a kernel", times[0], "no kernels", times[1])


def launch() -> Iterator[Row]:
    """Times a launch of each track from Rust against a bare `cuLaunchKernel`."""
    source = (KERNELS / "launch_cost.rs").read_text()
    program = cache.writable("peers") / cache.digest(source, cache.fingerprint("bundle", "cargo", "compiler", "crates"))
    if not settings.prebuild():
        require_gpu()
    if not program.exists():  # It is kept, so that a prepared cache brings it to a machine with no Rust.
        with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
            _build(_package(Path(folder, "launches"), source, _TILE), "--release")
        shutil.copy(_target() / "release" / "launches", program)
    require_gpu()
    samples = [[float(word) for word in line.split()] for line in _output(program).splitlines()]
    ours, theirs, ours_tile, theirs_tile = map(statistics.median, zip(*samples, strict=True))
    yield Row("host time of a safe launch from Rust", ours, "cuLaunchKernel", theirs, charted=True)
    yield Row("host time of a Tile launch from Rust", ours_tile, "cuLaunchKernel", theirs_tile)
