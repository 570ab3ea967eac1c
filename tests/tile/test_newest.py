"""What cutile 0.5 has beyond the older interface: globals, parts of mapped outputs, raw views and a few functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rutile
from rutile import partition
from tests.support import dev, floats, panics, verdicts
from tests.tile import KERNELS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def newest():
    return rutile.load(KERNELS / "newest.rs")


@pytest.mark.usefixtures("hopper_device")
def test_a_global_is_updated_once_by_each_block_and_keeps_its_value():
    kernels, out, total = rutile.load(KERNELS / "newest.rs"), rutile.zeros(20 * 256, "i4"), rutile.zeros(1, "f4")
    for first in (5, 100):
        kernels.draw(out)
        assert_array_equal(np.sort(out.numpy().reshape(20, 256), axis=0).T, [2 * (first + np.arange(20))] * 256)
        kernels.reset(total)
    assert total.numpy() == 0.5 + 2 * sum(range(20))


def deal(kernel, order, ranges, blocks=5, skew=0, shape=(3, 7, 10)):
    a, b = dev(np.full((3, 7, 10), -1), "i4"), dev(np.full(shape, -1), "f4")
    kernel(partition(a, map=order, blocks=blocks), partition(b, map=order, blocks=blocks), ranges, skew)
    return a.numpy(), b.numpy()


@pytest.mark.parametrize("ranges", [[(1, 1), (2, 3), (1, 2)], [(0, -1), (1, -1), (1, 4)], [(0, 3), (7, 0), (0, 5)]])
def test_tiles_in_a_box_stay_with_their_blocks(newest, ranges):
    some, every = deal(newest.within, (1, 3, 2), ranges)
    places = sorted(np.ndindex(3, 7, 5), key=lambda at: (at[0], at[1] // 3, at[2] // 2, at[1], at[2]))
    assert [every[x, y, 2 * z] for x, y, z in places] == [number % 5 for number in range(len(places))]
    box = tuple(
        slice(size * start, None if count == -1 else size * (start + count))
        for size, (start, count) in zip((1, 1, 2), ranges, strict=True)
    )
    expected = np.full_like(some, -1)
    expected[box] = every[box]
    assert_array_equal(some, expected)


@pytest.mark.parametrize("blocks", [4, None])
def test_an_owned_axis_goes_to_one_block(newest, blocks):
    some, every = deal(newest.within, (1, 1, 0), [(0, -1)] * 3, blocks)
    owners = np.arange(21).reshape(3, 7, 1) % (blocks or 21)
    assert_array_equal(some, np.broadcast_to(owners, some.shape))
    assert_array_equal(every, np.where(np.arange(10) < 2, owners, -1))


def test_a_block_cannot_store_outside_its_tiles(newest):
    box = [(0, 1), (0, 2), (0, 1)]
    with panics("belongs to another block"):
        deal(newest.within, (1, 1, 0), box, skew=1)
    with panics("tile index out of bounds"):
        deal(newest.within, (1, 1, 0), box, skew=10)
    with panics("axis 1 has 7 tiles, but the range has 2 from 6 on"):
        deal(newest.within, (1, 1, 0), [(0, 1), (6, 2), (0, 1)])
    with panics("need the same number of tiles"):
        deal(newest.within, (1, 1, 0), box, shape=(7, 3, 10))


def test_raw_views_gather_scatter_stride_and_add(newest):
    x, before, rows = floats(9, 15), floats(12, 13, seed=1), np.array([3, -1, 0, 8, 9, 40, 5, -7], "i4")
    out, expected = dev(before), before.copy()
    newest.views[1](out, dev(x), dev(rows))
    for row in rows[(rows >= -1) & (rows < 11)]:
        expected[row + 1] = -np.inf
        if 0 <= row < 9:
            expected[row + 1, :10] = x[row, 5:]
    expected[8:, :7] += x.T[10:14, 2:]
    assert_array_equal(out.numpy(), expected)
    with pytest.raises(rutile.LaunchError, match="`out`"):
        newest.views[1](out, out, dev(rows))


def test_pieces_are_inserted_and_ties_round_away(newest):
    x, powers = floats(4, 16), np.array([0, 1, 2, 3, -1, -2, 5, -3], "i1")
    x[0, :8] = [2049, -2049, 2051, 2048.5, 2049.5, 2**-25, 0, 65504]
    x[1, :8] = [0.5, -0.5, 1.5, 2.5, -2.5, 0.49, 7, -3.7]
    out, expected = rutile.zeros((4, 16), "f4"), x.copy()
    newest.numbers(out, dev(x), dev(powers), 1)
    expected[2:, 8:] = [[2050, -2050, 2052, 2048, 2050, 2**-24, 0, 65504], [1, -1, 2, 3, -3, 0, 7, -4]]
    expected[0, :8] = x[2, :8] ** powers
    assert_allclose(out.numpy(), expected, rtol=1e-5)
    with panics("`insert` has 2 pieces on axis 0, but the index is 2"):
        newest.numbers(out, dev(x), dev(powers), 2)


REFUSED = """
#[cutile::module]
mod kernels {
    use cutile::core::*;
    use cutile::tileir::*;

