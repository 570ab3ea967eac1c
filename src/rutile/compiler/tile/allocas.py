"""The scratch memory that a kernel asks for with `alloca`: shared memory on a GPU, and the stack on the CPU.

The front end lays all of it out in one area, whose address is a call of `tile_scratch`.
"""

from __future__ import annotations

from rutile.bundle.signature import align_up
from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.ir import scalars
from rutile.compiler.tile.ir.layouts import LINE_BYTES
from rutile.compiler.tile.ir.operations import Buffer
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.plan import Plan

_PURPOSE = "scratch from `alloca`"
_MOST_BYTES = 1 << 18
"""No GPU has more shared memory."""


def lay_out(program: Program) -> None:
    """Replaces each `alloca` by its place in the area. One in a loop gives the same bytes in each iteration."""
    calls, size = intrinsics.calls(program.module, "tile_alloca"), 0
    if not calls:
        return
    _refuse_tensors(program, calls)
    area = Builder.at_entry(program.function).call_named(
        intrinsics.PREFIX + "tile_scratch", types.pointer(), [constant(64, 0)]
    )
    for call in calls:
        count, alignment = (each.signed_constant or 0 for each in call.arguments)
        if count <= 0 or alignment.bit_count() != 1 or not 0 < alignment <= LINE_BYTES:
            problem = f"a positive constant count, and a constant alignment that is a power of two up to {LINE_BYTES}"
            raise Diagnostic(f"`alloca` needs {problem}", source.location(call))
        start = align_up(size, alignment)
        if (size := start + count) > _MOST_BYTES:
            raise Diagnostic(f"`alloca` can give a block at most {_MOST_BYTES} bytes", source.location(call))
        call.erase(Builder(call).offset(area, start))
    area.set_operand(0, constant(64, size))


def _refuse_tensors(program: Program, calls: list[Value]) -> None:
    """A tensor's loads and stores are instructions for global memory."""
    derived = scalars.dependents(calls)
    for operation in program.operations:
        if (window := getattr(operation, "window", None)) and window.origin in derived:
            message = "the address of a tensor cannot come from `alloca`; use `load_ptr_tko` and `store_ptr_tko`"
            raise Diagnostic(message, source.location(operation.anchor))


def reserve_shared_memory(plan: Plan) -> None:
    for call in intrinsics.calls(plan.program.module, "tile_scratch"):
        plan.permanent_buffers.append(Buffer(_PURPOSE, call.arguments[0].constant or 0, LINE_BYTES))


def place_in_shared_memory(plan: Plan) -> None:
    for call in intrinsics.calls(plan.program.module, "tile_scratch"):
        buffer, builder = next(each for each in plan.permanent_buffers if each.purpose == _PURPOSE), Builder(call)
        alignment = constant(64, plan.shared_alignment)
        shared = intrinsics.call(builder, "dynamic_shared", types.pointer(), [alignment])
        call.erase(builder.offset(shared, buffer.offset or 0))


def place_on_stack(module: Module) -> None:
    for call in intrinsics.calls(module, "tile_scratch"):
        kind = types.byte_array(call.arguments[0].constant or 0)
        call.erase(Builder.at_entry(call.function).alloca(kind, LINE_BYTES))
