"""The backward passes, for arrays that autograd does not follow. `grad` is the gradient of the operation's result."""

from __future__ import annotations

import math
from typing import Any

from rutile.ops import checks, launches
from rutile.ops.arrays import as_batch, element, merged, reshaped
from rutile.runtime.pickled_names import moved_to


def softmax_backward(grad: Any, out: Any) -> Any:
    """Computes the gradient of `x`, where `out` is `softmax(x)`."""
    checks.operands("softmax_backward", grad, out)
    checks.rows("softmax_backward", out)
    checks.shaped("softmax_backward", "grad", grad, out.shape, element(out))
    return reshaped(launches.softmax_grad(merged(grad, 1), merged(out, 1)), *out.shape)


def _norm_backward(name: str, grad: Any, x: Any, weight: Any, eps: float, centred: bool) -> tuple[Any, ...]:
    checks.operands(name, grad, x, weight)
    checks.rows(name, x, weight)
    eps = checks.number(name, "eps", eps)
    checks.shaped(name, "grad", grad, x.shape, element(x))
    grad_x, *others = launches.norm_gradients(merged(grad, 1), merged(x, 1), weight, eps, centred)
    return reshaped(grad_x, *x.shape), *others


def rms_norm_backward(grad: Any, x: Any, weight: Any, eps: float = 1e-6) -> tuple[Any, ...]:
    """Computes the gradients of `x` and `weight`."""
    return _norm_backward("rms_norm_backward", grad, x, weight, eps, centred=False)


def layer_norm_backward(grad: Any, x: Any, weight: Any, eps: float = 1e-5) -> tuple[Any, ...]:
    """Computes the gradients of `x`, `weight` and the bias."""
    return _norm_backward("layer_norm_backward", grad, x, weight, eps, centred=True)


def cross_entropy_backward(grad: Any, logits: Any, labels: Any) -> Any:
    """Computes the gradient of `logits`."""
    checks.operands("cross_entropy_backward", grad, logits, labels)
    checks.labelled("cross_entropy_backward", logits, labels)
    checks.shaped("cross_entropy_backward", "grad", grad, labels.shape, "f32")
    grad, labels = (reshaped(x, math.prod(x.shape)) for x in (grad, labels))
    return reshaped(launches.cross_entropy_grad(grad, merged(logits, 1), labels), *logits.shape)


def matmul_backward(grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Computes the gradients of `a` and `b`."""
    checks.operands("matmul_backward", grad, a, b)
    checks.factors("matmul_backward", a, b)
    checks.shaped("matmul_backward", "grad", grad, (*a.shape[:-1], b.shape[-1]), element(a))
    grad, left, right = as_batch(grad, b), as_batch(a, b).swapaxes(1, 2), merged(b, 2).swapaxes(1, 2)
    return reshaped(launches.matmul(grad, right), *a.shape), reshaped(launches.matmul(left, grad), *b.shape)


__getattr__ = moved_to("rutile.ops", ("attention_backward",))
