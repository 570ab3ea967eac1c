"""Loads libLLVM, and gives its C functions their types on first use."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rutile.compiler.llvm import enums

_TYPES: dict[str, Any] = {
    "v": None,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "h": ctypes.c_uint16,
    "q": ctypes.c_uint64,
    "d": ctypes.c_double,
}
_ENUMERATIONS: dict[str, type[enum.Enum]] = {
    "B": enums.FlagBehaviour,
    "C": enums.Compare,
    "D": enums.Record,
    "F": enums.FastMath,
    "G": enums.FloatCompare,
    "I": enums.Visibility,
    "K": enums.Kind,
    "L": enums.Linkage,
    "O": enums.Op,
    "R": enums.Ordering,
    "S": enums.Severity,
    "T": enums.TypeKind,
    "U": enums.Update,
    "W": enums.Wrap,
}
"""Results and arguments that are translated between the library's numbers and ours."""

# By signature: the result, then the arguments, in the letters above. The names lack their `LLVM` prefix.
_FUNCTIONS = {
    "v": """InitializeNVPTXTargetInfo InitializeNVPTXTarget InitializeNVPTXTargetMC InitializeNVPTXAsmPrinter
        InitializeX86TargetInfo InitializeX86Target InitializeX86TargetMC InitializeX86AsmPrinter InitializeX86AsmParser
        InitializeAArch64TargetInfo InitializeAArch64Target InitializeAArch64TargetMC InitializeAArch64AsmPrinter
        InitializeAArch64AsmParser""",
    "p": "ContextCreate CreatePassBuilderOptions CreateTargetMachineOptions",
    "u": "DebugMetadataVersion",
    "pp": """TypeOf GetFirstUse GetNextUse GetUser GetFirstFunction GetNextFunction GetFirstGlobal GetNextGlobal
        GetFirstGlobalAlias GetNextGlobalAlias AliasGetAliasee GetFirstBasicBlock GetNextBasicBlock GetFirstInstruction
        GetNextInstruction GetInstructionParent GetBasicBlockParent GetBasicBlockTerminator GetCalledValue
        GetCalledFunctionType GetInitializer GlobalGetValueType GetAllocatedType GetGEPSourceElementType GetElementType
        GetReturnType GetGlobalParent InstructionGetDebugLoc DILocationGetScope DILocationGetInlinedAt DIScopeGetFile
        GetSubprogram CloneModule WriteBitcodeToMemoryBuffer GetBufferStart PrintModuleToString PrintValueToString
        PrintTypeToString CreateBuilderInContext CreateTargetDataLayout GetModuleDataLayout GetErrorMessage GetUndef
        GetPoison ConstNull VoidTypeInContext HalfTypeInContext BFloatTypeInContext FloatTypeInContext
        DoubleTypeInContext BuildRetVoid BuildUnreachable GetInsertBlock GetDiagInfoDescription ValueAsMetadata
        BasicBlockAsValue GetFirstParam GetNextParam GetParamParent
        DIGlobalVariableExpressionGetVariable IsAConstantInt InstructionClone GetFirstDbgRecord GetNextDbgRecord
        IsAConstantFP DbgVariableRecordGetVariable GetIndices GetTypeAttributeValue""",
    "sp": "GetSection GetSectionName",
    "ip": """GetNumOperands IsDeclaration IsGlobalConstant GetVolatile IsThreadLocal StripModuleDebugInfo
        CanValueUseFastMathFlags GetIsDisjoint GetNSW GetNUW IsAtomic""",
    "Cp": "GetICmpPredicate",
    "Dp": "DbgRecordGetKind",
    "Fp": "GetFastMathFlags",
    "Gp": "GetFCmpPredicate",
    "Ip": "GetVisibility",
    "Kp": "GetValueKind",
    "Lp": "GetLinkage",
    "Op": "GetInstructionOpcode GetConstOpcode",
    "Rp": "GetOrdering GetCmpXchgSuccessOrdering GetCmpXchgFailureOrdering",
    "Sp": "GetDiagInfoSeverity",
    "Tp": "GetTypeKind",
    "Up": "GetAtomicRMWBinOp",
    "Wp": "GEPGetNoWrapFlags",
    "vpF": "SetFastMathFlags",
    "vpI": "SetVisibility",
    "vpL": "SetLinkage",
    "vpR": "SetOrdering",
    "up": """GetIntTypeWidth CountBasicBlocks GetNumArgOperands GetNumSuccessors CountIncoming GetAlignment
        CountStructElementTypes GetVectorSize DILocationGetLine DILocationGetColumn GetMDNodeNumOperands
        GetPointerAddressSpace GetAtomicSyncScopeID DITypeGetAlignInBits GetFunctionCallConv CountParamTypes
        GetNumIndices""",
    "hp": "GetDINodeTag",
    "qp": """ConstIntGetZExtValue GetBufferSize GetArrayLength2 DITypeGetSizeInBits DITypeGetOffsetInBits
        GetEnumAttributeValue""",
    "vp": """InstructionEraseFromParent InstructionRemoveFromParent
        RemoveBasicBlockFromParent DeleteBasicBlock DeleteFunction DeleteGlobal DisposeModule
        DisposeMemoryBuffer DisposeMessage ContextDispose DisposeModuleFlagsMetadata DisposeTargetMachineOptions
        DisposeBuilder DisposePassBuilderOptions InstallFatalErrorHandler GlobalClearMetadata""",
    "ppu": """GetOperand GetSuccessor GetIncomingValue GetIncomingBlock GetAggregateElement StructGetTypeAtIndex
        GetSwitchCaseValue IntTypeInContext PointerTypeInContext VectorType GetMetadata
        ValueMetadataEntriesGetMetadata DbgVariableRecordGetValue""",
    "ppq": "ArrayType2",
    "ppd": "ConstReal",
    "dpp": "ConstRealGetDouble",
    "pps": "GetNamedFunction GetNamedGlobal",
    "psp": "ModuleCreateWithNameInContext",
    "ppp": """GetValueName2 GetRawDataValues DIFileGetFilename DIFileGetDirectory DITypeGetName GetMDString
        BuildRet BuildBr ConstAddrSpaceCast GetInlineAsmAsmString GlobalCopyAllMetadata CopyModuleFlagsMetadata
        GetStringAttributeValue ConstBitCast ConstIntToPtr MetadataAsValue""",
    "ipu": "ModuleFlagEntriesGetFlagBehavior",
    "vpsp": "GetNamedMetadataOperands",
    "ipp": "LinkModules2",
    "qpp": "ABISizeOfType StoreSizeOfType",
    "upp": "ABIAlignmentOfType",
    "qppu": "OffsetOfElement",
    "vpp": """ReplaceAllUsesWith SetInitializer PositionBuilderBefore PositionBuilderAtEnd SetCurrentDebugLocation2
        SetModuleDataLayout GetMDNodeOperands SetSubprogram SetComdat SetPersonalityFn InstructionSetDebugLoc
        GetParamTypes AliasSetAliasee InsertIntoBuilder MetadataReplaceAllUsesWith MoveBasicBlockBefore
        AppendExistingBasicBlock""",
    "vps": """SetTarget SetSection TargetMachineOptionsSetCPU TargetMachineOptionsSetFeatures
        TargetMachineOptionsSetABI""",
    "vpi": """SetGlobalConstant SetExternallyInitialized SetVolatile SetNUW
        TargetMachineOptionsSetCodeGenOptLevel TargetMachineOptionsSetRelocMode
        SetUnnamedAddress PassBuilderOptionsSetLoopVectorization PassBuilderOptionsSetSLPVectorization
        PassBuilderOptionsSetLoopInterleaving SetTargetMachineAsmVerbosity ContextSetDiscardValueNames""",
    "vpu": "SetAlignment SetInstructionCallConv SetFunctionCallConv SetAtomicSyncScopeID",
    "vpsq": "SetValueName2 SetSourceFileName SetModuleIdentifier SetModuleInlineAsm2",
    "vpup": "SetSuccessor SetOperand SetMetadata AddAttributeAtIndex AddCallSiteAttribute",
    "vpuu": "RemoveEnumAttributeAtIndex RemoveCallSiteEnumAttribute",
    "vpusu": "RemoveStringAttributeAtIndex",
    "ppuu": "GetEnumAttributeAtIndex GetCallSiteEnumAttribute",
    "usq": "GetEnumAttributeKindForName",
    "upsq": "GetSyncScopeID",
    "upsu": "GetMDKindIDInContext",
    "ppuuss": "CreateConstantRangeAttribute",
    "ppuupp": "DIBuilderCreateDebugLocation",
    "vpBsqp": "AddModuleFlag",
    "ppuq": "CreateEnumAttribute",
    "ppup": "CreateTypeAttribute ConstIntOfArbitraryPrecision",
    "ppsusu": "CreateStringAttribute",
    "ppusu": "GetStringAttributeAtIndex GetCallSiteStringAttribute",
    "pppq": "MDNodeInContext2 TemporaryMDNode",
    "ppsq": "MDStringInContext2",
    "ppsqi": "ConstStringInContext2",
    "pppui": "FunctionType StructTypeInContext",
    "pppsu": "AddGlobalInAddressSpace",
    "ppps": "InsertBasicBlockInContext AppendBasicBlockInContext BuildAlloca BuildPhi BuildFNeg BuildFreeze",
    "ppsqsqiiii": "GetInlineAsm",
    "psqs": "CreateMemoryBufferWithMemoryRangeCopy",
    "ippp": "ParseBitcodeInContext2 GetBitcodeModuleInContext2",
    "ipppp": "ParseIRInContext2",
    "ipip": "VerifyModule",
    "ispp": "GetTargetFromTriple",
    "ppsp": "AddFunction CreateTargetMachineWithOptions",
    "ippipp": "TargetMachineEmitToMemoryBuffer",
    "ppspp": "RunPasses",
    "vipp": "ParseCommandLineOptions",
    "vppp": "ContextSetDiagnosticHandler",
    "pppp": "BuildStore",
    "pppps": "BuildLoad2 BuildExtractElement",
    "ppppp": "BuildCondBr",
    "ppOpps": "BuildBinOp BuildCast",
    "ppCpps": "BuildICmp",
    "ppGpps": "BuildFCmp",
    "ppppps": "BuildSelect BuildInsertElement",
    "pppppus": "BuildCall2 BuildGEP2",
    "pppus": "BuildExtractValue",
    "ppppus": "BuildInsertValue",
    "vpppu": "AddIncoming",
    "ppUppRu": "BuildAtomicRMWSyncScope",
    "pppppRRu": "BuildAtomicCmpXchgSyncScope",
    "ppRus": "BuildFenceSyncScope",
}
_SIGNATURES = {name: letters for letters, names in _FUNCTIONS.items() for name in names.split()}


