"""Sums, scans, selections, sorts and histograms of whole arrays, with the meanings that NumPy gives them."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rutile.errors import LaunchError
from rutile.ops import checks
from rutile.ops import primitive_launches as launches
from rutile.ops.arrays import dtype_name, empty, is_contiguous, library_of, reshaped
from rutile.ops.operation import needs_operator
from rutile.ops.primitive_launches import THREADS, kernel, kind
from rutile.runtime.arguments import arrays, dtypes, host_copies, torch_modes
from rutile.runtime.arguments.device_array import to_device
from rutile.runtime.device.bound import outline
from rutile.runtime.launch.recording import require_view

_NUMBERS = [
    *(f"{word}{bits}" for word in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]
_MOST_AXES = 8
Function = TypeVar("Function", bound=Callable[..., Any])


def _outside_graphs(function: Function) -> Function:
    """Has `torch.compile` break its graph around a function, and not trace the launches."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **named)
        return function(*arguments, **named)

    return cast(Function, call)


@_outside_graphs
def sum(x: Any, axis: int | tuple[int, ...] | None = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Adds up all the elements, or those along some axes. By default, integers are added as 64-bit ones."""
    total, result = _sum_dtypes("sum", x, dtype)
    given = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(_axis("sum", x, each) for each in given)
    checks.require(len(set(axes)) == len(axes), "sum", f"different axes, not {axis}", x)
    keepdims = checks.flag("sum", "keepdims", keepdims)
    shape = [1 if at in axes else extent for at, extent in enumerate(x.shape) if keepdims or at not in axes]
    rows, count = _flat(_moved_last(x, axes)), math.prod(shape)
    if not rows.shape[0]:
        return reshaped(launches.zeros(rows, count, result), *shape)
    out = empty(rows, (count,), result)
    if count == 1:
        launches.add_up(rows, total, out)
    else:
        launches.add_rows(rows, rows.shape[0] // count, total, out)
    return reshaped(out, *shape)


@_outside_graphs
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Gives the running sums of the flattened array, or those along one axis. The dtype is as for `sum`."""
    total, result = _sum_dtypes("cumsum", x, dtype)
    rows, shape = _rows("cumsum", x, axis)
    out = empty(rows, tuple(rows.shape), result)
    if rows.shape[0]:
        launches.scan_rows(rows, shape[-1], total, out)
    return _restored(out, shape, axis)


@_outside_graphs
def compress(condition: Any, x: Any, axis: int | None = None) -> Any:
    """Keeps the elements of the flattened array, or its slices along one axis, where a 1-D condition is not zero."""
    _check("compress", condition, x)
    checks.require(len(condition.shape) == 1, "compress", "a condition with one axis", condition, x)
    axis = None if axis is None else _axis("compress", x, axis)
    moved = x if axis is None else x.swapaxes(0, axis)
    length, *rest = (math.prod(x.shape),) if axis is None else moved.shape
    flags, values = _flat(_orderable(condition)), _viewed(_flat(moved), f"uint{8 * x.dtype.itemsize}")
    if flags.shape[0] > length:
        extra = _flat(flags[length:])
        checks.require(not _selected(extra, extra).shape[0], "compress", "no true condition past the end", condition, x)
        flags = flags[:length]
    if math.prod(rest) == 1:
        kept = indices = _selected(flags, values)
    else:
        indices = _selected(flags, launches.counting(values, length))
        kept = launches.gather(values, indices, math.prod(rest))
    out = reshaped(_viewed(kept, dtype_name(x)), indices.shape[0], *rest)
    return out if axis is None else out.swapaxes(0, axis)


@_outside_graphs
def sort(x: Any, axis: int | None = -1) -> Any:
    """Gives a sorted copy, along one axis or of the flattened array. NaNs come last."""
    _check("sort", x)
    rows, shape = _rows("sort", _orderable(x), axis)
    if not rows.shape[0]:
        out = empty(rows, (0,))
    elif shape[-1] == rows.shape[0]:
        out, _ = launches.sort(rows)
    else:
        out = launches.gather(rows, launches.order_of_rows(rows, shape[-1]))
    return _restored(_viewed(out, dtype_name(x)), shape, axis)


@_outside_graphs
def argsort(x: Any, axis: int | None = -1) -> Any:
    """Gives the `int64` indices that sort an array. Equal elements keep their order."""
    _check("argsort", x)
    rows, shape = _rows("argsort", _orderable(x), axis)
    order = launches.order_of_rows(rows, shape[-1]) if rows.shape[0] else empty(rows, (0,), "uint64")
    if shape[-1] < rows.shape[0]:
        kernel("count_within")(shape[-1], order)
    return _restored(_viewed(order, "int64"), shape, axis)


@_outside_graphs
def unique(x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """Gives the sorted distinct elements, with one NaN for all. The flags ask for more results, in their own order.

    Those are where each first occurs in the flattened array, the place of each element among them, and their counts.
    """
    _check("unique", x)
    names, given = ("return_index", "return_inverse", "return_counts"), (return_index, return_inverse, return_counts)
    wants_index, wants_inverse, wants_counts = (checks.flag("unique", *pair) for pair in zip(names, given, strict=True))
    ordered = _flat(_orderable(x))
    order = launches.counting(x, ordered.shape[0] if wants_index or wants_inverse else 0)
    ends = empty(x, (0,), "uint64")
    if ordered.shape[0]:
        ordered, order = launches.sort(ordered, order) if order.shape[0] else launches.sort(ordered)
        ends, count = launches.run_ends(ordered)
        ends = ends[: int(launches.fetched("unique", count)[0])]
    distinct, counts = launches.describe_runs(ordered, ends)
    results = [_viewed(distinct, dtype_name(x))]
    if wants_index:
        results.append(_viewed(launches.describe_runs(order, ends)[0], "int64"))
    if wants_inverse:
        results.append(empty(x, tuple(x.shape), "int64"))
        kernel("number_runs")(order, ends, results[-1])
    if wants_counts:
        results.append(_viewed(counts, "int64"))
    return tuple(results) if results[1:] else results[0]


@_outside_graphs
def histogram(x: Any, bins: Any = 10, range: Any = None) -> tuple[Any, Any]:
    """Counts the elements in each bin, and gives the `int64` counts and the bins' edges.

    `bins` is their edges, or a number of equal ones. Those cover `range`, which is by default that of the elements.
    """
    _check("histogram", x)
    flat = _flat(_orderable(x))
    edges = _edges(flat, bins, range)
    is_wide = dtype_name(flat) in ("int64", "uint64")  # Not every such integer is a `float64`.
    compared = edges.astype(np.result_type(dtype_name(flat), edges) if is_wide else np.float64)
    with np.errstate(all="ignore"):
        scale = float(np.nan_to_num((len(edges) - 1) / (np.float64(edges[-1]) - np.float64(edges[0])), posinf=0))
    counts, blocks = launches.zeros(flat, len(edges) - 1, "uint64"), launches.blocks_in_turn(flat) // 2 + 1
    kernel("count_between", T=kind(flat), E=kind(compared))[blocks, THREADS](
        _beside(flat, compared), scale, flat, counts
    )
    return _viewed(counts, "int64"), _beside(flat, edges)


def _edges(x: Any, bins: Any, limits: Any) -> Any:
    """Has NumPy choose the edges of a histogram, from an array's two extremes alone."""
    if isinstance(bins, str):
        raise LaunchError(f"histogram takes a number of bins or their edges, and has no rule {bins!r}")
    bins = host_copies.read(bins, "histogram")
    dtype = np.dtype(
        "float32" if dtype_name(x) == "bfloat16" else dtype_name(x) if "float" in dtype_name(x) else "float64"
    )
    extremes = np.empty(0, dtype)
    if not bins.ndim and limits is None and x.shape[0]:
        extremes = launches.fetched("histogram", launches.span(x))[0].astype(dtype)
        if not np.isfinite(extremes).all():
            raise LaunchError("histogram needs a `range` for an array that has a NaN or an infinity")
    try:
        edges = np.histogram_bin_edges(extremes, bins if bins.ndim else bins.item(), limits)
    except (TypeError, ValueError) as error:
        raise LaunchError(f"histogram cannot make these bins: {error}") from None
    if len(edges) < 2 or np.isnan(edges).any():
        raise LaunchError(f"histogram needs two or more edges that are numbers, but got {edges}")
    return edges


def _check(operation: str, *given: Any) -> None:
    checks.operands(operation, *given)
    for x in given:
        if dtype_name(x) not in (*_NUMBERS, "bool"):
            raise LaunchError(
                f"{operation} takes booleans, integers and floats of 16 bits or more, not {dtype_name(x)}"
            )
        if not needs_operator(x):
            continue
        if not torch_modes.has_memory(x):
            raise LaunchError(f"{operation} is not an operator of PyTorch, so no tracer or transform can follow it")
        if x.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise LaunchError(f"{operation} has no gradient, so it cannot take a tensor that requires one: detach it")


def _sum_dtypes(operation: str, x: Any, dtype: Any) -> tuple[str, str]:
    """Gives the dtype to add in, and that of the result."""
    _check(operation, x)
    name = dtype_name(x)
    try:
        result = name if "float" in name else "uint64" if name.startswith("u") else "int64"
        result = result if dtype is None else dtypes.as_numpy(dtype).name
    except (TypeError, ValueError):
        result = repr(dtype)
    if result not in _NUMBERS:
        raise LaunchError(f"{operation} takes the dtype of an integer or a float as `dtype`, not {result}")
    return "float32" if result.endswith("float16") else result, result


def _axis(operation: str, x: Any, axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -len(x.shape) <= axis < len(x.shape):
        raise LaunchError(f"{operation} takes None or an axis of the shape {tuple(x.shape)} as `axis`, not {axis!r}")
    return operator.index(axis) % len(x.shape)


def _moved_last(x: Any, axes: list[int]) -> Any:
    """Views an array with some axes, which are in order, after all the others."""
    for moved, axis in enumerate(reversed(axes)):
        for step in range(axis, len(x.shape) - 1 - moved):
            x = x.swapaxes(step, step + 1)
    return x


def _rows(operation: str, x: Any, axis: int | None) -> tuple[Any, tuple[int, ...]]:
    """Moves an axis to the end. Gives the elements in that order, and the shape that they then have."""
    if axis is None:
        return _flat(x), (math.prod(x.shape),)
    moved = _moved_last(x, [_axis(operation, x, axis)])
    return _flat(moved), tuple(moved.shape)


def _restored(rows: Any, shape: tuple[int, ...], axis: int | None) -> Any:
    """Undoes `_rows`."""
    out = reshaped(rows, *shape)
    for step in reversed(range(0 if axis is None else axis % len(shape), len(shape) - 1)):
        out = out.swapaxes(step, step + 1)
    return out


def _flat(x: Any) -> Any:
    """Gives an array's elements as one contiguous row, and copies them if it has to."""
    library = library_of(x)
    if is_contiguous(x):
        return reshaped(x.resolve_neg() if hasattr(x, "resolve_neg") else x, math.prod(x.shape))
    if library is None:
        return _copy_of_view(x)
    return require_view(x.contiguous() if hasattr(x, "contiguous") else library.ascontiguousarray(x), x).reshape(-1)


def _copy_of_view(x: Any) -> Any:
    size, (low, high) = x.dtype.itemsize, arrays.read(x).span()
    axes = [(extent, stride // size) for extent, stride in zip(x.shape, x.strides, strict=True) if extent > 1][::-1]
    checks.require(len(axes) <= _MOST_AXES, "this operation", f"a view of up to {_MOST_AXES} axes", x)
    out, bits = empty(x, (x.size,)), f"uint{8 * size}"
    span = _viewed(x._view(outline(low, ((high - low) // size,), (size,), size)), bits)
    padded = axes + [(1, 0)] * (_MOST_AXES - len(axes))
    kernel("copy_view", T=kind(span))(span, (x._address - low) // size, len(axes), padded, _viewed(out, bits))
    return out


def _viewed(x: Any, dtype: str) -> Any:
    """Views an array as another dtype of the same size."""
    if dtype_name(x) == dtype:
        return x
    if (library := library_of(x)) is not None:
        return x.view(getattr(library, dtype) if library.__name__ == "torch" else dtypes.as_numpy(dtype))
    view = x[...]
    view.dtype = dtypes.as_numpy(dtype)
    return view


def _orderable(x: Any) -> Any:
    return _viewed(x, "uint8") if dtype_name(x) == "bool" else x


def _selected(flags: Any, x: Any) -> Any:
    if not flags.shape[0]:
        return empty(x, (0,))
    out, count = launches.select(flags, x)
    return out[: int(launches.fetched("compress", count)[0])]


def _beside(x: Any, host: Any) -> Any:
    """Copies a NumPy array to the library and the device of another array."""
    if (library := library_of(x)) is None:
        return to_device(host, x.device)
    if library.__name__ == "torch":
        return library.tensor(host, device=x.device)
    (out := empty(x, host.shape, host.dtype.name))[...] = library.asarray(host)
    return out
