//! Arrays in a device's memory, and views of their parts.

use super::allocation::Allocation;
use super::raw::{Place, RawDeviceBuffer};
use crate::DeviceCopy;
use crate::host::error::{DriverError, check, refused};
use crate::host::launch::slices::{KernelSliceArg, KernelSliceArgMut, Region};
use crate::host::{CudaContext, CudaStream, memory, sys};
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

/// An array that a device holds. Dropping it frees the memory once all work on it has ended.
pub struct DeviceBuffer<T> {
    pub(crate) storage: RawDeviceBuffer,
    pub(crate) address: u64,
    pub(crate) length: usize,
    element: PhantomData<T>,
}

/// A part of a [`DeviceBuffer`], for reading.
#[derive(Clone, Copy)]
pub struct DeviceView<'a, T> {
    pub(crate) storage: &'a RawDeviceBuffer,
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(super) element: PhantomData<&'a [T]>,
}

/// A part of a [`DeviceBuffer`], for writing.
pub struct DeviceViewMut<'a, T> {
    pub(crate) storage: &'a RawDeviceBuffer,
    pub(crate) address: u64,
    pub(crate) length: usize,
    element: PhantomData<&'a mut [T]>,
}

/// A type that any bits are a value of: a [`DeviceCopy`] type, an atomic number, or an array of those.
///
/// # Safety
/// Every bit pattern must be a value of the type.
pub unsafe trait PlainData {}

unsafe impl<T: DeviceCopy> PlainData for T {}

impl<T: Copy> DeviceBuffer<T> {
    /// Takes any `Copy` type, such as another crate's `Complex64` or `Vec3`. The compiler refuses a kernel whose
    /// elements hold references, so what comes back from the device is always a value of the type.
    pub fn from_host(stream: &CudaStream, data: &[T]) -> Result<Self, DriverError> {
        let mut buffer = unsafe { Self::uninitialized(stream, data.len()) }?;
        buffer.copy_from_host(stream, data)?;
        Ok(buffer)
    }

    pub fn zeroed(stream: &CudaStream, length: usize) -> Result<Self, DriverError>
    where
        T: DeviceCopy,
    {
        let mut buffer = unsafe { Self::uninitialized(stream, length) }?;
        buffer.fill_zeros(stream)?;
        Ok(buffer)
    }

    /// As [`Self::zeroed`], for a type that `bytemuck` vouches for.
    #[cfg(feature = "bytemuck")]
    pub fn zeroed_pod(stream: &CudaStream, length: usize) -> Result<Self, DriverError>
    where
        T: bytemuck::Zeroable,
    {
        let mut buffer = unsafe { Self::uninitialized(stream, length) }?;
        buffer.fill_zeros_pod(stream)?;
        Ok(buffer)
    }

    /// # Safety
    /// No element may be read before it is written.
    pub unsafe fn uninitialized(stream: &CudaStream, length: usize) -> Result<Self, DriverError> {
        let bytes = bytes_for::<T>(length)?;
        let allocation = Allocation::new(stream, bytes)?;
        Ok(unsafe { Self::from_allocation(allocation.address(), length, allocation) })
    }
}

impl<T> DeviceBuffer<T> {
    /// Takes over memory from [`memory::malloc_async`].
    ///
    /// # Safety
    /// It must hold `length` values. Nothing else may use or free it, but for work that is already on the stream `place`.
    pub unsafe fn from_raw_parts(address: sys::CUdeviceptr, length: usize, place: impl Place) -> Self {
        unsafe { Self::from_allocation(address, length, Allocation::adopt(&place.stream(), address)) }
    }

    /// # Safety
    /// The elements must lie within the allocation, and be reachable through no other value.
    #[doc(hidden)]
    pub unsafe fn from_allocation(address: u64, length: usize, allocation: Arc<Allocation>) -> Self {
        let storage = unsafe { RawDeviceBuffer::within(allocation, address, length * size_of::<T>()) };
        Self { storage, address, length, element: PhantomData }
    }

    /// The same memory as another type. Panics unless that has the same size and alignment.
    #[track_caller]
    pub fn cast_elem<A: PlainData>(self) -> DeviceBuffer<A> {
        unsafe { self.retyped() }
    }

