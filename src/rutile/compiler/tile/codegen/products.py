"""Matrix products that are made of scalar multiply-adds."""

from __future__ import annotations

from rutile.compiler.frontend import floats
from rutile.compiler.llvm.values import Op, Value, constant
from rutile.compiler.tile.codegen.emitter import Emitter, Registers, apply_map
from rutile.compiler.tile.codegen.shared_memory import SharedMemory
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.linear import LinearLayout
from rutile.compiler.tile.ir.operations import Mma, Tile
from rutile.compiler.tile.ir.shared import SharedTile

_MOST_UNROLLED = 2048
"""The most multiply-adds that are written out one after another."""


class Factor:
    """One side of a product. From shared memory, each part is read when it is first needed, which spares registers."""

    def __init__(self, emitter: Emitter, tile: Tile, layout: LinearLayout, side: int) -> None:
        self.emitter, self.type, self.layout = emitter, tile.type, layout
        self.depth = LinearLayout(tile.type.axis_bits(-1 - side))
        """The map from an index along K to a position."""
        self.memory = SharedMemory.of(emitter, tile) if isinstance(tile, SharedTile) else None
        self._elements: Registers = {} if self.memory else emitter.registers[tile]

    def element(self, position: int) -> Value:
        if position not in self._elements:
            assert self.memory is not None
            self._elements |= self.memory.read_vector(self.layout, position)
        return self._elements[position]


def factors_of(emitter: Emitter, product: Mma) -> list[Factor]:
    pairs = zip(product.factors, product.selected.operand_layouts, strict=True)
    return [Factor(emitter, tile, layout, side) for side, (tile, layout) in enumerate(pairs)]


def multiply_and_add(emitter: Emitter, product: Mma) -> Registers:
    """A long product of factors in shared memory becomes a loop, which compiles sooner and fits the GPU's caches."""
    depth, before = product.a.shape[-1], emitter.registers[product.accumulator]
    stride = max(_MOST_UNROLLED // 2 // len(before), layouts.VECTOR_BYTES // product.a.type.element_bytes)
    is_shared = all(isinstance(each, SharedTile) for each in product.factors)
    if depth * len(before) <= _MOST_UNROLLED or depth <= stride or not is_shared:
        return _add_steps(emitter, product, factors_of(emitter, product), depth, before)

    def add_next_steps(counter: Value, totals: list[Value]) -> list[Value]:
        factors, start = factors_of(emitter, product), emitter.builder.binary(Op.MUL, counter, constant(32, stride))
        for factor in factors:
            assert factor.memory is not None
            factor.memory = factor.memory._replace(moved=apply_map(emitter.builder, factor.depth, start))
        return list(_add_steps(emitter, product, factors, stride, dict(zip(before, totals, strict=True))).values())

    return dict(zip(before, emitter.repeat(depth // stride, list(before.values()), add_next_steps), strict=True))


def _add_steps(emitter: Emitter, product: Mma, factors: list[Factor], count: int, before: Registers) -> Registers:
    (a, b), results = factors, dict(before)
    for step in product.function.code.instructions():
        if step.callee_name.startswith("llvm.fma."):
            floats.optional(step)
    in_a, in_b = (layouts.onto_operand(product.type, each.type, side) for side, each in enumerate(factors))
    for k in range(count):
        for position, total in results.items():
            elements = a.element(in_a(position) | a.depth(k)), b.element(in_b(position) | b.depth(k))
            results[position] = product.function.apply(emitter.builder, [*elements, total])
    return results
