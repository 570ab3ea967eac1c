//! An output of which each thread can reach only its own element.

use crate::index::sealed::Sealed;
pub use crate::index::{Index1D, Index2D, IndexFormula, Runtime2DIndex, ThreadIndex};
pub use crate::spaces::{LinearTiles, RowMajorTiles, RuntimeRowMajorTiles, WarpIndex};
use core::marker::PhantomData;

/// How a [`DisjointSlice`] shares its elements among threads.
pub trait SpaceLayout: Sealed + Sized {
    /// What the slice carries besides its pointer and length.
    type Data: Copy;

    /// The element that an index stands for. Different indices give different elements.
    #[doc(hidden)]
    fn offset(index: ThreadIndex<'_, Self>, data: Self::Data) -> Option<usize>;
}

impl SpaceLayout for Index1D {
    type Data = ();

    fn offset(index: ThreadIndex<'_, Self>, (): ()) -> Option<usize> {
        Some(index.get())
    }
}

impl<const ROW_STRIDE: usize> SpaceLayout for Index2D<ROW_STRIDE> {
    type Data = ();

    fn offset(index: ThreadIndex<'_, Self>, (): ()) -> Option<usize> {
        Some(index.get())
    }
}

impl SpaceLayout for Runtime2DIndex {
    type Data = u32;

    fn offset(index: ThreadIndex<'_, Self>, width: u32) -> Option<usize> {
        // The index may come from a wider slice. A row is below 2^26, so the product cannot wrap.
        (index.col() < width as usize).then(|| index.row() * width as usize + index.col())
    }
}

/// A mutable slice that is free of races by construction: an element is reached only with a [`ThreadIndex`].
#[repr(C)]
pub struct DisjointSlice<'a, T, S: SpaceLayout = Index1D> {
    ptr: *mut T,
    len: usize,
    data: S::Data,
    marker: PhantomData<(&'a mut [T], S)>,
}

// SAFETY: it owns its borrow as `&mut [T]` does.
unsafe impl<T: Send, S: SpaceLayout> Send for DisjointSlice<'_, T, S> {}

impl<T, S: SpaceLayout> DisjointSlice<'_, T, S> {
    /// # Safety
    /// `ptr` must point to `len` elements that are reached only through slices with the same `len` and `data`, one in
    /// each thread.
    pub unsafe fn from_raw_parts_with_space(ptr: *mut T, len: usize, data: S::Data) -> Self {
        Self { ptr, len, data, marker: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.ptr
    }

    /// This thread's element. `None` if the index is invalid or past the end, or if `T` has no size.
    pub fn get_mut(&mut self, index: ThreadIndex<'_, S>) -> Option<&mut T> {
        let offset = S::offset(index, self.data)?;
        // SAFETY: it is in bounds, and no other thread has this index.
        (offset < self.len && size_of::<T>() != 0).then(|| unsafe { self.get_unchecked_mut(offset) })
    }

    /// # Safety
    /// `index` must be in bounds, and no other thread may use that element meanwhile.
    pub unsafe fn get_unchecked_mut(&mut self, index: usize) -> &mut T {
        unsafe { &mut *self.ptr.add(index) }
    }
}

impl<'a, T, S: SpaceLayout<Data = ()>> DisjointSlice<'a, T, S> {
    /// # Safety
    /// As for [`Self::from_raw_parts_with_space`].
    pub unsafe fn from_raw_parts(ptr: *mut T, len: usize) -> Self {
        unsafe { Self::from_raw_parts_with_space(ptr, len, ()) }
    }

    /// # Safety
    /// As for [`Self::from_raw_parts_with_space`].
    pub unsafe fn from_mut_slice(slice: &'a mut [T]) -> Self {
        unsafe { Self::from_raw_parts(slice.as_mut_ptr(), slice.len()) }
    }
}

impl<T, S: SpaceLayout + IndexFormula> DisjointSlice<'_, T, S> {
    /// This thread's element and its index.
    pub fn get_mut_indexed<'k>(&mut self) -> Option<(&mut T, ThreadIndex<'k, S>)> {
        let index = S::own()?;
        Some((self.get_mut(index)?, index))
    }
}

impl<T, S: SpaceLayout<Data = u32>> DisjointSlice<'_, T, S> {
    pub fn row_width(&self) -> u32 {
        self.data
    }
}
