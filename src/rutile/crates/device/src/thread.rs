//! A thread's place in the launch, and the block barrier.

pub use crate::index::{FlatSpace, Index1D, Index2D, IndexFormula, Runtime2DIndex, ThreadIndex};
pub use crate::spaces::{ThreadCoord2D32, ThreadIndex32, WarpIndex, coord_2d_u32, index_1d_u32, warp_index};
use crate::{DisjointSlice, intrinsics};
use core::marker::PhantomData;

macro_rules! registers {
    ($($what:literal: $($name:ident = $intrinsic:ident),*;)*) => {$($(
        #[doc = $what]
        #[allow(non_snake_case)]
        pub fn $name() -> u32 {
            intrinsics::$intrinsic()
        }
    )*)*};
}

registers! {
    "The thread's place in its block.": threadIdx_x = thread_x, threadIdx_y = thread_y, threadIdx_z = thread_z;
    "The block's place in the grid.": blockIdx_x = block_x, blockIdx_y = block_y, blockIdx_z = block_z;
    "The threads in a block.": blockDim_x = block_dim_x, blockDim_y = block_dim_y, blockDim_z = block_dim_z;
    "The blocks in the grid.": gridDim_x = grid_dim_x, gridDim_y = grid_dim_y, gridDim_z = grid_dim_z;
}

instructions! {
    /// The multiprocessor that the thread is on at present.
    safe fn smid() -> u32;
    /// What `smid` is below.
    safe fn nsmid() -> u32;
    /// The driver's number for the launch. 0 on the CPU device.
    safe fn gridid() -> u64;
}

/// Waits until every thread of the block is here. Their earlier writes are then visible to each other.
pub fn sync_threads() {
    intrinsics::sync_threads();
}

/// The thread's number in a 1-D launch. In any other launch it is invalid, with the value `usize::MAX`.
pub fn index_1d<'k>() -> ThreadIndex<'k, Index1D> {
    ThreadIndex::new(intrinsics::index_1d())
}

/// The thread's global y coordinate.
pub fn index_2d_row() -> usize {
    intrinsics::global_y()
}

/// The thread's global x coordinate.
pub fn index_2d_col() -> usize {
    intrinsics::global_x()
}

/// `row * ROW_STRIDE + column`. `None` if the column is past the stride, on overflow, or in a 3-D launch.
pub fn index_2d<'k, const ROW_STRIDE: usize>() -> Option<ThreadIndex<'k, Index2D<ROW_STRIDE>>> {
    let (row, col) = (index_2d_row(), index_2d_col());
    let fits = ROW_STRIDE > 0 && row < usize::MAX / ROW_STRIDE;
    (intrinsics::is_2d() && col < ROW_STRIDE && fits).then(|| ThreadIndex::new(row * ROW_STRIDE + col))
}

/// The thread's row and column. `None` if the column is past the slice's row width, or in a 3-D launch.
pub fn index_2d_runtime<'k, T>(
    slice: &DisjointSlice<'_, T, Runtime2DIndex>,
) -> Option<ThreadIndex<'k, Runtime2DIndex>> {
    let (row, col) = (index_2d_row(), index_2d_col());
    (intrinsics::is_2d() && col < slice.row_width() as usize).then(|| ThreadIndex::at(row, col))
}

/// Evidence that a kernel runs under a launch contract. `#[kernel(launch_context = name)]` binds one.
pub struct LaunchContext<'k, Domain, Coordinates>(PhantomData<(*mut &'k (), Domain, Coordinates)>);

/// A reference to a [`LaunchContext`].
pub type LaunchContextRef<'k, Domain, Coordinates> = &'k LaunchContext<'k, Domain, Coordinates>;

#[doc(hidden)]
pub mod __internal {
    pub enum UnknownDomain {}
    pub enum Domain1 {}
    pub enum Domain2 {}
    pub enum Domain3 {}
    pub enum NativeCoordinates {}
    pub enum U32Coordinates {}

    pub fn launch_context<'k, Domain, Coordinates>() -> super::LaunchContext<'k, Domain, Coordinates> {
        super::LaunchContext(core::marker::PhantomData)
    }
}
