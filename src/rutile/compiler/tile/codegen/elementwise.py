"""The code of the operations that make tiles, move their elements, or apply a function to each element."""

from __future__ import annotations

import functools
import math

from rutile.bundle.targets import VULKAN
from rutile.compiler.llvm.values import Compare, Op, Value, constant, undefined
from rutile.compiler.tile.codegen import shared_memory
from rutile.compiler.tile.codegen.emitter import Emitter, Registers
from rutile.compiler.tile.codegen.shared_memory import SharedMemory
from rutile.compiler.tile.ir import layouts
from rutile.compiler.tile.ir import operations as ops
from rutile.compiler.tile.ir.elements import OWNER, PROBE, VALID
from rutile.compiler.tile.ir.types import embedding

Rows = dict[int, tuple[Value, ...]]
"""The arguments of a function of elements at each of a thread's positions."""


def _positions(tile: ops.TileOperation) -> list[int]:
    return layouts.registers(tile.assigned_layout, tile.type.size)


def splat(emitter: Emitter, tile: ops.Splat) -> Registers:
    return dict.fromkeys(_positions(tile), tile.type.from_word(emitter.builder, tile.bits))


def iota(emitter: Emitter, tile: ops.Iota) -> Registers:
    own = emitter.thread_part(tile.assigned_layout)
    return {position: emitter.builder.binary(Op.ADD, own, constant(32, position)) for position in _positions(tile)}


def view(emitter: Emitter, tile: ops.View) -> Registers:
    values = emitter.registers[tile.source]
    return {position: values[tile.onto(position)] for position in _positions(tile)}


def concat(emitter: Emitter, tile: ops.Concat) -> Registers:
    first, second, layout = emitter.registers[tile.first], emitter.registers[tile.second], tile.assigned_layout
    bit, onto = tile.type.axis_bits(tile.axis)[-1], embedding(tile.shape, tile.first.shape)
    if bit not in layout:
        return {p: (second if p & bit else first)[onto(p)] for p in _positions(tile)}
    is_second = emitter.has_bit(layout, bit)
    return {p: emitter.builder.select(is_second, second[onto(p)], first[onto(p)]) for p in _positions(tile)}


def choose(emitter: Emitter, tile: ops.Choose) -> Registers:
    if_true, if_false = emitter.registers[tile.if_true], emitter.registers[tile.if_false]
    return {p: emitter.builder.select(tile.condition, if_true[p], if_false[p]) for p in _positions(tile)}


def opaque(emitter: Emitter, tile: ops.Opaque) -> Registers:
    """XORs each word with a zero, which it makes from the top bits of the size of shared memory.

    A Vulkan driver knows that size, so there it is made from the block's place along y, which tiles do not use.
    """
    builder, kind, values = emitter.builder, tile.type, emitter.registers[tile.source]
    if kind.is_tuple:
        return values
    name, first_zero = ("block_y", 0) if emitter.plan.target.vendor == VULKAN else ("dynamic_shared_size", 20)
    top = builder.binary(Op.LSHR, emitter.call(name, emitter.word), constant(32, first_zero + tile.number % 12))
    zero = builder.binary(Op.SUB, constant(32, 0), top)  # Now none of its bits is known.
    positions = sorted(values)
    words = [builder.binary(Op.XOR, word, zero) for word in emitter.pack(kind, [values[each] for each in positions])]
    return dict(zip(positions, emitter.unpack(kind, words, len(positions)), strict=False))


def extract(emitter: Emitter, tile: ops.Extract) -> Registers:
    builder, source = emitter.builder, tile.source
    start = constant(32, 0)
    for axis, piece in enumerate(tile.piece):
        step = constant(32, tile.shape[axis] * math.prod(source.shape[axis + 1 :]))
        start = builder.binary(Op.ADD, start, builder.binary(Op.MUL, piece, step))
    onto, held = embedding(tile.shape, source.shape), source.assigned_layout
    reader = tile.assigned_layout.then(onto)
    place = layouts.for_exchange(source.type, held, reader, emitter.plan.lane_bits)
    memory = shared_memory.publish(emitter, tile.scratch, source.type, place, held, emitter.registers[source])
    start = builder.binary(Op.AND, start, constant(32, source.type.size - 1))
    return {position: memory.read_one(reader, onto(position), start) for position in _positions(tile)}


