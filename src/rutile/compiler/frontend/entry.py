"""Builds a kernel's own function from its signature, not from rustc's calling convention."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.frontend import instructions
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Compare, Op, Value, constant


def is_in_memory(parameter: Parameter) -> bool:
    """Tells whether a parameter is passed as an array of bytes."""
    return parameter.kind == "value" and (parameter.layout.kind != "scalar" or parameter.size > 8)


def slot_types(parameter: Parameter) -> list[Type]:
    layout = parameter.layout
    if parameter.kind != "value":
        return [types.pointer(), *[types.integer(64)] * (len(parameter.slots()) - 1)]
    if is_in_memory(parameter) or layout.scalar == "ptr":
        return [types.pointer()] if layout.size else []
    return [types.floating(layout.scalar) if layout.scalar in ("f32", "f64") else types.integer(8 * layout.size)]


def _declare(module: Module, parameters: tuple[Parameter, ...], hidden: int = 0, *more: Type) -> Value:
    kinds = [kind for parameter in parameters for kind in slot_types(parameter)]
    kinds += [*[types.integer(64)] * hidden, *more]
    function = module.declare(intrinsics.KERNEL, types.function(types.void(), kinds))
    function.add_attribute("nounwind")
    function.add_attribute("convergent")
    index = 1
    for parameter in parameters:
        if is_in_memory(parameter) and parameter.size:
            function.add_attribute("byval", types.byte_array(parameter.size), index)
            function.add_attribute("align", parameter.layout.align, index)
        index += len(parameter.slots())
    return function


def build(
    module: Module,
    entry: Value,
    parameters: tuple[Parameter, ...],
    hidden: int = 0,
    place_tensor: Callable[[Builder, Parameter, list[Value]], Value] | None = None,
) -> Value:
    """Adds the kernel's own function, which calls `entry`.

    That is the macro's function, which takes the address of each argument. Inlining leaves nothing of it.
    """
    function = _declare(module, parameters, hidden)
    builder = Builder.in_new_block(function)
    table = builder.alloca(types.array_of(types.pointer(), max(len(parameters), 1)), 8)
    slots = iter(function.parameters)
    places: list[Value] = []
    structs: dict[str, Value] = {}
    for parameter in parameters:
        values = list(itertools.islice(slots, len(parameter.slots())))
        if part := parameter.part:
            if part.path[0] not in structs:
                places.append(builder.alloca(types.byte_array(part.size), part.align))
            _fill_field(
                builder, builder.offset(structs.setdefault(part.path[0], places[-1]), part.offset), parameter, values
            )
            continue
        if is_in_memory(parameter) and values:
            place = values[0]
        elif parameter.kind == "tensor" and place_tensor:
            place = place_tensor(builder, parameter, values)
        else:
            place = builder.alloca(types.byte_array(max(parameter.size, 1)), max(parameter.layout.align, 8))
            for word, value in enumerate(values):
                builder.store(value, builder.offset(place, 8 * word))
        places.append(place)
    for position, place in enumerate(places):
        builder.store(place, builder.offset(table, 8 * position))
    builder.call(entry, [table])
    builder.ret()
    # Without a subprogram of its own, the function would lose the source lines of all that is inlined into it.
    llvm.SetSubprogram(function, llvm.GetSubprogram(entry))
    llvm.SetSubprogram(entry, None)
    return function


def _fill_field(builder: Builder, field: Value, parameter: Parameter, values: list[Value]) -> None:
    """Writes a parameter into the struct that it is a part of, which may be packed."""
    if is_in_memory(parameter):
        size, is_volatile = constant(64, parameter.size), constant(1, 0)
        builder.call_named("llvm.memcpy.p0.p0.i64", types.void(), [field, values[0], size, is_volatile])
        return
    for word, value in enumerate(values):
        builder.store(value, builder.offset(field, 8 * word)).set_alignment(1)


def add_limits(module: Module, parameters: tuple[Parameter, ...], axes: list[int]) -> None:
    """Adds three hidden extents. A thread at or past one of them, along `axes`, does nothing."""
    inner = module.get(intrinsics.KERNEL)
    inner.rename("")
    function = _declare(module, parameters, hidden=3)
    start, run, end = (Builder.in_new_block(function) for _ in range(3))
    *arguments, x, y, z = function.parameters
    inside = constant(1, 1)
    for axis in axes:
        is_below = start.compare(Compare.ULT, intrinsics.global_index(start, axis), (x, y, z)[axis])
        inside = start.binary(Op.AND, inside, is_below)
    start.branch_if(inside, run.block, end.block)
    run.call(inner, arguments)
    run.branch(end.block)
    end.ret()
    _absorb(module, function, inner)


def add_parameter(module: Module, parameters: tuple[Parameter, ...], size: int, alignment: int) -> Value:
    """Adds an array of bytes after the three hidden parameters, and gives the kernel's new function."""
    inner = module.get(intrinsics.KERNEL)
    inner.rename("")
    function = _declare(module, parameters, 3, types.pointer())
    function.add_attribute("byval", types.byte_array(size), len(function.parameters))
    function.add_attribute("align", alignment, len(function.parameters))
    builder = Builder.in_new_block(function)
    builder.call(inner, function.parameters[:-1])
    builder.ret()
    _absorb(module, function, inner)
    return function


def _absorb(module: Module, function: Value, inner: Value) -> None:
    """Inlines the kernel's old function into its new one."""
    for index in range(len(inner.parameters)):
        inner.remove_attributes("byval", index=index + 1)
    llvm.SetSubprogram(function, llvm.GetSubprogram(inner))
    llvm.SetSubprogram(inner, None)
    inner.add_attribute("alwaysinline")
    module.keep_only([function])
    module.run("always-inline")


def writes_through(facts: KernelFacts, parameter: Parameter) -> bool:
    """Tells whether a kernel may write an array. Kernels cast `&[u32]` to atomics, so the type alone does not say."""
    if parameter.layout.name == "TmaDescriptor" and instructions.may_store_through(facts.module, facts.word(parameter)):
        return True
    if any(access.writes for access in facts.accesses_to(parameter)):
        return True
    return any(a.atomic and a.writes for a in facts.untraced) and bool(memory.escapes(facts.word(parameter)))


def promise_no_aliasing(module: Module, parameters: tuple[Parameter, ...], threads_interact: bool) -> None:
    """Tells LLVM what the launcher checks of arrays, which may not overlap where either is written.

    `readonly` makes loads take the read-only path.
    """
    function, index = module.get(intrinsics.KERNEL), 1
    for parameter in parameters:
        if parameter.kind not in ("value", "pointer"):
            function.add_attribute("align", parameter.layout.align, index)
            function.add_attribute("nonnull", index=index)
            if not parameter.writes:
                function.remove_attributes("readnone", "writeonly", index=index)  # LLVM may have inferred one.
                function.add_attribute("readonly", index=index)
            if not parameter.writes or not threads_interact:
                function.add_attribute("noalias", index=index)
        index += len(parameter.slots())
