//! Matrices as parameters. A view takes its shape and strides from the array that is passed.
//!
//! The views whose names end in `32` check a range of a slice once, and are then indexed without checks.

pub use crate::proven::*;
pub use crate::spaces::{GridStrideRuns32, LinearTiles, RowMajorTiles, RuntimeRowMajorTiles};
use core::marker::PhantomData;
use core::ops::{Index, IndexMut};

/// A read-only matrix with any strides, indexed by `(row, column)`.
#[repr(C)]
pub struct View2D<'a, T> {
    ptr: *const T,
    rows: usize,
    cols: usize,
    row_stride: isize,
    col_stride: isize,
    marker: PhantomData<&'a T>,
}

/// A writable matrix with any strides. As with `&mut [T]`, the compiler must prove its accesses free of races.
#[repr(C)]
pub struct ViewMut2D<'a, T> {
    ptr: *mut T,
    rows: usize,
    cols: usize,
    row_stride: isize,
    col_stride: isize,
    marker: PhantomData<&'a mut T>,
}

impl<T> Clone for View2D<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View2D<'_, T> {}

macro_rules! reading {
    ($($View:ident),*) => {$(
        impl<T> $View<'_, T> {
            pub fn rows(&self) -> usize {
                self.rows
            }

            pub fn cols(&self) -> usize {
                self.cols
            }

            /// The element, or `None` outside the matrix.
            pub fn get(&self, row: usize, col: usize) -> Option<&T> {
                // SAFETY: it is inside the matrix.
                self.contains(row, col).then(|| unsafe { &*self.address(row, col) })
            }

            fn contains(&self, row: usize, col: usize) -> bool {
                row < self.rows && col < self.cols
            }

            /// LLVM would split one step in two, and then no longer know that the result is not null.
            ///
            /// # Safety
            /// The place must be inside the matrix, whose shape and strides the launcher took from a real array.
            unsafe fn address(&self, row: usize, col: usize) -> *mut T {
                unsafe { self.ptr.offset(row as isize * self.row_stride).offset(col as isize * self.col_stride) as _ }
            }
        }

        impl<T> Index<(usize, usize)> for $View<'_, T> {
            type Output = T;

            #[track_caller]
            fn index(&self, (row, col): (usize, usize)) -> &T {
                let Some(element) = self.get(row, col) else { outside(row, col, self.rows, self.cols) };
                element
            }
        }
    )*};
}
reading!(View2D, ViewMut2D);

impl<T> ViewMut2D<'_, T> {
    /// The element, or `None` outside the matrix.
    pub fn get_mut(&mut self, row: usize, col: usize) -> Option<&mut T> {
        // SAFETY: as for `get`, and the launcher refuses an array whose elements overlap.
        self.contains(row, col).then(|| unsafe { &mut *self.address(row, col) })
    }
}

impl<T> IndexMut<(usize, usize)> for ViewMut2D<'_, T> {
    #[track_caller]
    fn index_mut(&mut self, (row, col): (usize, usize)) -> &mut T {
        let (rows, cols) = (self.rows, self.cols);
        let Some(element) = self.get_mut(row, col) else { outside(row, col, rows, cols) };
        element
    }
}

#[track_caller]
fn outside(row: usize, col: usize, rows: usize, cols: usize) -> ! {
    panic!("index out of bounds: the shape is ({rows}, {cols}) but the index is ({row}, {col})")
}
