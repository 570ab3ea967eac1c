"""Keeps in a register what one iteration loads and the next would load again, which is called predictive commoning.

    for k in 1..n { x[k - 1] + x[k] }        becomes        for k in 1..n { let new = x[k]; old + new; old = new }

That serves a window that slides, and a stencil that marches through planes. Every bounds check stays where it is.
"""

from __future__ import annotations

import collections
import functools
import itertools

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, loops, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import variables
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Op, Value
from rutile.compiler.simt.opt.read_only import Slice, fetch, is_number, part_of, read_only_slices
from rutile.compiler.simt.opt.speculation import speculate

_MOST_WORDS, _MOST_TERMS = 32, 64
"""The limits for the registers that a loop carries, and for the terms of an address."""
_MANY_MOVES, _MOST_UNROLLED = 8, 12_000
"""A loop that moves so many values between registers is unrolled whole, if it has at most so many instructions then."""

Polynomial = frozenset[tuple[tuple[Value, ...], int]]
"""A sum modulo 2^64. Each term is a product of values, with its coefficient."""


class _NotPolynomial(Exception):
    """An address depends on more than the loop's counters and what is the same in every iteration."""


def reuse_loads(module: Module, kernel: Kernel) -> None:
    function, slices = module.get(intrinsics.KERNEL), read_only_slices(module, kernel)

    def repeating() -> list[_Loop]:
        flow = ControlFlow(function)
        headers = loops.simple_innermost(flow)
        return [loop for header in headers if (loop := _Loop(module, flow, header, slices)).sources]

    if slices and repeating():
        module.run("function(loop-simplify)")  # The first loads go in a block that leads only to the loop.
        for loop in repeating()[::-1]:  # Carrying erases loads, which a later loop's addresses may be made of.
            loop.carry()
        intrinsics.declare_effects(module)
        module.run("function(adce)")


