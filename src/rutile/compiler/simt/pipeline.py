"""The passes from rustc's IR of a SIMT kernel to the IR that all its targets share, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from rutile.bundle import expressions as expr
from rutile.bundle.model import Kernel, Options
from rutile.bundle.rules import Condition, LaunchRules
from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.contents import Contents, fragile_enums, has_invalid_values
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import (
    entry,
    floats,
    hints,
    host_code,
    instructions,
    large_shared,
    shared,
    slices,
    storage,
    threads,
    typed_loads,
    validity,
)
from rutile.compiler.frontend.declarations import Declaration
from rutile.compiler.frontend.described import read_contents
from rutile.compiler.frontend.linking import link_and_inline, verify
from rutile.compiler.frontend.messages import Messages
from rutile.compiler.frontend.type_layouts import data_types, read_signature
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import constant
from rutile.compiler.rustc.support import Support
from rutile.compiler.safety.prove import Proof, Subject, prove
from rutile.compiler.safety.syntactic import launch_classes
from rutile.compiler.simt import inference, polling, slice_tables
from rutile.compiler.simt.contract import Contract, read_contract
from rutile.compiler.simt.opt import vectorize


def compile_kernel(
    module: Module,
    declaration: Declaration,
    layouts: Module,
    options: Options,
    support: Support,
    analysed: Kernel | None = None,
) -> Kernel:
    """Turns a kernel's module into its shared IR, and gives its record for the manifest.

    A debug build skips the analyses. It takes their results from `analysed`, the same kernel built without debugging.
    """
    parameters, mutable = read_signature(layouts, declaration)
    contents = {p.name: read_contents(node) for p, node in data_types(layouts, declaration, parameters).items()}
    _refuse_mixed_values(parameters, contents)
    shared_types = shared.read_types(module, layouts)
    contract = read_contract(declaration, parameters)
    messages = Messages(module, declaration.location)
    unchecked = [
        p for p in parameters if p.kind != "value" and p.name in contents and has_invalid_values(contents[p.name])
    ]

    # These passes need the calls and the promises that rustc wrote, which inlining would hide.
    entry.build(module, module.get(declaration.entry), parameters)
    host_code.replace(module)
    if not declaration.checks_indices:
        hints.drop_index_checks(module)
    storage.place_shared_statics(module)
    assumptions = contract.assumptions(launch_classes.asked_for(module))
    threads_interact = threads.allow_for_other_threads(module)
    intrinsics.declare_effects(module)
    threads.assume_block(module, contract.block, contract.max_threads, contract.domain)
    threads.assume_cluster(module, contract.cluster)
    shared.keep_loads_in_place(module)
    is_lost = bool(unchecked) and _loses_track(module, parameters, unchecked, messages, support)
    borrowed = [*shared_types.values(), *(contents[name] for name in mutable)]
    if is_lost or (threads_interact and not declaration.is_unsafe and any(map(fragile_enums, borrowed))):
        typed_loads.check_all(module, mends_bools=is_lost)

    # Inline everything, and refuse what is left that a GPU cannot run.
    placed = link_and_inline(module, messages, support, shared_types)
    if intrinsics.calls(module, "slice"):
        facts = KernelFacts(module, parameters, None)
        slices.keep_only(module, {facts.word(p) for p in parameters if p.name in mutable})
    shared.refuse_unplaced(module)
    host_code.refuse(module)
    storage.check_statics(module, can_move=True)
    instructions.check_constants(module)
    if not contract.is_cooperative:
        threads.refuse_stray_grid_barrier(module)
    verify(module, "inlining")

    # These come before any unrolling, so that all copies of a loop's body round alike.
    if options.fuse:
        floats.fuse(module)
    if options.fast_math:
        floats.allow_fast_math(module)

    # Prove the kernel safe, and infer its launch.
    if declaration.is_unsafe or analysed:
        facts, proof = KernelFacts(module, parameters, contract.block), Proof()
    else:
        slots = (slot for parameter in parameters for slot in parameter.slots())
        words = dict(zip(slots, module.get(intrinsics.KERNEL).parameters, strict=False))
        slice_tables.split(module, [words[p.offset] for p in parameters if p.name in mutable])
        facts, proof = prove(module, Subject(parameters, mutable, placed, assumptions.without_unused(module), contents))
        if slices.erase(module):
            facts = KernelFacts(module, parameters, contract.block)
        if not declaration.checks_indices:
            proof.trusts += ("unchecked indices",)
    if analysed:
        facts.parameters = parameters = analysed.parameters
        rules, axes = analysed.launch, [0, 1, 2]
    else:
        facts.parameters = parameters = _mark_written(facts, parameters)
        rules, axes = _launch_rules(facts, contract, proof, contents)

    # These passes use the analyses' results, or add code that would only hinder them.
    validity.mend_atomic_bools(facts)
    if unchecked:
        arrays = [(facts.word(p), p, contents[p.name]) for p in unchecked]
        validity.check_arrays(facts.function, module, arrays, messages)
    if threads_interact:
        polling.add_polls(module, {facts.word(p) for p in parameters if p.writes})
    messages.guard_recursion()
    shared.free_loads(module)
    unwritten = [each.symbol for each in placed if each.is_fresh and each.symbol not in proof.written_first]
    shared.zero(module, unwritten, contract.block)
    rules = large_shared.move_to_dynamic(module, rules)
    if rules.inference and rules.inference.limited:
        entry.add_limits(module, parameters, axes)
    rules = _fold_index_1d(module, rules)
    _align_dynamic_shared(module, contract.shared_alignment)
    entry.promise_no_aliasing(module, parameters, threads_interact)
    if declaration.max_threads == intrinsics.MAX_BLOCK[0] and not contract.block:  # The rules cannot tell it from none.
        module.get(intrinsics.KERNEL).add_attribute("nvvm.maxntid", str(declaration.max_threads))
    verify(module, "the analyses")
    return Kernel(declaration.name, declaration.symbol, declaration.location, parameters, rules, tuple(messages.sites))


def _refuse_mixed_values(parameters: tuple[Parameter, ...], contents: Mapping[str, Contents]) -> None:
    """Refuses a `ScatterSlice` in which two stores to one element could leave bits that are no value."""
    for parameter in parameters:
        if parameter.access == "scattered" and has_invalid_values(contents[parameter.name]):
            message = (
                f"parameter `{parameter.name}` is a `ScatterSlice` of `{parameter.layout.name}`, "
                "for which not all bits are valid"
            )
            raise Diagnostic(message, notes=["help: scatter plain numbers, such as a `u8` in place of a `bool`"])


def _mark_written(facts: KernelFacts, parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    """Marks as outputs the arrays that the kernel writes through, whatever their types say."""
    return tuple(
        dataclasses.replace(p, writes=p.writes or (p.kind != "value" and entry.writes_through(facts, p)))
        for p in parameters
    )


def _align_dynamic_shared(module: Module, alignment: int) -> None:
    """Raises the alignment that each use of dynamic shared memory asks for to that of the contract."""
    for call in intrinsics.calls(module, "dynamic_shared"):
        call.set_operand(0, constant(64, max(call.arguments[0].constant or 0, alignment)))


def _loses_track(
    module: Module, parameters: tuple[Parameter, ...], arrays: list[Parameter], messages: Messages, support: Support
) -> bool:
    """Tells whether, once the kernel is inlined, one of the arrays may be read through an address of unknown origin."""
    trial = module.clone()
    try:
        link_and_inline(trial, Messages(trial, messages.fallback), support)
        facts = KernelFacts(trial, parameters, None)
        return bool(facts.untraced) and any(memory.escapes(facts.word(array)) for array in arrays)
    finally:
        trial.dispose()


def _launch_rules(
    facts: KernelFacts, contract: Contract, proof: Proof, contents: Mapping[str, Contents]
) -> tuple[LaunchRules, list[int]]:
    """Gathers a kernel's launch rules. Also gives the axes along which it must stop the surplus threads itself."""
    # These fail every checked launch. The caller of an `unsafe` one vouches for the memory.
    message = (
        "borrows from the host through `{}`, which must outlive it and be in the GPU's reach; use a `move` closure"
    )
    borrowed = [Condition(0, message.format(p.name)) for p in facts.parameters if p.layout.borrows]
    valid = [c for p in facts.parameters if p.name in contents for c in validity.launch_conditions(p, contents[p.name])]
    message = "takes one `uint32` as `{}`"
    counts = [p for p in facts.parameters if p.access == "count"]
    valid += [Condition(expr.equal(expr.read(p.offset + 8, 8), 1), message.format(p.name)) for p in counts]
    hidden = instructions.hidden_effect(facts.module)
    rules = dataclasses.replace(
        contract.rules(),
        conditions=inference.unique([*valid, *proof.conditions, *contract.conditions, *borrowed]),
        warnings=tuple(each for each in proof.warnings if each.test not in [c.test for c in contract.conditions]),
        proven_for=proof.launch_class,
        trusts=(*proof.trusts, instructions.describe(hidden)) if hidden else proof.trusts,
    )
    try:
        if contract.cluster or contract.is_cooperative:
            raise inference.NotInferable("its blocks work together")
        if hidden:
            raise inference.NotInferable(f"what {instructions.describe(hidden)} writes cannot be seen")
        inferred, axes = inference.infer(facts)
    except inference.NotInferable as reason:
        return dataclasses.replace(rules, why_not_inferred=str(reason)), []
    if not inferred.limited and axes == [0] and not contract.block and vectorize.may_apply(facts.module):
        inferred, axes = dataclasses.replace(inferred, limited=True), []  # It needs the parameters, but not the test.
    return dataclasses.replace(rules, inference=inferred), axes


def _fold_index_1d(module: Module, rules: LaunchRules) -> LaunchRules:
    """Drops the test of the launch's shape from `index_1d`, if the launcher makes that test."""
    tests = [condition.test for condition in rules.conditions]
    if all(expr.equal(expr.threads(axis), 1) in tests for axis in (1, 2)):
        intrinsics.assume_flat(module)
    return dataclasses.replace(rules, flat=bool(intrinsics.calls(module, "index_1d")))
