"""Leaves out most of the first fill of a local array that is used as a stack.

Rust makes `let mut stack = [0; 64]` write every element, and local memory that is written soon goes to DRAM. Yet a
stack reads only what it has pushed. A forward data-flow analysis shows that. For each variable `v` it finds the
greatest `c` such that the elements below `v + c` were written since the fill, or are among the few that stay filled.
"""

from __future__ import annotations

from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Op, Value, constant

_KEPT_BYTES = 16
_MOST_STEP = 64
"""The limit for `c`, which ends the analysis, and for a variable's step, so that one of 64 bits never wraps."""

_Margins = dict[Value | None, int]
"""The `c` of each variable. None stands for one that is zero."""


class _Place(NamedTuple):
    """Some bytes of the element at `variable + step`."""

    variable: Value | None
    step: int
    field: range


def trim_fills(module: Module) -> None:
    function = module.get(intrinsics.KERNEL)
    arrays = [each for each in function.blocks[0].instructions() if each.op == Op.ALLOCA and not memory.escapes(each)]
    for array in arrays:
        own = [each for each in memory.accesses(module, function) if array in memory.roots(each.address)]
        calls = [each for each in own if each.instruction.op not in (Op.LOAD, Op.STORE)]
        if not (found := _places(module, array, [each for each in own if each not in calls])):
            continue
        places, stride = found
        kept = max(_KEPT_BYTES // stride, 1)
        if not all(_fills_from_start(each, array, kept * stride) for each in calls):
            continue
        stores = [each for each, at in places.items() if each.op == Op.STORE and not at.variable and at.step >= kept]
        fill, flow = {*stores, *(each.instruction for each in calls)}, ControlFlow(function)
        fields = {place.field for each, place in places.items() if each.op == Op.LOAD}
        if fill and all(_reads_own(flow, fill, kept, places, field) for field in fields):
            for store in stores:
                store.erase()
            for call, *_ in calls:
                call.set_operand(2, constant(call.operand(2).type.bits, kept * stride))


def _fills_from_start(call: memory.Access, array: Value, least: int) -> bool:
    return "llvm.memset" in call.instruction.callee_name and call.address == array and (call.size or 0) >= least


def _places(module: Module, array: Value, accesses: list[memory.Access]) -> tuple[dict[Value, _Place], int] | None:
    """Gives what each load and store reaches, and the size of an element, if each has at most one index."""
    parts = [addresses.split(module, each.address) for each in accesses]
    strides = {stride for each in parts for _, stride in each.terms}
    if len(strides) != 1 or (stride := strides.pop()) <= 0:
        return None
    places = {}
    for access, (base, terms, offset) in zip(accesses, parts, strict=True):
        variable, (step, start) = terms[0][0] if terms else None, divmod(offset, stride)
        if base != array or terms[1:] or (variable and variable.type.bits != 64) or not access.size:
            return None
        if start + access.size > stride:
            return None
        places[access.instruction] = _Place(variable, step, range(start, start + access.size))
    return places, stride


def _reads_own(flow: ControlFlow, fill: set[Value], kept: int, places: dict[Value, _Place], field: range) -> bool:
    """Tells whether every load of one field finds that written, if `fill` writes only `kept` elements."""
    leaving: dict[Block, _Margins] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for block in flow.order:
            ways = [_on_edge(leaving[each], each, block) for each in flow.predecessors[block] if each in leaving]
            margins: _Margins = _common(ways) if ways else {None: 0}
            for each in block.instructions():
                if each in fill:
                    margins = {None: kept if each.op == Op.CALL else min(margins[None], kept)}
                elif place := places.get(each):
                    margin = margins.get(place.variable)
                    if each.op == Op.LOAD and place.field == field and (margin is None or place.step >= margin):
                        return False
                    covers = place.field.start <= field.start and field.stop <= place.field.stop
                    if each.op == Op.STORE and covers and margin == place.step:
                        margins[place.variable] += 1
                elif each.op != Op.PHI and each.type.bits == 64:
                    _define(margins, each, _margin_of_result(margins, each))
            if block in leaving:  # Margins only fall, so the analysis ends.
                margins = _common([margins, leaving[block]])
            has_changed |= leaving.get(block) != margins
            leaving[block] = margins
    return True


def _common(ways: list[_Margins]) -> _Margins:
    return {key: min(way[key] for way in ways) for key in ways[0] if all(key in way for way in ways)}


def _define(margins: _Margins, variable: Value, margin: int | None) -> None:
    if margin is None or abs(margin) > _MOST_STEP:
        margins.pop(variable, None)
    else:
        margins[variable] = margin


def _on_edge(margins: _Margins, source: Block, target: Block) -> _Margins:
    """Gives the margins after the phis of a block that is entered from another."""
    after = dict(margins)
    for phi in target.instructions():
        if phi.op == Op.PHI and phi.type.bits == 64:
            _define(after, phi, _margin(margins, next(value for value, block in phi.incoming if block == source)))
    return after


def _margin(margins: _Margins, value: Value) -> int | None:
    """Gives a value's margin. That of a sum with a constant is its variable's, which stores may since have raised."""
    variable, step = addresses.offset_from(value)
    key, step = (variable, step) if variable.constant is None else (None, step + (variable.signed_constant or 0))
    return margins[key] - step if key in margins and abs(step) <= _MOST_STEP else None


def _margin_of_result(margins: _Margins, instruction: Value) -> int | None:
    if instruction.op != Op.SELECT:
        return None
    first, second = (_margin(margins, each) for each in instruction.operands[1:])
    return None if first is None or second is None else min(first, second)
