"""Whether a kernel suits this lowering, and how its work is shared out."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.schedule import Schedule
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.llvm.values import Block, Op, Value
from rutile.compiler.tile import assign, layouts, scalars
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.hopper import boxes, wgmma
from rutile.compiler.tile.hopper.boxes import Boxes
from rutile.compiler.tile.hopper.emitter import GROUP
from rutile.compiler.tile.ir import Program, Tile, beneath
from rutile.compiler.tile.layouts import Product
from rutile.compiler.tile.linear import Linear

ARCH = 90
_MAX_GROUPS = 4
_TOTALS_EACH, _MOST_TOTALS_EACH = 128, 192
"""The registers that a thread can spare for totals, and what it must if that keeps each row in one warp."""
_SMALL_BYTES = 4096


class Unsuited(Exception):
    """Says why the kernel takes the portable lowering."""

    def __init__(self, reason: str, at: Value | None = None) -> None:
        where = source.location(at) if at else None
        super().__init__(f"{reason}, at {where}" if where else reason)


def find_streams(program: Program, facts: Facts) -> dict[Tile, Boxes]:
    """The loads that TMA fetches ahead: the operands of products, and whatever repeats or is small."""
    products = program.of_kind("mma")
    if not any(wgmma.suits(p, p.operands[0]) or layouts.tensor_core_instruction(p, ARCH)[0] for p in products):
        raise Unsuited("no product has types and a shape for tensor cores")
    operands = {beneath(operand)[0] for product in products for operand in product.operands[:2]}
    streams = {}
    for load in program.of_kind("load"):
        repeats, found = program.depth(load.anchor.block) > 0, boxes.for_load(facts, load)
        if found and (repeats or load in operands or load.size * load.bits <= 8 * _SMALL_BYTES):
            streams[load] = found
        elif repeats and load in operands:
            raise Unsuited("an operand is no box of an aligned input, padded with zeros", load.anchor)
    if not streams:
        raise Unsuited("no load is a box of an aligned input")
    return streams


def require_separable(program: Program, streams: dict[Tile, Boxes]) -> None:
    """The producer runs the scalar code alone, ahead of the others. So it must not need them, and none may drop out."""
    for tile in program.tiles:
        if not tile.is_pure:
            raise Unsuited("a function of elements may panic or print", tile.anchor)
        if tile.anchor.block not in program.flow.returning:
            raise Unsuited("tiles are used on the way to a panic", tile.anchor)
    accesses = list(memory.accesses(program.module, program.function))
    for access in accesses:
        if access.writes and any(root.op != Op.ALLOCA for root in memory.roots(access.address)):
            raise Unsuited("scalar code writes memory", access.instruction)
    for instruction in filter(memory.is_opaque_call, program.function.instructions()):
        raise Unsuited("a function is not inlined", instruction)
    unknown = scalars.dependents(program, (tile.anchor for tile in program.of_kind("scalar")))
    needed = [block.terminator for block in program.flow.order]
    needed += [value for load in streams for value in load.corner]
    if not all(access.writes for access in accesses) or any(not access.size for access in accesses):
        needed += [access.instruction for access in accesses]
    needed += [i for i in program.function.instructions() if intrinsics.name_of(i).startswith("load_constant")]
    for value in (value for value in needed if value in unknown):
        raise Unsuited("a branch or an address depends on a tile's contents", value)


def totals_held(program: Program) -> int:
    """The elements of all accumulators: those of products, and those that loops carry beside them."""

    def origin(tile: Tile) -> Tile:
        """What shares its registers."""
        same = [each for each in tile.operands[2 * (tile.kind == "mma") :] if each.size == tile.size]
        found = [origin(each) for each in same] if tile.kind in ("mma", "map", "view") else []
        return next((each for each in found if each.kind in ("mma", "phi")), tile)

    products = program.of_kind("mma")
    carried = [t for t in program.of_kind("phi") if t.anchor.block in program.flow.bodies]
    held = {*map(origin, products), *(tile for tile in carried if any(tile.shape == p.shape for p in products))}
    innermost = max(program.depth(tile.anchor.block) for tile in held)
    return sum(t.size for t in held if t.kind == "mma" or program.depth(t.anchor.block) == innermost)


def choose_consumers(program: Program, schedule: Schedule) -> int:
    """As few warpgroups as can hold the totals. Small blocks then share an SM, and hide each other's epilogues."""
    totals = totals_held(program)
    wanted = 1 << (-(-totals // _TOTALS_EACH) - 1).bit_length()
    by_rows = max(tile.size // tile.shape[-1] for tile in program.of_kind("mma")) // wgmma.HEIGHT * GROUP
    wanted = min(wanted, by_rows) if totals <= by_rows * _MOST_TOTALS_EACH else wanted
    return min(max(32 * (schedule.warps or 0) or wanted, GROUP), _MAX_GROUPS * GROUP)


def uneven_axes(program: Program) -> set[int]:
    """The axes of the grid along which some blocks go round a loop more often than others."""
    flow, found = program.flow, set()
    for call in intrinsics.calls(program.module, "tile_block"):
        varying = scalars.dependents(program, [call])
        for body in program.flow.bodies.values():
            exits = (b for b in body if not flow.is_check(b) and not body.issuperset(flow.successors[b]))
            found |= {call.arguments[0].constant or 0 for block in exits if block.terminator in varying}
    return found


class Assignment(assign.Assignment):
    """A stream can be read from shared memory in any layout, and so can what is cheaply made of it."""

    def __init__(self, program: Program, facts: Facts, threads: int, streams: dict[Tile, Boxes]) -> None:
        self.streams, self._streamed = streams, set(streams)
        super().__init__(program, facts, ARCH, threads)

    def _is_recomputed(self, tile: Tile) -> bool:
        if not self._streamed.intersection(tile.operands):
            return tile in self.streams or super()._is_recomputed(tile)
        self._streamed.add(tile)
        depth = self.program.depth
        is_local = tile.kind != "map" or all(depth(at) == depth(tile.anchor.block) for at, _ in self.readers(tile))
        return is_local and super()._is_recomputed(tile)

    def readers(self, tile: Tile) -> Iterator[tuple[Block, Tile | None]]:
        """Where a tile is really asked for: by an operation, or at a block's end by a phi."""
        for user in self.users[tile]:
            if user in self.recomputed or user.kind in ("view", "cat"):
                yield from self.readers(user)
            elif user.kind == "phi":
                yield from (
                    (at, None) for operand, at in zip(user.operands, user.blocks, strict=True) if operand is tile
                )
            else:
                yield user.anchor.block, user

    def _lay_out_product(self, tile: Tile, keep_rows: bool) -> Product:
        if wgmma.suits(tile, tile.operands[0]):
            return wgmma.lay_out(tile, self.thread_bits)
        return super()._lay_out_product(tile, keep_rows)

    def _suits(self, access: Tile, layout: Linear) -> bool:
        return bool(self.store_boxes(access, layout)) or super()._suits(access, layout)

    def store_boxes(self, access: Tile, layout: Linear) -> Boxes | None:
        """TMA's writes are not ordered with the threads' own accesses, so it must have the tensor to itself."""
        others = (tile for tile in self.program.of_kind("load", "store", "access") if tile is not access)
        if access.kind != "store" or any(self.facts.may_conflict(access, other) for other in others):
            return None
        return boxes.for_store(self.facts, access, layout)
