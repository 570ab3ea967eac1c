"""Gives a loop over iterators one counter and one end, as a loop over indices has.

    for v in x.iter().skip(a).take(b)

asks in each iteration whether it has yet to skip, whether `b` is used up, and whether its pointer is at the end.
Peeling the first iteration settles the first question. The other two become `counter < min(b, x.len() - a) - 1`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import variables
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.simt.opt.speculation import is_speculatable

_MOST_PEELED = 200
"""The most instructions in a loop whose first iteration gets a copy."""


def has_odd_first_iteration(flow: ControlFlow, header: Block) -> bool:
    """Tells whether a small loop branches on a variable that is a constant from its second iteration on."""
    body = flow.bodies[header]
    instructions = [each for block in body for each in block.instructions()]
    flags = [phi for phi, each in variables(header, body).items() if each.following.constant is not None]
    tests = [
        *flags,
        *(user for phi in flags for user in phi.users if user.op == Op.ICMP and user.operand(1).constant == 0),
    ]
    return (
        any(user.op == Op.BR and body.issuperset(user.block.successors) for test in tests for user in test.users)
        and len(instructions) <= _MOST_PEELED
        and all(map(memory.concerns_one_thread, instructions))
    )


def peel(flow: ControlFlow, header: Block) -> None:
    """Puts a copy of the first iteration before a loop, whose values must leave it through phis."""
    body, (latch,) = flow.bodies[header], flow.latches(header)
    (entry,), carried = set(flow.predecessors[header]) - body, variables(header, body)
    clones, copies = control.copy_blocks([block for block in flow.order if block in body])
    llvm.SetSuccessor(entry.terminator, entry.successors.index(header), clones[header])
    llvm.SetSuccessor(clones[latch].terminator, latch.successors.index(header), header)
    seconds = {}
    for phi, variable in carried.items():
        seconds[phi] = Builder(phi).phi(phi.type, [(variable.following, latch)])
        add_incoming(seconds[phi], copies.get(variable.following, variable.following), clones[latch])
    for phi, variable in carried.items():
        phi.erase(seconds[phi])
        copies[phi].erase(variable.first)


def count_iterations(module: Module, flow: ControlFlow, header: Block) -> None:
    _Loop(module, flow, header).count()


class _Loop:
    """A loop with one way in and one way back."""

    def __init__(self, module: Module, flow: ControlFlow, header: Block) -> None:
        self.module, self.flow, self.header, self.body = module, flow, header, flow.bodies[header]
        (self.latch,), (self.entry,) = flow.latches(header), set(flow.predecessors[header]) - self.body
        self.before, self.variables = Builder(self.entry.terminator), variables(header, self.body)
        self.steps: dict[Value, int] = {}
        """The bytes by which each pointer moves, if that is fixed."""
        for phi, variable in self.variables.items():
            base, terms, step = addresses.split(module, variable.following)
            if phi.type.is_pointer and base == phi and step and not terms:
                self.steps[phi] = step

    def count(self) -> None:
        exits = list(self._counted_exits())
        limits = [limit for _, _, own in exits for limit in own]
        test = self.header.terminator.operand(0) if limits else None
        if test and (len(limits) > 1 or not self.steps.keys().isdisjoint(test.operands)):
            for branch, stays, _ in exits:
                branch.set_operand(0, constant(1, stays))
            branch, stays, _ = exits[0]
            end = functools.reduce(self._sooner, limits)
            branch.set_operand(0, Builder(branch).compare(Compare.ULT if stays else Compare.UGE, self._counter, end))
        elif test and (own := self.variables.get(test.operand(0))) and own.counts_down and not own.step:
            # That of `step_by` saturates, which hides the count from LLVM. It is not zero on the way back.
            phi, less = test.operand(0), constant(own.first.type.bits, -1)
            phi.set_operand(phi.operands.index(own.following), Builder(self.latch.terminator).binary(Op.ADD, phi, less))
        builder = Builder(self.header.first_non_phi)
        for pointer, step in self.steps.items():
            index = self._counter if step > 0 else builder.binary(Op.SUB, constant(64, 0), self._counter)
            pointer.replace_uses(builder.gep(types.byte_array(abs(step)), self.variables[pointer].first, [index]))

    @functools.cached_property
    def _counter(self) -> Value:
        zero, one = constant(64, 0), constant(64, 1)
        if found := next((phi for phi, each in self.variables.items() if (each.first, each.step) == (zero, one)), None):
            return found
        counter = Builder(next(self.header.instructions())).phi(types.integer(64), [(zero, self.entry)])
        stepped = Builder(self.latch.terminator).binary(Op.ADD, counter, one)
        llvm.SetNUW(stepped, True)
        add_incoming(counter, stepped, self.latch)
        return counter

    def _sooner(self, first: Value, second: Value) -> Value:
        """Builds the lesser of two limits. The second may be poison if the first lets no iteration reach its test."""
        least = self.before.call_named("llvm.umin.i64", first.type, [first, second])
        return self.before.select(self.before.compare(Compare.EQ, first, constant(64, 0)), constant(64, 0), least)

    def _counted_exits(self) -> Iterator[tuple[Value, bool, list[Value]]]:
        """Yields the branches that begin each iteration and leave the loop alike, after a number of iterations.

        Each comes with the value of its test that stays in the loop, and those numbers.
        """
        block, outcome = self.header, None
        while block.terminator.op == Op.BR and len(ways := self.flow.successors[block]) == 2:
            if (stays := ways[0] in self.body) == (ways[1] in self.body):
                return
            inside, outside = ways if stays else ways[::-1]
            phis = [each for each in outside.instructions() if each.op == Op.PHI]
            own = outside, [value for phi in phis for value, source in phi.incoming if source == block]
            if own != (outcome := outcome or own) or not (limits := self._limits(block.terminator.operand(0), stays)):
                return
            yield block.terminator, stays, limits
            *work, _ = inside.instructions()
            if self.flow.predecessors[inside] != [block] or not all(map(is_speculatable, work)):
                return
            block = inside

    def _limits(self, test: Value, stays: bool) -> list[Value]:
        """Builds numbers of iterations, of which the least is the first in which a test is not `stays`."""
        is_logical = test.op == Op.SELECT and test.operand(1 + stays).constant == (not stays)
        if is_logical or test.op == (Op.AND if stays else Op.OR):
            parts = (test.operand(0), test.operand(2 - stays if is_logical else 1))
            left, right = (self._limits(part, stays) for part in parts)
            return left + right if left and right else []
        if test.op != Op.ICMP:
            return []
        predicate, own, end, _ = next(self.flow.implied(test, stays))
        if predicate == Compare.NE and self._is_outside(own):
            own, end = end, own
        phi, offset = own.operands if own.op == Op.ADD and own.operand(1).constant else (own, None)
        if not (variable := self.variables.get(phi)) or not self._is_outside(end):
            return []
        if phi in self.steps:
            return [self._distance(variable.first, end, self.steps[phi])] if predicate == Compare.NE else []
        if not 0 < own.type.bits <= 64:
            return []
        build, step = self.before, variable.step.signed_constant if variable.step else None
        first = build.binary(Op.ADD, variable.first, offset) if offset else variable.first
        if predicate == Compare.NE and (step in (1, -1) or (variable.counts_down and not offset and end.constant == 0)):
            return [build.resize(build.binary(Op.SUB, *((end, first) if step == 1 else (first, end))), 64)]
        if predicate == Compare.ULT and step == 1:
            return [build.resize(build.call_named(f"llvm.usub.sat.i{own.type.bits}", own.type, [end, first]), 64)]
        return []

    def _is_outside(self, value: Value) -> bool:
        return value.kind != Kind.INSTRUCTION or value.block not in self.body

    def _distance(self, first: Value, end: Value, step: int) -> Value:
        """Builds the number of steps from one address to another, from their indices where those are known."""
        start, stop = addresses.split(self.module, first), addresses.split(self.module, end)
        strides = dict(stop.terms)
        for index, stride in start.terms:
            strides[index] = strides.get(index, 0) - stride
        terms = [*strides.items(), (constant(64, 1), stop.offset - start.offset)]
        if start.base != stop.base or any(stride % step or index.type.bits != 64 for index, stride in terms):
            return self._distance_by_addresses(*((first, end) if step > 0 else (end, first)), abs(step))
        count = constant(64, 0)
        for index, stride in sorted(terms, key=lambda term: term[1] // step < 0):
            part = self.before.binary(Op.MUL, index, constant(64, abs(stride // step)))
            count = self.before.binary(Op.SUB if stride // step < 0 else Op.ADD, count, part)
        return count

    def _distance_by_addresses(self, low: Value, high: Value, step: int) -> Value:
        """Builds the number of steps between two addresses, which has no end if they are not a whole number apart."""
        build, size = self.before, constant(64, step)
        gap = build.binary(Op.SUB, *(build.cast(Op.PTRTOINT, each, size.type) for each in (high, low)))
        is_whole = build.compare(Compare.EQ, build.binary(Op.UREM, gap, size), constant(64, 0))
        return build.select(is_whole, build.binary(Op.UDIV, gap, size), constant(64, -1))
