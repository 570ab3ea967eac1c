"""Bounds on a proof's terms that the launcher can compute, which is how wrapping is ruled out."""

from __future__ import annotations

import functools
from typing import Any

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Expression, Shape, evaluate
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.algebra.terms import Node, NodeKind, Terms, Test, Varies, atom_of, number

_MAX_SIZE = 300
"""The most nodes in an expression for one atom."""
_USUAL_SHAPE = Shape((64, 8, 2), (256, 2, 1), 0)
_USUAL_ARGUMENT, _USUAL_SHIFT = 128, 7
_OPERATORS = {NodeKind.QUOTIENT: "/", NodeKind.REMAINDER: "%", NodeKind.XOR: "^", NodeKind.AND: "&"}


def is_usually_true(test: Expression) -> bool:
    """Tells whether a test holds for an everyday launch. One that fails asks that a hash, say, should never wrap."""

    def filled(part: Any, usual: int = _USUAL_ARGUMENT) -> Any:
        if isinstance(part, list):
            return (
                usual
                if part[0] == "read"
                else [filled(each, _USUAL_SHIFT if part[0] == "<<" else usual) for each in part]
            )
        return part

    return bool(evaluate(filled(test), b"", _USUAL_SHAPE))


def _size(expression: Expression) -> int:
    return 1 + sum(map(_size, expression[1:])) if isinstance(expression, list) else 1


