"""What a variant lets a lowering assume of a kernel's memory accesses: alignment, contiguity and aliasing.

The analysis of divisibility plays the part of Triton's `AxisInfo`, but for scalars, since a window is made of scalars.
"""

from __future__ import annotations

from collections.abc import Callable

from rutile.bundle import variants
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import ALIGNMENT, Variant
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant
from rutile.compiler.tile.ir.boxes import MAX_RANK, TensorAxes
from rutile.compiler.tile.ir.corners import are_apart
from rutile.compiler.tile.ir.operations import Effect, Operation, Scatter, Window

_MOST = 1 << 8
"""No larger divisor is of use."""
_CASTS = (Op.ZEXT, Op.SEXT, Op.TRUNC, Op.PTRTOINT, Op.INTTOPTR, Op.FREEZE)
_EXTREMES = ("llvm.smin", "llvm.smax", "llvm.umin", "llvm.umax", "llvm.usub.sat", "llvm.ssub.sat")


def words_of(function: Value, parameters: tuple[Parameter, ...]) -> dict[str, list[Value]]:
    """Gives the arguments of the kernel's function that each parameter arrives in.

    A tensor has its address, its extents, its strides, and then, for an output, the extents of its slab.
    """
    values = iter(function.parameters)
    return {parameter.name: [next(values) for _ in parameter.slots()] for parameter in parameters}


