"""Expands LLVM's intrinsics into plain instructions and those of SPIR-V, for numbers of any width."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable

from rutile.bundle.rules import WARP
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, undefined
from rutile.compiler.targets.spirv.numbers import Number
from rutile.compiler.targets.spirv.workarounds import disguised, disguised_product, hidden_zero

Expansion = Callable[..., Number | tuple[Number, Number]]

_HINTS = ("assume", "lifetime", "experimental.noalias", "invariant", "sideeffect", "prefetch", "fake.use", "trap")
"""Intrinsics that do nothing here. A trap is followed by `unreachable`, which ends the thread."""
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "trunc": "Trunc"} | dict.fromkeys(
    ("roundeven", "rint", "nearbyint"), "RoundEven"
)


def expand(module: Module, device: VulkanTarget) -> None:
    fma = "spirv.FmaKHR" if "fma" in device.features else "glsl.Fma"
    table = _EXPANSIONS | dict.fromkeys(("fma", "fmuladd"), _native(fma))
    if device.subgroup_size >= WARP:  # It is not lavapipe.
        table |= {name: _native(f"glsl.{way}") for name, way in _ROUNDINGS.items()}
    for function in module.declarations():
        family, *path = function.name.split(".")
        if family != "llvm":
            continue
        if ".".join(path).startswith(_HINTS):
            for call in function.calls:
                call.erase(undefined(call.type) if call.is_used else None)
        elif expansion := next(filter(None, (table.get(".".join(path[:n])) for n in (3, 2, 1))), None):
            for call in function.calls:
                builder = Builder(call)
                result = expansion(*(Number(builder, argument) for argument in call.arguments))
                if isinstance(result, tuple):
                    first = builder.insert(undefined(call.type), result[0].value, 0)
                    call.erase(builder.insert(first, result[1].value, 1))
                else:
                    call.erase(result.value)


def _native(name: str) -> Expansion:
    return lambda first, *others: first.native(name, *others)


def _choice(predicate: str) -> Expansion:
    return lambda a, b: b.unless((a if b.value.constant is None else disguised(a)).test(predicate, b), a)


def _absolute(x: Number, _: Number) -> Number:
    if x.bits <= 32:
        return x.resized(32, is_signed=True).native("glsl.SAbs").resized(x.bits)
    return x.unless(x.test("slt", 0), x.like(0) - x)


def _words(x: Number) -> list[Number]:
    """Splits an integer into words of 32 bits, the lowest first."""
    return [(x >> start).resized(32) for start in range(0, x.bits, 32)]


def _count_ones(x: Number) -> Number:
    return functools.reduce(operator.add, (word.native("spirv.BitCount") for word in _words(x))).resized(x.bits)


def _leading_zeros(x: Number, _: Number) -> Number:
    lowest, *others = _words(x)
    highest = lowest.native("glsl.FindUMsb")  # It is -1 for zero.
    for index, word in enumerate(others, 1):
        highest = highest.unless(word.test("ne", 0), word.native("glsl.FindUMsb") + 32 * index)
    return (highest.like(x.bits - 1) - highest).resized(x.bits)


def _trailing_zeros(x: Number, _: Number) -> Number:
    words = _words(x)
    count = words[0].like(x.bits)
    for index, word in reversed(list(enumerate(words))):
        count = count.unless(word.test("ne", 0), word.native("glsl.FindILsb") + 32 * index)
    return count.resized(x.bits)


def _reverse_bits(x: Number) -> Number:
    words = _words(x)
    parts = (w.native("spirv.BitReverse").resized(32 * len(words)) << 32 * n for n, w in enumerate(reversed(words)))
    return (functools.reduce(operator.or_, parts) >> -x.bits % 32).resized(x.bits)


def _swap_bytes(x: Number) -> Number:
    if x.bits == 16:  # NVIDIA's driver recognises the two shifts, and then loses their result.
        return (x.resized(32) * 0x10001 >> 8).resized(16)
    return functools.reduce(operator.or_, ((x >> at & 255) << x.bits - 8 - at for at in range(0, x.bits, 8)))


def _funnel(high: Number, low: Number, count: Number, is_left: bool) -> Number:
    if (known := count.value.constant) is not None:
        left = (known if is_left else -known) % high.bits
        return high << left | low >> high.bits - left if left else high if is_left else low
    count = count.apply(Op.UREM, high.bits) if high.bits & high.bits - 1 else count & high.bits - 1
    rest = count.like(high.bits - 1) - count
    return high << count | low >> 1 >> rest if is_left else high << 1 << rest | low >> count


def _unsigned_sum(a: Number, b: Number) -> tuple[Number, Number]:
    return (total := a + b), total.test("ult", a)


def _signed_sum(a: Number, b: Number) -> tuple[Number, Number]:
    return (total := a + b), ((total ^ a) & (total ^ b)).test("slt", 0)


def _signed_difference(a: Number, b: Number) -> tuple[Number, Number]:
    return (difference := a - b), ((difference ^ a) & (a ^ b)).test("slt", 0)


def _product(a: Number, b: Number, is_signed: bool) -> tuple[Number, Number]:
    whole = a.resized(2 * a.bits, is_signed) * b.resized(2 * a.bits, is_signed)
    return (low := whole.resized(a.bits)), low.resized(2 * a.bits, is_signed).test("ne", disguised_product(whole))


def _saturated(a: Number, outcome: tuple[Number, Number]) -> Number:
    """Replaces a signed sum or difference that overflowed by the end on the side of its first operand."""
    return outcome[0].unless(outcome[1], a.apply(Op.ASHR, a.bits - 1) ^ (1 << a.bits - 1) - 1)


def _copy_sign(magnitude: Number, sign: Number) -> Number:
    top = 1 << magnitude.bits - 1
    return (magnitude.to_bits() & top - 1 | sign.to_bits() & top).cast(Op.BITCAST, magnitude.value.type)


def _whole(x: Number, way: str) -> Number:
    """Rounds as one of GLSL's functions does. Those of lavapipe are wrong for an `f64` that does not fit 32 bits."""
    if x.bits < 64:
        return x.native(f"glsl.{way}")
    magnitude, shift = x.native("glsl.FAbs"), 2.0**52
    nearest = magnitude.apply(Op.FADD, shift).apply(Op.FSUB, shift)
    if way != "RoundEven":
        below = nearest.unless(nearest.test("ogt", magnitude), nearest.apply(Op.FSUB, 1.0))
        above = nearest.unless(nearest.test("olt", magnitude), nearest.apply(Op.FADD, 1.0))
        nearest = below if way == "Trunc" else below.unless(x.test("olt" if way == "Floor" else "ogt", 0.0), above)
    return x.unless(magnitude.test("olt", shift), _copy_sign(nearest, x))


