//! What a device can do, its limits, and the priorities of its streams.

use super::{cpu, sys};
use crate::host::driver::vulkan;
use crate::host::error::{DriverError, IntoResult, check, fetch};
use crate::host::{CudaContext, CudaEvent, CudaStream, lock};
use cuda_macros::each;
use cudarc::driver::sys as driver;
use std::sync::Arc;

type Outcome<T> = Result<T, DriverError>;

/// Makes a call from `sys` that has one result.
///
/// # Safety
/// `call` must write its argument if it succeeds.
pub(crate) unsafe fn ask<T>(call: impl FnOnce(*mut T) -> sys::CUresult) -> Outcome<T> {
    let mut value = std::mem::MaybeUninit::uninit();
    call(value.as_mut_ptr()).result()?;
    Ok(unsafe { value.assume_init() })
}

pub(crate) fn unsupported(what: &str) -> DriverError {
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NOT_SUPPORTED, format!("the CPU device has no {what}"))
}

/// The error of a call that names no context, where the default device is not CUDA's.
pub(crate) fn unsupported_by_default(what: &str) -> DriverError {
    if crate::host::settings::pins_vulkan() { vulkan::unsupported(what) } else { unsupported(what) }
}

/// The CPU device takes the launches that an H100 does.
pub(crate) fn cpu_attribute(name: sys::CUdevice_attribute) -> Outcome<u32> {
    each!((known, value) in [
        (MAX_THREADS_PER_BLOCK, 1024), (MAX_BLOCK_DIM_X, 1024), (MAX_BLOCK_DIM_Y, 1024), (MAX_BLOCK_DIM_Z, 64),
        (MAX_GRID_DIM_X, i32::MAX as u32), (MAX_GRID_DIM_Y, 65535), (MAX_GRID_DIM_Z, 65535), (WARP_SIZE, 32),
        (MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10), (MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, cpu::MAX_SHARED_BYTES),
        (MULTIPROCESSOR_COUNT, cpu::workers()?), (MAX_THREADS_PER_MULTIPROCESSOR, 2048), (COOPERATIVE_LAUNCH, 1),
        (CLUSTER_LAUNCH, 1), (COMPUTE_CAPABILITY_MAJOR, 9), (COMPUTE_CAPABILITY_MINOR, 0), (L2_CACHE_SIZE, 0)
    ] => if name == sys::@[CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_ @known] { return Ok(@value) });
    Err(unsupported("such attribute"))
}

/// The largest launch that a device takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceLaunchLimits([u32; 8]);

impl DeviceLaunchLimits {
    pub const fn max_threads_per_block(&self) -> u32 {
        self.0[0]
    }

    pub const fn max_block_dim(&self) -> (u32, u32, u32) {
        (self.0[1], self.0[2], self.0[3])
    }

    pub const fn max_grid_dim(&self) -> (u32, u32, u32) {
        (self.0[4], self.0[5], self.0[6])
    }

    /// In bytes, for a kernel that has not asked for more.
    pub const fn max_shared_memory_per_block(&self) -> u32 {
        self.0[7]
    }
}

/// The priorities that a stream can have. A lower number is a greater priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamPriorityRange {
    least: i32,
    greatest: i32,
}

impl StreamPriorityRange {
    pub fn least(&self) -> i32 {
        self.least
    }

    pub fn greatest(&self) -> i32 {
        self.greatest
    }

    pub fn is_supported(&self) -> bool {
        self.least != self.greatest
    }

    pub fn contains(&self, priority: i32) -> bool {
        self.clamp(priority) == priority
    }

    pub fn clamp(&self, priority: i32) -> i32 {
        priority.clamp(self.greatest, self.least)
    }
}

/// A resource that a GPU sets aside. The numbers are the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContextLimit {
    StackSize,
    PrintfFifoSize,
    MallocHeapSize,
    DevRuntimeSyncDepth,
    DevRuntimePendingLaunchCount,
    MaxL2FetchGranularity,
    PersistingL2CacheSize,
}

/// How a thread of the host waits for a GPU. The numbers are the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SyncPolicy {
    Auto = 0,
    Spin = 1,
    Yield = 2,
    BlockingSync = 4,
}

/// The bits of a context's flags that hold its policy.
const POLICY_BITS: u32 = 7;

