"""Calls of device functions that CUDA C++ defines, in the PTX that `#[device(ptx = "..")]` names.

Each call becomes a snippet of inline PTX that may do anything, so the analyses treat it as they do `ptx_asm!`. The
snippet's name also holds the definitions, which the GPU's target puts before the kernel.
"""

from __future__ import annotations

import re

from rutile.compiler import intrinsics
from rutile.compiler.analysis import source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type, TypeKind
from rutile.compiler.llvm.values import Op, Value

_DEFINITION = re.compile(r"\.(?:visible|weak)\s+\.func\s*(?:\(([^()]*)\))?\s*(\w+)\s*\(([^()]*)\)[^;{]*\{")
_LEFT_OUT = re.compile(r"//.*|^\s*\.(loc|file|address_size)\s.*|\.section\s[^}]*\}|\.visible\s", re.MULTILINE)
_LETTERS: dict[int, str] = {TypeKind.FLOAT: "f", TypeKind.DOUBLE: "d", TypeKind.POINTER: "p"}
_BITS = {"r": "32", "f": "32", "l": "64", "d": "64", "p": "64"}
_HALF = re.compile(r"\.align 2 \.b8 (\w+)\[2\]")
"""How PTX declares `__half` and `__nv_bfloat16`, which are structs in C++."""


def replace_calls(module: Module, texts: list[str]) -> None:
    """Replaces the calls of the functions that these PTX texts define. This comes before any pass."""
    for text in texts:
        for result, name, parameters in _DEFINITION.findall(text):
            if (function := module.find(name)) and function.is_declaration and function.is_used:
                _replace(function, _widths(result), _widths(parameters), _LEFT_OUT.sub("", text))


def _widths(declared: str) -> list[str]:
    """Gives the bits of each parameter that PTX declares. A struct is an array of bytes."""
    return re.findall(r"\.[busf](\d+)\s", _HALF.sub(r".b16 \1", declared))


def _declaration(bits: str, name: str) -> str:
    return f".param .align 2 .b8 {name}[2];" if bits == "16" else f".param .b{bits} {name};"


def _integer_bits(kind: Type) -> int:
    """Gives the width of a type that travels in an integer register, and 0 for any other."""
    return 16 if kind.kind == TypeKind.HALF else kind.bits


def _letter(kind: Type) -> str:
    bits = _integer_bits(kind)
    return _LETTERS.get(kind.kind) or ("r" if 0 < bits <= 32 else "l" if bits == 64 else "")


def _agree(kinds: list[Type], widths: list[str]) -> bool:
    """Tells whether Rust's types are those of a definition. C++ widens an integer to 32 bits, but not a half."""
    return len(kinds) == len(widths) and all(
        _integer_bits(kind) == 16 if bits == "16" else kind.kind != TypeKind.HALF and _BITS.get(_letter(kind)) == bits
        for kind, bits in zip(kinds, widths, strict=True)
    )


def _replace(function: Value, result: list[str], parameters: list[str], definitions: str) -> None:
    kind, name = function.value_type, function.name
    returned = [] if kind.result.kind == TypeKind.VOID else [kind.result]
    inputs, outputs = list(map(_letter, kind.parameters)), list(map(_letter, returned))
    where = source.location(user) if (user := source.first_instruction_using(function)) else None
    if "8" in (*result, *parameters):
        raise Diagnostic(f"`{name}` takes or returns a struct, which a kernel can only pass by a pointer", where)
    if not (_agree(returned, result) and _agree(list(kind.parameters), parameters)):
        note = f"note: it takes [{', '.join(parameters)}] bits, and returns [{', '.join(result)}]"
        raise Diagnostic(f"the declaration of `{name}` differs from its definition in the PTX", where, [note])
    if len(function.calls) != len(function.users):
        raise Diagnostic(f"`{name}` is CUDA C++, so it can be called, but has no address; wrap it in a closure", where)
    names = [f"argument{number}" for number in range(len(inputs))]
    lines = list(map(_declaration, [*result, *parameters], ["result"] * len(result) + names))
    lines += [f"st.param.b{bits} [{names[n]}], %{len(result) + n};" for n, bits in enumerate(parameters)]
    lines.append(f"call {'(result), ' if result else ''}{name}, ({', '.join(names)});")
    lines += [f"ld.param.b{bits} %0, [result];" for bits in result]
    constraints = ",".join([*(f"={letter}" for letter in outputs), *inputs])
    snippet = intrinsics.PREFIX + inline_ptx.call_name(name, constraints, f"{{ {' '.join(lines)} }}", definitions)
    for call in function.calls:
        builder, word = Builder(call), types.integer(32)
        arguments = [
            _widened(builder, value, function.has_attribute("signext", index)) if letter == "r" else value
            for index, (value, letter) in enumerate(zip(call.arguments, inputs, strict=True), 1)
        ]
        value = builder.call_named(snippet, word if outputs == ["r"] else kind.result, arguments)
        if outputs == ["r"]:
            value = builder.cast(Op.BITCAST, builder.resize(value, _integer_bits(kind.result)), kind.result)
        call.erase(value)


def _widened(builder: Builder, value: Value, is_signed: bool) -> Value:
    bits = builder.cast(Op.BITCAST, value, types.integer(_integer_bits(value.type)))
    return builder.cast(Op.SEXT if is_signed else Op.ZEXT, bits, types.integer(32))
