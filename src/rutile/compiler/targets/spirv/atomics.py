"""Rewrites the atomic operations that a device lacks, mostly as loops of compare-and-swap on whole words."""

from __future__ import annotations

from collections.abc import Callable

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming, scope_id
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Op, Ordering, Update, Value, undefined
from rutile.compiler.targets.spirv import spaces
from rutile.compiler.targets.spirv.numbers import Number
from rutile.compiler.targets.spirv.spaces import Space

_UPDATES: dict[Update, Callable[[Number, Number], Number]] = {
    Update.EXCH: lambda _, new: new,
    Update.ADD: Number.__add__,
    Update.SUB: Number.__sub__,
    Update.AND: Number.__and__,
    Update.OR: Number.__or__,
    Update.XOR: Number.__xor__,
    Update.NAND: lambda old, new: old & new ^ -1,
    Update.MAX: lambda old, new: old.unless(new.test("sgt", old), new),
    Update.MIN: lambda old, new: old.unless(new.test("slt", old), new),
    Update.UMAX: lambda old, new: old.unless(new.test("ugt", old), new),
    Update.UMIN: lambda old, new: old.unless(new.test("ult", old), new),
    Update.FADD: lambda old, new: old.apply(Op.FADD, new),
    Update.FSUB: lambda old, new: old.apply(Op.FSUB, new),
    Update.FMAX: lambda old, new: old.native("glsl.NMax", new),
    Update.FMIN: lambda old, new: old.native("glsl.NMin", new),
}
_FLOAT_SUMS = {
    (Space.GLOBAL, TypeKind.FLOAT): {"float32_atomic_add"},
    (Space.GLOBAL, TypeKind.DOUBLE): {"float64_atomic_add"},
    (Space.SHARED, TypeKind.FLOAT): {"shared_float32_atomic_add", "explicit_shared_layout"},
}
"""The features with which a device adds floats by itself."""


def lower(module: Module, device: VulkanTarget) -> None:
    known = spaces.Spaces()
    for access, space in [(each, known.accessed_by(each)) for each in spaces.accesses(module) if each.is_atomic]:
        kind = value_type(access)
        if space == Space.LOCAL:
            _make_plain(access)
        elif module.stored_size(kind) < 4 or not _is_native(access, space, device):
            _make_loop(access, module.stored_size(kind))


def value_type(access: Value) -> types.Type:
    return access.type if access.op == Op.LOAD else access.operand(access.op != Op.STORE).type


def ordering_of(access: Value) -> Ordering:
    ordering: Ordering = (llvm.GetCmpXchgSuccessOrdering if access.op == Op.CMPXCHG else llvm.GetOrdering)(access)
    return ordering


def is_within_block(access: Value) -> bool:
    return bool(llvm.GetAtomicSyncScopeID(access) == scope_id("block"))


def _is_native(access: Value, space: Space, device: VulkanTarget) -> bool:
    update = llvm.GetAtomicRMWBinOp(access) if access.op == Op.ATOMICRMW else Update.EXCH
    if update == Update.FADD:
        return _FLOAT_SUMS.get((space, access.type.kind), {""}) <= device.features
    return update not in (Update.NAND, Update.FSUB, Update.FMAX, Update.FMIN)


def _updated(access: Value, old: Number) -> Number:
    """Builds what an access leaves in memory."""
    operands = [Number(old.builder, each) for each in access.operands]
    if access.op == Op.CMPXCHG:
        return old.unless(Number(old.builder, _is_expected(access, old)), operands[2])
    if access.op == Op.ATOMICRMW:
        return _UPDATES[llvm.GetAtomicRMWBinOp(access)](old, operands[1])
    return operands[0]


def _is_expected(access: Value, old: Number) -> Value:
    word = types.integer(old.bits)
    return old.cast(Op.PTRTOINT, word).test("eq", Number(old.builder, access.operand(1)).cast(Op.PTRTOINT, word)).value


def _finish(access: Value, old: Value) -> None:
    builder = Builder(access)
    if access.op == Op.CMPXCHG:
        has_swapped = _is_expected(access, Number(builder, old))
        old = builder.insert(builder.insert(undefined(access.type), old, 0), has_swapped, 1)
    access.erase(old)


def _make_plain(access: Value) -> None:
    if access.op in (Op.LOAD, Op.STORE):
        llvm.SetOrdering(access, Ordering.NONE)
        llvm.SetAtomicSyncScopeID(access, scope_id(""))
        return
    builder = Builder(access)
    old = builder.load(value_type(access), access.operand(0))
    builder.store(_updated(access, Number(builder, old)).value, access.operand(0))
    _finish(access, old)


def _make_loop(access: Value, size: int) -> None:
    """Works on the word that holds the value. A load needs no loop."""
    kind, word, scope = value_type(access), types.integer(max(8 * size, 32)), "block" if is_within_block(access) else ""
    builder, address = Builder(access), spaces.address_of(access)
    shift = Number(builder, undefined(word)).like(0)
    if size < 4:
        within = Number(builder, address).cast(Op.PTRTOINT, types.integer(64)) & 3
        address = builder.gep(types.integer(8), address, [(within.like(0) - within).value])
        shift = within.resized(32) << 3
    first = builder.load(word, address)
    llvm.SetOrdering(first, ordering_of(access) if access.op == Op.LOAD else Ordering.RELAXED)
    llvm.SetAtomicSyncScopeID(first, scope_id(scope))

    def part_of(whole: Number) -> Number:
        return (whole >> shift).resized(8 * size).cast(Op.BITCAST, kind)

    if access.op == Op.LOAD:
        access.erase(part_of(Number(builder, first)).value)
        return
    head, body = control.split_before(access), Builder.in_new_block(access.function)
    head.branch(body.block)
    body.take_line_of(access)
    seen = Number(body, body.phi(word, [(first, head.block)]))
    old = part_of(seen)
    change = (old.to_bits() ^ _updated(access, old).to_bits()).resized(word.bits) << shift
    ordering = max(ordering_of(access), Ordering.RELAXED)
    outcome = body.compare_exchange(address, seen.value, (seen ^ change).value, ordering, scope)
    add_incoming(seen.value, body.extract(outcome, 0), body.block)
    body.branch_if(body.extract(outcome, 1), access.block, body.block)
    _finish(access, old.value)
