"""LLVM's enumerations, in numbers of our own.

A release of LLVM may renumber any of them, so `numbering.py` learns the library's numbers, and the binding translates
at each call. Whatever the library has and a class here lacks is that class's `UNKNOWN`.
"""

from __future__ import annotations

import enum
from enum import auto


class Kind(enum.IntEnum):
    """What a value is."""

    UNKNOWN = -1
    ARGUMENT = 1
    BLOCK = auto()
    FUNCTION = auto()
    ALIAS = auto()
    GLOBAL = auto()
    EXPRESSION = auto()
    ARRAY = auto()
    STRUCT = auto()
    VECTOR = auto()
    UNDEF = auto()
    POISON = auto()
    ZEROS = auto()
    DATA_ARRAY = auto()
    DATA_VECTOR = auto()
    INTEGER = auto()
    FLOAT = auto()
    NULL = auto()
    METADATA = auto()
    INLINE_ASM = auto()
    INSTRUCTION = auto()


class TypeKind(enum.IntEnum):
    UNKNOWN = -1
    VOID = 1
    HALF = auto()
    BFLOAT = auto()
    FLOAT = auto()
    DOUBLE = auto()
    QUAD = auto()
    INTEGER = auto()
    POINTER = auto()
    STRUCT = auto()
    ARRAY = auto()
    VECTOR = auto()
    FUNCTION = auto()
    LABEL = auto()
    METADATA = auto()


class Op(enum.IntEnum):
    """Opcodes. The binary operators run from `ADD` to `XOR`."""

    UNKNOWN = -1
    NONE = 0
    """Stands for a value that is neither an instruction nor a constant expression."""
    RET = auto()
    BR = auto()
    """A branch, with or without a condition."""
    SWITCH = auto()
    INVOKE = auto()
    LANDINGPAD = auto()
    RESUME = auto()
    UNREACHABLE = auto()
    FNEG = auto()
    ADD = auto()
    FADD = auto()
    SUB = auto()
    FSUB = auto()
    MUL = auto()
    FMUL = auto()
    UDIV = auto()
    SDIV = auto()
    FDIV = auto()
    UREM = auto()
    SREM = auto()
    FREM = auto()
    SHL = auto()
    LSHR = auto()
    ASHR = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    ALLOCA = auto()
    LOAD = auto()
    STORE = auto()
    GEP = auto()
    TRUNC = auto()
    ZEXT = auto()
    SEXT = auto()
    FPTOUI = auto()
    FPTOSI = auto()
    UITOFP = auto()
    SITOFP = auto()
    FPTRUNC = auto()
    FPEXT = auto()
    PTRTOINT = auto()
    """Also `ptrtoaddr`, which gives the same number."""
    INTTOPTR = auto()
    BITCAST = auto()
    ADDRSPACECAST = auto()
    ICMP = auto()
    FCMP = auto()
    PHI = auto()
    CALL = auto()
    SELECT = auto()
    FREEZE = auto()
    EXTRACTELEMENT = auto()
    INSERTELEMENT = auto()
    SHUFFLEVECTOR = auto()
    EXTRACTVALUE = auto()
    INSERTVALUE = auto()
    FENCE = auto()
    CMPXCHG = auto()
    ATOMICRMW = auto()


class Compare(enum.IntEnum):
    """The predicates of `icmp`. The signed ones come last, from `SGT` on."""

    UNKNOWN = -1
    EQ = 1
    NE = auto()
    UGT = auto()
    UGE = auto()
    ULT = auto()
    ULE = auto()
    SGT = auto()
    SGE = auto()
    SLT = auto()
    SLE = auto()

    @property
    def unsigned(self) -> Compare:
        """The same comparison, for numbers that are not negative."""
        return Compare[self.name.replace("S", "U")]


class FloatCompare(enum.IntEnum):
    """The predicates of `fcmp`. One that starts with O is false if an operand is NaN, and one with U is true."""

    UNKNOWN = -1
    OEQ = 1
    OGT = auto()
    OGE = auto()
    OLT = auto()
    OLE = auto()
    ONE = auto()
    ORD = auto()
    UEQ = auto()
    UGT = auto()
    UGE = auto()
    ULT = auto()
    ULE = auto()
    UNE = auto()
    UNO = auto()


class Ordering(enum.IntEnum):
    """The orderings of atomic accesses, weakest first."""

    UNKNOWN = -1
    NONE = 0
    UNORDERED = auto()
    RELAXED = auto()
    ACQUIRE = auto()
    RELEASE = auto()
    ACQ_REL = auto()
    SEQ_CST = auto()


class Update(enum.IntEnum):
    """The operations of `atomicrmw`."""

    UNKNOWN = -1
    EXCH = 1
    ADD = auto()
    SUB = auto()
    AND = auto()
    NAND = auto()
    OR = auto()
    XOR = auto()
    MAX = auto()
    MIN = auto()
    UMAX = auto()
    UMIN = auto()
    FADD = auto()
    FSUB = auto()
    FMAX = auto()
    FMIN = auto()


class Linkage(enum.IntEnum):
    UNKNOWN = -1
    EXTERNAL = 1
    LINK_ONCE = auto()
    WEAK = auto()
    INTERNAL = auto()
    PRIVATE = auto()


class Visibility(enum.IntEnum):
    UNKNOWN = -1
    DEFAULT = 1


class Convention(enum.IntEnum):
    """Calling conventions. Others are only ever copied from one function to another, in the library's own numbers."""

    KERNEL = 1


class Memory(enum.IntEnum):
    """What a function does to memory, as the value of its attribute `memory`."""

    NONE = 0
    READ = auto()
    """Reads what the module can address. That leaves out the hidden state that `llvm.assume` is said to write."""


class Wrap(enum.IntFlag):
    """What a GEP promises. A promise that is not listed here is left out."""

    IN_BOUNDS = auto()
    NO_SIGNED_WRAP = auto()
    NO_UNSIGNED_WRAP = auto()


class FastMath(enum.IntFlag):
    REASSOCIATE = auto()
    NO_SIGNED_ZEROS = auto()
    RECIPROCAL = auto()
    APPROXIMATE = auto()


class FlagBehaviour(enum.IntEnum):
    """What the linker does with a module's flag."""

    OVERRIDE = 1


class Severity(enum.IntEnum):
    UNKNOWN = -1
    ERROR = 1


class Record(enum.IntEnum):
    """The kinds of debug record."""

    UNKNOWN = -1
    DECLARE = 1


class Operand(enum.IntEnum):
    """The fields of debug nodes, which the C API reaches only by their positions."""

    SCOPE = 1
    NAME = auto()
    LINKAGE_NAME = auto()
    TEMPLATE_PARAMETERS = auto()
    """A field of a subprogram."""
    SIGNATURE = auto()
    TYPES = auto()
    TEMPLATE_TYPE = auto()
    BASE = auto()
    ELEMENTS = auto()
    EXTRA = auto()
    DISCRIMINATOR = auto()
    VARIABLE_TYPE = auto()
    ENUMERATOR_NAME = auto()
    COUNT = auto()
    """A field of an array's range."""
