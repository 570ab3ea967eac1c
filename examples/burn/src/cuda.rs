//! The operation for Burn's CUDA back end, without fusion. The kernels read and write the tensors' own memory.

use crate::{Swish, SwishBackward};
use activations::cuda_core::cudarc::driver::CudaSlice;
use activations::cuda_core::{CudaContext, CudaStream, DriverError};
use activations::kernels;
use burn::backend::Cuda;
use burn::tensor::{DType, TensorMetadata};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use cubecl::cuda::CudaRuntime;

type Tensor = burn_cubecl::tensor::CubeTensor<CudaRuntime>;

/// Makes a tensor of the inputs' shape with `launch`. Burn copies an input only if it is not contiguous.
fn elementwise<const N: usize>(
    inputs: [Tensor; N],
    launch: impl FnOnce(
        kernels::LoadedModule,
        &CudaStream,
        &[CudaSlice<f32>; N],
        &mut CudaSlice<f32>,
    ) -> Result<(), DriverError>,
) -> Result<Tensor, DriverError> {
    let inputs = inputs.map(into_contiguous);
    let (client, device, shape) = (inputs[0].client.clone(), inputs[0].device.clone(), inputs[0].shape());
    assert!(
        inputs.iter().all(|input| input.dtype == DType::F32 && input.device == device),
        "the kernels take `f32`s of one GPU"
    );
    let context = CudaContext::new(device.index)?;
    let (module, stream) = (kernels::load(&context)?, context.default_stream());
    let out = empty_device_contiguous_dtype(client, device, shape, DType::F32);

    // Burn's own thread answers this only after it has enqueued the tensor's earlier work.
    let lend = |tensor: &Tensor| {
        let memory = tensor.client.get_resource(tensor.handle.clone()).expect("the tensor has memory");
        let queue = stream.as_cudarc().expect("the stream is a GPU's");
        // SAFETY: the tensor holds this many elements, outlives the slice, and is the one that frees them.
        unsafe { queue.upgrade_device_ptr::<f32>(memory.resource().ptr, tensor.shape().num_elements()) }
    };
    let (read, mut written) = (inputs.each_ref().map(lend), lend(&out));
    // Burn does not share its streams, so the launch is ordered with all of them. The host does not wait.
    let launched = stream.in_device_order(|| launch(module, &stream, &read, &mut written));
    for slice in read.into_iter().chain([written]) {
        slice.leak();
    }
    launched.map(|()| out)
}

impl Swish for Cuda {
    fn swish(x: Tensor) -> Tensor {
        elementwise([x], |module, stream, [x], out| module.swish_auto(stream, x, out)).unwrap()
    }
}

impl SwishBackward for Cuda {
    fn swish_backward(x: Tensor, gradient: Tensor) -> Tensor {
        elementwise([x, gradient], |module, stream, [x, gradient], out| {
            module.swish_backward_auto(stream, x, gradient, out)
        })
        .unwrap()
    }
}
