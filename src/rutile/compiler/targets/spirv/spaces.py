"""Finds which memory each pointer is in, since SPIR-V has no pointer that can be in any.

A pointer to global memory is its device address. One to shared or local memory is an offset, which is held in 32 bits
while nothing else can be in its place. Otherwise a tag in the upper half tells it from any device address, and an
access tests the tag.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

from rutile.compiler.analysis import memory
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.targets.spirv import calls
from rutile.compiler.targets.spirv.numbers import Number


class Space(enum.Flag):
    GLOBAL = enum.auto()
    SHARED = enum.auto()
    LOCAL = enum.auto()
    NULL = enum.auto()
    UNKNOWN = enum.auto()
    """Stands for an address that was loaded, or made from a number."""


TAGS = {Space.SHARED: 0x4000_0000 << 32, Space.LOCAL: 0x2000_0000 << 32}
_MARKERS = {f"spirv.in_{name}": Space[name.upper()] for name in ("global", "shared", "local")}
_ADDRESS_OPERANDS = {Op.LOAD: 0, Op.STORE: 1, Op.ATOMICRMW: 0, Op.CMPXCHG: 0}


def accesses(module: Module) -> Iterator[Value]:
    return (each for each in module.instructions() if each.op in _ADDRESS_OPERANDS)


def address_of(access: Value) -> Value:
    return access.operand(_ADDRESS_OPERANDS[access.op])


def assumed(builder: Builder, address: Value, space: Space) -> Value:
    """Gives the same address, with the promise that it is in a space."""
    return calls.native(builder, f"spirv.in_{str(space.name).lower()}", types.pointer(), [address])


class Spaces:
    """The spaces that each pointer may be in. Changes outdate it."""

    def __init__(self) -> None:
        self._known: dict[Value, Space] = {}

    def of(self, pointer: Value) -> Space:
        if pointer not in self._known:
            if (op := pointer.op) == Op.GEP:
                found = self.of(pointer.operand(0))
            else:
                found = Space(0)
                for each in memory.derivation(pointer) if op in (Op.PHI, Op.SELECT, Op.FREEZE) else [pointer]:
                    found |= _space_of_root(each)
            self._known[pointer] = found
        return self._known[pointer]

    def accessed_by(self, access: Value) -> Space:
        """Gives the space of an access. One through a pointer that is null or undefined is never reached."""
        return self.of(address_of(access)) & ~Space.NULL or Space.LOCAL


def _space_of_root(value: Value) -> Space:
    op, kind = value.op, value.kind
    if op in (Op.GEP, Op.PHI, Op.SELECT, Op.FREEZE) or kind in (Kind.UNDEF, Kind.POISON):
        return Space(0)
    if kind == Kind.NULL:
        return Space.NULL
    if op == Op.ALLOCA:
        return Space.LOCAL
    if memory.is_shared(value):
        return Space.SHARED
    if kind != Kind.INSTRUCTION or (op == Op.LOAD and value.has_metadata("invariant.load")):
        return Space.GLOBAL  # The host wrote it.
    return _MARKERS.get(calls.native_name(value.callee_name), Space.UNKNOWN)


def separate(module: Module) -> None:
    """Leaves each access in one space. One that may be in several becomes a choice among copies of it."""
    spaces = Spaces()
    mixed = [(each, found) for each in accesses(module) if (found := spaces.accessed_by(each)) not in _MARKERS.values()]
    escaped = _escaped(module) if any(Space.UNKNOWN in found for _, found in mixed) else Space(0)
    for access, found in mixed:
        *tagged, last = (found | escaped) & ~Space.UNKNOWN if Space.UNKNOWN in found else found
        if tagged and Space.GLOBAL in tagged:
            tagged, last = [*tagged[1:], last], Space.GLOBAL
        _choose(access, tagged, last)


def _escaped(module: Module) -> Space:
    """Gives the spaces that an address of unknown origin may be in."""
    found = Space.GLOBAL
    roots = [*module.globals(), *(each for each in module.instructions() if each.op in (Op.ALLOCA, Op.CALL))]
    for root in roots:
        if (space := _space_of_root(root)) in TAGS and space not in found and memory.escapes(root):
            found |= space
    return found


def _choose(access: Value, tagged: list[Space], last: Space) -> None:
    address, index = address_of(access), _ADDRESS_OPERANDS[access.op]
    if not tagged:
        access.set_operand(index, assumed(Builder(access), address, last))
        return
    head, rest = control.split_before(access), access.block
    result = Builder(access).phi(access.type) if access.is_used else None
    for space in (*tagged, last):
        chosen = head
        if space != last:
            chosen, others = Builder.in_new_block(access.function), Builder.in_new_block(access.function)
            tag = (Number(head, address).cast(Op.PTRTOINT, types.integer(64)) >> 32).resized(32)
            head.branch_if(tag.test("eq", TAGS[space] >> 32).value, chosen.block, others.block)
            head = others
        placed = assumed(chosen, address, space)
        copy = chosen.copy(access, {})
        copy.set_operand(index, placed)
        chosen.branch(rest)
        if result:
            add_incoming(result, copy, chosen.block)
    access.erase(result)
