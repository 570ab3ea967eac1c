"""Has the guards `i < n`, `i + 256 < n`, `i + 512 < n` and so on all test one number, the room that `i` leaves.

An unrolled loop over a block's tile has such guards, and would otherwise keep each of its indices in registers.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from rutile.compiler import intrinsics
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.symbols import WrappingPolynomials
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

_LEAST_GUARDS = 4


def share_guards(module: Module, find_bounds: Callable[[ControlFlow], ConstantBounds]) -> None:
    flow, polynomials = ControlFlow(module.get(intrinsics.KERNEL)), WrappingPolynomials()
    groups = collections.defaultdict[object, list[tuple[Value, Value, Value, int]]](list)
    for block in flow.order:
        for test in block.instructions():
            if test.op == Op.ICMP and test.predicate in (Compare.ULT, Compare.UGT) and test.operand(0).type.bits:
                _, index, end, _ = next(flow.implied(test, True))
                if end.constant is None and block in flow.returning and not _only_checks(flow, test):
                    terms = polynomials.of(index).wrapped(index.type.bits)
                    offset = terms.pop((), 0)
                    groups[frozenset(terms.items()), end].append((test, index, end, offset))
    if not (large := [group for group in groups.values() if len(group) >= _LEAST_GUARDS]):
        return
    bounds, changes = find_bounds(flow), []
    for (first, index, end, start), *others in large:
        most = (1 << index.type.bits) - 1 - bounds.most(index)
        later = [(t, at - start) for t, _, _, at in others if flow.dominates(first.block, t.block)]
        if len(later := [(test, gap) for test, gap in later if 0 <= gap <= most]) >= _LEAST_GUARDS - 1:
            room = Builder(first).call_named(f"llvm.usub.sat.i{end.type.bits}", end.type, [end, index])
            changes += [(test, room, gap) for test, gap in [(first, 0), *later]]
    for test, room, gap in changes:
        test.erase(Builder(test).compare(Compare.UGT, room, constant(room.type.bits, gap)))
    module.run("function(adce)")


def _only_checks(flow: ControlFlow, test: Value) -> bool:
    return all(user.op == Op.BR and flow.is_check(user.block) for user in test.users)
