"""Functions of elements: the LLVM functions that maps, reductions, scans and products apply.

Each takes the address of its closure, some flags, and then the elements.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Linkage, Op, Value, constant, undefined

VALID, OWNER, PROBE = 1, 2, 4
"""The flags: the element is not padding; this thread is the one that owns it; and only say whether it would panic."""

_RESIZES = (Op.FPEXT, Op.FPTRUNC, Op.BITCAST, Op.ZEXT, Op.SEXT, Op.TRUNC, Op.SHL, Op.FNEG, Op.RET)
_CONVERSIONS = ("f16_to_f32", "f32_to_f16", "f32_to_bf16")
_EXTREMES = ("llvm.max", "llvm.min", "llvm.smax", "llvm.smin", "llvm.umax", "llvm.umin")


class Role(enum.IntEnum):
    """What the crate `cutile` says of a function. The numbers are those of its `intrinsics::role`."""

    PLAIN = 0
    READS = 1
    WRITES = 2
    COMMUTES = 3
    WIDENS = 4
    """It widens an operand of a product, for tensor cores that cannot take it as it is."""
    CONVERTS = 5
    CASTS = 6
    """It is `ElementType::cast`, as a function that widens is too."""
    LOADS = 7
    STORES = 8


class ElementFunction(NamedTuple):
    code: Value
    closure: Value | None = None
    role: Role = Role.PLAIN
    is_pure: bool = True
    """Whether it may be run anywhere, any number of times."""

    def apply(self, builder: Builder, elements: Sequence[Value], flags: Value | None = None) -> Value:
        closure = self.closure or undefined(types.pointer())
        return builder.call(self.code, [closure, flags or constant(32, VALID | OWNER), *elements])

    @property
    def single_operation(self) -> int:
        """The opcode, if the function only applies one to its two elements in order, and otherwise `Op.NONE`."""
        body, parameters = list(self.code.instructions()), self.code.parameters[2:]
        if len(body) == 2 and body[1].operands == [body[0]] and len(parameters) == 2:
            operands = body[0].operands
            if operands == parameters or (body[0].op in (Op.FADD, Op.FMUL, Op.ADD) and operands == parameters[::-1]):
                return body[0].op
        return Op.NONE

    @property
    def keeps_zero(self) -> bool:
        """Whether it only multiplies and converts, so that any operand of zero gives zero."""
        converts = self.role in (Role.WIDENS, Role.CONVERTS, Role.CASTS)
        return converts or all(i.op in (Op.FMUL, Op.MUL) for i in self._steps())

    @property
    def ignores_zero(self) -> bool:
        """Whether it is a sum, or another single operation that leaves a value alone if the other is zero."""
        return [i.op for i in self._steps()] in ([Op.FADD], [Op.ADD], [Op.FSUB], [Op.SUB], [Op.OR], [Op.XOR])

    @property
    def accumulates(self) -> bool:
        """Whether it is a sum, a maximum or a minimum."""
        steps = self._steps()
        return len(steps) == 1 and (steps[0].op in (Op.FADD, Op.ADD) or steps[0].callee_name.startswith(_EXTREMES))

    def _steps(self) -> list[Value]:
        """Lists its instructions, without those that convert between widths."""
        return [
            i for i in self.code.instructions() if i.op not in _RESIZES and intrinsics.name_of(i) not in _CONVERSIONS
        ]


def writes_memory(function: Value) -> bool:
    """Tells whether a function writes to anything but its own variables."""
    accesses = memory.accesses(Builder.at_entry(function).module, function)
    return any(each.writes and any(root.op != Op.ALLOCA for root in memory.roots(each.address)) for each in accesses)


def is_pure(function: Value) -> bool:
    """Tells whether a function only computes its result: it cannot panic, print or write to memory."""
    return can_be_silenced(function) and not any(
        intrinsics.name_of(i) in ("panic", "print") for i in function.instructions()
    )


def can_be_silenced(function: Value) -> bool:
    """Tells whether a function has no effects but panics and prints, which its flags can turn off."""
    return not writes_memory(function) and not any(map(memory.is_opaque_call, function.instructions()))


def silenced(function: ElementFunction) -> ElementFunction:
    """Gives a pure twin of a function, which treats every element as padding: where it would panic, it gives zero."""
    code = function.code

    def call(builder: Builder, elements: Sequence[Value]) -> Value:
        return builder.call(code, [builder.function.parameters[0], constant(32, 0), *elements])

    module, operands = Builder.at_entry(code).module, [each.type for each in code.parameters[2:]]
    twin = define_mixed(module, f"silenced.{code.name}", code.value_type.result, operands, call)
    return twin._replace(closure=function.closure)


def define(
    module: Module, name: str, kind: Type, count: int, body: Callable[[Builder, Sequence[Value]], Value]
) -> ElementFunction:
    """Gives one of the compiler's own functions of `count` elements, which is made when it is first asked for."""
    return define_mixed(module, name, kind, [kind] * count, body)


def define_mixed(
    module: Module, name: str, kind: Type, operands: Sequence[Type], body: Callable[[Builder, Sequence[Value]], Value]
) -> ElementFunction:
    """Does the same for elements of other types than the result, which the name must then tell apart."""
    name = f"{intrinsics.PREFIX}element.{name}.{kind}"
    if (function := module.find(name)) is None:
        function = module.declare(name, types.function(kind, [types.pointer(), types.integer(32), *operands]))
        builder = Builder.in_new_block(function)
        builder.ret(body(builder, function.parameters[2:]))
        function.set_linkage(Linkage.INTERNAL)
    return ElementFunction(function)


def binary(module: Module, op: Op, kind: Type) -> ElementFunction:
    """Gives the function that applies one of LLVM's binary operators."""
    return define(module, op.name.lower(), kind, 2, lambda builder, values: builder.binary(op, *values))
