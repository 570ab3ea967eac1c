"""Rewrites each product whose instruction runs in the background as an issue, and hands its registers over and back.

An accumulator stays with the tensor cores from one product to the next, and round a loop. No wait is added yet.
"""

from __future__ import annotations

import functools

from rutile.compiler.llvm.values import Value
from rutile.compiler.tile.ir.asynchronous import FromAccumulator, IssueMma, MmaOperands, ToAccumulator, is_accumulator
from rutile.compiler.tile.ir.operations import Map, Mma, Operation, Phi, Tile, View, is_zero
from rutile.compiler.tile.ir.program import Loop, Program
from rutile.compiler.tile.ir.shared import LoadShared, SharedTile
from rutile.compiler.tile.passes.plan import Plan


def issue_asynchronously(plan: Plan) -> None:
    program, issues = plan.program, {}
    for product in program.all(Mma):
        if product.selected.is_asynchronous:
            assert isinstance(product.b, SharedTile)
            factors = MmaOperands(product.anchor, product.selected, product.a, product.b)
            accumulator = None if is_zero(product.accumulator) else product.accumulator
            issues[product] = IssueMma(product.anchor, product.type, factors, accumulator, layout=product.layout)
            program.insert_before(product, factors, issues[product])
            program.remove(product)
    program.replace_uses(issues)
    program.remove_dead_code()
    for loop in program.loops:
        for phi in program.phis(loop.header):
            merges, ends = loop_carried(program, loop, phi)
            if any(isinstance(tile, IssueMma) for tile in ends):
                for merge in merges:
                    merge.is_accumulator = True
    _mark_conditional_updates(program)
    _Handovers(program).run()


def _mark_conditional_updates(program: Program) -> None:
    """Leaves an accumulator with the tensor cores on the path that skips an update, such as a conditional rescale."""
    users = program.users()
    for issue in program.all(IssueMma):
        phi = issue.accumulator
        if isinstance(phi, Phi) and users[phi] == [issue] and any(map(is_accumulator, phi.incoming)):
            phi.is_accumulator |= phi.block not in program.flow.bodies


def loop_carried(program: Program, loop: Loop, phi: Phi) -> tuple[list[Phi], list[Tile]]:
    """Follows a header's phi backwards from the latches. Gives the phis on the way, and the tiles beyond them."""
    merges, ends = [phi], list[Tile]()
    pending = [tile for tile, block in zip(phi.incoming, phi.blocks, strict=True) if block in loop.latches]
    while pending:
        tile = pending.pop()
        if tile in merges or tile in ends:
            continue
        if isinstance(tile, Phi) and tile.block != loop.header and program.loop_of(tile.block) is loop:
            merges.append(tile)
            pending += tile.incoming
        else:
            ends.append(tile)
    return merges, ends


class _Handovers:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._taken: dict[Tile, list[FromAccumulator]] = {}
        self._output: list[Operation] = []

    def run(self) -> None:
        program = self.program
        for block, operations in program.blocks.items():
            self._output = []
            for operation in operations:
                if isinstance(operation, MmaOperands):  # The accumulator is handed over before the factors are made.
                    issue = next(
                        each for each in operations if isinstance(each, IssueMma) and each.factors is operation
                    )
                    issue.accumulator = issue.accumulator and self._given(issue.accumulator, issue.anchor)
                if not isinstance(operation, Phi | IssueMma):
                    operation.replace_operands(functools.partial(self._held, anchor=operation.anchor))
                self._output.append(operation)
            for successor in dict.fromkeys(program.flow.successors[block]):
                for phi in program.phis(successor):
                    index, hand_over = phi.blocks.index(block), self._given if phi.is_accumulator else self._held
                    phi.incoming[index] = hand_over(phi.incoming[index], block.terminator)
            program.blocks[block] = self._output

    def _given(self, tile: Tile, anchor: Value) -> Tile:
        if is_accumulator(tile):
            return tile
        self._output.append(given := ToAccumulator(anchor, tile.type, tile, layout=tile.layout))
        return given

    def _held(self, tile: Tile, anchor: Value) -> Tile:
        if not is_accumulator(tile):
            return tile
        earlier = self._taken.setdefault(tile, [])
        for taken in earlier:
            if self.program.flow.dominates(taken.block, anchor.block):
                return taken
        earlier.append(FromAccumulator(anchor, tile.type, tile, layout=tile.layout))
        self._output.insert(self._before_shared_loads(anchor), earlier[-1])
        return earlier[-1]

    def _before_shared_loads(self, anchor: Value) -> int:
        """Gives the place before the loads from shared memory that were just added for an operation's other operands.

        The wait for a product goes there. ptxas moves no load across a wait, so an earlier load holds its registers
        for longer, and attention's gradient of keys then spills in its loop.
        """
        place = len(self._output)
        for index, operation in reversed(list(enumerate(self._output))):
            if operation.anchor != anchor or not isinstance(operation, LoadShared | View | Map):
                break
            if isinstance(operation, LoadShared):
                place = index
        return place
