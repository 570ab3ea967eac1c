"""Loads that start before their place in the source, or that an earlier iteration has made already."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import rutile
from tests.simt.opt import KERNELS
from tests.support import dev, on_gpu, on_vulkan, panics

SOURCE = KERNELS / "early_loads.rs"


@pytest.fixture
def kernels(monkeypatch):
    if not (on_gpu() or on_vulkan()):
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
        monkeypatch.setenv("RUTILE_CHECK", "1")
    return rutile.load(SOURCE)


def numbers(*shape, below=256):
    return np.random.default_rng(shape).integers(below, size=shape)


@pytest.mark.parametrize(("rows", "steps"), [(12, 10), (3, 1), (1, 0), (0, 0)])
def test_a_stencil_that_marches(kernels, rows, steps):
    x, out, expected = numbers(rows, 5).astype("f8"), dev(np.ones(5)), np.zeros(5)
    for row in range(1, steps + 1):
        expected = 2 * expected + x[row - 1] - 3 * x[row] + 5 * x[row + 1]
    kernels.march(5, steps, dev(x.ravel()), out)
    assert_array_equal(out.numpy(), expected)


@pytest.mark.parametrize(("length", "index"), [(0, 0), (3, 5), (22, 25)])
def test_a_stencil_that_marches_too_far(kernels, length, index):
    with panics(f"the len is {length} but the index is {index}"):
        kernels.march(5, 9, rutile.zeros(length, "f8"), rutile.zeros(1, "f8"))


def test_a_window_that_slides_backwards(kernels):
    x, pattern, out = numbers(40 + 9 + 3), [0, 255, 7, 130], rutile.zeros(40, "u4")
    kernels.slide(9, pattern, dev(x, "u1"), out)
    costs = np.abs(sliding_window_view(x, 4) - pattern).sum(1)
    assert_array_equal(out.numpy(), sliding_window_view(costs[1:], 9).min(1))


def test_a_quotient_that_a_loop_chooses(kernels):
    sizes, turns, out = np.array([2, 8, -4], "f4"), numbers(11), rutile.zeros(3)
    kernels.choose_a_quotient(sizes.tolist(), dev(turns, "u1"), out)
    assert_array_equal(out.numpy(), np.polyval(1 / sizes[turns % 3], 2))


@pytest.mark.needs_rust
def test_what_the_code_does_early(monkeypatch):
    def order(kernel, *names):
        return " ".join(
            re.findall(rf"\b({'|'.join(names)})\.", rutile.load(SOURCE)[kernel].ptx().partition(".entry")[2])
        )

    assert re.fullmatch(r"(ld.global )+div", order("divide_then_load", "ld.global", "div"))
    assert re.fullmatch(r"((rcp|div) )+(ld.global ?)+", order("choose_a_quotient", "ld.global", "rcp", "div"))
    assert "sad" in order("slide", "sad")
    reusing = rutile.load(SOURCE).slide.ptx()
    monkeypatch.setenv("RUTILE_WITHOUT", "reuse_loads")
    assert len(re.findall(r"@%p\d+ ld.global.nc", reusing)) == 3
    assert not re.findall(r"@%p\d+ ld.global.nc", rutile.load(SOURCE).slide.ptx())
