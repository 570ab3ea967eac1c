"""Lowers a kernel to SPIR-V for Vulkan."""

from __future__ import annotations

import math
import shutil
import subprocess
from collections.abc import Callable

from rutile import settings
from rutile.bundle.model import Code, Shader
from rutile.bundle.rules import WARP
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import inline
from rutile.compiler.intrinsics.lowerings import Intrinsic, Lowering, Model, Spirv
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import LlvmError, Module, machine
from rutile.compiler.llvm.values import Value
from rutile.compiler.targets import architecture, common, reports
from rutile.compiler.targets.gpu import checks, confinement, early_loads, wide_copies, wide_loads
from rutile.compiler.targets.job import Job
from rutile.compiler.targets.spirv import (
    atomics,
    barriers,
    bfloats,
    calls,
    expansions,
    functions,
    interface,
    load_groups,
    long_divisions,
    mathematics,
    panics,
    refusals,
    spaces,
    structure,
    transfers,
    waits,
    warps,
    workarounds,
)
from rutile.compiler.targets.spirv.binary import Binary
from rutile.compiler.targets.spirv.emitter import Emitter
from rutile.compiler.targets.spirv.layout import Layout

_SCALARS = "function(expand-reductions,scalarizer)"
_TIDY = f"function({inline.TIDY},loop-mssa(licm),{inline.TIDY},adce),globaldce"
_ADDRESSES = "separate-const-offset-from-gep,slsr,early-cse,nary-reassociate,early-cse"
"""What LLVM's own GPU back ends run so that neighbouring accesses share a base."""
_REDUCIBLE = "function(instsimplify,early-cse,adce,lower-switch,unreachableblockelim,fix-irreducible),globaldce"
_MOST_LOCAL_BYTES = 512 << 10
"""CUDA's limit. Vulkan states none, and a driver that is given more may never finish compiling."""


def lower(job: Job, module: Module, device: VulkanTarget) -> tuple[Code, bytes]:
    """Turns per-thread IR into a shader. If the device cannot run the kernel, the `Code` says why."""
    try:
        return _lower(job, module, device)
    except Diagnostic as reason:
        reason.message = f"kernel `{job.kernel.name}` {reason.message}"
        return Code(refusal=str(reason.to_error(None, job.kernel.location))), b""


def _lower(job: Job, module: Module, device: VulkanTarget) -> tuple[Code, bytes]:
    if job.options.debug:  # No debugger runs a shader, and errors need only the lines.
        module.run("strip-nonlinetable-debuginfo")
    architecture.fold_queries(module, device)
    refusals.check(job.kernel, module)
    kernel, rules = module.get(intrinsics.KERNEL), job.kernel.launch
    omits_large_arrays = bool(rules.own_shared_bytes) and not intrinsics.calls(module, "dynamic_shared")
    is_confined = confinement.is_confined(job.kernel, module)
    if job.variant == "aligned" and not rules.tiled:
        intrinsics.assume_flat(module)
    if not intrinsics.calls(module, "panic"):
        for call in intrinsics.calls(module, "poll", "exit_if_panicked"):
            call.erase()
    polls = bool(intrinsics.calls(module, "poll", "exit_if_panicked"))
    calls.make_direct(module)
    calls.inline(module, keeps_routines=False)
    structs = interface.unwrap_structs(kernel)
    if common.frame_bytes(module) and not rules.tiled:
        inline.unroll_keeping_widths(module)
    checks.sink_shared_stores(module)
    statics = common.share_statics(module, 0, 0)
    constants = common.expose_constants(module, 0)
    panics.outline(module)
    reports.expand(module)
    panics.hold(module)
    _link(job, module, _before_optimising)
    job.finished("lowered", module)

    module.run("default<O3>", machine())
    panics.report(module, at_once=polls)
    _widen_accesses(job, module)
    _supply_routines(job, module, device)
    transfers.lower_copies(module)
    _vectorise(module)
    job.finished("optimized", module)

    slots = job.kernel.slots(job.has_table)
    arrays = (each.offset for each in job.kernel.parameters if each.kind not in ("value", "pointer"))
    barriers.narrow(module, kernel, {kernel.parameters[slots.index(offset)] for offset in arrays})
    words = interface.read_arguments(kernel, slots, structs, device.push_bytes)
    warnings = tuple(waits.take_turns(kernel))
    may_be_software = device.subgroup_size < WARP
    if not rules.tiled:
        load_groups.tie(module, kernel)
    if not (rules.tiled or polls or may_be_software):
        barriers.reconverge_after_loops(kernel)
    spaces.separate(module)
    atomics.lower(module, device)
    mathematics.widen_halves(module)
    workarounds.keep_narrowings(module)
    long_divisions.multiply_by_reciprocals(module)
    long_divisions.bypass(module)
    expansions.expand(module, device)
    calls.declare_effects(module)
    module.run(_REDUCIBLE)
    structures = {function: structure.structure(function, polls, may_be_software) for function in module.definitions()}
    module.run("function(mem2reg)")
    job.finished("structured", module)

    out = Binary()
    layout = Layout(module, device, out, 1 if words is None else len(words))
    if layout.shared_bytes > device.shared_bytes:
        raise Diagnostic(
            f"uses {layout.shared_bytes} bytes of shared memory, and this device has {device.shared_bytes}"
        )
    if layout.local_bytes > _MOST_LOCAL_BYTES:
        raise Diagnostic(
            f"uses {layout.local_bytes} bytes of local memory in each thread, and the limit is {_MOST_LOCAL_BYTES}",
            None,
            ["help: pass a large array as a parameter"],
        )
    binary = _write(Emitter(module, device, out, layout, functions.RULES), structures)
    if settings.verify_ir():
        _validate(binary)
    segment = layout.segment
    shader = Shader(
        len(binary),
        segment.variables,
        segment.relocations,
        words or (),
        words is None,
        _uses_subgroups(out),
        omits_large_arrays,
    )
    code = Code(
        layout.shared_bytes, statics, constants=constants, warnings=warnings, is_confined=is_confined, shader=shader
    )
    return code, binary + segment.content


