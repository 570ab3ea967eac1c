"""Turns LLVM's values into terms. What is not modelled becomes an uninterpreted function, or any value at all.

Each array gets a made-up address, far from the others. A view is taken to be row-major where `views.py` allows it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import WARP, Condition
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import gep_terms, split_address
from rutile.compiler.llvm.enums import Wrap
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Compare, Kind, Op, Value
from rutile.compiler.safety.algebra.integers import limits
from rutile.compiler.safety.algebra.launch import Assumption, Cost, Input
from rutile.compiler.safety.algebra.terms import NodeKind, Test, Varies, number
from rutile.compiler.safety.symbolic import tables
from rutile.compiler.safety.symbolic.iterations import Iteration
from rutile.compiler.safety.symbolic.protocol import SymbolicThread
from rutile.compiler.safety.syntactic import supported_ir, views
from rutile.compiler.safety.syntactic.arrays import FULL_MASK, has_other_ordering

ROOM = 1 << 50
"""The distance between made-up addresses. No array is as large."""
_MAX_TERMS, _MAX_BITS = 24, 512
_IMPURE = (Op.LOAD, Op.CALL, Op.ATOMICRMW, Op.CMPXCHG)
"""The operations whose results need not follow from their operands."""


class Read(NamedTuple):
    """The detail of a `NodeKind.FUNCTION` that is a load from memory that never changes."""

    kind: Type
    is_input: bool
    """Whether the launch's arguments decide what it gives."""


