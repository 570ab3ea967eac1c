"""LLVM values and basic blocks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from rutile.compiler.llvm.api import LlvmError, counted_bytes, demangle, llvm, native, take_message
from rutile.compiler.llvm.enums import Compare, FloatCompare, Kind, Linkage, Memory, Op, Ordering, Update, Visibility
from rutile.compiler.llvm.types import Type, integer

__all__ = [
    "FUNCTION",
    "Block",
    "Compare",
    "Kind",
    "Linkage",
    "Op",
    "Ordering",
    "Update",
    "Value",
    "chain",
    "constant",
    "undefined",
    "zeros",
]

FUNCTION = 0xFFFF_FFFF
"""The attribute index of a function itself. Its result is 0, and its parameters count from 1."""


def chain(first: int | None, following: Callable[..., Any]) -> Iterator[int]:
    """Walks one of LLVM's lists. The current item may be erased meanwhile."""
    while first:
        current, first = first, following(first)
        yield current


class Value(int):
    __slots__ = ()

    @property
    def kind(self) -> Kind:
        kind: Kind = llvm.GetValueKind(self)
        return kind

    @property
    def type(self) -> Type:
        return Type(llvm.TypeOf(self))

    @property
    def name(self) -> str:
        return counted_bytes(llvm.GetValueName2, self).decode(errors="replace")

    @property
    def path(self) -> str:
        """The demangled name."""
        return demangle(self.name)

    def rename(self, name: str) -> None:
        llvm.SetValueName2(self, name.encode(), len(name.encode()))

    @property
    def op(self) -> Op:
        """The opcode of an instruction or a constant expression, and `Op.NONE` for anything else."""
        op: Op = llvm.GetInstructionOpcode(self)
        if not op and self.kind == Kind.EXPRESSION:
            op = llvm.GetConstOpcode(self)
        return op

    @property
    def constant(self) -> int | None:
        """The bits of an integer constant."""
        if self.kind != Kind.INTEGER:
            return None
        bits = self.type.bits
        if bits > 64:  # The C API has no way to read the upper words but as text.
            return int(str(self).split()[-1]) % (1 << bits)
        return int(llvm.ConstIntGetZExtValue(self)) if bits else None

    @property
    def signed_constant(self) -> int | None:
        """An integer constant, read as signed."""
        number = self.constant
        return number and number - (number >> self.type.bits - 1 << self.type.bits)

    @property
    def float_constant(self) -> float | None:
        return float(llvm.ConstRealGetDouble(self, ctypes.byref(ctypes.c_int()))) if llvm.IsAConstantFP(self) else None

    def operand(self, index: int) -> Value:
        return Value(llvm.GetOperand(self, index))

    @property
    def operands(self) -> list[Value]:
        return [Value(llvm.GetOperand(self, i)) for i in range(llvm.GetNumOperands(self))]

    def set_operand(self, index: int, value: Value) -> None:
        llvm.SetOperand(self, index, value)

    @property
    def users(self) -> list[Value]:
        return list(dict.fromkeys(Value(llvm.GetUser(use)) for use in chain(llvm.GetFirstUse(self), llvm.GetNextUse)))

    @property
    def uses(self) -> list[tuple[Value, Block, int]]:
        """Each instruction that uses this one, where it does, and as which operand. A phi does so in a predecessor."""
        found = ((user, index) for user in self.users for index, each in enumerate(user.operands) if each == self)
        return [(user, user.incoming[index][1] if user.op == Op.PHI else user.block, index) for user, index in found]

    @property
    def is_used(self) -> bool:
        return bool(llvm.GetFirstUse(self))

    def replace_uses(self, other: Value) -> None:
        llvm.ReplaceAllUsesWith(self, other)

    @property
    def alignment(self) -> int:
        return int(llvm.GetAlignment(self))

    def set_alignment(self, alignment: int) -> None:
        llvm.SetAlignment(self, alignment)

    def __str__(self) -> str:
        return take_message(llvm.PrintValueToString(self)).strip()

    # Instructions

    @property
    def block(self) -> Block:
        return Block(llvm.GetInstructionParent(self))

    @property
    def function(self) -> Value:
        return Value(llvm.GetBasicBlockParent(llvm.GetInstructionParent(self)))

    @property
    def following(self) -> Value:
        return Value(llvm.GetNextInstruction(self))

    def erase(self, replacement: Value | None = None) -> None:
        if replacement is not None and self.is_used:
            self.replace_uses(replacement)
        llvm.InstructionEraseFromParent(self)

    @property
    def callee(self) -> Value:
        return Value(llvm.GetCalledValue(self))

    @property
    def callee_name(self) -> str:
        """The name of the function that this calls directly, and otherwise empty."""
        if self.op != Op.CALL or (callee := self.callee).kind != Kind.FUNCTION:
            return ""
        return callee.name

    @property
    def arguments(self) -> list[Value]:
        return [Value(llvm.GetOperand(self, i)) for i in range(llvm.GetNumArgOperands(self))]

    @property
    def incoming(self) -> list[tuple[Value, Block]]:
        pairs = range(llvm.CountIncoming(self))
        return [(Value(llvm.GetIncomingValue(self, i)), Block(llvm.GetIncomingBlock(self, i))) for i in pairs]

    @property
    def allocated_type(self) -> Type:
        return Type(llvm.GetAllocatedType(self))

    @property
    def indices(self) -> list[int]:
        """The path to the member that `extractvalue` or `insertvalue` names."""
        return list((ctypes.c_uint * llvm.GetNumIndices(self)).from_address(llvm.GetIndices(self)))

    def case_value(self, successor: int) -> Value:
        """Gives the value that takes a switch to one of its successors."""
        return Value(llvm.GetSwitchCaseValue(self, successor))

    @property
    def predicate(self) -> Compare:
        return Compare(llvm.GetICmpPredicate(self))

    @property
    def float_predicate(self) -> FloatCompare:
        return FloatCompare(llvm.GetFCmpPredicate(self))

    @property
    def is_atomic(self) -> bool:
        return bool(llvm.IsAtomic(self))

    @property
    def is_volatile(self) -> bool:
        return bool(llvm.GetVolatile(self))

    # Functions and globals

    @property
    def is_declaration(self) -> bool:
        return bool(llvm.IsDeclaration(self))

    @property
    def value_type(self) -> Type:
        return Type(llvm.GlobalGetValueType(self))

    @property
    def initializer(self) -> Value:
        return Value(llvm.GetInitializer(self))

    @property
    def is_read_only(self) -> bool:
        return bool(llvm.IsGlobalConstant(self))

    @property
    def section(self) -> str:
        return str((llvm.GetSection(self) or b"").decode())

    @property
    def is_local(self) -> bool:
        return llvm.GetLinkage(self) in (Linkage.INTERNAL, Linkage.PRIVATE)

    def set_linkage(self, linkage: Linkage) -> None:
        llvm.SetLinkage(self, linkage)
        llvm.SetVisibility(self, Visibility.DEFAULT)
        llvm.SetComdat(self, None)

    @property
    def parameters(self) -> list[Value]:
        return [Value(parameter) for parameter in chain(llvm.GetFirstParam(self), llvm.GetNextParam)]

    @property
    def blocks(self) -> list[Block]:
        return [Block(block) for block in chain(llvm.GetFirstBasicBlock(self), llvm.GetNextBasicBlock)]

    def instructions(self) -> Iterator[Value]:
        for block in self.blocks:
            yield from block.instructions()

    @property
    def calls(self) -> list[Value]:
        """The direct calls of this function."""
        return [user for user in self.users if user.op in (Op.CALL, Op.INVOKE) and user.callee == self]

    def has_attribute(self, name: str, index: int = FUNCTION) -> bool:
        return bool(llvm.GetEnumAttributeAtIndex(self, index, _attribute_kind(name)))

    def string_attribute(self, name: str) -> str:
        """Gives the text of a function's or a call's attribute, which is empty if it has none of that name."""
        get = llvm.GetStringAttributeAtIndex if self.kind == Kind.FUNCTION else llvm.GetCallSiteStringAttribute
        attribute = get(self, FUNCTION, name.encode(), len(name))
        return counted_bytes(llvm.GetStringAttributeValue, attribute).decode() if attribute else ""

    def type_attribute(self, name: str, index: int) -> Type | None:
        attribute = llvm.GetEnumAttributeAtIndex(self, index, _attribute_kind(name))
        return Type(llvm.GetTypeAttributeValue(attribute)) if attribute else None

    def argument_alignment(self, position: int) -> int:
        """Gives the alignment that a call promises for an address that it is given."""
        attribute = llvm.GetCallSiteEnumAttribute(self, position + 1, _attribute_kind("align"))
        return int(llvm.GetEnumAttributeValue(attribute)) if attribute else 1

    @property
    def parameter_alignment(self) -> int:
        """The alignment that a function's parameter is promised to have."""
        function = Value(llvm.GetParamParent(self))
        index = function.parameters.index(self) + 1
        attribute = llvm.GetEnumAttributeAtIndex(function, index, _attribute_kind("align"))
        return int(llvm.GetEnumAttributeValue(attribute)) if attribute else 1

    def add_attribute(self, name: str, value: int | str | Type = 0, index: int = FUNCTION) -> None:
        """Adds an attribute to a function or a call."""
        if isinstance(value, str):
            attribute = llvm.CreateStringAttribute(llvm.context, name.encode(), len(name), value.encode(), len(value))
        elif isinstance(value, Type):
            attribute = llvm.CreateTypeAttribute(llvm.context, _attribute_kind(name), value)
        else:
            number = native(value) if isinstance(value, Memory) else value
            attribute = llvm.CreateEnumAttribute(llvm.context, _attribute_kind(name), number)
        (llvm.AddAttributeAtIndex if self.kind == Kind.FUNCTION else llvm.AddCallSiteAttribute)(self, index, attribute)

    def set_result_range(self, end: int) -> None:
        """Promises that the integer result of a function or a call is below `end`."""
        is_function = self.kind == Kind.FUNCTION
        bits = (self.value_type.result if is_function else self.type).bits
        bounds = (number.to_bytes(8, "little") for number in (0, end))
        attribute = llvm.CreateConstantRangeAttribute(llvm.context, _attribute_kind("range"), bits, *bounds)
        (llvm.AddAttributeAtIndex if is_function else llvm.AddCallSiteAttribute)(self, 0, attribute)

    def remove_attributes(self, *names: str, index: int = FUNCTION) -> None:
        """Removes attributes from a function or a call. Those that LLVM holds as strings have `-` in their names."""
        remove = llvm.RemoveEnumAttributeAtIndex if self.kind == Kind.FUNCTION else llvm.RemoveCallSiteEnumAttribute
        for name in names:
            if "-" in name:
                llvm.RemoveStringAttributeAtIndex(self, index, name.encode(), len(name))
            else:
                remove(self, index, _attribute_kind(name))

    def has_metadata(self, name: str) -> bool:
        return bool(llvm.GetMetadata(self, llvm.GetMDKindIDInContext(llvm.context, name.encode(), len(name))))

    @property
    def promised_ranges(self) -> list[tuple[int, int]]:
        """The start and the end of each range that a load's metadata says its value is in. A range may wrap."""
        if not (node := llvm.GetMetadata(self, llvm.GetMDKindIDInContext(llvm.context, b"range", 5))):
            return []
        ends = [operand.constant or 0 for operand in Value(node).operands]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def set_flag_metadata(self, name: str, present: bool = True) -> None:
        kind = llvm.GetMDKindIDInContext(llvm.context, name.encode(), len(name))
        empty = llvm.MetadataAsValue(llvm.context, llvm.MDNodeInContext2(llvm.context, None, 0))
        llvm.SetMetadata(self, kind, empty if present else None)


