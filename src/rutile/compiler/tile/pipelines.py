"""Loads that feed a loop's products are started some rounds ahead, with `cp.async`.

The loop keeps its own counters. A second set runs ahead of them: the scalar code that gives the loads' addresses, and
that steps the counters, is copied. Loads are masked, so running past the loop's end is harmless. With S stages:

    before the loop   start the loads of rounds 0 to S - 2
    in round i        wait for round i; barrier; start round i + S - 1 in the buffer that round i - 1 has left
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.tile import accesses, layouts, scalars
from rutile.compiler.tile.emitter import Emitter, Shared
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.ir import Program, Tile


@dataclasses.dataclass
class Pipeline:
    header: Block
    body: set[Block]
    entry: Block
    latch: Block
    exits: list[Block]
    """Those after which the buffers may be used again, once nothing is on its way."""
    loads: list[Tile] = dataclasses.field(default_factory=list)
    counters: list[Value] = dataclasses.field(default_factory=list)
    """The phis that the loads depend on."""
    tests: list[tuple[Value, bool]] = dataclasses.field(default_factory=list)
    """What holds in a round that reaches the loads."""
    stages: int = 0
    start: int = 0
    """Of its buffers in shared memory."""

    @property
    def stage_bytes(self) -> int:
        return sum(map(_buffer_bytes, self.loads))

    def admit(self, values: Sequence[Value]) -> bool:
        """Takes on the counters that the values need, if they can all be computed ahead."""
        pending, seen, counters = list(values), set(values), list(self.counters)
        while pending:
            value = pending.pop()
            if value.kind != Kind.INSTRUCTION or value.block not in self.body:
                continue
            if value.op == Op.PHI and value.block == self.header:
                counters += [value] * (value not in counters)
                sources = [self._incoming(value, self.latch)]
            elif scalars.can_copy(value):
                sources = scalars.inputs(value)
            else:
                return False
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        self.counters = counters
        return True

    def _incoming(self, phi: Value, block: Block) -> Value:
        return next(value for value, source in phi.incoming if source == block)

    def emit(self, emitter: Emitter, facts: Facts, thread_bits: int) -> dict[Tile, Shared]:
        """Gives the place of each load in the current round."""
        emitter.move_to(self.entry.terminator)
        emitter.barrier()
        state = {phi: self._incoming(phi, self.entry) for phi in self.counters}
        for stage in range(self.stages - 1):
            state = self._start_round(emitter, facts, thread_bits, state, constant(32, stage * self.stage_bytes))

        head = Builder(next(self.header.instructions()))
        ahead = {phi: head.phi(phi.type, [(value, self.entry)]) for phi, value in state.items()}
        reading = head.phi(emitter.word, [(constant(32, 0), self.entry)])
        writing = head.phi(emitter.word, [(constant(32, (self.stages - 1) * self.stage_bytes), self.entry)])
        emitter.move_to(self.loads[0].anchor)
        emitter.call("wait_copies", None, [constant(32, self.stages - 2)])
        emitter.barrier()
        for phi, value in self._start_round(emitter, facts, thread_bits, ahead, writing).items():
            add_incoming(ahead[phi], value, self.latch)
        builder, places = emitter.builder, self._places(emitter, facts, reading)
        following = builder.binary(Op.ADD, reading, constant(32, self.stage_bytes))
        wraps = builder.compare(Compare.EQ, following, constant(32, self.stages * self.stage_bytes))
        add_incoming(reading, builder.select(wraps, constant(32, 0), following), self.latch)
        add_incoming(writing, reading, self.latch)

        for exit_block in self.exits:
            emitter.move_to(exit_block.first_non_phi)
            emitter.call("wait_copies", None, [constant(32, 0)])
        return places

    def _places(self, emitter: Emitter, facts: Facts, stage: Value) -> dict[Tile, Shared]:
        builder, places, offset = emitter.builder, {}, 0
        start = builder.gep(
            types.integer(8), emitter.allocate(self.start, self.stages * self.stage_bytes), [builder.resize(stage, 64)]
        )
        for load in self.loads:
            places[load] = Shared(builder.offset(start, offset), layouts.for_matrix(load, facts.memory_order(load)[0]))
            offset += _buffer_bytes(load)
        return places

    def _start_round(
        self, emitter: Emitter, facts: Facts, thread_bits: int, state: dict[Value, Value], stage: Value
    ) -> dict[Value, Value]:
        """Gives the counters of the round after."""
        builder, copies, wanted = emitter.builder, dict(state), constant(1, 1)

        def copy(value: Value) -> Value:
            return scalars.copy(builder, value, copies, lambda x: x.kind == Kind.INSTRUCTION and x.block in self.body)

        for test, holds in self.tests:
            wanted = builder.binary(Op.AND, wanted, builder.compare(Compare.EQ, copy(test), constant(1, holds)))
        for load, shared in self._places(emitter, facts, stage).items():
            early = dataclasses.replace(load, scalars=[copy(value) for value in load.scalars])
            accesses.copy_async(emitter, facts, early, facts.vector(load), thread_bits, shared, wanted)
        emitter.call("commit_copies")
        return {phi: copy(self._incoming(phi, self.latch)) for phi in self.counters}


def _buffer_bytes(load: Tile) -> int:
    return -(-load.size * load.bits // 1024) * 128


def find(program: Program, facts: Facts) -> list[Pipeline]:
    flow, users, loops, found = program.flow, program.users(), program.flow.bodies.items(), []
    with_tiles = {tile.anchor.block for tile in program.tiles}
    for header, body in loops:
        latches = flow.latches(header)
        entries = [block for block in flow.predecessors[header] if block not in latches]
        if len(latches) != 1 or len(entries) != 1 or any(other != header and other in body for other, _ in loops):
            continue
        exits = sorted({successor for block in body for successor in block.successors} - body)
        exits = [block for block in exits if block.terminator.op != Op.UNREACHABLE or block in with_tiles]
        pipeline = Pipeline(header, body, entries[0], latches[0], exits)
        within = [tile for tile in program.tiles if tile.anchor.block in body]

        def only_feeds_products(tile: Tile, within: list[Tile] = within) -> bool:
            return all(
                user in within
                and (
                    (user.kind == "mma" and user.operands[2] is not tile)
                    or (user.kind == "view" and user.source.is_permutation(user.size) and only_feeds_products(user))
                )
                for user in users[tile]
            )

        for load in (
            tile for tile in within if tile.kind == "load" and flow.dominates(tile.anchor.block, pipeline.latch)
        ):
            is_stable = not any(facts.may_conflict(load, other) for other in within if other.writes)
            is_plain = load.scalars[-1].constant == 0 and facts.vector(load) * load.bits >= 32
            if is_stable and is_plain and only_feeds_products(load) and pipeline.admit(load.scalars):
                pipeline.loads.append(load)
        if not pipeline.loads:
            continue
        first = pipeline.loads[0].anchor.block
        for block in (
            block for block in flow.order if block in body and block != first and flow.dominates(block, first)
        ):
            stays = [successor in body for successor in flow.successors[block]]
            branch = block.terminator
            if (
                branch.op == Op.BR
                and sorted(stays) == [False, True]
                and not flow.is_check(block)
                and pipeline.admit([branch.operand(0)])
            ):
                pipeline.tests.append((branch.operand(0), stays[0]))
        found.append(pipeline)
    return found
