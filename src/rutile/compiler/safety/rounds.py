"""Where a symbolic thread is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rutile.compiler.analysis.loops import Loop
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.safety.terms import FALSE, Test


class Point(NamedTuple):
    route: frozenset[Test]
    """A thread that neither panics nor loops forever gets here if, and only if, all of these are true."""
    known: frozenset[Test]
    """What else is true of a thread that got here, such as its bounds checks."""

    @property
    def is_possible(self) -> bool:
        """If not, every thread on this route has panicked."""
        return FALSE not in self.known


class Arrival(NamedTuple):
    round: Round
    source: Block
    point: Point


@dataclass(eq=False)
class Round:
    """One round of a loop, or the kernel's body."""

    outer: Round | None
    loop: Loop | None
    start: Point
    counter: int = 0
    """The atom that numbers it, if it stands for any round."""
    previous: Round | None = None
    values: dict[Value, Polynomial] = field(default_factory=dict)
    points: dict[Block, Point | None] = field(default_factory=dict)
    edges: dict[tuple[Block, Block], list[Arrival]] = field(default_factory=dict)
    inner: dict[Loop, list[Round]] = field(default_factory=dict)
    exits: list[tuple[Arrival, Block]] | None = None

    def outwards(self) -> Iterator[Round]:
        round: Round | None = self
        while round:
            yield round
            round = round.outer

    @property
    def counters(self) -> frozenset[int]:
        return frozenset(round.counter for round in self.outwards() if round.counter)
