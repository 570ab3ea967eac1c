"""Says what a kernel needs that Vulkan does not have. The emitter says what only some devices lack."""

from __future__ import annotations

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import calls, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import instructions
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.llvm.module import Module

_NO_PROGRESS = "note: Vulkan does not promise that a block runs while another waits for it"


def check(kernel: Kernel, module: Module) -> None:
    """Raises a `Diagnostic`, whose message follows the kernel's name."""
    if intrinsics.calls(module, "check_stack") and (recursive := calls.recursive_functions(module)):
        inner = (call for function in recursive for call in function.calls if call.function in recursive)
        where = next(filter(None, map(source.location, (*inner, *intrinsics.calls(module, "check_stack")))), None)
        notes = [f"note: `{recursive[0].path}` may call itself", "help: use a loop, with an array for a stack"]
        raise Diagnostic("is recursive, and Vulkan has no stack", where, notes)
    for name, function in intrinsics.used(module).items():
        if intrinsics.TABLE[name].vulkan is None:
            call = function.calls[0]
            if name == "sync_grid":
                note = _NO_PROGRESS
            else:
                note = f"note: only CUDA has {'PTX' if name.startswith(inline_ptx.PREFIX) else 'this instruction'}"
            raise Diagnostic(f"uses {instructions.describe(call)}, which Vulkan lacks", source.location(call), [note])
    if kernel.launch.cooperative:
        raise Diagnostic("is cooperative, which Vulkan cannot launch", None, [_NO_PROGRESS])
    if kernel.launch.cluster:
        raise Diagnostic("runs in clusters, which Vulkan lacks")
