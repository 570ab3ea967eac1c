//! The views of [`crate::view`] that check a range once, and are then indexed without checks.

use core::marker::PhantomData;

/// A `u32` that is below `N`.
#[derive(Clone, Copy)]
pub struct LocalIndex32<const N: usize>(u32);

impl<const N: usize> LocalIndex32<N> {
    pub const fn new(index: u32) -> Option<Self> {
        if (index as usize) < N { Some(Self(index)) } else { None }
    }

    pub const fn constant<const I: u32>() -> Self {
        const { assert!((I as usize) < N, "the index is outside the view") };
        Self(I)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

/// One element.
pub struct InBounds32<'a, T>(&'a T);

/// One element that can be written.
pub struct InBoundsMut32<'a, T>(pub(crate) &'a mut T);

/// `N` elements.
pub struct StaticView32<'a, T, const N: usize>(&'a [T; N]);

/// `N` elements that can be written.
pub struct StaticViewMut32<'a, T, const N: usize>(&'a mut [T; N]);

macro_rules! views {
    ($Element:ident, $View:ident, $first:ident $(, $mutable:tt)?) => {
        impl<T> $Element<'_, T> {
            pub fn get(&self) -> &T {
                self.0
            }

            pub fn read(&self) -> T where T: Copy {
                *self.0
            }
        }

        #[allow(clippy::len_without_is_empty)]
        impl<'a, T, const N: usize> $View<'a, T, N> {
            /// The slice's first `N` elements, if it has them.
            pub fn from_slice(slice: &'a $($mutable)? [T]) -> Option<Self> {
                slice.$first().map(Self)
            }

            pub fn at(&$($mutable)? self, index: LocalIndex32<N>) -> $Element<'_, T> {
                // SAFETY: the type bounds the index.
                unsafe { core::hint::assert_unchecked((index.0 as usize) < N) };
                $Element(&$($mutable)? self.0[index.0 as usize])
            }

            pub fn at_const<const I: u32>(&$($mutable)? self) -> $Element<'_, T> {
                self.at(LocalIndex32::constant::<I>())
            }

            pub const fn len(&self) -> u32 {
                N as u32
            }
        }
    };
}
views!(InBounds32, StaticView32, first_chunk);
views!(InBoundsMut32, StaticViewMut32, first_chunk_mut, mut);

impl<T> InBoundsMut32<'_, T> {
    pub fn get_mut(&mut self) -> &mut T {
        self.0
    }

    pub fn write(&mut self, value: T) {
        *self.0 = value;
    }
}

/// A rectangle in rows of a width that is known at compile time.
pub struct StaticTileMut32<'a, T, const ROWS: usize, const COLS: usize, const STRIDE: usize>(
    pub(crate) RuntimeTileMut32<'a, T, ROWS, COLS>,
);

/// A rectangle in rows of any width.
pub struct RuntimeTileMut32<'a, T, const ROWS: usize, const COLS: usize> {
    pub(crate) corner: *mut T,
    pub(crate) stride: usize,
    pub(crate) marker: PhantomData<&'a mut T>,
}

impl<T, const ROWS: usize, const COLS: usize> RuntimeTileMut32<'_, T, ROWS, COLS> {
    pub fn at(&mut self, row: LocalIndex32<ROWS>, col: LocalIndex32<COLS>) -> InBoundsMut32<'_, T> {
        // SAFETY: the whole rectangle was checked, and the types bound the indices.
        InBoundsMut32(unsafe { &mut *self.corner.add(row.0 as usize * self.stride + col.0 as usize) })
    }

    pub fn at_const<const ROW: u32, const COL: u32>(&mut self) -> InBoundsMut32<'_, T> {
        self.at(LocalIndex32::constant::<ROW>(), LocalIndex32::constant::<COL>())
    }

    pub const fn rows(&self) -> u32 {
        ROWS as u32
    }

    pub const fn cols(&self) -> u32 {
        COLS as u32
    }

    pub const fn stride(&self) -> u32 {
        self.stride as u32
    }
}

impl<'a, T, const ROWS: usize, const COLS: usize, const STRIDE: usize> core::ops::Deref
    for StaticTileMut32<'a, T, ROWS, COLS, STRIDE>
{
    type Target = RuntimeTileMut32<'a, T, ROWS, COLS>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, const ROWS: usize, const COLS: usize, const STRIDE: usize> core::ops::DerefMut
    for StaticTileMut32<'_, T, ROWS, COLS, STRIDE>
{
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Some elements that can be written.
pub struct RuntimeViewMut32<'a, T>(&'a mut [T]);

#[allow(clippy::len_without_is_empty)]
impl<T> RuntimeViewMut32<'_, T> {
    pub fn at(&mut self, index: u32) -> Option<InBoundsMut32<'_, T>> {
        self.0.get_mut(index as usize).map(InBoundsMut32)
    }

    pub fn len(&self) -> u32 {
        self.0.len() as u32
    }
}

