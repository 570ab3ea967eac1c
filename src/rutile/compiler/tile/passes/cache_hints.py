"""Lowers `Tensor::prefetch`, which only a GPU with a copy engine acts on."""

from __future__ import annotations

from rutile.bundle.targets import Target
from rutile.compiler import intrinsics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

_PIECE_BYTES = 16 << 10


def lower_prefetches(module: Module, target: Target | None) -> None:
    for call in intrinsics.calls(module, "tile_prefetch"):
        if target and target.has_tma:
            _prefetch_in_pieces(call)
        call.erase()


def _prefetch_in_pieces(call: Value) -> None:
    """Has the first thread loop over the pieces. ptxas would put a lone prefetch off until the block's loads arrive."""
    builder, (address, size), zero, piece = Builder(call), call.arguments, constant(32, 0), constant(32, _PIECE_BYTES)
    is_first = builder.compare(Compare.EQ, intrinsics.call(builder, "thread_x", zero.type), zero)
    offset, inside = control.loop_before(call, builder.select(is_first, size, zero), zero, piece)
    control.ask_to_unroll([inside.block], 1)
    builder = Builder(inside)
    start = builder.binary(Op.ADD, address, builder.resize(offset, 64))
    count = builder.call_named("llvm.umin.i32", size.type, [builder.binary(Op.SUB, size, offset), piece])
    intrinsics.call(builder, "bulk_prefetch", types.void(), [start, count])
