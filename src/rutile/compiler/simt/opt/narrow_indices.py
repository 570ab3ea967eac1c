"""Computes indices in 32 bits, since a GPU takes two instructions for each operation on a `usize`.

The aligned variant asks that lengths, sizes and the number of threads are at most 2^31. From that follow bounds on
other values, and each that fits is computed again in 32 bits. The bounds need not show that `row * n + k` fits: it does
if it is an index into a slice.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from rutile.bundle import expressions as expr
from rutile.bundle.model import Kernel
from rutile.bundle.rules import Expression
from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.float_bounds import conversion_ceilings
from rutile.compiler.analysis.induction import InductionGuards
from rutile.compiler.analysis.symbols import Symbols
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.enums import Wrap
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant

_SMALL, _FITS = 1 << 31, (1 << 32) - 1
_NEARLY_FITS = 1 << 34
"""The most for a variable that is a few steps past what fits, as an index that starts at a sum of `u32` may be."""
_MOST_INSTRUCTIONS = 4000
_MARGIN = 8
"""The most that is added to a size, or taken from it, for the result to count as a size too."""
_MODULAR = (Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.AND, Op.OR, Op.XOR)
_CHOICES = ("llvm.umin.i64", "llvm.umax.i64", "llvm.usub.sat.i64")
_INSIDE_ITS_ARRAY = Wrap.IN_BOUNDS | Wrap.NO_UNSIGNED_WRAP
"""The flags `inbounds` and `nuw`."""


def narrow_indices(module: Module, kernel: Kernel) -> list[Expression]:
    """Narrows the aligned variant's integers. Gives the conditions, of which there are none if it leaves it alone."""
    function = module.get(intrinsics.KERNEL)
    if sum(1 for _ in function.instructions()) > _MOST_INSTRUCTIONS:
        return []
    _spell_out_global_x(module, kernel)
    views = _used(function, kernel, "view")
    of_views = [condition for view in views.values() for condition in _assume_dense_rows(function, kernel, view)]
    flow = ControlFlow(function)
    instructions = [each for block in flow.order for each in block.instructions()]
    small = small_sizes(module, kernel, flow)
    given = dict.fromkeys(small, _SMALL) | dict(_positions(module, kernel))
    bounds = ConstantBounds(flow, kernel.launch.block, given)
    if _narrow_guarded_conversions(instructions, bounds):
        flow = ControlFlow(function)
        instructions = [each for block in flow.order for each in block.instructions()]
        bounds = ConstantBounds(flow, kernel.launch.block, given)
    narrower = _Narrower(function, flow, bounds)

    changes = list(narrower.for_instructions(instructions))
    narrower.narrow_guarded_uses(instructions)
    slices = _used(function, kernel, "slice", "rows")
    for gep in instructions:
        if gep.op != Op.GEP or (array := views.get(gep.operand(0)) or _array_of(gep, slices)) is None:
            continue
        index = _element_index(module, gep, array)
        if index and narrower.is_profitable(index) and not _is_walked(flow, gep):
            gep.set_operand(1, Builder(gep).resize(narrower.exact(index), 64))
    for old, new in changes:
        old.replace_uses(new)
    for size in (each for each in small if each.kind == Kind.ARGUMENT):  # What stays wide can use their zeros.
        for user, position in [(user, position) for user, _, position in size.uses if user.op == Op.MUL]:
            user.set_operand(position, Builder(user).resize(narrower.exact(size), 64))
    module.run("function(adce)")
    return [expr.at_most(each, _SMALL) for each in (expr.threads(0), *small.values())] + of_views


def _assume_dense_rows(function: Value, kernel: Kernel, view: Parameter) -> list[Expression]:
    """Makes a view's step along a row 1. Gives the conditions for that, and for its rows to start within 2^31."""
    _, rows, columns, down, across = (expr.read(at, 8) for at in view.slots())
    function.parameters[kernel.slots().index(view.slots()[4])].replace_uses(constant(64, 1))
    for product in [each for each in function.instructions() if each.op == Op.MUL and each.type.bits == 64]:
        if constant(64, 1) in (factors := product.operands):
            product.erase(factors[factors[0].constant == 1])
    is_dense = expr.maximum(expr.at_most(columns, 1), expr.equal(across, 1))
    return [is_dense, expr.at_most(expr.multiply(rows, down), _SMALL)]


