//! Device memory that something else owns.

use cuda_core::sys::CUdeviceptr;
use std::marker::PhantomData;

pub use cuda_core::{DeviceAllocation, RawDeviceBuffer as DeviceBuffer};

/// A bare address, for a `*mut T` of an `unsafe` kernel. It keeps nothing alive and orders nothing.
#[derive(Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct DevicePointer<T> {
    pub dptr: CUdeviceptr,
    element: PhantomData<fn() -> T>,
}

impl<T> Clone for DevicePointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePointer<T> {}
unsafe impl<T> cuda_core::DeviceCopy for DevicePointer<T> {}

impl<T> DevicePointer<T> {
    /// # Safety
    /// The address must be one of `T`s on the device where it is used.
    pub unsafe fn from_cu_deviceptr(address: CUdeviceptr) -> Self {
        Self { dptr: address, element: PhantomData }
    }

    pub fn cu_deviceptr(&self) -> CUdeviceptr {
        self.dptr
    }
}
