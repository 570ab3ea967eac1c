"""Uniformity analysis: finds which threads agree on a value, going only by what it is computed from."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from rutile.compiler.analysis.loops import Loop
from rutile.compiler.safety.algebra.terms import Node, NodeKind, Varies
from rutile.compiler.safety.symbolic.execution import Execution


def uniformity(
    execution: Execution, starts: Iterable[int], given: frozenset[int], unfinished: Collection[Loop] = ()
) -> Varies:
    """Gives the largest group whose threads agree on these nodes, if they compute them and agree on the counters in
    `given`.

    One of them may have left the `unfinished` loops early, on its way to a panic.
    """
    pending = [abs(start) for start in starts]
    seen, result = set(given), Varies.LAUNCH
    while pending and result < Varies.THREAD:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        node = execution.terms.nodes[each]
        match node.kind:
            case NodeKind.INPUT | NodeKind.UNKNOWN | NodeKind.PHASE:
                result = max(result, node.varies)
            case NodeKind.COUNTER if execution.counted[each].loop in unfinished:
                result = Varies.THREAD
            case NodeKind.COUNTER:
                # Threads leave a loop together if they agree, in each iteration, on whether to go on.
                iteration = execution.counted[each]
                back = execution.back(iteration)
                if back:
                    pending += map(abs, back.route - iteration.start.route)
                pending += node.loops
            case NodeKind.CARRIED:
                for source in (execution.recurrences.first, execution.recurrences.following):
                    pending += sorted(source(*node.detail).atoms)
                pending += node.loops
            case NodeKind.LOAD:
                result = max(result, execution.readers(node.detail[1]))
                pending += [*node.parts[0].atoms, *node.loops]
            case NodeKind.VOTE:
                result = max(result, Varies.WARP)
                pending += node.loops
            case _:
                pending += node.children()
    return result


def sources(execution: Execution, starts: Iterable[int]) -> list[Node]:
    """Lists all that some nodes follow from, also by way of a loop's variables and of the tests that end it."""
    terms, found, pending = execution.terms, dict[int, Node](), list(starts)
    while fresh := [each for each in terms.below(pending) if each not in found]:
        found |= {each: terms.nodes[each] for each in fresh}
        pending = []
        for each in fresh:
            if found[each].kind == NodeKind.COUNTER and (back := execution.back(execution.counted[each])):
                pending += sorted(back.route - execution.counted[each].start.route)
            elif found[each].kind == NodeKind.CARRIED:
                for source in (execution.recurrences.first, execution.recurrences.following):
                    pending += sorted(source(*found[each].detail).atoms)
    return list(found.values())
