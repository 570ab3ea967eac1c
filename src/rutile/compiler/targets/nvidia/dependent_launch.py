"""Lets a kernel start before the one that it follows has ended, which CUDA calls programmatic dependent launch.

Every thread begins with `griddepcontrol.wait`, which returns once the earlier kernels' writes can be seen, and at once
in an ordinary launch. So the same code serves both. As no block can end before its wait, a kernel that has ended
vouches for all before it, and a graph needs only the direct edges.

A Tile kernel also takes a request with each input, in a word that inputs have no other use for:

- The low half counts the bytes to prefetch into the L2 cache before the wait, from the input's start. All writes pass
  through that cache, so no prefetch can change what a kernel reads.
- The top bit lets the next kernel start after this one's wait, where it would otherwise start as the last block ends.
  That is not done unasked, since the signal slows a grid of many short blocks by as much as 30%.
"""

from __future__ import annotations

import functools

from rutile.bundle.model import Kernel
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Value, constant

PREFETCH_PTX_VERSION = 80
_PREFETCHING_BLOCKS, _PIECE_BYTES = 128, 4096
"""The first blocks take the pieces of a prefetch in turn. A later one may start only when it is too late for that."""


def add_prologue(function: Value, kernel: Kernel, takes_requests: bool) -> None:
    """Puts the prefetches and the wait before all of a kernel's code. That must have been optimised already."""
    body, words = function.blocks[0], dict(zip(kernel.slots(), function.parameters, strict=False))
    inputs = [(words[p.offset], words[p.request_slot]) for p in kernel.parameters if takes_requests and p.request_slot]
    entry, waiting = control.new_entry_block(function), Builder.in_new_block(function)
    requests = functools.reduce(functools.partial(entry.binary, Op.OR), (word for _, word in inputs), constant(64, 0))
    last = entry.branch(waiting.block)

    # A load through the read-only path is ordered with nothing, so a compiler may move it above the wait. This is
    # a loop that never repeats, which neither LLVM nor ptxas can know, and neither moves a load across a loop.
    text, constraints, operands = (
        "griddepcontrol.wait; setp.eq.u32 $0, $1, 0;",
        "=b,r",
        [_register(waiting, "nctaid.x")],
    )
    if inputs:
        text, constraints = f"{text} @$2 griddepcontrol.launch_dependents;", "=&b,r,b"
        operands.append(waiting.compare(Compare.SLT, requests, constant(64, 0)))
    again = waiting.assembly(text, constraints + ",~{memory}", types.integer(1), operands, effects=True)
    waiting.branch_if(again, waiting.block, body)
    if inputs:
        _prefetch(last, requests, inputs)


def _prefetch(before: Value, requests: Value, inputs: list[tuple[Value, Value]]) -> None:
    """Has one thread of each of the first blocks prefetch its share of each input, given with its request."""
    head, asked, chosen = control.split_before(before), *(Builder.in_new_block(before.function) for _ in range(2))
    head.branch_if(head.compare(Compare.NE, head.resize(requests, 32), constant(32, 0)), asked.block, before.block)

    block, piece = _register(asked, "ctaid.x"), constant(32, _PIECE_BYTES)
    blocks = _least(asked, _register(asked, "nctaid.x"), constant(32, _PREFETCHING_BLOCKS))
    is_first = asked.compare(Compare.EQ, _register(asked, "tid.x"), constant(32, 0))
    is_chosen = asked.binary(Op.AND, is_first, asked.compare(Compare.ULT, block, blocks))
    asked.branch_if(is_chosen, chosen.block, before.block)

    first, step = chosen.binary(Op.MUL, block, piece), chosen.binary(Op.MUL, blocks, piece)
    end = chosen.branch(before.block)
    for address, request in inputs:
        count = Builder(end).resize(request, 32)
        offset, inside = control.loop_before(end, count, first, step)
        builder = Builder(inside)
        start = builder.gep(types.integer(8), address, [builder.resize(offset, 64)])
        size = _least(builder, builder.binary(Op.SUB, count, offset), piece)
        builder.assembly("cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", types.void(), [start, size], effects=True)


def _least(builder: Builder, a: Value, b: Value) -> Value:
    return builder.call_named("llvm.umin.i32", a.type, [a, b])


def _register(builder: Builder, name: str) -> Value:
    return builder.call_named(f"llvm.nvvm.read.ptx.sreg.{name}", types.integer(32))
