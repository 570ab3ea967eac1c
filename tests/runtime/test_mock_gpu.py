"""The GPU's side of the Python runtime, on a mock of the driver, so that it is tested where there is no GPU.

The mock's process imports this file, so it must not import `tests.support`, which starts a real GPU.
"""

import concurrent.futures
import ctypes
import multiprocessing
import os
import struct
import unittest.mock
import warnings
from pathlib import Path

import numpy as np
import pytest

import rutile
from rutile.bundle.model import MAX_ITEMS
from rutile.runtime import cuda
from tests.runtime.mock_cuda import MockDriver

SOURCE = Path(__file__).parent.parent / "hosts/kernels/header.rs"
CHECKS = []


def check(function):
    """Registers a function to be run in the mock's process, with the mock and the kernels."""
    CHECKS.append(function)
    return function


def start():
    global mock
    assert not cuda.started()
    mock = MockDriver().install()
    os.environ.pop("RUTILE_DEVICE", None)
    os.environ.pop("RUTILE_CHECK", None)


def run(function):
    mock.launches.clear()
    mock.local_bytes = 0
    try:
        function(mock, rutile.load(SOURCE))
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from None


def count_general_launches():
    gpu, general = cuda.device(0), []
    gpu.launch = lambda *arguments, **named: general.append(cuda.Gpu.launch(gpu, *arguments, **named))
    return general


@check
def arrays_are_copied_and_freed_with_their_last_view(mock, kernels):
    array = rutile.to_device(values := np.arange(12, dtype="f4").reshape(3, 4))
    array[1] = values[1] = -1
    assert array.device == "cuda:0" and (array.numpy() == values).all()
    address, view = array._address, array[::-1, 1::2]
    del array
    assert (view.numpy() == values[::-1, 1::2]).all()
    del view
    assert address not in mock.memory


@check
def the_simt_fast_path_launches_as_the_general_path_does(mock, kernels):
    general, (x, y) = count_general_launches(), (rutile.zeros(5000), rutile.zeros(5000))
    for length in (5000, 4003, 7):
        kernels.axpy(a=2.0, x=x[:length], y=y[:length])  # Arguments by name take the general path.
        kernels.axpy(2.0, x[:length], y[:length])
        assert mock.launches[-1] == mock.launches[-2]
    assert (len(general), len(mock.launches)) == (3, 6)
    assert mock.launches[-1].arguments == struct.pack("<f4x4Q", 2.0, x._address, 7, y._address, 7)


@check
def slices_of_arrays_take_the_simt_fast_path_only_in_the_right_shape(mock, kernels):
    gather = rutile.load(SOURCE.parents[2] / "simt/opt/kernels/copies.rs").gather_records
    general, order, (x, out) = count_general_launches(), rutile.zeros(600, "u4"), rutile.zeros((2, 600, 9), "f8")
    for length in (600, 7):
        gather(order=order, x=x, out=out[:length])
        gather(order, x, out[:length])
        assert mock.launches[-1] == mock.launches[-2]
    assert (len(general), len(mock.launches)) == (2, 4)
    with pytest.raises(rutile.LaunchError, match=r"shape \(\.\.\., 9\)"):
        gather(order, rutile.zeros((9, 600), "f8"), out)
    with pytest.raises(rutile.LaunchError, match="overlap in memory"):
        gather(order, x[:300], x[298:])


@check
def the_fast_paths_decline_exactly_the_arrays_that_overlap(mock, kernels):
    general, flat, rows = count_general_launches(), rutile.zeros(256), rutile.zeros((96, 16))
    for launch, middle, touching, overlapping in [
        (lambda x, y: kernels.axpy(2.0, x, y), flat[64:96], (flat[:64], flat[96:160]), (flat[4:68], flat[92:156])),
        (kernels.double, rows[32:64], (rows[:32], rows[64:]), (rows[1:33], rows[63:95])),
    ]:
        general.clear()
        for other in (*touching, *touching):
            launch(middle, other)
        assert len(general) == 1
        for other in overlapping:
            with pytest.raises(rutile.LaunchError, match="overlap in memory"):
                launch(middle, other)
    assert len(mock.launches) == 8


