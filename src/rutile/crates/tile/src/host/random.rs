//! Random tensors. The host draws them, so a seed gives the same values on every device.

use super::api::computed;
use super::tensor::Tensor;
use crate::element::ElementType;
use crate::half::f16;
use cuda_async::device_operation::DeviceOp;
use cuda_core::DType;
use cuda_device::random::Rng;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

/// The elements that come from one stream of the generator.
const RUN: usize = 1 << 16;

/// Uniform in `[0, 1)`.
pub fn rand<T: DType + ElementType, const R: usize>(
    shape: [usize; R],
    seed: Option<u64>,
) -> impl DeviceOp<Output = Tensor<T>> {
    drawn(shape, seed, |rng| {
        // A narrow type rounds the largest draws up to 1.
        let mut draws = std::iter::repeat_with(|| {
            T::from_number(if size_of::<T>() == 8 { rng.uniform_f64() } else { rng.uniform().into() })
        });
        draws.find(|value| value.cast::<f64>() < 1.0).expect("the draws never end")
    })
}

pub fn randn<T: DType + ElementType, const R: usize>(
    mean: T,
    deviation: T,
    shape: [usize; R],
    seed: Option<u64>,
) -> impl DeviceOp<Output = Tensor<T>> {
    let (mean, deviation) = (mean.cast::<f64>(), deviation.cast::<f64>());
    drawn(shape, seed, move |rng| {
        T::from_number(mean + deviation * if size_of::<T>() == 8 { rng.normal_f64() } else { rng.normal().into() })
    })
}

pub fn randn_f16<const R: usize>(
    mean: f16,
    deviation: f16,
    shape: [usize; R],
    seed: Option<u64>,
) -> impl DeviceOp<Output = Tensor<f16>> {
    randn(mean, deviation, shape, seed)
}

fn drawn<T: DType, const R: usize>(
    shape: [usize; R],
    seed: Option<u64>,
    draw: impl Fn(&mut Rng) -> T + Send + Sync,
) -> impl DeviceOp<Output = Tensor<T>> {
    computed(&shape, move |size| {
        let (seed, mut values) = (seed.unwrap_or_else(|| RandomState::new().hash_one(())), vec![T::zero(); size]);
        let runs = Mutex::new(values.chunks_mut(RUN).enumerate());
        let next = || runs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some((number, run)) = next() {
                let mut rng = Rng::new(seed, number as u64);
                run.fill_with(|| draw(&mut rng));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, usize::from).min(size / RUN) {
                scope.spawn(work);
            }
            work();
        });
        values
    })
}
