"""What the SPIR-V back end adds to Vulkan, and what it refuses."""

import dataclasses
import itertools

import numpy as np
import pytest

import rutile
from rutile.bundle.model import Options
from rutile.loading.api import open_source
from rutile.loading.cached import Cached
from rutile.runtime import vulkan
from tests.support import TESTS, dev, line_of, panics

SOURCE = TESTS / "vulkan/kernels/back_end.rs"
REFUSED = """
use core::sync::atomic::Ordering::Relaxed;
fn depth(n: u32) -> u32 { if n == 0 { 0 } else { depth(n - 1).rotate_left(1) ^ n } }
#[kernel] fn recursive(n: u32, out: &mut [u32]) { out[thread::index_1d()] = depth(n); }
#[kernel] unsafe fn assembly() { unsafe { ptx_asm!("pmevent 1;") } }
#[kernel] fn double(x: &mut [f64]) { x[thread::index_1d()] *= 0.3; }
#[kernel] fn large(out: &mut [u32]) { out[thread::index_1d()] = shared!([u32; 9000])[thread::threadIdx_x() as usize]; }
#[kernel] fn counted(n: &[core::sync::atomic::AtomicU64]) { n[0].fetch_add(1, Relaxed); }
#[kernel] fn roomy(n: usize, out: &mut [u32]) {
    let mut a = [0; 140_000]; a[n] = 1; out[thread::index_1d()] = a[n / 2];
}
#[kernel] fn sliced(n: usize) { assert!(&"café"[n..] != "é"); }
#[kernel] fn talkative(n: u32) { println!("{n}"); }
"""


@pytest.fixture(params=[(), ("explicit_shared_layout",)], ids=["views", "words"])
def kernels(request, monkeypatch):
    own = vulkan.device(0).adapter.target
    monkeypatch.setenv("RUTILE_VULKAN_TARGET", dataclasses.replace(own, features=own.features - {*request.param}).name)
    return rutile.load(SOURCE)


@pytest.mark.needs_vulkan
def test_atomics_and_shared_memory_take_every_width(kernels):
    i, arrays = np.arange(300), [rutile.zeros(4, "i1"), rutile.zeros(2, "u2"), rutile.zeros(1, "u8")]
    kernels.narrow_atomics[3, 100](*arrays)
    shorts = [np.bitwise_xor.reduce(7 * i[first::2]) for first in (0, 1)]
    assert [each.numpy().tolist() for each in arrays] == [[100, 100, 100, -99], shorts, [i.sum() << 28]]
    kernels.reverse_bytes[2, 64](data := dev(i[:128], "u1"))
    np.testing.assert_array_equal(data.numpy(), i[:128].reshape(2, 64)[:, ::-1].ravel())


@pytest.mark.needs_vulkan
def test_barriers_hold_after_threads_have_returned(kernels):
    expected, t = np.arange(128), np.arange(128)
    for first in range(0, 128, 32):
        expected[first:] += expected[127 - t[first:] % 32]
    kernels.leave_early[1, 128](6, out := rutile.zeros(128, "u4"))
    np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.needs_vulkan
def test_the_lanes_of_a_subgroup_can_wait_for_a_lock():
    rutile.load(SOURCE).locked[2, 48](rutile.zeros(1, "u4"), total := rutile.zeros(1, "u4"))
    assert total.numpy()[0] == 2 * sum(range(96))


