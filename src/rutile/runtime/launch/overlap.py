"""Makes a GPU's launches into a graph in which they overlap as far as their arrays allow.

Launches that share no written memory run side by side, and the others start early and wait inside the kernel. A launch
that leaves SMs idle lets the next start at once, which spends its wait in fetching the first of its weights into the
cache. A kernel that can load its weights before it waits does so if no earlier launch writes them. Around such
launches, each takes the SMs as the one before leaves them, so that memory is kept busy.
`crates/core/src/host/driver/overlap.rs` does the same for Rust hosts.
"""

from __future__ import annotations

import bisect
import collections
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

from rutile.bundle import requests
from rutile.bundle.targets import ALIGNMENT
from rutile.runtime.cuda import Gpu, GpuLaunch, graphs
from rutile.runtime.device.bound import Array
from rutile.runtime.launch import dependencies

_MOST_BYTES, _MOST_BYTES_OF_A_BLOCK = 2 << 20, 128 << 10
"""What one launch prefetches. A launch of few blocks reads little, however large its arrays are."""
_CACHE_BYTES = range(64 << 10, (1 << 20) + 1)
"""An input of such a size is prefetched even if it is written, since a cache of keys is written only in part."""


class _Written:
    """The memory that some launches may write, as spans in order that do not touch."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, low: int, high: int) -> None:
        first, last = bisect.bisect_left(self._edges, low), bisect.bisect_right(self._edges, high)
        self._edges[first:last] = [edge for edge, place in ((low, first), (high, last)) if place % 2 == 0]

    def overlaps(self, array: Array) -> bool:
        low, high = array.span()
        place = bisect.bisect_right(self._edges, low)
        return place % 2 == 1 or place < bisect.bisect_left(self._edges, high)


def make_graph(gpu: Gpu, launches: Sequence[GpuLaunch]) -> Any:
    """Gives an executable graph with the effect of the launches, made one after another."""
    enqueues, written, signal, loaded_early, is_all_known = [], _Written(), 0, False, True
    for launch in launches:
        code, arrays = launch.loaded.code, launch.bound.arrays
        words = collections.Counter(_prefetches(launch, written) if signal else {})
        early = [(p.request_slot, a) for p, a in arrays if is_all_known and p.request_slot in code.early_slots]
        ready = [slot for slot, array in early if slot and not written.overlaps(array)]
        words.update(dict.fromkeys(ready, requests.IS_READY))
        loads_early = bool(ready) and code.early_slots[0] in ready
        signal = _signal(launch, loads_early or loaded_early)
        if signal:
            words[next(each.request_slot for each in launch.loaded.kernel.parameters if each.request_slot)] += signal
        enqueues.append(functools.partial(_enqueue, launch, words))
        loaded_early, is_all_known = loads_early, is_all_known and code.is_confined
        for parameter, array in arrays:
            if parameter.writes and not array.is_empty:
                written.add(*array.span())
    with gpu.setting_up():
        return graphs.instantiate(enqueues, edges_of(launches))


def edges_of(launches: Sequence[GpuLaunch]) -> list[graphs.Edge]:
    waits = [launch.loaded.code.waits_at_start and graphs.has_programmatic_edges() for launch in launches]
    accesses = [dependencies.accesses_of(launch.loaded.code, launch.bound) for launch in launches]
    numbered = enumerate(dependencies.predecessors(accesses))
    return [graphs.Edge(before, after, waits[before] and waits[after]) for after, each in numbered for before in each]


def _signal(launch: GpuLaunch, is_among_early_loads: bool) -> int:
    """Gives the request by which a launch lets the next start, or 0."""
    if not launch.loaded.code.takes_requests:
        return 0
    if is_among_early_loads:
        return requests.SIGNALS_AT_START
    return requests.SIGNALS_AFTER_WAIT if math.prod(launch.shape.grid) <= launch.gpu.multiprocessors else 0


def _enqueue(launch: GpuLaunch, words: dict[int, int], stream: int) -> None:
    arguments = bytearray(launch.bound.buffer)
    for slot, request in words.items():
        struct.pack_into("<Q", arguments, slot, request)
    launch.gpu.launch(launch.loaded, launch.shape, arguments, [stream], ())


def _prefetches(launch: GpuLaunch, written: _Written) -> dict[int, int]:
    """Gives the bytes to prefetch of each of a launch's weights, by the slot of its request."""
    arrays = launch.bound.arrays if launch.loaded.code.takes_requests else []
    weights = sorted((_size(a), p.request_slot) for p, a in arrays if p.request_slot and _is_weight(a, written))
    room, counts = min(_MOST_BYTES, _MOST_BYTES_OF_A_BLOCK * math.prod(launch.shape.grid)), {}
    for done, (size, slot) in enumerate(weights):  # What a small one leaves of its share goes to the larger ones.
        counts[slot] = min(size, room // (len(weights) - done)) & -ALIGNMENT
        room -= counts[slot]
    return counts


def _size(array: Array) -> int:
    return math.prod(array.shape) * array.itemsize


def _is_weight(array: Array, written: _Written) -> bool:
    """Tells whether an input is dense and aligned, and may not be in the L2 cache already."""
    low, high = array.span()
    if array.is_empty or low != array.address or low % ALIGNMENT or high - low != _size(array):
        return False
    return high - low in _CACHE_BYTES or not written.overlaps(array)
