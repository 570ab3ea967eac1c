//! Reading and writing where the data says, in safe code.
//!
//! A parameter is read by all blocks, or owned in parts, or written by all and read by none. Indices count elements, and
//! an access outside the tensor or the view gives padding or does nothing.

use crate::atomics::{self, atomically};
use crate::dims::{Array, Dims, Dims1, Dims2, MAX_RANK, Shape, each_axis, padded};
use crate::element::{Class, ElementType, is_float, max, min, same_bits};
use crate::intrinsics::{self as raw, Function, Handle, OWNER, require, write};
use crate::modes::{dim_map, scope};
use crate::partition::Partition;
use crate::region::{Indexed, Region, Write};
use crate::strided::Tensor;
use crate::tile::Tile;
use ::core::marker::PhantomData;
use ::core::ops::Deref;
use ::core::sync::atomic::Ordering::Relaxed;

/// The element of a tile of indices: `i32` or `i64`.
pub trait IndexElement: ElementType + sealed::Sealed {}
impl IndexElement for i32 {}
impl IndexElement for i64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for i32 {}
    impl Sealed for i64 {}

    /// A parameter that can be narrowed, and is no more than a tensor.
    pub trait Whole {
        type Element: super::ElementType;
        type Dims: super::Dims;

        fn tensor(&self) -> &super::Tensor<Self::Element, Self::Dims>;
        fn from_tensor(tensor: super::Tensor<Self::Element, Self::Dims>) -> Self;
    }
}
use sealed::Whole;

/// A range of a tensor along some of its axes. It has the methods of a shared reference to that kind of tensor.
pub struct Narrowed<'a, T>(T, PhantomData<&'a T>);

impl<T> Deref for Narrowed<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

fn narrow<'a, T: Whole>(whole: &T, axis: i32, start: i32, len: i32) -> Narrowed<'a, T> {
    require((axis as usize) < T::Dims::RANK, "`narrow` takes the number of one of the tensor's axes, as a constant");
    let tensor = whole.tensor();
    Narrowed(T::from_tensor(tensor.view(tensor.region().narrow(axis as usize, start, len))), PhantomData)
}

// These borrow the tensor and not the view, so that their results can outlive a view that is a temporary.
impl<'a, T: Whole> Narrowed<'a, T> {
    /// Narrows the view further.
    pub fn narrow(&self, axis: i32, start: i32, len: i32) -> Self {
        narrow(&self.0, axis, start, len)
    }
}

impl<'a, E: ElementType, S: Dims> Narrowed<'a, Tensor<E, S>> {
    /// Cuts the view into tiles for reading, padded with zeros.
    pub fn partition<R: Dims>(&self, _shape: Shape<'_, R>) -> Partition<'a, E, R> {
        Partition::new(self.0.window())
    }

    /// As [`Self::partition`], with tile axis `k` along the view's axis `order[k]`.
    pub fn partition_permuted<R: Dims, I: Dims>(
        &self,
        _shape: Shape<'_, R>,
        _order: Array<'_, I>,
    ) -> Partition<'a, E, R> {
        Partition::new(self.0.window().permuted(<Array<I> as dim_map::Mode>::ORDER))
    }
}

impl<E: ElementType, S: Dims> Whole for Tensor<E, S> {
    type Element = E;
    type Dims = S;

    fn tensor(&self) -> &Self {
        self
    }

    fn from_tensor(tensor: Self) -> Self {
        tensor
    }
}

impl<E: ElementType, S: Dims> Tensor<E, S> {
    /// The tile that starts at an element. Whatever is outside the tensor is zero.
    pub fn load_at<R: Dims>(&self, _shape: Shape<'_, R>, start: R::Index) -> Tile<E, R> {
        self.region().load(self.start::<R>(start), None)
    }

    /// Hints that `len` elements along the last axis, from `start` on, will soon be read by some block.
    ///
    /// On sm_90 and later, those that are inside the tensor start to move to the L2 cache, if they are contiguous.
    pub fn prefetch(&self, start: S::Index, len: i32) {
        self.region().prefetch(S::RANK, self.start::<S>(start), len);
    }

    /// A view of `len` elements along an axis, from `start` on. Whatever is outside it or the tensor is padding.
    pub fn narrow(&self, axis: i32, start: i32, len: i32) -> Narrowed<'_, Self> {
        narrow(self, axis, start, len)
    }

    /// One element for each place of the tiles of indices, of which there is one for each axis.
    pub fn gather<I: IndexElement, R: Dims, const N: usize>(&self, indices: [Tile<I, R>; N]) -> Tile<E, R> {
        self.elements(indices).gather()
    }

    /// The given rows of a matrix, from a column on.
    pub fn gather_rows<I: IndexElement, const M: i32, const K: i32>(
        &self,
        rows: Tile<I, Dims1<M>>,
        _shape: Shape<'_, Dims2<M, K>>,
        column: i32,
    ) -> Tile<E, Dims2<M, K>> {
        self.rows(rows, column, K).gather()
    }

    fn region(&self) -> Region<E> {
        self.window().as_region()
    }

    fn start<R: Dims>(&self, start: R::Index) -> [i64; MAX_RANK] {
        require(R::RANK == S::RANK, "a tile must have as many axes as its tensor");
        let start = padded(start.as_ref());
        each_axis(|axis| start[axis].into())
    }

    fn elements<I: IndexElement, R: Dims, const N: usize>(&self, indices: [Tile<I, R>; N]) -> Indexed<E> {
        require(N == S::RANK, "there must be one tile of indices for each axis of the tensor");
        let handles: [Handle; MAX_RANK] = each_axis(|axis| if axis < N { indices[axis].typed() } else { 0 });
        self.region().elements::<R>(handles)
    }

    fn rows<I: IndexElement, const M: i32>(&self, rows: Tile<I, Dims1<M>>, column: i32, width: i32) -> Indexed<E> {
        require(S::RANK == 2, "only a tensor with two axes has rows to gather or scatter");
        self.region().rows(rows.reshape(Shape::<Dims2<M, 1>>::from_dims(&[])).0, column, width)
    }
}

