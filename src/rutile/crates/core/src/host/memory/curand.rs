//! Fills device memory with random numbers, under the names of cuRAND's wrappers.
//!
//! The host draws them with `cuda_device::random`, so a seed gives the same values on every device, and not cuRAND's.
//! Each function panics if the copy fails.
//!
//! # Safety
//! The memory must have room for the numbers, and be free of conflicting work. A generator with no stream writes to the
//! device that `CudaContext::new` opens, whose context must be current.
#![allow(clippy::missing_safety_doc, non_camel_case_types)]

use crate::host::sys::CUdeviceptr;
use crate::host::{CudaStream, DriverError, lock, memory};
use cuda_device::random::Rng;
use cuda_macros::each;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

pub struct RNG {
    state: Mutex<Rng>,
    stream: Mutex<Option<Arc<CudaStream>>>,
}

impl RNG {
    /// With no seed, each generator gives other numbers.
    pub unsafe fn new(seed: Option<u64>) -> Self {
        let seed = seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Self { state: Mutex::new(Rng::new(seed, 0)), stream: Mutex::default() }
    }

    pub unsafe fn new_on_stream(seed: Option<u64>, stream: &Arc<CudaStream>) -> Self {
        Self { stream: Mutex::new(Some(stream.clone())), ..unsafe { Self::new(seed) } }
    }

    pub unsafe fn set_stream(&self, stream: &Arc<CudaStream>) {
        *lock(&self.stream) = Some(stream.clone());
    }

    #[track_caller]
    unsafe fn fill<T>(&self, to: CUdeviceptr, count: usize, draw: impl Fn(&mut Rng) -> T) {
        let state = &mut *lock(&self.state);
        let values = Vec::from_iter((0..count).map(|_| draw(state)));
        let (from, bytes) = (values.as_ptr(), size_of_val(&values[..]));
        let copy = || -> Result<(), DriverError> {
            let Some(stream) = &*lock(&self.stream) else {
                return unsafe { memory::memcpy_htod_sync(to, from, bytes) };
            };
            let _entered = stream.enter_unrecorded("drawing random numbers")?;
            // The driver has read memory that is not pinned when this returns.
            unsafe { memory::memcpy_htod_async(to, from, bytes, stream.cu_stream()) }
        };
        copy().expect("the random numbers reach the device");
    }
}

pub trait RandNormal: Sized + Send {
    unsafe fn generate_normal(generator: &RNG, to: CUdeviceptr, count: usize, mean: Self, deviation: Self);
}

pub trait RandUniform: Sized + Send {
    /// In `(0, 1]`.
    unsafe fn generate_uniform(generator: &RNG, to: CUdeviceptr, count: usize);
}

each!((T, normal, uniform) in [(f32, normal, uniform), (f64, normal_f64, uniform_f64)] =>
    impl RNG {
        pub unsafe fn @[generate_normal_ @T](&self, to: CUdeviceptr, count: usize, mean: @T, deviation: @T) {
            unsafe { self.fill(to, count, |state| mean + deviation * state.@normal()) }
        }

        /// In `(0, 1]`.
        pub unsafe fn @[generate_uniform_ @T](&self, to: CUdeviceptr, count: usize) {
            unsafe { self.fill(to, count, |state| 1.0 - state.@uniform()) }
        }
    }

    impl RandNormal for @T {
        unsafe fn generate_normal(generator: &RNG, to: CUdeviceptr, count: usize, mean: Self, deviation: Self) {
            unsafe { generator.@[generate_normal_ @T](to, count, mean, deviation) }
        }
    }

    impl RandUniform for @T {
        unsafe fn generate_uniform(generator: &RNG, to: CUdeviceptr, count: usize) {
            unsafe { generator.@[generate_uniform_ @T](to, count) }
        }
    }
);

/// A generator that lasts as long as the process. It is no handle of cuRAND's.
pub type curandGenerator_t = &'static RNG;

pub unsafe fn get_rng() -> curandGenerator_t {
    Box::leak(Box::new(unsafe { RNG::new(Some(0)) }))
}

pub unsafe fn set_seed(generator: curandGenerator_t, seed: u64) {
    *lock(&generator.state) = Rng::new(seed, 0);
}

pub unsafe fn generate_normal_f32(
    generator: curandGenerator_t,
    to: CUdeviceptr,
    count: usize,
    mean: f32,
    deviation: f32,
) {
    unsafe { generator.generate_normal_f32(to, count, mean, deviation) }
}
