"""Copies, fills and comparisons of memory: their results against NumPy's, and the width of their accesses."""

import itertools
import re

import numpy as np
import pytest

import rutile
from tests.simt.opt import KERNELS
from tests.support import dev, on_gpu


@pytest.fixture
def copies(monkeypatch):
    if not on_gpu():
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    return rutile.load(KERNELS / "copies.rs")


def widths(kernel):
    """Returns the bits of the kernel's accesses to arrays."""
    found = re.findall(r"(?:ld|st)\.(?:global|shared|local)(?:\.nc)?(?:\.v(\d))?\.[bfsu](\d+)", kernel.ptx())
    return {int(count or 1) * int(bits) for count, bits in found}


def test_a_record_is_copied_by_its_fields(copies):
    x, order = np.arange(45.0).reshape(5, 9), [4, 0, 3, 3]
    out = rutile.zeros((4, 9), "f8")
    copies.gather_records(dev(order, "u4"), dev(x), out)
    np.testing.assert_array_equal(out.numpy(), x[order])
    assert widths(copies.gather_records) == {32, 64}
    assert copies.gather_records.ptx().count("st.global.b64") == 9


def test_a_long_record_goes_through_shared_memory_in_wide_accesses(copies):
    x, out = np.arange(1200, dtype="u2").reshape(4, 300), rutile.zeros((4, 300), "u2")
    copies.through_shared[1, 4](dev(x), out)
    np.testing.assert_array_equal(out.numpy(), x[::-1])
    assert min(widths(copies.through_shared)) == 64


def test_short_arrays_are_compared_and_filled_in_wide_accesses(copies):
    keys, out = np.tile(np.arange(8, dtype="u4"), (10, 1)), dev(np.full((10, 6), 5, "u4"))
    keys[np.arange(1, 9), np.arange(8)] += 1 << 24
    copies.equal_keys(dev(keys), out)
    assert out.numpy().tolist() == [[2**32 - 1] * 6, *[[0] * 6] * 8, [2**32 - 1] * 6]
    assert widths(copies.equal_keys) == {64, 128}


@pytest.mark.parametrize("dtype", ["u1", "u4"])
def test_runs_of_any_start_and_length(copies, dtype):
    plans = list(itertools.product([0, 1, 4, 16, 19], [0, 3, 4, 16, 32], [0, 1, 7, 16, 33, 48]))
    x = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, 80, dtype)
    expected, answers = np.tile(x[::-1], (len(plans), 1)), []
    rows, verdicts = dev(expected), rutile.zeros((len(plans), 3), "i1")
    copies.runs(dev(plans, "u4"), dev(x), rows, verdicts)
    for row, (start, to, length) in zip(expected, plans, strict=True):
        row[to : to + length] = x[start : start + length]
        row[start : start + length] = row[to : to + length].copy()
        ours, theirs = row[to : to + length].tolist(), x[start : start + length].tolist()
        answers.append([ours == theirs, (ours > theirs) - (ours < theirs), (row[:12] == x[:12]).all()])
        row[start // 2 :][: length // 2].view("u1")[:] = length
    np.testing.assert_array_equal(rows.numpy(), expected)
    np.testing.assert_array_equal(verdicts.numpy(), answers)


def test_runs_of_words_take_no_single_bytes_but_for_their_verdicts(copies):
    ptx = copies.runs.specialize(T="u32").ptx()
    assert not re.search(r"ld\S*\.[bsu]8", ptx)
    assert len(re.findall(r"st\.global\S*\.b8", ptx)) == 3
    assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", ptx)
