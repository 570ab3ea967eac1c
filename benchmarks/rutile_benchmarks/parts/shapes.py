"""`rutile.ops` on shapes that its rules were not fitted to: random matmuls."""

from __future__ import annotations

import random
from collections.abc import Iterator

from rutile import ops
from rutile_benchmarks.contest import only, race, random_bf16
from rutile_benchmarks.measure import Row, mean_of

REPORTED_SEED = 1
"""The seed of the shapes that the benchmark reports. Fit the rules for tile sizes on any other."""
_MOST_ELEMENTS, _CHECKED_ROWS = 1 << 29, 16


def random_shapes(seed: int, count: int) -> list[tuple[int, int, int]]:
    """Draws M, N and K log-uniformly from 1 to 65,536, and leaves out the shapes with a matrix over 1 GiB."""
    generator, shapes = random.Random(seed), list[tuple[int, int, int]]()
    while len(shapes) < count:
        m, n, k = (round(2 ** generator.uniform(0, 16)) for _ in range(3))
        if max(m * n, m * k, n * k) <= _MOST_ELEMENTS:
            shapes.append((m, n, k))
    return shapes


def matmul(m: int, n: int, k: int, is_transposed: bool) -> Iterator[Row]:
    # With a mean, a product of only a few elements cannot cancel to nearly zero, where its relative error is large.
    a, b = random_bf16(m, k) + 0.25, (random_bf16(n, k) + 0.25).T if is_transposed else random_bf16(k, n) + 0.25
    work = f"ops.matmul, {m} x {n} x {k}{', B transposed' if is_transposed else ''}"
    expected = a[-_CHECKED_ROWS:].double() @ b.double()
    return race(work, expected, only(ops.matmul, a, b)(), {"cuBLAS": only(a.matmul, b)})


def matmuls(seed: int = REPORTED_SEED, count: int = 200) -> Iterator[Row]:
    """Yields the five worst of the shapes in both layouts, and the mean of them all."""
    rows = [row for shape in random_shapes(seed, count) for layout in (False, True) for row in matmul(*shape, layout)]
    yield from sorted(rows, key=lambda row: row.theirs / row.ours)[:5]
    yield mean_of(f"ops.matmul on {count} random shapes", "cuBLAS", rows)._replace(charted=False)