@check
def an_absent_tensor_keeps_a_launch_on_the_fast_path_and_on_tma(mock, kernels):
    heads = rutile.load(SOURCE.parents[2] / "tile/kernels/parameters.rs").heads
    general, b = count_general_launches(), rutile.zeros((64, 64), "f2")
    (first, second), a = rutile.zeros((2, 1, 1, 64, 64), "f2"), rutile.zeros((1, 1, 64, 64), "f2")
    for out in (first, second):
        for c in (None, b):
            heads(out, a, b, c, None)
    assert (len(general), len(mock.launches)) == (2, 4)
    assert [len(loaded.code.descriptors) for loaded in heads._loaded.values()] == [5]
    assert mock.launches[-2].arguments[:8] == struct.pack("<Q", second._address)


@check
def lists_are_one_launch_whose_last_parameter_is_their_table(mock, kernels):
    stamp, gpu, tables = rutile.load(SOURCE.parents[2] / "tile/kernels/lists.rs").stamp, cuda.device(0), []

    def launch(configuration, function, pointers, extra):
        tables.append(ctypes.string_at(pointers[len(stamp._kernel.slots())], 4 * MAX_ITEMS + 8))
        return mock.direct_cuLaunchKernelEx(configuration, function, pointers, extra)

    a, b, c, d = rutile.zeros((4, 4, 8), "i4")
    with unittest.mock.patch.object(gpu, "launch_kernel", launch):
        for out in ([a, b[:2]], [b, a[:2]]):
            stamp(out, [c, c], d[:2, :4])
    assert [launch.grid for launch in mock.launches] == [(6, 1, 1)] * 2
    first_blocks = struct.pack("<2I", 0, 4).ljust(4 * MAX_ITEMS, b"\xff")
    assert tables == [first_blocks + struct.pack("<Q", first._address) for first in (a, b)]


