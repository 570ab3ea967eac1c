"""A crate is compiled as Cargo would compile it, whatever Cargo's settings and layout."""

import os
import subprocess
import sys

import pytest

import rutile
from rutile.compiler.driver import client
from rutile.compiler.rustc import arguments, cudarc, toolchain

pytestmark = pytest.mark.needs_rust

MANIFEST = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2024"\n'
KERNEL = """use cuda_device::prelude::*;
#[kernel] pub fn fill(out: &mut [u32]) { out[thread::index_1d()] = helper::value() + 100 * cfg!(one) as u32; }
"""
HELPER = "pub fn value() -> u32 {{ {} + 10 * cfg!(one) as u32 + 20 * cfg!(two) as u32 }}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def crate(tmp_path, empty_cache, monkeypatch):
    for name in [name for name in os.environ if name.endswith("RUSTFLAGS")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CARGO_HOME", str(tmp_path / "home"))
    files = {
        "main/Cargo.toml": MANIFEST.format("main") + '[dependencies]\nhelper = { path = "../helper" }',
        "main/src/lib.rs": KERNEL,
        "helper/Cargo.toml": MANIFEST.format("helper"),
        "helper/src/lib.rs": HELPER.format(1),
    }
    write(tmp_path, files)
    return tmp_path / "main"


def value(crate, **options):
    out = rutile.zeros(1, "u4")
    rutile.load(crate, **options).fill(out)
    return out.numpy()[0]


def test_rustflags_count_from_wherever_cargo_takes_them(crate, monkeypatch):
    """Each step takes precedence over those before it, as Cargo's reference lists them."""
    write(crate.parent, {"home/config.toml": 'build.rustflags = ["--cfg", "one", "-C", "target-cpu=native", "-g"]'})
    assert value(crate) == 111
    write(crate.parent, {".cargo/config.toml": 'include = ["more.toml"]', ".cargo/more.toml": ""})
    write(crate.parent, {".cargo/more.toml": "target.'cfg(unix)'.rustflags = '--cfg two -Cinstrument-coverage'"})
    assert value(crate) == 21
    monkeypatch.setenv("RUSTFLAGS", "--cfg=one --cfg=two -Dwarnings")
    assert value(crate) == 131
    monkeypatch.setenv("CARGO_ENCODED_RUSTFLAGS", "")
    assert value(crate) == 1


def test_features_reach_a_crate_and_its_dependencies(crate):
    with (crate / "Cargo.toml").open("a") as manifest:
        manifest.write('\n[features]\ndefault = ["usual"]\nusual = []\nmore = ["helper/more"]')
    helper = {"Cargo.toml": MANIFEST.format("helper") + "[features]\nmore = []"}
    write(crate.parent / "helper", helper | {"src/lib.rs": HELPER.format('1 + cfg!(feature = "more") as u32')})
    write(crate, {"src/lib.rs": KERNEL.replace("cfg!(one)", 'cfg!(feature = "usual")')})
    assert [value(crate), value(crate, features=["more"]), value(crate)] == [101, 102, 101]
    with pytest.raises(rutile.CompileError, match="mroe"):
        value(crate, features="mroe")
    with pytest.raises(rutile.SetupError, match="for a Cargo library's folder"):
        value(crate / "src/lib.rs", features="more")


def test_cargos_new_layout_and_separate_metadata(crate, monkeypatch):
    settings = {"RUSTC_BOOTSTRAP": "1", "CARGO_BUILD_BUILD_DIR": str(crate.parent / "elsewhere")}
    settings |= {"CARGO_UNSTABLE_BUILD_DIR_NEW_LAYOUT": "true", "CARGO_UNSTABLE_NO_EMBED_METADATA": "true"}
    for name, setting in settings.items():
        monkeypatch.setenv(name, setting)
    write(crate, {"build.rs": 'fn main() { println!("cargo::rustc-cfg=one") }'})
    for number in (1, 2):
        write(crate.parent, {"helper/src/lib.rs": HELPER.format(number)})
        os.utime(crate.parent / "helper/src/lib.rs", (1e9, 1e9))
        assert value(crate) == 100 + number


def test_damaged_outputs_of_cargo_are_built_again(crate, empty_cache):
    assert value(crate) == 1
    damaged = [*empty_cache.glob("cargo/**/*helper-*.*"), *empty_cache.glob("toolchains/*")]
    assert len(damaged) > 2
    for path in (*damaged, *empty_cache.glob("bundles/*")):
        path.write_bytes(bytes(path.stat().st_size))
    assert value(crate) == 1


@pytest.mark.parametrize(
    ("release", "chosen", "expected"),
    [
        ("12.7", [], "12060"),
        ("14.1", [], "13000"),
        ("10.2", [], "13000"),
        ("unreadable", [], "13000"),
        ("14.1", ["--cfg", 'feature="cuda-12060"'], None),
    ],
)
def test_cudarc_is_given_a_version_that_it_knows(release, chosen, expected, tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CARGO_PKG_NAME", "cudarc")
    monkeypatch.delenv("CUDARC_CUDA_VERSION", raising=False)
    known = 'cfg(feature, values("cublas", "cuda-12060", "cuda-12080", "cuda-13000"))'
    options = list(arguments.parse(["--crate-name", "build_script_build", "--check-cfg", known, *chosen]))
    assert cudarc.extra_flags(options) == ([f'--cfg=feature="cuda-{expected}"'] if expected else [])


def test_cargo_rutile_keeps_every_source_of_flags(tmp_path):
    """The program needs only the device's crate. Its build also meets the new layout, and a Python that prints."""
    device = os.path.join(os.path.dirname(rutile.__file__), "crates", "device")
    kernel = "out[thread::index_1d()] = 7000 + 100 * cfg!(one) as u32 + 20 * cfg!(two) as u32;"
    files = {
        "Cargo.toml": MANIFEST.format("flagged") + f'[dependencies]\nrutile-device = {{ path = "{device}" }}',
        "src/lib.rs": f"use cuda_device::prelude::*; #[kernel] pub fn fill(out: &mut [u32]) {{ {kernel} }}",
        ".cargo/config.toml": 'build.rustflags = ["--cfg=one", "--codegen", "target-cpu=native"]',
        ".cargo/cuda-oxide.toml": 'extra-rustflags = ["--cfg two"]',
        "site/sitecustomize.py": "print('Hello', flush=True)",
    }
    write(tmp_path, files)
    environment = {name: text for name, text in os.environ.items() if not name.endswith("RUSTFLAGS")}
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), client.python_path()]),
        "RUTILE_RUSTC": toolchain.require().rustc,
        "RUSTC_BOOTSTRAP": "1",
        "CARGO_UNSTABLE_BUILD_DIR_NEW_LAYOUT": "true",
        "CARGO_UNSTABLE_NO_EMBED_METADATA": "true",
        "CARGO_PROFILE_DEV_DEBUG": "0",
    }
    command = [sys.executable, "-m", "rutile.cli.cargo", "rutile", "inspect", "--arch=sm_75"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert ", 7120;" in done.stdout, done.stdout + done.stderr
