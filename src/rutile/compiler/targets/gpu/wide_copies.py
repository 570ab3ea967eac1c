"""Writes out short copies and fills as the widest accesses that their addresses allow.

LLVM's NVPTX back end takes up to 8 bytes at a time for the shortest, one byte for the rest, and no read-only loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler.analysis.addresses import Alignments
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant, undefined

_FUNCTIONS = ("llvm.memset.", "llvm.memcpy.", "llvm.memmove.")
_MOST_BYTES, _BATCH = 1024, 8
"""The longest copy that is written out, and how many of its loads are in flight together."""


def expand(module: Module) -> None:
    """Follows the optimiser, which removes most copies."""
    functions = (f for f in module.declarations() if f.name.startswith(_FUNCTIONS))
    calls = [call for function in functions for call in function.calls if not call.arguments[3].constant]
    alignments = Alignments(module)
    short = [call for call in calls if 0 < (call.arguments[2].constant or 0) <= _MOST_BYTES]
    for call, to, of in [(c, alignments.of_argument(c, 0), alignments.of_argument(c, 1)) for c in short]:
        if call.callee_name.startswith("llvm.memset."):
            _fill(call, to)
        else:
            _copy(call, to, of)
        call.erase()
    if short:
        module.run("function(sroa<preserve-cfg>)")  # A temporary that was only copied can now be registers.


def _pieces(call: Value, widest: int) -> Iterator[tuple[int, types.Type]]:
    """Yields the offset and the type of each access."""
    at, size = 0, call.arguments[2].constant or 0
    while at < size:
        width = min(widest, 1 << (size - at).bit_length() - 1)
        yield at, types.vector(types.integer(32), 4) if width == ALIGNMENT else types.integer(8 * width)
        at += width


def _fill(call: Value, alignment: int) -> None:
    builder, (target, byte, *_) = Builder(call), call.arguments
    word = builder.binary(Op.MUL, builder.resize(byte, 64), constant(64, 0x0101_0101_0101_0101))
    for at, kind in _pieces(call, alignment):
        value = builder.resize(word, kind.bits) if kind.bits else undefined(kind)
        for lane in range(kind.count):
            value = builder.insert(value, builder.resize(word, 32), lane)
        builder.store(value, builder.offset(target, at)).set_alignment(math.gcd(alignment, at))


def _copy(call: Value, to: int, of: int) -> None:
    """Copies in the accesses of the less aligned side. The back end joins those of the other."""
    builder, (target, source, *_) = Builder(call), call.arguments
    pieces = list(_pieces(call, min(to, of)))
    step = len(pieces) if call.callee_name.startswith("llvm.memmove.") else max(_BATCH, 4 * ALIGNMENT // min(to, of))
    for batch in (pieces[start : start + step] for start in range(0, len(pieces), step)):
        values = [builder.load(kind, builder.offset(source, at), math.gcd(of, at)) for at, kind in batch]
        for (at, _), value in zip(batch, values, strict=True):
            builder.store(value, builder.offset(target, at)).set_alignment(math.gcd(to, at))
