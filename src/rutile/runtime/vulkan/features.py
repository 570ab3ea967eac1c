"""The features of Vulkan that kernels can use. Rutile enables each of them that a device has."""

from __future__ import annotations

from typing import Any, NamedTuple

from rutile.bundle.targets import cpu_targets
from rutile.runtime.vulkan.api import VERSION_1_2, VERSION_1_3, VERSION_1_4
from rutile.runtime.vulkan.structures import declare


class Group(NamedTuple):
    """A structure of features, and what a device needs to have it: an extension or a version of Vulkan."""

    structure: Any
    extension: str
    version: int | None

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.structure._fields_[2:] if not name.startswith("_")]


def _group(name: str, number: int, members: str, extension: str = "", version: int | None = None) -> Group:
    structure = declare(f"PhysicalDevice{name}", number, members)
    return Group(structure, extension and f"VK_{extension}", version if extension else VERSION_1_2)


GROUPS = (
    _group("Features2", 1000059000, "_graphics:u32*39 shaderFloat64 shaderInt64 shaderInt16 _sparse:u32*13"),
    _group("8BitStorageFeatures", 1000177000, "storageBuffer8BitAccess _uniform storagePushConstant8"),
    _group("16BitStorageFeatures", 1000083000, "storageBuffer16BitAccess _uniform storagePushConstant16 _stages"),
    _group("ShaderFloat16Int8Features", 1000082000, "shaderFloat16 shaderInt8"),
    _group("BufferDeviceAddressFeatures", 1000257000, "bufferDeviceAddress _rest:u32*2"),
    _group("VulkanMemoryModelFeatures", 1000211000, "vulkanMemoryModel vulkanMemoryModelDeviceScope _chains"),
    _group("ScalarBlockLayoutFeatures", 1000221000, "scalarBlockLayout"),
    _group("ShaderAtomicInt64Features", 1000180000, "shaderBufferInt64Atomics shaderSharedInt64Atomics"),
    _group("ShaderSubgroupExtendedTypesFeatures", 1000175000, "shaderSubgroupExtendedTypes"),
    _group("TimelineSemaphoreFeatures", 1000207000, "timelineSemaphore"),
    _group(
        "SubgroupSizeControlFeatures",
        1000225002,
        "subgroupSizeControl computeFullSubgroups",
        "EXT_subgroup_size_control",
        VERSION_1_3,
    ),
    _group("Maintenance4Features", 1000413000, "maintenance4", "KHR_maintenance4", VERSION_1_3),
    _group(
        "ShaderFloatControls2Features", 1000528000, "shaderFloatControls2", "KHR_shader_float_controls2", VERSION_1_4
    ),
    _group(
        "ShaderAtomicFloatFeaturesEXT",
        1000260000,
        "shaderBufferFloat32Atomics shaderBufferFloat32AtomicAdd shaderBufferFloat64Atomics "
        "shaderBufferFloat64AtomicAdd shaderSharedFloat32Atomics shaderSharedFloat32AtomicAdd "
        "shaderSharedFloat64Atomics shaderSharedFloat64AtomicAdd _images:u32*4",
        "EXT_shader_atomic_float",
    ),
    _group(
        "WorkgroupMemoryExplicitLayoutFeaturesKHR",
        1000336000,
        "workgroupMemoryExplicitLayout workgroupMemoryExplicitLayoutScalarBlockLayout "
        "workgroupMemoryExplicitLayout8BitAccess workgroupMemoryExplicitLayout16BitAccess",
        "KHR_workgroup_memory_explicit_layout",
    ),
    _group(
        "ShaderMaximalReconvergenceFeaturesKHR",
        1000434000,
        "shaderMaximalReconvergence",
        "KHR_shader_maximal_reconvergence",
    ),
    _group(
        "ShaderBfloat16FeaturesKHR",
        1000141000,
        "shaderBFloat16Type _dot shaderBFloat16CooperativeMatrix",
        "KHR_shader_bfloat16",
    ),
    _group("ShaderFloat8FeaturesEXT", 1000567000, "shaderFloat8 shaderFloat8CooperativeMatrix", "EXT_shader_float8"),
    _group("ShaderClockFeaturesKHR", 1000181000, "shaderSubgroupClock shaderDeviceClock", "KHR_shader_clock"),
    _group("ShaderFmaFeaturesKHR", 1000579000, "shaderFmaFloat16 shaderFmaFloat32 shaderFmaFloat64", "KHR_shader_fma"),
    _group("ShaderUntypedPointersFeaturesKHR", 1000387000, "shaderUntypedPointers", "KHR_shader_untyped_pointers"),
    _group("CooperativeMatrixFeaturesKHR", 1000506000, "cooperativeMatrix _robust", "KHR_cooperative_matrix"),
)

