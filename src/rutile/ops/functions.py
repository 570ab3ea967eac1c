"""The operations, which check their arrays and give them the axes of a kernel."""

from __future__ import annotations

import math
from typing import Any

from rutile.ops import checks, launches, precision
from rutile.ops.arrays import as_batch, element, is_contiguous, merged, reshaped
from rutile.runtime.pickled_names import moved_to


def add(a: Any, b: Any) -> Any:
    """Adds arrays of one shape and dtype. PyTorch's floats may differ in dtype, and are promoted."""
    checks.operands("add", a, b)
    a, b = precision.promoted(a, b)
    checks.alike("add", a, b, floats_only=False)
    checks.require(a.shape == b.shape, "add", "arrays of one shape", a, b)
    is_flat = is_contiguous(a) and is_contiguous(b)
    a_rows, b_rows = (reshaped(x, 1, math.prod(x.shape)) if is_flat else merged(x, 1) for x in (a, b))
    return reshaped(launches.add(a_rows, b_rows), *a.shape)


def transpose(x: Any) -> Any:
    """Gives a contiguous copy of a matrix's transpose."""
    checks.operands("transpose", x)
    element(x, floats_only=False)
    checks.require(len(x.shape) == 2, "transpose", "a matrix", x)
    return launches.transpose(x)


def softmax(x: Any) -> Any:
    """Computes the softmax along the last axis."""
    checks.operands("softmax", x)
    (x,) = precision.widened("softmax", x)
    checks.rows("softmax", x)
    return reshaped(launches.softmax(merged(x, 1)), *x.shape)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """Computes `x / sqrt(mean(x²) + eps) * weight`, along the last axis."""
    checks.operands("rms_norm", x, weight)
    x, weight = precision.widened("rms_norm", x, weight)
    checks.rows("rms_norm", x, weight)
    eps = checks.number("rms_norm", "eps", eps)
    return reshaped(launches.rms_norm(merged(x, 1), weight, eps), *x.shape)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """Computes `(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    checks.operands("layer_norm", x, weight, bias)
    x, weight, bias = precision.widened("layer_norm", x, weight, bias)
    checks.rows("layer_norm", x, weight, bias)
    eps = checks.number("layer_norm", "eps", eps)
    return reshaped(launches.layer_norm(merged(x, 1), weight, bias, eps), *x.shape)


def cross_entropy(logits: Any, labels: Any) -> Any:
    """Gives each row's loss as `float32`. A row with a negative label has none; a label that is too large panics."""
    checks.operands("cross_entropy", logits, labels)
    checks.labelled("cross_entropy", logits, labels)
    return reshaped(launches.cross_entropy(merged(logits, 1), reshaped(labels, math.prod(labels.shape))), *labels.shape)


def matmul(a: Any, b: Any) -> Any:
    """Computes `a @ b`, summed in `float32`. Either both have the same leading axes, or `b` is one matrix."""
    checks.operands("matmul", a, b)
    a, b = precision.narrowed(a, b)
    checks.factors("matmul", a, b)
    return reshaped(launches.matmul(as_batch(a, b), merged(b, 2)), *a.shape[:-1], b.shape[-1])


__getattr__ = moved_to("rutile.ops", ("attention", "rotary"))
