"""Exchanges between elements whose positions differ in some bits: in registers, by shuffles, or in shared memory."""

from __future__ import annotations

from rutile.compiler.llvm.values import Compare, Op, constant
from rutile.compiler.tile.codegen import shared_memory
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir.linear import LinearLayout, bits_of, log2, subsets
from rutile.compiler.tile.ir.operations import Buffer, Flip, WithScratch
from rutile.compiler.tile.ir.shared import ConvertLayout
from rutile.compiler.tile.ir.types import TileType
from rutile.compiler.tile.passes.scratch import round_bits


def flip(emitter: Emitter, tile: Flip) -> Registers:
    return partners(emitter, tile, tile.assigned_layout, emitter.registers[tile.source], tile.mask)


def convert_layout(emitter: Emitter, tile: ConvertLayout) -> Registers:
    values, old, new = emitter.registers[tile.source], tile.source.assigned_layout, tile.assigned_layout
    if tile.scratch:
        return _convert_in_rounds(emitter, tile, tile.scratch, values)
    for index in layouts.traded_lanes(tile.type, old, new, emitter.plan.lane_bits):
        values = _trade(emitter, tile.type, values, 1 << index, old[index], new[index])
    return values


def _convert_in_rounds(emitter: Emitter, tile: ConvertLayout, buffer: Buffer, values: Registers) -> Registers:
    """Exchanges as large a part of the tile at a time as the buffer holds."""
    bits, rounds = bits_of(tile.type.size - 1), sum(round_bits(tile)[: log2(tile.type.bytes // buffer.size)])
    from_part = LinearLayout(bit for bit in bits if not bit & rounds)
    to_part = LinearLayout(0 if bit & rounds else 1 << from_part.index(bit) for bit in bits)
    kind, result = tile.type.with_shape([1 << len(from_part)]), Registers()
    old, new = tile.source.assigned_layout.then(to_part), tile.assigned_layout.then(to_part)
    for first in subsets(rounds):
        part = {to_part(position): value for position, value in values.items() if position & rounds == first}
        received = shared_memory.exchange(emitter, buffer, kind, part, old, new)
        result |= {first | from_part(position): value for position, value in received.items()}
    return result


def _trade(emitter: Emitter, kind: TileType, values: Registers, lane: int, was: int, now: int) -> Registers:
    """Has a bit of the lane's number stand for the position `now` in place of `was`, which then numbers registers.

    The two lanes hold a square of 2 x 2 for each pair of registers. To transpose it, they swap its other diagonal.
    """
    builder, result = emitter.builder, Registers()
    is_upper = builder.compare(Compare.NE, builder.binary(Op.AND, emitter.lane, constant(32, lane)), constant(32, 0))
    positions, count = sorted(position for position in values if not position & now), 32 // kind.element_bits
    for start in range(0, len(positions), count):
        group = positions[start : start + count]
        (low,), (high,) = (emitter.pack(kind, [values[position | bit] for position in group]) for bit in (0, now))
        operands = [constant(32, -1), builder.select(is_upper, low, high), constant(32, lane)]
        other = emitter.call("shuffle_bfly", emitter.word, operands)
        for bit, word in ((0, builder.select(is_upper, other, low)), (was, builder.select(is_upper, high, other))):
            result |= zip([position | bit for position in group], emitter.unpack(kind, [word], len(group)), strict=True)
    return dict(sorted(result.items()))


def partners(emitter: Emitter, tile: WithScratch, layout: LinearLayout, values: Registers, mask: int) -> Registers:
    """Gives, at each position, the element whose position is that one XORed with `mask`."""
    threads = sum(1 << index for index, bit in enumerate(layout) if bit & mask)
    if threads >> emitter.plan.lane_bits:
        values = _from_another_warp(emitter, tile, values, threads)
    elif threads:
        shuffled = {value: emitter.shuffle(tile.type, value, threads) for value in dict.fromkeys(values.values())}
        values = {position: shuffled[value] for position, value in values.items()}
    return {position: values[position ^ (mask & ~layout.span)] for position in values}


def _from_another_warp(emitter: Emitter, tile: WithScratch, values: Registers, threads: int) -> Registers:
    """Gives the registers of the thread whose number is this one's XORed with `threads`.

    If the scratch buffer cannot hold them all, they go in several rounds.
    """
    assert tile.scratch is not None
    plan, positions = emitter.plan, list(values)
    count = min(tile.scratch.size // (plan.threads * tile.type.element_bytes), len(values))
    kind = tile.type.with_shape([count * plan.threads])
    place = LinearLayout.identity(kind.size)
    layout = layouts.blocked(place, layouts.VECTOR_BYTES // kind.plane.element_bytes, plan.thread_bits)
    slots, received = layouts.registers(layout, kind.size), Registers()
    for start in range(0, len(positions), count):
        sent = dict(zip(slots, positions[start : start + count], strict=True))
        memory = shared_memory.publish(
            emitter, tile.scratch, kind, place, layout, {slot: values[position] for slot, position in sent.items()}
        )
        theirs = memory.read(layout, layout(threads))
        received |= {position: theirs[slot] for slot, position in sent.items()}
    return received
