"""Makes one branch of a run of bounds checks, and leaves out of it those that the others imply.

    if i < len - (n + 1)     the loads of x[i], x[i + 1], x[i + n] and x[i + n + 1], which now start together
    otherwise                the run as it was, in which one check fails

A run has no effect but its panic, and none of its checks waits for one of its loads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow, Guard
from rutile.compiler.analysis.symbols import Polynomial, WrappingPolynomials
from rutile.compiler.llvm import control
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.simt.opt.speculation import both, inputs, is_speculatable, speculate

_MOST_CHECKS, _MOST_INSTRUCTIONS = 16, 400


class _Span(NamedTuple):
    """Checks whose indices go from that of `least` to that plus `width`."""

    checks: list[Block]
    width: Polynomial
    least: Block


def merge_checks(module: Module, find_bounds: Callable[[ControlFlow], ConstantBounds]) -> None:
    if len(intrinsics.calls(module, "panic")) < 2:
        return
    flow = ControlFlow(module.get(intrinsics.KERNEL))
    if not (runs := list(_runs(flow))):
        return
    bounds = find_bounds(flow)
    plans = [(run, [_passing(flow, block) for block in run], _spans(flow, run, bounds)) for run in runs]
    for plan in reversed(plans):  # Merging a run replaces values, which the plan of a later one may hold.
        _merge(*plan)
    module.run("function(early-cse,simplifycfg,adce)")


def _onward(flow: ControlFlow, block: Block) -> Block | None:
    """Gives the block that follows a check which passes, if nothing else leads there."""
    ways = [way for way in flow.successors[block] if way in flow.returning]
    if block.terminator.op != Op.BR or len(flow.successors[block]) != 2 or len(ways) != 1 or not flow.is_check(block):
        return None
    return ways[0] if flow.predecessors[ways[0]] == [block] and next(ways[0].instructions()).op != Op.PHI else None


def _runs(flow: ControlFlow) -> Iterator[list[Block]]:
    """Yields the blocks that end in the checks of each run."""
    taken: set[Block] = set()
    for head in flow.order:
        if head in taken or not (block := _onward(flow, head)):
            continue
        run, late, size = [head], set[Value](), 0
        while len(run) < _MOST_CHECKS and (following := _onward(flow, block)):
            *instructions, branch = block.instructions()
            for each in instructions:
                if not is_speculatable(each) or not late.isdisjoint(inputs(each)):
                    late.add(each)
            size += len(instructions)
            if branch.operand(0) in late or size > _MOST_INSTRUCTIONS or any(map(_has_effect, instructions)):
                break
            run.append(block)
            block = following
        taken.update(run)
        if len(run) > 1:
            yield run


def _has_effect(instruction: Value) -> bool:
    if instruction.op == Op.CALL and not intrinsics.name_of(instruction):
        name = instruction.callee_name
        is_marker = name.startswith(("llvm.assume", "llvm.experimental.noalias"))
        return not (is_marker or (name.startswith("llvm.") and instruction.callee.has_attribute("speculatable")))
    return instruction.op == Op.STORE or memory.synchronises(instruction) or not memory.concerns_one_thread(instruction)


def _passing(flow: ControlFlow, block: Block) -> bool:
    """Gives the value of a check's test with which a thread goes on."""
    return flow.successors[block][0] in flow.returning


