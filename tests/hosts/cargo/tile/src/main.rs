//! Times a matrix product, for `docs/performance.md`. The tests are the rest of the package.

#[allow(clippy::module_inception)]
mod kernels;
#[cfg(test)]
mod tests;

use cutile::half::bf16;
use cutile::prelude::*;
#[cfg(test)]
use kernels::kernels::axpy;
use kernels::kernels::matmul;
use std::time::Instant;

/// The median seconds of a call, in batches that follow each other with no wait.
fn seconds(stream: &Stream, batch: u32, mut call: impl FnMut() -> Result<(), DeviceError>) -> Result<f64, DeviceError> {
    let mut times = Vec::new();
    for _ in 0..9 {
        stream.synchronize()?;
        let start = Instant::now();
        (0..batch).try_for_each(|_| call())?;
        stream.synchronize()?;
        times.push(start.elapsed().as_secs_f64() / f64::from(batch));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[4])
}

fn main() -> Result<(), DeviceError> {
    let stream = Device::new(0)?.new_stream()?;
    for n in std::env::args().skip(1).map(|size| size.parse::<usize>().expect("the arguments are sizes")) {
        let random = |seed| api::randn(bf16::ZERO, bf16::ONE, [n, n], Some(seed));
        let (a, b, mut c) = zip!(random(1), random(2), api::zeros(&[n, n])).sync_on(&stream)?;
        let time = seconds(&stream, 20, || {
            let launch = matmul((&mut c).partition([128, 256]), &a, &b);
            unsafe { launch.generics(["bf16", "128", "256", "64"].map(String::from).to_vec()).async_on(&stream) }
                .map(drop)
        })?;
        let last = n - 1..n;
        let (row, column) = (a.slice(&[last.clone()])?, b.slice(&[0..n, last.clone()])?);
        let (row, column, corner) =
            zip!(row.to_host_vec(), column.to_host_vec(), c.slice(&[last.clone(), last])?.to_host_vec())
                .sync_on(&stream)?;
        let expected: f32 = row.iter().zip(column).map(|(a, b)| a.to_f32() * b.to_f32()).sum();
        assert!((corner[0].to_f32() - expected).abs() <= 0.01 * expected.abs() + 0.01);
        println!("bf16 product of {n}: {:.0} TFLOP/s", 2e-12 * (n as f64).powi(3) / time);
    }
    Ok(())
}
