"""The one algebra of layouts: maps between numbers that are linear in their bits, with XOR as the sum.

A map is given by the image of each bit. Over the positions of a 4 x 4 tile, `Linear([4, 8, 1, 2])` transposes, and
`Linear([1, 2, 5, 10])` swizzles: it XORs the row into the column. From thread numbers to positions, `Linear([1, 4, 0])`
gives 8 threads the corner positions 0, 1, 4 and 5, twice over; the bits that no thread takes, 2 and 8, number each
thread's four registers. So registers, views and shared memory all compose.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable


class Linear(tuple[int, ...]):
    __slots__ = ()

    @classmethod
    def identity(cls, size: int) -> Linear:
        return cls(bits_of(size - 1))

    @classmethod
    def ordering(cls, bits: Iterable[int]) -> Linear:
        """Sends the given bits to bit 0, bit 1, and so on."""
        return cls(bits).inverse()

    def __call__(self, number: int) -> int:
        result = 0
        for image in self:
            if not number:
                break
            result ^= image if number & 1 else 0
            number >>= 1
        return result

    def then(self, other: Linear) -> Linear:
        return Linear(map(other, self))

    @property
    def span(self) -> int:
        """Every bit that a result can have."""
        return functools.reduce(operator.or_, self, 0)

    def is_permutation(self, size: int) -> bool:
        """Whether it only reorders the bits of numbers below `size`."""
        return sorted(self) == bits_of(size - 1)

    def inverse(self) -> Linear:
        """Of a permutation."""
        return Linear(1 << self.index(bit) for bit in sorted(self))


def bits_of(mask: int) -> list[int]:
    """Lowest first."""
    return [1 << k for k in range(mask.bit_length()) if mask >> k & 1]


@functools.cache
def subsets(mask: int) -> list[int]:
    """Every number made of the mask's bits, in order."""
    found = [0]
    for bit in bits_of(mask):
        found += [number | bit for number in found]
    return found


def log2(number: int) -> int:
    return number.bit_length() - 1
