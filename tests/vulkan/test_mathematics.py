"""The accuracy of Rutile's own float functions, which docs/vulkan.md states."""

import dataclasses
import itertools
import os

import numpy as np
import pytest

import rutile
from rutile.runtime import vulkan
from tests.support import TESTS, dev

pytestmark = pytest.mark.needs_vulkan

SOURCE = TESTS / "vulkan/kernels/mathematics.rs"
COUNT = 4096 * int(os.environ.get("RUTILE_TEST_SEEDS", 1))
UNITS = {
    "sin": 2,
    "cos": 2,
    "tan": 4,
    "asin": 4,
    "acos": 4,
    "atan": 3,
    "sinh": 3,
    "cosh": 3,
    "tanh": 3,
    "asinh": 4,
    "acosh": 4,
    "atanh": 4,
    "exp": 4,
    "exp2": 4,
    "exp10": 3,
    "expm1": 2,
    "log": 1,
    "log2": 2,
    "log10": 1,
    "log1p": 2,
    "cbrt": 1,
    "erf": 2,
    "erfc": 7,
    "tgamma": 6,
    "lgamma": 6,
    "atan2": 3,
    "pow": 2,
    "hypot": 2,
    "remainder": 0,
}
"""The greatest error of each function in units of the last place, in the order of the kernels' results."""


def operands(dtype):
    """Gives three arrays: every pair of special numbers, any bits at all, and numbers of ordinary sizes."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    specials = [0, 0.5, 1, 2, 3, 27, 1000, np.pi, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    pairs = np.array(list(itertools.product([*specials, *(-each for each in specials)], repeat=2)), dtype).T
    anything = np.frombuffer(random.bytes(3 * COUNT * info.bits // 8), dtype).reshape(3, -1)
    ordinary = [random.uniform(-end, end, (3, COUNT)) for end in (1, 8, 110, 800)]
    near_one = [1 + random.normal(0, 0.2, COUNT), random.normal(0, 300, COUNT), random.normal(0, 1, COUNT)]
    return np.concatenate([pairs[[0, 1, 0]], anything, *ordinary, near_one], axis=1, dtype=dtype)


def hard_quotients(dtype):
    """Gives significands of nearly all ones or all zeros, with quotients near 1 and at both ends of the range."""
    info, steps = np.finfo(dtype), np.arange(12, dtype=dtype)
    significands = np.concatenate([1 + steps * info.eps, 2 - (steps + 1) * info.eps, [1.5]], dtype=dtype)
    low, high = info.minexp, info.maxexp - 1
    exponents = [(0, 0), (0, -1), (high, 0), (high, -1), (high, high), (low, low), (low + 1, 0), (2, high), (1, low)]
    rows = list(itertools.product(significands, significands, exponents))
    x, y = (np.array([np.ldexp(row[side], row[2][side]) for row in rows], dtype) for side in (0, 1))
    return np.stack([x, y, x])


def errors(found, expected, inputs):
    """Measures errors in units of the last place. Where a device flushes subnormal numbers, those count for nothing."""
    info, rounded = np.finfo(found.dtype), expected.astype(found.dtype)
    units = np.abs(found - expected) / np.spacing(np.minimum(np.abs(rounded), np.nextafter(info.max, 0)))
    is_same = ((found == rounded) & (np.signbit(found) == np.signbit(rounded))) | (np.isnan(found) & np.isnan(rounded))
    units = np.where(is_same, 0, np.where(np.isfinite(units) & (found != rounded), units, np.inf))
    if f"denormals{info.bits}" not in vulkan.device(0).adapter.target.features:
        is_subnormal = [(each != 0) & (np.abs(each) <= info.tiny) for each in (expected, *inputs)]
        units[np.any(is_subnormal, axis=0)] = 0
    return units


def on_the_cpu(name, inputs, width):
    out = np.zeros((inputs[0].size, width), inputs[0].dtype)
    rutile.load(SOURCE, device="cpu")[name](*inputs, out)
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_are_within_their_stated_errors(dtype):
    x, y, _ = operands(dtype)
    out = rutile.zeros((x.size, len(UNITS)), dtype)
    rutile.load(SOURCE)[f"functions_f{np.finfo(dtype).bits}"](dev(x), dev(y), out)
    # The C library's `f64` is the reference, unless NumPy has the function in a longer type.
    reference = on_the_cpu("functions_f64", [x.astype(np.float64), y.astype(np.float64)], len(UNITS))
    worst, wide = {}, [x.astype(np.longdouble), y.astype(np.longdouble)]
    for name, found, expected in zip(UNITS, out.numpy().T, reference.T.astype(np.longdouble), strict=True):
        function = getattr(np, {"pow": "power", "remainder": ""}.get(name, name), None)
        expected = function(*wide[: function.nin]) if function else expected
        units = errors(found, expected, [x, y])
        if name == "lgamma":  # Near its zeros, the error is stated in units of 4.
            units = np.where(np.abs(expected) < 4, np.abs(found - expected) / np.spacing(dtype(4)), units)
        at = np.argmax(units)
        worst[name] = round(float(units[at]), 2), x[at], y[at], found[at]
    print({name: each[0] for name, each in worst.items()})
    assert not {name: each for name, each in worst.items() if not each[0] <= UNITS[name]}


@pytest.mark.parametrize("without", [(), ("exact_division",), ("fma", "fusing", "exact_division")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_arithmetic_is_correctly_rounded_whatever_the_device_lacks(dtype, without, monkeypatch):
    own = vulkan.device(0).adapter.target
    monkeypatch.setenv("RUTILE_VULKAN_TARGET", dataclasses.replace(own, features=own.features - set(without)).name)
    x, y, z = np.concatenate([operands(dtype), hard_quotients(dtype)], axis=1)
    z[::2] = -x[::2] * y[::2]
    name, out = f"exact_f{np.finfo(dtype).bits}", rutile.zeros((x.size, 14), dtype)
    rutile.load(SOURCE)[name](dev(x), dev(y), dev(z), out)
    for column, (found, expected) in enumerate(zip(out.numpy().T, on_the_cpu(name, [x, y, z], 14).T, strict=True)):
        wrong = np.flatnonzero(errors(found, expected, [x, y, z]))
        assert not wrong.size, (column, wrong.size, [each[wrong[:3]] for each in (x, y, z, found, expected)])


def test_a_device_that_cannot_fuse_rounds_as_rust_does(monkeypatch):
    """Each product is halfway between two floats, so a sum in `f64` that is rounded again would be wrong."""
    own = vulkan.device(0).adapter.target
    poorer = dataclasses.replace(own, features=own.features - {"fma", "fusing"})
    monkeypatch.setenv("RUTILE_VULKAN_TARGET", poorer.name)
    kernels = rutile.compile("""#[kernel] fn k(x: &[[f32; 3]], fused: &mut [f32], plain: &mut [f32]) {
        let i = thread::index_1d();
        let ([a, b, c], [d, e, f]) = (x[i], x[i.get() ^ 1]);
        (fused[i], plain[i]) = (a.mul_add(b, c), d * e + f);
    }""")
    near, tie = 1 + 2.0**-12, 1 + 2.0**-11
    x = np.array([[sign * near, near, nudge * 2.0**-80] for sign in (1, -1) for nudge in (1, -1)], "f4")
    kernels.k(dev(x), fused := rutile.zeros(4), plain := rutile.zeros(4))
    assert fused.numpy().tolist() == [tie + 2.0**-23, tie, -tie, -tie - 2.0**-23]
    assert plain.numpy().tolist() == [tie, tie, -tie, -tie]
