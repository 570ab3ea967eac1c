"""The parts of a transformer's layer between its products: rotary, a norm with its residual, SwiGLU and embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks, launches, precision, tilings
from rutile.ops.arrays import element, empty, merged, reshaped
from rutile.ops.grids import on_grid, tile_count
from rutile.ops.operation import Operation


def _for_rotary(x: Any, cos: Any, positions: Any) -> dict[str, Any]:
    half = tilings.power_of_two(x.shape[4], 8)
    index = "i64" if positions is None else element(positions, floats_only=False)
    size = 256 if x.shape[2] * half <= 256 else 1024
    tiling = {"R": max(size // half, 1), "HALF": half, "warps": max(size, half) // 512 or 1}
    return {"E": element(x), "T": element(cos), "I": index, **tiling}


def _rotary_backward(
    grad_out: Any, cos: Any, sin: Any, positions: Any, step_a: int, step_b: int, step_c: int, direction: float
) -> dict[str, Any]:
    return {"grad_x": _rotary(grad_out, cos, sin, positions, step_a, step_b, step_c, -direction)}


_rotary: Operation = Operation("rotary", {"out": lambda x: empty(x, tuple(x.shape))}, _for_rotary, _rotary_backward)


def _three_axes(shape: Sequence[int], table: Sequence[int]) -> list[tuple[int, int]]:
    """Regroups a shape as three axes: each an extent, and a step in a flattened table that is broadcast to it."""
    axes: list[tuple[int, int]] = []
    step = 1
    for extent, own in zip(shape[::-1], [*table[::-1], *[1] * (len(shape) - len(table))], strict=True):
        if extent != 1:
            axes.append((extent, 0 if own == 1 else step))
        step *= own
    for axis in range(len(axes) - 1, 0, -1):
        (inner, inner_step), (outer, outer_step) = axes[axis - 1 : axis + 1]
        if len(axes) > 3 and outer_step == inner * inner_step:
            axes[axis - 1 : axis + 1] = [(outer * inner, inner_step)]
    if len(axes) > 3:
        raise LaunchError(f"rotary broadcasts along at most two runs of axes, so not from {table} to {shape}")
    return [(1, 0)] * (3 - len(axes)) + axes[::-1]


def rotary(x: Any, cos: Any, sin: Any, positions: Any = None) -> Any:
    """Applies the rotary embedding to `x[..., size]`, in which element `d` is paired with element `d + size / 2`.

    `cos` and `sin` have the shape `[..., size / 2]`, and are broadcast against `x`. With `positions` they are tables of
    `[most_positions, size / 2]` instead, and the positions are broadcast against the leading axes of `x`.
    """
    arrays = (x, cos, sin) if positions is None else (x, cos, sin, positions)
    checks.operands("rotary", *arrays)
    element(x)
    checks.alike("rotary", cos, sin)
    shape, tables = tuple(x.shape), tuple(cos.shape)
    places = tables[:-1] if positions is None else tuple(positions.shape)
    fits = (
        len(shape) > len(places)
        and len(tables) > 0
        and tables == tuple(sin.shape)
        and shape[-1] == 2 * tables[-1]
        and all(own == 1 or own == extent for own, extent in zip(places[::-1], shape[-2::-1], strict=False))
    )
    if positions is None:
        checks.require(fits, "rotary", "x[..., size], and tables of [..., size / 2] that broadcast to it", *arrays)
    else:
        needs = "x[..., size], tables of [positions, size / 2], and positions that broadcast to x[...]"
        checks.require(fits and len(tables) == 2, "rotary", needs, *arrays)
        checks.indices("rotary", "positions", positions)
        positions = reshaped(positions, math.prod(places))
    (a, step_a), (b, step_b), (c, step_c) = _three_axes(shape[:-1], places)
    halves = reshaped(x, a, b, c, 2, tables[-1])
    return reshaped(_rotary(halves, merged(cos, 1), merged(sin, 1), positions, step_a, step_b, step_c, 1.0), *shape)


def _add_rms_norm_backward(grad_out: Any, grad_sum: Any, sum: Any, weight: Any, epsilon: float) -> dict[str, Any]:
    grad, grad_weight = launches.norm_gradients(grad_out, sum, weight, epsilon, False, carried=grad_sum)
    return {"grad_x": grad, "grad_residual": grad, "grad_weight": grad_weight}


_add_rms_norm = Operation(
    "add_rms_norm",
    dict.fromkeys(("out", "sum"), lambda x: empty(x, tuple(x.shape))),
    lambda x, weight: {"E": element(x), "W": element(weight), **tilings.norm(x.shape[1], matrices=2)},
    _add_rms_norm_backward,
)


def add_rms_norm(x: Any, residual: Any, weight: Any, eps: float = 1e-6) -> tuple[Any, Any]:
    """Gives `rms_norm(x + residual, weight, eps)` and `x + residual`, in one pass."""
    checks.operands("add_rms_norm", x, residual, weight)
    x, residual = precision.promoted(x, residual)
    checks.alike("add_rms_norm", x, residual)
    checks.require(x.shape == residual.shape, "add_rms_norm", "`x` and `residual` of one shape", x, residual)
    checks.rows("add_rms_norm", x, weight)
    out, total = _add_rms_norm(merged(x, 1), merged(residual, 1), weight, checks.number("add_rms_norm", "eps", eps))
    return reshaped(out, *x.shape), reshaped(total, *x.shape)


def _for_swiglu(gate: Any) -> dict[str, Any]:
    return {"E": element(gate), "S": (1, 1024) if gate.shape[1] >= 1024 else (4, 256)}


def _like_gate(gate: Any) -> Any:
    return empty(gate, tuple(gate.shape))


_swiglu_grad = Operation("swiglu_grad", dict.fromkeys(("grad_gate", "grad_up"), _like_gate), _for_swiglu)
swiglu_and_grad = Operation("swiglu_and_grad", dict.fromkeys(("out", "grad_gate", "grad_up"), _like_gate), _for_swiglu)
_swiglu = Operation(
    "swiglu",
    {"out": _like_gate},
    _for_swiglu,
    lambda grad_out, gate, up: dict(zip(("grad_gate", "grad_up"), _swiglu_grad(grad_out, gate, up), strict=True)),
)


def swiglu(gate: Any, up: Any) -> Any:
    """Computes `silu(gate) * up`."""
    checks.operands("swiglu", gate, up)
    gate, up = precision.promoted(gate, up)
    checks.alike("swiglu", gate, up)
    checks.require(len(gate.shape) > 0 and gate.shape == up.shape, "swiglu", "rows of one shape", gate, up)
    return reshaped(_swiglu(merged(gate, 1), merged(up, 1)), *gate.shape)


_embedding_grad = Operation(
    "embedding_grad",
    {"grad_table": lambda grad, _words: grad.new_zeros(_words, grad.shape[1])},
    lambda grad: {"E": element(grad), "R": 8, "N": 256, "grid": (len(grad), tile_count(grad.shape[1], 256))},
    instantiate=on_grid("embedding_grad"),
)
_embedding = Operation(
    "embedding",
    {"out": lambda table, ids: empty(table, (ids.shape[0], table.shape[1]))},
    lambda table, ids: {"E": element(table), "I": element(ids, floats_only=False), "R": 4, "N": 256},
    lambda grad_out, table, ids: {"grad_table": _embedding_grad(grad_out, *ids.long().sort(stable=True), len(table))},
)


def embedding(table: Any, ids: Any) -> Any:
    """Gives the rows of `table[words, width]` that `ids` name. An id that is outside the table panics."""
    checks.operands("embedding", table, ids)
    element(table)
    checks.indices("embedding", "ids", ids)
    checks.require(len(table.shape) == 2, "embedding", "a table of [words, width]", table)
    return reshaped(_embedding(table, reshaped(ids, math.prod(ids.shape))), *ids.shape, table.shape[1])
