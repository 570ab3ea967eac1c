"""One-line edits to a loop of products keep its schedule on Hopper, and still compute what NumPy does."""

import re

import numpy as np
import pytest

import rutile
from tests.support import dev, panics
from tests.tile import KERNELS

SOURCE = KERNELS / "edits.rs"
EDITS = {"none": 0, "clamp": 1, "division": 2, "reduced bound": 3, "branch on a tile": 4, "continue": 5, "row sums": 6}
X, W = (np.random.default_rng(rows).integers(-2, 3, (rows, columns)) for rows, columns in ((384, 64), (128, 448)))
LENGTHS = [2, 5, -1, 3]


def run(edit, n, **schedule):
    kernel, c = rutile.load(SOURCE).chain.specialize(EDIT=EDITS[edit], warps=8, **schedule), rutile.zeros(X.shape)
    kernel(c, dev(X, "f2"), dev(W, "f2"), dev(LENGTHS, "i4"), n)
    return c.numpy()


def expected(edit, n, x):
    total = np.zeros(x.shape)
    for k in range(max(LENGTHS) if edit == "reduced bound" else W.shape[1] // 64):
        if edit == "continue" and k == n:
            continue
        first, second = np.vsplit(W[:, 64 * k : 64 * k + 64], 2)
        scores = x @ first
        edited = {"clamp": scores.clip(-n, n), "division": np.trunc(scores / n), "row sums": scores + first.sum(1)}
        if edit == "branch on a tile" and scores.max() > n:
            total = -total
        total += edited.get(edit, scores.clip(0)) @ second
    return total


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_computes_what_numpy_does(hopper_device, edit):
    n = 60 if edit == "branch on a tile" else 3
    np.testing.assert_array_equal(run(edit, n), np.vstack([expected(edit, n, x) for x in np.vsplit(X, 3)]))


@pytest.mark.parametrize("schedule", [{"overlap": 0}, {"turns": 1}, {"overlap": 0, "turns": 1}], ids=str)
def test_a_branch_on_a_tile_under_other_schedules(hopper_device, schedule):
    edit = "branch on a tile"
    np.testing.assert_array_equal(
        run(edit, 60, **schedule), np.vstack([expected(edit, 60, x) for x in np.vsplit(X, 3)])
    )


@pytest.mark.parametrize(("edit", "n", "message"), [("division", 0, "divide by zero"), ("clamp", -1, "min > max")])
def test_a_panic_in_a_map_is_reported_and_stalls_no_warp(hopper_device, edit, n, message):
    with panics(f"(?s){message}"):
        run(edit, n)
    np.testing.assert_array_equal(run(edit, 5)[:128], expected(edit, 5, X[:128]))


@pytest.mark.needs_rust
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_keeps_tma_overlap_and_ping_pong(edit):
    ptx = rutile.load(SOURCE).chain.specialize(EDIT=EDITS[edit], warps=8).ptx()
    assert "cp.async.bulk.tensor" in ptx
    assert "wgmma.wait_group.sync.aligned 1" in ptx, "no product runs during the work between the two"
    takes_turns = bool(re.search(r"\bbar(rier)?\.arrive", ptx))
    assert takes_turns == (edit != "branch on a tile"), "warpgroups take turns unless they exchange a reduction"
