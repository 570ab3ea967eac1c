//! The spaces of a [`DisjointSlice`] in which a thread owns several elements, or a warp owns one, and their witnesses.

use crate::index::sealed::Sealed;
use crate::proven::{InBoundsMut32, RuntimeTileMut32, StaticTileMut32, StaticViewMut32, ThreadRunMut32};
use crate::thread::__internal::{Domain1, Domain2, U32Coordinates};
use crate::{DisjointSlice, FlatSpace, LaunchContextRef, SpaceLayout, ThreadIndex, intrinsics};
use core::marker::PhantomData;

/// One element a warp, which its lane 0 owns.
pub enum WarpIndex {}

/// `N` neighbouring elements a thread.
pub enum LinearTiles<const N: usize> {}

/// A rectangle a thread, in rows of a width that is known at compile time.
pub enum RowMajorTiles<const ROWS: usize, const COLS: usize, const ROW_STRIDE: usize> {}

/// A rectangle a thread, in rows of a width that comes with the slice.
pub enum RuntimeRowMajorTiles<const ROWS: usize, const COLS: usize> {}

impl Sealed for WarpIndex {}
impl FlatSpace for WarpIndex {}

impl SpaceLayout for WarpIndex {
    type Data = ();

    fn offset(index: ThreadIndex<'_, Self>, (): ()) -> Option<usize> {
        Some(index.get())
    }
}

macro_rules! tiled {
    ($($Space:ident<$($N:ident),*>: $Data:ty;)*) => {$(
        impl<$(const $N: usize),*> Sealed for $Space<$($N),*> {}

        impl<$(const $N: usize),*> SpaceLayout for $Space<$($N),*> {
            type Data = $Data;

            /// No `ThreadIndex` counts in this space.
            fn offset(_: ThreadIndex<'_, Self>, _: $Data) -> Option<usize> {
                None
            }
        }
    )*};
}

tiled! {
    LinearTiles<N>: ();
    RowMajorTiles<ROWS, COLS, ROW_STRIDE>: ();
    RuntimeRowMajorTiles<ROWS, COLS>: u32;
}

/// The warp's number in a 1-D launch, for its lane 0. A warp that is not full counts as one.
pub fn warp_index<'k>() -> Option<ThreadIndex<'k, WarpIndex>> {
    let (thread, warps) = (intrinsics::thread_x() as usize, intrinsics::block_dim_x().div_ceil(32) as usize);
    (crate::index_1d().is_valid() && thread.is_multiple_of(32))
        .then(|| ThreadIndex::new(intrinsics::block_x() as usize * warps + thread / 32))
}

/// The thread's number, in a launch where it fits in 32 bits.
#[derive(Clone, Copy)]
pub struct ThreadIndex32<'k>(ThreadIndex<'k>);

/// The thread's row and column, in a launch where they fit in 32 bits.
#[derive(Clone, Copy)]
pub struct ThreadCoord2D32<'k>(ThreadIndex<'k, crate::Runtime2DIndex>);

pub fn index_1d_u32<'k>(_: LaunchContextRef<'k, Domain1, U32Coordinates>) -> ThreadIndex32<'k> {
    ThreadIndex32(crate::index_1d())
}

pub fn coord_2d_u32<'k>(_: LaunchContextRef<'k, Domain2, U32Coordinates>) -> ThreadCoord2D32<'k> {
    // Another kernel may call this one in any launch. Under the contract the test costs nothing.
    let col = if intrinsics::is_2d() { intrinsics::global_x() } else { usize::MAX };
    ThreadCoord2D32(ThreadIndex::at(intrinsics::global_y(), col))
}

impl ThreadIndex32<'_> {
    pub fn get(&self) -> u32 {
        self.0.get() as u32
    }
}

impl ThreadCoord2D32<'_> {
    pub fn row(&self) -> u32 {
        self.0.row() as u32
    }

    pub fn col(&self) -> u32 {
        self.0.col() as u32
    }
}

impl<T> DisjointSlice<'_, T> {
    /// This thread's element.
    pub fn element_thread32(&mut self, index: ThreadIndex32<'_>) -> Option<InBoundsMut32<'_, T>> {
        self.get_mut(index.0).map(InBoundsMut32)
    }
}

