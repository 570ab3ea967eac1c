"""Makes instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import array, llvm
from rutile.compiler.llvm.enums import FloatCompare
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Ordering, Update, Value, constant


class Builder:
    def __init__(self, before: Value | None = None) -> None:
        """Makes a builder whose instructions go before `before`, and take its source line."""
        self.handle = llvm.CreateBuilderInContext(llvm.context)
        if before is not None:
            llvm.PositionBuilderBefore(self.handle, before)

    def __del__(self) -> None:
        llvm.DisposeBuilder(self.handle)

    @classmethod
    def at_entry(cls, function: Value) -> Builder:
        return cls(function.blocks[0].first_non_phi)

    @classmethod
    def in_new_block(cls, function: Value) -> Builder:
        builder = cls()
        llvm.PositionBuilderAtEnd(builder.handle, llvm.AppendBasicBlockInContext(llvm.context, function, b""))
        return builder

    @classmethod
    def at_end(cls, block: Block) -> Builder:
        builder = cls()
        llvm.PositionBuilderAtEnd(builder.handle, block)
        return builder

    def take_line_of(self, instruction: Value) -> None:
        llvm.SetCurrentDebugLocation2(self.handle, llvm.InstructionGetDebugLoc(instruction))

    @property
    def block(self) -> Block:
        return Block(llvm.GetInsertBlock(self.handle))

    @property
    def function(self) -> Value:
        return Value(llvm.GetBasicBlockParent(self.block))

    @property
    def module(self) -> Module:
        return Module(llvm.GetGlobalParent(self.function))

    def move_here(self, instruction: Value) -> None:
        self.take_line_of(instruction)
        llvm.InstructionRemoveFromParent(instruction)
        llvm.InsertIntoBuilder(self.handle, instruction)

    def copy(self, instruction: Value, copies: Mapping[Value, Value]) -> Value:
        """Copies an instruction, with `copies` in place of the operands that have one."""
        self.take_line_of(instruction)
        copy = Value(llvm.InstructionClone(instruction))
        llvm.InsertIntoBuilder(self.handle, copy)
        for index, operand in enumerate(copy.operands):
            copy.set_operand(index, copies.get(operand, operand))
        return copy

    def alloca(self, kind: Type, alignment: int) -> Value:
        slot = Value(llvm.BuildAlloca(self.handle, kind, b""))
        llvm.SetAlignment(slot, alignment)
        return slot

    def load(self, kind: Type, address: Value, alignment: int = 0) -> Value:
        load = Value(llvm.BuildLoad2(self.handle, kind, address, b""))
        if alignment:
            llvm.SetAlignment(load, alignment)
        return load

    def load_invariant(self, kind: Type, address: Value) -> Value:
        load = self.load(kind, address)
        load.set_flag_metadata("invariant.load")
        return load

    def store(self, value: Value, address: Value) -> Value:
        return Value(llvm.BuildStore(self.handle, value, address))

    def gep(self, kind: Type, base: Value, indices: Sequence[Value]) -> Value:
        return Value(llvm.BuildGEP2(self.handle, kind, base, array(indices), len(indices), b""))

    def offset(self, base: Value, count: int) -> Value:
        """Gives the address that is `count` bytes past `base`."""
        return self.gep(types.integer(8), base, [constant(64, count)]) if count else base

    def binary(self, op: Op, a: Value, b: Value) -> Value:
        return Value(llvm.BuildBinOp(self.handle, op, a, b, b""))

    def negate(self, value: Value) -> Value:
        return Value(llvm.BuildFNeg(self.handle, value, b""))

    def freeze(self, value: Value) -> Value:
        return Value(llvm.BuildFreeze(self.handle, value, b""))

    def compare(self, predicate: Compare, a: Value, b: Value) -> Value:
        return Value(llvm.BuildICmp(self.handle, predicate, a, b, b""))

    def compare_floats(self, predicate: FloatCompare, a: Value, b: Value) -> Value:
        return Value(llvm.BuildFCmp(self.handle, predicate, a, b, b""))

    def select(self, test: Value, a: Value, b: Value) -> Value:
        return Value(llvm.BuildSelect(self.handle, test, a, b, b""))

    def cast(self, op: Op, value: Value, kind: Type) -> Value:
        return value if value.type == kind else Value(llvm.BuildCast(self.handle, op, value, kind, b""))

    def resize(self, value: Value, bits: int) -> Value:
        """Truncates an integer, or extends it with zeros."""
        return self.cast(Op.ZEXT if bits > value.type.bits else Op.TRUNC, value, types.integer(bits))

    def extract(self, aggregate: Value, index: int) -> Value:
        if aggregate.type.kind == types.TypeKind.VECTOR:
            return Value(llvm.BuildExtractElement(self.handle, aggregate, constant(32, index), b""))
        return Value(llvm.BuildExtractValue(self.handle, aggregate, index, b""))

    def insert(self, aggregate: Value, value: Value, index: int) -> Value:
        if aggregate.type.kind == types.TypeKind.VECTOR:
            return Value(llvm.BuildInsertElement(self.handle, aggregate, value, constant(32, index), b""))
        return Value(llvm.BuildInsertValue(self.handle, aggregate, value, index, b""))

    def phi(self, kind: Type, incoming: Sequence[tuple[Value, Block]] = ()) -> Value:
        phi = Value(llvm.BuildPhi(self.handle, kind, b""))
        for value, block in incoming:
            add_incoming(phi, value, block)
        return phi

    def call(self, function: Value, arguments: Sequence[Value]) -> Value:
        return self._call(function.value_type, function, arguments)

    def call_named(self, name: str, result: Type, arguments: Sequence[Value] = ()) -> Value:
        """Calls a function that is declared from the arguments' types if the module lacks it."""
        kind = types.function(result, [argument.type for argument in arguments])
        return self.call(self.module.declare(name, kind), arguments)

    def assembly(self, text: str, constraints: str, result: Type, arguments: Sequence[Value], effects: bool) -> Value:
        kind = types.function(result, [argument.type for argument in arguments])
        code = llvm.GetInlineAsm(
            kind, text.encode(), len(text.encode()), constraints.encode(), len(constraints), effects, 0, 0, 0
        )
        call = self._call(kind, code, arguments)
        call.add_attribute("nounwind")
        return call

    def _call(self, kind: Type, callee: int, arguments: Sequence[Value]) -> Value:
        call = Value(llvm.BuildCall2(self.handle, kind, callee, array(arguments), len(arguments), b""))
        if Value(callee).kind == Kind.FUNCTION:
            llvm.SetInstructionCallConv(call, llvm.GetFunctionCallConv(callee))
        # LLVM requires a line on any call that it may inline into a function with debug information.
        if not llvm.InstructionGetDebugLoc(call) and (scope := llvm.GetSubprogram(self.function)):
            llvm.InstructionSetDebugLoc(call, llvm.DIBuilderCreateDebugLocation(llvm.context, 0, 0, scope, None))
        return call

    def fence(self, ordering: Ordering, scope: str) -> Value:
        return Value(llvm.BuildFenceSyncScope(self.handle, ordering, scope_id(scope), b""))

    def atomic_update(self, operation: Update, address: Value, value: Value, ordering: Ordering, scope: str) -> Value:
        return Value(llvm.BuildAtomicRMWSyncScope(self.handle, operation, address, value, ordering, scope_id(scope)))

    def compare_exchange(self, address: Value, old: Value, new: Value, ordering: Ordering, scope: str) -> Value:
        on_failure = {Ordering.RELEASE: Ordering.RELAXED, Ordering.ACQ_REL: Ordering.ACQUIRE}.get(ordering, ordering)
        return Value(
            llvm.BuildAtomicCmpXchgSyncScope(self.handle, address, old, new, ordering, on_failure, scope_id(scope))
        )

    def branch(self, target: Block) -> Value:
        return Value(llvm.BuildBr(self.handle, target))

    def branch_if(self, test: Value, then: Block, otherwise: Block) -> Value:
        return Value(llvm.BuildCondBr(self.handle, test, then, otherwise))

    def ret(self, value: Value | None = None) -> None:
        if value is None:
            llvm.BuildRetVoid(self.handle)
        else:
            llvm.BuildRet(self.handle, value)

    def unreachable(self) -> None:
        llvm.BuildUnreachable(self.handle)


def add_incoming(phi: Value, value: Value, block: Block) -> None:
    llvm.AddIncoming(phi, array([value]), array([block]), 1)


def scope_id(name: str) -> int:
    """Gives LLVM's number for the scope `block`, `device` or `singlethread`. The system's name is empty."""
    return int(llvm.GetSyncScopeID(llvm.context, name.encode(), len(name)))
