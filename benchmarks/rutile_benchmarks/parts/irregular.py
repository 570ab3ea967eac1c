"""Kernels that follow ragged data, that add to other blocks' outputs, or that work on narrow numbers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import rutile
from rutile_benchmarks.contest import Work, into, only, race, random_bf16
from rutile_benchmarks.kernels import KERNELS
from rutile_benchmarks.machine import require_torch
from rutile_benchmarks.measure import Row

SOURCE = KERNELS / "irregular.rs"
CANDIDATES: dict[str, list[dict[str, int]]] = {
    "experts": [{"BM": 64, "BN": 256}, {"BM": 128, "BN": 128}, {"BM": 128, "BN": 256}],
    "embedding_grad": [{"R": 1, "N": 512}, {"R": 1, "N": 1024}, {"R": 4, "N": 1024}, {"R": 8, "N": 256}],
    "append": [{"R": rows, "N": 1024} for rows in (1, 2, 4, 8)],
    "int4": [{"BN": 64, "PARTS": 1}, {"BN": 128, "PARTS": 1}, {"BN": 128, "PARTS": 2}],
    "quantise": [{"R": 16}, {"R": 32}, {"R": 64}],
}
_CHOICES = 2
"""How many experts each token goes to."""


def _candidates(name: str) -> list[tuple[Any, dict[str, int]]]:
    return [(rutile.load(SOURCE)[name].specialize(**each), each) for each in CANDIDATES[name]]


def _triton() -> Any:
    return importlib.import_module("rutile_benchmarks.peers.triton_irregular")


def _numbers(values: Sequence[int]) -> Any:
    torch = require_torch()
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def _route(chosen: Any, count: int, height: int) -> tuple[Any, Any]:
    """Lists the slots of each expert, filled with -1 up to a multiple of `height`, and the expert of each tile."""
    slots, owners = [], []
    for expert in range(count):
        own = (chosen.flatten() == expert).nonzero().flatten().tolist()
        slots += own + [-1] * (-len(own) % height)
        owners += [expert] * -(-len(own) // height)
    return _numbers(slots), _numbers(owners)


def experts(count: int, tokens: int, depth: int, width: int) -> Iterator[Row]:
    x, weights = random_bf16(tokens, depth), random_bf16(count, depth, width) / 64
    chosen = random_bf16(tokens, count).topk(_CHOICES).indices
    routes = {height: _route(chosen, count, height) for height in (64, 128)}
    out = x.new_zeros(_CHOICES * tokens, width)
    expected = x[-8:, None, None].double() @ weights[chosen[-8:]].double()

    def run(kernel: Any, tiling: dict[str, int]) -> Work:
        slots, owners = routes[tiling["BM"]]
        return into(kernel[width // tiling["BN"], len(owners)], out.clone(), x, weights, slots, owners, _CHOICES)

    ours = [run(*each) for each in _candidates("experts")]
    peers = {"Triton": lambda: _triton().experts(out, x, weights, routes, _CHOICES)}
    return race(f"Product of {count} experts, with gather and scatter", expected, ours, peers)


def embedding_gradient(tokens: int, words: int, width: int) -> Iterator[Row]:
    torch = require_torch()
    grads, ids = random_bf16(tokens, width), torch.randint(words, (tokens,), device="cuda")
    table, wide = grads.new_empty(words, width, dtype=torch.float32), grads.float()

    def ours(kernel: Any, tiling: dict[str, int]) -> Any:
        kernel[width // tiling["N"], tokens // tiling["R"]](table.zero_(), ids, grads)
        return table

    return race(
        "Embedding gradient",
        table.double().zero_().index_add_(0, ids, grads.double()),
        [functools.partial(ours, *each) for each in _candidates("embedding_grad")],
        {
            "PyTorch, from f32": only(lambda: table.zero_().index_add_(0, ids, wide)),
            "Triton": lambda: _triton().scatter(table, ids, grads, adds=True),
        },
    )


def paged_append(tokens: int, capacity: int, width: int) -> Iterator[Row]:
    keys, slots = random_bf16(tokens, width), require_torch().randperm(capacity, device="cuda")[:tokens]
    cache = keys.new_zeros(capacity, width)
    return race(
        "Append to a paged cache",
        cache.double().index_copy_(0, slots, keys.double()),
        [
            into(kernel[width // tiling["N"], tokens // tiling["R"]], cache.clone(), slots, keys)
            for kernel, tiling in _candidates("append")
        ],
        {
            "PyTorch": only(cache.clone().index_copy_, 0, slots, keys),
            "Triton": lambda: _triton().scatter(cache.clone(), slots, keys, adds=False),
        },
    )


def int4_weights(width: int, depth: int) -> Iterator[Row]:
    torch = require_torch()
    x, scales = random_bf16(16, depth).half(), random_bf16(depth // 128, width).half() / 64
    numbers = torch.randint(-8, 8, (width, depth), dtype=torch.int8, device="cuda")
    packed = (numbers[:, ::2] & 15 | numbers[:, 1::2] << 4).view(torch.uint8)
    dense = (numbers.view(width, -1, 128) * scales.T[..., None]).flatten(1)
    ours = [into(kernel, x.new_empty(16, width), x, packed, scales) for kernel, _ in _candidates("int4")]
    peers = {"cuBLAS, on f16 weights": only(x.matmul, dense.T)}
    return race(f"int4 weights by `cast`, 16 x {width} x {depth}", x.double() @ dense.double().T, ours, peers)


def quantiser(groups: int) -> Iterator[Row]:
    torch, x = require_torch(), random_bf16(groups, 128)
    scales = x[-256:].double().abs().amax(1, keepdim=True) / 448

    def outputs() -> tuple[Any, Any]:
        return torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(groups, 1, dtype=torch.float32)

    def ours(kernel: Any, results: tuple[Any, Any]) -> tuple[Any, Any]:
        kernel(*results, x)
        return results

    works = [functools.partial(ours, kernel, outputs()) for kernel, _ in _candidates("quantise")]
    peers = {"Triton": lambda: _triton().quantise(*outputs(), x)}
    return race("FP8 quantiser, in groups of 128", (x[-256:] / scales, scales), works, peers, tolerance=4e-2)


def irregular() -> Iterator[Row]:
    yield from experts(8, tokens=8192, depth=4096, width=4096)
    yield from experts(128, tokens=8192, depth=2048, width=1536)
    yield from embedding_gradient(tokens=65536, words=32768, width=2048)
    yield from paged_append(tokens=32768, capacity=131072, width=1024)


def narrow_numbers() -> Iterator[Row]:
    yield from int4_weights(28672, 8192)  # At 117 MB, the weights are larger than Hopper's L2 cache.
    yield from quantiser(1 << 20)
