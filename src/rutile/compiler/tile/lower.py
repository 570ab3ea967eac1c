"""The passes from a Tile kernel's shared IR to the IR of one thread, which the targets take as a SIMT kernel's."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rutile import settings
from rutile.bundle import variants
from rutile.bundle.model import DESCRIPTOR_BYTES, Code, Kernel, Options
from rutile.bundle.targets import VULKAN, Target, Variant
from rutile.compiler import intrinsics
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import entry, inline, threads
from rutile.compiler.llvm.module import Module
from rutile.compiler.tile import allocas, lists
from rutile.compiler.tile.codegen import cpu, gpu, ordering
from rutile.compiler.tile.ir import printer, verifier
from rutile.compiler.tile.ir.alignment import AlignmentInfo
from rutile.compiler.tile.ir.lift import lift
from rutile.compiler.tile.ir.operations import AlongAxis, Map, Mma, Opaque, PointerAccess, Scatter
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.nvidia import casts, cp_async, interleaving, occupancy, selection, tma, weights_first
from rutile.compiler.tile.nvidia.rules import RULES
from rutile.compiler.tile.options import hints_for
from rutile.compiler.tile.passes import (
    allocation,
    async_mma,
    barriers,
    cache_hints,
    coalescing,
    fusion,
    idle_warps,
    layout_assignment,
    layout_conversion,
    masks,
    mma_waits,
    multicast,
    overlap,
    panics,
    ping_pong,
    pipelining,
    prefetch,
    producer_slice,
    recomputation,
    register_pressure,
    scalar_folding,
    scratch,
    speculation,
    split_blocks,
    split_meetings,
    split_reductions,
    tile_scheduler,
    versioning,
    warp_specialization,
)
from rutile.compiler.tile.passes.plan import Plan, Unsuited
from rutile.compiler.tile.passes.tile_scheduler import TileScheduler
from rutile.compiler.tile.vulkan import cooperative, emulated_warps

Pass = Callable[[Plan], None]

PORTABLE: Sequence[Pass] = (
    layout_assignment.choose_threads,
    selection.select_products,
    cooperative.select_products,
    selection.select_scatters,
    cp_async.select_loads,
    cooperative.place_loads,
    layout_assignment.mark_rematerialized,
    layout_assignment.spread_reductions,
    layout_assignment.assign_layouts,
    pipelining.pipeline_loads,
    layout_conversion.convert_layouts,
    register_pressure.limit_registers,
    recomputation.recompute_wide_tiles,
    casts.select_casts,
    coalescing.coalesce_pointer_accesses,
    cooperative.scramble_accumulators,
    scratch.reserve_scratch,
    split_blocks.reserve_published,
    allocas.reserve_shared_memory,
    barriers.insert_barriers,
    cp_async.choose_stages,
    prefetch.prefetch_loads,
    versioning.version_accesses,
    idle_warps.end_idle_warps,
    interleaving.interleave_products,
    allocation.allocate_shared_memory,
    register_pressure.warn_of_spills,
)
"""The passes for any GPU. Products use `mma.sync`, and their loads `cp.async`, where the GPU has those."""

WARP_SPECIALIZED: Sequence[Pass] = (
    selection.keep_fp8_factors,
    tma.select_loads,
    tma.offer_stores,
    producer_slice.slice_producer,
    producer_slice.choose_persistence,
    panics.make_panics_resumable,
    speculation.speculate_divisions,
    occupancy.choose_consumers,
    selection.select_products,
    selection.select_scatters,
    layout_assignment.mark_rematerialized,
    layout_assignment.assign_layouts,
    multicast.multicast_common_loads,
    pipelining.pipeline_loads,
    layout_conversion.convert_layouts,
    casts.select_casts,
    tma.select_stores,
    coalescing.coalesce_pointer_accesses,
    scratch.reserve_scratch,
    split_blocks.reserve_published,
    allocas.reserve_shared_memory,
    barriers.insert_barriers,
    async_mma.issue_asynchronously,
    pipelining.insert_releases,
    overlap.overlap_products,  # It takes over a release, so it comes after those, and before the waits move them.
    split_reductions.split_reductions,
    mma_waits.insert_waits,
    overlap.copy_early_factors,
    ping_pong.take_turns,
    occupancy.choose_occupancy,  # The rings get the shared memory that everything before has left.
    allocation.allocate_shared_memory,
    register_pressure.warn_of_spills,
    tma.collect_descriptors,
    warp_specialization.specialize_warps,  # It comes last, so that the others see only the consumers' code.
)
"""The passes for a kernel with products on a GPU with TMA. They use `wgmma` on Hopper, and else `mma.sync`."""


class Lowered(NamedTuple):
    module: Module
    code: Code
    """What the launch must know. A target fills in the rest."""
    resident_blocks: int
    """How many blocks must fit on one multiprocessor, or 0."""
    listings: dict[str, str]
    """If they were asked for, the tile IR at the end (`tile`) and after each pass that changed it (`passes`)."""


@dataclasses.dataclass
class Lowerer:
    bitcode: bytes
    kernel: Kernel
    variant: Variant
    options: Options
    wants_listing: bool = False
    is_emulated: bool = False
    is_checked: bool = False

    def lower(self, target: Target | None) -> Lowered:
        """Lowers the kernel for a GPU, or for native loops on the CPU if there is no target."""
        lowered = self._for_cpu() if target is None else self._for_gpu(target)
        if not variants.is_for_lists(self.variant):
            return lowered
        table = lists.read_items_from_table(lowered.module, self.kernel)
        return lowered._replace(code=dataclasses.replace(lowered.code, table=table))

    def _for_gpu(self, target: Target) -> Lowered:
        module, schedule = Module.read(self.bitcode), variants.schedule_of(self.variant)
        # In a debug build, each operation must run at its own line, in every thread.
        may_specialize = target.has_tma and schedule.tma != 0 and not self.options.debug
        # A descriptor is of one tensor, and so cannot serve a list.
        if not may_specialize or variants.is_for_lists(self.variant) or not intrinsics.calls(module, "tile_mma"):
            return self._portable(module, target, [])
        plan = self.plan(module, target, is_specialized=True)
        # Tests emulate every kind of stride, for which a warning about alignment would be only noise.
        is_loss = tma.could_use_wgmma(plan) and (not self.is_emulated or self.variant.startswith("aligned"))
        try:
            return self._run(plan, WARP_SPECIALIZED)
        except (Unsuited, Diagnostic) as reason:
            lost = "TMA and wgmma" if target.has_wgmma else "TMA"
            warning = f"runs without {lost} on {target.name}, which is slower, because {reason}"
            lowered = self._portable(Module.read(self.bitcode), target, [warning] if is_loss else [])
            note = f"// Without {lost}, because {reason}\n"
            return lowered._replace(listings={stage: note + text for stage, text in lowered.listings.items()})

    def plan(self, module: Module, target: Target, is_specialized: bool) -> Plan:
        """Lifts the kernel, and gives what the first of a GPU's passes starts from."""
        schedule = variants.schedule_of(self.variant)
        may_split = schedule.cluster != 1 and not self.options.debug and not variants.is_for_lists(self.variant)
        split, split_warnings = split_blocks.resolve_split(module, target.has_clusters and may_split)
        alignment = AlignmentInfo(module, self.kernel.parameters, self.variant)
        if is_specialized:
            read = functools.partial(tma.read_single_element, alignment)
            if intrinsics.calls(module, "tile_scalar") and scalar_folding.fold_scalars(lift(module), read):
                inline.inline_all(module)
            module.run("function(break-crit-edges)")  # Waits and releases go on edges.
        elif intrinsics.calls(module, "tile_mma"):
            module.run("function(loop-simplify)")  # A pipeline starts in a block that leads only to its loop.
        program = self._lift(module)
        warps, warnings = hints_for(program.function, target.name)
        schedule = schedule.changed(warps=schedule.warps or warps)
        scheduler = TileScheduler.choose(program, self.kernel.parameters, schedule.band)._replace(split=split)
        plan = Plan(program, target, schedule, alignment, scheduler, self.options.fast_math, is_specialized)
        plan.warnings += [*warnings, *split_warnings]
        if not is_specialized:
            if split > 1:
                panics.make_panics_resumable(plan)
            else:
                panics.spare_padding(program)
            tile_scheduler.give_each_block_one_place(program, scheduler)
        return plan

    def _lift(self, module: Module) -> Program:
        program = lift(module)
        _verify(program, "lift")
        masks.resolve_masks(program)
        _verify(program, "resolve_masks")
        if self.options.fuse:
            fusion.fuse_multiply_adds(program)
            _verify(program, "fuse_multiply_adds")
        return program

    def _portable(self, module: Module, target: Target, warnings: list[str]) -> Lowered:
        """Tries again with fewer stages, and then with no pipeline, while the kernel does not fit in shared memory."""
        most_stages = 0 if self.options.debug else None
        while True:
            plan = self.plan(module, target, is_specialized=False)
            plan.most_stages = most_stages
            plan.warnings += warnings
            try:
                return self._run(plan, PORTABLE)
            except allocation.OutOfSharedMemory:
                if not plan.rings:
                    raise
                module, most_stages = Module.read(self.bitcode), max(ring.stages for ring in plan.rings) - 1

    def _run(self, plan: Plan, passes: Sequence[Pass]) -> Lowered:
        history = [("lift", printer.show(plan.program))] if self.wants_listing else []
        for each in passes:
            run_pass(plan, each)
            if history and (text := printer.show(plan.program, plan.lane_bits)) != history[-1][1]:
                history.append((each.__name__, text))
        listings = _listings(history)
        gpu.emit(plan, {**RULES, **cooperative.RULES} if plan.target.vendor == VULKAN else RULES)
        emulated_warps.check_room(plan)
        allocas.place_in_shared_memory(plan)
        if plan.scheduler.split > 1:
            split_meetings.write_meetings(plan)
        code = Code(
            threads=plan.threads + plan.target.warpgroup_size if plan.is_specialized else plan.threads,
            dynamic_shared_bytes=plan.shared_bytes,
            descriptors=tuple(plan.descriptors),
            persistent=plan.is_persistent,
            paired_axis=plan.scheduler.row_axis if plan.is_multicast else None,
            split=plan.scheduler.split,
            warnings=tuple(plan.warnings),
        )
        _finish(plan.program, code, plan.target)
        if plan.program.all(Opaque):  # The kernel is short of registers.
            ordering.order_by_use(plan.program.function, batches_loads=plan.target.vendor == VULKAN)
        is_ordinary = not (plan.is_specialized or self.options.debug or variants.is_for_lists(self.variant))
        if plan.target.has_dependent_launch and is_ordinary:
            code = dataclasses.replace(code, early_slots=weights_first.load_early(plan.program.module, self.kernel))
        if code.descriptors:
            self._add_descriptors(plan.program.module, code)
        return Lowered(plan.program.module, code, plan.resident_blocks, listings)

    def _for_cpu(self) -> Lowered:
        module = Module.read(self.bitcode)
        split_blocks.resolve_split(module, has_clusters=False)
        AlignmentInfo(module, self.kernel.parameters, self.variant)  # It puts the known strides into the code.
        program, code = self._lift(module), Code(threads=1)
        panics.spare_padding(program)
        scheduler = TileScheduler.choose(program, self.kernel.parameters, variants.schedule_of(self.variant).band)
        tile_scheduler.give_each_block_one_place(program, scheduler)
        listings = _listings([("lift", printer.show(program))] if self.wants_listing else [])
        # The checker must see which accesses are to the buffers of tiles.
        cpu.emit(program, optimises=not self.options.debug and not self.is_checked)
        allocas.place_on_stack(module)
        _finish(program, code, None)
        return Lowered(module, code, 0, listings)

    def _add_descriptors(self, module: Module, code: Code) -> None:
        """TMA reads them where the launch put them, so their parameter must not be copied."""
        function = entry.add_parameter(module, self.kernel.parameters, DESCRIPTOR_BYTES * len(code.descriptors), 64)
        function.add_attribute("nvvm.grid_constant", "", len(function.parameters))
        for call in intrinsics.calls(module, "descriptors"):
            call.erase(function.parameters[-1])