class LaunchBounds:
    """Turns polynomials into launch expressions for their values, or for bounds on them."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.greatest: dict[int, Expression] = {}
        """The most that a loop's counter, or one of its variables, can be."""
        self._values: dict[int, Expression | None] = {}
        self._magnitudes: dict[int, Expression] = {}

    def under(self, limits: dict[int, Expression]) -> LaunchBounds:
        """Gives the bounds that hold in the threads where some atoms, none of them negative, are within limits."""
        other = LaunchBounds(self.terms)
        other.greatest, other._values, other._magnitudes = self.greatest, self._values, dict(limits)
        return other

    def value(self, polynomial: Polynomial) -> Expression | None:
        """Gives a polynomial's exact value, if all threads agree on it and the arguments determine it."""
        total: Expression = 0
        for monomial, coefficient in polynomial.items():
            factors = [known for atom in monomial if (known := self._value(atom)) is not None]
            if len(factors) < len(monomial):
                return None
            total = expr.add(total, expr.multiply(coefficient, *factors))
        return total

    def most(self, polynomial: Polynomial) -> Expression:
        """Gives an upper bound on a polynomial over all threads."""
        total: Expression = 0
        for monomial, coefficient in polynomial.items():
            term = Polynomial({monomial: coefficient})
            if (bound := self.value(term)) is None:
                bound = min(self.terms.range(term)[1], 0)
                if self.terms.range(term)[1] > 0:
                    bound = expr.multiply(abs(coefficient), *map(self._magnitude, monomial))
            total = expr.add(total, bound)
        return total

    def least(self, polynomial: Polynomial) -> Expression:
        """Gives a lower bound on a polynomial over all threads."""
        value = self.value(polynomial)
        return expr.subtract(0, self.most(number(0) - polynomial)) if value is None else value

    def _value(self, atom: int) -> Expression | None:
        if atom not in self._values:
            node = self.terms.nodes[atom]
            found = self._compute(node) if node.varies == Varies.LAUNCH else None
            self._values[atom] = found if found is not None and _size(found) <= _MAX_SIZE else None
        return self._values[atom]

    def _test(self, test: Test) -> Expression | None:
        found = self._value(abs(test))
        return found if test > 0 or found is None else expr.equal(found, 0)

    def _compute(self, node: Node) -> Expression | None:
        """Gives the exact value of a node that is the same in every thread, if the launcher can compute it."""
        found = [*map(self._test, node.tests), *map(self.value, node.parts)]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            return None
        match node.kind:
            case NodeKind.INPUT:
                return node.detail.value  # type: ignore[no-any-return]
            case NodeKind.NAMED:
                return parts[0]
            case NodeKind.CHOICE:
                return expr.apply(node.detail, *parts[1:]) if node.detail else expr.select(*parts)
            case NodeKind.WRAPPED:
                bits = (node.high - node.low).bit_length()
                return expr.signed(bits, parts[0]) if node.low else expr.wrap(bits, parts[0])
            case NodeKind.POWER:
                return expr.minimum(node.high, expr.apply("<<", 1, parts[0]))
            case NodeKind.AT_MOST_ZERO | NodeKind.ZERO:
                return expr.apply("==" if node.kind == NodeKind.ZERO else "<=", parts[0], 0)
            case NodeKind.ALL:
                return expr.minimum(1, *parts)
            case NodeKind.QUOTIENT | NodeKind.REMAINDER if self.terms.range(node.parts[1])[0] < 0:
                return None
        return expr.apply(_OPERATORS[node.kind], *parts) if node.kind in _OPERATORS else None

    def _magnitude(self, atom: int) -> Expression:
        """Gives an upper bound on an atom's absolute value. At worst that is the end of its interval."""
        if atom not in self._magnitudes:
            node = self.terms.nodes[atom]
            found = self._bound(atom, node)
            if found is None or _size(found) > _MAX_SIZE:
                found = max(node.high, -node.low)
            self._magnitudes[atom] = found
        return self._magnitudes[atom]

    def _spread(self, polynomial: Polynomial) -> Expression:
        """Gives an upper bound on a polynomial's absolute value."""
        if (atom := atom_of(polynomial) or atom_of(number(0) - polynomial)) and self._value(atom) is None:
            return self._magnitude(atom)
        most = self.most(polynomial)
        if self.terms.range(polynomial)[0] >= 0:
            return most
        both = expr.maximum(most, self.most(number(0) - polynomial))
        if _size(both) <= _MAX_SIZE // 4 or self.value(polynomial) is not None:
            return both
        # Taking both sides would double the size at each level, as the signed digits of a flat index have several.
        terms = (expr.multiply(abs(c), *map(self._magnitude, monomial)) for monomial, c in polynomial.items())
        return functools.reduce(expr.add, terms)

    def _bound(self, atom: int, node: Node) -> Expression | None:
        """Derives an upper bound on an atom's absolute value from its parts, if there is a rule for its kind."""
        if self._value(atom) is not None:
            return self._spread(Polynomial.of(atom))
        limit, parts = max(node.high, -node.low), node.parts
        is_positive = all(self.terms.range(part)[0] >= 0 for part in parts)
        match node.kind:
            case NodeKind.INPUT:
                return node.detail.most  # type: ignore[no-any-return]
            case NodeKind.COUNTER | NodeKind.CARRIED | NodeKind.TOTAL:
                return self.greatest.get(atom)
            case NodeKind.NAMED:
                return self._spread(parts[0])
            case NodeKind.CHOICE if not parts[0] + parts[1]:
                return self._spread(parts[0])
            case NodeKind.CHOICE:
                return expr.apply("min" if node.detail == "min" and is_positive else "max", *map(self._spread, parts))
            case NodeKind.WRAPPED if is_positive or node.low:
                return expr.minimum(limit, self._spread(parts[0]))
            case NodeKind.QUOTIENT if is_positive:
                return expr.divide(self.most(parts[0]), expr.maximum(1, self.least(parts[1])))
            case NodeKind.REMAINDER | NodeKind.AND if is_positive:
                return expr.minimum(*map(self.most, parts))
            case NodeKind.POWER:
                return expr.apply(
                    "<<", 1, expr.minimum(node.high.bit_length() - 1, expr.maximum(0, self.most(parts[0])))
                )
            case NodeKind.XOR | NodeKind.OR:
                return expr.add(*map(self.most, parts))
        return None
