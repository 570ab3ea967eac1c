//! The Vulkan devices of this machine, and what each can do, as `runtime/vulkan/adapters.py` finds them.

use super::features::{self, BITS, GROUPS, Group, REQUIRED};
use crate::host::error::DriverError;
use crate::host::sys;
use ash::vk;
use std::collections::BTreeSet;
use std::sync::OnceLock;

const MOST_PUSH_BYTES: u32 = 256;
/// What is assumed of a device that does not say.
const USUAL_MULTIPROCESSORS: u32 = 32;

pub struct Adapter {
    instance: &'static Instance,
    handle: vk::PhysicalDevice,
    pub name: String,
    pub properties: vk::PhysicalDeviceProperties,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    extensions: Vec<vk::ExtensionProperties>,
    pub features: BTreeSet<&'static str>,
    /// What it would need to run kernels.
    lacks: Vec<&'static str>,
    pub family: u32,
    pub has_timestamps: bool,
    pub subgroup_size: u32,
    /// Where a pipeline must ask for that size, its block can have only so many subgroups. Elsewhere it is 0.
    pub max_subgroups: u32,
    pub max_allocation_bytes: u64,
}

struct Instance {
    entry: ash::Entry,
    functions: ash::Instance,
}

pub fn failed(result: vk::Result) -> DriverError {
    match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => DriverError::with_message(
            sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY,
            "the Vulkan device is out of memory",
        ),
        vk::Result::ERROR_DEVICE_LOST => DriverError::with_message(
            sys::cudaError_enum_CUDA_ERROR_LAUNCH_FAILED,
            "the Vulkan device is lost. Either a kernel faulted through `unsafe` code, or it ran for longer than the \
             driver allows, which may be a few seconds. This process cannot use the device again",
        ),
        other => DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_UNKNOWN, format!("Vulkan failed: {other}")),
    }
}

fn absent(why: String) -> DriverError {
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NO_DEVICE, why)
}

/// In the order of their numbers: discrete GPUs, integrated ones, others, and the unusable.
fn adapters() -> Result<&'static [Adapter], DriverError> {
    static ALL: OnceLock<Result<Vec<Adapter>, DriverError>> = OnceLock::new();
    let survey = || {
        let entry =
            unsafe { ash::Entry::load() }.map_err(|_| absent("there is no Vulkan loader (libvulkan.so.1)".into()))?;
        let application = vk::ApplicationInfo::default().engine_name(c"Rutile").api_version(features::VERSION_1_4);
        let functions =
            unsafe { entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None) }
                .map_err(|result| absent(format!("no Vulkan driver starts: {result}")))?;
        let instance = &*Box::leak(Box::new(Instance { entry, functions }));
        let handles = unsafe { instance.functions.enumerate_physical_devices() }.unwrap_or_default();
        let mut all = Vec::from_iter(handles.into_iter().map(|handle| Adapter::new(instance, handle)));
        use vk::PhysicalDeviceType as Kind;
        let kinds = [Kind::DISCRETE_GPU, Kind::INTEGRATED_GPU, Kind::VIRTUAL_GPU];
        let rank = |each: &Adapter| kinds.iter().position(|&kind| kind == each.properties.device_type).unwrap_or(3);
        all.sort_by_key(|each| (!each.lacks.is_empty(), rank(each)));
        Ok(all)
    };
    ALL.get_or_init(survey).as_deref().map_err(Clone::clone)
}

pub fn count() -> Result<usize, DriverError> {
    Ok(adapters()?.iter().filter(|each| each.lacks.is_empty()).count())
}

pub fn require(ordinal: usize) -> Result<&'static Adapter, DriverError> {
    let all = adapters()?;
    match all.get(ordinal) {
        None => Err(absent(format!("there is no Vulkan device {ordinal}: this machine has {}", all.len()))),
        Some(found) if found.lacks.is_empty() => Ok(found),
        Some(found) => Err(absent(format!("{} lacks {}", found.name, found.lacks.join(", ")))),
    }
}

