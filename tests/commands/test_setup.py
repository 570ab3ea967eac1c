"""Installing, finding Rust and the driver, threads and forks."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import rutile
from rutile.compiler.rustc import toolchain
from rutile.runtime.arguments import devices
from rutile.runtime.cuda import driver
from tests.support import BASIC, ROOT, dev, finish, python, start_python

ADD = f"""
import numpy as np, rutile
kernels = rutile.load({str(BASIC)!r})
x, y = np.ones((2, 100_000), "f4")
"""


def test_importing_and_loading_do_not_start_cuda():
    program = "kernels.axpy.ptx(); kernels.axpy(1, x, y); print('libcuda' in open('/proc/self/maps').read())"
    done = python(ADD + program, RUTILE_DEVICE="")
    assert done.stdout == "False\n", done.stderr


def test_the_cpu_device_works_after_a_fork():
    program = "import os\nkernels.axpy(1, x, y)\nif os.fork():\n    os.wait()\nkernels.axpy(1, x, y)\nprint(y.sum())"
    assert python(ADD + program, RUTILE_DEVICE="").stdout == "300000.0\n" * 2


def test_threads_may_launch_at_once(basic):
    def work(seed):
        x, y = dev(np.full(5000, seed, "f4")), rutile.zeros(5000)
        for _ in range(200):
            basic.axpy(1.0, x, y)
        return set(y.numpy().tolist())

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{200 * seed} for seed in range(8)]


def test_a_bad_or_absent_device_is_an_error(basic):
    with pytest.raises(rutile.SetupError, match='"cpu", "cuda" or "cuda:N"'):
        rutile.load(BASIC, device="gpu")
    with pytest.raises(rutile.SetupError, match="cuda:99 is needed"):
        rutile.zeros(1, device="cuda:99")
    x, y = np.ones((2, 4), "f4")
    with pytest.raises(rutile.LaunchError if driver.device_count() else rutile.SetupError, match="cuda"):
        rutile.load(BASIC, device="cuda").axpy(1, x, y)
    assert y.tolist() == [1] * 4


def test_arrays_on_two_gpus_are_refused():
    assert devices.choose("k", None, [("x", 1), ("y", 1)]) == 1
    with pytest.raises(rutile.LaunchError, match="`x` is on cuda:0, but `y` is on cuda:1"):
        devices.choose("k", None, [("x", 0), ("y", 1)])


def test_a_broken_driver_never_falls_back_to_the_cpu(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"not a library" * 100)
    done = python("import rutile; rutile.zeros(1)", LD_LIBRARY_PATH=tmp_path, RUTILE_DEVICE="")
    assert "SetupError: the NVIDIA driver cannot be loaded" in done.stderr


@pytest.mark.needs_rust
def test_an_old_rust_is_named(tmp_path):
    rustc = tmp_path / "rustc"
    rustc.write_text(
        '#!/bin/sh\n[ "$1" = -vV ] && printf "rustc 1.80.0 (x)\\nhost: x86_64-unknown-linux-gnu\\n" || echo /nowhere\n'
    )
    rustc.chmod(0o755)
    done = python("import rutile; rutile.compile('// never cached')", RUTILE_RUSTC=rustc, RUTILE_CACHE=tmp_path)
    assert "is rustc 1.80.0 (x), and Rutile needs 1.95 or newer" in done.stderr


@pytest.mark.needs_rust
def test_a_machine_without_rust_gets_a_private_one(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    installer = tmp_path / "installer.sh"
    installer.write_text(
        f'echo "$@" > "{tmp_path}/asked"; '
        f'mkdir -p "$RUSTUP_HOME/toolchains"; ln -s "{toolchain.require().sysroot}" "$RUSTUP_HOME/toolchains/stable"'
    )
    path = os.pathsep.join(folder for folder in os.get_exec_path() if not shutil.which("rustc", path=folder))
    environment = {"PATH": path, "HOME": str(tmp_path), "RUSTUP_INIT_URL": installer.as_uri()}
    if not shutil.which("curl", path=path):
        pytest.skip("curl is missing, or stands beside rustc")
    for announces in (True, False):
        done = subprocess.run(
            [tmp_path / "scripts/with-rust", "sh", "-c", "command -v rustc"],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        assert done.stdout == f"{tmp_path}/.venv/rust/toolchains/stable/bin/rustc\n"
        assert ("Fetching a private stable toolchain" in done.stderr) == announces
    assert f"--default-toolchain {toolchain.TESTED} " in (tmp_path / "asked").read_text()


def test_cpu_kernels_run_where_python_lacks_memfd_create(monkeypatch):
    """conda builds its Pythons against a C library that is too old to have it."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    kernels = rutile.compile("#[kernel] fn fill(y: &mut [u8]) { y[thread::index_1d()] = 7; }", device="cpu")
    kernels.fill[1, 3](y := np.zeros(3, "u1"))
    assert y.tolist() == [7, 7, 7]


@pytest.mark.needs_rust
def test_the_demo_works_from_a_wheel(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site packages")
    variables = {"PYTHONPATH": tmp_path / "site packages", "RUTILE_CACHE": tmp_path / "my cache"}
    done = finish(start_python("-m", "rutile", "demo", cwd=tmp_path, **variables))
    assert (done.returncode, "site packages/rutile/demo" in done.stdout) == (0, True), done.stderr
    for needed in ("run.py", "kernels/simt.rs", "peers/baselines.cu"):
        assert (tmp_path / "site packages" / "rutile_benchmarks" / needed).is_file()
