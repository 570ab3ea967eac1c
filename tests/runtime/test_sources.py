"""Files with modules, files as people save them, and Cargo crates."""

import math
import os
import re

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.bundle import cache
from tests.support import dev, floats, panics

pytestmark = pytest.mark.needs_rust

FILL = "#[kernel]\npub fn fill(out: &mut [u32]) {\n    out[thread::index_1d()] = VALUE;\n}\n"
IMPORTS = "use cuda_device::{kernel, thread};\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def filled(kernels):
    out = rutile.zeros(1, "u4")
    kernels.fill(out)
    return out.numpy()[0]


def manifest(name, dependencies=""):
    return f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\n{dependencies}\n'


def test_a_file_with_its_modules(tmp_path):
    files = {
        "main.rs": (
            '//! Docs.\n#![no_std]\n#![forbid(unsafe_code)]\nmod inner;\nconst BASE: u32 = include!("base.txt");'
        ),
        "inner/mod.rs": f"mod deeper;\nuse deeper::VALUE;\n{FILL}",
        "inner/deeper.rs": "pub const VALUE: u32 = crate::BASE + 2;",
        "base.txt": "40",
    }
    write(tmp_path, files)
    kernels = rutile.load(tmp_path / "main.rs")
    assert filled(kernels) == 42
    with panics() as caught:
        kernels.fill[1, 2](rutile.zeros(1, "u4"))
    assert (caught.value.file, caught.value.line) == ("inner/mod.rs", 5)


def test_text_that_includes_a_file_is_cached(tmp_path, monkeypatch):
    write(tmp_path, {"value.rs": "const VALUE: u32 = 5;"})
    source = f'include!("{tmp_path}/value.rs");\n{FILL}'
    assert filled(rutile.compile(source)) == 5
    with monkeypatch.context() as patch:
        patch.setattr("rutile.compiler.driver.client.run", None)
        assert filled(rutile.compile(source)) == 5
    write(tmp_path, {"value.rs": "const VALUE: u32 = 6;"})
    assert filled(rutile.compile(source)) == 6


def test_the_users_own_names_shadow_the_common_ones():
    source = "mod warp { pub const N: u32 = 3; } struct Rng; use cuda_device::*; const VALUE: u32 = warp::N;"
    assert filled(rutile.compile(source + FILL)) == 3


@pytest.mark.parametrize("name", ["my kernels/déjà vu.rs", "-odd.name.rs", "@at.rs", "没有后缀"])
def test_a_bom_crlf_and_odd_paths(tmp_path, monkeypatch, name):
    write(tmp_path, {name: f"\ufeffconst VALUE: u32 = 7;\n{FILL}".replace("\n", "\r\n")})
    monkeypatch.chdir(tmp_path)
    kernels = rutile.load(name)
    monkeypatch.chdir("/")
    assert filled(kernels) == 7
    with panics() as caught:
        kernels.fill[1, 2](rutile.zeros(1, "u4"))
    assert (caught.value.file, caught.value.line) == (os.path.basename(name), 4)


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(rutile.SetupError, match=r"cannot read .*missing\.rs: No such file"):
        rutile.load(tmp_path / "missing.rs")
    with pytest.raises(rutile.SetupError, match=r"cannot read .*Cargo\.toml"):
        rutile.load(tmp_path)
    (tmp_path / "wide.rs").write_bytes(FILL.encode("utf-16"))
    with pytest.raises(rutile.CompileError, match="valid UTF-8"):
        rutile.load(tmp_path / "wide.rs")


def test_a_crate_with_a_path_dependency_and_a_build_script(tmp_path):
    script = (
        'fn main() { println!("cargo::rerun-if-changed=n.txt"); println!("cargo::rustc-env=N={}", '
        'std::fs::read_to_string("n.txt").unwrap()); }'
    )
    files = {
        "the crate/Cargo.toml": manifest("my-kernels", 'helper = { path = "../helper" }'),
        "the crate/build.rs": script,
        "the crate/n.txt": "xx",
        "the crate/src/lib.rs": IMPORTS + FILL.replace("VALUE", 'helper::value() + env!("N").len() as u32'),
        "helper/Cargo.toml": manifest("helper"),
        "helper/src/lib.rs": "static TABLE: [u32; 1] = [10]; #[inline(never)] pub fn value() -> u32 { TABLE[0] }",
    }
    write(tmp_path, files)
    assert filled(rutile.load(tmp_path / "the crate")) == 12
    write(tmp_path, {"helper/src/lib.rs": "pub fn value() -> u32 { 20 }"})
    assert filled(rutile.load(tmp_path / "the crate")) == 22
    write(tmp_path, {"the crate/n.txt": "xxx"})
    assert filled(rutile.load(tmp_path / "the crate" / "Cargo.toml")) == 23
    write(tmp_path, {"helper/src/lib.rs": "pub fn value() -> u32 { true }"})
    with pytest.raises(rutile.CompileError, match=r"(?s)mismatched types.*helper/src/lib\.rs:1"):
        rutile.load(tmp_path / "the crate")