REQUIRED = (
    "bufferDeviceAddress",
    "scalarBlockLayout",
    "shaderInt8",
    "shaderInt16",
    "shaderInt64",
    "shaderSubgroupExtendedTypes",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "timelineSemaphore",
    "vulkanMemoryModel",
    "vulkanMemoryModelDeviceScope",
)

WIDTHS = (16, 32, 64)

OPTIONAL = {
    "float16": "shaderFloat16",
    "float64": "shaderFloat64",
    "int64_atomics": "shaderBufferInt64Atomics",
    "shared_int64_atomics": "shaderSharedInt64Atomics",
    "float32_atomic_add": "shaderBufferFloat32AtomicAdd",
    "shared_float32_atomic_add": "shaderSharedFloat32AtomicAdd",
    "float64_atomic_add": "shaderBufferFloat64AtomicAdd",
    "explicit_shared_layout": "workgroupMemoryExplicitLayout workgroupMemoryExplicitLayoutScalarBlockLayout "
    "workgroupMemoryExplicitLayout8BitAccess workgroupMemoryExplicitLayout16BitAccess",
    "maximal_reconvergence": "shaderMaximalReconvergence",
    "float_controls2": "shaderFloatControls2",
    "bfloat16": "shaderBFloat16Type",
    "float8": "shaderFloat8",
    "denormals16": "shaderDenormPreserveFloat16",
    "denormals32": "shaderDenormPreserveFloat32",
    "denormals64": "shaderDenormPreserveFloat64",
    "clock": "shaderSubgroupClock shaderDeviceClock",
    "fma": "shaderFmaFloat32 shaderFmaFloat64",
    "untyped_pointers": "shaderUntypedPointers",
    "special_values": " ".join(f"shaderSignedZeroInfNanPreserveFloat{bits}" for bits in WIDTHS),
    "round_to_even": " ".join(f"shaderRoundingModeRTEFloat{bits}" for bits in WIDTHS),
}
"""What a device must say of itself for each of a target's features."""

_NVIDIA, _AMD, _INTEL, _MESA = 0x10DE, 0x1002, 0x8086, 0x10005
"""The numbers of vendors. lavapipe gives Mesa's."""
_SINCE_RDNA_2 = "VK_KHR_fragment_shading_rate"
_FUSING_LAVAPIPE = 26 << 22 | 2 << 12


def unstated(vendor: int, driver_version: int, subgroup_size: int, extensions: set[str]) -> set[str]:
    """Gives the features that Vulkan has no word for.

    lavapipe fuses only on an AVX2 processor's wide vectors, and Mesa's driver for AMD only from RDNA 2 on.
    """
    if vendor == _NVIDIA:
        return {"fusing", "even_by_default"}
    if vendor != _MESA:
        return {"fusing"} if vendor == _INTEL or (vendor == _AMD and _SINCE_RDNA_2 in extensions) else set()
    fuses = driver_version >= _FUSING_LAVAPIPE and subgroup_size >= 8 and "cpu-x86-64-v3" in cpu_targets()
    return {"exact_division", "fusing"} if fuses else {"exact_division"}


def faulty(vendor: int, subgroup_size: int) -> set[str]:
    """Gives the features that a device states, and that must not be used.

    If subnormals of `f32` are kept, Mesa 25 gives AMD's GPUs before RDNA an illegal instruction for each reciprocal,
    and so for each division of integers. Those GPUs are the ones whose subgroups cannot have 32 lanes.
    """
    return {"denormals32"} if (vendor, subgroup_size) == (_AMD, 64) else set()
