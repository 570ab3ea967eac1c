"""What the runtime adds and saves: recordings, the host's time for an operation, copies, and a model's first step."""

from __future__ import annotations

import functools
import itertools
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

import rutile
from rutile import ops
from rutile.runtime.cuda import GpuLaunch, graphs
from rutile.runtime.cuda.driver import call
from rutile.runtime.launch import overlap, recording
from rutile.tools.timing import device_time, wall_time
from rutile_benchmarks.contest import random_bf16
from rutile_benchmarks.kernels import workloads
from rutile_benchmarks.machine import require_gpu, require_torch, scratch
from rutile_benchmarks.measure import Row, check, interleaved

Step = Callable[[], list[Any]]


def chains(count: int, length: int, rows: int) -> Step:
    """Makes independent chains of norms, each on its own array."""
    starts, weight = [random_bf16(rows, 2048) for _ in range(count)], random_bf16(2048)
    return lambda: [functools.reduce(lambda x, _: ops.rms_norm(x, weight), range(length), x) for x in starts]


def diamonds(count: int, rows: int) -> Step:
    """Makes a chain in which each link is two independent norms and their sum."""
    start, first, second = random_bf16(rows, 2048), random_bf16(2048), random_bf16(2048)

    def link(x: Any, _: int) -> Any:
        return ops.add(ops.rms_norm(x, first), ops.rms_norm(x, second))

    return lambda: [functools.reduce(link, range(count), start)]


def feed_forward(count: int, rows: int, width: int, hidden: int) -> Step:
    """Makes the feed-forward halves of a Llama's layers, each with its own weights."""
    start, gain = random_bf16(rows, width), random_bf16(width)
    shapes = ((hidden, width), (hidden, width), (width, hidden))
    layers = [[(random_bf16(*shape) * shape[1] ** -0.5).T for shape in shapes] for _ in range(count)]

    def step() -> list[Any]:
        x = residual = start
        for gate, up, down in layers:
            x, residual = ops.add_rms_norm(x, residual, gain)
            x = ops.matmul(ops.swiglu(ops.matmul(x, gate), ops.matmul(x, up)), down)
        return [x]

    return step


RECORDED: dict[str, Callable[[], Step]] = {
    "a chain of 200 norms of one row": lambda: chains(1, 200, 1),
    "8 chains of 25 norms of 16 rows": lambda: chains(8, 25, 16),
    "64 diamonds of norms of one row": lambda: diamonds(64, 1),
    "64 diamonds of norms of 2,048 rows": lambda: diamonds(64, 2048),
    "16 MLPs of 576 x 1,536, one token": lambda: feed_forward(16, 1, 576, 1536),
    "16 MLPs of 2,048 x 8,192, one token": lambda: feed_forward(16, 1, 2048, 8192),
    "4 MLPs of 2,048 x 8,192, 2,048 tokens": lambda: feed_forward(4, 2048, 2048, 8192),
}


def recordings() -> Iterator[Row]:
    """Times the graphs of recordings against those of the same launches in a line, which is what a capture gives."""
    torch, gpu = require_torch(), require_gpu()
    for name, make in RECORDED.items():
        step, launches = make(), list[recording.Launch]()
        with recording.intercepted(launches):
            results = step()
        runs = [cast(GpuLaunch, each.run) for each in launches]
        enqueues, line = [functools.partial(_enqueue, run) for run in runs], itertools.pairwise(range(len(runs)))
        with gpu.current():
            handles = overlap.make_graph(gpu, runs), graphs.instantiate(enqueues, [graphs.Edge(*each) for each in line])
            works = [functools.partial(call, "cuGraphLaunch", handle, 0) for handle in handles]
            works[0]()
            if not all(map(torch.equal, results, step())):
                raise rutile.Error(f"the recording of {name} differs from its launches")
            times = interleaved(9, *(functools.partial(device_time, work, 20) for work in works))
            for handle in handles:
                call("cuGraphExecDestroy", handle)
        yield Row(f"recording: {name}", times[0], "a graph in a line", times[1])


def _enqueue(run: GpuLaunch, stream: int) -> None:
    run._replace(streams=[stream])()


