"""The `rutile` command, and the bundles that it builds."""

import json
import shlex
import zipfile

import numpy as np
import pytest

import rutile
from rutile_benchmarks.kernels import workloads
from tests.support import BASIC, NO_RUST, TESTS, command, dev, on_vulkan, python

needs_rust = pytest.mark.needs_rust


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("built") / "my kernels.rutile"
    done = command(
        "build",
        TESTS / "simt/kernels/generics.rs",
        "--arch",
        "sm_80",
        "--arch",
        "sm_90",
        *["--arch", "vulkan"] * on_vulkan(),
        "--instance",
        "scale< f32,4 >",
        "-o",
        path,
    )
    assert done.returncode == 0, done.stderr
    assert "`row_sums` is generic" in done.stderr
    return path


@needs_rust
def test_a_bundle_runs_without_rust_or_a_cache(bundle, tmp_path):
    program = f"""
        import numpy as np, rutile
        kernels, y = rutile.load({str(bundle)!r}), rutile.zeros(2)
        kernels.scale.specialize(N=4)(rutile.to_device(np.array([2, 3], "f4")), y)
        print(y.numpy(), ".target sm_80" in kernels.sinf.ptx("sm_89"))
    """
    done = python(program, RUTILE_CACHE=tmp_path, **NO_RUST)
    assert (done.stdout, done.stderr) == ("[16. 81.] True\n", "")
    assert {each.name for each in tmp_path.iterdir()} == ({"pipelines", "locks"} if on_vulkan() else set())


@needs_rust
def test_what_a_bundle_lacks_names_the_command_that_adds_it(bundle, tmp_path):
    kernels = rutile.load(bundle)
    with pytest.raises(rutile.SetupError, match=r"no code for sm_75.* rutile build generics\.rs .*--arch sm_75"):
        kernels.sinf.ptx("sm_75")
    with pytest.raises(rutile.SetupError, match="no instance `scale<f64, 2>`") as caught:
        kernels.scale.specialize(T="f64", N=2)
    (tmp_path / "generics.rs").write_text((TESTS / "simt/kernels/generics.rs").read_text())
    assert command(*shlex.split(str(caught.value).partition("run: rutile ")[2]), cwd=tmp_path).returncode == 0
    rebuilt = rutile.load(tmp_path / bundle.name).scale
    assert "mul.rn.f64" in rebuilt.specialize(T="f64", N=2).ptx()
    assert "mul.rn.f32" in rebuilt.specialize(T="f32", N=4).ptx()
    with pytest.raises(rutile.SetupError, match="was built with"):
        rutile.load(bundle, fuse=False)


@needs_rust
def test_damaged_and_newer_bundles_are_refused(bundle, tmp_path):
    (tmp_path / "cut.rutile").write_bytes(bundle.read_bytes()[:1000])
    with pytest.raises(rutile.SetupError, match=r"cut\.rutile is damaged"):
        rutile.load(tmp_path / "cut.rutile")
    with zipfile.ZipFile(tmp_path / "newer.rutile", "w") as newer:
        newer.writestr("manifest.json", json.dumps({"format": 999}))
    with pytest.raises(rutile.SetupError, match=r"format 999.*upgrade"):
        rutile.load(tmp_path / "newer.rutile")


@needs_rust
def test_a_failed_build_changes_nothing(tmp_path):
    source, output = tmp_path / "bad.rs", tmp_path / "out.rutile"
    source.write_text("#[kernel] fn k(y: &mut [u8]) { y[0] = thread::threadIdx_x() as u8; }")
    output.write_text("before")
    for arguments, message in [
        (["-o", output], "threads race on `y`"),
        (["-o", source], "source file"),
        (["--arch", "sm_9"], "sm_9"),
    ]:
        done = command("build", source, *arguments)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert (output.read_text(), source.read_text()[:9]) == ("before", "#[kernel]")


@needs_rust
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "registers, 0 bytes spilled, 0 bytes local"),
        (["axpy", "--stage", "rustc"], "panic_bounds_check"),
        (["axpy", "--stage", "shared"], "@rutile.panic"),
        (["axpy", "--stage", "lowered"], "llvm.nvvm.read.ptx.sreg"),
        (["axpy", "--stage", "optimized"], "ptx_kernel void @axpy"),
        (["axpy", "--stage", "ptx", "--arch", "sm_80", "--general"], ".target sm_80"),
        (["axpy", "--stage", "asm", "--arch", "cpu"], "rutile_entry:"),
    ],
)
def test_inspect(arguments, expected):
    done = command("inspect", BASIC, *arguments)
    assert expected in done.stdout, done.stderr


@needs_rust
def test_inspect_reports_local_memory_and_takes_instances():
    assert (
        " 0 bytes local"
        not in command("inspect", TESTS / "simt/kernels/language.rs", "sorting", "--no-fuse").stdout.splitlines()[-1]
    )
    assert "scale<f32, 4>(x: &[T]" in command("inspect", TESTS / "simt/kernels/generics.rs", "scale<f32,4>").stdout


@needs_rust
def test_doctor_gives_the_cure():
    done = command("doctor")
    assert (done.returncode, "a test kernel ran" in done.stdout) == (0, True), done.stdout
    done = command("doctor", **NO_RUST)
    assert (done.returncode, "PROBLEM" in done.stdout, "install a stable Rust" in done.stdout) == (1, True, True)


@needs_rust
def test_clearing_the_cache_leaves_other_files(tmp_path):
    for name in (f"bundles/{'0' * 64}.rutile", "bundles/mine.txt", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    assert "1 bundles" in command("cache", RUTILE_CACHE=tmp_path).stdout
    assert "0 bundles" in command("cache", "--clear", RUTILE_CACHE=tmp_path).stdout
    assert sorted(path.name for path in tmp_path.rglob("*.txt")) == ["mine.txt", "notes.txt"]


def test_the_demo_checks_its_results_and_draws(tmp_path):
    done = command("demo", cwd=tmp_path)
    place = "Running on vulkan:" if on_vulkan() else "Running on the"
    assert (done.returncode, place in done.stdout, "matches NumPy" in done.stdout) == (0, True, True), done.stderr
    assert (tmp_path / "rutile-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("make", "checked"),
    [*((make, True) for make in workloads.SIZES), (workloads.stencil_2d, False), (workloads.csr_product, False)],
)
def test_the_benchmarks_kernels_are_right(make, checked):
    work = make(1 << 15 if workloads.SIZES[make] > 1 << 20 else 128)
    out = dev(work.output)
    work.launches(make.__name__, [*map(dev, work.inputs), out], checked)[0]()
    tolerance = max(work.tolerance, 1e-3)
    np.testing.assert_allclose(workloads.ends(out.numpy()).astype("f8"), work.expected, rtol=tolerance, atol=tolerance)