@pytest.mark.needs_vulkan
def test_drivers_keep_constant_divisors_saturation_swapped_bytes_and_orderings():
    ends = np.array([0, 1, 4001, 2**32 - 1, 2**54, 2**63 - 1, 2**63, 2**64 - 8, 2**64 - 7, 2**64 - 1], "u8")
    numbers = np.concatenate([ends, np.random.default_rng(0).integers(2**64, size=20, dtype="u8")])
    a, b = (pairs := np.array(list(itertools.product(numbers, repeat=2)))).T
    rutile.load(SOURCE).idioms(dev(pairs), dev(np.arange(4001), "u4"), out := rutile.zeros((len(pairs), 10), "u8"))
    signed_a, signed_b = pairs.view("i8").T
    expected = [a % 4001, b % 4001, a + np.minimum(b, ~a), b - np.minimum(b, 2**54), a.astype("u2").byteswap()]
    expected += [a // (2**64 - 7), (signed_a - np.fmod(signed_a, 7)) // -7, np.fmod(signed_b, 1024)]
    expected += [(a > b).astype("i8") - (a < b), np.sign(a.astype("i4").astype("i8") - b.astype("i4")).astype("u4")]
    np.testing.assert_array_equal(out.numpy().T, [each.astype("u8") for each in expected])


@pytest.mark.needs_vulkan
def test_drivers_keep_clamps_and_conversions():
    kernels, x = rutile.load(SOURCE), np.random.default_rng(0).integers(2**32, size=64, dtype="u4")
    kernels.clamped[4, 16](50, out := rutile.zeros(64, "u8"))
    np.testing.assert_array_equal(out.numpy(), np.clip(np.arange(64) - 3, 0, 50))
    kernels.round_trips(dev(x), out := rutile.zeros((64, 3), "u8"))
    rounded, halves = x.astype("f4").astype("u8"), (x.astype("f4") / np.float32(1e6)).astype("f2")
    np.testing.assert_array_equal(out.numpy().T, [rounded, halves.astype("f4").view("u4"), rounded])


@pytest.mark.needs_vulkan
def test_long_integers_divide_whether_or_not_they_fit_32_bits():
    pairs = np.array(list(itertools.product([1, 7, 2**31, 2**32 - 1, 2**32, 2**45 + 3, -9], repeat=2)), "i8")
    rutile.load(SOURCE).long_quotients(dev(pairs.view("u4").reshape(-1, 2, 2)), out := rutile.zeros((49, 4), "u8"))
    (a, b), rest = pairs.T, np.fmod(*pairs.T)
    expected = [*np.divmod(*pairs.view("u8").T), ((a - rest) // b).view("u8"), rest.view("u8")]
    np.testing.assert_array_equal(out.numpy().T, expected)


@pytest.mark.needs_vulkan
def test_loads_that_are_tied_together_keep_their_values():
    counts, rows, weights = np.arange(70, dtype="u4") * 7 % 11, np.arange(70, dtype="f4").reshape(10, 7), np.r_[1.0:11]
    kernel, out = rutile.load(SOURCE).weighted_rows, rutile.zeros(70, "f8")
    kernel(dev(counts), dev(rows), dev(weights), out)
    np.testing.assert_array_equal(out.numpy(), np.r_[0, np.cumsum(rows.sum(1) * weights)][counts])
    with panics("the len is 9"):
        kernel(dev(counts), dev(rows[:9]), dev(weights), out)


@pytest.mark.needs_rust
@pytest.mark.parametrize(
    ("kernel", "reason", "place"),
    [
        ("recursive", "is recursive, and Vulkan has no stack", "fn depth"),
        ("assembly", "uses `ptx_asm!`, which Vulkan lacks", "fn assembly"),
        ("double", "uses `f64`, which this Vulkan device lacks", "fn double"),
        ("large", "uses 36000 bytes of shared memory, and this device has 32768", "fn large"),
        ("counted", "uses atomic operations on 64 bits of global memory", "fn counted"),
        ("roomy", "uses 560000 bytes of local memory in each thread, and the limit is 524288", "fn roomy"),
        ("talkative", "uses atomic operations on 64 bits of global memory", "fn talkative"),
    ],
)
def test_what_a_device_lacks_is_refused_with_its_line(source, kernel, reason, place):
    with pytest.raises(rutile.CompileError) as caught:
        inspect(source, kernel, "vulkan-32-32k-128-0")
    assert f"kernel `{kernel}` {reason}" in str(caught.value)
    assert f"refused.rs:{line_of(REFUSED, place)}:" in str(caught.value)


@pytest.mark.needs_rust
def test_only_real_recursion_is_refused_and_its_function_is_named(source):
    assert inspect(source, "sliced", "vulkan").shared_bytes == 0
    with pytest.raises(rutile.CompileError, match="depth` may call itself"):
        inspect(source, "recursive", "vulkan")


@pytest.mark.needs_rust
def test_a_subgroup_of_64_holds_two_warps_with_no_shared_memory(tmp_path):
    (path := tmp_path / "sum.rs").write_text(
        "#[kernel] fn k(x: &mut [f32]) { let i = thread::index_1d(); "
        "x[i] = warp::reduce_sum_f32(x[i]) + warp::popc(x[i] > 0.0) as f32; }"
    )
    assert inspect(path, "k", "vulkan-64-64k-128-0").shared_bytes == 0
    assert inspect(path, "k", "vulkan-16-64k-128-0").shared_bytes >= 4 * 1024


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    (path := tmp_path_factory.mktemp("refused") / "refused.rs").write_text(REFUSED)
    return path


def inspect(path, name, target):
    provider = Cached(open_source(path), Options())
    code, _ = provider.code(provider.bundle.kernels[name], [target], "general")
    if code.refusal:
        raise rutile.CompileError(code.refusal)
    return code


@pytest.mark.needs_vulkan
@pytest.mark.parametrize(("at", "expected"), [(1, 5), (1 << 44, 7)])
def test_a_load_that_no_lane_reaches_is_not_made(at, expected):
    rutile.load(SOURCE).element_or_seven(at, dev([4, 5], "u4"), out := rutile.zeros(8, "u4"))
    assert out.numpy().tolist() == [expected] * 8
