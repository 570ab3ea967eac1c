//! Device memory with no type of element, which buffers, tensors and other libraries share.

use super::allocation::Allocation;
use crate::host::error::{DriverError, refused};
use crate::host::sys::CUdeviceptr;
use crate::host::{CudaContext, CudaStream, DeviceBuffer, DeviceView};
use std::sync::Arc;

type Outcome<T> = Result<T, DriverError>;

/// Another library's allocation, which a buffer or a tensor can keep alive. Implement `context` or `device_id`.
///
/// # Safety
/// The `len_bytes` bytes from `device_ptr` must be allocated on that device for as long as the value lives.
pub unsafe trait DeviceAllocation: Send + Sync + 'static {
    fn device_ptr(&self) -> CUdeviceptr;
    fn len_bytes(&self) -> usize;

    fn context(&self) -> Arc<CudaContext> {
        self.device_id().stream().context().clone()
    }

    fn device_id(&self) -> usize {
        self.context().ordinal()
    }
}

/// Where memory from elsewhere is: a stream that has its earlier work, a context, or a device's number.
pub trait Place {
    /// Panics if there is no such device.
    #[doc(hidden)]
    fn stream(&self) -> Arc<CudaStream>;
}

impl Place for CudaStream {
    fn stream(&self) -> Arc<CudaStream> {
        Self::wrap(self.context(), self.queue.clone())
    }
}

impl Place for Arc<CudaStream> {
    fn stream(&self) -> Arc<CudaStream> {
        self.clone()
    }
}

impl Place for Arc<CudaContext> {
    fn stream(&self) -> Arc<CudaStream> {
        self.default_stream()
    }
}

impl Place for usize {
    fn stream(&self) -> Arc<CudaStream> {
        CudaContext::new(*self).expect("the device opens").default_stream()
    }
}

impl<P: Place> Place for &P {
    fn stream(&self) -> Arc<CudaStream> {
        P::stream(self)
    }
}

/// A range of bytes on a device. Its clones share the memory, and what is known of the streams that use it.
#[derive(Clone)]
pub struct RawDeviceBuffer {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) address: u64,
    bytes: usize,
}

impl RawDeviceBuffer {
    /// # Safety
    /// The bytes must lie within the allocation.
    #[doc(hidden)]
    pub unsafe fn within(allocation: Arc<Allocation>, address: u64, bytes: usize) -> Self {
        Self { allocation, address, bytes }
    }

    #[doc(hidden)]
    #[inline]
    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// As [`Self::cu_deviceptr`], where no work will use the address.
    #[doc(hidden)]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Takes over memory from [`malloc_sync`](super::malloc_sync).
    ///
    /// # Safety
    /// It must have `bytes` bytes. Nothing else may use or free it, and earlier work on it must have ended.
    pub unsafe fn from_raw_parts(address: CUdeviceptr, bytes: usize, context: Arc<CudaContext>) -> Self {
        unsafe { Self::from_raw_parts_async(address, bytes, context.default_stream()) }
    }

    /// Takes over memory from [`malloc_async`](super::malloc_async).
    ///
    /// # Safety
    /// It must have `bytes` bytes. Nothing else may use or free it, but for work that is already on `stream`.
    pub unsafe fn from_raw_parts_async(address: CUdeviceptr, bytes: usize, stream: Arc<CudaStream>) -> Self {
        Self { allocation: unsafe { Allocation::adopt(&stream, address) }, address, bytes }
    }

    /// Borrows memory. Dropping the last value that shares it waits for our work on it.
    ///
    /// # Safety
    /// The memory must be valid until then, and the caller must order any other work on it.
    pub unsafe fn borrowed_from_raw_parts(address: CUdeviceptr, bytes: usize, context: Arc<CudaContext>) -> Self {
        Self { allocation: unsafe { Allocation::foreign(&context, address, Box::new(())) }, address, bytes }
    }

    /// The first `bytes` bytes of `owner`, which is kept until all our work on them has ended. Panics if it has fewer.
    #[track_caller]
    pub fn foreign(owner: Arc<dyn DeviceAllocation>, bytes: usize) -> Self {
        let (address, size) = (owner.device_ptr(), owner.len_bytes());
        assert!(bytes <= size, "a buffer of {bytes} bytes does not fit in an allocation of {size}");
        Self { allocation: unsafe { Allocation::foreign(&owner.context(), address, Box::new(owner)) }, address, bytes }
    }

    /// The caller must order the work that uses this address. Freeing the memory will wait for the whole device.
    pub fn cu_deviceptr(&self) -> CUdeviceptr {
        self.allocation.expose();
        self.address
    }