class AlignmentInfo:
    def __init__(self, module: Module, parameters: tuple[Parameter, ...], variant: Variant) -> None:
        """Also replaces the strides that the variant knows to be one, so it must come before the kernel is lifted."""
        self.module = module
        self._divisors: dict[Value, int] = {}
        self._read_only: set[Value] = set()
        self._tensors: dict[Value, tuple[int, list[Value]]] = {}
        """The number and the strides of each tensor parameter, by its address."""
        words, assumed = words_of(module.get(intrinsics.KERNEL), parameters), variants.assumptions(parameters, variant)
        for number, parameter in enumerate(parameters):
            own, rank = words[parameter.name], len(parameter.shape)
            unit, alignment = assumed.get(parameter.name, (None, 1))
            if parameter.kind == "tensor":
                strides = [constant(64, 1) if axis == unit else own[1 + rank + axis] for axis in range(rank)]
                self._tensors[own[0]] = number, strides
                if not parameter.writes:
                    self._read_only.add(own[0])
            if unit is not None:
                own[1 + rank + unit].replace_uses(constant(64, 1))
            if alignment > 1:
                self._divisors[own[0]] = alignment
                counted = [own[1 + axis] if axis == unit else own[1 + rank + axis] for axis in range(rank)]
                if unit is not None and parameter.shape[unit] == -1:
                    counted.append(own[1 + 2 * rank + unit])
                self._divisors |= dict.fromkeys(counted, max(alignment // max(parameter.layout.size, 1), 1))

    def divisor(self, value: Value) -> int:
        """Gives a power of two that divides an integer, or an address in bytes.

        This is an optimistic data-flow analysis: every value starts at the most, and is lowered until all agree.
        """
        if value not in self._divisors:
            unknown: dict[Value, int] = {}

            def visit(operand: Value) -> int:
                if operand not in self._divisors and operand not in unknown:
                    unknown[operand] = _MOST
                    unknown[operand] = self._transfer(operand, visit)
                return self._divisors.get(operand) or unknown[operand]

            visit(value)
            has_changed = True
            while has_changed:
                before = dict(unknown)
                for each in reversed(before):
                    unknown[each] = self._transfer(each, visit)
                has_changed = unknown != before
            self._divisors |= unknown
        return self._divisors[value]

    def _transfer(self, value: Value, of: Callable[[Value], int]) -> int:
        op, name = value.op, value.callee_name
        result = 1
        if (number := value.constant) is not None:
            result = number & -number or _MOST
        elif op in _CASTS:
            result = of(value.operand(0)) if value.operand(0).type.bits not in range(1, 9) else 1
        elif op in (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.PHI):
            result = min(map(of, value.operands))
        elif op == Op.SELECT:
            result = min(map(of, value.operands[1:]))
        elif name.startswith(_EXTREMES):
            result = min(map(of, value.arguments))
        elif op == Op.MUL:
            result = of(value.operand(0)) * of(value.operand(1))
        elif op == Op.SHL:
            result = of(value.operand(0)) << min(value.operand(1).constant or 0, 8)
        elif op == Op.AND:
            result = max(map(of, value.operands))
        elif op == Op.GEP:
            terms = gep_terms(self.module, value)
            steps = (of(constant(64, size)) * (of(index) if index else 1) for index, size in terms)
            result = min(of(value.operand(0)), *steps)
        elif intrinsics.name_of(value) == "tile_multiple_of":
            result = max(map(of, value.arguments))
        return min(result, _MOST)

    def unit_axis(self, window: Window) -> int | None:
        """Gives the axis along which a window is contiguous, if there is one."""
        axes = reversed(range(window.type.rank))
        return next((axis for axis in axes if window.strides[axis].constant == 1 and window.type.shape[axis] > 1), None)

    def axes_in_memory_order(self, window: Window) -> list[int]:
        """Lists a window's axes, starting with the one that moves least in memory."""
        unit = self.unit_axis(window)
        return sorted(range(window.type.rank), key=lambda axis: (axis != unit, -axis))

    def memory_order(self, window: Window) -> list[int]:
        """Lists the bits of a position, starting with those that move least in memory."""
        return [bit for axis in self.axes_in_memory_order(window) for bit in window.type.axis_bits(axis)]

    def vector(self, window: Window) -> int:
        """Counts the elements that one instruction can move."""
        if (unit := self.unit_axis(window)) is None:
            return 1
        shape = window.type.shape
        steps = [stride for axis, stride in enumerate(window.strides) if axis != unit and shape[axis] > 1]
        steps += [window.counts[unit], *window.skips[unit : unit + 1], *(each.stride for each in window.ranges)]
        origin = min(self.divisor(window.origin), ALIGNMENT) // window.type.element_bytes
        return max(min(origin, shape[unit], *map(self.divisor, steps)), 1)

    def tensor_axes(self, window: Window) -> TensorAxes | None:
        """Gives the aligned parameter that a window is a box of, if a copy engine can address it."""
        roots = memory.roots(window.origin)
        if not window.corner or len(roots) != 1 or not roots <= self._tensors.keys():
            return None
        number, strides = self._tensors[roots.pop()]
        if sorted(window.strides) != sorted(strides) or self.divisor(window.origin) < ALIGNMENT:
            return None
        if self.unit_axis(window) is None or window.type.rank > MAX_RANK:
            return None
        return TensorAxes(
            number, {axis: strides.index(window.strides[axis]) for axis in self.axes_in_memory_order(window)}
        )

    def is_constant(self, window: Window) -> bool:
        """Tells whether nothing writes a window's tensor while the kernel runs."""
        return memory.roots(window.origin) <= self._read_only

    def is_in_parameter(self, window: Window) -> bool:
        """Tells whether a window may lie in a tensor parameter, and not only behind raw pointers."""
        return not memory.roots(window.origin).isdisjoint(self._tensors)

    def may_conflict(self, a: Operation, b: Operation) -> bool:
        """Tells whether two operations may touch the same global memory, with at least one writing it.

        The launcher keeps a tensor apart from every other argument if either is written.
        """
        accesses = Effect.READS_GLOBAL | Effect.WRITES_GLOBAL
        if not (a.effects & accesses and b.effects & accesses and (a.effects | b.effects) & Effect.WRITES_GLOBAL):
            return False
        if isinstance(a, Scatter) and isinstance(b, Scatter) and a.combine == b.combine:
            return False  # Their order is not specified.
        windows: list[Window | None] = [getattr(each, "window", None) for each in (a, b)]
        first, second = (memory.roots(window.origin) if window else set() for window in windows)
        if len(first) == 1 and first == second and first <= self._tensors.keys() and are_apart(*filter(None, windows)):
            return False
        if any(roots and roots <= self._tensors.keys() for roots in (first, second)):
            is_untraced = any(root.kind != Kind.ARGUMENT and root.op != Op.INTTOPTR for root in first | second)
            return bool(first & second) or is_untraced
        return True
