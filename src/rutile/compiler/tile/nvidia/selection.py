"""Chooses the instruction of each matrix product, and of each scatter."""

from __future__ import annotations

from rutile.compiler.llvm.values import Op, constant
from rutile.compiler.tile.ir import elements
from rutile.compiler.tile.ir.elements import Role
from rutile.compiler.tile.ir.layouts import VECTOR_BYTES
from rutile.compiler.tile.ir.operations import (
    Choose,
    Combine,
    Map,
    Mma,
    Operation,
    Phi,
    Reduce,
    Scatter,
    Splat,
    is_zero,
)
from rutile.compiler.tile.nvidia import mma_sync, wgmma
from rutile.compiler.tile.passes.plan import Plan

_MOST_HELD_TWICE = 128 * 128
"""The elements of the largest accumulator that the registers can hold twice."""


def select_products(plan: Plan) -> None:
    products, users = plan.program.all(Mma), plan.program.users()
    keeps_rows = any(_needs_whole_rows(product, users, set()) for product in products)
    for product in products:
        if plan.is_specialized and plan.target.has_wgmma and wgmma.suits(product.type, product.a.type):
            product.instruction = wgmma.select(product, plan.thread_bits)
        else:
            product.instruction = mma_sync.select(product, plan.target, plan.thread_bits, keeps_rows)


def select_scatters(plan: Plan) -> None:
    """Has stores and sums of floats write several elements at once. Other scatters update one at a time."""
    is_wide = plan.target.has_wide_atomics
    for scatter in plan.program.all(Scatter):
        kind = scatter.type
        if scatter.combine == Combine.REPLACE:
            scatter.instruction = f"scatter_{kind.element_bytes}", VECTOR_BYTES // kind.element_bytes
        elif scatter.combine == Combine.ADD and kind.element in ("f32", "f16", *(["bf16"] if is_wide else [])):
            scatter.instruction = f"sum_{kind.element}", (VECTOR_BYTES if is_wide else 4) // kind.element_bytes


def keep_fp8_factors(plan: Plan) -> None:
    """Drops the widening of FP8 factors, which `wgmma` can take as they are.

    It then keeps only some 14 bits of a running sum. So unless fast maths allows that, each product starts from zero
    and is added in full precision, which takes a second set of registers.
    """
    if not plan.target.has_wgmma:
        return
    program, replacements = plan.program, {}
    for product in program.all(Mma):
        narrow = [f.arguments[0] for f in product.factors if isinstance(f, Map) and f.function.role == Role.WIDENS]
        if len(narrow) != 2 or not wgmma.suits(product.type, narrow[0].type):
            continue
        if plan.fast_math or is_zero(product.accumulator):
            product.a, product.b = narrow
        elif product.type.size <= _MOST_HELD_TWICE:
            zeros = Splat(product.anchor, product.type, constant(64, 0))
            alone = product.copy(a=narrow[0], b=narrow[1], accumulator=zeros)
            add = elements.binary(program.module, Op.FADD, product.type.register)
            replacements[product] = Map(product.anchor, product.type, add, [product.accumulator, alone])
            program.insert_after(product, zeros, alone, replacements[product])
    program.replace_uses(replacements)
    program.remove_dead_code()


def _needs_whole_rows(tile: Operation, users: dict[Operation, list[Operation]], seen: set[Operation]) -> bool:
    """Tells whether a tile goes on to be reduced along its rows, or to be the first factor of a product."""
    seen.add(tile)
    for user in users[tile]:
        if (isinstance(user, Mma) and user.a is tile) or (isinstance(user, Reduce) and user.axis == user.type.rank - 1):
            return True
        if isinstance(user, Map | Phi | Choose) and user not in seen and _needs_whole_rows(user, users, seen):
            return True
    return False
