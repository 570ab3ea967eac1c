//! NVIDIA's further names for what a buffer does. Here the `unsafe` ones ask nothing more than the safe ones do.
#![allow(clippy::missing_safety_doc)]

use crate::DeviceCopy;
use crate::host::{CudaStream, DeviceBuffer, DriverError, PinnedHostBuffer};

type Outcome<T> = Result<T, DriverError>;

impl<T: DeviceCopy> DeviceBuffer<T> {
    /// As [`Self::uninitialized`].
    pub unsafe fn uninitialized_async(stream: &CudaStream, length: usize) -> Outcome<Self> {
        unsafe { Self::uninitialized(stream, length) }
    }

    /// As [`Self::from_host`].
    pub unsafe fn from_host_async_unchecked(stream: &CudaStream, data: &[T]) -> Outcome<Self> {
        Self::from_host(stream, data)
    }

    /// As [`Self::copy_from_host`].
    pub unsafe fn copy_from_host_async_unchecked(&mut self, stream: &CudaStream, data: &[T]) -> Outcome<()> {
        self.copy_from_host(stream, data)
    }

    /// Makes a buffer, and enqueues a copy to it.
    pub unsafe fn from_pinned_host(stream: &CudaStream, data: &PinnedHostBuffer<T>) -> Outcome<Self> {
        let mut buffer = unsafe { Self::uninitialized(stream, data.len()) }?;
        buffer.copy_from_pinned_host_async(stream, data)?;
        Ok(buffer)
    }

    /// Waits for the stream.
    pub fn copy_to_pinned_host(&self, stream: &CudaStream, data: &mut PinnedHostBuffer<T>) -> Outcome<()> {
        self.copy_to_pinned_host_async(stream, data)?;
        stream.synchronize()
    }

    /// As [`Self::copy_from_device`].
    pub fn copy_from_device_async(&mut self, source: &Self, stream: &CudaStream) -> Outcome<()> {
        self.copy_from_device(stream, source.slice(..))
    }

    /// As [`Self::fill_zeros`].
    pub fn zero_async(&mut self, stream: &CudaStream) -> Outcome<()> {
        self.fill_zeros(stream)
    }

    /// As `drop`, which frees the memory in the order of the streams that have used it.
    pub unsafe fn drop_async(self, _stream: &CudaStream) -> Outcome<()> {
        Ok(())
    }
}