def test_changes_that_cargo_or_the_cache_could_miss(tmp_path):
    value = "pub const fn value() -> u32 {{ {} + 100 * cfg!(scripted) as u32 }}"
    files = {
        "main/Cargo.toml": manifest("changing", 'helper = { path = "../helper" }'),
        "main/src/lib.rs": IMPORTS + FILL.replace("VALUE", "helper::value() + 10 * cfg!(scripted) as u32"),
        "helper/Cargo.toml": manifest("helper"),
        "helper/src/lib.rs": value.format(1),
        "older.rs": value.format(2),
    }
    write(tmp_path, files)
    assert filled(rutile.load(tmp_path / "main")) == 1
    os.utime(tmp_path / "older.rs", (1e9, 1e9))
    os.replace(tmp_path / "older.rs", tmp_path / "helper/src/lib.rs")
    assert filled(rutile.load(tmp_path / "main")) == 2
    for package, expected in (("main", 12), ("helper", 112)):
        write(tmp_path, {f"{package}/build.rs": 'fn main() { println!("cargo::rustc-cfg=scripted") }'})
        assert filled(rutile.load(tmp_path / "main")) == expected


def test_a_workspace_member_that_names_our_crate(tmp_path):
    files = {
        "Cargo.toml": '[workspace]\nmembers = ["gpu"]\nresolver = "2"',
        "gpu/Cargo.toml": manifest("gpu", f'rutile-device = {{ path = "{cache.PACKAGE}/crates/device" }}'),
        "gpu/src/lib.rs": IMPORTS + FILL.replace("fill(", "fill<const VALUE: u32>("),
    }
    write(tmp_path, files)
    out = rutile.zeros(1, "u4")
    rutile.load(tmp_path / "gpu").fill.specialize(VALUE=5)(out)
    assert out.numpy()[0] == 5
    with pytest.raises(rutile.CompileError, match="is a workspace; load one of its crates"):
        rutile.load(tmp_path)


REGISTRY = """
use half::{bf16, f16};
use num_complex::Complex;

#[kernel]
pub fn run(z: &[Complex<f32>], h: &[f16], out: &mut [Complex<f32>], narrow: &mut [bf16], real: &mut [[f32; 3]]) {
    let i = thread::index_1d();
    out[i] = (z[i] * z[i].conj() + z[i]).exp();
    narrow[i] = bf16::from_f32((h[i] * h[i]).to_f32());
    real[i] = [libm::erff(z[i].re), libm::frexpf(z[i].im).0, f16::from_f64(libm::sqrt(z[i].re.abs().into())).to_f32()];
}
"""


@pytest.mark.needs_registry
def test_a_crate_with_registry_dependencies(tmp_path):
    dependencies = 'half = "2"\nlibm = "0.2"\nnum-complex = "0.4"\n'
    dependencies += 'rutile-device = { version = "0.1", registry = "rutile" }'
    write(tmp_path, {"Cargo.toml": manifest("registry", dependencies), "src/lib.rs": IMPORTS + REGISTRY})

    z, h = floats(200).view("c8") / 2, floats(100, seed=1).astype("f2")
    out, narrow, real = rutile.zeros(100, "c8"), rutile.zeros(100, "bfloat16"), rutile.zeros((100, 3))
    kernel = rutile.load(tmp_path).run
    kernel(dev(z), dev(h), out, narrow, real)
    np.testing.assert_allclose(out.numpy(), np.exp(z * z.conj() + z), rtol=1e-5)
    np.testing.assert_array_equal(narrow.numpy(), (h * h).astype(ml_dtypes.bfloat16))
    expected = [list(map(math.erf, z.real)), np.frexp(z.imag)[0], np.sqrt(np.abs(z.real).astype("f8")).astype("f2")]
    np.testing.assert_allclose(real.numpy().T, expected, rtol=1e-6)
    assert re.search(r"mul(\.rn)?\.f16|cvt\.rn\.f16\.f32", kernel.ptx())
