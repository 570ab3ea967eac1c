"""Makes a GPU's launches into a graph in which they overlap as far as their arrays allow.

Launches that share no written memory run side by side, and the others start early and wait inside the kernel. A launch
that leaves SMs idle lets the next start at once, which spends its wait in fetching the first of its weights into the
cache. `crates/core/src/host/driver/overlap.rs` does the same for Rust hosts.
"""

from __future__ import annotations

import collections
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from rutile.bundle.targets import ALIGNMENT
from rutile.runtime.cuda import Gpu, GpuLaunch, graphs
from rutile.runtime.device.bound import Array
from rutile.runtime.device.interface import Span
from rutile.runtime.launch import dependencies

_MOST_BYTES, _MOST_BYTES_OF_A_BLOCK = 2 << 20, 128 << 10
"""What one launch prefetches. A launch of few blocks reads little, however large its arrays are."""
_LETS_NEXT_START = 1 << 63


def make_graph(gpu: Gpu, launches: Sequence[GpuLaunch]) -> Any:
    """Gives an executable graph with the effect of the launches, made one after another."""
    enqueues, written, starts_early = [], collections.deque[Span](maxlen=dependencies.WINDOW), False
    for launch in launches:
        requests = _prefetches(launch, written) if starts_early else {}
        slots = [each.request_slot for each in launch.loaded.kernel.parameters if each.request_slot]
        if starts_early := launch.loaded.code.takes_requests and _is_small(launch):
            requests[slots[0]] = requests.get(slots[0], 0) | _LETS_NEXT_START
        enqueues.append(functools.partial(_enqueue, launch, requests))
        written.extend(array.span() for parameter, array in launch.bound.arrays if parameter.writes)
    with gpu.setting_up():
        return graphs.instantiate(enqueues, edges_of(launches))


def edges_of(launches: Sequence[GpuLaunch]) -> list[graphs.Edge]:
    waits = [launch.loaded.code.waits_at_start and graphs.has_programmatic_edges() for launch in launches]
    accesses = [dependencies.accesses_of(launch.loaded.code, launch.bound) for launch in launches]
    numbered = enumerate(dependencies.predecessors(accesses))
    return [graphs.Edge(before, after, waits[before] and waits[after]) for after, each in numbered for before in each]


def _is_small(launch: GpuLaunch) -> bool:
    return math.prod(launch.shape.grid) <= launch.gpu.multiprocessors


def _enqueue(launch: GpuLaunch, requests: dict[int, int], stream: int) -> None:
    arguments = bytearray(launch.bound.buffer)
    for slot, request in requests.items():
        struct.pack_into("<Q", arguments, slot, request)
    launch.gpu.launch(launch.loaded, launch.shape, arguments, [stream], ())


def _prefetches(launch: GpuLaunch, written: Iterable[Span]) -> dict[int, int]:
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


def _is_weight(array: Array, written: Iterable[Span]) -> bool:
    """Tells whether an input is dense and aligned, and no earlier launch has written it."""
    low, high = array.span()
    if array.is_empty or low != array.address or low % ALIGNMENT or high - low != _size(array):
        return False
    return not any(low < end and start < high for start, end in written)
