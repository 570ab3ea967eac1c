"""Decides whether a kernel's arrays tell all that it has in common with other launches.

If they do, it may run beside any launch whose arrays do not conflict with its own. What is not recognised counts
against it.
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value

_NOT_CONFINED = ("print", "poll", inline_ptx.PREFIX)
"""Prints have an order. A loop that waits for other blocks may need them all to run at once. PTX can do anything."""
_WITH_ANY_ADDRESS = ("llvm.assume", "llvm.lifetime", intrinsics.PREFIX + "panic")


def is_confined(kernel: Kernel, module: Module) -> bool:
    """Tells whether the code of one thread reaches only its arrays, constants, and memory of its own launch."""
    if kernel.launch.cooperative or any(map(_is_mutable_static, module.globals())):
        return False
    if any(each.kind == "pointer" or each.layout.scalar == "ptr" for each in kernel.parameters):
        return False
    # The descriptors of a SIMT kernel are data, and may describe any memory.
    refused = _NOT_CONFINED if kernel.launch.tiled else (*_NOT_CONFINED, "tensor_")
    if any(name.startswith(refused) and function.is_used for name, function in intrinsics.used(module).items()):
        return False
    if _are_all_traced(module):
        return True
    simpler = module.clone()  # An address may only have passed through a variable, as what a closure captures does.
    try:
        simpler.run("function(sroa,early-cse,sroa)")
        return _are_all_traced(simpler)
    finally:
        simpler.dispose()


def _are_all_traced(module: Module) -> bool:
    return all(map(_is_traced, dict.fromkeys(_addresses(module))))


def _is_mutable_static(variable: Value) -> bool:
    return not variable.is_read_only and variable.section not in (memory.SHARED_SECTION, memory.CONSTANT_SECTION)


def _addresses(module: Module) -> Iterator[Value]:
    """Yields each address that is accessed, or that is handed to a function which may access it."""
    for instruction in module.instructions():
        op = instruction.op
        if op in (Op.LOAD, Op.ATOMICRMW, Op.CMPXCHG, Op.STORE):
            yield instruction.operand(1 if op == Op.STORE else 0)
        elif op == Op.CALL and not instruction.callee_name.startswith(_WITH_ANY_ADDRESS):
            yield from (argument for argument in instruction.arguments if argument.type.is_pointer)


def _is_traced(address: Value) -> bool:
    return all(
        memory.is_traced(root) or root.kind == Kind.FUNCTION or intrinsics.name_of(root) == "map_shared"
        for root in memory.roots(address)
    )
