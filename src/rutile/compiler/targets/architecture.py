"""What a kernel asks about its target, and what it needs of it."""

from __future__ import annotations

from rutile.bundle.model import Kernel
from rutile.bundle.targets import GPUS, VULKAN, Target
from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.frontend import instructions
from rutile.compiler.intrinsics import mathematics
from rutile.compiler.intrinsics.lowerings import NoModel
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import constant

MODELLED = GPUS[90]
"""The architecture whose instructions the CPU device has."""


def fold_queries(module: Module, gpu: Target | None) -> None:
    """Answers the kernel's questions, and removes the code that the answers rule out. None is the CPU device."""
    answers = {
        "architecture": constant(32, (gpu or MODELLED).number),
        "is_cpu": constant(1, gpu is None),
        "is_vulkan": constant(1, gpu is not None and gpu.vendor == VULKAN),
    }
    calls = intrinsics.calls(module, *answers)
    for call in calls:
        call.erase(answers[intrinsics.name_of(call)])
    if calls:
        module.run("ipsccp,function(instsimplify,simplifycfg,adce),globaldce")


def unmet_need(kernel: Kernel, module: Module, gpu: Target) -> str:
    """Says why a GPU cannot run the kernel, as an error. It is empty if the GPU can."""
    needs: list[tuple[tuple[int, ...], str, object]] = []
    if kernel.launch.min_arch > gpu.number:
        lacks_clusters = kernel.launch.cluster and not gpu.has_clusters
        asker = "`#[cluster_launch]`" if lacks_clusters else "`min_compute_capability`"
        needs.append(((kernel.launch.min_arch,), f"its {asker}", kernel.location))
    for name, function in intrinsics.used(module).items():
        entry, call = intrinsics.TABLE[name], function.calls[0]
        if not entry.runs_on(gpu):
            having = tuple(sorted({entry.min_arch, *entry.only_on}))
            needs.append((having, instructions.describe(call), source.location(call) or kernel.location))
    if not needs:
        return ""
    having, what, where = max(needs, key=lambda need: need[0])
    names = " or ".join(f"sm_{number}" for number in having)
    return (
        f"error: kernel `{kernel.name}` needs {names} for {what}, and the target is {gpu.name}\n --> {where}\n"
        "  = help: a kernel can choose its code with `arch::compute_capability()`"
    )


def unmodelled(kernel: Kernel, module: Module) -> str:
    """Says why the CPU device cannot run the kernel, as an error. It is empty if it can."""
    for function in module.declarations():
        is_ours = function.name.startswith(intrinsics.PREFIX)
        entry = intrinsics.TABLE.find(function.name.removeprefix(intrinsics.PREFIX)) if is_ours else None
        is_instruction = entry is not None and isinstance(entry.cpu, NoModel)
        if is_instruction or function.name.startswith(mathematics.LIBDEVICE):
            what = instructions.describe(function.users[0]) if is_instruction else f"`{function.name}`"
            where = source.location(function.users[0]) or kernel.location
            return (
                f"error: kernel `{kernel.name}` uses {what}, which the CPU device cannot run\n --> {where}\n"
                "  = help: a kernel can choose other code with `arch::is_cpu()`"
            )
    return ""
