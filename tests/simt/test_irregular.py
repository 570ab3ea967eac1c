"""Outputs that are written where the data says, structs of arrays, and what blocks do with values of any type."""

from types import SimpleNamespace

import numpy as np
import pytest

import rutile
from tests.simt import KERNELS
from tests.support import dev, floats, in_process, line_of, panics, verdicts

SOURCE = KERNELS / "irregular.rs"
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


@pytest.fixture(scope="module")
def checked():
    return rutile.load(SOURCE, device="cpu", check=True)


def test_a_scatter_writes_only_where_it_is_told(kernels):
    places, x = RANDOM.permutation(1500)[:1000].astype(np.uint32), floats(1000)
    out, expected = dev(np.full(1500, 9, np.float32)), np.full(1500, 9, np.float32)
    for _ in range(2):  # The second launch takes the fast path.
        kernels.scatter(dev(places), dev(x), out)
    expected[places] = x
    np.testing.assert_array_equal(out.numpy(), expected)
    with panics(rf"irregular.rs:{line_of(SOURCE, '// stores')}:(.|\n)*the len is 1500 but the index is 1500"):
        kernels.scatter(dev([1500], np.uint32), dev(x), out)


@pytest.mark.parametrize(("kind", "shape"), [("f32", ()), ("[f32; 5]", (5,))])
def test_the_checker_reports_only_different_values_in_one_place(checked, host_arrays, kind, shape):
    scatter, places = checked.scatter.specialize(T=kind), np.array([2, 0, 2], np.uint32)
    x, out = floats(3, *shape), np.zeros((3, *shape), np.float32)
    with pytest.raises(rutile.CheckError, match="`out"):
        scatter(places, x, out)
    x[2] = x[0]
    scatter(places, x, out)
    np.testing.assert_array_equal(out[[2, 0]], x[:2])


def test_pushes_follow_what_was_there(kernels):
    x, kept, count = floats(1000), rutile.zeros(2000), rutile.zeros(1, np.uint32)
    given, positive = dev(x), np.sort(x[x > 0])
    for _ in range(2):
        kernels.keep_positive(given, (kept, count))
    assert count.numpy()[0] == 2 * len(positive)
    for half in np.split(kept.numpy()[: 2 * len(positive)], 2):
        np.testing.assert_array_equal(np.sort(half), positive)
    with panics("the appender is full: its capacity is 10"):
        kernels.keep_positive(given, (kept[:10], rutile.zeros(1, np.uint32)))


def test_each_thread_sorts_its_own_run(kernels, checked, host_arrays):
    offsets = np.cumsum([3, *RANDOM.integers(0, 40, 300)])
    values = RANDOM.integers(0, 1000, offsets[-1] + 5, np.uint32)
    parts = np.split(values, offsets)
    expected = np.concatenate([parts[0], *map(np.sort, parts[1:-1]), parts[-1]])
    runs = rutile.segments(dev(values), dev(offsets))
    for _ in range(2):
        kernels.sort_runs(runs)
    np.testing.assert_array_equal(runs.array.numpy(), expected)

    runs = rutile.segments(values, offsets)
    offsets[:] = 0  # They have been copied.
    checked.sort_runs(runs)
    np.testing.assert_array_equal(values, expected)
    checked.sort_runs(rutile.segments(values, [0]))


@pytest.mark.parametrize(
    ("offsets", "reason"),
    [
        ([0, 5, 4], "segment 1 would start at 5 and end at 4"),
        ([-1, 4], "go from -1 to 4"),
        ([0, 11], "outside an array of 10 elements"),
        ([], "one or more integer offsets"),
        ([0.0, 1.0], "not float64"),
        ([[0, 1]], r"shape \(1, 2\)"),
    ],
)
def test_bad_offsets_are_refused(offsets, reason):
    with pytest.raises(rutile.LaunchError, match=reason):
        rutile.segments(rutile.zeros(10), offsets)


def test_bad_arguments_are_refused(kernels):
    x, words = rutile.zeros(8), rutile.zeros(8, np.uint32)
    short = True, (x[:4], x[4:]), rutile.zeros(5), (0.0, (0.0, 0.0)), (words[1:], words[:1])
    for launch, reason in [
        (lambda: kernels.keep_positive(x, x), r"`kept` is `Appender<f32>`, so it takes `\(array, count\)`"),
        (lambda: kernels.keep_positive(x, (rutile.zeros(8), words)), "takes one `uint32` as `kept.count`"),
        (lambda: kernels.keep_positive(x, (x, words[:1])), "`x` and `kept` overlap"),
        (lambda: kernels.sort_runs((words, dev([0, 8], np.uint64))), r"takes `rutile.segments\(array, offsets\)`"),
        (lambda: kernels.advance(0.0, {"flip": True}), "has the fields flip, position, velocity, step, escaped"),
        (lambda: kernels.advance(0.0, short), r"requires `p.position.1.len\(\) >= p.velocity.len\(\)`"),
        (lambda: kernels.advance(0.0), r"takes 2 arguments \(limit: f32, p: Particles\)"),
    ]:
        with pytest.raises(rutile.LaunchError, match=reason):
            launch()


