"""Arrays that come and go through DLPack and the CUDA array interface, and what `to_device` makes of any array."""

import concurrent.futures
import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.runtime import cuda
from rutile.runtime.arguments import dlpack
from rutile.runtime.cuda import driver
from tests.support import BASIC, dev

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
VALUES = [[1, 2, 4], [8, 0.5, 0.25]]
"""Every narrow type holds them exactly."""
SLOW = 3_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def device(request):
    return request.param


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("name", [*NARROW, "float16", "complex128", "bool"])
def test_every_type_goes_to_pytorch_and_back(torch, name, device):
    theirs = torch.tensor(VALUES).to(getattr(torch, name))
    expected = np.array(VALUES).astype(getattr(ml_dtypes, name, name))
    for given in (theirs.to(device), OnlyDlpack(theirs.to(device))):
        ours = rutile.to_device(given, device)
        assert (ours.dtype, ours.numpy().tobytes()) == (expected.dtype, expected.tobytes())
    shared = torch.from_dlpack(ours[:, 1:])
    assert (shared.dtype, shared.device.type, shared.stride()) == (theirs.dtype, device, (3, 1))
    assert shared.data_ptr() == ours._address + expected.itemsize
    assert torch.from_dlpack(ours).cpu().view(torch.uint8).numpy().tobytes() == expected.tobytes()


def test_a_kernel_takes_bfloat16_through_dlpack(basic):
    basic.double_bf16(OnlyDlpack(x := dev(VALUES, ml_dtypes.bfloat16)))
    assert x.numpy().tolist() == [[2, 4, 8], [16, 1, 0.5]]


def test_an_export_keeps_the_memory_alive_and_no_longer(torch, device):
    ours = rutile.to_device(np.arange(4, dtype="f4"), device)
    memory = weakref.ref(ours._allocation)
    shared, unused = torch.from_dlpack(ours[1:]), ours.__dlpack__()
    del ours, unused
    assert memory() is not None and shared.tolist() == [1, 2, 3]
    del shared
    gc.collect()
    assert memory() is None


def test_the_options_of_an_export(device):
    ours = rutile.to_device(np.arange(4, dtype="f4"), device)
    copy = np.from_dlpack(ours, device="cpu", copy=True)
    ours[...] = 9  # An older NumPy makes the copy read-only, so it is the original that changes.
    assert (copy.tolist(), ours.numpy().tolist()) == ([0, 1, 2, 3], [9, 9, 9, 9])
    with pytest.raises(BufferError, match=r"the DLPack device \(4, 0\)"):
        ours.__dlpack__(dl_device=(4, 0))
    with pytest.raises(BufferError, match="no type for"):
        rutile.zeros(2, "f4,i4", device).__dlpack__()


@pytest.mark.parametrize("is_versioned", [False, True])
def test_a_byte_offset_is_followed(basic, is_versioned):
    class Offset(OnlyDlpack):
        """Shares all but the first two elements, and leaves the address as it was."""

        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, stream=None, **options):
            if options and not is_versioned:
                raise TypeError("it knows no `max_version`")
            capsule = self.array.__dlpack__(stream=stream, **options)
            tensor = dlpack._open(capsule)[0]
            tensor.byte_offset, tensor.shape[0] = 8, 3
            return capsule

    basic.axpy(1.0, Offset(dev([1, 2, 3, 4, 5], "f4")), Offset(y := rutile.zeros(5)))
    assert y.numpy().tolist() == [0, 0, 3, 4, 5]


def test_a_read_only_array_stays_so_through_dlpack(basic):
    with pytest.raises(rutile.LaunchError, match="the array is read-only"):
        basic.mark_bytes(OnlyDlpack(np.frombuffer(bytes(4), "u1")))


def test_to_device_keeps_the_values_of_lazy_and_strided_tensors(torch):
    numbers = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])
    for tensor in (numbers.conj(), numbers.conj().imag, numbers.T[1:], torch.ones(1).expand(2, 3), torch.ones(0, 2)):
        copy = rutile.to_device(tensor)
        assert (copy.shape, copy.numpy().tolist()) == (tensor.shape, tensor.tolist())
    (array := rutile.zeros(2))[:] = torch.tensor([1.5, 2], dtype=torch.bfloat16)
    assert array.numpy().tolist() == [1.5, 2]


def test_to_device_refuses_tensors_that_it_cannot_copy_whole(torch):
    weight = torch.ones(2, requires_grad=True)
    for tensor, reason in [
        (weight, "requires grad"),
        (torch.nn.UninitializedBuffer(), "lazy module"),
        (torch.ones(2).to_sparse(), "takes a dense tensor"),
        (torch.ones(2, device="meta"), "takes a dense tensor"),
    ]:
        with pytest.raises(rutile.LaunchError, match=reason):
            rutile.to_device(tensor)
    with torch.no_grad():
        assert rutile.to_device(weight).numpy().tolist() == [1, 1]


def test_to_device_gives_this_machines_byte_order(basic):
    basic.axpy(2.0, rutile.to_device(np.array([1, 2], ">f4")), y := rutile.zeros(2))
    assert y.numpy().tolist() == [2, 4]


