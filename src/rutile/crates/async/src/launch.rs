//! Launches as operations.

use crate::device_operation::{DeviceOp, ExecutionContext, GraphNode};
use crate::error::DeviceError;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{CudaFunction, CudaStream, LaunchConfig, RawDeviceBuffer, RawLaunch};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::Arc;

pub use crate::launch_builder::*;

/// See [`deferred`].
pub struct Deferred<T, F> {
    device_id: usize,
    enqueue: F,
    output: PhantomData<fn() -> T>,
}

/// The operation that calls `enqueue` with its stream. `sync` and `.await` give it one of the device `device_id`.
pub fn deferred<T, F>(device_id: usize, enqueue: F) -> Deferred<T, F>
where
    F: FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send,
{
    Deferred { device_id, enqueue, output: PhantomData }
}

impl<T: Send, F: FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send> DeviceOp for Deferred<T, F> {
    type Output = T;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<T, DeviceError> {
        (self.enqueue)(context.get_cuda_stream())
    }

    fn device_id(&self) -> Option<usize> {
        Some(self.device_id)
    }
}
impl<T: Send, F: FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send> GraphNode for Deferred<T, F> {}
awaitable!([T: Send, F: FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send] Deferred<T, F>);

/// A launch of an entry of PTX or a cubin from elsewhere. Nothing checks its arguments or orders its memory, so it
/// runs only after a call of one of its `unsafe` methods.
pub struct AsyncKernelLaunch {
    function: Arc<CudaFunction>,
    /// Each one's bytes, aligned for any parameter that the driver takes.
    arguments: Vec<Vec<MaybeUninit<u128>>>,
    config: Option<LaunchConfig>,
    is_trusted: bool,
    /// All but the grid, the block and the shared memory.
    pub(crate) settings: RawLaunch,
    /// Each with whether it is written.
    pub(crate) buffers: Vec<(RawDeviceBuffer, bool)>,
    pub(crate) owners: Vec<Box<dyn Send + Sync>>,
}

impl std::fmt::Debug for AsyncKernelLaunch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "AsyncKernelLaunch({} arguments, {:?})", self.arguments.len(), self.config)
    }
}

impl AsyncKernelLaunch {
    pub fn new(function: Arc<CudaFunction>) -> Self {
        let (arguments, buffers, owners, settings) = Default::default();
        Self { function, arguments, config: None, is_trusted: false, settings, buffers, owners }
    }

    pub fn push_arg<T: Copy>(&mut self, value: T) -> &mut Self {
        self.push_bytes_of(&value);
        self
    }

    pub(crate) fn push_bytes_of<T>(&mut self, value: &T) {
        let mut bytes = vec![MaybeUninit::zeroed(); size_of::<T>().div_ceil(size_of::<u128>()).max(1)];
        // SAFETY: there is room for a `T`.
        unsafe { bytes.as_mut_ptr().cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size_of::<T>()) };
        self.arguments.push(bytes);
    }

    /// # Safety
    /// As for [`trust`](Self::trust).
    pub unsafe fn push_device_ptr(&mut self, address: CUdeviceptr) -> &mut Self {
        unsafe { self.trust() }.push_arg(address)
    }

    /// # Safety
    /// The arguments and the grid must suit the entry when it runs. Its memory must stay valid, and free of conflicting
    /// work, until the launch has ended.
    pub unsafe fn trust(&mut self) -> &mut Self {
        self.is_trusted = true;
        self
    }

    pub fn set_launch_config(&mut self, config: LaunchConfig) -> &mut Self {
        self.config = Some(config);
        self
    }
}

impl DeviceOp for AsyncKernelLaunch {
    type Output = ();

    unsafe fn execute(mut self, context: &ExecutionContext) -> Result<(), DeviceError> {
        if !self.is_trusted {
            return Err(DeviceError::Launch(
                "nothing checks code from elsewhere: vouch for the launch with `trust`".into(),
            ));
        }
        let unset = || DeviceError::Launch("the launch has no grid: call `set_launch_config`".into());
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = self.config.ok_or_else(unset)?;
        let mut pointers: Vec<_> = self.arguments.iter_mut().map(|bytes| bytes.as_mut_ptr().cast()).collect();
        self.buffers.into_iter().try_for_each(|(storage, writes)| context.retain_buffer(storage, writes))?;
        self.owners.into_iter().try_for_each(|owner| context.retain(owner))?;
        let launch = RawLaunch { grid: grid_dim, block: block_dim, shared_bytes: shared_mem_bytes, ..self.settings };
        Ok(unsafe { launch.submit_on(&self.function, context.get_cuda_stream(), &mut pointers) }?)
    }

    fn device_id(&self) -> Option<usize> {
        Some(self.function.context().ordinal())
    }
}
impl GraphNode for AsyncKernelLaunch {}
awaitable!([] AsyncKernelLaunch);
