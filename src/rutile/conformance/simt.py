"""The checks of SIMT kernels. Expected values come from NumPy, or from Python's integers."""

from __future__ import annotations

import contextlib
import io

import numpy as np

import rutile
from rutile.conformance.checks import DTYPES, Bench, Wrong, check, equal, panics, within_ulps

_COUNT = 2560
"""A number of elements that makes whole blocks of each size in the kernels."""
_FUNCTIONS = ("exp", "ln", "sin", "cos", "tan", "tanh", "atan", "powf", "cbrt", "exp_m1")


@check("simt: a guarded launch of {0:,} threads", [(1001,), (20_000_003,)])
def launch(bench: Bench, count: int) -> None:
    x, y = bench.rng.integers(-99, 99, (2, count), np.int8).astype("f4")
    bench.kernels("simt").axpy(2.0, bench.put(x), out := bench.put(y))
    equal("y", out, y + 2 * x)


@check("simt: a launch along two axes")
def two_axes(bench: Bench) -> None:
    x, values = bench.normal("f32", 70, 333)
    bench.kernels("simt").transpose(x, out := bench.zeros((333, 70)))
    equal("the transpose", out, values.T)


@check("simt: integers of 8 to 32 bits")
def integers(bench: Bench) -> None:
    a, b = bench.rng.integers(0, 1 << 32, (2, _COUNT))
    bench.kernels("simt").integers(*(bench.put(x.astype("u4")) for x in (a, b)), out := bench.zeros((_COUNT, 10), "u4"))
    signed, shift = a.astype("i4").astype("i8"), b & 31
    expected = [
        a * b,
        a // (b >> 12 | 1),
        np.fmod(signed, (b >> 20) + 1),
        signed >> shift,
        a << shift | a >> (32 - shift),
        np.array([each.bit_count() for each in a.tolist()]),
        np.array([32 - each.bit_length() for each in (a >> shift).tolist()]),
        np.minimum(a + b, (1 << 32) - 1),
        a * b & 255,
        np.clip(a.astype("i2").astype("i8") - b.astype("i2"), -32768, 32767),
    ]
    equal("the results", out, np.stack(expected, 1).astype("u4"))


