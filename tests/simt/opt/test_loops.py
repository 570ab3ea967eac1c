"""The optimisations of SIMT kernels. Generated loops run against native Rust, panics included, with each on and off.

RUTILE_TEST_SEEDS asks for more seeds.
"""

import os
import re

import numpy as np
import pytest

import rutile
from rutile import settings
from rutile.runtime.arguments import binding
from rutile.runtime.device import grids
from tests.simt.opt import KERNELS
from tests.simt.opt.against_native import compare, compile_for_a_gpu
from tests.simt.opt.loop_generator import LOOPS, PRELUDE, Generator
from tests.support import TESTS, dev, panics

FORMS = len(LOOPS) + 3
CASES = [(0, 0, 400), (1, 2, 400), (8, 2, 2500), (23, 3, 2500), (23, 0, 64), (13, 2, 22), (9, 5, 10)]
"""`n`, `m`, and the length of each array."""
CHANGED_BY = {
    "straightening": 3,
    "settling": 0,
    "widening": len(LOOPS) + 1,
    "hoisting": 3,
    "narrowing": 2,
    "batching": 9,
    "registers": 13,
    "flattening": 17,
    "merging": 7,
}
"""A form whose code each optimisation changes, with the first seed. The missing ones have test files of their own."""


def trials():
    """What to leave out, and from which kernels."""
    each = [*settings.OPTIMISATIONS, ",".join(settings.OPTIMISATIONS)]
    yield 0, "", range(FORMS)
    yield from ((0, name, [CHANGED_BY[name]]) for name in CHANGED_BY)
    yield 0, each[-1], [2, 9, len(LOOPS) + 1]
    for seed in range(1, int(os.environ.get("RUTILE_TEST_SEEDS", "1"))):
        yield from ((seed, names, range(FORMS)) for names in ("", each[seed % len(each)]))


@pytest.mark.parametrize(("seed", "without", "forms"), list(trials()))
def test_results_and_panics_are_those_of_native_rust(seed, without, forms, monkeypatch):
    monkeypatch.setenv("RUTILE_WITHOUT", without)
    generator = Generator(seed)
    functions = PRELUDE + "".join(generator.function(form, form) for form in range(FORMS))
    compare(functions, forms, CASES, monkeypatch, in_groups=range(len(LOOPS), FORMS))


@pytest.fixture
def loops(monkeypatch):
    return compile_for_a_gpu((KERNELS / "loops.rs").read_text(), monkeypatch)


def sums_or_panics(kernel, values, places, length):
    """With one thread, which adds `x[place]` for each of the places."""
    x, out = np.arange(1, length + 1, dtype="u4"), rutile.zeros(1, "u4")
    outside = next((number for number, place in enumerate(places) if not 0 <= place < length), None)
    if outside is None:
        kernel(*values, dev(x), out)
    else:
        with panics(f"the len is {length} but the index is {places[outside] % 2**64}"):
            kernel(*values, dev(x), out)
    assert out.numpy() == sum(place + 1 for place in places[:outside]), (values, length)


@pytest.mark.parametrize(("start", "end", "step"), [(0, 40, 8), (3, 41, 1), (5, 6, 9), (9, 2, 3), (2, 100, 7)])
def test_a_stepped_loop_needs_only_its_last_element(loops, start, end, step):
    places = range(start, end, step)
    for length in {max(places, default=0), max(places, default=0) + 1, end}:
        sums_or_panics(loops.stepped, (start, end, step - 1), places, length)


@pytest.mark.parametrize(
    ("first", "stride", "count"),
    [(0, 1, 30), (29, -1, 30), (28, -1, 30), (4, 0, 9), (-1, 2, 5), (3, 2**30, 5), (3, -(2**31), 3), (7, 3, -2)],
)
def test_hoisted_checks_see_both_ends_and_a_wrap_between_them(loops, first, stride, count):
    places = [(first + k * stride + 2**31) % 2**32 - 2**31 for k in range(count)]
    for length in (29, 30):
        sums_or_panics(loops.strided, (first, stride, count), places, length)


@pytest.mark.parametrize("count", range(10))
def test_a_batch_stops_at_whichever_round_panics(loops, count):
    for places in ([*range(count)], [*range(count), 2**32 - 1, 0, 2**31, 1]):
        sums_or_panics(loops.gathered, (dev(places, "u4"),), places, 12)


