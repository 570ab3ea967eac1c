//! Prints the host's seconds for one launch: through a safe launcher, and through the driver alone.

use cuda_core::cudarc::driver::sys::{self, CUresult};
use cuda_core::{CudaContext, DeviceBuffer, DriverError};
use cuda_device::{cuda_module, kernel, thread};
use std::ptr::null_mut;
use std::time::Instant;

#[cuda_module]
mod kernels {
    use super::*;

    #[kernel]
    pub fn add(a: &[f32], b: &[f32], sums: &mut [f32]) {
        let i = thread::index_1d();
        if i < sums.len() {
            sums[i] += a[i] + b[i];
        }
    }
}

/// The same parameters, and nothing to do.
const BARE: &str = ".version 7.8\n.target sm_75\n.address_size 64
.visible .entry bare(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 d, .param .u64 e, .param .u64 f) { ret; }";

/// Few enough that the driver's queue never fills.
const BATCH: u32 = 200;
const ROUNDS: u32 = 201;

fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    let (stream, module) = (context.new_stream()?, kernels::load(&context)?);
    let (ones, mut sums) = (DeviceBuffer::from_host(&stream, &[1.0; 256])?, DeviceBuffer::zeroed(&stream, 256)?);
    let bare = context.load_module_from_ptx_src(BARE)?.load_function("bare")?;
    let mut word = 0u64;
    let mut parameters = [(&raw mut word).cast(); 6];

    let time = |launch: &mut dyn FnMut()| {
        let started = Instant::now();
        (0..BATCH).for_each(|_| launch());
        let seconds = started.elapsed().as_secs_f64() / f64::from(BATCH);
        stream.synchronize().map(|()| seconds)
    };
    for _ in 0..ROUNDS {
        let ours = time(&mut || module.add_auto(&stream, &ones, &ones, &mut sums).unwrap())?;
        let theirs = time(&mut || {
            let (function, handle, list) = (bare.cu_function(), stream.cu_stream(), parameters.as_mut_ptr());
            let status = unsafe { sys::cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, handle, list, null_mut()) };
            assert_eq!(status, CUresult::CUDA_SUCCESS);
        })?;
        println!("{ours} {theirs}");
    }
    assert_eq!(sums.to_host_vec(&stream)?, [(2 * BATCH * ROUNDS) as f32; 256]);
    Ok(())
}
