//! Declares the driver's common functions for `sys`. Each is looked up at its first call.

use super::cpu;
use super::stream::CPU_STREAM;
use crate::host::error::DriverError;
use crate::host::memory;
use std::any::Any;

pub fn find(name: &str) -> Option<u64> {
    cpu::Library::open(c"libcuda.so.1", libc::RTLD_LOCAL).ok()?.address(name)
}

pub fn is_cpu_stream(argument: &dyn Any) -> bool {
    argument.downcast_ref() == Some(&CPU_STREAM)
}

pub fn is_vulkan_stream(argument: &dyn Any) -> bool {
    argument.downcast_ref().copied().and_then(super::vulkan::of_stream).is_some()
}

macro_rules! model {
    () => {
        cudaError_enum_CUDA_ERROR_NOT_SUPPORTED
    };
    ($work:expr) => {{
        let done: Result<(), crate::DriverError> = $work;
        done.err().map_or(cudaError_enum_CUDA_SUCCESS, |error| error.0)
    }};
}

/// After `=>` stands what the CPU device does. It does not support the functions that have none.
macro_rules! functions {
    ($($name:ident($($argument:ident: $kind:ty),*) $(=> $on_cpu:expr)?;)*) => {$(
        #[allow(clippy::missing_safety_doc, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $kind),*) -> CUresult {
            static ADDRESS: std::sync::OnceLock<Option<u64>> = std::sync::OnceLock::new();
            type Function = unsafe extern "C" fn($($kind),*) -> CUresult;
            unsafe {
                match context::uses_gpu().map(|has_gpu| has_gpu $(&& !is_cpu_stream(&$argument))*) {
                    Ok(_) if crate::host::settings::pins_vulkan() $(|| super::functions::is_vulkan_stream(&$argument))* => model!(),
                    Ok(true) => match *ADDRESS.get_or_init(|| find(stringify!($name))) {
                        Some(address) => std::mem::transmute::<u64, Function>(address)($($argument),*),
                        None => cudaError_enum_CUDA_ERROR_NOT_FOUND,
                    },
                    Ok(false) => model!($($on_cpu)?),
                    Err(error) => error.0,
                }
            }
        }
    )*};
}

pub unsafe fn copy(to: u64, from: u64, bytes: usize) -> Result<(), DriverError> {
    cpu::alone(|| unsafe { memory::memcpy_dtod_async(to, from, bytes, CPU_STREAM) })
}

pub unsafe fn fill<T: Copy>(to: u64, value: T, count: usize) -> Result<(), DriverError> {
    cpu::alone(|| (0..count).for_each(|index| unsafe { (to as *mut T).add(index).write_unaligned(value) }));
    Ok(())
}

pub unsafe fn allocate(address: *mut u64, bytes: usize) -> Result<(), DriverError> {
    unsafe { memory::malloc_async(CPU_STREAM, bytes).map(|found| address.write(found)) }
}

pub unsafe fn free(address: u64) -> Result<(), DriverError> {
    unsafe { memory::free_async(address, CPU_STREAM) }
}

pub(super) use {functions, model};
