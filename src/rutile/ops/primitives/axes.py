"""The launches that work along one axis. Arrays here are flat and contiguous, and an `Axis` says how they are read."""

from __future__ import annotations

from typing import Any, NamedTuple

from rutile.ops import vulkan
from rutile.ops.arrays import empty, reshaped
from rutile.ops.grids import tile_count
from rutile.ops.primitives import launches
from rutile.ops.primitives.launches import ASCENDING, LANES, NOTHING, THREADS, Adder, kernel, kind

_PACK = 4
"""The neighbours that one thread takes at once, where the shape allows."""
_ENOUGH_THREADS = 1 << 17
"""So many keep a GPU's memory busy. It is the same on every device, and so are sums."""
_FEWEST_STEPS, _MOST_STEPS = 4, 1024
"""The limits for the elements that one thread adds in a line."""
_MOST_SHARERS, _SHORT_COLUMN = 32, 1024
"""The most threads of a block that share a column, and the length up to which those are always enough."""
_FEWEST_SCANNED = 32
"""The fewest rows in a chunk whose running sums are found by themselves."""
_TINY_ROW, _SHORT_ROW = 32, 4096
"""The longest rows for `sort_tiny_rows` and for `sort_short_rows`."""
_SHORT_ROW_BYTES = 42 << 10
"""The shared memory that `sort_short_rows` takes."""


class Axis(NamedTuple):
    """An axis's length, and the products of the extents before it and after it."""

    outer: int
    length: int
    inner: int


def _pack(extent: int) -> int:
    return 1 if extent % _PACK else _PACK


