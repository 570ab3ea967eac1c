//! A custom operation for Burn, with its gradient, as an extension of the `NdArray` and `Autodiff` back ends.
//!
//! The kernels run on the CPU device, on host slices. Run it with `cargo rutile run`.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::{Autodiff, NdArray};
use burn::tensor::ops::{FloatTensor, FloatTensorOps};
use burn::tensor::{Tensor, TensorData, TensorPrimitive, backend::Backend, try_read_sync};
use cuda_core::{CudaContext, CudaStream, DriverError};
use cuda_device::{cuda_module, kernel, thread};

#[cuda_module]
mod kernels {
    use super::*;

    #[kernel]
    pub fn swish(x: &mut [f32]) {
        let i = thread::index_1d();
        if i < x.len() {
            x[i] /= 1.0 + (-x[i]).exp();
        }
    }

    #[kernel]
    pub fn swish_backward(x: &[f32], gradient: &mut [f32]) {
        let i = thread::index_1d();
        if i < gradient.len() {
            let sigmoid = 1.0 / (1.0 + (-x[i]).exp());
            gradient[i] *= sigmoid * (1.0 + x[i] * (1.0 - sigmoid));
        }
    }
}

trait Swish: Backend {
    fn swish(x: FloatTensor<Self>) -> FloatTensor<Self>;
}

trait SwishBackward: Backend {
    fn swish_backward(x: FloatTensor<Self>, gradient: FloatTensor<Self>) -> FloatTensor<Self>;
}

fn data_of(tensor: FloatTensor<NdArray>) -> TensorData {
    try_read_sync(<NdArray>::float_into_data(tensor)).unwrap().unwrap()
}

/// Burn's operations have no way to return an error, so a failed launch panics.
fn in_place(
    tensor: FloatTensor<NdArray>,
    launch: impl FnOnce(kernels::LoadedModule, &CudaStream, &mut [f32]) -> Result<(), DriverError>,
) -> FloatTensor<NdArray> {
    let (mut data, stream) = (data_of(tensor), CudaContext::cpu().default_stream());
    launch(kernels::load(stream.context()).unwrap(), &stream, data.as_mut_slice().unwrap()).unwrap();
    FloatTensor::<NdArray>::from_data(data)
}

impl Swish for NdArray {
    fn swish(x: FloatTensor<Self>) -> FloatTensor<Self> {
        in_place(x, |module, stream, x| module.swish_auto(stream, x))
    }
}

impl SwishBackward for NdArray {
    fn swish_backward(x: FloatTensor<Self>, gradient: FloatTensor<Self>) -> FloatTensor<Self> {
        let x = data_of(x);
        in_place(gradient, |module, stream, gradient| {
            module.swish_backward_auto(stream, x.as_slice::<f32>().unwrap(), gradient)
        })
    }
}

#[derive(Debug)]
struct Step;

impl<B: SwishBackward> Backward<B, 1> for Step {
    type State = FloatTensor<B>;

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| B::swish_backward(ops.state, gradient));
    }
}

impl<B: Swish + SwishBackward, C: CheckpointStrategy> Swish for Autodiff<B, C> {
    fn swish(x: FloatTensor<Self>) -> FloatTensor<Self> {
        match Step.prepare::<C>([x.node.clone()]).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish(x.primitive.clone(), B::swish(x.primitive)),
            OpsKind::UnTracked(step) => step.finish(B::swish(x.primitive)),
        }
    }
}

fn swish<B: Swish, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    Tensor::from_primitive(TensorPrimitive::Float(B::swish(x.into_primitive().tensor())))
}

type Vector = Tensor<Autodiff<NdArray>, 1>;

fn main() {
    let with_gradient = |operation: fn(Vector) -> Vector| {
        let x = Vector::from_floats([-3.0, -0.5, 0.0, 1.0, 4.0], &Default::default()).require_grad();
        let y = operation(x.clone());
        let gradient = x.grad(&y.clone().square().sum().backward()).unwrap();
        Tensor::cat(vec![y.inner(), gradient], 0)
    };
    let error = (with_gradient(swish) - with_gradient(burn::tensor::activation::silu)).abs().max().into_scalar();
    assert!(error < 1e-5, "the error is {error}");
    println!("the kernels agree with Burn, in the value and in the gradient");
}