@check
def a_tile_kernel_that_spills_warns_once(mock, kernels):
    out, x = rutile.zeros((32, 32)), rutile.zeros((32, 32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mock.local_bytes = 256
        rutile.load(SOURCE).double(out, x)
        mock.local_bytes = 264
        kernels.axpy(2.0, x, out)
        assert not caught
        for _ in range(2):
            kernels.double(out, x)
            kernels.double(out[:, :31], x[:, :31])
            mock.local_bytes += 8
    (message,) = [str(each.message) for each in caught]
    assert "header.rs:" in message and "spills registers" in message and "264 bytes" in message


@check
def tuning_writes_to_a_copy_and_a_recording_is_a_graph(mock, kernels):
    kernels.double._state.provider.identity += os.urandom(8).hex()
    tuned, out, x = rutile.autotune(kernels.double), rutile.zeros((32, 32)), rutile.zeros((32, 32))
    tuned(out, x)
    *trials, last = (int.from_bytes(launch.arguments[:8], "little") for launch in mock.launches)
    assert trials and out._address not in trials and last == out._address
    rutile.record(tuned, out, x)()
    assert mock.launches[-1].stream and {"cuGraphLaunch", "cuGraphExecDestroy"} <= set(mock.calls)


@check
def a_recording_has_only_the_edges_that_its_arrays_need(mock, kernels):
    x, a, b, c = rutile.zeros((4, 32, 32))

    def step():
        kernels.double(a, x)
        kernels.double(b, x)
        kernels.axpy(1.0, a, b)
        kernels.double(c[:16], b[:16])
        kernels.double(c[16:], b[16:])
        kernels.bump[1, 1]()  # It changes a static, which is none of its arguments.
        kernels.double(a, x)
        kernels.relay[2, 1](None)  # It is cooperative.

    rutile.record(step)
    early = [(0, 2), (1, 2), (2, 3), (2, 4), (3, 5), (4, 5), (5, 6)]
    assert mock.edges == dict.fromkeys(early, True) | {(6, 7): False}


@check
def a_small_recorded_launch_lets_the_next_start_and_prefetch_its_weights(mock, kernels):
    gpu, slot, requests = cuda.device(0), kernels.double._kernel.parameters[1].request_slot, []

    def launch(configuration, function, pointers, extra):
        count, flags = struct.unpack("<2I", ctypes.string_at(pointers[0] + slot, 8))
        requests.append((count, flags >> 31))
        return 0

    out, other, weights = rutile.zeros((3, 600, 2048))
    small, given = other.reshape((-1, 3))[:7], weights.reshape((-1, 3))
    cases = [
        (small, given[:7], (0, True)),  # Nothing comes before it.
        (small, given[:7], (80, True)),
        (small, given[1:8], (0, True)),  # It is not aligned.
        (small, weights[:7, :3], (0, True)),  # It is not dense.
        (out, weights, (2 << 20, False)),
        (small, given[:7], (0, True)),  # The launch before it is large.
        (other, out, (0, False)),  # An earlier launch has written it.
    ]
    with unittest.mock.patch.object(gpu, "launch_kernel", launch):
        rutile.record(lambda: [kernels.double(*case[:2]) for case in cases])
        kernels.double(small, given[:7])
    assert requests == [*(case[2] for case in cases), (0, False)]


@check
def a_recorded_launch_loads_early_only_what_no_launch_before_may_write(mock, kernels):
    project = rutile.load(SOURCE.parents[2] / "tile/kernels/vectors.rs").project
    slots, requests = [each.request_slot for each in project._kernel.parameters[1:4]], []

    def launch(configuration, function, pointers, extra):
        is_project = len(requests) != 5
        requests.append([ctypes.string_at(pointers[0] + slot + 7, 1)[0] for slot in slots if is_project])
        return 0

    first, second, third = matrices = rutile.zeros((3, 256, 256), "i4")
    x, y = rutile.zeros((2, 256), "i4")

    def step():
        project(y, x, first, x, 0)
        project(second[255], y, first, y, 0)
        project(x, y, second, None, 0)
        project(third[0], x, second, None, 0)
        project(y, x, matrices.reshape((-1, 256))[255:511], None, 0)  # It ends just before what has been written.
        kernels.bump[1, 1]()
        project(x, y, first, None, 0)

    with unittest.mock.patch.object(cuda.device(0), "launch_kernel", launch):
        rutile.record(step)
    ready, at_start = 0x40, 0x20
    del requests[5]
    assert requests == [
        [at_start, ready, ready],
        [at_start, ready, 0],
        [at_start, 0, 0],
        [0, 0, 0],
        [at_start, ready, 0],
        [0, 0, 0],
    ]


@check
def a_copy_and_a_launch_wait_only_for_work_on_their_own_memory(mock, kernels):
    def waits_of(work):
        mock.waits.clear()
        work()
        return mock.waits.copy()

    (first, second), other, host = rutile.zeros((2, 32, 32)), rutile.zeros((32, 32)), rutile.pinned((2, 32, 32))
    with unittest.mock.patch.object(mock, "is_busy", True):
        kernels.axpy(1.0, other[0], other[1])
        assert waits_of(lambda: first.copy_from(host[0])) == waits_of(lambda: second.copy_from(host[1])) == []
        downloads, uploads = cuda.device(0).copies._streams
        assert waits_of(lambda: kernels.double(other, first)) == [(0, uploads, mock.work[uploads] - 1)]
        assert waits_of(lambda: second.copy_from(host[1])) == []
        after_first = mock.work[0]
        assert waits_of(lambda: kernels.double(other, second))[-1] == (0, uploads, mock.work[uploads])  # The fast path.
        assert waits_of(lambda: first.copy_from(host[0])) == [(uploads, 0, after_first)]
        # It follows the launches that wrote its array, and the upload that reads its destination.
        waits = waits_of(lambda: other.copy_to(host[0]))
        assert (waits[0], waits[-1]) == ((downloads, 0, mock.work[0]), (downloads, uploads, mock.work[uploads]))
        step = rutile.record(kernels.double, second, first)
        first.copy_from(host[1])
        assert waits_of(step) == [(0, uploads, mock.work[uploads])]
        assert first.__cuda_array_interface__  # From now on, another library may use it at any time.
        assert waits_of(lambda: first.copy_from(host[1]))[-1] == (0, uploads, mock.work[uploads])
    address = host.ctypes.data
    host = None
    assert address in mock.memory
    rutile.synchronize()
    assert address not in mock.memory


@check
def a_launch_on_structs_of_arrays_is_prepared_as_the_tuner_does(mock, kernels):
    runs = rutile.segments(rutile.zeros(8, "u4"), np.array([0, 4, 8]))
    kernel, values = kernels.sum_runs, (runs, (rutile.zeros(4, "u4"), rutile.zeros(1, "u4")))
    bound, device, plan = kernel._bind(None, values)
    mock.launches.clear()
    kernel._prepare(device, plan, bound, None, values)()
    assert len(mock.launches) == 1


@check
def a_tma_descriptor_is_encoded_by_the_driver(mock, kernels):
    array = rutile.zeros((64, 64))
    assert rutile.tma_descriptor(array, (8, 8))._encoded.numpy().view("u8")[0] == array._address


@pytest.fixture(scope="module")
def process():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
        yield pool


@pytest.mark.parametrize("function", CHECKS)
def test_with_a_mock_driver(process, function):
    process.submit(run, function).result()
