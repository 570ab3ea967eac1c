//! The features of Vulkan that kernels can use, as `runtime/vulkan/features.py` lists them.
//!
//! Every structure of features is a row of flags, so one type serves for all, even those that `ash` does not know yet.

use crate::host::driver::cpu;
use ash::vk;
use std::ffi::{CStr, c_void};

#[repr(C)]
pub struct Flags {
    kind: vk::StructureType,
    next: *mut c_void,
    pub values: [u32; 55],
}

/// Makes a chain of structures with no flag set. Moving the vector does not move them.
pub fn chain(groups: &[&Group]) -> Vec<Flags> {
    let empty = |group: &&Group| Flags {
        kind: vk::StructureType::from_raw(group.kind),
        next: std::ptr::null_mut(),
        values: [0; 55],
    };
    let mut all = Vec::from_iter(groups.iter().map(empty));
    let first = all.as_mut_ptr();
    for index in 1..all.len() {
        unsafe { (*first.add(index - 1)).next = first.add(index).cast() };
    }
    all
}

pub struct Group {
    kind: i32,
    /// The extension that has it, unless the device has this version of Vulkan.
    pub extension: &'static CStr,
    pub version: u32,
    /// The position of each flag that we use, and its name.
    pub flags: &'static [(usize, &'static str)],
}

const NEVER_CORE: u32 = u32::MAX;
pub const VERSION_1_4: u32 = vk::make_api_version(0, 1, 4, 0);

const fn core(kind: i32, flags: &'static [(usize, &'static str)]) -> Group {
    Group { kind, extension: c"", version: vk::API_VERSION_1_2, flags }
}

