"""Keeps the work of a panic out of the code that does not panic."""

from __future__ import annotations

from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op
from rutile.compiler.targets import reports
from rutile.compiler.targets.gpu import reconvergence

_SYNC_ACTIVE_LANES = "{ .reg .b32 lanes; activemask.b32 lanes; bar.warp.sync lanes; }"


def extend_own_operands(module: Module) -> None:
    """Has each panic extend its own copy of a 32-bit index. A shared copy would be made before every check."""
    for call in module.calls_of(reports.ROUTINE + "panic"):
        for position, value in enumerate(call.arguments):
            if value.op == Op.ZEXT and (value.operand(0).type.bits, value.type.bits) == (32, 64):
                wide = Builder(call).assembly("cvt.u64.u32 $0, $1;", "=l,r", value.type, [value.operand(0)], True)
                call.set_operand(position, wide)


def reconverge_after_loops(module: Module) -> None:
    """Puts a barrier of the active lanes after each loop with checks."""
    for function in module.definitions():
        for join in reconvergence.joins_after_loops(function):
            Builder(join.first_non_phi).assembly(_SYNC_ACTIVE_LANES, "", types.void(), [], effects=True)


def pin_link_loads(module: Module) -> None:
    """Has panics load the mailbox's address through a generic one. ptxas would load a constant before each check."""
    for function in module.definitions():
        flow = ControlFlow(function)
        for each in [each for block in flow.order if block not in flow.returning for each in block.instructions()]:
            if each.op == Op.LOAD and module.size_of(each.type) == 8:
                if [root.name for root in memory.roots(each.operand(0))] == ["rutile_link"]:
                    builder = Builder(each)
                    address = builder.cast(Op.ADDRSPACECAST, each.operand(0), types.pointer())
                    each.erase(builder.assembly("ld.volatile.u64 $0, [$1];", "=l,l", each.type, [address], True))
