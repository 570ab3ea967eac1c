"""Lets the back end join neighbouring accesses, where LLVM has lost their alignment or moved them apart."""

from __future__ import annotations

import collections
import math

from rutile.bundle.model import Kernel
from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.addresses import Alignments
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant

_WORD = 4


def raise_alignments(module: Module) -> None:
    alignments = Alignments(module)
    for each in module.instructions():
        if each.op in (Op.LOAD, Op.STORE) and each.alignment < ALIGNMENT:
            each.set_alignment(max(each.alignment, alignments.of(each.operands[-1])))


def join_fields(module: Module, kernel: Kernel) -> None:
    """Loads the fields of a read-only element together with the first, though a branch or a gap lies between them.

    LLVM moves the load of each field down to its use. On a GPU one wide load costs no more than a narrow one.
    """
    function = module.get(intrinsics.KERNEL)
    words = dict(zip(kernel.slots(), function.parameters, strict=True))
    sizes = {words[p.offset]: p.layout.size for p in kernel.parameters if p.kind == "slice" and not p.writes}
    flow, alignments = ControlFlow(function), Alignments(module)
    groups = collections.defaultdict[tuple[Value, addresses.Terms, int, int], list[tuple[Value, int]]](list)
    for load in (each for block in flow.order for each in block.instructions() if each.op == Op.LOAD):
        base, terms, offset = addresses.split(module, load.operand(0))
        roots = memory.roots(base)
        if len(roots) != 1 or not roots <= sizes.keys() or memory.synchronises(load) or not _is_number(load.type):
            continue
        # A piece of this width lies inside one element, so it is in bounds if any part of it is.
        width = math.gcd(sizes[roots.pop()], alignments.of(base), *(stride for _, stride in terms))
        size = module.stored_size(load.type)
        width = min(width, _WORD) if size < _WORD else width  # A short field joins only those of its word.
        if size < width and offset % size == 0:
            groups[base, terms, offset // width, width].append((load, offset % width))
    replaced: list[tuple[Value, Value]] = []
    for (*_, width), loads in groups.items():
        while loads:
            top = loads[0][0].block
            below = [each for each in loads if flow.dominates(top, each[0].block)]
            loads = [each for each in loads if each not in below]
            if len({offset for _, offset in below}) > 1:
                replaced += _joined(module, below, width)
    for load, value in replaced:
        load.erase(value)


def _is_number(kind: types.Type) -> bool:
    return kind.bits in (8, 16, 32, 64) or kind.kind in (types.TypeKind.FLOAT, types.TypeKind.DOUBLE)


def _joined(module: Module, loads: list[tuple[Value, int]], width: int) -> list[tuple[Value, Value]]:
    """Builds one load in front of the first of these, and gives the part of it that stands for each."""
    first, own = loads[0]
    while len({offset // (width // 2) for _, offset in loads}) == 1:
        width //= 2
    builder, start = Builder(first), own - own % width
    kind = types.vector(types.integer(32), width // _WORD) if width > _WORD else types.integer(8 * width)
    piece = builder.load(kind, builder.offset(first.operand(0), start - own), width)
    parts = []
    for load, offset in loads:
        size = module.stored_size(load.type)
        if size >= _WORD:
            view = builder.cast(Op.BITCAST, piece, types.vector(load.type, width // size))
            parts.append((load, builder.extract(view, (offset - start) // size)))
            continue
        shifted = builder.binary(Op.LSHR, builder.resize(piece, 32), constant(32, 8 * (offset - start)))
        parts.append((load, builder.resize(shifted, 8 * size)))
    return parts
