"""What the checks share: their list, the device that they run on, and the comparison of results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

import rutile

Check = Callable[["Bench"], None]
Function = TypeVar("Function", bound=Callable[..., None])

CHECKS: dict[str, Check] = {}
"""Every check by its name, which starts with that of its group."""

DTYPES: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "tf32": np.float32,
    "f64": np.float64,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
}


class Wrong(Exception):
    """A result differs from the expected one."""


def check(name: str, cases: Iterable[tuple[Any, ...]] = ((),)) -> Callable[[Function], Function]:
    """Lists a function as a check, once for each case. A case gives its further arguments, and fills in its name."""

    def add(function: Function) -> Function:
        for case in cases:
            CHECKS[name.format(*case)] = functools.partial(_call, function, case)
        return function

    return add


def _call(function: Callable[..., None], case: tuple[Any, ...], bench: Bench) -> None:
    function(bench, *case)


class Bench:
    """Gives a check its kernels and its arrays on one device. Its random numbers are the same in every run."""

    def __init__(self, device: str) -> None:
        self.device, self.rng = device, np.random.default_rng(0)

    def kernels(self, name: str) -> Any:
        return rutile.load(Path(__file__).with_name(f"{name}.rs"), device=self.device)

    def put(self, values: Any) -> Any:
        return rutile.to_device(np.ascontiguousarray(values), self.device)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = np.float32) -> Any:
        return rutile.zeros(shape, dtype, self.device)

    def normal(self, kind: str, *shape: int) -> tuple[Any, Any]:
        """Gives random numbers of some type on the device, and the same numbers in double precision on the host."""
        values = self.rng.standard_normal(shape).astype(DTYPES[kind])
        return self.put(values), values.astype(np.float64)


def equal(what: str, found: Any, expected: Any) -> None:
    """Requires every element to be the expected one. A NaN equals a NaN."""
    _require(what, found, expected, lambda a, b: (a == b) | ((a != a) & (b != b)))


def close(what: str, found: Any, expected: Any, tolerance: float) -> None:
    """Requires every element to be within a share of its expected size, or of the typical one if that is more."""
    typical = np.sqrt(np.mean(np.square(expected, dtype=np.float64)))
    _require(what, found, expected, lambda a, b: abs(a.astype("f8") - b) <= tolerance * np.maximum(abs(b), typical))


def within_ulps(what: str, found: Any, expected: Any, ulps: int) -> None:
    """Requires every element to be within some units of its last place."""
    _require(what, found, expected, lambda a, b: abs(a - b) <= ulps * np.spacing(abs(b).astype(a.dtype)))


def _require(what: str, found: Any, expected: Any, agree: Callable[[Any, Any], Any]) -> None:
    found, expected = found.numpy() if hasattr(found, "numpy") else np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        raise Wrong(f"{what} has the shape {found.shape}, not {expected.shape}")
    if len(wrong := np.argwhere(np.atleast_1d(~agree(found, expected)))):
        first = tuple(wrong[0][: found.ndim].tolist())
        raise Wrong(
            f"{len(wrong)} of the {found.size} elements of {what} are wrong; "
            f"{list(first)} is {found[first]}, not {expected[first]}"
        )


def panics(launch: Callable[[], object], message: str, source: str, code: str) -> None:
    """Requires a launch to panic with a message, at the line of a source that has some code."""
    lines = Path(__file__).with_name(source).read_text().splitlines()
    place = f"{source}:{next(number for number, line in enumerate(lines, 1) if code in line)}"
    try:
        launch()
        rutile.synchronize()
    except rutile.KernelPanic as panic:
        if message not in str(panic) or place not in str(panic):
            raise Wrong(f"the panic should say `{message}` and {place}, but says: {panic}") from None
    else:
        raise Wrong("the kernel did not panic")
