"""Runs of a layer's operations whose backward passes are cheaper together than autograd makes them one by one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import linear

from rutile import ops
from rutile.ops import launches
from rutile.ops.arrays import merged
from rutile.ops.models import layers


def suits(module: Any) -> bool:
    """Says whether a module is being trained, and not by `torch.compile`, which cannot trace these backward passes."""
    return bool(module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling())


class Projections(torch.autograd.Function):  # type: ignore[misc]
    """Applies several linear layers to one input. Their products add to its gradient, with no pass of their own."""

    @staticmethod
    def forward(x: Any, *weights: Any) -> tuple[Any, ...]:
        return tuple(linear(x, weight) for weight in weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (x, *weights), (needs_x, *needs_weights) = ctx.saved_tensors, ctx.needs_input_grad
        rows, grad_x = [merged(grad, 1) for grad in grads], None
        if needs_x:
            grad_x = rows[0] @ weights[0]
            for grad, weight in zip(rows[1:], weights[1:], strict=True):
                grad_x.addmm_(grad, weight)
            grad_x = grad_x.view(x.shape)
        return grad_x, *(
            grad.T @ merged(x, 1) if needs else None for grad, needs in zip(rows, needs_weights, strict=True)
        )


class SwigluProjection(torch.autograd.Function):  # type: ignore[misc]
    """Applies a linear layer to a SwiGLU, which is computed again with its gradient instead of being saved."""

    @staticmethod
    def forward(gate: Any, up: Any, weight: Any) -> Any:
        return linear(ops.swiglu(gate, up), weight)

    setup_context = staticmethod(Projections.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (gate, up, weight), grad = ctx.saved_tensors, merged(grad, 1)
        out, grad_gate, grad_up = layers.swiglu_and_grad(grad @ weight, merged(gate, 1), merged(up, 1))
        return grad_gate.view(gate.shape), grad_up.view(up.shape), grad.T @ out if ctx.needs_input_grad[2] else None


class NormAndResidual(torch.autograd.Function):  # type: ignore[misc]
    """Gives the RMS norm of `x`, and `x` itself, so that one kernel sums the gradients that come through both."""

    @staticmethod
    def forward(x: Any, weight: Any, epsilon: float) -> tuple[Any, Any]:
        return ops.rms_norm(x, weight, epsilon), x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.epsilon = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Any, carried: Any) -> tuple[Any, ...]:
        x, weight = ctx.saved_tensors
        grad, rows, carried = (merged(each, 1) for each in (grad.to(x.dtype), x, carried))
        grad_x, grad_weight = launches.norm_gradients(grad, rows, weight, ctx.epsilon, False, carried)
        return grad_x.view(x.shape), grad_weight, None


def _swapped(x: Any) -> Any:
    """Copies a contiguous array with axes 1 and 2 exchanged. PyTorch does that faster in wider elements."""
    wide = torch.int64 if x.shape[-1] % 4 == 0 else x.dtype
    return x.view(wide).transpose(1, 2).contiguous().view(x.dtype)


class Attention(torch.autograd.Function):  # type: ignore[misc]
    """Gives attention as `[batch, tokens, heads, size]`, and saves only that form, as the next layer does."""

    @staticmethod
    def forward(q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        out, lse = ops.attention(q, k, v, mask=mask, return_lse=True, **options)
        return _swapped(out), lse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.options = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*tensors, *output)

    @staticmethod
    def backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
        q, k, v, mask, out, lse = ctx.saved_tensors
        arrays = grad.transpose(1, 2), q, k, v, out.transpose(1, 2), lse
        grad_q, grad_k, grad_v = ops.attention_backward(*arrays, mask=mask, **ctx.options)
        return grad_q, grad_k, _swapped(grad_v).transpose(1, 2), None, None