def _packed(x: Any, pack: int) -> Any:
    return x if pack == 1 else reshaped(x, x.shape[0] // pack, pack)


def _generics(x: Any, adder: Adder, out: Any, pack: int, adapter: str) -> dict[str, str]:
    """Names the element and the fold of a kernel that takes some neighbours at once."""
    if pack == 1:
        return {"T": kind(x), "F": adder.fold(out)}
    return {"T": f"[{kind(x)}; {pack}]", "F": f"crate::sums::{adapter}<{adder.fold(out)}>"}


def _sharers(lines: int, length: int) -> int:
    """Chooses how many threads share each of some lines."""
    return max(min(tile_count(_ENOUGH_THREADS, lines), length // _FEWEST_STEPS), tile_count(length, _MOST_STEPS))


def _log2(count: int, most: int) -> int:
    """Gives the exponent of the greatest power of two that is no more than either number, but at least 0."""
    return max(min(count, most), 1).bit_length() - 1


def add(x: Any, axis: Axis, adder: Adder, out: Any) -> None:
    """Sums along an axis."""
    if axis.inner > 1:
        _add_columns(x, axis, adder, out)
    elif axis.outer > 1:
        _add_rows(x, axis, adder, out)
    else:
        launches.add_up(x, adder, out)


def _add_rows(x: Any, axis: Axis, adder: Adder, out: Any) -> None:
    """Sums each row. If a warp is too little for one, its parts are summed first."""
    pack = _pack(axis.length)
    length = axis.length // pack
    lanes = 1 << _log2(length // _FEWEST_STEPS, LANES)
    if lanes == 1:
        kernel("reduce_short_rows", **_generics(x, adder, out, pack, "Neighbours"))(
            NOTHING, _packed(x, pack), length, out
        )
        return
    parts = max(_sharers(axis.outer, length) // lanes, 1) if length > 4 * _FEWEST_STEPS * LANES else 1
    target = empty(x, (axis.outer * parts,), adder.dtype) if parts > 1 else out
    launch = kernel("reduce_segments", **_generics(x, adder, target, pack, "Neighbours"))
    no_offsets = empty(x, (1,), "uint64")  # An empty array would keep the launch from the fast path.
    launch[tile_count(target.shape[0] * lanes, THREADS), THREADS](
        NOTHING, _packed(x, pack), no_offsets, length, parts, lanes, target
    )
    if parts > 1:
        _add_rows(target, Axis(axis.outer, parts, 1), adder, out)


def _add_columns(x: Any, axis: Axis, adder: Adder, out: Any) -> None:
    """Sums each column. Where there are too few, several rows are first taken as one, which keeps loads together."""
    columns = axis.outer * axis.inner // _pack(axis.inner)
    sharers = _sharers(columns, axis.length)
    is_split = axis.length > _SHORT_COLUMN and sharers > _MOST_SHARERS
    parts = tile_count(sharers, THREADS // LANES) if is_split else 1
    target = empty(x, (axis.outer * parts * axis.inner,), adder.dtype) if parts > 1 else out
    _reduce_chunks(x, axis, axis.length, parts, tile_count(sharers, parts), adder, target)
    if parts > 1:
        _add_columns(target, axis._replace(length=parts), adder, out)


def _chunks(axis: Axis, rows: int, width: int, pack: int) -> dict[str, int]:
    """Gives the kernels' `Chunks` for so many of an axis's rows, when those are read as rows of `width`."""
    sizes = {"size": axis.length * axis.inner, "chunk": rows * axis.inner, "width": width}
    return {name: size // pack for name, size in sizes.items()} | {"per_matrix": tile_count(axis.length, rows)}


def _reduce_chunks(x: Any, axis: Axis, rows: int, parts: int, sharers: int, adder: Adder, out: Any) -> None:
    """Sums the columns of each chunk of some rows, into `parts` rows of totals."""
    pack, depth = _pack(axis.inner), _log2(sharers, _MOST_SHARERS)
    launch = kernel("reduce_columns", **_generics(x, adder, out, pack, "Columns"))
    launch[tile_count(out.shape[0] // pack << depth, THREADS), THREADS](
        NOTHING, _packed(x, pack), _chunks(axis, rows, parts * axis.inner, pack), depth, _packed(out, pack)
    )


def scan(x: Any, axis: Axis, adder: Adder, out: Any) -> None:
    """Writes the running sums along an axis."""
    if axis.inner > 1:
        _scan_columns(x, axis, adder, out)
    else:
        launches.scan_rows(x, axis.length, adder, out)


def _scan_columns(x: Any, axis: Axis, adder: Adder, out: Any) -> None:
    """Gives each column a thread. Too few columns are cut into chunks, whose totals are scanned first."""
    pack = _pack(axis.inner)
    columns = axis.outer * axis.inner // pack
    rows = max(tile_count(axis.length, max(_ENOUGH_THREADS // columns, 1)), _FEWEST_SCANNED)
    rows = min(rows if axis.length > 2 * rows else axis.length, _MOST_STEPS)
    count = tile_count(axis.length, rows)
    carried = empty(x, (columns * count * pack if count > 1 else pack,), adder.dtype)
    if count > 1:
        totals = empty(carried, tuple(carried.shape))
        _reduce_chunks(x, axis, rows, 1, _sharers(columns * count, rows), adder, totals)
        _scan_columns(totals, axis._replace(length=count), adder, carried)
    chunks, launch = (
        _chunks(axis, rows, axis.inner, pack),
        kernel("scan_columns", **_generics(x, adder, out, pack, "Columns")),
    )
    launch(NOTHING, _packed(x, pack), chunks, columns * count, _packed(carried, pack), _packed(out, pack))


def sort_rows(x: Any, length: int, gives_indices: bool) -> Any:
    """Sorts each row of some length. Gives the elements, or the `uint64` indices of those in their rows."""
    if length > _SHORT_ROW or (length > _TINY_ROW and vulkan.lacks_shared_memory(x, _SHORT_ROW_BYTES)):
        return launches.sort(x, launches.counting(x, x.shape[0], length) if gives_indices else None, length)[
            gives_indices
        ]
    out = empty(x, tuple(x.shape), "uint64" if gives_indices else None)
    generics = {"T": kind(x), "O": ASCENDING, "R": f"crate::sorts::{'Indices' if gives_indices else 'Elements'}"}
    if length <= _TINY_ROW:
        kernel("sort_tiny_rows", **generics)(NOTHING, x, length, out)
    else:
        blocks = tile_count(x.shape[0] // length, _SHORT_ROW // length)
        kernel("sort_short_rows", **generics)[blocks, THREADS](NOTHING, x, length, out)
    return out


def take(x: Any, axis: Axis, indices: Any) -> Any:
    """Copies the slices at some indices along an axis."""
    out, pack = empty(x, (axis.outer * indices.shape[0] * axis.inner,)), _pack(axis.inner)
    launch = kernel("take", T=kind(x) if pack == 1 else f"[{kind(x)}; {pack}]")
    launch(_packed(x, pack), axis.length, axis.inner // pack, indices, _packed(out, pack))
    return out