impl Adapter {
    fn new(instance: &'static Instance, handle: vk::PhysicalDevice) -> Self {
        let functions = &instance.functions;
        let properties = unsafe { functions.get_physical_device_properties(handle) };
        let families = unsafe { functions.get_physical_device_queue_family_properties(handle) };
        // The family that cannot draw comes first, so that a long kernel does not hold up the desktop's own queue.
        let family = (families.iter().zip(0..).filter(|(each, _)| each.queue_flags.contains(vk::QueueFlags::COMPUTE)))
            .min_by_key(|(each, _)| each.queue_flags.contains(vk::QueueFlags::GRAPHICS));
        let mut adapter = Self {
            instance,
            handle,
            name: properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into_owned(),
            properties,
            memory: unsafe { functions.get_physical_device_memory_properties(handle) },
            extensions: unsafe { functions.enumerate_device_extension_properties(handle) }.unwrap_or_default(),
            features: BTreeSet::new(),
            lacks: Vec::from_iter(family.is_none().then_some("a queue for compute")),
            family: family.map_or(0, |(_, number)| number),
            has_timestamps: family.is_some_and(|(each, _)| each.timestamp_valid_bits > 0),
            subgroup_size: 0,
            max_subgroups: 0,
            max_allocation_bytes: 0,
        };
        if properties.api_version < vk::API_VERSION_1_2 {
            adapter.lacks.push("Vulkan 1.2");
        } else {
            adapter.find_features();
            adapter.find_subgroups();
            let unstated = features::unstated(&properties, adapter.subgroup_size, |name| adapter.has_extension(name));
            adapter.features.extend(unstated);
            adapter.features.retain(|name| !features::faulty(&properties, adapter.subgroup_size).contains(name));
        }
        adapter
    }

    fn has_extension(&self, name: &std::ffi::CStr) -> bool {
        self.extensions.iter().any(|each| each.extension_name_as_c_str() == Ok(name))
    }

