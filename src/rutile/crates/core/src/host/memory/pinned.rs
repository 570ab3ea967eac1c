//! Page-locked host memory, which a GPU copies while the host and other streams carry on.

use super::allocation::Allocation;
use super::buffer::{bytes_for, require_length};
use crate::DeviceCopy;
use crate::host::driver::stream::CPU_STREAM;
use crate::host::error::{DriverError, check, fetch};
use crate::host::{CudaContext, CudaEvent, CudaStream, DeviceBuffer, DeviceView, DeviceViewMut, lock, memory, sys};
use cudarc::driver::sys as driver;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

/// An array in pinned host memory. It is used as a slice, and any such use first waits for the copies that it conflicts
/// with.
pub struct PinnedHostBuffer<T> {
    context: Arc<CudaContext>,
    /// What was allocated, which may begin before the elements if they are aligned to more.
    start: *mut u8,
    address: *mut T,
    length: usize,
    /// The end of each copy that may still run, with whether it writes this buffer.
    copies: Mutex<Vec<(CudaEvent, bool)>>,
}

unsafe impl<T: Send> Send for PinnedHostBuffer<T> {}
unsafe impl<T: Sync> Sync for PinnedHostBuffer<T> {}

impl<T: DeviceCopy> PinnedHostBuffer<T> {
    pub fn zeroed(context: &Arc<CudaContext>, length: usize) -> Result<Self, DriverError> {
        let bytes = bytes_for::<T>(length)? + align_of::<T>().saturating_sub(memory::ALIGNMENT);
        let pin = |address| unsafe { driver::cuMemHostAlloc(address, bytes.max(1), driver::CU_MEMHOSTALLOC_PORTABLE) };
        let start: *mut u8 = match context.gpu {
            Some(gpu) => gpu.aside(|| unsafe { fetch(pin) })?.cast(),
            None => unsafe { memory::malloc_async(CPU_STREAM, bytes) }? as _,
        };
        unsafe { start.write_bytes(0, bytes) };
        let address = start.map_addr(|at| at.next_multiple_of(align_of::<T>())).cast();
        Ok(Self { context: context.clone(), start, address, length, copies: Mutex::default() })
    }

    pub fn from_slice(context: &Arc<CudaContext>, data: &[T]) -> Result<Self, DriverError> {
        let mut buffer = Self::zeroed(context, data.len())?;
        buffer.copy_from_slice(data);
        Ok(buffer)
    }
}

impl<T> PinnedHostBuffer<T> {
    /// Unlike the slice's, it does not wait.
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
        &self.context
    }

    pub fn as_slice(&self) -> &[T] {
        self.wait(false);
        unsafe { std::slice::from_raw_parts(self.address, self.length) }
    }

    pub fn as_mut_slice(&mut self) -> &mut [T] {
        self.wait(true);
        unsafe { std::slice::from_raw_parts_mut(self.address, self.length) }
    }

    /// Waits for all its copies, and gives the panic of any kernel on their devices.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        lock(&self.copies).iter().try_for_each(|(end, _)| end.synchronize())
    }

    /// Waits for the copies that conflict with a use by the host. A kernel's panic stays for the next wait to give.
    fn wait(&self, writes: bool) {
        lock(&self.copies).retain(|(end, is_written)| {
            let conflicts = writes || *is_written;
            if conflicts && end.context().gpu.is_some_and(|gpu| gpu.bind().is_ok()) {
                unsafe { driver::cuEventSynchronize(end.cu_event()) }; // It fails only if the copy will never run.
            }
            !conflicts
        });
    }

    /// Enqueues a copy between this buffer and an allocation. `writes` says that this buffer is its destination.
    fn enqueue(
        &self,
        stream: &CudaStream,
        (allocation, writes): (&Arc<Allocation>, bool),
        copy: impl Fn(sys::CUstream) -> Result<(), DriverError> + Send + Sync + 'static,
    ) -> Result<(), DriverError> {
        stream.refuse_if_recording("a copy of pinned memory")?;
        let mut copies = lock(&self.copies);
        copies.retain(|(end, _)| {
            end.context().gpu.is_some() && check(unsafe { driver::cuEventQuery(end.cu_event()) }).is_err()
        });
        copies.iter().filter(|(_, is_written)| writes || *is_written).try_for_each(|(end, _)| stream.wait(end))?;
        let entered = stream.enter_unrecorded("a copy of pinned memory")?;
        stream.transfer_entered(&[(allocation, !writes)], copy)?;
        drop(entered);
        // Without an event the copy must end now. A recording that has begun since has waited for the stream itself.
        let end = stream.record_event(None).inspect_err(|_| _ = stream.as_cudarc().map(|_| stream.wait_for_work()))?;
        copies.push((end, writes));
        Ok(())
    }
}

impl<T> Deref for PinnedHostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.as_slice()
    }
}

impl<T> DerefMut for PinnedHostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.as_mut_slice()
    }
}

impl<T> std::fmt::Debug for PinnedHostBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PinnedHostBuffer([{}; {}] at {:?})", std::any::type_name::<T>(), self.length, self.address)
    }
}

impl<T> AsRef<[T]> for PinnedHostBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for PinnedHostBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> Drop for PinnedHostBuffer<T> {
    fn drop(&mut self) {
        self.wait(true);
        _ = match self.context.gpu {
            Some(gpu) => gpu.aside(|| check(unsafe { driver::cuMemFreeHost(self.start.cast()) })),
            None => unsafe { memory::free_async(self.start as _, CPU_STREAM) },
        };
    }
}

macro_rules! downloads {
    ($($kind:ty),*) => {$(
        impl<T: DeviceCopy> $kind {
            /// Enqueues a copy to the host, and does not wait for it.
            pub fn copy_to_pinned_host_async(&self, stream: &CudaStream, data: &mut PinnedHostBuffer<T>) -> Result<(), DriverError> {
                require_length(self.length, data.length)?;
                let (to, from, bytes) = (data.address as usize, self.address, self.num_bytes());
                let copy = move |stream| unsafe { memory::memcpy_dtoh_async(to as *mut u8, from, bytes, stream) };
                data.enqueue(stream, (self.allocation(), true), copy)
            }
        }
    )*};
}
downloads!(DeviceBuffer<T>, DeviceView<'_, T>, DeviceViewMut<'_, T>);

macro_rules! uploads {
    ($($kind:ty),*) => {$(
        impl<T: DeviceCopy> $kind {
            /// Enqueues a copy from the host, and does not wait for it.
            pub fn copy_from_pinned_host_async(&mut self, stream: &CudaStream, data: &PinnedHostBuffer<T>) -> Result<(), DriverError> {
                require_length(self.length, data.length)?;
                let (to, from, bytes) = (self.address, data.address as usize, self.num_bytes());
                let copy = move |stream| unsafe { memory::memcpy_htod_async(to, from as *const u8, bytes, stream) };
                data.enqueue(stream, (self.allocation(), false), copy)
            }
        }
    )*};
}
uploads!(DeviceBuffer<T>, DeviceViewMut<'_, T>);
