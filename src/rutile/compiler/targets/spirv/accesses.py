"""Writes addresses, loads, stores, atomic operations and fences.

Memory is accessed as unsigned integers, or vectors of words, that are as wide as the alignment and the space allow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rutile.bundle.targets import ALIGNMENT
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.types import Type, TypeKind
from rutile.compiler.llvm.values import Op, Ordering, Update, Value
from rutile.compiler.targets.spirv import arithmetic, atomics, spaces
from rutile.compiler.targets.spirv.binary import Access, Binary, Id, Scope, Semantics, Storage
from rutile.compiler.targets.spirv.emitter import Emitter, Field, Rule
from rutile.compiler.targets.spirv.spaces import Space

_UPDATES = {
    Update.EXCH: "AtomicExchange",
    Update.ADD: "AtomicIAdd",
    Update.SUB: "AtomicISub",
    Update.AND: "AtomicAnd",
    Update.OR: "AtomicOr",
    Update.XOR: "AtomicXor",
    Update.MAX: "AtomicSMax",
    Update.MIN: "AtomicSMin",
    Update.UMAX: "AtomicUMax",
    Update.UMIN: "AtomicUMin",
    Update.FADD: "AtomicFAddEXT",
}
_ALL_MEMORY = Semantics.BUFFERS | Semantics.WORKGROUP
_ACQUIRES = Semantics.ACQUIRE | Semantics.MAKE_VISIBLE | _ALL_MEMORY
_RELEASES = Semantics.RELEASE | Semantics.MAKE_AVAILABLE | _ALL_MEMORY
ORDERS_ALL = Semantics.ACQUIRE_RELEASE | Semantics.MAKE_AVAILABLE | Semantics.MAKE_VISIBLE | _ALL_MEMORY


def _index(emitter: Emitter, index: Value, kind: Id) -> Id:
    """Gives an index of a GEP, which is signed, as a `u32` or a `u64`."""
    if kind == emitter.out.word and index.type.bits >= 32:
        return emitter.low_word(index)
    return emitter.out.convert("SConvert", kind, arithmetic.signed(emitter, index))


def _address(emitter: Emitter, gep: Value) -> Sequence[Id]:
    out, (result,), offset = emitter.out, emitter.parts_for(gep, gep.operand(0)), 0
    for index, stride in gep_terms(emitter.module, gep):
        if index:
            term = _index(emitter, index, out.type_of[result])
            result = out.op("IAdd", result, out.op_with("IMul", term, stride) if stride != 1 else term)
        else:
            offset += stride
    return [out.op_with("IAdd", result, offset) if offset else result]


def shared_operands(out: Binary, reads: bool) -> tuple[Access, Id]:
    """Gives the memory operands with which a block's threads see each other's accesses."""
    return Access.NON_PRIVATE | (Access.MAKE_VISIBLE if reads else Access.MAKE_AVAILABLE), out.u32(Scope.WORKGROUP)


class Place:
    """What an address points to, in one space."""

    def __init__(self, emitter: Emitter, address: Value, space: Space) -> None:
        self.emitter, self.out, self.address, self.space = emitter, emitter.out, address, space
        self.has_only_words = space == Space.LOCAL or (space == Space.SHARED and not emitter.layout.has_views)
        self._terms: list[tuple[Id, int]] = []
        self._offset = 0
        if space != Space.GLOBAL:
            self._split(address)

    def _split(self, address: Value) -> None:
        """Writes an offset as a constant and some multiples, so that an index can be made without a division."""
        emitter = self.emitter
        while address.op == Op.GEP:
            for index, stride in gep_terms(emitter.module, address):
                while index and index.type.bits >= 32 and (step := _peeled(index)):
                    index, self._offset, stride = step[0], self._offset + step[2] * stride, step[1] * stride
                if index:
                    self._terms.append((_index(emitter, index, self.out.word), stride))
                else:
                    self._offset += stride
            address = address.operand(0)
        if address in emitter.layout.offsets:
            self._offset += emitter.layout.offsets[address]
        else:
            self._terms.append((emitter.low_word(address), 1))

    def _sum(self, terms: list[tuple[Id, int]], constant: int) -> Id:
        out, total = self.out, 0
        for value, factor in terms:
            term = out.op_with("IMul", value, factor) if factor != 1 else value
            total = out.op("IAdd", total, term) if total else term
        return out.u32(constant) if not total else out.op_with("IAdd", total, constant) if constant else total

    def index(self, at: int, size: int) -> Id:
        """Gives the index of the element that holds the byte `at` bytes on, in an array of elements of a size."""
        whole = [(value, stride // size) for value, stride in self._terms if stride % size == 0]
        count, remainder = divmod(self._offset + at, size)
        if rest := [term for term in self._terms if term[1] % size]:
            whole.append(
                (self.out.op_with("ShiftRightArithmetic", self._sum(rest, remainder), size.bit_length() - 1), 1)
            )
        return self._sum(whole, count)

    def shift(self, at: int) -> Id:
        """Gives the position of a byte in its word, in bits."""
        within = self._sum([term for term in self._terms if term[1] % 4], self._offset + at)
        return self.out.op_with("ShiftLeftLogical", self.out.op_with("BitwiseAnd", within, 3), 3)

    def pointer(self, at: int, kind: Id, size: int, is_read_only: bool = False) -> Id:
        out, layout = self.out, self.emitter.layout
        if self.space == Space.LOCAL:
            return layout.local_word(self.index(at, size))
        if self.space == Space.SHARED:
            return layout.shared_element(kind, size, self.index(at, size))
        if size < 4:
            out.need(f"StorageBuffer{8 * size}BitAccess")
        address, result = self.emitter.one(self.address), out.pointer(Storage.BUFFER, kind)
        address = out.op_with("IAdd", address, at) if at else address
        if not is_read_only:
            return out.make("ConvertUToPtr", result, address)
        struct = out.make("ConvertUToPtr", out.pointer(Storage.BUFFER, layout.read_only(kind)), address)
        return out.make("AccessChain", result, struct, out.u32(0))

    def pieces(self, start: int, size: int, alignment: int) -> Iterator[tuple[int, int]]:
        """Yields the offset and the width of each access to some bytes."""
        at, widest = start, 4 if self.has_only_words else ALIGNMENT
        while at < start + size:
            yield at, (width := min(widest, math.gcd(alignment, at), 1 << (start + size - at).bit_length() - 1))
            at += width

    def _type(self, width: int) -> Id:
        return self.out.scalar(f"u{8 * width}") if width < 4 else self.out.vector(self.out.word, width // 4)

    def _operands(self, access: Value, width: int) -> list[int]:
        """Gives the memory operands, which say how the access takes part in Vulkan's memory model."""
        if self.space == Space.LOCAL:
            return []
        shares, scope = shared_operands(self.out, access.op == Op.LOAD)
        volatile = Access.VOLATILE if access.is_volatile else Access(0)
        if self.space == Space.SHARED:
            return [shares | volatile, scope]
        if volatile:
            return [Access.ALIGNED | shares | volatile, width, self.out.u32(Scope.DEVICE)]
        is_private = not self.emitter.orders_global_memory or access.has_metadata("invariant.load")
        return [Access.ALIGNED if is_private else Access.ALIGNED | Access.NON_PRIVATE, width]

    def read_as(self, load: Value, at: int, kind: Id, width: int) -> Id:
        pointer = self.pointer(at, kind, width, load.has_metadata("invariant.load"))
        return self.out.make("Load", kind, pointer, *self._operands(load, width))

    def read(self, load: Value, at: int, width: int) -> list[Field]:
        out = self.out
        if width < 4 and self.has_only_words:
            moved = out.op("ShiftRightLogical", self.read(load, at, 4)[0][0], self.shift(at))
            return [(out.op_with("BitwiseAnd", moved, (1 << 8 * width) - 1), 8 * width)]
        value = self.read_as(load, at, self._type(width), width)
        if width <= 4:
            return [(out.convert("UConvert", out.word, value), 8 * width)]
        return [(out.make("CompositeExtract", out.word, value, n), 32) for n in range(width // 4)]

    def write(self, store: Value, at: int, width: int, words: list[Id]) -> None:
        out = self.out
        if width >= 4 or not self.has_only_words:
            kind = self._type(width)
            value = out.make("CompositeConstruct", kind, *words) if width > 4 else out.convert("UConvert", kind, *words)
            out.add("Store", self.pointer(at, kind, width), value, *self._operands(store, width))
            return
        pointer, shift = self.pointer(at, out.word, 4), self.shift(at)
        if self.space == Space.LOCAL:
            old = out.make("Load", out.word, pointer)
            out.add("Store", pointer, out.op("BitFieldInsert", old, words[0], shift, out.u32(8 * width)))
            return
        # Other threads may be writing the word's other bytes.
        own = out.op("ShiftLeftLogical", out.u32((1 << 8 * width) - 1), shift)
        bits = out.op("BitwiseAnd", out.op("ShiftLeftLogical", words[0], shift), own)
        for name, operand in (("AtomicAnd", out.op("Not", own)), ("AtomicOr", bits)):
            out.make(name, out.word, pointer, out.u32(Scope.WORKGROUP), out.u32(0), operand)


def _peeled(index: Value) -> tuple[Value, int, int] | None:
    """Gives `(x, a, b)` if the low word of an index is that of `a * x + b`, and the product does not wrap."""
    op = index.op
    if op in (Op.ZEXT, Op.SEXT):
        return (index.operand(0), 1, 0) if index.operand(0).type.bits >= 32 else None
    if op not in (Op.ADD, Op.OR, Op.MUL, Op.SHL) or (number := index.operand(1).signed_constant) is None:
        return None
    if op in (Op.MUL, Op.SHL):
        return (index.operand(0), number if op == Op.MUL else 1 << number % 64, 0) if llvm.GetNUW(index) else None
    return (index.operand(0), 1, number) if op == Op.ADD or llvm.GetIsDisjoint(index) else None


def _place_of(emitter: Emitter, access: Value) -> Place:
    return Place(emitter, spaces.address_of(access), emitter.spaces.accessed_by(access))


def _leaves(emitter: Emitter, kind: Type, start: int = 0) -> Iterator[tuple[int, Type]]:
    """Yields the offset and the type of each number or vector in a type."""
    if kind.kind not in (TypeKind.STRUCT, TypeKind.ARRAY):
        yield start, kind
        return
    module = emitter.module
    for n in range(kind.count):
        offset = module.offset_of(kind, n) if kind.kind == TypeKind.STRUCT else n * module.size_of(kind.element)
        yield from _leaves(emitter, kind.member(n), start + offset)


def _load(emitter: Emitter, load: Value) -> Sequence[Id]:
    if load.is_atomic:
        return _atomic(emitter, load)
    place, parts, shape = _place_of(emitter, load), [], emitter.shape(load.type)
    if place.space == Space.GLOBAL and [part.bits for part in shape] == [64] and load.alignment >= 8:
        return [place.read_as(load, 0, shape[0].kind, 8)]  # As two words, it would cost moves after a predicated load.
    for start, kind in _leaves(emitter, load.type):
        pieces = place.pieces(start, emitter.module.stored_size(kind), load.alignment)
        parts += emitter.assemble([field for at, width in pieces for field in place.read(load, at, width)], kind)
    return parts


def _store(emitter: Emitter, store: Value) -> Sequence[Id]:
    if store.is_atomic:
        return _atomic(emitter, store)
    place, parts = _place_of(emitter, store), iter(emitter.parts(store.operand(0)))
    for start, kind in _leaves(emitter, store.operand(0).type):
        fields = emitter.fields([next(parts) for _ in emitter.shape(kind)], kind)
        for at, width in place.pieces(start, emitter.module.stored_size(kind), store.alignment):
            words = [emitter.take(fields, 8 * (at - start + n), 8 * min(width, 4)) for n in range(0, width, 4)]
            place.write(store, at, width, words)
    return []


def _semantics(instruction: Value) -> Semantics:
    """Vulkan has no sequential consistency. A load or a store that asks for it is given a fence as well."""
    ordering, op = atomics.ordering_of(instruction), instruction.op
    if ordering <= Ordering.RELAXED:
        return Semantics(0)
    if op == Op.LOAD or ordering == Ordering.ACQUIRE:
        return _ACQUIRES
    return _RELEASES if op == Op.STORE or ordering == Ordering.RELEASE else ORDERS_ALL


def _scope(emitter: Emitter, instruction: Value) -> Id:
    return emitter.out.u32(Scope.WORKGROUP if atomics.is_within_block(instruction) else Scope.DEVICE)


def _atomic(emitter: Emitter, access: Value) -> Sequence[Id]:
    out, op, place, kind = emitter.out, access.op, _place_of(emitter, access), atomics.value_type(access)
    size, is_shared = emitter.module.stored_size(kind), place.space == Space.SHARED
    if size > 8:
        raise emitter.refuse(f"uses an atomic operation on {8 * size} bits, which Vulkan lacks")
    name = _UPDATES[llvm.GetAtomicRMWBinOp(access)] if op == Op.ATOMICRMW else ""
    unit = emitter.shape(kind if name == "AtomicFAddEXT" else types.integer(8 * size))[0].kind
    if name == "AtomicFAddEXT":
        out.need(f"AtomicFloat{8 * size}AddEXT", "SPV_EXT_shader_atomic_float_add")
    elif size == 8:
        for feature in ("shared_int64_atomics", "explicit_shared_layout") if is_shared else ("int64_atomics",):
            emitter.require(feature, f"atomic operations on 64 bits of {str(place.space.name).lower()} memory")
        out.need("Int64Atomics")
    scope, semantics = out.u32(Scope.WORKGROUP) if is_shared else _scope(emitter, access), _semantics(access)
    head = place.pointer(0, unit, size), scope
    operands = access.operands[:1] if op == Op.STORE else access.operands[1:]
    values = [out.convert("Bitcast", unit, emitter.one(each)) for each in operands]
    if op in (Op.LOAD, Op.STORE) and atomics.ordering_of(access) == Ordering.SEQ_CST:
        out.add("MemoryBarrier", scope, out.u32(ORDERS_ALL))
    if op == Op.STORE:
        out.add("AtomicStore", *head, out.u32(semantics), *values)
        return []
    if op == Op.CMPXCHG:
        on_failure = _ACQUIRES if semantics in (_ACQUIRES, ORDERS_ALL) else 0
        old = out.make("AtomicCompareExchange", unit, *head, out.u32(semantics), out.u32(on_failure), *values[::-1])
        return [old, out.test("IEqual", old, values[0])]
    # A loop that waits must load each time.
    old = out.make(name or "AtomicLoad", unit, *head, out.u32(semantics | (0 if name else Semantics.VOLATILE)), *values)
    return [out.convert("Bitcast", emitter.shape(kind)[0].kind, old)]


def _fence(emitter: Emitter, fence: Value) -> Sequence[Id]:
    emitter.out.add("MemoryBarrier", _scope(emitter, fence), emitter.out.u32(_semantics(fence)))
    return []


RULES: dict[Op, Rule] = {
    Op.ALLOCA: lambda emitter, slot: [emitter.layout.address_of(slot)],
    Op.GEP: _address,
    Op.LOAD: _load,
    Op.STORE: _store,
    Op.ATOMICRMW: _atomic,
    Op.CMPXCHG: _atomic,
    Op.FENCE: _fence,
}
