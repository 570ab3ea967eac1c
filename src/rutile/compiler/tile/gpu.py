"""Replaces a kernel's tile operations by the code of one GPU thread."""

from __future__ import annotations

import math

from rutile.compiler import intrinsics
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Op, constant
from rutile.compiler.tile import accesses, layouts, pipelines, products, reductions
from rutile.compiler.tile.assign import Assignment
from rutile.compiler.tile.emitter import Emitter, Registers, Shared
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.ir import OWNER, VALID, Program, Tile, apply, axis_bits, embedding, from_word, to_word
from rutile.compiler.tile.linear import Linear

SHARED_BYTES = {
    75: 64 << 10,
    80: 163 << 10,
    87: 163 << 10,
    90: 227 << 10,
    100: 227 << 10,
    103: 227 << 10,
    110: 227 << 10,
}
"""What one block can have. Any other architecture has `_LEAST_SHARED`."""
_LEAST_SHARED = 99 << 10


class Lowering:
    def __init__(self, program: Program, facts: Facts, arch: int, threads: int) -> None:
        self.program, self.facts, self.arch = program, facts, arch
        self.budget = SHARED_BYTES.get(arch, _LEAST_SHARED)
        self.assignment = Assignment(program, facts, arch, threads)
        self.loops = dict(program.loops())
        self.emitter = Emitter(program.function)
        self.values: dict[Tile, Registers] = {}
        self.in_shared: dict[Tile, Shared] = {}
        self.pipelines = pipelines.find(program, facts) if arch >= 80 else []
        self._converted: dict[tuple[Tile, Linear], list[tuple[Block, Registers]]] = {}
        self._parked = self._choose_parked()
        self._reserved = self._plan_shared()

    def _depth(self, tile: Tile) -> int:
        return sum(tile.anchor.block in body for body in self.loops.values())

    def _base(self, tile: Tile) -> tuple[Tile, Linear]:
        """The tile under any reshapes and permutes, and the map of positions onto it."""
        if tile.kind != "view" or not tile.source.is_permutation(tile.size):
            return tile, Linear.identity(tile.size)
        base, onto = self._base(tile.operands[0])
        return base, tile.source.then(onto)

    def _is_in_registers(self, operand: Tile, layout: Linear) -> bool:
        return operand in self.assignment.recomputed or self.assignment.layouts.get(operand) == layout

    def _choose_parked(self) -> dict[Tile, int]:
        """Operands that are made before their product's loop wait in shared memory. Gives each one's offset."""
        parked, offset = {}, 0
        for tile, product in self.assignment.products.items():
            for operand, layout in zip(tile.operands, product[:2], strict=False):
                base = self._base(operand)[0]
                is_held = base.kind not in ("view", "cat", "phi") and not self._is_in_registers(operand, layout)
                if is_held and base not in parked and self._depth(base) < self._depth(tile):
                    parked[base], offset = offset, offset + _footprint(base)
        return parked

    def _plan_shared(self) -> int:
        """Chooses the stages, and gives the bytes that scratch space must stay clear of inside loops."""
        parked = sum(map(_footprint, self._parked))
        for pipeline in self.pipelines:
            pipeline.start = parked
            # Deep enough to hide the latency, and if possible small enough for two blocks at once, or for any GPU.
            roomy = (
                self.budget // 2 - 1024
                if self.budget > 200 << 10 and self.assignment.thread_bits < 8
                else self.budget * 3 // 4
            ) - parked
            pipeline.stages = min(max(roomy // pipeline.stage_bytes, 2), 4)
        self.pipelines = [p for p in self.pipelines if parked + p.stages * p.stage_bytes <= self.budget]
        return parked + max((p.stages * p.stage_bytes for p in self.pipelines), default=0)

    def run(self) -> int:
        """Gives the bytes of shared memory."""
        emitter, assignment = self.emitter, self.assignment
        for pipeline in self.pipelines:
            self.in_shared |= pipeline.emit(emitter, self.facts, assignment.thread_bits)
        for tile in self.program.of_kind("phi"):
            builder = Builder(tile.anchor)
            self.values[tile] = {
                p: builder.phi(tile.register) for p in layouts.registers(assignment.layouts[tile], tile.size)
            }
        before_loops = self.program.flow.reaching(self.loops)
        for tile in self.program.tiles:
            if (
                tile not in assignment.recomputed
                and tile.kind not in ("view", "cat", "phi")
                and tile not in self.in_shared
            ):
                emitter.move_to(tile.anchor)
                emitter.scratch_start = self._reserved if tile.anchor.block in before_loops else 0
                self._emit(tile, assignment.layouts[tile])
        emitter.scratch_start = self._reserved
        for tile in self.program.of_kind("phi"):
            arriving: dict[Block, Registers] = {}
            for operand, block in zip(tile.operands, tile.blocks, strict=True):
                emitter.move_to(block.terminator)
                arriving[block] = arriving.get(block) or self.get(operand, assignment.layouts[tile])
                for position, phi in self.values[tile].items():
                    add_incoming(phi, arriving[block][position], block)
        for call in intrinsics.calls(self.program.module, "print"):
            if call.function == self.program.function:
                emitter.conditional.append((Builder(call).compare(Compare.EQ, emitter.thread, constant(32, 0)), call))
        for condition, instruction in emitter.conditional:
            control.only_if(condition, instruction)
        if emitter.shared_bytes > self.budget:
            message = (
                f"the kernel's tiles need {emitter.shared_bytes} bytes of shared memory, "
                f"and a block on sm_{self.arch} has {self.budget}"
            )
            raise Refusal(message, notes=["help: use smaller tiles"])
        return emitter.shared_bytes

    def get(self, tile: Tile, layout: Linear) -> Registers:
        """The thread's elements of a tile in a layout, here."""
        if self.assignment.layouts.get(tile) == layout and tile in self.values:
            return self.values[tile]
        here, earlier = self.emitter.builder.block, self._converted.setdefault((tile, layout), [])
        for block, values in earlier:
            if (
                block in self.program.flow.dominator
                and here in self.program.flow.dominator
                and self.program.flow.dominates(block, here)
            ):
                return values
        if tile in self.values:
            values = self.emitter.convert(tile, self.values[tile], self.assignment.layouts[tile], layout)
        else:
            values = self._compute(tile, layout)
        earlier.append((here, values))
        return values

    def _compute(self, tile: Tile, layout: Linear) -> Registers:
        """For what needs nothing from other threads."""
        emitter, builder, positions = self.emitter, self.emitter.builder, layouts.registers(layout, tile.size)
        inputs = [self.get(*request) for request in self.assignment.requests(tile, layout)]
        if tile.kind == "splat":
            return dict.fromkeys(positions, from_word(builder, tile, tile.scalars[0]))
        if tile.kind == "iota":
            return {p: builder.binary(Op.ADD, emitter.own_part(layout), constant(32, p)) for p in positions}
        if tile.kind == "inside":
            tests = accesses.inside(emitter, self.facts, tile, layout, positions)
            widened = {test: builder.resize(test, 8) for test in dict.fromkeys(tests.values())}
            return {p: widened[test] for p, test in tests.items()}
        if tile.kind == "view":
            return {p: inputs[0][tile.source(p)] for p in positions}
        if tile.kind == "cat":
            bit, onto = axis_bits(tile.shape, tile.axis)[-1], embedding(tile.shape, tile.operands[0].shape)
            if bit not in layout:
                return {p: inputs[bool(p & bit)][onto(p)] for p in positions}
            return {
                p: builder.select(emitter.has_bit(layout, bit), inputs[1][onto(p)], inputs[0][onto(p)])
                for p in positions
            }
        if tile.kind == "choose":
            return {p: builder.select(tile.scalars[0], inputs[0][p], inputs[1][p]) for p in positions}
        return self._map(tile, layout, positions, inputs)

    def _map(self, tile: Tile, layout: Linear, positions: list[int], inputs: list[Registers]) -> Registers:
        builder, count = self.emitter.builder, len(tile.operands)
        if tile.kind == "map" and tile.is_pure:  # Equal operands, as after a broadcast, are computed once.
            rows = {p: tuple(values[p] for values in inputs) for p in positions}
            results = {row: apply(builder, tile, row) for row in dict.fromkeys(rows.values())}
            return {p: results[row] for p, row in rows.items()}
        owner = builder.select(self.emitter.is_owner(layout), constant(32, OWNER), constant(32, 0))
        valid = {p: builder.resize(inputs[count][p], 32) if tile.mask else constant(32, VALID) for p in positions}
        return {
            p: apply(builder, tile, [values[p] for values in inputs[:count]], builder.binary(Op.OR, owner, valid[p]))
            for p in positions
        }

    def _emit(self, tile: Tile, layout: Linear) -> None:
        emitter = self.emitter
        if tile.kind in ("load", "store", "access") and self._must_wait(tile):
            emitter.barrier()
        if tile.kind == "load":
            self.values[tile] = accesses.load(emitter, self.facts, tile, layout)
        elif tile.kind == "store":
            accesses.store(emitter, self.facts, tile, layout, self.get(tile.operands[0], layout))
        elif tile.kind == "scalar":
            self.program.replace_scalar(tile, to_word(emitter.builder, tile, self.get(tile.operands[0], layout)[0]))
        elif tile.kind == "mma":
            self.values[tile] = self._multiply(tile)
        elif tile.kind == "scan":
            self.values[tile] = reductions.scan(emitter, tile, layout, self.get(tile.operands[0], layout))
        elif tile.kind in ("reduce", "extract"):
            self.values[tile] = self._shrink(tile, layout)
        else:
            self.values[tile] = self._compute(tile, layout)
            if tile.kind == "access" and 0 in layout and self.assignment.users[tile]:
                self.values[tile] = self._share_with_copies(tile, layout)
        if tile in self._parked:
            shared = Shared(emitter.allocate(self._parked[tile], _footprint(tile)), self._matrix_place(tile, layout))
            emitter.barrier()
            emitter.write_shared(tile, shared, layout, self.values[tile])
            emitter.barrier()
            self.in_shared[tile] = shared

    def _must_wait(self, tile: Tile) -> bool:
        """Whether another thread may still be at an earlier access that conflicts with this one."""
        flow, block, tiles = self.program.flow, tile.anchor.block, self.program.tiles
        before = flow.reaching(flow.predecessors[block])
        earlier = (
            t
            for t in self.program.of_kind("load", "store", "access")
            if t.anchor.block in before or (t.anchor.block == block and tiles.index(t) < tiles.index(tile))
        )
        return any(self.facts.may_conflict(other, tile) for other in earlier)

    def _share_with_copies(self, tile: Tile, layout: Linear) -> Registers:
        """Only an element's owner went to memory for it."""
        emitter = self.emitter
        shared = Shared(
            emitter.allocate(emitter.scratch_start, _footprint(tile)), layouts.for_exchange(tile, layout, layout)
        )
        emitter.barrier()
        is_owner = emitter.is_owner(layout)
        emitter.conditional += [
            (is_owner, store) for store in emitter.write_shared(tile, shared, layout, self.values[tile])
        ]
        emitter.barrier()
        return emitter.read_all(tile, shared, layout)

    def _shrink(self, tile: Tile, layout: Linear) -> Registers:
        emitter, builder = self.emitter, self.emitter.builder
        ((operand, held),) = self.assignment.requests(tile, layout)
        values = self.get(operand, held)
        if tile.kind == "reduce":
            return emitter.convert(
                tile,
                reductions.reduce(emitter, tile, held, values),
                held.then(embedding(operand.shape, tile.shape)),
                layout,
            )
        onto, moved = embedding(tile.shape, operand.shape), constant(32, 0)
        for axis, piece in enumerate(tile.scalars):
            moved = builder.binary(
                Op.ADD,
                moved,
                builder.binary(Op.MUL, piece, constant(32, tile.shape[axis] * math.prod(operand.shape[axis + 1 :]))),
            )
        shared = emitter.publish(operand, layouts.for_exchange(operand, held, layout.then(onto)), held, values)
        moved = builder.binary(Op.AND, moved, constant(32, operand.size - 1))
        return {
            p: emitter.read_shared(operand, shared, layout.then(onto), 0, onto(p), moved)[onto(p)]
            for p in layouts.registers(layout, tile.size)
        }

    def _matrix_place(self, tile: Tile, layout: Linear) -> Linear:
        """The axis that the tile came from memory along, or that its lanes run along, stays contiguous."""
        first = self.facts.memory_order(tile)[:1] if tile.kind == "load" else [bit for bit in layout if bit][:1]
        return layouts.for_matrix(tile, first[0] if first else 0)

    def _multiply(self, tile: Tile) -> Registers:
        emitter, product, rank = self.emitter, self.assignment.products[tile], len(tile.shape)
        totals = self.get(tile.operands[2], product.total)
        sources: list[Registers | Shared] = []
        staged: list[tuple[Tile, Shared, Linear, Registers]] = []
        for operand, layout in zip(tile.operands, product[:2], strict=False):
            base, onto = self._base(operand)
            if base in self.in_shared:
                sources.append(Shared(self.in_shared[base].start, onto.then(self.in_shared[base].place)))
            elif self._is_in_registers(operand, layout):
                sources.append(self.get(operand, layout))
            else:
                held = self.assignment.natural(base)
                start = emitter.scratch_start + sum(_footprint(each[0]) for each in staged)
                shared = Shared(emitter.allocate(start, _footprint(base)), self._matrix_place(base, held))
                staged.append((base, shared, held, self.get(base, held)))
                sources.append(Shared(shared.start, onto.then(shared.place)))
        if staged:
            emitter.barrier()
            for each in staged:
                emitter.write_shared(*each)
            emitter.barrier()
        a = products.Operand(emitter, tile.operands[0], product.a, rank - 1, sources[0])
        b = products.Operand(emitter, tile.operands[1], product.b, rank - 2, sources[1])
        return products.multiply(emitter, tile, product, a, b, totals)


def _footprint(tile: Tile) -> int:
    return max(tile.size * tile.bits // 8, 128)
