//! A custom operation for Candle. One kernel serves its CPU tensors and its CUDA tensors, with no copy.
//!
//! Run it with `cargo rutile run`, or with `--features cuda`, for which Candle needs the CUDA toolkit.

use candle_core::{CpuStorage, CustomOp1, Device, Error, Layout, Result, Shape, Tensor};
use cuda_core::{CudaContext, CudaStream, KernelSliceArg, KernelSliceArgMut};
use cuda_device::{cuda_module, kernel, thread};
use std::ops::Range;

#[cuda_module]
mod kernels {
    use super::*;

    /// `ln(1 + e^x)`, with no overflow.
    #[kernel]
    pub fn softplus(x: &[f32], out: &mut [f32]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = x[i].max(0.0) + (-x[i].abs()).exp().ln_1p();
        }
    }
}

fn launch(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<f32> + ?Sized),
    out: &mut impl KernelSliceArgMut<f32>,
) -> Result<()> {
    kernels::load(stream.context()).and_then(|module| module.softplus_auto(stream, x, out)).map_err(Error::wrap)
}

fn elements(layout: &Layout) -> Result<Range<usize>> {
    let (start, end) = layout.contiguous_offsets().ok_or(Error::RequiresContiguous { op: "softplus" })?;
    Ok(start..end)
}

struct Softplus;

impl CustomOp1 for Softplus {
    fn name(&self) -> &'static str {
        "softplus"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let x = &storage.as_slice::<f32>()?[elements(layout)?];
        let mut out = vec![0.0; x.len()];
        launch(&CudaContext::cpu().default_stream(), x, &mut out)?;
        Ok((CpuStorage::F32(out), layout.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let x = storage.as_cuda_slice::<f32>()?.slice(elements(layout)?);
        let mut out = storage.device.alloc_zeros::<f32>(x.len())?;
        let stream = CudaStream::from_cudarc(&storage.device.cuda_stream()).map_err(Error::wrap)?;
        launch(&stream, &x, &mut out)?;
        Ok((candle_core::CudaStorage::wrap_cuda_slice(out, storage.device.clone()), layout.shape().clone()))
    }
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let values: Vec<f32> = (-500..500).map(|i| i as f32 / 50.0).collect();
    let result = Tensor::new(values.as_slice(), &device)?.narrow(0, 3, 990)?.apply_op1(Softplus)?;

    let expected = (Tensor::new(&values[3..993], &Device::Cpu)?.exp()? + 1.0)?.log()?;
    let error: f32 = (result.to_device(&Device::Cpu)? - expected)?.abs()?.max_all()?.to_scalar()?;
    assert!(error < 1e-5, "the error is {error}");
    println!("the kernel agrees with Candle on {:?}", device.location());
    Ok(())
}
