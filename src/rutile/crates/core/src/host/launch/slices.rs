//! What launchers take for a kernel's slices and matrices.

use crate::host::driver::stream::Queue;
use crate::host::memory::allocation::Allocation;
use cuda_macros::each;
use cudarc::driver::SyncOnDrop;
use std::marker::PhantomData;
use std::{rc::Rc, sync::Arc};

/// Memory that is lent to one launch.
pub struct Region<'a> {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) length: usize,
    pub(crate) source: Source<'a>,
}

pub(crate) enum Source<'a> {
    Device(&'a Arc<Allocation>),
    Host,
    /// Memory of cudarc's, with the stream in whose order it lives. Dropping the guard tells cudarc of our use.
    Cudarc(Queue, #[allow(dead_code)] SyncOnDrop<'a>),
}

impl<'a> Region<'a> {
    /// # Safety
    /// `length` elements at `address` must lie within the allocation.
    #[inline]
    pub unsafe fn device<T>(allocation: &'a Arc<Allocation>, address: u64, length: usize) -> Self {
        Self::of::<T>(Source::Device(allocation), address, length)
    }

    #[inline]
    pub(crate) fn of<T>(source: Source<'a>, address: u64, length: usize) -> Self {
        Self { address, bytes: length * size_of::<T>(), length, source }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub fn length(&self) -> usize {
        self.length
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address) < (self.address + self.bytes as u64).min(other.address + other.bytes as u64)
    }
}

/// What a kernel's `&[T]` takes: a buffer, a view, a buffer of cudarc's, or on the CPU device a host slice.
///
/// # Safety
/// The region must hold values of `T`, and nothing may write it while it is lent.
#[diagnostic::on_unimplemented(message = "a kernel cannot read a `{Self}` as a slice of `{T}`")]
pub unsafe trait KernelSliceArg<T> {
    #[doc(hidden)]
    fn region(&self) -> Region<'_>;
}

/// What a kernel's `&mut [T]` or `DisjointSlice<T>` takes.
///
/// # Safety
/// The region must hold values of `T`, and nothing may use it while it is lent.
#[diagnostic::on_unimplemented(message = "a kernel cannot write a `{Self}` as a slice of `{T}`")]
pub unsafe trait KernelSliceArgMut<T> {
    #[doc(hidden)]
    fn region_mut(&mut self) -> Region<'_>;

    /// Borrows a buffer or a reference to one alike, for `cuda_launch!`.
    #[doc(hidden)]
    fn __reborrow(&mut self) -> &mut Self {
        self
    }
}

macro_rules! host_slices {
    ($([$($generics:tt)*] $kind:ty),*) => {$(
        unsafe impl<T, $($generics)*> KernelSliceArg<T> for $kind {
            fn region(&self) -> Region<'_> {
                Region::of::<T>(Source::Host, self.as_ptr() as u64, self.len())
            }
        }

        unsafe impl<T, $($generics)*> KernelSliceArgMut<T> for $kind {
            fn region_mut(&mut self) -> Region<'_> {
                Region::of::<T>(Source::Host, self.as_mut_ptr() as u64, self.len())
            }
        }
    )*};
}
host_slices!([] [T], [] Vec<T>, [const N: usize] [T; N]);

each!(pointer in [&B, &mut B, Box::<B>, Rc::<B>, Arc::<B>] =>
    unsafe impl<T, B: KernelSliceArg<T> + ?Sized> KernelSliceArg<T> for @pointer {
        #[inline]
        fn region(&self) -> Region<'_> {
            B::region(self)
        }
    }
);

each!(pointer in [&mut B, Box::<B>] =>
    unsafe impl<T, B: KernelSliceArgMut<T> + ?Sized> KernelSliceArgMut<T> for @pointer {
        #[inline]
        fn region_mut(&mut self) -> Region<'_> {
            B::region_mut(self)
        }
    }
);

/// An output with the width of its rows, for a `DisjointSlice` whose index space takes that at run time.
pub struct RowWidth<'a, T> {
    pub(crate) region: Region<'a>,
    pub(crate) width: u32,
    element: PhantomData<&'a mut [T]>,
}

impl<'a, T> RowWidth<'a, T> {
    pub fn new(buffer: &'a mut (impl KernelSliceArgMut<T> + ?Sized), width: u32) -> Self {
        Self { region: buffer.region_mut(), width, element: PhantomData }
    }
}

/// A [`RowWidth`] that owns its buffer.
pub struct RowWidthOwned<B> {
    buffer: B,
    width: u32,
}

impl<B> RowWidthOwned<B> {
    pub fn new(buffer: B, width: u32) -> Self {
        Self { buffer, width }
    }

    pub fn into_buffer(self) -> B {
        self.buffer
    }

    pub fn borrowed<T>(&mut self) -> RowWidth<'_, T>
    where
        B: KernelSliceArgMut<T>,
    {
        RowWidth::new(&mut self.buffer, self.width)
    }
}

macro_rules! matrices {
    ($($(#[$doc:meta])* $name:ident $kind:ident $method:ident [$($mutable:tt)?];)*) => {$(
        $(#[$doc])*
        pub struct $name<'a, T> {
            pub(crate) region: Region<'a>,
            /// Rows, columns, and their strides in elements.
            pub(crate) words: [usize; 4],
            element: PhantomData<&'a $($mutable)? [T]>,
        }

        impl<'a, T> $name<'a, T> {
            /// Rows that follow each other. Panics if the buffer is too short.
            pub fn new(buffer: &'a $($mutable)? (impl $kind<T> + ?Sized), rows: usize, columns: usize) -> Self {
                Self::with_pitch(buffer, rows, columns, columns)
            }

            /// Rows that start `pitch` elements apart. Panics if they overlap, or the buffer is too short.
            pub fn with_pitch(
                buffer: &'a $($mutable)? (impl $kind<T> + ?Sized),
                rows: usize,
                columns: usize,
                pitch: usize,
            ) -> Self {
                let region = buffer.$method();
                require_fit(region.length, rows, columns, pitch);
                Self { region, words: [rows, columns, pitch, 1], element: PhantomData }
            }

            pub fn transposed(self) -> Self {
                let [rows, columns, down, across] = self.words;
                Self { words: [columns, rows, across, down], ..self }
            }
        }
    )*};
}
matrices! {
    /// What a kernel's `View2D<T>` takes.
    Matrix KernelSliceArg region [];
    /// What a kernel's `ViewMut2D<T>` takes.
    MatrixMut KernelSliceArgMut region_mut [mut];
}

#[track_caller]
fn require_fit(length: usize, rows: usize, columns: usize, pitch: usize) {
    assert!(pitch >= columns, "rows of {columns} elements cannot start {pitch} apart");
    let end = if rows == 0 || columns == 0 { 0 } else { (rows as u128 - 1) * pitch as u128 + columns as u128 };
    assert!(end <= length as u128, "a matrix of {rows} x {columns} needs {end} elements, and the buffer has {length}");
}
