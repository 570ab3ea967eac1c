"""Importing this registers `linear_cross_entropy` with PyTorch, as one operator for all its launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rutile.frameworks import torch_autograd
from rutile.ops import pytorch
from rutile.ops.arrays import element
from rutile.ops.models import loss_chunks

_operator = torch.library.custom_op(
    f"rutile::linear_cross_entropy_{pytorch._VERSION[:10]}",
    loss_chunks.compute,
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor labels, Tensor? grad, str reduction, bool wants_x, bool wants_weight) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.computed = inputs[5:]


def _backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
    x, weight, labels, share, *gradients = ctx.saved_tensors
    needed = ctx.needs_input_grad[:2]
    if grad is None:
        return (None,) * 7
    if all(is_computed or not is_needed for is_computed, is_needed in zip(ctx.computed, needed, strict=True)):
        factor = share * grad
    else:
        _, factor, *gradients = _operator(x, weight, labels, (share * grad).expand(len(x)), "none", *needed)
    scaled = loss_chunks.scaled[element(x)]
    wanted = zip(gradients, needed, strict=True)
    return *(scaled(gradient, factor) if is_needed else None for gradient, is_needed in wanted), *(None,) * 5


_operator.register_fake(lambda x, weight, labels, grad, *rest: loss_chunks.outputs(x, weight, *rest))
_operator.register_autograd(_backward, setup_context=_save)
torch_autograd.guard(_operator, "linear_cross_entropy")


def call(x: Any, weight: Any, labels: Any, reduction: str) -> Any:
    """Gives the loss. If all its rows will get the same gradient, those of the inputs are computed along with it."""
    is_early = reduction != "none" and torch.is_grad_enabled()
    wanted = is_early and x.requires_grad, is_early and weight.requires_grad
    return _operator(x, weight, labels, None, reduction, *wanted)[0]
