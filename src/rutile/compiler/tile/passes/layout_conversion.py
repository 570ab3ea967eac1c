"""Puts every operand in the layout that its user needs.

A lazy tile is copied to where it is used. A tile in shared memory is read from there. Any other is converted, and a
result is reused wherever it dominates. Factors of products that are not at hand are staged in shared memory.
"""

from __future__ import annotations

from typing import TypeVar

from rutile.compiler.llvm.values import Block, Value
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.linear import LinearLayout
from rutile.compiler.tile.ir.operations import Buffer, Mma, Operation, Phi, Tile, TileOperation, strip_views
from rutile.compiler.tile.ir.program import Loop
from rutile.compiler.tile.ir.shared import (
    AsyncFence,
    Barrier,
    ConvertLayout,
    LoadShared,
    SharedTile,
    SharedView,
    StoreShared,
)
from rutile.compiler.tile.passes.layout_assignment import is_lazy, natural_layout, requests
from rutile.compiler.tile.passes.plan import Plan

_FEW_REGISTERS = 16
"""A conversion is hoisted out of a loop only if its result takes no more registers than this in each thread."""

AnyOperation = TypeVar("AnyOperation", bound=Operation)
AnyTileOperation = TypeVar("AnyTileOperation", bound=TileOperation)


def convert_layouts(plan: Plan) -> None:
    plan.program.blocks = _Rewriter(plan).run()
    plan.has_layouts = True
    plan.program.remove_dead_code()


