//! `ThreadIndex`, and the spaces that it counts in.

use core::cmp::Ordering;
use core::fmt;
use core::marker::PhantomData;
use core::ops::{Add, BitAnd, BitOr, BitXor, Div, Index, IndexMut, Mul, Rem, Shl, Shr, Sub};

/// One element a thread, in a 1-D launch.
pub enum Index1D {}

/// One element a thread, in rows of a width known at compile time.
pub enum Index2D<const ROW_STRIDE: usize> {}

/// One element a thread, in rows of a width that comes with the slice.
pub enum Runtime2DIndex {}

pub(crate) mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Index1D {}
    impl<const S: usize> Sealed for super::Index2D<S> {}
    impl Sealed for super::Runtime2DIndex {}
}

/// A space whose index is one number.
pub trait FlatSpace: sealed::Sealed {}
impl FlatSpace for Index1D {}
impl<const S: usize> FlatSpace for Index2D<S> {}

/// A space whose index follows from the thread's place alone.
pub trait IndexFormula: FlatSpace + Sized {
    /// This thread's index, if it has one.
    fn own<'k>() -> Option<ThreadIndex<'k, Self>>;
}

impl IndexFormula for Index1D {
    fn own<'k>() -> Option<ThreadIndex<'k, Self>> {
        Some(crate::index_1d())
    }
}

impl<const S: usize> IndexFormula for Index2D<S> {
    fn own<'k>() -> Option<ThreadIndex<'k, Self>> {
        crate::index_2d()
    }
}

/// An index that no other thread of the launch has.
///
/// A flat one indexes slices, and compares and computes with `usize`. It is neither `Send` nor `Sync`, so safe code
/// cannot hand it to another thread.
#[repr(C)]
pub struct ThreadIndex<'k, S = Index1D> {
    /// The index in a flat space, and the column in a `Runtime2DIndex`.
    value: usize,
    row: usize,
    marker: PhantomData<(*const S, &'k ())>,
}

impl<S> Clone for ThreadIndex<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for ThreadIndex<'_, S> {}

impl<S> ThreadIndex<'_, S> {
    pub(crate) fn new(value: usize) -> Self {
        Self::at(0, value)
    }

    pub(crate) fn at(row: usize, value: usize) -> Self {
        Self { value, row, marker: PhantomData }
    }

    /// False for the result of `index_1d` in a launch that is not 1-D.
    pub fn is_valid(&self) -> bool {
        self.value != usize::MAX
    }
}

impl<S: FlatSpace> ThreadIndex<'_, S> {
    pub fn get(&self) -> usize {
        self.value
    }

    pub fn in_bounds(&self, len: usize) -> bool {
        self.value < len
    }
}

impl ThreadIndex<'_, Runtime2DIndex> {
    pub fn row(&self) -> usize {
        self.row
    }

    pub fn col(&self) -> usize {
        self.value
    }
}

impl<S: FlatSpace> fmt::Debug for ThreadIndex<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.value, f)
    }
}

impl<S: FlatSpace> fmt::Display for ThreadIndex<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.value, f)
    }
}

impl fmt::Debug for ThreadIndex<'_, Runtime2DIndex> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&(self.row, self.value), f)
    }
}

impl<S: FlatSpace> From<ThreadIndex<'_, S>> for usize {
    fn from(index: ThreadIndex<'_, S>) -> usize {
        index.value
    }
}

impl<S: FlatSpace> PartialEq<usize> for ThreadIndex<'_, S> {
    fn eq(&self, other: &usize) -> bool {
        self.value == *other
    }
}

/// The comparisons are spelt out so that each is one instruction from the start.
macro_rules! comparisons {
    ($($method:ident $operator:tt),*) => {
        impl<S: FlatSpace> PartialOrd<usize> for ThreadIndex<'_, S> {
            fn partial_cmp(&self, other: &usize) -> Option<Ordering> {
                self.value.partial_cmp(other)
            }
            $(fn $method(&self, other: &usize) -> bool { self.value $operator *other })*
        }
    };
}
comparisons!(lt <, le <=, gt >, ge >=);

macro_rules! arithmetic {
    ($($Trait:ident $method:ident),*) => {$(
        impl<S: FlatSpace> $Trait<usize> for ThreadIndex<'_, S> {
            type Output = usize;
            #[track_caller]
            fn $method(self, other: usize) -> usize {
                self.value.$method(other)
            }
        }

        impl<S: FlatSpace> $Trait<ThreadIndex<'_, S>> for usize {
            type Output = usize;
            #[track_caller]
            fn $method(self, other: ThreadIndex<'_, S>) -> usize {
                self.$method(other.value)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div, Rem rem, BitAnd bitand, BitOr bitor, BitXor bitxor, Shl shl, Shr shr);

impl<T, S: FlatSpace> Index<ThreadIndex<'_, S>> for [T] {
    type Output = T;

    #[track_caller]
    fn index(&self, index: ThreadIndex<'_, S>) -> &T {
        &self[index.value]
    }
}

impl<T, S: FlatSpace> IndexMut<ThreadIndex<'_, S>> for [T] {
    #[track_caller]
    fn index_mut(&mut self, index: ThreadIndex<'_, S>) -> &mut T {
        &mut self[index.value]
    }
}
