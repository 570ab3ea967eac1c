//! The kernels. `rutile.ops` compiles this same module, so it names nothing outside itself.
#![forbid(unsafe_code)]
#![allow(clippy::needless_range_loop, reason = "a loop over slots must have a constant end, to be unrolled")]

pub mod chain;
pub mod fold;
pub mod histogram;
pub mod keys;
pub mod select;
pub mod sort;
pub mod tiles;

/// The start and the end of a segment. If there are fewer than two offsets, all segments have one length.
fn bounds(offsets: &[usize], length: usize, segment: usize) -> (usize, usize) {
    if offsets.len() < 2 {
        (segment * length, (segment + 1) * length)
    } else {
        (offsets[segment], offsets[segment + 1])
    }
}

#[cuda_device::cuda_module]
pub mod kernels {
    use super::fold::{self, Fold};
    use super::keys::Order;
    use super::select::{self, Test};
    use super::sort::{self, Cell};
    use super::tiles::{Plain, block};
    use super::{bounds, histogram};
    use cuda_device::prelude::*;

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn reduce<T: Copy, F: Fold<T>, const BYTES: usize>(fold: F, x: &[T], out: ScatterSlice<F::Output>) {
        fold::reduce::<T, F, BYTES>(fold, x, out);
    }

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn reduce_segments<T: Copy, F: Fold<T>>(
        fold: F,
        x: &[T],
        offsets: &[usize],
        length: usize,
        parts: usize,
        lanes: usize,
        out: ScatterSlice<F::Output>,
    ) {
        fold::reduce_segments(fold, x, |segment| bounds(offsets, length, segment), (parts, lanes), out);
    }

    #[kernel]
    #[launch_bounds(256, 4)]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn scan<T: Copy, F: Fold<T>, const EXCLUSIVE: bool>(
        fold: F,
        x: &[T],
        cells: &[DeviceAtomicU64],
        out: ScatterSlice<F::Output>,
    ) {
        fold::scan::<T, F, EXCLUSIVE>(fold, x, cells, out);
    }

    /// Marks the first element of each segment.
    #[kernel]
    pub fn mark_heads(offsets: &[usize], heads: ScatterSlice<u8>) {
        let segment = thread::index_1d().get();
        if segment + 1 < offsets.len() && offsets[segment] < offsets[segment + 1] {
            heads.store(offsets[segment], 1);
        }
    }

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn scan_segments<T: Copy, F: Fold<T>>(
        fold: F,
        x: &[T],
        heads: &[u8],
        cells: &[DeviceAtomicU64],
        out: ScatterSlice<F::Output>,
    ) {
        fold::scan_segments(fold, x, cells, out, |tiling, marks| {
            tiling.read(heads, block(), |slot, head| marks[slot] = head != 0);
        });
    }

    #[kernel]
    #[launch_bounds(256, 4)]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn select<T: Copy, F: Test<T>>(
        test: F,
        x: &[T],
        cells: &[DeviceAtomicU64],
        out: ScatterSlice<T>,
        count: ScatterSlice<u64>,
    ) {
        select::select(test, x, cells, out, count);
    }

    #[kernel]
    #[launch_bounds(256, 4)]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn select_by<B: Copy, T: Copy, F: Test<B>, const BYTES: usize>(
        test: F,
        flags: &[B],
        x: &[T],
        cells: &[DeviceAtomicU64],
        out: ScatterSlice<T>,
        count: ScatterSlice<u64>,
    ) {
        select::select_by::<B, T, BYTES>(test, flags, x, cells, out, count);
    }

    #[kernel]
    #[launch_bounds(256, 4)]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn select_indices<T: Copy, F: Test<T>>(
        test: F,
        x: &[T],
        cells: &[DeviceAtomicU64],
        out: ScatterSlice<u64>,
        count: ScatterSlice<u64>,
    ) {
        select::indices(test, x, cells, out, count);
    }

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn run_ends<T: Copy, F: Test<(T, T)>>(
        same: F,
        x: &[T],
        cells: &[DeviceAtomicU64],
        ends: ScatterSlice<u64>,
        count: ScatterSlice<u64>,
    ) {
        select::run_ends(same, x, cells, ends, count);
    }

    /// Gives the first element and the length of each run.
    #[kernel]
    pub fn describe_runs<T: Copy>(x: &[T], ends: &[u64], firsts: &mut [T], lengths: &mut [u64]) {
        let run = thread::index_1d().get();
        if run < firsts.len() {
            let start = if run == 0 { 0 } else { ends[run - 1] };
            (firsts[run], lengths[run]) = (x[start as usize], ends[run] - start);
        }
    }

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn histogram<T: Copy, F: Fn(T) -> usize + Copy>(bin_of: F, x: &[T], counts: &[DeviceAtomicU64]) {
        histogram::count(bin_of, x, counts);
    }

    #[kernel]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn count_digits<T: Copy, O: Order<T>, C: Cell>(order: O, x: &[T], cells: &[C]) {
        sort::count_digits(order, x, cells);
    }

    #[kernel]
    #[launch_bounds(256, sort::resident::<T, ()>())]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn sort_pass<T: Plain, O: Order<T>, C: Cell>(order: O, byte: u32, cells: &[C], x: &[T], out: ScatterSlice<T>) {
        sort::pass::<T, (), C>(order, byte, cells, (x, out), None);
    }

    #[kernel]
    #[launch_bounds(256, sort::resident::<T, V>())]
    #[launch_contract(domain = 1, block = (256, 1, 1))]
    pub fn sort_pairs_pass<T: Plain, V: Plain, O: Order<T>, C: Cell>(
        order: O,
        byte: u32,
        cells: &[C],
        x: &[T],
        out: ScatterSlice<T>,
        values: &[V],
        out_values: ScatterSlice<V>,
    ) {
        sort::pass(order, byte, cells, (x, out), Some((values, out_values)));
    }

    #[kernel]
    pub fn count_up(out: &mut [u64]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = i.get() as u64;
        }
    }

    /// Gives the segment of each index.
    #[kernel]
    pub fn find_segments(indices: &[u64], offsets: &[usize], out: &mut [u64]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = offsets[1..].partition_point(|&end| end <= indices[i] as usize) as u64;
        }
    }

    /// Gives each offset the number of indices below it. The indices are in order.
    #[kernel]
    pub fn count_below(indices: &[u64], offsets: &[usize], out: &mut [usize]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = indices.partition_point(|&index| (index as usize) < offsets[i]);
        }
    }

    #[kernel]
    pub fn gather<T: Copy>(x: &[T], indices: &[u64], out: &mut [T]) {
        let i = thread::index_1d();
        if i < out.len() {
            out[i] = x[indices[i] as usize];
        }
    }
}
