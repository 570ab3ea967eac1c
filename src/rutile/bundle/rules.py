"""Launch rules as data, so that every host decides alike.

An expression is an integer, or a list of an operator and its operands, in unbounded integers. For a kernel guarded by
`i < x.len()`, whose length is at byte 8 of the argument buffer, the extent along x is `["read", 8, 8]`. The
compiler builds them with `expressions.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Expression: TypeAlias = int | list[Any]
Triple: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Condition:
    test: Expression
    message: str
    """Completes "kernel `k` ..." when the test gives 0."""


WARP = 32
WHOLE_WARPS = Condition(
    ["==", ["%", ["block", 0], WARP], 0],
    f"is proven safe only for blocks of whole warps: a multiple of {WARP} threads along x",
)


@dataclass(frozen=True)
class Inference:
    """How many threads to launch when the caller does not say."""

    extents: tuple[Expression, ...]
    conditions: tuple[Condition, ...] = ()
    limited: bool = False
    """Whether the kernel takes the three extents as hidden parameters, to stop the surplus threads."""


ONE_BLOCK = "one block"
"""How the name of a launch class starts if its grid has one block."""


@dataclass(frozen=True)
class LaunchRules:
    block: tuple[int, ...] | None = None
    max_threads: int = 1024
    min_blocks: int = 0
    shared_bytes: int = 0
    """The dynamic shared memory of a launch that does not give any."""
    min_arch: int = 0
    conditions: tuple[Condition, ...] = ()
    inference: Inference | None = None
    why_not_inferred: str = ""
    flat: bool = False
    """Whether the aligned variant also assumes a 1-D launch."""
    tiled: bool = False
    """A Tile kernel. Its extents count blocks, which are launched along x; its code chooses the threads."""
    warnings: tuple[Condition, ...] = ()
    cluster: tuple[int, ...] | None = None
    """The blocks of a cluster, along each axis. A GPU's code says so itself."""
    cooperative: bool = False
    """Whether all blocks must run at once."""
    proven_for: str = ""
    """The class of launches that the conditions admit, in words. Empty if the kernel's safety was not proven."""
    trusts: tuple[str, ...] = ()
    """What the kernel uses that a proof does not cover."""
    is_unsafe: bool | None = None
    """Whether a Tile entry is an `unsafe fn`. None in a bundle that does not say."""
    own_shared_bytes: int = 0
    """The dynamic shared memory that holds its large `shared!` arrays. A launch that asks for none gets this."""


class Shape(NamedTuple):
    grid: Triple
    block: Triple
    shared_bytes: int
    is_paired: bool = False
    """In clusters of two."""
    is_cooperative: bool = False


def _checked(value: int) -> int:
    if not 0 <= value < 1 << 64:
        raise OverflowError
    return value


_OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << (b & 127),
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "min": min,
    "max": max,
    "if": lambda test, a, b: a if test else b,
    "wrap": lambda bits, a: a % (1 << bits),
    "signed": lambda bits, a: (a + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1),
    "checked": _checked,
}


def evaluate(expression: Expression, arguments: bytes, shape: Shape | None = None) -> int:
    """The value for one launch. Raises OverflowError where a `checked` value leaves 64 bits."""
    match expression:
        case int():
            return expression
        case ["read", offset, size]:
            return int.from_bytes(arguments[offset : offset + size], "little")
        case ["threads", int(axis)] if shape:
            return shape.grid[axis] * shape.block[axis]
        case ["grid", int(axis)] if shape:
            return shape.grid[axis]
        case ["block", int(axis)] if shape:
            return shape.block[axis]
        case ["shared"] if shape:
            return shape.shared_bytes
    return _OPERATORS[expression[0]](*(evaluate(operand, arguments, shape) for operand in expression[1:]))


def reads(expression: Expression) -> Iterator[int]:
    """The buffer offsets that an expression depends on."""
    if isinstance(expression, list):
        if expression[0] == "read":
            yield expression[1]
        for operand in expression[1:]:
            yield from reads(operand)


class Verdicts:
    """Evaluates some conditions once for each shape and each set of the values that they read."""

    _MOST = 256

    def __init__(self, conditions: tuple[Expression, ...]) -> None:
        self._conditions = conditions
        self._offsets = {offset for test in conditions for offset in reads(test)}
        self._known: dict[object, bool] = {}

    def on(self, arguments: bytes, shape: Shape) -> bool:
        key = (shape, *(arguments[at : at + 8] for at in self._offsets))
        if (verdict := self._known.get(key)) is None:
            if len(self._known) >= self._MOST:
                self._known.clear()
            verdict = self._known[key] = all(evaluate(test, arguments, shape) for test in self._conditions)
        return verdict