class LlvmError(Exception):
    """LLVM refused something that the compiler gave it, or lacks something that the compiler needs."""


class Numbering(dict[int, Any]):
    """Maps the library's numbers for one enumeration to our members, and `theirs` maps back."""

    def __init__(self, enumeration: type[enum.Enum]) -> None:
        self.enumeration = enumeration
        self.theirs: dict[Any, int] = {}

    def add(self, member: enum.Enum, number: int) -> None:
        if self.setdefault(number, member) is not member:
            raise LlvmError(f"this LLVM does not tell {member!r} from {self[number]!r}")
        self.theirs.setdefault(member, number)

    def __missing__(self, number: int) -> Any:
        if issubclass(self.enumeration, enum.Flag):
            return self.enumeration(sum(flag.value for flag, bits in self.theirs.items() if number & bits))
        return self.enumeration["UNKNOWN"]

    def from_param(self, member: Any) -> int:
        """Gives the library's number. ctypes calls this for each argument of the enumeration's type."""
        if not isinstance(member, self.enumeration):
            raise LlvmError(f"{member!r} is no {self.enumeration.__name__}")
        if isinstance(member, enum.Flag):
            return sum(self.theirs[flag] for flag in member)
        if member not in self.theirs:
            raise LlvmError(f"{member!r} has no number in this LLVM")
        return self.theirs[member]


