"""What the operations ask of their arguments, forward and backward."""

from __future__ import annotations

from typing import Any

from rutile.errors import LaunchError
from rutile.ops.arrays import element


def require(condition: bool, operation: str, needs: str, *arrays: Any) -> None:
    if not condition:
        raise LaunchError(
            f"{operation} needs {needs}, but got the shapes {', '.join(str(tuple(a.shape)) for a in arrays)}"
        )


def alike(operation: str, *arrays: Any, floats_only: bool = True) -> None:
    kinds = [element(array, floats_only) for array in arrays]
    if any(kind != kinds[0] for kind in kinds):
        raise LaunchError(f"{operation} needs arrays of one dtype, but got {', '.join(str(a.dtype) for a in arrays)}")


def shaped(operation: str, name: str, array: Any, shape: Any, kind: str) -> None:
    """For what the forward pass gave, and for its gradient."""
    if (element(array), tuple(array.shape)) != (kind, tuple(shape)):
        raise LaunchError(
            f"{operation} needs `{name}` to be {kind} of shape {tuple(shape)}, "
            f"but it is {element(array)} of shape {tuple(array.shape)}"
        )


def rows(operation: str, x: Any, *vectors: Any) -> None:
    alike(operation, x, *vectors)
    fits = len(x.shape) > 0 and all(tuple(vector.shape) == (x.shape[-1],) for vector in vectors)
    require(fits, operation, "rows, and vectors of their length", x, *vectors)


def labelled(operation: str, logits: Any, labels: Any) -> None:
    element(logits)
    if element(labels, floats_only=False)[0] not in "iu":
        raise LaunchError(f"{operation} takes integer labels, not {labels.dtype}")
    fits = len(logits.shape) > 0 and logits.shape[-1] > 0 and tuple(logits.shape[:-1]) == tuple(labels.shape)
    require(fits, operation, "at least one class, and one label for each row", logits, labels)


def factors(operation: str, a: Any, b: Any) -> None:
    alike(operation, a, b)
    fits = (
        min(len(a.shape), len(b.shape)) >= 2
        and a.shape[-1] == b.shape[-2]
        and (len(b.shape) == 2 or tuple(b.shape[:-2]) == tuple(a.shape[:-2]))
    )
    require(fits, operation, "a[..., m, k] and b[..., k, n]", a, b)


def heads(operation: str, q: Any, k: Any, v: Any, scale: float | None) -> float:
    """Gives the scale."""
    alike(operation, q, k, v)
    fits = (
        len(q.shape) == len(k.shape) == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    )
    require(fits, operation, "q[b, heads, n, size] and k, v[b, kv_heads, m, size]", q, k, v)
    require(0 < q.shape[3] <= 256, operation, "a head size from 1 to 256", q)
    return float(q.shape[3] ** -0.5 if scale is None else scale)
