"""Finds a constant upper bound on each unsigned integer of a function, given those of some values.

This is interval analysis with widening and narrowing (Cousot and Cousot), for the upper ends alone. Unlike
`symbolic_bounds.py` it knows nothing of a launch, and a sum that may wrap is simply not known to be small.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.float_bounds import conversion_ceilings
from rutile.compiler.analysis.induction import InductionGuards, unextended
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.values import Block, Compare, Op, Value

_Limits = dict[Value, list[tuple[Value, int]]]
"""For a value, others that it is at most, each with a constant to add."""
_NARROWING_PASSES, _DEPTH = 3, 2


class ConstantBounds:
    def __init__(self, flow: ControlFlow, block: tuple[int, ...] | None, given: Mapping[Value, int]) -> None:
        self._flow, self._given, self._guards = flow, given, InductionGuards(flow)
        self._threads = {f"thread_{axis}": size - 1 for axis, size in zip(intrinsics.AXES, block or (), strict=False)}
        self._limits: dict[tuple[Block, Block | None], _Limits] = {}
        values = [each for block in flow.order for each in block.instructions() if each.type.bits]
        self._most = dict.fromkeys(values, 0) | dict(given)
        self._update(values)
        # A variable that still grows in its loop is taken to be anything. Its guards then bring that down again.
        while self._update(values, widening=True):
            pass
        for _ in range(_NARROWING_PASSES):
            if not self._update(values):
                break

    def most(self, value: Value, block: Block | None = None) -> int:
        """Gives the greatest that a value can be, anywhere or under the guards of one block."""
        return self._limited(value, self._limits_at(block) if block else {})

    def can_wrap(self, value: Value) -> bool:
        """Tells whether a sum, a product or a left shift may overflow its type."""
        return not llvm.GetNUW(value) and self._unwrapped(value) > _largest(value)

    def _update(self, values: list[Value], widening: bool = False) -> bool:
        """Recomputes every bound once, and tells whether any changed."""
        has_changed = False
        for value in values:
            old, new = self._most[value], min(self._computed(value), self._given.get(value, _largest(value)))
            if widening:
                is_variable = value.op == Op.PHI and self._flow.latches(value.block)
                new = _largest(value) if new > old and is_variable else max(old, new)
            self._most[value] = new
            has_changed |= new != old
        return has_changed

    def _limits_at(self, block: Block, target: Block | None = None) -> _Limits:
        """Gives the guards that bound each value from above, in a block or on one of its edges."""
        if (block, target) not in self._limits:
            limits = self._limits[block, target] = {}
            guards = self._guards.on_edge(block, target) if target else self._guards.at(block)
            for predicate, left, right, _ in guards:
                if predicate in (Compare.ULT, Compare.ULE, Compare.EQ) and left.type.bits:
                    gap = int(predicate == Compare.ULT)
                    limits.setdefault(left, []).append((right, -gap))
                    step = left.operand(1).signed_constant if left.op == Op.ADD else None
                    if step and (step < 0 or llvm.GetNUW(left)):
                        limits.setdefault(left.operand(0), []).append((right, -gap - step))
                    elif left.op == Op.ZEXT:
                        limits.setdefault(left.operand(0), []).append((right, -gap))
        return self._limits[block, target]

    def _limited(self, value: Value, limits: _Limits, depth: int = _DEPTH) -> int:
        """Gives a value's bound, lowered by the guards on it, and by those on what it is a constant away from."""
        most = self._known(value)
        if not depth or not limits:
            return most
        ends = [self._limited(end, limits, depth - 1) + addend for end, addend in limits.get(value, ())]
        if (op := value.op) == Op.ZEXT:
            ends.append(self._limited(value.operand(0), limits, depth - 1))
        elif op == Op.ADD and value.operand(0) in limits and (step := value.operand(1).signed_constant):
            if step > 0 or self._least(value) >= -step:
                ends.append(self._limited(value.operand(0), limits, depth - 1) + step)
        return max(min([most, *ends]), 0)

    def _known(self, value: Value) -> int:
        if value not in self._most:
            number = value.constant
            self._most[value] = _largest(value) if number is None else number
        return self._most[value]

    def _operands(self, value: Value, operands: Iterable[Value]) -> list[int]:
        limits = self._limits_at(value.block)
        return [self._limited(operand, limits) for operand in operands]

    def _unwrapped(self, value: Value) -> int:
        """Bounds a sum, a product or a left shift as if it could not wrap."""
        a, b = self._operands(value, value.operands)
        if value.op == Op.SHL:
            return a << min(b, value.type.bits)
        return a + b if value.op == Op.ADD else a * b

    def _computed(self, value: Value) -> int:
        """Bounds an instruction's result from the bounds of its operands."""
        op = value.op
        if op == Op.PHI:
            ways = ((each, block) for each, block in value.incoming if block in self._flow.successors)
            return max(self._limited(each, self._limits_at(block, value.block)) for each, block in ways)
        if op == Op.ADD and (step := value.operand(1).signed_constant or 0) < 0 and self._least(value) >= -step:
            return max(self.most(value.operand(0), value.block) + step, 0)
        if op in (Op.ADD, Op.MUL, Op.SHL):
            return self._unwrapped(value)
        if op == Op.CALL:
            return self._result(value)
        if op not in (Op.ZEXT, Op.SEXT, Op.TRUNC, Op.SUB, Op.AND, Op.OR, Op.XOR, Op.LSHR, Op.UDIV, Op.UREM, Op.SELECT):
            return _largest(value)
        operands = value.operands
        first, *others = self._operands(value, operands)
        match op:
            case Op.SEXT if first > _largest(operands[0]) // 2:
                return _largest(value)
            case Op.SUB if not llvm.GetNUW(value) and not self._is_ordered(operands[1], operands[0], value.block):
                return _largest(value)
            case Op.AND:
                return min(first, *others)
            case Op.OR | Op.XOR:
                return min(first + others[0], (1 << max(first, *others).bit_length()) - 1)
            case Op.LSHR:
                return first >> min(operands[1].constant or 0, value.type.bits)
            case Op.UDIV:
                return first // (operands[1].constant or 1)
            case Op.UREM:
                return min(first, max(others[0] - 1, 0))
            case Op.SELECT:
                return max(others)
        return first

    def _is_ordered(self, low: Value, high: Value, block: Block) -> bool:
        """Tells whether one value cannot be above another, by what it is or by a block's guards."""
        if low.op in (Op.LSHR, Op.UDIV) and low.operand(0) == high:
            return True
        limits = self._limits_at(block)
        ends = [each for own in {low, unextended(low)} for each in limits.get(own, ())]
        return any(unextended(end) == unextended(high) and addend <= 0 for end, addend in ends)

    def _least(self, instruction: Value) -> int:
        """Gives the least that the guards of an instruction allow its first operand to be."""
        value, least = instruction.operand(0), 0
        for predicate, left, right, _ in self._guards.at(instruction.block):
            if predicate == Compare.NE and left == value and right.constant == 0:
                least = max(least, 1)
            elif predicate in (Compare.ULT, Compare.ULE) and right == value:
                least = max(least, (left.constant or 0) + (predicate == Compare.ULT))
        return least

    def _result(self, call: Value) -> int:
        """Bounds the result of a call of an intrinsic."""
        if (entry := intrinsics.TABLE.find(name := intrinsics.name_of(call))) and entry.below:
            return self._threads.get(name, entry.below - 1)
        if call.callee_name.startswith("llvm.fptoui.sat"):
            limits = conversion_ceilings(self._flow, call)
            found = ((self._known(size), offset, exact) for size, offset, exact, _ in limits)
            ends = (most + offset if most <= exact else most + most // 1000 + 1 for most, offset, exact in found)
            return max(min(ends, default=_largest(call)), 0)
        if (name := call.callee_name.rpartition(".")[0]) not in ("llvm.umin", "llvm.umax", "llvm.usub.sat"):
            return _largest(call)
        a, b = self._operands(call, call.arguments)
        return {"llvm.umin": min(a, b), "llvm.umax": max(a, b)}.get(name, a)


def _largest(value: Value) -> int:
    return (1 << value.type.bits) - 1
