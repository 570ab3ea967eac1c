"""Defines an operation for each kernel, with its gradients. Arrays are checked already, and have the kernel's axes."""

from __future__ import annotations

from typing import Any

from rutile.ops import cards, tilings, vulkan
from rutile.ops.arrays import FLOATS, element, empty
from rutile.ops.grids import on_grid
from rutile.ops.matmuls.choice import choose
from rutile.ops.matmuls.problems import Problem
from rutile.ops.operation import Operation


def _like_x(x: Any) -> Any:
    return empty(x, tuple(x.shape))


def _number(array: Any) -> str:
    return element(array, floats_only=False)


def _if_needed(array: Any, name: str, gradient: Any) -> dict[str, Any]:
    """Computes an input's gradient only if that input requires one."""
    return {f"grad_{name}": gradient()} if array.requires_grad else {}


add = Operation(
    "add",
    {"out": lambda a: _like_x(a)},
    lambda a: {"E": _number(a), "S": (1, 1024) if a.shape[1] >= 1024 else (16, 64)},
    lambda grad_out: {"grad_a": grad_out, "grad_b": grad_out},
)
transpose: Operation = Operation(
    "transpose",
    {"out": lambda x: empty(x, (x.shape[1], x.shape[0]))},
    lambda x: {"E": _number(x), "T": 64},
    lambda grad_out: {"grad_x": transpose(grad_out)},
)


matmul: Operation = Operation(
    "matmul",
    {"c": lambda a, b: empty(a, (*a.shape[:2], b.shape[2]))},
    lambda a, b, c: {"plan": vulkan.matmul_plan(a, b) or cards.matmul_plan(a, b) or choose(Problem.of(a, b, c))},
    lambda grad_c, a, b: (
        _if_needed(a, "a", lambda: matmul(grad_c, b.swapaxes(1, 2)))
        | _if_needed(b, "b", lambda: matmul(a.swapaxes(1, 2), grad_c))
    ),
    instantiate=lambda plan: plan,
)


def _long_rows(kernel: str, x: Any) -> dict[str, Any]:
    """Gives the tiling of long rows on Hopper or Vulkan, with a grid if a cluster shares each, or else nothing."""
    tiling = tilings.long_rows(kernel, x.shape[1], 4 if element(x) == "f32" else 2)
    if vulkan.holds(x):
        return vulkan.long_rows(kernel, x, tiling)
    if not tiling or not tilings.hopper_multiprocessors(x):
        return {}
    return {**tiling, "grid": x.shape[0]} if "PARTS" in tiling else tiling


softmax = Operation(
    "softmax",
    {"out": _like_x},
    lambda x: {"E": element(x), **(_long_rows("softmax", x) or tilings.softmax(x.shape))},
    lambda grad_out, out: {"grad_x": softmax_grad(grad_out, out)},
    instantiate=on_grid("softmax"),
)
softmax_grad: Operation = Operation(
    "softmax_grad",
    {"grad_x": lambda out: _like_x(out)},
    lambda out: {"E": element(out), **tilings.softmax(out.shape, matrices=2)},
)


def _for_labels(logits: Any, labels: Any) -> dict[str, Any]:
    return {"E": element(logits), "L": _number(labels), **tilings.classes(logits.shape[1])}


cross_entropy = Operation(
    "cross_entropy",
    {"loss": lambda logits: empty(logits, (logits.shape[0],), "float32")},
    _for_labels,
    lambda grad_loss, logits, labels: {"grad_logits": cross_entropy_grad(grad_loss, logits, labels)},
)
cross_entropy_grad: Operation = Operation(
    "cross_entropy_grad", {"grad_logits": lambda logits: _like_x(logits)}, _for_labels
)


def _norm(kernel: str, centred: bool) -> Operation:
    def backward(grad_out: Any, x: Any, weight: Any, epsilon: float) -> dict[str, Any]:
        gradients = norm_gradients(grad_out, x, weight, epsilon, centred)
        return dict(zip(("grad_x", "grad_weight", "grad_bias"), gradients, strict=False))

    def generics(x: Any, weight: Any) -> dict[str, Any]:
        return {
            "E": element(x),
            "W": element(weight),
            **(_long_rows(kernel, x) or tilings.forward_norm(kernel, x.shape[1])),
        }

    return Operation(kernel, {"out": _like_x}, generics, backward, instantiate=on_grid(kernel))


def _norm_grad_x(centred: bool) -> Operation:
    def generics(x: Any, weight: Any) -> dict[str, Any]:
        tiling = tilings.norm(x.shape[1], matrices=2)
        return {"E": element(x), "W": element(weight), "CENTRED": centred, **tiling}

    terms = dict.fromkeys(("centres", "scales", "offsets"), lambda x: empty(x, (x.shape[0],), "float32"))
    return Operation("norm_grad_x", {"grad_x": _like_x, **terms}, generics)


def _column_sums(dtype: str) -> Operation:
    return Operation(
        "column_sums",
        {"out": lambda x: empty(x, (x.shape[1],), dtype)},
        lambda out: {"E": element(out), "R": 64, "N": 32},
    )


rms_norm, layer_norm = _norm("rms_norm", False), _norm("layer_norm", True)
_NORM_GRAD_X = {centred: _norm_grad_x(centred) for centred in (False, True)}
_COLUMN_SUMS = {kind: _column_sums(dtype) for dtype, kind in FLOATS.items()}
_norm_shares = Operation(
    "norm_shares",
    dict.fromkeys(("for_weight", "for_bias"), lambda x: empty(x, (tilings.shares(*x.shape), x.shape[1]), "float32")),
    lambda x: {"E": element(x), **tilings.SHARES},
)
_rms_norm_grad = Operation(
    "rms_norm_grad",
    {"grad_x": _like_x, "for_weight": lambda x: empty(x, (tilings.FUSED_SHARES, x.shape[1]), "float32")},
    lambda x, weight: {"E": element(x), "W": element(weight), **tilings.rms_norm_grad(x.shape[1])},
)


def norm_gradients(
    grad: Any, x: Any, weight: Any, epsilon: float, centred: bool, carried: Any = None
) -> tuple[Any, ...]:
    """Computes the gradients of `x` and of the weight, and for a `centred` norm that of the bias too.

    `carried` is a gradient that reaches `x` by another way, and is added.
    """
    vector_count = 2 if centred else 1
    if x.shape[1] == 0:  # No block would run to give the terms of the rows.
        return _like_x(x), *(_like_x(weight) for _ in range(vector_count))
    if not centred and x.shape[0] >= 8 * tilings.FUSED_SHARES and 512 < x.shape[1] <= 8192 and x.shape[1] % 8 == 0:
        grad_x, share = _rms_norm_grad(grad, x, weight, carried, epsilon)
        return grad_x, _COLUMN_SUMS[element(weight)](share)
    grad_x, *terms = _NORM_GRAD_X[centred](grad, x, weight, carried, epsilon)
    shares = _norm_shares(grad, x, *terms)
    return grad_x, *(_COLUMN_SUMS[element(weight)](each) for each in shares[:vector_count])
