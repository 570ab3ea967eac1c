"""Turns each `instruction!` of `cuda_device` into a call of the intrinsic that it names. This comes before any pass.

Rust cannot declare a function for each member of a family, or return many registers. So the macro passes a constant
name, and the addresses of the operands and of the results, each side by side without padding.
"""

from __future__ import annotations

import itertools

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics import inline_ptx
from rutile.compiler.intrinsics.lowerings import Ptx
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import constant_bytes, read_data, split_address
from rutile.compiler.llvm.module import LlvmError, Module
from rutile.compiler.llvm.values import Kind, Op, Value

_BITS = {"b": 8, "h": 16, "r": 32, "n": 32, "l": 64, "i": 64, "q": 128}
_PIECE_BYTES = 16


def expand(module: Module) -> None:
    for call in intrinsics.calls(module, "instruction"):
        pieces, count, operands, results = call.arguments
        name = _name(module, pieces, count.constant or 0)
        try:
            outputs, inputs = _letters(name)
        except Diagnostic as diagnostic:
            raise Diagnostic(diagnostic.message, source.location(call)) from None
        input_offsets, output_offsets = (
            list(itertools.accumulate((module.stored_size(_stored(letter)) for letter in letters), initial=0))
            for letters in (inputs, outputs)
        )
        for place, size in ((operands, input_offsets.pop()), (results, output_offsets.pop())):
            if place.op == Op.ALLOCA and module.size_of(place.allocated_type) != size:
                raise LlvmError(f"the operands of `{name}` differ from the table's")
        builder, arguments = Builder(call), []
        for letter, offset in zip(inputs, input_offsets, strict=True):
            value = builder.load(_stored(letter), builder.offset(operands, offset), 1)
            arguments.append(builder.resize(value, 1) if letter == "b" else value)
        kinds = [types.integer(1) if letter == "b" else _stored(letter) for letter in outputs]
        kind = types.struct(kinds) if len(kinds) > 1 else kinds[0] if kinds else types.void()
        result = intrinsics.call(builder, name, kind, arguments)
        for index, (letter, offset) in enumerate(zip(outputs, output_offsets, strict=True)):
            value = builder.extract(result, index) if len(kinds) > 1 else result
            value = builder.resize(value, 8) if letter == "b" else value
            builder.store(value, builder.offset(results, offset)).set_alignment(1)
        call.erase()


def _name(module: Module, pieces: Value, count: int) -> str:
    """Joins the pieces of an intrinsic's name.

    A piece is the address and the length of some text, or null and a number.
    """
    base, start = split_address(module, pieces)
    if base.kind != Kind.GLOBAL:
        raise LlvmError("the name of an instruction is not a constant")
    data, name = read_data(module, base.initializer), b""
    for at in range(start, start + count * _PIECE_BYTES, _PIECE_BYTES):
        number = data.integer(at + 8, 8)
        if at in data.pointers:
            name += (constant_bytes(module, data.pointers[at]) or b"")[:number].rstrip(b"\0")
        elif not data.integer(at, 8):
            name += b"%d" % number
    return name.decode(errors="replace")


def _letters(name: str) -> tuple[list[str], list[str]]:
    """Gives the constraints of an intrinsic's results and of its operands."""
    ptx = intrinsics.TABLE[name].gpu
    letters = list(filter(None, ptx.constraints.split(","))) if isinstance(ptx, Ptx) else []
    outputs = [letter[1:] for letter in letters if letter.startswith("=")]
    return outputs, [outputs[int(letter)] if letter.isdigit() else letter for letter in letters[len(outputs) :]]


def _stored(letter: str) -> types.Type:
    if letter in _BITS:
        return types.integer(_BITS[letter])
    return types.pointer() if letter in "ps" else types.floating("f32" if letter == "f" else "f64")


def check_constants(module: Module) -> None:
    """Refuses operands that must be constants and are not. It follows inlining, as our crate passes them on."""
    for name, function in intrinsics.used(module).items():
        for index, letter in enumerate(_letters(name)[1]):
            if letter in ("n", "i"):
                for call in function.calls:
                    _check_constant(call, call.arguments[index].constant, intrinsics.TABLE[name].constants_below)


def _check_constant(call: Value, value: int | None, limit: int) -> None:
    if value is None:
        raise Diagnostic(f"{describe(call)} needs a constant, and this is not one", source.location(call))
    if 0 < limit <= value:
        raise Diagnostic(f"{describe(call)} takes a constant below {limit}, not {value}", source.location(call))


def describe(call: Value) -> str:
    """Names the function of our crate that the user called, and otherwise the intrinsic."""
    if intrinsics.name_of(call).startswith(inline_ptx.PREFIX):
        return inline_ptx.describe(intrinsics.name_of(call))
    ours = list(itertools.takewhile(lambda frame: frame.file.startswith("/rutile/"), source.stack(call)))
    return f"`{ours[-1].function.partition('::<')[0].rpartition('::')[2] if ours else intrinsics.name_of(call)}`"


def _tensor_stores(module: Module) -> list[Value]:
    return intrinsics.calls(module, *(name for name in intrinsics.used(module) if name.startswith("tensor_store")))


def may_store_through(module: Module, descriptor: Value) -> bool:
    """Tells whether TMA may write the tensor that a parameter describes."""
    roots = (root for call in _tensor_stores(module) for root in memory.roots(call.arguments[1]))
    return any(root == descriptor or root.kind != Kind.ARGUMENT or len(module.definitions()) > 1 for root in roots)


def hidden_effect(module: Module) -> Value | None:
    """Finds a call that may write memory where no analysis sees it."""
    snippets = (name for name in intrinsics.used(module) if name.startswith(inline_ptx.PREFIX))
    writing = (name for name in snippets if isinstance(ptx := intrinsics.TABLE[name].gpu, Ptx) and ptx.has_effects)
    return next(iter([*_tensor_stores(module), *intrinsics.calls(module, *writing)]), None)
