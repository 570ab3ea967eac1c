"""The commands of one launch. `docs/bundles.md` describes the push constants that a shader takes."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from rutile.bundle.model import Shader
from rutile.bundle.rules import Triple
from rutile.bundle.signature import align_up
from rutile.runtime.vulkan import api

_COMPUTE_POINT = 1
_as_argument = ctypes.c_void_p.from_param
"""Converts a handle once, where ctypes would at each call."""


class ArgumentBuffer:
    """A copy of packed arguments, in whole words."""

    descriptors = 0

    def __init__(self, arguments: bytes | bytearray) -> None:
        self.data = bytearray(arguments).ljust(align_up(len(arguments) or 1, 8), b"\0")
        self.pointers = memoryview(self.data).cast("Q")
        """The words, in the place of the pointers to them that CUDA takes."""


class Commands(NamedTuple):
    """What all launches on one device are recorded with."""

    bind: api.Direct
    push: api.Direct
    dispatch: api.Direct
    layout: Any
    most_blocks: int
    """How many blocks one dispatch can have along x."""

    @classmethod
    def of(cls, functions: api.Functions, layout: int, most_blocks: int) -> Commands:
        bind, push, dispatch = map(functions.direct, ("vkCmdBindPipeline", "vkCmdPushConstants", "vkCmdDispatch"))
        return cls(bind, push, dispatch, _as_argument(layout), most_blocks)


class Dispatch:
    """All that is known of a launch but for its arguments. A grid that is too long goes as several dispatches."""

    def __init__(self, commands: Commands, pipeline: int, shader: Shader, segment: int, grid: Triple) -> None:
        self.is_indirect = shader.is_indirect
        self._commands, self._pipeline = commands, _as_argument(pipeline)
        words = (0,) if shader.is_indirect else shader.words
        constants = struct.Struct(f"<QII{len(words)}Q")
        # A getter of one index gives no sequence, and one of a slice does.
        self._pick = operator.itemgetter(*words if len(words) > 1 else [slice(sum(words), sum(words) + len(words))])
        self._pack, self._size, self._segment, self._grid = constants.pack, constants.size, segment, grid
        most = commands.most_blocks
        self._parts = [(first, min(grid[0] - first, most)) for first in range(0, grid[0], most)]

    def record(self, buffer: ctypes.c_void_p, arguments: Sequence[int]) -> None:
        """Records the launch, given the words of its arguments, or their address alone if it is indirect."""
        bind, push, dispatch, layout, _ = self._commands
        x, y, z = self._grid
        bind(buffer, _COMPUTE_POINT, self._pipeline)
        for first, count in self._parts:
            constants = self._pack(self._segment, x, first, *self._pick(arguments))
            push(buffer, layout, api.COMPUTE_STAGE, 0, self._size, constants)
            dispatch(buffer, count, y, z)
