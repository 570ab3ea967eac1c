"""Every kind of argument arrives as Rust laid it out, and a bad one is refused by name before anything runs."""

import dataclasses

import numpy as np
import pytest

import rutile
from tests.runtime import KERNELS
from tests.support import BASIC, dev, floats, panics


@pytest.fixture(scope="module")
def types():
    return rutile.load(KERNELS / "types.rs")


@pytest.fixture(scope="module")
def on_cpu():
    return rutile.load(BASIC, device="cpu")


def test_vector_add_needs_no_launch_configuration(basic):
    a, b, c = floats(1024), floats(1024, seed=1), rutile.zeros(1024)
    basic.add(dev(a), dev(b), c)
    np.testing.assert_array_equal(c.numpy(), a + b)


def test_axpy_with_named_arguments_and_any_contiguous_shape(basic):
    x, y = floats(10, 10, 10), dev(np.ones(1000, "f4"))
    for _ in range(2):
        basic.axpy(2, y=y, x=dev(x))
    np.testing.assert_allclose(y.numpy(), 1 + 4 * x.ravel(), rtol=1e-5, atol=1e-6)


def test_scalars_of_every_width(types):
    out = rutile.zeros((1, 9), "f8")
    for _ in range(2):
        types.scalars(200, -3 * 2**64 + 9, np.uint16(60000), True, "é", 1.5, 1.00390626, 1e300, None, out)
        assert out.numpy().tolist() == [[200, -3, 9, 60000, 1, 0xE9, 1.5, 1.0078125, 1e300]]


@dataclasses.dataclass
class Particle:
    position: list
    id: int
    mass: float


def test_structs_as_dicts_tuples_and_dataclasses(types):
    out = rutile.zeros(13, "f8")
    for _ in range(2):
        types.by_value(
            1, {"x": 2, "y": 0, "z": 0, "w": 3}, 4, (5, 2**40, 7), Particle([0, 0, 8], 9, 10), [11, -12, 13], out
        )
        assert out.numpy().tolist() == [1, 2, 3, 4, 5, 2**40, 7, 8, 9, 10, 11, -12, 13]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("Low", "Stop", None, {"float": 2.5}), [-5, 0, -1, 2.5]),
        ((70000, {"Add": 3}, 9, {"whole": 0x3F800000}), [70000, 13, 9, 1]),
        ((-5, {"Scale": {"by": 0.5}}, 1, {"float": 0}), [-5, 5, 1, 0]),
    ],
)
def test_enums_and_unions_by_value(types, given, expected):
    out = rutile.zeros((1, 4))
    types.choices(*given, out)
    assert out.numpy().tolist() == [expected]