    fn groups(&self) -> Vec<&'static Group> {
        GROUPS
            .iter()
            .filter(|each| self.properties.api_version >= each.version || self.has_extension(each.extension))
            .collect()
    }

    fn ask<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut answer = T::default();
        let mut whole = vk::PhysicalDeviceProperties2::default().push_next(&mut answer);
        unsafe { self.instance.functions.get_physical_device_properties2(self.handle, &mut whole) };
        answer
    }

    fn find_features(&mut self) {
        let groups = self.groups();
        let mut answers = features::chain(&groups);
        unsafe {
            (self.instance.functions.fp_v1_1().get_physical_device_features2)(self.handle, answers.as_mut_ptr().cast())
        };
        for (group, answer) in groups.iter().zip(&answers) {
            self.features.extend(group.flags.iter().filter(|(at, _)| answer.values[*at] != 0).map(|(_, name)| name));
        }
        self.lacks.extend(REQUIRED.iter().filter(|name| !self.features.contains(*name)));
        self.max_allocation_bytes = self.ask::<vk::PhysicalDeviceMaintenance3Properties>().max_memory_allocation_size;

        let modes = self.ask::<vk::PhysicalDeviceFloatControlsProperties>();
        let all = |flags: &[vk::Bool32]| !flags.contains(&vk::FALSE);
        let (half, single, double) = (
            modes.shader_denorm_preserve_float16,
            modes.shader_denorm_preserve_float32,
            modes.shader_denorm_preserve_float64,
        );
        let denormals = match modes.denorm_behavior_independence {
            vk::ShaderFloatControlsIndependence::ALL => [all(&[half]), all(&[single]), all(&[double])],
            vk::ShaderFloatControlsIndependence::NONE => [all(&[half, single, double]); 3],
            _ => [all(&[half, double]), all(&[single]), all(&[half, double])],
        };
        let special_values = [
            modes.shader_signed_zero_inf_nan_preserve_float16,
            modes.shader_signed_zero_inf_nan_preserve_float32,
            modes.shader_signed_zero_inf_nan_preserve_float64,
        ];
        let rounding = [
            modes.shader_rounding_mode_rte_float16,
            modes.shader_rounding_mode_rte_float32,
            modes.shader_rounding_mode_rte_float64,
        ];
        // A width that is absent must not hold back the others.
        let widths = [self.features.contains("shaderFloat16"), true, self.features.contains("shaderFloat64")];
        let at_each_width = |flags: [vk::Bool32; 3]| (0..3).all(|at| flags[at] != vk::FALSE || !widths[at]);
        let found = [
            ("denormals16", denormals[0]),
            ("denormals32", denormals[1]),
            ("denormals64", denormals[2]),
            ("special_values", at_each_width(special_values)),
            ("round_to_even", at_each_width(rounding)),
        ];
        self.features.extend(found.into_iter().filter(|(_, is_there)| *is_there).map(|(name, _)| name));
    }

    /// Chooses a warp's size if the device lets us, and else the nearest to it.
    fn find_subgroups(&mut self) {
        use vk::SubgroupFeatureFlags as Can;
        let (usual, compute) = (self.ask::<vk::PhysicalDeviceSubgroupProperties>(), vk::ShaderStageFlags::COMPUTE);
        if !usual.supported_operations.contains(Can::BASIC | Can::VOTE | Can::BALLOT | Can::SHUFFLE)
            || !usual.supported_stages.contains(compute)
        {
            self.lacks.push("shuffles, votes and ballots in subgroups");
        }
        self.subgroup_size = usual.subgroup_size;
        if !self.features.contains("subgroupSizeControl") {
            return;
        }
        let control = self.ask::<vk::PhysicalDeviceSubgroupSizeControlProperties>();
        let (least, most) = (control.min_subgroup_size, control.max_subgroup_size);
        if least != most && control.required_subgroup_size_stages.contains(compute) {
            (self.subgroup_size, self.max_subgroups) = (32.clamp(least, most), control.max_compute_workgroup_subgroups);
        } else if least != most {
            self.subgroup_size = 0;
        }
    }

    pub fn shared_bytes(&self) -> u32 {
        self.properties.limits.max_compute_shared_memory_size & !1023
    }

    pub fn push_bytes(&self) -> u32 {
        self.properties.limits.max_push_constants_size.min(MOST_PUSH_BYTES)
    }

    /// Spells its properties, as `bundle/vulkan.py` describes.
    pub fn target(&self) -> String {
        let has = |needs: &str| needs.split(' ').all(|name| self.features.contains(name));
        let mask: u64 = BITS.iter().zip(0..).map(|(needs, bit)| u64::from(has(needs)) << bit).sum();
        let mut name =
            format!("vulkan-{}-{}k-{}-{mask:x}", self.subgroup_size, self.shared_bytes() >> 10, self.push_bytes());
        let mut last = None;
        for (shape @ [m, n, k], (_, factors), (_, accumulator)) in self.matrices() {
            if last.replace(shape) != Some(shape) {
                name += &format!("-{m}x{n}x{k}");
            }
            name.extend(['_', factors, accumulator]);
        }
        name
    }

    /// Lists the products that a subgroup computes without saturating, from two factors of one type.
    fn matrices(&self) -> BTreeSet<([u32; 3], Component, Component)> {
        if !self.features.contains("cooperativeMatrix") {
            return BTreeSet::new();
        }
        let component = |kind: vk::ComponentTypeKHR| match kind.as_raw() {
            0 => Some(("f16", 'h')),
            1 => Some(("f32", 'f')),
            3 => Some(("i8", 'c')),
            5 => Some(("i32", 'i')),
            7 => Some(("u8", 'y')),
            9 => Some(("u32", 'u')),
            1000141000 if self.features.contains("shaderBFloat16CooperativeMatrix") => Some(("bf16", 'b')),
            1000491002 if self.features.contains("shaderFloat8CooperativeMatrix") => Some(("e4m3", 'e')),
            1000491003 if self.features.contains("shaderFloat8CooperativeMatrix") => Some(("e5m2", 'g')),
            _ => None,
        };
        let functions = ash::khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.functions);
        let listed =
            unsafe { functions.get_physical_device_cooperative_matrix_properties(self.handle) }.unwrap_or_default();
        (listed.iter().filter(|each| each.scope == vk::ScopeKHR::SUBGROUP && each.saturating_accumulation == vk::FALSE))
            .filter(|each| (each.a_type, each.c_type) == (each.b_type, each.result_type))
            .filter_map(|each| {
                Some(([each.m_size, each.n_size, each.k_size], component(each.a_type)?, component(each.c_type)?))
            })
            .collect()
    }

    /// NVIDIA's multiprocessors, or AMD's compute units.
    pub fn multiprocessors(&self) -> u32 {
        if self.has_extension(c"VK_NV_shader_sm_builtins") {
            self.ask::<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>().shader_sm_count
        } else if self.has_extension(c"VK_AMD_shader_core_properties") {
            let cores = self.ask::<vk::PhysicalDeviceShaderCorePropertiesAMD>();
            cores.shader_engine_count * cores.shader_arrays_per_engine_count * cores.compute_units_per_shader_array
        } else {
            USUAL_MULTIPROCESSORS
        }
    }

    /// Makes a logical device with one queue, and with every feature that kernels can use.
    pub fn open(&self) -> Result<ash::Device, DriverError> {
        let groups = self.groups();
        let mut wanted = features::chain(&groups);
        for (index, group) in groups.iter().enumerate() {
            for (at, name) in group.flags {
                unsafe { (*wanted.as_mut_ptr().add(index)).values[*at] = self.features.contains(name).into() };
            }
        }
        let extensions = groups.iter().filter(|group| self.properties.api_version < group.version);
        let extensions = Vec::from_iter(extensions.map(|group| group.extension.as_ptr()));
        let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(self.family).queue_priorities(&[1.0])];
        let mut description =
            vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        description.p_next = wanted.as_ptr().cast();
        unsafe { self.instance.functions.create_device(self.handle, &description, None) }.map_err(failed)
    }
}

/// A type's name, by which matrices are sorted, and its letter in a target's name.
type Component = (&'static str, char);
