"""The steps of the lowering."""

from __future__ import annotations

from typing import NamedTuple

from rutile.bundle.model import DESCRIPTOR_BYTES, Code
from rutile.bundle.schedule import Schedule
from rutile.bundle.signature import Parameter, align_up
from rutile.compiler import intrinsics
from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value
from rutile.compiler.simt import entry, inline
from rutile.compiler.tile import accesses, emitter, scalars
from rutile.compiler.tile.facts import Facts
from rutile.compiler.tile.grid import Order
from rutile.compiler.tile.hopper import budget, consumer, plan, rings, turns, wgmma
from rutile.compiler.tile.hopper.boxes import ALIGNMENT
from rutile.compiler.tile.hopper.emitter import GROUP
from rutile.compiler.tile.hopper.pairs import Pairs
from rutile.compiler.tile.hopper.roles import Roles, share_registers
from rutile.compiler.tile.ir import Program, Tile, beneath
from rutile.compiler.tile.lift import lift
from rutile.compiler.tile.linear import Linear

_SPARE_REGISTERS, _LEAST_SPARE = 48, 32
"""For all but totals."""


class Specialised(NamedTuple):
    lowering: consumer.Lowering
    code: Code
    resident: int


def prepare(module: Module, facts: Facts) -> None:
    """Lets the producer read single elements for itself, as of a table of pages, and gives each edge a block."""
    if intrinsics.calls(module, "tile_scalar"):

        def loaded(tile: Tile) -> Value | None:
            if tile.size > 1 or not facts.is_constant(tile):
                return None
            return accesses.load(emitter.Emitter(Builder(tile.anchor)), facts, tile, Linear())[0]

        if scalars.fold(lift(module), loaded):
            inline.inline_all(module)
    module.run("function(break-crit-edges)")


def lower(program: Program, facts: Facts, order: Order, schedule: Schedule, fast_math: bool) -> Specialised:
    wgmma.take_narrow_operands(program, fast_math)
    streams = plan.find_streams(program, facts)
    plan.require_separable(program, streams)
    consumers, uneven = plan.choose_consumers(program, schedule), plan.uneven_axes(program)
    # Other uneven work is left to the GPU, which starts a block wherever one has ended.
    can_fold = order.band > 1 and uneven == {order.rank - 2}
    is_persistent = can_fold or not uneven if schedule.persistent is None else bool(schedule.persistent)
    order = order._replace(is_folded=can_fold and is_persistent)
    assignment, pairs = plan.Assignment(program, facts, consumers, streams), Pairs(program, order, streams)
    shared = pairs.shared if schedule.cluster != 1 else {}

    roles = Roles(program, consumers)
    if shared:
        pairs.share_checks(roles.emitter)
    all_rings = [rings.Ring(roles.emitter, assignment, loads, shared) for loads in rings.group(assignment)]
    roles.write_producer(all_rings)
    totals = plan.totals_held(program) // consumers
    overlap = _can_overlap(assignment, totals, consumers) if schedule.overlap is None else bool(schedule.overlap)
    lowering = consumer.Lowering(assignment, roles.emitter, all_rings, schedule.turns != 0, overlap)
    lowering.run()
    lowering.turns.settle()

    # A product that feeds another holds its result twice for a while.
    registers = totals + totals // 2 * any(turns.staggered_loops(assignment)) + _SPARE_REGISTERS
    widest = max(wgmma.registers_needed(tile, product) for tile, product in assignment.products.items())
    fixed = align_up(roles.emitter.shared_bytes, ALIGNMENT) + lowering.stores.bytes
    resident, stages = budget.choose(all_rings, fixed, consumers, registers, widest, schedule)
    lowering.stores.settle(fixed - lowering.stores.bytes)
    roles.begin_set_up()
    start, barriers = fixed, fixed + sum(ring.stage_bytes * n for ring, n in zip(all_rings, stages, strict=True))
    for ring, count in zip(all_rings, stages, strict=True):
        ring.settle(count, start, barriers)
        start, barriers = start + count * ring.stage_bytes, barriers + count * rings.BARRIER_BYTES
        for load in ring.loads:
            lowering.notes[load] = f"by TMA in {count} stages{', with multicast' * (load in shared)}"

    panics = lowering.panics()
    roles.emitter.builder = roles.assemble(order, resident, bool(shared), is_persistent)
    for condition, call in lowering.turns.start():
        control.only_if(condition, call)
    for last in (*panics, roles.end.block.terminator) if lowering.stores.bytes else ():
        roles.emitter.move_to(last)
        lowering.stores.wait()  # A block's shared memory goes with its threads.
    pairs.spare_the_innocent(panics, roles.end.block)
    code = Code(
        threads=consumers + GROUP,
        dynamic_shared_bytes=barriers,
        descriptors=tuple(roles.emitter.descriptors),
        persistent=is_persistent,
        paired_axis=pairs.axis if shared else None,
    )
    return Specialised(lowering, code, resident)


def _can_overlap(assignment: plan.Assignment, totals: int, consumers: int) -> bool:
    """Operands then stay in registers beside all the totals. If they do not fit, ptxas waits for each `wgmma` alone."""
    operands = {product.operands[0] for product in assignment.products}
    held = sum(a.size * a.bits // 32 for a in operands if beneath(a)[0] not in assignment.streams) // consumers
    return totals + held + _LEAST_SPARE <= share_registers(consumers, 1)[1]


def add_descriptors(module: Module, parameters: tuple[Parameter, ...], code: Code) -> None:
    """TMA reads them where the launch put them, so the parameter must not be copied."""
    function = entry.add_parameter(module, parameters, DESCRIPTOR_BYTES * len(code.descriptors), 64)
    function.add_attribute("nvvm.grid_constant", "", len(function.parameters))
    for call in intrinsics.calls(module, "descriptors"):
        call.erase(function.parameters[-1])