impl<'a, T, const N: usize> DisjointSlice<'a, T, LinearTiles<N>> {
    /// This thread's elements, if all `N` are there.
    pub fn tile_thread32(&mut self, index: ThreadIndex32<'_>) -> Option<StaticViewMut32<'_, T, N>> {
        match self.thread_run32(index)? {
            ThreadRunMut32::Full(view) => Some(view),
            ThreadRunMut32::Clipped(_) => None,
        }
    }

    /// This thread's elements, if any are there.
    pub fn thread_run32(&mut self, index: ThreadIndex32<'_>) -> Option<ThreadRunMut32<'_, T, N>> {
        self.run(index.0.get())
    }

    /// This thread's elements, and those that are a whole number of grids further on.
    pub fn grid_stride_runs32(&mut self, index: ThreadIndex32<'_>) -> GridStrideRuns32<'_, 'a, T, N> {
        GridStrideRuns32 { slice: self, next: index.0.get() }
    }

    fn run(&mut self, number: usize) -> Option<ThreadRunMut32<'_, T, N>> {
        const { assert!(N > 0 && N <= u32::MAX as usize, "a thread owns from 1 to 2^32 - 1 elements") };
        if number >= self.len().div_ceil(N) || size_of::<T>() == 0 {
            return None;
        }
        let count = (self.len() - number * N).min(N);
        // SAFETY: the run is in bounds, and its number is the thread's own, or that and a multiple of all the threads.
        Some(ThreadRunMut32::of(unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr().add(number * N), count) }))
    }
}

/// A thread's runs of elements, one after another.
pub struct GridStrideRuns32<'s, 'a, T, const N: usize> {
    slice: &'s mut DisjointSlice<'a, T, LinearTiles<N>>,
    next: usize,
}

impl<T, const N: usize> GridStrideRuns32<'_, '_, T, N> {
    pub fn next_run(&mut self) -> Option<ThreadRunMut32<'_, T, N>> {
        let number = self.next;
        self.next = number.saturating_add(threads());
        self.slice.run(number)
    }

    /// The elements from one run to the next.
    pub fn period(&self) -> usize {
        threads() * N
    }
}

fn threads() -> usize {
    intrinsics::grid_dim_x() as usize * intrinsics::block_dim_x() as usize
}

fn rectangle<'a, T, S: SpaceLayout, const ROWS: usize, const COLS: usize>(
    slice: &'a mut DisjointSlice<'_, T, S>,
    place: ThreadCoord2D32<'_>,
    stride: usize,
) -> Option<RuntimeTileMut32<'a, T, ROWS, COLS>> {
    const { assert!(ROWS > 0 && COLS > 0 && ROWS | COLS < 1 << 16, "a tile has from 1 to 65535 rows and columns") };
    if place.0.col() >= stride / COLS || size_of::<T>() == 0 {
        return None;
    }
    let (top, left) = (place.0.row() * ROWS, place.0.col() * COLS);
    let end = (top + ROWS - 1).checked_mul(stride)?.checked_add(left + COLS)?;
    let corner = slice.as_mut_ptr().wrapping_add(top * stride + left);
    (end <= slice.len()).then_some(RuntimeTileMut32 { corner, stride, marker: PhantomData })
}

impl<T, const ROWS: usize, const COLS: usize, const STRIDE: usize>
    DisjointSlice<'_, T, RowMajorTiles<ROWS, COLS, STRIDE>>
{
    /// This thread's rectangle, if all of it is there.
    pub fn tile_2d32(&mut self, place: ThreadCoord2D32<'_>) -> Option<StaticTileMut32<'_, T, ROWS, COLS, STRIDE>> {
        rectangle(self, place, STRIDE).map(StaticTileMut32)
    }
}

impl<T, const ROWS: usize, const COLS: usize> DisjointSlice<'_, T, RuntimeRowMajorTiles<ROWS, COLS>> {
    /// This thread's rectangle, if all of it is there.
    pub fn tile_2d32_rt(&mut self, place: ThreadCoord2D32<'_>) -> Option<RuntimeTileMut32<'_, T, ROWS, COLS>> {
        let stride = self.row_width() as usize;
        rectangle(self, place, stride)
    }
}
