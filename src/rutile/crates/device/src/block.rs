//! Reductions and scans over the threads of a block, of any shape.
//!
//! All threads of the block must call these together, which the compiler proves. Values are combined in the order of
//! the threads, with x fastest, so `combine` must be associative but need not be commutative.

use crate::intrinsics::{block_dim_x, block_dim_y, block_dim_z, thread_x, thread_y, thread_z};
use crate::warp::{ALL, Words};
use crate::{intrinsics, shared, thread};

const LANES: u32 = 32;

/// The thread's number in its block.
pub fn rank() -> u32 {
    thread_x() + block_dim_x() * (thread_y() + block_dim_y() * thread_z())
}

/// The number of threads in the block.
pub fn size() -> u32 {
    block_dim_x() * block_dim_y() * block_dim_z()
}

/// Combines the values of all threads. Every thread gets the result.
pub fn reduce<T: Words>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    let (rank, size) = (rank(), size());
    for step in 0..LANES.ilog2() {
        let distance = 1 << step;
        let above = value.through(|word| intrinsics::shuffle_down(ALL, word, distance));
        if rank % (2 * distance) == 0 && rank + distance < size {
            value = combine(value, above);
        }
    }
    exchange(rank % LANES == 0, value, |of_warp| (1..size.div_ceil(LANES)).map(of_warp).fold(of_warp(0), &combine))
}

/// Combines the values of the threads up to this one, its own included.
pub fn inclusive_scan<T: Words>(value: T, combine: impl Fn(T, T) -> T) -> T {
    let in_warp = scan_warp(value, &combine);
    earlier_warps(in_warp, &combine).map_or(in_warp, |earlier| combine(earlier, in_warp))
}

/// Combines `first` and the values of the threads before this one.
pub fn exclusive_scan<T: Words>(value: T, first: T, combine: impl Fn(T, T) -> T) -> T {
    let in_warp = scan_warp(value, &combine);
    let below = in_warp.through(|word| intrinsics::shuffle_up(ALL, word, 1));
    let start = earlier_warps(in_warp, &combine).map_or(first, |earlier| combine(first, earlier));
    if rank().is_multiple_of(LANES) { start } else { combine(start, below) }
}

fn scan_warp<T: Words>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    for step in 0..LANES.ilog2() {
        let below = value.through(|word| intrinsics::shuffle_up(ALL, word, 1 << step));
        if rank() % LANES >= 1 << step {
            value = combine(below, value);
        }
    }
    value
}

/// The total of the warps before this one, from each lane's scan within its warp.
fn earlier_warps<T: Words>(in_warp: T, combine: impl Fn(T, T) -> T) -> Option<T> {
    exchange(rank() % LANES == LANES - 1, in_warp, |of_warp| (0..rank() / LANES).map(of_warp).reduce(&combine))
}

/// One lane of each warp gives a value, and then `read` may ask for that of any warp which gave one.
fn exchange<T: Words, R>(gives: bool, value: T, read: impl FnOnce(&dyn Fn(u32) -> T) -> R) -> R {
    let parts = shared::storage::<[T; LANES as usize]>(false).cast::<T>();
    if gives {
        // SAFETY: a block has at most 32 warps.
        unsafe { parts.add((rank() / LANES) as usize).write(value) };
    }
    thread::sync_threads();
    // SAFETY: as above, and any bits are a value of `T`.
    let result = read(&|warp| unsafe { parts.add(warp as usize).read() });
    thread::sync_threads();
    result
}
