//! Buffers pass between cudarc and us with no copy, by value or by reference.

use super::allocation::Allocation;
use crate::host::driver::stream::Queue;
use crate::host::error::{DriverError, refused};
use crate::host::launch::slices::{KernelSliceArg, KernelSliceArgMut, Region, Source};
use crate::host::{CudaStream, DeviceBuffer, DeviceView, DeviceViewMut};
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

impl<T> DeviceBuffer<T> {
    /// Takes over a buffer of cudarc's.
    pub fn from_cudarc(buffer: CudaSlice<T>) -> Result<Self, DriverError> {
        let (stream, length) = (CudaStream::from_cudarc(buffer.stream())?, buffer.len());
        Ok(unsafe { Self::from_raw_parts(buffer.leak(), length, &stream) })
    }

    /// Hands the memory to cudarc, as a buffer of `stream`. A failure gives it back.
    pub fn into_cudarc(mut self, stream: &CudaStream) -> Result<CudaSlice<T>, (Self, DriverError)> {
        match gpu_queue(stream, self.context()).and_then(|queue| Ok((queue, self.release(stream)?))) {
            Ok((queue, address)) => Ok(unsafe { queue.upgrade_device_ptr(address, self.length) }),
            Err(error) => Err((self, error)),
        }
    }
}

fn gpu_queue<'a>(stream: &'a CudaStream, context: &crate::host::CudaContext) -> Result<&'a Queue, DriverError> {
    stream.context().require_same(context, "the buffer")?;
    stream.refuse_if_recording("another library's use of a buffer")?;
    stream.as_cudarc().ok_or_else(|| refused(format!("cudarc cannot use {:?}'s memory", stream.context())))
}

/// A buffer, lent to cuBLAS or to anything else that takes cudarc's buffers.
pub struct Lent<B> {
    view: B,
    queue: Queue,
}

macro_rules! lendable {
    (mut $($kind:ty),*) => {$(
        impl<T> $kind {
            /// The same memory, as cudarc's traits take it. Fails on the CPU device.
            pub fn as_cudarc_mut(&mut self, stream: &CudaStream) -> Result<Lent<DeviceViewMut<'_, T>>, DriverError> {
                Ok(Lent { queue: gpu_queue(stream, self.context())?.clone(), view: self.slice_mut(..) })
            }
        }
    )*};
    ($($kind:ty),*) => {$(
        impl<T> $kind {
            /// The same memory, as cudarc's traits take it. Fails on the CPU device.
            pub fn as_cudarc(&self, stream: &CudaStream) -> Result<Lent<DeviceView<'_, T>>, DriverError> {
                Ok(Lent { queue: gpu_queue(stream, self.context())?.clone(), view: self.slice(..) })
            }
        }
    )*};
}
lendable!(DeviceBuffer<T>, DeviceView<'_, T>, DeviceViewMut<'_, T>);
lendable!(mut DeviceBuffer<T>, DeviceViewMut<'_, T>);

/// Orders the work of `user`. If that is not the stream that the buffer was lent for, the host waits before and after it.
fn borrow<'a>(
    allocation: &Allocation,
    queue: &Queue,
    user: &'a cudarc::driver::CudaStream,
    writes: bool,
) -> SyncOnDrop<'a> {
    let claimed = allocation.context().bind_to_thread().and_then(|()| allocation.lend(queue, writes));
    let is_ours = user.cu_stream() == queue.cu_stream();
    if claimed.is_err() || !is_ours {
        user.context().record_err(queue.context().synchronize());
    }
    SyncOnDrop::Sync((!is_ours).then_some(user))
}

macro_rules! lent {
    ($($view:ident),*) => {$(
        impl<T> DeviceSlice<T> for Lent<$view<'_, T>> {
            fn len(&self) -> usize {
                self.view.len()
            }

            fn stream(&self) -> &Queue {
                &self.queue
            }
        }

        impl<T> DevicePtr<T> for Lent<$view<'_, T>> {
            fn device_ptr<'a>(&'a self, user: &'a cudarc::driver::CudaStream) -> (u64, SyncOnDrop<'a>) {
                (self.view.address, borrow(self.view.allocation(), &self.queue, user, false))
            }
        }
    )*};
}
lent!(DeviceView, DeviceViewMut);

impl<T> DevicePtrMut<T> for Lent<DeviceViewMut<'_, T>> {
    fn device_ptr_mut<'a>(&'a mut self, user: &'a cudarc::driver::CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.view.address, borrow(self.view.allocation(), &self.queue, user, true))
    }
}

macro_rules! arguments {
    (mut $($kind:ty),*) => {$(
        unsafe impl<T> KernelSliceArgMut<T> for $kind {
            fn region_mut(&mut self) -> Region<'_> {
                let (queue, length) = (self.stream().clone(), self.len());
                // SAFETY: the buffer keeps its stream alive, and is borrowed for as long as the guard lives.
                let (address, guard) = self.device_ptr_mut(unsafe { &*std::sync::Arc::as_ptr(&queue) });
                Region::of::<T>(Source::Cudarc(queue, guard), address, length)
            }
        }
    )*};
    ($($kind:ty),*) => {$(
        unsafe impl<T> KernelSliceArg<T> for $kind {
            fn region(&self) -> Region<'_> {
                let (address, guard) = self.device_ptr(self.stream());
                Region::of::<T>(Source::Cudarc(self.stream().clone(), guard), address, self.len())
            }
        }
    )*};
}
arguments!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
arguments!(mut CudaSlice<T>, CudaViewMut<'_, T>);