class _Rewriter:
    """Writes a new program. It leaves the old operations as they are, and knows each tile by the old one."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.program = plan, plan.program
        self.blocks: dict[Block, list[Operation]] = {block: [] for block in self.program.blocks}
        self.anchor: Value = self.program.flow.entry.terminator
        self._in_registers: dict[Tile, Tile] = {}
        self._in_shared: dict[Tile, SharedTile] = {}
        self._available: dict[tuple[Tile, LinearLayout], list[Tile]] = {}
        self._invariant_factors = self._find_invariant_factors()

    def run(self) -> dict[Block, list[Operation]]:
        phis = {phi: phi.copy(incoming=list(phi.incoming)) for phi in self.program.all(Phi)}
        self._in_registers.update(phis.items())
        for block, operations in self.program.blocks.items():
            for operation in operations:
                self.anchor = operation.anchor
                if isinstance(operation, Phi):
                    self._add(phis[operation])
                elif isinstance(operation, SharedTile):
                    self._in_shared[operation] = self._add(operation.copy(layout=None))
                elif not isinstance(operation, TileOperation):
                    self._add(operation)
                elif not is_lazy(operation):
                    self._rewrite(operation)
            self.anchor = block.terminator
            for loop in self.program.loops:
                if block in loop.entries:
                    self._hoist_conversions(loop)
            for old, new in phis.items():
                for index, source in enumerate(old.blocks):
                    if source == block:
                        new.incoming[index] = self._get(old.incoming[index], old.assigned_layout)
        return self.blocks

    def _add(self, operation: AnyOperation) -> AnyOperation:
        self.blocks[operation.block].append(operation)
        return operation

    def _get(self, tile: Tile, layout: LinearLayout) -> Tile:
        """Gives a tile in a layout, here."""
        earlier = self._available.setdefault((tile, layout), [])
        for found in earlier:
            if self.program.flow.dominates(found.block, self.anchor.block):
                return found
        if tile in self._in_registers:
            earlier.append(self._converted(self._in_registers[tile], layout))
        elif tile in self._in_shared:
            earlier.append(self._add(LoadShared(self.anchor, tile.type, self._in_shared[tile], layout=layout)))
        else:
            earlier.append(self._add(self._copy_in_layout(tile, layout)))
        return earlier[-1]

    def _converted(self, tile: Tile, layout: LinearLayout) -> Tile:
        return tile if tile.layout == layout else self._add(ConvertLayout(self.anchor, tile.type, tile, layout=layout))

    def _copy_in_layout(self, operation: AnyTileOperation, layout: LinearLayout) -> AnyTileOperation:
        operands = {tile: self._get(tile, wanted) for tile, wanted in requests(self.plan, operation, layout)}
        copy = operation.copy(anchor=self.anchor, layout=layout)
        copy.replace_operands(lambda operand: operands.get(operand, operand))
        return copy

    def _rewrite(self, old: TileOperation) -> None:
        layout = old.assigned_layout
        new = self._copy_in_layout(old, layout)
        if isinstance(old, Mma) and isinstance(new, Mma):
            new.a, new.b = self._factors(old)
        if isinstance(new, ops.Reduce | ops.Sort):
            new.layout = new.layout_after(new.source.assigned_layout)
        self._add(new)
        if isinstance(old, Tile) and isinstance(new, Tile):
            self._in_registers[old] = self._converted(new, layout)
            if old in self._invariant_factors:
                (self._in_shared[old],) = self._stage([self._invariant_factors[old]])

    def _hoist_conversions(self, loop: Loop) -> None:
        """Converts once what a loop needs of earlier tiles in other layouts, if that takes few registers."""
        pending = [
            request
            for operation in self.program.all(TileOperation)
            if operation in loop and not isinstance(operation, Phi) and not is_lazy(operation)
            for request in requests(self.plan, operation, operation.assigned_layout)
        ]
        while pending:
            tile, layout = pending.pop()
            if is_lazy(tile):
                pending += requests(self.plan, tile, layout)
            elif tile not in loop and len(layouts.registers(layout, tile.type.size)) <= _FEW_REGISTERS:
                self._get(tile, layout)

    # The factors of products

    def _find_invariant_factors(self) -> dict[Tile, tuple[Mma, int]]:
        """Finds the tiles that are made before their product's loop, and so are staged only once."""
        found: dict[Tile, tuple[Mma, int]] = {}
        for product in self.program.all(Mma):
            for side, factor in enumerate(product.factors):
                base = strip_views(factor)[0]
                is_held = not isinstance(base, ops.View | ops.Concat | Phi) and not _is_free(product, side)
                if is_held and self.program.depth(base.block) < self.program.depth(product.block):
                    found.setdefault(base, (product, side))
        return found

    def _factors(self, product: Mma) -> list[Tile]:
        at_hand = [self._factor_at_hand(product, side) for side in range(2)]
        missing = [(product, side) for side in range(2) if at_hand[side] is None]
        staged = iter(self._stage(missing) if missing else ())
        return [
            found or self._view(next(staged), factor) for found, factor in zip(at_hand, product.factors, strict=True)
        ]

    def _factor_at_hand(self, product: Mma, side: int) -> Tile | None:
        factor, instruction = product.factors[side], product.selected
        base, onto = strip_views(factor)
        if shared := self._in_shared.get(base):
            if instruction.takes_registers(side) or instruction.reads_directly(side, shared.placement.through(onto)):
                return self._view(shared, factor)
        elif instruction.takes_registers(side) and _is_free(product, side):
            return self._get(factor, instruction.operand_layouts[side])
        return None

    def _view(self, shared: SharedTile, factor: Tile) -> SharedTile:
        """Gives a factor in shared memory, given the tile there that it is a view of."""
        base, onto = strip_views(factor)
        if base is factor:
            return shared
        return self._add(SharedView(self.anchor, factor.type, shared.buffer, shared.placement.through(onto), shared))

    def _stage(self, factors: list[tuple[Mma, int]]) -> list[SharedTile]:
        """Writes the tiles under some factors to shared memory, for all threads to read."""
        plan, stores = self.plan, []
        for product, side in factors:
            base, onto = strip_views(product.factors[side])
            held = natural_layout(plan, base)
            window = getattr(base, "window", None)
            order = plan.alignment.memory_order(window) if window else held
            placement = product.selected.place(side, base.type, onto, order, held)
            buffer = Buffer("a factor", layouts.padded(base.type.bytes, placement.padded_row), plan.shared_alignment)
            stores.append(StoreShared(self.anchor, base.type, buffer, placement, self._get(base, held)))
        self._add(Barrier(self.anchor))
        staged: list[SharedTile] = [self._add(store) for store in stores]
        if plan.is_specialized and plan.target.has_wgmma:
            self._add(AsyncFence(self.anchor))
        self._add(Barrier(self.anchor))
        return staged


def _is_free(product: Mma, side: int) -> bool:
    """Tells whether a factor can be had in the layout that the instruction needs without a conversion."""
    factor = product.factors[side]
    return factor.is_rematerialized or factor.layout == product.selected.operand_layouts[side]