@pytest.mark.parametrize(
    ("n", "m"), [(2, 5), (2**31 - 4, 2**31), (2**31 - 2, 2**31), (2**31, 2**31), (2**32 - 2, 2**32 + 1), (5, 2**32)]
)
def test_sizes_on_either_side_of_32_bits(loops, n, m):
    seed, out = 2**63 + 12345, rutile.zeros(4, "u8")
    loops.sized(n, m, seed, out)
    expected = [sum((2 * n + k) // 3 if k + n < m else seed % (k + 2) for k in range(3 + i)) for i in range(4)]
    assert out.numpy().tolist() == expected
    assert ("general" in [variant for _, variant in loops.sized._loaded]) == (m > 2**31 or 2 * n + 5 >= 2**32)


def test_a_long_local_array_is_in_registers(loops):
    x, out, totals = np.array([7, 2**31 + 5, 99], "u4"), rutile.zeros(1, "u4"), np.zeros(128, "u4")
    loops.local_array(dev(x), out)
    for value in x:
        totals = totals * 3 + (value >> np.arange(128, dtype="u4") % 32) + np.arange(128, dtype="u4")
    assert out.numpy() == sum(int(total) * 5**power for power, total in enumerate(totals[::-1])) % 2**32
    assert ".local" not in loops.local_array.ptx()


def test_what_the_optimisations_leave_in_the_ptx(loops):
    assert "exit;" not in loops.stepped.ptx()
    assert not re.search(r"setp\S*64|div\.u64", loops.stepped.ptx())
    assert re.search(r"(ld\.global\.nc((?!bra).)*){4}", loops.strided.ptx(), re.DOTALL)
    ahead = [len(re.findall(r"@%p\d+ ld\.global\.nc", kernel.ptx())) for kernel in (loops.strided, loops.gathered)]
    assert ahead == [0, 8]


@pytest.mark.parametrize(
    ("length", "best", "block"), [(1 << 20, 256, 256), (1 << 20, 128, 128), (20_000, 256, 128), (1000, 256, 64)]
)
def test_an_inferred_block_suits_the_gpu(loops, length, best, block):
    kernel, (code, _) = loops.sized._kernel, loops.sized._code(["sm_90"], "aligned")
    given = bytes(binding.bind(kernel, (1, 2, 3, np.zeros(length, "u8"))).buffer)
    plan = grids.in_smaller_blocks(kernel, code, given, grids.plan(kernel, given, None), grids.Room(best, 132))
    assert plan.shape[:2] == ((-(-length // block), 1, 1), (block, 1, 1))


def test_each_optimisation_has_both_its_documented_names(monkeypatch):
    section = (TESTS.parent / "docs/simt.md").read_text().split("## What makes a kernel fast")[1].split("\n## ")[0]
    names = re.findall(r"\| `(\w+)`, `(\w+)` \|", section)
    assert sorted(short for _, short in names) == sorted(settings.OPTIMISATIONS)
    for name, short in names:
        for given in (name, short, f"{name},{short}"):
            monkeypatch.setenv("RUTILE_WITHOUT", given)
            assert settings.without() == (short,)


def test_an_unknown_optimisation_is_named(monkeypatch):
    monkeypatch.setenv("RUTILE_WITHOUT", "widening,inlining")
    with pytest.raises(rutile.SetupError, match=r"names 'inlining'; the optimisations are .*batching"):
        rutile.compile("")


TWO_LOOPS = """
#[kernel]
pub fn sums(n: usize, places: &[u32], x: &[u32], y: &[u32], out: &mut [u32]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let (mut j, mut sum) = (i, 0u32);
        while j < n / 2 { sum += x[places[j] as usize]; j += 1; }
        while j < n { sum += y[places[j] as usize]; j += 1; }
        out[i] = sum;
    }
}
"""


@pytest.mark.needs_rust
def test_a_batched_loop_starts_from_the_variables_of_another(monkeypatch):
    monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    places, x, out = np.arange(23, dtype="u4") * 7 % 29, np.arange(1, 30, dtype="u4"), np.zeros(4, "u4")
    rutile.compile(TWO_LOOPS, device="cpu").sums(23, places, x, 100 * x, out)
    assert out.tolist() == [x[places[i:11]].sum() + 100 * x[places[11:]].sum() for i in range(4)]