@functools.cache
def numbering(enumeration: type[enum.Enum]) -> Numbering:
    return Numbering(enumeration)


def native(member: enum.Enum) -> int:
    """Gives the library's number for a member of one of our enumerations."""
    return numbering(type(member)).from_param(member)


class _Api:
    """`llvm.TypeOf(value)` calls `LLVMTypeOf`. Handles are plain integers, and a null one is None."""

    library: ctypes.CDLL
    context: int
    errors: list[str]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.untranslated(name)
        result, *arguments = list(_SIGNATURES[name])
        if result in _ENUMERATIONS:
            function.restype = numbering(_ENUMERATIONS[result]).__getitem__
        function.argtypes = [_TYPES[each] if each in _TYPES else numbering(_ENUMERATIONS[each]) for each in arguments]
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    def untranslated(self, name: str) -> Any:
        """Gives a function that takes and returns the library's own numbers."""
        result, *arguments = (_TYPES.get(letter, ctypes.c_int) for letter in _SIGNATURES[name])
        if not hasattr(self.library, "LLVM" + name):
            raise LlvmError(f"this LLVM lacks the function LLVM{name}; Rutile works with LLVM 22 and 23")
        return ctypes.CFUNCTYPE(result, *arguments)(("LLVM" + name, self.library))


