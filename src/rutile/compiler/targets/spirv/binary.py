"""Writes a SPIR-V module. The names and numbers are those of the Khronos specification."""

from __future__ import annotations

import array
import enum
from collections.abc import Iterable

Id = int


def _numbered(text: str) -> dict[str, int]:
    """Reads a list of names, in which a number gives the next one's value, and the others count on."""
    found, number = {}, 0
    for word in text.split():
        if word.isdigit():
            number = int(word)
        else:
            found[word], number = number, number + 1
    return found


OPCODES = _numbered("""
    1 Undef 10 Extension ExtInstImport ExtInst 14 MemoryModel EntryPoint ExecutionMode Capability
    19 TypeVoid TypeBool TypeInt TypeFloat TypeVector 28 TypeArray 30 TypeStruct 32 TypePointer TypeFunction
    41 ConstantTrue ConstantFalse Constant ConstantComposite 46 ConstantNull 50 SpecConstant SpecConstantComposite
    SpecConstantOp 54 Function FunctionParameter FunctionEnd FunctionCall 59 Variable 61 Load Store 65 AccessChain
    71 Decorate MemberDecorate 77 VectorExtractDynamic 79 VectorShuffle CompositeConstruct CompositeExtract
    CompositeInsert CopyObject
    109 ConvertFToU ConvertFToS ConvertSToF ConvertUToF UConvert SConvert FConvert 120 ConvertUToPtr 124 Bitcast
    127 FNegate IAdd FAdd ISub FSub IMul FMul UDiv SDiv FDiv UMod 156 IsNan
    164 LogicalEqual LogicalNotEqual LogicalOr LogicalAnd LogicalNot Select IEqual INotEqual UGreaterThan SGreaterThan
    UGreaterThanEqual SGreaterThanEqual ULessThan SLessThan ULessThanEqual SLessThanEqual
    FOrdEqual FUnordEqual FOrdNotEqual FUnordNotEqual FOrdLessThan FUnordLessThan FOrdGreaterThan FUnordGreaterThan
    FOrdLessThanEqual FUnordLessThanEqual FOrdGreaterThanEqual FUnordGreaterThanEqual
    194 ShiftRightLogical ShiftRightArithmetic ShiftLeftLogical BitwiseOr BitwiseXor BitwiseAnd Not BitFieldInsert
    204 BitReverse BitCount 224 ControlBarrier MemoryBarrier 227 AtomicLoad AtomicStore AtomicExchange
    AtomicCompareExchange 234 AtomicIAdd AtomicISub AtomicSMin AtomicUMin AtomicSMax AtomicUMax AtomicAnd AtomicOr
    AtomicXor 245 Phi LoopMerge SelectionMerge Label Branch BranchConditional 253 Return ReturnValue Unreachable
    339 GroupNonUniformBallot 345 GroupNonUniformShuffle GroupNonUniformShuffleXor
    4427 FmaKHR 4456 TypeCooperativeMatrixKHR CooperativeMatrixLoadKHR CooperativeMatrixStoreKHR
    CooperativeMatrixMulAddKHR 5056 ReadClockKHR 6035 AtomicFAddEXT
""")

GLSL = _numbered("""
    2 RoundEven Trunc FAbs SAbs 8 Floor Ceil 13 Sin Cos Tan 26 Pow Exp Log Exp2 Log2 Sqrt InverseSqrt 50 Fma
    73 FindILsb 75 FindUMsb 79 NMin NMax NClamp
""")
"""The extended instructions of `GLSL.std.450`."""

CAPABILITIES = _numbered("""
    1 Shader 9 Float16 Float64 Int64 Int64Atomics 22 Int16 39 Int8 61 GroupNonUniform 64 GroupNonUniformBallot
    GroupNonUniformShuffle 4428 WorkgroupMemoryExplicitLayoutKHR WorkgroupMemoryExplicitLayout8BitAccessKHR
    WorkgroupMemoryExplicitLayout16BitAccessKHR 4433 StorageBuffer16BitAccess 4448 StorageBuffer8BitAccess
    4464 DenormPreserve 4466 SignedZeroInfNanPreserve RoundingModeRTE 5055 ShaderClockKHR 5116 BFloat16TypeKHR
    5118 BFloat16CooperativeMatrixKHR 5345 VulkanMemoryModel VulkanMemoryModelDeviceScope PhysicalStorageBufferAddresses
    6022 CooperativeMatrixKHR 6030 FMAKHR 6033 AtomicFloat32AddEXT AtomicFloat64AddEXT
""")

