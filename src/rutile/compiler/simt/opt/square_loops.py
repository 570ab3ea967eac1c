"""Lets a large triangular nest over a local array keep its outer loop.

    for i in n + 1..40 { a[i] }        becomes        for i in 0..40 { if i > n { a[i] } }

The array is in registers only if each index is a constant. As it is written, that takes a copy of the inner loop for
each `n`, which overflows the instruction cache.
"""

from __future__ import annotations

from rutile.compiler.analysis import loops, memory
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import Variable, variables
from rutile.compiler.llvm import control
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.simt.opt.promote_arrays import deciding_loops

_MOST_ITERATIONS, _MOST_UNROLLED = 192, 3000
"""The limit for the inner loop, and the instructions up to which the whole nest is better unrolled."""


def square_loops(function: Value, block: tuple[int, ...] | None) -> None:
    flow = ControlFlow(function)
    for header in loops.simple_innermost(flow):
        if (counter := _counter(flow, header)) and (outer := _outer_loop(flow, header, counter)):
            first, end = variables(header, flow.bodies[header])[counter].first, _end(header)
            size = sum(1 for each in flow.bodies[header] for _ in each.instructions())
            most = ConstantBounds(flow, block, {}).most(first)
            if most <= end and size * most * (end - most // 2) > _MOST_UNROLLED:
                _start_at_zero(flow, header, counter)
                control.ask_to_unroll(flow.latches(outer), 1)
                return square_loops(function, block)
    return None


def _end(header: Block) -> int:
    return header.terminator.operand(0).operand(1).constant or 0


def _counter(flow: ControlFlow, header: Block) -> Value | None:
    """Gives the counter of a loop whose first block does nothing but test that it is below a constant."""
    body, rest = flow.bodies[header], [each for each in header.instructions() if each.op != Op.PHI]
    if [each.op for each in rest] != [Op.ICMP, Op.BR] or rest[1].operand(0) != rest[0]:
        return None
    counter, (inside, outside) = rest[0].operand(0), header.successors
    variable = variables(header, body).get(counter)
    is_plain = (
        variable and variable.step and variable.step.constant == 1
        and rest[0].predicate == Compare.ULT
        and 0 < _end(header) <= _MOST_ITERATIONS
        and outside not in body
        and next(iter(inside.instructions())).op != Op.PHI
    )  # fmt: skip
    return counter if is_plain else None


def _outer_loop(flow: ControlFlow, header: Block, counter: Value) -> Block | None:
    """Gives the loop that decides where an inner one starts, if the local arrays need nothing else of it."""
    body = flow.bodies[header]
    outer, *others = deciding_loops(flow, [variables(header, body)[counter].first]) or [header]
    if others or outer == header or header not in flow.bodies[outer]:
        return None
    if any(latch.terminator.has_metadata("llvm.loop") for each in (header, outer) for latch in flow.latches(each)):
        return None
    places = (each for block in flow.bodies[outer] for each in block.instructions() if each.op == Op.GEP)
    local = [each for each in places if any(root.op == Op.ALLOCA for root in memory.roots(each))]
    needs = {each: deciding_loops(flow, [each], known=[counter]) for each in local}
    is_walked = any(each.block in body and outer in deciding_loops(flow, [each]) for each in local)
    return outer if is_walked and all(outer not in each for each in needs.values()) else None


def _start_at_zero(flow: ControlFlow, header: Block, counter: Value) -> None:
    function, (latch,), inside = counter.function, flow.latches(header), header.successors[0]
    carried: dict[Value, Variable] = variables(header, flow.bodies[header])
    (entry,), bits = set(flow.predecessors[header]) - {latch}, counter.type.bits
    guard, join, top = Builder.in_new_block(function), Builder.in_new_block(function), Builder(counter)
    guard.take_line_of(header.terminator)
    guard.branch_if(guard.compare(Compare.ULT, counter, carried[counter].first), join.block, inside)
    llvm.SetSuccessor(header.terminator, 0, guard.block)
    for position, way in enumerate(latch.successors):
        if way == header:
            llvm.SetSuccessor(latch.terminator, position, join.block)
    others = (phi for phi in carried if phi != counter)
    after = {phi: join.phi(phi.type, [(phi, guard.block), (carried[phi].following, latch)]) for phi in others}
    after[counter] = join.binary(Op.ADD, counter, constant(bits, 1))
    join.branch(header)
    fresh = {phi: top.phi(phi.type) for phi in carried}
    for phi, new in fresh.items():
        add_incoming(new, constant(bits, 0) if phi == counter else carried[phi].first, entry)
        add_incoming(new, after[phi], join.block)
    for phi, new in fresh.items():
        phi.erase(new)