/// A thread's `N` elements, or fewer at the end of the slice.
pub enum ThreadRunMut32<'a, T, const N: usize> {
    Full(StaticViewMut32<'a, T, N>),
    Clipped(RuntimeViewMut32<'a, T>),
}

#[allow(clippy::len_without_is_empty)]
impl<'a, T, const N: usize> ThreadRunMut32<'a, T, N> {
    pub(crate) fn of(elements: &'a mut [T]) -> Self {
        if elements.len() < N {
            return Self::Clipped(RuntimeViewMut32(elements));
        }
        Self::Full(StaticViewMut32::from_slice(elements).expect("it has `N` elements"))
    }

    pub fn at(&mut self, index: u32) -> Option<InBoundsMut32<'_, T>> {
        match self {
            Self::Full(view) => Some(view.at(LocalIndex32::new(index)?)),
            Self::Clipped(view) => view.at(index),
        }
    }

    pub fn len(&self) -> u32 {
        match self {
            Self::Full(view) => view.len(),
            Self::Clipped(view) => view.len(),
        }
    }

    pub fn is_clipped(&self) -> bool {
        matches!(self, Self::Clipped(_))
    }
}

/// A slice seen as rows that are `stride` apart.
#[derive(Clone, Copy)]
pub struct MatrixView32<'a, T> {
    elements: &'a [T],
    stride: u32,
}

impl<'a, T: Copy> MatrixView32<'a, T> {
    pub fn new(elements: &'a [T], stride: u32) -> Self {
        Self { elements, stride }
    }

    /// The first `cols` elements of a row, if it has them.
    pub fn row(&self, row: u32, cols: u32) -> Option<RowView32<'a, T>> {
        Line::new(self.elements, row as usize * self.stride as usize, 1, cols).filter(|_| cols <= self.stride)
    }

    /// The first `rows` elements of a column, if it has them.
    pub fn col(&self, col: u32, rows: u32) -> Option<ColView32<'a, T>> {
        Line::new(self.elements, col as usize, self.stride, rows).filter(|_| col < self.stride)
    }
}

/// A row or a column, all of which is inside its slice.
#[derive(Clone, Copy)]
pub struct Line<'a, T, const IS_ROW: bool> {
    first: *const T,
    step: u32,
    len: u32,
    marker: PhantomData<&'a T>,
}

pub type RowView32<'a, T> = Line<'a, T, true>;
pub type ColView32<'a, T> = Line<'a, T, false>;

#[allow(clippy::len_without_is_empty)]
impl<'a, T: Copy, const IS_ROW: bool> Line<'a, T, IS_ROW> {
    fn new(elements: &'a [T], start: usize, step: u32, len: u32) -> Option<Self> {
        let fits = len == 0 || start + (len as usize - 1) * (step as usize) < elements.len();
        fits.then(|| Self { first: elements.as_ptr().wrapping_add(start), step, len, marker: PhantomData })
    }

    pub const fn empty() -> Self {
        Self { first: core::ptr::dangling(), step: 1, len: 0, marker: PhantomData }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn get(&self, index: u32) -> Option<T> {
        let step = if IS_ROW { 1 } else { self.step as usize };
        // SAFETY: the last element was checked.
        (index < self.len).then(|| unsafe { *self.first.add(index as usize * step) })
    }

    pub fn iter(&self) -> impl Iterator<Item = T> + use<'a, T, IS_ROW> {
        let line = *self;
        (0..line.len).map_while(move |index| line.get(index))
    }
}

impl<'a, T: Copy> RowView32<'a, T> {
    /// The pairs of elements, if both have one length.
    pub fn zip_exact(self, col: ColView32<'a, T>) -> Option<ZipView32<'a, T>> {
        (self.len == col.len).then_some(ZipView32 { row: self, col: Line { len: self.len, ..col }, next: 0 })
    }
}

/// Yields the pairs of a row's and a column's elements.
#[derive(Clone)]
pub struct ZipView32<'a, T> {
    row: RowView32<'a, T>,
    col: ColView32<'a, T>,
    next: u32,
}

impl<T: Copy> Iterator for ZipView32<'_, T> {
    type Item = (T, T);

    fn next(&mut self) -> Option<(T, T)> {
        let pair = (self.row.get(self.next)?, self.col.get(self.next)?);
        self.next += 1;
        Some(pair)
    }
}