_DECORATIONS = _numbered("1 SpecId Block 6 ArrayStride 11 BuiltIn 20 Aliased 24 NonWritable 35 Offset 42 NoContraction")
_MODES = _numbered("4459 DenormPreserve 4461 SignedZeroInfNanPreserve RoundingModeRTE 6023 MaximallyReconvergesKHR")
_MAGIC, _VERSION = 0x0723_0203, 0x0001_0500
_PHYSICAL_ADDRESSES, _VULKAN_MEMORY, _COMPUTE = 5348, 3, 5
_SCALARS = {"u8": "Int8", "u16": "Int16", "u32": "", "u64": "Int64", "f16": "Float16", "f32": "", "f64": "Float64"}
"""The types of numbers, each with the capability that it needs."""


class BuiltIn(enum.IntEnum):
    WORKGROUP_SIZE = 25
    LOCAL_INVOCATION = 27
    SUBGROUP_LANE = 41


class Storage(enum.IntEnum):
    INPUT = 1
    WORKGROUP = 4
    PRIVATE = 6
    PUSH_CONSTANT = 9
    BUFFER = 5349


class Scope(enum.IntEnum):
    DEVICE = 1
    WORKGROUP = 2
    SUBGROUP = 3


class Semantics(enum.IntFlag):
    ACQUIRE = 0x2
    RELEASE = 0x4
    ACQUIRE_RELEASE = 0x8
    BUFFERS = 0x40
    WORKGROUP = 0x100
    MAKE_AVAILABLE = 0x2000
    MAKE_VISIBLE = 0x4000
    VOLATILE = 0x8000


class Access(enum.IntFlag):
    VOLATILE = 0x1
    ALIGNED = 0x2
    MAKE_AVAILABLE = 0x8
    MAKE_VISIBLE = 0x10
    NON_PRIVATE = 0x20


def _text(text: str) -> list[int]:
    return list(array.array("I", text.encode() + bytes(4 - len(text) % 4)))


def _encoded(name: str, *operands: int) -> tuple[int, ...]:
    return (len(operands) + 1) << 16 | OPCODES[name], *operands


