"""Computes terms from the values of their inputs, as one real thread would."""

from __future__ import annotations

import math

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.terms import TRUE, NodeKind, Terms, Test


class NotKnown(Exception):
    """A term depends on something that was not given a value."""


class Valuation:
    def __init__(self, terms: Terms, inputs: dict[int, int]) -> None:
        self.terms, self.inputs, self._known = terms, inputs, dict(inputs)

    def value(self, polynomial: Polynomial) -> int:
        return sum(coefficient * math.prod(map(self.node, monomial)) for monomial, coefficient in polynomial.items())

    def passes(self, test: Test) -> bool:
        return (abs(test) == TRUE or bool(self.node(abs(test)))) == (test > 0)

    def node(self, atom: int) -> int:
        if atom not in self._known:
            self._known[atom] = self._compute(atom)
        return self._known[atom]

    def _compute(self, atom: int) -> int:
        node = self.terms.nodes[atom]
        if node.kind == NodeKind.ALL:
            return all(map(self.passes, node.tests))
        if node.kind == NodeKind.CHOICE:
            return self.value(node.parts[not self.passes(node.tests[0])])
        match node.kind, [self.value(part) for part in node.parts]:
            case NodeKind.NAMED, [value]:
                return value
            case NodeKind.AT_MOST_ZERO | NodeKind.ZERO, [value]:
                return value == 0 or (value < 0 and node.kind == NodeKind.AT_MOST_ZERO)
            case NodeKind.WRAPPED, [value]:
                return (value - node.low) % (node.high - node.low + 1) + node.low
            case NodeKind.QUOTIENT | NodeKind.REMAINDER, [value, divisor] if divisor > 0:
                return divmod(value, divisor)[node.kind == NodeKind.REMAINDER]
            case NodeKind.XOR | NodeKind.AND | NodeKind.OR, [left, right]:
                return {NodeKind.XOR: left ^ right, NodeKind.AND: left & right, NodeKind.OR: left | right}[node.kind]
            case NodeKind.POWER, [exponent] if 0 <= exponent < node.high.bit_length():
                return 1 << exponent
            case NodeKind.TABLE, [index] if 0 <= index < len(node.detail):
                return int(node.detail[index])
            case NodeKind.BITS, operands:
                return _on_bits(node.detail.name, node.detail.bits, *operands)
        raise NotKnown


def _on_bits(name: str, bits: int, value: int, lower: int = 0, shift: int = 0) -> int:
    """Applies one of LLVM's intrinsics that count or move bits."""
    match name:
        case "bitreverse":
            return int(f"{value:0{bits}b}"[::-1], 2)
        case "bswap":
            return int.from_bytes(value.to_bytes(bits // 8, "little"), "big")
        case "ctpop":
            return value.bit_count()
        case "ctlz":
            return bits - value.bit_length()
        case "cttz":
            return (value & -value).bit_length() - 1 if value else bits
    shift = bits - shift % bits if name == "fshl" else shift % bits
    return ((value << bits | lower) >> shift) % (1 << bits)
