"""Works out which launches of a recording must wait for which, from what each reads and writes.

    0: a = f(x)      0 ─┐
    1: b = g(x)      1 ─┴─► 2 ─► 3      Launch 3 must follow 0 and 1 too, but it does so through 2.
    2: c = h(a, b)
    3: x = k(c)

`crates/core/src/host/driver/dependencies.rs` does the same for Rust hosts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rutile.bundle.model import Code
from rutile.runtime.device.bound import Bound

WINDOW = 1024
"""After so many launches, one follows all before it. That keeps the time to plan in proportion to their number."""


class Access(NamedTuple):
    """The bytes that an array spans."""

    low: int
    high: int
    writes: bool


def accesses_of(code: Code, bound: Bound) -> list[Access] | None:
    if not code.is_confined:
        return None
    return [Access(*array.span(), parameter.writes) for parameter, array in bound.arrays if not array.is_empty]


def stages(launches: Sequence[Sequence[Access] | None]) -> list[list[int]]:
    """Puts launches into as few groups as may run one after another, with a barrier between them and none within."""
    depths: list[int] = []
    groups: list[list[int]] = []
    for number, earlier in enumerate(predecessors(launches)):
        depths.append(depth := max((depths[each] + 1 for each in earlier), default=0))
        if depth == len(groups):
            groups.append([])
        groups[depth].append(number)
    return groups


def predecessors(launches: Sequence[Sequence[Access] | None]) -> Iterator[list[int]]:
    """Yields the earlier launches that each must follow, but for those that it follows through another.

    None stands for a launch that may touch anything. It follows all before it, and all after it follow it.
    """
    numbered = [(*access, number) for number, accesses in enumerate(launches) for access in accesses or ()]
    lows, highs, writes, owners = np.array(numbered, np.uint64).reshape(-1, 4).T
    start, has_barrier = 0, False
    ancestors: list[int] = []  # For each launch from `start` on, a bit for itself and for each that it follows.
    for number, accesses in enumerate(launches):
        is_barrier = accesses is None or number - start == WINDOW
        conflicts = np.full(number - start, is_barrier)
        earlier = slice(*np.searchsorted(owners, np.array([start, number], np.uint64)))
        for access in accesses or ():
            overlaps = (lows[earlier] < access.high) & (access.low < highs[earlier])
            conflicts[owners[earlier][overlaps & (access.writes | (writes[earlier] != 0))] - start] = True
        conflicts[:1] |= has_barrier
        direct, followed = [], 0
        for other in np.flatnonzero(conflicts)[::-1].tolist():
            if not followed >> other & 1:
                direct.append(start + other)
                followed |= ancestors[other]
        yield direct[::-1]
        if is_barrier:
            start, has_barrier, ancestors, followed = number, True, [], 0
        ancestors.append(followed | 1 << number - start)