impl CudaContext {
    fn attribute(&self, name: sys::CUdevice_attribute) -> Outcome<u32> {
        if let Some(device) = self.vulkan {
            return device.about().attribute(name).ok_or_else(|| vulkan::unsupported("such attribute"));
        }
        if self.is_cpu() {
            return cpu_attribute(name);
        }
        Ok(unsafe { ask(|value| sys::cuDeviceGetAttribute(value, name, self.cu_device())) }? as u32)
    }

    pub(crate) fn on_gpu(&self, what: &str) -> Outcome<()> {
        self.gpu.ok_or_else(|| if self.is_vulkan() { vulkan::unsupported(what) } else { unsupported(what) })?.bind()
    }

    /// As [`Self::device_name`].
    pub fn name(&self) -> Outcome<String> {
        self.device_name()
    }

    pub fn launch_limits(&self) -> Outcome<DeviceLaunchLimits> {
        let mut limits = [0; 8]; // The driver numbers these attributes from 1, in this order.
        for (limit, name) in limits.iter_mut().zip(1..) {
            *limit = self.attribute(name)?;
        }
        Ok(DeviceLaunchLimits(limits))
    }

    pub fn max_opt_in_shared_memory_per_block(&self) -> Outcome<u32> {
        self.attribute(sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    pub fn max_threads_per_multiprocessor(&self) -> Outcome<u32> {
        self.attribute(sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)
    }

    pub fn supports_cooperative_launch(&self) -> Outcome<bool> {
        Ok(self.attribute(sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0)
    }

    /// 0 on the CPU device.
    pub fn l2_cache_size_bytes(&self) -> Outcome<usize> {
        Ok(self.attribute(sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize)
    }

    pub fn limit(&self, limit: ContextLimit) -> Outcome<usize> {
        self.on_gpu("limits")?;
        unsafe { ask(|value| sys::cuCtxGetLimit(value, limit as _)) }
    }

    /// The CPU device sets nothing aside, so there this does nothing.
    pub fn set_limit(&self, limit: ContextLimit, value: usize) -> Outcome<()> {
        self.gpu.map_or(Ok(()), |gpu| gpu.aside(|| unsafe { sys::cuCtxSetLimit(limit as _, value) }.result()))
    }

    pub fn stack_size(&self) -> Outcome<usize> {
        self.limit(ContextLimit::StackSize)
    }

    /// For code from elsewhere. Rutile sizes the stacks of its own kernels, and `RUTILE_STACK_BYTES` bounds recursion.
    pub fn set_stack_size(&self, bytes: usize) -> Outcome<()> {
        self.set_limit(ContextLimit::StackSize, bytes)
    }

    /// None if another library has set flags that name no one policy.
    pub fn sync_policy(&self) -> Outcome<Option<SyncPolicy>> {
        use SyncPolicy::*;
        self.on_gpu("policy for waiting")?;
        let flags = unsafe { fetch(|flags| driver::cuCtxGetFlags(flags)) }?;
        Ok([Auto, Spin, Yield, BlockingSync].into_iter().find(|&policy| policy as u32 == flags & POLICY_BITS))
    }

    /// It holds for the whole process. The CPU device is never waited for, so there this does nothing.
    pub fn set_sync_policy(&self, policy: SyncPolicy) -> Outcome<()> {
        let Some(gpu) = self.gpu else { return Ok(()) };
        let (mut flags, mut is_active) = (0, 0);
        gpu.bind()?;
        check(unsafe { driver::cuDevicePrimaryCtxGetState(self.cu_device(), &mut flags, &mut is_active) })?;
        check(unsafe { driver::cuDevicePrimaryCtxSetFlags_v2(self.cu_device(), flags & !POLICY_BITS | policy as u32) })
    }

    /// Keeps an error that cannot be returned, as in a `Drop`, for [`Self::check_err`]. The first one stays.
    pub fn record_err<T>(&self, result: Outcome<T>) {
        if let Err(error) = result {
            lock(&self.failure).get_or_insert(error);
        }
    }

    /// Gives the error that was kept, once.
    pub fn check_err(&self) -> Outcome<()> {
        self.take_failure()
    }

    pub fn stream_priority_range(&self) -> Outcome<StreamPriorityRange> {
        let mut range = StreamPriorityRange::default();
        if let Some(gpu) = self.gpu {
            gpu.bind()?;
            check(unsafe { driver::cuCtxGetStreamPriorityRange(&mut range.least, &mut range.greatest) })?;
        }
        Ok(range)
    }

    /// A priority outside the device's range is clamped to it.
    pub fn new_stream_with_priority(self: &Arc<Self>, priority: i32) -> Outcome<Arc<CudaStream>> {
        Ok(CudaStream::wrap(self, self.gpu.map(|gpu| gpu.context.new_stream_with_priority(priority)).transpose()?))
    }

    /// As [`Self::new_event`].
    pub fn new_event_with_flags(self: &Arc<Self>, flags: Option<sys::CUevent_flags>) -> Outcome<CudaEvent> {
        self.new_event(flags)
    }
}

impl CudaStream {
    pub fn priority(&self) -> Outcome<i32> {
        let Some(gpu) = self.context().gpu else { return Ok(0) };
        gpu.bind()?;
        unsafe { fetch(|priority| driver::cuStreamGetPriority(self.cu_stream(), priority)) }
    }

    /// Whether all of the stream's work is done. If it is, this gives the panic of any kernel on the device.
    pub fn query(&self) -> Outcome<bool> {
        let Some(gpu) = self.context().gpu else { return self.record_event(None)?.query() };
        let _steady = self.steady.read().unwrap_or_else(std::sync::PoisonError::into_inner);
        self.refuse_if_recording("asking after a stream")?;
        gpu.bind()?;
        match unsafe { driver::cuStreamQuery(self.cu_stream()) } {
            driver::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => gpu.after_wait(status).map(|()| true),
        }
    }

    /// As [`Self::launch_host_function`]. The mode is a hint of how the driver's thread should wait, and is ignored.
    pub fn launch_host_function_with_sync_mode(
        &self,
        function: impl FnOnce() + Send + 'static,
        _mode: u32,
    ) -> Outcome<()> {
        self.launch_host_function(function)
    }

    /// As [`Self::wait`].
    pub fn wait_event(&self, event: &CudaEvent) -> Outcome<()> {
        self.wait(event)
    }

    /// Starts the driver's own capture, on a GPU. [`Self::capture`] is safe, and works on both devices.
    ///
    /// # Safety
    /// The graph neither keeps its buffers alive nor orders other work on them.
    pub unsafe fn begin_capture(&self, mode: sys::CUstreamCaptureMode) -> Outcome<()> {
        self.context().on_gpu("raw capture; use `CudaStream::capture`")?;
        unsafe { sys::cuStreamBeginCapture_v2(self.cu_stream(), mode) }.result()
    }

    /// # Safety
    /// The capture must be one from [`Self::begin_capture`]. The caller owns the graph.
    pub unsafe fn end_capture(&self) -> Outcome<sys::CUgraph> {
        self.context().on_gpu("raw capture; use `CudaStream::capture`")?;
        unsafe { ask(|graph| sys::cuStreamEndCapture(self.cu_stream(), graph)) }
    }
}

impl CudaEvent {
    /// As [`Self::elapsed_ms`].
    pub fn elapsed_time(&self, end: &Self) -> Outcome<f32> {
        self.elapsed_ms(end)
    }
}

/// Lets one GPU's kernels reach another's memory through raw pointers.
pub mod peer {
    use super::*;

    pub fn can_access_peer(from: &CudaContext, to: &CudaContext) -> Outcome<bool> {
        if from.gpu.is_none() || to.gpu.is_none() {
            return Ok(false);
        }
        Ok(unsafe { fetch(|answer| driver::cuDeviceCanAccessPeer(answer, from.cu_device(), to.cu_device())) }? != 0)
    }

    /// It reaches memory from `malloc_sync`. A buffer comes from a pool, whose access the driver sets apart.
    pub fn enable_peer_access(from: &Arc<CudaContext>, to: &Arc<CudaContext>) -> Outcome<()> {
        to.on_gpu("peers").and(from.on_gpu("peers"))?;
        match unsafe { driver::cuCtxEnablePeerAccess(to.cu_ctx(), 0) } {
            driver::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => check(status),
        }
    }

    pub fn disable_peer_access(from: &Arc<CudaContext>, to: &Arc<CudaContext>) -> Outcome<()> {
        to.on_gpu("peers").and(from.on_gpu("peers"))?;
        match unsafe { driver::cuCtxDisablePeerAccess(to.cu_ctx()) } {
            driver::CUresult::CUDA_ERROR_PEER_ACCESS_NOT_ENABLED => Ok(()),
            status => check(status),
        }
    }
}