def _round(x: Number) -> Number:
    """Rounds halves away from zero, by adding the number just below a half."""
    nearly_half = (x.like(0.5).to_bits() - 1).cast(Op.BITCAST, x.value.type)
    return _whole(x.apply(Op.FADD, _copy_sign(nearly_half, x)), "Trunc")


def _extreme(a: Number, b: Number, is_greater: bool) -> Number:
    """Gives IEEE's `maximum` or `minimum`, which pass NaN on, and tell the zeros apart."""
    of_equals = a.to_bits().apply(Op.AND if is_greater else Op.OR, b.to_bits()).cast(Op.BITCAST, a.value.type)
    chosen = b.unless(a.test("ogt" if is_greater else "olt", b), a).unless(a.test("oeq", b), of_equals)
    return chosen.unless(a.test("uno", b), float("nan"))


def _is_in_class(x: Number, classes: Number) -> Number:
    """Tests the bits. The classes are two kinds of NaN, and then the numbers from -infinity up to infinity."""
    bits, sign, least, wanted = (
        x.to_bits(),
        1 << x.bits - 1,
        1 << (23 if x.bits == 32 else 52),
        classes.value.constant or 0,
    )
    # Where the zeros, the subnormal and the normal numbers, infinity and the two kinds of NaN start.
    starts = [0, 1, least, sign - least, sign - least + 1, sign - least // 2, sign]
    nans = [wanted & 1, wanted >> 1 & 1]
    negative, positive = ([wanted >> bit & 1 for bit in order] + nans for order in (range(5, 1, -1), range(6, 10)))
    sides = [(bits & sign - 1, positive)] if negative == positive else [(bits, positive), (bits ^ sign, negative)]
    result = bits.like(0).resized(1)
    for value, flags in sides:
        for is_wanted, group in itertools.groupby(range(len(flags)), flags.__getitem__):
            if is_wanted:
                run = list(group)
                result |= value.test("uge", starts[run[0]]) & value.test("ult", starts[run[-1] + 1])
    return result


def _order(a: Number, b: Number, sign: str, bits: int) -> Number:
    """Selects -1, 0 or 1. NVIDIA's driver may fail to compile a three-way comparison that it can recognise."""
    zero = hidden_zero(a.builder).resized(bits)
    return zero.unless(a.test(f"{sign}gt", b), zero ^ 1).unless(a.test(f"{sign}lt", b), zero ^ -1)


def _masked_address(address: Number, mask: Number) -> Number:
    cleared = address.cast(Op.PTRTOINT, mask.value.type) & (mask ^ -1)
    builder = address.builder
    return Number(builder, builder.gep(mask.resized(8).value.type, address.value, [(mask.like(0) - cleared).value]))


_EXPANSIONS: dict[str, Expansion] = {
    **{f"{sign}{name}": _choice(sign + test) for sign in "su" for name, test in (("min", "lt"), ("max", "gt"))},
    **{
        f"{sign}cmp.i{bits}": functools.partial(_order, sign=sign, bits=bits)
        for sign in "su"
        for bits in (2, 8, 16, 32, 64, 128)
    },
    "abs": _absolute,
    "ctpop": _count_ones,
    "ctlz": _leading_zeros,
    "cttz": _trailing_zeros,
    "bitreverse": _reverse_bits,
    "bswap": _swap_bytes,
    "fshl": functools.partial(_funnel, is_left=True),
    "fshr": functools.partial(_funnel, is_left=False),
    "uadd.with.overflow": _unsigned_sum,
    "usub.with.overflow": lambda a, b: (a - b, a.test("ult", b)),
    "sadd.with.overflow": _signed_sum,
    "ssub.with.overflow": _signed_difference,
    "umul.with.overflow": functools.partial(_product, is_signed=False),
    "smul.with.overflow": functools.partial(_product, is_signed=True),
    "uadd.sat": lambda a, b: (a + b).unless((a + b).test("ult", disguised(a)), disguised(a.like(-1))),
    "usub.sat": lambda a, b: (a - b).unless(disguised(a).test("ult", b), disguised(a.like(0))),
    "sadd.sat": lambda a, b: _saturated(a, _signed_sum(a, b)),
    "ssub.sat": lambda a, b: _saturated(a, _signed_difference(a, b)),
    "ptrmask": _masked_address,
    **dict.fromkeys(("expect", "canonicalize", "launder"), lambda x, *_: x),
    "fabs": _native("glsl.FAbs"),
    **{name: functools.partial(_whole, way=way) for name, way in _ROUNDINGS.items()},
    "sqrt": _native("glsl.Sqrt"),
    **dict.fromkeys(("minnum", "minimumnum"), _native("glsl.NMin")),
    **dict.fromkeys(("maxnum", "maximumnum"), _native("glsl.NMax")),
    "minimum": functools.partial(_extreme, is_greater=False),
    "maximum": functools.partial(_extreme, is_greater=True),
    "round": _round,
    "copysign": _copy_sign,
    "is.fpclass": _is_in_class,
}
"""By the start of the intrinsic's name. Each takes the operands, and gives the result."""
