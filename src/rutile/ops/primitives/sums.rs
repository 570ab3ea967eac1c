//! Sums and running sums along one axis of a contiguous array.

use crate::device::fold::{self, Fold};
use crate::device::tiles::{self, LANES, SLOTS, THREADS, Tiling, WARPS, block, lane, of_lane, scan_warp};
use cuda_device::prelude::*;

/// Folds several neighbouring columns at once, which one access loads.
#[derive(Clone, Copy)]
pub struct Columns<F>(F);

impl<T: Copy, F: Fold<T>, const N: usize> Fold<[T; N]> for Columns<F> {
    type Total = [F::Total; N];
    type Output = [F::Output; N];

    fn identity(&self) -> Self::Total {
        [self.0.identity(); N]
    }

    fn lift(&self, elements: [T; N]) -> Self::Total {
        elements.map(|element| self.0.lift(element))
    }

    fn combine(&self, left: Self::Total, right: Self::Total) -> Self::Total {
        core::array::from_fn(|k| self.0.combine(left[k], right[k]))
    }

    fn finish(&self, totals: Self::Total) -> Self::Output {
        totals.map(|total| self.0.finish(total))
    }
}

/// Takes several neighbours in a row as one element.
#[derive(Clone, Copy)]
pub struct Neighbours<F>(F);

impl<T: Copy, F: Fold<T>, const N: usize> Fold<[T; N]> for Neighbours<F> {
    type Total = F::Total;
    type Output = F::Output;

    fn identity(&self) -> F::Total {
        self.0.identity()
    }

    fn lift(&self, elements: [T; N]) -> F::Total {
        (1..N).fold(self.0.lift(elements[0]), |total, k| self.0.combine(total, self.0.lift(elements[k])))
    }

    fn combine(&self, left: F::Total, right: F::Total) -> F::Total {
        self.0.combine(left, right)
    }

    fn finish(&self, total: F::Total) -> F::Output {
        self.0.finish(total)
    }
}

/// Cuts an array into matrices of `size` elements, and each of those into chunks of rows. The last may be shorter.
#[derive(Clone, Copy)]
pub struct Chunks {
    size: usize,
    /// The elements of a chunk, and of a row.
    chunk: usize,
    width: usize,
    per_matrix: usize,
}

impl Chunks {
    /// Finds a column by its number among those of all chunks. Gives its chunk's elements, and its place in a row.
    fn column(self, index: usize) -> (core::ops::Range<usize>, usize) {
        let (chunk, column) = (index / self.width, index % self.width);
        let (matrix, start) = (chunk / self.per_matrix * self.size, chunk % self.per_matrix * self.chunk);
        (matrix + start..matrix + (start + self.chunk).min(self.size), column)
    }
}

/// Writes the total of each row of some length, with a thread for each.
#[kernel]
pub fn reduce_short_rows<T: Copy, F: Fold<T>>(fold: F, x: &[T], length: usize, out: &mut [F::Output]) {
    let row = thread::index_1d().get();
    if row < out.len() {
        let elements = x[row * length..][..length].iter();
        out[row] = fold.finish(elements.fold(fold.identity(), |total, &each| fold.combine(total, fold.lift(each))));
    }
}

/// Writes the total of each column of each chunk. Each is the work of `1 << depth` threads.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn reduce_columns<T: Copy, F: Fold<T>>(fold: F, x: &[T], chunks: Chunks, depth: u32, out: ScatterSlice<F::Output>) {
    let (thread, across) = (tiles::thread(), THREADS >> depth);
    let (index, mut total) = (block() * across + (thread & (across - 1)), fold.identity());
    if index < out.len() {
        let ((range, column), row) = (chunks.column(index), thread >> across.trailing_zeros());
        total = fold::strided(fold, &x[range], row * chunks.width + column, chunks.width << depth);
    }
    let totals = shared!([F::Total; THREADS]);
    totals[thread] = total;
    #[unroll]
    for step in 1..=THREADS.ilog2() {
        if step <= depth {
            thread::sync_threads();
            if thread < THREADS >> step {
                total = fold.combine(total, totals[thread + (THREADS >> step)]);
                totals[thread] = total;
            }
        }
    }
    if index < out.len() && thread < across {
        out.store(index, fold.finish(total));
    }
}

/// Writes the running totals of `count` columns, with a thread for each.
///
/// If a matrix has several chunks, `carried` has each column's total from the matrix's start to its chunk's end.
#[kernel]
pub fn scan_columns<T: Copy, F: Fold<T>>(
    fold: F,
    x: &[T],
    chunks: Chunks,
    count: usize,
    carried: &[F::Total],
    out: ScatterSlice<F::Output>,
) {
    let index = thread::index_1d().get();
    if index < count {
        let (range, column) = chunks.column(index);
        let is_first = (index / chunks.width).is_multiple_of(chunks.per_matrix);
        let mut total = if is_first { fold.identity() } else { carried[index - chunks.width] };
        let out = out.narrow(range.start, range.len());
        tiles::read_strided(&x[range], column, chunks.width, |at, element| {
            total = fold.combine(total, fold.lift(element));
            out.store(at, fold.finish(total));
        });
    }
}

/// Writes the running totals of an array, given the `totals` of its tiles, so that no block waits for another.
///
/// The tiles are those of `reduce` with as many `BYTES`.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn scan_after_totals<T: Copy, F: Fold<T>, const BYTES: usize>(
    fold: F,
    x: &[T],
    totals: &[F::Total],
    out: ScatterSlice<F::Output>,
) {
    let tiling = const { Tiling::of(BYTES, size_of::<T>()).widened(fold::widest::<T, F::Output>()) };
    tiling.require_grid(x.len());
    let (identity, combine) = (fold.identity(), |a, b| fold.combine(a, b));
    let (mut values, mut earlier) = ([identity; SLOTS], identity);
    tiling.read(x, block(), |slot, element| values[slot] = fold.lift(element));
    for tile in (tiles::thread()..block()).step_by(THREADS) {
        earlier = combine(earlier, totals[tile]);
    }
    let before_warp = |total| {
        let (parts, earlier) = (shared!([F::Total; 2 * WARPS]), scan_warp(earlier, combine));
        if lane() == LANES - 1 {
            (parts[tiles::warp()], parts[WARPS + tiles::warp()]) = (earlier, total);
        }
        thread::sync_threads();
        of_lane(scan_warp(parts[lane() % (2 * WARPS)], combine), WARPS - 1 + tiles::warp())
    };
    fold::scan_tile::<_, false>(tiling, &mut values, before_warp, identity, combine);
    tiling.write(&out, |slot| fold.finish(values[slot]));
}

/// Writes the running totals of rows of some length.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn scan_rows<T: Copy, F: Fold<T>>(
    fold: F,
    x: &[T],
    length: usize,
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<F::Output>,
) {
    fold::scan_segments(fold, x, cells, out, |tiling, heads| {
        // Places in a tile are small, so longer rows can stand for rows of a tile's length.
        let first = ((length - block() * tiling.len() % length) % length).min(tiling.len()) as u32;
        let period = length.clamp(1, tiling.len()) as u32;
        #[unroll]
        for slot in 0..tiling.slots {
            let place = tiling.place(slot) as u32;
            heads[slot] = (place >= first) & place.wrapping_sub(first).is_multiple_of(period);
        }
    });
}
