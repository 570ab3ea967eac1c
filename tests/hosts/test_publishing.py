"""A crate of kernels goes into a registry, and its users need only Cargo."""

import os
import re
import shutil
from pathlib import Path

import pytest

from rutile.compiler.rustc import cargo_config, toolchain
from tests.hosts.test_cargo import cargo_rutile, run, succeeds
from tests.support import ROOT, TESTS, on_gpu

pytestmark = [pytest.mark.needs_rust, pytest.mark.needs_registry, pytest.mark.slow]

LIBRARY = (TESTS / "hosts/kernels/published.rs").read_text()
DEPENDENT = (TESTS / "hosts/kernels/dependent.rs").read_text()
SETTINGS = """
[features]
odd = []
extra = []

[package.metadata.rutile]
instances = ["scale<f32>", "double<f32, 4>"]
targets = ["sm_80"]
host-features = ["extra"]
"""
MANIFEST = """[package]
name = "dependent"
edition = "2024"
[workspace]
[dependencies]
published = { version = "0.1", registry = "team", features = ["odd", "extra"] }
"""


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def new_library(parent):
    succeeds(cargo_rutile("new", "published", cwd=parent))
    project = parent / "published"
    manifest = (project / "Cargo.toml").read_text()
    device = re.search(r"\[dependencies.rutile-device\].*?\n\n", manifest, re.DOTALL)[0]
    (project / "Cargo.toml").write_text(manifest + "\n" + device.replace("device", "tile") + SETTINGS)
    (project / "src/main.rs").unlink()
    (project / "src/lib.rs").write_text(LIBRARY)
    (project / "build.rs").write_text('fn main() { println!("cargo::rerun-if-changed=tables") }')
    (project / "tables").mkdir()
    (project / "tables/steps.txt").write_text("10")
    return project


def plain_cargo(folder):
    """Gives a way to run Cargo with a home of its own, and with no Python on the PATH."""
    rust = toolchain.require()
    for name in ("bin", "home"):
        (folder / name).mkdir()
    programs = [rust.cargo(), rust.rustc, Path(rust.rustc).with_name("rustdoc"), *map(shutil.which, ("cc", "ld", "as"))]
    for program in programs:
        (folder / "bin" / Path(program).name).symlink_to(program)
    if (settings := cargo_config.home() / "config.toml").exists():
        shutil.copy(settings, folder / "home")
    variables = {"PATH": str(folder / "bin"), "CARGO_HOME": str(folder / "home"), "PYTHONPATH": ""}
    variables["CARGO_REGISTRIES_TEAM_INDEX"] = (folder / "registry").as_uri()
    return lambda *words, cwd, **more: run("cargo", *words, cwd=cwd, RUSTC_WRAPPER="", **variables | more)