def _spans(flow: ControlFlow, run: list[Block], bounds: ConstantBounds) -> list[_Span]:
    """Finds the sets of checks against one length whose indices lie between the least and the greatest of them."""
    polynomials, guards = WrappingPolynomials(), dict[Block, Guard]()
    for block in run:
        if (test := block.terminator.operand(0)).op == Op.ICMP:
            if (guard := next(flow.implied(test, _passing(flow, block)))).predicate == Compare.ULT:
                guards[block] = guard

    @functools.cache
    def distance(first: Block, second: Block) -> Polynomial | None:
        """Gives what the second index adds to the first, if that is too little to wrap one that is in bounds."""
        (_, low, length, _), (_, high, other, _) = guards[first], guards[second]
        if length != other:
            return None
        found = (polynomials.of(high) - polynomials.of(low)).wrapped(low.type.bits)
        parts = [length, *map(Value, found.atoms)]
        if any(each.kind == Kind.INSTRUCTION and each.block in run[1:] for each in parts):
            return None  # Its bound may rest on a check of this run.
        most = sum(c * math.prod(bounds.most(Value(a), run[0]) for a in atoms) for atoms, c in found.items())
        cannot_wrap = bounds.most(length) + most <= 1 << low.type.bits
        return found if cannot_wrap and all(c > 0 for c in found.values()) else None

    def between(low: Block, high: Block) -> list[Block]:
        return [each for each in left if None not in (distance(low, each), distance(each, high))]

    spans, left = [], list(guards)
    while pairs := [pair for pair in itertools.permutations(left, 2) if distance(*pair) is not None]:
        low, high = max(pairs, key=lambda pair: len(between(*pair)))
        covered = between(low, high)
        spans.append(_Span(covered, distance(low, high) or Polynomial(), low))
        left = [each for each in left if each not in covered]
    return spans


def _span_test(builder: Builder, span: _Span, passes: bool, early: Callable[[Value], Value]) -> Value:
    """Builds the test that the least index leaves room for the greatest."""
    test = span.least.terminator.operand(0)
    is_first = (test.predicate in (Compare.ULT, Compare.ULE)) == passes
    index, length = map(early, test.operands[:: 1 if is_first else -1])
    width = constant(index.type.bits, 0)
    for atoms, factor in span.width.items():
        factors = [*map(Value, atoms), constant(width.type.bits, factor)]
        width = builder.binary(Op.ADD, width, functools.reduce(functools.partial(builder.binary, Op.MUL), factors))
    end = builder.call_named(f"llvm.usub.sat.i{index.type.bits}", index.type, [length, width])
    return builder.compare(Compare.ULT, index, end)


def _merge(run: list[Block], passing: list[bool], spans: list[_Span]) -> None:
    """Puts one test before the run, which then ends only in panics, and copies the run's work to the block after it."""
    tail, branch = run[-1].successors[not passing[-1]], run[0].terminator
    work = [each for block in run[1:] for each in block.instructions() if each.op != Op.BR]
    failures = [block.successors[passes] for block, passes in zip(run, passing, strict=True)]
    failing, going_on = _reached(failures, run[0]), _reached([tail], run[0])
    uses = [(each, *use) for each in work for use in each.uses if use[1] in going_on]
    if any(block in failing for _, _, block, _ in uses):  # A later check shares this panic.
        return
    own, builder, test = set(work), Builder(branch), constant(1, 1)
    early: Callable[[Value], Value] = functools.cache(lambda v: speculate(builder, v, early) if v in own else v)
    for block, passes in zip(run, passing, strict=True):
        span = next((span for span in spans if block in span.checks), None)
        if not span:
            test = both(builder, test, early(block.terminator.operand(0)), passes)
        elif block == span.least:
            test = both(builder, test, _span_test(builder, span, passes, early))

    start, copies = Builder(tail.first_non_phi), dict[Value, Value]()
    for each in work:
        copies[each] = start.copy(each, copies)
    for each, user, _, index in uses:
        user.set_operand(index, copies[each])
    end = Builder.in_new_block(branch.function)
    end.unreachable()
    llvm.SetSuccessor(run[-1].terminator, not passing[-1], end.block)
    control.split_before(branch).branch_if(test, tail, run[0])


def _reached(starts: list[Block], stop: Block) -> set[Block]:
    """Gives the blocks that can be reached from some others without coming to `stop`."""
    found, pending = set[Block](), list(starts)
    while pending:
        if (block := pending.pop()) not in found and block != stop:
            found.add(block)
            pending += block.successors
    return found
