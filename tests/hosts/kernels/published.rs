//! A crate of kernels, which `test_publishing.py` publishes.
#![forbid(unsafe_code)]

pub use {cuda_core, cutile};

use cuda_core::{CudaContext, DeviceBuffer, DriverError};
use cuda_device::{cuda_module, kernel, thread};
use std::ops::Mul;

const STEP: u32 = 10;

#[cuda_module]
pub mod kernels {
    use super::*;

    #[kernel]
    pub fn count(out: &mut [u32]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = i.get() as u32 * STEP + u32::from(cfg!(feature = "odd"));
        }
    }

    #[kernel]
    pub fn scale<T: Copy + Mul<Output = T>>(by: T, data: &mut [T]) {
        let i = thread::index_1d();
        if i < data.len() {
            data[i] = data[i] * by;
        }
    }
}

#[cutile::module]
pub mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn double<E: ElementType, const B: i32>(out: &mut Tensor<E, { [B] }>, x: &Tensor<E, { [-1] }>) {
        let tile = load_tile_like(x, out);
        out.store(tile + tile);
    }
}

/// ```
/// assert_eq!(published::counted(3).unwrap()[..2], [0, 20]);
/// ```
pub fn counted(length: usize) -> Result<Vec<u32>, DriverError> {
    let context = CudaContext::new(0)?;
    let (stream, module) = (context.default_stream(), kernels::load(&context)?);
    let mut out = DeviceBuffer::zeroed(&stream, length)?;
    module.count_auto(&stream, &mut out)?;
    module.scale_auto(&stream, 2, &mut out)?;
    out.to_host_vec(&stream)
}

pub fn scaled<T: Copy + Mul<Output = T>>(by: T, values: &[T]) -> Result<Vec<T>, DriverError> {
    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    let mut data = DeviceBuffer::from_host(&stream, values)?;
    kernels::load(&context)?.scale_auto(&stream, by, &mut data)?;
    data.to_host_vec(&stream)
}
