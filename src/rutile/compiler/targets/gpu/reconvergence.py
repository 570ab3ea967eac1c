"""Finds where the lanes that leave a loop with checks should wait for each other, to do the rest of their work at once.

NVIDIA's compilers have them wait at just one way out, which is a panic's if that has more code. A warp's barrier
outweighs any.
"""

from __future__ import annotations

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.values import Block, Op, Value


def joins_after_loops(function: Value) -> list[Block]:
    flow, joins = ControlFlow(function), dict[Block, None]()
    looping = set[Block]().union(*flow.bodies.values())
    for header, body in flow.bodies.items():
        join: Block | None = header
        while join in looping:
            join = flow.post_dominator(join)
        if join and join.first_non_phi.op != Op.RET and _can_panic_before(flow, body, join):
            joins[join] = None
    return list(joins)


def _can_panic_before(flow: ControlFlow, body: set[Block], join: Block) -> bool:
    return not body.isdisjoint(flow.reaching(set(flow.order) - flow.returning, stop=join))
