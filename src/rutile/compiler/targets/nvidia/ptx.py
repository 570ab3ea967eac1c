"""Lowers a kernel to PTX."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from rutile.bundle.model import Code
from rutile.bundle.targets import Target
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.symbols import Polynomial, WrappingPolynomials
from rutile.compiler.frontend import inline
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.intrinsics.lowerings import Effect, Ptx, Register
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import changed_option, llvm, native
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import Convention, Memory
from rutile.compiler.llvm.module import NVPTX, Module, machine
from rutile.compiler.llvm.values import Linkage, Op, Value, undefined
from rutile.compiler.targets import architecture, common, lines, reports
from rutile.compiler.targets.gpu import checks, confinement, early_loads, wide_copies, wide_loads
from rutile.compiler.targets.job import Job
from rutile.compiler.targets.nvidia import (
    cold_paths,
    conversions,
    dependent_launch,
    descriptor_fences,
    gpu_atomics,
    libdevice,
    local_atomics,
    peepholes,
    prefetch,
    short_integers,
    short_warps,
    unaligned_loads,
    wgmma_waits,
)

_GLOBAL, _SHARED, _CONSTANT = 1, 3, 4
_SMALL = 150
"""The number of instructions whose values 64 registers can surely hold."""
_ENOUGH_LOADS, _ENOUGH_NEIGHBOURS = 16, 8
_TRIP_COUNT_BUDGET, _USUAL_BUDGET = 8, 4
"""What a loop's trip count may cost for the loop to be unrolled, and LLVM's own limit. A `usize` costs double."""
_LARGE_PARAMETERS = 81
"""The version of PTX from which a kernel's parameters may exceed 4 KiB."""
_UNENDING = ("sync_group", "arrive_group", "wgmma_n", "raise_registers", "tensor_load", "tcgen05", "clc_try")
"""Intrinsics whose waits or work cannot be called off."""


