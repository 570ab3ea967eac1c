"""The C header launches as Python does, and CUDA C++ links with exported functions."""

import ctypes
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rutile
from rutile.bundle import archive, cache, rules, targets
from rutile.bundle.model import Options
from rutile.cli.build import build_files
from rutile.cli.main import app
from rutile.compiler.driver import client
from rutile.compiler.targets.nvidia import assembler
from rutile.cpp import tables
from rutile.loading.api import open_source
from rutile.loading.verdicts import judge
from rutile.runtime import cpu, cuda
from rutile.runtime.arguments import binding, tensors
from rutile.runtime.cuda import driver
from rutile.runtime.device import grids
from rutile.runtime.launch import launcher
from tests.hosts import KERNELS
from tests.support import ROOT, TESTS, dev, floats, line_of, needs_hopper, on_gpu, on_vulkan

SOURCE = KERNELS / "header.rs"
NVCC = assembler.find_tool("nvcc")
pytestmark = pytest.mark.skipif(not NVCC, reason="there is no nvcc, which has cuda.h")
TOOLKIT = Path(NVCC or "nvcc").resolve().parent.parent
LAUNCH_ERROR, PANIC = 1, 2


class Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("message", ctypes.c_char * 508))


class Launch(ctypes.Structure):
    _fields_ = (
        *(("stream", ctypes.c_void_p), ("is_inferred", ctypes.c_bool)),
        *(("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared_bytes", ctypes.c_int)),
    )


class Layout(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), *((name, ctypes.c_int64 * 8) for name in "ab"), ("slab", ctypes.c_int64 * 3))


class Step(ctypes.Structure):
    _fields_ = (("amount", ctypes.c_double), ("float", ctypes.c_int16 * 2), ("mode", ctypes.c_uint8))


def compile_c(folder, *inputs):
    """Without `static`, so that ctypes finds the functions."""
    flags = ["-shared", "-fPIC", "-w", "-Dstatic=", "-Dinline=", "-Wl,-Bsymbolic", f"-I{TOOLKIT}/include"]
    output = folder / f"{len(list(folder.iterdir()))}.so"
    subprocess.run(["cc", *flags, "-xc", *inputs, "-o", output], check=True)
    return ctypes.CDLL(None, handle=open_lazily(output))


def open_lazily(path):
    """The mock lacks the functions that these kernels never need."""
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    return dlopen(bytes(path), os.RTLD_LAZY)


class Header:
    """Calls a launcher with Python's values."""

    def __init__(self, library):
        self.library, self.module, self.stream = library, ctypes.c_void_p(), None
        assert self.call("header_load", ctypes.byref(self.module)) == (0, "")

    def call(self, name, *values):
        function = self.library[name]
        function.restype = Status
        status = function(*values)
        return status.code, status.message.decode()

    def launch(self, name, shape, *values):
        grid, block, shared = grids.parse(name, shape) if shape else ((1, 1, 1), (1, 1, 1), None)
        words = [Launch(self.stream, not shape, grid, block, -1 if shared is None else shared)]
        for value in values:
            value, slab, *_ = tensors.unwrap(value)
            if value is None:
                words += [ctypes.c_void_p(), Layout()]
            elif isinstance(value, np.ndarray) or hasattr(value, "_address"):
                words.append(ctypes.c_void_p(getattr(value, "_address", None) or value.ctypes.data))
                strides = tuple(stride // value.dtype.itemsize for stride in value.strides)
                layout = Layout(len(strides), value.shape, strides, (slab or ())[-3:])
                words.append(layout if strides[1:] else ctypes.c_size_t(value.size))
            else:
                words.append(ctypes.c_float(value) if isinstance(value, float) else value)
        return self.call(f"header_{name.replace('::', '_')}", self.module, *words)

    def wait(self):
        return self.call("rutile_wait", self.module)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build_files(SOURCE, folder := tmp_path_factory.mktemp("header"), ["sm_90"], [], Options(), ["header"], [])
    return folder


@pytest.fixture(scope="module")
def mocked(folder):
    return Header(compile_c(folder, folder / "header.h", TESTS / "hosts/mock_driver.c"))


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE, device="cpu")


