"""Gives each `shared!` its storage, and its zeros."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.analysis.contents import Address, Contents, Enum, Union
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.memory import SHARED_SECTION, SharedStorage
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend.described import read_contents
from rutile.compiler.frontend.type_layouts import type_argument
from rutile.compiler.intrinsics import AXES, PREFIX
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant, undefined, zeros

_WORD = 4
_ALIGNMENT = 16
"""The alignment of the widest access."""


def keep_loads_in_place(module: Module) -> None:
    """Keeps LLVM from speculating loads, as it does for ThreadSanitizer.

    It would load `if t == 0 { s[0] }` in every thread, and a proof or the checker would see a race.
    """
    has_statics = any(not (variable.is_read_only or variable.is_declaration) for variable in module.globals())
    if has_statics or intrinsics.calls(module, "shared_storage"):
        for function in module.definitions():
            function.add_attribute("sanitize_thread")


def free_loads(module: Module) -> None:
    """Undoes `keep_loads_in_place`."""
    for function in module.definitions():
        function.remove_attributes("sanitize_thread")


def read_types(module: Module, layouts: Module) -> dict[str, Contents]:
    """Describes the type of each `shared!`, by the name of the function that stands for that type in its call."""
    found: dict[str, Contents] = {}
    for call in intrinsics.calls(module, "shared_storage"):
        size, _, _, has_niche, marker = call.arguments
        if (described := layouts.find(marker.name)) and (node := type_argument(described)):
            found[marker.name] = read_contents(node)
        else:  # A dependency's own code has no such information, so this is the worst that the type could be.
            whole = size.constant or 1
            field = Union(whole) if has_niche.constant else Address(whole, can_write=True)
            found[marker.name] = Enum(whole, 0, whole, (), field)
    return found


def place(module: Module, placed: list[SharedStorage], described: Mapping[str, Contents]) -> None:
    """Replaces the calls that have been inlined into the kernel by globals, and adds them to `placed`."""
    kernel = module.get(intrinsics.KERNEL)
    if not (calls := {call for call in intrinsics.calls(module, "shared_storage") if call.function == kernel}):
        return
    flow = ControlFlow(kernel)
    for call in [each for block in flow.order for each in block.instructions() if each in calls]:
        *numbers, marker = call.arguments
        size, alignment, is_fresh, _ = (argument.constant or 0 for argument in numbers)
        contents = described.get(marker.name)
        where = source.location(call)
        if is_fresh and call.block in flow.reaching(flow.predecessors[call.block]):
            notes = ["note: each round would need storage of its own", "help: move it before the loop"]
            raise Diagnostic("`shared!` cannot be used in a loop", where, notes)
        symbol = f"rutile_shared_{len(placed)}"
        words = types.byte_array(max(-(-size // _WORD), 1) * _WORD)
        variable = module.add_global(symbol, undefined(words), max(alignment, _ALIGNMENT))
        llvm.SetSection(variable, SHARED_SECTION.encode())
        call.erase(variable)
        label = f"the `shared!` of line {where.line}" if where and is_fresh else "shared memory"
        placed.append(SharedStorage(symbol, label, alignment, bool(is_fresh), contents))


def refuse_unplaced(module: Module) -> None:
    if calls := intrinsics.calls(module, "shared_storage"):
        notes = ["help: use it in the kernel, and pass the array down"]
        raise Diagnostic("`shared!` cannot be used in a recursive or dynamic call", source.location(calls[0]), notes)


def zero(module: Module, symbols: list[str], block: tuple[int, ...] | None) -> None:
    """Fills shared arrays with zeros at the kernel's start.

    The block's threads share the work, and then wait for each other.
    """
    if not (variables := [variable for symbol in symbols if (variable := module.find(symbol)) and variable.is_used]):
        return
    entry = module.get(intrinsics.KERNEL).blocks[0]
    first = next(each for each in entry.instructions() if each.op != Op.ALLOCA)
    for slot in [each for each in entry.instructions() if each.op == Op.ALLOCA]:  # They must stay in the first block.
        Builder(first).move_here(slot)
    builder = Builder(first)

    def position(name: str) -> Value:
        return builder.call_named(PREFIX + name, types.integer(32))

    rank, threads = constant(32, 0), constant(32, 1)
    for axis in range(3):
        if block and block[axis] <= 1:
            continue
        rank = builder.binary(Op.ADD, rank, builder.binary(Op.MUL, threads, position(f"thread_{AXES[axis]}")))
        extent = constant(32, block[axis]) if block else position(f"block_dim_{AXES[axis]}")
        threads = builder.binary(Op.MUL, threads, extent)
    for variable in variables:
        size = module.size_of(variable.value_type)
        piece = types.vector(types.integer(32), math.gcd(size, _ALIGNMENT) // _WORD)
        count = constant(32, size // module.size_of(piece))
        if block:  # Every thread has as many iterations, which LLVM can unroll.
            start, end = control.loop_before(first, count, step=threads)
            index = Builder(end).binary(Op.ADD, start, rank)
        else:
            index, end = control.loop_before(first, count, rank, threads)
        body = Builder(end)
        is_inside = body.compare(Compare.ULT, index, count)
        store = body.store(zeros(piece), body.gep(piece, variable, [body.resize(index, 64)]))
        if block and (count.constant or 0) % math.prod(block):
            control.only_if(is_inside, store)
    Builder(first).call_named(PREFIX + "sync_threads", types.void())
    intrinsics.declare_effects(module)
