//! A custom operation for Candle. One kernel of the crate `activations` serves CPU tensors and CUDA tensors, with no copy.
//!
//! Run it with `cargo rutile run`, or with plain `cargo run` once that crate is prebuilt. `--features cuda` uses a GPU,
//! for which Candle needs the CUDA toolkit.

use activations::cuda_core::{CudaContext, CudaStream, KernelSliceArg, KernelSliceArgMut};
use activations::kernels;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Error, Layout, Result, Shape, Tensor};
use std::ops::Range;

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
    let values = Tensor::arange(-500_000i64, 500_000, &Device::Cpu)?.to_dtype(DType::F32)?;
    // The kernel runs between two of Candle's, on a part of a tensor.
    let between = |device: &Device, operation: fn(Tensor) -> Result<Tensor>| {
        let x = (values.to_device(device)? * 2e-5)?.narrow(0, 3, 999_990)?;
        (operation(x)? * 0.5)?.to_device(&Device::Cpu)
    };
    let result = between(&device, |x| x.apply_op1(Softplus))?;
    let expected = between(&Device::Cpu, |x| (x.exp()? + 1.0)?.log())?;
    let errors: Vec<f32> = (result - expected)?.abs()?.to_vec1()?;
    assert_eq!(errors.iter().position(|error| !(0.0..1e-5).contains(error)), None, "this element is wrong");
    println!("the kernel agrees with Candle on {:?}", device.location());
    Ok(())
}
