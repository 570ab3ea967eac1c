//! Asks about the entries of modules from elsewhere, and launches them. All of this needs a GPU.
//!
//! # Safety
//! In each launch, `parameters` must point to the entry's arguments. The caller answers for all that the entry does, and
//! orders its memory. Where the function and the stream are raw, their context must be current.
#![allow(clippy::missing_safety_doc)]

use crate::host::driver::{gpu, queries::ask, stream::CPU_STREAM};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::launch::shape::Shape;
use crate::host::{CudaFunction, CudaStream, sys};
use cuda_macros::each;
use cudarc::driver::sys as driver;
use std::ffi::c_void;

type Sizes = (u32, u32, u32);
type Outcome<T> = Result<T, DriverError>;

/// A launch but for its function and arguments.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RawLaunch {
    pub grid: Sizes,
    pub block: Sizes,
    pub shared_bytes: u32,
    pub cluster: Option<Sizes>,
    pub is_cooperative: bool,
    pub is_dependent: bool,
}

impl RawLaunch {
    fn configured<T>(self, stream: sys::CUstream, work: impl FnOnce(&driver::CUlaunchConfig) -> T) -> T {
        let Self { grid, block, shared_bytes, cluster, is_cooperative, is_dependent } = self;
        let shape = Shape { grid: grid.into(), block: block.into(), shared_bytes, is_paired: false, is_cooperative };
        gpu::configured_with(&shape, cluster, is_dependent, stream, work)
    }

    pub unsafe fn submit_on(
        self,
        function: &CudaFunction,
        stream: &CudaStream,
        parameters: &mut [*mut c_void],
    ) -> Outcome<()> {
        stream.context().require_same(function.context(), "the function")?;
        stream.context().bind_to_thread()?;
        unsafe { self.submit(function.cu_function(), stream.cu_stream(), parameters) }
    }

    unsafe fn submit(
        self,
        function: sys::CUfunction,
        stream: sys::CUstream,
        parameters: &mut [*mut c_void],
    ) -> Outcome<()> {
        if stream == CPU_STREAM {
            return Err(refused("the CPU device cannot run PTX or a cubin"));
        }
        check(self.configured(stream, |config| unsafe {
            driver::cuLaunchKernelEx(config, function, parameters.as_mut_ptr(), std::ptr::null_mut())
        }))
    }
}

macro_rules! launchers {
    ($($(#[$doc:meta])* $raw:ident, $typed:ident: $is_cooperative:literal $(, $cluster:ident)?;)*) => {$(
        $(#[$doc])*
        pub unsafe fn $raw(
            function: sys::CUfunction, grid: Sizes, block: Sizes, shared_bytes: u32, $($cluster: Sizes,)?
            stream: sys::CUstream, parameters: &mut [*mut c_void],
        ) -> Outcome<()> {
            let launch = RawLaunch { grid, block, shared_bytes, $(cluster: Some($cluster),)? is_cooperative: $is_cooperative, ..RawLaunch::default() };
            unsafe { launch.submit(function, stream, parameters) }
        }

        $(#[$doc])*
        pub unsafe fn $typed(
            function: &CudaFunction, grid: Sizes, block: Sizes, shared_bytes: u32, $($cluster: Sizes,)?
            stream: &CudaStream, parameters: &mut [*mut c_void],
        ) -> Outcome<()> {
            let launch = RawLaunch { grid, block, shared_bytes, $(cluster: Some($cluster),)? is_cooperative: $is_cooperative, ..RawLaunch::default() };
            unsafe { launch.submit_on(function, stream, parameters) }
        }
    )*};
}
launchers! {
    /// Launches an entry of a module from elsewhere.
    launch_kernel, launch_kernel_on_stream: false;
    /// Launches an entry in clusters.
    launch_kernel_ex, launch_kernel_ex_on_stream: false, cluster;
    /// Launches an entry whose blocks all run at once.
    launch_kernel_cooperative, launch_kernel_cooperative_on_stream: true;
    /// Launches an entry in clusters that all run at once.
    launch_kernel_ex_cooperative, launch_kernel_ex_cooperative_on_stream: true, cluster;
}

/// Launches an entry that may start before the one that it follows has ended. It must wait with `griddepcontrol`.
pub unsafe fn launch_kernel_pdl(
    function: sys::CUfunction,
    grid: Sizes,
    block: Sizes,
    shared_bytes: u32,
    stream: sys::CUstream,
    parameters: &mut [*mut c_void],
) -> Outcome<()> {
    let launch = RawLaunch { grid, block, shared_bytes, is_dependent: true, ..RawLaunch::default() };
    unsafe { launch.submit(function, stream, parameters) }
}

impl CudaFunction {
    fn bind(&self) -> Outcome<()> {
        self.context().on_gpu("registers or occupancy")
    }

    fn attribute(&self, name: sys::CUfunction_attribute) -> Outcome<u32> {
        self.bind()?;
        Ok(unsafe { ask(|value| sys::cuFuncGetAttribute(value, name, self.cu_function())) }? as u32)
    }

    each!((method, name) in [
        (max_threads_per_block, MAX_THREADS_PER_BLOCK), (static_shared_memory_bytes, SHARED_SIZE_BYTES),
        (max_dynamic_shared_memory_bytes, MAX_DYNAMIC_SHARED_SIZE_BYTES), (num_registers, NUM_REGS),
        (local_size_bytes, LOCAL_SIZE_BYTES), (const_size_bytes, CONST_SIZE_BYTES)
    ] => pub fn @method(&self) -> Outcome<u32> {
        self.attribute(sys::@[CUfunction_attribute_enum_CU_FUNC_ATTRIBUTE_ @name])
    });

    pub fn required_cluster_dimensions(&self) -> Outcome<Option<Sizes>> {
        let width = sys::CUfunction_attribute_enum_CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH;
        let sizes = (self.attribute(width)?, self.attribute(width + 1)?, self.attribute(width + 2)?);
        Ok((sizes.0 != 0).then_some(sizes))
    }

    pub fn max_active_blocks_per_multiprocessor(&self, threads: u32, shared_bytes: u32) -> Outcome<u32> {
        self.bind()?;
        let (function, threads, shared) = (self.cu_function(), threads as _, shared_bytes as _);
        Ok(unsafe { ask(|count| sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(count, function, threads, shared)) }?
            as u32)
    }

    pub fn max_potential_cluster_size(&self, grid: Sizes, block: Sizes, shared_bytes: u32) -> Outcome<u32> {
        let launch = RawLaunch { grid, block, shared_bytes, ..RawLaunch::default() };
        self.occupancy(launch, driver::cuOccupancyMaxPotentialClusterSize)
    }

    pub fn max_active_clusters(&self, grid: Sizes, block: Sizes, shared_bytes: u32, cluster: Sizes) -> Outcome<u32> {
        let launch = RawLaunch { grid, block, shared_bytes, cluster: Some(cluster), ..RawLaunch::default() };
        self.occupancy(launch, driver::cuOccupancyMaxActiveClusters)
    }

    fn occupancy(
        &self,
        launch: RawLaunch,
        query: unsafe fn(*mut i32, sys::CUfunction, *const driver::CUlaunchConfig) -> driver::CUresult,
    ) -> Outcome<u32> {
        self.bind()?;
        let count = |config: &_| unsafe { fetch(|count| query(count, self.cu_function(), config)) };
        Ok(launch.configured(std::ptr::null_mut(), count)? as u32)
    }
}
