"""The calls that stand for SPIR-V's own instructions, and the removal of all others that Vulkan cannot make."""

from __future__ import annotations

from collections.abc import Sequence

from rutile.compiler import intrinsics
from rutile.compiler.analysis.calls import is_indirect
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Compare, Linkage, Op, Value, constant

ENTRY = "rutile.main"
"""The entry of a shader that has work to do after the kernel's own function."""

_PREFIXES = (intrinsics.PREFIX + "spirv.", intrinsics.PREFIX + "glsl.")
_TOGETHER = ("spirv.barrier", "spirv.ballot", "spirv.Group")
_WITH_EFFECTS = ("spirv.get", "spirv.set", "spirv.clock", "spirv.panic", "spirv.body")


def native(builder: Builder, name: str, result: Type, arguments: Sequence[Value] = ()) -> Value:
    """Calls `spirv.Op`, `glsl.Op` or a function of `builtins.py`. The callee's name ends with its result's type."""
    return builder.call_named(f"{intrinsics.PREFIX}{name}.{suffix(result)}", result, arguments)


def suffix(kind: Type) -> str:
    names: dict[int, str] = {types.TypeKind.FLOAT: "f32", types.TypeKind.DOUBLE: "f64"}
    return f"i{kind.bits}" if kind.bits else names.get(kind.kind, kind.kind.name.lower())


def native_name(function: str) -> str:
    """Gives the `spirv.Op` or `glsl.Op` in a function's name, which is empty for any other function."""
    return ".".join(function.split(".")[1:3]) if function.startswith(_PREFIXES) else ""


def native_calls(module: Module, name: str) -> list[Value]:
    return [call for each in module.declarations() if native_name(each.name) == name for call in each.calls]


def is_collective(instruction: Value) -> bool:
    """Tells whether an instruction is a call that several threads make together."""
    entry = intrinsics.TABLE.find(intrinsics.name_of(instruction))
    return (
        entry.effect == intrinsics.Effect.COLLECTIVE
        if entry
        else native_name(instruction.callee_name).startswith(_TOGETHER)
    )


def is_pure(name: str) -> bool:
    return not name.startswith((*_TOGETHER, *_WITH_EFFECTS))


def declare_effects(module: Module) -> None:
    """Tells LLVM what it may do with the native calls."""
    intrinsics.declare_effects(module)
    for function in module.declarations():
        if name := native_name(function.name):
            function.add_attribute("nounwind")
            if is_pure(name):
                intrinsics.mark_pure(function)
            elif name.startswith(_TOGETHER):
                function.add_attribute("convergent")


def make_direct(module: Module) -> None:
    """Makes a function's address a number, and a call through one a choice among the functions of that type."""
    pointed_to = [each for each in module.definitions() if _is_pointed_to(each)]
    addresses = {}
    for number, function in enumerate(pointed_to, 1):
        direct = function.calls
        addresses[function] = Value(llvm.ConstIntToPtr(constant(64, 16 * number), function.type))
        function.replace_uses(addresses[function])
        for call in direct:
            call.set_operand(len(call.operands) - 1, function)
    for call in [each for each in module.instructions() if is_indirect(each)]:
        head, rest = control.split_before(call), call.block
        result = Builder(call).phi(call.type) if call.is_used else None
        for function in (each for each in pointed_to if each.value_type == llvm.GetCalledFunctionType(call)):
            chosen, others = Builder.in_new_block(call.function), Builder.in_new_block(call.function)
            head.branch_if(head.compare(Compare.EQ, call.callee, addresses[function]), chosen.block, others.block)
            made = chosen.copy(call, {})
            made.set_operand(len(made.operands) - 1, function)
            chosen.branch(rest)
            if result:
                add_incoming(result, made, chosen.block)
            head = others
        head.unreachable()
        call.erase(result)
    module.run("function(unreachableblockelim)")


def _is_pointed_to(function: Value) -> bool:
    return any(user.op != Op.CALL or function in user.arguments for user in function.users)


def inline(module: Module, keeps_routines: bool) -> None:
    """Inlines every call. It may keep those of the routines that are marked for it and take only numbers."""
    for function in module.definitions():
        if function.name in (intrinsics.KERNEL, ENTRY):
            function.add_attribute("noinline")
            continue
        function.set_linkage(Linkage.INTERNAL)
        if not (keeps_routines and function.has_attribute("noinline") and _can_stay(function)):
            for each in (function, *function.calls):
                each.remove_attributes("noinline", "optnone")
            function.add_attribute("alwaysinline")
    module.run("always-inline,globaldce")


def _can_stay(function: Value) -> bool:
    """A function that ends the thread counts if it never returns, since its caller then returns too."""
    kind = function.value_type
    is_void = kind.result == types.void() and not function.has_attribute("noreturn")
    return not is_void and not any(each.is_pointer for each in (kind.result, *kind.parameters))
