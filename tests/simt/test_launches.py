"""Inferred launches do all the work once; where that is in doubt, the launch is refused."""

import itertools

import numpy as np
import pytest

import rutile
from tests.simt import KERNELS
from tests.support import panics


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "launches.rs")


def counts(n):
    return rutile.zeros(n, "u4")


@pytest.mark.parametrize(
    ("name", "arguments", "touched"),
    [
        ("counted", [700], range(700)),
        ("counted", [0], []),
        ("signed", [257], range(257)),
        ("signed", [-4], []),
        ("in_a_struct", [(1, 300)], range(600)),
        ("interior", [513], range(1, 512)),
        ("interior", [0], []),
        ("first_only", [], [0]),
        ("checked_first", [300], range(300)),
        ("matrix", [29, 33], range(29 * 33)),
        ("matrix", [0, 33], []),
        ("bounded", [], range(1000)),
    ],
)
def test_the_guard_gives_the_launch(kernels, name, arguments, touched):
    out = counts(1000)
    for _ in range(2):
        kernels[name](*arguments, out)
    np.testing.assert_array_equal(out.numpy(), 2 * np.isin(np.arange(1000), touched))


def test_the_launch_follows_changing_arguments(kernels):
    out = counts(1000)
    for n in (10, 900, 10, 1000):
        kernels.counted(n, out)
    assert out.numpy().sum() == 1920


@pytest.mark.parametrize("lengths", [(5, 900), (900, 5)])
def test_the_largest_guard_wins(kernels, lengths):
    a, b = map(counts, lengths)
    kernels.two_guards(a, b)
    assert (a.numpy().sum(), b.numpy().sum()) == lengths


def test_without_a_guard_the_outputs_give_the_launch(kernels):
    for n in (1, 1001, 77):
        a, b = counts(n), counts(n)
        kernels.unguarded(a, b)
        assert a.numpy().tolist() == b.numpy().tolist() == [1] * n
    with pytest.raises(rutile.LaunchError, match="`a` and `b` must have the same length"):
        kernels.unguarded(counts(5), counts(6))
    with panics("the len is 5"):
        kernels.unguarded[1, 8](counts(5), counts(5))


def test_a_guard_past_the_output_panics(kernels):
    with panics("the len is 100 but the index is 100"):
        kernels.checked_first(101, counts(100))


def test_a_tall_matrix_fits_the_grid(kernels):
    out = counts(3_000_000 * 2)
    kernels.matrix(3_000_000, 2, out)
    assert out.numpy().min() == out.numpy().max() == 1


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("grid_stride", [10], "depends on the size of the grid"),
        ("count_threads", [], "cannot be inferred"),
        ("place_in_block", [], "its place in its block"),
    ],
)
def test_doubt_is_an_error(kernels, name, arguments, reason):
    with pytest.raises(rutile.LaunchError, match=rf"{reason}.* launch it as {name}\[grid, block\]"):
        kernels[name](*arguments, counts(10))


def test_explicit_launches(kernels):
    out = counts(1000)
    kernels.grid_stride[3, 64](1000, out)
    kernels.count_threads[np.int64(5), (7,)](out)
    assert out.numpy().tolist() == [36] + [1] * 999


def test_special_registers_in_three_dimensions(kernels):
    grid, block = (2, 3, 2), (5, 3, 4)
    out = rutile.zeros((12 * 60, 12), "u4")
    kernels.positions[grid, block](out)
    blocks, threads = (list(itertools.product(*map(range, sizes[::-1]))) for sizes in (grid, block))
    expected = [[*t[::-1], *block, *b[::-1], number % 32, 0, 2] for b in blocks for number, t in enumerate(threads)]
    assert out.numpy().tolist() == expected


def test_a_one_dimensional_index_is_never_repeated(kernels):
    out = counts(64)
    for shape in [((1, 2), 64), (1, (32, 2)), (1, (32, 1, 2))]:
        with pytest.raises(rutile.LaunchError, match="threads would share elements of `out`"):
            kernels.counted[shape](64, out)
    kernels.bounded[1, (32, 2)](out)  # The index is invalid, so a `DisjointSlice` gives no element.
    assert not out.numpy().any()