@pytest.mark.parametrize("form", [dict, SimpleNamespace, lambda **fields: tuple(fields.values())])
def test_a_struct_of_arrays_is_one_argument(kernels, form):
    v, position = floats(500), [rutile.zeros(500), rutile.zeros(500)]
    escaped = rutile.zeros(500, np.uint32), rutile.zeros(1, np.uint32)
    p = form(flip=True, position=position, velocity=dev(v), step=(0.5, [1.0, 3.0]), escaped=escaped)
    for limit in (0.25, np.inf):
        kernels.advance(limit, p)
    np.testing.assert_array_equal([each.numpy() for each in position], [-v, np.full(500, 6)])
    np.testing.assert_array_equal(np.sort(escaped[0].numpy()[: escaped[1].numpy()[0]]), np.flatnonzero(-v > 0.5))


@pytest.mark.needs_rust
def test_inspect_shows_a_struct_of_arrays_as_one_argument(capsys):
    in_process("inspect", SOURCE, "advance", "--stage", "shared")
    assert "advance(limit: f32, p: Particles) at" in capsys.readouterr().out


def test_atomic_extremes_of_floats_ignore_nan(kernels):
    bins, x = RANDOM.integers(0, 200, 600, np.uint32), floats(600)
    x[:30] = np.resize([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], 30)
    start = np.resize([np.nan, -np.nan, -np.inf, np.inf, 0.0, -0.5, 0.5], 200)
    most, least, expected = dev(start, np.float32), dev(start), np.array([start, start])
    kernels.extremes(dev(bins), dev(x), most, least)
    np.fmax.at(expected[0], bins, x)
    np.fmin.at(expected[1], bins, x)
    np.testing.assert_array_equal([most.numpy(), least.numpy()], expected)


def test_blocks_combine_values_of_any_type(kernels):
    v, small = RANDOM.integers(-1, 40, (2, 72, 3)).astype(np.float32), RANDOM.integers(0, 256, (2, 72), np.uint8)
    sums, first, scanned = rutile.zeros(v.shape), rutile.zeros((2, 72), np.int64), dev(small)
    kernels.combine(dev(v), sums, first, scanned)
    np.testing.assert_array_equal(sums.numpy(), np.broadcast_to(v.sum(1, keepdims=True), v.shape))
    earliest = np.minimum.accumulate(np.where(v[..., 0] < 0, np.arange(144).reshape(2, 72), 999), 1)
    np.testing.assert_array_equal(first.numpy(), np.where(earliest == 999, -1, earliest))
    np.testing.assert_array_equal(scanned.numpy(), np.cumsum(small, 1, np.uint8) - small + 7)


def test_shared_memory_may_exceed_48_kib(kernels, checked, host_arrays):
    x = floats(2, 3584, 2).astype(np.float64)
    expected = x[:, ::-1].copy()
    expected[..., 0] += np.arange(3584) % 256 < 128  # The rest of the small array is zeros.
    kernels.reverse_large[2, 256](on_device := dev(x))
    checked.reverse_large[2, 256, 0](x)
    np.testing.assert_array_equal([on_device.numpy(), x], [expected, expected])
    with pytest.raises(rutile.LaunchError, match="needs 57344 bytes of dynamic shared memory"):
        kernels.reverse_large[2, 256, 1024](on_device)


@pytest.mark.needs_rust
def test_a_refusal_names_the_parameter_that_fits():
    found = verdicts("""
        #[kernel] pub fn scatter(at: &[u32], y: &mut [f32]) { y[at[thread::index_1d()] as usize] = 1.0; }
        #[kernel] pub fn append(n: &[DeviceAtomicU32], y: &mut [f32]) {
            y[n[0].fetch_add(1, AtomicOrdering::Relaxed) as usize] = thread::index_1d().get() as f32;
        }
        #[kernel] pub fn scale(at: &[usize], y: &mut [f32]) {
            let i = thread::index_1d().get();
            for j in at[i]..at[i + 1] { y[j] *= 2.0; }
        }
        #[kernel] pub fn add(at: &[u32], y: &mut [f32]) { y[at[thread::index_1d()] as usize] += 1.0; }
        #[kernel] pub fn field(p: (&[f32], &mut [f32])) { p.1[thread::index_1d() / 2] = p.0[0]; }
        #[kernel] pub fn changed(y: &mut [f32]) { if thread::index_1d().get() % 3 == 0 { y[0] = 1.0; } }
        #[kernel] pub fn splat(at: &[u32], mut y: ViewMut2D<f32>) { y[(at[thread::index_1d()] as usize, 0)] = 1.0; }
        #[kernel] pub fn turn(at: &[u32], y: &mut [f32]) {
            let i = thread::index_1d().get();
            y[at[i] as usize..at[i + 1] as usize].reverse();
        }
        #[kernel] pub fn flags(y: ScatterSlice<bool>) { y.store(0, true); }
        #[kernel] pub fn huge(y: ScatterSlice<u8>) { y.store(0, shared!([u8; 1 << 20])[thread::index_1d()]); }
    """)
    said = {name: str(verdict.error) for name, verdict in found.items()}
    fitting_kinds = dict.fromkeys(["scatter", "changed", "splat"], "ScatterSlice") | {"append": "Appender"}
    for name, fitting in (fitting_kinds | dict.fromkeys(["scale", "turn"], "SegmentsMut")).items():
        assert f"y: {fitting}<f32>" in said[name].partition("help")[2].partition("\n")[0], said
    assert "Scatter" not in said["add"] + said["scale"]
    assert "threads race on `p.1`" in said["field"]
    assert "`ScatterSlice` of `bool`, for which not all bits are valid" in said["flags"]
    assert "no GPU gives a block more than" in said["huge"]
