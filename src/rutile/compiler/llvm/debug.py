"""Reads debug information: source lines, and the nodes that describe types."""

from __future__ import annotations

import ctypes
import enum
import functools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler.llvm.api import counted_bytes, demangle, llvm, native
from rutile.compiler.llvm.enums import Operand, Record
from rutile.compiler.llvm.values import Kind, Value, chain


class Tag(enum.IntEnum):
    """The numbers of the DWARF standard."""

    ARRAY = 0x01
    ENUMERATION = 0x04
    MEMBER = 0x0D
    POINTER = 0x0F
    STRUCT = 0x13
    UNION = 0x17
    BASE = 0x24
    SUBPROGRAM = 0x2E
    VARIANT_PART = 0x33


class Node(int):
    """A metadata node. The C API reaches most of its fields only as numbered operands."""

    __slots__ = ()

    @property
    def tag(self) -> int:
        return int(llvm.GetDINodeTag(self))

    def _operands(self) -> list[int | None]:
        value = llvm.MetadataAsValue(llvm.context, self)
        operands = (ctypes.c_void_p * llvm.GetMDNodeNumOperands(value))()
        llvm.GetMDNodeOperands(value, operands)
        return list(operands)

    def child(self, field: Operand) -> Node | None:
        operands, index = self._operands(), native(field)
        operand = operands[index] if index < len(operands) else None
        return Node(llvm.ValueAsMetadata(operand)) if operand else None

    def children(self, field: Operand) -> list[Node]:
        """Gives the nodes in the list that a field holds."""
        listed = self.child(field)
        return [Node(llvm.ValueAsMetadata(item)) for item in listed._operands() if item] if listed else []

    def text(self, field: Operand) -> str:
        operand = self._operands()[native(field)]
        return counted_bytes(llvm.GetMDString, operand).decode(errors="replace") if operand else ""

    def number(self, field: Operand) -> int | None:
        operand = self._operands()[native(field)]
        return Value(operand).constant if operand and Value(operand).kind == Kind.INTEGER else None


SCOPE, NAME = Operand.SCOPE, Operand.NAME
"""Operands that scopes and types have in common."""


class Frame(NamedTuple):
    """One level of inlining at an instruction."""

    function: str
    file: str
    line: int
    column: int


def frames(instruction: Value) -> Iterator[Frame]:
    """Yields the levels of inlining at an instruction, the innermost first."""
    location = llvm.InstructionGetDebugLoc(instruction)
    while location:
        function, file = _describe_scope(llvm.DILocationGetScope(location))
        yield Frame(function, file, llvm.DILocationGetLine(location), llvm.DILocationGetColumn(location))
        location = llvm.DILocationGetInlinedAt(location)


def file_at(location: int) -> str:
    return _describe_scope(llvm.DILocationGetScope(location))[1]


def file_of(function: Value) -> str:
    found = subprogram(function)
    return _describe_scope(found)[1] if found else ""


def variables(function: Value) -> Iterator[tuple[Value, Node]]:
    """Yields the address and the description of each variable that lives in memory."""
    for instruction in function.instructions():
        for record in chain(llvm.GetFirstDbgRecord(instruction), llvm.GetNextDbgRecord):
            is_declaration = llvm.DbgRecordGetKind(record) == Record.DECLARE
            if is_declaration and (address := llvm.DbgVariableRecordGetValue(record, 0)):
                yield Value(address), Node(llvm.DbgVariableRecordGetVariable(record))


@functools.cache
def _describe_scope(scope: int) -> tuple[str, str]:
    file = llvm.DIScopeGetFile(scope)
    parts = (counted_bytes(getter, file) for getter in (llvm.DIFileGetDirectory, llvm.DIFileGetFilename))
    path = posixpath.normpath(posixpath.join(*(part.decode(errors="replace") for part in parts))) if file else ""
    node = Node(scope)
    while node.tag != Tag.SUBPROGRAM and (parent := node.child(SCOPE)):
        node = parent
    return demangle(node.text(Operand.LINKAGE_NAME)) or node.text(NAME), path


def subprogram(function: Value) -> Node | None:
    found = llvm.GetSubprogram(function)
    return Node(found) if found else None


def signature(function: Node) -> list[Node | None]:
    """Gives the types of a subprogram's result, which is None if it has no size, and of its parameters."""
    listed = kind.child(Operand.TYPES) if (kind := function.child(Operand.SIGNATURE)) else None
    return [Node(llvm.ValueAsMetadata(item)) if item else None for item in listed._operands()] if listed else []


def variable_type(variable: Value) -> Node | None:
    """Gives the type of a static, whose only metadata describes it."""
    count = ctypes.c_size_t()
    entries = llvm.GlobalCopyAllMetadata(variable, ctypes.byref(count))
    if not count.value:
        return None
    described = Node(llvm.DIGlobalVariableExpressionGetVariable(llvm.ValueMetadataEntriesGetMetadata(entries, 0)))
    return described.child(Operand.VARIABLE_TYPE)