def test_an_index_that_would_wrap_is_refused(kernels):
    with pytest.raises(rutile.LaunchError, match=r"wrap at 2\^32"):
        kernels.counted[2**24 + 1, 256](10, counts(10))
    with pytest.raises(rutile.LaunchError, match=r"wrap at 2\^32"):
        kernels.matrix(2**17, 2**16, counts(10))


def test_contracts(kernels):
    out = counts(100)
    kernels.contracted(3, out)
    assert out.numpy().tolist() == [3 + i % 64 for i in range(100)]
    refused = {
        r"requires `out.len\(\) >= 2 \* n`": lambda: kernels.contracted(51, out),
        "requires `n != 7`": lambda: kernels.contracted(7, out),
        "overflows": lambda: kernels.contracted(2**63, out),
        r"declares the block \(64, 1, 1\)": lambda: kernels.contracted[1, 32](1, out),
        "domain = 1": lambda: kernels.contracted[(1, 2), 64](1, out),
        "exactly 0 bytes": lambda: kernels.contracted[1, 64, 16](1, out),
        "1 to 64 threads": lambda: kernels.bounded[1, 65](out),
    }
    for message, launch in refused.items():
        with pytest.raises(rutile.LaunchError, match=message):
            launch()


@pytest.mark.parametrize(
    "shape",
    [
        4,
        (1,),
        (1, 0),
        (1, 1025),
        (-1, 32),
        (1.0, 32),
        (True, 32),
        ((1, 1, 1, 1), 1),
        (2**31, 1),
        (1, 32, -1),
        (1, 32, 2**20),
    ],
)
def test_bad_shapes(kernels, shape):
    out = counts(32)
    kernels.count_threads[1, 32](out)
    with pytest.raises(rutile.LaunchError):
        kernels.count_threads[shape](out)
    assert out.numpy()[0] == 32


def guarded_by(guard):
    return rutile.compile(
        "#[kernel] fn k(a: u32, b: u32, out: &mut [u32]) { let i = thread::index_1d().get(); "
        f"if {guard} {{ out[i] += 1 }} }}"
    ).k


@pytest.mark.parametrize(
    ("guard", "arguments", "passes"),
    [
        (
            "i < out.len() && ((a as isize + i as isize * b as i32 as isize) as usize) < 1000",
            (999, 2**32 - 1),
            lambda i: i < 1000,
        ),
        (
            "i < out.len() && (i as u32).wrapping_mul(747796405) < a",
            (2**31, 0),
            lambda i: i * 747796405 % 2**32 < 2**31,
        ),
        ("(i as u32).wrapping_mul(747796405) < a", (2**31, 0), lambda i: i * 747796405 % 2**32 < 2**31),
        (
            "i < out.len() && i.wrapping_mul(0x2545F4914F6CDD1D) < (a as usize) << 32",
            (2**31, 0),
            lambda i: i * 0x2545F4914F6CDD1D % 2**64 < 2**63,
        ),
        ("i < out.len() && (i as i32 + a as i32) < b as i32", (2**31 - 10, 0), lambda i: i >= 10),
        ("i < out.len() && ((i as u32 + a) as usize) < out.len() / 2", (2**32 - 5, 0), lambda i: 5 <= i < 505),
        ("i as u32 * a < b", (3, 1000), lambda i: i < 334),
        ("i as u32 + a < b", (2**32 - 5, 100), lambda i: 5 <= i < 105),
    ],
)
def test_a_guard_that_wraps_drops_no_work(guard, arguments, passes):
    out = counts(1000)
    guarded_by(guard)(*arguments, out)
    assert out.numpy().tolist() == [int(passes(i)) for i in range(1000)]


@pytest.mark.parametrize(
    ("guard", "arguments"),
    [
        ("(i as i32 * a as i32) < b as i32", (2**32 - 1, 5)),
        ("i as u32 * a < b", (747796405, 2**31)),
        ("i as u32 * a < b", (0, 1)),
        ("((i as u32 * a) as usize) < out.len() + b as usize", (747796405, 2**31)),
        ("(i as i32 + a as i32) < b as i32", (2**31 - 10, 0)),
        ("((i as u32 + a) as usize) < out.len()", (2**32 - 5, 0)),
        ("i > 0 && i < a as usize - 1", (0, 0)),
    ],
)
def test_a_lone_guard_that_wraps_is_refused(guard, arguments):
    with pytest.raises(rutile.LaunchError, match="no guard that limits its threads along x with these arguments"):
        guarded_by(guard)(*arguments, counts(1000))


