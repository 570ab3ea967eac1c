"""Has a kernel that sweeps large arrays in order fetch them into the L2 cache, a little ahead of its blocks.

A thread that loads a few elements and ends spends most of its life waiting, and an SM holds too few such threads to
keep the memory busy. Blocks start in order. So one thread of every eighth block asks for the share of each array that
is a few megabytes further on. A prefetch changes no result, and stays inside its slice.
"""

from __future__ import annotations

import functools

from rutile.bundle.model import Kernel
from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.analysis.symbols import GLOBAL, Symbols
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

PTX_VERSION = 80
_LEAD_BYTES, _BLOCKS, _LINE_BYTES = 4 << 20, 8, 128
"""How far ahead all the arrays are fetched together, how many blocks one thread serves, and the unit of a share."""
_REGISTER = "llvm.nvvm.read.ptx.sreg."
_MOST_INSTRUCTIONS = 700
_WIDENING = (Op.ZEXT, Op.SEXT)
_SIZES = range(4, 33)
"""The elements that gain. Threads wait little for smaller ones, and larger ones keep the memory busy as it is."""


def find_streams(module: Module, kernel: Kernel) -> list[Parameter]:
    """Lists the slices that neighbouring threads read neighbouring elements of, if the kernel only waits for such."""
    function = module.get(intrinsics.KERNEL)
    flow, words = ControlFlow(function), dict(zip(kernel.slots(), function.parameters, strict=True))
    effects = {intrinsics.TABLE[name].effect for name in intrinsics.used(module) if name != "panic"}
    if flow.bodies or effects - {intrinsics.Effect.PURE} or module.definitions() != [function]:
        return []
    if sum(1 for _ in function.instructions()) > _MOST_INSTRUCTIONS:
        return []
    symbols = Symbols(module, flow, {word: slot for slot, word in words.items()}, kernel.launch.block)
    slices = {words[p.offset]: p for p in kernel.parameters if p.kind == "slice"}
    streams: dict[Value, Parameter] = {}
    for access in memory.accesses(module, function):
        for array in memory.roots(access.address) & slices.keys():
            if access.atomic or _is_gathered(access.address):
                return []
            for index, stride in () if access.writes else addresses.split(module, access.address).terms:
                step, _ = symbols.term(index.operand(0) if index.op in _WIDENING else index).polynomial.split(GLOBAL[0])
                if step.constant == 1 and stride == slices[array].layout.size in _SIZES:
                    streams[array] = slices[array]
    return sorted(streams.values(), key=lambda each: each.offset)


def _is_gathered(address: Value) -> bool:
    """Tells whether an address depends on a load. A prefetch could evict what such a kernel finds in the cache."""
    return any(each.op == Op.LOAD for each in reached([address], lambda each: each.operands if each.op else ()))


def add(module: Module, kernel: Kernel, streams: list[Parameter]) -> None:
    """Puts the prefetches at the kernel's start. The code must have been optimised already."""
    function = module.get(intrinsics.KERNEL)
    body, words = function.blocks[0], dict(zip(kernel.slots(), function.parameters, strict=True))
    entry, chosen = control.new_entry_block(function), Builder.in_new_block(function)
    read = [axis for axis in intrinsics.AXES if module.calls_of(f"{_REGISTER}tid.{axis}")]
    place = entry.binary(Op.AND, _registers(entry, "ctaid")[0], constant(32, _BLOCKS - 1))
    for axis in read:
        place = entry.binary(Op.OR, place, entry.call_named(f"{_REGISTER}tid.{axis}", place.type))
    entry.branch_if(entry.compare(Compare.EQ, place, constant(32, 0)), chosen.block, body)
    lengths = [(words[each.offset], words[each.offset + 8], each.layout.size) for each in streams]
    _prefetch(chosen, lengths)
    chosen.branch(body)


def _prefetch(builder: Builder, arrays: list[tuple[Value, Value, int]]) -> None:
    """Builds the prefetches of arrays, each with its length and its element's size. Floats serve for the shares."""
    real, word = types.floating("f32"), types.integer(32)
    multiply, add = (functools.partial(builder.binary, op) for op in (Op.FMUL, Op.FADD))

    def number(value: Value | int) -> Value:
        return builder.cast(Op.UITOFP, value if isinstance(value, Value) else constant(32, value), real)

    def over(dividend: Value, divisor: Value) -> Value:
        return builder.call_named("llvm.nvvm.div.approx.ftz.f", real, [dividend, divisor])

    (x, y, z), (across, down, deep) = _registers(builder, "ctaid"), _registers(builder, "nctaid")
    blocks = multiply(multiply(number(across), number(down)), number(deep))
    threads = functools.reduce(multiply, map(number, _registers(builder, "ntid")), blocks)
    first = add(multiply(add(multiply(number(z), number(down)), number(y)), number(across)), number(x))
    count = builder.call_named("llvm.umin.i32", word, [builder.binary(Op.SUB, across, x), constant(32, _BLOCKS)])
    lead = over(number(_LEAD_BYTES // sum(size for *_, size in arrays)), threads)
    fractions = [add(over(each, blocks), lead) for each in (first, add(first, number(count)))]
    for address, length, size in arrays:
        whole = builder.binary(Op.UDIV, builder.binary(Op.MUL, length, constant(64, size)), constant(64, _LINE_BYTES))
        lines = builder.resize(whole, 32)
        start, end = (builder.call_named("llvm.nvvm.f2ui.rz", word, [multiply(f, number(lines))]) for f in fractions)
        end = builder.call_named("llvm.umin.i32", word, [end, lines])
        # Unless there is about one element for each thread, the array has planes or the grid covers just a part.
        quarters = builder.call_named("llvm.nvvm.f2ui.rz", word, [over(multiply(number(length), number(4)), threads)])
        is_swept = builder.compare(Compare.ULT, builder.binary(Op.SUB, quarters, constant(32, 2)), constant(32, 3))
        is_wanted = builder.binary(Op.AND, is_swept, builder.compare(Compare.ULT, start, end))
        place = builder.gep(types.byte_array(_LINE_BYTES), address, [builder.resize(start, 64)])
        amount = builder.binary(Op.MUL, builder.binary(Op.SUB, end, start), constant(32, _LINE_BYTES))
        text = "@$2 cp.async.bulk.prefetch.L2.global [$0], $1;"
        builder.assembly(text, "l,r,b", types.void(), [place, amount, is_wanted], effects=True)


def _registers(builder: Builder, name: str) -> list[Value]:
    return [builder.call_named(f"{_REGISTER}{name}.{axis}", types.integer(32)) for axis in intrinsics.AXES]
