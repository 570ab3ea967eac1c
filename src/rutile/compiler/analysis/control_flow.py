"""Control flow within a function: dominators, loops, and the comparisons that hold on reaching a block."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value

_NEGATED = {
    Compare.EQ: Compare.NE,
    Compare.ULT: Compare.UGE,
    Compare.ULE: Compare.UGT,
    Compare.SLT: Compare.SGE,
    Compare.SLE: Compare.SGT,
}
_NEGATED |= {negated: plain for plain, negated in _NEGATED.items()}
_SWAPPED = {Compare.UGT: Compare.ULT, Compare.UGE: Compare.ULE, Compare.SGT: Compare.SLT, Compare.SGE: Compare.SLE}


class Guard(NamedTuple):
    """A comparison that holds. It is never one of the "greater" kinds."""

    predicate: Compare
    left: Value
    right: Value
    is_check: bool
    """Whether a thread panics if it does not hold, as with a bounds check."""


class ControlFlow:
    """The control-flow graph of a function, with its dominator tree and its natural loops. Changes outdate it."""

    def __init__(self, function: Value) -> None:
        self.entry = function.blocks[0]
        self.successors: dict[Block, list[Block]] = {}
        self.order: list[Block] = []
        """The reachable blocks, in reverse post-order."""
        self._visit(self.entry)
        self.order.reverse()
        self._number = {block: number for number, block in enumerate(self.order)}
        self.predecessors: dict[Block, list[Block]] = {block: [] for block in self.order}
        for block in self.order:
            for successor in self.successors[block]:
                self.predecessors[successor].append(block)
        self.dominator = self._dominators()
        self.returning = self.reaching(block for block in self.order if block.terminator.op == Op.RET)
        """The blocks from which the function can still return. The others lead only to panics or endless loops."""
        self._guards: dict[Block, list[Guard]] = {self.entry: []}

    def _visit(self, block: Block) -> None:
        self.successors[block] = block.successors
        for successor in self.successors[block]:
            if successor not in self.successors:
                self._visit(successor)
        self.order.append(block)

    def _dominators(self) -> dict[Block, Block]:
        """Gives each block's immediate dominator, by the iterative algorithm of Cooper, Harvey and Kennedy."""
        dominator, changed = {self.entry: self.entry}, True
        while changed:
            changed = False
            for block in self.order[1:]:
                common, *others = (p for p in self.predecessors[block] if p in dominator)
                for other in others:
                    while common != other:
                        if self._number[common] > self._number[other]:
                            common = dominator[common]
                        else:
                            other = dominator[other]
                changed |= dominator.get(block) != common
                dominator[block] = common
        return dominator

    def dominates(self, above: Block, block: Block) -> bool:
        while self._number[block] > self._number[above]:
            block = self.dominator[block]
        return block == above

    def precedes(self, first: Value, second: Value) -> bool:
        """Tells whether one instruction dominates another."""
        if first.block == second.block:
            return next(i for i in first.block.instructions() if i in (first, second)) == first
        return {first.block, second.block} <= self.dominator.keys() and self.dominates(first.block, second.block)

    def post_dominator(self, block: Block) -> Block | None:
        """Gives the nearest other block that every path from a block to a return passes, if there is one."""
        later = self._post_dominators.get(block, set()) - {block}
        return max(later, key=lambda each: len(self._post_dominators[each]), default=None)

    @functools.cached_property
    def _post_dominators(self) -> dict[Block, set[Block]]:
        """Gives all the post-dominators of each block that can return, by iterative data-flow analysis."""
        found = {block: set(self.returning) for block in reversed(self.order) if block in self.returning}
        has_changed = True
        while has_changed:
            has_changed = False
            for block, before in found.items():
                following = [found[each] for each in self.successors[block] if each in found]
                common = set.intersection(*following) if following else set()
                found[block] = common | {block}
                has_changed |= found[block] != before
        return found

    def reaching(self, ends: Iterable[Block], stop: Block | None = None) -> set[Block]:
        """Gives the blocks with a path to one of `ends`. Paths may start at `stop`, but not pass through it."""
        pending = list(ends)
        found = set(pending)
        while pending:
            if (block := pending.pop()) != stop:
                pending += [p for p in self.predecessors[block] if p not in found]
                found.update(self.predecessors[block])
        return found

    def latches(self, block: Block) -> list[Block]:
        """Gives the blocks that jump back to this one. It heads a loop if there are any."""
        return [p for p in self.predecessors.get(block, ()) if self._number[p] >= self._number[block]]

    @functools.cached_property
    def bodies(self) -> dict[Block, set[Block]]:
        """Gives the blocks of each loop, by its header. A loop comes before those inside it."""
        return {header: self.reaching(latches, header) for header in self.order if (latches := self.latches(header))}

    def is_innermost(self, header: Block) -> bool:
        return len(self.bodies[header] & self.bodies.keys()) == 1

    def is_check(self, block: Block) -> bool:
        """Tells whether all ways out of a block but one end in a panic."""
        return sum(not self._only_panics(successor) for successor in self.successors[block]) <= 1

    def _only_panics(self, block: Block) -> bool:
        if block in self.returning:
            return False
        pending, seen = [block], {block}
        while pending:
            if self.latches(current := pending.pop()):
                return False
            pending += [s for s in self.successors[current] if s not in seen]
            seen.update(self.successors[current])
        return True

    def guards(self, block: Block) -> list[Guard]:
        """Gives the comparisons that hold on reaching a block, from the branches that dominate it."""
        if block not in self.dominator:
            return []
        if block not in self._guards:
            above = self.dominator[block]
            own = list(self.edge_guards(above, block)) if self._has_one_entry(block) else []
            self._guards[block] = self.guards(above) + own
        return self._guards[block]

    def _has_one_entry(self, block: Block) -> bool:
        return [p for p in self.predecessors[block] if not self.dominates(block, p)] == [self.dominator[block]]

    def decisions(self, block: Block) -> Iterator[tuple[Block, Value, bool]]:
        """Yields each block whose way out is known on reaching this one, its test, and the value that the test had."""
        while block != self.entry:
            above = self.dominator[block]
            if above.terminator.op == Op.BR and len(ways := self.successors[above]) == 2 and self._has_one_entry(block):
                yield above, above.terminator.operand(0), block == ways[0]
            block = above

    def edge_guards(self, source: Block, target: Block) -> Iterator[Guard]:
        """Yields the comparisons that hold when a branch takes one of its edges."""
        branch, ways = source.terminator, self.successors[source]
        is_check = self.is_check(source) and not self._only_panics(target)
        if ways.count(target) > 1 or len(ways) < 2:
            return
        if branch.op == Op.BR:
            yield from self.implied(branch.operand(0), target == ways[0], is_check)
        elif branch.op == Op.SWITCH and target != ways[0]:
            yield Guard(Compare.EQ, branch.operand(0), branch.case_value(ways.index(target)), is_check)

    def implied(self, test: Value, holds: bool, is_check: bool = False) -> Iterator[Guard]:
        """Yields the comparisons that follow from a test's being true, or false."""
        op = test.op
        operands = test.operands if op else []
        if op == Op.ICMP:
            predicate = test.predicate if holds else _NEGATED[test.predicate]
            left, right = reversed(operands) if predicate in _SWAPPED else operands
            yield from _with_parts(Guard(_SWAPPED.get(predicate, predicate), left, right, is_check))
            if predicate in (Compare.EQ, Compare.NE) and (number := _number(right)) is not None:
                yield from self._chosen(left, number, predicate == Compare.EQ, is_check)
        elif op in (Op.AND if holds else Op.OR, Op.FREEZE):
            for operand in operands:
                yield from self.implied(operand, holds, is_check)
        elif op == Op.XOR and operands[1].constant == 1:
            yield from self.implied(operands[0], not holds, is_check)
        elif op in (Op.SELECT, Op.PHI):
            yield from self._chosen(test, holds, True, is_check)

    def _chosen(self, value: Value, number: int, equal: bool, is_check: bool) -> Iterator[Guard]:
        """Yields what follows if only one input of a select or a phi can be, or not be, `number`.

        This is how the guards are found that made an `Option` a `Some`.
        """
        if value.op == Op.SELECT:
            inputs = value.operands[1:]
        elif value.op == Op.PHI and not self.latches(value.block):
            inputs = value.operands
        else:
            return
        possible = [i for i, each in enumerate(inputs) if _number(each) is None or (_number(each) == number) == equal]
        if len(possible) != 1:
            return
        index, chosen = possible[0], inputs[possible[0]]
        if value.op == Op.SELECT:
            yield from self.implied(value.operand(0), index == 0, is_check)
        elif (source := value.incoming[index][1]) in self.dominator:
            found = [*self.guards(source), *self.edge_guards(source, value.block)]
            yield from (guard._replace(is_check=guard.is_check or is_check) for guard in found)
        if chosen.type.bits == 1:
            yield from self.implied(chosen, bool(number) == equal, is_check)
        else:
            yield from self._chosen(chosen, number, equal, is_check)


def _with_parts(guard: Guard) -> Iterator[Guard]:
    """Yields a guard, and the guards that LLVM merged into it.

    LLVM makes `a | b < 4` of `a < 4 && b < 4`, and `a | b == 0` of `a == 0 && b == 0`.
    """
    yield guard
    is_zero = guard.predicate == Compare.EQ and guard.right.constant == 0
    is_bound = is_zero or guard.predicate in (Compare.ULT, Compare.ULE)
    if is_bound and guard.left.op == Op.OR and not llvm.GetIsDisjoint(guard.left):
        for part in guard.left.operands:
            yield from _with_parts(guard._replace(left=part))


def _number(value: Value) -> int | None:
    return 0 if value.kind == Kind.NULL else value.constant
