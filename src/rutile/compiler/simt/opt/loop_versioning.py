"""Loop versioning: takes the bounds checks out of a copy of a loop, behind one test before it.

If every checked index of a loop moves by the same step in each iteration, a thread tests its first and its last value
before the loop. It then runs a copy without the checks, or else the loop as it was, which panics where Rust would.
LLVM's `LoopVersioning` guards a copy with run-time tests in the same way, and its `IRCE` removes the same checks.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import loops, memory
from rutile.compiler.analysis.control_flow import ControlFlow, Guard
from rutile.compiler.analysis.induction import variables
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant

_MOST_INSTRUCTIONS = 300
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.ZEXT, Op.SEXT, Op.TRUNC)
_UNSIGNED, _SIGNED = (Compare.ULT, Compare.ULE), (Compare.SLT, Compare.SLE)
_FEW_ITERATIONS = 16
"""LLVM unrolls such a loop whole, and can then merge its checks."""
_MOST = 1 << 31
"""The limit for the trip count, and for a step. Their product then cannot wrap."""


class _Check(NamedTuple):
    """A bounds check that ends a block. `passing` is the value of its test for an index that is in bounds."""

    block: Block
    passing: bool
    position: Value
    length: Value


def version_loops(module: Module) -> bool:
    """Gives each suitable innermost loop a copy without bounds checks, and tells whether it found one."""
    function = module.get(intrinsics.KERNEL)
    if not intrinsics.calls(module, "panic") or not ControlFlow(function).bodies:
        return False
    module.run("function(loop-simplify,lcssa)")
    flow = ControlFlow(function)
    innermost = filter(flow.is_innermost, flow.bodies)
    found = [_Loop(flow, header) for header in innermost if loops.has_one_way_in_and_back(flow, header)]
    chosen = [loop for loop in found if loop.is_profitable()]
    for loop in chosen:
        loop.add_version()
    module.run("function(simplifycfg,adce)")
    return bool(chosen)


def _frozen(builder: Builder, value: Value) -> Value:
    """Freezes a value that may be poison if the loop never runs, in a way that keeps its bounds in view."""
    if value.op == Op.ZEXT:
        return builder.resize(_frozen(builder, value.operand(0)), value.type.bits)
    return builder.freeze(value) if value.kind == Kind.INSTRUCTION else value


class _Loop:
    """An innermost loop, with its exit test and its bounds checks."""

    def __init__(self, flow: ControlFlow, header: Block) -> None:
        self.flow, self.header, self.body = flow, header, flow.bodies[header]
        (self.latch,), (self.entry,) = flow.latches(header), set(flow.predecessors[header]) - self.body
        self.blocks = [block for block in flow.order if block in self.body]
        self.variables = variables(header, self.body)
        inside = [way for way in flow.successors[header] if way in self.body]
        guards = flow.edge_guards(header, inside[0]) if len(inside) == 1 else ()
        self.test = next((guard for guard in guards if not guard.is_check and self._counts(guard)), None)
        self.is_invariant, self.is_affine = functools.cache(self._is_invariant), functools.cache(self._is_affine)
        self.checks = [
            self._check(block) for block in self.blocks if len(flow.successors[block]) > 1 and flow.is_check(block)
        ]

    def is_profitable(self) -> bool:
        """Tells whether the loop is long enough, and would lose all its checks. If one would stay, batching
        does better.
        """
        instructions = [each for block in self.blocks for each in block.instructions()]
        if not self.test or not self.checks or None in self.checks or len(instructions) > _MOST_INSTRUCTIONS:
            return False
        ends = self.variables[self.test.left].first.constant, self.test.right.constant
        return (
            (ends[0] is None or ends[1] is None or abs(ends[1] - ends[0]) > _FEW_ITERATIONS)
            and self.flow.successors[self.entry] == [self.header]
            and all(map(memory.concerns_one_thread, instructions))
        )

    def _is_outside(self, value: Value) -> bool:
        return value.kind != Kind.INSTRUCTION or value.block not in self.body

    def _is_invariant(self, value: Value) -> bool:
        """Tells whether a value is the same in each iteration, though it may be computed in each."""
        return self._is_outside(value) or (value.op in _ARITHMETIC and all(map(self.is_invariant, value.operands)))

    def _step(self, value: Value) -> Value | None:
        variable = self.variables.get(value)
        if variable and variable.counts_down and self.test and self.test.left == value:
            return constant(value.type.bits, -1)
        return variable.step if variable else None

    def _counts(self, guard: Guard) -> bool:
        """Tells whether a guard gives the end of an index that goes up by one, or is the test of `step_by`."""
        if (
            guard.left not in self.variables
            or not self._is_outside(guard.right)
            or guard.left.type.bits not in (32, 64)
        ):
            return False
        if guard.predicate == Compare.NE:
            return guard.right.constant == 0 and self.variables[guard.left].counts_down
        step = self.variables[guard.left].step
        return guard.predicate != Compare.EQ and step is not None and step.constant == 1

    def _check(self, block: Block) -> _Check | None:
        """Describes the bounds check that ends a block, if its index is affine and has no guard of its own."""
        branch, ways = block.terminator, [way in self.body for way in self.flow.successors[block]]
        if branch.op != Op.BR or ways[0] == ways[1] or branch.operand(0).op != Op.ICMP:
            return None
        guard = next(self.flow.edge_guards(block, self.flow.successors[block][not ways[0]]))
        if guard.predicate != Compare.ULT or not self._is_outside(guard.right) or self._may_be_guarded(block):
            return None
        index = guard.left.operand(0) if guard.left.op in (Op.ZEXT, Op.SEXT) else guard.left
        is_usable = index.type.bits in (32, 64) and guard.left.type.bits <= 64 and self.is_affine(index)
        return _Check(block, ways[0], guard.left, guard.right) if is_usable else None

    def _may_be_guarded(self, block: Block) -> bool:
        """Tells whether some iterations skip a block by a test of their index, as those past an image's edge do."""
        if self.flow.dominates(block, self.latch):
            return False
        always = self.flow.guards(self.latch)
        tests = (each for each in self.flow.guards(block) if each not in always and not each.is_check)
        sides = (side for each in tests if each.predicate != Compare.NE for side in (each.left, each.right))
        return any(self.is_affine(side) and not self.is_invariant(side) for side in sides)

    def _is_affine(self, value: Value) -> bool:
        """Tells whether a value grows by the same amount in each iteration, modulo its width."""
        op = value.op
        if self.is_invariant(value) or self._step(value):
            return True
        if op in (Op.ZEXT, Op.SEXT) and self.test and value.operand(0) == self.test.left:  # That never wraps.
            return self.test.predicate in (_UNSIGNED if op == Op.ZEXT else _SIGNED)
        is_linear = (
            op in (Op.ADD, Op.SUB, Op.TRUNC)
            or (op == Op.OR and llvm.GetIsDisjoint(value))
            or (op == Op.MUL and any(map(self.is_invariant, value.operands)))
            or (op == Op.SHL and value.operand(1).constant)
        )
        return bool(is_linear) and all(map(self.is_affine, value.operands))

    def add_version(self) -> None:
        """Copies the loop without its checks, and builds the test that chooses between the two."""
        builder = Builder(self.entry.terminator)
        last = builder.binary(Op.SUB, self._trip_count(builder), constant(64, 1))
        tests = []
        for check in filter(None, self.checks):
            tests += self._ends_inside(builder, check) or self._stays_inside(builder, check, last)
        clones, _ = control.copy_blocks(self.blocks)
        for check in filter(None, self.checks):
            clones[check.block].terminator.set_operand(0, constant(1, check.passing))
        control.ask_to_unroll([self.latch], 1)  # It most likely ends in a panic.
        old = self.entry.terminator
        builder.branch_if(
            functools.reduce(functools.partial(builder.binary, Op.AND), tests), clones[self.header], self.header
        )
        old.erase()

    def _trip_count(self, builder: Builder) -> Value:
        """Builds the most iterations that there can be. It gives 0 for an inclusive end that nothing is past."""
        assert self.test
        first = builder.freeze(self.variables[self.test.left].first)
        if self.test.predicate != Compare.NE:
            end = builder.freeze(self.test.right)
            if self.test.predicate in (Compare.ULE, Compare.SLE):
                end = builder.binary(Op.ADD, end, constant(end.type.bits, 1))
            has_any = builder.compare(Compare.SLT if self.test.predicate in _SIGNED else Compare.ULT, first, end)
            first = builder.select(has_any, builder.binary(Op.SUB, end, first), constant(first.type.bits, 0))
        return builder.resize(first, 64)

    def _ends_inside(self, builder: Builder, check: _Check) -> list[Value]:
        """Builds the one test that serves if the index is the loop's own counter, as in `for k in a..b { x[k] }`."""
        assert self.test
        index = check.position.operand(0) if check.position.op == Op.ZEXT else check.position
        if index != self.test.left or self.test.predicate != Compare.ULT:
            return []
        ends = (builder.resize(_frozen(builder, each), 64) for each in (self.test.right, check.length))
        return [builder.compare(Compare.ULE, *ends)]

    def _stays_inside(self, builder: Builder, check: _Check, last: Value) -> list[Value]:
        """Builds the tests that a check passes from iteration 0 to iteration `last`."""
        index, length, word = check.position, builder.resize(builder.freeze(check.length), 64), types.integer(64)
        plain = index.operand(0) if index.op in (Op.ZEXT, Op.SEXT) else index
        most = min(1 << plain.type.bits - (index.op == Op.SEXT), 1 << 62)
        end = builder.call_named("llvm.umin.i64", word, [length, constant(64, most)])
        first, step = self._first_and_step(builder, plain)
        first, step = builder.resize(first, 64), builder.cast(Op.SEXT, step, word)
        final = builder.binary(Op.ADD, first, builder.binary(Op.MUL, step, last))
        is_short = builder.compare(
            Compare.ULT, builder.binary(Op.ADD, step, constant(64, _MOST)), constant(64, 2 * _MOST)
        )
        is_few = builder.compare(Compare.ULT, last, constant(64, _MOST))
        return [is_few, is_short, *(builder.compare(Compare.ULT, each, end) for each in (first, final))]

    def _first_and_step(self, builder: Builder, value: Value) -> tuple[Value, Value]:
        """Builds an affine value's start and step. Their inputs are frozen, as they may be poison if the
        loop never runs.
        """

        @functools.cache
        def of(value: Value) -> tuple[Value, Value]:
            op, zero = value.op, constant(value.type.bits, 0)
            if self._is_outside(value):
                return builder.freeze(value) if value.constant is None else value, zero
            if step := self._step(value):
                return of(self.variables[value].first)[0], of(step)[0]
            (a, a_step), *others = map(of, value.operands)
            if not others:
                return builder.cast(op, a, value.type), builder.cast(op, a_step, value.type)
            b, b_step = others[0]
            op = Op.ADD if op == Op.OR else op
            if op in (Op.MUL, Op.SHL):
                a_step, b_step = (a_step, b) if self.is_invariant(value.operand(1)) else (a, b_step)
            return builder.binary(op, a, b), builder.binary(op, a_step, b_step)

        return of(value)