llvm = _Api()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _note_diagnostic(info: int, _: int) -> None:
    if llvm.GetDiagInfoSeverity(info) == enums.Severity.ERROR:
        llvm.errors.append(take_message(llvm.GetDiagInfoDescription(info)))


def load(path: Path, options: Sequence[str]) -> None:
    """Loads the library. `options` are as for LLVM's own command-line tools, and it ignores any that it lacks."""
    try:
        llvm.library = ctypes.CDLL(str(path))
    except OSError as error:
        raise LlvmError(str(error)) from None
    llvm.context = llvm.ContextCreate()
    llvm.errors = []
    llvm.ContextSetDiagnosticHandler(llvm.context, _note_diagnostic, None)
    set_options(options)


def set_options(options: Sequence[str]) -> None:
    """Sets options of the library's passes, for the whole process."""
    words = [word.encode() for word in ("rutile", *options)]
    llvm.ParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), None)


@contextlib.contextmanager
def changed_option(name: str, value: int, usual: int) -> Iterator[None]:
    """Gives an option another value for a while."""
    set_options([f"-{name}={value}"])
    try:
        yield
    finally:
        set_options([f"-{name}={usual}"])


def array(handles: Sequence[int]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(handles))(*handles)


def counted_bytes(getter: Callable[..., Any], handle: int) -> bytes:
    """Calls a function that returns a pointer, and writes the length through its last argument."""
    length = ctypes.c_size_t()
    start = getter(handle, ctypes.byref(length))
    return ctypes.string_at(start, length.value) if start else b""


def take_message(message: int | None) -> str:
    text = ctypes.string_at(message).decode(errors="replace") if message else ""
    llvm.DisposeMessage(message)
    return text


def take_buffer(buffer: int | None) -> bytes:
    data = ctypes.string_at(llvm.GetBufferStart(buffer), llvm.GetBufferSize(buffer))
    llvm.DisposeMemoryBuffer(buffer)
    return data


@functools.cache
def demangle(symbol: str) -> str:
    """Gives the Rust path of a v0 symbol. Any other name is returned as it is."""
    if not symbol.startswith("_R"):
        return symbol
    # The C API has no demangler. This C++ function takes a `string_view`, which travels as a length and a pointer.
    name = "_ZN4llvm12rustDemangleESt17basic_string_viewIcSt11char_traitsIcEE"
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)((name, llvm.library))
    mangled = symbol.partition(".")[0].encode()
    return take_message(function(len(mangled), mangled)) or symbol
