"""The structures of Vulkan that Rutile uses. Their names are those of the specification, without `Vk`."""

from __future__ import annotations

import ctypes
from typing import Any, ClassVar

_SCALARS: dict[str, Any] = {
    "char": ctypes.c_char,
    "u8": ctypes.c_uint8,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "f32": ctypes.c_float,
    "ptr": ctypes.c_void_p,
}
KNOWN: dict[str, Any] = {}
"""Each structure by its name."""


class Structure(ctypes.Structure):
    """A structure that fills in its own `sType`. A pointer may be given what it should point to, which is kept."""

    number: ClassVar[int | None]

    def __init__(self, **fields: Any) -> None:
        self._kept, kinds = fields, {name: kind for name, kind, *_ in self._fields_}
        if self.number is not None:
            self.sType = self.number
        for name, value in fields.items():
            setattr(self, name, address_of(value) if kinds[name] is ctypes.c_void_p else value)


def address_of(value: Any) -> int | None:
    """Gives the address of bytes or of a ctypes object. A number, or None, stands for itself."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, bytes):
        return ctypes.c_void_p.from_buffer(ctypes.c_char_p(value)).value
    return ctypes.addressof(value)


def array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


def chain(links: list[Any]) -> Any:
    """Joins structures through their `pNext`, and gives the first. The caller must keep the list."""
    for link, following in zip(links, [*links[1:], None], strict=True):
        link.pNext = address_of(following)
    return links[0]


def declare(name: str, number: int | None, members: str) -> Any:
    """Makes a structure, given its `sType` if it has one. A member is `name:type` or `name:type*count`.

    The type may be left out if it is `u32`. A name that starts with `_` stands for members that are of no interest.
    """
    fields = []
    for member in [*([] if number is None else ["sType", "pNext:ptr"]), *members.split()]:
        field, _, spelling = member.partition(":")
        element, _, count = (spelling or "u32").partition("*")
        kind = _SCALARS.get(element) or KNOWN[element]
        fields.append((field, kind * int(count) if count else kind))
    KNOWN[name] = type(name, (Structure,), {"number": number, "_fields_": fields})
    return KNOWN[name]


# Instances and devices.

ApplicationInfo = declare(
    "ApplicationInfo", 0, "pApplicationName:ptr applicationVersion pEngineName:ptr engineVersion apiVersion"
)
_ENABLED = "enabledLayerCount ppEnabledLayerNames:ptr enabledExtensionCount ppEnabledExtensionNames:ptr"
InstanceCreateInfo = declare("InstanceCreateInfo", 1, f"flags pApplicationInfo:ptr {_ENABLED}")
DeviceQueueCreateInfo = declare("DeviceQueueCreateInfo", 2, "flags queueFamilyIndex queueCount pQueuePriorities:ptr")
DeviceCreateInfo = declare(
    "DeviceCreateInfo", 3, f"flags queueCreateInfoCount pQueueCreateInfos:ptr {_ENABLED} pEnabledFeatures:ptr"
)
ExtensionProperties = declare("ExtensionProperties", None, "extensionName:char*256 specVersion")
QueueFamilyProperties = declare("QueueFamilyProperties", None, "queueFlags queueCount timestampValidBits _rest:u32*3")

# Properties.

declare(
    "PhysicalDeviceLimits",
    None,
    "_images:u64*4 maxPushConstantsSize _descriptors:u32*45 "
    "maxComputeSharedMemorySize maxComputeWorkGroupCount:u32*3 maxComputeWorkGroupInvocations "
    "maxComputeWorkGroupSize:u32*3 _graphics:u32*44 timestampPeriod:f32 _rest:u32*19",
)
declare(
    "PhysicalDeviceProperties",
    None,
    "apiVersion driverVersion vendorID deviceID deviceType deviceName:char*256 pipelineCacheUUID:u8*16 "
    "limits:PhysicalDeviceLimits _sparse:u32*5",
)
Properties2 = declare("PhysicalDeviceProperties2", 1000059001, "properties:PhysicalDeviceProperties")
SubgroupProperties = declare(
    "PhysicalDeviceSubgroupProperties", 1000094000, "subgroupSize supportedStages supportedOperations _quads"
)
SubgroupSizeControlProperties = declare(
    "PhysicalDeviceSubgroupSizeControlProperties",
    1000225000,
    "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
_FLOAT_MODES = ("SignedZeroInfNanPreserve", "DenormPreserve", "DenormFlushToZero", "RoundingModeRTE", "RoundingModeRTZ")
FloatControlsProperties = declare(
    "PhysicalDeviceFloatControlsProperties",
    1000197000,
    "denormBehaviorIndependence roundingModeIndependence "
    + " ".join(f"shader{mode}Float{bits}" for mode in _FLOAT_MODES for bits in (16, 32, 64)),
)
DriverProperties = declare(
    "PhysicalDeviceDriverProperties", 1000196000, "driverID driverName:char*256 driverInfo:char*256 _conformance"
)
Maintenance3Properties = declare(
    "PhysicalDeviceMaintenance3Properties", 1000168000, "maxPerSetDescriptors maxMemoryAllocationSize:u64"
)
NvidiaCoreProperties = declare("PhysicalDeviceShaderSMBuiltinsPropertiesNV", 1000154001, "shaderSMCount _warps")
AmdCoreProperties = declare(
    "PhysicalDeviceShaderCorePropertiesAMD",
    1000185000,
    "shaderEngineCount shaderArraysPerEngineCount computeUnitsPerShaderArray _rest:u32*11",
)
CooperativeMatrixProperties = declare(
    "CooperativeMatrixPropertiesKHR",
    1000506001,
    "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope",
)

# Memory.

declare("MemoryType", None, "propertyFlags heapIndex")
declare("MemoryHeap", None, "size:u64 flags")
MemoryProperties = declare(
    "PhysicalDeviceMemoryProperties",
    None,
    "memoryTypeCount memoryTypes:MemoryType*32 memoryHeapCount memoryHeaps:MemoryHeap*16",
)
MemoryRequirements = declare("MemoryRequirements", None, "size:u64 alignment:u64 memoryTypeBits")
MemoryAllocateInfo = declare("MemoryAllocateInfo", 5, "allocationSize:u64 memoryTypeIndex")
MemoryAllocateFlagsInfo = declare("MemoryAllocateFlagsInfo", 1000060000, "flags deviceMask")
BufferCreateInfo = declare(
    "BufferCreateInfo", 12, "flags size:u64 usage sharingMode queueFamilyIndexCount pQueueFamilyIndices:ptr"
)
BufferDeviceAddressInfo = declare("BufferDeviceAddressInfo", 1000244001, "buffer:u64")
BufferCopy = declare("BufferCopy", None, "srcOffset:u64 dstOffset:u64 size:u64")

# Pipelines.

ShaderModuleCreateInfo = declare("ShaderModuleCreateInfo", 16, "flags codeSize:u64 pCode:ptr")
PipelineCacheCreateInfo = declare("PipelineCacheCreateInfo", 17, "flags initialDataSize:u64 pInitialData:ptr")
SpecializationMapEntry = declare("SpecializationMapEntry", None, "constantID offset size:u64")
SpecializationInfo = declare("SpecializationInfo", None, "mapEntryCount pMapEntries:ptr dataSize:u64 pData:ptr")
RequiredSubgroupSize = declare("PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, "requiredSubgroupSize")
PipelineShaderStageCreateInfo = declare(
    "PipelineShaderStageCreateInfo", 18, "flags stage module:u64 pName:ptr pSpecializationInfo:ptr"
)
ComputePipelineCreateInfo = declare(
    "ComputePipelineCreateInfo",
    29,
    "flags stage:PipelineShaderStageCreateInfo layout:u64 basePipelineHandle:u64 basePipelineIndex",
)
PushConstantRange = declare("PushConstantRange", None, "stageFlags offset size")
PipelineLayoutCreateInfo = declare(
    "PipelineLayoutCreateInfo",
    30,
    "flags setLayoutCount pSetLayouts:ptr pushConstantRangeCount pPushConstantRanges:ptr",
)

# Commands.

CommandPoolCreateInfo = declare("CommandPoolCreateInfo", 39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = declare("CommandBufferAllocateInfo", 40, "commandPool:u64 level commandBufferCount")
CommandBufferBeginInfo = declare("CommandBufferBeginInfo", 42, "flags pInheritanceInfo:ptr")
MemoryBarrier = declare("MemoryBarrier", 46, "srcAccessMask dstAccessMask")
SubmitInfo = declare(
    "SubmitInfo",
    4,
    "waitSemaphoreCount pWaitSemaphores:ptr pWaitDstStageMask:ptr commandBufferCount pCommandBuffers:ptr "
    "signalSemaphoreCount pSignalSemaphores:ptr",
)
SemaphoreCreateInfo = declare("SemaphoreCreateInfo", 9, "flags")
SemaphoreTypeCreateInfo = declare("SemaphoreTypeCreateInfo", 1000207002, "semaphoreType initialValue:u64")
TimelineSemaphoreSubmitInfo = declare(
    "TimelineSemaphoreSubmitInfo",
    1000207003,
    "waitSemaphoreValueCount pWaitSemaphoreValues:ptr signalSemaphoreValueCount pSignalSemaphoreValues:ptr",
)
SemaphoreWaitInfo = declare("SemaphoreWaitInfo", 1000207004, "flags semaphoreCount pSemaphores:ptr pValues:ptr")
QueryPoolCreateInfo = declare("QueryPoolCreateInfo", 11, "flags queryType queryCount pipelineStatistics")
