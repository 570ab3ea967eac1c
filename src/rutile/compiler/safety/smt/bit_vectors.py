"""Describes a query's terms a second time as bit vectors, in which shifts, masks and reversals are exact.

Linear arithmetic cannot see that `i ^ (i >> 1)` gives each thread its own element, and bit vectors are too slow for
`row * n + col`. So the solver gets both, and they share their tests and their equalities. Each vector is wide enough
for its term's interval, so all that is said here is true of whole numbers. A term with no rule is any vector in range.
"""

from __future__ import annotations

from collections.abc import Iterable

from rutile.compiler.analysis.symbols import Monomial, Polynomial
from rutile.compiler.safety.algebra.terms import Node, NodeKind, atom_of
from rutile.compiler.safety.smt.formulas import all_of, implies, splits
from rutile.compiler.safety.smt.queries import THREADS, TwoThreadQuery

_TIED_BITS = 11
"""A counterexample has small numbers, and converting wide ones is very slow."""
_MAX_MULTIPLIED = 12
"""The most bits in the factors of a product that is modelled."""


def _width(low: int, high: int) -> int:
    """Gives the bits that a signed vector needs for an interval."""
    return max(high.bit_length(), (~low).bit_length() if low < 0 else 0) + 1


def _literal(value: int, width: int) -> str:
    return f"(_ bv{value % (1 << width)} {width})"


def _slice(vector: str, start: int, count: int) -> str:
    return f"((_ extract {start + count - 1} {start}) {vector})"


def _resized(vector: str, old: int, new: int, signed: bool = True) -> str:
    if new <= old:
        return _slice(vector, 0, new)
    return f"((_ {'sign' if signed else 'zero'}_extend {new - old}) {vector})"


