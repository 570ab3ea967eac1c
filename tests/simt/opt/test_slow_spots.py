"""What `rutile inspect` points at, and code that once was slow for no reason."""

import re

import numpy as np
import pytest

import rutile
from rutile.compiler.targets.nvidia import assembler, slow_spots
from tests.simt.opt import KERNELS
from tests.support import dev, in_process, line_of, on_gpu, panics

pytestmark = pytest.mark.needs_rust
SOURCE = KERNELS / "slow_spots.rs"


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


@pytest.mark.parametrize(
    ("kernel", "what", "code"),
    [
        ("stack", "uses an array in local memory", "counts[each as usize] += 1"),
        ("checksum", "loops over single bytes", "for &byte in text"),
        ("crowded", "spills registers", "sums[k] * each"),
    ],
)
def test_inspect_names_the_line(kernel, what, code, capsys):
    in_process("inspect", SOURCE, kernel, "--arch", "sm_90")
    ((found, places),) = re.findall(r"slow: it (.*) at (.*)", capsys.readouterr().out)
    assert found == what
    assert f"slow_spots.rs:{line_of(SOURCE, code)}" in places.split(", ")


def test_a_sine_and_a_cosine_share_one_reduction_which_is_no_slow_spot(kernels, capsys):
    in_process("inspect", SOURCE, "turn", "--arch", "sm_90", "--stage", "ptx")
    listing = capsys.readouterr().out
    assert "slow:" not in listing
    assert listing.count("cvt.rni.s32.f32") == 1
    angles = np.array([0, 0.5, -2, 100, 1e6, 1e30], "f4")
    kernels.turn(out := dev(angles))
    np.testing.assert_allclose(out.numpy(), np.sin(angles.astype("f8")) - np.cos(angles.astype("f8")), atol=3e-7)


def test_an_iterator_has_as_many_loads_in_flight_as_a_loop_over_indices(kernels):
    counts = [len(re.findall(r"@%p\d+ ld\.global\.nc", kernels[name].ptx())) for name in ("by_index", "by_iterator")]
    assert counts == [8, 8]
    assert len(re.findall(r"@%p\d+ ld\.global\.nc", kernels.by_steps.ptx())) >= 4
    assert kernels.by_chunks.ptx().count("ld.global.nc") >= 8


def test_a_batched_loop_with_a_branch_loads_whole_elements_and_does_not_spill(kernels):
    ptx = kernels.forces.ptx()
    assert len(re.findall(r"@%p\d+ ld\.global\.nc\.v4", ptx)) == 4
    _, registers, _, _, spilled = assembler.assemble(ptx, "sm_90")
    assert (registers <= 64, spilled, ".maxntid" in ptx) == (True, 0, False)


def test_a_field_that_is_used_under_a_branch_is_loaded_with_the_others(kernels):
    assert len(re.findall(r"ld\.global", kernels.lit.ptx())) == 1
    x, out = np.array([[1, 2, 3, 4], [-1, 2, 5, 9], [4, 1, 0, 16]], "f4"), rutile.zeros(3, "f4")
    kernels.lit(dev(x), out)
    assert out.numpy().tolist() == [2, 0, 4]


def test_floats_saturate_to_integers_as_in_rust(kernels):
    x = np.array([0, -0.9, 1.9, -1.9, 200.5, -200.5, 7e4, -7e4, 3e9, -3e9, 1e19, -1e30, np.inf, -np.inf, np.nan], "f4")
    out = rutile.zeros((len(x), 2, 8), "u8")
    kernels.saturate(dev(x), dev(x, "f8"), out)
    limits = [np.iinfo(sign + size) for size in "1248" for sign in "ui"]
    whole = [int(each) for each in np.nan_to_num(x)]
    expected = [[[min(max(each, limit.min), limit.max) % 2**64 for limit in limits]] * 2 for each in whole]
    assert out.numpy().tolist() == expected


def test_spills_are_found_in_a_listing_that_does_not_mark_them(kernels):
    listing = assembler.disassemble(assembler.assemble(kernels.crowded.ptx(), "sm_90", keeps_lines=True).cubin)
    lines = slow_spots.spills(listing.replace("SpillRefill", ""))
    assert line_of(SOURCE, "sums[k] * each") in [line.number for line in lines]


def loop_headers(ptx):
    """Finds the labels that a depth-first walk comes back to."""
    lines = re.findall(r"^(\$L__BB\w+):|^\s*(@\S+\s+)?(?:bra\S*\s+(\$L__BB\w+)|ret|exit);", ptx, re.MULTILINE)
    places, seen, headers = {label: at for at, (label, *_) in enumerate(lines)}, set(), set()

    def walk(at, path):
        if at in path:
            headers.add(lines[at][0])
        elif at < len(lines) and at not in seen:
            seen.add(at)
            label, condition, target = lines[at]
            if target:
                walk(places[target], path | {at})
            if label or condition:
                walk(at + 1, path | {at})

    walk(0, frozenset())
    return headers


