"""Profilers, debuggers and sanitizers name the lines of Rust; and `rutile bench` on a user's kernel."""

import re

import numpy as np
import pytest

import rutile
from rutile.cli.main import app
from rutile.tools import profiler, programs, roofline
from tests.commands import KERNELS
from tests.support import TESTS, command, line_of, on_gpu

SOURCE, PROGRAM = KERNELS / "debugged.rs", TESTS / "commands/debugged.py"


def at(text):
    return f"debugged.rs:{line_of(SOURCE, text)}"


def needs(*tools):
    return pytest.mark.skipif(not any(map(programs.find, tools)), reason=f"there is no {tools[0]}")


def debug(device, kernels, stops):
    """`stops` has gdb's commands for the first stop at each line."""
    steps = [step for n, each in enumerate(stops.values(), 1) for step in (*each, f"delete {n}", "continue")]
    flags = [*(f"--break={at(text)}" for text in stops), *(f"--ex={step}" for step in steps)]
    done = command("debug", f"--device={device}", *flags, "--", PROGRAM, *kernels)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=needs("gdb", "cuda-gdb")),
        pytest.param("cuda", marks=[needs("cuda-gdb"), pytest.mark.needs_gpu]),
    ],
)
def test_a_debugger_stops_at_a_line_with_the_stack_and_the_variables(device):
    stops = {
        "square.sqrt()": [f"directory {KERNELS}", "frame", "backtrace 3", "info locals", "print p"],
        "out[i] = scale": ["info locals", "print scale", "print points.data_ptr[1]"],
        "data[i] = mirrored": ["info locals", "print (*stage)[5]"],
        "sin(tile)": ["info locals", "print rounds"],
    }
    said = debug(device, ["lengths", "reverse", "waves"], stops)
    assert re.search(
        rf"#0 .*kernels::length .* at \S*{at('square.sqrt()')}\n#1 .*kernels::lengths.* at \S*{at('total +=')}", said
    )
    assert "square.sqrt()" in said and "square = 25\n" in said and "Point {x: 3, y: 4}" in said
    assert "total = 30\n" in said and "i = 0\n" in said and "$2 = 2\n" in said and "Point {x: 6, y: 8}" in said
    mirrored, t = re.search(r"mirrored = (\d+)\ni = \d+\nt = (\d+)", said).groups()
    assert int(mirrored) + int(t) == 63 and "$4 = 5\n" in said
    assert re.search(r"step = 0\nround = 0\n", said) and "$5 = 20\n" in said
    assert "lengths: [60.0, 120.0]" in said


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[needs("compute-sanitizer"), pytest.mark.needs_gpu])]
)
def test_a_sanitizer_names_the_line(device):
    if device == "cpu" and on_gpu():
        pytest.skip("a prepared cache has no checked code")
    done = command("sanitize", "--device", device, "--", PROGRAM, "lengths", "stray")
    assert done.returncode == 1 and "lengths: [60.0, 120.0]" in done.stdout
    assert at(".write(7)") in done.stdout + done.stderr
    if device == "cuda":  # For the CPU device, the docs have such a run.
        assert command("sanitize", "--", PROGRAM, "reverse").returncode == 0


@pytest.mark.needs_gpu
@needs("ncu")
def test_the_profile_has_the_cost_of_each_line_in_both_tracks(tmp_path):
    done = command("profile", "--", PROGRAM, "large", "lengths", "waves", cwd=tmp_path)
    assert done.returncode == 0 and (tmp_path / "rutile.ncu-rep").exists(), done.stdout + done.stderr
    assert re.search(r"\nlengths: [\d.]+ µs", done.stdout) and "\ntiles_waves_" in done.stdout
    assert re.search(rf"{at('out[i] = scale')} +out\[i\] = scale \* total;", done.stdout)
    assert float(re.search(rf"([\d.]+)% .*{at('sin(tile)')}", done.stdout)[1]) > 50