def test_a_half_plane_does_not_shrink_the_launch():
    source = """#[kernel] fn k(n: usize, cx: i32, cy: i32, out: &mut [u32]) {
        let (r, c) = (thread::index_2d_row(), thread::index_2d_col());
        if r < n && c < n && cx * (c as i32) + cy * (r as i32) < 5 { out[r * n + c] = 1 }
    }"""
    out = counts((40, 40))
    rutile.compile(source).k(40, -1, 1, out)
    np.testing.assert_array_equal(out.numpy(), np.fromfunction(lambda r, c: r - c < 5, (40, 40)))


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("a as usize", "x ^= x << 13; x ^= x >> 7; x ^= x << 17;"),
        ("i", "x = x * x; x = x * x; x = x * x;"),
        ("(i as u32 + a) as usize", "x += x * b as usize; x -= x << 3; x += x << 5;"),
    ],
)
def test_a_long_computation_in_a_guard(start, step):
    out = counts(100)
    guarded_by(f"i < out.len() && {{ let mut x = {start}; {step * 12} x != 2 && i < x | 128 }}")(1, 2, out)
    assert out.numpy().tolist() == [1] * 100


@pytest.mark.parametrize("kind", ["u32", "i32", "usize"])
@pytest.mark.parametrize("size", [16, 48, 64, 100])
def test_a_guard_that_is_a_whole_number_of_blocks(kind, size):
    source = f"""use thread::*;
    #[launch_contract(domain = 2, block = (16, 16, 1))]
    #[kernel] fn square(out: &mut [u32]) {{
        let c = blockIdx_x() as {kind} * blockDim_x() as {kind} + threadIdx_x() as {kind};
        let r = blockIdx_y() as {kind} * 16 + threadIdx_y() as {kind};
        if r < {size} && c < {size} {{ out[(r * {size} + c) as usize] += 1 }}
    }}
    #[launch_contract(domain = 1, block = (64, 1, 1))]
    #[kernel] fn count(total: &[DeviceAtomicU32]) {{
        let i = (blockIdx_x() * blockDim_x() + threadIdx_x()) as {kind};
        if i < 4 * {size} {{ total[0].fetch_add(1, AtomicOrdering::Relaxed); }}
    }}
    #[kernel] fn narrow(total: &[DeviceAtomicU32]) {{
        if (index_1d().get() as {kind}) < 4 * {size} {{ total[0].fetch_add(1, AtomicOrdering::Relaxed); }}
    }}"""
    kernels, out, total = rutile.compile(source), counts(size * size + 5), counts(1)
    kernels.square(out)
    kernels.square[(8, 8), (16, 16)](out)
    kernels.count(total)
    kernels.narrow(total)
    assert out.numpy().tolist() == [2] * size * size + [0] * 5
    assert total.numpy()[0] == 8 * size


def test_a_guard_of_the_shorter_length():
    source = """#[kernel] fn copy(a: &[u32], out: &mut [u32]) {
        let i = thread::index_1d().get();
        if i < a.len().min(out.len()) { out[i] += a[i] + 1 }
    }"""
    out = counts(700)
    rutile.compile(source).copy(counts(500), out)
    assert out.numpy().tolist() == [1] * 500 + [0] * 200


@pytest.mark.parametrize(("rows", "blocks"), [(0, 0), (5, 1), (4, 7)])
def test_a_guard_may_be_on_a_warps_number_or_a_blocks(kernels, rows, blocks):
    lengths, threads = counts(rows), counts(blocks)
    kernels.by_groups(rutile.to_device(np.arange(rows + 1, dtype="u4") * 3), lengths, threads)
    assert (lengths.numpy().tolist(), threads.numpy().tolist()) == ([3 * 32] * rows, [64] * blocks)
