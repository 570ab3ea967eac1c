//! Reductions and scans.

use super::chain;
use super::tiles::{self, LANES, Plain, SLOTS, THREADS, Tiling, block, blocks, lane, of_lane, scan_warp, shuffled};
use cuda_device::prelude::*;

/// What each thread should hold of a tile, in a long array. A short one is summed sooner with less.
pub const REDUCE_BYTES: usize = 64;
const SCAN_BYTES: usize = 128;

/// How elements combine. They may do so in a wider type than their own or the result's.
pub trait Fold<T>: Copy {
    type Total: Plain;
    type Output: Copy;

    fn identity(&self) -> Self::Total;
    fn lift(&self, element: T) -> Self::Total;
    fn combine(&self, left: Self::Total, right: Self::Total) -> Self::Total;
    fn finish(&self, total: Self::Total) -> Self::Output;
}

/// An associative function, and the value that it ignores.
#[derive(Clone, Copy)]
pub struct Monoid<T, F> {
    pub identity: T,
    pub combine: F,
}

impl<T: Plain, F: Fn(T, T) -> T + Copy> Fold<T> for Monoid<T, F> {
    type Total = T;
    type Output = T;

    fn identity(&self) -> T {
        self.identity
    }

    fn lift(&self, element: T) -> T {
        element
    }

    fn combine(&self, left: T, right: T) -> T {
        (self.combine)(left, right)
    }

    fn finish(&self, total: T) -> T {
        total
    }
}

pub const fn reduce_tiling<T>(bytes: usize) -> Tiling {
    Tiling::of(bytes, size_of::<T>()).widened(size_of::<T>())
}

/// `A` is what the elements are combined as.
pub const fn scan_tiling<T, A, Output>() -> Tiling {
    Tiling::of(SCAN_BYTES, size_of::<A>()).widened(widest::<T, Output>())
}

pub const fn widest<A, B>() -> usize {
    if size_of::<A>() > size_of::<B>() { size_of::<A>() } else { size_of::<B>() }
}

/// Writes one total for each block. The blocks take the tiles in turn, so there may be any number of them.
pub fn reduce<T: Copy, F: Fold<T>, const BYTES: usize>(fold: F, x: &[T], out: ScatterSlice<F::Output>) {
    let tiling = const { reduce_tiling::<T>(BYTES) };
    let (mut total, mut tile) = (fold.identity(), block());
    while tile * tiling.len() < x.len() {
        let mut part = fold.identity();
        tiling.read(x, tile, |_, element| part = fold.combine(part, fold.lift(element)));
        (total, tile) = (fold.combine(total, part), tile + blocks());
    }
    let total = block::reduce(total, |a, b| fold.combine(a, b));
    if tiles::thread() == 0 {
        out.store(block(), fold.finish(total));
    }
}

/// Gives the total of every `step`th element from `at` on.
pub fn strided<T: Copy, F: Fold<T>>(fold: F, x: &[T], at: usize, step: usize) -> F::Total {
    let mut total = fold.identity();
    tiles::read_strided(x, at, step, |_, element| total = fold.combine(total, fold.lift(element)));
    total
}

/// Writes `parts` totals for each segment. Each is the work of `lanes` neighbouring threads, a power of two up to 32.
pub fn reduce_segments<T: Copy, F: Fold<T>>(
    fold: F,
    x: &[T],
    bounds: impl Fn(usize) -> (usize, usize),
    (parts, lanes): (usize, usize),
    out: ScatterSlice<F::Output>,
) {
    let thread = block() * THREADS + tiles::thread();
    let (index, mut total) = (thread >> lanes.trailing_zeros(), fold.identity());
    if index < out.len() {
        let (start, end) = bounds(index / parts);
        total = strided(fold, &x[start..end], index % parts * lanes + (thread & (lanes - 1)), parts * lanes);
    }
    for step in 0..LANES.ilog2() {
        let above = shuffled(total, |word| warp::shuffle_down(word, 1 << step));
        if 1 << step < lanes {
            total = fold.combine(total, above);
        }
    }
    if index < out.len() && thread & (lanes - 1) == 0 {
        out.store(index, fold.finish(total));
    }
}