def test_the_summary_of_a_report():
    def csv(*rows):
        return "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)

    names = [
        "Kernel Name",
        "Block Size",
        "Grid Size",
        profiler._TIME,
        profiler._MEMORY,
        profiler._COMPUTE,
        profiler._REGISTERS,
    ]
    launches = csv(
        names, ["", "", "", "ns", "%", "%", ""], ["k", "(8, 1, 1)", "(2, 1, 1)", "31,872", "22.19", "77.6", "22"]
    )
    columns = [
        "Line No",
        "Source",
        "Address",
        "Source",
        "# Samples",
        "Instructions Executed",
        "stall_long_sb",
        "stall_math",
    ]
    source = csv(
        *(["File Path", "/a/k.rs"], ["Function Name", "k"], columns),
        *(
            [3, "  let a = x[i];", "-", "-", 30, 10, 25, 5],
            ["", "", "0x7f", "LDG", 30, 10, 25, 5],
            ["", "", "...", *"-----"],
        ),
        *([12, 'f(a, "b");', "-", "-", 10, 30, 0, 10], [13, "}", "-", "-", "-", "-", "-", "-"]),
    )
    assert [" ".join(line.split()) for line in profiler.summary("==WARNING== noise\n" + launches, source)] == [
        "k: 31.9 µs, 22% of the memory's peak, 78% of the SMs' peak; grid (2, 1, 1), block (8, 1, 1), 22 registers",
        "Time Instr. Mostly waits for Line",
        "75.0% 25.0% global memory k.rs:3 let a = x[i];",
        '25.0% 75.0% arithmetic k.rs:12 f(a, "b");',
    ]
    assert "too short" in list(profiler.summary(launches, source.replace('"30"', '"3"')))[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["debug", "--", "nowhere.py"], "`nowhere.py` is neither a Python script nor an executable"),
        (["sanitize", "--tool", "leakcheck", "--", "true"], "and not 'leakcheck'"),
        (["profile", "--", "true"], "Nsight Compute profiles GPUs"),
        (["bench", "--flops", "3"], "the other options for your kernel"),
    ],
)
def test_bad_commands(arguments, message, monkeypatch):
    monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    with pytest.raises(rutile.SetupError, match=re.escape(message)):
        app(arguments, standalone_mode=False)


@pytest.mark.needs_rust
def test_bench_counts_the_bytes_and_the_operations(capsys, tmp_path):
    np.save(points := tmp_path / "points.npy", np.ones(1 << 20, rutile.load(SOURCE).dtype("Point")))
    roofline.run(
        SOURCE, "lengths", ["scale=2.0", f"points={points}", "out=2**20"], roofline.Shape(None, None, None), None, "1e9"
    )
    said = capsys.readouterr().out.replace(",", "")
    seconds = float(re.search(r"time +([\d.]+) µs", said)[1]) / 1e6
    rate, share, copy = map(float, re.search(r"([\d.]+) GB/s (\d+)% of a copy's ([\d.]+)", said).groups())
    assert rate == pytest.approx(12 * 2**20 / seconds / 1e9, rel=0.02, abs=0.06)
    assert share == pytest.approx(100 * rate / copy, abs=2)
    assert float(re.search(r"([\d.e+-]+) TFLOP/s", said)[1]) == pytest.approx(1e-3 / seconds, rel=0.02)


@pytest.mark.parametrize(
    ("name", "values", "shape", "message"),
    [
        ("missing", [], (None, None), "name one kernel of .*: lengths, reverse"),
        ("lengths", ["scale=1"], (None, None), "takes: scale=VALUE points=SHAPE out=SHAPE"),
        ("reverse", ["data=many"], (None, None), "`data` takes whole numbers"),
        ("reverse", ["data=64"], ("1", None), "both --grid and --block"),
        ("reverse", ["data=64"], ("2", "4x8"), r"the launch has \(4, 8, 1\)"),
        ("lengths", ["scale=1", "points=3", "out=4"], (None, None), "index out of bounds"),
    ],
)
def test_bench_explains_bad_input(name, values, shape, message):
    with pytest.raises(rutile.Error, match=message):
        roofline.run(SOURCE, name, values, roofline.Shape(*shape, None), None, None)
