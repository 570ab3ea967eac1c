"""Gives each kernel of a crate a module of its own, and takes it through its track's front end."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rutile.bundle.model import Bundle, Kernel, Options, ir_name
from rutile.compiler.diagnostics import Diagnostic, MayOwnSlices
from rutile.compiler.driver.request import Request, Verdict, dump_name
from rutile.compiler.frontend import declarations, foreign, hints, instructions, slices, variables
from rutile.compiler.frontend.declarations import Declaration
from rutile.compiler.frontend.type_layouts import read_constants
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.module import Module
from rutile.compiler.rustc.frontend import Emitted
from rutile.compiler.rustc.support import Support
from rutile.errors import CompileError, RaceError


class Separated(NamedTuple):
    """One kernel, in a module that has only what it reaches."""

    declaration: Declaration
    module: Module
    debug_module: Module | None
    """The same code with full debug information, for a debug build."""


def compile_kernels(emitted: Emitted, request: Request, support: Support) -> Bundle:
    """Takes the kernels that a request asks for as far as the shared IR."""
    declared = declarations.find(emitted.code)
    bundle = Bundle(request.source.name if request.source else "", request.options, emitted.inputs)
    bundle.generics = {d.path: d.as_generic() for d in declared if not d.entry}
    bundle.constants = read_constants(emitted.layouts)
    wanted = [d for d in declared if d.entry and bool(d.instance) == bool(request.instances)]
    for part in separate(emitted, wanted, request.options):
        declaration, module = part.declaration, part.module
        if request.dump:
            bundle.blobs[dump_name("rustc", declaration.symbol)] = str(module).encode()
        started = time.process_time()
        try:
            if declaration.name in bundle.kernels:
                raise Diagnostic(f"two kernels have the path `{declaration.name}`")
            kernel, module = compile_separated(part, emitted, request.options, support)
        except Diagnostic as diagnostic:
            error = _explain(diagnostic, declaration, emitted)
            if not request.verdicts:
                raise error from None
            verdict = Verdict(declaration.name, f"refused: {diagnostic.message}", str(error))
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


def separate(emitted: Emitted, wanted: list[Declaration], options: Options) -> Iterator[Separated]:
    """Links a crate with its dependencies, and gives each wanted kernel a module of its own."""
    debug_modules = split(_link_for_debugger(emitted), wanted) if options.debug else None
    for dependency in emitted.dependencies:
        emitted.code.link(dependency)
    for declaration, module in split(emitted.code, wanted):
        yield Separated(declaration, module, next(debug_modules)[1] if debug_modules else None)


def compile_separated(part: Separated, emitted: Emitted, options: Options, support: Support) -> tuple[Kernel, Module]:
    """Takes a kernel to the shared IR, and gives the module that holds it. A debug build disposes of the other."""
    declaration, module, debug_module = part
    try:
        kernel = compile_one(module, declaration, emitted, options, support)
    except MayOwnSlices as failure:
        kernel, module = _compile_with_slices(part, emitted, options, support, failure)
    if not debug_module:
        return kernel, module
    module.dispose()
    return _compile_for_debugger(debug_module, kernel, declaration, emitted, options, support), debug_module


def _compile_with_slices(
    part: Separated, emitted: Emitted, options: Options, support: Support, failure: MayOwnSlices
) -> tuple[Kernel, Module]:
    """Compiles a refused kernel again, in a form that shows the proof which slices it hands to functions."""
    if (again := emitted.with_all_calls()) is None:
        raise failure
    module = again.code.clone()
    module.keep_only({module.get(part.declaration.entry)})
    slices.mark(module, again.layouts)
    try:
        kernel = compile_one(module, part.declaration, again, options, support)
    except Diagnostic as second:
        raise second if failure.is_vague and second.kind is RaceError else failure from None
    part.module.dispose()
    return kernel, module


@contextlib.contextmanager
def explained(declaration: Declaration, emitted: Emitted) -> Iterator[None]:
    """Turns a diagnostic into an error that names the kernel and shows its source."""
    try:
        yield
    except Diagnostic as diagnostic:
        raise _explain(diagnostic, declaration, emitted) from None


def _explain(diagnostic: Diagnostic, declaration: Declaration, emitted: Emitted) -> CompileError:
    diagnostic.notes.append(f"note: in kernel `{declaration.name}`")
    return diagnostic.to_error(emitted.folder, declaration.location)


def compile_one(
    module: Module,
    declaration: Declaration,
    emitted: Emitted,
    options: Options,
    support: Support,
    analysed: Kernel | None = None,
) -> Kernel:
    """Runs one track's front end on a module. A debug module takes its proof and rules from `analysed`."""
    llvm.SetSourceFileName(module, b"kernel", 6)
    instructions.expand(module)
    foreign.replace_calls(module, emitted.foreign)
    hints.mark_loops(module)
    if declaration.is_tile:
        from rutile.compiler.tile.front import compile_entry

        return compile_entry(module, declaration, emitted.layouts, options, support)
    from rutile.compiler.simt.pipeline import compile_kernel

    return compile_kernel(module, declaration, emitted.layouts, options, support, analysed)


def _link_for_debugger(emitted: Emitted) -> Module:
    module = emitted.layouts.clone()
    for dependency in emitted.dependencies:
        module.link(dependency.clone())
    return module


def _compile_for_debugger(
    module: Module, analysed: Kernel, declaration: Declaration, emitted: Emitted, options: Options, support: Support
) -> Kernel:
    """Compiles a kernel's debug module.

    Variables in memory would defeat the analyses, so those have run on the usual code, and hold for this too.
    """
    variables.keep(module, declaration.is_tile)
    sites = compile_one(module, declaration, emitted, options, support, analysed).sites
    variables.release(module)
    folder = f"{emitted.folder.resolve()}/"
    places = (site.location._replace(file=site.location.file.removeprefix(folder)) for site in sites)
    return replace(analysed, sites=tuple(replace(site, location=at) for site, at in zip(sites, places, strict=True)))


def split(module: Module, kernels: list[Declaration]) -> Iterator[tuple[Declaration, Module]]:
    """Gives each kernel a module with only what it reaches. Halving keeps the copying near linear."""
    module.keep_only({module.get(kernel.entry) for kernel in kernels})
    if len(kernels) > 1:
        yield from split(module.clone(), kernels[: len(kernels) // 2])
        yield from split(module, kernels[len(kernels) // 2 :])
    elif kernels:
        yield kernels[0], module
