"""Loads a run of bytes at any address as aligned words, and shifts them into place.

A GPU has no unaligned load, so `u32::from_le_bytes` takes four. If each thread reads a string of its own, every one of
those is as much work for the L1 cache as that of a word. The aligned words reach up to three bytes past the run, so a
run at the very end of its slice is still loaded by bytes. The slice's start is aligned.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant

_WORD, _MOST_BYTES = 4, 32
_OFFSETS = (Op.GEP, Op.ADD, Op.PHI, Op.ZEXT, Op.SEXT, Op.SELECT, Op.FREEZE)

_Run = dict[Value, int]
"""Loads in their order, each with its offset in the bytes that they cover together."""


def load_words(module: Module, kernel: Kernel) -> None:
    function = module.get(intrinsics.KERNEL)
    words = dict(zip(kernel.slots(), function.parameters, strict=True))
    lengths = {
        words[p.offset]: words[p.offset + 8]
        for p in kernel.parameters
        if p.kind == "slice" and not p.writes and p.layout.size == 1 and words[p.offset].parameter_alignment >= _WORD
    }
    for block in function.blocks if lengths else ():
        for array, run in list(_runs(module, block, lengths)):
            _replace(run, array, lengths[array])


def _runs(module: Module, block: Block, lengths: dict[Value, Value]) -> Iterator[tuple[Value, _Run]]:
    groups = collections.defaultdict[tuple[Value, Value, addresses.Terms], _Run](dict)
    for load in block.instructions():
        if load.op == Op.LOAD and load.type.bits in (8, 32, 64) and load.alignment == 1:
            array, *others = memory.roots(load.operand(0))
            if array in lengths and not others and not memory.synchronises(load):
                base, terms, offset = addresses.split(module, load.operand(0))
                groups[array, base, terms][load] = offset
    for (array, *_), offsets in groups.items():
        start = end = min(offsets.values())
        for load, offset in sorted(offsets.items(), key=lambda each: each[1]):
            if offset == end and end - start < _MOST_BYTES:
                end += load.type.bits // 8
        end -= (end - start) % _WORD
        run = {each: at - start for each, at in offsets.items() if at + each.type.bits // 8 <= end}
        if run and (any(each.type.bits > 8 for each in run) or _starts_where_loaded(next(iter(run)).operand(0))):
            yield array, run


def _starts_where_loaded(address: Value) -> bool:
    """Tells whether an address is at an offset from a table. The bytes of an image's row are better loaded singly."""

    def terms(value: Value) -> list[Value]:
        return value.operands if value.kind == Kind.INSTRUCTION and value.op in _OFFSETS else []

    return any(each.op == Op.LOAD for each in reached([address], terms))


def _replace(run: _Run, array: Value, length: Value) -> None:
    first, word = next(iter(run)), types.integer(32)
    count = -(-max(at + each.type.bits // 8 for each, at in run.items()) // _WORD)
    head, wide, narrow = control.split_before(first), *(Builder.in_new_block(first.function) for _ in range(2))
    start = head.offset(first.operand(0), -run[first])
    skipped = head.binary(Op.AND, head.cast(Op.PTRTOINT, start, types.integer(64)), constant(64, _WORD - 1))
    aligned = head.gep(types.integer(8), start, [head.binary(Op.SUB, constant(64, 0), skipped)])
    has_room = head.compare(
        Compare.ULE, head.offset(aligned, _WORD * (count + 1)), head.gep(types.integer(8), array, [length])
    )
    head.branch_if(has_room, wide.block, narrow.block)

    wide.take_line_of(first)
    narrow.take_line_of(first)
    loaded = [wide.load(word, wide.offset(aligned, _WORD * each), _WORD) for each in range(count + 1)]
    shift = wide.binary(Op.SHL, wide.resize(skipped, 32), constant(32, 3))
    words = []
    for each in range(count):
        shifted = wide.call_named("llvm.fshr.i32", word, [loaded[each + 1], loaded[each], shift])
        by_bytes = narrow.load(word, narrow.offset(start, _WORD * each), 1)
        words.append(Builder(first).phi(word, [(shifted, wide.block), (by_bytes, narrow.block)]))
    wide.branch(first.block)
    narrow.branch(first.block)
    for load, offset in run.items():
        load.erase(_part(Builder(load), words, offset, load.type.bits))


def _part(builder: Builder, words: list[Value], offset: int, bits: int) -> Value:
    """Extracts the integer that starts some bytes into the words."""
    first, skipped = divmod(offset, _WORD)
    parts = words[first : (offset + bits // 8 - 1) // _WORD + 1]
    width = 32 * len(parts)
    whole = builder.resize(parts[0], width)
    for place, part in enumerate(parts[1:], 1):
        whole = builder.binary(
            Op.OR, whole, builder.binary(Op.SHL, builder.resize(part, width), constant(width, 32 * place))
        )
    return builder.resize(builder.binary(Op.LSHR, whole, constant(width, 8 * skipped)), bits)
