"""The steps from rustc's IR of a Tile kernel to the IR that all its targets start from."""

from __future__ import annotations

import dataclasses

from rutile.bundle.model import Kernel, Options
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend import floats, host_code, inline, storage, validity
from rutile.compiler.frontend.declarations import Declaration
from rutile.compiler.frontend.described import read_contents
from rutile.compiler.frontend.linking import link_and_inline, verify
from rutile.compiler.frontend.messages import Messages
from rutile.compiler.frontend.type_layouts import data_types, read_signature
from rutile.compiler.intrinsics import Effect
from rutile.compiler.llvm import control
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import scope_id
from rutile.compiler.llvm.constants import constant_bytes
from rutile.compiler.llvm.enums import Memory
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant
from rutile.compiler.rustc.support import Support
from rutile.compiler.tile import allocas, grid, signature
from rutile.compiler.tile.ir import elements, tuples
from rutile.compiler.tile.ir.alignment import words_of
from rutile.compiler.tile.ir.lift import NotStatic, lift
from rutile.compiler.tile.ir.operations import Store
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.options import EntryOptions
from rutile.compiler.tile.passes import split_blocks
from rutile.compiler.tile.passes.scalar_folding import fold_scalars

_FOR_ANY_CODE = (
    "f16_to_f32",
    "f32_to_f16",
    "f32_to_bf16",
    "exp2_flushed",
    "divide_approximately",
    "panic",
    "print",
    "keep",
)
_RUN_FUNCTIONS = {"tile_map": 2, "tile_reduce": 1, "tile_scan": 1}
"""The operations that run a function of the user's, each with the position of that argument."""
_RUN_ATOMICS = {"tile_access": 2, "tile_store_at": -2, "tile_scatter": -2}
"""Likewise for those that run a function of the crate's, which may access memory atomically."""
_LOADS = ("tile_load", "tile_load_at", "tile_gather")
_STORES = ("tile_store", "tile_store_at", "tile_scatter")
_SCOPES = ("block", "device", "")
"""LLVM's names for the members of `cutile::core::scope`, in their order."""
_INDEX_CHECK = "tile index out of bounds"
_UNROLL_ROUNDS = 4


def compile_entry(
    module: Module, declaration: Declaration, layouts: Module, options: Options, support: Support
) -> Kernel:
    parameters, _ = read_signature(layouts, declaration)
    valid_values = [
        condition
        for parameter, described in data_types(layouts, declaration, parameters).items()
        for condition in validity.launch_conditions(parameter, read_contents(described))
    ]
    messages = Messages(module, declaration.location)
    signature.build_entry(module, module.get(declaration.entry), parameters)
    entry_options = EntryOptions(declaration.contract or "")
    _apply_options(module, declaration, entry_options)
    entry_options.warnings += split_blocks.rule_out_for_cells(module)
    host_code.replace(module)
    storage.place_shared_statics(module)
    _declare_effects(module)
    link_and_inline(module, messages, support)
    if tuples.define_functions(module):
        inline.inline_all(module)
    _set_atomic_scopes(module)
    writable = _take_writable(module)
    _refuse_threads(module, writable)
    grid.bind_grid(module, parameters)
    _simplify(module)
    _unroll_arrays_of_views(module)
    _take_warnings(module, messages, entry_options)
    program = _unrolled_as_needed(module)
    if fold_scalars(program):
        inline.inline_all(module)
        _simplify(module)
        program = lift(module)
    host_code.refuse(module)
    storage.check_statics(module)

    words = words_of(program.function, parameters)
    written = {root for store in program.all(Store) for root in memory.roots(store.window.origin)}
    written |= writable
    parameters = tuple(
        dataclasses.replace(p, writes=p.writes or (p.kind == "tensor" and words[p.name][0] in written))
        for p in parameters
    )
    rules = signature.launch_rules(program, parameters, entry_options, valid_values)
    rules = dataclasses.replace(rules, is_unsafe=declaration.is_unsafe)
    if options.fuse:
        floats.fuse(module)
    if options.fast_math:
        floats.allow_fast_math(module)
    allocas.lay_out(program)
    messages.guard_recursion()
    verify(module, "lifting")
    return Kernel(declaration.name, declaration.symbol, declaration.location, parameters, rules, tuple(messages.sites))


