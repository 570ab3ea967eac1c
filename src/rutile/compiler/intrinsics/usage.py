"""Finds the calls of intrinsics in a module, and tells LLVM about their effects."""

from __future__ import annotations

from collections.abc import Sequence

from rutile.compiler.intrinsics.lowerings import Effect
from rutile.compiler.intrinsics.table import AXES, PREFIX, TABLE
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import Memory
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Value


def name_of(call: Value) -> str:
    """Names the intrinsic that an instruction calls. The name is empty for any other instruction."""
    name = call.callee_name
    return name[len(PREFIX) :] if name.startswith(PREFIX) else ""


def call(builder: Builder, name: str, result: Type | None = None, arguments: Sequence[Value] = ()) -> Value:
    return builder.call_named(PREFIX + name, result or types.void(), arguments)


def calls(module: Module, *names: str) -> list[Value]:
    return [call for name in names for call in module.calls_of(PREFIX + name)]


def used(module: Module) -> dict[str, Value]:
    """Finds the declarations of the intrinsics that a module calls, by name."""
    named = (
        (function.name.removeprefix(PREFIX), function)
        for function in module.declarations()
        if function.name.startswith(PREFIX)
    )
    return {name: function for name, function in named if TABLE.find(name)}


def uses(module: Module, effect: Effect) -> bool:
    return any(TABLE[name].effect == effect for name in used(module))


def declare_effects(module: Module) -> None:
    """Tells LLVM what it may do with each intrinsic. This must come before any pass."""
    for name, function in used(module).items():
        function.add_attribute("nounwind")
        if TABLE[name].effect == Effect.PURE:
            mark_pure(function)
        elif TABLE[name].effect == Effect.COLLECTIVE:
            function.add_attribute("convergent")
        elif name == "shared_storage":  # Each call stands for its own storage, so it is neither copied nor merged.
            function.add_attribute("convergent")
            function.add_attribute("nomerge")
        if TABLE[name].below and not function.has_attribute("range", 0):
            function.set_result_range(TABLE[name].below)


def mark_pure(function: Value) -> None:
    function.add_attribute("memory", Memory.NONE)
    for attribute in ("nounwind", "willreturn", "nosync", "speculatable"):
        function.add_attribute(attribute)


def global_index(builder: Builder, axis: int) -> Value:
    index = call(builder, f"global_{AXES[axis]}", types.integer(64))
    declare_effects(builder.module)
    return index


def assume_flat(module: Module) -> None:
    """Replaces `index_1d` by the global index, in code that only runs in 1-D launches."""
    for index in calls(module, "index_1d"):
        index.erase(global_index(Builder(index), 0))
