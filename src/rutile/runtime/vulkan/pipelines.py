"""Has the driver compile a shader for one block, and keeps what it made in Rutile's cache."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import math
import struct
import zlib
from collections.abc import Iterator

from rutile import settings
from rutile.bundle import cache
from rutile.bundle.rules import Triple
from rutile.errors import SetupError
from rutile.runtime.vulkan import api
from rutile.runtime.vulkan import structures as vk
from rutile.runtime.vulkan.adapters import Adapter

_FOLDER = "pipelines"
_HEADER_WORDS, _OP_CAPABILITY = 5, 2 << 16 | 17
_CAPABILITIES = {9: "float16", 10: "float64", 12: "int64_atomics"}
"""The features that portable code may use though a device lacks them, by their numbers in SPIR-V."""


def features_of(spirv: bytes) -> Iterator[str]:
    """Yields those of the portable target's features that a module declares."""
    for instruction, capability in struct.iter_unpack("<2I", spirv[4 * _HEADER_WORDS :][: (len(spirv) - 20) & -8]):
        if instruction != _OP_CAPABILITY:
            return
        if capability in _CAPABILITIES:
            yield _CAPABILITIES[capability]


class Pipelines:
    """Makes a device's pipelines. They have one layout, with push constants and no descriptors."""

    def __init__(self, functions: api.Functions, adapter: Adapter) -> None:
        self._functions, self._adapter = functions, adapter
        pushed = vk.PushConstantRange(stageFlags=api.COMPUTE_STAGE, size=adapter.target.push_bytes)
        description = vk.PipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=pushed)
        self.layout = functions.create("PipelineLayout", description)

    def make(self, spirv: bytes, block: Triple, shared_bytes: int, subgroup_size: int) -> int:
        """Gives a new pipeline. If `subgroup_size` is 0, the driver chooses."""
        functions, constants = self._functions, (math.prod(block), *block, shared_bytes)
        entries = [vk.SpecializationMapEntry(constantID=n, offset=4 * n, size=4) for n in range(len(constants))]
        specialization = vk.SpecializationInfo(
            mapEntryCount=len(entries),
            pMapEntries=vk.array(vk.SpecializationMapEntry, entries),
            dataSize=4 * len(entries),
            pData=vk.array(ctypes.c_uint32, constants),
        )
        driver = bytes(self._adapter.properties.pipelineCacheUUID).hex(), self._adapter.name
        key = cache.digest(driver, hashlib.sha256(spirv).hexdigest(), constants, subgroup_size)
        with contextlib.ExitStack() as stack:
            module = functions.create("ShaderModule", vk.ShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv))
            stack.callback(functions.destroy, "ShaderModule", module)
            stage = vk.PipelineShaderStageCreateInfo(
                pNext=vk.RequiredSubgroupSize(requiredSubgroupSize=subgroup_size) if subgroup_size else None,
                stage=api.COMPUTE_STAGE,
                module=module,
                pName=b"main",
                pSpecializationInfo=specialization,
            )
            description, pipeline = vk.ComputePipelineCreateInfo(stage=stage, layout=self.layout), ctypes.c_uint64()
            kept = stack.enter_context(self._cached(key))
            functions.call("vkCreateComputePipelines", functions.handle, kept, 1, description, None, pipeline)
        return pipeline.value

    @contextlib.contextmanager
    def _cached(self, key: str) -> Iterator[int]:
        """Gives a pipeline cache that holds an entry, and afterwards writes the entry if it was missing."""
        functions, data = self._functions, _read(key)
        description = vk.PipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=data or None)
        handle = functions.create("PipelineCache", description)
        try:
            yield handle
            if not data:
                with contextlib.suppress(SetupError):  # A bundle runs though the cache cannot be written.
                    functions.call("vkGetPipelineCacheData", functions.handle, handle, size := ctypes.c_size_t(), None)
                    made = ctypes.create_string_buffer(size.value)
                    functions.call("vkGetPipelineCacheData", functions.handle, handle, size, made)
                    cache.write_file(_FOLDER, key, _checksum(made.raw) + made.raw)
        finally:
            functions.destroy("PipelineCache", handle)


def _read(key: str) -> bytes:
    """Reads an entry, unless it is missing or damaged. Drivers trust what they are given."""
    try:
        cache.note_use(path := settings.cache_folder() / _FOLDER / key)
        stored = path.read_bytes()
    except (OSError, SetupError):
        return b""
    return stored[4:] if stored[:4] == _checksum(stored[4:]) else b""


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
