//! Meets each part of the CPU device that differs between processors. `test_cross.py` runs it on aarch64.

use cuda_core::{CudaContext, LaunchConfig};
use cuda_device::{float, prelude::*};
use cutile::prelude::{Arc, DeviceOp, PartitionOp, ToHostVecOp, Unpartition, api};
use std::ffi::c_char;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    #[cfg(target_arch = "aarch64")]
    _only_on_arm: u64,
    /// Unsigned on aarch64, and signed on x86-64.
    letter: c_char,
    wide: u128,
}

fn measure(record: Record, x: f32) -> [f64; 4] {
    [record.letter.into(), (record.wide / 7) as f64, x.floor().into(), f16::from_f32(x).to_f32().into()]
}

#[cuda_module]
mod kernels {
    use super::*;

    #[kernel]
    pub fn numbers(record: Record, x: f32, out: &mut [[f64; 4]]) {
        if thread::index_1d() == 0 {
            out[0] = measure(record, x);
            out[1] = [float::div_rm_f64(1.0, 3.0), float::div_rp_f64(1.0, 3.0), f64::from(x).exp(), 1.0 / 3.0];
        }
    }

    #[kernel]
    pub fn total(x: &[u32], sum: &[DeviceAtomicU32]) {
        let part = block::reduce(x[thread::index_1d()], |a, b| a + b);
        if block::rank() == 0 {
            sum[0].fetch_add(part, AtomicOrdering::Relaxed);
        }
    }

    #[kernel]
    pub unsafe fn race(out: &mut [u32]) {
        out[0] = thread::threadIdx_x();
    }
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn center(out: &mut Tensor<f32, { [1, 4] }>, x: &Tensor<f32, { [-1, 4] }>) {
        let rows = x.load_tile_like(out);
        out.store(rows - (rows.row_sum() / 4.0).broadcast(rows.shape()));
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    use cutile::prelude::DeviceOpReshape;

    let context = CudaContext::cpu();
    let (stream, module) = (context.default_stream(), kernels::load(&context)?);
    let config = LaunchConfig { grid_dim: (3, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };
    if std::env::args().any(|word| word == "race") {
        return Ok(unsafe { module.race(&stream, config, &mut [0]) }?);
    }

    let record = Record {
        #[cfg(target_arch = "aarch64")]
        _only_on_arm: 9,
        letter: 200u8 as c_char,
        wide: 1 << 100,
    };
    let mut out = [[0.0; 4]; 2];
    module.numbers_checked(&stream, config, record, 2.7, &mut out)?;
    assert_eq!(out[0], measure(record, 2.7));
    assert_eq!(out[1], [1.0 / 3.0, (1.0f64 / 3.0).next_up(), f64::from(2.7f32).exp(), 1.0 / 3.0]);

    let (x, mut sum) = (Vec::from_iter(0..192), [0]);
    module.total_checked(&stream, config, &x, &mut sum)?;
    assert_eq!(sum[0], x.iter().sum::<u32>());
    let error = module.total_checked(&stream, config, &x[..100], &mut sum).unwrap_err();
    assert!(error.panic().unwrap().message.contains("the len is 100"));

    let x = api::copy_host_vec_to_device(&Arc::new(vec![1.0f32, 2.0, 3.0, 6.0])).reshape(&[1, 4]);
    let centered = tiles::center(api::zeros(&[1, 4]).partition([1, 4]), x).first().unpartition().to_host_vec();
    assert_eq!(centered.sync()?, [-2.0, -1.0, 0.0, 3.0]);
    println!("{} agrees, and its letter is {}", std::env::consts::ARCH, out[0][0]);
    Ok(())
}