def test_slices_of_structs_use_the_reported_dtype(types):
    assert types.dtype("Mixed") == types.drift.dtype("mixed")
    assert types.dtype("Mixed").itemsize == 16
    particles = dev([([1, 2, 3], 10, 0), ([4, 5, 6], 20, 0)], types.dtype("Particle"))
    types.drift(0.5, particles, dev([(1, 2**40, 3), (4, 5, 6)], types.dtype("Mixed")))
    result = particles.numpy()
    assert result["position"].tolist() == [[1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]
    assert (result["id"].tolist(), result["mass"].tolist()) == ([13, 26], [2**40 + 1, 9])


def test_slices_of_enums(types):
    actions = np.zeros(3, types.dtype("Action"))
    actions["tag"] = [0, 1, 2]
    actions["Add"]["0"][1], actions["Scale"]["by"][2] = 4, 2.5
    out = rutile.zeros((3, 3))
    types.enum_slices(dev([-5, 70000, -5], "i4"), dev([7, 0, 1], "u4"), dev(actions), out)
    assert out.numpy().tolist() == [[1, 7, 0], [0, -1, 14], [1, 1, 25]]


@pytest.mark.parametrize("view", [np.float32, np.uint8])
def test_a_struct_of_like_fields_can_be_an_axis_or_bytes(types, view):
    quads, out = np.arange(20, dtype="f4").reshape(5, 4), rutile.zeros(5)
    types.quad_sums(dev(quads.view(view)), out)
    np.testing.assert_array_equal(out.numpy(), quads.sum(axis=1))


def test_disjoint_slices_with_rows(types):
    out = rutile.zeros((70, 5), "u4")
    types.static_rows(out)
    np.testing.assert_array_equal(out.numpy().ravel(), np.arange(350))
    out = rutile.zeros((37, 45), "u4")
    types.runtime_rows(out)
    np.testing.assert_array_equal(out.numpy(), np.add.outer(100 * np.arange(37), np.arange(45)))
    with pytest.raises(rutile.LaunchError, match="`out` has rows of 5"):
        types.static_rows(out)


VIEWS = {
    "transposed": lambda m: m.T[:6, :7],
    "stepped": lambda m: m[::2, 1::2][:6, :7],
    "reversed": lambda m: m[::-1, ::-1][:6, :7],
}


@pytest.mark.parametrize("target", VIEWS)
@pytest.mark.parametrize("source", [*VIEWS, "broadcast"])
def test_views_honour_strides(on_cpu, source, target):
    a = VIEWS[source](floats(16, 16)) if source in VIEWS else np.broadcast_to(floats(7), (6, 7))
    whole, expected = np.zeros((2, 16, 16), "f4")
    on_cpu.copy_matrix(a, VIEWS[target](whole))
    VIEWS[target](expected)[...] = a
    np.testing.assert_array_equal(whole, expected)


def test_interleaved_views_of_one_array_do_not_overlap(on_cpu):
    matrix = floats(4, 8)
    on_cpu.copy_matrix(matrix[:, :4], matrix[:, 4:])
    np.testing.assert_array_equal(matrix[:, 4:], floats(4, 8)[:, :4])


def test_raw_pointers_take_arrays_addresses_and_none(basic):
    source, target = dev(floats(9)), rutile.zeros(9)
    basic.raw_copy(source, target, 8)
    np.testing.assert_array_equal(target.numpy(), [*floats(9)[:8], 0])
    basic.raw_copy(None, target, 2)
    basic.raw_copy(target, target, 9)
    assert target.numpy()[:3].tolist() == [-1, -1, floats(9)[2]]
    basic.raw_copy(source._address + 4, target, 1)
    assert target.numpy()[0] == floats(9)[1]


def test_empty_arrays(basic):
    basic.add(rutile.zeros(0), rutile.zeros(0), rutile.zeros(0))
    basic.add[0, 256](rutile.zeros(0), rutile.zeros(0), rutile.zeros(0))
    basic.add[1, 256](rutile.zeros(0), rutile.zeros(0), rutile.zeros(0))
    basic.copy_matrix(rutile.zeros((0, 3)), rutile.zeros((0, 3)))
    with panics("the len is 0 but the index is 0"):
        basic.add(rutile.zeros(0), rutile.zeros(1), rutile.zeros(1))


def test_arrays_past_two_to_the_31_elements(basic):
    n = 2**31 + 1000
    out = rutile.zeros(n, np.uint8)
    basic.mark_bytes(out)
    result = np.from_dlpack(out) if out.device == "cpu" else out.numpy()
    for start in (0, 2**31 - 1000):
        np.testing.assert_array_equal(result[start : start + 2000], np.arange(start, start + 2000) % 251)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_anything_with_dlpack(basic):
    c = rutile.zeros(100)
    basic.add(OnlyDlpack(dev(floats(100))), dev(floats(100)), OnlyDlpack(c))
    np.testing.assert_array_equal(c.numpy(), 2 * floats(100))


def test_device_arrays_are_copies():
    host = floats(3, 4)
    array = rutile.to_device(host.T)
    host[...] = 0
    assert (array.shape, array.dtype, len(array)) == ((4, 3), np.float32, 4)
    np.testing.assert_array_equal(array.numpy(), floats(3, 4).T)
    assert rutile.to_device(np.int16(3)).numpy().tolist() == 3


DEVICE_VIEWS = [
    lambda x: x[1],
    lambda x: x[1, 2, -3],
    lambda x: x[..., 1::3],
    lambda x: x[::-1, None, np.int64(2)],
    lambda x: x[:, 9:],
    lambda x: x.swapaxes(0, 2)[1:],
    lambda x: x[:, :, :4].reshape((12, 2, 2)),
]


@pytest.mark.parametrize("view", DEVICE_VIEWS)
def test_views_of_device_arrays_follow_numpy(view):
    ours, expected = view(dev(floats(3, 4, 8))), view(floats(3, 4, 8))
    assert (ours.shape, ours.size) == (expected.shape, expected.size)
    np.testing.assert_array_equal(ours.numpy(), expected)
    assert ours.numpy().flags.c_contiguous


def test_a_part_of_a_device_array_can_be_assigned_to():
    x = rutile.zeros((3, 2), "i4")
    x[1:], x[0, 1] = [4, 5], 7
    assert x.numpy().tolist() == [[0, 7], [4, 5], [4, 5]]
    with pytest.raises(ValueError, match="only a contiguous part"):
        x[:, 0] = 1


def test_kernels_take_views_of_device_arrays(basic):
    x, y = dev(floats(4, 8)), rutile.zeros((8, 8))
    basic.copy_matrix(OnlyDlpack(x.swapaxes(0, 1)), y[:, ::2])
    for _ in range(2):
        basic.axpy(1.0, x[1], y[0])
    expected = np.zeros((8, 8), "f4")
    expected[:, ::2] = floats(4, 8).T
    np.testing.assert_allclose(y.numpy(), expected + 2 * np.outer(np.eye(8)[0], floats(4, 8)[1]), atol=1e-6)
    with pytest.raises(rutile.LaunchError, match=r"`y` .* C-contiguous"):
        basic.axpy(1.0, x[1], y[:, 0])
    with pytest.raises(ValueError, match=r"cannot view an array of shape \(8, 4\)"):
        x.swapaxes(0, 1).reshape(32)
    with pytest.raises(TypeError, match=r"not \[0, 1\]"):
        x[[0, 1]]


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(n):
    return np.ndarray(n, "f4", np.zeros(4 * n + 8, "u1"), 1)


BAD = {
    "dtype": (
        lambda x, y: (2, x.astype("f8"), y),
        r"`x` is `&\[f32\]`, so it takes an array of dtype float32, not float64",
    ),
    "byte order": (lambda x, y: (2, x.astype(">f4"), y), "`x` .* not >f4"),
    "too few": (
        lambda x, y: (2, x),
        r"takes 3 arguments \(a: f32, x: &\[f32\], y: &mut \[f32\]\), but got 2: `y` is missing",
    ),
    "too many": (lambda x, y: (2, x, y, 1), "takes 3 arguments .* but got 4"),
    "range": (lambda x, y: (1e300, x, y), "`a` is `f32`, and 1e.300 is out of its range"),
    "text": (lambda x, y: ("2", x, y), "`a` is `f32`, so it takes a number, not '2'"),
    "array for scalar": (lambda x, y: (x, x, y), "`a` is `f32`, so it takes a number"),
    "list": (lambda x, y: (2, [1.0], y), "`x` takes an array .* not a list"),
    "strided": (lambda x, y: (2, x[:4], y[::2]), "`y` .* C-contiguous"),
    "transposed": (lambda x, y: (2, x.reshape(2, 4).T, y), "`x` .* C-contiguous"),
    "read-only": (lambda x, y: (2, x, read_only(y[:])), "`y` .* read-only"),
    "read-only through DLPack": (lambda x, y: (2, x, OnlyDlpack(read_only(y[:]))), "`y` .* read-only"),
    "misaligned": (lambda x, y: (2, x, misaligned(8)), "`y` needs an address that is a multiple of 4"),
    "same": (lambda x, y: (2, y, y), "`x` and `y` overlap in memory, and `y` is written"),
    "overlapping": (lambda x, y: (2, y[:5], y[4:]), "`x` and `y` overlap"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_argument_is_named_and_changes_nothing(on_cpu, case):
    make, message = BAD[case]
    x, y = np.ones((2, 8), "f4")
    with pytest.raises(rutile.LaunchError, match=message):
        on_cpu.axpy(*make(x, y))
    assert y.tolist() == [1] * 8


def test_bad_arguments_are_refused_after_good_ones(basic):
    x, y = dev(np.ones(8, "f4")), rutile.zeros(8)
    for _ in range(2):
        basic.slow_increment(1, y)
        basic.axpy(1.0, x, y)
    for arguments in [(1.0, y, y), (1e300, x, y), (1.0, dev(np.ones(8)), y), (1.0, x)]:
        with pytest.raises(rutile.LaunchError):
            basic.axpy(*arguments)
    for rounds in (2**40, -1, 1.0, True):
        with pytest.raises(rutile.LaunchError, match="`rounds` is `u32`"):
            basic.slow_increment(rounds, y)
    assert y.numpy().tolist() == [4] * 8


def test_inputs_may_overlap_and_outputs_may_touch(on_cpu):
    data = np.arange(8, dtype="f4")
    on_cpu.add(data[:4], data[:4], data[4:])
    assert data.tolist() == [0, 1, 2, 3, 0, 2, 4, 6]


def test_a_view_that_repeats_elements_cannot_be_written(on_cpu):
    repeating = np.lib.stride_tricks.as_strided(np.zeros(20, "f4"), (3, 4), (8, 4))
    with pytest.raises(rutile.LaunchError, match=r"`target` is written, but elements .* share memory"):
        on_cpu.copy_matrix(floats(3, 4), repeating)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((1, "Stop", None, {"float": 0}), "`level` .* variants Low, High, not 1"),
        (("Low", {"Add": 256}, None, {"float": 0}), "`action` at `.Add.0` is `u8`, and 256 is out of its range"),
        (("Low", {"Scale": {"bye": 1}}, None, {"float": 0}), "lacks `by`"),
        (("Low", "Stop", 0, {"float": 0}), "`maybe` .* 0 is out of its range"),
        (("Low", "Stop", None, 1.0), "`bits` .* a dict with one of its fields"),
    ],
)
def test_bad_enums_and_unions(types, given, message):
    with pytest.raises(rutile.LaunchError, match=message):
        types.choices(*given, rutile.zeros((1, 4)))


def test_atomic_flags_take_a_bool_array():
    source = """use core::sync::atomic::{AtomicBool, Ordering};
    #[kernel] fn k(flags: &[AtomicBool]) { flags[2 * thread::index_1d()].store(true, Ordering::Relaxed) }"""
    flags = rutile.zeros(5, bool)
    rutile.compile(source).k[1, 2](flags)
    assert flags.numpy().tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rutile.load(None), rutile.SetupError, "takes the path of .* not NoneType"),
        (lambda: rutile.zeros(-1), ValueError, "negative size, as -1 does"),
        (lambda: rutile.zeros((2, 1.5)), TypeError, r"whole number or a tuple of them, not \(2, 1.5\)"),
        (lambda: rutile.zeros(3, "foo"), TypeError, "'foo' is not a dtype"),
        (lambda: rutile.to_device([[1], [2, 3]]), ValueError, "rows have one length"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
