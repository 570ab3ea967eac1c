//! A crate of kernels, which the examples for Candle and Burn depend on. It knows nothing of either.
//!
//! After `cargo rutile prebuild` here, or `cargo rutile publish --to FOLDER`, they build with plain Cargo.

pub use cuda_core;
use cuda_device::{cuda_module, kernel, thread};

#[cuda_module]
pub mod kernels {
    use super::*;

    fn sigmoid(x: f32) -> f32 {
        1.0 / (1.0 + (-x).exp())
    }

    /// `ln(1 + e^x)`, with no overflow.
    #[kernel]
    pub fn softplus(x: &[f32], out: &mut [f32]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = x[i].max(0.0) + (-x[i].abs()).exp().ln_1p();
        }
    }

    #[kernel]
    pub fn swish(x: &[f32], out: &mut [f32]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = x[i] * sigmoid(x[i]);
        }
    }

    /// The gradient of `x`, given that of `swish(x)`.
    #[kernel]
    pub fn swish_backward(x: &[f32], gradient: &[f32], out: &mut [f32]) {
        let i = thread::index_1d();
        if i < out.len() {
            let gate = sigmoid(x[i]);
            out[i] = gradient[i] * gate * (1.0 + x[i] * (1.0 - gate));
        }
    }
}