def _narrow_guarded_conversions(instructions: list[Value], bounds: ConstantBounds) -> bool:
    """Converts a float to 32 bits for the test `(x as usize) < n`, and for the uses behind it. Tells whether it did."""
    narrow = functools.cache(lambda call: Builder(call).resize(_converted(call), 64))
    chosen = []
    for call in (each for each in instructions if _is_conversion(each) and bounds.most(each) > _FITS):
        for user, block, position in call.uses:
            is_tested = (
                user.op == Op.ICMP
                and user.predicate < Compare.SGT
                and bounds.most(user.operand(1 - position), block) < _FITS
            )
            if is_tested or bounds.most(call, block) <= _FITS:
                chosen.append((user, position, call))
    for user, position, call in chosen:
        user.set_operand(position, narrow(call))
    return bool(chosen)


def size_bounds(module: Module, kernel: Kernel, flow: ControlFlow) -> tuple[ConstantBounds, list[Expression]]:
    """Bounds the kernel's integers on the assumption that its sizes are small, and gives the conditions for that."""
    small = small_sizes(module, kernel, flow)
    bounds = ConstantBounds(flow, kernel.launch.block, dict.fromkeys(small, _SMALL))
    return bounds, [expr.at_most(each, _SMALL) for each in small.values()]


def small_sizes(module: Module, kernel: Kernel, flow: ControlFlow) -> dict[Value, Expression]:
    """Finds the values that a launch is asked to keep to 2^31, with the launcher's expression for each."""
    function = module.get(intrinsics.KERNEL)
    words = dict(zip(kernel.slots(), function.parameters, strict=True))
    instructions = [each for block in flow.order for each in block.instructions()]
    sizes = _sizes(flow, instructions)
    slots = [p.offset + 8 for p in _used(function, kernel, "slice", "rows").values()]
    slots += [at for p in kernel.parameters if p.kind in ("rows", "view") for at in p.slots()[1:4]]
    slots += [p.offset for p in kernel.parameters if p.layout.scalar == "usize" and p.kind == "value"]
    values = {p.offset for p in kernel.parameters if p.kind == "value"}
    small = {words[at]: expr.read(at, 8) for at in slots if at not in values or words[at] in sizes}
    uniform = Symbols(module, flow, {value: at for at, value in words.items()}, None).uniform
    for each in instructions:  # Such as the end of `1..n - 1`, or the divisor in `i / (nx * ny)`.
        if each.op in (Op.ADD, Op.MUL) and each.operand(0) in small and any(_limits(each, user) for user in each.users):
            step = each.operand(1).signed_constant
            is_size = each.operand(1) in small if step is None else each.op == Op.ADD and abs(step) <= _MARGIN
            if is_size and (found := uniform(each)) is not None:
                small[each] = found
    return small


def _limits(value: Value, user: Value) -> bool:
    """Tells whether an instruction takes a value as a divisor or as a bound, which may be a float's."""
    if user.op in (Op.UDIV, Op.UREM):
        return user.operand(1) == value
    return user.op in (Op.ICMP, Op.UITOFP) or user.callee_name == _CHOICES[0]


def _used(function: Value, kernel: Kernel, *kinds: str) -> dict[Value, Parameter]:
    """Gives the arrays of some kinds that the kernel uses, by their addresses."""
    words = dict(zip(kernel.slots(), function.parameters, strict=True))
    return {words[p.offset]: p for p in kernel.parameters if p.kind in kinds and words[p.offset].is_used}


def _array_of(gep: Value, slices: dict[Value, Parameter]) -> Parameter | None:
    """Gives the slice that an address is in, whether it is counted from the slice's start or from a part's."""
    base = gep.operand(0)
    while base.op == Op.GEP and llvm.GEPGetNoWrapFlags(base) & _INSIDE_ITS_ARRAY == _INSIDE_ITS_ARRAY:
        base = base.operand(0)
    return slices.get(base)


def _element_index(module: Module, gep: Value, array: Parameter) -> Value | None:
    """Gives the index of an address that is surely inside its array. No element of a view lies before its first."""
    (index, stride), *others = gep_terms(module, gep)
    flags = Wrap.IN_BOUNDS if array.kind == "view" else _INSIDE_ITS_ARRAY
    is_inside = llvm.GEPGetNoWrapFlags(gep) & flags == flags
    return index if is_inside and not others and stride >= array.layout.size > 0 else None


