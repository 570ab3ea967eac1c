//! cutile-rs's names for what is here. Its copies count elements. A call that gives no `Result` panics if the driver
//! fails.
//!
//! # Safety
//! As for [`memory`].
#![allow(clippy::missing_safety_doc)]

use super::driver::{context, queries::ask};
use super::error::{DriverError, fetch};
use super::sys::{CUdevice, CUdeviceptr};
use super::{CudaContext, CudaFunction, CudaModule, CudaStream, MemPool, memory, sys};
use cudarc::driver::sys as driver;
use std::sync::Arc;

pub type Context = CudaContext;
pub type Event = super::CudaEvent;
pub type DeviceBufferView<'a, T> = super::DeviceView<'a, T>;
pub type Device = CudaContext;
pub type Stream = CudaStream;
pub type Module = CudaModule;
pub type Function = CudaFunction;

/// A device and its primary context are one type here.
impl CudaContext {
    pub fn device(self: &Arc<Self>) -> Arc<Self> {
        self.clone()
    }

    pub fn primary_context(self: &Arc<Self>) -> Result<Arc<Self>, DriverError> {
        Ok(self.clone())
    }

    pub fn raw_device(ordinal: usize) -> Result<CUdevice, DriverError> {
        unsafe { ask(|device| sys::cuDeviceGet(device, ordinal.try_into().unwrap_or(i32::MAX))) }
    }
}

impl CudaStream {
    pub fn device(&self) -> &Arc<CudaContext> {
        self.context()
    }
}

/// The version of the driver's API that a GPU's context was made for.
pub unsafe fn api_version(context: sys::CUcontext) -> Result<u32, DriverError> {
    unsafe { ask(|version| sys::cuCtxGetApiVersion(context, version)) }
}

/// Such as `sm_90`.
pub unsafe fn get_device_sm_name(device: CUdevice) -> Result<String, DriverError> {
    let major = sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    let digit = |name| unsafe { ask(|value| sys::cuDeviceGetAttribute(value, name, device)) };
    Ok(format!("sm_{}{}", digit(major)?, digit(major + 1)?))
}

pub unsafe fn malloc_from_pool_async(
    bytes: usize,
    pool: &MemPool,
    stream: &Stream,
) -> Result<CUdeviceptr, DriverError> {
    pool.allocate(stream, bytes)
}

pub unsafe fn memset_d8_async(to: CUdeviceptr, value: u8, bytes: usize, stream: &Stream) -> Result<(), DriverError> {
    stream.context().bind_to_thread()?;
    unsafe { memory::memset_d8_async(to, value, bytes, stream.cu_stream()) }
}

/// In kHz.
pub unsafe fn get_device_clock_rate(device: CUdevice) -> Result<i32, DriverError> {
    if !context::uses_gpu()? {
        return Err(super::driver::queries::unsupported_by_default("clock rate"));
    }
    let name = driver::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
    unsafe { fetch(|rate| driver::cuDeviceGetAttribute(rate, name, device)) }
}

#[track_caller]
pub(crate) fn succeed<T>(result: Result<T, DriverError>) -> T {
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
