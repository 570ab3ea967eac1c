//! Reductions and scans over the threads of a block, of any shape.
//!
//! All threads of the block must call these together, which the compiler proves. Values are combined in the order of
//! the threads, with x fastest, so `combine` must be associative but need not be commutative. They may
//! be of any `Copy` type that does not borrow from the thread.

use crate::intrinsics::{block_dim_x, block_dim_y, block_dim_z, thread_x, thread_y, thread_z};
use crate::warp::ALL;
use crate::{intrinsics, shared, thread, words};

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
pub fn reduce<T: Copy + Send + 'static>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    let (rank, size) = (rank(), size());
    for step in 0..LANES.ilog2() {
        let distance = 1 << step;
        let above = from_lane(value, distance as i32);
        if rank % (2 * distance) == 0 && rank + distance < size {
            value = combine(value, above);
        }
    }
    exchange(rank % LANES == 0, value, |of_warp| (1..size.div_ceil(LANES)).map(of_warp).fold(of_warp(0), &combine))
}

/// Combines the values of the threads up to this one, its own included.
pub fn inclusive_scan<T: Copy + Send + 'static>(value: T, combine: impl Fn(T, T) -> T) -> T {
    let in_warp = scan_warp(value, &combine);
    earlier_warps(in_warp, &combine).map_or(in_warp, |earlier| combine(earlier, in_warp))
}

/// Combines `first` and the values of the threads before this one.
pub fn exclusive_scan<T: Copy + Send + 'static>(value: T, first: T, combine: impl Fn(T, T) -> T) -> T {
    let in_warp = scan_warp(value, &combine);
    let below = from_lane(in_warp, -1);
    let start = earlier_warps(in_warp, &combine).map_or(first, |earlier| combine(first, earlier));
    if rank().is_multiple_of(LANES) { start } else { combine(start, below) }
}

fn scan_warp<T: Copy + Send + 'static>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    for step in 0..LANES.ilog2() {
        let below = from_lane(value, -(1 << step));
        if rank() % LANES >= 1 << step {
            value = combine(below, value);
        }
    }
    value
}

/// The value of the lane at some distance from this one, or else the caller's own.
fn from_lane<T: Copy>(value: T, distance: i32) -> T {
    let shuffle = |word| match distance {
        ..0 => intrinsics::shuffle_up(ALL, word, distance.unsigned_abs()),
        _ => intrinsics::shuffle_down(ALL, word, distance.unsigned_abs()),
    };
    // A lane that has panicked gives arbitrary words.
    let is_there = !words::has_invalid_bits::<T>()
        || intrinsics::ballot(ALL, true).unbounded_shr(intrinsics::lane().wrapping_add_signed(distance)) & 1 == 1;
    let word = |index| {
        let own = words::word(value, index);
        let other = shuffle(own);
        if is_there { other } else { own }
    };
    // SAFETY: either all the words are of one lane's value, or any bits will do.
    unsafe { words::assemble(word) }
}

/// The total of the warps before this one, from each lane's scan within its warp.
fn earlier_warps<T: Copy + Send + 'static>(in_warp: T, combine: impl Fn(T, T) -> T) -> Option<T> {
    exchange(rank() % LANES == LANES - 1, in_warp, |of_warp| (0..rank() / LANES).map(of_warp).reduce(&combine))
}

/// One lane of each warp gives a value, and then `read` may ask for that of any warp which gave one.
fn exchange<T: Copy + Send + 'static, R>(gives: bool, value: T, read: impl FnOnce(&dyn Fn(u32) -> T) -> R) -> R {
    let parts = shared::storage::<[T; LANES as usize]>(false).cast::<T>();
    if gives {
        // SAFETY: a block has at most 32 warps.
        unsafe { parts.add((rank() / LANES) as usize).write(value) };
    }
    thread::sync_threads();
    if words::has_invalid_bits::<T>() {
        intrinsics::exit_if_panicked();
    }
    // SAFETY: as above. Either the lane has given its value, or any bits will do.
    let result = read(&|warp| unsafe { parts.add(warp as usize).read() });
    thread::sync_threads();
    result
}