macro_rules! written_by_all {
    ($($(#[$doc:meta])* $Name:ident;)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        pub struct $Name<E, S>(Tensor<E, S>);

        impl<E: ElementType, S: Dims> Whole for $Name<E, S> {
            type Element = E;
            type Dims = S;

            fn tensor(&self) -> &Tensor<E, S> {
                &self.0
            }

            fn from_tensor(tensor: Tensor<E, S>) -> Self {
                Self(tensor)
            }
        }

        impl<E: ElementType, S: Dims> $Name<E, S> {
            pub fn shape(&self) -> Shape<'static, S> {
                self.0.shape()
            }

            /// A view of `len` elements along an axis, from `start` on. Nothing outside it is written.
            pub fn narrow(&self, axis: i32, start: i32, len: i32) -> Narrowed<'_, Self> {
                narrow(self, axis, start, len)
            }
        }
    )*};
}

written_by_all! {
    /// A whole array that any block may write anywhere, and that none reads. Of two writes to an element, one is kept.
    ScatterTensor;
    /// A whole array that any block may add to anywhere, and that none reads. The order of a sum is not specified.
    AtomicTensor;
}

const REPLACE: Write = Write(write::REPLACE, ::core::ptr::null());

impl<E: ElementType, S: Dims> ScatterTensor<E, S> {
    /// Writes a tile from an element on.
    pub fn store_at<R: Dims>(&self, tile: Tile<E, R>, start: R::Index) {
        self.0.region().store(tile, self.0.start::<R>(start), REPLACE);
    }

    /// Writes each element of a tile where the tiles of indices say. There is one of those for each axis.
    pub fn scatter<I: IndexElement, R: Dims, const N: usize>(&self, indices: [Tile<I, R>; N], tile: Tile<E, R>) {
        self.0.elements(indices).scatter(tile, REPLACE);
    }

    /// Writes each row of a tile to the given row of a matrix, from a column on.
    pub fn scatter_rows<I: IndexElement, const M: i32, const K: i32>(
        &self,
        rows: Tile<I, Dims1<M>>,
        tile: Tile<E, Dims2<M, K>>,
        column: i32,
    ) {
        self.0.rows(rows, column, K).scatter(tile, REPLACE);
    }
}

impl<E: ElementType, S: Dims> AtomicTensor<E, S> {
    /// Adds a tile, from an element on.
    pub fn add_at<R: Dims>(&self, tile: Tile<E, R>, start: R::Index) {
        self.0.region().store(tile, self.0.start::<R>(start), combining::<E, { write::ADD }>());
    }

    /// Keeps the greater of each element and the tile's, from an element on. A NaN loses.
    pub fn max_at<R: Dims>(&self, tile: Tile<E, R>, start: R::Index) {
        self.0.region().store(tile, self.0.start::<R>(start), combining::<E, { write::MAX }>());
    }

    /// Keeps the lesser of each element and the tile's, from an element on. A NaN loses.
    pub fn min_at<R: Dims>(&self, tile: Tile<E, R>, start: R::Index) {
        self.0.region().store(tile, self.0.start::<R>(start), combining::<E, { write::MIN }>());
    }

    /// Adds each element of a tile where the tiles of indices say. There is one of those for each axis.
    pub fn scatter_add<I: IndexElement, R: Dims, const N: usize>(&self, indices: [Tile<I, R>; N], tile: Tile<E, R>) {
        self.0.elements(indices).scatter(tile, combining::<E, { write::ADD }>());
    }

    /// Adds each row of a tile to the given row of a matrix, from a column on.
    pub fn scatter_add_rows<I: IndexElement, const M: i32, const K: i32>(
        &self,
        rows: Tile<I, Dims1<M>>,
        tile: Tile<E, Dims2<M, K>>,
        column: i32,
    ) {
        self.0.rows(rows, column, K).scatter(tile, combining::<E, { write::ADD }>());
    }
}

fn combining<E: ElementType, const WRITE: u32>() -> Write {
    extern "C" fn call<E: ElementType, const WRITE: u32>(_: *const (), flags: u32, address: *mut E, bits: E::Register) {
        raw::tile_atomic_scope(scope::Which::Device as u32);
        if flags & OWNER == 0 {
            return;
        }
        let (value, is_greater): (E, _) = (same_bits(bits), WRITE == write::MAX);
        if WRITE == write::ADD {
            atomics::add(address, value, Relaxed);
        } else if is_float::<E>() {
            atomics::update(address, Relaxed, |old| if is_greater { max(old, value) } else { min(old, value) });
        } else if const { matches!(E::CLASS, Class::I32 | Class::I64) } {
            atomics::keep_signed(address, value, is_greater, Relaxed);
        } else if is_greater {
            atomically!(E, address, |cell| cell.fetch_max(same_bits(value), Relaxed));
        } else {
            atomically!(E, address, |cell| cell.fetch_min(same_bits(value), Relaxed));
        }
    }
    Write(WRITE, call::<E, WRITE> as Function)
}
