"""Imaginary launches, in which a pass tries a condition before it asks real ones to meet it.

A launch that fails a condition runs the general variant, which is correct but slower.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rutile.bundle.model import Kernel
from rutile.bundle.rules import Expression, Shape, evaluate

_MOST_CHARACTERS = 40_000
"""The limit for a pass's conditions. It keeps the launcher's work, once for each size, to about a millisecond."""


class SampleLaunch:
    def __init__(self, kernel: Kernel, size: int, length: int, blocks: int, own: Mapping[int, int] = {}) -> None:
        """Gives each slice one `length`, and each other number one `size`, but for those in `own`, by their offsets."""
        arguments = bytearray(max(kernel.slots(), default=0) + 8)

        def put(at: int, count: int, number: int) -> None:
            arguments[at : at + count] = min(own.get(at, number), (1 << 8 * count) - 1).to_bytes(count, "little")

        for parameter in kernel.parameters:
            if parameter.kind == "value":
                step = max(parameter.layout.align, 1)
                for at in range(0, parameter.size, step):
                    put(parameter.offset + at, step, size)
            else:
                for number, slot in enumerate(parameter.slots()):
                    put(slot, 8, length if number == 1 and parameter.kind != "view" else size)
        for slot in kernel.limit_slots():
            put(slot, 8, size)
        x, y, z = kernel.launch.block or (16, 2, 2)
        self._arguments, self._shape = bytes(arguments), Shape((blocks, blocks, blocks), (x, y, z), 0)

    def meets(self, tests: Iterable[Expression]) -> bool:
        return all(evaluate(test, self._arguments, self._shape) for test in tests)


class Conditions:
    """What one pass asks of a launch."""

    def __init__(self) -> None:
        self._tests: dict[str, Expression] = {}

    def add(self, tests: Iterable[Expression]) -> bool:
        """Takes some more tests and gives true, unless the launcher would then have too much to do."""
        more = self._tests | {repr(test): test for test in tests if test != 1}
        if has_room := sum(map(len, more)) <= _MOST_CHARACTERS:
            self._tests = more
        return has_room

    def all(self) -> list[Expression]:
        return list(self._tests.values())
