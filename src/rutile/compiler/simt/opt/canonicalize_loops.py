"""Brings the induction variables of `for` loops into the form that LLVM and the later passes recognise.

That form is an integer which goes up by a fixed step, and which the loop's header compares with its end.
"""

from __future__ import annotations

import functools

from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, loops
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import variables
from rutile.compiler.frontend import inline
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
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
    flow = ControlFlow(function)
    for header, body in flow.bodies.items():
        branch = header.terminator
        if branch.op == Op.BR and len(ways := flow.successors[header]) == 2 and (ways[0] in body) != (ways[1] in body):
            goes_on = ways[0] in body
            if flow.predecessors[inside := ways[not goes_on]] == [header]:
                _assume_test(flow, header, inside, goes_on)
                _step_past_inclusive_end(flow, header, inside, goes_on)
    module.run(f"function(adce,{inline.TIDY},loop-simplify)")
    flow = ControlFlow(function)
    for header in flow.bodies:
        if loops.has_one_way_in_and_back(flow, header):
            _hoist_steps_and_end(flow, header)
            _count_pointers(module, flow, header)
    module.run("function(instsimplify,adce,simplifycfg)")


def _merge_back_edges(flow: ControlFlow, header: Block) -> None:
    """Leads all of a loop's back edges through one block.

    LLVM would make an inner loop of a `continue` that leaves some variable alone. The lanes of a warp that have left
    that inner loop would then wait for all the others, in each iteration of the outer one.
    """
    latches = dict.fromkeys(flow.latches(header))
    if len(latches) < 2 or not all(flow.dominates(header, latch) for latch in latches):
        return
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


def thin_headers(module: Module) -> None:
    """Moves the extensions and the addresses in each loop's header to where they are used.

    When LLVM rotates the loop it would make each one a variable, and could then lose count of the iterations.
    """
    flow = ControlFlow(module.get(intrinsics.KERNEL))
    for header in flow.bodies:
        for value in reversed([each for each in header.instructions() if each.op in (Op.ZEXT, Op.GEP)]):
            for user, block, index in value.uses:
                if block != header and user.op != Op.PHI:
                    user.set_operand(index, Builder(user).copy(value, {}))
            if not value.is_used:
                value.erase()


def _assume_test(flow: ControlFlow, header: Block, inside: Block, goes_on: bool) -> None:
    """Simplifies the values in a loop's header that depend on its exit test, where they are used in its body.

    In nested loops, `Range::next` leaves `i + (i < n)` and `if i < n { i } else { old }` before the test of `i < n`.
    Past the test, those are `i + 1` and `i`. A slice's iterator leaves the same of its pointer.
    """
    test, builder = header.terminator.operand(0), Builder(inside.first_non_phi)
    known = {test: constant(1, goes_on)}
    for value in header.instructions():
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
    is_either = test.op == Op.OR or (test.op == Op.SELECT and test.operand(1).constant == 1)
    if goes_on or not is_either or not (flag := carried.get(test.operand(0))):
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


def _count_pointers(module: Module, flow: ControlFlow, header: Block) -> None:
    """Makes each pointer that moves by a fixed step into its start plus a counter, as in a loop over indices."""
    body, (latch,) = flow.bodies[header], flow.latches(header)
    (entry,) = set(flow.predecessors[header]) - body
    carried, before = variables(header, body), Builder(entry.terminator)
    zero, one = constant(64, 0), constant(64, 1)
    counter = next((phi for phi, each in carried.items() if (each.first, each.step) == (zero, one)), None)
    for pointer, (first, following, _) in carried.items():
        base, terms, step = addresses.split(module, following)
        if not pointer.type.is_pointer or base != pointer or terms or not step:
            continue
        if not counter:
            counter = Builder(pointer).phi(types.integer(64), [(zero, entry)])
            stepped = Builder(latch.terminator).binary(Op.ADD, counter, one)
            llvm.SetNUW(stepped, True)
            add_incoming(counter, stepped, latch)
        test = header.terminator.operand(0)
        if test.op == Op.ICMP and test.predicate in (Compare.EQ, Compare.NE) and pointer in test.operands:
            end, ways = test.operand(1 - test.operands.index(pointer)), flow.successors[header]
            ends_loop = ways[test.predicate == Compare.NE] not in body
            if ends_loop and (count := _count(module, before, body, first, end, step)):
                predicate = Compare.UGE if test.predicate == Compare.EQ else Compare.ULT
                test.erase(Builder(test).compare(predicate, counter, count))
        builder = Builder(header.first_non_phi)
        index = counter if step > 0 else builder.binary(Op.SUB, zero, counter)
        pointer.replace_uses(builder.gep(types.byte_array(abs(step)), first, [index]))


def _count(module: Module, builder: Builder, body: set[Block], first: Value, end: Value, step: int) -> Value | None:
    """Builds the number of steps from one address to another in the same array, if that is surely a whole number."""
    start, stop = addresses.split(module, first), addresses.split(module, end)
    strides = dict(stop.terms)
    for index, stride in start.terms:
        strides[index] = strides.get(index, 0) - stride
    terms = [(constant(64, 1), stop.offset - start.offset), *strides.items()]
    if start.base != stop.base or (end.kind == Kind.INSTRUCTION and end.block in body):
        return None
    if any(stride % step or index.type.bits != 64 for index, stride in terms):
        return None
    count = constant(64, 0)
    for index, stride in sorted(terms, key=lambda term: term[1] // step < 0):
        part = builder.binary(Op.MUL, index, constant(64, abs(stride // step)))
        count = builder.binary(Op.SUB if stride // step < 0 else Op.ADD, count, part)
    return count