def calls() -> Iterator[Row]:
    """Times the host's part of operations on small tensors against PyTorch's, with and without a gradient."""
    torch = require_torch()
    functional = torch.nn.functional
    cases: dict[str, tuple[Callable[..., Any], Callable[..., Any], list[tuple[int, ...]]]] = {
        "add": (ops.add, torch.add, [(2, 8, 256)] * 2),
        "softmax": (ops.softmax, functools.partial(torch.softmax, dim=-1), [(2, 8, 256)]),
        "rms_norm": (ops.rms_norm, lambda x, w: functional.rms_norm(x, (256,), w, 1e-6), [(2, 8, 256), (256,)]),
        "matmul": (ops.matmul, torch.matmul, [(2, 8, 256), (256, 256)]),
        "attention": (ops.attention, functional.scaled_dot_product_attention, [(2, 4, 64, 64)] * 3),
    }

    def per_call(work: Callable[[], object], count: int = 200) -> float:
        torch.cuda.synchronize()  # So few calls do not fill the driver's queue.
        return timeit.timeit(work, number=count) / count

    for needs_gradient in (False, True):
        for name, (ours, theirs, shapes) in cases.items():
            inputs = [random_bf16(*shape).requires_grad_(needs_gradient) for shape in shapes]
            works = [functools.partial(each, *inputs) for each in (ours, theirs)]
            times = interleaved(25, *(functools.partial(per_call, work) for work in works))
            result, expected = (work().detach().float().cpu().numpy() for work in works)
            check(name, result, expected, 2e-2)
            yield Row(f"host time of {name}{', with a gradient' * needs_gradient}", times[0], "PyTorch", times[1])


def copies() -> Iterator[Row]:
    """Times 16 chunks of 64 MiB that are each uploaded, worked on and downloaded, against PyTorch on three streams."""
    torch, chunks, length, passes = require_torch(), 16, 1 << 24, 16
    add = rutile.load(workloads.SOURCE, device="cuda").vector_add
    inputs, outputs = rutile.pinned((chunks, length)), rutile.pinned((chunks, length))
    inputs[...] = np.arange(chunks, dtype=np.float32)[:, None]
    own: Any = rutile.zeros((2, 2, length), device="cuda")
    tensors, (up, down) = torch.zeros((2, 2, length), device="cuda"), (torch.cuda.Stream() for _ in range(2))

    def work(x: Any, y: Any) -> None:
        for _ in range(passes):
            add(x, x, y)

    def ours() -> None:
        for chunk in range(chunks):
            x, y = own[chunk % 2]
            x.copy_from(inputs[chunk])
            work(x, y)
            transfer = y.copy_to(outputs[chunk])
        transfer.wait()

    def theirs() -> None:
        main, worked, downloaded = torch.cuda.current_stream(), list[Any](), list[Any]()
        for chunk in range(chunks):
            x, y = tensors[chunk % 2]
            if chunk >= 2:
                up.wait_event(worked[-2])
                main.wait_event(downloaded[-2])
            with torch.cuda.stream(up):
                x.copy_(torch.from_numpy(inputs[chunk]), non_blocking=True)
            main.wait_stream(up)
            work(x, y)
            worked.append(main.record_event())
            down.wait_stream(main)
            with torch.cuda.stream(down):
                torch.from_numpy(outputs[chunk]).copy_(y, non_blocking=True)
            downloaded.append(down.record_event())
        down.synchronize()

    def in_turn() -> None:
        x, y = own[0]
        for chunk in range(chunks):
            x.copy_from(inputs[chunk]).wait()
            work(x, y)
            y.copy_to(outputs[chunk]).wait()

    for each in (ours, theirs, in_turn):
        outputs[:, ::1024] = -1
        each()
        check("the copies", outputs[:, ::1024], 2 * inputs[:, ::1024], 0)
    own_time, *others = interleaved(3, *(functools.partial(wall_time, each) for each in (ours, theirs, in_turn)))
    for peer, time in zip(("PyTorch on three streams", "each step in turn"), others, strict=True):
        yield Row("1 GiB up, through kernels, and down", own_time, peer, time)


_FIRST_STEP = """
import sys, time, rutile
from rutile import ops

def step():
    x, gain, weights = (rutile.zeros(shape, "bfloat16") for shape in ((256, 512), (512,), (512, 512)))
    q = ops.matmul(ops.rms_norm(x, gain), weights).reshape((1, 8, 256, 64))
    x, _ = ops.add_rms_norm(ops.attention(q, q, q, causal=True).reshape((256, 512)), x, gain)
    logits = ops.matmul(ops.swiglu(x, x)[:1], weights.swapaxes(0, 1))
    ops.softmax(ops.layer_norm(ops.add(logits, logits), gain, gain))
    rutile.synchronize()

rutile.zeros(1), ops.transpose(rutile.zeros((1, 1)))
started = time.perf_counter()
if sys.argv[1:]:
    with ops.precompile():
        step()
step()
print(time.perf_counter() - started)
"""


def first_step() -> Iterator[Row]:
    """Times the first step of a layer of nine different kernels on an empty cache, with and without `precompile`."""

    def run(*flags: str) -> float:
        with scratch():
            command = ["env", "CUDA_CACHE_DISABLE=1", sys.executable, "-c", _FIRST_STEP, *flags]
            return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    yield Row("the first step of a layer, after ops.precompile", run("ahead"), "without it", run())
