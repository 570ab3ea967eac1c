"""Walks from values to their operands or their users."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from rutile.compiler.llvm.values import Value


def reached(starts: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """Yields some values and all that can be reached from them, each once, and the nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        yield value
        fresh = [each for each in dict.fromkeys(neighbours(value)) if each not in seen]
        found += fresh
        seen.update(fresh)