def to_scalar(emitter: Emitter, operation: ops.ToScalar) -> list[Value]:
    kind, element = operation.type, emitter.registers[operation.source][0]
    if emitter.plan.is_specialized:
        # Every lane has the same value. Unless a shuffle shows that, ptxas serialises products under a branch on it.
        from_first_lane = [
            emitter.call("shuffle_idx", emitter.word, [constant(32, -1), word, constant(32, 0)])
            for word in emitter.pack(kind, [element])
        ]
        (element,) = emitter.unpack(kind, from_first_lane, 1)
    elif emitter.plan.target.vendor == VULKAN:  # Otherwise a branch on it would put the whole kernel in lockstep.
        words = [emitter.call("same_in_block", emitter.word, [word]) for word in emitter.pack(kind, [element])]
        (element,) = emitter.unpack(kind, words, 1)
    word = kind.to_word(emitter.builder, element)
    emitter.plan.program.replace_scalar(operation.anchor, word)
    return [word]


def map_elements(emitter: Emitter, tile: ops.Map) -> Registers:
    rows = _rows(emitter, tile)
    if tile.probes_first:
        _report_first_panic(emitter, tile, rows)
    elif not tile.function.is_pure:
        return _apply_with_flags(emitter, tile, rows, tile.mask)
    # Equal arguments, as after a broadcast, are computed once. Without flags, a panic just gives zero.
    flags = constant(32, 0) if tile.probes_first else None
    results = {row: tile.function.apply(emitter.builder, row, flags) for row in dict.fromkeys(rows.values())}
    return {position: results[row] for position, row in rows.items()}


def pointer_access(emitter: Emitter, tile: ops.PointerAccess) -> Registers:
    values, layout = _apply_with_flags(emitter, tile, _rows(emitter, tile), None), tile.assigned_layout
    if tile.scratch is None:
        return values
    place = layouts.for_exchange(tile.type, layout, layout, emitter.plan.lane_bits)
    memory = SharedMemory(emitter, tile.type, emitter.address_of(tile.scratch), place)
    emitter.barrier()
    with emitter.only_if(emitter.is_owner(layout)):
        memory.write(layout, values)
    emitter.barrier()
    return memory.read(layout)


def _rows(emitter: Emitter, tile: ops.Map | ops.PointerAccess) -> Rows:
    arguments = [emitter.registers[argument] for argument in tile.arguments]
    return {position: tuple(values[position] for values in arguments) for position in _positions(tile)}


def _apply_with_flags(
    emitter: Emitter, tile: ops.Map | ops.PointerAccess, rows: Rows, mask: ops.Tile | None
) -> Registers:
    builder, results = emitter.builder, {}
    owner = builder.select(emitter.is_owner(tile.assigned_layout), constant(32, OWNER), constant(32, 0))
    for position, row in rows.items():
        valid = builder.resize(emitter.registers[mask][position], 32) if mask else constant(32, VALID)
        results[position] = tile.function.apply(builder, row, builder.binary(Op.OR, owner, valid))
    return results


def _report_first_panic(emitter: Emitter, tile: ops.Map, rows: Rows) -> None:
    """Probes all elements, and only if one would panic looks for the first that is not padding, and reports that."""

    def would_panic(row: tuple[Value, ...]) -> Value:
        answer = tile.type.to_word(emitter.builder, tile.function.apply(emitter.builder, row, constant(32, PROBE)))
        return emitter.builder.compare(Compare.NE, answer, constant(64, 0))

    probes = [would_panic(row) for row in dict.fromkeys(rows.values())]
    with emitter.only_if(functools.reduce(lambda a, b: emitter.builder.binary(Op.OR, a, b), probes)):
        builder, is_found = emitter.builder, constant(1, 0)
        chosen = [undefined(value.type) for value in next(iter(rows.values()))]
        for position, row in reversed(rows.items()):
            counts = would_panic(row)
            if tile.mask:
                counts = builder.binary(Op.AND, counts, builder.resize(emitter.registers[tile.mask][position], 1))
            chosen = [builder.select(counts, value, earlier) for value, earlier in zip(row, chosen, strict=True)]
            is_found = builder.binary(Op.OR, is_found, counts)
        with emitter.only_if(is_found):
            tile.function.apply(emitter.builder, chosen)
