"""Keeps values in variables while a function's blocks are relinked. LLVM then makes phis of them again."""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Block, Op, Value, undefined


class _Variable(NamedTuple):
    slot: Value
    writers: set[Block]
    readers: set[Block]
    is_phi: bool


class Variables:
    def __init__(self, function: Value) -> None:
        self._function, self._entry = function, function.blocks[0]
        self._all: list[_Variable] = []

    def new(self, kind: Type) -> Value:
        first = next(self._entry.instructions(), None)
        return (Builder(first) if first else Builder.at_end(self._entry)).alloca(kind, 8)

    def demote_phis(self, blocks: list[Block]) -> None:
        for block in blocks:
            for phi in [each for each in block.instructions() if each.op == Op.PHI]:
                slot, incoming, builder = self.new(phi.type), phi.incoming, Builder(block.first_non_phi)
                self._all.append(_Variable(slot, {source for _, source in incoming}, {block}, True))
                value = builder.load(phi.type, slot)
                builder.store(undefined(phi.type), slot)
                for each, source in incoming:
                    Builder(source.terminator).store(each, slot)
                phi.erase(value)

    def repair(self) -> None:
        """Passes through a variable each value that no longer dominates a use."""
        flow = ControlFlow(self._function)
        above = {flow.entry: 1}  # The dominators of each block, as bits.
        for n, block in enumerate(flow.order[1:], 1):
            above[block] = above[flow.dominator[block]] | 1 << n
        broken = []
        for n, block in enumerate(flow.order):
            for value in block.instructions():
                if users := [user for user in value.users if not above.get(user.block, -1) >> n & 1]:
                    broken.append((value, users))
        for value, users in broken:
            slot = self.new(value.type)
            self._all.append(_Variable(slot, {value.block}, {user.block for user in users}, False))
            Builder(value.following).store(value, slot)
            for user in users:
                loaded = Builder(user).load(value.type, slot)
                for index, operand in enumerate(user.operands):
                    if operand == value:
                        user.set_operand(index, loaded)

    def forget_at(self, start: Block, header: Block, body: set[Block], in_lockstep: bool) -> None:
        """Undefines what a loop writes, where each iteration starts. Otherwise it would all take registers throughout.

        In lockstep, a thread that has left the loop still goes round, and must keep what it will read afterwards.
        """
        builder = Builder(start.terminator)
        for slot, writers, readers, is_phi in self._all:
            is_carried = (is_phi and header in readers) or (in_lockstep and not readers <= body)
            if not is_carried and not writers.isdisjoint(body):
                builder.store(undefined(slot.allocated_type), slot)
