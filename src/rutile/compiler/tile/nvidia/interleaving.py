"""Keeps the tensor cores busy in a loop that the threads pipeline for themselves.

`prefetch.py` starts each iteration with a barrier and all its copies, and only then are the first factors read. A warp
runs in order, so nothing is multiplied meanwhile. This pass cuts the loop's first and last products into steps along K,
and puts the other work between those, as the main loop of CUTLASS's GEMMs for Ampere does:

    before the loop   wait for iteration 0; barrier; read step 0
    in iteration i    read step 1; multiply step 0; start some of the copies
                      read step 2; multiply step 1; start the others
                      wait for iteration i + 1; barrier; read its step 0; multiply step 2
"""

from __future__ import annotations

from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.asynchronous import (
    CommitCopies,
    CopyAsync,
    KnownStage,
    PipelinedLoad,
    WaitCopies,
    stages_read,
)
from rutile.compiler.tile.ir.operations import Mma, Operation, Tile
from rutile.compiler.tile.ir.shared import Barrier, SharedTile, SharedView
from rutile.compiler.tile.ir.steps import MmaStep, ReadFactors, Step
from rutile.compiler.tile.nvidia.mma_sync import MULTIPLY_ADDS, MmaSync
from rutile.compiler.tile.passes import register_pressure
from rutile.compiler.tile.passes.plan import Plan
from rutile.compiler.tile.passes.prefetch import next_stage

_FEWEST_INSTRUCTIONS = 32
"""A product with fewer for each warp waits for memory, and is best off starting its copies at once."""
_OTHER_REGISTERS = 24
"""A guess at what a thread needs besides its tiles and its factors."""


def interleave_products(plan: Plan) -> None:
    if plan.schedule.overlap != 0 and plan.target.has_cp_async:
        for stage in plan.program.all(KnownStage):
            _Interleaver(plan, stage).run()


class _Interleaver:
    def __init__(self, plan: Plan, stage: KnownStage) -> None:
        self.plan, self.program, self.stage, self.ring = plan, plan.program, stage, stage.ring
        loop = self.program.loop_of(stage.block)
        assert loop is not None
        self.loop = loop
        operations = self.program.blocks[stage.block]
        before = operations[: operations.index(stage)]
        self.wait, self.barrier, *self.copies, self.commit = before[-len(self.ring.slots) - 3 :]
        assert isinstance(self.wait, WaitCopies) and isinstance(self.commit, CommitCopies)

    def run(self) -> None:
        program = self.program
        readers = [
            each for each in program.operations if self.stage in stages_read(each) and not isinstance(each, SharedView)
        ]
        if not readers or not isinstance(first := readers[0], Mma) or not self._can_cut(first):
            return
        last = readers[-1]
        if last is first and self.ring.stages == 2:
            return  # The copies would have only the steps of one product in which to land.
        if not isinstance(last, Mma) or not self._can_cut(last) or not self._has_registers(first, last):
            return
        reads, products = self._cut(first)
        self._spread_copies(products)
        self._move_barrier(reads[0], products[-1] if last is first else self._cut(last)[1][-1])

    def _can_cut(self, product: Mma) -> bool:
        instruction = product.selected
        if not isinstance(instruction, MmaSync) or instruction.name == MULTIPLY_ADDS:
            return False
        steps = product.a.shape[-1] // instruction.depth
        always_runs = product in self.loop and self.program.flow.dominates(product.block, self.loop.latches[0])
        is_large = steps * _accumulator_registers(product) // 4 >= _FEWEST_INSTRUCTIONS
        return always_runs and steps > 1 and (is_large or self.plan.schedule.overlap == 1)

    def _has_registers(self, first: Mma, last: Mma) -> bool:
        """Tells whether the factors of two steps can wait at the barrier, beside the other tiles."""
        held = max(count for count, each in register_pressure.pressures(self.program) if each in self.loop)
        needed = held + _factor_registers(first) + _factor_registers(last) + _OTHER_REGISTERS
        return needed <= register_pressure.most_registers(self.plan) or self.plan.schedule.overlap == 1

    def _cut(self, product: Mma) -> tuple[list[ReadFactors], list[MmaStep]]:
        """Replaces a product by its steps, and reads the factors of each before the one before it is multiplied."""
        instruction, anchor, accumulator = product.selected, product.anchor, product.accumulator
        assert isinstance(instruction, MmaSync)
        fetched = {side: each for side, each in enumerate(product.factors) if self._is_fetched(each)}
        factors = [each for each in fetched.values() if isinstance(each, SharedTile)]
        reads, products = list[ReadFactors](), list[MmaStep]()
        for start in range(0, product.a.shape[-1], instruction.depth):
            step = Step(product, start, tuple(fetched))
            reads.append(ReadFactors(anchor, step, list(factors)))
            products.append(accumulator := MmaStep(**{**vars(product), "accumulator": accumulator}, step=step))
        pairs = (each for pair in zip(reads[1:], products, strict=False) for each in pair)
        self.program.replace_uses({product: products[-1]})
        self.program.insert_before(product, reads[0], *pairs, products[-1])
        self.program.remove(product)
        return reads, products

    def _is_fetched(self, factor: Tile) -> bool:
        return self._is_fetched(factor.source) if isinstance(factor, SharedView) else isinstance(factor, PipelinedLoad)

    def _spread_copies(self, products: list[MmaStep]) -> None:
        """Starts a share of the copies after each step but the last. With two stages, they must all start early."""
        places = products[:-1] if self.ring.stages > 2 else products[:1]
        for number, product in enumerate(places):
            shares: list[Operation] = [
                each.copy(anchor=product.anchor, share=(number, len(places)))
                for each in self.copies
                if isinstance(each, CopyAsync)
            ]
            ends = [self.commit.copy(anchor=product.anchor)] if product is places[-1] else []
            self.program.insert_after(product, *shares, *ends)
        for operation in (*self.copies, self.commit):
            self.program.remove(operation)

    def _move_barrier(self, read: ReadFactors, last: MmaStep) -> None:
        """Has the iteration before do what an iteration starts with, once it has read all that it needs."""
        program, (entry,) = self.program, self.loop.entries
        for operation in (self.wait, self.barrier, read):
            program.remove(operation)
        program.append(entry, *self._start_of_iteration(entry.terminator, read, constant(32, 0)))
        following = next_stage(Builder(last.anchor), self.ring, self.stage.number)
        program.insert_before(last, *self._start_of_iteration(last.anchor, read, following))

    def _start_of_iteration(self, anchor: Value, read: ReadFactors, number: Value) -> list[Operation]:
        stage = KnownStage(anchor, self.ring, number)
        operations: list[Operation] = [self.wait.copy(anchor=anchor), Barrier(anchor), stage]

        def in_stage(tile: SharedTile) -> SharedTile:
            changes = {"source": in_stage(tile.source)} if isinstance(tile, SharedView) else {"stage": stage}
            operations.append(moved := tile.copy(anchor=anchor, **changes))
            return moved

        factors = [in_stage(each) for each in read.factors]
        return [*operations, ReadFactors(anchor, read.step, factors)]


def _accumulator_registers(product: Mma) -> int:
    return len(layouts.registers(product.assigned_layout, product.type.size))


def _factor_registers(product: Mma) -> int:
    """Counts the registers that the factors of one step take."""
    instruction = product.selected
    assert isinstance(instruction, MmaSync)
    pairs = zip(product.factors, instruction.operand_layouts, strict=True)
    whole = sum(len(layouts.registers(layout, each.type.size)) * each.type.element_bytes for each, layout in pairs)
    return whole * instruction.depth // product.a.shape[-1] // 4
