//! What lazy launchers are made of.

use cuda_async::device_context::with_cuda_context;
pub use cuda_async::error::DeviceError;
use cuda_async::launch::{Deferred, deferred};
use cuda_core::{CudaModule, CudaStream};
use std::sync::Arc;

/// A launch that has not been enqueued. It borrows its buffers for `'a`, and gives a `T`.
pub type Lazy<'a, T> = Deferred<T, Box<dyn FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send + 'a>>;

pub fn lazy<'a, T>(
    module: &CudaModule,
    enqueue: impl FnOnce(&Arc<CudaStream>) -> Result<T, DeviceError> + Send + 'a,
) -> Lazy<'a, T> {
    deferred(module.context().ordinal(), Box::new(enqueue))
}

pub fn embedded_on(device: usize, package: Option<&str>) -> Result<Arc<CudaModule>, DeviceError> {
    Ok(with_cuda_context(device, |context| CudaModule::embedded(context, package))??)
}

/// A kernel's argument on its way to another thread, which only copies its bytes.
pub struct Sent<T>(T);

// SAFETY: a `Copy` value has no destructor, and the only way to it is `unsafe`.
unsafe impl<T: Copy> Send for Sent<T> {}

impl<T> Sent<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }

    /// # Safety
    /// The value may only be passed to a kernel.
    pub unsafe fn get(self) -> T {
        self.0
    }
}
