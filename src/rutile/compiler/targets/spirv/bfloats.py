"""Rounds the results of arithmetic to `bf16` in three instructions, and packs two of them in one more.

The general routine takes twice as many. A driver's own conversion cannot serve, since NVIDIA's truncates whatever
rounding is asked for.
"""

from __future__ import annotations

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.targets.spirv.numbers import Number

_ARITHMETIC = (Op.FADD, Op.FSUB, Op.FMUL)
_POWER_AND_PARITY = 0xFF80_0001
_STEP = (0x7FFF + 1 / 2 - 1 / 512) / (1 << 23)
"""Times a float's power of two, it is just under 0x7FFF.8 of its last place. Times the next float, it is just over."""


def round_results(module: Module, device: VulkanTarget) -> None:
    """Adds half of a `bf16`'s last place by a multiply-add, which leaves infinities and NaNs alone, and truncates.

    The step comes to 0x8000 if the `bf16` below is odd, and else to 0x7FFF, so ties go to even. It may flush a
    subnormal number, so this is only for those that the device has had the same chance to flush.
    """
    if "denormals32" in device.features or not device.features & {"fma", "fusing"}:
        return
    sums: dict[Value, Number] = {}
    for call in intrinsics.calls(module, "f32_to_bf16"):
        if (single := call.operand(0)).op in _ARITHMETIC or single.callee_name.startswith("llvm.fma."):
            builder, kind = Builder(call), single.type
            bits = Number(builder, single).to_bits()
            power = (bits.native("spirv.upper_halves", bits) & _POWER_AND_PARITY).cast(Op.BITCAST, kind)
            total = builder.call_named("llvm.fma.f32", kind, [power.value, power.like(_STEP).value, single])
            bits = Number(builder, total).to_bits()
            sums[rounded := (bits >> 16).resized(16).value] = bits
            call.erase(rounded)
    for word in [each for each in module.instructions() if each.op == Op.BITCAST] if sums else ():
        if len(halves := _halves_of(word)) == 2 and all(each in sums for each in halves):
            low, high = (Number(Builder(word), sums[each].value) for each in halves)
            word.erase(low.native("spirv.upper_halves", high).value)


def _halves_of(word: Value) -> list[Value]:
    """Gives the two elements of the vector that is cast to a word, if they have just been put there."""
    second = word.operand(0)
    if word.type.bits != 32 or second.op != Op.INSERTELEMENT or (first := second.operand(0)).op != Op.INSERTELEMENT:
        return []
    is_in_order = second.type.count == 2 and [each.operand(2).constant for each in (first, second)] == [0, 1]
    return [first.operand(1), second.operand(1)] if is_in_order else []
