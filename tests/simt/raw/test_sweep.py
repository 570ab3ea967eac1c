"""Every variant of the instruction families. Each is held to exact arithmetic, or on a GPU to its CPU model."""

import functools
import itertools
import math
import operator
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile import settings
from rutile.bundle.targets import GPUS
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.intrinsics.lowerings import Ptx
from rutile.compiler.targets.nvidia import assembler
from tests.simt.raw import sweep
from tests.simt.raw.fragments import (
    BITS,
    DTYPES,
    accumulator_fragment,
    as_bytes,
    fragment,
    in_shared,
    thinned,
    whole_numbers,
)
from tests.support import dev, needs_hopper, on_gpu

pytestmark = [needs_hopper, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
compiled = functools.cache(rutile.compile)


@functools.cache
def inputs(kind):
    """Triples of the values at the edges, of like sizes, of near cancellation, at the edge of underflow, and of any."""
    dtype, random = DTYPES[kind], np.random.default_rng(0)
    info, unsigned = ml_dtypes.finfo(dtype), np.dtype(f"u{BITS[kind] // 8}")
    least, step = float(info.smallest_normal), float(info.eps)
    edges = [0, float(info.smallest_subnormal), least * (1 - step), least, 1 - step / 2, 1, 1 + step, float(info.max)]
    edges = [sign * each for each in (*edges, math.inf, math.nan) for sign in (1, -1)]
    pairs = [(a, b, edges[n * 7 % 19]) for n, (a, b) in enumerate(itertools.product(edges, repeat=2))]
    a, b, c = random.standard_normal((3, 200))
    near = least * (1 + step * random.integers(-2, 3, 200))
    others = [(a, b, c), (a, b, -a * b), (a, near / a, 0 * c), (a * 2.0 ** random.integers(-30, 20, 200), b, c)]
    anything = random.integers(1 << BITS[kind], size=(400, 3), dtype=unsigned).view(dtype)
    return np.vstack([np.vstack([pairs, *map(np.transpose, others)]).astype(dtype), anything])


def on_numbers(kind, device=None):
    """Each function's results, as 64-bit words."""
    x, names = inputs(kind), [name for family in sweep.ON_NUMBERS[kind].values() for name in family]
    x = np.stack([x, x[::-1]], 2).view(np.uint32)[..., 0] if BITS[kind] == 16 else x
    out = rutile.zeros((len(x), len(names)), np.uint64, device)
    kernels = compiled(sweep.numbers_source(), device=device)
    kernels[f"on_{kind}"][len(x) // 32, 32](rutile.to_device(x, device), out)
    return dict(zip(names, np.ascontiguousarray(out.numpy().T), strict=True))


def decoded(name, words):
    """Whole words, so that bits outside the result count too."""
    kind = name.split("_")[-2 if name.startswith("cvt") else -1].removesuffix("x2")
    return words.view(DTYPES[kind]).astype(np.float64).reshape(len(words), -1)


def differing(found, expected):
    """The sign of a zero counts, and a NaN's bits may be any."""
    return ~((found == expected) & (np.signbit(found) == np.signbit(expected)) | np.isnan(found) & np.isnan(expected))


def flushed(values, name, dtype=np.float32):
    return np.where(("ftz" in name) & (abs(values) < np.finfo(dtype).smallest_normal), 0 * values, values)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("kind", sweep.ON_NUMBERS)
def test_a_gpu_and_the_models_agree(kind):
    modelled = on_numbers(kind, "cpu")
    found = ((name, words) for name, words in on_numbers(kind).items() if "approx" not in name)
    wrong = {name: differing(decoded(name, words), decoded(name, modelled[name])).any(1) for name, words in found}
    assert {name: inputs(kind)[rows][0].tolist() for name, rows in wrong.items() if rows.any()} == {}


def neighbours(operation, operands, dtype):
    """The floats below and above the exact result, and the nearest. None where rounding has no say."""
    if not np.isfinite(operands).all() or 0 in operands:
        return None
    a, b, c = map(Fraction, operands)
    if operation == "sqrt":  # Half a step more stands for the digits that are cut off.
        root = math.isqrt(square := int(abs(a) * 4**1200))
        exact = Fraction(2 * root + (root * root != square), 2**1201) * (a > 0)
    else:
        exact = {"add": a + b, "mul": a * b, "div": a / b, "fma": a * b + c, "rcp": 1 / a}[operation]
    info = np.finfo(dtype)
    if not float(info.smallest_normal) <= abs(exact) <= float(info.max):
        return None
    step = Fraction(2) ** (exact.numerator.bit_length() - exact.denominator.bit_length() - info.nmant)
    step /= 2 if abs(exact) < step * 2**info.nmant else 1
    return [float(rounding(exact / step) * step) for rounding in (round, math.trunc, math.floor, math.ceil)]


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_each_rounding_is_exact(kind):
    x, results = inputs(kind).astype(np.float64), on_numbers(kind)
    for operation in ("add", "mul", "div", "fma", "rcp", "sqrt"):
        known = {n: each for n, row in enumerate(x.tolist()) if (each := neighbours(operation, row, DTYPES[kind]))}
        assert len(known) > 500
        rows = list(known)
        is_normal = (abs(x[rows]) >= np.finfo(DTYPES[kind]).smallest_normal).all(1)
        for rounding, expected in zip(sweep.names(sweep.ROUNDINGS), np.transpose([*known.values()]), strict=True):
            for name in results:
                if not name.startswith(f"{operation}_{rounding}_"):
                    continue
                counts = is_normal | ("ftz" not in name)
                limited = expected.clip(0, 1) if "sat" in name else expected
                np.testing.assert_array_equal(decoded(name, results[name])[rows, 0][counts], limited[counts], name)


def test_extremes_of_floats():
    results = on_numbers("f32")
    for name in results:
        if not name.startswith(("min", "max")):
            continue
        a, b, _ = flushed(inputs("f32").astype(np.float64), name).T
        choose = getattr(np, f"{name[:3]}imum" if "nan" in name else f"f{name[:3]}")
        expected = choose(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b) if "xor" in name else choose(a, b)
        np.testing.assert_array_equal(decoded(name, results[name])[:, 0], expected, name)


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_approximations_are_as_close_as_promised(kind):
    functions = {"lg2": np.log2, "ex2": np.exp2, "rcp": np.reciprocal, "rsqrt": lambda x: 1 / np.sqrt(x)}
    bits = {"tanh_approx_f32": 11, "rcp_approx_ftz_f32": 23, "rcp_approx_ftz_f64": 19, "rsqrt_approx_f64": 50}
    for name, words in on_numbers(kind).items():
        if "approx" in name:
            function, dtype = name.partition("_")[0], DTYPES[kind]
            x = flushed(inputs(kind)[:, 0].astype(np.float64), name, dtype)
            expected = functions.get(function, getattr(np, function, None))(x).astype(dtype)
            rows = abs(x) <= np.pi if function in ("sin", "cos") else ...
            error = 2.0 ** -bits.get(name, 20)
            absolute = error if function in ("sin", "cos", "lg2") else 2 * np.finfo(dtype).smallest_subnormal
            absolute = max(absolute, np.finfo(dtype).smallest_normal * ("ftz" in name))
            np.testing.assert_allclose(decoded(name, words)[rows, 0], expected[rows], error, absolute, err_msg=name)


def operands(product):
    """Returns the bytes of A and of B, the metadata, and each thread's accumulators before and after."""
    random, (m, n, k, accumulator, *_) = np.random.default_rng(product[:3]), product
    a, b, c = (whole_numbers(random, *each) for each in ((product.a, m, k), (product.b, n, k), (accumulator, m, n)))
    if accumulator == "s32":  # At the limits, to tell wrapping from saturating.
        c[::2, :2] = [2**31 - 1, -(2**31)]
    kept, metadata = a, np.zeros(max(32, 2 * m), np.uint32)
    if product.sparsity:
        a, kept, metadata = thinned(random, a, product.a, m == 64 or product.sparsity != "sp", product.selector)
    after = c + (operator.xor if "xor" in product.form else operator.mul)(a[:, None], b).sum(2)
    after = after.clip(-(2**31), 2**31 - 1) if product.form == "satfinite" else after
    return (
        as_bytes(kept, product.a),
        as_bytes(b, product.b),
        metadata,
        *(accumulator_fragment(each) for each in (c, after)),
    )


def padded(words, count):
    words = np.ascontiguousarray(words).view(np.uint32)
    return np.pad(words, [(0, 0), (0, count - words.shape[1])])


def wrong_products(products, out, expected):
    def is_right(product, words, after):
        return np.array_equal(
            words.view(DTYPES[product.accumulator])[:, : after.shape[1]], after.astype(DTYPES[product.accumulator])
        )

    return [each[0] for each in zip(products, out.numpy(), expected, strict=True) if not is_right(*each)]


def test_products_of_a_warp():
    x, before, expected = [], [], []
    for product in sweep.OF_A_WARP:
        a, b, metadata, c, after = operands(product)
        a, b = (fragment(each, np.uint64 if product.a == "f64" else np.uint32) for each in (a, b))
        x.append(np.hstack([padded(a, 16), padded(b, 8), metadata[:, None]]))
        before.append(padded(as_bytes(c, product.accumulator), 8))
        expected.append(after)
    compiled(sweep.warp_source()).products[len(x), 32](dev(x), out := dev(before))
    assert wrong_products(sweep.OF_A_WARP, out, expected) == []


# The models treat all widths alike, so most of them take their time only where a GPU will run them.
SAMPLE = [*sweep.OF_A_WARPGROUP[0][:12], *(each for rest in sweep.OF_A_WARPGROUP[1:] for each in rest[1:4])]
WARPGROUP = sweep.OF_A_WARPGROUP if on_gpu() or settings.prebuild() else [[*SAMPLE, sweep.OF_A_WARPGROUP[3][-1]]]


@pytest.mark.parametrize("products", WARPGROUP, ids=lambda products: f"{products[0].accumulator}-{products[0].a}")
def test_products_of_a_warpgroup(products):
    images, offsets, x, before, expected = ([] for _ in range(5))
    for product in products:
        a, b, metadata, c, after = operands(product)
        first, a_offsets = in_shared(a, product.swizzle, "both" in product.form, sweep.A_BYTES)
        second, b_offsets = in_shared(b, product.swizzle, "transposed" in product.form, sweep.B_BYTES)
        images.append(np.hstack([first, second]))
        offsets.append([(*a_offsets, product.swizzle), (*b_offsets, product.swizzle)])
        x.append(np.hstack([np.vstack([fragment(rows) for rows in np.split(a, 4)]), metadata[:, None]]))
        before.append(padded(as_bytes(c, product.accumulator), 128))
        expected.append(after)
    kernel = compiled(sweep.warpgroup_source(products)).products
    kernel[len(products), 128](dev(images), dev(offsets, np.uint32), dev(x), out := dev(before))
    assert wrong_products(products, out, expected) == []


@pytest.mark.needs_rust
def test_the_products_of_a_warpgroup_assemble():
    for products in WARPGROUP:
        assert (
            assembler.assemble(compiled(sweep.warpgroup_source(products)).products.ptx("sm_90"), "sm_90").registers > 0
        )


def entries():
    """All of the table that has PTX, with a member of each family for each variant."""
    names = [name for families in sweep.ON_NUMBERS.values() for family in families.values() for name in family]
    names += [*(product.entry for product in sweep.OF_A_WARP), *sweep.OTHERS, *sweep.OF_BLACKWELL, *intrinsics.TABLE]
    found = {name: intrinsics.TABLE[name] for name in names if not name.startswith(inline_ptx.PREFIX)}
    return {name: entry for name, entry in found.items() if isinstance(entry.gpu, Ptx) and entry.gpu.text}


def refused_by_ptxas(chosen, arch, version):
    """The names whose PTX it complains of, when they are given made-up operands."""
    if "match_byte" in chosen and len(chosen) > 1:  # Beside a made-up `wgmma`, ptxas 13.0 runs out of predicates.
        others = dict(chosen)
        alone = {"match_byte": others.pop("match_byte")}
        return refused_by_ptxas(alone, arch, version) | refused_by_ptxas(others, arch, version)
    lines = []
    for name, entry in chosen.items():
        letters = entry.gpu.constraints.replace("=", "").replace("s", "r").replace("p", "l").split(",")
        letters = [letters[int(letter)] if letter.isdigit() else letter for letter in letters]
        operands = [
            ("32" if "registers" in name else "0") if each == "n" else f"%{each}{n}" for n, each in enumerate(letters)
        ]
        lines.append(re.sub(r"\$(\d+)", lambda match, operands=operands: operands[int(match[1])], entry.gpu.text))
    kinds = {"f": "f32", "d": "f64", "h": "b16", "r": "b32", "l": "b64", "b": "pred"}
    head = f".version {version / 10} .target sm_{arch}{'a' if arch >= 90 else ''} .address_size 64 .entry k() {{"
    head += " ".join(f".reg .{kind} %{letter}<40>;" for letter, kind in kinds.items())
    try:
        assembler.assemble("\n".join([head, *lines, "}"]), f"sm_{arch}")
    except rutile.CompileError as error:
        return {[*chosen][int(line) - 2] for line in re.findall(r"line (\d+); error", str(error))} or {str(error)}
    return set()


@pytest.mark.needs_rust
@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 103, 120])
def test_the_table_and_ptxas_agree_on_what_an_architecture_has(arch):
    table = entries()
    lacking = {name for name, e in table.items() if not e.runs_on(GPUS[arch])}
    assert refused_by_ptxas(table, arch, 88) == lacking
    versions = {name: max(GPUS[arch].ptx_version, e.gpu.version, 80 * (e.min_arch >= 90)) for name, e in table.items()}
    for version in set(versions.values()):
        chosen = {name: table[name] for name in table.keys() - lacking if versions[name] == version}
        assert refused_by_ptxas(chosen, arch, max(version, 80 * (arch == 90))) == set()