def _is_walked(flow: ControlFlow, gep: Value) -> bool:
    """Tells whether an address is computed in every iteration of an innermost loop, and only from its variables.

    LLVM's strength reduction steps an address there, which ptxas unrolls best.
    """
    around = [header for header, body in flow.bodies.items() if gep.block in body]
    if not around or not flow.is_innermost(around[-1]) or not flow.dominates(gep.block, flow.latches(around[-1])[0]):
        return False
    header, body = around[-1], flow.bodies[around[-1]]

    @functools.cache
    def is_affine(value: Value) -> bool:
        if value.kind != Kind.INSTRUCTION or value.block not in body or (value.op == Op.PHI and value.block == header):
            return True
        return value.op in (*_MODULAR, Op.ZEXT, Op.SEXT, Op.TRUNC) and all(map(is_affine, value.operands))

    return is_affine(gep.operand(1))


def _spell_out_global_x(module: Module, kernel: Kernel) -> None:
    """Computes the global index along x in 32 bits, from its parts. Along the other axes it has 32 bits as it is."""
    for call in intrinsics.calls(module, "global_x"):
        builder = Builder(call)
        block, size, thread = (
            intrinsics.call(builder, name, types.integer(32)) for name in ("block_x", "block_dim_x", "thread_x")
        )
        size = constant(32, kernel.launch.block[0]) if kernel.launch.block else size
        first = _without_wrap(builder.binary(Op.MUL, block, size))
        call.erase(builder.resize(_without_wrap(builder.binary(Op.ADD, first, thread)), 64))
    intrinsics.declare_effects(module)


def _positions(module: Module, kernel: Kernel) -> Iterator[tuple[Value, int]]:
    """Yields the values that the number of threads along x bounds, each with its bound."""

    def users(value: Value, op: Op, partner: str) -> Iterator[Value]:
        for user in value.users:
            if user.op == Op.ZEXT:
                yield from users(user, op, partner)
            elif user.op == op and any(_names(each, partner) for each in user.operands if each != value):
                yield user

    block = kernel.launch.block
    if block:
        for call in intrinsics.calls(module, "block_x"):
            yield call, _SMALL // block[0] - 1
        for call in intrinsics.calls(module, "grid_dim_x"):
            yield call, _SMALL // block[0]
    for size in intrinsics.calls(module, "block_dim_x"):
        for threads in users(size, Op.MUL, "grid_dim_x"):
            yield threads, _SMALL
        for first in users(size, Op.MUL, "block_x"):
            yield first, _SMALL - 1
            for index in users(first, Op.ADD, "thread_x"):
                yield index, _SMALL - 1


def _names(value: Value, intrinsic: str) -> bool:
    """Tells whether a value is the result of an intrinsic, perhaps extended."""
    return intrinsics.name_of(value.operand(0) if value.op == Op.ZEXT else value) == intrinsic


def _sizes(flow: ControlFlow, instructions: list[Value]) -> set[Value]:
    """Finds what indices and their bounds are made of. A seed or a mask is not among them, and so may be any size."""
    guards = InductionGuards(flow)
    held = (guard for header in flow.bodies for latch in flow.latches(header) for guard in guards.at(latch))
    pending = [guard.right for guard in held if guard.predicate == Compare.ULT]
    for each in instructions:
        is_ordering = each.op == Op.ICMP and each.predicate not in (Compare.EQ, Compare.NE)
        if each.op == Op.GEP or (is_ordering and each.operand(1).constant is None):
            pending += each.operands
    found = set(pending)
    while pending:
        value = pending.pop()
        op = value.op
        parts = []
        if op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.PHI):
            parts = value.operands
        elif op == Op.SELECT:
            parts = value.operands[1:]
        elif op in (Op.UDIV, Op.UREM):
            is_scaled = op == Op.UDIV and value.operand(0).op == Op.MUL  # As in `x * from / to`.
            parts = value.operands[not is_scaled :]
        elif _is_conversion(value):
            parts = [each.size for each in conversion_ceilings(flow, value)]
        elif value.callee_name == _CHOICES[0]:  # It may be as large as it likes, but the end in `n - 1` is a size.
            parts = [each for each in value.arguments if each.op == Op.ADD and each.operand(1).signed_constant == -1]
        elif value.callee_name in _CHOICES[1:] or (op == Op.LSHR and 0 < (value.operand(1).constant or 0) < 16):
            parts = value.operands[:2]
        pending += [part for part in parts if part not in found]
        found.update(parts)
    return found


