"""The launches that make up a reduction, a scan, a selection or a sort. All arrays here are flat and contiguous.

The crate `cuda_primitives` makes the same launches for Rust hosts. The sizes of tiles are those of its kernels, which
panic if they are given too few blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rutile.errors import LaunchError
from rutile.loading import load
from rutile.ops import vulkan
from rutile.ops.arrays import element, empty
from rutile.ops.grids import tile_count
from rutile.ops.replays import with_replays
from rutile.runtime.arguments import dtypes, host_copies
from rutile.runtime.launch.recording import is_recording

SOURCE = Path(__file__).with_name("kernels.rs")
THREADS, LANES = 256, 32
_MOST_BLOCKS = 2048
"""The blocks of a kernel that takes tiles in turn. It is the same on every device, and so are sums."""
_REDUCE_BYTES, _SCAN_BYTES, _SELECT_BYTES = 64, 128, 128
"""What each thread holds of a tile."""
_SHORT, _SHORT_BYTES = 1 << 18, 32
"""Up to this length a launch takes as long as one thread does, so each holds only so many bytes."""
_CACHED, _CACHED_SLOTS = 1 << 20, 8
"""Up to this length, reading an array twice is quicker than having blocks wait. Each thread holds so many elements."""
_MOST_ALONG_Y = 65535
_SORT_SMALL_SLOTS, _SORT_WORDS, _SORT_HEAD, _MOST_NARROW = 24, 48, 16, 1 << 29
_SORT_KERNELS = (
    ("count_digits", "sort_pass", "sort_pairs_pass"),
    ("count_row_digits", "sort_rows_pass", "sort_row_pairs_pass"),
)
"""Those for one row, and those for several."""
ASCENDING = "crate::Ascending"
NOTHING = ()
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
    # PyTorch waits only for the stream.
    return x.cpu().numpy() if getattr(x, "is_cuda", False) else host_copies.read(x, operation)


def fetched_count(operation: str, count: Any) -> int:
    """Waits for the one element of an array."""
    is_quick = getattr(count, "is_cuda", False) and not is_recording()
    return int(count.item() if is_quick else fetched(operation, count)[0])


def _tiles(length: int, slots: int) -> int:
    return max(tile_count(length, THREADS * slots), 1)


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
    return blocks, zeros(like, (blocks + blocks // LANES + 1) * words, "uint64")


def _chained(launch: Callable[..., None], *arguments: Any) -> None:
    """Launches a kernel whose blocks pass on totals. On Vulkan, where no block may wait, that takes two launches."""
    for _ in range(2 if vulkan.holds(arguments[-1]) else 1):
        launch(*arguments)


class Adder(NamedTuple):
    """The dtype that a sum is added in, and whether it is a running one."""

    dtype: str
    is_running: bool

    def fold(self, out: Any) -> str:
        """Names the fold that gives an array's elements."""
        return f"crate::Sum<{dtypes.RUST_NAMES[self.dtype]}, {kind(out)}, {str(self.is_running).lower()}>"


def add_up(x: Any, adder: Adder, out: Any) -> None:
    """Sums an array into one element."""
    held = _held(x, _REDUCE_BYTES)
    totals = empty(x, (blocks_in_turn(x, held),), adder.dtype)
    kernel("reduce", T=kind(x), F=adder.fold(totals), BYTES=held)[totals.shape[0], THREADS](NOTHING, x, totals)
    kernel("reduce", T=kind(totals), F=adder.fold(out), BYTES=_SHORT_BYTES)[1, THREADS](NOTHING, totals, out)


@with_replays
def span(x: Any) -> Any:
    """Finds an array's least and greatest number. With a NaN, the greatest is infinite."""
    spans, out = empty(x, (blocks_in_turn(x), 2), "float64"), empty(x, (1, 2), "float64")
    kernel("reduce", T=kind(x), F="crate::Span", BYTES=_REDUCE_BYTES)[spans.shape[0], THREADS](NOTHING, x, spans)
    kernel("reduce", T="[f64; 2]", F="crate::Span", BYTES=_REDUCE_BYTES)[1, THREADS](NOTHING, spans, out)
    return out


