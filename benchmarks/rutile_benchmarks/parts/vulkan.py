"""The same kernels on one NVIDIA GPU through Vulkan and through CUDA. Each is timed alone, from a cold cache."""

from __future__ import annotations

import functools
import os
import unittest.mock
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import rutile
from rutile import ops
from rutile.runtime.arguments import devices
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import Copy, Stopwatch
from rutile.runtime.launch import recording
from rutile_benchmarks.kernels import textbook
from rutile_benchmarks.kernels.applications import FOLDER, SCALE, SETS
from rutile_benchmarks.kernels.applications.inputs import Application, flat
from rutile_benchmarks.machine import Unavailable, require_gpu, require_torch, require_vulkan
from rutile_benchmarks.measure import Row, check, interleaved, with_means
from rutile_benchmarks.parts import applications, llama

DEVICES = ("vulkan", "cuda")
_PEER = "through CUDA"
_ROW_ELEMENTS, _ROW_LENGTHS = 1 << 26, (1024, 4096, 16384)
_HALVES = {"f16": (np.float16, 2e-3), "bf16": (ml_dtypes.bfloat16, 1e-2)}
_PRODUCTS = (
    ("f16", (4096, 4096, 4096), False),
    ("bf16", (2048, 8192, 2048), True),
    ("f16", (3000, 5000, 1000), False),
    ("bf16", (1024, 1024, 1024), False),
)
"""The type, then M, N and K, and whether B is stored transposed, as a model's weights are."""


class _Contender(NamedTuple):
    launch: Callable[[], object]
    result: Callable[[], Any]
    restores: Sequence[Copy] = ()
    """What must be copied for a second launch to do the same work."""
    held: object = None
    """What keeps the sources of those copies alive."""


def _stopwatches() -> list[Stopwatch]:
    if (ours := require_vulkan().name) != (theirs := require_gpu().name):
        raise Unavailable(f"Vulkan's first device is {ours}, and CUDA's is {theirs}")
    return [devices.get(devices.default(devices.parse(each))).stopwatch("", Bound(bytearray(), [])) for each in DEVICES]


def _race(work: str, stopwatches: list[Stopwatch], make: Callable[[str], _Contender], tolerance: float) -> Row:
    """Checks that some work gives the same on both devices, and times it on each."""
    contenders = [make(device) for device in DEVICES]
    for contender in contenders:
        contender.launch()
    check(f"{work}, on Vulkan,", contenders[0].result(), contenders[1].result().astype(np.float64), tolerance)
    pairs = zip(stopwatches, contenders, strict=True)
    ours, theirs = interleaved(5, *(functools.partial(time, each.restores, each.launch) for time, each in pairs))
    return Row(f"Vulkan: {work}", ours, _PEER, theirs)


def kernels() -> Iterator[Row]:
    stopwatches = _stopwatches()
    yield from with_means("Vulkan: textbook kernels", textbook_rows(stopwatches))
    yield from applications.in_sets(functools.partial(application_rows, stopwatches), "Vulkan: ")


def textbook_rows(stopwatches: list[Stopwatch]) -> Iterator[Row]:
    def contender(name: str, case: textbook.Case, device: str) -> _Contender:
        kernel, values = rutile.load(textbook.SOURCE, device=device)[name], case.on(device)
        return _Contender(functools.partial(kernel[case.grid, case.block], *values), values[-1].numpy)

    for make, (_, size) in textbook.SIZES.items():
        yield _race(make.__name__, stopwatches, functools.partial(contender, make.__name__, make(size)), 1e-4)


def application_rows(stopwatches: list[Stopwatch], sources: Iterable[str]) -> Iterator[Row]:
    def contender(source: str, name: str, work: Application, device: str) -> _Contender:
        kernel = rutile.load(FOLDER / f"{source}.rs", device=device)[name]
        values = work.on(device, kernel)
        spent = [(flat(values)[place], rutile.to_device(flat(values)[place], device)) for place in work.spent]
        restores = [Copy(array._address, original._address, array.nbytes) for array, original in spent]
        return _Contender(work.launch(kernel, values), functools.partial(work.result, values), restores, spent)

    for source in sources:
        for make in SETS[source]:
            name, work = make.__name__, make(SCALE)
            yield _race(name, stopwatches, functools.partial(contender, source, name, work), work.tolerance)


