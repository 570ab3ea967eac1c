//! cutile-rs's names for what is here. Its memory calls count elements, and panic if the driver fails.
//!
//! # Safety
//! As for [`memory`].
#![allow(clippy::missing_safety_doc)]

use super::error::{DriverError, fetch, refused};
use super::sys::{CUdevice, CUdeviceptr};
use super::{CudaContext, CudaFunction, CudaModule, CudaStream, driver::context, memory, sys};
use cudarc::driver::sys as driver;
use std::sync::Arc;

pub type Context = CudaContext;
pub type Event = super::CudaEvent;
pub type DeviceBufferView<'a, T> = super::DeviceView<'a, T>;
pub type Device = CudaContext;
pub type Stream = CudaStream;
pub type Module = CudaModule;
pub type Function = CudaFunction;

impl CudaContext {
    /// The device of another library's context, which must be the GPU's primary one, as PyTorch's and CuPy's are.
    ///
    /// # Safety
    /// There is nothing to uphold; the function is `unsafe` as cutile-rs's is.
    #[track_caller]
    pub unsafe fn borrow_raw(context: *mut std::ffi::c_void, _device: CUdevice, ordinal: usize) -> Arc<Self> {
        let ours = succeed(Self::new(ordinal));
        assert!(ours.cu_ctx().cast() == context, "only the primary context of {ours:?} can be borrowed");
        ours
    }
}

impl CudaStream {
    pub fn device(&self) -> &Arc<CudaContext> {
        self.context()
    }

    /// Another library's stream, which is never destroyed from here. Panics on the CPU device.
    ///
    /// # Safety
    /// It must be a stream of `device`, and outlive every buffer that it has worked on.
    #[track_caller]
    pub unsafe fn borrow_raw(stream: *mut std::ffi::c_void, device: &Arc<CudaContext>) -> Arc<Self> {
        let context = device.as_cudarc().expect("only a GPU has streams to borrow");
        Self::wrap(device, Some(unsafe { context.wrap_borrowed_stream(stream.cast()) }))
    }
}

/// In kHz.
pub unsafe fn get_device_clock_rate(device: CUdevice) -> Result<i32, DriverError> {
    if !context::uses_gpu()? {
        return Err(refused("the CPU device has no clock rate"));
    }
    let name = driver::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
    unsafe { fetch(|rate| driver::cuDeviceGetAttribute(rate, name, device)) }
}

#[track_caller]
fn succeed<T>(result: Result<T, DriverError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn on<T>(stream: &Stream, call: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> T {
    succeed(stream.context().bind_to_thread().and_then(|()| call(stream.cu_stream())))
}

#[track_caller]
pub unsafe fn malloc_async(bytes: usize, stream: &Stream) -> CUdeviceptr {
    on(stream, |stream| unsafe { memory::malloc_async(stream, bytes) })
}

#[track_caller]
pub unsafe fn free_async(address: CUdeviceptr, stream: &Stream) {
    on(stream, |stream| unsafe { memory::free_async(address, stream) })
}

#[track_caller]
pub unsafe fn memcpy_htod_async<T>(to: CUdeviceptr, from: *const T, count: usize, stream: &Stream) {
    on(stream, |stream| unsafe { memory::memcpy_htod_async(to, from, count * size_of::<T>(), stream) })
}

#[track_caller]
pub unsafe fn memcpy_dtoh_async<T>(to: *mut T, from: CUdeviceptr, count: usize, stream: &Stream) {
    on(stream, |stream| unsafe { memory::memcpy_dtoh_async(to, from, count * size_of::<T>(), stream) })
}

#[track_caller]
pub unsafe fn memcpy_dtod_async<T>(to: CUdeviceptr, from: CUdeviceptr, count: usize, stream: &Stream) {
    on(stream, |stream| unsafe { memory::memcpy_dtod_async(to, from, count * size_of::<T>(), stream) })
}
