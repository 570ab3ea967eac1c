"""Products of FP8 and int4 numbers that have scales, and the conversions to those formats."""

from __future__ import annotations

from typing import Any

from rutile.errors import LaunchError
from rutile.ops import cards, checks, tilings
from rutile.ops.arrays import FLOATS, element, empty, merged, reshaped
from rutile.ops.grids import tile_count
from rutile.ops.operation import Operation

_BLOCK = 128
"""How many FP8 numbers along an axis can share a scale."""
_GROUPS = (32, 64, 128, 256)
"""How many int4 numbers can share a scale."""


def _fp8_quantizer(height: int) -> Operation:
    def scales(x: Any) -> Any:
        return empty(x, (tile_count(x.shape[0], height), tile_count(x.shape[1], _BLOCK)), "float32")

    tiling = {"R": 32, "S": 32} if height == 1 else {"R": height, "S": 1}
    outputs = {"out": lambda x: empty(x, tuple(x.shape), "float8_e4m3fn"), "scales": scales}
    return Operation("quantize_fp8", outputs, lambda x: {"E": element(x), **tiling})


_QUANTIZE_FP8 = {(height, _BLOCK): _fp8_quantizer(height) for height in (1, _BLOCK)}


def quantize_fp8(x: Any, block: tuple[int, int] = (1, 128)) -> tuple[Any, Any]:
    """Converts a matrix to `float8_e4m3fn`. Gives that, and a `float32` scale for each block of one or 128 rows."""
    checks.operands("quantize_fp8", x)
    element(x)
    checks.require(len(x.shape) == 2, "quantize_fp8", "a matrix", x)
    if not isinstance(block, tuple | list) or tuple(block) not in _QUANTIZE_FP8:
        raise LaunchError(f"quantize_fp8 takes (1, 128) or (128, 128) as `block`, not {block!r}")
    numbers, scales = _QUANTIZE_FP8[block[0], block[1]](x)
    return numbers, scales


def _for_fp8(out: Any, a: Any, a_scales: Any, b: Any, b_scales: Any) -> dict[str, Any]:
    side = 128 if a.shape[0] > 64 else 64
    return {
        "E": element(out),
        "F": element(a, floats_only=False),
        "BM": side,
        "BN": side,
        "SA": side if a_scales.shape[0] == a.shape[0] else 1,
        "SB": side if b_scales.shape[0] == b.shape[0] else 1,
        "GROUPED": max(a_scales.shape[1], b_scales.shape[1]) > 1,
        **(cards.for_two_accumulators(a) if side == 128 else {}),
    }


_FP8_MATMUL = {
    dtype: Operation("fp8_matmul", {"out": lambda a, b, to=dtype: empty(a, (a.shape[0], b.shape[0]), to)}, _for_fp8)
    for dtype in FLOATS
}


def fp8_matmul(a: Any, a_scales: Any, b: Any, b_scales: Any, dtype: Any = "bfloat16") -> Any:
    """Computes `a @ b.T` as `dtype`, for FP8 matrices `a[m, k]` and `b[n, k]` that are multiplied by their scales.

    The scales are `float32` matrices. Along the rows there is one for each, for each 128, or for all. Along `k`
    there is one for each 128, or for all.
    """
    checks.operands("fp8_matmul", a, a_scales, b, b_scales)
    checks.alike("fp8_matmul", a, b, floats_only=False)
    if element(a, floats_only=False) not in ("f8e4m3fn", "f8e5m2"):
        raise LaunchError(f"fp8_matmul takes float8_e4m3fn or float8_e5m2, not {a.dtype}")
    fits = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[1]
    checks.require(fits, "fp8_matmul", "a[m, k] and b[n, k]", a, b)
    for numbers, scales in ((a, a_scales), (b, b_scales)):
        if element(scales) != "f32":
            raise LaunchError(f"fp8_matmul takes float32 scales, not {scales.dtype}")
        rows, depth = numbers.shape
        fits = (
            len(scales.shape) == 2
            and scales.shape[0] in (rows, tile_count(rows, _BLOCK), 1)
            and scales.shape[1] in (tile_count(depth, _BLOCK), 1)
        )
        needs = "scales of [rows or rows / 128 or 1, k / 128 or 1] for a matrix of [rows, k]"
        checks.require(fits, "fp8_matmul", needs, numbers, scales)
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        raise LaunchError(f"fp8_matmul takes {', '.join(FLOATS)} as `dtype`, not {dtype!r}")
    return _FP8_MATMUL[name](a, a_scales, b, b_scales)


