"""What the SIMT and the Tile fast path share.

Each turns a launch's arguments into a key, and finds under it all that does not depend on the arrays' addresses. It
then tests the addresses for overlap, launches, and tells PyTorch which tensors were written.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from rutile.bundle.signature import Parameter
from rutile.runtime.arguments import torch_modes
from rutile.runtime.arguments.binding import must_not_overlap
from rutile.runtime.cuda import Gpu, driver
from rutile.runtime.device.grids import Request
from rutile.runtime.device.interface import QueuedDevice

FastPath = Callable[[Request | None, Sequence[Any]], bool]
"""Tries to launch, and says whether it did."""

Value = TypeVar("Value")


class Memo(dict[Hashable, Value]):
    """A cache that forgets everything when it is full, so that a lookup is only that of a dict."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value


def exclusive_pairs(parameters: Sequence[Parameter]) -> list[tuple[int, int]]:
    """Lists the pairs of array parameters that must not overlap, by their positions in `parameters`."""
    pairs = itertools.combinations(range(len(parameters)), 2)
    return [(first, second) for first, second in pairs if must_not_overlap(parameters[first], parameters[second])]


def overlap_range(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    """Gives `low` and `high`, such that two arrays may overlap if `low < second address - first address < high`.

    Each array is given by the bytes that it spans, counted from its own address.
    """
    return first[0] - second[1], first[1] - second[0]


def written_tensors(parameters: Sequence[Parameter], library: str) -> list[int]:
    """Lists the positions of the arguments that autograd tracks: they must not require grad, and get a new version."""
    if library != "torch":
        return []
    return [index for index, parameter in enumerate(parameters) if parameter.writes and parameter.kind != "value"]


class TorchCalls(NamedTuple):
    """The quickest ways to what a launch asks of PyTorch."""

    current_stream: Callable[[int], int]
    is_intercepting: Callable[[], Any]
    bump_versions: Callable[[Sequence[Any]], None]


@functools.cache
def torch_calls() -> TorchCalls:
    """Looks up PyTorch's functions. It must have been imported."""
    torch = sys.modules["torch"]

    def public_stream(device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    return TorchCalls(
        getattr(torch._C, "_cuda_getCurrentRawStream", public_stream),
        torch_modes.interception_test(),
        getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version),
    )


def in_context(gpu: QueuedDevice, fast_path: FastPath) -> FastPath:
    """Makes a CUDA GPU's context current around a fast path, unless another library has left it so."""
    if not isinstance(gpu, Gpu) or gpu.is_current():
        return fast_path
    push, pop, context = driver.api().cuCtxPushCurrent, driver.api().cuCtxPopCurrent, gpu.context

    def launch(request: Request | None, values: Sequence[Any]) -> bool:
        if push(context)[0]:
            return False
        try:
            return fast_path(request, values)
        finally:
            pop()

    return launch
