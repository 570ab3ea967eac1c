"""The launches that make up a reduction, a scan, a selection or a sort. All arrays here are flat and contiguous.

The crate `cuda_primitives` makes the same launches for Rust hosts. The sizes of tiles are those of its kernels, which
panic if they are given too few blocks.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from rutile.errors import LaunchError
from rutile.loading import load
from rutile.ops.arrays import element, empty
from rutile.runtime.arguments import host_copies
from rutile.runtime.launch.recording import is_recording

SOURCE = Path(__file__).with_name("primitives.rs")
THREADS, _LANES = 256, 32
_MOST_BLOCKS = 2048
"""The blocks of a kernel that takes tiles in turn. It is the same on every device, and so are sums."""
_REDUCE_BYTES, _SCAN_BYTES, _SELECT_BYTES = 64, 128, 128
"""What each thread holds of a tile."""
_SHORT, _SHORT_BYTES = 1 << 18, 32
"""Up to this length a launch takes as long as one thread does, so each holds only so many bytes."""
_SORT_SMALL_SLOTS, _SORT_WORDS, _SORT_HEAD, _MOST_NARROW = 24, 48, 16, 1 << 29
_ASCENDING = "crate::Ascending"
_NOTHING = ()
"""The value of a struct without fields."""


@functools.cache
def _module() -> Any:
    return load(SOURCE)


@functools.cache
def kernel(name: str, **generics: Any) -> Any:
    found = _module()[name]
    return found.specialize(**generics) if generics else found


def kind(x: Any) -> str:
    return element(x, floats_only=False)


def zeros(like: Any, length: int, dtype: str) -> Any:
    """Allocates an array and clears it with a launch, which a recording repeats."""
    out = empty(like, (length,), dtype)
    kernel("clear", T=kind(out))(out)
    return out


def fetched(operation: str, x: Any) -> Any:
    """Waits for a result that decides the size of another, or what is launched next."""
    if is_recording():
        raise LaunchError(f"{operation} reads a result back from the device, so it cannot be recorded")
    return host_copies.read(x, operation)


def _tiles(length: int, slots: int) -> int:
    return max(-(-length // (THREADS * slots)), 1)


def _slots(budget: int, size: int) -> int:
    return max(min(budget // size, 32), 1)


def _held(x: Any, usual: int) -> int:
    return _SHORT_BYTES if x.shape[0] <= _SHORT else usual


def blocks_in_turn(x: Any, held: int = _REDUCE_BYTES) -> int:
    """Chooses the grid of a kernel whose blocks take the tiles in turn."""
    return min(_tiles(x.shape[0], _slots(held, x.dtype.itemsize)), _MOST_BLOCKS)


def _chain(like: Any, length: int, slots: int, words: int) -> tuple[int, Any]:
    """Gives the blocks for an array, and the cells through which they pass on totals of some words."""
    blocks = _tiles(length, slots)
    return blocks, zeros(like, (blocks + blocks // _LANES + 1) * words, "uint64")


def _no_offsets(like: Any) -> Any:
    """Stands for segments of one length. An empty array would too, but would keep a launch from the fast path."""
    return empty(like, (1,), "uint64")


def _sum_of(total: Any, out: Any) -> str:
    return f"crate::Sum<{kind(total)}, {kind(out)}>"


def add_up(x: Any, total_dtype: str, out: Any) -> None:
    """Sums an array into one element."""
    held = _held(x, _REDUCE_BYTES)
    totals = empty(x, (blocks_in_turn(x, held),), total_dtype)
    kernel("reduce", T=kind(x), F=_sum_of(totals, totals), BYTES=held)[totals.shape[0], THREADS](_NOTHING, x, totals)
    kernel("reduce", T=kind(totals), F=_sum_of(totals, out), BYTES=_SHORT_BYTES)[1, THREADS](_NOTHING, totals, out)


def span(x: Any) -> Any:
    """Finds an array's least and greatest number. With a NaN, the greatest is infinite."""
    spans, out = empty(x, (blocks_in_turn(x), 2), "float64"), empty(x, (1, 2), "float64")
    kernel("reduce", T=kind(x), F="crate::Span", BYTES=_REDUCE_BYTES)[spans.shape[0], THREADS](_NOTHING, x, spans)
    kernel("reduce", T="[f64; 2]", F="crate::Span", BYTES=_REDUCE_BYTES)[1, THREADS](_NOTHING, spans, out)
    return out


