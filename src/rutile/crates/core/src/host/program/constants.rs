//! Writes the variables of modules from elsewhere, which `CudaModule::get_global` finds.

use crate::host::driver::completion::retain_until_complete;
use crate::host::sys::CUdeviceptr;
use crate::host::{CudaModule, CudaStream, DriverError, memory};
use std::mem::MaybeUninit;
use std::sync::Arc;

type Outcome = Result<(), DriverError>;

/// The address of a variable in constant memory.
#[derive(Clone, Copy, Debug)]
pub struct ConstantHandle(CUdeviceptr);

impl ConstantHandle {
    /// # Safety
    /// Each write through the handle must fit the variable, and be made while its module is loaded.
    pub unsafe fn from_raw(address: CUdeviceptr) -> Self {
        Self(address)
    }

    /// # Safety
    /// The bytes must stay valid until the stream has copied them.
    pub unsafe fn write_async(&self, stream: &CudaStream, from: *const u8, bytes: usize) -> Outcome {
        let _entered = stream.enter_unrecorded("a copy from the host")?;
        unsafe { memory::memcpy_htod_async(self.0, from, bytes, stream.cu_stream()) }
    }

    /// Keeps the bytes until the stream has copied them.
    pub fn write_async_staged(&self, stream: &CudaStream, bytes: Box<[MaybeUninit<u8>]>) -> Outcome {
        unsafe { self.write_async(stream, bytes.as_ptr().cast(), bytes.len()) }?;
        retain_until_complete(bytes, stream)
    }

    /// # Safety
    /// The bytes must be readable.
    pub unsafe fn write_blocking(&self, module: &Arc<CudaModule>, from: *const u8, bytes: usize) -> Outcome {
        unsafe { module.copy_bytes_to_device_global_sync(self.0, from, bytes) }
    }
}

impl CudaModule {
    /// Waits for the device, and writes to one of the module's variables.
    ///
    /// # Safety
    /// The bytes must be readable, and fit the variable.
    pub unsafe fn copy_bytes_to_device_global_sync(
        self: &Arc<Self>,
        to: CUdeviceptr,
        from: *const u8,
        bytes: usize,
    ) -> Outcome {
        self.context().synchronize()?;
        let stream = self.context().default_stream();
        unsafe { ConstantHandle(to).write_async(&stream, from, bytes) }?;
        stream.synchronize()
    }
}
