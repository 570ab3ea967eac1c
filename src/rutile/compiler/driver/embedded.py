"""Compiles the kernels that a Cargo build embeds in a program, each on its own so that each can be cached."""

from __future__ import annotations

import re
from dataclasses import replace

from rutile import settings
from rutile.bundle import cache, choice, targets
from rutile.bundle.model import Bundle, Kernel, Options, ir_name
from rutile.bundle.schedule import Schedule
from rutile.bundle.targets import Variant
from rutile.bundle.variants import scheduled
from rutile.compiler import intrinsics
from rutile.compiler.analysis.memory import CONSTANT_SECTION
from rutile.compiler.driver import kernels
from rutile.compiler.driver.kernels import Separated
from rutile.compiler.frontend import declarations
from rutile.compiler.frontend.declarations import Declaration as Declaration
from rutile.compiler.frontend.type_layouts import read_signature
from rutile.compiler.intrinsics.lowerings import Half
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op
from rutile.compiler.rustc.frontend import Emitted
from rutile.compiler.rustc.support import Support
from rutile.errors import CompileError

_OLDEST_GPU = targets.GPUS[min(targets.GPUS)]


def declared(emitted: Emitted) -> list[Declaration]:
    """Lists the kernels that a crate defines, generic ones included."""
    return declarations.find(emitted.code)


def find_wanted(emitted: Emitted) -> tuple[list[Declaration], dict[str, int]]:
    """Finds a crate's own kernels and the instances that it launches, and the key by which its host asks for each."""
    found = {each.entry: each for each in declared(emitted) if each.entry}
    for each in declarations.find_launched(emitted.code):
        if each.generics and each.entry not in found:
            described = debug.subprogram(emitted.layouts.get(each.entry))
            arguments = described.text(debug.NAME).partition("<")[2][:-1] if described else ""
            found[each.entry] = replace(each, instance=arguments)
    numbers = _evaluate(emitted.code, {each.key for each in found.values() if each.key})
    wanted: dict[str, Declaration] = {}
    for each in found.values():
        symbol = _host_symbol(each, numbers.get(each.key, 0))
        if any(other.symbol == symbol for other in wanted.values()):
            symbol = ""
        if each.name in wanted:  # Types and kernels in two blocks of one function have one path.
            each = replace(each, path=f"{each.path}#{len(wanted)}")
        checks = each.checks_indices and not settings.unchecked_indexing()
        wanted[each.name] = replace(each, wanted_symbol=symbol, checks_indices=checks)
    return list(wanted.values()), {name: numbers.get(each.key, each.tile_key) for name, each in wanted.items()}


def _host_symbol(declaration: Declaration, key: int) -> str:
    """Gives the PTX name that a Rust host expects for a kernel, or nothing if any will do."""
    name = declaration.path.rpartition("::")[2]
    if not declaration.instance:
        return name
    return f"{name}_TID_{key:032x}" if key else ""


def _evaluate(module: Module, names: set[str]) -> dict[str, int]:
    """Finds what each of these functions returns. They hold nothing but constants, so the optimiser runs them."""
    folded = module.clone()
    folded.keep_only({folded.get(name) for name in names})
    folded.run("default<O2>")
    results = {name: next(i for i in folded.get(name).instructions() if i.op == Op.RET).operand(0) for name in names}
    numbers = {name: number for name, result in results.items() if (number := result.constant) is not None}
    if len(numbers) < len(names):
        raise CompileError("error: this rustc hides a kernel's `TypeId` from Rutile; upgrade Rutile")
    folded.dispose()
    return numbers


def crates_reached(part: Separated) -> set[str]:
    """Finds the crates that a kernel's symbols name, in either of rustc's manglings."""
    found = set()
    for value in (*part.module.functions(), *part.module.globals()):
        for match in re.finditer(r"(?:Cs[0-9A-Za-z]*_|^_ZN)(\d+)_?", value.name):
            found.add(value.name[match.end() :][: int(match[1])])
        found.update(re.findall(r"\$(\w+)\.\.", value.name))
    return found