class _Narrower:
    """Builds the 32-bit counterparts of values on demand, each beside its original."""

    def __init__(self, function: Value, flow: ControlFlow, bounds: ConstantBounds) -> None:
        self._function, self._flow, self._bounds = function, flow, bounds
        self._low_phis: dict[Value, Value] = {}
        self._exact: dict[Value, Value] = {}
        self.low = functools.cache(self._low)
        self._is_made_of_small = functools.cache(self._made_of_small)

    def for_instructions(self, instructions: list[Value]) -> Iterator[tuple[Value, Value]]:
        """Yields each value of 64 bits that fits, and each comparison of such values, with what is to replace it."""
        for each in instructions:
            if each.op == Op.ICMP and self._is_narrow_test(each):
                yield each, Builder(each).compare(each.predicate.unsigned, *map(self.exact, each.operands))
            elif each.op == Op.UITOFP and each.operand(0).type.bits == 64 and self._fits(each.operand(0), each.block):
                yield each, Builder(each).cast(Op.UITOFP, self.exact(each.operand(0)), each.type)
            elif each.type.bits == 64 and each.op not in (Op.ZEXT, Op.SEXT, Op.LOAD) and self._fits(each):
                if (narrow := self.exact(each)).op != Op.TRUNC:
                    yield each, self._after(each).resize(narrow, 64)

    def narrow_guarded_uses(self, instructions: list[Value]) -> None:
        """Narrows an index or a panic's operand that fits only where it is used, so that its 64 bits are not needed."""
        for user in instructions:
            if user.op == Op.GEP or intrinsics.name_of(user) == "panic":
                for position, value in enumerate(user.operands):
                    if value.op == Op.PHI and value.type.bits == 64 and not self._fits(value):
                        if self._fits(value, user.block) and self._is_made_of_small(value):
                            user.set_operand(position, Builder(user).resize(self.exact(value), 64))

    def is_profitable(self, index: Value) -> bool:
        """Tells whether the narrow form of an index would take the place of its 64 bits, and not come on
        top of them.
        """
        tests = (user for user in index.users if user.op == Op.ICMP and user.is_used)
        return (
            index.type.bits == 64
            and not self._fits(index)
            and self._is_made_of_small(index)
            and all(self._is_narrow_test(test) or test.block not in self._flow.returning for test in tests)
        )

    def _made_of_small(self, value: Value) -> bool:
        """Tells whether a value is computed from values that fit, by operations that can be done in 32 bits."""
        seen, pending = {value}, [value]
        while pending:
            each = pending.pop()
            if each.kind != Kind.INSTRUCTION or self._fits(each) or _is_signed_word(each):
                continue
            if not self._is_modular(each) and each.op not in (Op.PHI, Op.SELECT):
                return False
            pending += [part for part in each.operands if part not in seen]
            seen.update(each.operands)
        return True

    def _is_narrow_test(self, test: Value) -> bool:
        """Tells whether a comparison gives the same result for the low halves of its operands."""
        if test.operand(0).type.bits != 64:
            return False
        if test.predicate in (Compare.ULT, Compare.UGE, Compare.UGT, Compare.ULE):
            index, end = test.operands[:: 1 if test.predicate in (Compare.ULT, Compare.UGE) else -1]
            if _is_signed_word(index) and self._bounds.most(end, test.block) <= _SMALL:
                return True  # A negative index is at least 2^31 in either width.
        return all(self._fits(each, test.block) for each in test.operands)

    def _fits(self, value: Value, block: Block | None = None) -> bool:
        return self._bounds.most(value, block) <= _FITS

    def _is_modular(self, value: Value) -> bool:
        """Tells whether a value's low half depends only on the low halves of its operands."""
        is_instruction = value.kind == Kind.INSTRUCTION
        return is_instruction and value.op in _MODULAR and (value.op != Op.SHL or self._is_short(value.operand(1)))

    def _is_short(self, shift: Value) -> bool:
        return self._bounds.most(shift) < 32

    def _after(self, value: Value) -> Builder:
        """Gives a builder for the first place at which a value can be used."""
        if value.kind != Kind.INSTRUCTION:
            return Builder.at_entry(self._function)
        return Builder(value.block.first_non_phi if value.op == Op.PHI else value.following)

    def _low(self, value: Value) -> Value:
        """Builds the low half of any value."""
        return self.exact(value) if self._fits(value) else self._wrapped(value)

    def _wrapped(self, value: Value) -> Value:
        """Builds the low half of a value with operations that may wrap."""
        if self._is_modular(value):
            return Builder(value).binary(value.op, *map(self.low, value.operands))
        if value.op == Op.SELECT and self._is_made_of_small(value):
            return Builder(value).select(value.operand(0), *map(self.low, value.operands[1:]))
        if value.op == Op.PHI and self._is_made_of_small(value):
            return self._phi(value, self._low_phis, self.low)
        if value.op in (Op.ZEXT, Op.SEXT) and value.operand(0).type.bits <= 32:
            return Builder(value).cast(value.op, value.operand(0), types.integer(32))
        return self._after(value).resize(value, 32)

    def _phi(self, phi: Value, built: dict[Value, Value], narrow: Callable[[Value], Value]) -> Value:
        """Builds a narrow phi, which goes in `built` before its inputs are built, since they may need it."""
        if phi not in built:
            built[phi] = Builder(phi).phi(types.integer(32))
            for each, block in phi.incoming:
                add_incoming(built[phi], narrow(each), block)
        return built[phi]

    def exact(self, value: Value) -> Value:
        """Builds 32 bits that equal a value whenever it fits, and may otherwise be poison.

        Such operations promise not to wrap, which lets LLVM split constants out of addresses.
        """
        if value not in self._exact:
            if value.op == Op.PHI and self._bounds.most(value) <= _NEARLY_FITS:
                self._phi(value, self._exact, self.exact)
            else:
                narrow = self._built(value) if value.kind == Kind.INSTRUCTION else self._wrapped(value)
                self._exact.setdefault(value, narrow)
        return self._exact[value]

    def _built(self, value: Value) -> Value:
        """Builds the exact narrow form of an instruction that is not such a phi."""
        op, builder = value.op, Builder(value)
        operands = value.arguments if op == Op.CALL else value.operands
        if op in (Op.ADD, Op.MUL, Op.SHL) and self._is_modular(value) and not self._bounds.can_wrap(value):
            # The parts are no larger than the whole, unless a factor is zero.
            part = self.low if op == Op.MUL and not operands[1].constant else self.exact
            return _without_wrap(builder.binary(op, *map(part, operands)))
        if op == Op.OR and llvm.GetIsDisjoint(value):
            return _without_wrap(builder.binary(Op.ADD, *map(self.exact, operands)))
        if op == Op.SELECT:
            return builder.select(operands[0], *map(self.exact, operands[1:]))
        if _is_conversion(value):
            return _converted(value)
        if value.callee_name == _CHOICES[0] and all(self._fits(each) or _is_conversion(each) for each in operands):
            parts = [self.exact(each) if self._fits(each) else _converted(each) for each in operands]
            return builder.call_named("llvm.umin.i32", types.integer(32), parts)
        is_division = op in (Op.UDIV, Op.UREM) or (op == Op.LSHR and self._is_short(operands[1]))
        if (is_division or value.callee_name in _CHOICES) and all(self._fits(each, value.block) for each in operands):
            parts = list(map(self.exact, operands))
            if is_division:
                return builder.binary(op, *parts)
            return builder.call_named(value.callee_name.removesuffix("64") + "32", types.integer(32), parts)
        return self._wrapped(value)


def _is_signed_word(value: Value) -> bool:
    return value.op == Op.SEXT and value.operand(0).type.bits <= 32


def _is_conversion(value: Value) -> bool:
    return value.callee_name.startswith("llvm.fptoui.sat.i64.")


def _converted(call: Value) -> Value:
    """Builds a float's conversion to 32 bits, which saturates sooner than that to 64."""
    return Builder(call).call_named(call.callee_name.replace(".i64.", ".i32."), types.integer(32), call.arguments)


def _without_wrap(value: Value) -> Value:
    if value.kind == Kind.INSTRUCTION:
        llvm.SetNUW(value, True)
    return value
