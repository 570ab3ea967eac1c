"""Finds the condition that a load stood under, before LLVM hoisted it.

LLVM turns `if t == 0 { S[0] } else { x }` into a load by every thread and a `select`, since the load cannot fault. The
checker must not count it for the threads that throw the value away.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant

Way = tuple[tuple[Value, bool], ...]
"""What must hold for a value to get through some `select`s."""

_MAX_WAYS = 16
_ENDS = (Op.LOAD, Op.STORE, Op.ATOMICRMW, Op.CMPXCHG, Op.PHI, Op.BR, Op.SWITCH, Op.RET)
_ORDERS = (Op.STORE, Op.ATOMICRMW, Op.CMPXCHG, Op.FENCE)


class Guard(NamedTuple):
    place: Value
    """An instruction at which all the conditions are known, with nothing since the load that orders memory."""
    ways: list[Way]

    def build(self, builder: Builder) -> Value:
        def holds(way: Way) -> Value:
            tests = (builder.binary(Op.XOR, builder.freeze(test), constant(1, not wanted)) for test, wanted in way)
            return functools.reduce(functools.partial(builder.binary, Op.AND), tests)

        return functools.reduce(functools.partial(builder.binary, Op.OR), map(holds, self.ways))


def guard(module: Module, load: Value) -> Guard | None:
    """None if the value is always wanted."""
    if load.op != Op.LOAD or load.is_atomic or load.is_volatile:
        return None
    variable = split_address(module, load.operand(0))[0]
    if variable.kind != Kind.GLOBAL or variable.is_read_only:  # LLVM does not know the size of anything else.
        return None
    stretch, last = [load], load.block.terminator
    while stretch[-1] != last and not _may_order(stretch[-1].following):
        stretch.append(stretch[-1].following)
    inside, ways, place = set(stretch), {load: [Way()]}, None
    wanted: list[Way] = []
    for value in stretch:
        for position, operand in enumerate(value.operands):
            chosen = ((value.operand(0), position == 1),) if value.op == Op.SELECT and position else ()
            ways.setdefault(value, []).extend(way + chosen for way in ways.get(operand, ()))
            place = value if chosen and ways.get(operand) else place
        if len(found := list(dict.fromkeys(ways.get(value, ())))) > _MAX_WAYS:
            return None
        ways[value] = found
        if value != load and value.op in _ENDS:
            wanted += ways.pop(value)
        elif not inside.issuperset(value.users) or any(user.op == Op.PHI for user in value.users):
            wanted += found
    return Guard(place, wanted) if place and wanted and all(wanted) else None


def _may_order(instruction: Value) -> bool:
    if instruction.op == Op.CALL:
        return instruction.callee.kind != Kind.FUNCTION or not instruction.callee.has_attribute("speculatable")
    return instruction.op in _ORDERS or (instruction.op == Op.LOAD and instruction.is_atomic)
