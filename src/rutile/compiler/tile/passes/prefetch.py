"""Software pipelining: the threads fill a loop's ring for themselves, some iterations ahead.

The loop keeps its own induction variables, and a second set runs ahead of them. For that, the scalar code that gives
the loads' addresses is copied. So are the tests of all the loop's exits, and a load starts only if its iteration will
reach it, because LLVM may have simplified its mask on the strength of those tests. With S stages:

    before the loop   start the loads of iterations 0 to S - 2
    in iteration i    wait for iteration i; barrier; start iteration i + S - 1 in the stage that i - 1 has left
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.asynchronous import (
    Acquire,
    CommitCopies,
    CopyAsync,
    KnownStage,
    Ring,
    StartRing,
    WaitCopies,
)
from rutile.compiler.tile.ir.operations import Operation, Tile
from rutile.compiler.tile.ir.program import Loop, Program
from rutile.compiler.tile.ir.shared import Barrier
from rutile.compiler.tile.passes.plan import Plan
from rutile.compiler.tile.passes.thread_copies import rematerialize_indices

Variables = dict[Value, Value]
"""The value that each phi of a loop's header has in one iteration."""


def prefetch_loads(plan: Plan) -> None:
    for acquire in plan.program.all(Acquire):
        _Prefetcher(plan, acquire).run()


def can_run_ahead(program: Program, loop: Loop, values: Iterable[Value]) -> bool:
    """Tells whether some values, and the tests of a loop's exits, can be computed for a later iteration."""
    is_simple = loop.is_innermost and len(loop.entries) == len(loop.latches) == 1
    return is_simple and _variables_needed(loop, [*values, *_exit_tests(program, loop)]) is not None


def next_stage(builder: Builder, ring: Ring, stage: Value) -> Value:
    following = builder.binary(Op.ADD, stage, constant(32, 1))
    return builder.select(builder.compare(Compare.EQ, following, constant(32, ring.stages)), constant(32, 0), following)


def _deciding_blocks(program: Program, loop: Loop) -> list[Block]:
    """Lists the blocks whose branches decide whether an iteration leaves the loop, in program order."""
    flow, pending = program.flow, [source for source, _ in loop.exits]
    needed = set(pending)
    while pending:
        if not flow.dominates(block := pending.pop(), loop.latches[0]):
            pending += set(flow.predecessors[block]) - needed
            needed.update(flow.predecessors[block])
    return [block for block in flow.order if block in needed]


def _exit_tests(program: Program, loop: Loop) -> list[Value]:
    return [block.terminator.operand(0) for block in _deciding_blocks(program, loop) if len(block.successors) > 1]


def _incoming(phi: Value, block: Block) -> Value:
    return next(value for value, source in phi.incoming if source == block)


def _variables_needed(loop: Loop, values: list[Value]) -> list[Value] | None:
    """Lists the header's phis that some values depend on. It fails if they also depend on what cannot be copied."""
    pending, seen, variables = list(dict.fromkeys(values)), set(values), []
    while pending:
        value = pending.pop()
        if value.kind != Kind.INSTRUCTION or value.block not in loop.body:
            continue
        if value.op == Op.PHI and value.block == loop.header:
            variables.append(value)
            sources = [_incoming(value, loop.latches[0])]
        elif scalars.can_copy(value):
            sources = scalars.inputs(value)
        else:
            return None
        pending += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    return variables


