"""What keeps drivers from some of their faults."""

from __future__ import annotations

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant
from rutile.compiler.targets.spirv import barriers, calls, interface
from rutile.compiler.targets.spirv.binary import BuiltIn
from rutile.compiler.targets.spirv.numbers import Number


def hidden_zero(builder: Builder) -> Number:
    """Gives a zero that a driver cannot know for one: the top bit of the grid's extent."""
    blocks = calls.native(builder, "spirv.pushed", types.integer(32), [constant(32, interface.GRID_OFFSET)])
    return Number(builder, blocks) >> 31


def disguised(x: Number) -> Number:
    """Gives the same number, in a form that a driver cannot see through if it has 64 bits.

    NVIDIA's takes a clamp of 64 bits for a saturating conversion to 32, and then leaves the upper half undefined.
    It does the same to a saturating sum or difference.
    """
    return x ^ hidden_zero(x.builder).resized(x.bits) if 32 < x.bits <= 64 else x


def disguised_product(x: Number) -> Number:
    """Gives the same number, in a form that a driver cannot know for a product.

    NVIDIA's fails to compile a shader in which it recognises a test of a product for overflow.
    """
    return x ^ hidden_zero(x.builder).resized(x.bits) if x.bits <= 64 else x


def vary_addresses(function: Value) -> None:
    """Makes the loads that no lane may reach seem to differ between lanes.

    lavapipe runs a short branch that no lane takes, and the rest of an iteration after every lane has left its loop.
    It masks the loads, unless their address is the same in all lanes. So a load whose bounds check had failed would
    crash the process.
    """
    flow, builder = ControlFlow(function), Builder.at_entry(function)
    blocks = {
        block
        for header, body in flow.bodies.items()
        if any(not body.issuperset(flow.successors[each]) for each in body - set(flow.latches(header)))
        for block in body
    }
    ends = [block for block in flow.order if block.terminator.op == Op.RET]
    branches = {block for block in flow.order if not all(flow.dominates(block, end) for end in ends)}
    varying = barriers.computed_from_thread(function)
    if loads := [
        each
        for block in flow.order
        for each in block.instructions()
        if each.op == Op.LOAD and (block in blocks or (block in branches and each.operand(0) not in varying))
    ]:
        lane = calls.native(
            builder, "spirv.builtin", types.integer(32), [constant(32, BuiltIn.SUBGROUP_LANE), constant(32, 0)]
        )
        zero = (hidden_zero(builder) & Number(builder, lane)).value
        for load in loads:
            load.set_operand(0, Builder(load).gep(types.byte_array(ALIGNMENT), load.operand(0), [zero]))


def keep_narrowings(module: Module) -> None:
    """Hides each `f16` that may be widened again while in a register. NVIDIA's driver would skip both steps."""
    widenings = intrinsics.calls(module, "f16_to_f32")
    sources, pending = set[Value](), [call.operand(0) for call in widenings]
    while pending:
        if (value := pending.pop()) not in sources and value.kind == Kind.INSTRUCTION:
            sources.add(value)
            pending += [] if value.op in (Op.LOAD, Op.CALL) else value.operands
    for call in filter(sources.__contains__, intrinsics.calls(module, "f32_to_f16")):
        builder = Builder(call.following)
        hidden = (hidden_zero(builder).resized(16) ^ Number(builder, call)).value
        call.replace_uses(hidden)
        hidden.set_operand(1, call)
