"""Lowers a kernel to a shared library for the CPU device.

The library exports `rutile_entry`, which runs one thread if the kernel needs fibers, and otherwise a whole block as a
loop. `crates/cpu/src/interface.rs` has the other side. MCUDA and PoCL also turn a block into a loop.
"""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from rutile.bundle.model import Code
from rutile.bundle.signature import align_up
from rutile.bundle.targets import is_checked
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.intrinsics.lowerings import Effect, PlaceField
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, scope_id
from rutile.compiler.llvm.constants import replace_with_computed
from rutile.compiler.llvm.module import Module, machine
from rutile.compiler.llvm.values import Linkage, Op, Value, zeros
from rutile.compiler.targets import architecture, common, lines, reports
from rutile.compiler.targets.cpu import checker
from rutile.compiler.targets.job import Job

_THREAD_MAIN = intrinsics.PREFIX + "thread_main"
_PLACE_BYTES, _SHARED_FIELD = 72, 48
"""The size of the scheduler's `Place`, and the offset of its pointer to shared memory."""
_SPARE_STACK = 64 << 10
"""The room for spilled registers, the C library and signal handlers."""
_SPILL_BYTES = 16
_MAX_CHECKS_IN_LOOP = 128
"""Each check is an exit from the loop over threads, and LLVM's loop passes take time quadratic in the exits."""


def lower(job: Job, module: Module) -> tuple[Code, bytes]:
    """Turns per-thread IR into a library. If the CPU device cannot run the kernel, the `Code` says why."""
    level, debug = job.target.removeprefix("cpu-").partition("+")[0], job.options.debug
    target = machine(job.support.target, level if level.startswith("x86") else "generic", "", not debug)
    architecture.fold_queries(module, None)
    if error := architecture.unmodelled(job.kernel, module):
        return Code(refusal=error), b""
    kernel, rules = module.get(intrinsics.KERNEL), job.kernel.launch
    recursive = bool(intrinsics.calls(module, "check_stack"))
    if checked := is_checked(job.target):
        checker.instrument(module, job.kernel)
    # A function that is not inlined asks the scheduler for its place, which knows the thread only if it is a fiber,
    # or the block's only one.
    fibers = (
        checked
        or bool(rules.cluster)
        or rules.cooperative
        or intrinsics.uses(module, Effect.COLLECTIVE)
        or intrinsics.uses(module, Effect.MEMORY)
        or bool(intrinsics.calls(module, "poll"))
        or (len(module.definitions()) > 1 and not (rules.tiled and rules.block == (1, 1, 1)))
    )

    # The entry has no debug information, so a debugger would not see what is inlined into it.
    inlined = not debug and (fibers or len(intrinsics.calls(module, "panic")) <= _MAX_CHECKS_IN_LOOP)

    statics = common.share_statics(module, 0, 0)
    constants = common.expose_constants(module, 0)
    reports.expand(module)
    _add_thread_main(module, kernel, job.kernel.slots(job.has_descriptors or job.has_table))
    entry = _add_entry(module, fibers)
    common.link_routines(module, job.support, lambda intrinsic: intrinsic.cpu)
    reports.inline_panics(module)
    shared_bytes = _lower_place(module, module.get(_THREAD_MAIN))
    common.link_routines(module, job.support, lambda intrinsic: intrinsic.cpu)
    _adapt_to_host(module)
    module.get(_THREAD_MAIN).set_linkage(Linkage.INTERNAL)
    module.get(_THREAD_MAIN).add_attribute("alwaysinline" if inlined else "noinline")
    module.retarget(target)
    job.finished("lowered", module)

    # Splitting the loop over threads where guards change lets its middle vectorise.
    if inlined and not fibers and not job.kernel.launch.tiled:
        module.run("default<O1>,function(irce)", target)
    module.run(common.DEBUG_PASSES if debug else "default<O1>" if checked else "default<O3>", target)
    if debug:
        lines.charge_to_callers(module)
    job.finished("optimized", module)
    # Unoptimised code may give every value a place of its own on the stack.
    spare = _SPARE_STACK + (_SPILL_BYTES * sum(1 for _ in module.instructions()) if debug else 0)
    code = Code(shared_bytes, statics, common.frame_bytes(module) + spare, recursive, fibers, constants=constants)
    if job.dump:
        job.dumps["asm"] = target.emit(module.clone()).decode()
    return code, _link(job, target.emit(module, is_object=True), entry.name)


