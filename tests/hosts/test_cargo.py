"""Rust hosts. `cargo/` has a workspace with their own tests. To save time, all builds share one target folder."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from rutile.bundle import cache
from rutile.runtime import cuda
from tests.support import ROOT, TESTS, line_of, on_gpu

pytestmark = [pytest.mark.needs_rust, pytest.mark.needs_registry]

WORKSPACE = TESTS / "hosts/cargo"


def target():
    return cache.writable(f"cargo/{cache.digest('tests')}")


def run(*command, cwd=WORKSPACE, **variables):
    """Gives the status, the output and the errors."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RUTILE_DEVICE", "RUTILE_CHECK")}
    ours = {"CARGO_TARGET_DIR": str(target()), "CARGO_PROFILE_DEV_DEBUG": "0", "PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, cwd=cwd, env=inherited | ours | variables, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def cargo_rutile(*arguments, **named):
    return run(sys.executable, "-m", "rutile.cli.cargo", "rutile", *arguments, **named)


def succeeds(outcome):
    assert outcome[0] == 0, outcome[1] + outcome[2]
    return outcome[1] + outcome[2]


@pytest.mark.slow
def test_the_hosts_own_tests_pass():
    said = succeeds(cargo_rutile("test", "--workspace", "--exclude", "primitives"))
    assert "tests::a_panic_comes_back_once_with_its_line ... ok" in said
    assert "launch_cases::launches_are_planned_or_refused_as_in_the_table ... ok" in said
    assert "warning" not in said


@pytest.mark.slow
def test_the_primitives_give_what_the_standard_library_does():
    arch = f"sm_{min(cuda.device(0).capability, 90)}" if on_gpu() else "cpu"  # Each further target costs as much again.
    assert "4 passed" in succeeds(cargo_rutile("test", "-p", "primitives", "--lib", RUTILE_ARCH=arch))


def test_an_executable_stands_alone(tmp_path):
    said = succeeds(cargo_rutile("run", "-p", "simt", "--check", "--arch", "sm_90a", "--no-fmad"))
    listing = (WORKSPACE / "simt" / "simt.ptx").read_text()
    assert f".visible .entry {re.search(r'(count_TID_[0-9a-f]{32}) .5.', said)[1]}(" in listing
    assert ".visible .entry iota(" in listing
    assert set(re.findall(r"\.target (\w+)", listing)) == {"sm_90"}
    assert "fma." not in listing

    shutil.copy(target() / "debug" / "simt", tmp_path)
    flags = ("-p", "simt", "--arch", "sm_90a", "--no-fmad", "--device", "cpu")
    status, _, errors = cargo_rutile("sanitize", *flags, "--", "race")
    assert status == 1
    assert "kernel `kernels::all::race`" in errors

    def alone(mode, **variables):
        return run("./simt", mode, cwd=tmp_path, PATH="", **variables)

    status, output, errors = alone("print")
    c_format, kernels, hosts = output.splitlines()
    assert (status, c_format, kernels) == (0, "-00042|1234.57|0xff|00000101|end", hosts)
    assert errors.count("kernels run on the CPU device") == (not os.path.exists("/dev/nvidiactl"))

    status, _, errors = alone("never-wait")
    line = line_of((WORKSPACE / "simt" / "src" / "kernels.rs").read_text(), "failed with")
    assert status == 1
    assert re.search(rf"without seeing.*panicked at simt/src/kernels.rs:{line}:.*failed with 7", errors)

    assert alone("race")[0] == 0
    status, _, errors = alone("race", RUTILE_CHECK="1")
    assert status == 1
    assert "race" in errors.partition("kernel `kernels::all::race`")[2]

    (tmp_path / "libcuda.so.1").write_text("not a library")
    status, output, errors = alone("print", LD_LIBRARY_PATH=str(tmp_path))
    assert (status, output) == (1, "")
    assert "the NVIDIA driver does not start" in errors
    assert alone("print", LD_LIBRARY_PATH=str(tmp_path), RUTILE_DEVICE="cpu")[::2] == (0, "")


@pytest.fixture
def on_path(tmp_path):
    """A PATH with this checkout's wrapper."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "rutile-rustc").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m rutile.cargo.wrapper "$@"\n')
    (folder / "rutile-rustc").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.slow
def test_a_new_project_works_with_plain_cargo_after_it_is_cloned(tmp_path, on_path):
    succeeds(cargo_rutile("new", "first-try", cwd=tmp_path))
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for words in (("init",), ("add", "."), ("commit", "-m", "Start"), ("clone", ".", "../clone")):
        succeeds(run(*git, *words, cwd=tmp_path / "first-try"))
    shutil.rmtree(tmp_path / "first-try")
    main = tmp_path / "clone" / "src" / "main.rs"

    def cargo(*words):
        return run("cargo", *words, cwd=tmp_path / "clone", PATH=on_path, RUTILE_VERBOSE="1")

    said = succeeds(cargo("run"))
    assert "[12.0, 24.0, 36.0]" in said
    assert "Compiling" not in succeeds(cargo("build"))
    assert "scales_and_adds ... ok" in succeeds(cargo("test"))

    assert "users will need Rutile" in succeeds(cargo("package"))

    text = main.read_text()
    if shutil.which("gdb"):
        stop = f"src/main.rs:{line_of(text, 'y[i] +=')}"
        flags = (
            "--device",
            "cpu",
            "-b",
            stop,
            "--ex",
            "continue",
            "--ex",
            "backtrace 1",
            "--ex",
            "print x.data_ptr[1]",
        )
        said = succeeds(cargo_rutile("debug", *flags, cwd=main.parent, PATH=on_path))
        assert re.search(rf"#0 +first_try::kernels::axpy \(a=2, .* at \S*{stop}\n.*\$1 = 2\n", said, re.DOTALL)
        assert "y[i] += a * x[i];" in said
        succeeds(cargo("build"))

    (for_device := main.with_name("for device.rs")).write_text("")
    included = '#[cfg(rutile_device)] include!("for device.rs");'
    main.write_text(text.replace("[10.0, 20.0, 30.0]", "[0.0, 0.0, 1.0]") + included)
    said = succeeds(cargo("run"))
    assert "[2.0, 4.0, 7.0]" in said
    assert "compiling kernel" not in said
    for_device.write_text('compile_error!("it was read again");')
    assert "it was read again" in cargo("build")[2]

    main.write_text(text.replace("y[i] +=", "y[0] +="))
    status, _, errors = cargo("build")
    assert status
    assert "race" in errors
    assert f"src/main.rs:{line_of(text, 'y[i] +=')}:" in errors

    # An editor reads these, and gets one for each kernel that is refused.
    main.write_text(
        text.replace("y[i] +=", "y[0] +=") + "#[kernel] fn heap(x: &mut [u8]) { x[0] = vec![x[1]].len() as u8 }"
    )
    status, output, _ = cargo("check", "--message-format=json")
    messages = [each["message"] for each in map(json.loads, output.splitlines()) if "message" in each]
    race, heap = (message for message in messages if message["level"] == "error" and message["spans"])
    assert status and "race" in race["message"] and "heap allocation" in heap["message"]
    (span,) = race["spans"]
    assert (span["file_name"], span["line_start"]) == ("src/main.rs", line_of(text, "y[i] +="))
    assert main.read_bytes()[span["byte_start"] : span["byte_end"]] == b"y[0]"
    main.write_text(text)
    assert "warning" not in succeeds(cargo("check"))

    main.write_text(text.replace("a * x[i]", "a * x"))
    assert cargo("build")[2].count("error[E0277]") == 1

    odd = "type Uniform<T> = Option<T>; #[kernel] fn a(_: Uniform<u8>) {} #[kernel] fn b(_: &[u8; 4]) {}"
    main.write_text(text + odd)
    errors = cargo("build")[2]
    assert "expected `Uniform<u8>`, found `Option<u8>`" in errors
    assert "takes references only as slices" in errors

    main.write_text(re.search(r"```rust\n(.*?)```", (ROOT / "docs" / "host.md").read_text(), re.DOTALL)[1])
    succeeds(cargo("run"))

    (tmp_path / "clone" / ".rutile" / "crates" / "fingerprint").write_text("older")
    main.touch()
    assert "run `cargo rutile update`" in cargo("build")[2]
    succeeds(cargo_rutile("update", cwd=main.parent))
    assert (tmp_path / "clone" / ".rutile" / "crates" / "fingerprint").read_text() != "older"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("new", "9lives"), "cannot name a package"),
        (("new", "std"), "already uses"),
        (("new", str(WORKSPACE)), "not an empty folder"),
        (("build", "--arch", "sm_10"), "unknown architecture 'sm_10'"),
        (("build", "--materialize-cubin"), "does not apply"),
        (("-v", "debug"), "goes before the options"),
        (("update",), "not in a project from `rutile new`"),
        (("build", "--manifest-path", "/nowhere/Cargo.toml"), "does not exist"),
    ],
)
def test_mistakes_are_named(words, message):
    status, _, errors = cargo_rutile(*words)
    assert status == 1
    assert message in errors


@pytest.mark.skipif(not os.environ.get("RUTILE_TEST_HEAVY"), reason="they take minutes to build")
@pytest.mark.parametrize("example", ["candle", "burn", pytest.param("cublas", marks=pytest.mark.needs_gpu)])
def test_the_examples_for_other_libraries(example):
    assert " agree" in succeeds(cargo_rutile("run", cwd=ROOT / "examples" / example))
