"""The lowering that GPUs and CPUs share."""

from __future__ import annotations

from collections.abc import Callable

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.intrinsics.lowerings import Half, Intrinsic, Lowering, Model, Routine
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import replace_with_computed
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Linkage, Op, Value, constant, zeros
from rutile.compiler.rustc.support import Support
from rutile.compiler.targets.reports import ROUTINE

LINK_WORDS = 5
"""The size of `rutile_link`, which tells a kernel where to report."""

DEBUG_PASSES = "always-inline,function(instsimplify,simplifycfg),globaldce"
"""All that a debug build gets in place of optimisation."""


def link_routines(module: Module, support: Support, choose: Callable[[Intrinsic], Lowering | None]) -> None:
    """Replaces the intrinsics that are routines or LLVM instructions on this target. Routines may use more of them."""
    while True:
        for name, function in intrinsics.used(module).items():
            match choose(intrinsics.TABLE[name]):
                case Routine(routine, ()):
                    function.replace_uses(module.declare(ROUTINE + routine, function.value_type))
                case Routine(routine, constants):
                    for call in function.calls:
                        arguments = [*call.arguments, *(constant(32, each) for each in constants)]
                        call.erase(Builder(call).call_named(ROUTINE + routine, call.type, arguments))
                case Model() as model:
                    for number, call in enumerate(function.calls):
                        call.erase(_call_model(call, model, number))
                case Half(kind, widens):
                    for call in function.calls:
                        call.erase(_convert_half(Builder(call), call.arguments[0], kind, widens))
        if not any(function.name.startswith(ROUTINE) for function in module.declarations()):
            break
        module.link(support.bitcode("routines"))
    intrinsics.declare_effects(module)
    for function in module.definitions():
        if function.name.startswith(ROUTINE):
            function.set_linkage(Linkage.INTERNAL)
            function.add_attribute("convergent")
            if not function.has_attribute("noinline"):
                function.add_attribute("alwaysinline")


def _call_model(call: Value, model: Model, number: int) -> Value | None:
    """Calls an instruction's CPU model, with its operands and its results in memory."""
    builder, start, word = Builder(call), Builder.at_entry(call.function), types.integer(64)
    inputs, outputs = (
        start.alloca(types.array_of(word, len(call.arguments) + 1), 8),
        start.alloca(types.byte_array(4 * len(call.arguments) + 16), 4),
    )
    for index, argument in enumerate(call.arguments):
        if argument.type.kind == types.TypeKind.FLOAT:  # A model reads whole words, so no byte may be undefined.
            argument = builder.cast(Op.BITCAST, argument, types.integer(32))
        builder.store(
            builder.resize(argument, 64) if argument.type.bits else argument, builder.offset(inputs, 8 * index)
        )
    constants = [constant(32, each) for each in model.constants]
    if model.is_numbered:
        constants.append(constant(32, number))
    builder.call_named(f"{ROUTINE}model_{model.name}", types.void(), [inputs, outputs, *constants])
    return builder.load(call.type, outputs, 4) if call.is_used else None


def _convert_half(builder: Builder, value: Value, kind: str, widens: bool) -> Value:
    if widens:
        return builder.cast(Op.FPEXT, builder.cast(Op.BITCAST, value, types.floating(kind)), types.floating("f32"))
    return builder.cast(Op.BITCAST, builder.cast(Op.FPTRUNC, value, types.floating(kind)), types.integer(16))


def redefine(module: Module, variable: Value, name: str, initializer: Value, address_space: int) -> Value:
    """Replaces a global by one that the host can find and write."""
    variable.rename("")
    replacement = module.add_global(name, initializer, variable.alignment or 8, address_space)
    variable.replace_uses(Value(llvm.ConstAddrSpaceCast(replacement, variable.type)) if address_space else replacement)
    llvm.DeleteGlobal(variable)
    return replacement


def define_link(module: Module, address_space: int) -> None:
    if link := module.find("rutile_link"):
        redefine(module, link, "rutile_link", zeros(types.byte_array(8 * LINK_WORDS)), address_space)


def share_statics(module: Module, storage_space: int, slot_space: int) -> tuple[str, ...]:
    """Makes each mutable static one variable for all the kernels of a source, and gives their names.

    Each kernel is a module of its own. So every module has storage for the static, and reaches it through a slot. The
    runtime points all the slots at the storage of the first module that it loads.
    """
    names: list[str] = []
    for variable in list(module.globals()):
        if (
            variable.is_read_only
            or variable.is_declaration
            or variable.section in (memory.SHARED_SECTION, memory.CONSTANT_SECTION)
        ):
            continue
        slot = module.add_global(f"rutile_slot_{len(names)}", zeros(types.pointer()), 8, slot_space)
        replace_with_computed(variable, lambda builder, slot=slot: builder.load_invariant(types.pointer(), slot))  # type: ignore[misc]
        names.append(variable.name)
        redefine(module, variable, f"rutile_static_{len(names) - 1}", variable.initializer, storage_space)
    return tuple(names)


def expose_constants(module: Module, address_space: int) -> tuple[str, ...]:
    """Names the variables in constant memory so that the host can set them, and gives their paths."""
    paths: list[str] = []
    for variable in [variable for variable in module.globals() if variable.section == memory.CONSTANT_SECTION]:
        paths.append(variable.path)
        redefine(module, variable, f"rutile_constant_{len(paths) - 1}", variable.initializer, address_space)
    return tuple(paths)


def dynamic_shared_alignment(module: Module) -> int:
    return max((call.arguments[0].constant or 1 for call in intrinsics.calls(module, "dynamic_shared")), default=1)


def frame_bytes(module: Module) -> int:
    """Gives an upper bound on the stack that the variables of a call chain without recursion take."""
    slots = (instruction for instruction in module.instructions() if instruction.op == Op.ALLOCA)
    return sum(module.size_of(s.allocated_type) * (s.operand(0).constant or 1) + s.alignment for s in slots)
