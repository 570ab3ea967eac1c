"""Runs a loop that has bounds checks up to four iterations at a time, with all their loads in flight together.

A check is an exit from its loop. LLVM does not unroll such a loop, and no load may start before the checks ahead of it,
so each iteration would wait for memory in turn. This pass unrolls the loop, and hoists its loads under predicates:

    ahead         for each iteration, its loads from read-only slices, if they are in bounds; and whether it exits
    iteration 0   if it exits, go to the last iteration; otherwise do the rest of its work
    ..
    iteration 3   the same, and then ahead again

The last iteration is the loop's own code, so it ends or panics just as that would, after all the effects before it.

Shuffles go ahead too, all or none, if the kernel's proof has shown that the whole warp makes each of them together.
"""

from __future__ import annotations

import collections
import functools
import itertools
from typing import NamedTuple

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, loops, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.analysis.induction import unextended, variables
from rutile.compiler.analysis.symbols import WrappingPolynomials
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant
from rutile.compiler.simt.opt.read_only import Slice, fetch, is_number, part_of, read_only_slices
from rutile.compiler.simt.opt.speculation import both, inputs, is_speculatable, speculate

_MOST_ITERATIONS, _MOST_WORDS, _MOST_INSTRUCTIONS = 4, 32, 160
"""The limits for a batch's iterations and for the registers that its loads fill, and for the size of one iteration."""
_SIZES = (1, 2, 4, 8, 16)
_MOST_BYTES = 1 << 21
"""The limit for the constant in an address."""

_Conditions = tuple[tuple[Value, bool], ...]
"""The tests of the `if`s in an iteration that lead somewhere, outermost first, with the values that do."""


class _Load(NamedTuple):
    """What one instruction fetches: the part of one aligned piece of an element that the loop uses."""

    array: Slice
    terms: addresses.Terms
    """The element's index is the sum of these values, each times its factor. A pointer stands for its own index."""
    offset: int
    size: int
    conditions: _Conditions


class _Exit(NamedTuple):
    """A branch out of a loop. `stays` is the value of its test that keeps a thread in the loop."""

    block: Block
    test: Value
    stays: bool
    is_check: bool
    conditions: _Conditions


def batch_loads(module: Module, kernel: Kernel, lengths_fit: bool) -> list[bool]:
    """Batches each loop that gains by it, and tells of each whether a thread walks along a row of its own.

    `lengths_fit` means that lengths have 32 bits.
    """
    function, slices = module.get(intrinsics.KERNEL), read_only_slices(module, kernel)
    if not slices or not ControlFlow(function).bodies:
        return []
    module.run("function(simplifycfg,loop-simplify,lcssa)")
    flow = ControlFlow(function)
    headers = loops.simple_innermost(flow)
    is_proven = bool(kernel.launch.proven_for) and not kernel.launch.trusts
    chosen = [loop for header in headers if (loop := _Loop(module, flow, header, slices, is_proven)).is_profitable()]
    walks = [loop.walks_a_row() for loop in chosen]
    for loop in reversed(chosen):  # Building one erases its variables, from which a later loop may start.
        _Batch(loop, 32 if lengths_fit else 64).build()
    intrinsics.declare_effects(module)
    module.run("function(simplifycfg,adce)")
    return walks


