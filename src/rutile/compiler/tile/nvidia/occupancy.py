"""For a warp-specialised kernel, chooses its warpgroups, the blocks that share an SM, and the stages of each ring.

The thresholds come from sweeps of the benchmark's GEMMs and attention on an H200.
"""

from __future__ import annotations

from rutile.compiler.tile.ir.asynchronous import BARRIER_BYTES, MmaOperands, Ring
from rutile.compiler.tile.ir.operations import Load, Map, Mma, Phi, Tile, View
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.nvidia import wgmma
from rutile.compiler.tile.passes import allocation
from rutile.compiler.tile.passes.chains import find_chains
from rutile.compiler.tile.passes.plan import Plan, Unsuited

_MAX_WARPGROUPS, _MAX_RESIDENT = 4, 3
_ACCUMULATOR_REGISTERS, _MOST_ACCUMULATOR_REGISTERS = 128, 192
"""What a thread can spare for accumulators, and what it must spare if that keeps each row in one warp."""
_OTHER_REGISTERS = 48
"""A guess at what a consumer needs besides its accumulators."""
_FRAGMENT_REGISTERS = 40
"""What it needs besides for the factors of `mma.sync`."""
_FEW_REGISTERS = 32
"""A thread with fewer accumulators would spend its time reading factors."""
_ENOUGH_STAGES, _MOST_STAGES = 3, 8