def test_a_published_crate_needs_only_cargo(tmp_path):
    project, dependent, cargo = new_library(tmp_path), tmp_path / "dependent", plain_cargo(tmp_path)
    library, main = project / "src/lib.rs", dependent / "src/main.rs"

    def rutile(*words):
        return cargo_rutile(*words, "--profile=dev", cwd=project)

    packages = ("published", "rutile-async", "rutile-core", "rutile-device", "rutile-host", "rutile-tile")
    said = succeeds(rutile("test", "--doc", *(f"--package={name}" for name in packages)))
    assert "src/lib.rs - counted (line" in said and len(re.findall(r"ok\. [1-9]\d* passed", said)) == len(packages)
    outer = tmp_path / "outer"
    (outer / "src").mkdir(parents=True)
    (outer / "Cargo.toml").write_text(re.sub("version = .*team.", 'path = "../published"', MANIFEST))
    (outer / "src/lib.rs").write_text("pub fn go() { _ = published::scaled(2i32, &[1]) }")
    errors = cargo_rutile("prebuild", "--profile=dev", cwd=outer)[2]
    assert "`kernels::scale<i32>` cannot be prebuilt: it is a kernel of `published`, which does not carry it" in errors
    succeeds(rutile("publish", "--to", "../registry"))
    assert "that were not prebuilt" in cargo_rutile("prebuild", "--profile=dev", cwd=outer)[2]
    assert "raise the version" in rutile("publish", "--to", "../registry")[2]

    main.parent.mkdir(parents=True)
    (dependent / "Cargo.toml").write_text(MANIFEST)
    main.write_text(DEPENDENT)
    status, output, errors = cargo("run", cwd=dependent)
    assert status == 0 and "warning" not in errors, errors
    *results, refusal = output.splitlines()
    assert results == ["Ok([2, 22, 42])", "Ok([0.5, 1.5])", "Ok([2.0, 5.0])"]
    assert "lack `tiles::double<f32, 8>`" in refusal and "cargo rutile prebuild" in refusal

    # Vendored packages are resolved by their own manifests, not by the index.
    (tmp_path / "vendored.toml").write_text(cargo("vendor", str(tmp_path / "vendor"), cwd=dependent)[1])
    assert "rutile-macros" in succeeds(cargo("tree", "--frozen", "--config=../vendored.toml", cwd=dependent))

    # `i32` has the layout of the two that were prebuilt.
    main.write_text(DEPENDENT.replace("0.5f32, &[1.0, 3.0]", "2i32, &[1, 3]"))
    errors = cargo("build", cwd=dependent)[2]
    assert "`scale` of `published 0.1.0` is launched with generic arguments that were not prebuilt" in errors
    assert "`scale<f32>`" in errors and "`scale<u32>`" in errors
    main.write_text(DEPENDENT.replace("1.0f32", "1.0f64"))
    assert "were not prebuilt. The package has `double<f32, 4>`" in cargo("build", cwd=dependent)[2]

    # The project goes on to a later release of Rutile's crates, and one program has both.
    replace(library, "STEP: u32 = 10", "STEP: u32 = 7")
    later = tmp_path / "later"
    shutil.copytree(project, later)
    for manifest in (later / "Cargo.toml", *later.glob(".rutile/crates/**/Cargo.toml")):
        manifest.write_text(re.sub(r'(version = "=?)0\.1\b', r"\g<1>0.2", manifest.read_text()))
    (dependent / "Cargo.toml").write_text(MANIFEST + 'later = { package = "published", path = "../later" }\n')
    main.write_text('fn main() { println!("{:?} {:?}", published::counted(2), later::counted(2)) }')
    assert "are stale, since src/lib.rs has changed" in cargo("build", cwd=dependent)[2]
    succeeds(rutile("prebuild"))
    (later / "rutile-prebuilt").rename(tmp_path / "stale")
    errors = cargo("build", cwd=dependent)[2]
    assert "the kernel `count` of `published 0.2.0` has not been compiled" in errors
    shutil.copytree(project / "rutile-prebuilt", later / "rutile-prebuilt")
    (later / "src/lib.rs").write_text(library.read_text(), newline="\r\n")
    assert "Ok([2, 22]) Ok([0, 14])" in succeeds(cargo("run", cwd=dependent))
    (later / "tables/steps.txt").write_text("7")
    assert "are stale, since tables/steps.txt has changed" in cargo("build", cwd=dependent)[2]

    replace(project / "Cargo.toml", '"0.1.0"', '"0.1.1"')
    replace(project / "Cargo.toml", '"/.cargo"', '"/.cargo", "*.bin"')
    assert re.search(r"leaves out rutile-prebuilt/\w+\.bin", rutile("publish", "--to", "../registry")[2])

    closure = "#[kernel] pub fn apply<F: Fn()>(f: F) { f() }"
    launch = "pub fn go(s: &cuda_core::CudaStream) { _ = kernels::load(s.context()).unwrap().apply_auto(s, || ()) }"
    library.write_text(LIBRARY.replace("use super::*;", f"use super::*; {closure}") + launch)
    assert "takes a closure, whose type has no name" in rutile("prebuild")[2]
    library.write_text(LIBRARY + "#[kernel] pub fn mixed(_: (u8, u32, u8)) {}")
    assert "which another rustc may lay out differently" in rutile("prebuild")[2]


