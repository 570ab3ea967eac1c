"""A matrix product written with Hopper's raw instructions, beside cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rutile
from rutile.bench.gpu import device_time, require_gpu, require_torch
from rutile.bench.measure import Row, Unavailable, check, interleaved

SOURCE = Path(__file__).with_suffix(".rs")


def prepare(kernels: Any, a: Any, b: Any, c: Any, blocks: int) -> Callable[[], None]:
    """A launch that sets `c` to `a @ b`."""
    (m, k), n = a.shape, b.shape[1]
    maps = [rutile.tma_descriptor(array, (rows, 64), swizzle=128) for array, rows in ((a, 128), (b, 64), (c, 16))]
    return functools.partial(kernels.gemm[blocks, 384], m, n, k, *maps)


def product() -> Iterator[Row]:
    torch, gpu = require_torch(), require_gpu()
    if gpu.capability != 90:
        raise Unavailable("the GPU is not a Hopper")
    kernels = rutile.load(SOURCE, device="cuda")
    for n in (4096, 8192):
        a, b, ours, theirs = torch.randn(4, n, n, device="cuda").bfloat16()
        works = (
            prepare(kernels, a, b, ours, gpu.multiprocessors // 2 * 2),
            functools.partial(torch.mm, a, b, out=theirs),
        )
        with gpu.current():
            times = interleaved(7, *(functools.partial(device_time, work, 20) for work in works))
        check("the raw product", ours[::61].double().cpu(), (a[::61].double() @ b.double()).cpu().numpy(), 4e-3)
        yield Row(f"raw bf16 GEMM, {n}", times[0], "cuBLAS", times[1], goal="1.25")