def _launches_of(operation: Callable[..., Any], operands: Sequence[Any], device: str) -> _Contender:
    """Takes an operation's launches, so that allocating its result is not timed."""
    arrays, launches = [rutile.to_device(each, device) for each in operands], list[recording.Launch]()
    with recording.intercepted(launches):
        result = operation(*arrays)
    return _Contender(lambda: [each.run() for each in launches], result[-64:].numpy)


def rows() -> Iterator[Row]:
    stopwatches = _stopwatches()
    numbers = np.random.default_rng(0).standard_normal(_ROW_ELEMENTS, np.float32).astype(ml_dtypes.bfloat16)

    def each_row() -> Iterator[Row]:
        for vectors, name in enumerate(("softmax", "rms_norm", "layer_norm")):
            for length in _ROW_LENGTHS:
                x = numbers.reshape(-1, length)
                make = functools.partial(_launches_of, getattr(ops, name), [x, *x[:vectors]])
                yield _race(f"ops.{name}, bf16 rows of {length:,}", stopwatches, make, 1e-2)

    yield from with_means("Vulkan: softmax and norms", each_row())


def gemm() -> Iterator[Row]:
    torch, stopwatches = require_torch(), _stopwatches()

    def contender(operands: list[Any], is_transposed: bool, device: str) -> _Contender:
        def factors(a: Any, b: Any) -> tuple[Any, Any]:
            return a, b.swapaxes(0, 1) if is_transposed else b

        if device == "vulkan":
            return _launches_of(lambda *arrays: ops.matmul(*factors(*arrays)), operands, device)
        kind = getattr(torch, operands[0].dtype.name)
        a, b = factors(*(torch.from_numpy(each.view(np.int16)).cuda().view(kind) for each in operands))
        c = a.new_empty(len(a), b.shape[1])
        return _Contender(lambda: torch.matmul(a, b, out=c), lambda: c[-64:].float().cpu().numpy())

    numbers = np.random.default_rng(0)
    for name, (m, n, k), is_transposed in _PRODUCTS:
        shapes, (dtype, tolerance) = ((m, k), (n, k) if is_transposed else (k, n)), _HALVES[name]
        operands = [numbers.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
        work = f"ops.matmul, {name} of {m:,} x {n:,} x {k:,}" + (", B transposed" if is_transposed else "")
        row = _race(work, stopwatches, functools.partial(contender, operands, is_transposed), tolerance)
        yield row._replace(peer="cuBLAS")


def decoding() -> Iterator[Row]:
    """Times the Llama example's step after a prompt, whose logits are checked against PyTorch's."""
    _stopwatches()
    load, timer = llama.seeded(llama.SMALL), require_vulkan().timer(is_cold=False)
    contest = llama.Contest(llama.SMALL, load)
    with unittest.mock.patch.dict(os.environ, RUTILE_DEVICE="vulkan"):
        model = llama.example()["Llama"](llama.SMALL, lambda *names: rutile.to_device(load(*names)))
        batch = llama.example()["Batch"](model, [llama.PROMPT], llama.ROOM)
        batch.read_prompts()
    batch.tokens[0] = int(contest.text[-1])  # Two logits may be too close for both devices to choose alike.
    check("The Llama example, on Vulkan,", batch.step().numpy(), contest.expected, llama.TOLERANCE)

    def ours() -> float:
        batch.positions[0], batch.lengths[0] = len(llama.PROMPT), len(llama.PROMPT) + 1
        return timer((), lambda: [batch.step() for _ in range(llama.STEPS)]) / llama.STEPS

    mine, theirs = interleaved(3, ours, contest.ours)
    yield Row("Vulkan: a token of Llama 3.2 1B", mine, _PEER, theirs)
