"""Turns predicated accesses, scatters, sums and long copies into plain loads and stores."""

from __future__ import annotations

import math
import re

from rutile.compiler import intrinsics
from rutile.compiler.analysis.addresses import Alignments
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Ordering, Update, Value, constant, undefined
from rutile.compiler.targets.spirv import interface
from rutile.compiler.targets.spirv.numbers import Number

_LOAD = re.compile(r"load_(global|constant)_(\w+)")
_STORE = re.compile(r"store_global_(\d+)()|scatter_(\d)_x(\d+)")
_SUM = re.compile(r"sum_(\w+)_x(\d)")
_PAIR_SUM = re.compile(r"atom_add_(b?f16)x2")


def lower_intrinsics(module: Module) -> None:
    """Follows the optimiser, which would move a load that was started early back down to its use."""
    may_mark = interface.may_mark_loads(module)
    for name, function in intrinsics.used(module).items():
        for call in function.calls:
            if match := _LOAD.fullmatch(name):
                _load(call, 8 if match[2] == "u64" else int(match[2]), may_mark and match[1] == "constant")
            elif match := _STORE.fullmatch(name):
                _store(call, math.prod(int(each) for each in match.groups() if each))
            elif match := _SUM.fullmatch(name):
                builder = _guarded(call)[1]
                _add(builder, _address(builder, call), call.arguments[2:], match[1], int(match[2]))
                call.erase()
            elif match := _PAIR_SUM.fullmatch(name):
                builder = Builder(call)
                low, high = _add(builder, call.operand(0), call.arguments[1:], match[1], 2)
                call.erase((low.to_bits().resized(32) | high.to_bits().resized(32) << 16).value)


def _guarded(call: Value) -> tuple[Builder | None, Builder]:
    """Gives a builder for what happens if the call's second operand is true, after that of the test if there is one."""
    if call.operand(1).constant:
        return None, Builder(call)
    head, body = control.split_before(call), Builder.in_new_block(call.function)
    head.branch_if(call.operand(1), body.block, call.block)
    body.take_line_of(call)
    return head, Builder(body.branch(call.block))


def _address(builder: Builder, call: Value) -> Value:
    return builder.cast(Op.INTTOPTR, call.operand(0), types.pointer())


def _load(call: Value, size: int, is_constant: bool) -> None:
    (head, builder), otherwise = _guarded(call), call.arguments[2:]
    word, count = otherwise[0].type, len(otherwise)
    load = builder.load(
        types.vector(word, count) if count > 1 else types.integer(8 * size), _address(builder, call), size
    )
    load.set_flag_metadata("invariant.load", is_constant)
    words = [builder.extract(load, n) for n in range(count)] if count > 1 else [builder.resize(load, word.bits)]
    after = Builder(call)
    if head:
        words = [after.phi(word, [(a, builder.block), (b, head.block)]) for a, b in zip(words, otherwise, strict=True)]
    result = undefined(call.type) if count > 1 else words[0]
    for index, each in enumerate(words if count > 1 else ()):
        result = after.insert(result, each, index)
    call.erase(result)


def _store(call: Value, size: int) -> None:
    builder, words = _guarded(call)[1], call.arguments[2:]
    value = builder.resize(words[0], 8 * size) if size <= 4 else undefined(types.vector(words[0].type, len(words)))
    for index, word in enumerate(words if size > 4 else ()):
        value = builder.insert(value, word, index)
    builder.store(value, _address(builder, call)).set_alignment(size)
    call.erase()


def _add(builder: Builder, address: Value, words: list[Value], element: str, count: int) -> list[Number]:
    """Adds the floats that are packed in some words to memory, each atomically. Gives what was there."""
    bits, before = 32 if element == "f32" else 16, []
    for at in range(0, count * bits, bits):
        value = (Number(builder, words[at // 32]) >> at % 32).resized(bits).cast(Op.BITCAST, types.floating(element))
        place = builder.offset(address, at // 8)
        before.append(
            Number(builder, builder.atomic_update(Update.FADD, place, value.value, Ordering.RELAXED, "device"))
        )
    return before


def lower_copies(module: Module) -> None:
    """Makes a loop of each copy or fill that is left, in the widest units that its addresses and its length allow."""
    functions = [each for each in module.declarations() if each.name.startswith("llvm.mem")]
    alignments = Alignments(module)
    found = [(call, [alignments.of_argument(call, n) for n in range(3)]) for each in functions for call in each.calls]
    for call, (of_target, of_source, of_length) in found:
        (target, source, length, *_), name = call.arguments, call.callee_name.split(".")[1]
        unit = min(of_target, of_length, 16 if name == "memset" else of_source)
        index, end = control.loop_before(call, length, step=constant(length.type.bits, unit))
        builder, word = Builder(end), types.integer(8 * unit)
        at = Number(builder, index)
        if name == "memmove":
            to, of = (Number(builder, each).cast(Op.PTRTOINT, types.integer(64)) for each in (target, source))
            at = at.unless(to.test("ugt", of), Number(builder, length) - unit - at)
        if name == "memset":
            value = (Number(builder, source).resized(word.bits) * ((1 << word.bits) // 255)).value
        else:
            value = builder.load(word, builder.gep(types.integer(8), source, [at.value]), unit)
        builder.store(value, builder.gep(types.integer(8), target, [at.value])).set_alignment(unit)
        call.erase()


def fill_gaps(module: Module) -> None:
    """Loads the whole of each aligned vector of which LLVM's vectoriser wanted only some elements."""
    for call in [
        call for each in module.declarations() if each.name.startswith("llvm.masked.load.") for call in each.calls
    ]:
        if (alignment := call.argument_alignment(0)) >= module.stored_size(call.type) and call.operand(
            2
        ).kind == Kind.POISON:
            call.erase(Builder(call).load(call.type, call.operand(0), alignment))
        else:
            _load_elements(call, alignment)


def _load_elements(call: Value, alignment: int) -> None:
    builder, (address, mask, vector), element = Builder(call), call.arguments, call.type.element
    for index in range(call.type.count):
        if builder.extract(mask, index).constant:
            at = index * builder.module.size_of(element)
            value = builder.load(element, builder.offset(address, at), math.gcd(alignment, at))
            vector = builder.insert(vector, value, index)
    call.erase(vector)
