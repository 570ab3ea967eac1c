"""Makes integer arithmetic cheaper where the launcher can vouch for the range of its operands.

    (x + n - 1) % n      under x < n, is one subtraction and one minimum
    i / (nx * ny)        is `i / nx / ny`, if `i / nx` is computed anyway
    (y - 1).min(h - 1)   is done in 32 bits, though the difference may be negative
    x >= 0 && x < n      is one comparison, since `n` is not negative

Each rewrite adds conditions to the aligned variant. It is made only if those follow from the kernel's own guards, which
is tried in sample launches whose grids and arrays are far larger than their sizes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping

from rutile.bundle import expressions as expr
from rutile.bundle.model import Kernel
from rutile.bundle.rules import Expression, reads
from rutile.compiler import intrinsics
from rutile.compiler.analysis.constant_bounds import ConstantBounds
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.induction import InductionGuards
from rutile.compiler.analysis.symbolic_bounds import Range, SymbolicBounds
from rutile.compiler.analysis.symbols import Symbols
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Kind, Op, Value, constant
from rutile.compiler.simt.opt.narrow_indices import small_sizes
from rutile.compiler.simt.opt.sample_launch import Conditions, SampleLaunch

_LENGTH, _BLOCKS = 1 << 27, 1 << 21
_SIZES, _FAR_SIZES, _SMALL_SIZES = range(700, 1290, 83), range(1 << 16, 1 << 20, 1 << 17), range(9, 16)
"""The sizes of the sample launches. A cube of the first kind still fits in 32 bits."""
_LONG_SIDES = 1 << 26, 1 << 13
_DIVISOR, _LEAST_DIVISOR = 16, 4
_HALF, _ANY = 1 << 31, (1 << 63) + 12345
_MOST_SUBTRACTIONS, _MOST_TRIES = 2, 200
_CHOICES = ("llvm.umin.i64", "llvm.umax.i64", "llvm.smin.i64", "llvm.smax.i64")
_SIGNED = (Op.SDIV, Op.SREM, Op.SITOFP)

_Rewrite = Callable[[], Value]


def use_launch_ranges(module: Module, kernel: Kernel) -> list[Expression]:
    """Rewrites the aligned variant's arithmetic, and gives the conditions for that."""
    rewriter = _Rewriter(module, kernel)
    instructions = [each for block in rewriter.flow.order for each in block.instructions()]
    plans = [(each, plan) for each in instructions if (plan := rewriter.plan(each))]  # A rewrite outdates the analyses.
    for instruction, rewrite in plans:
        instruction.replace_uses(rewrite())
    for instruction, _ in plans:
        instruction.erase()
    rewriter.assume_signs([each for block in rewriter.flow.order for each in block.instructions()])
    return rewriter.conditions.all()