class Block(int):
    __slots__ = ()

    def instructions(self) -> Iterator[Value]:
        return map(Value, chain(llvm.GetFirstInstruction(self), llvm.GetNextInstruction))

    @property
    def first_non_phi(self) -> Value:
        return next(instruction for instruction in self.instructions() if instruction.op != Op.PHI)

    @property
    def terminator(self) -> Value:
        return Value(llvm.GetBasicBlockTerminator(self))

    @property
    def successors(self) -> list[Block]:
        last = self.terminator
        return [Block(llvm.GetSuccessor(last, i)) for i in range(llvm.GetNumSuccessors(last))]


@functools.cache
def _attribute_kind(name: str) -> int:
    """Looks up an attribute's number.

    It raises for a name that this LLVM lacks: under another name, a promise that must be removed would stay.
    """
    if not (kind := llvm.GetEnumAttributeKindForName(name.encode(), len(name))):
        raise LlvmError(f"this LLVM has no attribute `{name}`")
    return int(kind)


def constant(bits: int, value: int) -> Value:
    words = -(-bits // 64)
    return Value(
        llvm.ConstIntOfArbitraryPrecision(integer(bits), words, (value % (1 << bits)).to_bytes(8 * words, "little"))
    )


def zeros(kind: Type) -> Value:
    return Value(llvm.ConstNull(kind))


def undefined(kind: Type) -> Value:
    return Value(llvm.GetUndef(kind))
