"""Chooses a kernel's threads, and a layout for each tile.

Products and loads have a layout that suits them, which flows forward. Then each operation asks its operands for the
layout that it needs, and those that can give it for free do. What is left is converted through shared memory.
"""

from __future__ import annotations

from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.tile import layouts
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.ir import Program, Tile, axis_bits, embedding
from rutile.compiler.tile.layouts import LANE_BITS, Product
from rutile.compiler.tile.linear import Linear, bits_of, log2

REGISTER_FILE_BYTES = 256 << 10
_SECTOR_BYTES = 32
_FROM_VECTORS, _FROM_SCALARS, _FROM_PRODUCT = 1, 2, 3
"""How strongly a tile wants its layout."""


def choose_threads(program: Program) -> int:
    if products := program.of_kind("mma"):
        held = sum({tile.shape: tile.size for tile in products}.values())
        return 32 if held <= 512 else 128 if held <= 128 * 128 else 256
    largest = max((tile.size for tile in program.tiles), default=1)
    if program.of_kind("reduce"):  # Every thread pays for the shuffles and barriers, so each should have more to add.
        return min(max(min(largest // 32, 256), largest // 64, 32), 1024)
    return min(max(largest // 16, min(largest // 8, 128), 32), 1024)


class Assignment:
    def __init__(self, program: Program, facts: Facts, arch: int, threads: int) -> None:
        self.program, self.facts, self.arch = program, facts, arch
        self.thread_bits = log2(threads)
        self.users = program.users()
        self.layouts: dict[Tile, Linear] = {}
        self._strength: dict[Tile, int] = {}
        self.recomputed: set[Tile] = set()
        """The tiles that are computed afresh in whatever layout each user wants."""
        for tile in program.tiles:
            if self._is_recomputed(tile):
                self.recomputed.add(tile)
            elif tile.kind not in ("view", "store") and tile.size * tile.bits // 8 > REGISTER_FILE_BYTES:
                message = (
                    f"a tile of {tile.type_name} takes {tile.size * tile.bits // 8} bytes, "
                    f"and a block's registers hold {REGISTER_FILE_BYTES}"
                )
                raise Refusal(message, source.location(tile.anchor), ["help: use smaller tiles, and a loop over them"])
        keep_rows = any(self._needs_whole_rows(product, set()) for product in program.of_kind("mma"))
        self.products = {tile: self._lay_out_product(tile, keep_rows) for tile in program.of_kind("mma")}
        for tile in program.tiles * 3:  # More than once, for what goes round loops.
            self._flow_forward(tile)
        for tile in program.tiles[::-1] * 2:
            if tile not in self.recomputed and tile.kind not in ("view", "cat"):
                self.layouts.setdefault(tile, self.natural(tile))
                for operand, layout in self.requests(tile, self.layouts[tile]):
                    if self._can_adopt(operand, layout):
                        self._adopt(operand, layout)

    def _is_recomputed(self, tile: Tile) -> bool:
        is_plain = tile.kind in ("view", "cat") or (tile.kind == "map" and tile.is_pure and not tile.closure)
        return tile.kind in ("splat", "iota", "inside") or (is_plain and self.recomputed.issuperset(tile.operands))

    def _lay_out_product(self, tile: Tile, keep_rows: bool) -> Product:
        instruction, depth = layouts.tensor_core_instruction(tile, self.arch)
        total = layouts.for_total(tile, bool(instruction), self.thread_bits, keep_rows)
        return layouts.product_layouts(tile, total, instruction, depth)

    def _needs_whole_rows(self, tile: Tile, seen: set[Tile]) -> bool:
        seen.add(tile)
        for user in self.users[tile]:
            if (user.kind == "mma" and user.operands[0] is tile) or (
                user.kind == "reduce" and user.axis == len(user.shape) - 1
            ):
                return True
            if user.kind in ("map", "phi", "choose") and user not in seen and self._needs_whole_rows(user, seen):
                return True
        return False

    def natural(self, tile: Tile) -> Linear:
        """The layout in which a tile is cheapest to have."""
        return self.layouts.get(tile) or layouts.blocked(
            bits_of(tile.size - 1), max(128 // tile.bits, 1), self.thread_bits
        )

    def for_memory(self, access: Tile) -> Linear:
        return layouts.blocked(self.facts.memory_order(access), self.facts.vector(access), self.thread_bits)

    def requests(self, tile: Tile, layout: Linear) -> list[tuple[Tile, Linear]]:
        """What a tile in a layout needs of its inputs."""
        if tile.kind == "view":
            return [(tile.operands[0], layout.then(tile.source))]
        if tile.kind == "cat":
            return [(operand, layout.then(embedding(tile.shape, operand.shape))) for operand in tile.operands]
        if tile.kind == "mma":
            return [(tile.operands[2], layout)]
        if tile.kind in ("reduce", "extract"):
            return [(tile.operands[0], self.natural(tile.operands[0]))]
        return [(operand, layout) for operand in tile.inputs]

    def _flow_forward(self, tile: Tile) -> None:
        known = [operand for operand in tile.operands if operand in self.layouts]
        strength = max((self._strength[operand] for operand in known), default=0)
        order = bits_of(tile.size - 1)
        if tile.kind == "mma":
            layout, strength = self.products[tile].total, _FROM_PRODUCT
        elif tile.kind == "load":
            layout = self.for_memory(tile)
            strength = _FROM_VECTORS if self.facts.vector(tile) > 1 else _FROM_SCALARS
        elif tile.kind == "store":
            offered = self.layouts[known[0]] if known else None
            layout = offered if offered and self._suits(tile, offered) else self.for_memory(tile)
        elif tile.kind == "scalar":
            layout = Linear([0] * self.thread_bits)
        elif tile.kind == "reduce":  # Its operand is never converted, so this follows from it.
            layout = self.natural(tile.operands[0]).then(embedding(tile.operands[0].shape, tile.shape))
        elif not known or tile.kind == "extract":
            return
        elif tile.kind == "view":
            if not tile.source.is_permutation(tile.size):
                return
            layout = self.layouts[known[0]].then(tile.source.inverse())
        elif tile.kind == "cat":
            layout = self.layouts[known[0]].then(embedding(known[0].shape, tile.shape))
        else:
            layout = self.layouts[
                max(known, key=lambda o: (self._strength[o], layouts.run_length(self.layouts[o], order)))
            ]
        self.layouts[tile], self._strength[tile] = layout, strength

    def _suits(self, access: Tile, layout: Linear) -> bool:
        """Whether a warp's accesses would fill whole sectors of memory."""
        if access.size <= 2 << self.thread_bits or layout == self.for_memory(access):
            return True
        order, unit = self.facts.memory_order(access), self.facts.unit_axis(access)
        row = access.shape[-1 if unit is None else unit]
        is_vector = layouts.run_length(layout, order) <= 2 * self.facts.vector(access)
        return is_vector and layouts.warp_run_length(layout, order) >= min(_SECTOR_BYTES * 8 // access.bits, row)

    def _can_adopt(self, tile: Tile, layout: Linear) -> bool:
        if tile in self.recomputed or self.layouts.get(tile) == layout:
            return True
        if tile not in self.layouts and tile.kind not in ("view", "cat"):
            return True
        if len(self.users[tile]) > 1 or tile.kind not in ("load", "map", "view", "cat"):
            return False
        if tile.kind == "load":
            return self._suits(tile, layout)
        return all(self._can_adopt(*request) for request in self.requests(tile, layout))

    def _adopt(self, tile: Tile, layout: Linear) -> None:
        if tile not in self.recomputed and self.layouts.get(tile) != layout:
            self.layouts[tile] = layout
            for operand, wanted in self.requests(tile, layout):
                if self._can_adopt(operand, wanted):
                    self._adopt(operand, wanted)

    def describe(self, tile: Tile) -> str:
        if tile in self.recomputed or tile.kind in ("view", "cat"):
            return "as each user needs it"
        layout, names = self.layouts[tile], {0: "-"}
        for axis in range(len(tile.shape)):
            names |= {bit: f"{'abcdef'[axis]}{1 << k}" for k, bit in enumerate(axis_bits(tile.shape, axis))}
        parts = (bits_of(layouts.register_mask(layout, tile.size)), layout[:LANE_BITS], layout[LANE_BITS:])
        text = ", ".join(
            f"{word} [{' '.join(names[bit] for bit in bits)}]"
            for word, bits in zip(("registers", "lanes", "warps"), parts, strict=True)
        )
        return f"{text}; {self.products[tile].instruction or 'multiply-adds'}" if tile.kind == "mma" else text
