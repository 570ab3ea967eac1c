"""`rutile.ops` beside PyTorch, Triton, cuBLAS and NumPy."""

from __future__ import annotations

import functools
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rutile
from rutile import ops
from rutile.ops.operation import SOURCE
from rutile.tools.timing import device_time, wall_time
from rutile_benchmarks.machine import Unavailable, require_gpu, require_torch, scratch
from rutile_benchmarks.measure import Row, check, interleaved, mean_of
from rutile_benchmarks.peers import references

ROW_OPERATIONS = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
ROW_LENGTHS = (1024, 2048, 4096, 8192, 16384, 32768, 5001)
_ELEMENTS = 1 << 27


def _race(*contenders: Callable[[], object]) -> list[float]:
    with require_gpu().current():
        return interleaved(7, *(functools.partial(device_time, contender) for contender in contenders))


def _host(tensor: Any) -> Any:
    """Copies a tensor to a NumPy array, with floats in double precision."""
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()


def copies() -> Iterator[Row]:
    """Times the memory-bound operations, each against a copy of as many bytes."""
    torch = require_torch()
    a, b = torch.randn(2, 8192, 16384, device="cuda")
    target = torch.empty_like(a)
    added, transposed, copied = _race(lambda: ops.add(a, b), lambda: ops.transpose(a), lambda: target.copy_(a))
    if not torch.equal(ops.add(a, b), a + b) or not torch.equal(ops.transpose(a), a.T):
        raise rutile.Error("add or transpose is wrong")
    yield Row("ops.add, 2^27 f32", added, "a copy", copied * 1.5, charted=True)
    yield Row("ops.transpose, 8192 x 16384 f32", transposed, "a copy", copied, charted=True)


def rows() -> Iterator[Row]:
    """Times the operations on rows, each against the faster of PyTorch and Triton."""
    torch = require_torch()
    try:
        from rutile_benchmarks.peers import triton_rows
    except ImportError:
        raise Unavailable("there is no Triton") from None
    layers = torch.nn.functional
    theirs: dict[str, Callable[..., Any]] = {
        "softmax": lambda x: torch.softmax(x, -1),
        "rms_norm": lambda x, weight: layers.rms_norm(x, weight.shape, weight, 1e-6),
        "layer_norm": lambda x, weight, bias: layers.layer_norm(x, weight.shape, weight, bias),
        "cross_entropy": lambda x, labels: layers.cross_entropy(x, labels, reduction="none"),
    }
    for name in ROW_OPERATIONS:
        found = []
        for n in ROW_LENGTHS:
            x, weight, bias = (torch.randn(size, device="cuda").bfloat16() for size in ((_ELEMENTS // n, n), n, n))
            labels = torch.randint(n, x.shape[:1], device="cuda")
            rest = {"softmax": [], "rms_norm": [weight], "layer_norm": [weight, bias], "cross_entropy": [labels]}[name]
            works = [getattr(ops, name), theirs[name], functools.partial(triton_rows.run, name)]
            expected = getattr(references, name)(_host(x[-64:]), *(_host(t[-64:] if t is labels else t) for t in rest))
            for work in works:
                check(name, _host(work(x, *rest)[-64:]), expected, 1e-2)
            ours, *peers = _race(*(functools.partial(work, x, *rest) for work in works))
            best, peer = min(zip(peers, ("PyTorch", "Triton"), strict=True))
            found.append(Row(f"ops.{name}, bf16 rows of {n:,}", ours, peer, best, charted=True))
        yield from found
        yield mean_of(f"ops.{name}", "the faster", found)


def long_rows() -> Iterator[Row]:
    """Times softmax and the norms against a copy of their input, at each power of two from 1,024 to 262,144."""
    torch = require_torch()
    source, target = torch.randn(2, _ELEMENTS, device="cuda", dtype=torch.bfloat16)
    for name, vector_count in (("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)):
        for n in (1 << power for power in range(10, 19)):
            x, vectors = source.view(-1, n), torch.randn(vector_count, n, device="cuda").bfloat16()
            work = functools.partial(getattr(ops, name), x, *vectors)
            check(name, _host(work()[-4:]), getattr(references, name)(_host(x[-4:]), *_host(vectors)), 1e-2)
            ours, copied = _race(work, lambda: target.copy_(source))
            yield Row(f"ops.{name}, bf16 rows of {n:,}", ours, "a copy", copied)


def cpu_matmul() -> Iterator[Row]:
    a, b = np.random.default_rng().standard_normal((2, 1024, 1024), np.float32)
    on_device = rutile.to_device(a, "cpu"), rutile.to_device(b, "cpu")
    check("matmul", ops.matmul(*on_device).numpy(), a.astype(np.float64) @ b)
    # One after the other, since NumPy's threads keep spinning after a product.
    (ours,) = interleaved(15, lambda: wall_time(lambda: ops.matmul(*on_device)))
    (theirs,) = interleaved(15, lambda: wall_time(lambda: a @ b))
    yield Row("CPU device: ops.matmul, f32, 1024", ours, "NumPy", theirs, charted=True)


def compile_time() -> Iterator[Row]:
    edits = itertools.count()
    with scratch() as folder:
        path = Path(shutil.copytree(SOURCE.with_name("attentions"), Path(folder, "attentions")), "kernels.rs")
        path.write_text("mod attention;\nmod careful;\nmod flash;\n")

        def from_source() -> float:
            with open(path, "a") as file:
                file.write(f"// {next(edits)}\n")
            return wall_time(
                lambda: rutile.load(path).attention.specialize(E="bf16", BM=128, BN=64, D=128, CAUSAL=True).ptx()
            )

        (seconds,) = interleaved(5, from_source)
    yield Row("compile flash attention from source to PTX", seconds, "the limit", 2, charted=True)