_quantize_int4 = Operation(
    "quantize_int4",
    {
        "packed": lambda x: empty(x, (x.shape[0], x.shape[1] // 2), "uint8"),
        "scales": lambda x, _group: empty(x, (x.shape[1] // _group, x.shape[0])).swapaxes(0, 1),
    },
    lambda x, _group: {"E": element(x), "G": _group},
)


def quantize_int4(weight: Any, group: int = 128) -> tuple[Any, Any]:
    """Converts `weight[n, k]` to signed int4. Gives bytes of `[n, k / 2]`, and scales of `[n, k / group]` in its dtype.

    The first of each two numbers is in the low bits of their byte. The scales are stored column by column, which is
    how `int4_matmul` reads them fastest.
    """
    checks.operands("quantize_int4", weight)
    element(weight)
    if (group := checks.count("quantize_int4", "group", group)) not in _GROUPS:
        raise LaunchError(f"quantize_int4 takes one of {_GROUPS} as `group`, not {group}")
    fits = len(weight.shape) == 2 and weight.shape[1] % group == 0
    checks.require(fits, "quantize_int4", f"a matrix whose rows are whole groups of {group}", weight)
    packed, scales = _quantize_int4(weight, group)
    return packed, scales


def _for_int4(x: Any, scales: Any) -> dict[str, Any]:
    (rows, depth), (columns, groups) = x.shape, scales.shape
    height = 8 if rows <= 8 else 16 if rows <= 16 else 64
    multiprocessors = tilings.hopper_multiprocessors(x)
    width = 128 if 0 < 128 * multiprocessors <= columns and height < 64 else 64
    blocks = tile_count(rows, height) * tile_count(columns, width)
    most = min(2 * multiprocessors // max(blocks, 1), depth // 512, 8)
    parts = max(tilings.power_of_two(most + 1) // 2, 1)
    group = depth // groups if groups else _GROUPS[0]
    return {"E": element(x), "S": element(scales), "BM": height, "BN": width, "G": group, "SPLIT": parts}


_int4_matmul = Operation("int4_matmul", {"out": lambda x, packed: empty(x, (x.shape[0], packed.shape[0]))}, _for_int4)


def int4_matmul(x: Any, packed: Any, scales: Any) -> Any:
    """Computes `x @ weight.T` for `x[..., k]`, and a weight in the form that `quantize_int4` gives."""
    checks.operands("int4_matmul", x, packed, scales)
    element(x), element(scales)
    if element(packed, floats_only=False) != "u8":
        raise LaunchError(f"int4_matmul takes its weights packed in uint8, not {packed.dtype}")
    fits = (
        len(x.shape) > 0
        and len(packed.shape) == len(scales.shape) == 2
        and (x.shape[-1], scales.shape[0]) == (2 * packed.shape[1], packed.shape[0])
        and any(x.shape[-1] == group * scales.shape[1] for group in _GROUPS)
    )
    needs = f"x[..., k], packed[n, k / 2] and scales[n, k / group], with a group in {_GROUPS}"
    checks.require(fits, "int4_matmul", needs, x, packed, scales)
    return reshaped(_int4_matmul(merged(x, 1), packed, scales), *x.shape[:-1], packed.shape[0])
