"""Finds a function's memory accesses, and what their addresses are derived from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, KeysView
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis.contents import Address, Contents, has_invalid_values, parts
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.llvm.constants import holders
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value

SHARED_SECTION = ".rutile.shared"
CONSTANT_SECTION = ".rutile.constant"
SCATTERED = "rutile.scattered"
"""The metadata of a store to an element that other blocks may store the same value to."""

_PASSING = (Op.GEP, Op.BITCAST, Op.ADDRSPACECAST, Op.FREEZE)


class Access(NamedTuple):
    instruction: Value
    address: Value
    size: int | None
    """The number of bytes, or None if that is not a constant."""
    writes: bool
    atomic: bool = False


def accesses(module: Module, function: Value) -> Iterator[Access]:
    """Yields a function's reads and writes, including those of the library routines that it calls."""
    for instruction in function.instructions():
        op = instruction.op
        if op == Op.LOAD:
            yield Access(
                instruction, instruction.operand(0), module.stored_size(instruction.type), False, instruction.is_atomic
            )
        elif op == Op.STORE:
            value, address = instruction.operands
            yield Access(instruction, address, module.stored_size(value.type), True, instruction.is_atomic)
        elif op in (Op.ATOMICRMW, Op.CMPXCHG):
            yield Access(
                instruction, instruction.operand(0), module.stored_size(instruction.operand(1).type), True, True
            )
        elif op == Op.CALL:
            name, arguments = instruction.callee_name, instruction.arguments
            if name.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
                yield Access(instruction, arguments[0], arguments[2].constant, True)
                if not name.startswith("llvm.memset"):
                    yield Access(instruction, arguments[1], arguments[2].constant, False)
            elif _only_reads(name):
                size = arguments[2].constant if name in ("memcmp", "bcmp") else None
                yield from (Access(instruction, a, size, False) for a in arguments if a.type.is_pointer)


def _only_reads(name: str) -> bool:
    return name in ("memcmp", "bcmp", "strlen", intrinsics.PREFIX + "panic", intrinsics.PREFIX + "print")


def _sources(address: Value) -> list[Value]:
    """Gives the addresses that an address is directly computed from."""
    op = address.op
    if op in _PASSING:
        return [address.operand(0)]
    if op == Op.SELECT:
        return address.operands[1:]
    return address.operands if op == Op.PHI else []


def derivation(address: Value) -> list[Value]:
    """Lists an address, and all that it may be derived from."""
    return list(reached([address], _sources))


def roots(address: Value) -> set[Value]:
    """Gives the objects that an address may be in, like LLVM's `getUnderlyingObjects`.

    They are parameters, allocas, globals, and whatever cannot be traced further, such as loads.
    """
    ends = (value for value in derivation(address) if not _sources(value))
    return {value for value in ends if value.kind not in (Kind.UNDEF, Kind.POISON, Kind.NULL)}


def is_shared(root: Value) -> bool:
    return root.section == SHARED_SECTION if root.kind == Kind.GLOBAL else intrinsics.name_of(root) == "dynamic_shared"


def is_traced(root: Value) -> bool:
    """Tells whether a root is a known object, and not an address that was loaded or computed."""
    return root.kind in (Kind.ARGUMENT, Kind.GLOBAL) or root.op == Op.ALLOCA or is_shared(root)


def derived(pointer: Value, stops: Collection[Value] = ()) -> KeysView[Value]:
    """Gives an address and all that may be derived from it. What is derived only by way of `stops` is left out."""
    found, pending = {pointer: None}, [pointer]
    while pending:
        for user in pending.pop().users:
            if user.op in (*_PASSING, Op.PHI, Op.SELECT) and user not in found:
                found[user] = None
                if user not in stops:
                    pending.append(user)
    return found.keys()


def escapes(pointer: Value, stops: Collection[Value] = ()) -> list[Value]:
    """Lists the instructions that let an address derived from `pointer` escape: into memory, a call or an integer."""
    found = []
    for value in derived(pointer, stops):
        for user in () if value in stops else value.users:
            op = user.op
            if op in (*_PASSING, Op.PHI, Op.SELECT):
                continue
            if op == Op.CALL:
                name = user.callee_name
                if not name.startswith(("llvm.mem", "llvm.assume", "llvm.lifetime")) and not _only_reads(name):
                    found.append(user)
            elif op in (Op.STORE, Op.ATOMICRMW, Op.CMPXCHG):
                stored = user.operands[:1] if op == Op.STORE else user.operands[1:]
                if value in stored:
                    found.append(user)
            elif user.kind != Kind.INSTRUCTION:
                found += [holder for holder in holders(user) if holder.kind == Kind.INSTRUCTION]
            elif op not in (Op.LOAD, Op.ICMP):
                found.append(user)
    return found


def is_opaque_call(instruction: Value) -> bool:
    """Tells whether an instruction calls kernel code that was not inlined."""
    if instruction.op != Op.CALL:
        return False
    callee = instruction.callee
    return callee.kind != Kind.FUNCTION or not callee.is_declaration


def synchronises(instruction: Value) -> bool:
    """Tells whether an instruction may see what another thread did, or show it what this one did."""
    op = instruction.op
    if op in (Op.LOAD, Op.STORE):
        return instruction.is_atomic or instruction.is_volatile
    if op == Op.CALL:
        entry = intrinsics.TABLE.find(intrinsics.name_of(instruction))
        return entry is not None and entry.effect in (intrinsics.Effect.COLLECTIVE, intrinsics.Effect.ATOMIC)
    return op in (Op.ATOMICRMW, Op.CMPXCHG, Op.FENCE)


def concerns_one_thread(instruction: Value) -> bool:
    """Tells whether some threads may run an instruction while others run a copy of it.

    That rules out what LLVM calls convergent operations: a barrier's threads have to meet at the same one.
    """
    if instruction.op != Op.CALL:
        return True
    entry = intrinsics.TABLE.find(intrinsics.name_of(instruction))
    return entry.effect == intrinsics.Effect.PURE if entry else not is_opaque_call(instruction)


class SharedStorage(NamedTuple):
    """What one `shared!` became."""

    symbol: str
    label: str
    """Names it in messages."""
    alignment: int
    is_fresh: bool
    """Whether it must read as zeros at first."""
    contents: Contents | None
    """None where the code is not to be proven."""

    @property
    def takes_any_bits(self) -> bool:
        if self.contents is None:
            return False
        return not has_invalid_values(self.contents) and not any(isinstance(p, Address) for p in parts(self.contents))

    @property
    def can_lend(self) -> bool:
        """Tells whether it may hold an address through which a thread can write."""
        if self.contents is None:
            return False
        return any(isinstance(part, Address) and part.can_write for part in parts(self.contents))
