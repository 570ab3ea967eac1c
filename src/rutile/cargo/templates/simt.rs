use cuda_core::{CudaContext, DeviceBuffer, DriverError};
use cuda_device::{cuda_module, kernel, thread};

#[cuda_module]
mod kernels {
    use super::*;

    #[kernel]
    pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
        let i = thread::index_1d();
        if i < x.len() {
            y[i] += a * x[i];
        }
    }
}

/// Runs on GPU 0, or on the CPU device if there is none.
fn axpy(a: f32, x: &[f32], y: &[f32]) -> Result<Vec<f32>, DriverError> {
    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    let x = DeviceBuffer::from_host(&stream, x)?;
    let mut y = DeviceBuffer::from_host(&stream, y)?;
    kernels::load(&context)?.axpy_auto(&stream, a, &x, &mut y)?;
    y.to_host_vec(&stream)
}

fn main() -> Result<(), DriverError> {
    println!("{:?}", axpy(2.0, &[1.0, 2.0, 3.0], &[10.0, 20.0, 30.0])?);
    Ok(())
}

#[test]
fn scales_and_adds() {
    assert_eq!(axpy(0.5, &[2.0, 4.0], &[1.0, 1.0]), Ok(vec![2.0, 3.0]));
}
