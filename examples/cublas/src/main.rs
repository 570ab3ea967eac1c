//! Two layers of a network: a kernel between two cuBLAS calls, on one stream and with no copy. It needs a GPU and cuBLAS.
//!
//! Run it with `cargo rutile run`.

use cuda_core::{CudaStream, DeviceBuffer};
use cuda_device::{cuda_module, kernel, thread};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};

#[cuda_module]
mod kernels {
    use super::*;

    #[kernel]
    pub fn bias_and_relu(bias: &[f32], rows: &mut [f32]) {
        let i = thread::index_1d();
        if i < rows.len() {
            rows[i] = (rows[i] + bias[i.get() % bias.len()]).max(0.0);
        }
    }
}

const N: usize = 64;

/// Of square matrices. cuBLAS goes by columns, so `a` times `b` by rows is its `b` times `a`.
const PRODUCT: GemmConfig<f32> = {
    let n = N as i32;
    GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: n,
        n,
        k: n,
        alpha: 1.0,
        lda: n,
        ldb: n,
        beta: 0.0,
        ldc: n,
    }
};

fn product(a: &[f32], b: &[f32]) -> Vec<f32> {
    (0..N * N).map(|i| (0..N).map(|k| a[i / N * N + k] * b[k * N + i % N]).sum()).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers = |period: usize, count: usize| (0..count).map(|i| (i % period) as f32 - 2.0).collect::<Vec<_>>();
    let (x, weights, bias) = (numbers(5, N * N), numbers(7, N * N), numbers(3, N));

    let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let (stream, blas) = (CudaStream::from_cudarc(&theirs)?, CudaBlas::new(theirs.clone())?);
    let module = kernels::load(stream.context())?;

    // A launcher takes cudarc's buffers as they are, and cuBLAS takes ours through `as_cudarc`.
    let (x_device, weights_device) = (theirs.clone_htod(&x)?, theirs.clone_htod(&weights)?);
    let (mut hidden, mut out) = (theirs.alloc_zeros::<f32>(N * N)?, DeviceBuffer::<f32>::zeroed(&stream, N * N)?);
    // SAFETY: all the matrices are N by N.
    unsafe { blas.gemm(PRODUCT, &weights_device, &x_device, &mut hidden) }?;
    module.bias_and_relu_auto(&stream, &DeviceBuffer::from_host(&stream, &bias)?, &mut hidden)?;
    unsafe { blas.gemm(PRODUCT, &weights_device, &hidden, &mut out.as_cudarc_mut(&stream)?) }?;

    let hidden: Vec<f32> =
        product(&x, &weights).iter().zip(bias.iter().cycle()).map(|(h, b)| (h + b).max(0.0)).collect();
    assert_eq!(out.to_host_vec(&stream)?, product(&hidden, &weights));
    println!("cuBLAS, a kernel and cuBLAS agree with the host");
    Ok(())
}
