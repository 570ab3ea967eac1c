"""Warpgroups take turns with the tensor cores, so that one multiplies while another does the work in between.

That pays in a loop whose last product needs the result of its first, as attention's does. A warpgroup takes the turn
before the last product, keeps it into the next round, and passes it on once it has started the first. If the last
product is put off, the turn covers the place where both start.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.tile.hopper import wgmma
from rutile.compiler.tile.hopper.emitter import GROUP, GROUP_BITS, Emitter
from rutile.compiler.tile.hopper.plan import Assignment
from rutile.compiler.tile.ir import Tile
from rutile.compiler.tile.linear import Linear, bits_of

_FIRST_BARRIER = 2


def _needs(tile: Tile, other: Tile, seen: set[Tile]) -> bool:
    """Within one round."""
    if tile in seen:
        return False
    seen.add(tile)
    return tile is other or any(_needs(operand, other, seen) for operand in tile.operands)


def staggered_loops(assignment: Assignment) -> Iterator[tuple[Block, Tile, Tile]]:
    """Each such loop's header, with its first and its last product."""
    program = assignment.program
    for header, body in program.flow.bodies.items():
        within = [
            t for t, product in assignment.products.items() if t.anchor.block in body and wgmma.is_used_by(product)
        ]
        is_innermost = body.isdisjoint(program.flow.bodies.keys() - {header})
        always = all(program.flow.dominates(t.anchor.block, b) for t in within for b in program.flow.latches(header))
        carried = {tile for tile in program.of_kind("phi") if tile.anchor.block == header}
        if within and is_innermost and always and any(_needs(o, within[0], carried) for o in within[-1].operands[:2]):
            yield header, within[0], within[-1]


class Turns:
    def __init__(self, emitter: Emitter, assignment: Assignment, wanted: bool) -> None:
        self.emitter, self.program = emitter, assignment.program
        self._groups = emitter.consumers // GROUP
        self._loops = list(staggered_loops(assignment)) if wanted and self._groups > 1 else []
        self._calls: list[Value] = []
        self.put_off: set[Block] = set()
        """The headers of the loops whose last product is put off."""

    def _signal(self, name: str, following: int) -> None:
        emitter, builder = self.emitter, self.emitter.builder
        group = emitter.warp_part(Linear([*[0] * GROUP_BITS, *bits_of(self._groups - 1)]))
        group = builder.binary(
            Op.AND, builder.binary(Op.ADD, group, constant(32, following)), constant(32, self._groups - 1)
        )
        barrier = builder.binary(Op.ADD, group, constant(32, _FIRST_BARRIER))
        self._calls.append(emitter.call(name, None, [barrier, constant(32, 2 * GROUP)]))

    def before(self, product: Tile) -> None:
        if any(product is (first if header in self.put_off else last) for header, first, last in self._loops):
            self._signal("sync_group", 0)

    def after(self, product: Tile) -> None:
        if any(product is first for _, first, _ in self._loops):
            self._signal("arrive_group", 1)

    def on_edge(self, source: Block, target: Block) -> None:
        dominates = self.program.flow.dominates
        for header, first, last in (loop for loop in self._loops if loop[0] not in self.put_off):
            body = self.program.flow.bodies[header]
            if source not in body and target == header:
                self._signal("sync_group", 0)
            is_held = dominates(last.anchor.block, source) or not dominates(first.anchor.block, source)
            if source in body and target not in body and is_held:
                self._signal("arrive_group", 1)

    def settle(self) -> None:
        """A warpgroup must not wait for the others at a barrier while they wait for its turn to end."""
        bodies = (self.program.flow.bodies[header] for header, _, _ in self._loops)
        if any(self.emitter.blocks_with_barriers & body for body in bodies):
            for call in self._calls:
                call.erase()
            self._loops = []

    def start(self) -> Iterator[tuple[Value, Value]]:
        """The last warpgroup gives the first its turn. Gives that condition and that call."""
        if self._loops:
            emitter = self.emitter
            is_last = emitter.builder.compare(
                Compare.UGE, emitter.first_thread, constant(32, emitter.consumers - GROUP)
            )
            self._signal("arrive_group", 1)
            yield is_last, self._calls[-1]
