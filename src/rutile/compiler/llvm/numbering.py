"""Learns the library's number for each member of our enumerations, by parsing an example of it and asking."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rutile.compiler.llvm.api import LlvmError, array, llvm, numbering, take_message
from rutile.compiler.llvm.enums import (
    Compare,
    Convention,
    FastMath,
    FlagBehaviour,
    FloatCompare,
    Kind,
    Linkage,
    Memory,
    Op,
    Operand,
    Ordering,
    Record,
    Severity,
    TypeKind,
    Update,
    Visibility,
    Wrap,
)

_Member = TypeVar("_Member", bound=enum.Enum)

_INTEGER_OPERATORS = "add sub mul udiv sdiv urem srem shl lshr ashr and or xor"
_INSTRUCTIONS = (
    *((Op[name.upper()], f"{name} i32 %n, %n") for name in _INTEGER_OPERATORS.split()),
    *((Op[name.upper()], f"{name} float %x, %x") for name in ("fadd", "fsub", "fmul", "fdiv", "frem")),
    (Op.RET, "ret void"),
    (Op.BR, "br label %end"),
    (Op.BR, "br i1 %b, label %end, label %end"),
    (Op.SWITCH, "switch i32 %n, label %end []"),
    (Op.INVOKE, "invoke void %p() to label %end unwind label %end"),
    (Op.LANDINGPAD, "landingpad i32 cleanup"),
    (Op.RESUME, "resume i32 %n"),
    (Op.UNREACHABLE, "unreachable"),
    (Op.FNEG, "fneg float %x"),
    (Op.ALLOCA, "alloca i32"),
    (Op.LOAD, "load i32, ptr %p"),
    (Op.STORE, "store i32 %n, ptr %p"),
    (Op.GEP, "getelementptr i8, ptr %p, i32 %n"),
    (Op.TRUNC, "trunc i32 %n to i8"),
    (Op.ZEXT, "zext i32 %n to i64"),
    (Op.SEXT, "sext i32 %n to i64"),
    (Op.FPTOUI, "fptoui float %x to i32"),
    (Op.FPTOSI, "fptosi float %x to i32"),
    (Op.UITOFP, "uitofp i32 %n to float"),
    (Op.SITOFP, "sitofp i32 %n to float"),
    (Op.FPTRUNC, "fptrunc float %x to half"),
    (Op.FPEXT, "fpext float %x to double"),
    (Op.PTRTOINT, "ptrtoint ptr %p to i64"),
    (Op.PTRTOINT, "ptrtoaddr ptr %p to i64"),
    (Op.INTTOPTR, "inttoptr i32 %n to ptr"),
    (Op.BITCAST, "bitcast i32 %n to float"),
    (Op.ADDRSPACECAST, "addrspacecast ptr %p to ptr addrspace(1)"),
    (Op.ICMP, "icmp eq i32 %n, %n"),
    (Op.FCMP, "fcmp oeq float %x, %x"),
    (Op.PHI, "phi i32 [%n, %end]"),
    (Op.CALL, "call void %p()"),
    (Op.SELECT, "select i1 %b, i32 %n, i32 %n"),
    (Op.FREEZE, "freeze i32 %n"),
    (Op.EXTRACTELEMENT, "extractelement <2 x i32> %v, i32 0"),
    (Op.INSERTELEMENT, "insertelement <2 x i32> %v, i32 %n, i32 0"),
    (Op.SHUFFLEVECTOR, "shufflevector <2 x i32> %v, <2 x i32> %v, <2 x i32> zeroinitializer"),
    (Op.EXTRACTVALUE, "extractvalue {i32} poison, 0"),
    (Op.INSERTVALUE, "insertvalue {i32} poison, i32 %n, 0"),
    (Op.FENCE, "fence seq_cst"),
    (Op.CMPXCHG, "cmpxchg ptr %p, i32 %n, i32 %n seq_cst seq_cst"),
    (Op.ATOMICRMW, "atomicrmw add ptr %p, i32 %n seq_cst"),
)
"""Where a member has two examples, the first is the one that is built."""

_OPERANDS = {
    Kind.ARGUMENT: "i32 %n",
    Kind.FUNCTION: "ptr @example",
    Kind.ALIAS: "ptr @alias",
    Kind.GLOBAL: "ptr @global",
    Kind.EXPRESSION: "ptr getelementptr (i8, ptr @global, i64 1)",
    Kind.ARRAY: "[1 x ptr] [ptr @global]",
    Kind.STRUCT: "{ptr} {ptr @global}",
    Kind.VECTOR: "<2 x ptr> <ptr @global, ptr null>",
    Kind.UNDEF: "i32 undef",
    Kind.POISON: "i32 poison",
    Kind.ZEROS: "[2 x i32] zeroinitializer",
    Kind.DATA_ARRAY: '[2 x i8] c"ab"',
    Kind.DATA_VECTOR: "<2 x i32> <i32 1, i32 2>",
    Kind.INTEGER: "i32 1",
    Kind.FLOAT: "float 1.0",
    Kind.NULL: "ptr null",
    Kind.METADATA: "metadata !{}",
}

_TYPES = {
    TypeKind.HALF: "half poison",
    TypeKind.BFLOAT: "bfloat poison",
    TypeKind.FLOAT: "float poison",
    TypeKind.DOUBLE: "double poison",
    TypeKind.QUAD: "fp128 poison",
    TypeKind.INTEGER: "i32 poison",
    TypeKind.POINTER: "ptr poison",
    TypeKind.STRUCT: "{i32} poison",
    TypeKind.ARRAY: "[1 x i32] poison",
    TypeKind.VECTOR: "<2 x i32> poison",
    TypeKind.METADATA: "metadata !{}",
}

_ORDERINGS = {
    Ordering.NONE: "load i32, ptr %p",
    Ordering.UNORDERED: "load atomic i32, ptr %p unordered, align 4",
    Ordering.RELAXED: "load atomic i32, ptr %p monotonic, align 4",
    Ordering.ACQUIRE: "fence acquire",
    Ordering.RELEASE: "fence release",
    Ordering.ACQ_REL: "fence acq_rel",
    Ordering.SEQ_CST: "fence seq_cst",
}

_LINKAGES = {
    Linkage.EXTERNAL: "",
    Linkage.LINK_ONCE: "linkonce_odr",
    Linkage.WEAK: "weak_odr",
    Linkage.INTERNAL: "internal",
    Linkage.PRIVATE: "private",
}

_FAST_MATH = {
    FastMath.REASSOCIATE: "reassoc",
    FastMath.NO_SIGNED_ZEROS: "nsz",
    FastMath.RECIPROCAL: "arcp",
    FastMath.APPROXIMATE: "afn",
}

_TYPE = "!DICompositeType(tag: DW_TAG_structure_type, {})"
_SUBPROGRAM = "!DISubprogram({}, type: !DISubroutineType(types: !{{}}), spFlags: 0)"
_DEBUG_NODES = (
    (Operand.SCOPE, _TYPE.format("scope: !1")),
    (Operand.SCOPE, "!DINamespace(scope: !1)"),
    (Operand.SCOPE, "!DILexicalBlock(scope: !1)"),
    (Operand.NAME, _TYPE.format('name: "it"')),
    (Operand.NAME, '!DINamespace(scope: null, name: "it")'),
    (Operand.NAME, _SUBPROGRAM.format('name: "it"')),
    (Operand.LINKAGE_NAME, _SUBPROGRAM.format('linkageName: "it"')),
    (Operand.TEMPLATE_PARAMETERS, _SUBPROGRAM.format("templateParams: !1")),
    (Operand.SIGNATURE, "!DISubprogram(type: !1, spFlags: 0)"),
    (Operand.TYPES, "!DISubroutineType(types: !1)"),
    (Operand.TEMPLATE_TYPE, "!DITemplateTypeParameter(type: !1)"),
    (Operand.BASE, _TYPE.format("baseType: !1")),
    (Operand.BASE, "!DIDerivedType(tag: DW_TAG_member, baseType: !1)"),
    (Operand.ELEMENTS, _TYPE.format("elements: !1")),
    (Operand.EXTRA, "!DIDerivedType(tag: DW_TAG_member, baseType: null, extraData: !1)"),
    (Operand.DISCRIMINATOR, _TYPE.format("discriminator: !1")),
    (Operand.VARIABLE_TYPE, "!DILocalVariable(scope: !{}, type: !1)"),
    (Operand.VARIABLE_TYPE, '!DIGlobalVariable(name: "other", type: !1)'),
    (Operand.ENUMERATOR_NAME, '!DIEnumerator(name: "it", value: 0)'),
    (Operand.COUNT, "!DISubrange(count: !1)"),
)
"""In each, the field holds the node `!1` or the string `it`. Nodes that share a field must have it in one place."""

_DECLARED_VARIABLE = """
define void @example(ptr %p) !dbg !2 {
    #dbg_declare(ptr %p, !DILocalVariable(scope: !2), !DIExpression(), !DILocation(line: 1, scope: !2))
    ret void
}
!llvm.dbg.cu = !{!1}
!llvm.module.flags = !{!0}
!0 = !{i32 2, !"Debug Info Version", i32 VERSION}
!1 = distinct !DICompileUnit(language: DW_LANG_Rust, file: !DIFile(filename: "example", directory: ""))
!2 = distinct !DISubprogram(name: "example", unit: !1, type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition)
"""


def learn() -> None:
    """Fills in the binding's translations, or raises `LlvmError` if the library does not understand an example."""
    context = llvm.ContextCreate()
    try:
        examples = _Examples(context)
        _learn_values(examples)
        _learn_instructions(examples)
        _learn_globals(examples)
        _learn_debug_information(examples)
        _learn_severity(context)
    finally:
        llvm.ContextDispose(context)


