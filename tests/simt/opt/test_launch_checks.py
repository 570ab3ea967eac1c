"""Bounds checks that move to the launch: random indices, whose greatest value Python finds by trying every thread."""

import itertools
import os
import random

import numpy as np
import pytest

import rutile
from rutile_benchmarks.kernels import workloads
from tests.support import dev, native, on_gpu, panics

KERNEL = """
#[kernel]
pub fn k{number}(n: {kind}, m: {kind}, x: &[u32], out: &[atomic::DeviceAtomicU32]) {{
    let (row, col) = (thread::index_2d_row() as {kind}, thread::index_2d_col() as {kind});
    if {guard} {{
        for k in 0..m {{
            out[0].fetch_add(x[({index}) as usize], atomic::AtomicOrdering::Relaxed);
        }}
    }}
}}
"""
GUARDS = ["row < n", "col < n", "row > 0", "col + 1 < n", "col >= m", "row <= m", "row + 2 < col"]
INDICES = ["row * n + k", "row * n + col - 1", "(row - 1) * n + col", "col - m", "(col - 3) / 2", "col | k << 2"]
COUNT = 12


def index(choose, depth):
    if not depth:
        return choose(["row", "col", "k", "n", "m", "2"])
    a, b = index(choose, depth - 1), index(choose, choose(range(depth)))
    return choose(
        [f"({a} + {b})", f"({a} * {b})", f"({a} - {b})", f"({a} + k) % 5", f"(({a} + k) & 6)", f"({a} | {b})"]
    )


class Wrapping(int):
    """As a release build computes."""

    bits = 32


for _name in ("add", "sub", "mul", "or", "and", "lshift", "mod", "radd", "rsub", "rmul", "ror"):

    def _method(self, other, name=_name):
        return type(self)(getattr(int, f"__{name}__")(self, other) % (1 << self.bits))

    setattr(Wrapping, f"__{_name}__", _method)


@pytest.mark.parametrize("emulated", [False, pytest.param(True, marks=pytest.mark.needs_rust)])
@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "2"))))
def test_a_launch_panics_exactly_if_an_index_is_outside(seed, emulated, monkeypatch):
    if emulated:
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
        monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    generator = random.Random(seed)
    choose, kind = generator.choice, ("u32", "usize")[seed % 2]
    number = type("Number", (Wrapping,), {"bits": 32 if kind == "u32" else 64})
    cases = [(generator.sample(GUARDS, choose([1, 2, 3])), each) for each in INDICES]
    cases += [(generator.sample(GUARDS, 2), f"{index(choose, 2)} + k") for _ in range(COUNT - len(cases))]
    texts = (KERNEL.format(number=i, kind=kind, guard=" && ".join(g), index=x) for i, (g, x) in enumerate(cases))
    kernels = rutile.compile("#![allow(unused, arithmetic_overflow)]" + "".join(texts))
    for (i, (guards, text)), (n, m) in itertools.product(enumerate(cases), [(5, 3), (9, 1), (1, 2), (0, 0)]):
        places = itertools.product(range(6), range(8), range(m), [n], [m])
        threads = (dict(zip(("row", "col", "k", "n", "m"), map(number, place), strict=True)) for place in places)
        used = [eval(text.replace("/", "//"), each) for each in threads if eval(" and ".join(guards), each)]
        most = max(used, default=0)
        for length in {min(most, 4096), min(most + 1, 4096), 4096}:
            out, x = rutile.zeros(1, "u4"), dev(np.arange(length, dtype="u4"))
            if used and most >= length:
                with panics("index out of bounds"):
                    kernels[f"k{i}"][(2, 3), (4, 2)](n, m, x, out)
            else:
                kernels[f"k{i}"][(2, 3), (4, 2)](n, m, x, out)
                assert out.numpy() == sum(map(int, used)), (guards, text)


