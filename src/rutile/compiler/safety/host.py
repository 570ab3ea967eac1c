"""Bounds on a proof's terms that the launcher can compute, which is how wrapping is ruled out."""

from __future__ import annotations

import functools
from typing import Any

from rutile.bundle.rules import Expression, Shape, evaluate
from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.safety.terms import Is, Node, Terms, Test, Varies, number

_MAX_SIZE = 300
_USUAL_SHAPE = Shape((64, 8, 2), (256, 2, 1), 0)
_USUAL_ARGUMENT = 128
_OPERATORS = {Is.QUOTIENT: "/", Is.REMAINDER: "%", Is.XOR: "^", Is.AND: "&"}


def combine(operator: str, *operands: Expression) -> Expression:
    """With constants folded."""
    if operator in ("+", "*") and len(operands) > 2:
        return functools.reduce(functools.partial(combine, operator), operands)
    if all(isinstance(operand, int) for operand in operands):
        return int(evaluate([operator, *operands], b""))
    neutral = {"+": 0, "*": 1, "&": 1}.get(operator)
    rest = [operand for operand in operands if operand != neutral]
    return rest[0] if len(rest) == 1 else [operator, *operands]


def is_usually_true(test: Expression) -> bool:
    """Whether it holds for an everyday launch. One that does not asks that a hash, say, should never wrap."""

    def filled(part: Any) -> Any:
        if isinstance(part, list):
            return _USUAL_ARGUMENT if part[0] == "read" else list(map(filled, part))
        return part

    return bool(evaluate(filled(test), b"", _USUAL_SHAPE))


def _size(expression: Expression) -> int:
    return 1 + sum(map(_size, expression[1:])) if isinstance(expression, list) else 1


class Host:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.rounds: dict[int, Expression] = {}
        """The most that each loop's counter can be."""
        self._values: dict[int, Expression | None] = {}
        self._magnitudes: dict[int, Expression] = {}

    def value(self, polynomial: Polynomial) -> Expression | None:
        """If all threads agree on it, and the arguments settle it."""
        total: Expression = 0
        for monomial, coefficient in polynomial.items():
            factors = [known for atom in monomial if (known := self._value(atom)) is not None]
            if len(factors) < len(monomial):
                return None
            total = combine("+", total, combine("*", 1, coefficient, *factors))
        return total

    def most(self, polynomial: Polynomial) -> Expression:
        """What it cannot pass in any thread."""
        total: Expression = 0
        for monomial, coefficient in polynomial.items():
            term = Polynomial({monomial: coefficient})
            if (bound := self.value(term)) is None:
                bound = min(self.terms.range(term)[1], 0)
                if self.terms.range(term)[1] > 0:
                    bound = combine("*", 1, abs(coefficient), *map(self._magnitude, monomial))
            total = combine("+", total, bound)
        return total

    def least(self, polynomial: Polynomial) -> Expression:
        value = self.value(polynomial)
        return combine("-", 0, self.most(number(0) - polynomial)) if value is None else value

    def _value(self, atom: int) -> Expression | None:
        if atom not in self._values:
            node = self.terms.nodes[atom]
            found = self._compute(node) if node.varies == Varies.LAUNCH else None
            self._values[atom] = found if found is not None and _size(found) <= _MAX_SIZE else None
        return self._values[atom]

    def _test(self, test: Test) -> Expression | None:
        found = self._value(abs(test))
        return found if test > 0 or found is None else combine("==", found, 0)

    def _compute(self, node: Node) -> Expression | None:
        found = [*map(self._test, node.tests), *map(self.value, node.parts)]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            return None
        match node.kind:
            case Is.INPUT:
                return node.detail.value  # type: ignore[no-any-return]
            case Is.NAMED:
                return parts[0]
            case Is.CHOICE:
                return [node.detail, *parts[1:]] if node.detail else ["if", *parts]
            case Is.WRAPPED:
                return ["signed" if node.low else "wrap", (node.high - node.low).bit_length(), parts[0]]
            case Is.POWER:
                return ["min", node.high, ["<<", 1, parts[0]]]
            case Is.AT_MOST_ZERO | Is.ZERO:
                return ["==" if node.kind == Is.ZERO else "<=", parts[0], 0]
            case Is.ALL:
                return ["min", 1, 1, *parts]
            case Is.QUOTIENT | Is.REMAINDER if self.terms.range(node.parts[1])[0] < 0:
                return None
        return [_OPERATORS[node.kind], *parts] if node.kind in _OPERATORS else None

    def _magnitude(self, atom: int) -> Expression:
        if atom not in self._magnitudes:
            node = self.terms.nodes[atom]
            found = self._bound(atom, node)
            is_usable = found is not None and _size(found) <= _MAX_SIZE
            self._magnitudes[atom] = found if found is not None and is_usable else max(node.high, -node.low)
        return self._magnitudes[atom]

    def _spread(self, polynomial: Polynomial) -> Expression:
        most = self.most(polynomial)
        if self.terms.range(polynomial)[0] >= 0:
            return most
        return combine("max", most, self.most(number(0) - polynomial))

    def _bound(self, atom: int, node: Node) -> Expression | None:
        if self._value(atom) is not None:
            return self._spread(Polynomial.of(atom))
        limit, parts = max(node.high, -node.low), node.parts
        is_positive = all(self.terms.range(part)[0] >= 0 for part in parts)
        match node.kind:
            case Is.INPUT:
                return node.detail.most  # type: ignore[no-any-return]
            case Is.COUNTER:
                return self.rounds.get(atom)
            case Is.NAMED:
                return self._spread(parts[0])
            case Is.CHOICE:
                return combine("min" if node.detail == "min" and is_positive else "max", *map(self._spread, parts))
            case Is.WRAPPED if is_positive or node.low:
                return combine("min", limit, self._spread(parts[0]))
            case Is.QUOTIENT if is_positive:
                return combine("/", self.most(parts[0]), combine("max", 1, self.least(parts[1])))
            case Is.REMAINDER | Is.AND if is_positive:
                return combine("min", *map(self.most, parts))
            case Is.XOR:
                return combine("+", *map(self.most, parts))
        return None
