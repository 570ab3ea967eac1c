"""Brings the induction variables of `for` loops into the form that LLVM and the later passes recognise.

That form is an integer which goes up by a fixed step, and which the loop's header compares with its end.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from rutile.compiler import intrinsics
from rutile.compiler.analysis import loops
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import variables
from rutile.compiler.frontend import inline
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.simt.opt.count_iterations import count_iterations, has_odd_first_iteration, peel
from rutile.compiler.simt.opt.speculation import inputs, is_speculatable

_SIZES = ("block_dim_", "grid_dim_")


def canonicalize_loops(module: Module) -> None:
    function = module.get(intrinsics.KERNEL)
    flow = ControlFlow(function)
    if not flow.bodies:
        return
    for header in flow.bodies:
        _merge_back_edges(flow, header)
    module.run("function(loop-simplify)")
    _peel_odd_iterations(module)
    flow = ControlFlow(function)
    for header, body in flow.bodies.items():
        for block in (each for each in flow.order if each in body and each.terminator.op == Op.BR):
            if len(ways := flow.successors[block]) == 2 and (goes_on := ways[0] in body) != (ways[1] in body):
                if flow.predecessors[inside := ways[not goes_on]] == [block] and not flow.is_check(block):
                    _assume_test(flow, block, inside, goes_on)
                    if block == header:
                        _step_past_inclusive_end(flow, header, inside, goes_on)
    module.run(f"function(adce,{inline.TIDY},loop-simplify)")
    flow = ControlFlow(function)
    for header in flow.bodies:
        if loops.has_one_way_in_and_back(flow, header):
            _hoist_steps_and_end(flow, header)
            count_iterations(module, flow, header)
    module.run("function(instsimplify,adce,simplifycfg)")


def _peel_odd_iterations(module: Module) -> None:
    """Peels the first iteration of each innermost loop in which that takes a way of its own."""

    def chosen() -> list[tuple[ControlFlow, Block]]:
        flow = ControlFlow(module.get(intrinsics.KERNEL))
        headers = loops.simple_innermost(flow)
        return [(flow, header) for header in headers if has_odd_first_iteration(flow, header)]

    if chosen():
        module.run("function(lcssa)")
        for flow, header in chosen():
            peel(flow, header)
        module.run(f"function({inline.TIDY},loop-simplify)")


def _merge_back_edges(flow: ControlFlow, header: Block) -> None:
    """Leads all of a loop's back edges through one block.

    LLVM would make an inner loop of a `continue` that leaves some variable alone. The lanes of a warp that have left
    that inner loop would then wait for all the others, in each iteration of the outer one.
    """
    latches = dict.fromkeys(flow.latches(header))
    if len(latches) > 1 and all(flow.dominates(header, latch) for latch in latches):
        _lead_through_one_block(header, latches)


def _lead_through_one_block(header: Block, latches: Collection[Block]) -> None:
    merged = Builder.in_new_block(header.terminator.function)
    for phi in [each for each in header.instructions() if each.op == Op.PHI]:
        carried = merged.phi(phi.type, [(value, block) for value, block in phi.incoming if block in latches])
        entering = [(value, block) for value, block in phi.incoming if block not in latches]
        phi.erase(Builder(phi).phi(phi.type, [*entering, (carried, merged.block)]))
    for latch in latches:
        for index, successor in enumerate(latch.successors):
            if successor == header:
                llvm.SetSuccessor(latch.terminator, index, merged.block)
    merged.branch(header)


def finish_loops(module: Module) -> None:
    """Leaves loops so that LLVM can count their iterations. The other passes need the forms that this undoes."""
    flow = ControlFlow(module.get(intrinsics.KERNEL))
    for header in flow.bodies:
        if loops.has_one_way_in_and_back(flow, header):
            _test_inclusive_end_once(flow, header)
        _thin(header)
    _rotate_searches(module, flow)


def _rotate_searches(module: Module, flow: ControlFlow) -> None:
    """Moves the test of the counter to the end of each loop that ends with a `break`, where one branch serves both.

    LLVM rotates no loop whose last block already leaves it.
    """

    def leaves(block: Block, body: set[Block]) -> bool:
        return block.terminator.op == Op.BR and not flow.is_check(block) and not body.issuperset(flow.successors[block])

    searches = [
        (header, latches[0])
        for header, body in flow.bodies.items()
        if len(latches := flow.latches(header)) == 1 and latches[0] != header
        if leaves(header, body) and leaves(latches[0], body) and not latches[0].terminator.has_metadata("llvm.loop")
    ]
    for header, latch in searches:
        _lead_through_one_block(header, [latch])
    if searches:
        module.run("function(loop(loop-rotate))")


def _test_inclusive_end_once(flow: ControlFlow, header: Block) -> None:
    """Has a loop over `start..=end` ask only before its first iteration whether its index is past the end.

    Each later one follows an iteration whose index was below the end, or else the iterator's flag is set.
    """
    branch, body = header.terminator, flow.bodies[header]
    if branch.op != Op.BR or len(ways := flow.successors[header]) != 2 or ways[0] in body:
        return
    test, carried = branch.operand(0), variables(header, body)
    if not _is_either(test) or not (flag := carried.get(test.operand(0))) or flag.first.constant != 0:
        return
    if (is_past := test.operands[-1]).op != Op.ICMP:
        return
    predicate, index, end, _ = next(flow.implied(is_past, False))
    below = {Compare.ULE: Compare.ULT, Compare.SLE: Compare.SLT}.get(predicate)
    if not below or index not in carried or not (step := carried[index].step) or step.constant != 1:
        return
    held = {guard[:3] for guard in flow.implied(flag.following, False)}
    if end.kind == Kind.INSTRUCTION and end.block in body:
        return
    if held & {(below, index, end), (Compare.NE, index, end), (Compare.NE, end, index)}:
        (entry,) = set(flow.predecessors[header]) - body
        is_empty = Builder(entry.terminator).copy(is_past, {index: carried[index].first})
        incoming = [(is_empty, entry), (flag.following, flow.latches(header)[0])]
        branch.set_operand(0, Builder(index).phi(test.type, incoming))


def _is_either(test: Value) -> bool:
    return test.op == Op.OR or (test.op == Op.SELECT and test.operand(1).constant == 1)


def _thin(header: Block) -> None:
    """Moves the extensions and the addresses in a loop's header to where they are used.

    When LLVM rotates the loop it would make each one a variable, and could then lose count of the iterations.
    """
    for value in reversed([each for each in header.instructions() if each.op in (Op.ZEXT, Op.GEP)]):
        for user, block, index in value.uses:
            if block != header and user.op != Op.PHI:
                user.set_operand(index, Builder(user).copy(value, {}))
        if not value.is_used:
            value.erase()


def _assume_test(flow: ControlFlow, exiting: Block, inside: Block, goes_on: bool) -> None:
    """Simplifies the values that depend on a loop's exit test in its block, where they are used in the loop past it.

    In nested loops, `Range::next` leaves `i + (i < n)` and `if i < n { i } else { old }` before the test of `i < n`.
    Past the test, those are `i + 1` and `i`. A slice's iterator leaves the same of its pointer.
    """
    test, builder = exiting.terminator.operand(0), Builder(inside.first_non_phi)
    known = {test: constant(1, goes_on)}
    for value in exiting.instructions():
        if value.op == Op.SELECT and value.operand(0) == test:
            chosen = value.operand(1 if goes_on else 2)
            known[value] = known.get(chosen, chosen)
        elif value.op in (Op.ADD, Op.ZEXT, Op.XOR, Op.GEP) and not known.keys().isdisjoint(value.operands):
            known[value] = builder.copy(value, known)
    for old, new in known.items():
        for user, block, index in old.uses:
            if block in flow.dominator and flow.dominates(inside, block):
                user.set_operand(index, new)


def _step_past_inclusive_end(flow: ControlFlow, header: Block, inside: Block, goes_on: bool) -> None:
    """Has the index of `start..=end` go up in the last iteration too, if nothing can see that.

    The iterator leaves it at `end`, and sets a flag that ends the loop.
    """
    test, carried = header.terminator.operand(0), variables(header, flow.bodies[header])
    if goes_on or not _is_either(test) or not (flag := carried.get(test.operand(0))):
        return
    if any(each.op in (Op.STORE, Op.CALL, Op.LOAD, Op.UDIV, Op.UREM) for each in header.instructions()):
        return
    for index, variable in carried.items():
        if not index.type.bits or not _steps_unless(variable.following, index, flag.following, flow):
            continue
        seen = [index]
        for each in header.instructions():
            if each != test and each.op != Op.PHI and any(operand in seen for operand in each.operands):
                seen.append(each)
        blocks = {block for each in seen for _, block, _ in each.uses} - {header}
        leaves = any(user.op == Op.PHI and block == header for each in seen for user, block, _ in each.uses)
        if not leaves and all(block in flow.dominator and flow.dominates(inside, block) for block in blocks):
            stepped = Builder(variable.following).binary(Op.ADD, index, constant(index.type.bits, 1))
            for position, operand in enumerate(index.operands):
                if operand == variable.following:
                    index.set_operand(position, stepped)


def _steps_unless(following: Value, index: Value, is_last: Value, flow: ControlFlow) -> bool:
    """Tells whether a value is `index + 1` whenever `is_last` is false."""

    def is_true(test: Value, holds: bool) -> bool:
        return _comparison(flow, test, holds) == _comparison(flow, is_last, False)

    if following.op == Op.SELECT:
        test, *choices = following.operands
        steps = (each.op == Op.ADD and each.operands == [index, constant(index.type.bits, 1)] for each in choices)
        return any(is_step and is_true(test, holds) for is_step, holds in zip(steps, (True, False), strict=True))
    is_sum = following.op == Op.ADD and following.operand(0) == index and following.operand(1).op == Op.ZEXT
    return is_sum and is_true(following.operand(1).operand(0), True)


def _comparison(flow: ControlFlow, test: Value, holds: bool) -> object:
    """Gives something that is equal for two spellings of the same fact."""
    if test.op == Op.XOR and test.operand(1).constant == 1:
        return _comparison(flow, test.operand(0), not holds)
    return next(flow.implied(test, holds)) if test.op == Op.ICMP else (test, holds)


def _hoist_steps_and_end(flow: ControlFlow, header: Block) -> None:
    """Computes before a loop the steps and the end that do not change in it, as in `while i < n - 1 { i += 2 * m }`."""
    body = flow.bodies[header]
    (entry,) = set(flow.predecessors[header]) - body
    builder = Builder(entry.terminator)

    @functools.cache
    def hoist(value: Value) -> bool:
        if value.kind != Kind.INSTRUCTION or value.block not in body:
            return True
        is_pure = (is_speculatable(value) and value.op != Op.CALL) or intrinsics.name_of(value).startswith(_SIZES)
        if is_invariant := is_pure and all(map(hoist, inputs(value))):
            builder.move_here(value)
        return is_invariant

    sums = [each.following for each in variables(header, body).values() if each.following.op == Op.ADD]
    for each in [*sums, *(each for each in header.instructions() if each.op == Op.ICMP)]:
        for operand in each.operands:
            hoist(operand)
