"""The launch as a proof sees it: the thread's position, and what the launcher may be asked to check."""

from __future__ import annotations

import enum
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import WARP, Condition, Expression
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.intrinsics import MAX_BLOCK, MAX_GRID
from rutile.compiler.safety.algebra.terms import TRUE, NodeKind, Terms, Test, Varies, atom_of, number
from rutile.compiler.safety.syntactic.launch_classes import LaunchAssumptions, at_most

_LEAST_BLOCK = 4
"""A smaller block is never assumed along an axis that the kernel uses."""


class Cost(enum.IntEnum):
    """How many sensible launches an assumption rules out. A proof does without the costliest first."""

    UNUSED_AXIS = 0
    NO_WRAP = 1
    SMALL_BLOCK = 2
    ALONE = 3
    NOT_NEGATIVE = 4


ANY_COST = max(Cost)


class Assumption(NamedTuple):
    """Something that a proof may take to be true, if the launcher then checks it."""

    cost: Cost
    test: Test
    """True in every thread of a launch that meets the condition."""
    condition: Condition


class Input(NamedTuple):
    """The detail of a `NodeKind.INPUT`."""

    name: str
    """The name of an argument in messages. It is empty for a part of the launch's shape."""
    value: Expression | None
    """How the host finds it."""
    most: Expression | None = None
    """How the host finds its greatest value, if it differs between threads."""


class Launch:
    """The shape of a launch and one thread's position in it, as polynomials for each axis."""

    def __init__(self, terms: Terms, assumptions: LaunchAssumptions) -> None:
        self.terms, self.assumptions = terms, assumptions
        self.block_dim, self.grid_dim, self.thread, self.block = (list[Polynomial]() for _ in range(4))
        self.offered: dict[Test, Assumption] = {}
        """The assumptions about the launch's shape that a proof may adopt."""
        self.given: list[Test] = []
        """What the contract requires."""
        self._units: list[int] = []
        """For each axis, the atom that counts single threads."""
        for axis in range(3):
            is_thin = axis >= assumptions.domain or (axis > 0 and assumptions.is_flat)
            declared = 1 if is_thin else None
            if assumptions.block:
                declared = assumptions.block[axis]
            most = min(MAX_BLOCK[axis], assumptions.max_threads)
            if axis == 0 and assumptions.has_whole_warps:
                self._add_warps(most // WARP)
            else:
                self.block_dim.append(number(declared) if declared else self._extent(expr.block(axis), most))
                self.thread.append(self._place(expr.block(axis), self.block_dim[axis], Varies.THREAD))
                self._units.append(atom_of(self.thread[axis]))
            self.grid_dim.append(number(1) if is_thin else self._extent(expr.grid(axis), MAX_GRID[axis]))
            self.block.append(self._place(expr.grid(axis), self.grid_dim[axis], Varies.BLOCK))
            for level, extent in (("block", self.block_dim[axis]), ("grid", self.grid_dim[axis])):
                if assumptions.may_narrow(level, axis):
                    cost = Cost.UNUSED_AXIS if axis else Cost.ALONE
                    self._offer(cost, terms.at_most(extent, number(1)), at_most(level, axis, 1))
        (x, y, z), (width, height, _) = self.thread, self.block_dim
        self.rank = x + terms.product(width, y + terms.product(height, z))
        """The thread's number in its block."""
        self.warp = terms.quotient(self.rank, number(WARP))

    def _add_warps(self, most: int) -> None:
        """Describes the x axis by warps and lanes. With those as atoms, dividing by a warp leaves a polynomial."""
        on_host = expr.divide(expr.block(0), WARP)
        warps, lane = self._extent(on_host, most), self._place(WARP, number(WARP), Varies.THREAD)
        self.block_dim.append(warps * number(WARP))
        self.thread.append(self._place(on_host, warps, Varies.WARP) * number(WARP) + lane)
        self._units.append(atom_of(lane))

    def _extent(self, on_host: Expression, most: int) -> Polynomial:
        """Makes an atom for a size of the block or the grid."""
        return Polynomial.of(self.terms.fresh(NodeKind.INPUT, 1, most, Varies.LAUNCH, detail=Input("", on_host)))

    def _place(self, on_host: Expression, extent: Polynomial, varies: Varies) -> Polynomial:
        """Makes an atom for an index below an extent."""
        if (most := self.terms.range(extent)[1] - 1) == 0:
            return number(0)
        place = Polynomial.of(
            self.terms.fresh(NodeKind.INPUT, 0, most, varies, detail=Input("", None, expr.subtract(on_host, 1)))
        )
        self.terms.nodes[atom_of(place)].holds = (self.terms.less(place, extent),)
        return place

    def _offer(self, cost: Cost, test: Test, condition: Condition) -> None:
        if abs(test) != TRUE:
            self.offered.setdefault(test, Assumption(cost, test, condition))

    def global_index(self, axis: int) -> Polynomial:
        return self.block[axis] * self.block_dim[axis] + self.thread[axis]

    def is_thin(self, *axes: int) -> Test:
        """Tests whether the launch has one thread along these axes."""
        extents = (extents[axis] for axis in axes for extents in (self.block_dim, self.grid_dim))
        return self.terms.all(self.terms.at_most(extent, number(1)) for extent in extents)

    def note_strides(self, value: Polynomial) -> None:
        """Offers a limit on the block's size that the strides in an index suggest.

        `blockIdx_x() * 16 + threadIdx_x()` shows that blocks are meant to be at most 16 wide.
        """
        for axis, own in enumerate(self._units):
            if (own,) not in value:
                continue
            for monomial, stride in value.items():
                size, rest = divmod(abs(stride), abs(value[own,]))
                if len(monomial) == 1 and monomial not in self.thread[axis] and not rest and size >= _LEAST_BLOCK:
                    if self.terms.nodes[monomial[0]].varies != Varies.LAUNCH:
                        self._offer_block(axis, size)

    def note_writes(self, first: Polynomial, second: Polynomial) -> None:
        """Offers a limit on the block's size that the distance between two writes suggests.

        Writing both `s[t]` and `s[t + 256]` shows that blocks are meant to be at most 256 wide.
        """
        if (gap := (first - second).constant) and (unit := first.get((self._units[0],))) and gap % (unit * WARP) == 0:
            self._offer_block(0, abs(gap // unit))

    def _offer_block(self, axis: int, size: int) -> None:
        test = self.terms.at_most(self.block_dim[axis], number(size))
        self._offer(Cost.SMALL_BLOCK, test, at_most("block", axis, size))