def _before_optimising(entry: Intrinsic) -> Lowering | None:
    """Leaves what PTX has an instruction for as a call, so that LLVM shapes the code as it does for CUDA."""
    return entry.vulkan if isinstance(entry.vulkan, Model) or entry.vulkan == entry.gpu else None


def _link(job: Job, module: Module, choose: Callable[[Intrinsic], Lowering | None]) -> None:
    for name, routine in {"memcmp": "memcmp", "bcmp": "memcmp", "strlen": "strlen"}.items():
        if function := module.find(name):
            function.replace_uses(module.declare(reports.ROUTINE + routine, function.value_type))
    common.link_routines(module, job.support, choose)
    if (link := module.find("rutile_link")) and link.is_declaration:
        common.define_link(module, 0)
    calls.declare_effects(module)
    calls.inline(module, keeps_routines=True)


def _supply_routines(job: Job, module: Module, device: VulkanTarget) -> None:
    """Replaces the remaining intrinsics and all that needs a routine, until the routines need no more."""
    rules = job.kernel.launch
    warps.prepare(module, device)
    transfers.lower_intrinsics(module)
    bfloats.round_results(module, device)
    for name, function in intrinsics.used(module).items():
        if isinstance(lowering := intrinsics.TABLE[name].vulkan, Spirv):
            for call in function.calls:
                call.erase(calls.native(Builder(call), lowering.name, call.type, call.arguments))
    mathematics.supply(module, device, job.options.fast_math)
    while True:
        _link(job, module, lambda entry: entry.vulkan)
        warps.answer(module, device, math.prod(rules.block) if rules.block else rules.max_threads)
        mathematics.supply(module, device, False)
        if not any(function.name.startswith(reports.ROUTINE) for function in module.declarations()):
            break
    calls.declare_effects(module)
    module.run(_TIDY, machine())


def _widen_accesses(job: Job, module: Module) -> None:
    """Joins neighbouring accesses. It comes before the routines, whose branches would part them."""
    wide_copies.expand(module)
    if not job.kernel.launch.tiled:
        wide_loads.raise_alignments(module)
        wide_loads.join_fields(module, job.kernel)
        early_loads.hoist(module)
    _vectorise(module)


def _vectorise(module: Module) -> None:
    interface.mark_read_only(module)
    module.run(f"function({_ADDRESSES},load-store-vectorizer)", machine())
    transfers.fill_gaps(module)
    module.run(_SCALARS)
    interface.mark_read_only(module)


def _uses_subgroups(out: Binary) -> bool:
    return any(name.startswith(("GroupNonUniform", "CooperativeMatrix")) for name in out.capabilities)


def _write(emitter: Emitter, structures: dict[Value, structure.Structure]) -> bytes:
    out, features, module = emitter.out, emitter.device.features, emitter.module
    entry = module.find(calls.ENTRY) or module.get(intrinsics.KERNEL)
    emitter.functions |= {function: out.entry if function == entry else out.new_id() for function in structures}
    for function, nesting in structures.items():
        functions.write(emitter, function, nesting)
    for bits in (bits for bits in (16, 32, 64) if f"f{bits}" in out.scalars):
        modes = {
            "SignedZeroInfNanPreserve": "special_values",
            "RoundingModeRTE": "round_to_even",
            "DenormPreserve": f"denormals{bits}",
        }
        if bits > 16 and "even_by_default" in features:  # Asking for it makes NVIDIA's driver optimise less.
            del modes["RoundingModeRTE"]
        for mode in (mode for mode, feature in modes.items() if feature in features):
            out.need(mode)
            out.set_mode(mode, bits)
    if _uses_subgroups(out) and "maximal_reconvergence" in features:
        out.need("Shader", "SPV_KHR_maximal_reconvergence")
        out.set_mode("MaximallyReconvergesKHR")
    return out.finish()


def _validate(binary: bytes) -> None:
    """Runs Khronos's validator, if it is installed."""
    if validator := shutil.which("spirv-val"):
        environment = "vulkan1.3" if b"SPV_KHR_cooperative_matrix" in binary else "vulkan1.2"
        outcome = subprocess.run([validator, "--target-env", environment, "-"], input=binary, capture_output=True)
        if outcome.returncode:
            raise LlvmError(f"the SPIR-V is invalid: {outcome.stderr.decode()}")
