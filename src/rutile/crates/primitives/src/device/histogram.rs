//! Counts elements by bin.

use super::tiles::{self, THREADS, Tiling, block, blocks};
use cuda_device::prelude::*;

/// The bins that each block counts by itself first. Later ones are counted in global memory directly.
const NEAR_BINS: usize = 4096;

pub const fn tiling<T>() -> Tiling {
    let slots = Tiling::of(32, size_of::<T>()).slots;
    Tiling { slots: if slots > 8 { 8 } else { slots }, width: 1 }.widened(size_of::<T>())
}

/// Adds each element to its bin's count, unless the bin is past the last. A block may take fewer than 2^32 elements.
pub fn count<T: Copy>(bin_of: impl Fn(T) -> usize, x: &[T], counts: &[DeviceAtomicU64]) {
    let (tiling, near, mut tile) = (const { tiling::<T>() }, shared!([BlockAtomicU32; NEAR_BINS]), block());
    while tile * tiling.len() < x.len() {
        tiling.read(x, tile, |_, element| match bin_of(element) {
            bin @ ..NEAR_BINS => _ = near[bin].fetch_add(1, AtomicOrdering::Relaxed),
            bin => _ = counts.get(bin).map(|count| count.fetch_add(1, AtomicOrdering::Relaxed)),
        });
        tile += blocks();
    }
    thread::sync_threads();
    for bin in (tiles::thread()..counts.len().min(NEAR_BINS)).step_by(THREADS) {
        if let own @ 1.. = near[bin].load(AtomicOrdering::Relaxed) {
            counts[bin].fetch_add(own.into(), AtomicOrdering::Relaxed);
        }
    }
}