def run_pass(plan: Plan, step: Pass) -> None:
    step(plan)
    if settings.verify_ir():
        verifier.verify(plan.program, step.__name__, plan.has_layouts, plan.permanent_buffers)


def _listings(history: list[tuple[str, str]]) -> dict[str, str]:
    """Makes the listings from the name of each pass that changed the program, and what the program was then."""
    if not history:
        return {}
    every_form = "\n\n".join(f"// After {name}\n{text}" for name, text in history)
    return {"tile": history[-1][1], "passes": every_form}


def _verify(program: Program, after: str) -> None:
    if settings.verify_ir():
        verifier.verify(program, after)


def _finish(program: Program, code: Code, target: Target | None) -> None:
    """Removes what is left of the tiles from the module, and inlines the functions of elements."""
    module = program.module
    users = (each for each in program.operations if isinstance(each, Map | PointerAccess | AlongAxis | Mma | Scatter))
    functions = [each.function.code for each in users if each.function]
    program.erase_handles()
    for call in intrinsics.calls(module, "tile_multiple_of"):
        call.erase(call.arguments[0])
    cache_hints.lower_prefetches(module, target)
    intrinsics.declare_effects(module)
    threads.assume_block(module, (code.threads, 1, 1), code.threads, 1)
    for function in dict.fromkeys(functions):
        function.add_attribute("alwaysinline")
    module.run("always-inline,globaldce")