class _Loop:
    """The analysis of a loop: its exits, its loads, and which of its values can be computed ahead."""

    def __init__(
        self, module: Module, flow: ControlFlow, header: Block, slices: dict[Value, Slice], is_proven: bool
    ) -> None:
        self.module, self._slices, self._flow, body = module, slices, flow, flow.bodies[header]
        self.header, self.blocks = header, [block for block in flow.order if block in body]
        (self.latch,), (self.entry,) = flow.latches(header), set(flow.predecessors[header]) - body
        self._certain = [block for block in self.blocks if flow.dominates(block, self.latch)]
        self.instructions = [each for block in self.blocks for each in block.instructions()]
        self.own, self.variables = set(self.instructions), variables(header, body)
        certain = (each for block in self._certain for each in block.instructions())
        self.shuffles = [each for each in certain if is_proven and _is_full_shuffle(each)]
        self.loads = self._loads()
        """For each load, what is fetched for it, and its offset in that."""
        self.depths = self._depths()
        """For each value that can be computed ahead, the length of the chain of loads that it waits for."""
        self.loads = {each: load for each, load in self.loads.items() if each in self.depths}
        self.exits = [
            _Exit(block, block.terminator.operand(0), ways[0] in body, flow.is_check(block), self._conditions(block))
            for block in self.blocks
            if block.terminator.op == Op.BR and not body.issuperset(ways := flow.successors[block])
            if block in self._certain or (flow.is_check(block) and self._has_one_way_to(block))
        ]
        self.exits = [e for e in self.exits if all(t in self.depths or t not in self.own for t in _tests(e))]
        """The exits that can be tested ahead. Any other stays where it is."""
        words = sum(max(load.size // 4, 1) for load in {load for load, _ in self.loads.values()})
        most = 2 if self.shuffles else _MOST_ITERATIONS  # A warp that shares its work gains more from other warps.
        self.iterations = min(most, _MOST_WORDS // words) if words else 0

    def exits_after(self, loads: int) -> list[_Exit]:
        """Gives the exits whose tests wait for a chain of this many loads."""
        return [each for each in self.exits if max(self.depths.get(test, 0) for test in _tests(each)) == loads]

    def is_foreseen(self) -> bool:
        """Tells whether checks serve several loads each, and can all be tested before any load.

        A load that would surely be made needs no test of its own, and keeps its address.
        """
        body = set(self.blocks)
        leaving = {block for block in body if not body.issuperset(self._flow.successors[block])}
        places = (each.operand(0) for each in self.loads)
        return (
            leaving == {each.block for each in self.exits_after(0)}
            and 0 < sum(each.is_check for each in self.exits) < len({load for load, _ in self.loads.values()})
            and all(each.block in self._certain for each in self.loads)
            and all(each not in self.own or self.depths.get(each) == 0 for each in places)
        )

    def _conditions(self, block: Block) -> _Conditions:
        body = self._flow.bodies[self.header]
        found = (each for each in self._flow.decisions(block) if body.issuperset([each[0], *each[0].successors]))
        return tuple((test, holds) for _, test, holds in found)[::-1]

    def _has_one_way_to(self, block: Block) -> bool:
        """Tells whether an iteration that meets a block's conditions surely comes to it, unless it leaves the loop."""
        if block in self._certain:
            return True
        before, *others = self._flow.predecessors[block]
        return not others and before.terminator.op == Op.BR and self._has_one_way_to(before)

    def walks_a_row(self) -> bool:
        """Tells whether an index is a variable of the loop, where a column's would be a multiple of one."""
        indices = (addresses.offset_from(index)[0] for load, _ in self.loads.values() for index, _ in load.terms)
        return any(unextended(addresses.offset_from(unextended(each))[0]) in self.variables for each in indices)

    def _chases_loads(self) -> bool:
        """Tells whether an address waits for a load of the iteration before, so that nothing could start sooner."""

        def computed_from(value: Value) -> list[Value]:
            return (
                inputs(value) if value in self.own and value not in self.variables and value not in self.loads else []
            )

        indices = (index for load, _ in self.loads.values() for index, _ in load.terms)
        return any(each in self.variables and self.depths[each] for each in reached(indices, computed_from))

    def _is_ready(self, shuffle: Value) -> bool:
        """Tells whether a shuffle waits for no load. A load that is skipped would give other lanes a zero."""
        return self.depths.get(shuffle) == 0

    def is_profitable(self) -> bool:
        """Tells whether the loop can be batched, and has something that keeps LLVM from doing as well.

        A search, which ends by what it loads, would waste loads.
        """
        flow, body = self._flow, set(self.blocks)
        leaving = [block for block in self.blocks if not body.issuperset(flow.successors[block])]
        checks = (each.test for each in self.exits if each.is_check)
        has_checks = any(test.op != Op.ICMP or test.operand(1).constant is None for test in checks)
        indices = [index for load, _ in self.loads.values() for index, _ in load.terms if index in self.own]
        has_no_count = any(index.type.is_pointer for index in indices)  # As for `step_by` of a slice's iterator.
        is_guarded = any(load.conditions for load, _ in self.loads.values())  # ptxas moves no load over a branch.
        return (
            self.iterations > 1
            and len(self.instructions) <= _MOST_INSTRUCTIONS
            and bool(indices)
            and (has_checks or has_no_count or is_guarded or any(self.depths[each] > 1 for each in self.loads))
            and len(self.entry.successors) == 1
            and not self.latch.terminator.has_metadata("llvm.loop")
            and {block for block in leaving if not flow.is_check(block)} <= {e.block for e in self.exits_after(0)}
            and not self._chases_loads()
            and all(
                self._is_ready(each) if each in self.shuffles else _can_be_copied(each) for each in self.instructions
            )
        )

    def _loads(self) -> dict[Value, tuple[_Load, int]]:
        """Finds the loads from pieces of elements, and joins those from the same piece."""
        pieces = collections.defaultdict[tuple[Slice, addresses.Terms, int], dict[Value, int]](dict)
        for each in self.instructions:
            if each.op == Op.LOAD and (found := self._element(each)):
                array, terms, offset = found
                pieces[array, terms, offset // array.piece][each] = offset
        loads: dict[Value, tuple[_Load, int]] = {}
        for (array, terms, _), offsets in pieces.items():
            first, last = min(offsets.values()), max(at + self._size(each) - 1 for each, at in offsets.items())
            size = next(size for size in _SIZES if first // size == last // size)
            own, *others = (self._conditions(each.block) for each in offsets)
            shared = tuple(each for each in own if all(each in other for other in others))
            load = _Load(array, terms, first - first % size, size, shared)
            loads |= {each: (load, at - load.offset) for each, at in offsets.items()}
        return loads

    def _size(self, load: Value) -> int:
        return self.module.stored_size(load.type)

    def _element(self, load: Value) -> tuple[Slice, addresses.Terms, int] | None:
        """Gives the slice, the terms of the element's index, and the offset in that element, of a read-only load."""
        (base, terms, offset), size = addresses.split(self.module, load.operand(0)), self._size(load)
        root, *others = memory.roots(base) or [base]
        if (
            others
            or not (array := self._slices.get(root))
            or memory.synchronises(load)
            or not is_number(load.type, size)
        ):
            return None
        if base != root and addresses.Alignments(self.module).of(base) % array.stride:
            return None
        if array.piece % size or offset % size or any(step % array.stride or i.type.bits != 64 for i, step in terms):
            return None
        whole, offset = divmod(offset, array.stride)
        start = [(constant(64, whole), 1), (base, 1)][: 1 + (base != root)]
        return array, (*((index, step // array.stride) for index, step in terms), *start), offset

    def _depths(self) -> dict[Value, int]:
        """Finds the values that can be computed ahead, with the length of the chain of loads that each waits for."""

        def parts(value: Value) -> list[Value]:
            if value in self.variables:
                return [self.variables[value].following]
            if value not in self.loads:
                return inputs(value)
            return [part for part, _ in (*self.loads[value][0].terms, *self.loads[value][0].conditions)]

        early = {*self.variables, *self.loads, *self.shuffles, *filter(is_speculatable, self.own)}
        while late := {each for each in early if any(part in self.own and part not in early for part in parts(each))}:
            early -= late
        depths = dict.fromkeys(early, 0)
        ordered = [each for each in self.instructions if each in early]
        for _ in range(2):  # The second pass carries the depths along the back edge, into the variables.
            for each in ordered:
                depths[each] = max((depths.get(part, 0) for part in parts(each)), default=0) + (each in self.loads)
        return depths


def _tests(way_out: _Exit) -> list[Value]:
    return [*(test for test, _ in way_out.conditions), way_out.test]


def _is_full_shuffle(call: Value) -> bool:
    return intrinsics.name_of(call).startswith("shuffle_") and call.arguments[0].constant == (1 << 32) - 1


def _can_be_copied(instruction: Value) -> bool:
    """Tells whether an instruction allows its loop to be batched. One that walks a local array is better unrolled."""
    is_local = instruction.op == Op.GEP and any(root.op == Op.ALLOCA for root in memory.roots(instruction))
    return not is_local and memory.concerns_one_thread(instruction)


class _Batch:
    """Builds the batched form of one loop, in front of the original. Indices into slices have `bits` bits."""

    def __init__(self, loop: _Loop, bits: int) -> None:
        self.loop, self.bits, self.function = loop, bits, loop.entry.terminator.function
        self.is_foreseen, self.ahead = loop.is_foreseen(), Builder.in_new_block(self.function)
        self.state = {variable: self.ahead.phi(variable.type) for variable in loop.variables}
        self.early = functools.cache(self._early)
        self.fetched = functools.cache(self._fetched)
        self.index = functools.cache(self._index)
        self.passes = functools.cache(self._passes)
        self.completes = functools.cache(self._completes)

    def build(self) -> None:
        loop, top, numbers = self.loop, self.ahead.block, range(self.loop.iterations)
        before = control.split_before(loop.entry.terminator)
        before.branch(top)
        last = Builder(loop.entry.terminator)
        remaining = {variable: last.phi(variable.type) for variable in loop.variables}
        shuffled = {shuffle: last.phi(shuffle.type) for shuffle in loop.shuffles}
        for variable, phi in self.state.items():
            add_incoming(phi, loop.variables[variable].first, before.block)
        for number, shuffle in itertools.product(numbers, loop.shuffles):
            self.early(number, shuffle)
        for number, load in sorted(itertools.product(numbers, loop.loads), key=lambda at: loop.depths[at[1]]):
            self.early(number, load)
        depth = max(loop.depths.values()) + 1
        continues = [self.completes(number) if self.is_foreseen else self.passes(number, depth) for number in numbers]

        builder, state = self.ahead, self.state
        for number in numbers:
            following = Builder.in_new_block(self.function)
            start, after = self._iteration(number, state, following.block)
            builder.branch_if(continues[number], start, loop.entry)
            for variable, phi in remaining.items():
                add_incoming(phi, state[variable], builder.block)
            for shuffle, phi in shuffled.items():  # A lane that panics is alone in its last iteration.
                add_incoming(phi, self.early(number, shuffle), builder.block)
            builder, state = following, after
        builder.branch(top)
        for variable, phi in self.state.items():
            add_incoming(phi, state[variable], builder.block)
        self._keep_last_iteration(remaining | shuffled)

    def _iteration(self, number: int, state: dict[Value, Value], then: Block) -> tuple[Block, dict[Value, Value]]:
        """Copies the loop's body but for what was done ahead. Gives its first block, and the variables after it."""
        loop = self.loop
        clones, copies = control.copy_blocks(loop.blocks)
        for block, _, stays, *_ in loop.exits:
            clones[block].terminator.set_operand(0, constant(1, stays))
        llvm.SetSuccessor(clones[loop.latch].terminator, loop.latch.successors.index(loop.header), then)
        for each in loop.instructions:
            if each in state or each in loop.loads or each in loop.shuffles:
                copies[each].erase(known := state[each] if each in state else self.early(number, each))
                copies[each] = known
            elif "noalias.scope.decl" in each.callee_name:
                copies[each].erase()
            else:
                for name in ("alias.scope", "noalias"):  # They may hold within one iteration only.
                    copies[each].set_flag_metadata(name, present=False)
        after = {phi: copies.get(each.following, each.following) for phi, each in loop.variables.items()}
        return clones[loop.header], after

    def _keep_last_iteration(self, remaining: dict[Value, Value]) -> None:
        """Cuts the back edge of the original loop, and starts it from the variables in `remaining`."""
        for variable, phi in remaining.items():
            variable.erase(phi)
        latch, end = self.loop.latch, Builder.in_new_block(self.function)
        end.unreachable()
        llvm.SetSuccessor(latch.terminator, latch.successors.index(self.loop.header), end.block)

    def _passes(self, number: int, depth: int) -> Value:
        """Builds the test that an iteration takes none of its exits that wait for fewer than `depth` loads."""
        loop = self.loop
        if depth:
            return self._stays(number, self.passes(number, depth - 1), loop.exits_after(depth - 1))
        if not number:
            return constant(1, 1)
        # This saves loads past the loop's end. They would be safe all the same.
        ends = [each for each in loop.exits_after(0) if not each.is_check]
        return self._stays(number - 1, self.passes(number - 1, 0), ends)

    def _completes(self, number: int) -> Value:
        """Builds the test that no iteration up to this one takes an exit."""
        return self._stays(number, self.completes(number - 1) if number else constant(1, 1), self.loop.exits)

    def _stays(self, number: int, so_far: Value, exits: list[_Exit]) -> Value:
        """Adds to a test that an iteration takes none of some exits."""
        for each in exits:
            leaves = self._all(number, constant(1, 1), (*each.conditions, (each.test, not each.stays)))
            so_far = both(self.ahead, so_far, leaves, False)
        return so_far

    def _all(self, number: int, so_far: Value, conditions: _Conditions) -> Value:
        for test, holds in conditions:
            so_far = both(self.ahead, so_far, self.early(number, test), holds)
        return so_far

    def _early(self, number: int, value: Value) -> Value:
        """Computes a value of an iteration that may never run."""
        loop = self.loop
        if value not in loop.own:
            return value
        if value in loop.variables:
            return self.early(number - 1, loop.variables[value].following) if number else self.state[value]
        if value not in loop.loads:
            return speculate(self.ahead, value, functools.partial(self.early, number))
        load, offset = loop.loads[value]
        first = next(each for each, (other, _) in loop.loads.items() if other == load)
        if not load.conditions and loop.own.isdisjoint(index for index, _ in load.terms):
            number = 0
        return part_of(self.ahead, self.fetched(number, first), offset, value.type, loop.module.stored_size(value.type))

    def _fetched(self, number: int, instruction: Value) -> list[Value]:
        """Builds a predicated load, and gives its words. They are zero if the element is outside its slice.

        If lengths have 32 bits, then so has any index whose element is used, and the low half serves.
        """
        (array, _, offset, size, conditions), within = self.loop.loads[instruction]
        builder = self.ahead
        if self.is_foreseen:
            address, is_made = self.early(number, instruction.operand(0)), self.completes(number)
            builder.take_line_of(instruction)
            return fetch(builder, builder.offset(address, -within), size, is_made)
        first, index = self.index(0, instruction), self.index(number, instruction)
        is_reached = self._all(number, self.passes(number, self.loop.depths[instruction]), conditions)
        builder.take_line_of(instruction)
        is_inside = builder.compare(Compare.ULT, index, builder.resize(array.length, self.bits))
        place, low = builder.resize(index, 64), WrappingPolynomials(bits=32)
        distance = (low.of(index) - low.of(first)).wrapped(32).constant
        walks = self.bits == 32 and self.loop.depths[instruction] == 1
        if walks and distance is not None and 0 <= distance * array.stride < _MOST_BYTES:
            # All count from the first, which may be a little before the slice.
            place, offset = builder.cast(Op.SEXT, first, place.type), offset + distance * array.stride
        element = builder.gep(types.byte_array(array.stride), array.address, [place])
        return fetch(builder, builder.offset(element, offset), size, both(builder, is_reached, is_inside))

    def _index(self, number: int, instruction: Value) -> Value:
        (array, terms, *_), _ = self.loop.loads[instruction]
        builder, index = self.ahead, constant(self.bits, 0)
        parts = [(self.early(number, each), factor) for each, factor in terms]
        builder.take_line_of(instruction)
        for each, factor in parts:
            place = array.index_of(builder, each) if each.type.is_pointer else each
            term = builder.binary(Op.MUL, builder.resize(place, self.bits), constant(self.bits, factor))
            index = builder.binary(Op.ADD, index, term)
        return index
