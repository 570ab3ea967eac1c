"""Lets plain loads and stores through tiles of pointers move up to 16 bytes at a time.

Triton proves contiguity and alignment with its `AxisInfo`. Here each thread tests its own addresses as it runs, and
falls back to single elements. That also serves addresses that come from data, and LLVM removes what it can prove.
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm.values import Kind, Op
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.elements import Role
from rutile.compiler.tile.ir.linear import bits_of
from rutile.compiler.tile.ir.operations import PointerAccess
from rutile.compiler.tile.ir.program import Program
from rutile.compiler.tile.passes.plan import Plan


def coalesce_pointer_accesses(plan: Plan) -> None:
    accesses = [each for each in plan.program.all(PointerAccess) if each.function.role in (Role.LOADS, Role.STORES)]
    if not accesses or _may_point_outside_global_memory(plan.program):
        return
    for access in accesses:
        neighbours = layouts.run_length(access.assigned_layout, bits_of(access.type.size - 1))
        access.vector = min(neighbours, layouts.VECTOR_BYTES // access.type.element_bytes)


def _may_point_outside_global_memory(program: Program) -> bool:
    """Tells whether the address of scratch, of a thread's own variable or of a constant becomes an integer anywhere."""
    if intrinsics.calls(program.module, "tile_scratch"):
        return True
    casts = (instruction for instruction in program.module.instructions() if instruction.op == Op.PTRTOINT)
    roots = {root for cast in casts for root in memory.roots(cast.operand(0))}
    has_constants = any(each.section == memory.CONSTANT_SECTION for each in program.module.globals())
    return has_constants or any(root.op == Op.ALLOCA or root.kind == Kind.GLOBAL for root in roots)