def digest(part: Separated, emitted: Emitted) -> str:
    """Sums up all of a crate that one kernel's code depends on."""
    # Debug information has a checksum of each source file, and the folder of the outputs in the module's own name.
    text = str(part.debug_module or part.module)
    text = re.sub(r'checksum: "\w+"|^(; ModuleID|source_filename).*|/@/[^"]*', "", text, flags=re.M)
    with kernels.explained(part.declaration, emitted):
        signature = read_signature(emitted.layouts, part.declaration)
    return cache.digest(text, repr((part.declaration, signature)), emitted.foreign)


def compile_for_build(
    part: Separated, emitted: Emitted, options: Options, support: Support, schedules: list[Schedule], with_vulkan: bool
) -> Bundle:
    """Compiles a kernel for all of a build's targets, with its default schedule and with each listed one.

    `with_vulkan` adds the portable Vulkan target, unless the settings name one.
    """
    with kernels.explained(part.declaration, emitted):
        kernel, module = kernels.compile_separated(part, emitted, options, support)
        names = _targets(kernel, module, support)
        if with_vulkan and not any(map(targets.is_vulkan, names)):
            names.append(targets.VULKAN)
        usual = [(target, variant) for target in names for variant in targets.variants(target)]
        aligned = [(target, variant) for target, variant in usual if variant == "aligned"]
        tuned = [(target, scheduled(variant, each)) for target, variant in aligned for each in schedules]
        return _lower(kernel, module, options, support, [*dict.fromkeys(usual + tuned)])


def compile_variant(
    part: Separated, emitted: Emitted, options: Options, support: Support, wanted: tuple[str, Variant]
) -> Bundle:
    """Compiles a kernel for one target and variant."""
    with kernels.explained(part.declaration, emitted):
        kernel, module = kernels.compile_separated(part, emitted, options, support)
    return _lower(kernel, module, options, support, [wanted])


def _lower(
    kernel: Kernel, module: Module, options: Options, support: Support, wanted: list[tuple[str, Variant]]
) -> Bundle:
    from rutile.compiler.driver.lowering import add_code

    bundle = Bundle(options=options, kernels={kernel.name: kernel}, blobs={ir_name(kernel): module.bitcode()})
    add_code(bundle, wanted, support)
    add_code(bundle, choice.for_small_gpus(bundle, kernel, wanted), support)
    del bundle.blobs[ir_name(kernel)]
    on_gpus = [code for name, code in bundle.code.items() if name.startswith("sm_")]
    if on_gpus and all(code.refusal for code in on_gpus):
        raise CompileError(on_gpus[-1].refusal)
    # In a program, the path of each constant is followed by its size.
    constants = (each for each in module.globals() if each.section == CONSTANT_SECTION)
    sizes = {each.path: module.size_of(each.value_type) for each in constants}
    for name, code in bundle.code.items():
        bundle.code[name] = replace(code, constants=tuple(f"{path}/{sizes[path]}" for path in code.constants))
    return bundle


def default_cpus(support: Support) -> list[str]:
    """Lists the CPU targets of a build: this machine's best, unless the code is for other machines."""
    if support.is_native and not settings.stage():
        return targets.cpu_targets()[:1]
    return targets.portable_cpu_targets(support.processor)


def _targets(kernel: Kernel, module: Module, support: Support) -> list[str]:
    """Lists what a build compiles a kernel for: what the settings name, or else the defaults."""
    chosen = [targets.parse_target(name) for name in settings.architectures()]
    gpus = [name for name in chosen if not targets.is_cpu(name)]
    # The settings can name only this machine's CPU.
    cpus = [name for name in chosen if name not in gpus and support.is_native] or default_cpus(support)
    if not chosen:
        gpus = _default_gpus(kernel, module)
    if settings.check():
        cpus += [targets.checked(name) for name in cpus]
    return [*gpus, *cpus]


def _default_gpus(kernel: Kernel, module: Module) -> list[str]:
    """Lists each architecture that can make a difference to a kernel."""
    used = {name: intrinsics.TABLE[name] for name in intrinsics.used(module)}
    varies = (
        kernel.launch.tiled
        or kernel.launch.min_arch > _OLDEST_GPU.number
        or "architecture" in used
        or any(entry.min_arch > _OLDEST_GPU.number or isinstance(entry.gpu, Half) for entry in used.values())
    )
    if not varies:
        return [_OLDEST_GPU.name]
    return [
        gpu.name
        for gpu in targets.GPUS.values()
        if gpu.name in targets.DEFAULT_GPUS or gpu.number == kernel.launch.min_arch
    ]