class Binary:
    """A module that is being written. Types and constants are made once each."""

    def __init__(self) -> None:
        self.code: list[int] = []
        self.version = _VERSION
        self.capabilities = dict.fromkeys(
            ["Shader", "VulkanMemoryModel", "VulkanMemoryModelDeviceScope", "PhysicalStorageBufferAddresses"]
        )
        self.extensions: dict[str, None] = {}
        self.type_of: dict[Id, Id] = {}
        self.scalars: dict[str, Id] = {}
        """The types of numbers that the module uses."""
        self._last = 0
        self._modes: list[int] = []
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._variables: list[Id] = []
        self._known: dict[tuple[object, ...], Id] = {}
        self.entry, self._glsl = self.new_id(), self.new_id()
        self.boolean, self.word, self.long = self.type("TypeBool"), self.scalar("u32"), self.scalar("u64")

    def new_id(self, kind: Id = 0) -> Id:
        self._last += 1
        self.type_of[self._last] = kind
        return self._last

    def need(self, capability: str, extension: str = "") -> None:
        self.capabilities[capability] = None
        if extension:
            self.extensions[extension] = None

    def set_mode(self, mode: str, *operands: int) -> None:
        self._modes += _encoded("ExecutionMode", self.entry, _MODES[mode], *operands)

    def decorate(self, target: Id, decoration: str, *operands: int) -> None:
        self._decorations += _encoded("Decorate", target, _DECORATIONS[decoration], *operands)

    def decorate_member(self, struct: Id, member: int, decoration: str, *operands: int) -> None:
        self._decorations += _encoded("MemberDecorate", struct, member, _DECORATIONS[decoration], *operands)

    # Types, constants and variables

    def new_type(self, name: str, *operands: int) -> Id:
        """Declares a type that is distinct from any other, so that it can be decorated."""
        self._declarations += _encoded(name, made := self.new_id(), *operands)
        return made

    def type(self, name: str, *operands: int) -> Id:
        if (key := (name, *operands)) not in self._known:
            self._known[key] = self.new_type(name, *operands)
        return self._known[key]

    def scalar(self, name: str) -> Id:
        """Gives a type of number, such as `u32` or `f64`."""
        if name not in self.scalars:
            bits = int(name[1:])
            self.scalars[name] = self.type("TypeInt", bits, 0) if name[0] == "u" else self.type("TypeFloat", bits)
            self.need(_SCALARS[name] or "Shader")
        return self.scalars[name]

    def vector(self, element: Id, count: int) -> Id:
        return self.type("TypeVector", element, count) if count > 1 else element

    def pointer(self, storage: Storage, kind: Id) -> Id:
        return self.type("TypePointer", storage, kind)

    def block(self, members: Iterable[tuple[Id, int]]) -> Id:
        """Declares a struct with an explicit layout, from the type and the offset of each member."""
        kinds, offsets = zip(*members, strict=True)
        self.decorate(struct := self.new_type("TypeStruct", *kinds), "Block")
        for member, offset in enumerate(offsets):
            self.decorate_member(struct, member, "Offset", offset)
        return struct

    def declare(self, name: str, kind: Id, *operands: int) -> Id:
        """Declares a value outside any function."""
        self._declarations += _encoded(name, kind, made := self.new_id(kind), *operands)
        return made

    def constant(self, name: str, kind: Id, *operands: int) -> Id:
        if (key := (name, kind, *operands)) not in self._known:
            self._known[key] = self.declare(name, kind, *operands)
        return self._known[key]

    def number(self, kind: Id, bits: int) -> Id:
        """Gives a constant of a scalar type, from its bits."""
        if kind == self.boolean:
            return self.constant("ConstantTrue" if bits & 1 else "ConstantFalse", kind)
        shifts = (0, 32) if kind in (self.long, self.scalars.get("f64")) else (0,)
        return self.constant("Constant", kind, *(bits >> shift & 0xFFFF_FFFF for shift in shifts))

    def u32(self, number: int) -> Id:
        return self.number(self.word, number)

    def variable(self, storage: Storage, kind: Id, *initial: Id) -> Id:
        self._variables.append(self.declare("Variable", self.pointer(storage, kind), storage, *initial))
        return self._variables[-1]

    # Instructions

    def add(self, name: str, *operands: int) -> None:
        """Adds an instruction that has no result."""
        self.code += _encoded(name, *operands)

    def make(self, name: str, kind: Id, *operands: int) -> Id:
        """Adds an instruction, and gives its result."""
        self.add(name, kind, made := self.new_id(kind), *operands)
        return made

    def op(self, name: str, first: Id, *operands: Id) -> Id:
        """Adds an instruction whose result has the type of its first operand."""
        return self.make(name, self.type_of[first], first, *operands)

    def op_with(self, name: str, first: Id, number: int) -> Id:
        """The same, where the second operand is a constant."""
        return self.op(name, first, self.number(self.type_of[first], number))

    def test(self, name: str, *operands: Id) -> Id:
        return self.make(name, self.boolean, *operands)

    def select(self, test: Id, a: Id, b: Id) -> Id:
        return a if a == b else self.make("Select", self.type_of[a], test, a, b)

    def convert(self, name: str, kind: Id, value: Id) -> Id:
        return value if self.type_of[value] == kind else self.make(name, kind, value)

    def extended(self, name: str, kind: Id, *operands: Id) -> Id:
        return self.make("ExtInst", kind, self._glsl, GLSL[name], *operands)

    def finish(self) -> bytes:
        words = [_MAGIC, self.version, 0, self._last + 1, 0]
        for capability in self.capabilities:
            words += _encoded("Capability", CAPABILITIES[capability])
        for extension in self.extensions:
            words += _encoded("Extension", *_text(extension))
        words += _encoded("ExtInstImport", self._glsl, *_text("GLSL.std.450"))
        words += _encoded("MemoryModel", _PHYSICAL_ADDRESSES, _VULKAN_MEMORY)
        words += _encoded("EntryPoint", _COMPUTE, self.entry, *_text("main"), *self._variables)
        return array.array("I", [*words, *self._modes, *self._decorations, *self._declarations, *self.code]).tobytes()