def add_rows(x: Any, length: int, total_dtype: str, out: Any) -> None:
    """Sums each row of some length. Long rows are first summed in parts."""
    parts = min(-(-length // 1024), 4096)
    totals = empty(x, (out.shape[0] * parts if parts > 1 else 0,), total_dtype)
    steps = [(x, length, parts, totals), (totals, parts, 1, out)] if parts > 1 else [(x, length, 1, out)]
    for source, size, count, target in steps:
        lanes = min(1 << max(size // 4, 1).bit_length() - 1, _LANES)
        launch = kernel("reduce_segments", T=kind(source), F=_sum_of(totals, target))
        launch[_tiles(target.shape[0] * lanes, 1), THREADS](
            _NOTHING, source, _no_offsets(x), size, count, lanes, target
        )


def scan_rows(x: Any, length: int, total_dtype: str, out: Any) -> None:
    """Writes the running sums of each row of some length."""
    total, count = empty(x, (0,), total_dtype), x.shape[0]
    size, fold = total.dtype.itemsize, _sum_of(total, out)
    if length == count:
        held = _held(x, _SCAN_BYTES)
        blocks, cells = _chain(x, count, _slots(held, size), -(-size // 4))
        kernel("scan", T=kind(x), F=fold, EXCLUSIVE=False, BYTES=held)[blocks, THREADS](_NOTHING, x, cells, out)
        return
    heads, flagged = zeros(x, count, "uint8"), 2 * max(size, 4)
    kernel("mark_heads")(_no_offsets(x), length, count // length, heads)
    blocks, cells = _chain(x, count, _slots(_SCAN_BYTES, flagged), flagged // 4)
    kernel("scan_segments", T=kind(x), F=fold)[blocks, THREADS](_NOTHING, x, heads, cells, out)


def select(flags: Any, x: Any) -> tuple[Any, Any]:
    """Packs the elements whose flags are not zero at the start of a new array. Also gives their count."""
    out, count = empty(x, tuple(flags.shape)), empty(x, (1,), "uint64")
    held = _held(flags, _SELECT_BYTES)
    blocks, cells = _chain(x, flags.shape[0], _slots(held, x.dtype.itemsize), 2)
    launch = kernel("select_by", B=kind(flags), T=kind(x), F="crate::NonZero", BYTES=held)
    launch[blocks, THREADS](_NOTHING, flags, x, cells, out, count)
    return out, count


def run_ends(x: Any) -> tuple[Any, Any]:
    """Lists the end of each run of equal elements at the start of a new array. Also gives their count."""
    ends, count = empty(x, tuple(x.shape), "uint64"), empty(x, (1,), "uint64")
    blocks, cells = _chain(x, x.shape[0], _slots(_SELECT_BYTES, x.dtype.itemsize), 2)
    kernel("run_ends", T=kind(x), F=_ASCENDING)[blocks, THREADS](_NOTHING, x, cells, ends, count)
    return ends, count


def describe_runs(x: Any, ends: Any) -> tuple[Any, Any]:
    """Gives the first element and the length of each run."""
    firsts, lengths = empty(x, tuple(ends.shape)), empty(ends, tuple(ends.shape))
    kernel("describe_runs", T=kind(x))(x, ends, firsts, lengths)
    return firsts, lengths


def sort(keys: Any, values: Any = None, passes: int = 0) -> tuple[Any, Any]:
    """Sorts keys, and any values with them, into new arrays. If `passes` is given, only so many bytes can differ."""
    length, arrays = keys.shape[0], [keys] if values is None else [keys, values]
    words = [-(-each.dtype.itemsize // 4) for each in arrays]
    slots = _SORT_SMALL_SLOTS if words == [1] else _slots(_SORT_WORDS, max(words))
    blocks, bits = _tiles(length, slots), 32 if length <= _MOST_NARROW else 64
    cells = zeros(keys, (_SORT_HEAD + blocks) * 256, f"uint{bits}")
    generics = {"T": kind(keys), "O": _ASCENDING, "C": f"DeviceAtomicU{bits}"}
    kernel("count_digits", **generics)[blocks_in_turn(keys) // 2 + 1, THREADS](_NOTHING, keys, cells)
    launch = (
        kernel("sort_pass", **generics) if values is None else kernel("sort_pairs_pass", V=kind(values), **generics)
    )
    spare = None
    for byte in range(passes or keys.dtype.itemsize):
        outputs = spare or [empty(each, (length,)) for each in arrays]
        launch[blocks, THREADS](
            _NOTHING, byte, cells, *(each for pair in zip(arrays, outputs, strict=True) for each in pair)
        )
        spare, arrays = arrays if byte else None, outputs
    return arrays[0], None if values is None else arrays[1]


def counting(like: Any, length: int) -> Any:
    out = empty(like, (length,), "uint64")
    kernel("count_up")(out)
    return out


def order_of_rows(x: Any, length: int) -> Any:
    """Gives the indices that sort each row of some length, counted from the array's start."""
    _, order = sort(x, counting(x, x.shape[0]))
    if length == x.shape[0]:
        return order
    rows = empty(order, tuple(order.shape))
    kernel("find_segments")(order, _no_offsets(x), length, rows)
    return sort(rows, order, passes=-(-(x.shape[0] // length - 1).bit_length() // 8))[1]


def gather(x: Any, indices: Any, width: int = 1) -> Any:
    """Copies rows of some width by their indices."""
    out = empty(x, (indices.shape[0] * width,))
    kernel("gather", T=kind(x))(x, indices, width, out)
    return out
