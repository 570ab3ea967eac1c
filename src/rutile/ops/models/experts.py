"""A mixture of experts: routing, and the products with the chosen experts' weights. `experts.rs` explains the slots."""

from __future__ import annotations

import math
import sys
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks, precision, tilings
from rutile.ops.arrays import element, empty, merged, reshaped
from rutile.ops.grids import on_grid, tile_count
from rutile.ops.operation import Operation

_MOST_EXPERTS = 2048


def _for_logits(logits: Any) -> dict[str, Any]:
    width = tilings.power_of_two(logits.shape[1], 8)
    return {"E": element(logits), "R": max(512 // width, 1), "N": width}


_route_grad = Operation("route_grad", {"grad_logits": lambda logits: empty(logits, tuple(logits.shape))}, _for_logits)
_route = Operation(
    "route",
    {
        "weights": lambda logits, k: empty(logits, (logits.shape[0], k), "float32"),
        "experts": lambda logits, k: empty(logits, (logits.shape[0], k), "int32"),
    },
    lambda logits, k: {**_for_logits(logits), "K": tilings.power_of_two(k)},
    lambda grad_weights, logits, experts, normalize: {
        "grad_logits": _route_grad(grad_weights, logits, experts, normalize)
    },
)


def route(logits: Any, k: int, normalize: bool = True) -> tuple[Any, Any]:
    """Chooses `k` experts for each row of `logits[..., experts]`, the best first. Gives their weights and indices.

    The weights are a softmax in `float32`: over the chosen experts if `normalize`, and otherwise over all.
    """
    checks.operands("route", logits)
    element(logits)
    k, normalize = checks.count("route", "k", k), checks.flag("route", "normalize", normalize)
    fits = len(logits.shape) > 0 and k <= logits.shape[-1] <= _MOST_EXPERTS
    checks.require(fits, "route", f"from k = {k} to {_MOST_EXPERTS} experts", logits)
    weights, experts = _route(merged(logits, 1), k, normalize)
    return reshaped(weights, *logits.shape[:-1], k), reshaped(experts, *logits.shape[:-1], k)


def _most_tiles(experts: Any, counts: Any, height: int) -> Any:
    """Bounds the tiles of the list of slots without reading the counts, which would wait for the device."""
    return 1 + experts.shape[0] // height + min(counts.shape[0], experts.shape[0])


_count_slots = Operation(
    "count_slots",
    {"counts": lambda experts, count: empty(experts, (count,), "int32")},
    lambda experts: {"I": element(experts, floats_only=False)},
)
_list_slots = Operation(
    "list_slots",
    {
        "slots": lambda experts, counts, height: empty(counts, (height * _most_tiles(experts, counts, height),)),
        "owners": lambda experts, counts, height: empty(counts, (_most_tiles(experts, counts, height),)),
    },
    lambda experts, counts: {"I": element(experts, floats_only=False), "grid": counts.shape[0] + 1},
    instantiate=on_grid("list_slots"),
)


def _tile_height(x: Any, slots: int, count: int) -> int:
    """Chooses how many slots a tile has: about as many as an expert gets."""
    return 16 if slots <= 16 * count else 64 if slots <= 96 * count or element(x) == "f32" else 128


def _for_product(x: Any, weights: Any, slots: Any, owners: Any) -> dict[str, Any]:
    kind, height = element(x), slots.shape[0] // owners.shape[0]
    if kind == "f32":
        width, depth = 64, 16
    else:
        width, depth = (64, 128) if height == 16 else (256 if tilings.hopper_multiprocessors(x) else 128, 64)
    grid = tile_count(weights.shape[2], width), owners.shape[0]
    return {"E": kind, "BM": height, "BN": width, "BK": depth, "grid": grid}


def _for_weights_grad(a: Any, height: int) -> dict[str, Any]:
    if element(a) == "f32":
        return {"E": "f32", "BM": 64, "BN": 64, "BK": 16}
    return {"E": element(a), "BM": 128, "BN": 256 if tilings.hopper_multiprocessors(a) else 128, "BK": min(height, 64)}


_weights_grad = Operation(
    "expert_weights_grad",
    {"out": lambda a, b, starts: empty(a, (starts.shape[0] - 1, a.shape[1], b.shape[1]))},
    _for_weights_grad,
)


def _product_backward(grad_out: Any, x: Any, weights: Any, slots: Any, owners: Any, sharing: int) -> dict[str, Any]:
    torch, gradients = sys.modules["torch"], {}
    if x.requires_grad:
        by_slot = _product(grad_out, weights.swapaxes(1, 2), slots, owners, 1)
        gradients["grad_x"] = by_slot if sharing == 1 else by_slot.unflatten(0, (x.shape[0], sharing)).sum(1)
    if weights.requires_grad:
        experts = torch.arange(weights.shape[0] + 1, dtype=owners.dtype, device=owners.device)
        lists = slots, torch.searchsorted(owners, experts, out_int32=True), slots.shape[0] // owners.shape[0]
        if weights.stride(1) < weights.stride(2):  # Autograd copies a gradient that is not laid out as its weights are.
            gradients["grad_weights"] = _weights_grad(grad_out, x, *lists, 1, sharing).swapaxes(1, 2)
        else:
            gradients["grad_weights"] = _weights_grad(x, grad_out, *lists, sharing, 1)
    return gradients


_product: Operation = Operation(
    "expert_matmul",
    {"out": lambda x, weights, sharing: empty(x, (x.shape[0] * sharing, weights.shape[2]))},
    _for_product,
    _product_backward,
    instantiate=on_grid("expert_matmul"),
)


def expert_matmul(x: Any, weights: Any, experts: Any) -> Any:
    """Multiplies each token by the matrices in `weights[count, depth, width]` that `experts[..., k]` names for it.

    `x` is `[..., depth]`, or `[..., k, depth]` to give each of a token's experts its own input. The result is
    `[..., k, width]`. An expert that does not exist panics.
    """
    checks.operands("expert_matmul", x, weights, experts)
    x, weights = precision.narrowed(x, weights)
    checks.alike("expert_matmul", x, weights)
    checks.indices("expert_matmul", "experts", experts)
    shape = tuple(experts.shape)
    is_shared = len(x.shape) == len(shape)
    fits = (
        len(weights.shape) == 3
        and len(shape) > 0
        and tuple(x.shape) == (*(shape[:-1] if is_shared else shape), weights.shape[1])
    )
    needs = "x[..., depth] or x[..., k, depth], weights[count, depth, width] and experts[..., k]"
    checks.require(fits, "expert_matmul", needs, x, weights, experts)
    if not 0 < (count := weights.shape[0]) <= _MOST_EXPERTS:
        raise LaunchError(f"expert_matmul takes from 1 to {_MOST_EXPERTS} experts, not {count}")
    experts = reshaped(experts, math.prod(shape))
    slots, owners = _list_slots(experts, _count_slots(experts, count), _tile_height(x, experts.shape[0], count))
    out = _product(merged(x, 1), weights, slots, owners, shape[-1] if is_shared else 1)
    return reshaped(out, *shape, weights.shape[2])
