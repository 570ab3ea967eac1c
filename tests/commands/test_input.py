"""Wrong input gets a message that names the cause, and no part of a command is dropped or misread in silence."""

import errno
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.bundle import archive
from rutile.bundle.model import WRITTEN_MEANWHILE
from rutile.cargo import instances
from rutile.cli import cargo, cargo_setup
from rutile.cli.console import reporting_failures
from rutile.compiler.driver import client
from rutile.compiler.targets.nvidia import assembler
from rutile.tools import inputs
from tests.commands import KERNELS
from tests.support import ROOT, in_process

pytestmark = pytest.mark.needs_rust

SOURCE = KERNELS / "names.rs"
BUILD = ["build", SOURCE, "--arch", "sm_90"]
BENCH = ["bench", SOURCE, "fill"]
FILL = "#[kernel] pub fn fill(out: &mut [u32]) { out[thread::index_1d()] = 7; }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "~nobody-at-all/k.rs"], "No such file"),
        (["build", "/dev/zero"], "it is a device"),
        (["new", "~nobody-at-all/project"], "no such user"),
        ([*BUILD, "-o", ""], "is empty"),
        ([*BUILD, "--emit", "header", "-o", "mine.h"], "-o names a folder"),
        ([*BUILD, "--emit", "ptx", "--arch", "sm90"], "unknown architecture 'sm90'"),
        (["inspect", SOURCE, "fill+warps=8"], "takes no schedule"),
        (["inspect", SOURCE, "safe+warps=4,warps=8"], "one choice twice"),
        (["bench", "--shared", "0"], "the other options for your kernel"),
        ([*BENCH, "level={[]}", "y=4"], "`level` takes a value"),
        ([*BENCH, "level=1", "y=1,000"], "may group digits"),
        ([*BENCH, "level=1", "y=10,240"], "may group digits"),
        ([*BENCH, "level=1", "y=1.000"], "takes whole numbers"),
        ([*BENCH, "level=1", "y=0x100"], "takes decimal numbers"),
        ([*BENCH, "level=1", "y=2**(1-2)"], "takes whole numbers"),
        ([*BENCH, "level=1", "y=(((9**99)**99)**99)**99"], "takes whole numbers"),
        ([*BENCH, "level=1", "y=1e30"], "cannot make an array"),
        ([*BENCH, "level=1", "y=4", "--flops", ""], "takes whole numbers"),
    ],
)
def test_refusals(folder, words, message):
    with pytest.raises(rutile.Error, match=re.escape(message)):
        in_process(*words)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        (["inspect", SOURCE, "fill", "--arch", "sm_80", "--arch", "sm_90"], "--arch takes one value"),
        (["inspect", SOURCE, "--stage", "ptx"], "name an instance to see its stage `ptx`: repeat<N>"),
        ([*BUILD, "--arch", "cpu", "--emit", "ptx"], "--arch cpu is left out"),
    ],
)
def test_warnings(words, warning, capsys):
    in_process(*words)
    assert warning in capsys.readouterr().err


def test_options_that_a_bundle_cannot_follow(capsys):
    in_process(*BUILD, "--no-cpu")
    in_process("inspect", "names.rutile", "fill", "--fast-math")
    assert "was built without --fast-math" in capsys.readouterr().err
    with pytest.raises(rutile.SetupError, match="no instance `repeat<4>`"):
        in_process("check", "names.rutile", "--instance", "repeat<4>")


def test_check_says_which_tile_entries_are_unsafe(folder, capsys):
    def verdicts():
        capsys.readouterr()
        in_process("check", "names.rutile")
        return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())

    in_process(*BUILD, "--no-cpu")
    said = verdicts()
    assert said["tiles::safe"] == "a Tile kernel, which needs no proof"
    assert said["tiles::vouched"].startswith("an unsafe Tile kernel, so unchecked")

    bundle = archive.from_bytes((folder / "names.rutile").read_bytes(), "")
    object.__setattr__(bundle.kernels["tiles::vouched"].launch, "is_unsafe", None)  # As in older bundles.
    (folder / "names.rutile").write_bytes(archive.to_bytes(bundle))
    assert "unchecked if it is unsafe" in verdicts()["tiles::vouched"]


