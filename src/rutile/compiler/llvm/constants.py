"""Reads constant data, and follows constant addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rutile.compiler.llvm.api import counted_bytes, llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import LlvmError, Module
from rutile.compiler.llvm.types import Type, TypeKind, integer
from rutile.compiler.llvm.values import Kind, Op, Value, undefined

AGGREGATES = (Kind.ARRAY, Kind.STRUCT, Kind.VECTOR)


class Data(NamedTuple):
    """An initialiser as memory. Pointers are zeros in `content`."""

    content: bytes
    pointers: dict[int, Value]

    def integer(self, offset: int, size: int) -> int:
        return int.from_bytes(self.content[offset : offset + size], "little")


def read_data(module: Module, value: Value) -> Data:
    """Reads an initialiser: byte strings and pointers from rustc, or the tables of numbers that LLVM makes."""
    content, pointers = bytearray(module.size_of(value.type)), {}

    def visit(part: Value, offset: int) -> None:
        kind = part.type
        if part.kind == Kind.UNKNOWN or kind.kind == TypeKind.UNKNOWN:
            raise LlvmError(f"cannot read the constant {part}")
        if part.kind in (Kind.DATA_ARRAY, Kind.DATA_VECTOR):
            raw = counted_bytes(llvm.GetRawDataValues, part)
            content[offset : offset + len(raw)] = raw
        elif part.kind in (Kind.INTEGER, Kind.FLOAT):
            size = module.stored_size(kind)
            content[offset : offset + size] = bits_of(module, part).to_bytes(size, "little")
        elif part.kind in AGGREGATES:
            for index, member in enumerate(part.operands):
                if kind.kind == TypeKind.STRUCT:
                    visit(member, offset + module.offset_of(kind, index))
                else:
                    visit(member, offset + index * module.size_of(member.type))
        elif kind.is_pointer and part.kind not in (Kind.NULL, Kind.UNDEF, Kind.POISON):
            pointers[offset] = part

    visit(value, 0)
    return Data(bytes(content), pointers)


def bits_of(module: Module, number: Value) -> int:
    """Gives the bits of a constant integer or float."""
    if number.kind == Kind.FLOAT:
        number = Value(llvm.ConstBitCast(number, integer(8 * module.stored_size(number.type))))
    return number.constant or 0


def gep_terms(module: Module, gep: Value) -> Iterator[tuple[Value | None, int]]:
    """Yields the terms of a GEP's byte offset: an index and its stride, or None and a constant."""
    kind = Type(llvm.GetGEPSourceElementType(gep))
    for position, index in enumerate(gep.operands[1:]):
        number = index.constant
        if position and kind.kind == TypeKind.STRUCT and number is not None:
            yield None, module.offset_of(kind, number)
            kind = kind.member(number)
            continue
        kind = kind.element if position else kind
        if number is None:
            yield index, module.size_of(kind)
        else:
            sign = 1 << index.type.bits - 1
            yield None, ((number ^ sign) - sign) * module.size_of(kind)


def split_address(module: Module, address: Value) -> tuple[Value, int]:
    """Strips the constant offsets from an address."""
    offset = 0
    while address.op == Op.GEP:
        terms = list(gep_terms(module, address))
        if any(index is not None for index, _ in terms):
            break
        offset += sum(count for _, count in terms)
        address = address.operand(0)
    return address, offset


def constant_bytes(module: Module, address: Value) -> bytes | None:
    """Gives the contents of a read-only global, from `address` to its end."""
    base, offset = split_address(module, address)
    if base.kind != Kind.GLOBAL or base.is_declaration or not base.is_read_only:
        return None
    return read_data(module, base.initializer).content[offset:]


def holders(value: Value) -> list[Value]:
    """Lists the instructions and globals that use a constant, directly or inside a larger constant."""
    found: list[Value] = []
    for user in value.users:
        found += holders(user) if user.kind in (Kind.EXPRESSION, *AGGREGATES) else [user]
    return list(dict.fromkeys(found))


def replace_with_computed(variable: Value, compute: Callable[[Builder], Value]) -> None:
    """Replaces the uses of a global in code by a value that `compute` builds at the start of each function."""
    by_function: dict[Value, list[Value]] = {}
    for holder in holders(variable):
        if holder.kind == Kind.INSTRUCTION:
            by_function.setdefault(holder.function, []).append(holder)
    for function, instructions in by_function.items():
        builder = Builder.at_entry(function)
        rebuilt = {variable: compute(builder)}
        for instruction in instructions:
            for index, operand in enumerate(instruction.operands):
                instruction.set_operand(index, _rebuild(builder, operand, rebuilt))


def _rebuild(builder: Builder, value: Value, rebuilt: dict[Value, Value]) -> Value:
    """Turns a constant into instructions if it contains something that has been replaced."""
    if value in rebuilt or value.kind not in (Kind.EXPRESSION, *AGGREGATES):
        return rebuilt.get(value, value)
    parts = [_rebuild(builder, operand, rebuilt) for operand in value.operands]
    if parts == value.operands:
        return value
    if value.kind in AGGREGATES:
        result = undefined(value.type)
        for index, part in enumerate(parts):
            result = builder.insert(result, part, index)
    elif value.op == Op.GEP:
        result = builder.gep(Type(llvm.GetGEPSourceElementType(value)), parts[0], parts[1:])
    elif len(parts) == 1:
        result = builder.cast(value.op, parts[0], value.type)
    elif value.op in (Op.ADD, Op.SUB, Op.XOR):
        result = builder.binary(value.op, *parts)
    else:
        raise LlvmError(f"cannot rebuild the constant {value}")
    rebuilt[value] = result
    return result