def choose_consumers(plan: Plan) -> None:
    """Takes as few warpgroups as can hold the accumulators. Small blocks then hide each other's epilogues."""
    group, products = plan.target.warpgroup_size, plan.program.all(Mma)
    plan.accumulator_elements = elements = _accumulator_elements(plan.program)
    threads = 1 << (-(-elements // _ACCUMULATOR_REGISTERS) - 1).bit_length()
    with_whole_rows = max(product.type.size // product.shape[-1] for product in products) // wgmma.HEIGHT * group
    if plan.target.has_wgmma and elements <= with_whole_rows * _MOST_ACCUMULATOR_REGISTERS:
        threads = min(threads, with_whole_rows)
    if not plan.target.has_wgmma and elements >= 2 * group * _FEW_REGISTERS and not _has_room_for_two(plan):
        threads = max(threads, 2 * group)  # A warp waits for its own `mma.sync`, so another must take its place.
    if plan.schedule.warps:
        threads = plan.schedule.warps * plan.target.warp_size
    plan.threads = min(max(threads, group), _MAX_WARPGROUPS * group)


def _has_room_for_two(plan: Plan) -> bool:
    """Tells whether two blocks could share a multiprocessor, each with the fewest stages."""
    loads = (load for load in plan.program.all(Load) if load.transfer)
    least = sum(load.type.bytes * (2 if plan.program.depth(load.block) else 1) for load in loads)
    return least < plan.target.shared_bytes_for_each(2)


def choose_occupancy(plan: Plan) -> None:
    """Takes the most blocks on an SM that leave each its registers and enough stages."""
    target, schedule, producer = plan.target, plan.schedule, _producer_registers(plan)
    accumulators = plan.accumulator_elements // plan.threads
    needed = accumulators + _OTHER_REGISTERS
    if not target.has_wgmma:
        needed += _FRAGMENT_REGISTERS
    if any(find_chains(plan.program)):  # A product that feeds another holds its result twice for a while.
        needed += accumulators // 2
    instructions = [each.instruction for each in plan.program.all(MmaOperands)]
    widest = max((each.registers_needed for each in instructions if isinstance(each, wgmma.Wgmma)), default=0)
    without_rings = allocation.arrange(plan)[1]
    for resident in range(schedule.resident or _MAX_RESIDENT, 0, -1):
        room = target.shared_bytes_for_each(resident) - without_rings
        stages = _stages(plan.rings, room, schedule.stages or _MOST_STAGES)
        has_registers = target.role_registers(plan.threads, resident, producer)[1] >= needed
        has_registers &= target.registers_for_each(plan.threads + target.warpgroup_size, resident) >= widest
        is_deep = max(stages, default=0) >= (schedule.stages or _ENOUGH_STAGES) or not any(r.depth for r in plan.rings)
        # With `mma.sync`, a second warpgroup is worth more than a third stage.
        is_deep |= not target.has_wgmma and (plan.threads, resident) == (target.warpgroup_size, 2)
        if stages and (resident == 1 or (has_registers and (is_deep or schedule.resident))):
            break
    else:
        raise Unsuited("two stages of its loads do not fit in shared memory", plan.rings[0].slots[0].block.terminator)
    plan.resident_blocks = resident
    for ring, count in zip(plan.rings, stages, strict=True):
        ring.set_stages(count)
    if (plan.threads, resident) != (target.warpgroup_size, 1):  # Otherwise every thread has all that it can use.
        plan.role_registers = target.role_registers(plan.threads, resident, producer)


def _producer_registers(plan: Plan) -> int:
    """Gives the least that a producer's thread needs. With less, ptxas spills the addresses of its copies."""
    if any(slot.transfer.indices for ring in plan.rings for slot in ring.slots):
        return 56
    return 40 if any(ring.has_thread_copies for ring in plan.rings) or not plan.target.has_wgmma else 24


def _accumulator_elements(program: Program) -> int:
    """Counts the elements of the products' accumulators, and of the tiles like them that loops carry, at most."""

    def origin(tile: Tile) -> Tile:
        """Gives the product or the phi whose registers a tile can take over."""
        sources: list[Tile] = []
        if isinstance(tile, Mma):
            sources = [tile.accumulator]
        elif isinstance(tile, Map | View) or (isinstance(tile, Phi) and tile.block not in headers):
            sources = tile.inputs
        found = (origin(each) for each in sources if each.type.size == tile.type.size)
        return next((each for each in found if isinstance(each, Mma | Phi)), tile)

    products, headers = program.all(Mma), {loop.header for loop in program.loops}
    carried = [phi for header in headers for phi in program.phis(header)]
    held = {*map(origin, products), *(phi for phi in carried if any(phi.shape == each.shape for each in products))}
    innermost = max(program.depth(tile.block) for tile in held)
    held = {tile for tile in held if isinstance(tile, Mma) or program.depth(tile.block) == innermost}

    # In a loop, a product that starts after another's result is dead can take its registers.
    numbers = {operation: number for number, operation in enumerate(program.operations)}
    deaths = {
        tile: numbers[tile] for tile in held if isinstance(tile, Mma) and 0 < program.depth(tile.block) == innermost
    }
    for operation, number in numbers.items():
        for tile in operation.operands:
            if isinstance(tile, Tile) and (first := origin(tile)) in deaths and tile.type.bytes == first.type.bytes:
                is_carried = isinstance(operation, Phi) and operation.block in headers
                deaths[first] = max(deaths[first], len(numbers) if is_carried else number)

    def alive_at(product: Tile) -> int:
        loop = program.loop_of(product.block)
        dead = {tile for tile, death in deaths.items() if death < numbers[product] or numbers[tile] > numbers[product]}
        return sum(tile.type.size for tile in held if tile not in dead or program.loop_of(tile.block) is not loop)

    return max(map(alive_at, deaths or products))


def _stages(rings: list[Ring], room: int, most: int) -> list[int]:
    """Shares out the room. It gives nothing if a ring in a loop cannot have its two stages.

    After that, the innermost rings get a third stage, the others a second, and the innermost all that is left.
    """
    deepest = max(ring.depth for ring in rings)

    def fits(counts: list[int]) -> bool:
        return sum((ring.stage_bytes + 2 * BARRIER_BYTES) * n for ring, n in zip(rings, counts, strict=True)) <= room

    best = [2 if ring.depth else 1 for ring in rings]
    if not fits(best):
        return []
    for count in range(2, most + 1):
        deeper = [count if ring.depth == deepest else n for ring, n in zip(rings, best, strict=True)]
        if fits(deeper) and (deepest or count == 2):
            best = deeper
        doubled = [max(n, 2) for n in best]
        if count == min(_ENOUGH_STAGES, most) and fits(doubled):
            best = doubled
    return best