    /// # Safety
    /// Each element must be a value of `A`.
    #[track_caller]
    pub(super) unsafe fn retyped<A>(self) -> DeviceBuffer<A> {
        let layout = |size, alignment| format!("{size} bytes aligned to {alignment}");
        let (from, to) = (layout(size_of::<T>(), align_of::<T>()), layout(size_of::<A>(), align_of::<A>()));
        assert!(from == to, "`cast_elem` cannot make elements of {from} into elements of {to}");
        unsafe { DeviceBuffer::from_allocation(self.address, self.length, self.storage.allocation) }
    }

    /// Whether it holds a whole number of `A`, and is aligned for them.
    pub fn can_cast_chunks<A: Copy>(&self) -> bool {
        let size = size_of::<A>();
        size != 0 && self.num_bytes().is_multiple_of(size) && self.address.is_multiple_of(align_of::<A>() as u64)
    }

    /// The same memory as elements of another size, if [`Self::can_cast_chunks`].
    pub fn cast_chunks<A: DeviceCopy>(self) -> Result<DeviceBuffer<A>, Self> {
        unsafe { self.reinterpret() }
    }

    /// As [`Self::cast_chunks`], to a type that `bytemuck` vouches for.
    #[cfg(feature = "bytemuck")]
    pub fn cast_pod<A: bytemuck::AnyBitPattern>(self) -> Result<DeviceBuffer<A>, Self> {
        unsafe { self.reinterpret() }
    }

    /// # Safety
    /// Every bit pattern must be a value of `A`.
    unsafe fn reinterpret<A: Copy>(self) -> Result<DeviceBuffer<A>, Self> {
        if !self.can_cast_chunks::<A>() {
            return Err(self);
        }
        let length = self.num_bytes() / size_of::<A>();
        Ok(unsafe { DeviceBuffer::from_allocation(self.address, length, self.storage.allocation) })
    }
}

/// The address and the length of a range of elements.
#[track_caller]
fn part<T>(address: u64, length: usize, range: impl RangeBounds<usize>) -> (u64, usize) {
    let past = |index: &usize| index.saturating_add(1);
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => past(start),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => past(end),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => length,
    };
    assert!(start <= end && end <= length, "the range {start}..{end} is outside a buffer of length {length}");
    (address + (start * size_of::<T>()) as u64, end - start)
}

pub(super) fn bytes_for<T>(length: usize) -> Result<usize, DriverError> {
    let bytes = length.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| refused(format!("a buffer of {length} elements is too large")))
}

pub(super) fn require_length(device: usize, other: usize) -> Result<(), DriverError> {
    if device == other { Ok(()) } else { Err(refused(format!("cannot copy between {device} elements and {other}"))) }
}

macro_rules! readable {
    ($($kind:ty),*) => {$(
        impl<T> $kind {
            pub fn len(&self) -> usize {
                self.length
            }

            pub fn is_empty(&self) -> bool {
                self.length == 0
            }

            pub fn num_bytes(&self) -> usize {
                self.length * size_of::<T>()
            }

            pub fn context(&self) -> &Arc<CudaContext> {
                self.storage.context()
            }

            /// The caller must order the work that uses this address. Freeing the buffer will wait for the whole device.
            pub fn cu_deviceptr(&self) -> sys::CUdeviceptr {
                self.allocation().expose();
                self.address
            }

            #[doc(hidden)]
            pub fn allocation(&self) -> &Arc<Allocation> {
                &self.storage.allocation
            }

            /// The memory of the whole buffer.
            pub fn storage(&self) -> &RawDeviceBuffer {
                &self.storage
            }

            /// Panics if the range is out of bounds.
            #[track_caller]
            pub fn slice(&self, range: impl RangeBounds<usize>) -> DeviceView<'_, T> {
                let (address, length) = part::<T>(self.address, self.length, range);
                DeviceView { storage: self.storage(), address, length, element: PhantomData }
            }
        }

        impl<T: Copy> $kind {
            /// Waits for the stream.
            pub fn to_host_vec(&self, stream: &CudaStream) -> Result<Vec<T>, DriverError> {
                let mut data = Vec::with_capacity(self.length);
                unsafe {
                    read_back(stream, self.allocation(), data.as_mut_ptr() as u64, self.address, self.num_bytes())?;
                    data.set_len(self.length);
                }
                Ok(data)
            }

            /// Waits for the stream.
            pub fn copy_to_host(&self, stream: &CudaStream, data: &mut [T]) -> Result<(), DriverError> {
                require_length(self.length, data.len())?;
                unsafe { read_back(stream, self.allocation(), data.as_mut_ptr() as u64, self.address, self.num_bytes()) }
            }
        }

        unsafe impl<T> KernelSliceArg<T> for $kind {
            #[inline]
            fn region(&self) -> Region<'_> {
                unsafe { Region::device::<T>(self.allocation(), self.address, self.length) }
            }
        }

        impl<T> std::fmt::Debug for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "[{}; {}] at {:#x} on {:?}", std::any::type_name::<T>(), self.length, self.address, self.context())
            }
        }
    )*};
}
readable!(DeviceBuffer<T>, DeviceView<'_, T>, DeviceViewMut<'_, T>);