@pytest.mark.skipif(not os.environ.get("RUTILE_TEST_HEAVY"), reason="they take minutes to build")
@pytest.mark.parametrize("framework", ["candle", "burn"])
def test_a_published_crate_is_a_custom_operation(framework, tmp_path):
    """On a GPU it runs on the framework's CUDA tensors, which needs the CUDA toolkit."""
    cargo, kernels, example = plain_cargo(tmp_path), tmp_path / "activations", tmp_path / framework
    for folder in (kernels, example):
        shutil.copytree(ROOT / "examples" / folder.name, folder, ignore=shutil.ignore_patterns("target"))
    replace(kernels / "Cargo.toml", "../..", str(ROOT))
    succeeds(cargo_rutile("publish", "--to", "../registry", "--profile=dev", cwd=kernels))
    replace(example / "Cargo.toml", 'path = "../activations"', 'version = "0.1", registry = "team"')

    # With the usual home, the framework is fetched and built only once.
    variables = {"CARGO_HOME": str(cargo_config.home())}
    if on_gpu() and framework == "candle":  # Its build runs nvcc.
        variables["PATH"] = os.environ["PATH"]
    said = succeeds(cargo("run", f"--features={'cuda' if on_gpu() else ''}", cwd=example, **variables))
    assert re.search(f"agrees? with {framework} on .*{'cuda' if on_gpu() else ''}", said, re.IGNORECASE)


def test_one_new_project_can_depend_on_another_by_its_path(tmp_path):
    new_library(tmp_path)
    succeeds(cargo_rutile("new", "my_app", cwd=tmp_path))
    project = (tmp_path / "my_app").rename(tmp_path / "clone")
    succeeds(cargo_rutile("update", cwd=project))
    with (project / "Cargo.toml").open("a") as manifest:
        manifest.write('[dependencies.published]\npath = "../published"\n')
    said = succeeds(run("cargo", "tree", cwd=project, RUSTC_WRAPPER=""))
    assert re.search(r"rutile-core v[\d.]+\+my-app ", said) and re.search(r"rutile-core v[\d.]+\+published ", said)


def test_a_package_is_not_published_before_what_it_reaches_by_a_path(tmp_path):
    (tmp_path / "helper").mkdir()
    manifest = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2024"\n[lib]\npath = "lib.rs"\n'
    (tmp_path / "helper/Cargo.toml").write_text(manifest.format("helper"))
    dependency = '[workspace]\n[dependencies]\nhelper = { path = "helper", version = "0.1" }\n'
    (tmp_path / "Cargo.toml").write_text(manifest.format("outer") + dependency)
    status, _, errors = cargo_rutile("publish", "--to", "registry", cwd=tmp_path)
    assert status == 1 and "outer depends on helper, which" in errors


@pytest.mark.parametrize(
    ("old", "new", "words", "message"),
    [
        ("targets =", "target =", (), "has no key `target`"),
        ('["sm_80"]', '["sm_8"]', (), "unknown architecture 'sm_8'"),
        ('["extra"]', '["other"]', (), "`other`, which is not one of its features"),
        ("odd = []", "\n".join(f"f{k} = []" for k in range(5)), (), "more than 16 combinations"),
        ("odd = []", "\n".join(f'f{k} = ["f{k ^ 1}"]' for k in range(10)), (), "more than 16 combinations"),
        ("odd", "odd", ("--features", "odd"), "--features does not apply"),
        ("odd", "odd", ("-p", "dependent", "-p", "other"), "one at a time"),
    ],
)
def test_mistakes_in_the_manifest_are_named(old, new, words, message, tmp_path):
    manifest = MANIFEST.partition("[dependencies]")[0] + "[lib]\npath = 'lib.rs'\n" + SETTINGS
    (tmp_path / "Cargo.toml").write_text(manifest.replace(old, new))
    status, _, errors = cargo_rutile("prebuild", *words, cwd=tmp_path)
    assert status == 1 and message in errors
