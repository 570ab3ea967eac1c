"""The descriptors through which TMA reaches a launch's tensors."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator

from rutile.bundle.model import DESCRIPTOR_BYTES, Code, Kernel
from rutile.runtime.cuda import driver
from rutile.runtime.device.interface import DescribedTensor

_MAX_EXTENT, _MAX_STRIDE, _MAX_RANK = 1 << 30, 1 << 40, 5
"""A kernel gives the coordinate 2^30 to a tile that does not exist."""
_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
"""The `CUtensorMapDataType` for each size of element."""
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
"""The `CUtensorMapSwizzle` for each width in bytes."""
_NO_INTERLEAVE, _FILL_WITH_ZEROS = 0, 0
_L2_128_BYTES, _L2_256_BYTES = 2, 3
"""How much the L2 cache fetches at a miss. More than a line gains only if a box's rows are narrower than one."""


def _tensors(kernel: Kernel, code: Code, arguments: bytes | bytearray) -> Iterator[DescribedTensor]:
    """Reads the tensor of each of the code's descriptors from the packed arguments."""
    for descriptor in code.descriptors:
        parameter, rank = kernel.parameters[descriptor.parameter], len(descriptor.axes)
        address, *words = struct.unpack_from(f"<Q{2 * rank}q", arguments, parameter.offset)
        extents, strides = ([words[part + axis] for axis in descriptor.axes] for part in (0, rank))
        yield DescribedTensor(descriptor, address, extents, [stride * parameter.layout.size for stride in strides])


def can_describe(kernel: Kernel, code: Code, arguments: bytes | bytearray) -> bool:
    """Tells whether the extents and strides of a launch are within TMA's limits."""
    return all(
        0 < extent <= _MAX_EXTENT and 0 <= stride < _MAX_STRIDE
        for tensor in _tensors(kernel, code, arguments)
        for extent, stride in zip(tensor.extents, tensor.strides, strict=True)
    )


def encode(kernel: Kernel, code: Code, arguments: bytes | bytearray, start: int) -> None:
    """Has the driver write the code's descriptors, from an aligned address on. It needs a current context."""
    for number, tensor in enumerate(_tensors(kernel, code, arguments)):
        encode_one(
            tensor, start + number * DESCRIPTOR_BYTES, f"`{kernel.parameters[tensor.descriptor.parameter].name}`"
        )


def encode_one(tensor: DescribedTensor, place: int, name: str) -> None:
    """Has the driver write one descriptor at an aligned address. `name` is for errors."""
    (descriptor, address, extents, strides), rank = tensor, len(tensor.extents)
    status = driver.direct("cuTensorMapEncodeTiled", 12000)(
        ctypes.c_void_p(place),
        _TYPES[strides[0]],
        rank,
        ctypes.c_void_p(address),
        struct.pack(f"<{rank}Q", *extents),
        struct.pack(f"<{rank}Q", *strides[1:], 0),
        struct.pack(f"<{rank}I", *descriptor.box),
        struct.pack(f"<{rank}I", *[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[descriptor.swizzle],
        _L2_128_BYTES if descriptor.swizzle == 128 else _L2_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise driver.error(f"describing {name} for TMA", status)


def move(start: int, number: int, address: int) -> None:
    """Points an encoded descriptor at another tensor of the same layout."""
    place = ctypes.c_void_p(start + number * DESCRIPTOR_BYTES)
    if status := driver.direct("cuTensorMapReplaceAddress", 12000)(place, ctypes.c_void_p(address)):
        raise driver.error("cuTensorMapReplaceAddress", status)


def for_models(kernel: Kernel, code: Code, arguments: bytes | bytearray) -> bytes:
    """Gives the arguments, followed by the descriptors that the CPU device's model of TMA reads."""
    packed = bytes(arguments).ljust(kernel.descriptor_slot(), b"\0")
    return packed + b"".join(map(for_model, _tensors(kernel, code, arguments)))


def for_model(tensor: DescribedTensor) -> bytes:
    """Packs a descriptor as `crates/routines/src/hopper/tensors.rs` reads it."""
    (descriptor, address, extents, strides), rest = tensor, _MAX_RANK - len(tensor.extents)
    words = (*strides, *[0] * rest, *extents, *[1] * rest, *descriptor.box, *[1] * rest)
    entry = struct.pack("<6Q13I", address, *words, len(extents), strides[0], descriptor.swizzle)
    return entry.ljust(DESCRIPTOR_BYTES, b"\0")