macro_rules! writable {
    ($($kind:ty),*) => {$(
        impl<T> $kind {
            /// Panics if the range is out of bounds.
            #[track_caller]
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
                let (address, length) = part::<T>(self.address, self.length, range);
                DeviceViewMut { storage: self.storage(), address, length, element: PhantomData }
            }

            /// Panics if `middle` is past the end.
            #[track_caller]
            pub fn split_at_mut(&mut self, middle: usize) -> (DeviceViewMut<'_, T>, DeviceViewMut<'_, T>) {
                let (before, after) = (part::<T>(self.address, self.length, ..middle), part::<T>(self.address, self.length, middle..));
                let view = |(address, length)| DeviceViewMut { storage: self.storage(), address, length, element: PhantomData };
                (view(before), view(after))
            }
        }

        impl<T: Copy> $kind {
            /// `data` has been read when this returns.
            pub fn copy_from_host(&mut self, stream: &CudaStream, data: &[T]) -> Result<(), DriverError> {
                require_length(self.length, data.len())?;
                unsafe { upload(stream, self.allocation(), self.address, data.as_ptr() as u64, self.num_bytes()) }
            }

            pub fn copy_from_device(&mut self, stream: &CudaStream, source: DeviceView<'_, T>) -> Result<(), DriverError> {
                require_length(self.length, source.length)?;
                let (to, from, bytes) = (self.address, source.address, self.num_bytes());
                let uses = [(self.allocation(), true), (source.allocation(), false)];
                stream.transfer(&uses, move |stream| unsafe { memory::memcpy_dtod_async(to, from, bytes, stream) })
            }

            pub fn fill_zeros(&mut self, stream: &CudaStream) -> Result<(), DriverError> where T: DeviceCopy {
                unsafe { self.clear(stream) }
            }

            /// As `fill_zeros`, for a type that `bytemuck` vouches for.
            #[cfg(feature = "bytemuck")]
            pub fn fill_zeros_pod(&mut self, stream: &CudaStream) -> Result<(), DriverError> where T: bytemuck::Zeroable {
                unsafe { self.clear(stream) }
            }

            /// # Safety
            /// Zeros must be a value of `T`.
            unsafe fn clear(&mut self, stream: &CudaStream) -> Result<(), DriverError> {
                let (to, bytes) = (self.address, self.num_bytes());
                stream.transfer(&[(self.allocation(), true)], move |stream| unsafe { memory::memset_d8_async(to, 0, bytes, stream) })
            }
        }

        unsafe impl<T> KernelSliceArgMut<T> for $kind {
            #[inline]
            fn region_mut(&mut self) -> Region<'_> {
                Self::region(self)
            }
        }
    )*};
}
writable!(DeviceBuffer<T>, DeviceViewMut<'_, T>);

unsafe fn upload(
    stream: &CudaStream,
    allocation: &Arc<Allocation>,
    to: u64,
    from: u64,
    bytes: usize,
) -> Result<(), DriverError> {
    let copy = move |stream| unsafe { memory::memcpy_htod_async(to, from as *const u8, bytes, stream) };
    let entered = stream.enter_unrecorded("a copy from the host")?;
    stream.transfer_entered(&[(allocation, true)], copy)?;
    drop(entered);
    // The driver reads pinned memory later, and a slice may be pinned. A recording that has begun since has waited for
    // the stream itself.
    stream.as_cudarc().and_then(|_| stream.wait_for_work().ok()).map_or(Ok(()), check)
}

unsafe fn read_back(
    stream: &CudaStream,
    allocation: &Arc<Allocation>,
    to: u64,
    from: u64,
    bytes: usize,
) -> Result<(), DriverError> {
    let copy = move |stream| unsafe { memory::memcpy_dtoh_async(to as *mut u8, from, bytes, stream) };
    let entered = stream.enter_unrecorded("a copy to the host")?;
    let copied = stream.transfer_entered(&[(allocation, false)], copy);
    drop(entered);
    stream.synchronize().and(allocation.context().take_failure()).and(copied)
}
