"""Moves bounds checks to the launch.

Where an index has a range that the launcher can compute, its check becomes a condition of the aligned variant. A launch
that does not meet them all runs the general variant, which has every check, and panics where Rust would.

A range that is too wide would send correct launches there. So a check stays if its conditions fail in a sample launch,
or if a guard that the analysis cannot follow may be what keeps a neighbour's index inside.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from rutile.bundle import expressions as expr
from rutile.bundle.model import Kernel
from rutile.bundle.rules import Expression
from rutile.compiler import intrinsics
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow, Guard
from rutile.compiler.analysis.induction import InductionGuards
from rutile.compiler.analysis.symbolic_bounds import SymbolicBounds
from rutile.compiler.analysis.symbols import Symbols
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.simt.opt.sample_launch import Conditions, SampleLaunch

_SAMPLE_SIZE, _SAMPLE_LENGTH, _PLAUSIBLE = 16, 1 << 16, 1 << 30
"""Each number and each length in the sample launch, and the most that an index should be there."""


def move_checks_to_launch(module: Module, kernel: Kernel) -> list[Expression]:
    """Removes the aligned variant's bounds checks that the launcher can make instead, and gives those conditions."""
    if not intrinsics.calls(module, "panic"):
        return []
    conditions = Conditions()
    for branch, passing, tests in list(_Checks(module, kernel).removable()):
        if conditions.add(tests):
            branch.set_operand(0, constant(1, passing))
    module.run("function(simplifycfg,adce)")  # No more than this, since narrowing needs each index whole.
    return conditions.all()


class _Checks:
    def __init__(self, module: Module, kernel: Kernel) -> None:
        function = module.get(intrinsics.KERNEL)
        self._flow = flow = ControlFlow(function)
        self._uniform = Symbols(module, flow, dict(zip(function.parameters, kernel.slots(), strict=True)), None).uniform
        self._guards = InductionGuards(flow)
        self._constant_bounds = functools.cache(lambda: ConstantBounds(flow, kernel.launch.block, {}))
        self._sample = SampleLaunch(kernel, _SAMPLE_SIZE, _SAMPLE_LENGTH, blocks=2)

    def removable(self) -> Iterator[tuple[Value, bool, list[Expression]]]:
        """Yields each check that can be removed, the way that its branch then goes, and the conditions for that."""
        flow = self._flow
        for block in flow.order:
            branch, ways = block.terminator, [way in flow.returning for way in flow.successors[block]]
            if branch.op == Op.BR and sorted(ways) == [False, True] and flow.is_check(block):
                if (tests := self._for_test(branch.operand(0), ways[0], block)) is not None:
                    yield branch, ways[0], tests

    def _for_test(self, test: Value, holds: bool, block: Block) -> list[Expression] | None:
        """Gives conditions under which a test has this result in every thread that reaches the block."""
        if (known := self._uniform(test)) is not None:
            return None if isinstance(known, int) else [known if holds else expr.equal(known, 0)]
        if test.op == Op.ICMP:
            guard = next(self._flow.implied(test, holds))
            return self._for_guard(guard, block) if guard.predicate in (Compare.ULT, Compare.ULE) else None
        if test.op == Op.AND and not holds:  # As in a signed division's `n == -1 && x == MIN`.
            tests = ([expr.equal(part, 0)] for part in map(self._uniform, test.operands) if part is not None)
            return next(filter(self._sample.meets, tests), None)
        if test.op == (Op.AND if holds else Op.OR):
            parts = test.operands
        elif test.op == Op.SELECT and test.operand(2 if holds else 1).constant == (not holds):
            parts = [test.operand(0), test.operand(1 if holds else 2)]
        else:
            return None
        first, second = (self._for_test(part, holds, block) for part in parts)
        return None if first is None or second is None else first + second

    def _for_guard(self, guard: Guard, block: Block) -> list[Expression] | None:
        symbol, length = "<" if guard.predicate == Compare.ULT else "<=", self._uniform(guard.right)
        if isinstance(length, int):  # Such as that of a local array, whose check tells LLVM how far a loop goes.
            return [] if self._constant_bounds().most(guard.left, block) < length + (symbol == "<=") else None
        if length is None and self._uniform(guard.left) is None:
            return None
        bounds = SymbolicBounds(self._uniform, self._flow, self._guards, block)
        if not (index := bounds.unsigned(guard.left)) or not (end := bounds.unsigned(guard.right)):
            return None
        needs, fits = [*index.conditions, *end.conditions], expr.apply(symbol, index.high, end.low)
        is_plausible = expr.less(index.high, _PLAUSIBLE) if length else fits
        if not self._sample.meets([*needs, is_plausible]) or self._may_rely_on(bounds.unused, guard.left, block):
            return None
        return [*needs, fits]

    def _may_rely_on(self, unused: set[Guard], index: Value, block: Block) -> bool:
        """Tells whether an index with an offset has an unused guard on its parts, other than a loop's own test.

        A guard that was read as a margin, such as `i + 1 < n`, is taken to be the one that matters.
        """
        if not unused or not any(map(self._has_offset, parts := self._parts(index, has_dividends=False))):
            return False
        related = {g for g in self._guards.at(block) if not g.is_check and parts & self._parts(g.left, g.right)}
        for guard in related - unused:
            if guard.predicate == Compare.NE or guard.left == index or Op.ADD in (guard.left.op, guard.right.op):
                return False
        return any(g.left.op != Op.PHI or g.left.block not in self._flow.bodies for g in related & unused)

    def _has_offset(self, value: Value) -> bool:
        """Tells whether a value is another plus something that all threads share, other than a loop's step."""
        if value.op not in (Op.ADD, Op.SUB) or any(user in value.operands for user in value.users):
            return False
        return any(self._uniform(operand) is not None for operand in value.operands)

    def _parts(self, *values: Value, has_dividends: bool = True) -> set[Value]:
        """Gives all that some values are computed from, but for what the launcher knows, and for floats."""
        found, pending = set[Value](), list(values)
        while pending:
            if (value := pending.pop()) not in found and value.kind == Kind.INSTRUCTION:
                if value.type.bits and self._uniform(value) is None:
                    found.add(value)
                    pending += value.operands if has_dividends or value.op not in (Op.UREM, Op.SREM) else []
        return found
