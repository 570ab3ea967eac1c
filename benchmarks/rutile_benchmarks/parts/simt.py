"""SIMT kernels against the same algorithms in CUDA C++, and the host's time for a launch against PyTorch's."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import timeit
from collections.abc import Callable, Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import rutile
from rutile.runtime.cuda.driver import call
from rutile.tools.timing import device_time
from rutile_benchmarks.kernels import workloads
from rutile_benchmarks.machine import require_gpu, require_torch
from rutile_benchmarks.measure import Row, check, interleaved, with_means
from rutile_benchmarks.peers import nvcc

Launches = Sequence[Callable[[], object]]
_NVCC, _UNCHECKED = "nvcc -O3", "its checks off"
_IN_PYTORCH: dict[str, Callable[..., object]] = {
    "vector_add": lambda torch, a, b, c: torch.add(a, b, out=c),
    "axpy": lambda torch, x, y, out: torch.add(y, x, alpha=2.5, out=out),
    "gelu": lambda torch, x, out: torch.ops.aten.gelu.out(x, approximate="tanh", out=out),
}


def kernels() -> Iterator[Row]:
    rows: list[Row] = []
    with require_gpu().current():
        baselines = nvcc.load(workloads.BASELINES)
        for make, n in workloads.SIZES.items():
            rows += _kernel(make.__name__, make(n), n, baselines(make.__name__))
    for peer in (_NVCC, _UNCHECKED, "PyTorch"):
        yield from with_means("SIMT kernels", [row for row in rows if row.peer == peer])


def _kernel(name: str, work: workloads.Workload, n: int, baseline: Any) -> Iterator[Row]:
    """Checks and times one kernel against each peer.

    Every contender writes the same output, and is timed at the best of its launches.
    """
    arrays = [rutile.to_device(array, "cuda") for array in (*work.inputs, work.output)]
    contenders: dict[str, Launches] = {
        "Rutile": work.launches(name, arrays),
        _NVCC: [nvcc.launch(baseline, grid, block, [*arrays, n]) for grid, block in work.shapes],
        _UNCHECKED: work.launches(name, arrays, checked=False),
    }
    if name in _IN_PYTORCH and importlib.util.find_spec("torch"):
        torch = require_torch()
        contenders["PyTorch"] = [
            functools.partial(_IN_PYTORCH[name], torch, *(_as_tensor(torch, array) for array in arrays))
        ]
    results = _results_of(contenders.values(), arrays[-1])
    check(name, workloads.ends(results[0]), work.expected, work.tolerance)
    for peer, result in zip(list(contenders)[1:], results[1:], strict=True):
        if not np.array_equal(results[0].view(np.uint8), result.view(np.uint8)):
            check(f"{name}, against {peer},", results[0], result.astype(np.float32), work.tolerance)
    best = dict(zip(contenders, best_times(contenders.values()), strict=True))
    for peer in list(contenders)[1:]:
        yield Row(f"{name}, n = {n:,}", best["Rutile"], peer, best[peer], charted=True)


def _results_of(contenders: Collection[Launches], output: Any) -> list[Any]:
    """Runs each contender once, from the output's present contents, and returns what it leaves there."""
    before, results = output.numpy(), []
    for launches in contenders:
        call("cuMemcpyHtoD", output._address, before.ctypes.data, before.nbytes)
        launches[0]()
        results.append(output.numpy())
    return results


def best_times(
    contenders: Collection[Launches], time: Callable[[Callable[[], object]], float] = device_time
) -> list[float]:
    """Times each contender at the best of its launches."""
    times = iter(interleaved(7, *(functools.partial(time, launch) for each in contenders for launch in each)))
    return [min(itertools.islice(times, len(launches))) for launches in contenders]


def _as_tensor(torch: Any, array: Any) -> Any:
    """Views an array as a PyTorch tensor.

    It goes through bytes, since the CUDA array interface has no name for bf16.
    """
    size = array.size * array.dtype.itemsize
    interface = {"shape": (size,), "typestr": "|u1", "data": (array._address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface)).view(getattr(torch, array.dtype.name))


def launch() -> Iterator[Row]:
    """Times the host's part of a launch, with each kind of array."""
    torch = require_torch()
    add = rutile.load(workloads.SOURCE, device="cuda").vector_add

    def per_call(work: Callable[[], object], count: int = 400) -> Callable[[], float]:
        """Makes a timer of one call. It makes few enough calls that the driver's queue does not fill."""

        def measure() -> float:
            work()
            torch.cuda.synchronize()
            return timeit.timeit(work, number=count) / count

        return measure

    a, b, c, theirs = (torch.rand(1024, device="cuda") for _ in range(4))
    contenders = {
        "PyTorch tensors": lambda: add(a, b, c),
        "PyTorch tensors, explicit shape": lambda: add[4, 256](a, b, c),
    }
    x, y, z = (rutile.to_device(tensor.cpu().numpy(), "cuda") for tensor in (a, b, c))
    contenders["Rutile arrays"] = lambda: add(x, y, z)
    results: list[Any] = [lambda: c.cpu().numpy(), z.numpy]
    try:
        import cupy
    except ImportError:
        pass
    else:
        p, q, r = (cupy.array(tensor.cpu().numpy()) for tensor in (a, b, c))
        contenders["CuPy arrays"] = lambda: add(p, q, r)
        results.append(r.get)
    peers = {"torch.add": lambda: torch.add(a, b), "torch.add(out=)": lambda: torch.add(a, b, out=theirs)}
    shorter = [torch.rand(512, device="cuda") for _ in range(3)]
    works = [*peers.values(), lambda: (add(a, b, c), add(*shorter)), *contenders.values()]
    plain, into, both, *times = interleaved(40, *map(per_call, works))
    for result in results:
        check("vector_add", result(), theirs.cpu().numpy())
    for name, seconds in zip(contenders, times, strict=True):
        yield Row(f"host time of a launch: {name}", seconds, "torch.add", plain, charted=name.startswith("PyTorch"))
    yield Row("host time of a launch: PyTorch tensors, two lengths in turn", both / 2, "torch.add", plain)
    yield Row("host time of a launch: PyTorch tensors", times[0], "torch.add(out=)", into)
