"""The commands of one launch. `docs/bundles.md` describes the push constants that a shader takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

from rutile.bundle.model import Shader
from rutile.bundle.rules import Triple
from rutile.bundle.signature import align_up
from rutile.runtime.vulkan import api

_COMPUTE_POINT = 1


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
    layout: ctypes.c_uint64
    most_blocks: int
    """How many blocks one dispatch can have along x."""

    @classmethod
    def of(cls, functions: api.Functions, layout: int, most_blocks: int) -> Commands:
        bind, push, dispatch = map(functions.direct, ("vkCmdBindPipeline", "vkCmdPushConstants", "vkCmdDispatch"))
        return cls(bind, push, dispatch, ctypes.c_uint64(layout), most_blocks)


class Dispatch:
    """All that is known of a launch but for its arguments. A grid that is too long goes as several dispatches."""

    def __init__(self, commands: Commands, pipeline: int, shader: Shader, segment: int, grid: Triple) -> None:
        self.is_indirect = shader.is_indirect
        self._commands, self._pipeline, self._segment, self._grid = commands, ctypes.c_uint64(pipeline), segment, grid
        self._words = (0,) if shader.is_indirect else shader.words
        self._pack = struct.Struct(f"<QII{len(self._words)}Q").pack
        self._firsts = range(0, grid[0], commands.most_blocks)

    def record(self, buffer: ctypes.c_void_p, arguments: Sequence[int]) -> None:
        """Records the launch, given the words of its arguments, or their address alone if it is indirect."""
        bind, push, dispatch, layout, most_blocks = self._commands
        (x, y, z), words = self._grid, [arguments[index] for index in self._words]
        bind(buffer, _COMPUTE_POINT, self._pipeline)
        for first in self._firsts:
            constants = self._pack(self._segment, x, first, *words)
            push(buffer, layout, api.COMPUTE_STAGE, 0, len(constants), constants)
            dispatch(buffer, min(x - first, most_blocks), y, z)
