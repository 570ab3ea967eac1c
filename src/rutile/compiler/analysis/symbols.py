"""Expresses integer values as polynomials in the thread's position and the kernel's parameters.

`blockIdx_x() * blockDim_x() + threadIdx_x()` and `index_1d()` both come out as the single atom `GLOBAL[0]`, because the
thread's place in its block is written as `GLOBAL - BLOCK * BLOCK_DIM`. A polynomial equals its value modulo the value's
width. Widening is only sound if nothing wrapped, so it adds a `Fit`, which becomes a condition on the launch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Condition, Expression
from rutile.compiler import intrinsics
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.constants import gep_terms, split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Kind, Op, Value

GLOBAL, BLOCK, BLOCK_DIM = (-1, -2, -3), (-4, -5, -6), (-7, -8, -9)
"""Atoms for each axis. Any other atom is the handle of an LLVM value, and stands for its unsigned value."""

Monomial = tuple[int, ...]


class Polynomial(dict[Monomial, int]):
    """A polynomial with integer coefficients. It maps each sorted tuple of atoms to its nonzero coefficient."""

    @classmethod
    def of(cls, *atoms: int, times: int = 1) -> Polynomial:
        """Builds one term: a product of atoms, times a constant."""
        return cls({tuple(sorted(atoms)): times} if times else {})

    def __add__(self, other: Polynomial) -> Polynomial:
        sums = ((m, self.get(m, 0) + other.get(m, 0)) for m in {**self, **other})
        return Polynomial((monomial, total) for monomial, total in sums if total)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * Polynomial.of(times=-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        sums: dict[Monomial, int] = {}
        for (a, x), (b, y) in itertools.product(self.items(), other.items()):
            monomial = tuple(sorted(a + b))
            sums[monomial] = sums.get(monomial, 0) + x * y
        return Polynomial((monomial, total) for monomial, total in sums.items() if total)

    def wrapped(self, bits: int) -> Polynomial:
        """Reduces each coefficient modulo `2 ** bits`, to the signed number nearest to zero."""
        half = 1 << bits - 1
        return Polynomial((m, c) for m, raw in self.items() if (c := (raw + half) % (2 * half) - half))

    def split(self, atom: int) -> tuple[Polynomial, Polynomial]:
        """Gives `(a, b)` such that this polynomial is `a * atom + b`."""
        factor = ((m[: m.index(atom)] + m[m.index(atom) + 1 :], c) for m, c in self.items() if atom in m)
        return Polynomial(factor), Polynomial((m, c) for m, c in self.items() if atom not in m)

    @property
    def atoms(self) -> set[int]:
        return {atom for monomial in self for atom in monomial}

    @property
    def constant(self) -> int | None:
        return None if self.atoms else self.get((), 0)


class Fit(NamedTuple):
    """An assumption: in every thread of the launch, the polynomial is below `2 ** bits`."""

    polynomial: Polynomial
    bits: int


class Term(NamedTuple):
    """A value as a polynomial, and the assumptions that this rests on."""

    polynomial: Polynomial
    fits: tuple[Fit, ...] = ()
    exact: bool = False
    """Whether the polynomial is the unsigned value itself, and not only equal to it modulo the width."""


_ARITHMETIC = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.UDIV: "/",
    Op.UREM: "%",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHL: "<<",
    Op.LSHR: ">>",
}
_MAX_OPERATIONS = 256
"""The limit for a launch expression. It is a tree, so a value that is used twice doubles its size."""
_MAX_TERMS, _MAX_DEGREE = 32, 8
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": "<", "GE": "<="}


class WrappingPolynomials:
    """Polynomials that equal integers modulo their width. Unlike a `Term`, one rests on no assumption."""

    def __init__(self, bits: int = 0) -> None:
        """With `bits`, they equal them only modulo that width, and so follow conversions between wider integers."""
        self._bits, self.of = bits, functools.cache(self._of)

    def parts(self, value: Value) -> list[Value]:
        """Gives the operands that a value's polynomial is made of. An atom or a constant has none."""
        op = value.op if value.kind == Kind.INSTRUCTION else None
        if op in (Op.ZEXT, Op.SEXT, Op.TRUNC):
            return value.operands if 0 < self._bits <= min(value.type.bits, value.operand(0).type.bits) else []
        is_shift = op == Op.SHL and 0 < (value.operand(1).constant or 0) < (self._bits or value.type.bits)
        is_sum = op in (Op.ADD, Op.SUB) or (op == Op.OR and llvm.GetIsDisjoint(value))
        is_complement = op == Op.XOR and value.operand(1).signed_constant == -1  # LLVM's form of `-1 - x`.
        return value.operands if is_sum or is_shift or is_complement or op == Op.MUL else []

    def _of(self, value: Value) -> Polynomial:
        op, parts = value.op, self.parts(value)
        if (number := value.constant) is not None:
            return Polynomial.of(times=number)
        if len(parts) < 2:
            return self.of(*parts) if parts else Polynomial.of(value)
        a, b = map(self.of, parts)
        if op == Op.XOR:
            return Polynomial.of(times=-1) - a
        b = Polynomial.of(times=1 << (b.constant or 0)) if op == Op.SHL else b
        found = a * b if op in (Op.MUL, Op.SHL) else a - b if op == Op.SUB else a + b
        is_short = len(found) <= _MAX_TERMS and all(len(monomial) <= _MAX_DEGREE for monomial in found)
        return found if is_short else Polynomial.of(value)


