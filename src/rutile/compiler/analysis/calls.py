"""The call graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value


def direct_calls(module: Module) -> dict[Value, list[Value]]:
    """For each defined function, the defined functions that it calls, once for each call."""
    graph: dict[Value, list[Value]] = {function: [] for function in module.definitions()}
    for callee in graph:
        for call in callee.calls:
            graph[call.function].append(callee)
    return graph


def is_indirect(instruction: Value) -> bool:
    return instruction.op == Op.CALL and instruction.callee.kind not in (Kind.FUNCTION, Kind.INLINE_ASM)


def recursive_functions(module: Module) -> list[Value]:
    """Those that may call themselves, counting a call through a pointer as one of any function of that type."""
    graph = direct_calls(module)
    pointed_to = [function for function in graph if len(function.users) > len(function.calls)]
    if pointed_to:
        for caller, callees in graph.items():
            counts = {len(call.arguments) for call in caller.instructions() if is_indirect(call)}
            callees += [function for function in pointed_to if len(function.parameters) in counts]
    return in_cycles(graph)


def in_cycles(graph: Mapping[Value, Iterable[Value]]) -> list[Value]:
    """By Tarjan's algorithm."""
    order: dict[Value, int] = {}
    stack: list[Value] = []
    cyclic: list[Value] = []
    finished = len(graph)

    def visit(node: Value) -> int:
        lowest = order[node] = len(order)
        depth = len(stack)
        stack.append(node)
        for following in graph[node]:
            lowest = min(lowest, order[following] if following in order else visit(following))
        if lowest == order[node]:
            component, stack[depth:] = stack[depth:], []
            order.update(dict.fromkeys(component, finished))
            cyclic.extend(component if len(component) > 1 or node in graph[node] else ())
        return lowest

    for node in graph:
        if node not in order:
            visit(node)
    return cyclic
