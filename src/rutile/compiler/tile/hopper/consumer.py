"""The consumers' code: the portable lowering, with streams for loads and products that run in the background.

A product is waited for only when something needs its result, or where paths meet. Until then it holds on to the stages
that it reads. A loop's last product stays in flight into the next round.
"""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Value, constant
from rutile.compiler.tile import gpu
from rutile.compiler.tile.emitter import Registers, Shared
from rutile.compiler.tile.hopper import wgmma
from rutile.compiler.tile.hopper.emitter import Emitter
from rutile.compiler.tile.hopper.overlap import Late, way_out
from rutile.compiler.tile.hopper.plan import Assignment
from rutile.compiler.tile.hopper.rings import Ring
from rutile.compiler.tile.hopper.stores import Stores
from rutile.compiler.tile.hopper.turns import Turns, staggered_loops
from rutile.compiler.tile.ir import Tile, beneath
from rutile.compiler.tile.linear import Linear


class _Flight(NamedTuple):
    """A product that may not have finished."""

    result: Tile
    reads: list[Ring]
    releases: dict[Ring, Value]
    """The stages that wait only for it."""


class Lowering(gpu.Lowering):
    emitter: Emitter
    assignment: Assignment

    def __init__(self, assignment: Assignment, emitter: Emitter, rings: list[Ring], turns: bool, overlap: bool) -> None:
        super().__init__(assignment, emitter)
        self.rings, self.stores, self.turns = rings, Stores(emitter), Turns(emitter, assignment, turns)
        self._stages: dict[Ring, Value] = {}
        self._flights: list[_Flight] = []
        self._flights_after: dict[Block, list[_Flight]] = {}
        self._in_cores = {tile for tile, product in assignment.products.items() if wgmma.is_used_by(product)}
        """The tiles whose registers belong to the tensor cores, until they are taken."""
        self._carried: dict[Block, tuple[Tile, _Flight]] = {}
        """By a loop's header: its last product, and what that is in the next round."""
        for header in self.program.flow.bodies:
            self._carry(header)
        self._reads_registers: set[Tile] = set()
        """The products that cannot stay in flight round a loop, where their A would be overwritten."""
        self._late: list[Late] = []
        self._completed: dict[tuple[Tile, bool], Registers] = {}
        """The total of a product that is put off, within its loop and after it."""
        for header, first, last in staggered_loops(assignment) if overlap else ():
            product, flight = self._carried.get(header, (None, None))
            if product is last and flight and (after := way_out(assignment, header, first, last, flight.result)):
                self._late.append(Late(emitter, header, first, last, flight.result, after))
                self.turns.put_off.add(header)

    def _rings_under(self, product: Tile) -> list[Ring]:
        bases = {beneath(operand)[0] for operand in product.operands[:2]}
        return [ring for ring in self.rings if bases & ring.loads.keys()]

    def _carry(self, header: Block) -> None:
        program, layouts = self.program, self.assignment.layouts
        latches, body, sums = program.flow.latches(header), program.flow.bodies[header], {}
        for phi in (phi for phi in program.of_kind("phi") if phi.anchor.block == header and len(latches) == 1):
            product = phi.operands[phi.blocks.index(latches[0])]
            if product in self._in_cores and product.kind == "mma" and layouts[product] == layouts[phi]:
                sums[product] = phi
        self._in_cores.update(sums.values())
        last = [tile for tile in program.of_kind("mma") if tile.anchor.block in body][-1:]
        if last and last[0] in sums:
            rings, head = self._rings_under(last[0]), Builder(next(header.instructions()))
            owed = {ring: head.phi(self.emitter.word) for ring in rings if ring.block in body}
            self._carried[header] = last[0], _Flight(sums[last[0]], rings, owed)

    def _blocks_with_reserve(self) -> set[Block]:
        return set(self.program.flow.order)

    def _finish(self, left: int = 0) -> None:
        """Waits for all products but the latest few."""
        if (count := len(self._flights) - left) > 0:
            self.emitter.call("wgmma_wait", None, [constant(32, left)])
            for flight in self._flights[:count]:
                for ring, stage in flight.releases.items():
                    ring.release(stage)
            self._flights = self._flights[count:]

    def _release(self, ring: Ring) -> None:
        """A flight that came round a loop reads an earlier stage of that loop's rings, and not this one."""
        for index, flight in reversed(list(enumerate(self._flights))):
            if ring in flight.reads and ring not in flight.releases:
                self._flights[index] = flight._replace(releases=flight.releases | {ring: self._stages[ring]})
                return
        ring.release(self._stages[ring])

    def _meet(self, blocks: list[Block]) -> list[_Flight]:
        """Only what is in flight on all paths stays so."""
        common = self._flights_after[blocks[0]]
        while any(self._flights_after[block][-len(common) :] != common for block in blocks if common):
            common = common[1:]
        for block in blocks:
            self.emitter.move_to(block.terminator)
            self._flights = self._flights_after[block]
            self._finish(len(common))
        return list(common)

    def _catch_up(self, late: Late, is_inside: bool) -> None:
        self._completed[late.total, is_inside] = late.leave_room(self.values[late.total])
        self._flights.append(self._carried[late.header][1])

    def _enter(self, block: Block) -> None:
        before = self.program.flow.predecessors[block]
        self._flights = self._meet(before) if before and block not in self.program.flow.bodies else []
        self.emitter.move_to(self._firsts[block])
        if block in self._carried and block not in self.turns.put_off:
            self._flights.append(self._carried[block][1])
        for late in (late for late in self._late if late.after == block):
            self._catch_up(late, False)
        if len(before) == 1:
            self.turns.on_edge(before[0], block)
        for ring in self.rings:
            if ring.ends_before(block):
                self._release(ring)
        if block not in self.program.flow.returning:  # The thread is about to exit.
            self._finish()

    def _leave(self, block: Block) -> None:
        flow = self.program.flow
        for ring in self.rings:
            if ring.ends_with(block, None):
                self._release(ring)
        following = flow.successors[block]
        if len(following) == 1 and following[0] in self.program.flow.bodies:
            product, carried = self._carried.get(following[0], (None, None))
            stays = bool(self._flights) and self._flights[-1].result is product and block in flow.latches(following[0])
            stays = stays and carried is not None and self._flights[-1].releases.keys() <= carried.releases.keys()
            stays = stays and product not in self._reads_registers
            self._finish(int(stays))
            for ring, owed in carried.releases.items() if carried else ():
                add_incoming(owed, (self._flights[-1].releases if stays else {}).get(ring) or constant(32, -1), block)
            self.turns.on_edge(block, following[0])
        elif not following:
            self._finish()
        self._flights_after[block] = self._flights

    def run(self) -> None:
        # Code goes before an instruction, so these must be known before any is added.
        self._firsts = {block: block.first_non_phi for block in self.program.flow.order}
        super().run()
        for late in self._late:
            late.fill_in(self.values[late.total], next(iter(self._carried[late.header][1].releases.values())))

    def _visit(self, tile: Tile) -> None:
        for ring in (ring for ring in self.rings if ring.last is tile):
            self.emitter.move_to(tile.anchor)
            self._stages[ring], places = ring.acquire()
            self.in_shared |= places
        super()._visit(tile)
        for ring in self.rings:
            if ring.ends_with(tile.anchor.block, tile):
                self._release(ring)

    def _compute(self, tile: Tile, layout: Linear) -> Registers:
        if tile in self.assignment.streams:
            return self.emitter.read_all(tile, self.in_shared[tile], layout)
        return super()._compute(tile, layout)

    def _raw(self, tile: Tile) -> Registers:
        for late in (late for late in self._late if late.total is tile):
            return self._completed[tile, self.emitter.builder.block in self.program.flow.bodies[late.header]]
        return self.values[tile]

    def _held(self, tile: Tile) -> Registers:
        if tile not in self._in_cores:
            return self.values[tile]
        results = [flight.result for flight in self._flights]
        if tile in results:
            self._finish(len(results) - 1 - results.index(tile))
        later, name = constant(32, len(self._flights)), f"wgmma_take_{tile.element}"
        return {p: self.emitter.call(name, tile.register, [value, later]) for p, value in self._raw(tile).items()}

    def _given(self, tile: Tile, layout: Linear) -> Registers:
        """A tile's registers, for the tensor cores."""
        if tile in self._in_cores and self.assignment.layouts[tile] == layout:
            return self._raw(tile)
        name = f"wgmma_give_{tile.element}"
        return {p: self.emitter.call(name, tile.register, [value]) for p, value in self.get(tile, layout).items()}

    def _arrive(self, phi: Tile, operand: Tile) -> Registers:
        layout = self.assignment.layouts[phi]
        return self._given(operand, layout) if phi in self._in_cores else self.get(operand, layout)

    def _at_hand(self, tile: Tile, side: int) -> Registers | Shared | None:
        if tile not in self._in_cores or side == 0:
            return super()._at_hand(tile, side)
        base, onto = beneath(tile.operands[side])
        shared = self.in_shared[base].through(onto) if base in self.in_shared else None
        return shared if shared and wgmma.describe(tile, self.assignment.products[tile], side, shared) else None

    def _place_operand(self, product: Tile, side: int, offset: int) -> Shared:
        if product not in self._in_cores:
            return super()._place_operand(product, side, offset)
        base, onto = beneath(product.operands[side])
        start, layouts = self.emitter.allocate(offset, self._footprint(base)), self.assignment.products[product]
        places = (
            Shared(start, *each) for each in wgmma.places(product, side, base, onto, self.assignment.natural(base))
        )
        return next(shared for shared in places if wgmma.describe(product, layouts, side, shared.through(onto)))

    def _multiply(self, tile: Tile) -> Registers:
        if tile not in self._in_cores:
            return super()._multiply(tile)
        product, before = self.assignment.products[tile], tile.operands[2]
        totals = None if wgmma.is_zero(before) else self._given(before, product.total)
        sources, uses_scratch = self._sources(tile)
        issue = wgmma.Issue(self.emitter, tile, product, sources)
        for late in (late for late in self._late if late.last is tile):
            assert totals is not None and not uses_scratch
            self._finish()
            flow = self.program.flow
            late.put_off(issue, [block for block in flow.predecessors[late.header] if block != tile.anchor.block])
            self._flights.append(_Flight(tile, self._rings_under(tile), {}))
            return totals
        self.turns.before(tile)
        result = issue.run(totals)
        self.emitter.call("wgmma_commit")
        self._flights.append(_Flight(tile, self._rings_under(tile), {}))
        for late in (late for late in self._late if late.first is tile):
            self._catch_up(late, True)
        self.turns.after(tile)
        self._reads_registers |= {tile} if issue.words else set()
        if uses_scratch or any(beneath(operand)[0] in self._parked for operand in tile.operands[:2]):
            self._finish()  # The next barrier may be followed by a write there.
        return result

    def _emit(self, tile: Tile, layout: Linear) -> None:
        if not (boxes := self.assignment.store_boxes(tile, layout)):
            return super()._emit(tile, layout)
        if self._must_wait(tile):
            self.emitter.call("wait_stores", None, [constant(32, 0)])
            self.emitter.barrier()
        self.notes[tile] = f"{self.assignment.describe(tile)}; by TMA"
        return self.stores.store(boxes, layout, self.get(tile.operands[0], layout))

    def panics(self) -> list[Value]:
        return [call for call in intrinsics.calls(self.program.module, "panic") if call.block in self._firsts]
