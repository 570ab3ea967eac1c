"""Sums, scans, selections, sorts and histograms of whole arrays, with the meanings that NumPy gives them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rutile.errors import LaunchError
from rutile.ops import checks
from rutile.ops.arrays import dtype_name, empty, is_contiguous, library_of, reshaped
from rutile.ops.operation import needs_operator
from rutile.ops.primitives import axes, launches
from rutile.ops.primitives.axes import Axis
from rutile.ops.primitives.launches import Adder, kernel
from rutile.ops.replays import with_replays
from rutile.runtime.arguments import arrays, dtypes, host_copies, torch_modes
from rutile.runtime.arguments.device_array import to_device
from rutile.runtime.device.bound import outline
from rutile.runtime.launch.recording import require_view

_NUMBERS = [
    *(f"{word}{bits}" for word in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]
_KINDS = ("quicksort", "mergesort", "heapsort", "stable")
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
    summed = [_axis("sum", x, each) for each in given]
    checks.require(len(set(summed)) == len(summed), "sum", f"different axes, not {axis}", x)
    keepdims = checks.flag("sum", "keepdims", keepdims)
    kept = [1 if at in summed else extent for at, extent in enumerate(x.shape)]
    shape = [extent for at, extent in enumerate(kept) if keepdims or at not in summed]
    flat, order = _in_memory_order(x)
    if not flat.shape[0]:
        return reshaped(launches.zeros(flat, math.prod(shape), result), *shape)
    steps = _summing_steps([(x.shape[at], at in summed) for at in order])
    for number, step in enumerate(steps, 1):
        out = empty(flat, (step.outer * step.inner,), result if number == len(steps) else total)
        axes.add(flat, step, Adder(total, is_running=False), out)
        flat = out
    return reshaped(_from_memory_order(flat, kept, order), *shape)


def _summing_steps(extents: list[tuple[int, bool]]) -> list[Axis]:
    """Gives one step for each run of neighbouring axes that are summed. `extents` says of each axis whether it is."""
    groups = itertools.groupby((each for each in extents if each[0] > 1), operator.itemgetter(1))
    runs = [(math.prod(extent for extent, _ in group), is_summed) for is_summed, group in groups]
    steps, outer, inner = [], 1, math.prod(extent for extent, _ in runs)
    for extent, is_summed in runs:
        inner //= extent
        if is_summed:
            steps.append(Axis(outer, extent, inner))
        else:
            outer *= extent
    return steps or [Axis(1, 1, outer)]


@_outside_graphs
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Gives the running sums of the flattened array, or those along one axis. The dtype is as for `sum`."""
    total, result = _sum_dtypes("cumsum", x, dtype)
    flat, along, order = _along("cumsum", x, axis)
    out = empty(flat, tuple(flat.shape), result)
    if flat.shape[0]:
        axes.scan(flat, along, Adder(total, is_running=True), out)
    return out if axis is None else _from_memory_order(out, x.shape, order)


@_outside_graphs
def compress(condition: Any, x: Any, axis: int | None = None) -> Any:
    """Keeps the elements of the flattened array, or its slices along one axis, where a 1-D condition is not zero."""
    if isinstance(condition, list | tuple):
        _check("compress", x)
        condition = _beside(x, host_copies.read(condition, "compress").astype(bool))
    selection, count = _select(condition, x, axis)
    selection = selection[: launches.fetched_count("compress", count)]
    if axis is None or len(x.shape) == 1:
        return selection
    flat, along, order = _along("compress", x, axis)
    shape = list(x.shape)
    shape[axis] = selection.shape[0]
    return _from_memory_order(_viewed(axes.take(_bits(flat), along, selection), dtype_name(x)), shape, order)


@with_replays
def _select(condition: Any, x: Any, axis: int | None) -> tuple[Any, Any]:
    """Gives an array that starts with the kept elements, or with the indices of the kept slices, and their count."""
    _check("compress", condition, x)
    checks.require(len(condition.shape) == 1, "compress", "a condition with one axis", condition, x)
    length = math.prod(x.shape) if axis is None else x.shape[_axis("compress", x, axis)]
    flags = _flat(_viewed(condition, "uint8") if dtype_name(condition) == "bool" else condition)
    if flags.shape[0] > length:
        beyond = launches.fetched_count("compress", launches.select_indices(_flat(flags[length:]))[1])
        checks.require(not beyond, "compress", "no true condition past the end", condition, x)
        flags = flags[:length]
    if axis is not None and len(x.shape) > 1:
        return launches.select_indices(flags)
    kept, count = launches.select(flags, _bits(_flat(x)))
    return _viewed(kept, dtype_name(x)), count


