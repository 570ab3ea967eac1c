"""Adds the fence that TMA needs before it reads a descriptor in global memory.

TMA reads descriptors through a proxy of its own, which may still hold an earlier descriptor from the same address. The
PTX manual has each block acquire the descriptor first, at system scope since the host wrote it. A Tile kernel's
descriptors are parameters of the launch, which need no fence.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Value

_READERS = ("tensor_load", "tensor_store", "prefetch_descriptor")


def add(module: Module) -> None:
    """Makes each thread that uses a descriptor acquire it first, outside the loops in which it stays the same."""
    readers = intrinsics.calls(module, *(name for name in intrinsics.used(module) if name.startswith(_READERS)))
    for function in dict.fromkeys(call.function for call in readers):
        flow, acquired = ControlFlow(function), list[tuple[Value, Block]]()
        for call in [each for block in flow.order for each in block.instructions() if each in readers]:
            descriptor = call.arguments[0 if intrinsics.name_of(call) == "prefetch_descriptor" else 1]
            if any(known == descriptor and flow.dominates(block, call.block) for known, block in acquired):
                continue
            place = _before_loops(flow, call, descriptor)
            intrinsics.call(Builder(place), "acquire_descriptor", types.void(), [descriptor])
            acquired.append((descriptor, place.block))


def _before_loops(flow: ControlFlow, call: Value, descriptor: Value) -> Value:
    """Finds the instruction before the outermost loop around a call in which the descriptor's address is invariant."""
    for header, body in flow.bodies.items():
        if call.block in body and not (descriptor.kind == Kind.INSTRUCTION and descriptor.block in body):
            return flow.dominator[header].terminator
    return call