MASKED = np.ma.masked_array(np.ones(2, "f4"), [False, True])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda kernels: rutile.to_device(MASKED), "mask would be lost"),
        (lambda kernels: rutile.to_device([[MASKED]]), "mask would be lost"),
        (lambda kernels: rutile.zeros(2).__setitem__(..., MASKED), "mask would be lost"),
        (lambda kernels: rutile.to_device(None), "cannot hold Python objects"),
        (lambda kernels: rutile.zeros(1 << 70), "larger than any memory"),
        (lambda kernels: rutile.zeros(1 << 58), "cannot allocate"),
        (lambda kernels: rutile.zeros((1,) * 65), "can have 64 axes"),
        (lambda kernels: rutile.partition(None, 4, blocks=(2, 3)), r"blocks of a partition .* not \(2, 3\)"),
        (lambda kernels: rutile.partition(None, True), "shape of a partition"),
        (lambda kernels: rutile.partition(rutile.partition(None, 4), 8), "a partition already"),
        (lambda kernels: rutile.record(None), "takes a function"),
        (lambda kernels: rutile.record(lambda: (yield)), "would run none of its launches"),
        (lambda kernels: rutile.autotune(kernels.axpy, N=np.array(3)), "a list of values for `N`"),
        (lambda kernels: kernels.axpy(MASKED[1], MASKED.data, MASKED.data), "`a` got a masked value"),
        (lambda kernels: kernels.axpy(10**5000, MASKED.data, MASKED.data), "an integer of 16610 bits is out of"),
        (lambda kernels: kernels.axpy.ptx(90), "unknown architecture '90'"),
        (lambda kernels: kernels.dtype(np.float32), "has no one dtype"),
        (lambda kernels: kernels.set_constant(np.ones(2), "NAME"), "has no one constant"),
        (lambda kernels: rutile.tma_descriptor(np.zeros(8, "f4"), (4,), np.ones(2)), "takes a swizzle"),
        (lambda kernels: kernels.greet(np.timedelta64(1, "s")), "a value without a unit"),
        (lambda kernels: kernels.axpy(1.0, np.ones(2, ">f4"), MASKED.data), "not >f4"),
    ],
)
def test_a_bad_argument_gets_one_of_our_errors(basic, call, reason):
    with pytest.raises(rutile.Error, match=reason):
        call(basic)


def test_a_module_does_not_remember_the_pin_of_the_environment(monkeypatch):
    x, y = dev([1, 2], "f4"), rutile.zeros(2)
    with monkeypatch.context() as patch:
        patch.setenv("RUTILE_DEVICE", "cuda" if x.device == "cpu" else "cpu")
        kernels = rutile.load(BASIC)
        with pytest.raises(rutile.Error, match=r"pinned to cpu|cuda:0 is needed"):
            kernels.axpy(2.0, x, y)
    kernels.axpy(2.0, x, y)
    assert y.numpy().tolist() == [2, 4]


@pytest.mark.needs_gpu
@pytest.mark.parametrize("way", ["launch", "recording", "thread"])
def test_a_producers_stream_comes_before_the_launch_and_is_held_back_for_it(basic, way):
    x, gpu, seen = rutile.zeros(256), cuda.device(0), np.zeros(256, "f4")
    with gpu.current():
        stream = driver.call("cuStreamCreate", 1)
    shared = OnlyInterface(x, stream=int(stream))

    def launch():
        basic.slow_increment(SLOW, shared)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Its thread has no context.
        run = {"launch": launch, "recording": rutile.record(launch), "thread": lambda: pool.submit(launch).result()}
        for start in (1, 2, 3):
            with gpu.current():
                hold = driver.direct("cuLaunchHostFunc", 10000)
                assert hold(ctypes.c_void_p(int(stream)), ctypes.CDLL(None).usleep, ctypes.c_void_p(50_000)) == 0
                driver.call("cuMemsetD32Async", x._address, int(np.float32(start).view("u4")), 256, stream)
            run[way]()
            with gpu.current():
                driver.call("cuMemcpyDtoHAsync", seen.ctypes.data, x._address, seen.nbytes, stream)
                driver.call("cuStreamSynchronize", stream)
            assert seen.tolist() == [start + 1] * 256


@pytest.mark.needs_gpu
def test_a_consumer_on_another_stream_sees_what_our_launches_wrote(basic, torch):
    cupy, x = pytest.importorskip("cupy"), rutile.zeros(256)
    for count in (1, 2, 3):
        basic.slow_increment(SLOW, x)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.from_dlpack(x).tolist() == [count] * 256
    basic.slow_increment(SLOW, x)
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.asarray(OnlyInterface(x)).tolist() == [4] * 256


@pytest.mark.needs_gpu
def test_what_the_cuda_array_interface_may_and_may_not_say(basic):
    x = dev([1, 2, 3, 4], "f4")
    assert rutile.to_device(OnlyInterface(x[::-2])).numpy().tolist() == [4, 2]
    assert rutile.to_device(OnlyInterface(x[:0])).shape == (0,)
    pairs = np.array([(1, 2.5)], np.dtype("u1,f8", align=True))
    assert rutile.to_device(OnlyInterface(dev(pairs))).numpy().tolist() == [(1, 2.5)]
    for changes, reason in [
        ({"mask": x}, "with a mask"),
        ({"typestr": ">f4"}, "not >f4"),
        ({"data": (x._address, True)}, "read-only"),
        ({"data": (64, False)}, "no GPU has memory at 0x40"),
        ({"strides": (4, 4)}, "no array has the shape"),
    ]:
        with pytest.raises(rutile.LaunchError, match=reason):
            basic.slow_increment(1, OnlyInterface(x, **changes))
