"""Models reads from tables: constant arrays, and local arrays that are written once."""

from __future__ import annotations

import math

from rutile.compiler.analysis import memory
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.constants import AGGREGATES, read_data, split_address
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.safety.algebra.terms import NodeKind, Terms, number

_MAX_BYTES = 1 << 16
_MAX_ENTRIES = 128
"""Of a local array."""


def constant_bytes(facts: KernelFacts, root: Value) -> bytes | None:
    """Gives the contents of a constant, if they are plain bytes."""
    if root.kind != Kind.GLOBAL or not root.is_read_only or root.is_declaration:
        return None
    if facts.module.size_of(root.value_type) > _MAX_BYTES or not _is_bytes(root.initializer):
        return None
    return read_data(facts.module, root.initializer).content


def _is_bytes(part: Value) -> bool:
    if part.kind in AGGREGATES:
        return all(map(_is_bytes, part.operands))
    return part.kind in (Kind.ZEROS, Kind.UNDEF) or (part.kind == Kind.DATA_ARRAY and part.type.element.bits == 8)


def local_entries(facts: KernelFacts, load: Value, root: Value, places: range) -> list[Value | int] | None:
    """Gives what a local array has at some offsets, if one write fills each, and always comes before a load.

    An entry is the store that wrote it, or the number that was copied there from a constant.
    """
    if root.op != Op.ALLOCA or len(places) > _MAX_ENTRIES or memory.escapes(root):
        return None
    size, entries = facts.module.stored_size(load.type), dict[int, Value | int]()
    for access in (access for access, roots in facts.accesses if access.writes and root in roots):
        write, (base, start) = access.instruction, split_address(facts.module, access.address)
        if base != root or access.size is None:
            return None
        for place in (place for place in places if start - size < place < start + access.size):
            is_inside = start <= place <= start + access.size - size
            if place in entries or not is_inside or not facts.flow.precedes(write, load):
                return None
            if (content := _written_bytes(facts, access)) is not None:
                entries[place] = int.from_bytes(content[place - start :][:size], "little")
            elif write.op == Op.STORE and write.operand(0).type == load.type:
                entries[place] = write
            else:
                return None
    return [entries[place] for place in places] if len(entries) == len(places) else None


def _written_bytes(facts: KernelFacts, access: Access) -> bytes | None:
    """Gives the bytes that an access writes, if they are constant."""
    write, size = access.instruction, access.size or 0
    if write.op == Op.STORE:
        return None if (value := write.operand(0).constant) is None else value.to_bytes(size, "little")
    if write.callee_name.startswith("llvm.memcpy"):
        source, start = split_address(facts.module, write.arguments[1])
        content = constant_bytes(facts, source)
        return content[start : start + size] if content and 0 <= start <= len(content) - size else None
    return None


def places(terms: Terms, offset: Polynomial, room: int) -> range:
    """Gives the values from 0 to `room` that an offset may have."""
    stride = math.gcd(*(coefficient for monomial, coefficient in offset.items() if monomial)) or abs(room) + 1
    low, high = terms.range(offset)
    return range(max(low, offset.get((), 0) % stride), min(high, room) + 1, stride)


def look_up(terms: Terms, entries: list[Polynomial], at: range, offset: Polynomial, bits: int) -> Polynomial:
    """Gives the entry at an offset, where `at` has the offset of each. Elsewhere, any entry will do."""
    index = Polynomial((m, c // at.step) for m, c in (offset - number(at.start)).items())
    if any(entry.atoms for entry in entries):
        result = entries[-1]
        for place, entry in enumerate(entries[:-1]):
            result = terms.choose(terms.equal(index, number(place)), entry, result)
        return result
    unsigned = tuple(entry.get((), 0) % (1 << bits) for entry in entries)
    signed = tuple(entry - (entry >> bits - 1 << bits) for entry in unsigned)
    closest = min(unsigned, signed, key=lambda each: max(each) - min(each))
    if min(closest) == max(closest):
        return number(closest[0])
    return Polynomial.of(terms.add(NodeKind.TABLE, min(closest), max(closest), (index,), detail=closest))
