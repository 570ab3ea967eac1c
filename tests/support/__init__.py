"""What the tests share."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

import rutile
from rutile.bundle import archive, cache
from rutile.cli.main import app
from rutile.compiler.rustc import toolchain
from rutile.loading.cached import Source
from rutile.loading.verdicts import judge
from rutile.runtime import cuda, vulkan
from rutile.runtime.device.bound import outline

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
BASIC = TESTS / "support/kernels/basic.rs"
NO_RUST = {"RUTILE_RUSTC": "/nowhere/rustc", "RUTILE_PREBUILD": ""}


@functools.cache
def on_gpu():
    """Says whether arrays go to a CUDA GPU by default."""
    return rutile.zeros(1).device.startswith("cuda")


@functools.cache
def on_vulkan():
    """Says whether arrays go to a Vulkan device, which they do only if `RUTILE_DEVICE` says so."""
    return rutile.zeros(1).device.startswith("vulkan")


def flushes_subnormals():
    """Says whether the default device is one of Vulkan's that may take a subnormal `f32` or `f64` for zero."""
    return on_vulkan() and not {"denormals32", "denormals64"} <= vulkan.device(0).adapter.target.features


@functools.cache
def reaches_registry():
    """Says whether Cargo can fetch a crate."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lib.rs").touch()
        manifest = '[package]\nname = "probe"\n[lib]\npath = "lib.rs"\n[dependencies]\nlibc = "0.2"\n'
        Path(folder, "Cargo.toml").write_text(manifest)
        fetch = [toolchain.require().cargo(), "fetch", "--config", "net.retry=0"]
        return subprocess.run(fetch, cwd=folder, capture_output=True).returncode == 0


def _lacks_hopper():
    return on_gpu() and cuda.device(0).capability != 90


needs_hopper = pytest.mark.skipif(_lacks_hopper(), reason="the GPU is not a Hopper")


@contextlib.contextmanager
def skipping_what_only_hopper_fits():
    """Skips a test whose own tiles are refused for want of shared memory, if the GPU is not a Hopper."""
    try:
        yield
    except rutile.CompileError as error:
        if _lacks_hopper() and re.search(r"shared memory, and a block on sm_(?!90)", str(error)):
            pytest.skip("the tiles do not fit this GPU")
        raise


def dev(values, dtype=None):
    """Copies values to the device at hand."""
    return rutile.to_device(np.asarray(values, dtype))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def line_of(text, part):
    """Returns the number of the one line of a text or a file that contains `part`."""
    text = text.read_text() if isinstance(text, Path) else text
    (number,) = [number for number, line in enumerate(text.split("\n"), 1) if part in line]
    return number


@contextlib.contextmanager
def panics(match=None):
    """Expects a kernel to panic. A CPU launch raises at once, and a GPU launch at the next wait."""
    with pytest.raises(rutile.KernelPanic, match=match) as caught:
        yield caught
        rutile.synchronize()


def native(program):
    """Compiles a Rust program for the host, and returns what it prints.

    The output is kept in the cache, for machines without Rust.
    """
    saved = cache.writable("native") / cache.digest(program)
    if not saved.exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "main.rs").write_text(program)
            flags = ["--edition=2024", "-Copt-level=1", "-Cdebug-assertions=off", "--cfg=native", "--cap-lints=allow"]
            subprocess.run([toolchain.require().rustc, *flags, "main.rs"], cwd=folder, check=True)
            archive.write_atomically(saved, subprocess.run([f"{folder}/main"], capture_output=True, check=True).stdout)
    return saved.read_text()


def verdicts(source):
    """Returns the verdict on each kernel of a source, which is compiled once however many are refused."""
    return {verdict.kernel: verdict for verdict in judge(Source(None, source.encode()))[0]}


def start_python(*arguments, cwd=None, **variables):
    """Starts a Python that imports this checkout, with some more environment variables."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """Waits for a process, and returns its status and its output."""
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(code, **variables):
    """Runs Python code in a new process."""
    return finish(start_python("-c", textwrap.dedent(code), **variables))


def command(*arguments, **variables):
    """Runs a `rutile` command in a new process."""
    return finish(start_python("-m", "rutile", *arguments, **variables))


def in_process(*arguments):
    """Runs a `rutile` command in this process, which is quicker. Its errors are raised."""
    return app([str(each) for each in arguments], standalone_mode=False)


class Strided:
    """A copy of a NumPy view on the device, with its strides and its offset. `host()` reads it back."""

    def __init__(self, view):
        base = view if view.base is None else view.base
        self._whole, self._view = dev(base), view
        self._offset = view.ctypes.data - base.ctypes.data
        if self._whole.device == "cpu":
            self.array = self._over(np.from_dlpack(self._whole))
        elif self._whole.device.startswith("vulkan"):
            place = self._whole._address + self._offset
            self.array = self._whole._view(outline(place, view.shape, view.strides, view.itemsize))
        else:
            data = (self._whole._address + self._offset, False)
            self.__cuda_array_interface__ = {**view.__array_interface__, "data": data, "strides": view.strides}
            self.array = self

    def _over(self, whole):
        return np.ndarray(self._view.shape, self._view.dtype, whole, self._offset, self._view.strides)

    def whole(self):
        return self._whole.numpy()

    def host(self):
        return self._over(self.whole())


_on_any_gpu = on_gpu() or (on_vulkan() and vulkan.device(0).adapter.is_gpu)
heavy = pytest.mark.skipif(not (_on_any_gpu or os.environ.get("RUTILE_TEST_HEAVY")), reason="it compiles many kernels")
"""Marks a test that runs only on a GPU, through CUDA or Vulkan, or with `RUTILE_TEST_HEAVY=1`."""