    #[cutile::entry]
    fn adds(x: &Tensor<i32, { [4] }>) {
        let (mut view, one) = (unsafe { x.partition_full_mut(shape![4]) }, constant(1, shape![4]));
        unsafe { atomic_red_view_tko(&mut view, one, [0], atomic::Add, ordering::Relaxed, scope::Device) };
    }

    #[cutile::entry]
    unsafe fn shares() {
        let _ = unsafe { alloca::<f32, _>(4, 4, allocation::Global) };
    }

    #[cutile::entry]
    unsafe fn sized(count: i64) {
        let _ = unsafe { alloca::<f32, _>(count, 4, allocation::Local) };
    }

    #[cutile::entry]
    unsafe fn viewed(out: &mut Tensor<f32, { [4] }>) {
        let scratch = unsafe { alloca(4, 4, allocation::Local) };
        let view = unsafe { make_tensor_view(scratch, shape![4], const_array![1], Token) };
        out.store(view.load_tile(shape![4], [0]));
    }

    #[cutile::entry]
    unsafe fn multicasts(x: *mut f32) {
        let _ = unsafe { ptr_with_attr_multicast(pointer_to_tile(x)) };
    }

    #[cutile::entry]
    fn forges(mut z: MappedPartitionMut<i32, { [2, 2] }, { [1, 1] }>) {
        z.store(constant(1, shape![2, 2]), unsafe { z.index(0, 1, 1) });
    }
}
"""


@pytest.mark.needs_rust
def test_what_could_race_or_cannot_work_is_refused():
    said = verdicts(REFUSED)
    for kernel in ("adds", "forges"):
        assert "the entry must be an `unsafe fn`" in said[f"kernels::{kernel}"].error
    reasons = {
        "shares": "other blocks cannot reach",
        "sized": "needs a positive constant count",
        "viewed": "cannot come from `alloca`",
        "multicasts": "does not support multicast memory",
    }
    for kernel, reason in reasons.items():
        assert reason in said[f"kernels::{kernel}"].error


@pytest.mark.needs_rust
def test_a_library_of_tile_ir_is_refused():
    with pytest.raises(rutile.CompileError, match="only NVIDIA's compiler can link"):
        rutile.compile("#[cutile::module] mod library { #[cutile::foreign] pub unsafe fn fft(x: f32) -> f32; }")


@pytest.mark.usefixtures("hopper_device")
def test_each_block_has_its_own_scratch():
    x, out = np.arange(5 * 512, dtype="i4") ** 2, rutile.zeros(5 * 512, "i4")
    rutile.load(KERNELS / "newest.rs").through_scratch(out, dev(x))
    assert_array_equal(out.numpy(), x.reshape(5, 512)[:, ::-1].ravel() + 7)


def test_the_scale_with_a_fraction(newest):
    exponent, fraction = np.divmod(np.arange(255), 8)
    values = (np.minimum(exponent, 1) + fraction / 8) * 2.0 ** (np.maximum(exponent, 1) - 15)
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e9, -1, np.nan]])
    narrow, wide = rutile.zeros(512, "u1"), rutile.zeros(512, "f4")
    newest.scales(narrow, wide, dev(x, "f4"))
    assert_array_equal(wide.numpy()[:256], [*values, np.nan])
    assert narrow.numpy().tolist() == [*range(255), *(below + below % 2 for below in range(254)), 254, 255, 255]
