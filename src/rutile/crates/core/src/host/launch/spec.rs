//! What a kernel's attributes declare about its launches, for a host that chooses a grid from it.

use super::config::KernelLaunchConfig;

type Sizes = (u32, u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockRequirement {
    Exact(Sizes),
    MaxThreads(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DynamicSharedMemoryRequirement {
    Exact { bytes: u32, min_alignment: u32 },
    Range { min_bytes: u32, max_bytes: u32, min_alignment: u32 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CoordinateRequirement {
    #[default]
    Native,
    /// A launch has at most 2^32 threads along each axis.
    U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchContractSpec {
    kernel_name: &'static str,
    block: BlockRequirement,
    dynamic_shared_memory: DynamicSharedMemoryRequirement,
    cluster: Option<Sizes>,
    cooperative: bool,
    min_compute_capability: Option<(u32, u32)>,
    coordinates: CoordinateRequirement,
}

impl LaunchContractSpec {
    pub const fn new(
        kernel_name: &'static str,
        block: BlockRequirement,
        shared: DynamicSharedMemoryRequirement,
    ) -> Self {
        Self {
            kernel_name,
            block,
            dynamic_shared_memory: shared,
            cluster: None,
            cooperative: false,
            min_compute_capability: None,
            coordinates: CoordinateRequirement::Native,
        }
    }

    pub const fn with_cluster(self, cluster: Sizes) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    pub const fn with_cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }

    pub const fn with_min_compute_capability(self, major: u32, minor: u32) -> Self {
        Self { min_compute_capability: Some((major, minor)), ..self }
    }

    pub const fn with_u32_coordinates(self) -> Self {
        Self { coordinates: CoordinateRequirement::U32, ..self }
    }

    pub const fn kernel_name(&self) -> &'static str {
        self.kernel_name
    }

    pub const fn block(&self) -> BlockRequirement {
        self.block
    }

    pub const fn dynamic_shared_memory(&self) -> DynamicSharedMemoryRequirement {
        self.dynamic_shared_memory
    }

    pub const fn cluster(&self) -> Option<Sizes> {
        self.cluster
    }

    pub const fn cooperative(&self) -> bool {
        self.cooperative
    }

    pub const fn min_compute_capability(&self) -> Option<(u32, u32)> {
        self.min_compute_capability
    }

    pub const fn coordinates(&self) -> CoordinateRequirement {
        self.coordinates
    }
}

/// The marker of a kernel that has a contract.
pub trait KernelLaunchContract {
    /// What its `prepare_` method takes.
    type Config: KernelLaunchConfig;
    const SPEC: LaunchContractSpec;
}