def _add_thread_main(module: Module, kernel: Value, slots: list[int]) -> None:
    """Adds `thread_main(arguments, place, x, y, z)`, which unpacks the argument buffer and runs the kernel."""
    main = module.declare(_THREAD_MAIN, types.function(types.void(), [types.pointer()] * 2 + [types.integer(32)] * 3))
    llvm.SetSubprogram(main, llvm.GetSubprogram(kernel))
    llvm.SetSubprogram(kernel, None)
    builder, arguments = Builder.in_new_block(main), []
    for index, (parameter, slot) in enumerate(zip(kernel.parameters, slots, strict=True), 1):
        place = builder.offset(main.parameters[0], slot)
        arguments.append(
            place if kernel.has_attribute("byval", index) else builder.load_invariant(parameter.type, place)
        )
    builder.call(kernel, arguments)
    builder.ret()
    kernel.set_linkage(Linkage.INTERNAL)
    kernel.add_attribute("alwaysinline")


def _add_entry(module: Module, fibers: bool) -> Value:
    entry = module.declare("rutile_entry", types.function(types.void(), [types.pointer()] * 2))
    entry.add_attribute("dereferenceable", _PLACE_BYTES, index=2)
    builder = Builder.in_new_block(entry)
    builder.call_named(
        reports.ROUTINE + ("cpu_run_thread" if fibers else "cpu_run_block"), types.void(), entry.parameters
    )
    builder.ret()
    return entry


def _lower_place(module: Module, main: Value) -> int:
    """Replaces positions and shared memory by fields of the thread's `Place`. Gives the static shared bytes."""

    def field(builder: Builder, kind: types.Type, offset: int) -> Value:
        if builder.function != main:
            place = builder.call_named(reports.ROUTINE + "cpu_place", types.pointer())
            return builder.load(kind, builder.offset(place, offset))
        if offset < 12:  # The thread's own position is in the parameters.
            return main.parameters[2 + offset // 4]
        return builder.load_invariant(kind, builder.offset(main.parameters[1], offset))

    def shared(builder: Builder, offset: int) -> Value:
        return builder.offset(field(builder, types.pointer(), _SHARED_FIELD), offset)

    for name, function in intrinsics.used(module).items():
        if isinstance(lowering := intrinsics.TABLE[name].cpu, PlaceField):
            for call in function.calls:
                call.erase(field(Builder(call), call.type, lowering.offset))
    end = 0
    for variable in [variable for variable in module.globals() if memory.is_shared(variable)]:
        start = align_up(end, variable.alignment)
        end = start + module.size_of(variable.value_type)
        replace_with_computed(variable, lambda builder, start=start: shared(builder, start))  # type: ignore[misc]
        variable.set_linkage(Linkage.INTERNAL)
    end = align_up(end, common.dynamic_shared_alignment(module))
    for call in intrinsics.calls(module, "dynamic_shared"):
        call.erase(shared(Builder(call), end))
    return end


def _adapt_to_host(module: Module) -> None:
    common.define_link(module, 0)
    if services := module.find("rutile_services"):
        common.redefine(module, services, "rutile_services", zeros(types.pointer()), 0)
    for call in intrinsics.calls(module, "stack_pointer"):
        builder = Builder(call)
        call.erase(builder.cast(Op.PTRTOINT, builder.call_named("llvm.stacksave.p0", types.pointer()), call.type))
    for instruction in module.instructions():
        if instruction.is_atomic:  # A host back end takes any scope but the system's for a single thread's.
            llvm.SetAtomicSyncScopeID(instruction, scope_id(""))
    for variable in module.globals():
        llvm.SetSection(variable, b"")


def _link(job: Job, code: bytes, entry: str) -> bytes:
    """Links an object file into a library. The C library's functions are left to the process that loads it."""
    toolchain = job.support.toolchain
    with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
        Path(folder, "kernel.o").write_bytes(code)
        Path(folder, "exports").write_text("{ global: rutile_*; local: *; };")
        flags = ["-shared", "--gc-sections", "--version-script=exports", f"--undefined={entry}", "-z", "noexecstack"]
        if not job.options.debug:
            flags.append("--strip-debug")
        flags.append("--defsym=rust_eh_personality=0")  # The builtins name it, though nothing unwinds.
        inputs = ["kernel.o", str(toolchain.library("compiler_builtins", job.support.target))]
        linker = toolchain.linker(job.support.target)
        subprocess.run([*linker, *flags, *inputs, "-o", "kernel.so"], cwd=folder, check=True)
        return Path(folder, "kernel.so").read_bytes()