def _apply_options(module: Module, declaration: Declaration, options: EntryOptions) -> None:
    unchecked = options.unchecked_accesses
    if unchecked and not declaration.is_unsafe:
        raise Diagnostic("`unchecked_accesses` needs an entry that is an `unsafe fn`")
    options.keep_hints(module.get(intrinsics.KERNEL))
    for name, answer in (("tile_checks_indices", not unchecked), ("tile_entry_is_unsafe", declaration.is_unsafe)):
        for call in intrinsics.calls(module, name):
            call.erase(constant(1, answer))


def _declare_effects(module: Module) -> None:
    """Lets LLVM drop unused tiles, and merge equal ones. `_mark_pure_calls` sees to those with a user's function."""
    intrinsics.declare_effects(module)
    with_effects = (
        *_RUN_FUNCTIONS,
        *_RUN_ATOMICS,
        "tile_store",
        "tile_publish",
        "tile_fetch",
        "tile_refuse",
        "tile_warn",
        "tile_atomic_scope",
        "tile_writable",
    )
    for name, function in intrinsics.used(module).items():
        if intrinsics.TABLE[name].effect == Effect.TILE and name not in with_effects:
            function.add_attribute("memory", Memory.READ if name in _LOADS else Memory.NONE)
            function.add_attribute("willreturn")
        if name == "tile_mma":  # It runs in the background, so LLVM must not sink it to where its result is used.
            function.add_attribute("convergent")


def _simplify(module: Module) -> None:
    """Simplifies the kernel. LLVM may drop or merge a map, a reduction or a scan whose function is pure."""
    marked = _mark_pure_calls(module)
    inline.simplify(module)
    if _mark_pure_calls(module) - marked:
        inline.simplify(module)


def _mark_pure_calls(module: Module) -> set[Value]:
    """Gives the pure functions of elements. They can still read whatever their closures point to."""
    is_pure: dict[Value, bool] = {}
    for name, position in _RUN_FUNCTIONS.items():
        for call in intrinsics.calls(module, name):
            function = call.arguments[position]
            if function not in is_pure:
                is_pure[function] = function.kind == Kind.FUNCTION and elements.is_pure(function)
            if is_pure[function]:
                call.add_attribute("memory", Memory.READ)
                call.add_attribute("willreturn")
    return {function for function, pure in is_pure.items() if pure}


def _set_atomic_scopes(module: Module) -> None:
    """Gives the atomics in each function of elements the scope that it asks for."""
    for call in intrinsics.calls(module, "tile_atomic_scope"):
        for instruction in call.function.instructions():
            if instruction.op in (Op.LOAD, Op.STORE, Op.ATOMICRMW, Op.CMPXCHG) and instruction.is_atomic:
                llvm.SetAtomicSyncScopeID(instruction, scope_id(_SCOPES[call.arguments[0].constant or 0]))
        call.erase()


def _take_writable(module: Module) -> set[Value]:
    """Gives the tensors and the `Global`s that tiles of pointers may write."""
    found: set[Value] = set()
    for call in intrinsics.calls(module, "tile_writable"):
        found |= set(filter(memory.is_traced, memory.roots(call.arguments[0])))
        call.erase()
    return found


def _take_warnings(module: Module, messages: Messages, options: EntryOptions) -> None:
    for call in intrinsics.calls(module, "tile_warn"):
        options.warnings.append(f"{_text(module, call)}, at {source.location(call)}")
        call.erase()
    if options.denies_checks:
        for call in intrinsics.calls(module, "panic"):
            site = list(messages.sites)[call.arguments[0].constant or 0]
            if site.pieces and site.pieces[0].text.startswith(_INDEX_CHECK):
                options.warnings.append(
                    f"has `deny_in_kernel_checks`, but checks an index as it runs, at {site.location}"
                )


