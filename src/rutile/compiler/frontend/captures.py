"""Forwards locals that a call only borrows.

A closure that is not inlined keeps the address of `i`, so LLVM loads `i` again after the call, and the analyses would
not know it for the thread's index. This is store-to-load forwarding, with an escape analysis of the whole module.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.constants import split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value

_HARMLESS = ("llvm.mem", "llvm.lifetime", "llvm.assume", intrinsics.PREFIX + "panic", intrinsics.PREFIX + "print")


def forward(module: Module) -> bool:
    """Replaces the kernel's loads of integers that are written only once. Says if there were any."""
    kernel = module.get(intrinsics.KERNEL)
    if len(module.definitions()) == 1 or _has_unseen_writes(module, kernel):
        return False
    flow, accesses = ControlFlow(kernel), list(memory.accesses(module, kernel))
    writes: dict[Value, list[memory.Access]] = {}
    for access in accesses:
        if access.writes:
            for root in memory.roots(access.address):
                writes.setdefault(root, []).append(access)
    found = []
    for access in accesses:
        load, (local, offset) = access.instruction, split_address(module, access.address)
        if load.op != Op.LOAD or local.op != Op.ALLOCA or not load.type.bits or memory.synchronises(load):
            continue
        match list(_overlapping(module, writes.get(local, []), local, offset, access.size or 0)):
            case [store] if store.op == Op.STORE and store.operand(0).type == load.type:
                if split_address(module, store.operand(1)) == (local, offset) and flow.precedes(store, load):
                    found.append((load, store))
    for load, store in found:
        load.erase(store.operand(0))
    return bool(found)


def _has_unseen_writes(module: Module, kernel: Value) -> bool:
    """Tells whether a write that does not name one of the kernel's locals may still reach it."""
    for function in module.definitions():
        for access in memory.accesses(module, function):
            if not access.writes:
                continue
            for root in memory.roots(access.address):
                if not memory.is_traced(root) or (root.kind == Kind.ARGUMENT and function != kernel):
                    return True
    return any(
        not function.name.startswith(_HARMLESS) and any(a.type.is_pointer for c in function.calls for a in c.arguments)
        for function in module.declarations()
    )


def _overlapping(module: Module, writes: list[memory.Access], local: Value, start: int, size: int) -> Iterator[Value]:
    for write in writes:
        base, offset = split_address(module, write.address)
        if base != local or write.size is None or (offset < start + size and start < offset + write.size):
            yield write.instruction
