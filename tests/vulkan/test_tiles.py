"""What Tile kernels without products need on Vulkan."""

import ml_dtypes
import numpy as np
import pytest

import rutile
from tests.support import TESTS, dev, floats, in_process

SOURCE = TESTS / "vulkan/kernels/tiles.rs"

pytestmark = pytest.mark.needs_vulkan


@pytest.mark.parametrize("in_thread", [1, 8])
def test_a_product_rounds_to_the_nearest_bfloat_or_the_even_one(in_thread):
    ends = np.array([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    bits = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | ends).ravel()
    is_kept = (bits & 0x7F80_0000 != 0) | (bits << 1 == 0)  # A driver may flush subnormal numbers.
    x, out = np.where(is_kept, bits, 0).view("f4"), rutile.zeros(len(bits), ml_dtypes.bfloat16)
    rutile.load(SOURCE).scaled.specialize(N=32 * in_thread, warps=1)(out, dev(x), 1.0)
    found, is_nan = out.numpy(), np.isnan(x)
    np.testing.assert_array_equal(found[~is_nan].view("u2"), x[~is_nan].astype(ml_dtypes.bfloat16).view("u2"))
    assert np.isnan(found[is_nan].astype("f4")).all()


def test_a_loop_on_a_scalar_from_a_tile_needs_no_lockstep(capsys):
    x, out = np.abs(floats(3, 64)) * np.array([[0.001], [1], [900]], "f4"), rutile.zeros((3, 64))
    rutile.load(SOURCE).shrink(out, dev(x))
    halvings = np.ceil(np.log2(x.max(1, keepdims=True))).clip(0)
    np.testing.assert_array_equal(out.numpy(), x / 2**halvings)
    in_process("inspect", SOURCE, "shrink", "--arch", "vulkan", "--stage", "structured")
    listing = capsys.readouterr().out
    assert "spirv.barrier" in listing and "rutile.votes" not in listing