def wrap_message(bits: int) -> str:
    cure = "use `usize` for it" if bits < 63 else "check the sizes"
    return f"computes an index that would wrap at 2^{bits} in this launch: {cure}, or use fewer threads"


class Symbols:
    """The polynomials and the launch expressions of one function's values, computed on demand."""

    def __init__(
        self, module: Module, flow: ControlFlow, slots: Mapping[Value, int], block: tuple[int, ...] | None
    ) -> None:
        """Takes in `slots` the offset in the argument buffer of each of the kernel function's parameters."""
        self.module, self.flow, self.slots, self.block = module, flow, slots, block
        self._terms: dict[Value, Term] = {}
        self._uniform: dict[Value, Expression | None] = {}
        self._operations: dict[Value, int] = {}

    def uniform(self, value: Value) -> Expression | None:
        """Gives a launch expression for a value, if the host can compute it from the arguments alone."""
        if value not in self._uniform:
            self._uniform[value] = None  # Unreachable code can be cyclic.
            self._uniform[value] = self._compute_uniform(value) if value.type.bits else None
        return self._uniform[value]

    def _compute_uniform(self, value: Value) -> Expression | None:
        op, bits = value.op, value.type.bits
        if value.kind == Kind.INTEGER:
            return value.constant
        if value in self.slots:
            return expr.read(self.slots[value], -(-bits // 8))
        if op == Op.LOAD:
            base, offset = split_address(self.module, value.operand(0))
            by_value = base in self.slots and value.function.has_attribute("byval", list(self.slots).index(base) + 1)
            return expr.wrap(bits, expr.read(self.slots[base] + offset, -(-bits // 8))) if by_value else None
        name = value.callee_name.removeprefix("llvm.").rpartition(".")[0]
        if op == Op.CALL and name not in ("umin", "umax", "smin", "smax", "usub.sat", "uadd.sat"):
            return None
        if op not in (*_ARITHMETIC, Op.CALL, Op.ZEXT, Op.SEXT, Op.TRUNC, Op.FREEZE, Op.ASHR, Op.ICMP, Op.SELECT):
            return None
        operands = value.arguments if op == Op.CALL else value.operands
        parts = [part for operand in operands if (part := self.uniform(operand)) is not None]
        if len(parts) < len(operands):
            return None
        self._operations[value] = 1 + sum(self._operations.get(operand, 0) for operand in operands)
        if self._operations[value] > _MAX_OPERATIONS:
            return None
        signed = [expr.signed(operand.type.bits, part) for operand, part in zip(operands, parts, strict=True)]
        if op == Op.ICMP:
            sides = signed if value.predicate >= Compare.SGT else parts
            if "G" in value.predicate.name:
                sides = sides[::-1]
            return expr.apply(_COMPARISONS[value.predicate.name[-2:]], *sides)
        if op in _ARITHMETIC:
            return expr.wrap(bits, expr.apply(_ARITHMETIC[Op(op)], *parts))
        if name.endswith(".sat"):
            exact = expr.subtract(*parts) if name == "usub.sat" else expr.add(*parts)
            return expr.maximum(0, expr.minimum((1 << bits) - 1, exact))
        if op == Op.CALL:
            return expr.wrap(bits, expr.apply(name[1:], *(signed if name[0] == "s" else parts)))
        if op == Op.SELECT:
            return expr.select(*parts)
        if op == Op.ASHR:
            return expr.wrap(bits, expr.apply(">>", signed[0], parts[1]))
        return expr.wrap(bits, signed[0] if op == Op.SEXT else parts[0])

    def expression(self, polynomial: Polynomial) -> Expression | None:
        """Gives a polynomial's value in the launch's last thread, if it is made of parameters and global indices."""
        total: Expression = 0
        for monomial, coefficient in polynomial.items():
            product: Expression = coefficient
            for atom in monomial:
                if atom in GLOBAL:
                    product = expr.multiply(product, expr.subtract(expr.threads(GLOBAL.index(atom)), 1))
                elif atom > 0 and (factor := self.uniform(Value(atom))) is not None:
                    product = expr.multiply(product, factor)
                else:
                    return None
            total = expr.add(total, product)
        return total

    def known_expression(self, polynomial: Polynomial) -> Expression:
        """Gives `expression` for a polynomial that is known to have one, such as a part of another that does."""
        found = self.expression(polynomial)
        assert found is not None
        return found

    def conditions(self, fits: tuple[Fit, ...] | list[Fit]) -> list[Condition]:
        """Turns assumptions that nothing wraps into conditions on the launch."""
        return [
            Condition(expr.less(self.known_expression(fit.polynomial), 1 << fit.bits), wrap_message(fit.bits))
            for fit in fits
        ]

    def term(self, value: Value) -> Term:
        """Gives a value as a polynomial. One that cannot be followed is an atom of its own."""
        if value not in self._terms:
            self._terms[value] = Term(Polynomial.of(value), exact=True)
            term = self._compute_term(value)
            if term and len(term.polynomial) <= _MAX_TERMS and all(len(m) <= _MAX_DEGREE for m in term.polynomial):
                fits = tuple(fit for number, fit in enumerate(term.fits) if fit not in term.fits[:number])
                self._terms[value] = term._replace(fits=fits)
        return self._terms[value]

    def _compute_term(self, value: Value) -> Term | None:
        op, bits = value.op, value.type.bits
        if (number := value.constant) is not None:
            return Term(Polynomial.of(times=number), exact=True)
        if op == Op.CALL:
            return self._position(intrinsics.name_of(value))
        if op == Op.FREEZE or (op == Op.ZEXT and self.term(value.operand(0)).exact):
            return self.term(value.operand(0))
        if not op or not bits or self.uniform(value) is not None:
            return None
        operands = value.operands
        if op in (Op.ZEXT, Op.SEXT):
            return self.widened(operands[0], operands[0].type.bits - (op == Op.SEXT))
        if op == Op.TRUNC:
            inner = self.term(operands[0])
            return Term(inner.polynomial.wrapped(bits), inner.fits)
        if op in (Op.ADD, Op.SUB, Op.MUL) or (op == Op.OR and llvm.GetIsDisjoint(value)):
            a, b = map(self.term, operands)
            if op == Op.SUB:
                result = a.polynomial - b.polynomial
            elif op == Op.MUL:
                result = a.polynomial * b.polynomial
            else:
                result = a.polynomial + b.polynomial
            exact = a.exact and b.exact and (op == Op.OR or bool(llvm.GetNUW(value)))
            return Term(result if exact else result.wrapped(bits), a.fits + b.fits, exact)
        number = operands[1].constant if op in (Op.SHL, Op.AND, Op.ASHR) else None
        if op == Op.SHL and number is not None and number < bits:
            inner = self.term(operands[0])
            exact = inner.exact and bool(llvm.GetNUW(value))
            result = inner.polynomial * Polynomial.of(times=1 << number)
            return Term(result if exact else result.wrapped(bits), inner.fits, exact)
        if op == Op.AND and number and number & (number + 1) == 0:
            return self.widened(operands[0], number.bit_length())
        if op == Op.ASHR and number and operands[0].op == Op.SHL:  # This is how LLVM extends a sign in place.
            left = operands[0].operand(1).constant or 0
            if left >= number and (narrow := self.widened(operands[0].operand(0), bits - left - 1)):
                return narrow._replace(polynomial=narrow.polynomial * Polynomial.of(times=1 << left - number))
        return None

    def widened(self, value: Value, bits: int) -> Term | None:
        """Gives a value as an exact term, assuming that it is below `2 ** bits`. Fewer than 31 bits are
        meant to wrap.
        """
        polynomial, fits, _ = self.term(value)
        ceiling = self._without_blocks(polynomial)
        if bits < 31 or any(c < 0 for c in ceiling.values()) or self.expression(ceiling) is None:
            return None
        return Term(polynomial, (*fits, Fit(ceiling, bits)), exact=True)

    def _without_blocks(self, polynomial: Polynomial) -> Polynomial:
        """Puts the global index, which is no smaller, where the thread's place in a declared block is added."""
        for own, block, size in zip(GLOBAL, BLOCK, self.block or (), strict=False):
            if -size * polynomial.get((own,), 0) <= polynomial.get((block,), 0) < 0:
                polynomial = Polynomial((m, c) for m, c in polynomial.items() if m != (block,))
        return polynomial

    def _position(self, name: str) -> Term | None:
        """Gives the term of a position intrinsic, such as `thread_x`."""
        if name == "index_1d":
            return Term(Polynomial.of(GLOBAL[0]), exact=True)
        family, _, letter = name.rpartition("_")
        if family not in ("global", "thread", "block", "block_dim"):
            return None
        axis = intrinsics.AXES.index(letter)
        own, block = Polynomial.of(GLOBAL[axis]), Polynomial.of(BLOCK[axis])
        size = Polynomial.of(times=self.block[axis]) if self.block else Polynomial.of(BLOCK_DIM[axis])
        return Term(
            {"global": own, "thread": own - block * size, "block": block, "block_dim": size}[family], exact=True
        )

    def offsets(self, address: Value, base: Value, depth: int = 0) -> list[Term] | None:
        """Gives the byte offsets from `base` that an address may have, or None if it moves in a loop or is unknown."""
        op = address.op
        if address == base:
            return [Term(Polynomial())]
        if op in (Op.PHI, Op.SELECT, Op.FREEZE):
            if depth > 8 or (op == Op.PHI and self.flow.latches(address.block)):
                return None
            sources = address.operands[1:] if op == Op.SELECT else address.operands
            choices = [self.offsets(source, base, depth + 1) for source in sources]
            return None if None in choices else [term for choice in choices for term in choice or ()]
        if op != Op.GEP:
            return []
        if (inner := self.offsets(address.operand(0), base, depth)) is None:
            return None
        total, fits = Polynomial(), list[Fit]()
        for index, stride in gep_terms(self.module, address):
            if index is not None and index.type.bits != 64:
                return None
            term = self.term(index) if index is not None else Term(Polynomial.of())
            total += term.polynomial * Polynomial.of(times=stride)
            fits += term.fits
        return [Term((term.polynomial + total).wrapped(64), (*term.fits, *fits)) for term in inner]