def lower(job: Job, module: Module, gpu: Target) -> tuple[Code, bytes]:
    """Turns per-thread IR into PTX. If the GPU cannot run the kernel, the `Code` says why, and there is no PTX."""
    architecture.fold_queries(module, gpu)
    if error := architecture.unmet_need(job.kernel, module, gpu):
        return Code(refusal=error), b""
    if not job.kernel.launch.tiled:
        descriptor_fences.add(module)
    entries = [intrinsics.TABLE[name] for name in intrinsics.used(module)]
    # A target with an `a` has the features that no later GPU keeps. The lowest version of PTX suits the most drivers.
    is_specific = job.has_descriptors or any(entry.is_specific for entry in entries)
    version = max(
        [gpu.ptx_version, _LARGE_PARAMETERS if job.has_table else 0, *(entry.ptx_version for entry in entries)]
    )
    optimises = not job.options.debug
    has_entry = bool(module.find(intrinsics.KERNEL))  # Exported functions come without one.
    is_confined = has_entry and confinement.is_confined(job.kernel, module)
    waits = has_entry and optimises and gpu.has_dependent_launch and not job.kernel.launch.cooperative
    takes_requests = waits and not job.has_table and any(each.request_slot for each in job.kernel.parameters)
    version = max(version, dependent_launch.PREFETCH_PTX_VERSION if takes_requests else 0)
    prefetches = job.may_prefetch and gpu.name == "sm_90"  # Its distance suits this GPU's memory and cache.
    streams = prefetch.find_streams(module, job.kernel) if prefetches else []
    version = max(version, prefetch.PTX_VERSION if streams else 0)
    target = machine(NVPTX, f"{gpu.name}a" if is_specific else gpu.name, f"+ptx{version}", optimises)
    traps = not job.kernel.launch.tiled and any(name.startswith(_UNENDING) for name in intrinsics.used(module))
    recursive = bool(intrinsics.calls(module, "check_stack"))
    is_small_loop = has_entry and not job.kernel.launch.tiled and _is_small_loop(module)
    if has_entry:
        _describe_entry(job, module, is_small_loop)
    if not intrinsics.calls(module, "panic", "check_stack"):
        for call in intrinsics.calls(module, "poll", "exit_if_panicked"):
            call.erase()

    if optimises and common.frame_bytes(module) and not job.kernel.launch.tiled:
        inline.unroll_keeping_widths(module)
    if optimises:
        checks.sink_shared_stores(module)
    local_atomics.lower(module)
    if not job.kernel.launch.tiled:
        short_warps.limit_shuffles(module, job.kernel.launch)
    statics = common.share_statics(module, _GLOBAL, _CONSTANT)
    reports.expand(module)
    _supply_library_calls(module)
    common.link_routines(module, job.support, lambda intrinsic: intrinsic.gpu)
    common.define_link(module, _CONSTANT)
    if traps:
        _trap_after_panics(module)
    gpu_atomics.lower(module)
    constants = common.expose_constants(module, _CONSTANT)
    shared_bytes = _place_memory(module)
    _measure_stack(module)
    foreign = inline_ptx.definitions(intrinsics.used(module)).encode()
    llvm.SetModuleInlineAsm2(module, foreign, len(foreign))
    if not job.kernel.launch.tiled:
        _keep_thread_ranges(module, job.kernel.launch.block)
    _lower_intrinsics(module)
    libdevice.link(module, job.options.fast_math)
    job.finished("lowered", module)

    # The panic routine stays a call until LLVM has finished with the loops, which it treats better that way.
    budget = _USUAL_BUDGET if job.kernel.launch.tiled else _TRIP_COUNT_BUDGET
    lanes = 0 if job.kernel.launch.tiled else 1  # Left to choose, LLVM packs a loop's bytes only to unpack them again.
    with (
        changed_option("scev-cheap-expansion-budget", budget, _USUAL_BUDGET),
        changed_option("force-vector-width", lanes, 0),
    ):
        module.run("default<O3>" if optimises else common.DEBUG_PASSES, target)
    if optimises and not job.kernel.launch.tiled:
        cold_paths.extend_own_operands(module)
    reports.inline_panics(module)
    module.run("function(simplifycfg)", target)
    if optimises:
        wide_copies.expand(module)
    if optimises and not job.kernel.launch.tiled:
        cold_paths.pin_link_loads(module)
        cold_paths.reconverge_after_loops(module)
        peepholes.split_shifted_sums(module)
        peepholes.separate_cases(module)
        peepholes.hoist_chosen_divisions(module)
        wide_loads.raise_alignments(module)
        if has_entry:
            wide_loads.join_fields(module, job.kernel)
            unaligned_loads.load_words(module, job.kernel)
        early_loads.hoist(module)
        conversions.lower(module)
        short_integers.widen(module)
        conversions.extract_bytes(module)
        peepholes.sum_absolute_differences(module)
    if has_entry and optimises and not job.kernel.launch.tiled:
        _unroll_no_further(module, is_small_loop)
    if streams:
        prefetch.add(module, job.kernel, streams)
    if is_specific:
        wgmma_waits.guard(module)
    if waits:
        dependent_launch.add_waits(module, job.kernel, takes_requests)
    if has_entry:
        _name_entry(module, job.kernel.symbol)
    lines.charge_to_callers(module)
    if optimises:
        lines.charge_to_users(module)
    job.finished("optimized", module)
    code = Code(shared_bytes, statics, common.frame_bytes(module) if recursive else 0, recursive)
    code = replace(code, is_confined=is_confined, waits_at_start=waits, takes_requests=takes_requests)
    return replace(code, constants=constants, is_specific=is_specific), lines.without_quotes(target.emit(module))


def _trap_after_panics(module: Module) -> None:
    """Ends the whole launch at a panic, since other threads would wait for ever for one that had merely ended."""
    for call in intrinsics.calls(module, "exit"):
        if call.function.name == reports.ROUTINE + "panic_end":
            Builder(call).assembly("fence.sc.sys; trap;", "~{memory}", types.void(), [], effects=True)