/// Replaces each value of this block's tile by the total of all up to it, or with `EXCLUSIVE` of all before it.
///
/// `before_warp` takes the total of the thread's warp, and gives that of all the launch's warps before it.
#[device]
pub fn scan_tile<A: Plain, const EXCLUSIVE: bool>(
    tiling: Tiling,
    values: &mut [A; SLOTS],
    before_warp: impl FnOnce(A) -> A,
    identity: A,
    combine: impl Fn(A, A) -> A,
) {
    let (rows, width) = (tiling.slots / tiling.width, tiling.width);
    // In each row, a lane's last value becomes the warp's total up to it, and the others the lane's own total.
    let mut total = identity;
    #[unroll]
    for row in 0..rows {
        let (first, last) = (row * width, row * width + width - 1);
        #[unroll]
        for slot in first..last {
            values[slot + 1] = combine(values[slot], values[slot + 1]);
        }
        values[last] = combine(total, scan_warp(values[last], &combine));
        total = of_lane(values[last], LANES - 1);
    }

    // A lane starts where the one before it ends, and the first lane where the last one ended in the row before.
    let before = before_warp(total);
    let mut end = before;
    #[unroll]
    for row in 0..rows {
        let (first, last, earlier) = (row * width, row * width + width - 1, end);
        end = combine(before, values[last]);
        let start = of_lane(if lane() == LANES - 1 { earlier } else { end }, lane() + LANES - 1);
        #[unroll]
        for column in 1..width {
            values[last - column + usize::from(EXCLUSIVE)] = combine(start, values[last - column]);
        }
        if EXCLUSIVE { values[first] = start } else { values[last] = end }
    }
}

pub fn scan<T: Copy, F: Fold<T>, const EXCLUSIVE: bool>(
    fold: F,
    x: &[T],
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<F::Output>,
) {
    let tiling = const { scan_tiling::<T, F::Total, F::Output>() };
    tiling.require_grid(x.len());
    tiling.fetch_ahead(x, size_of::<T>());
    let mut values = [fold.identity(); SLOTS];
    tiling.read(x, block(), |slot, element| values[slot] = fold.lift(element));
    let (identity, combine) = (fold.identity(), |a, b| fold.combine(a, b));
    let before_warp = |total| chain::before_warp(cells, total, identity, combine);
    scan_tile::<_, EXCLUSIVE>(tiling, &mut values, before_warp, identity, combine);
    tiling.write(&out, |slot| fold.finish(values[slot]));
}

/// A total, and whether it has started again at the head of a segment.
pub type Restarting<A> = (A, u32);

/// `find_heads` marks the slots of this block's tile at which segments start.
#[device]
pub fn scan_segments<T: Copy, F: Fold<T>>(
    fold: F,
    x: &[T],
    cells: &[DeviceAtomicU64],
    out: ScatterSlice<F::Output>,
    find_heads: impl FnOnce(Tiling, &mut [bool; SLOTS]),
) {
    let tiling = const { scan_tiling::<T, Restarting<F::Total>, F::Output>() };
    tiling.require_grid(x.len());
    tiling.fetch_ahead(x, size_of::<T>());
    let identity = (fold.identity(), 0);
    let (mut values, mut heads) = ([identity; SLOTS], [false; SLOTS]);
    tiling.read(x, block(), |slot, element| values[slot].0 = fold.lift(element));
    find_heads(tiling, &mut heads);
    #[unroll]
    for slot in 0..tiling.slots {
        values[slot].1 = heads[slot].into();
    }
    let combine = |a: Restarting<F::Total>, b: Restarting<_>| if b.1 == 0 { (fold.combine(a.0, b.0), a.1) } else { b };
    let before_warp = |total| chain::before_warp(cells, total, identity, combine);
    scan_tile::<_, false>(tiling, &mut values, before_warp, identity, combine);
    tiling.write(&out, |slot| fold.finish(values[slot].0));
}
