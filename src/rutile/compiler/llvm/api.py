"""Loads libLLVM, and gives its C functions their types on first use."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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

# By signature: the result, then the arguments, in the letters above. The names lack their `LLVM` prefix.
_FUNCTIONS = {
    "v": """InitializeNVPTXTargetInfo InitializeNVPTXTarget InitializeNVPTXTargetMC InitializeNVPTXAsmPrinter
        InitializeX86TargetInfo InitializeX86Target InitializeX86TargetMC InitializeX86AsmPrinter InitializeX86AsmParser
        InitializeAArch64TargetInfo InitializeAArch64Target InitializeAArch64TargetMC InitializeAArch64AsmPrinter
        InitializeAArch64AsmParser""",
    "p": "ContextCreate CreatePassBuilderOptions",
    "pp": """TypeOf GetFirstUse GetNextUse GetUser GetFirstFunction GetNextFunction GetFirstGlobal GetNextGlobal
        GetFirstGlobalAlias GetNextGlobalAlias AliasGetAliasee GetFirstBasicBlock GetNextBasicBlock GetFirstInstruction
        GetNextInstruction GetInstructionParent GetBasicBlockParent GetBasicBlockTerminator GetCalledValue
        GetCalledFunctionType GetInitializer GlobalGetValueType GetAllocatedType GetGEPSourceElementType GetElementType
        GetReturnType GetGlobalParent InstructionGetDebugLoc DILocationGetScope DILocationGetInlinedAt DIScopeGetFile
        GetSubprogram CloneModule WriteBitcodeToMemoryBuffer GetBufferStart PrintModuleToString PrintValueToString
        PrintTypeToString CreateBuilderInContext CreateTargetDataLayout GetModuleDataLayout GetErrorMessage GetUndef
        GetPoison ConstNull VoidTypeInContext HalfTypeInContext BFloatTypeInContext FloatTypeInContext
        DoubleTypeInContext BuildRetVoid BuildUnreachable GetInsertBlock GetDiagInfoDescription ValueAsMetadata
        BasicBlockAsValue GetFirstParam GetNextParam
        DIGlobalVariableExpressionGetVariable IsAConstantInt InstructionClone GetFirstDbgRecord GetNextDbgRecord
        DbgVariableRecordGetVariable""",
    "sp": "GetSection GetSectionName",
    "ip": """GetValueKind GetInstructionOpcode GetConstOpcode GetTypeKind GetNumOperands GetICmpPredicate IsDeclaration
        GetCmpXchgFailureOrdering DbgRecordGetKind
        IsGlobalConstant GetLinkage GetOrdering GetVolatile IsThreadLocal GetAtomicRMWBinOp GetDiagInfoSeverity
        StripModuleDebugInfo CanValueUseFastMathFlags GetIsDisjoint GetNUW IsAtomic GetCmpXchgSuccessOrdering""",
    "up": """GetIntTypeWidth CountBasicBlocks GetNumArgOperands GetNumSuccessors CountIncoming GetAlignment
        CountStructElementTypes GetVectorSize DILocationGetLine DILocationGetColumn GetMDNodeNumOperands
        GetPointerAddressSpace GetAtomicSyncScopeID DITypeGetAlignInBits GetFunctionCallConv GetFastMathFlags
        CountParamTypes GEPGetNoWrapFlags""",
    "hp": "GetDINodeTag",
    "qp": """ConstIntGetZExtValue GetBufferSize GetArrayLength2 DITypeGetSizeInBits DITypeGetOffsetInBits
        GetEnumAttributeValue""",
    "vp": """InstructionEraseFromParent InstructionRemoveFromParent DeleteFunction DeleteGlobal DisposeModule
        DisposeMemoryBuffer DisposeMessage
        DisposeBuilder DisposePassBuilderOptions InstallFatalErrorHandler GlobalClearMetadata""",
    "ppu": """GetOperand GetSuccessor GetIncomingValue GetIncomingBlock GetAggregateElement StructGetTypeAtIndex
        GetSwitchCaseValue IntTypeInContext PointerTypeInContext VectorType GetMetadata
        ValueMetadataEntriesGetMetadata DbgVariableRecordGetValue""",
    "ppq": "ArrayType2",
    "ppd": "ConstReal",
    "pps": "GetNamedFunction GetNamedGlobal",
    "psp": "ModuleCreateWithNameInContext",
    "ppp": """GetValueName2 GetAsString DIFileGetFilename DIFileGetDirectory DITypeGetName GetMDString MetadataAsValue
        BuildRet BuildBr ConstAddrSpaceCast GetInlineAsmAsmString GlobalCopyAllMetadata""",
    "ipp": "LinkModules2",
    "qpp": "ABISizeOfType StoreSizeOfType",
    "upp": "ABIAlignmentOfType",
    "qppu": "OffsetOfElement",
    "vpp": """ReplaceAllUsesWith SetInitializer PositionBuilderBefore PositionBuilderAtEnd SetCurrentDebugLocation2
        SetModuleDataLayout GetMDNodeOperands SetSubprogram SetComdat SetPersonalityFn InstructionSetDebugLoc
        GetParamTypes AliasSetAliasee InsertIntoBuilder MetadataReplaceAllUsesWith MoveBasicBlockBefore""",
    "vps": "SetTarget SetSection",
    "vpi": """SetLinkage SetVisibility SetGlobalConstant SetExternallyInitialized SetOrdering SetVolatile SetNUW
        SetUnnamedAddress PassBuilderOptionsSetLoopVectorization PassBuilderOptionsSetSLPVectorization
        PassBuilderOptionsSetLoopInterleaving SetTargetMachineAsmVerbosity ContextSetDiscardValueNames""",
    "vpu": "SetAlignment SetInstructionCallConv SetFunctionCallConv SetFastMathFlags SetAtomicSyncScopeID",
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
    "vpisqp": "AddModuleFlag",
    "ppuq": "CreateEnumAttribute",
    "ppup": "CreateTypeAttribute ConstIntOfArbitraryPrecision",
    "ppsusu": "CreateStringAttribute",
    "pppq": "MDNodeInContext2 TemporaryMDNode",
    "ppsq": "MDStringInContext2",
    "ppsqi": "ConstStringInContext2",
    "pppui": "FunctionType StructTypeInContext",
    "ppsp": "AddFunction",
    "pppsu": "AddGlobalInAddressSpace",
    "ppps": "InsertBasicBlockInContext AppendBasicBlockInContext BuildAlloca BuildPhi BuildFNeg BuildFreeze",
    "ppsqsqiiii": "GetInlineAsm",
    "psqs": "CreateMemoryBufferWithMemoryRangeCopy",
    "ippp": "ParseBitcodeInContext2 GetBitcodeModuleInContext2",
    "ipppp": "ParseIRInContext",
    "ipip": "VerifyModule",
    "ispp": "GetTargetFromTriple",
    "ppsssiii": "CreateTargetMachine",
    "ippipp": "TargetMachineEmitToMemoryBuffer",
    "ppspp": "RunPasses",
    "vipp": "ParseCommandLineOptions",
    "vppp": "ContextSetDiagnosticHandler",
    "pppp": "BuildStore",
    "pppps": "BuildLoad2 BuildExtractElement",
    "ppppp": "BuildCondBr",
    "ppipps": "BuildBinOp BuildCast BuildICmp",
    "ppppps": "BuildSelect BuildInsertElement",
    "pppppus": "BuildCall2 BuildGEP2",
    "pppus": "BuildExtractValue",
    "ppppus": "BuildInsertValue",
    "vpppu": "AddIncoming",
    "ppippiu": "BuildAtomicRMWSyncScope",
    "pppppiiu": "BuildAtomicCmpXchgSyncScope",
    "ppius": "BuildFenceSyncScope",
}
_SIGNATURES = {name: letters for letters, names in _FUNCTIONS.items() for name in names.split()}


class _Api:
    """`llvm.TypeOf(value)` calls `LLVMTypeOf`. Handles are plain integers, and a null one is None."""

    library: ctypes.CDLL
    context: int
    errors: list[str]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        result, *arguments = (_TYPES[letter] for letter in _SIGNATURES[name])
        function = ctypes.CFUNCTYPE(result, *arguments)(("LLVM" + name, self.library))
        setattr(self, name, function)
        return function


llvm = _Api()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _note_diagnostic(info: int, _: int) -> None:
    if llvm.GetDiagInfoSeverity(info) == 0:
        llvm.errors.append(take_message(llvm.GetDiagInfoDescription(info)))


def load(path: Path, options: Sequence[str]) -> None:
    """Loads the library, once in a process. `options` are as for LLVM's own command-line tools."""
    if "library" in vars(llvm):
        return
    llvm.library = ctypes.CDLL(str(path))
    llvm.context = llvm.ContextCreate()
    llvm.errors = []
    llvm.ContextSetDiagnosticHandler(llvm.context, _note_diagnostic, None)
    words = [word.encode() for word in ("rutile", *options)]
    llvm.ParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), None)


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
    """The Rust path of a v0 symbol. Any other name is returned as it is."""
    if not symbol.startswith("_R"):
        return symbol
    # The C API has no demangler. This C++ function takes a `string_view`, which travels as a length and a pointer.
    name = "_ZN4llvm12rustDemangleESt17basic_string_viewIcSt11char_traitsIcEE"
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)((name, llvm.library))
    mangled = symbol.partition(".")[0].encode()
    return take_message(function(len(mangled), mangled)) or symbol
