"""Lets a kernel start before the one that it follows has ended, which CUDA calls programmatic dependent launch.

Every thread runs `griddepcontrol.wait` before it writes, ends, or reads what another launch may be writing. That
returns once the earlier kernels' writes can be seen, and at once in an ordinary launch. So the same code serves both.
As no block can end before its wait, a kernel that has ended vouches for all before it, and a graph needs only the
direct edges.

A Tile kernel also takes a request with each input, in a word that inputs have no other use for (`bundle/requests.py`):

- The low half counts the bytes to prefetch into the L2 cache before the wait, from the input's start. All writes pass
  through that cache, so no prefetch can change what a kernel reads.
- Two bits let the next kernel start early, where it would otherwise start as the last block ends. That is not done
  unasked, since the signal slows a grid of many short blocks by as much as 30%.
- One bit lets the kernel load the input before it waits, if the tile compiler has moved those loads first.
"""

from __future__ import annotations

import functools

from rutile.bundle import requests
from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

PREFETCH_PTX_VERSION = 80
_PREFETCHING_BLOCKS, _PIECE_BYTES = 128, 4096
"""The first blocks take the pieces of a prefetch in turn. A later one may start only when it is too late for that."""


def add_waits(module: Module, kernel: Kernel, takes_requests: bool) -> None:
    """Adds the waits, and what the requests ask for at the start. The code must have been optimised already."""
    function = module.get(intrinsics.KERNEL)
    body, words = function.blocks[0], dict(zip(kernel.slots(), function.parameters, strict=False))
    marks = intrinsics.calls(module, "wait_for_launch")
    inputs = [(words[p.offset], words[p.request_slot]) for p in kernel.parameters if takes_requests and p.request_slot]
    entry = control.new_entry_block(function)
    asked = functools.reduce(functools.partial(entry.binary, Op.OR), (word for _, word in inputs), constant(64, 0))
    last = entry.branch(body)
    for mark in marks:
        _wait(mark, mark.arguments[0])
        mark.erase()
    if inputs:
        before = Builder(last)
        blocks_left = before.binary(Op.SUB, _register(before, "nctaid.x"), _register(before, "ctaid.x"))
        is_late = before.compare(Compare.ULE, blocks_left, constant(32, requests.LAST_BLOCKS))
        _signal(before, before.binary(Op.AND, _has(before, asked, requests.SIGNALS_AT_START), is_late))
        _prefetch(last, asked, inputs)
    if not marks:
        _wait(last, constant(1, 1))
    if inputs:  # A kernel that waits later signals here all the same, which is harmless.
        _signal(after := Builder(last), _has(after, asked, requests.SIGNALS_AFTER_WAIT))


def _wait(before: Value, is_needed: Value) -> None:
    # A load through the read-only path is ordered with nothing, so a compiler may move it above the wait. This is
    # a loop that never repeats, which neither LLVM nor ptxas can know, and neither moves a load across a loop.
    head, loop = control.split_before(before), Builder.in_new_block(before.function)
    head.branch(loop.block)
    loop.take_line_of(before)
    text, operands = "@$2 griddepcontrol.wait; setp.eq.u32 $0, $1, 0;", [_register(loop, "nctaid.x"), is_needed]
    again = loop.assembly(text, "=b,r,b,~{memory}", types.integer(1), operands, effects=True)
    loop.branch_if(again, loop.block, before.block)


def _has(builder: Builder, word: Value, bit: int) -> Value:
    return builder.compare(Compare.NE, builder.binary(Op.AND, word, constant(64, bit)), constant(64, 0))


def _signal(builder: Builder, is_asked: Value) -> None:
    builder.assembly("@$0 griddepcontrol.launch_dependents;", "b", types.void(), [is_asked], effects=True)


def _prefetch(before: Value, all_words: Value, inputs: list[tuple[Value, Value]]) -> None:
    """Has one thread of each of the first blocks prefetch its share of each input, given with its request."""
    head, asked, chosen = control.split_before(before), *(Builder.in_new_block(before.function) for _ in range(2))
    head.branch_if(head.compare(Compare.NE, head.resize(all_words, 32), constant(32, 0)), asked.block, before.block)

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
