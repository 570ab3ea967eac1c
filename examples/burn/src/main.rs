//! A custom operation for Burn, with its gradient, from two kernels of the crate `activations`.
//!
//! Run it with `cargo rutile run`, or with plain `cargo run` once that crate is prebuilt. On the `NdArray` back end the
//! kernels run on the CPU device. `--features cuda` adds Burn's CUDA back end, which needs the CUDA toolkit at run time.

#[cfg(feature = "cuda")]
mod cuda;

use activations::cuda_core::{CudaContext, CudaStream, DriverError};
use activations::kernels;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::{Autodiff, NdArray};
use burn::tensor::ops::{FloatTensor, FloatTensorOps};
use burn::tensor::{Tensor, TensorData, TensorPrimitive, backend::Backend, try_read_sync};

trait Swish: Backend {
    fn swish(x: FloatTensor<Self>) -> FloatTensor<Self>;
}

trait SwishBackward: Backend {
    fn swish_backward(x: FloatTensor<Self>, gradient: FloatTensor<Self>) -> FloatTensor<Self>;
}

fn data_of(tensor: FloatTensor<NdArray>) -> TensorData {
    try_read_sync(<NdArray>::float_into_data(tensor)).unwrap().unwrap()
}

/// Makes a tensor of the shape of `x` with `launch`. Burn's operations cannot return an error, so a failure panics.
fn on_host(
    x: FloatTensor<NdArray>,
    launch: impl FnOnce(kernels::LoadedModule, &CudaStream, &[f32], &mut [f32]) -> Result<(), DriverError>,
) -> FloatTensor<NdArray> {
    let (x, stream) = (data_of(x), CudaContext::cpu().default_stream());
    let mut out = vec![0.0; x.num_elements()];
    launch(kernels::load(stream.context()).unwrap(), &stream, x.as_slice().unwrap(), &mut out).unwrap();
    FloatTensor::<NdArray>::from_data(TensorData::new(out, x.shape))
}

impl Swish for NdArray {
    fn swish(x: FloatTensor<Self>) -> FloatTensor<Self> {
        on_host(x, |module, stream, x, out| module.swish_auto(stream, x, out))
    }
}

impl SwishBackward for NdArray {
    fn swish_backward(x: FloatTensor<Self>, gradient: FloatTensor<Self>) -> FloatTensor<Self> {
        let gradient = data_of(gradient);
        on_host(x, |module, stream, x, out| {
            module.swish_backward_auto(stream, x, gradient.as_slice::<f32>().unwrap(), out)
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

type Vector<B> = Tensor<Autodiff<B>, 1>;

/// Gives the values and then the gradients, where `operation` stands between operations of Burn's.
fn with_gradient<B: Backend>(operation: fn(Vector<B>) -> Vector<B>) -> Vec<f32> {
    let values = Vec::from_iter((-500_000..500_000).map(|i| i as f32 * 1e-5));
    let x = Vector::<B>::from_floats(values.as_slice(), &Default::default()).require_grad();
    let y = operation(x.clone() * 0.8) * 0.5;
    let gradient = x.grad(&(y.clone() * y.clone()).backward()).unwrap();
    [y.inner(), gradient].into_iter().flat_map(|tensor| tensor.into_data().to_vec::<f32>().unwrap()).collect()
}

fn compare<B: Swish + SwishBackward>() {
    let (ours, burns) = (with_gradient::<B>(swish), with_gradient::<B>(burn::tensor::activation::silu));
    let wrong = ours.iter().zip(burns).position(|(ours, burns)| !(0.0..1e-5).contains(&(ours - burns).abs()));
    assert_eq!(wrong, None, "this element is wrong");
    println!("the kernels agree with Burn on {}, in the value and in the gradient", B::name(&Default::default()));
}

fn main() {
    compare::<NdArray>();
    #[cfg(feature = "cuda")]
    compare::<burn::backend::Cuda>();
}