@_outside_graphs
def sort(x: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    """Gives a sorted copy, along one axis or of the flattened array. NaNs come last, and every `kind` is stable."""
    _check_kind("sort", kind, stable)
    return _sorted("sort", x, axis, gives_indices=False)


@_outside_graphs
def argsort(x: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    """Gives the `int64` indices that sort an array. Equal elements keep their order, whatever the `kind`."""
    _check_kind("argsort", kind, stable)
    return _sorted("argsort", x, axis, gives_indices=True)


def _check_kind(operation: str, kind: Any, stable: Any) -> None:
    checks.flag(operation, "stable", stable)
    if not (kind is None or (isinstance(kind, str) and kind in _KINDS)):
        raise LaunchError(f"{operation} takes None or one of {', '.join(_KINDS)} as `kind`, not {kind!r}")


def _sorted(operation: str, x: Any, axis: int | None, gives_indices: bool) -> Any:
    _check(operation, x)
    order, dtype = list(range(len(x.shape))), "int64" if gives_indices else dtype_name(x)
    if axis is not None:
        order.append(order.pop(_axis(operation, x, axis)))
    rows = _orderable(_permuted(x, order))
    if rows.shape[0]:
        out = _viewed(axes.sort_rows(rows, rows.shape[0] if axis is None else x.shape[axis], gives_indices), dtype)
    else:
        out = empty(rows, (0,), dtype)
    return out if axis is None else _from_memory_order(out, x.shape, order)


@_outside_graphs
def unique(x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """Gives the sorted distinct elements, with one NaN for all. The flags ask for more results, in their own order.

    Those are where each first occurs in the flattened array, the place of each element among them, and their counts.
    """
    wants_index = checks.flag("unique", "return_index", return_index)
    wants_inverse = checks.flag("unique", "return_inverse", return_inverse)
    wants_counts = checks.flag("unique", "return_counts", return_counts)
    ordered, order, ends, count = _sorted_runs(x, wants_index or wants_inverse)
    ends = ends[: launches.fetched_count("unique", count)]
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


@with_replays
def _sorted_runs(x: Any, keeps_order: bool) -> tuple[Any, Any, Any, Any]:
    _check("unique", x)
    if (flat := _orderable(x)).shape[0]:
        return launches.sorted_runs(flat, keeps_order)
    return flat, empty(x, (0,), "uint64"), empty(x, (0,), "uint64"), launches.zeros(x, 1, "uint64")


@_outside_graphs
def histogram(x: Any, bins: Any = 10, range: Any = None) -> tuple[Any, Any]:
    """Counts the elements in each bin, and gives the `int64` counts and the bins' edges.

    `bins` is their edges, or a number of equal ones. Those cover `range`, which is by default that of the elements.
    """
    if hasattr(range, "shape"):
        range = host_copies.read(range, "histogram")
    if isinstance(range, tuple | list) and len(range) == 2:
        low, high = (host_copies.read(end, "histogram")[()] if hasattr(end, "shape") else end for end in range)
        return _histogram_between(x, bins, low, high)
    _check("histogram", x)
    flat = _orderable(x)
    return _count(flat, _edges(flat, bins, range))


@with_replays
def _histogram_between(x: Any, bins: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Has the device make equal bins if that gives NumPy's edges, since a copy from the host would wait for it."""
    _check("histogram", x)
    flat = _orderable(x)
    edges = _edges(flat, bins, (low, high))
    if edges.dtype.name in ("float32", "float64") and isinstance(low, int | float) and isinstance(high, int | float):
        first, last, count = float(low), float(high), len(edges) - 1
        step = (last - first) / count
        with np.errstate(all="ignore"):
            spaced = np.append(np.arange(count) * step + first, last).astype(edges.dtype)
        if spaced.tobytes() == edges.tobytes() and edges.dtype == _compared_as(flat, edges):
            kernel("space_evenly", T=launches.kind(edges))(
                first, step, last, made := empty(flat, edges.shape, edges.dtype.name)
            )
            return _viewed(launches.count_between(flat, made), "int64"), made
    return _count(flat, edges)


def _compared_as(x: Any, edges: Any) -> np.dtype[Any]:
    """Gives a type that holds both the elements and the edges. Not every 64-bit integer is a `float64`."""
    common = np.promote_types("float32" if dtype_name(x) == "bfloat16" else dtype_name(x), edges.dtype)
    return common if common.itemsize >= 4 else np.dtype("float32")


def _count(x: Any, edges: Any) -> tuple[Any, Any]:
    """Gives the counts between edges that are on the host, and a copy of those."""
    compared = edges.astype(_compared_as(x, edges), copy=False)
    beside = _beside(x, compared)
    return _viewed(launches.count_between(x, beside), "int64"), beside if compared is edges else _beside(x, edges)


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
    if len(edges) < 2 or edges.dtype.name not in (*_NUMBERS, "bool") or np.isnan(edges).any():
        raise LaunchError(f"histogram needs two or more edges that are numbers, but got {edges}")
    return edges


def _check(operation: str, *given: Any) -> None:
    checks.operands(operation, *given)
    for x in given:
        if not getattr(x.dtype, "isnative", True):
            raise LaunchError(f"{operation} takes numbers in this machine's byte order, not {dtype_name(x)}")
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
    is_integer = hasattr(axis, "__index__") and not isinstance(axis, bool) and not getattr(axis, "ndim", 0)
    if not is_integer or not -len(x.shape) <= axis < len(x.shape):
        raise LaunchError(f"{operation} takes None or an axis of the shape {tuple(x.shape)} as `axis`, not {axis!r}")
    return operator.index(axis) % len(x.shape)


def _permuted(x: Any, order: Sequence[int]) -> Any:
    """Views an array with its axes in another order."""
    now = list(range(len(order)))
    for place, axis in enumerate(order):
        if (other := now.index(axis)) != place:
            x, now[place], now[other] = x.swapaxes(place, other), axis, now[place]
    return x


def _in_memory_order(x: Any) -> tuple[Any, list[int]]:
    """Gives an array's elements as one row, and the order of its axes there. A transposed array needs no copy."""
    if is_contiguous(x):
        return _flat(x), list(range(len(x.shape)))
    strides = x.stride() if hasattr(x, "stride") else x.strides
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return _flat(_permuted(x, order)), order


def _from_memory_order(flat: Any, shape: Sequence[int], order: list[int]) -> Any:
    """Views a row as an array of some shape, whose axes lie in memory in some order."""
    laid_out = reshaped(flat, *(shape[axis] for axis in order))
    return _permuted(laid_out, [order.index(axis) for axis in range(len(order))])


def _along(operation: str, x: Any, axis: int | None) -> tuple[Any, Axis, list[int]]:
    """Gives an array's elements as one row, how an axis runs in that, and the order of all the axes."""
    if axis is None:
        return _flat(x), Axis(1, math.prod(x.shape), 1), []
    flat, order = _in_memory_order(x)
    extents, at = [x.shape[each] for each in order], order.index(_axis(operation, x, axis))
    return flat, Axis(math.prod(extents[:at]), extents[at], math.prod(extents[at + 1 :])), order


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
    kernel("copy_view", T=launches.kind(span))(span, (x._address - low) // size, len(axes), padded, _viewed(out, bits))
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
    """Gives an array's elements as one row of numbers. A boolean is 0 or 1, whatever its byte is."""
    if dtype_name(flat := _flat(x)) != "bool":
        return flat
    kernel("truths")(flat, out := empty(flat, tuple(flat.shape), "uint8"))
    return out


def _bits(x: Any) -> Any:
    return _viewed(x, f"uint{8 * x.dtype.itemsize}")


def _beside(x: Any, host: Any) -> Any:
    """Copies a NumPy array to the library and the device of another array."""
    if (library := library_of(x)) is None:
        return to_device(host, x.device)
    if library.__name__ == "torch":
        return library.tensor(host, device=x.device)
    (out := empty(x, host.shape, host.dtype.name))[...] = library.asarray(host)
    return out
