"""Has a shuffle from a lane that the block lacks give the caller's own value on a GPU, as it does on the CPU device.

`shfl.sync` does that for the lanes past the last one that it is told of. Otherwise the value would be undefined.
"""

from __future__ import annotations

import math

from rutile.bundle.rules import WARP, WHOLE_WARPS, LaunchRules
from rutile.compiler import intrinsics
from rutile.compiler.intrinsics import AXES, PREFIX
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant


def limit_shuffles(module: Module, rules: LaunchRules) -> None:
    """Tells each shuffle the last lane of its warp, unless all warps of every launch are whole."""
    if WHOLE_WARPS in rules.conditions or (rules.block and math.prod(rules.block) % WARP == 0):
        return
    last_lanes: dict[Value, Value] = {}
    for call in intrinsics.calls(module, "shuffle_idx", "shuffle_bfly", "shuffle_down"):
        if call.function not in last_lanes:
            last_lanes[call.function] = _last_lane(Builder.at_entry(call.function))
        arguments = [*call.arguments, last_lanes[call.function]]
        call.erase(Builder(call).call_named(f"{call.callee_name}_within", call.type, arguments))


def _last_lane(builder: Builder) -> Value:
    rank, size = constant(32, 0), constant(32, 1)
    for axis in AXES:
        place, extent = (
            builder.call_named(f"{PREFIX}{name}_{axis}", types.integer(32)) for name in ("thread", "block_dim")
        )
        rank = builder.binary(Op.ADD, rank, builder.binary(Op.MUL, size, place))
        size = builder.binary(Op.MUL, size, extent)
    last_rank, highest = builder.binary(Op.SUB, size, constant(32, 1)), constant(32, WARP - 1)
    is_in_last_warp = builder.compare(Compare.UGE, builder.binary(Op.OR, rank, highest), last_rank)
    return builder.select(is_in_last_warp, builder.binary(Op.AND, last_rank, highest), highest)
