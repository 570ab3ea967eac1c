"""Gives each kernel of a crate a module of its own, and takes it through its track's front end."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator

from rutile.bundle.model import Bundle, ir_name
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.module import Module
from rutile.compiler.request import Request, Verdict, dump_name
from rutile.compiler.rustc.frontend import Emitted
from rutile.compiler.rustc.support import Support
from rutile.compiler.simt import declarations, hints, instructions
from rutile.compiler.simt.declarations import Declaration
from rutile.compiler.simt.layouts import read_constants


def compile_kernels(emitted: Emitted, request: Request, support: Support) -> Bundle:
    declared = declarations.find(emitted.code)
    bundle = Bundle(request.source.name if request.source else "", request.options, emitted.inputs)
    bundle.generics = {d.path: d.as_generic() for d in declared if not d.entry}
    bundle.constants = read_constants(emitted.layouts)
    wanted = [d for d in declared if d.entry and bool(d.instance) == bool(request.instances)]
    for dependency in emitted.dependencies:
        emitted.code.link(dependency)
    for declaration, module in _split(emitted.code, wanted):
        if request.dump:
            bundle.blobs[dump_name("rustc", declaration.symbol)] = str(module).encode()
        started = time.process_time()
        try:
            if declaration.name in bundle.kernels:
                raise Refusal(f"two kernels have the path `{declaration.name}`")
            llvm.SetSourceFileName(module, b"kernel", 6)
            instructions.expand(module)
            hints.mark_loops(module)
            if declaration.is_tile:
                from rutile.compiler.tile.front import compile_entry as compile_one
            else:
                from rutile.compiler.simt.pipeline import compile_kernel as compile_one
            kernel = compile_one(module, declaration, emitted.layouts, request.options, support)
        except Refusal as refusal:
            refusal.notes.append(f"note: in kernel `{declaration.name}`")
            error = refusal.to_error(emitted.folder, declaration.location)
            if not request.verdicts:
                raise error from None
            verdict = Verdict(declaration.name, f"refused: {refusal.message}", str(error))
        else:
            verdict = Verdict.on(kernel)
            bundle.kernels[kernel.name], bundle.blobs[ir_name(kernel)] = kernel, module.bitcode()
        if request.verdicts:
            verdict = verdict._replace(seconds=time.process_time() - started)
            bundle.blobs[dump_name("verdict", declaration.symbol)] = json.dumps(verdict).encode()
        if request.dump:
            bundle.blobs[dump_name("shared", declaration.symbol)] = str(module).encode()
        module.dispose()
    return bundle


def _split(module: Module, kernels: list[Declaration]) -> Iterator[tuple[Declaration, Module]]:
    """Gives each kernel a module with only what it reaches. Halving keeps the copying near linear."""
    module.keep_only({module.get(kernel.entry) for kernel in kernels})
    if len(kernels) > 1:
        yield from _split(module.clone(), kernels[: len(kernels) // 2])
        yield from _split(module, kernels[len(kernels) // 2 :])
    elif kernels:
        yield kernels[0], module
