"""Makes the loops that wait for other threads poll the panic flag.

A thread that panics just ends, so a loop that waits for it would otherwise hang. On the CPU device, the same poll lets
the block's other threads run.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Value, constant


def add_polls(module: Module, written: set[Value]) -> None:
    """Adds a poll to each loop that may wait. `written` has the kernel's parameters that point to outputs."""
    has_collectives = intrinsics.uses(module, intrinsics.Effect.COLLECTIVE)
    for function in module.definitions():
        flow = ControlFlow(function)
        dependence = _Dependence(flow, written, has_collectives)
        waiting = [header for header in flow.bodies if not dependence.ends_by_itself(header)]
        if waiting:
            builder = Builder.at_entry(function)
            iterations = builder.alloca(types.integer(32), 4)
            builder.store(constant(32, 0), iterations)
            for header in waiting:
                intrinsics.call(Builder(header.first_non_phi), "poll", types.void(), [iterations])


class _Dependence:
    """Follows data and control dependences backwards, to find whether a value comes from another thread."""

    def __init__(self, flow: ControlFlow, written: set[Value], has_collectives: bool) -> None:
        self.flow, self.written, self.has_collectives = flow, written, has_collectives
        self.independent: set[Value] = set()

    def ends_by_itself(self, header: Block) -> bool:
        """Tells whether no exit of a loop depends on another thread. Panics aside, there must be one."""
        body = self.flow.bodies[header]
        exits = [b for b in body if not body.issuperset(self.flow.successors[b]) and not self.flow.is_check(b)]
        if not exits:
            return not any(memory.synchronises(i) or memory.is_opaque_call(i) for b in body for i in b.instructions())
        deciding = [
            test
            for block in body
            if not self.flow.is_check(block) and (block in exits or self._skips(block, exits, header))
            for test in self._tests(block)
        ]
        return not self._depends_on_others(deciding)

    def _skips(self, block: Block, exits: list[Block], header: Block) -> bool:
        """Tells whether a block may decide if an exit is reached in an iteration."""
        latches = self.flow.latches(header)
        sometimes = [e for e in exits if not all(self.flow.dominates(e, latch) for latch in latches)]
        return block in self.flow.reaching(sometimes, stop=header)

    def _tests(self, block: Block) -> list[Value]:
        return [block.terminator.operand(0)] if len(self.flow.successors[block]) > 1 else []

    def _depends_on_others(self, values: list[Value]) -> bool:
        pending, seen = list(values), set(values)
        while pending:
            value = pending.pop()
            if value in self.independent or value.kind != Kind.INSTRUCTION:
                continue
            if self._comes_from_others(value):
                return True
            sources = value.operands + (self._choosers(value.block) if value.op == Op.PHI else [])
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        self.independent |= seen
        return False

    def _choosers(self, block: Block) -> list[Value]:
        """Gives the tests that decide by which edge a block is entered."""
        if block not in self.flow.dominator:
            return []
        latches = self.flow.latches(block)
        ways = [p for p in self.flow.predecessors[block] if p not in latches]
        between = self.flow.reaching(ways, stop=self.flow.dominator[block]) if len(ways) > 1 else set()
        if len(latches) > 1:
            between |= self.flow.reaching(latches, stop=block)
        return [test for b in between if not self.flow.is_check(b) for test in self._tests(b)]

    def _comes_from_others(self, value: Value) -> bool:
        """Tells whether an instruction's own result may have been written by another thread."""
        if memory.synchronises(value) or memory.is_opaque_call(value):
            return True
        if value.op != Op.LOAD:
            return False
        roots = memory.roots(value.operand(0))
        if any(root.op == Op.ALLOCA or not memory.is_traced(root) for root in roots):
            return self.has_collectives  # It may be a copy of what another thread wrote.
        return self.has_collectives and any(
            root in self.written
            or (root.kind != Kind.ARGUMENT and not (root.kind == Kind.GLOBAL and root.is_read_only))
            for root in roots
        )
