//! They run on the GPU if there is one, and else on the CPU device. Those in `compiled` call the compiler.

mod compiled;
mod interop;
mod launches;
mod operations;
mod overlap;
mod tensors;
mod tuning;

use cutile::prelude::*;
use std::sync::{Mutex, MutexGuard};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A GPU reports a panic to whichever thread waits first, so the tests take turns.
fn start() -> (MutexGuard<'static, ()>, Arc<Stream>) {
    static TURN: Mutex<()> = Mutex::new(());
    if let Some(folder) = std::env::var_os("TEST_JIT_STORE") {
        cutile::jit_cache::enable(Arc::new(cutile::jit_cache::FileSystemJitStore::new(folder).unwrap()));
    }
    (TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()), Device::new(0).unwrap().new_stream().unwrap())
}

fn counting(rows: usize, columns: usize) -> impl DeviceOp<Output = Tensor<f32>> {
    api::arange(rows * columns).reshape(&[rows, columns])
}

fn times(factor: f32, length: usize) -> Vec<f32> {
    (0..length).map(|i| factor * i as f32).collect()
}

#[track_caller]
fn fails_with<T, E: std::fmt::Display>(result: Result<T, E>, part: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}