def _text(module: Module, call: Value) -> str:
    text, length = call.arguments
    return (constant_bytes(module, text) or b"")[: length.constant].decode()


def _refuse_threads(module: Module, writable: set[Value]) -> None:
    """Refuses whatever would tell threads apart. Every thread runs the scalar code, and must compute the same."""
    uses = []
    for name, intrinsic in intrinsics.used(module).items():
        if name not in _FOR_ANY_CODE and not name.startswith("tile_"):
            uses += intrinsic.calls
    accesses = {call.arguments[at] for name, at in _RUN_ATOMICS.items() for call in intrinsics.calls(module, name)}
    uses = [use for use in uses if use.function not in accesses]
    for function in module.definitions():
        if function not in accesses:
            uses += filter(memory.synchronises, function.instructions())
    statics = (each for each in module.globals() if not each.is_read_only and not each.is_declaration)
    uses += filter(None, map(source.first_instruction_using, (each for each in statics if each not in writable)))
    if uses:
        message = (
            "a Tile kernel has no threads of its own, so it cannot use their positions, barriers, "
            "atomics or mutable statics other than a `Global`"
        )
        raise Diagnostic(message, source.location(uses[0]))


def _unroll_arrays_of_views(module: Module) -> None:
    """Unrolls the loops that walk an array of tensors or views, as `[q, k].map(..)` does.

    While such an array stays in memory, nothing is known of the tensor that an access goes to.
    """
    calls = intrinsics.calls(module, *_LOADS, *_STORES)
    origins = (call.arguments[1] for call in calls)
    arrays = _variables_behind([root for origin in origins for root in memory.roots(origin) if root.op == Op.LOAD])
    if not arrays:
        return
    program = Program(module, module.get(intrinsics.KERNEL))
    with_tiles = {program.loop_of(call.block) for call in calls}
    for access in memory.accesses(module, program.function):
        loop = program.loop_of(access.instruction.block)
        if loop and loop.is_innermost and loop not in with_tiles and memory.roots(access.address) & arrays:
            control.ask_to_unroll(loop.latches)
    inline.unroll_without_rotating(module)
    _mark_pure_calls(module)


def _variables_behind(loads: list[Value]) -> set[Value]:
    """Finds the local variables that some loads read, directly or through the addresses that other loads give."""
    found: set[Value] = set()
    for load in loads:
        roots = memory.roots(load.operand(0))
        found.update(root for root in roots if root.op == Op.ALLOCA)
        loads += [root for root in roots if root.op == Op.LOAD and root not in loads]
    return found


def _unrolled_as_needed(module: Module) -> Program:
    """Lifts the kernel, and unrolls loops for as long as something that must be a constant is not one.

    A loop may walk an array of tiles, or its induction variable may be an axis. Each round unrolls one level of a nest.
    """
    for attempt in range(_UNROLL_ROUNDS):
        try:
            return _checked(module)
        except NotStatic as problem:
            if attempt > 0:  # The first time, LLVM's own choice of loops may be enough.
                _ask_to_unroll_around(module, problem.at)
            inline.unroll(module)
            _mark_pure_calls(module)
    return _checked(module)


def _ask_to_unroll_around(module: Module, problem: Value | None) -> None:
    """Marks the innermost loop around an instruction, and those around the stores of tiles into arrays."""
    program = Program(module, module.get(intrinsics.KERNEL))
    stores = [each for each in program.function.instructions() if each.op == Op.STORE and _is_tile(each.operand(0))]
    for instruction in filter(None, (problem, *stores)):
        if loop := program.loop_of(instruction.block):
            control.ask_to_unroll(loop.latches)


def _is_tile(value: Value) -> bool:
    name = intrinsics.name_of(value)
    return bool(name) and name != "tile_scalar" and intrinsics.TABLE[name].effect == Effect.TILE


def _checked(module: Module) -> Program:
    for call in intrinsics.calls(module, "tile_refuse"):
        raise NotStatic(_text(module, call), source.location(call))
    return lift(module)