class BitVectors:
    """The vectors of one query. Its polynomials are in the query's unknowns."""

    def __init__(self, query: TwoThreadQuery) -> None:
        self.query, self.terms, self.formula = query, query.terms, query.formula
        self._declared: dict[Monomial, tuple[str, int]] = {}
        self._defined: dict[int, None] = {}
        """The atoms that have a vector in some thread."""
        self.ties: list[str] = []
        """States that each vector with no rule has the value of its integer, if that is small."""
        launch = query.launch
        self._indices = {
            product: query.lift(launch.thread[axis], thread)
            for axis in range(3)
            for thread in THREADS
            if launch.block_dim[axis].constant is None
            for product, times in query.lift(launch.block[axis] * launch.block_dim[axis], thread).items()
            if times == 1
        }
        """For `block * block_dim`, what makes it a global index. That gets the vector, which saves an adder."""

    def describe(self, tests: Iterable[int], differences: Iterable[Polynomial]) -> None:
        """Ties these tests, and whether these differences are zero, to their vectors."""
        require, query = self.formula.require, self.query
        for unknown in tests:
            node = self.terms.nodes[unknown // 2]
            vector, width = self._whole(query.lift(node.parts[0], unknown % 2))
            require(f"(= v{unknown} ({'=' if node.kind == NodeKind.ZERO else 'bvsle'} {vector} {_literal(0, width)}))")
        for difference in differences:
            self._equate(difference)
        for atom in list(self._defined):
            node = self.terms.nodes[atom]
            is_opaque = node.kind in (NodeKind.FUNCTION, NodeKind.LOAD)
            for value in (Polynomial.of(atom), *(() if is_opaque else node.parts)):
                self._equate(query.lift(value, 0) - query.lift(value, 1))

    def _equate(self, difference: Polynomial) -> None:
        """States that a difference is zero just when the vectors of its two sides are equal."""
        if difference.constant is None:
            left = Polynomial((m, c) for m, c in difference.items() if c > 0)
            sides = left, left - difference
            width = max(map(self._width_of, sides))
            vectors = " ".join(self._modulo(side, width) for side in sides)
            self.formula.require(f"(= (= {self.formula.text(difference)} 0) (= {vectors}))")

    def _range(self, polynomial: Polynomial) -> tuple[int, int]:
        ends = [self.terms.range(Polynomial.of(*(u // 2 for u in m), times=c)) for m, c in polynomial.items()]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def _width_of(self, polynomial: Polynomial) -> int:
        return _width(*self._range(polynomial))

    def _whole(self, polynomial: Polynomial) -> tuple[str, int]:
        """Gives a polynomial's exact value as a signed vector, with its width."""
        width = self._width_of(polynomial)
        return self._modulo(polynomial, width), width

    def _modulo(self, polynomial: Polynomial, width: int) -> str:
        """Gives the lowest bits of a polynomial."""
        for product in polynomial.keys() & self._indices.keys():
            polynomial -= self._indices[product] * Polynomial.of(times=polynomial[product])
        total = _literal(polynomial.get((), 0), width)
        for monomial, coefficient in sorted(polynomial.items()):
            if monomial:
                term = self._monomial(monomial, width)
                if abs(coefficient) != 1:
                    term = f"(bvmul {_literal(abs(coefficient), width)} {term})"
                total = f"({'bvadd' if coefficient > 0 else 'bvsub'} {total} {term})"
        return total

    def _monomial(self, monomial: Monomial, width: int) -> str:
        """Gives the lowest bits of a monomial, or of the global index that it is the product in."""
        if len(monomial) > 1 and monomial not in self._indices:
            for factor, rest in splits(monomial):
                if self.terms.nodes[factor // 2].kind == NodeKind.POWER and rest not in self._indices:
                    wide = max(width, 16)
                    return _slice(f"(bvshl {self._monomial(rest, wide)} {self._exponent(factor, wide)})", 0, width)
            if all(self._width_of(Polynomial.of(factor)) <= _MAX_MULTIPLIED for factor in monomial):
                return f"(bvmul {' '.join(self._monomial((factor,), width) for factor in monomial)})"
        if monomial not in self._declared:
            self._declare(monomial)
        return _resized(*self._declared[monomial], width)

    def _declare(self, monomial: Monomial) -> None:
        value = Polynomial.of(*monomial) + self._indices.get(monomial, Polynomial())
        low, high = self._range(value)
        name, width, meaning = "b" + "_".join(map(str, monomial)), _width(low, high), None
        if len(monomial) == 1:
            self._defined[monomial[0] // 2] = None
            meaning = self._meaning(monomial[0], width)
        if meaning:
            self.formula.lines.append(f"(define-fun {name} () (_ BitVec {width}) {meaning})")
        else:
            self.formula.lines.append(f"(declare-const {name} (_ BitVec {width}))")
            ends = f"(bvsle {_literal(low, width)} {name})", f"(bvsle {name} {_literal(high, width)})"
            self.formula.require(all_of(*ends))
            bits, number = min(width - 1, _TIED_BITS), self.formula.text(value)
            if bits:
                vector = _resized(f"((_ int2bv {bits}) {number})", bits, width, signed=False)
                self.ties.append(implies(f"(< (- 1) {number} {1 << bits})", f"(= {name} {vector})"))
        self._declared[monomial] = name, width

    def _exponent(self, power: int, width: int) -> str:
        """Gives the exponent of a power of two. One that is too large has no value, so the largest will do."""
        node = self.terms.nodes[power // 2]
        exponent, most = self.query.lift(node.parts[0], power % 2), node.high.bit_length() - 1
        if self._range(exponent)[1] <= most:
            return self._modulo(exponent, width)
        vector, whole = self._whole(exponent)
        return (
            f"(ite (bvsle {vector} {_literal(most, whole)}) {_resized(vector, whole, width)} {_literal(most, width)})"
        )

    def _meaning(self, unknown: int, width: int) -> str | None:
        """Writes an atom in terms of its parts, if there is a rule for its kind."""
        node, thread = self.terms.nodes[unknown // 2], unknown % 2
        if node.kind in (NodeKind.FUNCTION, NodeKind.LOAD, NodeKind.TABLE):
            return None
        parts = [self.query.lift(part, thread) for part in node.parts]
        match node.kind:
            case NodeKind.NAMED:
                return self._modulo(parts[0], width)
            case NodeKind.CHOICE:
                first, second = (self._modulo(part, width) for part in parts)
                return f"(ite {self.query.test(node.tests[0], thread)} {first} {second})"
            case NodeKind.WRAPPED:
                bits = (node.high - node.low).bit_length()
                return _resized(self._modulo(parts[0], bits), bits, width, signed=node.low < 0)
            case NodeKind.XOR | NodeKind.AND | NodeKind.OR:
                left, right = (self._modulo(part, width) for part in parts)
                return f"(bv{node.kind.name.lower()} {left} {right})"
            case NodeKind.POWER:
                return f"(bvshl {_literal(1, width)} {self._exponent(unknown, width)})"
            case NodeKind.QUOTIENT | NodeKind.REMAINDER:
                return self._shifted(node, parts[0], parts[1], width)
            case NodeKind.BITS:
                name, bits = node.detail
                return _resized(_on_bits(name, bits, *(self._modulo(p, bits) for p in parts)), bits, width, False)
        return None

    def _shifted(self, node: Node, value: Polynomial, divisor: Polynomial, width: int) -> str | None:
        """Writes the quotient or the remainder of a division, if it is by a power of two."""
        wide = max(self._width_of(value), self._width_of(divisor), width)
        if (divisor.constant or 0) > 0 and divisor[()].bit_count() == 1:
            shift = _literal(divisor[()].bit_length() - 1, wide)
        elif self.terms.nodes[atom_of(node.parts[1])].kind == NodeKind.POWER:
            shift = self._exponent(atom_of(divisor), wide)
        else:
            return None
        if node.kind == NodeKind.QUOTIENT:
            return _slice(f"(bvashr {self._modulo(value, wide)} {shift})", 0, width)
        return _slice(f"(bvand {self._modulo(value, wide)} (bvnot (bvshl {_literal(-1, wide)} {shift})))", 0, width)


def _on_bits(name: str, bits: int, value: str, lower: str = "", shift: str = "") -> str:
    """Writes one of LLVM's intrinsics that count or move bits."""
    if name in ("fshl", "fshr"):
        count = _resized(f"(bvurem {shift} {_literal(bits, bits)})", bits, 2 * bits, signed=False)
        moved = f"({'bvshl' if name == 'fshl' else 'bvlshr'} (concat {value} {lower}) {count})"
        return _slice(moved, bits if name == "fshl" else 0, bits)
    step = 8 if name == "bswap" else 1
    pieces = [_slice("x", start, step) for start in range(0, bits, step)]
    if name in ("bitreverse", "bswap"):
        result = f"(concat {' '.join(pieces)})"
    elif name == "ctpop":  # The test for a power of two is said outright, since sums of bits are slow to reason about.
        small, zero = bits.bit_length(), _literal(0, bits)
        total = _resized(f"(bvadd {' '.join(_resized(bit, 1, small, False) for bit in pieces)})", small, bits, False)
        several = f"(ite (bvule {total} {_literal(1, bits)}) {_literal(2, bits)} {total})"
        is_single = f"(= (bvand x (bvsub x {_literal(1, bits)})) {zero})"
        result = f"(ite (= x {zero}) {zero} (ite {is_single} {_literal(1, bits)} {several}))"
    else:
        result = _literal(bits, bits)
        for zeros, bit in reversed(list(enumerate(pieces if name == "cttz" else pieces[::-1]))):
            result = f"(ite (= {bit} #b1) {_literal(zeros, bits)} {result})"
    return f"(let ((x {value})) {result})"
