//! Prints the host's seconds for one launch, through a safe launcher and through the driver alone: first of a SIMT kernel,
//! and then of a Tile kernel.

use cuda_core::__private::{KernelMarker, Loaded, Program};
use cuda_core::cudarc::driver::sys::{self, CUresult};
use cuda_core::{CudaContext, DeviceBuffer};
use cuda_device::{cuda_module, kernel, thread};
use cutile::prelude::*;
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

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn accumulate(sums: &mut Tensor<f32, { [256] }>, x: &Tensor<f32, { [-1] }>) {
        let sum = sums.load() + load_tile_like(x, sums);
        sums.store(sum);
    }
}

/// Few enough that the driver's queue never fills.
const BATCH: u32 = 200;
const ROUNDS: u32 = 201;

fn main() -> Result<(), Error> {
    let context = CudaContext::new(0)?;
    let (stream, module) = (context.new_stream()?, kernels::load(&context)?);
    let (ones, mut sums) = (DeviceBuffer::from_host(&stream, &[1.0; 256])?, DeviceBuffer::zeroed(&stream, 256)?);
    let kernel = kernels::__add_CudaKernel::kernel()?;
    let bare = Loaded::get(&context, kernel, kernel.code_for(&context, "general")?)?;
    // Three slices, and the hidden extents.
    let words = [ones.cu_deviceptr(), 256, ones.cu_deviceptr(), 256, sums.cu_deviceptr(), 256, 256, 1, 1];

    let (x, mut y) = zip!(api::ones::<f32>(&[256]), api::zeros::<f32>(&[256])).sync_on(&stream)?;
    let mut all = Program::embedded()?.iter().flat_map(|program| &program.kernels);
    let kernel = all.find(|kernel| kernel.name == "tiles::accumulate").unwrap();
    let bare_tile = Loaded::get(&context, kernel, kernel.code_for(&context, "aligned")?)?;
    // Two tensors, and the grid.
    let [from, to] = [&x, &y].map(|tensor| tensor.device_pointer().cu_deviceptr());
    let tile_words = [to, 256, 1, 256, 0, from, 256, 1, 0, 0, 1, 1, 1];

    let time = |launch: &mut dyn FnMut()| {
        let started = Instant::now();
        (0..BATCH).for_each(|_| launch());
        let seconds = started.elapsed().as_secs_f64() / f64::from(BATCH);
        stream.synchronize().map(|()| seconds)
    };
    let time_bare = |loaded: &Loaded, threads: u32, words: &[u64]| {
        let mut parameters = Vec::from_iter(words.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()));
        let (function, handle, list) = (loaded.cu_function(), stream.cu_stream(), parameters.as_mut_ptr());
        time(&mut || {
            let status = unsafe { sys::cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, handle, list, null_mut()) };
            assert_eq!(status, CUresult::CUDA_SUCCESS);
        })
    };
    for _ in 0..ROUNDS {
        let ours = time(&mut || module.add_auto(&stream, &ones, &ones, &mut sums).unwrap())?;
        print!("{ours} {} ", time_bare(bare, 256, &words)?);
        // SAFETY: tensors order their own uses.
        let ours = time(&mut || unsafe {
            tiles::accumulate((&mut y).partition([256]), &x).async_on(&stream).unwrap();
        })?;
        println!("{ours} {}", time_bare(bare_tile, bare_tile.code.threads, &tile_words)?);
    }
    assert_eq!(sums.to_host_vec(&stream)?, [(4 * BATCH * ROUNDS) as f32; 256]);
    assert_eq!(y.to_host_vec().sync()?, [(2 * BATCH * ROUNDS) as f32; 256]);
    Ok(())
}
