"""What the choice of a plan knows of a matmul."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rutile.bundle.targets import ALIGNMENT
from rutile.bundle.variants import WORD_BYTES
from rutile.ops import tilings
from rutile.ops.arrays import element, is_contiguous
from rutile.ops.matmuls.plans import LINE_BYTES
from rutile.runtime.arguments import arrays


class Problem(NamedTuple):
    kind: str
    batch: int
    rows: int
    columns: int
    depth: int
    alignments: tuple[int, int, int]
    """What the rows of `a`, `b` and `c` are aligned to in bytes: a line of the L2 cache, 16, 4, or else 1."""
    multiprocessors: int
    """Those of a Hopper GPU, and 0 on any other device."""
    is_contiguous: bool = True
    """Whether `c` is, as the sum of a workspace needs."""
    are_k_major: tuple[bool, bool] = (True, False)
    """Whether K is the contiguous axis of each factor."""

    @classmethod
    def of(cls, a: Any, b: Any, c: Any) -> Problem:
        count, (batch, rows, columns) = tilings.hopper_multiprocessors(c), c.shape
        problem = cls(element(a), batch, rows, columns, a.shape[2], (1, 1, 1), count, is_contiguous(c))
        if not count:
            return problem
        alignments = alignment(a), alignment(b), alignment(c)
        return problem._replace(alignments=alignments, are_k_major=(_is_unit(a, 2), _is_unit(b, 1)))

    def tiles(self, height: int, width: int) -> int:
        return self.batch * math.ceil(self.rows / height) * math.ceil(self.columns / width)

    def transposed(self) -> Problem:
        (a, b, c), (first, second) = self.alignments, self.are_k_major
        turned = self._replace(rows=self.columns, columns=self.rows, is_contiguous=False)
        return turned._replace(alignments=(b, a, c), are_k_major=(second, first))


def _is_unit(array: Any, axis: int) -> bool:
    return bool(array.shape[axis] > 1 and arrays.read(array).strides[axis] == array.dtype.itemsize)


def alignment(array: Any) -> int:
    """Gives what an array's rows are aligned to, by the rule with which a launch chooses its variant."""
    found, size = arrays.read(array), array.dtype.itemsize
    axes = [(extent, stride) for extent, stride in zip(found.shape, found.strides, strict=True) if extent > 1]
    lengths, strides = [extent for extent, stride in axes if stride == size], [stride for _, stride in axes]
    if not lengths:
        return 1
    strides.remove(size)
    starts = math.gcd(found.address, *strides)
    common = math.gcd(starts, lengths[-1] * size)
    if common % ALIGNMENT == 0:
        return LINE_BYTES if starts % LINE_BYTES == 0 else ALIGNMENT
    return WORD_BYTES if common % WORD_BYTES == 0 else 1