def test_a_continue_makes_no_inner_loop(kernels):
    heap, out = np.sort(np.random.default_rng(0).random(64, "f4")), rutile.zeros(3, "f4")
    kernels.least_leaf(dev(heap), out)
    assert out.numpy().tolist() == [heap[32:].min(), heap[32:48].min(), heap[48:].min()]
    assert len(loop_headers(kernels.least_leaf.ptx("sm_80"))) == 1


@pytest.fixture
def optimised(monkeypatch):
    """Without a GPU, the CPU device runs code that has had the same optimisations."""
    if not on_gpu():
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    return rutile.load(SOURCE)


def test_a_loop_that_skips_and_takes_is_unrolled(optimised):
    x, out = np.arange(50, dtype="f4"), rutile.zeros(4, "f4")
    optimised.by_skip_and_take[1, 4](21, dev(x), out)
    assert out.numpy().tolist() == [x[21 * i :][:21].sum() for i in range(4)]
    assert re.search(r"(ld\.global\.nc((?!bra).)*){4}", optimised.by_skip_and_take.ptx(), re.DOTALL)


def test_the_index_from_a_clamped_float_needs_no_check(optimised):
    at = np.array([-3, -0.5, 0.49999997, 2.5, 6.9995, 7, 8388609, np.nan], "f4")
    table, out = np.arange(8, dtype="f4") ** 2, rutile.zeros(8, "f4")
    optimised.sample(8, 1, dev(at), dev(table), out)
    near = sum(table[np.clip(at[:-1] + step, 0, 6.999).astype(int) + 1] for step in (-1, 0, 1))
    expected = table[np.clip(at[:-1], 0, 7).astype(int)] + near + [-3, -1, 0, 3, 7, 7, 8388609]
    np.testing.assert_array_equal(out.numpy(), [*expected, np.nan])
    assert not re.search(r"exit;|cvt\.rzi\.u64", optimised.sample.ptx())
    with panics("the len is 7 but the index is 7"):
        optimised.sample(8, 1, dev(at), dev(table[:7]), out)


def test_a_short_array_is_in_registers_whatever_its_index(optimised):
    x, out = np.array([9, 4, 12, 1, 7, 6, 30], "u4"), rutile.zeros((1, 4), "u4")
    optimised.least_four(dev(x), out)
    assert out.numpy().tolist() == [[1, 4, 6, 107]]
    assert ".local" not in optimised.least_four.ptx()


def test_a_loop_of_one_or_two_steps_is_no_loop(optimised):
    x, out = np.arange(72, dtype="f4"), rutile.zeros(64, "f4")
    optimised.halo(dev(x), out)
    assert out.numpy().tolist() == (x[:64] + x[8:]).tolist()
    assert not loop_headers(optimised.halo.ptx("sm_80"))


def test_a_view_has_no_checks_and_any_strides(optimised):
    x = np.arange(96, dtype="f4").reshape(8, 12)
    for view in (lambda a: a, lambda a: a[::2, 4:9], lambda a: a[::-1], lambda a: a.swapaxes(0, 1), lambda a: a[:, :1]):
        optimised.row_sums(view(dev(x)), out := rutile.zeros(len(view(x)), "f4"))
        assert out.numpy().tolist() == view(x).sum(1).tolist()
    assert "exit;" not in optimised.row_sums.ptx()


def walked(x, root, peek):
    stack, depth, total = [(root, 1)] + [(0, 0)] * 39, 1, 0
    while depth:
        depth -= 1
        node, level = stack[depth]
        total += x[node] * level + (stack[depth + peek][1] if peek else 0)
        for child in range(2 * node + 1, min(2 * node + 3, len(x))):
            stack[depth], depth = (child, level + 1), depth + 1
    return total


@pytest.mark.parametrize("peek", [0, 1])
def test_a_stack_is_filled_only_if_it_reads_more_than_it_pushed(optimised, peek):
    x, out, kernel = np.arange(100, dtype="u4"), rutile.zeros(40, "u4"), optimised.walk.specialize(PEEK=peek)
    kernel(dev(x), out)
    assert out.numpy().tolist() == [walked(x, root, peek) for root in range(40)]
    assert (len(re.findall(r"st\.local", kernel.ptx())) > 10) == bool(peek)


def test_lanes_meet_again_after_a_loop_that_can_panic(kernels):
    sass = assembler.disassemble(assembler.assemble(kernels.walk.specialize(PEEK=0).ptx("sm_90"), "sm_90").cubin)
    before_store = sass[: sass.index("STG")]
    assert before_store.count("BSSY") == before_store.count("BSYNC") > 0


def test_a_window_of_a_subslice_is_loaded_as_global_memory(kernels):
    assert not re.search(r"\bld\.b32", kernels.by_windows.ptx())


def test_a_loop_with_many_loads_may_use_more_than_32_registers(kernels):
    assert assembler.assemble(kernels.weighted_blocks.ptx("sm_90"), "sm_90").registers > 32
