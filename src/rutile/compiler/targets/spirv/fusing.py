"""Supplies multiply-adds on a device whose own instruction rounds twice, as Mesa's does on AMD's GPUs before RDNA 2.

The routine that rounds once works on integers, and is far too long to stand in every step of a product.
"""

from __future__ import annotations

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.frontend import floats
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Op
from rutile.compiler.targets.spirv.numbers import Number


def is_lacking(device: VulkanTarget) -> bool:
    """The portable target takes it that a device fuses, as nearly all do."""
    return bool(device.subgroup_size) and not device.features & {"fma", "fusing"}


def lower(module: Module, device: VulkanTarget) -> None:
    """Replaces the multiply-adds that need no routine. One that Rust did not ask for is rounded twice, as in Rust."""
    for function in module.declarations() if is_lacking(device) else ():
        for call in function.calls if function.name.startswith("llvm.fma.") else ():
            builder = Builder(call)
            a, b, c = (Number(builder, each) for each in call.arguments)
            if floats.may_round_twice(call):
                call.erase(a.apply(Op.FMUL, b).apply(Op.FADD, c).value)
            elif call.type.kind == TypeKind.FLOAT and "float64" in device.features:
                call.erase(_through_doubles(a, b, c).value)


def _through_doubles(*operands: Number) -> Number:
    """The product is exact in `f64`. The sum is rounded to odd there, so that its next rounding is right."""
    double = types.floating("f64")
    a, b, c = (each.cast(Op.FPEXT, double) for each in operands)
    product = a.apply(Op.FMUL, b)
    total = product.apply(Op.FADD, c)
    of_c = total.apply(Op.FSUB, product)  # Knuth's two-sum.
    error = product.apply(Op.FSUB, total.apply(Op.FSUB, of_c)).apply(Op.FADD, c.apply(Op.FSUB, of_c))
    bits = total.to_bits()
    odd = (bits - ((bits ^ error.to_bits()) >> 63) | 1).cast(Op.BITCAST, double)
    return total.unless(error.test("one", 0.0), odd).cast(Op.FPTRUNC, operands[0].value.type)
