"""A linear layer and cross entropy as one operation, which holds only a few rows of logits at a time."""

from __future__ import annotations

import math
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks, precision
from rutile.ops.arrays import merged, reshaped
from rutile.ops.models import loss_chunks
from rutile.ops.operation import _are_all_pytorch, needs_operator


def linear_cross_entropy(x: Any, weight: Any, labels: Any, reduction: str = "mean") -> Any:
    """Computes `cross_entropy(x @ weight.T, labels)` for `x[..., width]` and `weight[classes, width]`, as `float32`.

    `reduction` is "mean", over the labels that are not negative, "sum", or "none" for the loss of each row.
    """
    name = "linear_cross_entropy"
    checks.operands(name, x, weight, labels)
    x, weight = precision.narrowed(x, weight)
    checks.alike(name, x, weight)
    checks.integer_labels(name, labels)
    fits = len(weight.shape) == 2 and weight.shape[0] > 0 and tuple(x.shape) == (*labels.shape, weight.shape[1])
    checks.require(fits, name, "x[..., width], weight[classes, width] and labels[...]", x, weight, labels)
    if reduction not in ("mean", "sum", "none"):
        raise LaunchError(f'{name} takes "mean", "sum" or "none" as `reduction`, not {reduction!r}')
    inputs = merged(x, 1), weight, reshaped(labels, math.prod(labels.shape))
    if needs_operator(*inputs) and _are_all_pytorch(inputs):
        from rutile.ops.models import loss_operator

        loss = loss_operator.call(*inputs, reduction)
    else:
        loss = loss_chunks.compute(*inputs, None, reduction, False, False)[0]
    return reshaped(loss, *(labels.shape if reduction == "none" else ()))
