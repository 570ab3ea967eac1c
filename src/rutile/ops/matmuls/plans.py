"""The launches that make up one `ops.matmul`. `choice.py` chooses among them."""

from __future__ import annotations

from typing import Any, NamedTuple

from rutile.ops.arrays import empty
from rutile.ops.fitting import launch_fitted
from rutile.ops.operation import instance

SECTOR_BYTES, LINE_BYTES = 32, 128
"""The sizes of a sector of memory, and of a line of the L2 cache."""
_SUMMED_ELEMENTS = 2048


class VectorPlan(NamedTuple):
    """Computes a small product that has only one row or one column."""

    kind: str
    depth: int
    """The elements along K that a block takes at a time."""
    parts: int

    def __call__(self, c: Any, a: Any, b: Any) -> None:
        arrays = (c, a, b.swapaxes(1, 2)) if c.shape[2] == 1 else (c.swapaxes(1, 2), b.swapaxes(1, 2), a)
        rows, warps = max(128 // self.depth, 1), min(max(self.depth // 256, 1), 16)
        instance("matvec", E=self.kind, R=rows, BK=self.depth, PARTS=self.parts, warps=warps)(*arrays)


class Plan(NamedTuple):
    """Says how to multiply, and does so when it is called like the kernel `matmul`."""

    kind: str
    tiling: tuple[tuple[str, int], ...]
    """The kernel's tile sizes and its schedule, by name. With `PARTS`, a cluster of blocks splits K."""
    share: int = 0
    """If not 0, each block takes only this many steps along K, and a second kernel adds up their results."""
    pads: tuple[bool, bool] = (False, False)
    """Whether each factor is first copied to aligned rows, which TMA can fetch."""

    def __call__(self, c: Any, a: Any, b: Any) -> None:
        a, b = self._padded(a) if self.pads[0] else a, self._padded(b) if self.pads[1] else b
        tiling = dict(self.tiling)
        if not self.share:
            launch_fitted("matmul", c, lambda chosen: instance("matmul", **chosen)(c, a, b), {"E": self.kind, **tiling})
            return
        count, size = -(-a.shape[2] // (tiling["BK"] * self.share)), c.shape[0] * c.shape[1] * c.shape[2]
        parts = empty(c, (count, *c.shape), "float32")
        instance("matmul_parts", E=self.kind, **tiling)(parts, a, b, self.share)
        rows = next((rows for rows in (4, 16, 64) if count <= rows), 256)
        add_up = instance("column_sums", E=self.kind, R=rows, N=_SUMMED_ELEMENTS // rows, warps=4)
        add_up(c.reshape((size,)), parts.reshape((count, size)))

    def _padded(self, x: Any) -> Any:
        batch, rows, columns = x.shape
        size = x.dtype.itemsize
        multiple = (LINE_BYTES if columns * size > LINE_BYTES else SECTOR_BYTES) // size
        out = empty(x, (batch, rows, -(-columns // multiple) * multiple))
        instance("pad_rows", E=self.kind, R=32, N=64)(out, x)
        return out