class _Rewriter:
    """Each method gives a function that builds an instruction's replacement, once it has added its conditions."""

    def __init__(self, module: Module, kernel: Kernel) -> None:
        self._kernel, self._function, self.conditions = kernel, module.get(intrinsics.KERNEL), Conditions()
        self.flow = flow = ControlFlow(self._function)
        self._slots = dict(zip(self._function.parameters, kernel.slots(), strict=True))
        self._uniform, self._guards = Symbols(module, flow, self._slots, None).uniform, InductionGuards(flow)
        self._small = functools.cache(lambda: small_sizes(module, kernel, flow))
        indices = dict.fromkeys(intrinsics.calls(module, "global_x"), _HALF - 1)
        self._constant_bounds = functools.cache(
            lambda: ConstantBounds(flow, kernel.launch.block, dict.fromkeys(self._small(), _HALF) | indices)
        )
        """About what `narrow_indices` will know. No rewrite rests on it."""
        self._tries = 0

    def plan(self, instruction: Value) -> _Rewrite | None:
        if instruction.block not in self.flow.returning:
            return None
        op = instruction.op
        if op == Op.SELECT:
            return self._clamp(instruction)
        if op in (Op.UREM, Op.SREM) and (rewrite := self._remainder(instruction)):
            return rewrite
        if op == Op.UDIV and (rewrite := self._second_quotient(instruction)):
            return rewrite
        is_costly = op in (*_SIGNED, Op.UDIV, Op.UREM, Op.UITOFP, Op.ICMP) or instruction.callee_name in _CHOICES
        return self._narrow(instruction) if is_costly and instruction.operand(0).type.bits == 64 else None

    def _range(self, value: Value, user: Value) -> Range | None:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            return None
        return SymbolicBounds(self._uniform, self.flow, self._guards, user.block).signed(value)

    def _holds(self, tests: list[Expression], sizes: range = _SIZES, own: Mapping[int, int] = {}) -> bool:
        """Tries some conditions with the sizes rising, and then falling. A word that is no size is like a seed."""
        small = {self._slots.get(each) for each in self._small()}
        values = [p for p in self._kernel.parameters if p.kind == "value"]
        steps = {at: p.layout.align for p in values for at in range(p.offset, p.offset + p.size, p.layout.align)}
        seeds = {at: _ANY for at, step in steps.items() if step == 8 and at not in small}
        numbers = (dict(zip(steps, itertools.cycle(order))) | seeds | dict(own) for order in (sizes, sizes[::-1]))
        return all(SampleLaunch(self._kernel, sizes[0], _LENGTH, _BLOCKS, each).meets(tests) for each in numbers)

    def _asks(self, tests: list[Expression]) -> bool:
        return self._holds(tests, own=self._extents) and self.conditions.add(tests)

    @functools.cached_property
    def _extents(self) -> dict[int, int]:
        """Gives the sizes that decide the number of threads, in a large launch. A product with them may not fit."""
        extents = self._kernel.launch.inference.extents if self._kernel.launch.inference else (1,)
        sizes = {at for extent in extents for at in reads(extent)}
        sizes &= {p.offset for p in self._kernel.parameters if p.kind == "value"}
        trials = (dict.fromkeys(sizes, each) for each in _LONG_SIDES)
        return next((own for own in trials if self._holds([expr.less(expr.multiply(*extents), _HALF)], own=own)), {})

    def _remainder(self, remainder: Value) -> _Rewrite | None:
        """Subtracts the divisor from a dividend that is below a small multiple of it."""
        dividend, divisor = remainder.operands
        if remainder.type.bits < 32 or isinstance(size := self._uniform(divisor), int | None):
            return None
        if self._uniform(dividend) is not None or not (found := self._range(dividend, remainder)):
            return None
        is_signed = remainder.op == Op.SREM
        least = expr.subtract(1, size) if is_signed else 0
        needs = [*found.conditions, expr.at_most(least, found.low), expr.less(size, _HALF)]

        def build(count: int) -> Value:
            builder = Builder(remainder)
            rest, step = (builder.resize(each, 32) for each in remainder.operands)
            for _ in range(count):
                less = builder.binary(Op.SUB, rest, step)
                if is_signed:
                    rest = builder.select(builder.compare(Compare.SLT, rest, step), rest, less)
                else:  # The difference wraps unless it is the smaller.
                    rest = builder.call_named("llvm.umin.i32", rest.type, [rest, less])
            return builder.cast(Op.SEXT if is_signed else Op.ZEXT, rest, remainder.type)

        usual, small = (dict.fromkeys(reads(size), each) for each in (_DIVISOR, _LEAST_DIVISOR))
        for count in range(_MOST_SUBTRACTIONS + 1):
            is_near = expr.less(found.high, expr.minimum(expr.multiply(size, count + 1), _HALF))
            # It must not be so only because the divisor is large, or because another size is small or large.
            if self._holds([is_near], _FAR_SIZES, small) and self._holds([is_near], _SMALL_SIZES, small):
                is_usual = self._holds([*needs, is_near], own=usual)
                return functools.partial(build, count) if is_usual and self.conditions.add([*needs, is_near]) else None
        return None

    def _second_quotient(self, quotient: Value) -> _Rewrite | None:
        """Divides by a product's factors in turn, if the kernel divides by the first anyway."""
        dividend, product = quotient.operands
        if product.op != Op.MUL or None in (sizes := list(map(self._uniform, product.operands))):
            return None
        used = {user.operand(1) for user in dividend.users if user.op == Op.UDIV and user.operand(0) == dividend}
        if (first := next((at for at, each in enumerate(product.operands) if each in used), None)) is None:
            return None
        if not self._asks([expr.less(expr.multiply(*(each for each in sizes if each is not None)), _HALF)]):
            return None

        def build() -> Value:
            builder, factors = Builder(quotient), quotient.operand(1).operands
            part = builder.binary(Op.UDIV, quotient.operand(0), factors[first])
            return builder.binary(Op.UDIV, part, factors[1 - first])

        return build

    def _clamp(self, choice: Value) -> _Rewrite | None:
        """Makes `if x < least { least } else { x.min(most) }` a maximum, since `least` is at most `most`."""
        test, least, limited = choice.operands
        if test.op != Op.ICMP or test.predicate != Compare.SLT or limited.callee_name != "llvm.smin.i32":
            return None
        if test.operand(1) != least or test.operand(0) not in limited.arguments:
            return None
        most = limited.arguments[limited.arguments[0] == test.operand(0)]
        if not isinstance(low := self._uniform(least), int) or (high := self._uniform(most)) is None:
            return None
        if not self._asks([expr.at_most(expr.signed(32, low), expr.signed(32, high))]):
            return None
        return lambda: Builder(choice).call_named("llvm.smax.i32", choice.type, choice.operands[:0:-1])

    def _narrow(self, instruction: Value) -> _Rewrite | None:
        """Does an operation in 32 bits if its operands fit, and `narrow_indices` cannot tell that they do."""
        op, name = instruction.op, instruction.callee_name
        operands = instruction.arguments if name else instruction.operands
        wide = [each for each in operands if self._constant_bounds().most(each, instruction.block) >= 2 * _HALF]
        is_signed = instruction.predicate >= Compare.SGT if op == Op.ICMP else op in _SIGNED or "llvm.s" in name
        if all(self._uniform(each) is not None for each in operands) or not (wide or (is_signed and op != Op.ICMP)):
            return None
        if op == Op.ICMP and not is_signed and any(each.op == Op.PHI for each in wide):
            return None  # As it is, it may be what bounds that variable.
        ranges = [found for each in operands if (found := self._range(each, instruction))]

        def build(extension: Op) -> Value:
            builder = Builder(instruction)
            parts = [builder.resize(each, 32) for each in instruction.operands[: len(operands)]]
            if op == Op.ICMP:
                return builder.compare(instruction.predicate, *parts)
            if op in (Op.UITOFP, Op.SITOFP):
                return builder.cast(op, parts[0], instruction.type)
            if name:
                result = builder.call_named(name.replace("64", "32"), parts[0].type, parts)
            else:
                result = builder.binary(op, *parts)
            return builder.cast(extension, result, instruction.type)

        # Extending the sign keeps the unsigned order of numbers too. The least is left out, since it has no negative.
        kinds = [(Op.ZEXT, 0, 2 * _HALF)] * (not is_signed)
        kinds += [(Op.SEXT, 1 - _HALF, _HALF)] * (op not in (Op.UDIV, Op.UREM, Op.UITOFP))
        for extension, least, end in kinds if len(ranges) == len(operands) else ():
            tests = ([*each.conditions, expr.at_most(least, each.low), expr.less(each.high, end)] for each in ranges)
            if self._asks([test for each in tests for test in each]):
                return functools.partial(build, extension)
        return None

    def assume_signs(self, instructions: list[Value]) -> None:
        """Tells LLVM that a parameter is not negative, if it is the end of a range that starts at zero."""
        tests = [each for each in instructions if each.op == Op.ICMP and each.predicate >= Compare.SGT]
        signs = {each.operand(0) for each in tests if each.operand(1).signed_constant in (0, -1)}
        signs |= {part for each in signs if each.op == Op.OR for part in each.operands}
        guards = (next(self.flow.implied(each, each.predicate in (Compare.SLT, Compare.SGT))) for each in tests)
        ends = (g.right for g in guards if g.left in signs and g.left.kind == Kind.INSTRUCTION)
        for end in dict.fromkeys(each for each in ends if each.type.bits == 32):
            size = end.operand(0) if end.op == Op.TRUNC else end
            if size in self._slots and self.conditions.add([expr.less(expr.read(self._slots[size], 4), _HALF)]):
                builder = Builder.at_entry(self._function) if end == size else Builder(end.following)
                builder.call_named("llvm.assume", types.void(), [builder.compare(Compare.SGE, end, constant(32, 0))])