class _Examples:
    """Parses pieces of IR in a context of their own, which owns them."""

    def __init__(self, context: int) -> None:
        self.context = context

    def module(self, text: str) -> int:
        buffer = llvm.CreateMemoryBufferWithMemoryRangeCopy(text.encode(), len(text), b"example")
        module, message = ctypes.c_void_p(), ctypes.c_void_p()
        if llvm.ParseIRInContext2(self.context, buffer, ctypes.byref(module), ctypes.byref(message)):
            raise LlvmError(f"this LLVM no longer reads IR that Rutile knows: {take_message(message.value)}")
        llvm.DisposeMemoryBuffer(buffer)
        return module.value or 0

    def function(self, text: str) -> int:
        return int(llvm.GetFirstFunction(self.module(text)))

    def instruction(self, text: str) -> int:
        function = self.function(
            "@global = global i64 0  @alias = alias i64, ptr @global\n"
            "define void @example(i32 %n, float %x, i1 %b, ptr %p, <2 x i32> %v) {\n"
            f"{text}\n ret void\n end: ret void\n}}"
        )
        return int(llvm.GetFirstInstruction(llvm.GetFirstBasicBlock(function)))

    def operand(self, text: str) -> int:
        return int(llvm.GetOperand(self.instruction(f"call void %p({text})"), 0))