@check("simt: integers of 64 and 128 bits")
def wide_integers(bench: Bench) -> None:
    pairs = bench.rng.integers(0, 1 << 64, (2, _COUNT), np.uint64)
    bench.kernels("simt").wide_integers(*map(bench.put, pairs), out := bench.zeros((_COUNT, 4), "u8"))
    expected = [[a * b % (1 << 64), a * b >> 64, a // (b >> 24 | 1), a * b % (a ^ b | 1)] for a, b in pairs.T.tolist()]
    equal("the results", out, np.array(expected, "u8"))


@check("simt: local arrays, enums and iterators")
def ordinary_rust(bench: Bench) -> None:
    rows = bench.rng.integers(0, 1000, (_COUNT, 8), np.uint32)
    bench.kernels("simt").ordinary_rust(bench.put(rows), out := bench.zeros((_COUNT, 2), "u4"))
    rows.sort()
    areas = np.choose(rows[:, 0] % 3, [0 * rows[:, 0], rows[:, 1] ** 2, rows[:, 2] * rows[:, 3]])
    equal("the results", out, np.stack([rows[np.arange(_COUNT), rows[:, 7] % 8], areas], 1))


@check("maths: arithmetic and conversions round as IEEE 754 says")
def rounding(bench: Bench) -> None:
    a, b = bench.rng.standard_normal((2, _COUNT), np.float32) * 20
    a[:6] = 0.5, 1.5, -2.5, np.inf, -np.inf, np.nan
    bench.kernels("simt").rounding(bench.put(a), bench.put(b), out := bench.zeros((_COUNT, 9)))
    whole = np.trunc(np.clip(np.nan_to_num(a * np.float32(1e8)).astype("f8"), -(2**31), 2**31 - 1))
    narrowed = [a.astype(DTYPES[kind]) for kind in ("f16", "bf16")]
    expected = [a + b, a * b, a / b, np.sqrt(abs(a)), np.floor(a), np.rint(a), whole, *narrowed]
    equal("the results", out, np.stack([each.astype("f4") for each in expected], 1))


@check("maths: functions of {0} are within 4 units in the last place", [("f32",), ("f64",)])
def functions(bench: Bench, kind: str) -> None:
    x = bench.rng.uniform(-20, 20, _COUNT).astype(DTYPES[kind])
    bench.kernels("simt")[f"functions_{kind}"](bench.put(x), out := bench.zeros((_COUNT, 10), x.dtype))
    x = x.astype(np.longdouble)
    expected = [np.exp(x), np.log(abs(x)), np.sin(x), np.cos(x), np.tan(x), np.tanh(x), np.arctan(x)]
    expected += [abs(x) ** 1.25, np.cbrt(x), np.expm1(x)]
    for name, found, values in zip(_FUNCTIONS, out.numpy().T, expected, strict=True):
        within_ulps(f"`{name}`", found, values, 4)


@check("warps: 32 lanes shuffle, vote and reduce")
def warps(bench: Bench) -> None:
    x, lane = bench.rng.integers(0, 1000, (_COUNT // 32, 32), np.uint32), np.arange(32)
    bench.kernels("simt").warps(bench.put(x.ravel()), out := bench.zeros((_COUNT, 7), "u4"))
    sources = [np.array([7]), lane ^ 5, np.where(lane < 3, lane, lane - 3), np.where(lane < 30, lane + 2, lane)]
    sums = [each.sum(1, keepdims=True) for each in (x % 2 << lane, x)]
    expected = np.broadcast_arrays(lane, *(x[:, each] for each in sources), *sums)
    equal("the results", out, np.stack(expected, 2).reshape(-1, 7))


@check("shared memory: a block exchanges its elements")
def shared_memory(bench: Bench) -> None:
    x = np.arange(_COUNT, dtype="u4")
    bench.kernels("simt").reverse_blocks(bench.put(x), out := bench.zeros(_COUNT, "u4"))
    equal("the result", out, x.reshape(-1, 256)[:, ::-1].ravel())


@check("shared memory: a block with a partial warp reduces and scans")
def block_sums(bench: Bench) -> None:
    x = bench.rng.integers(0, 1000, (_COUNT // 80, 80), np.uint32)
    bench.kernels("simt").block_sums(bench.put(x.ravel()), out := bench.zeros((_COUNT, 2), "u4"))
    equal("the results", out, np.stack([x.max(1).repeat(80), x.cumsum(1).ravel()], 1))


@check("atomics: in shared memory")
def shared_atomics(bench: Bench) -> None:
    x = bench.rng.geometric(0.05, 100_000).astype("u4")
    bench.kernels("simt").histogram[-(-len(x) // 256), 256](bench.put(x), counts := bench.zeros(256, "u4"))
    equal("the counts", counts, np.bincount(x % 256, minlength=256))


@check("atomics: of 32 bits")
def atomics(bench: Bench) -> None:
    x = bench.rng.integers(0, 1000, _COUNT, np.uint32)
    bench.kernels("simt").atomics(bench.put(x), words := bench.zeros(4, "u4"), total := bench.zeros(1))
    equal("the integers", words, [x.sum(), x.max(), np.bitwise_xor.reduce(x), x.sum() % 1009])
    equal("the float", total, [x.sum()])


@check("atomics: of 64 bits")
def wide_atomics(bench: Bench) -> None:
    x = bench.rng.integers(0, 1000, _COUNT, np.uint32)
    bench.kernels("simt").wide_atomics(bench.put(x), whole := bench.zeros(1, "u8"), total := bench.zeros(1, "f8"))
    equal("the integer", whole, [int(x.sum()) << 30])
    equal("the float", total, [x.sum() + _COUNT / 2])


@check("panics: an index out of bounds, and a launch after it")
def out_of_bounds(bench: Bench) -> None:
    gather, table, out = bench.kernels("simt").gather, bench.put(np.arange(10, 0, -1, dtype="u4")), bench.zeros(3, "u4")
    wrong, right = (bench.put(np.array([1, middle, 0], "u4")) for middle in (12, 9))
    panics(lambda: gather(table, wrong, out), "the len is 10 but the index is 12", "simt.rs", "table[indices")
    gather(table, right, out)
    equal("the later result", out, [9, 1, 10])


@check("panics: one thread's, before a barrier")
def before_a_barrier(bench: Bench) -> None:
    x, out = bench.put(np.arange(_COUNT, dtype="u4")), bench.zeros(_COUNT, "u4")
    kernel = bench.kernels("simt").panic_before_a_barrier
    panics(lambda: kernel(x, out), "thread 300 has 300.0", "simt.rs", "!= 300")


@check("simt: prints")
def prints(bench: Bench) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        bench.kernels("simt").print(bench.put(np.array([-1, 0, 2.5, -3], "f4")))
        rutile.synchronize()
    if printed.getvalue() != "element 2 is 2.50\n":
        raise Wrong(f"the kernel printed {printed.getvalue()!r}")
