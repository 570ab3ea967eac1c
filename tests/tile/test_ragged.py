"""Narrowed views, gathers and views of pointers feed pipelined matrix products, which blocks can share."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rutile
from rutile.compiler.targets.nvidia import assembler
from tests.support import dev, panics
from tests.tile import KERNELS

SOURCE = KERNELS / "ragged.rs"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[None, *(pytest.param(arch, marks=pytest.mark.needs_rust) for arch in ("sm_80", "sm_90"))])
def kernels(request, monkeypatch):
    """The kernels on the device at hand, and then with each kind of pipeline, under the checker."""
    if request.param:
        for name, value in {"RUTILE_EMULATE": request.param, "RUTILE_DEVICE": "cpu", "RUTILE_CHECK": "1"}.items():
            monkeypatch.setenv(name, value)
    return rutile.load(SOURCE)


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("f4")


def test_a_segment_never_sees_its_neighbours(kernels):
    offsets, a, b = [0, 5, 5, 330, 341, 405], numbers(405, 64), numbers(405, 64, seed=1)
    a[330:341] = np.nan
    c = rutile.zeros((5 * 64, 64))
    kernels.segments(c, dev(a, "f2"), dev(b, "f2"), dev(offsets, "i4"))
    expected = [a[start:end].T @ b[start:end] for start, end in itertools.pairwise(offsets)]
    assert_array_equal(c.numpy(), np.vstack(expected))


def test_a_product_of_halves_is_stored_anywhere(kernels):
    a, b, out = numbers(128, 64), numbers(64, 56, seed=1), dev(np.full((120, 56), 7, "f2"))
    kernels.shifted_product[1](out, dev(a, "f2"), dev(b, "f2"), 5)
    assert_array_equal(out.numpy(), np.vstack([np.full((5, 56), 7), a[:115] @ b]))


@pytest.mark.needs_rust
def test_a_scattered_product_is_widened_by_shuffles():
    ptx = rutile.load(SOURCE).shifted_product.ptx("sm_90")
    assert "shfl.sync.bfly" in ptx and "st.shared" not in ptx


def test_an_experts_layer_gathers_and_scatters(kernels):
    x, weights, experts = numbers(80, 328), numbers(4, 328, 64, seed=1), [2, 0, 3]
    slots = np.random.default_rng(0).permutation(160)[:150]
    slots[60:64] = -1
    out, expected = dev(np.full((160, 64), 7, "f4")), np.full((160, 64), 7.0)
    kernels.experts[3](out, dev(x, "f2"), dev(weights, "f2"), dev(slots, "i4"), dev(experts, "i4"))
    for position in np.flatnonzero(slots >= 0):
        expected[slots[position]] = x[slots[position] // 2] @ weights[experts[position // 64]]
    assert_array_equal(out.numpy(), expected)


def test_a_closure_computes_the_indices_of_a_gather(kernels):
    a, b, rows = numbers(80, 328), numbers(328, 64, seed=1), np.random.default_rng(0).permutation(240)[:150]
    c, inputs = rutile.zeros((150, 64)), (dev(a, "f2"), dev(b, "f2"), dev(rows, "i4"))
    kernels.divided_rows(c, *inputs, dev([1, 2], "i4"))
    assert_array_equal(c.numpy(), a[rows // 3] @ b)
    with panics("divide by zero"):
        kernels.divided_rows(c, *inputs, dev([2, -2], "i4"))


def test_pages_are_gathered_in_the_loop(kernels):
    a, rows = numbers(50, 64), np.random.default_rng(0).integers(1, 50, 700)
    a[0] = np.nan  # The padding of the indices must not name it.
    c = rutile.zeros((64, 64))
    kernels.pages[2](c, dev(a, "f2"), dev(rows, "i4"), dev([600, 50, 3], "i4"))
    assert_array_equal(c.numpy(), a[rows[:653]].T @ a[rows[:653]])


def test_sums_in_a_loop_stop_at_the_edge(kernels):
    a, b, sums = numbers(256, 32), numbers(32, 3 * 64, seed=1), rutile.zeros((32, 512))
    kernels.sums_in_a_loop.specialize(turns=0)[3](sums[:27], dev(a, "f2"), dev(b, "f2"))
    expected = (a @ b).reshape(32, 8, 3, 4, 2, 4, 2).sum(2).transpose(0, 2, 1, 4, 3, 5).reshape(32, 512)
    assert_array_equal(sums.numpy(), expected * (np.arange(32) < 27)[:, None])


def test_a_view_of_a_pointer(kernels):
    a, c = numbers(300, 64), rutile.zeros((64, 64))
    kernels.through_a_view(c, dev(a, "f2"), 290)
    assert_array_equal(c.numpy(), a[:290].T @ a[:290])


def test_a_product_split_along_k(kernels):
    a, b, before = numbers(100, 232), numbers(232, 72, seed=1), numbers(100, 72, seed=2)
    c, factors = dev(before), (dev(a, "f2"), dev(b, "f2"))
    kernels.split_k(c, *factors, -1)
    assert_array_equal(c.numpy(), before + a @ b)
    for step in (0, 5):
        with panics(f"step {step} is bad"):
            kernels.split_k(c, *factors, step)


def test_parts_are_combined_in_order_and_keep_their_padding(kernels):
    digits, sums = rutile.zeros(1, "i4"), rutile.zeros(128, "i4")
    kernels.split_in_order(digits, sums, dev(np.arange(1, 51), "i4"))
    assert digits.numpy().tolist() == [1234]
    assert sums.numpy().tolist() == [*range(1, 51), *[-1] * 50, *range(1, 29)]


def test_every_part_gets_the_total_and_only_one_block_goes_on(kernels):
    x, out, visits = np.arange(300, dtype="i4"), rutile.zeros(300, "i4"), rutile.zeros(1, "i4")
    kernels.split_and_share[1](out, visits, dev(x))
    assert_array_equal(out.numpy(), x - x.sum())
    assert visits.numpy()[0] == 1


def test_a_part_may_panic_before_or_after_the_blocks_meet(kernels):
    out = rutile.zeros(5, "u1")
    for early, late, message in [(0, -1, "0 is early"), (3, -1, "3 is early"), (-1, 4, "4 is late")]:
        with panics(message):
            kernels.split_and_panic[1](out, early, late)
    kernels.split_and_panic[1](out, -1, -1)
    assert out.numpy().tolist() == [31] * 5


NARROW_BLOCKS = {"warps": 2, "resident": 16}


@pytest.mark.parametrize("hint", [(1, 3, 100), (2, -9, 1 << 30), (-1, 0, 64), (1 << 30, 1 << 30, -5)])
def test_rows_that_fit_only_as_halves_and_hints_that_miss(kernels, hint):
    x, out = numbers(3, 4096), rutile.zeros((3, 4096), "f2")
    kernels.wide_rows.specialize(**NARROW_BLOCKS)(out, dev(x, "f2"), *hint)
    np.testing.assert_allclose(out.numpy(), (x - 3) / (x - 3).mean(1, keepdims=True), rtol=1e-3)


@pytest.mark.needs_rust
def test_halves_are_widened_again_and_not_spilled():
    ptx = rutile.load(SOURCE).wide_rows.specialize(**NARROW_BLOCKS).ptx("sm_90")
    assert assembler.assemble(ptx, "sm_90").spilled_bytes <= 16
    assert ptx.count("cp.async.bulk.prefetch") > rutile.load(SOURCE).split_and_share.ptx("sm_90").count("bulk.prefetch")
    assert "st.async" in rutile.load(SOURCE).split_and_share.ptx("sm_90")


@pytest.mark.needs_rust
def test_a_kernel_that_writes_before_its_split_stays_in_one_block(monkeypatch):
    for name, value in {"RUTILE_EMULATE": "sm_90", "RUTILE_DEVICE": "cpu"}.items():
        monkeypatch.setenv(name, value)
    total, visits = rutile.zeros(1, "i4"), rutile.zeros(1, "i4")
    with pytest.warns(UserWarning, match="one after another.*every block would write or print at ragged.rs"):
        rutile.load(SOURCE).split_after_a_sum(total, visits)
    assert (total.numpy()[0], visits.numpy()[0]) == (6, 1)
    with pytest.warns(UserWarning, match="one after another.*might read what is written at ragged.rs"):
        rutile.load(SOURCE).split_and_read_an_output(total, visits)
    assert (total.numpy()[0], visits.numpy()[0]) == (1, 1 + 4 * 4 * 6)
    with pytest.warns(UserWarning, match="one after another.*might share the cell at ragged.rs"):
        rutile.load(SOURCE).split_with_a_counter(total)
    assert total.numpy()[0] == 12345


@pytest.mark.needs_rust
def test_they_take_the_fast_instructions():
    kernels = rutile.load(SOURCE)
    wanted = {
        "segments": ["cp.async.cg", "cp.async.bulk.tensor"],
        "experts": ["cp.async.cg", "cp.async.bulk.tensor", "st.relaxed.gpu.global.v2"],
        "divided_rows": ["cp.async.cg", "cp.async.bulk.tensor"],
        "pages": ["cp.async.cg", "red.relaxed.gpu.global.add.v2.f32"],
        "through_a_view": ["cp.async.cg"],
        "split_k": [".reqnctapercluster 3", "mapa"],
    }
    for name, instructions in wanted.items():
        ptx = kernels[name].ptx(arch="sm_90")
        assert [each for each in ("wgmma.mma_async", *instructions) if each not in ptx] == [], name
        assert assembler.assemble(ptx, "sm_90").spilled_bytes == 0, name
    assert "cp.reduce.async.bulk" in kernels.sums_in_a_loop.specialize(turns=0).ptx(arch="sm_90")
    assert kernels.experts.ptx(arch="sm_80").count("ld.global.nc.v4") == 0, "its gather is not pipelined"