def _note(member: enum.Enum, getter: str, example: int) -> None:
    numbering(type(member)).add(member, llvm.untranslated(getter)(example))


def _note_all(getter: str, parse: Callable[[str], int], texts: Mapping[_Member, str]) -> None:
    for member, text in texts.items():
        _note(member, getter, parse(text))


def _learn_values(examples: _Examples) -> None:
    _note_all("GetValueKind", examples.operand, _OPERANDS)
    call = examples.instruction('call void asm "", ""()')
    _note(Kind.INSTRUCTION, "GetValueKind", call)
    _note(Kind.INLINE_ASM, "GetValueKind", llvm.GetCalledValue(call))
    _note_all("GetTypeKind", lambda text: int(llvm.TypeOf(examples.operand(text))), _TYPES)
    block = llvm.BasicBlockAsValue(llvm.GetInstructionParent(call))
    _note(Kind.BLOCK, "GetValueKind", block)
    _note(TypeKind.LABEL, "GetTypeKind", llvm.TypeOf(block))
    _note(TypeKind.VOID, "GetTypeKind", llvm.TypeOf(call))
    _note(TypeKind.FUNCTION, "GetTypeKind", llvm.GetCalledFunctionType(call))


def _learn_instructions(examples: _Examples) -> None:
    _note(Op.NONE, "GetInstructionOpcode", examples.operand("i32 %n"))
    for op, text in _INSTRUCTIONS:
        _note(op, "GetInstructionOpcode", examples.instruction(text))
    comparisons = {each: f"icmp {each.name.lower()} i32 %n, %n" for each in Compare if each != Compare.UNKNOWN}
    _note_all("GetICmpPredicate", examples.instruction, comparisons)
    tests = {each: f"fcmp {each.name.lower()} float %x, %x" for each in FloatCompare if each != FloatCompare.UNKNOWN}
    _note_all("GetFCmpPredicate", examples.instruction, tests)
    _note_all("GetOrdering", examples.instruction, _ORDERINGS)
    for update in Update:
        if update == Update.UNKNOWN:
            continue
        name = "xchg" if update == Update.EXCH else update.name.lower()
        value = "float %x" if name.startswith("f") else "i32 %n"
        _note(update, "GetAtomicRMWBinOp", examples.instruction(f"atomicrmw {name} ptr %p, {value} seq_cst"))
    for flag, word in _FAST_MATH.items():
        _note(flag, "GetFastMathFlags", examples.instruction(f"fadd {word} float %x, %x"))

    def promises(word: str) -> int:
        gep = examples.instruction(f"getelementptr {word} i8, ptr %p, i32 %n")
        return int(llvm.untranslated("GEPGetNoWrapFlags")(gep))

    numbering(Wrap).add(Wrap.NO_SIGNED_WRAP, promises("nusw"))
    numbering(Wrap).add(Wrap.NO_UNSIGNED_WRAP, promises("nuw"))
    numbering(Wrap).add(Wrap.IN_BOUNDS, promises("inbounds") & ~promises("nusw"))  # One implies the other.


