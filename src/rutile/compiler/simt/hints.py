"""`#[unroll]` and `unchecked_indexing`. Both come before any pass, while each loop is as it was written."""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.analysis.flow import Flow
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.llvm.api import array, llvm
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Op, constant

_FULL = 0xFFFF_FFFF
_MAX_FACTOR = 1024


def mark_loops(module: Module) -> None:
    """The macros put a call of `unroll` at the start of a loop's body."""
    for call in intrinsics.calls(module, "unroll"):
        factor, flow = call.arguments[0].constant or 0, Flow(call.function)
        if factor != _FULL and not 1 <= factor <= _MAX_FACTOR:
            raise Refusal(f"`#[unroll]` takes a factor from 1 to {_MAX_FACTOR}, not {factor}", source.location(call))
        around = [b for b in flow.order if flow.latches(b) and call.block in flow.reaching(flow.latches(b), stop=b)]
        # A loop that never repeats is no loop, and its mark must not pass to the one around it.
        if around and flow.dominates(call.block, flow.latches(around[-1])[0]):
            _mark(flow.latches(around[-1]), factor)
        call.erase()


def _mark(latches: list[Block], factor: int) -> None:
    def node(*operands: int) -> int:
        return int(llvm.MDNodeInContext2(llvm.context, array(operands), len(operands)))

    key = b"llvm.loop.unroll." + {_FULL: b"full", 1: b"disable"}.get(factor, b"count")
    count = [] if factor in (_FULL, 1) else [llvm.ValueAsMetadata(constant(32, factor))]
    itself = llvm.TemporaryMDNode(llvm.context, None, 0)
    loop = node(itself, node(llvm.MDStringInContext2(llvm.context, key, len(key)), *count))
    llvm.MetadataReplaceAllUsesWith(itself, loop)
    kind = llvm.GetMDKindIDInContext(llvm.context, b"llvm.loop", 9)
    for latch in latches:
        llvm.SetMetadata(latch.terminator, kind, llvm.MetadataAsValue(llvm.context, loop))


def drop_index_checks(module: Module) -> None:
    """Without its call, the way to a panic is unreachable."""
    for function in module.functions():
        if function.path == "core::panicking::panic_bounds_check":
            for call in (call for call in function.calls if call.op == Op.CALL):
                call.erase()