def aligned(*shape, dtype=np.float32):
    return np.from_dlpack(rutile.zeros(shape, dtype, "cpu"))


X, Y, M, N, WORDS = aligned(5000), aligned(5000), aligned(70, 96), aligned(70, 96), aligned(640, dtype=np.uint32)


def as_python_launches(kernel, shape, values):
    bound = binding.bind(kernel._kernel, values)
    plan = grids.plan(kernel._kernel, bytes(bound.buffer), shape and grids.parse(kernel.name, shape))

    def load(variant):
        code, blob = kernel._code(targets.gpu_targets(90), variant if variant == "aligned" else "general")
        return launcher.Loaded(kernel._kernel, code, blob, 0)

    loaded = kernel._code_for("mock", kernel._variant(plan, bound), plan, bound, load)
    return launcher._shape_for(loaded, plan, bound), bound.buffer, loaded.function


@pytest.mark.parametrize(
    ("name", "shape", "values"),
    [
        ("axpy", None, (2.0, X, Y)),
        ("axpy", None, (2.0, X[:4003], Y[:4003])),
        ("axpy", None, (2.0, X[:7], Y[:5])),
        ("axpy", None, (2.0, X[1:], Y[1:])),
        ("axpy", (3, 96), (2.0, X, Y)),
        ("copy", None, (M, N)),
        ("copy", None, (M[::-1, 1::2], N.T[:48, :].T)),
        ("copy", None, (M[:1], N[:1])),
        ("copy", ((2, 3), (8, 4)), (M, N)),
        ("reverse", None, (WORDS,)),
        ("axpy", (2, 64, 100_000), (2.0, X, Y)),
        ("tiles::double", None, (N, M)),
        ("tiles::double", None, (N[:, :95], M[:, :95])),
        ("tiles::double", None, (N.T, M.T)),
        ("tiles::fill", None, (rutile.partition(N.reshape(7, 10, 8, 12), (1, 1, 2, 4)), M[:, :4])),
        ("tiles::fill", None, (N.reshape(7, 10, 8, 12), None)),
        ("tiles::fold", (70, 1), (N, M)),
        ("tiles::split_sums", None, (N.view("i4")[:, :4], M.view("i4"))),
    ],
)
def test_it_launches_the_code_and_the_shape_that_python_does(mocked, kernels, name, shape, values):
    assert mocked.launch(name, shape, *values) == (0, "")
    expected, buffer, code = as_python_launches(kernels[name], shape, values)
    assert list((ctypes.c_uint * 7).in_dll(mocked.library, "last_configuration")) == [
        *sum(expected[:2], ()),
        expected[2],
    ]
    assert (
        ctypes.c_char_p.in_dll(mocked.library, "last_code").value.partition(b".file")[0] == code.partition(b".file")[0]
    )
    packed = bytes((ctypes.c_char * len(buffer)).in_dll(mocked.library, "last_arguments"))
    start = 8 * (name == "axpy")  # A float and its padding.
    assert (packed[: start // 2], packed[start:]) == (buffer[: start // 2], buffer[start:])


@pytest.mark.parametrize(
    ("name", "shape", "values", "reason"),
    [
        ("axpy", None, (2.0, Y[:100], Y[99:]), "parameters `x` and `y` overlap in memory, and `y` is written"),
        ("axpy", ((3, 2), 96), (2.0, X, Y), "needs a launch of one thread along y"),
        ("axpy", (3, 2048), (2.0, X, Y), "takes a block of 1 to 1024 threads"),
        ("axpy", None, (2.0, X.view(np.uint8)[1:9].view(np.float32), Y), "needs an address that is a multiple of 4"),
        ("axpy", None, (2.0, ctypes.c_void_p(), ctypes.c_size_t(1), Y), "is null, but not empty"),
        ("axpy", None, (2.0, ctypes.c_void_p(16), ctypes.c_size_t(-1), Y), "is larger than any array"),
        ("copy", None, (M, np.lib.stride_tricks.as_strided(N, (8, 8), (4, 4))), "its elements may share memory"),
        ("copy", ((1, 70000), 1), (M, N), "past the limit of 65535 blocks along y"),
        ("reverse", (2, 32), (WORDS,), "declares the block (64, 1, 1)"),
        ("reverse", (1, 64), (WORDS[:10],), "data.len() >= 64"),
        ("axpy", (1, 64, 1 << 20), (2.0, X, Y), "bytes of dynamic shared memory"),
        ("relay", None, (ctypes.c_void_p(16),), "cannot be inferred, because its blocks work together"),
        ("apply", None, (Step(mode=4), X.view(np.float64)), "needs a valid `Mode` in parameter `step`"),
        ("tiles::double", (9, 1), (N, M), "its outputs give 5 blocks along x, but the launch has 9"),
        ("tiles::fold", (70, 1), (M[5:6], M), "`sums` and `x` overlap in memory, and `sums` is written"),
        ("tiles::fold", (70, 1), (np.broadcast_to(N[0], N.shape), M), "its elements may share memory"),
        ("tiles::fold", None, (N, M), "cannot be inferred, because it has no `&mut Tensor`"),
    ],
)
def test_it_refuses_what_python_does(mocked, name, shape, values, reason):
    (last := ctypes.c_void_p.in_dll(mocked.library, "last_code")).value = None
    code, message = mocked.launch(name, shape, *values)
    assert (code, last.value) == (LAUNCH_ERROR, None) and reason in message


def offsets_for(header, *numbers):
    made, given = ctypes.c_void_p(), (ctypes.c_size_t * len(numbers))(*numbers)
    count = ctypes.c_size_t(len(numbers))
    return header.call("rutile_offsets_create", header.module, given, count, ctypes.byref(made)), made


def test_offsets_are_checked_once_and_give_the_launch(mocked):
    assert offsets_for(mocked, 0, 5, 4)[0] == (LAUNCH_ERROR, "segment 1 would start at 5 and end at 4")
    status, offsets = offsets_for(mocked, *range(301))
    appender = WORDS[400:500], ctypes.c_void_p(WORDS[500:].ctypes.data)
    assert status == mocked.launch("sum_runs", None, WORDS[:300], offsets, *appender) == (0, "")
    grid, _, _, block, *_ = (ctypes.c_uint * 7).in_dll(mocked.library, "last_configuration")
    assert (grid, block) == (2, 256)
    assert "its offsets go up to 300" in mocked.launch("sum_runs", None, WORDS[:299], offsets, *appender)[1]
    mocked.library.rutile_offsets_free(offsets)


@pytest.mark.parametrize(
    ("small", "x", "wide", "count"), [(-3, 0.1, 1 / 3, 3), (100, 2.0, -1e-7, 70), (0, -np.inf, 1e15, 0)]
)
def test_a_panic_reads_as_in_python(mocked, kernels, small, x, wide, count):
    with pytest.raises(rutile.KernelPanic) as caught:
        kernels.complain[1, 1](small, x, wide, np.arange(count, dtype=np.uint16))
    record = bytearray(ctypes.string_at(cpu.device()._mailbox.address, 4096))
    struct.pack_into("<Q", record, 0, 1)
    struct.pack_into("<I", record, 12, list(kernels.complain._state.provider.bundle.kernels).index("complain"))
    ctypes.memmove(ctypes.c_void_p.in_dll(mocked.library, "mailbox").value, bytes(record), len(record))
    assert mocked.launch("axpy", None, 2.0, X, Y) == mocked.wait() == (PANIC, str(caught.value))
    assert mocked.launch("axpy", None, 2.0, X, Y) == mocked.wait() == (0, "")


def test_rules_have_pythons_values_or_overflow(folder):
    numbers = [0, 3, -7, 64, (1 << 64) - 1, -(1 << 70)]
    cases = [[op, a, b] for op in ("+", "-", "*", "/", "%", "&", "<<", "<=", "min") for a in numbers for b in numbers]
    cases += [[op, bits, a] for op in ("wrap", "signed") for bits in (8, 64) for a in numbers]
    cases += [[">>", a, 65] for a in numbers] + [["if", a, 1, ["checked", 2]] for a in numbers]
    lines = (
        f"call.has_overflowed = 0; values[{n}] = {tables._expression(case)}; overflows[{n}] = call.has_overflowed;"
        for n, case in enumerate(cases)
    )
    (source := folder / "rules.c").write_text(
        '#include "header.h"\nrutile_call call;\n'
        f"void run(rutile_int *values, char *overflows) {{ {''.join(lines).replace('(call,', '(&call,')} }}"
    )
    values, overflows = aligned(len(cases), 16, dtype=np.uint8), aligned(len(cases), dtype=np.uint8)
    compile_c(folder, source).run(*(ctypes.c_void_p(each.ctypes.data) for each in (values, overflows)))
    for case, value, has_overflowed in zip(cases, values, overflows, strict=True):
        expected = rules.evaluate(case, b"")
        if has_overflowed:
            assert abs(expected) >> 127 or case[0] == "<<", case
        else:
            assert int.from_bytes(value.tobytes(), "little", signed=True) == expected, case


def test_it_is_clean_c_and_cpp_and_says_what_it_leaves_out(folder):
    text = (folder / "header.h").read_text()
    assert f"`greet` is left out: it prints at header.rs:{line_of(SOURCE, 'println')}" in text
    assert "`maybe` is left out: in parameter `value`, `Option<u32>` is an enum with data" in text
    assert "header_greet" not in text
    assert re.search(r"\n    float \*sums,\s+rutile_layout sums_layout,\s+const float \*x,", text)
    (folder / "use.c").write_text('#include "header.h"\n_Static_assert(offsetof(header_Step, mode) == 12, "");')
    (folder / "use.cpp").write_text('#include "header.h"\nstatic_assert(sizeof(header_Step) == 16, "");')
    for name, standard in (("use.c", "c11"), ("use.cpp", "c++11")):
        flags = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-isystem{TOOLKIT}/include"]
        subprocess.run(["cc", *flags, folder / name], check=True)


@pytest.mark.needs_gpu
@needs_hopper
def test_on_a_gpu(folder):
    with cuda.device(0).current():
        header = Header(compile_c(folder, folder / "header.h", "-xnone", "-l:libcuda.so.1", *driver_folder()))

    def run(*launch):
        assert header.launch(*launch) == header.wait() == (0, "")

    run("apply", None, Step(2.5, (0, -4), 200), values := dev([1, 2], np.float64))
    assert values.numpy().tolist() == [-1.5, 1]
    run("copy", None, dev(matrix := floats(33, 50)), out := rutile.zeros((33, 50)))
    assert (out.numpy() == matrix).all()
    run("tiles::double", None, out, dev(matrix))
    assert (out.numpy() == 2 * matrix).all()
    run("tiles::fold", (33, 1), sums := dev(np.ones((1, 4), "f4")), dev(matrix))
    np.testing.assert_allclose(sums.numpy()[0], 1 + matrix[:, :4].sum(0), atol=1e-4)
    digits = np.random.default_rng(0).integers(10, size=(301, 12), dtype="i4")
    for rows in (301, 1):
        run("tiles::split_sums", None, sums := rutile.zeros((rows, 4), "i4"), dev(digits))
        assert (sums.numpy() == 100 * digits[:rows, :4] + 10 * digits[:rows, 4:8] + digits[:rows, 8:]).all()
    run("reverse", None, words := dev(np.arange(64), np.uint32))
    assert words.numpy().tolist() == list(range(64))[::-1]
    run("relay", (2, 1, 200_000), ctypes.c_void_p(words._address))
    assert words.numpy()[:4].tolist() == [50_000, 50_000, 50_001, 50_001]
    run("bump", (2, 3))
    runs, empty, count = dev([1, 2, 3, 4], np.uint32), dev([9, 9], np.uint32), dev([0], np.uint32)
    _, offsets = offsets_for(header, 0, 3, 3, 4)
    assert header.launch("sum_runs", None, runs, offsets, empty, ctypes.c_void_p(count._address)) == (0, "")
    header.library.rutile_offsets_free(offsets)
    assert [each.numpy().tolist() for each in (runs, empty, count)] == [[6, 2, 3, 4], [1, 9], [1]]

    assert header.call("header_set_OFFSET", header.module, 1000) == (0, "")
    run("report", (1, 64), 10, words)
    assert (words.numpy() == 106 + 1000 + 55).all()
    assert header.launch("report", (1, 65), 1, words) == (0, "")
    code, message = header.wait()
    assert code == PANIC and message.endswith("(64, 0, 0):\nindex out of bounds: the len is 64 but the index is 64")
    with cuda.device(0).current():  # A graph that is replayed twice.
        header.stream = int(stream := driver.call("cuStreamCreate", 1))
        driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        assert header.launch("bump", (1, 1)) == (0, "")
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
        for _ in range(2):
            driver.call("cuGraphLaunch", graph, stream)
    run("report", (1, 64), 10, words)
    assert (words.numpy() == 108 + 1000 + 55).all()
    assert header.call("rutile_unload", header.module) == (0, "")


def driver_folder():
    return [
        f"-L{os.path.dirname(path)}"
        for path in set(re.findall(r"\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text()))
    ]


def prototypes(ptx):
    found = re.findall(r"\.func\s*(\([^()]*\))?\s*(mix|narrow)\s*(\(.*?\))", ptx, re.DOTALL)
    return {name: re.findall(r"\.param (?:\.align (\d+) )?\.(\w+) \w+(\[\d+\])?", a + b) for a, name, b in found}


@pytest.mark.needs_rust
def test_exported_functions_have_the_prototypes_that_nvcc_gives_them(tmp_path):
    build_files(SOURCE, tmp_path, ["sm_90"], [], Options(), [], ["mix", "narrow"])
    (tmp_path / "use.cu").write_text(
        '#include "header.h"\n__global__ void k(header_Wide *p, const header_f32_4 *t, float *v) {'
        "*p = mix(narrow(*v), 2, true, *p, __half(*v), header_Mode_Add, t, v, 2, 3, 3, 1); }"
    )
    subprocess.run([NVCC, "-arch=sm_90", "-rdc=true", "-ptx", "use.cu"], cwd=tmp_path, check=True)
    ours, theirs = (prototypes((tmp_path / name).read_text()) for name in ("header_device.ptx", "use.ptx"))
    assert len(ours) == 2 and ours == theirs


@pytest.mark.needs_rust
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--export", "counts"], "cannot use `shared!`, constant memory or a mutable static"),
        (["--export", "fibonacci"], "there is no `#[device] fn fibonacci` to export"),
        (["--emit", "header,elf"], "--emit takes bundle, ptx, cubin, header, and not 'elf'"),
    ],
)
def test_what_cannot_be_built(tmp_path, flags, message):
    with pytest.raises(rutile.Error, match=re.escape(message)):
        app(["build", str(SOURCE), "--arch", "sm_90", "-o", str(tmp_path), *flags], standalone_mode=False)
    assert not list(tmp_path.iterdir())


LEGACY = """
#include <cuda_fp16.h>
extern "C" __device__ __half times(__half x, short count) { return x * __short2half_rn(count); }
static __device__ const float WEIGHTS[3] = {1, 10, 100};
extern "C" __device__ float weigh(float x, signed char shift, const unsigned *keys, size_t i) {
    return __shfl_xor_sync(~0u, x, 1) * WEIGHTS[keys[i] % 3] + shift;
}
extern "C" __device__ bool is_odd(unsigned long long x) { return x & 1; }
extern "C" __device__ void clear(double *x) { *x = 0; }
extern "C" __device__ float2 pair(float2 x) { return x; }
"""
CALLER = """
#[device(ptx = "legacy.ptx")]
unsafe extern "C" {
    fn weigh(x: f32, shift: i8, keys: *const u32, i: usize) -> f32;
    safe fn is_odd(x: u64) -> bool;
    fn clear(x: *mut f64);
    safe fn times(x: f16, count: i16) -> f16;
}

#[kernel]
fn call(keys: &[u32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    out[i] = unsafe { weigh(i as f32, -2, keys.as_ptr(), i) } + f32::from(is_odd(i as u64));
    out[i] += times(f16::from_f32(i as f32 / 2.0), -3).to_f32();
}

#[kernel]
unsafe fn wipe(x: *mut f64) {
    unsafe { clear(x) }
}
"""


@pytest.fixture(scope="module")
def legacy(tmp_path_factory):
    """The PTX is kept in the cache, so that a machine with another nvcc finds the kernels prepared."""
    folder, saved = tmp_path_factory.mktemp("legacy"), cache.writable("native") / cache.digest(LEGACY)
    if not saved.exists():
        (folder / "legacy.cu").write_text(LEGACY)
        subprocess.run([NVCC, "-arch=sm_75", "-rdc=true", "-lineinfo", "-ptx", "legacy.cu"], cwd=folder, check=True)
        archive.write_atomically(saved, (folder / "legacy.ptx").read_bytes())
    (folder / "legacy.ptx").write_bytes(saved.read_bytes())
    return folder / "caller.rs"


def test_a_kernel_calls_cuda_cpp(legacy):
    legacy.write_text(CALLER)
    kernels, keys, out = rutile.load(legacy), np.arange(32, dtype=np.uint32), rutile.zeros(32)
    if not on_gpu():
        assert all(assembler.assemble(kernel.ptx(), "sm_90").cubin for kernel in (kernels.call, kernels.wipe))
        lack = "Vulkan lacks" if on_vulkan() else "the CPU device cannot run"
        with pytest.raises(rutile.CompileError, match=rf"uses `\w+` of CUDA C\+\+, which {lack}"):
            kernels.call[1, 32](dev(keys), out)
        return
    kernels.call[1, 32](dev(keys), out)
    assert (out.numpy() == (keys ^ 1) * 10.0 ** (keys % 3) - 2 + keys % 2 - 1.5 * keys).all()
    kernels.wipe[1, 1](values := dev([1.0, 2.0]))
    assert values.numpy().tolist() == [0, 2]


@pytest.mark.needs_rust
def test_what_a_kernel_cannot_ask_of_cuda_cpp(legacy):
    legacy.write_text("""
        #[repr(C)] struct Pair(f32, f32);
        #[device(ptx = "legacy.ptx")]
        unsafe extern "C" { fn is_odd(x: u32) -> bool; fn pair(x: Pair) -> Pair; fn clear(x: *mut f64); fn absent(); }
        #[kernel] unsafe fn narrow(out: *mut bool) { *out = is_odd(1) }
        #[kernel] unsafe fn whole(out: *mut f32) { *out = pair(Pair(1.0, 2.0)).0 }
        #[kernel] unsafe fn undefined() { absent() }
        #[kernel] fn alone(out: &mut [f64]) { unsafe { clear(out.as_mut_ptr()) } }
        #[kernel] fn racy(out: &mut [f64]) { unsafe { clear(&raw mut out[thread::threadIdx_x() as usize / 2]) } }
    """)
    said = {verdict.kernel: verdict.summary for verdict in judge(open_source(legacy))[0]}
    assert "the declaration of `is_odd` differs" in said["narrow"] and "takes or returns a struct" in said["whole"]
    assert "nothing defines" in said["undefined"] and "`out`" in said["racy"] and "refused" in said["racy"]
    assert said["alone"].endswith("launches: one thread")


@pytest.mark.needs_rust
def test_the_examples(tmp_path):
    """Without a GPU they are only built, and with no driver to link."""
    variables = [f"BUILD={tmp_path}", f"RUTILE={sys.executable} -m rutile", f"NVCC={NVCC}", "NVCCFLAGS=-O0"]
    arch, flags = (f"sm_{cuda.device(0).capability}", driver_folder()) if on_gpu() else ("sm_90", ["-c"])
    make = ["make", "-sC", ROOT / "examples" / "cpp", *variables, f"ARCH={arch}"]
    environment = {**os.environ, "PYTHONPATH": client.python_path()}
    subprocess.run([*make, f"LDFLAGS={' '.join(flags)}", tmp_path / "launch"], env=environment, check=True)
    subprocess.run([*make, f"LDFLAGS=-L{TOOLKIT}/lib", tmp_path / "simulate"], env=environment, check=True)
    assert (tmp_path / f"axpy.{arch}.cubin").read_bytes().startswith(b"\x7fELF")
    assert ".entry axpy(" in (tmp_path / f"axpy.{arch}.ptx").read_text()
    if on_gpu():
        for program, last in (("launch", "matmul is right"), ("simulate", "all particles are right")):
            assert subprocess.check_output([tmp_path / program], text=True).splitlines()[-1] == last