def _learn_globals(examples: _Examples) -> None:
    def defined(linkage: str) -> int:
        return examples.function(f"define {linkage} void @example() {{ ret void }}")

    _note_all("GetLinkage", defined, _LINKAGES)
    _note(Visibility.DEFAULT, "GetVisibility", defined(""))
    _note(Convention.KERNEL, "GetFunctionCallConv", defined("ptx_kernel"))
    kind, of_function = llvm.GetEnumAttributeKindForName(b"memory", len("memory")), 0xFFFF_FFFF
    for effect, text in {Memory.NONE: "none", Memory.READ: "read, inaccessiblemem: none"}.items():
        function = examples.function(f"declare void @example() memory({text})")
        _note(effect, "GetEnumAttributeValue", llvm.GetEnumAttributeAtIndex(function, of_function, kind))
    # The IR's own number for this behaviour is part of the bitcode format.
    flagged = examples.module('!llvm.module.flags = !{!0}  !0 = !{i32 4, !"example", i32 1}')
    flags = llvm.CopyModuleFlagsMetadata(flagged, ctypes.byref(ctypes.c_size_t()))
    numbering(FlagBehaviour).add(FlagBehaviour.OVERRIDE, llvm.ModuleFlagEntriesGetFlagBehavior(flags, 0))
    llvm.DisposeModuleFlagsMetadata(flags)


def _learn_debug_information(examples: _Examples) -> None:
    def operands(node: int) -> list[int]:
        found = array([0] * llvm.GetMDNodeNumOperands(node))
        llvm.GetMDNodeOperands(node, found)
        return [each or 0 for each in found]

    positions: dict[Operand, int] = {}
    for field, text in _DEBUG_NODES:
        module = examples.module(f'!example = !{{!0}}  !0 = !{{{text}, !1, !"it"}}  !1 = !DIBasicType(name: "marker")')
        listed = array([0])
        llvm.GetNamedMetadataOperands(module, b"example", listed)
        node, *markers = operands(listed[0] or 0)
        found = [position for position, operand in enumerate(operands(node)) if operand in markers]
        if len(found) != 1 or positions.setdefault(field, found[0]) != found[0]:
            raise LlvmError(f"this LLVM keeps a field of `{text}` where Rutile cannot find it")
    numbering(Operand).theirs.update(positions)

    function = examples.function(_DECLARED_VARIABLE.replace("VERSION", str(llvm.DebugMetadataVersion())))
    first = llvm.GetFirstInstruction(llvm.GetFirstBasicBlock(function))
    if not (record := llvm.GetFirstDbgRecord(first)):
        raise LlvmError("this LLVM drops the debug records that Rutile knows")
    _note(Record.DECLARE, "DbgRecordGetKind", record)


def _learn_severity(context: int) -> None:
    """Provokes an error, by reading what is not bitcode."""

    def note(diagnostic: int, _: Any) -> None:
        _note(Severity.ERROR, "GetDiagInfoSeverity", diagnostic)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(note)
    llvm.ContextSetDiagnosticHandler(context, handler, None)
    buffer = llvm.CreateMemoryBufferWithMemoryRangeCopy(b"text", len("text"), b"example")
    llvm.ParseBitcodeInContext2(context, buffer, ctypes.byref(ctypes.c_void_p()))
    llvm.DisposeMemoryBuffer(buffer)
    if Severity.ERROR not in numbering(Severity).theirs:
        raise LlvmError("this LLVM does not report its errors as Rutile expects")
