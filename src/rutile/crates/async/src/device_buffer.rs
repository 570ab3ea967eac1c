//! Device memory that something else owns.

use cuda_core::sys::CUdeviceptr;
use std::marker::PhantomData;

/// Another library's allocation, which a tensor can keep alive.
///
/// # Safety
/// The `len_bytes` bytes from `device_ptr` must be allocated on the device `device_id` for as long as the value lives.
pub unsafe trait DeviceAllocation: Send + Sync + 'static {
    fn device_ptr(&self) -> CUdeviceptr;
    fn len_bytes(&self) -> usize;
    fn device_id(&self) -> usize;
}

/// A bare address, for a `*mut T` of an `unsafe` kernel. It keeps nothing alive and orders nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DevicePointer<T> {
    address: CUdeviceptr,
    element: PhantomData<fn() -> T>,
}

impl<T> DevicePointer<T> {
    /// # Safety
    /// The address must be one of `T`s on the device where it is used.
    pub unsafe fn from_cu_deviceptr(address: CUdeviceptr) -> Self {
        Self { address, element: PhantomData }
    }

    pub fn cu_deviceptr(&self) -> CUdeviceptr {
        self.address
    }
}