def test_arrays_from_files(folder):
    parameter = rutile.load(SOURCE).fill._kernel.parameters[1]
    np.save("good.npy", np.arange(3, dtype=">f4"))
    read = inputs.array(parameter, "good.npy", None)
    assert (read.dtype, read.tolist()) == (np.float32, [0, 1, 2])

    good = (folder / "good.npy").read_bytes()
    np.savez("several", a=[1])
    np.save("objects.npy", np.array([None]))
    np.save("words.npy", np.array(["one"]))
    os.rename("several.npz", "several.npy")
    for name, data in {"empty": b"", "text": b"1,2,3", "cut": good[:-2], "header": good.replace(b"}", b"(")}.items():
        (folder / f"{name}.npy").write_bytes(data)
    for name in ("several", "objects", "words", "empty", "text", "cut", "header", "missing"):
        with pytest.raises(rutile.LaunchError, match=rf"cannot make an array for `y` from {name}\.npy"):
            inputs.array(parameter, f"{name}.npy", None)


def test_saved_records_are_not_taken_for_other_records_of_their_size():
    wanted = np.dtype([("a", ml_dtypes.bfloat16), ("b", "i2")])
    saved = ([("a", "V2"), ("b", "i2")], [("b", "i2"), ("a", "V2")], [("a", "V2"), ("b", "f2")])
    assert [inputs._is_saved_form(np.dtype(each), wanted) for each in saved] == [True, False, False]


def test_shapes_and_values_that_are_clear():
    assert [inputs.sizes("", text) for text in ("64,128", "2**3x1e2", "0")] == [(64, 128), (8, 100), (0,)]
    assert [inputs.value("", text) for text in ("-inf", "true", "Add", "2**4")] == [-np.inf, True, "Add", 16]


def test_a_failure_of_the_system_is_a_message():
    with pytest.raises(SystemExit, match=r"^error: /srv/x: Permission denied$"), reporting_failures():
        raise OSError(errno.EACCES, "Permission denied", "/srv/x")


@pytest.mark.parametrize("words", [["rutile", "cache"], ["rutile.cli.cargo", "--help"]])
def test_output_that_nobody_takes(folder, words):
    def run(stdout):
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "RUTILE_CACHE": str(folder)}
        environment.pop("PYTHONUNBUFFERED", None)
        done = subprocess.run([sys.executable, "-m", *words], stdout=stdout, stderr=subprocess.PIPE, env=environment)
        return done.returncode, done.stderr.decode()

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed, open("/dev/full", "wb") as full:
        assert (run(closed), run(full)) == ((141, ""), (1, "error: No space left on device\n"))


def test_what_load_cannot_take(folder, monkeypatch):
    (folder / "two\nlines.rs").write_text(FILL)
    for path, options, message in [
        ("a\0b.rs", {}, "null"),
        ("two\nlines.rs", {}, "a line break"),
        (SOURCE, {"fuse": "false"}, "`fuse` is True or False"),
    ]:
        with pytest.raises(rutile.SetupError, match=message):
            rutile.load(path, **options)
    with monkeypatch.context() as patch, pytest.raises(rutile.SetupError, match="no such home folder"):
        patch.setenv("RUTILE_CACHE", "~nobody-at-all/cache")
        rutile.load(SOURCE)


def test_old_line_ends_do_not_hide_the_kernels(folder):
    (folder / "old.rs").write_bytes(f"// A comment.\r{FILL}\r".encode())
    with pytest.raises(rutile.CompileError, match="carriage return alone"):
        rutile.load("old.rs")