const fn extension(kind: i32, extension: &'static CStr, flags: &'static [(usize, &'static str)]) -> Group {
    Group { kind, extension, version: NEVER_CORE, flags }
}

/// The first is `VkPhysicalDeviceFeatures2`, which heads a chain.
pub const GROUPS: &[Group] = &[
    core(1000059000, &[(39, "shaderFloat64"), (40, "shaderInt64"), (41, "shaderInt16")]),
    core(1000177000, &[(0, "storageBuffer8BitAccess"), (2, "storagePushConstant8")]),
    core(1000083000, &[(0, "storageBuffer16BitAccess"), (2, "storagePushConstant16")]),
    core(1000082000, &[(0, "shaderFloat16"), (1, "shaderInt8")]),
    core(1000257000, &[(0, "bufferDeviceAddress")]),
    core(1000211000, &[(0, "vulkanMemoryModel"), (1, "vulkanMemoryModelDeviceScope")]),
    core(1000221000, &[(0, "scalarBlockLayout")]),
    core(1000180000, &[(0, "shaderBufferInt64Atomics"), (1, "shaderSharedInt64Atomics")]),
    core(1000175000, &[(0, "shaderSubgroupExtendedTypes")]),
    core(1000207000, &[(0, "timelineSemaphore")]),
    Group {
        version: vk::API_VERSION_1_3,
        ..extension(
            1000225002,
            c"VK_EXT_subgroup_size_control",
            &[(0, "subgroupSizeControl"), (1, "computeFullSubgroups")],
        )
    },
    Group { version: vk::API_VERSION_1_3, ..extension(1000413000, c"VK_KHR_maintenance4", &[(0, "maintenance4")]) },
    Group {
        version: VERSION_1_4,
        ..extension(1000528000, c"VK_KHR_shader_float_controls2", &[(0, "shaderFloatControls2")])
    },
    extension(
        1000260000,
        c"VK_EXT_shader_atomic_float",
        &[
            (0, "shaderBufferFloat32Atomics"),
            (1, "shaderBufferFloat32AtomicAdd"),
            (2, "shaderBufferFloat64Atomics"),
            (3, "shaderBufferFloat64AtomicAdd"),
            (4, "shaderSharedFloat32Atomics"),
            (5, "shaderSharedFloat32AtomicAdd"),
            (6, "shaderSharedFloat64Atomics"),
            (7, "shaderSharedFloat64AtomicAdd"),
        ],
    ),
    extension(
        1000336000,
        c"VK_KHR_workgroup_memory_explicit_layout",
        &[
            (0, "workgroupMemoryExplicitLayout"),
            (1, "workgroupMemoryExplicitLayoutScalarBlockLayout"),
            (2, "workgroupMemoryExplicitLayout8BitAccess"),
            (3, "workgroupMemoryExplicitLayout16BitAccess"),
        ],
    ),
    extension(1000434000, c"VK_KHR_shader_maximal_reconvergence", &[(0, "shaderMaximalReconvergence")]),
    extension(
        1000141000,
        c"VK_KHR_shader_bfloat16",
        &[(0, "shaderBFloat16Type"), (2, "shaderBFloat16CooperativeMatrix")],
    ),
    extension(1000567000, c"VK_EXT_shader_float8", &[(0, "shaderFloat8"), (1, "shaderFloat8CooperativeMatrix")]),
    extension(1000181000, c"VK_KHR_shader_clock", &[(0, "shaderSubgroupClock"), (1, "shaderDeviceClock")]),
    extension(
        1000579000,
        c"VK_KHR_shader_fma",
        &[(0, "shaderFmaFloat16"), (1, "shaderFmaFloat32"), (2, "shaderFmaFloat64")],
    ),
    extension(1000387000, c"VK_KHR_shader_untyped_pointers", &[(0, "shaderUntypedPointers")]),
    extension(1000506000, c"VK_KHR_cooperative_matrix", &[(0, "cooperativeMatrix")]),
];

pub const REQUIRED: &[&str] = &[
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
];

/// What a device needs for each bit of a target's features, in the order of `FEATURES` in `bundle/vulkan.py`.
/// A name that is not Vulkan's own is that of the feature, and is found out in another way.
pub const BITS: &[&str] = &[
    "shaderFloat16",
    "shaderFloat64",
    "shaderBufferInt64Atomics",
    "shaderSharedInt64Atomics",
    "shaderBufferFloat32AtomicAdd",
    "shaderSharedFloat32AtomicAdd",
    "shaderBufferFloat64AtomicAdd",
    "workgroupMemoryExplicitLayout workgroupMemoryExplicitLayoutScalarBlockLayout \
     workgroupMemoryExplicitLayout8BitAccess workgroupMemoryExplicitLayout16BitAccess",
    "shaderMaximalReconvergence",
    "shaderFloatControls2",
    "shaderBFloat16Type",
    "shaderFloat8",
    "denormals16",
    "denormals32",
    "denormals64",
    "shaderSubgroupClock shaderDeviceClock",
    "shaderFmaFloat32 shaderFmaFloat64",
    "shaderUntypedPointers",
    "special_values",
    "round_to_even",
    "fusing",
    "exact_division",
    "even_by_default",
];

const NVIDIA: u32 = 0x10DE;
const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const LAVAPIPE: u32 = 0x10005;
const SINCE_RDNA_2: &CStr = c"VK_KHR_fragment_shading_rate";

/// Gives the features that a device states, and that must not be used. `runtime/vulkan/features.py` says why.
pub fn faulty(device: &vk::PhysicalDeviceProperties, subgroup_size: u32) -> &'static [&'static str] {
    if (device.vendor_id, subgroup_size) == (AMD, 64) { &["denormals32"] } else { &[] }
}

/// Gives the features that Vulkan has no word for.
///
/// lavapipe fuses only on an AVX2 processor's wide vectors, and Mesa's driver for AMD only from RDNA 2 on.
pub fn unstated(
    device: &vk::PhysicalDeviceProperties,
    subgroup_size: u32,
    has_extension: impl Fn(&CStr) -> bool,
) -> &'static [&'static str] {
    let is_recent = device.driver_version >= vk::make_api_version(0, 26, 2, 0);
    match device.vendor_id {
        NVIDIA => &["fusing", "even_by_default"],
        AMD if has_extension(SINCE_RDNA_2) => &["fusing"],
        INTEL => &["fusing"],
        LAVAPIPE if is_recent && subgroup_size >= 8 && cpu::runs("cpu-x86-64-v3") => &["exact_division", "fusing"],
        LAVAPIPE => &["exact_division"],
        _ => &[],
    }
}

/// The features that portable code may use though a device lacks them, by their capabilities in SPIR-V.
pub const CAPABILITIES: &[(u32, &str)] =
    &[(9, "shaderFloat16"), (10, "shaderFloat64"), (12, "shaderBufferInt64Atomics")];
