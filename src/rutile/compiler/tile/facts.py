"""What a variant lets a lowering assume of a kernel's memory accesses."""

from __future__ import annotations

from rutile.bundle import variants
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import ALIGNMENT, Variant
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value, constant
from rutile.compiler.tile.ir import Tile, axis_bits
from rutile.compiler.tile.signature import words_of

_MOST = 1 << 8
_CASTS = (Op.ZEXT, Op.SEXT, Op.TRUNC, Op.PTRTOINT, Op.INTTOPTR, Op.FREEZE)
_EXTREMES = ("llvm.smin", "llvm.smax", "llvm.umin", "llvm.umax", "llvm.usub.sat", "llvm.ssub.sat")


class Facts:
    def __init__(self, module: Module, parameters: tuple[Parameter, ...], variant: Variant) -> None:
        """Puts the unit strides into the code."""
        self.module = module
        self._multiples: dict[Value, int] = {}
        self._read_only: set[Value] = set()
        self._tensors: dict[Value, tuple[int, list[Value]]] = {}
        """By address: the number of the parameter, and its strides."""
        words, assumed = words_of(module.get(intrinsics.KERNEL), parameters), variants.assumptions(parameters, variant)
        for number, parameter in enumerate(parameters):
            own, rank = words[parameter.name], len(parameter.shape)
            unit, aligned = assumed.get(parameter.name, (None, False))
            if parameter.kind == "tensor":
                strides = [constant(64, 1) if axis == unit else own[1 + rank + axis] for axis in range(rank)]
                self._tensors[own[0]] = number, strides
                self._read_only |= set() if parameter.writes else {own[0]}
            if unit is not None:
                own[1 + rank + unit].replace_uses(constant(64, 1))
            if aligned:
                self._multiples[own[0]] = ALIGNMENT
                counted = [own[1 + axis + (0 if axis == unit else rank)] for axis in range(rank)]
                counted += [own[1 + 2 * rank + unit]] if unit is not None and parameter.shape[unit] == -1 else []
                self._multiples |= dict.fromkeys(counted, max(ALIGNMENT // max(parameter.layout.size, 1), 1))

    def multiple(self, value: Value, inside: frozenset[Value] = frozenset()) -> int:
        """A power of two that divides an integer, or an address in bytes.

        No rule gives less than the least of its inputs, so a loop's phi may be assumed to be a multiple of anything.
        """
        if value in self._multiples or value in inside:
            return self._multiples.get(value, _MOST)
        if (number := value.constant) is not None:
            return min(number & -number or _MOST, _MOST)
        op, name = value.op, value.callee_name
        inside = inside | {value} if op == Op.PHI else inside

        def of(operand: Value) -> int:
            return self.multiple(operand, inside)

        result = 1
        if op in _CASTS:
            result = of(value.operand(0)) if value.operand(0).type.bits not in range(1, 9) else 1
        elif op in (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.PHI, Op.SELECT) or name.startswith(_EXTREMES):
            result = min(map(of, value.arguments if name else value.operands[op == Op.SELECT :]))
        elif op == Op.MUL:
            result = of(value.operand(0)) * of(value.operand(1))
        elif op == Op.SHL:
            result = of(value.operand(0)) << min(value.operand(1).constant or 0, 8)
        elif op == Op.AND:
            result = max(map(of, value.operands))
        elif op == Op.GEP:
            steps = (
                of(constant(64, size)) * (of(index) if index else 1) for index, size in gep_terms(self.module, value)
            )
            result = min(of(value.operand(0)), *steps)
        elif intrinsics.name_of(value) == "tile_multiple_of":
            result = max(map(of, value.arguments))
        if not inside:
            self._multiples[value] = min(result, _MOST)
        return min(result, _MOST)

    def unit_axis(self, access: Tile) -> int | None:
        axes = reversed(range(len(access.shape)))
        return next((axis for axis in axes if access.strides[axis].constant == 1 and access.shape[axis] > 1), None)

    def memory_order(self, access: Tile) -> list[int]:
        """The bits of a position, those that move least in memory first."""
        unit = self.unit_axis(access)
        axes = sorted(range(len(access.shape)), key=lambda axis: (axis != unit, -axis))
        return [bit for axis in axes for bit in axis_bits(access.shape, axis)]

    def vector(self, access: Tile) -> int:
        """How many elements can be moved at once."""
        if (unit := self.unit_axis(access)) is None:
            return 1
        size = access.bits // 8
        others = (
            self.multiple(stride)
            for axis, stride in enumerate(access.strides)
            if axis != unit and access.shape[axis] > 1
        )
        origin = min(self.multiple(access.origin), ALIGNMENT) // size
        return max(min(origin, access.shape[unit], self.multiple(access.counts[unit]), *others), 1)

    def tensor_axes(self, access: Tile) -> tuple[int, list[int]] | None:
        """The aligned parameter that an access is a box of, and that tensor's axis for each of its own."""
        roots = memory.roots(access.origin)
        if not access.corner or len(roots) != 1 or not roots <= self._tensors.keys():
            return None
        number, strides = self._tensors[roots.pop()]
        if sorted(access.strides) != sorted(strides) or self.multiple(access.origin) < ALIGNMENT:
            return None
        return number, [strides.index(stride) for stride in access.strides]

    def is_constant(self, load: Tile) -> bool:
        """Whether nothing writes what it reads while the kernel runs."""
        return memory.roots(load.origin) <= self._read_only

    def may_conflict(self, a: Tile, b: Tile) -> bool:
        """The launcher keeps a tensor apart from any other argument that is written."""
        first, second = (memory.roots(tile.origin) if tile.kind != "access" else set() for tile in (a, b))
        if not (a.writes or b.writes):
            return False
        if any(roots and roots <= self._tensors.keys() for roots in (first, second)):
            return bool(first & second) or any(
                root.kind != Kind.ARGUMENT and root.op != Op.INTTOPTR for root in first | second
            )
        return True
