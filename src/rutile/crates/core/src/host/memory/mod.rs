//! The driver's memory calls, on any device. Sizes are in bytes.
//!
//! # Safety
//! The stream must be alive, and on a GPU its context must be current. Memory must be valid, and free of conflicting
//! work, until the stream has done with it.
#![allow(clippy::missing_safety_doc)]

pub(crate) mod allocation;
pub(crate) mod buffer;
#[doc(hidden)]
pub mod curand;
pub(crate) mod dtype;
pub(crate) mod interop;
mod other_names;
pub(crate) mod pinned;
pub(crate) mod pool;
pub(crate) mod raw;
pub(crate) mod transfers;
#[doc(hidden)]
pub mod vmm;

use crate::host::driver::{queries::ask, stream::CPU_STREAM, vulkan};
use crate::host::error::{DriverError, IntoResult, check, fetch};
use crate::host::sys::{self, CUdeviceptr, CUstream};
use cudarc::driver::sys as driver;

/// As a GPU's allocations have.
const ALIGNMENT: usize = 256;

fn out_of_memory(bytes: usize) -> DriverError {
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY, format!("cannot allocate {bytes} bytes"))
}

/// Makes a driver call that allocates, and names the size if there is no room.
fn allocated(bytes: usize, allocate: impl FnOnce(*mut u64) -> driver::CUresult) -> Result<u64, DriverError> {
    let is_full = |error: &DriverError| error.0 == sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY;
    unsafe { fetch(allocate) }.map_err(|error| if is_full(&error) { out_of_memory(bytes) } else { error })
}

pub unsafe fn malloc_async(stream: CUstream, bytes: usize) -> Result<CUdeviceptr, DriverError> {
    if let Some(device) = vulkan::of_stream(stream) {
        return device.allocate(bytes);
    }
    if stream == CPU_STREAM {
        return pool::allocate_on_cpu(bytes, None);
    }
    allocated(bytes, |address| unsafe { driver::cuMemAllocAsync(address, bytes.max(1), stream) })
}

pub unsafe fn free_async(address: CUdeviceptr, stream: CUstream) -> Result<(), DriverError> {
    if let Some(device) = vulkan::of_stream(stream) {
        return device.free(address);
    }
    if stream != CPU_STREAM {
        return check(unsafe { driver::cuMemFreeAsync(address, stream) });
    }
    unsafe { pool::free_on_cpu(address) };
    Ok(())
}

pub unsafe fn memcpy_htod_async<T>(
    to: CUdeviceptr,
    from: *const T,
    bytes: usize,
    stream: CUstream,
) -> Result<(), DriverError> {
    let on_vulkan = |device: &dyn vulkan::Device| unsafe { device.upload(to, from.cast(), bytes) };
    unsafe {
        copy(to, from as _, bytes, stream, || driver::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream), on_vulkan)
    }
}

pub unsafe fn memcpy_dtoh_async<T>(
    to: *mut T,
    from: CUdeviceptr,
    bytes: usize,
    stream: CUstream,
) -> Result<(), DriverError> {
    let on_vulkan = |device: &dyn vulkan::Device| unsafe { device.download(to.cast(), from, bytes) };
    unsafe {
        copy(to as _, from, bytes, stream, || driver::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream), on_vulkan)
    }
}

pub unsafe fn memcpy_dtod_async(
    to: CUdeviceptr,
    from: CUdeviceptr,
    bytes: usize,
    stream: CUstream,
) -> Result<(), DriverError> {
    let on_vulkan = |device: &dyn vulkan::Device| device.copy(to, from, bytes);
    unsafe { copy(to, from, bytes, stream, || driver::cuMemcpyDtoDAsync_v2(to, from, bytes, stream), on_vulkan) }
}

pub unsafe fn memset_d8_async(to: CUdeviceptr, value: u8, bytes: usize, stream: CUstream) -> Result<(), DriverError> {
    if let Some(device) = vulkan::of_stream(stream) {
        return if bytes == 0 { Ok(()) } else { device.fill(to, value, bytes) };
    }
    if stream != CPU_STREAM {
        return check(unsafe { driver::cuMemsetD8Async(to, value, bytes, stream) });
    }
    unsafe { (to as *mut u8).write_bytes(value, bytes) };
    Ok(())
}

/// This and the functions below are for the device that `CudaContext::new` opens.
pub unsafe fn malloc_sync(bytes: usize) -> Result<CUdeviceptr, DriverError> {
    unsafe { ask(|address| sys::cuMemAlloc_v2(address, bytes.max(1))) }
}

pub unsafe fn free_sync(address: CUdeviceptr) -> Result<(), DriverError> {
    unsafe { sys::cuMemFree_v2(address) }.result()
}

pub unsafe fn memcpy_htod_sync<T>(to: CUdeviceptr, from: *const T, bytes: usize) -> Result<(), DriverError> {
    unsafe { sys::cuMemcpyHtoD_v2(to, from.cast(), bytes) }.result()
}

/// Allocates pinned host memory.
pub unsafe fn malloc_host(bytes: usize) -> Result<*mut std::ffi::c_void, DriverError> {
    unsafe { ask(|address| sys::cuMemAllocHost_v2(address, bytes.max(1))) }
}

pub unsafe fn free_host(address: *mut std::ffi::c_void) -> Result<(), DriverError> {
    unsafe { sys::cuMemFreeHost(address) }.result()
}

unsafe fn copy(
    to: u64,
    from: u64,
    bytes: usize,
    stream: CUstream,
    on_gpu: impl Fn() -> driver::CUresult,
    on_vulkan: impl Fn(&dyn vulkan::Device) -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    match bytes {
        0 => {}
        _ if stream == CPU_STREAM => unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) },
        _ => vulkan::of_stream(stream).map_or_else(|| check(on_gpu()), on_vulkan)?,
    }
    Ok(())
}
