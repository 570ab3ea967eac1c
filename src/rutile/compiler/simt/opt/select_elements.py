"""Keeps a short local array in registers although its index is known only at run time.

    t[axis] += step        becomes        t0 = if axis == 0 { t0 + step } else { t0 }, and so on

Each access with such an address becomes one to every place that it could reach, which lets LLVM's SROA split the array.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses, memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.memory import Access
from rutile.compiler.frontend import inline
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Kind, Op, Value, constant

_MOST_BYTES = 128
_UPDATES = (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.FADD, Op.FSUB, Op.FMUL)
_MEMORY_COST, _LOOP_WEIGHT = 8, 8
"""The instructions that an access to local memory is worth, and the iterations that a loop is taken to have."""


class _Places(NamedTuple):
    """The offsets in an array that differ from `offset` by a multiple of `stride`, which may be zero."""

    array: Value
    offset: int
    stride: int


def select_elements(module: Module) -> None:
    function = module.get(intrinsics.KERNEL)
    if not any(each.op == Op.ALLOCA for each in function.blocks[0].instructions()):
        return
    _store_before_joins(module, function)
    flow, rewriter = ControlFlow(function), _Rewriter(module)
    chosen = [
        accesses for arrays, accesses in _groups(module, function) if _is_cheaper(rewriter, flow, arrays, accesses)
    ]
    varying = [each for accesses in chosen for each in accesses if not _is_fixed(module, each)]
    rewriter.rewrite_all(varying)
    if varying:
        module.run(f"function(adce,{inline.TIDY})")


def select_all(module: Module, array: Value) -> None:
    """Rewrites the accesses to one array, whatever that costs, if they can all be. It leaves the splitting to LLVM."""
    rewriter = _Rewriter(module)
    accesses = next(each for arrays, each in _groups(module, array.function) if array in arrays)
    varying = [each for each in accesses if not _is_fixed(module, each)]
    if all(memory.roots(each.address) == {array} and rewriter.can_rewrite(each) for each in varying):
        rewriter.rewrite_all(varying)


def _store_before_joins(module: Module, function: Value) -> None:
    """Moves a store to the ways that join before it, if each knows the place, as after an unrolled insertion sort."""

    def is_movable(store: Value) -> bool:
        if store.op != Op.STORE or memory.synchronises(store) or (place := store.operand(1)).op != Op.PHI:
            return False
        value, splits = store.operand(0), (addresses.split(module, each) for each in place.operands)
        is_earlier = value.kind != Kind.INSTRUCTION or value.block != store.block
        return is_earlier and place.block == store.block and all(b.op == Op.ALLOCA and not t for b, t, _ in splits)

    def stores() -> list[Value]:
        return [block.first_non_phi for block in function.blocks if is_movable(block.first_non_phi)]

    if stores():
        module.run("function(break-crit-edges)")
        for store in stores():
            for place, block in store.operand(1).incoming:
                Builder(block.terminator).copy(store, {store.operand(1): place})
            store.erase()
        module.run(f"function(adce,{inline.TIDY})")


def _groups(module: Module, function: Value) -> list[tuple[frozenset[Value], list[Access]]]:
    """Groups the objects that one access may reach with local arrays, and lists the accesses to each group."""
    groups: dict[frozenset[Value], list[Access]] = {}
    for access in memory.accesses(module, function):
        roots = frozenset(memory.roots(access.address))
        if any(root.op == Op.ALLOCA for root in roots):
            joined = [each for each in groups if each & roots]
            earlier = [each for group in joined for each in groups.pop(group)]
            groups[roots.union(*joined)] = [*earlier, access]
    return list(groups.items())


def _is_fixed(module: Module, access: Access) -> bool:
    base, terms, _ = addresses.split(module, access.address)
    return base.op == Op.ALLOCA and not terms and access.size is not None


def _is_cheaper(rewriter: _Rewriter, flow: ControlFlow, arrays: frozenset[Value], accesses: list[Access]) -> bool:
    """Tells whether some arrays would leave memory, and their selections cost less than their accesses do."""
    if any(each.op != Op.ALLOCA or each.operand(0).constant != 1 or memory.escapes(each) for each in arrays):
        return False
    if sum(rewriter.module.size_of(each.allocated_type) for each in arrays) > _MOST_BYTES:
        return False
    saved = 0
    for access in accesses:
        cost, instruction = 0, access.instruction
        if not _is_fixed(rewriter.module, access):
            if not access.size or not rewriter.can_rewrite(access):
                return False
            cost = len(rewriter.targets(access)) * (1 + -(-access.size // 4))
        saved += (_MEMORY_COST - cost) * _LOOP_WEIGHT ** sum(instruction.block in body for body in flow.bodies.values())
    return saved >= 0


class _Rewriter:
    """Numbers the bytes of all the arrays in one sequence, so that an address is an integer to compare."""

    def __init__(self, module: Module) -> None:
        self.module, self._starts = module, dict[Value, int]()
        self._places: dict[Value, set[_Places] | None] = {}
        self._stored: dict[tuple[Value, int], Value] = {}
        self.number = functools.cache(self._number)

    def places(self, address: Value) -> set[_Places] | None:
        """Finds where an address may point, unless it moves in a loop."""
        if address not in self._places:
            self._places[address] = None
            self._places[address] = self._find_places(address)
        return self._places[address]

    def _find_places(self, address: Value) -> set[_Places] | None:
        if address.op == Op.ALLOCA:
            return {_Places(address, 0, 0)}
        if address.op in (Op.PHI, Op.SELECT):
            choices = [self.places(each) for each in address.operands[address.op == Op.SELECT :]]
            return {place for each in choices for place in each or ()} if all(choices) else None
        base, terms, added = addresses.split(self.module, address)
        if base == address or not (found := self.places(base)):
            return None
        strides = [stride for _, stride in terms]
        return {_Places(array, offset + added, math.gcd(stride, *strides)) for array, offset, stride in found}

    def targets(self, access: Access) -> list[tuple[Value, int]]:
        """Lists the arrays and the offsets that a load or a store may reach. It is aligned, and inside its array."""
        found = []
        for array, offset, stride in self.places(access.address) or ():
            last = self.module.size_of(array.allocated_type) - (access.size or 0)
            inside = range(0, last + 1, min(access.instruction.alignment, array.alignment))
            found += [(array, at) for at in inside if ((at - offset) % stride if stride else at - offset) == 0]
        order = list(access.instruction.function.blocks[0].instructions())
        return sorted(set(found), key=lambda target: (order.index(target[0]), target[1]))

    def _start(self, array: Value) -> int:
        return self._starts.setdefault(array, _MOST_BYTES * len(self._starts))

    def _number(self, address: Value) -> Value:
        """Builds the number of the byte that an address points at."""
        if address.op == Op.ALLOCA:
            return constant(32, self._start(address))
        builder = Builder(address)
        if address.op == Op.PHI:
            incoming = [(self.number(value), block) for value, block in address.incoming]
            return builder.phi(incoming[0][0].type, incoming)
        if address.op == Op.SELECT:
            return builder.select(address.operand(0), *map(self.number, address.operands[1:]))
        base, terms, offset = addresses.split(self.module, address)
        total = builder.binary(Op.ADD, self.number(base), constant(32, offset))
        for index, stride in terms:
            narrow = builder.cast(Op.SEXT, index, total.type) if index.type.bits < 32 else builder.resize(index, 32)
            total = builder.binary(Op.ADD, total, builder.binary(Op.MUL, narrow, constant(32, stride)))
        return total

    def can_rewrite(self, access: Access) -> bool:
        is_plain = access.instruction.op in (Op.LOAD, Op.STORE) and not memory.synchronises(access.instruction)
        return is_plain and bool(self.targets(access))

    def rewrite_all(self, accesses: list[Access]) -> None:
        # An address may depend on a load that is about to be replaced, so all are read first.
        plans = [(each, self.number(each.address), self.targets(each)) for each in accesses]
        for access, _, targets in plans:
            self._specialise(access, targets)
        for plan in plans:
            self._rewrite(*plan)

    def _specialise(self, access: Access, targets: list[tuple[Value, int]]) -> None:
        """Computes `t[k] + step[k]` for each `k` that it may be stored at, which spares selecting its operands."""
        store, (base, terms, start) = access.instruction, addresses.split(self.module, access.address)
        if not access.writes or base.op != Op.ALLOCA or len(terms) != 1:
            return
        if (value := store.operand(0)).op not in _UPDATES or len(value.users) > 1:
            return
        ((index, stride),), loads = terms, dict[Value, addresses.Address]()
        for load in (each for each in value.operands if each.op == Op.LOAD and not memory.synchronises(each)):
            place = addresses.split(self.module, load.operand(0))
            if place.base.op == Op.ALLOCA and [each for each, _ in place.terms] == [index]:
                loads[load] = place
        for _, offset in targets if loads and stride > 0 else ():
            fixed = {}
            for load, (array, ((_, step),), first) in loads.items():
                at = first + (offset - start) // stride * step
                if 0 <= at <= self.module.size_of(array.allocated_type) - self.module.stored_size(load.type):
                    builder = Builder(load)
                    fixed[load] = builder.load(load.type, builder.offset(array, at), math.gcd(at, array.alignment))
            self._stored[store, offset] = Builder(store).copy(value, fixed)

    def _rewrite(self, access: Access, number: Value, targets: list[tuple[Value, int]]) -> None:
        instruction = access.instruction
        builder, value = Builder(instruction), instruction.operand(0) if access.writes else None
        kind = (value or instruction).type
        for array, offset in targets:
            is_here = builder.compare(Compare.EQ, number, constant(32, self._start(array) + offset))
            old = builder.load(
                kind, place := builder.offset(array, offset), alignment := math.gcd(offset, array.alignment)
            )
            if access.writes:
                new = self._stored.get((instruction, offset), instruction.operand(0))
                builder.store(builder.select(is_here, new, old), place).set_alignment(alignment)
            else:
                value = builder.select(is_here, old, value) if value else old
        instruction.erase(None if access.writes else value)
