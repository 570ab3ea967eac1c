"""Chooses a kernel's threads, and a layout for each tile.

Products and loads have a layout that suits them, which flows forward. Then each operation asks its operands for the
layout that it needs, and those that can give it for free do. Cheap tiles are rematerialised for each user instead.
Triton's pass `RemoveLayoutConversions` has the same three ingredients.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.llvm.values import Block
from rutile.compiler.tile.ir import boxes, layouts
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.asynchronous import PipelinedLoad
from rutile.compiler.tile.ir.clusters import Fetch
from rutile.compiler.tile.ir.elements import Role
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2
from rutile.compiler.tile.ir.operations import Concat, Load, Map, Mma, Operation, Store, Tile, TileOperation, View
from rutile.compiler.tile.ir.types import embedding
from rutile.compiler.tile.passes.plan import Plan

_SECTOR_BYTES = 32
_SHUFFLE_COST = 3
"""What a shuffle and the operation after it cost, in loads from shared memory."""
_CONVERSION_COST = 3
"""What a conversion of layouts costs, in shuffles of each element."""
_MOST_BYTES_TO_SORT_BY_LINES = 64 << 10
"""A conversion of a larger tile would not fit in every GPU's shared memory."""
_FROM_VECTORS, _FROM_SCALARS, _FROM_PRODUCT = 1, 2, 3
"""How strongly a tile wants its layout, by where that comes from."""

Request = tuple[Tile, LinearLayout]
Users = dict[Operation, list[Operation]]


