"""Makes long copies and fills, and all comparisons of memory, use the widest accesses that their addresses allow.

LLVM's NVPTX back end would take them a byte at a time. Short copies and fills are left for the optimiser, which removes
most, and `targets/gpu/wide_copies.py` writes out the rest.
"""

from __future__ import annotations

import functools
import math

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.analysis.addresses import Alignments
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

_ROUTINES = {"llvm.memcpy": "copy", "llvm.memmove": "copy_overlapping", "llvm.memset": "fill"}
_COMPARISONS = ("memcmp", "bcmp")
_MOST_ACCESSES = 64
"""The longest that a copy or a comparison is written out for, in place of a loop."""


def widen_copies(module: Module) -> None:
    if not _calls(module):
        return
    _align_variables(module)
    module.run("function(memcpyopt)")  # It removes the temporaries that rustc copies a value through.
    alignments = Alignments(module)
    plans = [(call, [alignments.of_argument(call, at) for at in range(3)]) for call in _calls(module)]
    for call, (first, second, length) in plans:
        name, size = ".".join(call.callee_name.split(".")[:2]), call.arguments[2].constant
        alignment = first if name == "llvm.memset" else min(first, second)
        is_short = size is not None and size <= _MOST_ACCESSES * alignment
        if name in _COMPARISONS and is_short and all(map(_tests_for_zero, call.users)):
            call.erase(_difference(call, first, second, min(alignment, length, 4)))
        elif name in _COMPARISONS:
            call.erase(_call_routine(call, "compare", alignment, length))
        elif not is_short and not call.arguments[3].constant:  # That says whether it is volatile.
            call.erase(_call_routine(call, _ROUTINES[name], alignment, length))


def _calls(module: Module) -> list[Value]:
    found = (each for each in module.declarations() if each.name.startswith((*_ROUTINES, *_COMPARISONS)))
    return [call for function in found for call in function.calls]


def _align_variables(module: Module) -> None:
    """Aligns the local variables and the constants that are large enough for the widest access."""
    for slot in module.instructions():
        if slot.op == Op.ALLOCA and module.size_of(slot.allocated_type) >= ALIGNMENT:
            slot.set_alignment(max(slot.alignment, ALIGNMENT))
    for variable in module.globals():
        if variable.is_read_only and not variable.is_declaration and module.size_of(variable.value_type) >= ALIGNMENT:
            variable.set_alignment(max(variable.alignment, ALIGNMENT))


def _tests_for_zero(user: Value) -> bool:
    return user.op == Op.ICMP and user.predicate in (Compare.EQ, Compare.NE) and user.operand(1).constant == 0


def _difference(call: Value, first: int, second: int, unit: int) -> Value:
    """Builds a number that is zero if two short arrays are equal. The back end joins its loads as far as they allow."""
    builder, word = Builder(call), types.integer(8 * unit)
    *places, size = call.arguments
    bits = constant(8 * unit, 0)
    for at in range(0, size.constant or 0, unit):
        sides = zip(places, (first, second), strict=True)
        words = [builder.load(word, builder.offset(place, at), math.gcd(known, at)) for place, known in sides]
        bits = builder.binary(Op.OR, bits, builder.binary(Op.XOR, *words))
    return builder.resize(bits, call.type.bits)


def _call_routine(call: Value, name: str, alignment: int, multiple: int) -> Value:
    """Calls a loop that takes 16 bytes at a time if the addresses turn out to allow that, and the rest in units."""
    builder, arguments = Builder(call), call.arguments[:3]
    is_wide = constant(1, 1)
    if alignment < ALIGNMENT:
        numbers = (builder.cast(Op.PTRTOINT, each, types.integer(64)) for each in arguments if each.type.is_pointer)
        joined = functools.reduce(functools.partial(builder.binary, Op.OR), numbers)
        is_wide = builder.compare(Compare.EQ, builder.resize(joined, 4), constant(4, 0))
    return builder.call_named(
        f"{intrinsics.PREFIX}routine.{name}", call.type, [*arguments, is_wide, constant(64, min(alignment, multiple))]
    )
