"""The launches that make up one `ops.matmul`. `choice.py` chooses among them."""

from __future__ import annotations

from typing import Any, NamedTuple

from rutile.ops.arrays import empty
from rutile.ops.fitting import launch_fitted
from rutile.ops.operation import instance

SECTOR_BYTES, LINE_BYTES = 32, 128
"""The sizes of a sector of memory, and of a line of the L2 cache."""
_SUMMED_ELEMENTS = 2048


class Plan(NamedTuple):
    """Says how to multiply, and does so when it is called like the kernel `matmul`."""

    kind: str
    tiling: tuple[tuple[str, int], ...]
    """The kernel's tile sizes and its schedule, by name.

    With `PARTS`, a cluster of blocks splits K. With `EXTRA`, a tile is that much wider than `BN`. If `BN` is 1, `b` is
    a vector, and the tensor cores are not used.
    """
    share: int = 0
    """If not 0, each block takes only this many steps along K, and a second kernel adds up their results."""
    pads: tuple[bool, bool] = (False, False)
    """Whether each factor is first copied to aligned rows, which TMA can fetch."""
    transposes: bool = False
    """Whether it computes the transposed product. The other fields are then about that one."""

    def __call__(self, c: Any, a: Any, b: Any) -> None:
        if self.transposes:
            c, a, b = c.swapaxes(1, 2), b.swapaxes(1, 2), a.swapaxes(1, 2)
        a, b = self._padded(a) if self.pads[0] else a, self._padded(b) if self.pads[1] else b
        tiling = dict(self.tiling)
        if tiling["BN"] == 1:
            height, _ = tiling.pop("BM"), tiling.pop("BN")
            instance("matvec", E=self.kind, R=height, **tiling)(c, a, b.swapaxes(1, 2))
        elif self.share:
            self._through_workspace(c, a, b, tiling)
        else:
            name = "wide_matmul" if "EXTRA" in tiling else "matmul"
            launch_fitted(name, c, lambda chosen: instance(name, **chosen)(c, a, b), {"E": self.kind, **tiling})

    def _through_workspace(self, c: Any, a: Any, b: Any, tiling: dict[str, int]) -> None:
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
