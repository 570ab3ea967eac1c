"""Makes bounds checks cheaper on a GPU."""

from __future__ import annotations

from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value


def sink_shared_stores(module: Module) -> None:
    """Moves stores to shared memory past the checks that follow them.

    In `A[t] = a[i]; B[t] = b[j];` the first store waits for its load, and the check of `j` keeps the second load from
    starting meanwhile. If the check fails the launch fails, so nothing can rely on the store having happened.
    """
    for function in module.definitions():
        flow = ControlFlow(function)
        for block in flow.order:
            onward = [successor for successor in flow.successors[block] if successor in flow.returning]
            if len(onward) != 1 or not flow.is_check(block) or flow.predecessors[onward[0]] != [block]:
                continue
            failing = [b for b in flow.successors[block] if b != onward[0]]
            if any(i.op == Op.LOAD or flow.successors[b] for b in failing for i in b.instructions()):
                continue  # The message may show what was stored.
            stores: list[Value] = []
            for instruction in block.instructions():
                if _is_plain(instruction, Op.STORE, shared=True):
                    stores.append(instruction)
                elif instruction.op in _TOUCH_MEMORY and not _is_plain(instruction, Op.LOAD, shared=False):
                    stores.clear()
            builder = Builder(onward[0].first_non_phi)
            for store in stores:
                builder.move_here(store)


_TOUCH_MEMORY = (Op.LOAD, Op.STORE, Op.CALL, Op.ATOMICRMW, Op.CMPXCHG, Op.FENCE)


def _is_plain(instruction: Value, op: Op, shared: bool) -> bool:
    if instruction.op != op or memory.synchronises(instruction):
        return False
    roots = memory.roots(instruction.operands[-1])
    return all(memory.is_traced(root) and memory.is_shared(root) == shared for root in roots)