def scan_rows(x: Any, length: int, adder: Adder, out: Any) -> None:
    """Writes the running sums of each row of some length."""
    size, count, fold = dtypes.as_numpy(adder.dtype).itemsize, x.shape[0], adder.fold(out)
    if length == count <= _CACHED:
        _scan_twice(x, adder, out)
    elif length == count:
        blocks, cells = _chain(x, count, _slots(_SCAN_BYTES, size), tile_count(size, 4))
        _chained(kernel("scan", T=kind(x), F=fold, EXCLUSIVE=False)[blocks, THREADS], NOTHING, x, cells, out)
    else:
        flagged = 2 * max(size, 4)
        blocks, cells = _chain(x, count, _slots(_SCAN_BYTES, flagged), flagged // 4)
        _chained(kernel("scan_rows", T=kind(x), F=fold)[blocks, THREADS], NOTHING, x, length, cells, out)


def _scan_twice(x: Any, adder: Adder, out: Any) -> None:
    """Finds the total of each tile, and then the running sums."""
    totals = empty(x, (_tiles(x.shape[0], _CACHED_SLOTS),), adder.dtype)
    generics, shape = {"T": kind(x), "BYTES": _CACHED_SLOTS * x.dtype.itemsize}, (totals.shape[0], THREADS)
    kernel("reduce", F=adder.fold(totals), **generics)[shape](NOTHING, x, totals)
    kernel("scan_after_totals", F=adder.fold(out), **generics)[shape](NOTHING, x, totals, out)


def select(flags: Any, x: Any) -> tuple[Any, Any]:
    """Packs the elements whose flags are not zero at the start of a new array. Also gives their count."""
    if not flags.shape[0]:
        return empty(x, (0,)), zeros(x, 1, "uint64")
    out, count = empty(x, tuple(flags.shape)), empty(x, (1,), "uint64")
    held = _held(flags, _SELECT_BYTES)
    blocks, cells = _chain(x, flags.shape[0], _slots(held, x.dtype.itemsize), 2)
    launch = kernel("select_by", B=kind(flags), T=kind(x), F="crate::NonZero", BYTES=held)
    _chained(launch[blocks, THREADS], NOTHING, flags, x, cells, out, count)
    return out, count


def select_indices(flags: Any) -> tuple[Any, Any]:
    """Like `select`, but packs the indices of the flags."""
    out, count = empty(flags, tuple(flags.shape), "uint64"), empty(flags, (1,), "uint64")
    blocks, cells = _chain(flags, flags.shape[0], _slots(_SELECT_BYTES, flags.dtype.itemsize), 2)
    _chained(
        kernel("select_indices", T=kind(flags), F="crate::NonZero")[blocks, THREADS], NOTHING, flags, cells, out, count
    )
    return out, count


def sorted_runs(x: Any, keeps_order: bool) -> tuple[Any, Any, Any, Any]:
    """Gives an array sorted, the indices that sort it if they are wanted, and the ends and the count of its runs.

    A run has equal elements. The ends are at the start of a longer array.
    """
    x, order = sort(x, counting(x, x.shape[0], x.shape[0]) if keeps_order else None)
    ends, count = empty(x, tuple(x.shape), "uint64"), empty(x, (1,), "uint64")
    blocks, cells = _chain(x, x.shape[0], _slots(_SELECT_BYTES, x.dtype.itemsize), 2)
    _chained(kernel("run_ends", T=kind(x), F=ASCENDING)[blocks, THREADS], NOTHING, x, cells, ends, count)
    return x, order, ends, count


def describe_runs(x: Any, ends: Any) -> tuple[Any, Any]:
    """Gives the first element and the length of each run."""
    firsts, lengths = empty(x, tuple(ends.shape)), empty(ends, tuple(ends.shape))
    kernel("describe_runs", T=kind(x))(x, ends, firsts, lengths)
    return firsts, lengths


def sort(keys: Any, values: Any = None, length: int | None = None) -> tuple[Any, Any]:
    """Sorts keys, and any values with them, into new arrays. With a `length`, each row of it is sorted by itself."""
    length, arrays = length or keys.shape[0], [keys] if values is None else [keys, values]
    words = [tile_count(each.dtype.itemsize, 4) for each in arrays]
    slots = _SORT_SMALL_SLOTS if words == [1] else _slots(_SORT_WORDS, max(words))
    rows, blocks, bits = keys.shape[0] // length, _tiles(length, slots), 32 if length <= _MOST_NARROW else 64
    cells = zeros(keys, rows * (_SORT_HEAD + blocks) * 256, f"uint{bits}")
    generics = {"T": kind(keys), "O": ASCENDING, "C": f"DeviceAtomicU{bits}"}
    count, keys_pass, pairs_pass = _SORT_KERNELS[rows > 1]
    leading = (NOTHING, length) if rows > 1 else (NOTHING,)
    layers = tile_count(rows, _MOST_ALONG_Y)
    upper = (tile_count(rows, layers), layers)
    kernel(count, **generics)[(blocks_in_turn(keys) // (2 * rows) + 1, *upper), THREADS](*leading, keys, cells)
    launch = kernel(keys_pass, **generics) if values is None else kernel(pairs_pass, V=kind(values), **generics)
    spare = None
    for byte in range(keys.dtype.itemsize):
        outputs = spare or [empty(each, tuple(keys.shape)) for each in arrays]
        _chained(
            launch[(blocks, *upper), THREADS],
            *leading,
            byte,
            cells,
            *(each for pair in zip(arrays, outputs, strict=True) for each in pair),
        )
        spare, arrays = arrays if byte else None, outputs
    return arrays[0], None if values is None else arrays[1]


def counting(like: Any, size: int, length: int) -> Any:
    """Makes an array that numbers the elements of each of its rows, which have some length."""
    out = empty(like, (size,), "uint64")
    kernel("count_within")(length, out)
    return out


@with_replays
def count_between(x: Any, edges: Any) -> Any:
    """Counts the elements in each bin."""
    counts, launch = zeros(x, edges.shape[0] - 1, "uint64"), kernel("count_between", T=kind(x), E=kind(edges))
    launch[blocks_in_turn(x) // 2 + 1, THREADS](edges, x, counts)
    return counts
