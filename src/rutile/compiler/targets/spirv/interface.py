"""How a shader gets its arguments and its variables. `docs/bundles.md` describes the host's side.

The push constants hold the address of the data segment, the grid's extent along x, the dispatch's first block, and
then those words of the arguments that the code reads. If they do not fit, the arguments' address is there instead.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from rutile.bundle.signature import align_up
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics import cooperative_instructions
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import read_data, split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant, undefined
from rutile.compiler.targets.spirv import calls, spaces
from rutile.compiler.targets.spirv.numbers import Number

GRID_OFFSET, HEADER_BYTES = 8, 16
_SET_BY_HOST = ("rutile_link", "rutile_slot_", "rutile_constant_")
"""The variables that no kernel changes."""


def unwrap_structs(function: Value) -> dict[Value, int]:
    """Makes each struct parameter a pointer to memory that is only read. Gives the sizes of those that are."""
    sizes, builder = {}, Builder.at_entry(function)
    for index, parameter in enumerate(function.parameters, 1):
        if kind := function.type_attribute("byval", index):
            sizes[parameter] = size = builder.module.size_of(kind)
            function.remove_attributes("byval", "writeonly", "readnone", "writable", index=index)
            function.add_attribute("noalias", index=index)
            function.add_attribute("readonly", index=index)
            function.add_attribute("dereferenceable", size, index)
            accesses = memory.accesses(builder.module, function)
            if memory.escapes(parameter) or any(a.writes and parameter in memory.roots(a.address) for a in accesses):
                parameter.replace_uses(copy := builder.alloca(kind, parameter.parameter_alignment))
                operands = [copy, parameter, constant(64, size), constant(1, 0)]
                builder.call_named("llvm.memcpy.p0.p0.i64", types.void(), operands)
    return sizes


def may_mark_loads(module: Module) -> bool:
    """Tells whether loads may be marked read-only, which lets a driver move them past barriers.

    A matrix product starts its loads an iteration early, and takes 40% longer on NVIDIA's driver if they are marked.
    """
    return not any(re.fullmatch(cooperative_instructions.PRODUCT, name) for name in intrinsics.used(module))


def mark_read_only(module: Module) -> None:
    """Marks the loads from memory that nothing writes while the kernel runs."""
    if not may_mark_loads(module):
        return
    function = module.get(intrinsics.KERNEL)
    fixed = {
        parameter
        for index, parameter in enumerate(function.parameters, 1)
        if function.has_attribute("noalias", index) and function.has_attribute("readonly", index)
    }
    fixed |= {each for each in module.globals() if each.is_read_only or each.name.startswith(_SET_BY_HOST)}
    for load in module.instructions():
        if load.op == Op.LOAD and not memory.synchronises(load) and memory.roots(load.operand(0)) <= fixed:
            load.set_flag_metadata("invariant.load")


def read_arguments(function: Value, slots: list[int], structs: dict[Value, int], room: int) -> tuple[int, ...] | None:
    """Replaces the parameters by reads of the push constants. Gives the words, or None if they go by address."""
    builder = Builder.at_entry(function)
    module, places = builder.module, dict(zip(function.parameters, slots, strict=True))
    reads = {each: slot for each, slot in places.items() if each.is_used and each not in structs}
    is_direct = True
    for parameter in structs:
        for user in (user for address in memory.derived(parameter) for user in address.users if user.op != Op.GEP):
            base, offset = split_address(module, user.operand(0))
            is_plain = user.op == Op.LOAD and base == parameter and user.type.kind != types.TypeKind.STRUCT
            is_direct &= is_plain and user.type.kind != types.TypeKind.ARRAY and offset >= 0
            reads[user] = places[parameter] + offset
    spans = {
        read: range(at // 8, (at + module.stored_size(read.type) + 7) // 8) for read, at in reads.items() if is_direct
    }
    words = tuple(sorted({word for span in spans.values() for word in span}))

    def pushed(index: int) -> Number:
        offset = constant(32, HEADER_BYTES + 8 * index)
        return Number(builder, calls.native(builder, "spirv.pushed", types.integer(64), [offset]))

    if not is_direct or HEADER_BYTES + 8 * len(words) > room:
        start = _as(pushed(0), types.pointer())
        for parameter, slot in places.items():
            place = builder.offset(start, slot)
            parameter.replace_uses(place if parameter in structs else builder.load_invariant(parameter.type, place))
        return None
    for read, span in spans.items():
        joined = Number(builder, constant(64 * len(span), 0))
        for position, word in enumerate(span):
            part = pushed(words.index(word)).resized(joined.bits) << 64 * position
            joined = joined | part if position else part
        bits = read.type.bits or 8 * module.stored_size(read.type)
        read.replace_uses(_as((joined >> reads[read] % 8 * 8).resized(bits), read.type))
    for load in (read for read in spans if read.kind == Kind.INSTRUCTION):
        load.erase()
    return words


def _as(bits: Number, kind: types.Type) -> Value:
    if kind.is_pointer:
        return spaces.assumed(bits.builder, bits.cast(Op.INTTOPTR, kind).value, spaces.Space.GLOBAL)
    if kind.kind == types.TypeKind.VECTOR and kind.element.is_pointer:
        vector = undefined(kind)
        for index in range(kind.count):
            vector = bits.builder.insert(vector, _as((bits >> 64 * index).resized(64), kind.element), index)
        return vector
    return bits.cast(Op.BITCAST, kind).value


class Segment(NamedTuple):
    """The device memory that holds a shader's tables, statics and link."""

    content: bytes
    offsets: dict[Value, int]
    relocations: tuple[int, ...]

    @property
    def variables(self) -> dict[str, int]:
        return {each.name: offset for each, offset in self.offsets.items() if each.name.startswith("rutile_")}


def lay_out_segment(module: Module) -> Segment:
    content, offsets, pointers = bytearray(), {}, dict[int, Value]()
    for variable in module.globals():
        if variable.is_declaration or memory.is_shared(variable):
            continue
        offsets[variable] = start = align_up(len(content), max(variable.alignment, 8))
        data = read_data(module, variable.initializer)
        content += bytes(start - len(content)) + data.content
        pointers |= {start + at: pointer for at, pointer in data.pointers.items()}
    relocations = []
    for at, pointer in pointers.items():
        base, offset = split_address(module, pointer)
        if base in offsets:
            relocations.append(at)
        elif base.kind == Kind.GLOBAL:
            user = source.first_instruction_using(base)
            raise Diagnostic(
                "has a static that points to shared memory, which has no address on Vulkan",
                source.location(user) if user else None,
            )
        start = offsets[base] if base in offsets else (base.operand(0).constant or 0) if base.op == Op.INTTOPTR else 0
        content[at : at + 8] = ((start + offset) % (1 << 64)).to_bytes(8, "little")
    return Segment(bytes(content + bytes(-len(content) % 8)), offsets, tuple(relocations))
