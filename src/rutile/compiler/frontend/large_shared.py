"""Moves shared arrays into dynamic shared memory, when they exceed what a GPU allows a kernel to declare."""

from __future__ import annotations

from dataclasses import replace

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Condition, LaunchRules
from rutile.bundle.signature import align_up
from rutile.bundle.targets import GPUS, max_shared_bytes
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import replace_with_computed
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value, constant

MAX_STATIC_BYTES = 48 << 10


def check_size(module: Module, can_move: bool) -> None:
    """Refuses shared memory that no GPU has room for, or that would have to be moved and cannot be."""
    total = _static_bytes(module)
    if total > MAX_STATIC_BYTES and not can_move:
        raise Diagnostic(f"the kernel's shared statics take {total} bytes, and the limit is {MAX_STATIC_BYTES}")
    if total > (most := max(map(max_shared_bytes, GPUS))):
        raise Diagnostic(f"the kernel's shared memory takes {total} bytes, and no GPU gives a block more than {most}")
    if total > MAX_STATIC_BYTES and (calls := intrinsics.calls(module, "dynamic_shared", "dynamic_shared_size")):
        message = (
            f"the kernel's shared arrays take {total} bytes, and beside dynamic shared memory the limit is "
            f"{MAX_STATIC_BYTES}"
        )
        raise Diagnostic(message, source.location(calls[0]))


def move_to_dynamic(module: Module, rules: LaunchRules) -> LaunchRules:
    """Moves the largest arrays until the others fit, and gives rules by which every launch has room for them."""
    variables = [variable for variable in module.globals() if memory.is_shared(variable)]
    end = 0
    while _static_bytes(module) > MAX_STATIC_BYTES:
        variables.remove(largest := max(variables, key=lambda each: module.size_of(each.value_type)))
        start = align_up(end, largest.alignment)
        end = start + module.size_of(largest.value_type)
        _move(largest, start)
    if not end:
        return rules
    intrinsics.declare_effects(module)
    message = f"needs {end} bytes of dynamic shared memory for its shared arrays; ask for none, and it gets them"
    conditions = [each for each in rules.conditions if not _reads_shared(each.test)]
    return replace(
        rules,
        shared_bytes=end,
        own_shared_bytes=end,
        conditions=(*conditions, Condition(expr.at_most(end, expr.shared_bytes()), message)),
    )


def _move(variable: Value, start: int) -> None:
    def address(builder: Builder) -> Value:
        name, alignment = intrinsics.PREFIX + "dynamic_shared", constant(64, variable.alignment)
        return builder.offset(builder.call_named(name, types.pointer(), [alignment]), start)

    replace_with_computed(variable, address)
    llvm.DeleteGlobal(variable)


def _reads_shared(test: object) -> bool:
    return isinstance(test, list) and (test == expr.shared_bytes() or any(map(_reads_shared, test)))


def _static_bytes(module: Module) -> int:
    return sum(module.size_of(each.value_type) for each in module.globals() if memory.is_shared(each))
