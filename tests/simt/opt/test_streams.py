"""What the PTX back end does about memory and bytes: prefetches, unaligned words, and the channels of pixels."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rutile
from tests.simt.opt import KERNELS
from tests.support import dev, on_gpu, on_vulkan, panics

pytestmark = pytest.mark.needs_rust
PREFETCH = "cp.async.bulk.prefetch"


@pytest.fixture
def kernels(monkeypatch):
    if not (on_gpu() or on_vulkan()):
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    return rutile.load(KERNELS / "streams.rs")


@pytest.mark.parametrize("shape", [(1, 1), (5, 33), pytest.param((2051, 1301), marks=pytest.mark.needs_gpu)])
def test_a_stencil_whose_neighbours_are_all_guarded(kernels, shape):
    x, out = np.random.default_rng(0).integers(99, size=shape).astype("f4"), rutile.zeros(np.prod(shape), "f4")
    kernels.smooth(*shape[::-1], dev(x.ravel()), out)
    steps = [(0, -1), (0, 0), (0, 1), (-1, 0), (-1, 1), (1, -1)]
    expected = sum(np.roll(np.pad(x, 1), (-down, -across), (0, 1)) for down, across in steps)
    assert_array_equal(out.numpy(), expected[1:-1, 1:-1].ravel())


def test_a_guard_on_a_remainder_does_not_cost_the_aligned_variant(kernels):
    kernels.rises(3, dev([1, 2, 4, 8, 16, 32], "f4"), out := rutile.zeros(6, "f4"))
    assert out.numpy().tolist() == [1, 2, 0, 8, 16, 0]
    assert [variant for _, variant in kernels.rises._loaded] == ["aligned"]


def test_products_past_32_bits_do_not_cost_the_aligned_variant(kernels):
    n, m = 100_000, 70_001
    kernels.resample(n, m, dev(np.arange(m), "f4"), out := rutile.zeros(n, "f4"))
    assert_array_equal(out.numpy(), np.arange(n) * m // n + np.arange(n) * 48_271 % m)
    assert [variant for _, variant in kernels.resample._loaded] == ["aligned"]


def test_only_a_sweep_on_hopper_is_prefetched(kernels):
    assert kernels.smooth.ptx("sm_90").count(PREFETCH) == 1
    assert PREFETCH not in kernels.smooth.ptx("sm_80") + kernels.gather.ptx("sm_90")


@pytest.mark.parametrize("length", [56, 57, 58, 59])
def test_words_at_every_alignment_up_to_the_last_byte(kernels, length):
    text, out, expected = np.random.default_rng(0).bytes(length), rutile.zeros(length + 1, "u8"), []
    kernels.suffixes(dev(np.arange(length + 1), "u4"), dev(list(text), "u1"), out)
    for start in range(length + 1):
        mixed = 0
        for at in range(start, length - 12, 13):
            words = (int.from_bytes(text[at + first : at + end], "little") for first, end in [(1, 9), (9, 13)])
            mixed = (mixed * 31 + text[at]) * 33 + sum(words)
        expected.append(mixed % 2**64)
    assert out.numpy().tolist() == expected
    assert "ld.global.nc.b32" in kernels.suffixes.ptx("sm_90").partition("ld.global.nc.b32")[2]


@pytest.mark.parametrize("gain", [0.125, 2.5, np.nan])
def test_channels_are_clamped_as_in_rust(kernels, gain):
    pixels, out = (np.arange(256)[:, None] + [0, 50, 100, 150]).astype("u1"), rutile.zeros((256, 4), "u1")
    kernels.brighten(gain, dev(pixels), out)
    r, g, b, a = (pixels.T - 100.0) * gain
    expected = np.nan_to_num(np.clip([r, g, np.clip(b, 1, 254), a**3], 0, 255)).astype("u1")
    assert_array_equal(out.numpy(), expected.T)
    assert "cvt.rn.f32.u16" not in kernels.brighten.ptx("sm_90")


def test_loads_that_wait_for_shuffles_are_batched(kernels):
    counts, places, x = [0, 1, 3, 4, 5, 32], np.arange(192, dtype="u4") % 7, np.arange(7 * 64, dtype="u4") ** 2
    kernels.bags(dev(counts, "u4"), dev(places), dev(x), out := rutile.zeros(192, "u4"))
    expected, rows = np.zeros((6, 32), "u4"), x.reshape(7, 2, 32).sum(1, "u4")
    for sums, own, count in zip(expected, places.reshape(6, 32), counts, strict=True):
        for source in range(count):
            sums[:] = 3 * sums + rows[own[source]] + own[np.arange(32) ^ source]
    assert_array_equal(out.numpy(), expected.ravel())
    assert len(re.findall(r"@%p\d+ ld\.global\.nc", kernels.bags.ptx("sm_90"))) == 4
    with panics() as caught:  # Only the last lane of the last warp, in its third iteration.
        kernels.bags(dev([0] * 5 + [9], "u4"), dev(np.arange(192) == 162, "u4"), dev(x[:127]), out)
    assert caught.value.message == "index out of bounds: the len is 127 but the index is 127"
    assert caught.value.thread[0] == 63