    pub fn len_bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline]
    pub fn context(&self) -> &Arc<CudaContext> {
        self.allocation.context()
    }

    pub fn device_id(&self) -> usize {
        self.context().ordinal()
    }

    /// The same for all parts of one allocation, and different for any other while it lives.
    pub fn allocation_id(&self) -> usize {
        Arc::as_ptr(&self.allocation).addr()
    }

    /// Whether no other buffer, tensor, lease or graph shares the allocation.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.allocation) == 1
    }

    pub fn slice_bytes(&self, offset: usize, bytes: usize) -> Outcome<Self> {
        Ok(Self { allocation: self.allocation.clone(), address: self.locate::<u8>(offset, bytes)?, bytes })
    }

    /// The address of `length` elements that start `offset` bytes in.
    fn locate<T>(&self, offset: usize, length: usize) -> Outcome<u64> {
        let (name, size) = (std::any::type_name::<T>(), self.bytes);
        let end = length.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_add(offset));
        if end.is_none_or(|end| end > size) {
            return Err(refused(format!("{length} of `{name}` from byte {offset} do not fit in {size} bytes")));
        }
        let address = self.address + offset as u64;
        match address.is_multiple_of(align_of::<T>() as u64) {
            true => Ok(address),
            false => Err(refused(format!("{address:#x} is not aligned for `{name}`"))),
        }
    }

    /// Puts the stream's next work after all work that conflicts with it on this memory. That work, such as another
    /// library's call, is then tracked as a launch is. `recording` says that it goes into a graph instead.
    pub fn acquire(&self, stream: &CudaStream, writes: bool, recording: bool) -> Outcome<AllocationLease> {
        stream.context().require_same(self.context(), "the buffer")?;
        let _entered = stream.context().enter()?;
        match &stream.queue {
            _ if stream.is_recording() => stream.claim(&self.allocation, writes)?,
            Some(queue) if !recording => self.allocation.lend(queue, writes)?,
            _ => {}
        }
        Ok(AllocationLease { storage: self.clone(), writes, recording })
    }
}

impl std::fmt::Debug for RawDeviceBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x} on {:?}", self.bytes, self.address, self.context())
    }
}

/// Keeps memory alive while work on it is being enqueued.
#[derive(Debug)]
pub struct AllocationLease {
    storage: RawDeviceBuffer,
    writes: bool,
    recording: bool,
}

impl AllocationLease {
    /// Says that the work is on `stream`. The memory is not freed before the stream has done it.
    pub fn retain_until_complete(self, stream: &CudaStream) -> Outcome<()> {
        self.storage.acquire(stream, self.writes, self.recording).map(drop)
    }
}

/// A type that is laid out as `Inner` is.
///
/// # Safety
/// The two must have one size and alignment, and each value of either must be a value of the other.
pub unsafe trait DeviceRepr<Inner>: Sized {}

unsafe impl<T: Copy> DeviceRepr<T> for std::num::Wrapping<T> {}

impl<T> DeviceBuffer<T> {
    pub fn into_storage(self) -> RawDeviceBuffer {
        self.storage
    }

    /// Fails unless the storage has room for `length` elements, and is aligned for them.
    ///
    /// # Safety
    /// It must hold values of `T`. No launch may take two buffers of this memory if it writes one of them.
    pub unsafe fn from_storage(storage: RawDeviceBuffer, length: usize) -> Outcome<Self> {
        Ok(unsafe { Self::from_allocation(storage.locate::<T>(0, length)?, length, storage.allocation) })
    }

    /// The same as [`Self::from_storage`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn from_storage_copy(storage: RawDeviceBuffer, length: usize) -> Outcome<Self> {
        unsafe { Self::from_storage(storage, length) }
    }

    /// Waits for all work on the memory, and gives it up for [`free_sync`](super::free_sync). Panics if the buffer does
    /// not own it alone.
    #[track_caller]
    pub fn into_raw_parts(mut self) -> (CUdeviceptr, usize, Arc<CudaContext>) {
        let stream = self.context().default_stream();
        let address = self.release(&stream).expect("the buffer owns its memory");
        stream.as_cudarc().inspect(|_| _ = stream.wait_for_work()); // A kernel's panic stays for the next wait.
        stream.context().vulkan.inspect(|device| _ = device.wait());
        (address, self.length, stream.context().clone())
    }

    /// Gives up the memory, which is then ready for work on `stream`.
    pub(crate) fn release(&mut self, stream: &CudaStream) -> Outcome<u64> {
        if self.address != self.storage.allocation.address() {
            return Err(refused("the buffer cannot be given away, because it is a part of another"));
        }
        self.storage.allocation.release(stream.queue.as_ref())
    }

    /// The same memory, as a type that wraps each element.
    pub fn wrap_elem<W: DeviceRepr<T>>(self) -> DeviceBuffer<W> {
        unsafe { self.retyped() }
    }

    /// The reverse of [`Self::wrap_elem`].
    pub fn peel_elem<I>(self) -> DeviceBuffer<I>
    where
        T: DeviceRepr<I>,
    {
        unsafe { self.retyped() }
    }
}

impl<'a, T> DeviceView<'a, T> {
    /// `length` elements that start `offset` bytes in. Fails unless they fit and are aligned.
    ///
    /// # Safety
    /// They must be values of `T`, and no launch that takes the view may write them.
    pub unsafe fn borrow_storage(storage: &'a RawDeviceBuffer, offset: usize, length: usize) -> Outcome<Self> {
        Ok(Self { storage, address: storage.locate::<T>(offset, length)?, length, element: std::marker::PhantomData })
    }
}
