"""Computes a linear layer's cross entropy, and its gradients in the same pass, one chunk of rows after another.

The gradient of a chunk's logits takes their place, and is multiplied back at once. So training takes three products, as
it does when all the logits are held.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rutile.ops import launches, tilings
from rutile.ops.arrays import FLOATS, element, empty
from rutile.ops.fitting import launch_fitted
from rutile.ops.grids import tile_count
from rutile.ops.operation import Operation, instance

_MOST_LOGITS = 1 << 29

scaled = {
    kind: Operation(
        "scaled",
        {"out": lambda x, dtype=dtype: empty(x, tuple(x.shape), dtype)},
        lambda out, x: {"E": element(out), "X": element(x)},
    )
    for dtype, kind in FLOATS.items()
}
"""For each type of result, the operation that multiplies a matrix by a number on the device."""


def _chunk_height(rows: int, classes: int) -> int:
    """Takes about a quarter of the rows. Each chunk costs a pass over the weight's gradient, so fewer are faster."""
    return min(128 * max(min(tile_count(rows, 4 * 128), _MOST_LOGITS // classes // 128), 1), max(rows, 1))


def _multiply(out: Any, a: Any, b: Any) -> None:
    launches.matmul.launch({"c": out[None], "a": a[None], "b": b[None]})


def _add_product(total: Any, a: Any, b: Any, is_first: bool) -> None:
    def launch(generics: Mapping[str, Any]) -> None:
        if is_first:
            steps = tile_count(a.shape[1], generics["BK"])
            instance("matmul_parts", **generics)(total[None, None], a[None], b[None], steps)
        else:
            grid = tile_count(total.shape[1], generics["BN"]), tile_count(total.shape[0], generics["BM"])
            instance("add_product", **generics)[grid](total, a, b)

    tiling = tilings.matmul(element(a), 1, *total.shape, tilings.hopper_multiprocessors(total))
    launch_fitted("add_product", total, launch, {"E": element(a), **tiling})


def outputs(x: Any, weight: Any, reduction: str, wants_x: bool, wants_weight: bool) -> tuple[Any, Any, Any, Any]:
    """Allocates the results of `compute`. A gradient that is not wanted has no rows."""
    (rows, width), classes = x.shape, weight.shape[0]
    return (
        empty(x, (rows if reduction == "none" else 1,), "float32"),
        empty(x, (1,), "float32"),
        empty(x, (rows if wants_x else 0, width)),
        empty(x, (classes if wants_weight else 0, width), "float32"),
    )


def compute(
    x: Any, weight: Any, labels: Any, grad: Any, reduction: str, wants_x: bool, wants_weight: bool
) -> tuple[Any, Any, Any, Any]:
    """Gives the reduced loss, the share that each row has in it, and the gradients of `x` and `weight`.

    Those are of the sum of the rows' losses, each times its `grad` if that is given. They leave out the share, which
    could make them underflow in `float16`.
    """
    results = result, share, grad_x, grad_weight = outputs(x, weight, reduction, wants_x, wants_weight)
    rows, classes, label_type = x.shape[0], weight.shape[0], element(labels, floats_only=False)
    losses, total = (result, empty(share, (1,))) if reduction == "none" else (empty(share, (rows,)), result)
    height = _chunk_height(rows, classes)
    workspace = empty(x, (height, 8 * tile_count(classes, 8)))
    cross_entropy = instance("cross_entropy_in_place", E=element(x), L=label_type, N=4096)
    for start in range(0, max(rows, 1), height):
        chunk = slice(start, start + height)
        logits = workspace[: min(height, rows - start), :classes]
        _multiply(logits, x[chunk], weight.swapaxes(0, 1))
        own_grad = None if grad is None else grad[chunk]
        cross_entropy(logits, losses[chunk], labels[chunk], own_grad, classes, wants_x or wants_weight)
        if wants_x:
            _multiply(grad_x[chunk], logits, weight)
        if wants_weight:
            _add_product(grad_weight, logits.swapaxes(0, 1), x[chunk], start == 0)
    instance("total_loss", L=label_type)(total, share, losses, labels, reduction == "mean")
    return results
