"""Rings of buffers in shared memory, which the producer fills and the consumers empty.

Each stage has two mbarriers. `full` completes when its bytes have landed, and `empty` when every consumer warp has
released it. Both roles step through the stages in the same order, and a ring's phase flips each time round.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.tile.emitter import Shared
from rutile.compiler.tile.hopper.boxes import ALIGNMENT, Boxes
from rutile.compiler.tile.hopper.emitter import Emitter
from rutile.compiler.tile.hopper.plan import Assignment
from rutile.compiler.tile.ir import Program, Tile

BARRIER_BYTES = 16
"""For one stage."""


class Ring:
    def __init__(self, emitter: Emitter, assignment: Assignment, loads: list[Tile], shared: dict[Tile, Boxes]) -> None:
        """`shared` has the loads that a pair of blocks fetches together."""
        self.emitter, self.last = emitter, loads[-1]
        self.loads = {load: shared.get(load) or assignment.streams[load] for load in loads}
        self._shared = [load for load in loads if load in shared]
        self.offsets, self.stage_bytes = {}, 0
        for load in loads:
            self.offsets[load] = self.stage_bytes
            self.stage_bytes += max(load.size * load.bits // 8, ALIGNMENT)
        self._stages, self._start, self._barriers = (emitter.unsettled() for _ in range(3))
        self._stage, self._phase = (emitter.variable(constant(32, 0)) for _ in range(2))

        program, self.block = assignment.program, self.last.anchor.block
        self.depth, self._flow = program.depth(self.block), program.flow
        readers = [reader for load in loads for reader in assignment.readers(load)]
        readers.sort(key=lambda reader: program.tiles.index(reader[1]) if reader[1] else len(program.tiles))
        self._last_readers = dict(readers)
        self._live = program.flow.reaching(self._last_readers, stop=self.block) - {self.block}

    def ends_with(self, block: Block, reader: Tile | None) -> bool:
        """Whether nothing reads the stage after this operation, or after the block's phis if there is none."""
        is_last = block in self._last_readers and self._last_readers[block] is reader
        return is_last and self._live.isdisjoint(self._flow.successors[block])

    def ends_before(self, block: Block) -> bool:
        """Whether a branch has just left behind all that reads it."""
        return block not in self._live and any(
            not self._live.isdisjoint(self._flow.successors[before]) and (before in self._live or before == self.block)
            for before in self._flow.predecessors[block]
        )

    def _advance(self) -> tuple[Value, Value]:
        """Gives the stage whose turn it is, and its phase."""
        builder = self.emitter.builder
        stage, phase = (builder.load(self.emitter.word, slot) for slot in (self._stage, self._phase))
        following = builder.binary(Op.ADD, stage, constant(32, 1))
        wraps = builder.compare(Compare.EQ, following, self._stages)
        builder.store(builder.select(wraps, constant(32, 0), following), self._stage)
        builder.store(builder.binary(Op.XOR, phase, builder.resize(wraps, 32)), self._phase)
        return stage, phase

    def _at(self, start: Value, stage: Value, step: int, offset: int) -> Value:
        builder = self.emitter.builder
        stepped = builder.binary(Op.ADD, start, builder.binary(Op.MUL, stage, constant(32, step)))
        return builder.offset(self.emitter.shared_at(stepped), offset)

    def _full(self, stage: Value) -> Value:
        return self._at(self._barriers, stage, BARRIER_BYTES, 0)

    def _empty(self, stage: Value) -> Value:
        return self._at(self._barriers, stage, BARRIER_BYTES, BARRIER_BYTES // 2)

    def _blocks(self) -> Value:
        """How many fill and read the ring together."""
        return self.emitter.call("cluster_size", self.emitter.word) if self._shared else constant(32, 1)

    def fill(self, copies: dict[Value, Value]) -> None:
        """In the producer, whose scalar values are `copies` of the consumers'."""
        emitter, builder = self.emitter, self.emitter.builder
        stage, phase = self._advance()
        emitter.call("barrier_wait", None, [self._empty(stage), builder.binary(Op.XOR, phase, constant(32, 1))])
        size = sum(load.size * load.bits // 8 for load in self.loads)
        emitter.call("barrier_expect", None, [self._full(stage), constant(32, size)])
        for load, boxes in self.loads.items():
            corner = [copies.get(value, value) for value in load.corner]
            for number, first in enumerate(boxes.firsts()):
                buffer = self._at(self._start, stage, self.stage_bytes, self.offsets[load] + number * boxes.bytes)
                operands = [emitter.descriptor(boxes.descriptor), buffer, self._full(stage)]
                operands += emitter.coordinates(boxes, corner, first)
                for name, enabled in self._fetchers(load, number):
                    emitter.call(f"{name}_{len(load.shape)}", None, [enabled, *operands])

    def _fetchers(self, load: Tile, box: int) -> Iterator[tuple[str, Value]]:
        """In a pair, each block fetches every other box for both."""
        builder = self.emitter.builder
        if load not in self._shared:
            yield "tensor_load", constant(1, 1)
            return
        is_alone = builder.compare(Compare.EQ, self._blocks(), constant(32, 1))
        is_mine = builder.compare(
            Compare.EQ, self.emitter.call("cluster_rank", self.emitter.word), constant(32, box % 2)
        )
        yield "tensor_load", is_alone
        yield "tensor_load_pair", builder.select(is_alone, constant(1, 0), is_mine)

    def acquire(self) -> tuple[Value, dict[Tile, Shared]]:
        """In a consumer. Gives the stage, and the place of each load."""
        stage, phase = self._advance()
        self.emitter.call("barrier_wait", None, [self._full(stage), phase])
        return stage, {
            load: Shared(self._at(self._start, stage, self.stage_bytes, self.offsets[load]), b.place, b.row_bytes)
            for load, b in self.loads.items()
        }

    def release(self, stage: Value) -> None:
        """A negative stage stands for none."""
        emitter, builder = self.emitter, self.emitter.builder
        speaks = builder.compare(Compare.ULT, emitter.lane, self._blocks())
        enabled = builder.binary(Op.AND, speaks, builder.compare(Compare.SGE, stage, constant(32, 0)))
        emitter.sync_warp()
        if self._shared:
            emitter.call("barrier_arrive_in", None, [self._empty(stage), enabled, emitter.lane])
        else:
            emitter.call("barrier_arrive", None, [self._empty(stage), enabled])

    def settle(self, stages: int, start: int, barriers: int) -> None:
        """Fixes its size and its place, and sets up its barriers."""
        emitter = self.emitter
        warps = emitter.builder.binary(Op.MUL, self._blocks(), constant(32, emitter.consumers // 32))
        for stage in range(stages):
            emitter.call("barrier_init", None, [self._full(constant(32, stage)), constant(32, 1)])
            emitter.call("barrier_init", None, [self._empty(constant(32, stage)), warps])
        for unsettled, number in ((self._stages, stages), (self._start, start), (self._barriers, barriers)):
            unsettled.erase(constant(32, number))


def group(assignment: Assignment) -> list[list[Tile]]:
    """Loads that follow each other, with nothing read in between, share a ring."""
    program, groups = assignment.program, list[list[Tile]]()
    for load in assignment.streams:
        before = program.tiles[: program.tiles.index(load)]
        is_next = bool(groups) and _follows(program, groups[-1][-1].anchor.block, load.anchor.block)
        readers = [reader for earlier in groups[-1] for _, reader in assignment.readers(earlier)] if is_next else []
        if is_next and not any(reader in before for reader in readers):
            groups[-1].append(load)
        else:
            groups.append([load])
    return groups


def _follows(program: Program, first: Block, then: Block) -> bool:
    """Whether only checks lie between two blocks."""
    flow = program.flow
    while then != first and len(flow.predecessors[then]) == 1 and flow.is_check(flow.predecessors[then][0]):
        (then,) = flow.predecessors[then]
    return then == first
