"""Builds for aarch64, and runs the program under qemu. `.ci/environments aarch64` installs what that needs."""

import os
import shutil
from pathlib import Path

import pytest

from rutile.compiler.rustc import toolchain
from tests.hosts.test_cargo import cargo_rutile, run, succeeds, target
from tests.support import ROOT, TESTS

pytestmark = [pytest.mark.needs_rust, pytest.mark.needs_registry]

ARM = "aarch64-unknown-linux-gnu"
MANIFEST = f"""[package]
name = "cross"
edition = "2024"

[package.metadata.rutile]
targets = ["sm_87", "{ARM}"]

[dependencies]
rutile-core = {{ path = "{ROOT}/src/rutile/crates/core" }}
rutile-device = {{ path = "{ROOT}/src/rutile/crates/device" }}
rutile-tile = {{ path = "{ROOT}/src/rutile/crates/tile" }}

[workspace]
"""


def test_a_program_for_aarch64_has_that_targets_layouts(tmp_path):
    has_library = Path(toolchain.require().sysroot, "lib/rustlib", ARM).exists()
    if not (has_library and shutil.which("qemu-aarch64")) and not os.environ.get("RUTILE_TEST_AARCH64"):
        pytest.skip("it needs qemu, and Rust's standard library for aarch64")
    (tmp_path / "src").mkdir()
    (tmp_path / "Cargo.toml").write_text(MANIFEST)
    shutil.copy(TESTS / "hosts/kernels/cross.rs", tmp_path / "src/main.rs")

    def emulated(*words, **variables):
        program = target() / ARM / "debug/cross"
        return run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, *words, RUTILE_DEVICE="cpu", **variables)

    succeeds(cargo_rutile("build", "--target", ARM, "--arch=sm_87", "--check", cwd=tmp_path))
    assert ".target sm_87" in (tmp_path / "cross.ptx").read_text()
    assert "aarch64 agrees, and its letter is 200" in succeeds(emulated())
    assert "race" in emulated("race", RUTILE_CHECK="1")[2].partition("kernel `kernels::race`")[2]

    # Its last build has only the prebuilt kernels.
    succeeds(cargo_rutile("prebuild", "--profile=dev", "--check", cwd=tmp_path))
    assert "\taarch64\t" in (tmp_path / "rutile-prebuilt/index").read_text()
    assert "aarch64 agrees" in succeeds(emulated(RUTILE_CHECK="1"))
