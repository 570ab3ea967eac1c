"""The argument of a `SegmentsMut`: an array, and a checked copy of the offsets that cut it into runs."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rutile.errors import ArgumentTypeError, ArgumentValueError, LaunchError
from rutile.runtime.arguments import arrays, devices, host_copies
from rutile.runtime.arguments.device_array import to_device
from rutile.runtime.arguments.values import BadValue
from rutile.runtime.device.bound import Array


@dataclass(frozen=True, eq=False, repr=False)
class Segments:
    """What `segments` gives. Its length is the number of runs."""

    array: Any
    _offsets: Any
    _end: int

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __repr__(self) -> str:
        return f"<{len(self)} segments of {self._end} elements>"


def segments(array: Any, offsets: Any) -> Segments:
    """Cuts an array into runs for a kernel's `SegmentsMut`. Run `i` is from `offsets[i]` up to `offsets[i + 1]`.

    The offsets are checked and copied here, so keep the result for all the launches that use them.
    """
    try:
        described, host = arrays.read(array), host_copies.read(offsets, "the second argument")
    except (BadValue, ArgumentTypeError, ArgumentValueError) as problem:
        raise LaunchError(f"rutile.segments: {problem}") from None
    if host.ndim != 1 or not host.size or host.dtype.kind not in "iu":
        raise LaunchError(
            f"rutile.segments takes a list of one or more integer offsets, not {host.dtype} of shape {host.shape}"
        )
    host, length = host.copy(), math.prod(described.shape)
    if (falls := np.flatnonzero(host[:-1] > host[1:])).size:
        at = falls[0]
        raise LaunchError(f"rutile.segments: segment {at} would start at {host[at]} and end at {host[at + 1]}")
    if host[0] < 0 or int(host[-1]) > length:
        raise LaunchError(
            f"rutile.segments: the offsets go from {host[0]} to {host[-1]}, outside an array of {length} elements"
        )
    return Segments(array, _beside(described, host.astype(np.uint64)), int(host[-1]))


def _beside(array: Array, offsets: Any) -> Any:
    """Copies the offsets to an array's device. The fast path needs them in the same library."""
    if array.library == "torch":
        torch = sys.modules["torch"]
        return torch.from_numpy(offsets).to(array.owner.device)
    if array.library == "cupy":
        with array.owner.device:
            return sys.modules["cupy"].asarray(offsets)
    return to_device(offsets, devices.name(array.device))
