"""Outputs with many axes, optional tensors, and tensors that all blocks write."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rutile
from rutile import partition
from tests.support import dev, floats, verdicts
from tests.tile import KERNELS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "parameters.rs")


def test_an_output_of_six_axes_folds_the_first_four_into_x(kernels):
    shape, slab = (2, 5, 2, 3, 3, 4), (1, 2, 1, 1, 2, 4)
    x = np.arange(np.prod(shape), dtype="i4").reshape(shape) * 1_000_000
    out, blocks = rutile.zeros(shape, "i4"), rutile.zeros((2, 3, 2, 3, 2), "i4")
    kernels.places[36, 2, 1](out, partition(blocks, [1] * 5), dev(x))
    digits = sum(
        index // size * 10 ** (5 - n) for n, (index, size) in enumerate(zip(np.indices(shape), slab, strict=True))
    )
    assert_array_equal(out.numpy(), x + digits)
    assert_array_equal(blocks.numpy().reshape(36, 2), 100 * np.arange(36)[:, None] + [0, 10])
    with pytest.raises(rutile.LaunchError, match="`out` and `blocks` to give the same grid"):
        kernels.places(out, partition(blocks.reshape((3, 2, 2, 3, 2)), [1] * 5), dev(x))


@pytest.mark.usefixtures("hopper_device")
def test_a_product_for_each_head_with_and_without_its_optional_tensors(kernels):
    a, b, c = (floats(*shape, seed=len(shape)).astype("f2") for shape in [(2, 3, 100, 72), (72, 80), (100, 72)])
    bias, out = floats(80), rutile.zeros((2, 3, 100, 80), "f2")
    for has_c, has_bias in [(1, 1), (0, 1), (1, 0), (0, 0), (0, 0)]:
        kernels.heads(out, dev(a), dev(b), dev(c) if has_c else None, dev(bias) if has_bias else None)
        assert_allclose(out.numpy(), (a.astype("f4") + has_c * c) @ b + has_bias * bias, rtol=2e-3, atol=2e-3)
    assert {variant for _, variant in kernels.heads._loaded} == {"aligned"}
    with pytest.raises(rutile.LaunchError, match=r"precondition `dim\(bias, 0\) == dim\(out, 3\)`"):
        kernels.heads(out, dev(a), dev(b), None, dev(bias[:64]))
    with pytest.raises(rutile.LaunchError, match=r"`b` takes an array .* not a NoneType"):
        kernels.heads(out, dev(a), None, None, None)


def test_every_tensor_of_that_product_goes_through_tma(kernels):
    code, ptx = kernels.heads._code(["sm_90"], "aligned")
    assert {descriptor.parameter for descriptor in code.descriptors} == set(range(5))
    assert (code.persistent, code.paired_axis, code.warnings) == (True, 1, ()) and b"wgmma" in ptx


def test_optional_tensors_of_a_generic_kernel_keep_their_wide_loads(kernels):
    (x, scale, shift), out = floats(3, 2000), rutile.zeros(2000)
    affine = kernels.affine.specialize(N=1024)
    for scales, shifts in [(True, True), (False, True), (True, False), (False, False)]:
        affine(out, dev(x), dev(scale) if scales else None, dev(shift) if shifts else None)
        assert_allclose(out.numpy(), x * (scale if scales else 1) + shifts * shift, atol=1e-6)
    ptx = affine.specialize(E="f32").ptx()
    assert ptx.count("ld.global") == ptx.count("ld.global.nc.v4") > 0 and ".local" not in ptx


def test_tensors_that_all_blocks_write_keep_what_they_held_when_tuned_recorded_or_shared_by_lists(kernels):
    x = np.arange(20, dtype="i4").reshape(5, 4)
    sums, first = dev(x[:1]), dev(np.full((2, 4), 7, "i4"))
    kernels.total._state.provider.identity += os.urandom(8).hex()  # So that no earlier tuning is found.
    rutile.autotune(kernels.total)[5](sums, first, dev(x))
    assert_array_equal(np.vstack([sums.numpy(), first.numpy()]), [x[0] + x.sum(0), x[0], [7] * 4])
    recording = rutile.record(kernels.total[5], sums, first, dev(x))
    recording(), recording()
    kernels.total[5](sums, [first[:1], first[1:]], [dev(x), dev(x[2:])])
    assert_array_equal(np.vstack([sums.numpy(), first.numpy()]), [x[0] + 4 * x.sum(0) + x[2:].sum(0), x[0], x[2]])


def test_tensors_that_all_blocks_write_are_checked_as_written(kernels):
    sums, first, x = np.zeros((3, 1, 4), "i4")
    repeating = np.lib.stride_tricks.as_strided(first, (2, 4), (0, 4))
    for arguments, reason in [
        ((sums, first, sums), "`sums` and `x` overlap in memory, and `sums` is written"),
        ((sums, sums, x), "`sums` and `first` overlap in memory"),
        ((sums, np.broadcast_to(first, (1, 4)), x), "`first` .* the array is read-only"),
        ((sums, repeating, x), "`first` is written, but elements of this array may share memory"),
        ((partition(sums, (1, 4)), first, x), "`sums` .* takes no partition"),
    ]:
        with pytest.raises(rutile.LaunchError, match=reason):
            kernels.total[1](*arguments)
    with pytest.raises(rutile.LaunchError, match="cannot be inferred"):
        kernels.total(*map(dev, (sums, first, x)))


def test_parameters_that_cannot_be():
    said = verdicts("""
        #[cutile::module]
        mod kernels {
            use cutile::core::*;
            #[cutile::entry] fn optional(_out: Option<&mut Tensor<f32, { [4] }>>) {}
            #[cutile::entry] fn scalar(_out: &mut Tensor<f32, { [] }>) {}
            #[cutile::entry] fn mapped(_out: MappedPartitionMut<f32, { [1, 1, 1, 4] }, { [1, 1, 1, 1] }>) {}
        }
    """)
    assert "an output gives the grid, so it cannot be optional" in said["kernels::optional"].summary
    assert "an output has from 1 to 6 axes" in said["kernels::scalar"].summary
    assert "a mapped output has from 1 to 3 axes" in said["kernels::mapped"].summary