@pytest.mark.skipif(not assembler.find_tool("ptxas"), reason="there is no ptxas")
def test_a_quote_in_a_files_name_assembles(folder):
    (source := folder / 'say "fill"\\.rs').write_text(FILL)
    assert assembler.assemble(rutile.load(source).fill.ptx(), "sm_90").registers > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [("default-arch = 90", "a string"), ('extra-rustflags = "-g"', "a list of strings"), ("env = 1", "a table")],
)
def test_settings_of_the_wrong_type(folder, text, message):
    (folder / ".cargo").mkdir()
    (folder / ".cargo/cuda-oxide.toml").write_text(text)
    with pytest.raises(rutile.SetupError, match=f"must be {message}"):
        cargo_setup._defaults(folder)


def test_update_is_not_cargos():
    with pytest.raises(rutile.SetupError, match="not '--dry-run'"):
        cargo._run(["update", "--dry-run"])


def test_a_manifest_as_windows_saves_it(folder):
    (folder / "Cargo.toml").write_bytes('\ufeff[package.metadata.rutile]\r\ninstances = ["k<4>"]\r\n'.encode())
    unit = type("Unit", (), {"package_folder": folder})
    assert [(each.path, each.arguments) for each in instances.listed(unit)] == [("k", "4")]


def test_a_source_whose_time_is_ahead_has_not_changed(folder, empty_cache, monkeypatch):
    """The first file's time falls within the compile. A file server's clock can do that to every kind of time."""
    (source := folder / "#ahead.rs").write_text(FILL)
    run, marked = client.run, []

    def run_with_a_fast_clock(request):
        bundle = run(request)
        marked.append(bundle.inputs.files[source.name] == WRITTEN_MEANWHILE)
        bundle.inputs.files[source.name] = WRITTEN_MEANWHILE
        return bundle

    os.utime(source, (ahead := time.time() + 0.3, ahead))
    monkeypatch.setattr(client, "run", run_with_a_fast_clock)
    assert ["fill" in vars(rutile.load(source)) for _ in range(2)] == [True, True]
    assert marked == [False, False]  # The second load is a hit.


def test_a_source_that_changes_while_it_compiles_is_refused(folder, empty_cache, monkeypatch):
    (source := folder / "edited.rs").write_text(FILL)
    run = client.run
    monkeypatch.setattr(client, "run", lambda request: source.write_text(FILL.replace("7", "8")) and run(request))
    with pytest.raises(rutile.CompileError, match="has changed"):
        rutile.load(source)


@pytest.mark.skipif(not assembler.find_tool("nvcc"), reason="there is no nvcc, which has cuda.h")
@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_header_stands_any_macro_and_keyword(folder, language):
    in_process(*BUILD, "--emit", "header")
    (folder / "use").write_text(
        "#include <errno.h>\n#include <math.h>\n#include <signal.h>\n#define LANES 1024\n"
        '#include "names.h"\n'
        "int still_defined[LANES == 1024 ? 1 : -1];\n"
        "double turn(names_Limits limits) { return 2 * M_PI * limits.defined; }\n"
    )
    include = Path(assembler.require_tool("nvcc")).resolve().parent.parent / "include"
    flags = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-isystem{include}", f"-x{language}"]
    subprocess.run(["cc", *flags, "use"], check=True)
    assert "names_clashes(" in (folder / "names.h").read_text()


def test_stubs_stand_any_name(folder, capsys):
    odd = folder / 'a"""b\\N.rutile'
    in_process(*BUILD, "--no-cpu", "-o", odd)
    (folder / "far/away").mkdir(parents=True)
    (folder / "link").symlink_to("far/away")
    for _ in range(2):
        in_process("stubs", odd, "-o", "link/random.py")
    assert "hides the module `random`" in capsys.readouterr().err
    stubs = runpy.run_path("link/random.py")
    assert odd.name in stubs["__doc__"]
    expected = {"lambda__": "lambda", "lambda_": "lambda_", "_module_": "_module", "left_same": "left::same"}
    assert {name: stubs[name].name for name in expected} == expected
    assert stubs["__getattr__"]("fill").name == "fill"
