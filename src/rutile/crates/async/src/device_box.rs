//! cuda-oxide's owned device memory.

pub use crate::device_buffer::DevicePointer;
use cuda_core::__private::Region;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{DeviceBuffer, KernelSliceArg, KernelSliceArgMut, Place};
use std::ops::{Deref, DerefMut};

/// What a [`DeviceBox`] can hold.
pub trait Slice {
    type Element;
}

impl<T> Slice for [T] {
    type Element = T;
}

/// A [`DeviceBuffer`] that is made from an address.
#[derive(Debug)]
pub struct DeviceBox<S: Slice + ?Sized>(DeviceBuffer<S::Element>);

impl<T> DeviceBox<[T]> {
    /// Takes over memory from `cuda_core::memory::malloc_async`. Panics if there is no such device.
    ///
    /// # Safety
    /// It must hold `length` values, and nothing else may free it. The caller orders any work that uses its address.
    pub unsafe fn from_raw_parts(address: CUdeviceptr, length: usize, place: impl Place) -> Self {
        let buffer = unsafe { DeviceBuffer::from_raw_parts(address, length, place) };
        buffer.allocation().expose();
        Self(buffer)
    }

    pub fn device_id(&self) -> usize {
        self.context().ordinal()
    }

    pub fn from_buffer(buffer: DeviceBuffer<T>) -> Self {
        Self(buffer)
    }

    pub fn device_pointer(&self) -> DevicePointer<T> {
        unsafe { DevicePointer::from_cu_deviceptr(self.cu_deviceptr()) }
    }

    pub fn into_buffer(self) -> DeviceBuffer<T> {
        self.0
    }
}

impl<T> From<DeviceBuffer<T>> for DeviceBox<[T]> {
    fn from(buffer: DeviceBuffer<T>) -> Self {
        Self(buffer)
    }
}

impl<T> Deref for DeviceBox<[T]> {
    type Target = DeviceBuffer<T>;

    fn deref(&self) -> &DeviceBuffer<T> {
        &self.0
    }
}

impl<T> DerefMut for DeviceBox<[T]> {
    fn deref_mut(&mut self) -> &mut DeviceBuffer<T> {
        &mut self.0
    }
}

unsafe impl<T> KernelSliceArg<T> for DeviceBox<[T]> {
    fn region(&self) -> Region<'_> {
        self.0.region()
    }
}

unsafe impl<T> KernelSliceArgMut<T> for DeviceBox<[T]> {
    fn region_mut(&mut self) -> Region<'_> {
        self.0.region_mut()
    }
}
