"""Replaces each operation by the code of one GPU thread. The passes have made every decision by now."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rutile.compiler import intrinsics
from rutile.compiler.llvm import control
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Compare, Value, constant
from rutile.compiler.tile.codegen import (
    elementwise,
    exchanges,
    global_memory,
    pointers,
    reductions,
    shared_memory,
    sorting,
)
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.ir import asynchronous, layouts, shared
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.asynchronous import StagePhi
from rutile.compiler.tile.ir.operations import Merge, Operation, Phi, Tile
from rutile.compiler.tile.passes.plan import Plan

Rules = Mapping[type[Operation], Callable[[Emitter, Any], Registers | list[Value] | None]]
"""The function that emits each class of operation. It gives a tile's registers, some other values, or nothing."""

PORTABLE_RULES: Rules = {
    ops.Splat: elementwise.splat,
    ops.Iota: elementwise.iota,
    ops.InBounds: global_memory.in_bounds,
    ops.Map: elementwise.map_elements,
    ops.PointerAccess: pointers.access,
    ops.View: elementwise.view,
    ops.Opaque: elementwise.opaque,
    ops.Extract: elementwise.extract,
    ops.Concat: elementwise.concat,
    ops.Flip: exchanges.flip,
    ops.Choose: elementwise.choose,
    ops.ToScalar: elementwise.to_scalar,
    ops.Reduce: reductions.reduce,
    ops.Scan: reductions.scan,
    ops.Sort: sorting.sort,
    ops.Load: global_memory.load,
    ops.Store: global_memory.store,
    ops.Gather: global_memory.load,
    ops.Scatter: global_memory.scatter,
    shared.ConvertLayout: exchanges.convert_layout,
    shared.StoreShared: shared_memory.store_shared,
    shared.SharedView: shared_memory.shared_view,
    shared.LoadShared: shared_memory.load_shared,
    shared.Barrier: lambda emitter, _: emitter.barrier(),
    shared.EndWarps: lambda emitter, operation: emitter.end_threads(operation.mask),
    asynchronous.PipelinedLoad: shared_memory.pipelined_load,
    asynchronous.KnownStage: lambda _, stage: [stage.number],
    asynchronous.StartRing: lambda _, __: None,
}


def emit(plan: Plan, target_rules: Rules) -> None:
    emitter, rules, operations = Emitter(plan), {**PORTABLE_RULES, **target_rules}, plan.program.operations
    for operation in operations:
        _create_phis(emitter, operation)
    for operation in operations:
        if isinstance(operation, Merge):
            continue
        emitter.move_to(operation.anchor)
        result = rules[type(operation)](emitter, operation)
        if isinstance(result, dict):
            assert isinstance(operation, Tile)
            emitter.registers[operation] = result
        elif result is not None:
            emitter.values[operation] = result
    for operation in operations:
        _fill_phis(emitter, operation)
    _print_in_one_thread(emitter)


def _create_phis(emitter: Emitter, operation: Operation) -> None:
    if isinstance(operation, Phi):
        builder, positions = (
            Builder(operation.anchor),
            layouts.registers(operation.assigned_layout, operation.type.size),
        )
        emitter.registers[operation] = {position: builder.phi(operation.type.register) for position in positions}
    elif isinstance(operation, StagePhi):
        emitter.values[operation] = [Builder(operation.anchor).phi(emitter.word)]


def _fill_phis(emitter: Emitter, operation: Operation) -> None:
    if isinstance(operation, Phi):
        for tile, block in zip(operation.incoming, operation.blocks, strict=True):
            for position, phi in emitter.registers[operation].items():
                add_incoming(phi, emitter.registers[tile][position], block)
    elif isinstance(operation, StagePhi):
        for stage, block in zip(operation.incoming, operation.blocks, strict=True):
            add_incoming(emitter.values[operation][0], emitter.values[stage][0] if stage else constant(32, -1), block)


def _print_in_one_thread(emitter: Emitter) -> None:
    """Every thread runs the scalar code, but a block prints once."""
    program = emitter.plan.program
    for call in intrinsics.calls(program.module, "print"):
        if call.function == program.function:
            control.only_if(Builder(call).compare(Compare.EQ, emitter.thread, constant(32, 0)), call)
