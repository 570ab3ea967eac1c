"""Device-wide reductions, scans, selections and sorts against CUB's, on random data."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import rutile
from rutile import ops
from rutile.ops.primitives import launches
from rutile_benchmarks.contest import Work, only, race
from rutile_benchmarks.machine import require_gpu, require_nvcc, require_torch
from rutile_benchmarks.measure import Row, with_means

CUB = Path(__file__).parent.parent / "peers/cub.cu"
_POWERS = (16, 20, 24, 28)
_MOST_BYTES = 1 << 31
"""The largest input. A longer one is halved."""
_CHECKED = 1 << 22
"""The elements at the end of a result that are compared."""


class Case(NamedTuple):
    ours: Work
    cubs: Work
    expected: Any
    tolerance: float = 0


@functools.cache
def cub() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", f"-arch=sm_{require_gpu().capability}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([require_nvcc(), *flags, CUB, "-o", library := Path(folder, "cub.so")], check=True)
        return ctypes.CDLL(str(library))


def _in_cub(name: str, result: Any, *arrays: Any) -> Work:
    """Makes a call of CUB, with its temporary storage allocated beforehand."""
    torch, function = require_torch(), cub()[f"{name}_{str(arrays[0].dtype).removeprefix('torch.')}"]
    function.restype = ctypes.c_size_t
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]

    def call(storage: Any) -> int:
        addresses = (ctypes.c_void_p * len(arrays))(*(each.data_ptr() for each in arrays))
        stream = torch.cuda.current_stream().cuda_stream
        if not (size := function(storage.data_ptr(), len(storage), stream, len(arrays[0]), addresses)):
            raise rutile.Error(f"CUB's {name} has failed")
        return int(size)

    allocate = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")
    storage = allocate(call(allocate(0)))
    return lambda: call(storage) and result


def random(dtype: str, length: int) -> Any:
    """Makes floats from 0 to 1, or integers of which every bit is random."""
    torch = require_torch()
    x = torch.empty(length, dtype=getattr(torch, dtype), device="cuda")
    return x.uniform_() if x.is_floating_point() else x.random_(torch.iinfo(x.dtype).min, None)


def _end(x: Any) -> Any:
    return x[-_CHECKED:].double()


def total(x: Any) -> Case:
    out = x.new_empty(1)
    return Case(lambda: ops.sum(x), _in_cub("sum", out, x, out), x.double().sum(), 1e-5)


def scan(x: Any) -> Case:
    out, is_float = x.new_empty(len(x)), x.is_floating_point()
    expected = _end((x.double() if is_float else x).cumsum(0))
    return Case(lambda: ops.cumsum(x), _in_cub("cumsum", out, x, out), expected, 1e-3 * is_float)


def select(x: Any) -> Case:
    """Keeps half of the elements. Both leave the count on the GPU, where `ops.compress` would wait for it."""
    torch = require_torch()
    flags, out, count = torch.rand_like(x) < 0.5, torch.empty_like(x), x.new_empty(1, dtype=torch.int32)
    kept, flag_bytes = int(flags.sum()), flags.view(torch.uint8)
    cubs = _in_cub("select", out[:kept], x, flags, out, count)
    return Case(lambda: launches.select(flag_bytes, x)[0][:kept], cubs, _end(x[flags]))


def sort(x: Any) -> Case:
    expected, out = _end(x.sort().values), x.new_empty(len(x))
    return Case(lambda: ops.sort(x), _in_cub("sort", out, x, out), expected)


def sort_pairs(x: Any) -> Case:
    torch = require_torch()
    expected, values = tuple(map(_end, x.sort(stable=True))), torch.arange(len(x), dtype=x.dtype, device="cuda")
    outputs = torch.empty_like(x), torch.empty_like(x)
    return Case(lambda: launches.sort(x, values), _in_cub("pairs", outputs, x, values, *outputs), expected)


Table = dict[str, tuple[Callable[[Any], Case], str, int]]
"""For each piece of work: what makes it, the dtype, and the bytes of input for each element."""
PASSES: Table = {
    "Sum of f32": (total, "float32", 4),
    "Scan of f32": (scan, "float32", 4),
    "Scan of i64": (scan, "int64", 8),
    "Select of f32": (select, "float32", 5),
}
SORTS: Table = {
    "Sort of i32": (sort, "int32", 4),
    "Sort of f32": (sort, "float32", 4),
    "Sort of i64": (sort, "int64", 8),
    "Sort of i32 pairs": (sort_pairs, "int32", 8),
    "Sort of i64 pairs": (sort_pairs, "int64", 16),
}


def _rows(table: Table) -> Iterator[Row]:
    for name, (make, dtype, size) in table.items():
        for power in _POWERS:
            fitting = power - (size << power > _MOST_BYTES)
            case = make(random(dtype, 1 << fitting))
            yield from race(
                f"{name}, 2^{fitting}", case.expected, [case.ours], {"CUB": only(case.cubs)}, case.tolerance
            )
            del case
            require_torch().cuda.empty_cache()


def passes() -> Iterator[Row]:
    yield from with_means("Reduce, scan and select", _rows(PASSES))


def sorts() -> Iterator[Row]:
    yield from with_means("Sorts", _rows(SORTS))
