"""An application kernel's arguments and launches, and the random data that they are made of."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import rutile

Shape = tuple[tuple[int, ...], tuple[int, ...]]


class Segments(NamedTuple):
    """The argument of a `SegmentsMut`."""

    array: Any
    offsets: Any


class Application(NamedTuple):
    arguments: list[Any]
    """The last is the output, as it is before the launch. If that is a pair, the output is its first array."""
    items: int
    """The twin's last argument."""
    shapes: Sequence[Shape]
    """Grids and blocks. The twin is timed at its best."""
    tolerance: float = 1e-4
    lengths: tuple[int, ...] = ()
    """Any other lengths of slices that the twin needs. It takes them before `items`."""
    spent: tuple[int, ...] = ()
    """The arrays that must be restored for a second launch to do the same work, by their places in `flat`."""
    is_ordered: bool = True
    """False if the order of the output depends on which thread comes first."""

    def on(self, device: str, kernel: Any) -> list[Any]:
        """Copies the arrays to a device. Rows of numbers become structs where the kernel takes those."""
        values = list(self.arguments)
        for position, name in enumerate(inspect.signature(kernel).parameters):
            if isinstance(value := values[position], np.ndarray):
                dtype = kernel.dtype(name)
                values[position] = rutile.to_device(value.view(dtype)[:, 0] if dtype.names else value, device)
            elif isinstance(value, tuple):
                pair = tuple(rutile.to_device(array, device) for array in value)
                values[position] = Segments(*pair) if isinstance(value, Segments) else pair
        return values

    def launch(self, kernel: Any, values: list[Any]) -> Callable[[], None]:
        """Returns the launch of our kernel, which is inferred unless its contract allows only one shape."""
        values = [rutile.segments(*value) if isinstance(value, Segments) else value for value in values]
        return functools.partial(kernel[self.shapes[0]] if len(self.shapes) == 1 else kernel, *values)

    def result(self, values: list[Any]) -> Any:
        """Reads the output as plain numbers, which are sorted if their order is free."""
        result = flat(values[-1:])[0].numpy().view(flat(self.arguments[-1:])[0].dtype)
        return result if self.is_ordered else np.sort(result)


def flat(values: list[Any]) -> list[Any]:
    """Replaces each pair by its two arrays, as a twin takes them."""
    return [each for value in values for each in (value if isinstance(value, tuple) else [value])]


def along(count: int, *arguments: Any, blocks: tuple[int, ...] = (128, 256), **more: Any) -> Application:
    return Application([*arguments], count, [((-(-count // b), 1), (b, 1)) for b in blocks], **more)


def over(
    side: int, *arguments: Any, blocks: tuple[tuple[int, int], ...] = ((32, 8), (16, 16), (128, 1)), **more: Any
) -> Application:
    shapes = [((-(-side // x), -(-side // y)), (x, y)) for x, y in blocks]
    return Application([*arguments], side * side, shapes)._replace(**more)


def uniform(*shape: int, low: float = 0, high: float = 1, dtype: Any = np.float32) -> Any:
    return low + (high - low) * np.random.default_rng(shape).random(shape, dtype)


def integers(end: int, *shape: int, dtype: Any = np.uint32) -> Any:
    return np.random.default_rng([end, *shape]).integers(0, end, shape, dtype)


def offsets(rows: int, mean: int) -> Any:
    """Gives the offsets of rows whose lengths are within a half of the mean."""
    return np.concatenate([[0], np.cumsum(mean // 2 + integers(mean + 1, rows))]).astype(np.uint32)


def graph(vertices: int, degree: int, reach: int = 2048) -> tuple[Any, Any, Any]:
    """Gives the offsets, sources and targets of a graph's edges. Targets are sorted, and near to their sources."""
    starts = offsets(vertices, degree)
    sources = np.repeat(np.arange(vertices, dtype=np.int64), np.diff(starts))
    targets = (sources + integers(reach, len(sources))) % vertices
    return starts, sources.astype(np.uint32), np.sort(sources << 32 | targets).astype(np.uint32)
