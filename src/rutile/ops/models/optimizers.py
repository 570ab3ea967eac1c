"""Optimisers that update a list of tensors in place, in few launches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks
from rutile.ops.arrays import element, is_contiguous
from rutile.ops.operation import instance
from rutile.runtime.arguments import arrays, torch_modes


def adamw(
    parameters: Sequence[Any],
    grads: Sequence[Any],
    means: Sequence[Any],
    variances: Sequence[Any],
    step: int,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """Takes step number `step` of AdamW, counting from 1. It changes `parameters`, `means` and `variances`.

    The last two start as zeros, and may have a wider dtype than the parameters. A gradient of None skips its parameter.
    """
    lists = parameters, means, variances, grads
    if not all(isinstance(each, list | tuple) and len(each) == len(parameters) for each in lists):
        raise LaunchError("adamw takes parameters, grads, means and variances as four lists of one length")
    step = checks.count("adamw", "step", step)
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise LaunchError(f"adamw takes two numbers as `betas`, not {betas!r}")
    first, second = (checks.number("adamw", "betas", beta) for beta in betas)
    lr, eps = checks.number("adamw", "lr", lr), checks.number("adamw", "eps", eps)
    weight_decay = checks.number("adamw", "weight_decay", weight_decay)
    if min(first, second, lr, eps, weight_decay) < 0 or max(first, second) >= 1:
        raise LaunchError("adamw needs 0 <= beta < 1 for both `betas`, and no negative `lr`, `eps` or `weight_decay`")

    groups: dict[tuple[str, str, str, bool], list[tuple[Any, ...]]] = {}
    for item in zip(*lists, strict=True):
        parameter, mean, variance, grad = item
        if grad is not None:
            checks.operands("adamw", *item)
            checks.alike("adamw", mean, variance)
            fits = parameter.shape == mean.shape == variance.shape == grad.shape
            checks.require(fits, "adamw", "a parameter, its moments and its gradient to have one shape", *item)
            for part in _flat_parts(item):
                # Strided parts get a launch of their own, so that the others keep their wide accesses.
                key = element(parameter), element(grad), element(mean), all(map(is_contiguous, part))
                groups.setdefault(key, []).append(part)
    rate, correction = lr / (1 - first**step), 1 / math.sqrt(1 - second**step)
    for (parameter, grad, moment, _), items in groups.items():
        kernel = torch_modes.untraced(instance)("adamw", P=parameter, G=grad, M=moment)
        kernel(*zip(*items, strict=True), (1 - first, 1 - second), 1 - lr * weight_decay, rate, correction, eps)


def _flat_parts(item: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Cuts arrays of one shape into parts that a list can hold: contiguous arrays, and vectors with any stride."""
    if len(item[0].shape) < 2 or all(map(is_contiguous, item)):
        yield item
        return
    strides = list(torch_modes.untraced(arrays.read)(item[0]).strides)
    for axis in range(len(strides)):  # In the order of its memory, a parameter with channels last is contiguous.
        widest = max(range(axis, len(strides)), key=strides.__getitem__)
        strides[axis], strides[widest] = strides[widest], strides[axis]
        item = tuple(each.swapaxes(axis, widest) for each in item)
    if all(map(is_contiguous, item)):
        yield item
        return
    for index in range(item[0].shape[0]):
        yield from _flat_parts(tuple(each[index] for each in item))
