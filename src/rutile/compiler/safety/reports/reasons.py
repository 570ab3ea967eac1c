"""Names what a failed proof could not follow."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.safety.algebra.terms import BITWISE, Node, NodeKind
from rutile.compiler.safety.symbolic.evaluation import Read
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.symbolic.uniformity import sources


def _instruction(node: Node) -> Value | None:
    """Gives the instruction that a node stands in for, if it is one that the proof has no rule for."""
    if node.kind in (NodeKind.LOAD, NodeKind.VOTE, NodeKind.UNKNOWN, NodeKind.CARRIED) and node.detail:
        return Value(node.detail[1])
    return node.detail if node.kind == NodeKind.FUNCTION and isinstance(node.detail, Value) else None


def _is_data(node: Node) -> bool:
    if node.kind == NodeKind.UNKNOWN and (instruction := _instruction(node)):
        return instruction.op in (Op.LOAD, Op.CALL, Op.ATOMICRMW, Op.CMPXCHG)
    return node.kind in (NodeKind.LOAD, NodeKind.VOTE) or isinstance(node.detail, Read)


def data(execution: Execution, starts: list[int]) -> list[Node]:
    """Lists what some nodes take from memory or from other threads. When a loop ends does not count."""
    terms = execution.terms
    nodes = [terms.nodes[each] for each in terms.below(starts)]
    carried = (execution.recurrences.first(*node.detail) for node in nodes if node.kind == NodeKind.CARRIED)
    nodes += [terms.nodes[each] for first in carried for each in terms.below(sorted(first.atoms))]
    return list(filter(_is_data, nodes))


def is_shuffled(execution: Execution, starts: list[int]) -> bool:
    """Tells whether some nodes follow from what another lane has passed."""
    instructions = filter(None, map(_instruction, sources(execution, starts)))
    return any(intrinsics.name_of(each).startswith("shuffle_") for each in instructions)


def not_followed(execution: Execution, indices: list[int], guards: list[int]) -> Iterator[str]:
    """Yields a note on the likeliest reason why a counterexample may not be real."""
    terms = execution.terms
    nodes = [terms.nodes[each] for each in terms.below([*indices, *guards])]
    unknown = next((each for node in nodes if not _is_data(node) and (each := _instruction(node))), None)
    has_data = any(map(_is_data, sources(execution, [*indices, *guards])))
    if any(node.kind == NodeKind.CARRIED for node in nodes):
        yield "note: this depends on a loop's variable that changes in a way that the proof cannot follow"
    elif has_data:
        yield "note: whether threads get here depends on data, which a proof must take to be anything"
    elif unknown:
        where = f", at {place}" if (place := source.location(unknown)) else ""
        yield f"note: this depends on a float or on another operation that the proof has no rule for{where}"
    elif any(node.kind in BITWISE for node in nodes):
        yield "note: this depends on bitwise operations that the proof could not see through"
    elif any(len(monomial) > 1 for node in nodes for part in node.parts for monomial in part):
        yield "note: this depends on products or quotients of variables, of which the proof knows only some rules"
        yield "help: guard each coordinate, as in `col < n`, and `assert!` what relates the sizes"
    else:
        yield "note: the proof does not keep all that the loops and the checks on the way here show"


def borrowed(found: list[Node]) -> Iterator[str]:
    """Yields advice for an index that is data only because a call has borrowed it."""
    instructions = [each for each in map(_instruction, found) if each]
    places = [root for each in instructions if each.op == Op.LOAD for root in memory.roots(each.operand(0))]
    if any(place.op == Op.ALLOCA and memory.escapes(place) for place in places):
        yield (
            "help: the index is borrowed by a call that cannot be inlined, which might change it; "
            "lend a copy instead, with a `move` closure or `{ i }`"
        )