class _Prefetcher:
    def __init__(self, plan: Plan, acquire: Acquire) -> None:
        self.plan, self.program, self.acquire, self.ring = plan, plan.program, acquire, acquire.ring
        self.indices: list[list[Tile]] = []
        loop = self.program.loop_of(acquire.block)
        assert loop is not None
        self.loop, (self.entry,), (self.latch,) = loop, loop.entries, loop.latches
        addresses = [value for slot in self.ring.slots for value in slot.window.scalars]
        self.variables = _variables_needed(loop, [*addresses, *_exit_tests(self.program, loop)]) or []

    def run(self) -> None:
        state, runs = self._write_prologue()
        self._write_steady_state(state, runs)
        if not self.plan.target.has_cp_async:  # What is under way is only in registers, and can be left there.
            return
        for block in dict.fromkeys(target for _, target in self.loop.exits):
            if block.terminator.op != Op.UNREACHABLE or self.program.blocks[block]:
                self.program.prepend(block, WaitCopies(self.program.start_of(block), self.ring, 0))

    def _write_prologue(self) -> tuple[Variables, Value]:
        program, anchor = self.program, self.entry.terminator
        state, runs = {phi: _incoming(phi, self.entry) for phi in self.variables}, constant(1, 1)
        prologue: list[Operation] = [Barrier(anchor), StartRing(anchor, self.ring)]
        for slot in self.ring.slots:
            self.indices.append(
                rematerialize_indices(self.plan, slot, self.plan.thread_bits, lambda x: x, prologue, anchor)
            )
        for stage in range(max(self.ring.stages - 1, 1)):
            copies, state, runs = self._start_iteration(anchor, state, runs, constant(32, stage))
            prologue += copies
        # It goes before the conversions that were hoisted here, so that they run while its loads are on their way.
        hoisted = [operation for operation in program.blocks[self.entry] if operation.anchor == anchor]
        waits = [operation for operation in hoisted if isinstance(operation, WaitCopies)]
        if len(hoisted) > len(waits):
            program.insert_before(hoisted[len(waits)], *prologue)
        else:
            program.append(self.entry, *prologue)
        return state, runs

    def _write_steady_state(self, state: Variables, runs: Value) -> None:
        ring, anchor, word = self.ring, self.acquire.anchor, types.integer(32)
        head = Builder(next(self.loop.header.instructions()))
        ahead = {phi: head.phi(phi.type, [(value, self.entry)]) for phi, value in state.items()}
        runs_ahead = head.phi(runs.type, [(runs, self.entry)])
        reading = head.phi(word, [(constant(32, 0), self.entry)])
        writing = head.phi(word, [(constant(32, ring.stages - 1), self.entry)])

        copies, state, runs = self._start_iteration(anchor, ahead, runs_ahead, writing)
        for phi, value in state.items():
            add_incoming(ahead[phi], value, self.latch)
        add_incoming(runs_ahead, runs, self.latch)
        add_incoming(reading, next_stage(Builder(anchor), ring, reading), self.latch)
        add_incoming(writing, reading, self.latch)

        stage = KnownStage(anchor, ring, reading)
        wait = WaitCopies(anchor, ring, max(ring.stages - 2, 0))
        if ring.stages == 1:  # The wait stores the loads over what the last iteration has been reading.
            self.program.insert_before(self.acquire, Barrier(anchor))
        self.program.insert_before(self.acquire, wait, Barrier(anchor), *copies, stage)
        self.program.replace_uses({self.acquire: stage})
        self.program.remove(self.acquire)

    def _start_iteration(
        self, anchor: Value, state: Variables, runs: Value, stage: Value
    ) -> tuple[list[Operation], Variables, Value]:
        """Gives an iteration's copies, which count if it `runs`. Then the next one's variables, and if that runs."""
        builder, copied, flow = Builder(anchor), dict(state), self.program.flow

        def copy(value: Value) -> Value:
            return scalars.copy(
                builder, value, copied, lambda x: x.kind == Kind.INSTRUCTION and x.block in self.loop.body
            )

        stays, copies = self._stays_after(builder, runs, copy), list[Operation]()
        for slot, indices in zip(self.ring.slots, self.indices, strict=True):
            before = [value for block, value in stays.items() if not flow.dominates(slot.block, block)]
            window = slot.window.with_scalars(copy)
            copies.append(CopyAsync(anchor, self.ring, slot, window, stage, [runs, *before][-1], indices))
        following = {phi: copy(_incoming(phi, self.latch)) for phi in self.variables}
        return [*copies, CommitCopies(anchor, self.ring)], following, [runs, *stays.values()][-1]

    def _stays_after(self, builder: Builder, runs: Value, copy: Callable[[Value], Value]) -> dict[Block, Value]:
        """Gives, for each deciding branch, whether the iteration is still in the loop after it.

        Tests are joined by `select`, since one that the iteration would not have reached may be poison.
        """
        flow, body, true, false = self.program.flow, self.loop.body, constant(1, 1), constant(1, 0)
        reached: dict[Block, Value] = {}
        stays = {}
        for block in _deciding_blocks(self.program, self.loop):
            is_here = runs if flow.dominates(block, self.latch) else reached[block]
            for target, test in _edges(builder, block, copy):
                if target not in body:
                    runs = builder.select(builder.select(is_here, test, false), false, runs)
                elif not flow.dominates(target, self.latch):
                    reached[target] = builder.select(
                        builder.select(is_here, test, false), true, reached.get(target, false)
                    )
            stays[block] = runs
        return stays


def _edges(builder: Builder, block: Block, copy: Callable[[Value], Value]) -> list[tuple[Block, Value]]:
    """Lists each successor of a block, with the test for going there."""
    branch, targets, true = block.terminator, block.successors, constant(1, 1)
    if len(targets) == 1:
        return [(targets[0], true)]
    subject = copy(branch.operand(0))
    if branch.op != Op.SWITCH:
        return [(targets[0], subject), (targets[1], builder.binary(Op.XOR, subject, true))]
    cases = [builder.compare(Compare.EQ, subject, branch.case_value(index)) for index in range(1, len(targets))]
    any_case = functools.reduce(lambda a, b: builder.binary(Op.OR, a, b), cases)
    return list(zip(targets, [builder.binary(Op.XOR, any_case, true), *cases], strict=True))