AT_LAUNCH = [
    "if x < n && y < n { at(y * n + (x + 1).min(n - 1)); at(y.saturating_sub(m) * n + x) }",
    "if x < n { at(if x == 0 { n - 1 } else { x - 1 }); at(if x + 1 == n { 0 } else { x + 1 } + y * n) }",
    "let (x, n) = (x as i32, n as i32); if x < n { for d in -2..=2 { at((x + d).clamp(0, n - 1) as usize) } }",
    "let (x, n, m) = (x as i32, n as i32, m as i32); if x >= m && x < n { for d in -m..=m { at((x + d) as usize) } }",
    "let mut p = y * n + x; if x < n { for _ in 1..m { p += 6 * n; at(p + 1) } }",
    "if x < n { for k in 1..m { at((k - 1) * n + x) } for k in (0..m).rev() { at(k + x) } }",
    "let i = y * 8 + x; at(i % n * 48 + i / n)",
    "at((x * 0x9e37_79b1 + y) & (n - 1))",
]
IN_KERNEL = [
    "let i = y * 8 + x; if i % 8 != 7 { at(i + 1) }",
    "let i = y * 8 + x; if i % n != 0 { at(i - 1) }",
    "at(y * 8 + x - (x & m))",
    "let p = (x * y) ^ n; at(p + n + 1); at(p); at(p + n); at(p + 1); at(p + m * n)",
    "let p = (x * y) as u32 ^ (n as u32).wrapping_sub(2); for k in 0..3 { at(p.wrapping_add(k) as usize) }",
    "for k in 0..6 { let i = ((x * y) ^ n) as u16 as usize + k * 8; if i < n * m * 4 { at(i ^ 1) } }",
]
"""Bodies whose checks move to the launch, and some whose checks must not, or correct launches would be slow."""
SIZES = [(5, 3), (8, 2), (9, 1), (1, 2), (2, 0), (0, 0), (2**32 + 1, 1)]
WALKER = """
#[kernel]
pub fn k{0}(n: usize, m: usize, data: &[u32], out: &[atomic::DeviceAtomicU32]) {{
    let mut sum = 0;
    f{0}(thread::index_2d_col(), thread::index_2d_row(), n, m, |index| sum += data[index]);
    out[0].fetch_add(sum, atomic::AtomicOrdering::Relaxed);
}}
"""
NATIVE = """fn main() { for (n, m) in %s { for f in [%s] {
    let (mut most, mut sum) = (-1i128, 0u32);
    let mut at = |index: usize| (most, sum) = (most.max(index as i128), sum + index as u32);
    let run = std::panic::AssertUnwindSafe(|| (0..48).for_each(|t| f(t %% 8, t / 8, n, m, &mut at)));
    let panics = std::panic::catch_unwind(run).is_err();
    println!("{} {sum}", if panics { 1 << 64 } else { most });
} } }"""


@pytest.mark.needs_rust
def test_the_shortest_array_serves_the_aligned_variant_and_a_shorter_one_panics(monkeypatch):
    if not on_gpu():
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    bodies = dict(enumerate(AT_LAUNCH + IN_KERNEL))
    signature = "fn f{}(x: usize, y: usize, n: usize, m: usize, mut at: impl FnMut(usize)) {{ {} }}\n"
    functions = "".join(itertools.starmap(signature.format, bodies.items()))
    calls = ", ".join(f"|x, y, n, m, at: &mut dyn FnMut(usize)| f{number}(x, y, n, m, at)" for number in bodies)
    lines = native(functions + NATIVE % (SIZES, calls)).splitlines()
    kernels = rutile.compile(functions + "".join(map(WALKER.format, bodies)))
    for (sizes, number), line in zip(itertools.product(SIZES, bodies), lines, strict=True):
        kernel, (most, total), out = kernels[f"k{number}"], map(int, line.split()), rutile.zeros(1, "u4")
        if most < 4096:
            kernel[(2, 3), (4, 2)](*sizes, dev(np.arange(most + 1), "u4"), out)
            assert out.numpy() == total, (bodies[number], sizes)
        if sizes == SIZES[0] and number != 6:  # That one's last row is not full, which its range cannot know.
            assert [variant for _, variant in kernel._loaded] == ["aligned"], bodies[number]
            assert ("exit;" in kernel.ptx()) == (number >= len(AT_LAUNCH)), bodies[number]
        if most >= 0:
            with panics():
                kernel[(2, 3), (4, 2)](*sizes, dev(np.arange(min(most, 4096)), "u4"), out)


@pytest.mark.parametrize(
    "make", [workloads.sgemm_naive, workloads.stencil_2d, workloads.transpose, workloads.sgemm_registers]
)
@pytest.mark.needs_rust
def test_ordinary_launches_need_no_checks(make, monkeypatch):
    monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    work = make(64)
    kernel, out = rutile.load(work.source)[make.__name__], dev(work.output)
    kernel[work.shapes[0]](*work.sizes, *map(dev, work.inputs), out)
    np.testing.assert_allclose(workloads.ends(out.numpy()), work.expected, atol=1e-4)
    assert [variant for _, variant in kernel._loaded] == ["aligned"]
    assert "exit;" not in kernel.ptx()