class Evaluation:
    def __init__(self, execution: SymbolicThread, proven: set[Value], settled: frozenset[Value]) -> None:
        self._settled = settled
        self.execution, self.facts, self._proven = execution, execution.facts, proven
        self.terms, self.integers, self.launch = execution.terms, execution.integers, execution.launch
        self._bases: dict[Value, int] = {}
        self._real_bases: dict[Value, Polynomial] = {}
        self._arguments: dict[tuple[int, int], Polynomial] = {}
        self._views = {self.facts.word(p) for p in self.facts.parameters if p.kind == "view"}
        self.real_views = {
            p for p in self.facts.parameters if p.kind == "view" and views.reveals_strides(self.facts, p)
        }
        """The views whose strides are not made up."""
        self._constant: dict[Value, bool] = {}

    def of(self, iteration: Iteration, value: Value) -> Polynomial:
        """Gives a value as an iteration sees it, modulo the value's width."""
        loop = self.execution.loop_of.get(value.block) if value.kind == Kind.INSTRUCTION else None
        iteration = next(each for each in iteration.outwards() if each.loop is loop)
        if value not in iteration.values:
            found = self._compute(iteration, value)
            if found is None or max(map(abs, self.terms.range(found))).bit_length() > _MAX_BITS:
                found = self._opaque(iteration, value)
            iteration.values[value] = self.terms.named(found) if len(found) > _MAX_TERMS else found
        return iteration.values[value]

    def operand(self, iteration: Iteration, user: Value, value: Value) -> Polynomial:
        """Gives an operand, simplified by its user's path condition. There an `Option` may be known to be `Some`."""
        found, nodes = self.of(iteration, value), self.terms.nodes
        if user.kind == Kind.INSTRUCTION and any(nodes[atom].kind == NodeKind.CHOICE for atom in found.atoms):
            if point := self.execution.point(iteration, user.block):
                return self.terms.given(found, self.terms.conjuncts(point.route | point.known))
        return found

    def test(self, iteration: Iteration, value: Value) -> Test:
        """Gives a value of one bit as a test."""
        return self.terms.is_odd(self.of(iteration, value))

    def read(self, iteration: Iteration, user: Value, value: Value, signed: bool = False) -> Polynomial:
        """Gives an operand as the number that it stands for, in the range of its type."""
        return self.integers.read(self.operand(iteration, user, value), value.type.bits, signed)

    def base(self, root: Value) -> int:
        """Gives the made-up address of an array."""
        return self._bases.setdefault(root, (len(self._bases) + 1) * ROOM)

    def offset(self, iteration: Iteration, access: Access, root: Value) -> Polynomial:
        """Gives an access's offset in an array, in bytes. It is outside the array if the address is from another."""
        found = self.operand(iteration, access.instruction, access.address) - number(self.base(root))
        self.launch.note_strides(found)
        return found if _is_in_bounds(access.address) else self.integers.read(found, 64, signed=True)

    def argument(self, offset: int, size: int) -> Polynomial:
        """Gives an integer in the argument buffer."""
        if (offset, size) not in self._arguments:
            parameter = next(p for p in self.facts.parameters if p.offset <= offset < p.offset + p.size)
            word, name = (offset - parameter.offset) // 8, parameter.name
            value = expr.read(offset, size)
            is_signed = parameter.kind == "value" and parameter.layout.scalar.startswith("i")
            if parameter.kind == "view" and word in views.STRIDE_WORDS:
                if parameter not in self.real_views:
                    return number(1) if word == 4 else self.argument(parameter.offset + 16, 8)
                is_signed, name = True, f"{name}.{'col' if word == 4 else 'row'}_stride"
            low, high = limits(8 * size, is_signed)
            if parameter.kind != "value" and word < 2 + (parameter.kind == "view"):
                if parameter.kind == "view":
                    name += ".rows()" if word == 1 else ".cols()"
                else:
                    name += ".len()"
                    if parameter.layout.size:  # No slice has more than `isize::MAX` bytes.
                        high = high // 2 // parameter.layout.size
            if is_signed:
                value = expr.signed(8 * size, value)
            detail = Input(name if parameter.layout.kind == "scalar" or "." in name else "", value)
            atom = self.terms.fresh(NodeKind.INPUT, low, high, Varies.LAUNCH, detail=detail)
            self._arguments[offset, size] = Polynomial.of(atom)
            if is_signed and parameter.kind == "value":
                condition = Condition(expr.at_most(0, value), f"is proven safe only if `{name}` is not negative")
                test = self.terms.at_most(number(0), Polynomial.of(atom))
                self.integers.offers[atom] = [Assumption(Cost.NOT_NEGATIVE, test, condition)]
        return self._arguments[offset, size]

    def unknown(self, iteration: Iteration, value: Value, kind: NodeKind = NodeKind.UNKNOWN) -> int:
        """Makes an atom for a value that may differ in every thread and iteration."""
        return self.terms.fresh(kind, 0, self._most(value), Varies.THREAD, iteration.counters, (iteration, value))

    def _most(self, value: Value) -> int:
        """Gives the greatest unsigned number that a value's bits can be."""
        return (1 << (value.type.bits or 8 * self.facts.module.size_of(value.type))) - 1

    def _compute(self, iteration: Iteration, value: Value) -> Polynomial | None:
        """Models the instruction or the constant that gives a value, or gives None if there is no rule for it."""
        op, kind, bits, terms = value.op, value.kind, value.type.bits, self.terms
        if kind in (Kind.INTEGER, Kind.NULL, Kind.UNDEF, Kind.POISON):
            return number(value.constant or 0)
        if value.type.is_pointer and memory.is_traced(value):
            return number(self.base(value))
        if kind == Kind.ARGUMENT and bits:
            return self.argument(self.facts.symbols.slots[value], bits // 8)
        match op:
            case Op.PHI if iteration.loop and value.block == iteration.loop.header:
                return self.execution.loop_variable(iteration, value)
            case Op.PHI:
                return self._merge(iteration, value)
            case Op.FREEZE:
                return self.of(iteration, value.operand(0))
            case Op.SELECT if value.operand(0).type.bits:
                return self._select(iteration, value)
            case Op.GEP if value.type.is_pointer:
                return self._element(iteration, value)
            case Op.LOAD:
                return self._load(iteration, value)
            case Op.CALL:
                return self._call(iteration, value)
        if not bits or not op or op in _IMPURE:
            return None
        operands = value.operands
        match op:
            case Op.TRUNC:
                return self.operand(iteration, value, operands[0])
            case Op.ZEXT | Op.SEXT:
                return self.read(iteration, value, operands[0], op == Op.SEXT)
            case Op.PTRTOINT:
                return self._real_address(iteration, operands[0])
            case Op.EXTRACTVALUE:
                return self._checked(iteration, value)
            case Op.ICMP if operands[0].type.is_pointer:
                test = self._compare_addresses(iteration, value.predicate, *operands)
                return None if test is None else terms.as_number(test)
            case Op.ICMP:
                return terms.as_number(self._compare(iteration, value, *operands))
            case Op.AND | Op.OR | Op.XOR if bits == 1:
                a, b = (self.test(iteration, operand) for operand in operands)
                if op == Op.XOR:
                    return terms.as_number(terms.any([terms.all([a, -b]), terms.all([-a, b])]))
                return terms.as_number(terms.all([a, b]) if op == Op.AND else terms.any([a, b]))
        if len(operands) != 2 or not all(operand.type.bits for operand in operands):
            return None
        if op == Op.OR and llvm.GetIsDisjoint(value):
            op = Op.ADD
        left, right = (self.operand(iteration, value, operand) for operand in operands)
        return self.integers.binary(op, left, right, bits)

    def _compare(self, iteration: Iteration, test: Value, left: Value, right: Value) -> Test:
        """Compares two integers. LLVM merges `a >= 0 && b >= 0` into `a | b >= 0`, and this takes it apart again."""
        bits = left.type.bits
        if left.op == Op.OR and not llvm.GetIsDisjoint(left) and (end := right.constant) is not None:
            if (is_clear := _asks_if_clear(test.predicate, end, bits)) is not None:
                parts = [self._compare(iteration, test, part, right) for part in left.operands]
                return self.terms.all(parts) if is_clear else self.terms.any(parts)
        sides = (self.operand(iteration, test, side) for side in (left, right))
        return self.integers.compare(test.predicate, next(sides), next(sides), bits)

    def _opaque(self, iteration: Iteration, value: Value) -> Polynomial:
        """Stands in for a value that is not modelled: a function of its operands if it is pure, and else an unknown."""
        op = value.op
        if op == Op.CALL:
            operands, is_pure = value.arguments, _is_pure(value)
        else:
            operands = value.operands if op else []
            is_pure = op not in _IMPURE and op != Op.PHI
        if not is_pure or any(each.type.is_pointer for each in (value, *operands)):
            return Polynomial.of(self.unknown(iteration, value))
        parts = tuple(self.of(iteration, operand) for operand in operands)
        return Polynomial.of(self.terms.add(NodeKind.FUNCTION, 0, self._most(value), parts, detail=value))

    def _merge(self, iteration: Iteration, phi: Value) -> Polynomial:
        """Gives the value of a phi that is not in a loop's header."""
        incoming = {block: value for value, block in phi.incoming}
        return self.execution.pick(
            phi.block,
            [
                (arrival.point, self.of(arrival.iteration, incoming[arrival.source]))
                for arrival in self.execution.arrivals(iteration, phi.block)
                if arrival.point.is_possible and not _is_undefined(incoming[arrival.source])
            ],
        )

    def _select(self, iteration: Iteration, value: Value) -> Polynomial:
        terms, (condition, first, second) = self.terms, value.operands
        if _is_undefined(first) or _is_undefined(second):
            return self.of(iteration, second if _is_undefined(first) else first)
        test = self.test(iteration, condition)
        if value.type.bits == 1:
            arms = terms.all([test, self.test(iteration, first)]), terms.all([-test, self.test(iteration, second)])
            return terms.as_number(terms.any(arms))
        return terms.choose(test, self.of(iteration, first), self.of(iteration, second))

    def _element(self, iteration: Iteration, gep: Value) -> Polynomial | None:
        """Gives the address that a `getelementptr` computes."""
        address = self.operand(iteration, gep, gep.operand(0))
        unsigned = bool(llvm.GEPGetNoWrapFlags(gep) & Wrap.NO_UNSIGNED_WRAP)
        for index, stride in gep_terms(self.facts.module, gep):
            if index is not None and not 0 < index.type.bits <= 64:
                return None
            signed = index is not None and (not unsigned or index.type.bits < 64)
            address += number(stride) * (number(1) if index is None else self.read(iteration, gep, index, signed))
        return address

    def _sole_root(self, *addresses: Value) -> Value | None:
        """Gives the one array that the addresses are in, if their differences are the real ones."""
        match list(set().union(*map(memory.roots, addresses))):
            case [root] if memory.is_traced(root) and root not in self._views:
                return root
        return None

    def _real_address(self, iteration: Iteration, address: Value) -> Polynomial | None:
        """Gives an address as an integer, which is an offset from its array's unknown real address."""
        if (root := self._sole_root(address)) is None or _may_be_null(address):
            return None
        if root not in self._real_bases:
            varies = Varies.LAUNCH if root.kind == Kind.ARGUMENT and not self._is_copy(root) else Varies.THREAD
            self._real_bases[root] = Polynomial.of(self.terms.fresh(NodeKind.UNKNOWN, 0, (1 << 64) - 1, varies))
        return self.of(iteration, address) - number(self.base(root)) + self._real_bases[root]

    def is_comparable(self, left: Value, right: Value) -> bool:
        """Tells whether two made-up addresses are equal just when the real ones are."""
        if _is_in_bounds(left) and _is_in_bounds(right) and right.kind == Kind.NULL:
            raw = {self.facts.word(p) for p in self.facts.parameters if p.kind == "pointer" or p.layout.scalar == "ptr"}
            return all(memory.is_traced(root) and root not in raw for root in memory.roots(left))
        return self._sole_root(left, right) is not None and not _may_be_null(left) and not _may_be_null(right)

    def _compare_addresses(self, iteration: Iteration, predicate: Compare, left: Value, right: Value) -> Test | None:
        if not self.is_comparable(left, right) or predicate >= Compare.SGT:
            return None
        sides = self.of(iteration, left), self.of(iteration, right)
        if _is_in_bounds(left) and _is_in_bounds(right):
            return self.integers.ordered(predicate, *sides)
        return self.integers.compare(predicate, *sides, 64) if predicate in (Compare.EQ, Compare.NE) else None

    def _checked(self, iteration: Iteration, value: Value) -> Polynomial | None:
        """Gives the result or the overflow flag of `overflowing_add` and its like."""
        call = value.operand(0)
        name = call.callee_name.removeprefix("llvm.")
        if ".with.overflow" not in name or not (bits := call.arguments[0].type.bits) or bits == 1:
            return None
        left, right = (self.of(iteration, argument) for argument in call.arguments)
        result, low, high = self.integers.exactly(name[:4], left, right, bits)
        return result if value.type.bits > 1 else self.terms.as_number(-self.terms.within(result, low, high))

    def _call(self, iteration: Iteration, call: Value) -> Polynomial | None:
        launch, terms, name = self.launch, self.terms, intrinsics.name_of(call)
        family, _, letter = name.rpartition("_")
        if family in ("thread", "block", "block_dim", "grid_dim") and letter in intrinsics.AXES:
            return getattr(launch, family)[intrinsics.AXES.index(letter)]  # type: ignore[no-any-return]
        if family == "global":
            return launch.global_index(intrinsics.AXES.index(letter))
        if name == "index_1d":
            return terms.choose(launch.is_thin(1, 2), launch.global_index(0), number((1 << 64) - 1))
        if name == "is_2d":
            return terms.as_number(launch.is_thin(2))
        if name in ("dynamic_shared_size", "architecture", "is_cpu", "is_vulkan"):  # All threads agree on these.
            return Polynomial.of(terms.add(NodeKind.FUNCTION, 0, self._most(call), detail=name))
        if name == "lane":
            return terms.remainder(launch.rank, number(WARP))
        if name == "ballot" and call.arguments[0].constant == FULL_MASK:
            return Polynomial.of(self.unknown(iteration, call, NodeKind.VOTE))
        if call.callee_name.startswith(("llvm.ucmp.", "llvm.scmp.")) and call.type.bits:
            left, right = (self.read(iteration, call, each, "scmp" in call.callee_name) for each in call.arguments)
            return terms.choose(terms.less(left, right), number(-1), terms.as_number(terms.less(right, left)))
        if call.callee_name.startswith("llvm.") and call.type.bits and all(a.type.bits for a in call.arguments):
            operands = [self.operand(iteration, call, argument) for argument in call.arguments]
            return self.integers.intrinsic(call.callee_name[5:].rpartition(".")[0], operands, call.type.bits)
        return None

    def _load(self, iteration: Iteration, load: Value) -> Polynomial | None:
        """Models a load from memory that never changes, or that changes only between barriers."""
        address = load.operand(0)
        roots = memory.roots(address)
        if (memory.synchronises(load) and load not in self._settled) or load.type.is_pointer or not roots:
            return None
        if len(roots) == 1 and (entry := self._entry(iteration, load, *roots)) is not None:
            return entry
        if all(map(self._never_changes, roots)):
            base, offset = split_address(self.facts.module, address)
            if self._is_copy(base) and load.type.bits in (8, 16, 32, 64):
                return self.argument(self.facts.symbols.slots[base] + offset, load.type.bits // 8)
            parts = (self.of(iteration, address),)
            detail = Read(load.type, all(root.kind == Kind.ARGUMENT for root in roots))
            return Polynomial.of(self.terms.add(NodeKind.FUNCTION, 0, self._most(load), parts, detail=detail))
        if not all(root in self._proven or (memory.is_shared(root) and self._trusts_statics) for root in roots):
            return None
        place = self.of(iteration, address), *self.execution.phases(iteration, load)
        atom = self.unknown(iteration, load, NodeKind.LOAD)
        self.terms.nodes[atom].parts = place
        return Polynomial.of(atom)

    def _entry(self, iteration: Iteration, load: Value, root: Value) -> Polynomial | None:
        """Models the load of an integer from a table, if that is what its root is."""
        address, (size, spare) = load.operand(0), divmod(load.type.bits, 8)
        content = tables.constant_bytes(self.facts, root)
        if not size or spare or (content is None and root.op != Op.ALLOCA):
            return None
        offset = self.of(iteration, address) - number(self.base(root))
        offset = offset if _is_in_bounds(address) else self.integers.read(offset, 64, signed=True)
        at = tables.places(self.terms, offset, (ROOM if content is None else len(content)) - size)
        found: list[Value | int] | None = None
        if content is not None:
            found = [int.from_bytes(content[place : place + size], "little") for place in at]
        elif root.operand(0).constant == 1:
            whole = self.facts.module.size_of(root.allocated_type)
            found = tables.local_entries(
                self.facts, load, root, at := at[: len(range(at.start, whole - size + 1, at.step))]
            )
        stores, loops = (
            [each for each in found or () if isinstance(each, Value)],
            [each.loop for each in iteration.outwards()],
        )
        if not found or any(self.execution.loop_of.get(store.block) not in loops for store in stores):
            return None
        entries = [self.of(iteration, each.operand(0)) if isinstance(each, Value) else number(each) for each in found]
        return tables.look_up(self.terms, entries, at, offset, load.type.bits)

    @functools.cached_property
    def _trusts_statics(self) -> bool:
        """Tells whether only barriers can order the accesses to shared statics, which their author vouches for."""
        return not has_other_ordering(self.facts)

    def _is_copy(self, root: Value) -> bool:
        """Tells whether a root is the thread's copy of a struct parameter."""
        function = self.facts.function
        return root.kind == Kind.ARGUMENT and function.has_attribute("byval", function.parameters.index(root) + 1)

    def _never_changes(self, root: Value) -> bool:
        """Tells whether nothing writes to an array while the kernel runs."""
        if root not in self._constant:
            facts = self.facts
            inputs = {facts.word(p) for p in facts.parameters if p.kind in ("slice", "view") and not p.writes}
            if root.kind == Kind.GLOBAL and root.is_read_only:
                self._constant[root] = True
            elif root in inputs or self._is_copy(root) or (root.kind == Kind.ARGUMENT and root in self._proven):
                is_written = any(access.writes and root in roots for access, roots in facts.accesses)
                unseen = any(access.writes and (access.atomic or root not in inputs) for access in facts.untraced)
                self._constant[root] = not is_written and not (unseen and memory.escapes(root))
            else:
                self._constant[root] = False
        return self._constant[root]


def _is_undefined(value: Value) -> bool:
    """Tells whether a value is `undef` or poison. What safe Rust does cannot depend on one."""
    return value.kind in (Kind.UNDEF, Kind.POISON)


def _asks_if_clear(predicate: Compare, end: int, bits: int) -> bool | None:
    """Tells whether a comparison with a constant asks if some high bits are all clear, or if any of them is set."""
    if (predicate, end) in ((Compare.EQ, 0), (Compare.SGT, (1 << bits) - 1)):
        return True
    if (predicate, end) in ((Compare.NE, 0), (Compare.SLT, 0)):
        return False
    is_below = predicate == Compare.ULT
    return is_below if predicate in (Compare.ULT, Compare.UGT) and (end + (not is_below)).bit_count() == 1 else None


def _is_pure(call: Value) -> bool:
    callee = call.callee
    if callee.kind != Kind.FUNCTION or not callee.is_declaration:
        return False
    return bool(call.arguments) and supported_ir.is_pure(callee)


def _is_in_bounds(address: Value) -> bool:
    """Tells whether each step on the way to an address stays in its array, so that none can wrap."""
    return all(
        llvm.GEPGetNoWrapFlags(step) & Wrap.IN_BOUNDS for step in memory.derivation(address) if step.op == Op.GEP
    )


def _may_be_null(address: Value) -> bool:
    return any(step.kind == Kind.NULL for step in memory.derivation(address))
