"""Every kind of plan for `ops.matmul` gives NumPy's product, and the choice among them is sensible."""

import math

import numpy as np
import pytest

from rutile import ops
from rutile.ops.matmuls import choice
from rutile.ops.matmuls.candidates import vector_plan
from rutile.ops.matmuls.plans import Plan
from rutile.ops.matmuls.problems import Problem, alignment
from rutile_benchmarks.parts.shapes import random_shapes
from tests.support import dev

pytestmark = pytest.mark.filterwarnings("error")

SMALL, LARGE = {"BM": 4, "BN": 32, "BK": 64, "tma": 0, "warps": 4}, {"BM": 64, "BN": 64, "BK": 64}


def integers(*shape, seed=0):
    """Their sums are exact in any order, and in `float16`."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("f2")


def problem(rows, columns, depth, alignment=128, kind="bf16"):
    return Problem(kind, 1, rows, columns, depth, (alignment,) * 3, 132)


@pytest.mark.parametrize(
    ("tiling", "share", "pads"),
    [(SMALL, 2, False), (SMALL | {"PARTS": 4}, 0, False), (LARGE, 0, True), (LARGE, 3, True)],
    ids=["workspace", "cluster", "padded", "padded with a workspace"],
)
def test_a_plan_multiplies_unaligned_and_transposed_factors(hopper_device, tiling, share, pads):
    a, b, c = integers(2, 5, 301), integers(2, 67, 301, seed=1), dev(np.full((2, 5, 67), np.nan, "f2"))
    Plan("f16", tuple(tiling.items()), share, (pads, pads))(c, dev(a), dev(b).swapaxes(1, 2))
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b.astype("f8").swapaxes(1, 2))


@pytest.mark.parametrize(("tiling", "columns"), [(SMALL, 134), (LARGE | {"EXTRA": 32}, 136)], ids=["words", "wide"])
def test_a_plan_multiplies_rows_of_an_even_length(hopper_device, tiling, columns):
    a, b, c = integers(2, 70, columns), integers(2, columns, columns, seed=1), dev(np.full((2, 70, columns), 9, "f2"))
    Plan("f16", tuple(tiling.items()))(c, dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 37, 23), (3, 1, 9001)])
def test_a_small_product_with_a_vector(hopper_device, rows, columns, depth):
    a, b = integers(2, rows, depth), integers(2, depth, columns, seed=1)
    assert ("BN", 1) in choice.choose(problem(rows, columns, depth)).tiling
    np.testing.assert_array_equal(ops.matmul(dev(a), dev(b)).numpy(), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("rows", [1, 88], ids=["a vector", "a wide tile"])
def test_a_plan_for_the_transposed_product(hopper_device, rows):
    a, b, c = integers(2, rows, 136), integers(2, 136, 72, seed=1), dev(np.full((2, rows, 72), np.nan, "f2"))
    plan = vector_plan("f16", 32, 32, 8) if rows == 1 else Plan("f16", (*LARGE.items(), ("EXTRA", 32)))
    plan._replace(transposes=True)(c, dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("side", [16, 24])
def test_many_small_products_take_one_block_each(hopper_device, side):
    plan = choice.choose(problem(side, side, side, alignment=16, kind="f16")._replace(batch=4096))
    assert min(dict(plan.tiling)[name] for name in ("BM", "BN")) >= side
    a, b, c = integers(3, side, side), integers(3, side, side, seed=1), dev(np.zeros((3, side, side), "f2"))
    plan(c, dev(a), dev(b))
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b.astype("f8"))


def test_a_long_k_in_single_precision(hopper_device):
    a, b = integers(3, 2050).astype("f4"), integers(2050, 5, seed=1).astype("f4")
    assert choice.choose(problem(3, 5, 2050, kind="f32")).share
    np.testing.assert_array_equal(ops.matmul(dev(a), dev(b)).numpy(), a @ b)


def test_the_alignment_is_that_of_the_rows():
    x = dev(np.zeros((1, 4, 136), "f2"))
    views = [
        x.reshape((1, 1, 544)),
        x,
        x[:, :, 8:],
        x[:, :, 1:9],
        x[:, :, :7],
        x[:, :, 2:],
        x[:, :, ::2],
        x.swapaxes(1, 2),
    ]
    assert [min(alignment(view), 16) for view in views] == [16, 16, 16, 1, 1, 4, 1, 16]


def test_the_choice_follows_the_shape():
    assert choice.choose(problem(4096, 4096, 4096))[2:4] == (0, (False, False))
    assert choice.choose(problem(4097, 4097, 4097, alignment=1))[2:4] == (0, (True, True))
    assert choice.choose(problem(3, 50001, 4097, alignment=1)).pads == (False, False)
    assert choice.choose(problem(5, 5, 60000, alignment=1)).share
    assert not choice.choose(problem(5, 5, 60000, alignment=1)._replace(is_contiguous=False)).share


@pytest.mark.parametrize("alignment", [1, 16, 128])
def test_every_shape_has_a_plan_with_a_small_workspace(alignment):
    for rows, columns, depth in [*random_shapes(0, 100), (1, 1, 1), (0, 4, 4), (4, 4, 0), (1 << 30, 1, 2)]:
        plan = choice.choose(problem(rows, columns, depth, alignment))
        parts = math.ceil(depth / dict(plan.tiling)["BK"] / plan.share) if plan.share else 0
        assert 4 * parts * rows * columns <= 1 << 27


@pytest.mark.needs_gpu
@pytest.mark.filterwarnings("default")
def test_blocks_of_a_cluster_may_end_straight_after_their_last_product():
    """The last tile of each row has nothing to store, so a block's last release is about its last instruction."""
    a, b = integers(1, 18785, 48), integers(1, 48, 256, seed=1)
    plan, c = Plan("f16", (*LARGE.items(), ("EXTRA", 32))), dev(np.zeros((1, 18785, 204), "f2"))
    factors = dev(a), dev(b)
    for _ in range(20_000):
        plan(c, *factors)
    np.testing.assert_array_equal(c.numpy(), a.astype("f4") @ b[:, :, :204].astype("f4"))
