"""Checks a launch's arguments against the kernel's parameters, and packs them into one buffer."""

from __future__ import annotations

import itertools
import math
import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rutile.bundle.model import Kernel
from rutile.bundle.signature import Parameter, end_of
from rutile.bundle.targets import ALIGNMENT
from rutile.errors import LaunchError
from rutile.runtime.arguments import arrays, dtypes, tensors, tma, values
from rutile.runtime.arguments.values import BadValue
from rutile.runtime.device.bound import Array, Bound


def buffer_size(kernel: Kernel) -> int:
    """Gives the bytes of a kernel's argument buffer, with its hidden extents."""
    return end_of(kernel.parameters) + 8 * len(kernel.limit_slots())


def in_order(
    kernel: str, spellings: Mapping[str, str], positional: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Puts arguments that are given by position or by name into the order of the parameters."""
    rest = list(spellings)[len(positional) :]
    if len(positional) > len(spellings) or named.keys() != set(rest):
        wanted = ", ".join(f"{name}: {spelling}" for name, spelling in spellings.items())
        problems = [
            f"`{name}` is {'given twice' if name in spellings else 'not one of them'}"
            for name in named
            if name not in rest
        ]
        problems += [f"`{name}` is missing" for name in rest if name not in named]
        got = f"got {len(positional) + len(named)}" + (f": {problems[0]}" if problems else "")
        raise LaunchError(f"kernel `{kernel}` takes {len(spellings)} arguments ({wanted}), but {got}")
    return (*positional, *(named[name] for name in rest))


def bind(kernel: Kernel, arguments: Sequence[Any]) -> Bound:
    """Checks each argument against its parameter, packs it, and refuses arrays that overlap."""
    bound = Bound(bytearray(buffer_size(kernel)), [])
    for parameter, value in zip(kernel.parameters, arguments, strict=True):
        try:
            if parameter.kind == "value":
                packed = values.pack(parameter.layout, value)
            elif parameter.kind == "pointer" and (value is None or isinstance(value, numbers.Integral)):
                packed = _address(parameter, value)
            elif parameter.optional and value is None:
                packed = tensors.absent(parameter)
            elif parameter.kind == "tensor" and tensors.is_list(value):
                raise BadValue("takes an array here, not a list: the tuner and operators take no lists of tensors")
            elif isinstance(value, tma.TmaDescriptor) or parameter.layout.name == "TmaDescriptor":
                packed = _descriptor(parameter, value, bound)
            else:
                given = tensors.unwrap(value)
                array = arrays.read(given.array if parameter.kind == "tensor" else value)
                packed = struct.pack(f"<Q{len(parameter.slots()) - 1}q", *_words(parameter, array, given))
                bound.arrays.append((parameter, array))
        except BadValue as problem:
            raise bad_argument(kernel.name, parameter.name, problem) from None
        bound.buffer[parameter.offset : parameter.offset + len(packed)] = packed
    for (first, a), (second, b) in itertools.combinations(bound.arrays, 2):
        if must_not_overlap(first, second) and a.device == b.device and a.overlaps(b):
            written = first if first.writes else second
            raise LaunchError(
                f"kernel `{kernel.name}`: parameters `{first.name}` and `{second.name}` overlap in memory, "
                f"and `{written.name}` is written"
            )
    return bound


def must_not_overlap(first: Parameter, second: Parameter) -> bool:
    """Tells whether two array parameters need separate memory. Two raw pointers do not, as anywhere in Rust."""
    return (first.writes or second.writes) and not first.kind == second.kind == "pointer"


def bad_argument(kernel: str, parameter: str, problem: object) -> LaunchError:
    return LaunchError(f"kernel `{kernel}`: parameter `{parameter}` {problem}")


def _address(parameter: Parameter, value: Any) -> bytes:
    """Packs an integer or None as a raw pointer."""
    if isinstance(value, bool | np.timedelta64) or not 0 <= (value or 0) < 1 << 64:
        raise BadValue(f"is `{parameter.spelling}`, and {values.shown(value)} is not an address")
    return struct.pack("<Q", int(value or 0))


def _descriptor(parameter: Parameter, value: Any, bound: Bound) -> bytes:
    """Packs the address of a TMA descriptor. Its array joins the launch's, and so decides the device and the stream."""
    if (parameter.kind, parameter.layout.name) != ("pointer", "TmaDescriptor"):
        raise BadValue(f"is `{parameter.spelling}`, and only a `*const TmaDescriptor` takes a descriptor")
    if not isinstance(value, tma.TmaDescriptor):
        raise BadValue(f"takes the result of `rutile.tma_descriptor`, not a {type(value).__name__}")
    address, array = value.read()
    if parameter.writes and array.read_only:
        raise BadValue("describes a read-only array, which the kernel writes")
    bound.arrays.append((parameter, array))
    return struct.pack("<Q", address)


def _words(parameter: Parameter, array: Array, given: tensors.Partitioned) -> list[int]:
    """Checks an array, and gives the 64-bit words that the kernel takes for it."""
    layout, spelling = parameter.layout, parameter.spelling
    takes_any = parameter.kind == "pointer" and not layout.size
    shape = array.shape if takes_any else outer_shape(parameter, array)
    if parameter.writes and array.read_only:
        raise BadValue(f"is `{spelling}`, which the kernel writes, but the array is read-only")
    if not array.is_empty and array.address % layout.align:
        raise BadValue(f"needs an address that is a multiple of {layout.align}, but the array is at {array.address:#x}")
    address = max(layout.align, ALIGNMENT) if array.is_empty else array.address  # A Rust slice is never null.
    if parameter.kind == "tensor":
        return [address, *tensors.words(parameter, array, given)]
    if parameter.kind in ("view", "rows") and len(shape) != 2:
        raise BadValue(f"is `{spelling}`, so it takes a 2-D array, not one of shape {array.shape}")
    if parameter.kind == "view":
        return [address, *shape, *_strides(parameter, array)]
    if not array.is_contiguous():
        raise BadValue(
            f"is `{spelling}`, so it takes a C-contiguous array, "
            f"but this one of shape {array.shape} has the strides {array.strides}: "
            "copy it, or have the kernel take a `View2D`"
        )
    if parameter.row_width and len(shape) > 1 and shape[-1] != parameter.row_width:
        raise BadValue(f"has rows of {parameter.row_width}, but the array has the shape {array.shape}")
    if parameter.kind == "rows":
        if shape[1] >> 32:
            raise BadValue(f"takes rows shorter than 2^32, but the array has the shape {array.shape}")
        return [address, math.prod(shape), shape[1]]
    return [address] if parameter.kind == "pointer" else [address, math.prod(shape)]


def outer_shape(parameter: Parameter, array: Array) -> tuple[int, ...]:
    """Checks an array's dtype, and gives its shape in whole elements of the parameter."""
    forms = dtypes.element_forms(parameter.layout)
    for dtype, axes in forms:
        outer = len(array.shape) - len(axes)
        if dtypes.same(dtype, array.dtype) and outer >= 0 and array.shape[outer:] == axes:
            return array.shape[:outer]
    dtype, axes = forms[0]
    wanted = f"dtype {dtype}"
    if axes:
        wanted += f" and shape (..., {', '.join(map(str, axes))})"
    hint = "" if isinstance(dtype, str) else f"; the kernel's `dtype({parameter.name!r})` gives it"
    raise BadValue(
        f"is `{parameter.spelling}`, so it takes an array of {wanted}, not {array.dtype} of shape {array.shape}{hint}"
    )


def _strides(parameter: Parameter, array: Array) -> list[int]:
    """Checks the strides of a 2-D view, and gives them in elements."""
    size = parameter.layout.size or 1
    strides = [
        stride if extent > 1 and not array.is_empty else 0
        for extent, stride in zip(array.shape[:2], array.strides, strict=False)
    ]
    if any(stride % size for stride in strides) or not array.is_contiguous(2):
        raise BadValue(f"needs strides that are whole elements of {size} bytes, but the array has {array.strides}")
    steps = [stride // size for stride in strides]
    if parameter.writes and not array.is_empty and _repeats(array.shape[:2], steps):
        raise BadValue(
            "is written, but elements of this array share memory: "
            f"its shape is {array.shape} and its strides are {array.strides}"
        )
    return steps


def _repeats(shape: tuple[int, ...], steps: list[int]) -> bool:
    """Tells whether two places of a matrix have one address."""
    (rows, columns), (down, across) = shape, map(abs, steps)
    if not down or not across:
        return (not down and rows > 1) or (not across and columns > 1)
    common = math.gcd(down, across)
    return across // common < rows and down // common < columns
