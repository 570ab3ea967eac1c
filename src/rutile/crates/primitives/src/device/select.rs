//! Packs the elements that are kept, in their order.

use super::chain;
use super::tiles::{self, LANES, THREADS, Tiling, block, blocks, of_lane, scan_warp};
use cuda_device::prelude::*;

/// What each thread should hold of a tile, in a long array.
pub const SELECT_BYTES: usize = 128;

/// A question about an element. A closure is one.
pub trait Test<T>: Copy {
    fn passes(&self, element: T) -> bool;
}

impl<T, F: Fn(T) -> bool + Copy> Test<T> for F {
    fn passes(&self, element: T) -> bool {
        self(element)
    }
}

/// Asks a closure with two parameters about a pair.
#[derive(Clone, Copy)]
pub struct Pairwise<F>(pub F);

impl<T, F: Fn(T, T) -> bool + Copy> Test<(T, T)> for Pairwise<F> {
    fn passes(&self, (left, right): (T, T)) -> bool {
        self.0(left, right)
    }
}

/// One element a lane in each row, so that a vote gives the places of a row's elements, and they are stored side by side.
pub const fn tiling<T>(bytes: usize) -> Tiling {
    Tiling::of(bytes, size_of::<T>())
}

/// Stores the value of each slot whose bit is set in `kept`, after those of all earlier slots of the launch.
#[device]
fn pack<T>(
    tiling: Tiling,
    kept: u32,
    value: impl Fn(usize) -> T,
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<T>,
    count: ScatterSlice<u64>,
) {
    let in_warp = of_lane(scan_warp(kept.count_ones(), |a, b| a + b), LANES - 1);
    let start = chain::before_warp(cells, u64::from(in_warp), 0, |a, b| a + b);
    let (part, below, mut next) = (out.narrow(start as usize, in_warp as usize), warp::lanemask_lt(), 0);
    #[unroll]
    for slot in 0..tiling.slots {
        let is_kept = kept & 1 << slot != 0;
        let votes = warp::ballot(is_kept);
        let index = (next + (votes & below).count_ones()) as usize;
        if is_kept & (index < part.len()) {
            part.store(index, value(slot));
        }
        next += votes.count_ones();
    }
    if block() == blocks() - 1 && tiles::thread() == THREADS - 1 {
        count.store(0, start + u64::from(in_warp));
    }
}

/// Keeps the elements that pass a test.
pub fn select<T: Copy>(
    test: impl Test<T>,
    x: &[T],
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<T>,
    count: ScatterSlice<u64>,
) {
    let tiling = const { tiling::<T>(SELECT_BYTES) };
    tiling.require_grid(x.len());
    tiling.fetch_ahead(x, size_of::<T>());
    let (mut values, mut kept) = ([x[0]; tiles::SLOTS], 0);
    tiling.read(x, block(), |slot, element| {
        values[slot] = element;
        kept |= u32::from(test.passes(element)) << slot;
    });
    pack(tiling, kept, |slot| values[slot], cells, out, count);
}

/// Lists the indices of the elements that pass a test.
pub fn indices<T: Copy>(
    test: impl Test<T>,
    x: &[T],
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<u64>,
    count: ScatterSlice<u64>,
) {
    let (tiling, mut kept) = (const { tiling::<T>(SELECT_BYTES) }, 0);
    tiling.require_grid(x.len());
    tiling.fetch_ahead(x, size_of::<T>());
    tiling.read(x, block(), |slot, element| kept |= u32::from(test.passes(element)) << slot);
    pack(tiling, kept, |slot| (block() * tiling.len() + tiling.place(slot)) as u64, cells, out, count);
}

/// Keeps the elements whose flags, in another array, pass a test.
pub fn select_by<B: Copy, T: Copy, const BYTES: usize>(
    test: impl Test<B>,
    flags: &[B],
    x: &[T],
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<T>,
    count: ScatterSlice<u64>,
) {
    let tiling = const { tiling::<T>(BYTES) };
    tiling.require_grid(flags.len());
    tiling.fetch_ahead(x, size_of::<T>() + size_of::<B>());
    tiling.fetch_ahead(flags, size_of::<T>() + size_of::<B>());
    let (values, mut kept) = (tiling.read_padded(x), 0);
    tiling.read(flags, block(), |slot, flag| kept |= u32::from(test.passes(flag)) << slot);
    pack(tiling, kept, |slot| values[slot], cells, out, count);
}

/// Lists the end of each run of neighbours that pass a test in pairs.
pub fn run_ends<T: Copy>(
    same: impl Test<(T, T)>,
    x: &[T],
    cells: &[DeviceAtomicU64],
    ends: ScatterSlice<u64>,
    count: ScatterSlice<u64>,
) {
    let tiling = const { tiling::<T>(SELECT_BYTES) };
    tiling.require_grid(x.len());
    tiling.fetch_ahead(x, size_of::<T>());
    let (mut values, mut kept) = ([x[0]; tiles::SLOTS], 0);
    tiling.read(x, block(), |slot, element| (values[slot], kept) = (element, kept | 1 << slot));
    tiling.read(&x[1..], block(), |slot, next| kept ^= u32::from(same.passes((values[slot], next))) << slot);
    pack(tiling, kept, |slot| (block() * tiling.len() + tiling.place(slot) + 1) as u64, cells, ends, count);
}