def choose_threads(plan: Plan) -> None:
    """Chooses the size of a block that is not warp-specialised."""
    program, warp = plan.program, plan.target.warp_size
    largest = max((operation.type.size for operation in program.all(TileOperation)), default=1)
    if plan.schedule.warps:
        plan.threads = warp * plan.schedule.warps
    elif products := program.all(Mma):
        held = sum({product.shape: product.type.size for product in products}.values())
        plan.threads = warp if held <= 512 else 128 if held <= 128 * 128 else 256
    elif program.all(ops.Reduce):  # Every thread pays for the shuffles and barriers, so each should have more to add.
        plan.threads = min(max(min(largest // 32, 256), largest // 64, warp), 1024)
    else:
        plan.threads = min(max(largest // 16, min(largest // 8, 128), warp), 1024)


def mark_rematerialized(plan: Plan) -> None:
    """Marks constants, pipelined loads, which can be read in any layout, and what is cheaply made of those."""
    program, users = plan.program, plan.program.users()
    from_pipelines: set[Tile] = set()
    for tile in program.all(Tile):
        if isinstance(tile, Load) and tile.transfer:
            tile.is_rematerialized = True
            from_pipelines.add(tile)
            continue
        is_cheap = isinstance(tile, View | Concat) or (
            isinstance(tile, Map) and tile.function.is_pure and not tile.function.closure
        )
        if from_pipelines.intersection(tile.inputs):
            from_pipelines.add(tile)
            if isinstance(tile, Map):  # Computing it again in a deeper loop would cost more than holding it.
                depth = program.depth(tile.block)
                is_cheap &= all(program.depth(block) == depth for block, _ in readers(tile, users))
        is_constant = isinstance(tile, ops.Splat | ops.Iota | ops.InBounds)
        tile.is_rematerialized = is_constant or (is_cheap and all(operand.is_rematerialized for operand in tile.inputs))
        if not tile.is_rematerialized and not isinstance(tile, View) and tile.type.bytes > 4 * plan.target.registers:
            message = (
                f"a tile of {tile.type} takes {tile.type.bytes} bytes, "
                f"and a block's registers hold {4 * plan.target.registers}"
            )
            raise Diagnostic(message, source.location(tile.anchor), ["help: use smaller tiles, and a loop over them"])


def spread_reductions(plan: Plan) -> None:
    """Marks the reductions whose lanes need not all learn each result, because it is never broadcast again.

    Two lanes then trade halves of their lines at each step, so 8 lines take 9 shuffles in place of 40.
    """
    users = plan.program.users()

    def is_broadcast(tile: Tile) -> bool:
        found: list[Operation] = [tile]
        for each in found:
            found += [user for user in users[each] if user not in found]
        return any(isinstance(each, Mma) or (isinstance(each, View) and each.is_broadcast) for each in found)

    for reduction in plan.program.all(ops.Reduce):
        if reduction.function.role == Role.COMMUTES and reduction.function.is_pure and not is_broadcast(reduction):
            reduction.spreading_lanes = plan.lane_bits


def assign_layouts(plan: Plan) -> None:
    """Gives every operation that holds registers of its own a layout. For the others it is only a preference."""
    LayoutAssignment(plan).run()


def is_lazy(operation: Operation) -> bool:
    """Tells whether a tile is made only where it is used, in the layout that its user needs."""
    return isinstance(operation, View | Concat) or (isinstance(operation, Tile) and operation.is_rematerialized)


def readers(tile: Tile, users: Users) -> Iterator[tuple[Block, Operation]]:
    """Yields the operations that really read a tile, each with the block where it does so."""
    for user in users[tile]:
        if isinstance(user, Tile) and is_lazy(user):
            yield from readers(user, users)
        elif isinstance(user, ops.Phi):
            yield from ((block, user) for each, block in zip(user.incoming, user.blocks, strict=True) if each is tile)
        else:
            yield user.block, user


def natural_layout(plan: Plan, tile: TileOperation) -> LinearLayout:
    """Gives the layout in which a tile is cheapest to have."""
    vector = max(layouts.VECTOR_BYTES // tile.type.element_bytes, 1)
    return tile.layout or layouts.blocked(bits_of(tile.type.size - 1), vector, plan.thread_bits)


def requests(plan: Plan, operation: TileOperation, layout: LinearLayout) -> list[Request]:
    """Lists what an operation in a layout needs of its operands. A product finds its factors for itself."""
    match operation:
        case View():
            return [(operation.source, layout.then(operation.onto))]
        case Concat() | ops.Gather() | ops.Scatter():
            return [(tile, layout.then(embedding(operation.shape, tile.shape))) for tile in operation.inputs]
        case Mma():
            return [(operation.accumulator, layout)]
        case ops.Reduce():
            return [(operation.source, _layout_to_reduce(plan, operation))]
        case ops.Sort():
            return [(operation.source, _layout_to_sort(plan, operation))]
        case ops.Extract() | Fetch():
            return [(operation.source, natural_layout(plan, operation.source))]
    return [(tile, layout) for tile in operation.inputs]


def _layout_to_sort(plan: Plan, sort: ops.Sort) -> LinearLayout:
    """A sort exchanges each element many times, so one conversion pays if it brings more of a line into each thread."""
    kind, held = sort.source.type, natural_layout(plan, sort.source)
    axis = kind.axis_bits(sort.axis)
    order = [*axis, *(bit for bit in bits_of(kind.size - 1) if bit not in axis)]
    by_lines = layouts.blocked(order, kind.size, plan.thread_bits)

    def exchanges(layout: LinearLayout) -> int:
        """Counts the steps of the network that leave a thread. Those that also leave the warp count twice."""
        counts = (sum(bit in axis for bit in threads) for threads in (layout, layout[plan.lane_bits :]))
        return sum(count * (count + 1) // 2 for count in counts)

    may_convert = kind.bytes <= _MOST_BYTES_TO_SORT_BY_LINES
    return by_lines if may_convert and exchanges(by_lines) + _CONVERSION_COST < exchanges(held) else held


def _layout_to_reduce(plan: Plan, reduction: ops.Reduce) -> LinearLayout:
    """A tile in shared memory can be read in any layout, so its threads take whole lines where they can."""
    tile = reduction.source
    if not tile.is_rematerialized or (offsets := _byte_offsets(tile)) is None:
        return natural_layout(plan, tile)
    axis = tile.type.axis_bits(reduction.axis)

    def cost(vector_bytes: int) -> int:
        """Counts a thread's loads and shuffles, which compete with the products for shared memory."""
        layout = _layout_of_lines(plan, reduction, offsets, vector_bytes)
        elements = layouts.registers(layout, tile.type.size)
        lines = len({position & ~sum(axis) for position in elements})
        shuffles = lines * sum(bit in axis for bit in layout)
        return len(elements) * tile.type.element_bytes // vector_bytes + _SHUFFLE_COST * shuffles

    return _layout_of_lines(plan, reduction, offsets, min((layouts.VECTOR_BYTES, 8, 4), key=cost))


def _layout_of_lines(plan: Plan, reduction: ops.Reduce, offsets: LinearLayout, vector_bytes: int) -> LinearLayout:
    tile = reduction.source
    in_memory_order = sorted(bits_of(tile.type.size - 1), key=lambda bit: offsets(bit).bit_length())
    spare = max(len(in_memory_order) - plan.thread_bits, 0)
    vector = [bit for bit in in_memory_order[:spare] if offsets(bit) < vector_bytes]
    reduced = [bit for bit in in_memory_order if bit in tile.type.axis_bits(reduction.axis) and bit not in vector]
    kept = [bit for bit in in_memory_order if bit not in reduced and bit not in vector]
    # Warps take lines first, since a line that spans two needs a barrier. Lanes then avoid bank conflicts.
    warps = [(kept or reduced or [0]).pop() for _ in range(plan.thread_bits - plan.lane_bits)]
    candidates, banks, lanes = [*kept[: plan.lane_bits], *reduced], {0}, []
    for bit in candidates:
        if (bank := offsets(bit) % layouts.LINE_BYTES) not in banks and (bit in kept or len(kept) < plan.lane_bits):
            lanes.append(bit)
            banks |= {bank ^ other for other in banks}
    lanes = lanes[: log2(layouts.LINE_BYTES // vector_bytes)]
    lanes += [bit for bit in candidates if bit not in lanes]
    return LinearLayout([*layouts.filled(lanes, plan.lane_bits), *warps])


def _byte_offsets(tile: Tile) -> LinearLayout | None:
    """Maps a tile's positions to offsets in a pipelined load of its size that it is made of, if there is one."""
    if isinstance(tile, Load | PipelinedLoad) and tile.transfer:
        return LinearLayout(tile.type.element_bytes * offset for offset in tile.transfer.place)
    if isinstance(tile, View) and not tile.is_broadcast:
        offsets = _byte_offsets(tile.source)
        return offsets and tile.onto.then(offsets)
    return next(filter(None, map(_byte_offsets, tile.inputs)), None) if isinstance(tile, Map) else None


class LayoutAssignment:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.alignment, self.users = plan, plan.alignment, plan.program.users()
        self._strength: dict[TileOperation, int] = {}

    def run(self) -> None:
        operations = self.plan.program.all(TileOperation)
        for _ in range(3):  # More than once, for what goes round loops.
            for operation in operations:
                self._flow_forward(operation)
        if not self.plan.is_specialized:
            for product in self.plan.program.all(Mma):
                if product.selected.takes_registers(0) and 0 not in product.selected.operand_layouts[0]:
                    self._load_in_place(product)
        for _ in range(2):
            for operation in reversed(operations):
                if not is_lazy(operation):
                    operation.layout = natural_layout(self.plan, operation)
                    self._adopt_where_free(requests(self.plan, operation, operation.layout))

    def _load_in_place(self, product: Mma) -> None:
        """Has threads load just the elements of A that they must give to a product, if those fill whole sectors."""
        pending, chosen = [(product.a, product.selected.operand_layouts[0])], dict[Tile, LinearLayout]()
        while pending:
            tile, layout = pending.pop()
            if tile.is_rematerialized or chosen.get(tile) == layout:
                continue
            suits = type(tile) is Load and self._suits(tile, layout) and tile.type.size > 2 * self.plan.threads
            if tile in chosen or not (suits or isinstance(tile, Map | View | Concat)):
                return
            chosen[tile] = layout
            pending += requests(self.plan, tile, layout)
        if all(user in chosen or user is product for tile in chosen for user in self.users[tile]):
            for tile, layout in chosen.items():
                tile.layout = layout

    def _for_memory(self, access: Load | Store) -> LinearLayout:
        window = access.window
        return layouts.blocked(
            self.alignment.memory_order(window), self.alignment.vector(window), self.plan.thread_bits
        )

    def _for_store(self, store: Store) -> LinearLayout:
        """Takes the layout of the stored tile if that suits memory, and else if it can one that shuffles lead to."""
        plan, window, offered = self.plan, store.window, store.value.layout
        if offered and self._suits(store, offered):
            return offered
        if offered and plan.is_specialized and self._strength.get(store.value) == _FROM_PRODUCT:
            wider = layouts.with_vectors(offered, self.alignment.memory_order(window), self.alignment.vector(window))
            if layouts.traded_lanes(store.type, offered, wider, plan.lane_bits) and self._suits(store, wider):
                return wider
        return self._for_memory(store)

    def _flow_forward(self, operation: TileOperation) -> None:
        known = {tile: tile.layout for tile in operation.inputs if tile.layout is not None}
        strength = max((self._strength[tile] for tile in known), default=0)
        match operation:
            case Mma():
                layout, strength = operation.selected.accumulator_layout, _FROM_PRODUCT
            case Load():
                layout = self._for_memory(operation)
                strength = _FROM_VECTORS if self.alignment.vector(operation.window) > 1 else _FROM_SCALARS
            case ops.Scatter() if self._would_split_sectors(operation):
                layout = self._for_memory(operation)
            case Store():
                layout = self._for_store(operation)
            case ops.ToScalar():
                layout = LinearLayout([0] * self.plan.thread_bits)
            case ops.Reduce():  # Its operand is never converted, so this follows from it.
                layout = operation.layout_after(_layout_to_reduce(self.plan, operation))
            case ops.Sort():
                layout = operation.layout_after(_layout_to_sort(self.plan, operation))
            case _ if not known or isinstance(operation, ops.Extract):
                return
            case View():
                if operation.is_broadcast:
                    return
                layout = known[operation.source].then(operation.onto.inverse())
            case Concat():
                layout = next(iter(known.values())).then(embedding(operation.first.shape, operation.shape))
            case _:
                order = bits_of(operation.type.size - 1)
                layout = known[
                    max(known, key=lambda tile: (self._strength[tile], layouts.run_length(known[tile], order)))
                ]
        operation.layout, self._strength[operation] = layout, strength

    def _would_split_sectors(self, scatter: ops.Scatter) -> bool:
        """Tells whether each of a thread's atomics would reach only part of a sector. No cache merges those."""
        window, offered = scatter.window, scatter.value.layout
        if scatter.combine == ops.Combine.REPLACE or offered is None:
            return False
        return layouts.run_length(offered, self.alignment.memory_order(window)) > self.alignment.vector(window)

    def _suits(self, access: Load | Store, layout: LinearLayout) -> bool:
        """Tells whether a warp's accesses would fill whole sectors of memory, or a copy engine could take over."""
        plan, window, kind = self.plan, access.window, access.type
        if isinstance(access, Store) and access.tensor and boxes.for_store(kind, access.tensor, layout, plan.lane_bits):
            return True
        if kind.size <= 2 * plan.threads or layout == self._for_memory(access):
            return True
        order, unit = self.alignment.memory_order(window), self.alignment.unit_axis(window)
        sector = min(_SECTOR_BYTES // kind.element_bytes, kind.shape[-1 if unit is None else unit])
        is_vector = layouts.run_length(layout, order) <= 2 * self.alignment.vector(window)
        return is_vector and layouts.warp_run_length(layout, order, plan.lane_bits) >= sector

    def _can_adopt(self, tile: Tile, layout: LinearLayout) -> bool:
        if tile.is_rematerialized or tile.layout == layout:
            return True
        if tile.layout is None and not isinstance(tile, View | Concat):
            return True
        if len(self.users[tile]) > 1 or not isinstance(tile, Load | Map | View | Concat):
            return False
        if isinstance(tile, Load):
            return self._suits(tile, layout)
        return all(self._can_adopt(*request) for request in requests(self.plan, tile, layout))

    def _adopt_where_free(self, wanted: list[Request]) -> None:
        for tile, layout in wanted:
            if not tile.is_rematerialized and tile.layout != layout and self._can_adopt(tile, layout):
                tile.layout = layout
                self._adopt_where_free(requests(self.plan, tile, layout))
