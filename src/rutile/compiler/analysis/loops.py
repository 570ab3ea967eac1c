"""Finds the loop nest of a function, like LLVM's `LoopInfo`."""

from __future__ import annotations

from dataclasses import dataclass

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.values import Block

CANONICAL = "function(fix-irreducible,loop-simplify,lcssa)"
"""The passes that give each loop one way in and one way back, and a phi for each value that leaves it."""


@dataclass(eq=False)
class Loop:
    """A natural loop with one preheader, `entry`, and one latch."""

    header: Block
    entry: Block
    latch: Block
    blocks: list[Block]
    """Its blocks in reverse post-order, including those of inner loops."""
    parent: Loop | None


def innermost_loops(flow: ControlFlow) -> dict[Block, Loop]:
    """Maps each block in a loop to the innermost loop around it. The function must have been through `CANONICAL`."""
    found: dict[Block, Loop] = {}
    for header, body in flow.bodies.items():
        (latch,) = set(flow.latches(header))
        (entry,) = set(flow.predecessors[header]) - {latch}
        loop = Loop(header, entry, latch, [block for block in flow.order if block in body], found.get(header))
        found.update(dict.fromkeys(body, loop))
    return found


def has_one_way_in_and_back(flow: ControlFlow, header: Block) -> bool:
    latches = flow.latches(header)
    return len(flow.predecessors[header]) == 2 and len(latches) == 1 and flow.dominates(header, latches[0])


def simple_innermost(flow: ControlFlow) -> list[Block]:
    """Lists the headers of the innermost loops that have one way in and one way back."""
    return [each for each in flow.bodies if flow.is_innermost(each) and has_one_way_in_and_back(flow, each)]
