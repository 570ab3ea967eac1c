"""Barriers, shared memory, warp operations, atomics and statics."""

import numpy as np
import pytest

import rutile
from tests.simt import KERNELS
from tests.support import dev, on_gpu, on_vulkan


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "cooperation.rs")


def test_a_partly_filled_block_meets_at_one_barrier(kernels):
    values = np.arange(1, 301, dtype="u4")
    data = dev(values)
    kernels.rotate_in_blocks(data)
    expected = np.roll(np.pad(values, (0, 84)).reshape(3, 128), -33, axis=1).ravel()[:300]
    np.testing.assert_array_equal(data.numpy(), expected)
    assert kernels.rotate_in_blocks.ptx().count("bar.sync") == 1


def test_loads_are_not_merged_across_a_barrier(kernels):
    out = rutile.zeros(128, "u4")
    kernels.reload_after_barrier[2, 64](out)
    assert out.numpy().tolist() == [1002] * 128


@pytest.mark.parametrize(("pick", "expected"), [(0, [16, 0, 0]), (1, [176, 0, 0]), (7, [6, 1, 0])])
def test_shared_memory_is_an_ordinary_pointer(kernels, pick, expected):
    out = rutile.zeros((32, 3), "u4")
    kernels.shared_as_a_pointer[1, 32](pick, dev([1, 2, 3], "u4"), out)
    assert out.numpy().tolist() == [expected] * 32


@pytest.mark.parametrize("shared_bytes", [8 * 96, 60_000])
def test_dynamic_shared_memory(kernels, shared_bytes):
    data = dev(np.arange(192.0))
    kernels.reverse_dynamically[2, 96, shared_bytes](data)
    np.testing.assert_array_equal(data.numpy(), np.arange(192.0).reshape(2, 96)[:, ::-1].ravel())


def test_shuffles_and_votes(kernels):
    values, lanes = np.random.default_rng(0).integers(1000, size=(8, 32), dtype="u4"), np.arange(32)
    out = rutile.zeros((8, 32, 11), "u4")
    kernels.shuffles[2, 128](dev(values), out)

    def ballot(flags):
        return (flags.astype("u8") << lanes.astype("u8")).sum(axis=1, keepdims=True)

    sources = [
        lanes * 7 % 32,
        lanes ^ 5,
        np.where(lanes + 3 < 32, lanes + 3, lanes),
        np.where(lanes >= 2, lanes - 2, lanes),
        lanes ^ 1,
    ]
    votes = [(values < 990).all(axis=1), (values >= 990).any(axis=1), (values > 500).sum(axis=1), values.sum(axis=1)]
    halves = np.where(lanes < 16, values[:, 3:4], ballot(values % 2 == 0) & 0xFFFF0000)
    expected = [
        *(values[:, source] for source in sources),
        ballot(values % 3 == 0),
        *(v[:, None] for v in votes),
        halves,
    ]
    np.testing.assert_array_equal(out.numpy(), np.stack(np.broadcast_arrays(*expected), axis=-1))


def test_atomics_through_casts_slices_and_core(kernels):
    values = np.random.default_rng(0).integers(16, size=5000, dtype="u4")
    bins, total, small = rutile.zeros(16, "u4"), dev([1_000_000], "u4"), rutile.zeros(4, "u1")
    real = rutile.zeros(1)
    kernels.histogram(dev(values), bins, real, total, small)
    np.testing.assert_array_equal(bins.numpy(), np.bincount(values))
    assert (real.numpy()[0], total.numpy()[0]) == (values.sum(), 1_000_000 - values.sum())
    assert small.numpy().tolist() == [1667 % 256, 1667 % 256, 1666 % 256, 0]
    with pytest.raises(rutile.LaunchError, match="`bins` is written"):
        kernels.histogram(bins, bins, real, total, small)


def test_every_atomic_operation(kernels):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, size=1000)
    signed, unsigned, real = rutile.zeros(5, "i8"), rutile.zeros(5, "u4"), rutile.zeros(1, "f8")
    kernels.every_atomic(dev(values), signed, unsigned, real)
    assert signed.numpy().tolist() == [values.min(), values.max(), np.bitwise_xor.reduce(values), -values.sum(), 3000]
    assert unsigned.numpy().tolist() == [values.astype("u4").max(), 2**20 - 1, 999, 1, 9]
    assert real.numpy().tolist() == [-500]


def test_atomics_keep_their_ordering_and_scope_in_ptx(kernels):
    before, _, after = kernels.histogram.ptx().partition("atom.relaxed.sys.add.u32")
    assert "fence.sc.sys" in before
    assert "fence.acq_rel.gpu" in before
    assert "fence.acq_rel.sys" in after


def test_threads_may_wait_for_each_other(kernels):
    data = rutile.zeros(120, "u4")
    kernels.relay[3, 40](rutile.zeros(1, "u4"), data)
    assert data.numpy().tolist() == list(range(1, 240, 2))


def test_atomics_in_shared_memory(kernels):
    out = rutile.zeros(3 * 1024, "u4")
    kernels.count_in_shared[3, 1024](out)
    assert out.numpy().tolist() == [1024] * 3072


def test_the_cpu_device_reports_a_deadlock(kernels):
    if on_gpu() or on_vulkan():
        pytest.skip("a GPU would hang")
    with (
        pytest.warns(UserWarning, match="may hang or go wrong at cooperation.rs"),
        pytest.raises(rutile.CheckError, match=r"deadlocked in block \(0, 0, 0\)"),
    ):
        kernels.deadlock[1, 32]()


def test_a_static_is_one_variable_for_all_kernels_of_a_load():
    for _ in range(2):
        kernels, out = rutile.load(KERNELS / "cooperation.rs"), rutile.zeros(1, "u4")
        kernels.bump[2, 3]()
        kernels.read_static.specialize(TIMES=2)(out)
        assert out.numpy().tolist() == [212]


def test_shared_statics_may_exceed_48_kib():
    kernel = rutile.compile("""
        #[kernel]
        unsafe fn k(out: &mut [u32]) {
            static mut LARGE: SharedArray<u32, 13000, 1024> = SharedArray::UNINIT;
            static mut SMALL: SharedArray<u32, 2> = SharedArray::UNINIT;
            let t = thread::threadIdx_x() as usize;
            (LARGE[12999 * t], SMALL[t]) = (10 + t as u32, 100 << t);
            thread::sync_threads();
            out[t] = LARGE[12999 * (1 - t)] + SMALL[1 - t] + (&raw const LARGE as usize % 1024) as u32;
        }
    """).k
    kernel[1, 2](out := rutile.zeros(2, "u4"))
    assert out.numpy().tolist() == [211, 110]
