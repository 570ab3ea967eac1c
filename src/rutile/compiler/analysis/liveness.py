"""Estimates how many registers a function needs, by the usual backward analysis of which values are live."""

from __future__ import annotations

import functools

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Block, Kind, Op, Value


def most_live_words(module: Module, function: Value) -> int:
    """Counts the words of 32 bits that are live at once at the worst place. Parameters and tests take none."""
    flow = ControlFlow(function)

    @functools.cache
    def words(value: Value) -> int:
        if value.kind != Kind.INSTRUCTION or value.type.bits == 1 or value.type.kind == TypeKind.VOID:
            return 0
        return -(-module.stored_size(value.type) // 4)

    leaving: dict[Block, set[Value]] = {block: set() for block in flow.order}
    steps: dict[Block, list[tuple[Value, list[Value]]]] = {block: [] for block in flow.order}
    for block in flow.order:
        for each in reversed(list(block.instructions())):
            steps[block].append((each, [] if each.op == Op.PHI else list(filter(words, each.operands))))
            for value, source in each.incoming if each.op == Op.PHI else ():
                leaving.get(source, set()).update(filter(words, [value]))
    most, pending = 0, list(flow.order)
    while pending:
        live = set(leaving[block := pending.pop()])
        for each, operands in steps[block]:
            most = max(most, sum(map(words, live)))
            live.discard(each)
            live.update(operands)
        for source in flow.predecessors[block]:
            if not live <= leaving[source] and source not in pending:
                pending.append(source)
            leaving[source] |= live
    return most