def _describe_entry(job: Job, module: Module, is_small_loop: bool) -> None:
    """Marks the function as a kernel, with what the launch rules say of its blocks."""
    function, rules = module.get(intrinsics.KERNEL), job.kernel.launch
    llvm.SetFunctionCallConv(function, native(Convention.KERNEL))
    if rules.block:
        function.add_attribute("nvvm.reqntid", ",".join(map(str, rules.block)))
    elif rules.max_threads < 1024 or rules.min_blocks:
        function.add_attribute("nvvm.maxntid", f"{rules.max_threads},1,1")
    elif is_small_loop:
        # Left alone, ptxas keeps to 32 registers, and so has few of an unrolled loop's loads in flight. This allows 64.
        function.add_attribute("nvvm.maxntid", "1024")
        function.add_attribute("nvvm.minctasm", "1")
    if rules.cluster:
        function.add_attribute("nvvm.cluster_dim", ",".join(map(str, rules.cluster)))
    if rules.min_blocks:
        function.add_attribute("nvvm.minctasm", str(rules.min_blocks))
    if job.variant == "aligned" and not rules.tiled:
        intrinsics.assume_flat(module)


def _is_small_loop(module: Module) -> bool:
    """Tells whether the kernel is little more than a loop that loads from several arrays.

    It has no check and no barrier.
    """
    function = module.get(intrinsics.KERNEL)
    flow, effects = ControlFlow(function), {intrinsics.TABLE[name].effect for name in intrinsics.used(module)}
    if len(list(module.instructions())) > _SMALL or effects - {Effect.PURE} or common.frame_bytes(module):
        return False
    loads = ([i for block in body for i in block.instructions() if i.op == Op.LOAD] for body in flow.bodies.values())
    return any(len({root for load in each for root in memory.roots(load.operand(0))}) > 1 for each in loads)


def _unroll_no_further(module: Module, is_small_loop: bool) -> None:
    """Forbids unrolling the loops that have enough loads in flight.

    Otherwise ptxas would unroll four times more what LLVM has, and run fewer warps for the registers that this takes.
    Where each thread walks a row of its own, the lanes would also part among the copies for what is left over.
    """
    function = module.get(intrinsics.KERNEL)
    flow = ControlFlow(function)
    for header, body in flow.bodies.items():
        loads = [each for block in body for each in block.instructions() if each.op == Op.LOAD]
        of_arrays = (each for each in loads if not memory.roots(each.operand(0)).isdisjoint(function.parameters))
        walks_a_row = flow.is_innermost(header) and _neighbours(module, of_arrays) >= _ENOUGH_NEIGHBOURS
        if walks_a_row or (is_small_loop and len(loads) >= _ENOUGH_LOADS):
            control.ask_to_unroll(flow.latches(header), 1)


def _neighbours(module: Module, loads: Iterable[Value]) -> int:
    """Counts the loads that end where another begins, and the last."""
    low, starts, ends = WrappingPolynomials(bits=32), set(), set()
    for load in loads:
        base, terms, offset = addresses.split(module, load.operand(0))
        place = sum((low.of(index) * Polynomial.of(times=stride) for index, stride in terms), Polynomial()).wrapped(32)
        offset += place.pop((), 0)
        starts.add((base, frozenset(place.items()), offset))
        ends.add((base, frozenset(place.items()), offset + module.stored_size(load.type)))
    return len(starts & ends) + 1


def _supply_library_calls(module: Module) -> None:
    """Calls our routines for what a host would take from its C library or its compiler's builtins."""
    for name, routine in {"memcmp": "memcmp", "bcmp": "memcmp", "strlen": "strlen"}.items():
        if function := module.find(name):
            function.replace_uses(module.declare(reports.ROUTINE + routine, function.value_type))
    for function in module.declarations():
        if match := re.match(r"llvm\.fpto([su])i\.sat\.i128", function.name):
            for call in function.calls:
                builder = Builder(call)
                value = builder.cast(Op.FPEXT, call.arguments[0], types.floating("f64"))
                routine = "saturate_i128" if match[1] == "s" else "saturate_u128"
                call.erase(builder.call_named(reports.ROUTINE + routine, call.type, [value]))


