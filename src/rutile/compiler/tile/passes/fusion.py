"""Contracts `a * b + c` on tiles into one fused multiply-add, so that it rounds alike on every device."""

from __future__ import annotations

from collections.abc import Sequence

from rutile.compiler.frontend import floats
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.tile.ir import elements
from rutile.compiler.tile.ir.operations import Map
from rutile.compiler.tile.ir.program import Program


def fuse_multiply_adds(program: Program) -> None:
    users = program.users()
    for addition in program.all(Map):
        operation = addition.function.single_operation
        if operation not in (Op.FADD, Op.FSUB):
            continue
        for side in (1, 0):
            product, other = addition.arguments[side], addition.arguments[1 - side]
            is_product = isinstance(product, Map) and product.function.single_operation == Op.FMUL
            if is_product and users[product] == [addition] and other is not product:
                negated = None if operation == Op.FADD else (2, 0)[side]
                addition.function = _multiply_add(program.module, addition, negated)
                addition.arguments = [*product.inputs, other]
                break
    program.remove_dead_code()


def _multiply_add(module: Module, like: Map, negated: int | None) -> elements.ElementFunction:
    """Gives the function `a * b + c`, in which the operand at the position `negated` changes its sign."""

    def body(builder: Builder, values: Sequence[Value]) -> Value:
        operands = [builder.negate(value) if index == negated else value for index, value in enumerate(values)]
        return floats.optional(builder.call_named(f"llvm.fma.{like.type.element}", like.type.register, operands))

    return elements.define(module, "fma" if negated is None else f"fma{negated}", like.type.register, 3, body)
