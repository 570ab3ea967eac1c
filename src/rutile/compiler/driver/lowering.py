"""Takes kernels from the shared IR to code for their targets. Python's loader and Cargo's builds both end here.

Each track and each back end is imported when it is first reached, since most requests need only one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rutile import settings
from rutile.bundle import vulkan
from rutile.bundle.choice import record_of
from rutile.bundle.model import Bundle, Code, code_name, ir_name
from rutile.bundle.targets import GPUS, Variant, gpu_number, is_checked, is_cpu, is_vulkan
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.driver.request import dump_name
from rutile.compiler.llvm.module import Module
from rutile.compiler.rustc.support import Support
from rutile.compiler.targets.job import Job
from rutile.errors import CompileError


def add_code(bundle: Bundle, wanted: Iterable[tuple[str, Variant]], support: Support, dump: bool = False) -> None:
    """Compiles each kernel of a bundle, which must hold its shared IR, for each target and variant."""
    support.load_llvm()
    for target, variant in wanted:
        for kernel in bundle.kernels.values():
            job = Job(kernel, target, variant, bundle.options, support, dump)
            lower = _lower_tile if kernel.launch.tiled else _lower_simt
            code, blob = lower(job, bundle.blobs[ir_name(kernel)])
            if dump and code.refusal:
                raise CompileError(code.refusal)
            name = code_name(kernel, target, variant)
            bundle.code[name], bundle.blobs[name] = code, blob
            bundle.blobs.update({dump_name(stage, kernel.symbol): text.encode() for stage, text in job.dumps.items()})


def _lower_simt(job: Job, bitcode: bytes) -> tuple[Code, bytes]:
    module = Module.read(bitcode)
    if record_of(job.target) is None or job.options.debug:
        return _emit(job, module)
    from rutile.compiler.frontend import shared
    from rutile.compiler.simt.opt import pipeline

    without = job.options.without
    if is_checked(job.target):
        shared.keep_loads_in_place(module)
        without = (*without, settings.OPTIMISATION_ALIASES["widen_copies"])  # The checker does not see into routines.
    module, conditions, groups = pipeline.optimise(module, job.kernel, job.variant == "aligned", without)
    may_prefetch = job.variant == "aligned" and not groups and settings.OPTIMISATION_ALIASES["prefetch"] not in without
    code, blob = _emit(replace(job, may_prefetch=may_prefetch), module)
    return replace(code, conditions=conditions, groups=groups), blob


def _lower_tile(job: Job, bitcode: bytes) -> tuple[Code, bytes]:
    """Makes a Tile kernel into the code of one thread, which the back ends then treat like any other."""
    from rutile.compiler.tile.lower import Lowerer

    lowerer = Lowerer(
        bitcode, job.kernel, job.variant, job.options, job.dump, is_cpu(job.target), is_checked(job.target)
    )
    try:
        module, tiled, resident, listings = lowerer.lower(record_of(job.target))
    except Diagnostic as diagnostic:
        diagnostic.notes.append(f"note: in kernel `{job.kernel.name}`, for {job.target}")
        raise diagnostic.to_error(None, job.kernel.location) from None
    job.dumps.update(listings)
    job.finished("threads", module)
    cluster = (tiled.split, 1, 1) if tiled.split > 1 else None
    rules = replace(job.kernel.launch, block=(tiled.threads, 1, 1), min_blocks=resident, cluster=cluster)
    kernel = replace(job.kernel, launch=rules)
    job = replace(job, kernel=kernel, has_descriptors=bool(tiled.descriptors), has_table=bool(tiled.table))
    code, blob = _emit(job, module)
    decided = {name: value for name, value in vars(tiled).items() if value != getattr(Code, name)}
    return replace(code, **decided), blob


def _emit(job: Job, module: Module) -> tuple[Code, bytes]:
    """Hands per-thread IR to the target's back end."""
    if number := gpu_number(job.target):
        from rutile.compiler.targets.nvidia import ptx

        return ptx.lower(job, module, GPUS[number])
    if is_vulkan(job.target):
        from rutile.compiler.targets.spirv import shader

        return shader.lower(job, module, vulkan.parse(job.target))
    from rutile.compiler.targets.cpu import library

    return library.lower(job, module)
