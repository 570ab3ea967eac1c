"""Checks the arguments of the operations, forward and backward."""

from __future__ import annotations

import decimal
import numbers
import sys
from typing import Any

import numpy as np

from rutile.errors import LaunchError
from rutile.ops.arrays import element, library_of
from rutile.runtime.arguments import torch_modes

_LARGEST_F32 = float(np.finfo(np.float32).max)


def operands(operation: str, *given: Any) -> None:
    """Requires dense arrays with nothing masked, and no lost gradient. Every other check comes after this."""
    torch, tensor_count = sys.modules.get("torch"), 0
    for array in given:
        if torch is not None and isinstance(array, torch.Tensor):
            tensor_count += 1
            if array.is_nested or array.layout != torch.strided:
                raise LaunchError(f"{operation} takes dense tensors, not sparse or nested ones")
        elif library_of(array) is np and type(array) is not np.ndarray and np.ma.is_masked(array):
            raise LaunchError(f"{operation} would ignore the mask of an array: pass its `.data` or `.filled()`")
    if 0 < tensor_count < len(given) and any(_needs_gradient(array) for array in given):
        kinds = ", ".join(f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}" for array in given)
        raise LaunchError(
            f"{operation} cannot mix a tensor that requires grad with other libraries' arrays, but got {kinds}: "
            "make them all tensors, or detach it"
        )


def _needs_gradient(array: Any) -> bool:
    return bool(getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


def _is_followed(tensor: Any) -> bool:
    """Says whether autograd, a tracer or a transform depends on seeing what is done with a tensor."""
    torch = sys.modules["torch"]
    if _needs_gradient(tensor):
        return True
    if torch.compiler.is_dynamo_compiling():  # It follows a tensor that is read as a number.
        return False
    return torch.jit.is_tracing() or torch_modes.has_tangent(tensor) or not torch_modes.has_memory(tensor)


def _has_one_element(value: Any) -> bool:
    return hasattr(value, "item") and hasattr(value, "shape") and all(extent == 1 for extent in value.shape)


def number(operation: str, name: str, value: Any) -> Any:
    """Gives an argument as a Python number, or as the symbol for one that PyTorch is tracing."""
    if type(value) is float and _is_finite_f32(value):
        return value
    if (torch := sys.modules.get("torch")) is not None:
        if isinstance(value, torch.SymFloat | torch.SymInt):
            return value
        # Under `torch.compile`, a NumPy scalar is an array that only `float` can read.
        if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
            return float(value)
        if isinstance(value, torch.Tensor) and _is_followed(value):
            raise LaunchError(f"{operation} takes a number as `{name}`, so PyTorch would lose track of this tensor")
    if not isinstance(value, float | int) and _has_one_element(value):
        value = value if np.ma.is_masked(value) else value.item()
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real | decimal.Decimal):
        raise LaunchError(f"{operation} takes a number as `{name}`, not a {type(value).__name__}")
    if not _is_finite_f32(value):
        raise LaunchError(f"{operation} needs `{name}` to be finite as a float32, but it is {value}")
    return float(value)


def _is_finite_f32(value: Any) -> bool:
    return bool(abs(value) <= _LARGEST_F32)


def flag(operation: str, name: str, value: Any) -> bool:
    """Gives an argument as a `bool`, and refuses what would be true only by accident, such as a string or a mask."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, float | int | None) and not _has_one_element(value):
        raise LaunchError(f"{operation} takes True or False as `{name}`, not {value!r}")
    return bool(value)


def count(operation: str, name: str, value: Any) -> Any:
    """Gives an argument as a positive integer, or as the symbol for one that PyTorch is tracing."""
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise LaunchError(f"{operation} takes a positive integer as `{name}`, not {value!r}")
    return int(value)


def indices(operation: str, name: str, array: Any) -> None:
    """Requires an array of `int32` or `int64`."""
    if element(array, floats_only=False) not in ("i32", "i64"):
        raise LaunchError(f"{operation} takes int32 or int64 as `{name}`, not {array.dtype}")


def require(condition: bool, operation: str, needs: str, *arrays: Any) -> None:
    """Raises an error with what the operation `needs` and the arrays' shapes, unless the condition holds."""
    if not condition:
        raise LaunchError(
            f"{operation} needs {needs}, but got the shapes {', '.join(str(tuple(a.shape)) for a in arrays)}"
        )


def alike(operation: str, first: Any, *others: Any, floats_only: bool = True) -> None:
    """Requires arrays of one dtype."""
    kind = element(first, floats_only)
    for other in others:
        if other.dtype is not first.dtype and element(other, floats_only) != kind:
            dtypes = ", ".join(str(array.dtype) for array in (first, *others))
            raise LaunchError(f"{operation} needs arrays of one dtype, but got {dtypes}")


def shaped(operation: str, name: str, array: Any, shape: Any, kind: str) -> None:
    """Requires a result of the forward pass, or its gradient, to have a given shape and element type."""
    if (element(array), tuple(array.shape)) != (kind, tuple(shape)):
        raise LaunchError(
            f"{operation} needs `{name}` to be {kind} of shape {tuple(shape)}, "
            f"but it is {element(array)} of shape {tuple(array.shape)}"
        )


def rows(operation: str, x: Any, *vectors: Any) -> None:
    """Requires rows, and vectors of their length. The vectors have one dtype, which need not be that of the rows."""
    element(x)
    if vectors:
        alike(operation, *vectors)
    fits = len(x.shape) > 0 and all(tuple(vector.shape) == (x.shape[-1],) for vector in vectors)
    require(fits, operation, "rows, and vectors of their length", x, *vectors)


def integer_labels(operation: str, labels: Any) -> None:
    if element(labels, floats_only=False)[0] not in "iu":
        raise LaunchError(f"{operation} takes integer labels, not {labels.dtype}")


def labelled(operation: str, logits: Any, labels: Any) -> None:
    """Requires one integer label for each row of logits."""
    element(logits)
    integer_labels(operation, labels)
    fits = len(logits.shape) > 0 and logits.shape[-1] > 0 and tuple(logits.shape[:-1]) == tuple(labels.shape)
    require(fits, operation, "at least one class, and one label for each row", logits, labels)


def factors(operation: str, a: Any, b: Any) -> None:
    """Requires operands that `matmul` can multiply."""
    alike(operation, a, b)
    fits = (
        min(len(a.shape), len(b.shape)) >= 2
        and a.shape[-1] == b.shape[-2]
        and (len(b.shape) == 2 or tuple(b.shape[:-2]) == tuple(a.shape[:-2]))
    )
    require(fits, operation, "a[..., m, k] and b[..., k, n]", a, b)
