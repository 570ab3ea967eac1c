"""Finds the shared arrays that need no zeros, because each read comes after a write to the same place.

This is definite assignment for a whole block. The writes are run for each of its threads, so they count only if their
places follow from the thread's index alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rutile.compiler import intrinsics
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Op
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.algebra.terms import Test, atom_of, number
from rutile.compiler.safety.algebra.valuation import NotKnown, Valuation
from rutile.compiler.safety.smt.formulas import all_of
from rutile.compiler.safety.smt.queries import TwoThreadQuery
from rutile.compiler.safety.smt.solver import Answer, Solver
from rutile.compiler.safety.symbolic.accesses import SymbolicAccess, symbolic_accesses
from rutile.compiler.safety.symbolic.execution import Execution, Site
from rutile.compiler.safety.symbolic.iterations import Iteration
from rutile.compiler.safety.syntactic.arrays import Array

_MAX_WRITES, _MAX_ITERATIONS = 50_000, 400
_MAX_SPANS = 300


def is_written_first(execution: Execution, solver: Solver, array: Array, adopted: list[Assumption]) -> bool:
    """Tells whether every read of a shared array follows a write. The barriers must have been proven convergent."""
    found = symbolic_accesses(execution, array)
    writes = [each for each in found if each.access.writes and each.access.instruction.op in (Op.STORE, Op.CALL)]
    barriers = execution.sites(intrinsics.calls(execution.facts.module, "sync_threads"))
    size = execution.facts.module.size_of(array.root.value_type)
    covered: list[tuple[Site, list[tuple[int, Polynomial]]]] = []
    for read in found:
        if any(read is write or _reads_back(execution, write, read) for write in writes):
            continue
        earlier = [barrier for barrier in barriers if _precedes(execution, barrier, read.site)]
        for barrier in earlier:
            if (spans := next((spans for site, spans in covered if site is barrier), None)) is None:
                covered.append((barrier, spans := _written(execution, writes, barrier, size)))
            if (0, number(size)) in spans:
                break
        else:
            if not earlier or not spans or not _stays_within(execution, solver, read, spans, size, adopted):
                return False
    return True


def _reads_back(execution: Execution, write: SymbolicAccess, read: SymbolicAccess) -> bool:
    """Tells whether a thread reads just what it wrote earlier."""
    return (write.offset, write.size) == (read.offset, read.size) and _precedes(execution, write.site, read.site)


def _precedes(execution: Execution, first: Site, second: Site) -> bool:
    """Tells whether every thread that gets to the second site has been at the first."""
    if execution.is_doomed(second.instruction.block):  # Such a thread also passes the routes that it never came to.
        if first.iteration.loop or not execution.flow.dominates(first.instruction.block, second.instruction.block):
            return False
    is_on_the_way = first.point.route <= second.point.route and first.iteration.counters <= second.iteration.counters
    return is_on_the_way and first.order < second.order


def _written(
    execution: Execution, writes: list[SymbolicAccess], barrier: Site, size: int
) -> list[tuple[int, Polynomial]]:
    """Gives the starts and ends of what the block is sure to have written when it is past a barrier."""
    launch, written, spans = execution.launch, bytearray(size), []
    for write in writes:
        if write.site.order >= barrier.order:
            continue
        iterations = [
            r for r in write.site.iteration.outwards() if r.counter and r.counter not in barrier.iteration.counters
        ]
        if launch.assumptions.block is None:
            start = (write.offset - write.size * launch.thread[0]).constant
            if start is not None and write.size.constant and _precedes(execution, write.site, barrier):
                spans.append((start, number(start) + write.size * launch.block_dim[0]))
            continue
        try:
            for thread in itertools.islice(_writers(execution, write, barrier, iterations[::-1]), _MAX_WRITES):
                start, length = thread.value(write.offset), thread.value(write.size)
                if 0 <= start <= start + length <= size:
                    written[start : start + length] = b"\1" * length
        except NotKnown:
            continue
    end = 0
    while (start := written.find(1, end)) >= 0 and len(spans) < _MAX_SPANS:
        end = (written + b"\0").find(0, start)
        spans.append((start, number(end)))
    return spans


def _writers(
    execution: Execution, write: SymbolicAccess, barrier: Site, iterations: list[Iteration]
) -> Iterator[Valuation]:
    """Yields each thread that makes a write before a barrier, once for each iteration in which it does."""
    terms, launch = execution.terms, execution.launch
    counters = {iteration.counter for iteration in iterations}

    def passes(thread: Valuation, route: frozenset[Test]) -> bool:
        open_tests = (t for t in sorted(route) if t not in barrier.point.route or terms.nodes[abs(t)].loops & counters)
        return all(map(thread.passes, open_tests))

    def visit(thread: Valuation, remaining: list[Iteration]) -> Iterator[Valuation]:
        if not remaining:
            if passes(thread, write.site.point.route):
                yield thread
            return
        back = execution.back(remaining[0])
        for count in range(_MAX_ITERATIONS):
            inner = Valuation(terms, {**thread.inputs, remaining[0].counter: count})
            yield from visit(inner, remaining[1:])
            if back is None or not passes(inner, back.route):
                return

    atoms = [atom_of(place) for place in launch.thread]
    for place in itertools.product(*map(range, launch.assumptions.block or ())):
        yield from visit(Valuation(terms, dict(zip(atoms, place, strict=True))), iterations)


def _stays_within(
    execution: Execution,
    solver: Solver,
    read: SymbolicAccess,
    spans: list[tuple[int, Polynomial]],
    size: int,
    adopted: list[Assumption],
) -> bool:
    """Tells whether the solver can show that a read always lies in one of some written spans."""
    query = TwoThreadQuery(execution, (read.site.iteration, read.site.iteration), in_one_block=True)
    start, end = query.value(read.offset, 0), query.value(read.offset + read.size, 0)
    query.formula.require(query.passes(read.site.point.route | read.site.point.known, 0))
    query.formula.require(f"(<= 0 {start} {end} {size})")
    outside = (f"(not (<= {query.value(number(low), 0)} {start} {end} {query.value(high, 0)}))" for low, high in spans)
    query.formula.require(all_of(*outside))
    return solver.refute(query, adopted, None) == Answer.IMPOSSIBLE
