"""Reductions and scans: first within a thread, then across lanes by shuffles, then across warps in shared memory.

The shuffles follow a butterfly, so every lane ends with the result, unless the reduction spreads its lines over them.
"""

from __future__ import annotations

import functools

from rutile.compiler.llvm.values import Value, constant
from rutile.compiler.tile.codegen import shared_memory
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.ir.elements import OWNER, VALID, Role
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, subsets
from rutile.compiler.tile.ir.operations import Reduce, Scan
from rutile.compiler.tile.ir.types import embedding
from rutile.compiler.tile.passes.scratch import reduction_steps, scan_stretches


class PartialResults:
    """What is left of a reduction after each warp has done its part, and how the warps then exchange it."""

    def __init__(self, emitter: Emitter, tile: Reduce) -> None:
        self.emitter, self.tile, lane_bits = emitter, tile, emitter.plan.lane_bits
        self.steps = reduction_steps(tile, lane_bits)
        self.type = self.steps.partial
        every_bit = bits_of(tile.source.type.size - 1)
        kept = [bit for bit in every_bit if bit not in self.steps.within_warp]
        self._shrink = LinearLayout(1 << kept.index(bit) if bit in kept else 0 for bit in every_bit)
        self._onto_result = LinearLayout(kept).then(embedding(tile.source.shape, tile.shape))
        self._remaining = [self._shrink(bit) for bit in self.steps.across_warps]

        self._spread = tile.spread(tile.source.assigned_layout)
        self.written = self._spread.then(self._shrink)
        # They are read with the bits that remain to be reduced in the lanes that are now free.
        waiting = [bit for bit in self._remaining if bit in self.written[lane_bits:]]
        lanes = [bit or (waiting.pop(0) if waiting else 0) for bit in self.written[:lane_bits]]
        self.read = LinearLayout([*lanes, *(0 if bit in self._remaining else bit for bit in self.written[lane_bits:])])

    def compute(self) -> Registers:
        """Reduces within the warp."""
        emitter, tile, held = self.emitter, self.tile, self.tile.source.assigned_layout
        values, bits = emitter.registers[tile.source], self.steps.within_warp
        if traded := {bit: line for bit, line in zip(held, self._spread, strict=True) if bit != line}:
            values = _combine(emitter, tile, held, values, [bit for bit in bits if bit not in held])
            for bit, line in traded.items():
                values = _trade(emitter, tile, values, bit, line)
            bits = [bit for bit in bits if bit in held and bit not in traded]
        values = _combine(emitter, tile, held, values, bits)
        return {self._shrink(position): value for position, value in values.items()}

    def combine(self, partial: Registers) -> Registers:
        """Gives the result from the partial results as they were read."""
        values = _combine(self.emitter, self.tile, self.read, partial, self._remaining)
        return {self._onto_result(position): value for position, value in values.items()}


def reduce(emitter: Emitter, tile: Reduce) -> Registers:
    partial = PartialResults(emitter, tile)
    values = partial.compute()
    if partial.steps.across_warps:
        values = shared_memory.exchange(emitter, tile.scratch, partial.type, values, partial.written, partial.read)
    return partial.combine(values)


def _combine(emitter: Emitter, tile: Reduce, layout: LinearLayout, values: Registers, bits: list[int]) -> Registers:
    """Reduces along some bits of the position, which number registers or lanes."""
    builder, function = emitter.builder, tile.function
    commutes = function.role == Role.COMMUTES
    for bit in sorted(bits, key=lambda bit: bit in layout) if commutes else bits:
        if bit not in layout:
            values = {
                p: function.apply(builder, [value, values[p | bit]]) for p, value in values.items() if not p & bit
            }
            continue
        is_upper = None if commutes else emitter.has_bit(layout, bit)
        combined = {}
        for position, mine in values.items():
            theirs = emitter.shuffle(tile.type, mine, 1 << layout.index(bit))
            if is_upper:
                mine, theirs = builder.select(is_upper, theirs, mine), builder.select(is_upper, mine, theirs)
            combined[position] = function.apply(builder, [mine, theirs])
        values = combined
    return values


def _trade(emitter: Emitter, tile: Reduce, values: Registers, bit: int, line: int) -> Registers:
    """Reduces along a bit of the lanes. Of each two lines that differ in another bit, each lane finishes one."""
    builder, layout, combined = emitter.builder, tile.source.assigned_layout, {}
    is_upper = emitter.has_bit(layout, bit)
    for position in (each for each in values if not each & line):
        lower, upper = values[position], values[position | line]
        theirs = emitter.shuffle(tile.type, builder.select(is_upper, lower, upper), 1 << layout.index(bit))
        combined[position] = tile.function.apply(builder, [builder.select(is_upper, upper, lower), theirs])
    return combined


def scan(emitter: Emitter, tile: Scan) -> Registers:
    """Doubles the scanned stretches bit by bit, as Sklansky's network does, and keeps each stretch's total."""
    builder, layout = emitter.builder, tile.assigned_layout
    values = totals = emitter.registers[tile.source]

    @functools.cache
    def combine(before: Value, after: Value, flags: Value | None = None) -> Value:
        return tile.function.apply(builder, [before, after], flags)

    @functools.cache
    def pick(is_upper: Value, if_later: Value, if_earlier: Value) -> Value:
        return builder.select(is_upper, *((if_earlier, if_later) if tile.is_reversed else (if_later, if_earlier)))

    for bit in tile.type.axis_bits(tile.axis):
        if bit not in layout:
            earlier, later = (bit, 0) if tile.is_reversed else (0, bit)
            values = {p: combine(totals[p ^ bit], value) if p & bit == later else value for p, value in values.items()}
            totals = {p: combine(totals[p & ~bit | earlier], totals[p & ~bit | later]) for p in totals}
            continue
        theirs, upper = _neighbours(emitter, tile, totals, bit), emitter.has_bit(layout, bit)
        # Every thread computes the next values, but the earlier threads drop them, so there it must not panic.
        flags = None if tile.function.is_pure else pick(upper, constant(32, VALID | OWNER), constant(32, 0))
        values = {p: pick(upper, combine(theirs[totals[p]], value, flags), value) for p, value in values.items()}
        totals = {p: combine(pick(upper, theirs[own], own), pick(upper, own, theirs[own])) for p, own in totals.items()}
    return values


def _neighbours(emitter: Emitter, tile: Scan, totals: Registers, bit: int) -> dict[Value, Value]:
    """Gives, for the total of each of a thread's stretches, that of the thread that differs in `bit`."""
    layout = tile.assigned_layout
    own, index = [totals[position] for position in subsets(scan_stretches(tile, bit).span)], layout.index(bit)
    if index < emitter.plan.lane_bits:
        return {value: emitter.shuffle(tile.type, value, 1 << index) for value in dict.fromkeys(own)}
    threads, slots = LinearLayout.identity(1 << len(layout)), tile.type.with_shape([len(own) << len(layout)])
    by_slot = {number << len(layout): value for number, value in enumerate(own)}
    memory = shared_memory.publish(emitter, tile.scratch, slots, LinearLayout.identity(slots.size), threads, by_slot)
    return {value: memory.read_one(threads, slot | 1 << index) for slot, value in by_slot.items()}
