"""Vulkan's cooperative matrices. `targets/spirv/matrices.py` writes them, and no other target has them.

An accumulator is passed as the elements that each lane holds, in the device's own order.
"""

from __future__ import annotations

from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, Special

FAMILIES = Families()

PRODUCT = r"matrix_(\d+)x(\d+)x(\d+)_(\w+)_(\w+)_(\d+)x(\d+)"
"""M, N and K; the types of the factors and of the accumulator; and how many fragments there are of A and of B.

It takes the bytes between the lines of A, whether those are its columns, and the same for B. The address of each
fragment of A and of B follows, in shared memory, and then the accumulator for each pair of them.
"""
TRANSFER = r"matrix_(load|store)_(\d+)x(\d+)_(\w+)"
"""Moves an accumulator from or to dense rows in shared memory, between two barriers of the subgroup."""


@FAMILIES.add(PRODUCT)
@FAMILIES.add(TRANSFER)
def _cooperative(*_: str) -> Intrinsic:
    return Intrinsic(Effect.COLLECTIVE, vulkan=Special())
