"""The checks of Tile kernels. No array is a whole number of tiles, and products are of small whole numbers."""

from __future__ import annotations

import numpy as np

from rutile.conformance.checks import DTYPES, Bench, check, equal, panics

_FACTORS = [("f16", "f32"), ("bf16", "f32"), ("tf32", "f32"), ("f8e4m3fn", "f32"), ("f8e5m2", "f32")]
_FACTORS += [("i8", "i32"), ("u8", "i32"), ("f32", "f32"), ("f64", "f64")]


@check("tile: reductions and scans")
def reductions(bench: Bench) -> None:
    x = bench.rng.integers(-999, 0, (101, 500), np.int32)
    bench.kernels("tile").centred_sums(out := bench.zeros(x.shape, "i4"), bench.put(x))
    equal("the result", out, x.cumsum(1) - x.max(1, keepdims=True))


@check("tile: transposes and sorts")
def sorts(bench: Bench) -> None:
    x, values = bench.normal("f32", 100, 70)
    bench.kernels("tile").sorted_columns(out := bench.zeros((70, 100)), x)
    equal("the result", out, np.sort(values.T))


@check("tile: casts to {0}", [("f16",), ("bf16",), ("f8e4m3fn",), ("f8e5m2",)])
def casts(bench: Bench, kind: str) -> None:
    x = bench.rng.standard_normal(5000, np.float32) * 2 ** bench.rng.integers(-12, 6, 5000).astype("f4")
    bench.kernels("tile").round_trip.specialize(E=kind)(out := bench.zeros(5000), bench.put(x))
    equal("the result", out, x.astype(DTYPES[kind]).astype("f4"))


def _multiply(bench: Bench, kind: str, total: str, shape: tuple[int, int, int], **tiling: int) -> None:
    rows, columns, depth = shape
    a, b = (bench.rng.integers(0 if kind == "u8" else -2, 3, each) for each in ((rows, depth), (depth, columns)))
    kernel = bench.kernels("tile").product.specialize(E=kind, T=total, **tiling)
    kernel(c := bench.zeros((rows, columns), DTYPES[total]), *(bench.put(x.astype(DTYPES[kind])) for x in (a, b)))
    equal("the product", c, a.astype("f8") @ b.astype("f8"))


@check("products: {0} into {1}", _FACTORS)
def products(bench: Bench, kind: str, total: str) -> None:
    _multiply(bench, kind, total, (200, 176, 432), BM=64, BN=64, BK=64 // np.dtype(DTYPES[kind]).itemsize)


@check("products: many large tiles")
def large_product(bench: Bench) -> None:
    _multiply(bench, "f16", "f32", (2500, 2504, 520), BM=128, BN=128, BK=32)


@check("products: rows that are not aligned")
def unaligned_product(bench: Bench) -> None:
    _multiply(bench, "f16", "f32", (77, 131, 95), BM=32, BN=32, BK=16)


@check("panics: in a product's loop, and a launch after it")
def panic_in_a_loop(bench: Bench) -> None:
    kernel = bench.kernels("tile").product.specialize(E="f16", T="f32", BM=64, BN=64, BK=32)
    c, a, short = bench.zeros((128, 64)), bench.zeros((128, 320), "f2"), bench.zeros((192, 64), "f2")
    panics(lambda: kernel(c, a, short), "axis 0 has 6 tiles but the index is 6", "tile.rs", "total = mma(")
    products(bench, "f16", "f32")