class _Loop:
    def __init__(self, module: Module, flow: ControlFlow, header: Block, slices: dict[Value, Slice]) -> None:
        self.module, self.header, self.slices, body = module, header, slices, flow.bodies[header]
        (self.latch,), (self.entry,) = flow.latches(header), set(flow.predecessors[header]) - body
        self.own = {each for block in body for each in block.instructions()}
        self.steps = {phi: each for phi, each in variables(header, body).items() if each.step}
        certain = (block for block in flow.order if block in body and flow.dominates(block, self.latch))
        self.loads = [each for block in certain for each in block.instructions() if self._is_plain_load(each)]
        self.expand, self.first = functools.cache(self._expand), functools.cache(self._first)
        self.sources, self.trip_count = self._sources(), self._trip_count(flow, body)

    def _trip_count(self, flow: ControlFlow, body: set[Block]) -> int:
        """Gives the number of iterations if that is a constant and nothing else can end the loop, or else 0."""
        exits = [block for block in body if not body.issuperset(flow.successors[block])]
        inside = [way for way in flow.successors[self.header] if way in body]
        for test, counter, end, _ in flow.edge_guards(self.header, inside[0]) if exits == [self.header] else ():
            variable, is_whole_test = self.steps.get(counter), self.header.terminator.operand(0).op == Op.ICMP
            if test in (Compare.ULT, Compare.SLT) and is_whole_test and variable and variable.step:
                first, step, last = (each.signed_constant for each in (variable.first, variable.step, end))
                if step == 1 and first is not None and last is not None and (first >= 0 or test == Compare.SLT):
                    return max(last - first, 0)
        return 0

    def _is_plain_load(self, load: Value) -> bool:
        if load.op != Op.LOAD or memory.synchronises(load):
            return False
        size, base = self.module.stored_size(load.type), addresses.split(self.module, load.operand(0)).base
        return is_number(load.type, size) and base in self.slices and self.slices[base].piece % size == 0 and size <= 8

    def _sources(self) -> dict[Value, Value]:
        """Maps each load that repeats one of the iteration before to that one."""
        places = {}
        for load in self.loads if len(self.loads) > 1 else ():
            try:
                places[load] = [self._place(load, ahead) for ahead in (False, True)]
            except _NotPolynomial:
                continue
        by_place = {now: load for load, (now, _) in places.items()}
        sources = {load: by_place[then] for load, (now, then) in places.items() if then != now and then in by_place}
        words = sum(max(self.module.stored_size(load.type) // 4, 1) for load in sources)
        return sources if words <= _MOST_WORDS else {}

    def carry(self) -> None:
        sources = self.sources
        carried = {load: Builder(next(self.header.instructions())).phi(_in_register(load.type)) for load in sources}
        for load, phi in carried.items():
            first, source = self._load_before_loop(load), sources[load]
            following = carried.get(source) or _widened(Builder(source.following), source)
            add_incoming(phi, _widened(Builder(self.entry.terminator), first), self.entry)
            add_incoming(phi, following, self.latch)
        for load, phi in carried.items():
            for user in [each for each in load.users if each.op == Op.ZEXT and each.type == phi.type]:
                user.erase(phi)
            load.erase(phi if phi.type == load.type else Builder(load).resize(phi, load.type.bits))
        is_short = 0 < self.trip_count * len(self.own) <= _MOST_UNROLLED
        if is_short and len(sources) >= _MANY_MOVES and not self.latch.terminator.has_metadata("llvm.loop"):
            control.ask_to_unroll([self.latch])

    def _place(self, load: Value, ahead: bool) -> tuple[Value, types.Type, Polynomial]:
        """Describes what a load reads in this iteration, or in the next."""
        base, terms, offset = addresses.split(self.module, load.operand(0))
        scaled = (_product(self.expand(index, ahead), _number(stride)) for index, stride in terms)
        return base, load.type, _sum(_number(offset), *scaled)

    def _expand(self, value: Value, ahead: bool) -> Polynomial:
        itself, op = frozenset({((value,), 1)}), value.op
        if (number := value.signed_constant) is not None:
            return _number(number)
        if value.type.bits == 64 and (variable := self.steps.get(value)) and variable.step:
            return _sum(itself, self.expand(variable.step, False)) if ahead else itself
        is_sum = op == Op.ADD or (op == Op.OR and llvm.GetIsDisjoint(value))
        shift = value.operand(1).constant if op == Op.SHL else None
        if value.type.bits == 64 and (is_sum or op in (Op.SUB, Op.MUL) or shift in range(1, 64)):
            a, b = (self.expand(each, ahead) for each in value.operands)
            if op in (Op.MUL, Op.SHL):
                return _product(a, _number(1 << shift) if shift else b)
            return _sum(a, b if is_sum else _product(b, _number(-1)))
        if value in self.own:
            raise _NotPolynomial
        return itself

    def _first(self, value: Value) -> Value:
        """Computes, before the loop, what a part of an address is in the first iteration."""
        if value not in self.own:
            return value
        if value in self.steps:
            return self.steps[value].first
        return speculate(Builder(self.entry.terminator), value, self.first)

    def _load_before_loop(self, load: Value) -> Value:
        """If the first iteration may never get to the load, this one is made only if it is inside its slice."""
        array, size = (
            self.slices[addresses.split(self.module, load.operand(0)).base],
            self.module.stored_size(load.type),
        )
        address, builder = self.first(load.operand(0)), Builder(self.entry.terminator)
        builder.take_line_of(load)
        if self.trip_count:
            return builder.load(load.type, address, load.alignment)
        address = builder.freeze(address)
        is_inside = builder.compare(Compare.ULT, array.index_of(builder, address), array.length)
        return part_of(builder, fetch(builder, address, size, is_inside), 0, load.type, size)


def _in_register(kind: types.Type) -> types.Type:
    """A narrow integer is carried as a word, which spares masking it in every iteration."""
    return types.integer(32) if 0 < kind.bits < 32 else kind


def _widened(builder: Builder, value: Value) -> Value:
    return value if _in_register(value.type) == value.type else builder.resize(value, 32)


def _number(value: int) -> Polynomial:
    return _collected([((), value)])


def _sum(*parts: Polynomial) -> Polynomial:
    return _collected(list(itertools.chain(*parts)))


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([(tuple(sorted(x + y)), p * q) for x, p in a for y, q in b])


def _collected(terms: list[tuple[tuple[Value, ...], int]]) -> Polynomial:
    totals = collections.Counter[tuple[Value, ...]]()
    for factors, coefficient in terms:
        totals[factors] += coefficient
    if len(totals) > _MOST_TERMS or any(len(factors) > _MOST_TERMS for factors in totals):
        raise _NotPolynomial
    return frozenset((factors, total % 2**64) for factors, total in totals.items() if total % 2**64)
