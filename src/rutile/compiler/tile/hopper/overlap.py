"""Starts a loop's last product a round late, just behind the first, so that it runs beside the work between them.

In attention, the weights of one round meet their values during the next round's softmax. The loop carries the product's
operands in place of its result, and the way out of the loop does the product that is left.
"""

from __future__ import annotations

from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Compare, Value, constant, undefined
from rutile.compiler.tile.emitter import Registers, Shared
from rutile.compiler.tile.hopper.emitter import Emitter
from rutile.compiler.tile.hopper.plan import Assignment
from rutile.compiler.tile.hopper.wgmma import Issue, describe, is_zero
from rutile.compiler.tile.ir import Tile, beneath


def way_out(assignment: Assignment, header: Block, first: Tile, last: Tile, total: Tile) -> Block | None:
    """The block that follows the loop, if its last product can be put off. `total` is the phi that it adds to."""
    program, flow = assignment.program, assignment.program.flow
    body = program.flow.bodies[header]
    exits = [(block, to) for block in body for to in flow.successors[block] if to not in body and to in flow.returning]
    is_last = flow.latches(header) == [last.anchor.block] and assignment.users[last] == [total]
    if not is_last or len(exits) != 1 or flow.dominates(first.anchor.block, exits[0][0]):
        return None
    after_first = program.tiles[program.tiles.index(first) + 1 :]
    is_needed_late = all(
        block not in body or (reader in after_first and flow.dominates(first.anchor.block, block))
        for block, reader in assignment.readers(total)
    )
    return exits[0][1] if is_needed_late and _operands_last(assignment, last, body) else None


def _operands_last(assignment: Assignment, last: Tile, body: set[Block]) -> bool:
    """A must be in registers, and B in a stage of the loop's own, since the scratch space is soon used again."""
    (b, onto), product = beneath(last.operands[1]), assignment.products[last]
    boxes, has_a = assignment.streams.get(b), assignment.layouts.get(last.operands[0]) == product.a
    if boxes is None or b.anchor.block not in body or not has_a or beneath(last.operands[0])[0] in assignment.streams:
        return False
    adds_to_nothing = is_zero(last.operands[2])
    return not adds_to_nothing and bool(
        describe(last, product, 1, Shared(b.origin, boxes.place, boxes.row_bytes).through(onto))
    )


class Late:
    """A product that is put off."""

    def __init__(self, emitter: Emitter, header: Block, first: Tile, last: Tile, total: Tile, after: Block) -> None:
        self.emitter, self.header, self.first, self.last, self.total, self.after = (
            emitter,
            header,
            first,
            last,
            total,
            after,
        )
        self._sites: list[tuple[Value, Registers]] = []
        self._issue: Issue | None = None

    def leave_room(self, before: Registers) -> Registers:
        """Marks a place to start it. Gives stand-ins for its result."""
        commit = self.emitter.call("wgmma_commit")
        self._sites.append((commit, {p: self.emitter.builder.freeze(value) for p, value in before.items()}))
        return self._sites[-1][1]

    def put_off(self, issue: Issue, entries: list[Block]) -> None:
        """At the end of a round, when the last round's has finished."""
        head, latch = Builder(next(self.header.instructions())), self.last.anchor.block
        issue.carry(
            lambda value: head.phi(value.type, [(value, latch), *((undefined(value.type), b) for b in entries)])
        )
        for (
            word
        ) in issue.words:  # Last round's stay alive up to here, so that this round's cannot take their registers.
            self.emitter.call("wgmma_give_operand", word.type, [word])
        self._issue = issue

    def fill_in(self, before: Registers, stage: Value) -> None:
        """Starts it at each place, unless no round has run, as a negative `stage` shows. This splits blocks."""
        assert self._issue is not None
        for commit, results in self._sites:
            head, tail = control.split_before(commit), commit.block
            body, skip = (Builder.in_new_block(commit.function) for _ in range(2))
            head.branch_if(head.compare(Compare.SGE, stage, constant(32, 0)), body.block, skip.block)
            body.take_line_of(self.last.anchor)
            self.emitter.builder = body
            after, merge = self._issue.run(before), Builder(commit)
            # Each path has its own commit. For one that they shared, ptxas would add a product of nothing to both.
            for self.emitter.builder in (body, skip):
                self.emitter.call("wgmma_commit")
                self.emitter.builder.branch(tail)
            for position, stand_in in results.items():
                stand_in.erase(
                    merge.phi(stand_in.type, [(after[position], body.block), (before[position], skip.block)])
                )
            commit.erase()