def _place_memory(module: Module) -> int:
    """Moves statics to their address spaces, and gives the bytes of static shared memory."""
    shared_bytes = 0
    for variable in list(module.globals()):
        if variable.section == memory.SHARED_SECTION:
            shared_bytes += module.size_of(variable.value_type)
            moved = common.redefine(module, variable, variable.name, variable.initializer, _SHARED)
            moved.set_linkage(Linkage.INTERNAL)
    if calls := intrinsics.calls(module, "dynamic_shared"):
        region = Value(llvm.AddGlobalInAddressSpace(module, types.byte_array(0), b"rutile_dynamic_shared", _SHARED))
        llvm.SetAlignment(region, common.dynamic_shared_alignment(module))
        for call in calls:
            call.erase(Value(llvm.ConstAddrSpaceCast(region, types.pointer())))
    return shared_bytes


def _measure_stack(module: Module) -> None:
    """Lowers `stack_used`.

    Every thread's stack starts at the same local address, so one shared word can hold that start.
    """
    if not (calls := intrinsics.calls(module, "stack_used")):
        return
    word = types.integer(64)
    start = module.add_global("rutile_stack_start", undefined(word), 8, _SHARED)
    start.set_linkage(Linkage.INTERNAL)

    def stack_pointer(builder: Builder) -> Value:
        return builder.assembly("stacksave.u64 $0;", "=l", word, [], effects=True)

    builder = Builder.at_entry(module.get(intrinsics.KERNEL))
    builder.store(stack_pointer(builder), start)
    for call in calls:
        builder = Builder(call)
        call.erase(builder.binary(Op.SUB, builder.load(word, start), stack_pointer(builder)))


def _keep_thread_ranges(module: Module, block: tuple[int, ...] | None) -> None:
    """Puts a declared block's extents on the reads of the thread's index, whose function is about to be replaced."""
    for axis, size in zip(intrinsics.AXES, block or (), strict=False):
        for call in intrinsics.calls(module, f"thread_{axis}"):
            call.set_result_range(size)


def _lower_intrinsics(module: Module) -> None:
    for name, function in intrinsics.used(module).items():
        entry = intrinsics.TABLE[name]
        match entry.gpu:
            case Register(register):
                function.replace_uses(module.declare(f"llvm.nvvm.read.ptx.sreg.{register}", function.value_type))
            case Ptx() as ptx:
                for call in function.calls:
                    call.erase(_inline_ptx(call, ptx, entry.effect))


def _inline_ptx(call: Value, ptx: Ptx, effect: Effect) -> Value:
    builder, arguments = Builder(call), call.arguments
    letters = list(filter(None, ptx.constraints.split(",")))
    inputs = [letter for letter in letters if not letter.startswith("=")]
    for index, letter in enumerate(inputs):
        if letter == "s":
            shared = builder.cast(Op.ADDRSPACECAST, arguments[index], types.pointer(_SHARED))
            arguments[index] = builder.cast(Op.PTRTOINT, shared, types.integer(32))
    constraints = [{"s": "r", "p": "l", "=p": "=l"}.get(letter, letter) for letter in letters]
    if ptx.touches_memory:
        constraints.append("~{memory}")
    has_effects = ptx.has_effects and effect != Effect.PURE
    replacement = builder.assembly(ptx.text, ",".join(constraints), call.type, arguments, has_effects)
    if effect == Effect.COLLECTIVE:
        replacement.add_attribute("convergent")
    if not has_effects and not ptx.touches_memory:
        replacement.add_attribute("memory", Memory.NONE)
        replacement.add_attribute("willreturn")
    return replacement


def _name_entry(module: Module, symbol: str) -> None:
    if other := module.find(symbol):
        other.rename(f"{symbol}_")
    module.get(intrinsics.KERNEL).rename(symbol)
