//! Tensors cut into grids of tiles. Every access is masked, so none can leave its tensor or its slab.

use crate::dims::{Dims, MAX_RANK, Shape, each_axis, padded};
use crate::element::{ElementType, from_bits, is_float, same_name, to_bits};
use crate::intrinsics::{self as raw, FAR, expect, form, require};
use crate::mapped::PartitionIndex;
use crate::modes::{Token, dim_map, ordering, padding, scope, tma};
use crate::region::{Region, loaded};
use crate::strided::Tensor;
use crate::tile::Tile;
use ::core::marker::PhantomData;

/// A box of a tensor's elements.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Window<E> {
    pub(crate) ptr: *mut E,
    pub(crate) rank: usize,
    /// Its size, which indices are checked against.
    pub(crate) extents: [i64; MAX_RANK],
    /// How much of it is inside the tensor.
    pub(crate) present: [i64; MAX_RANK],
    pub(crate) strides: [i64; MAX_RANK],
    /// Where it starts in the tensor, unless it is all of it.
    corner: Option<[u32; MAX_RANK]>,
    pub(crate) padding: Option<E>,
    /// Set if it is all of a narrowed view, whose tiles may start at any element.
    pub(crate) region: Option<Region<E>>,
}

impl<E: ElementType> Window<E> {
    pub(crate) fn new(ptr: *mut E, rank: usize, extents: [i64; MAX_RANK], strides: [i64; MAX_RANK]) -> Self {
        Self { ptr, rank, extents, present: extents, strides, corner: None, padding: None, region: None }
    }

    /// The same elements, for accesses that may start at any of them.
    pub(crate) fn as_region(&self) -> Region<E> {
        self.region.unwrap_or_else(|| Region::new(self.ptr, self.present, self.strides, self.corner))
    }

    /// The box of a size at an index, counted in boxes. It is empty if the index is outside.
    pub(crate) fn piece(&self, size: [i64; MAX_RANK], index: [i32; MAX_RANK]) -> Self {
        let mut ptr = self.ptr;
        let present = each_axis(|axis| {
            if axis >= self.rank {
                return 1;
            }
            let start = i64::from(index[axis]) * size[axis];
            ptr = ptr.wrapping_offset(start.wrapping_mul(self.strides[axis]) as isize);
            (self.present[axis] - start).min(if start < 0 { 0 } else { size[axis] }).max(0)
        });
        Self { ptr, extents: size, present, corner: Some(self.corner_of(size, index)), ..*self }
    }

    fn corner_of(&self, size: [i64; MAX_RANK], index: [i32; MAX_RANK]) -> [u32; MAX_RANK] {
        each_axis(|axis| {
            let (size, index) = ((size[axis] as u32).max(1), index[axis] as u32);
            match self.corner {
                None => index.min(FAR.div_ceil(size)).wrapping_mul(size),
                Some(corner) if index < self.extents[axis] as u32 / size => {
                    corner[axis].wrapping_add(index.wrapping_mul(size))
                }
                Some(_) => FAR,
            }
        })
    }

    /// Whether only the tensor's edge can cut the tile at an index short.
    fn is_boxed<D: Dims>(&self, index: [i32; MAX_RANK]) -> bool {
        let [a, b, c, d, e, f] = each_axis(|axis| {
            let (extent, size) = (self.extents[axis], i64::from(D::EXTENTS[axis]));
            (extent & (size - 1) == 0) | ((i64::from(index[axis]) + 1) * size <= extent)
        });
        self.corner.is_none() || a & b & c & d & e & f
    }

    pub(crate) fn permuted(&self, order: [i32; MAX_RANK]) -> Self {
        let [a, b, c, d, e, f] = each_axis(|axis| 1u32.wrapping_shl(order[axis] as u32));
        require(a | b | c | d | e | f == 0x3f, "the order of axes must name each axis once");
        let from = |axis: usize| order[axis] as usize % MAX_RANK;
        let pick = |values: [i64; MAX_RANK]| each_axis(|axis| values[from(axis)]);
        let corner = self.corner.map(|corner| each_axis(|axis| corner[from(axis)]));
        let (extents, present, strides) = (pick(self.extents), pick(self.present), pick(self.strides));
        Self { extents, present, strides, corner, region: self.region.map(|region| region.permuted(pick)), ..*self }
    }

    fn tile_at<D: Dims>(&self, index: [i32; MAX_RANK]) -> (*mut u8, [i32; MAX_RANK], [u32; MAX_RANK]) {
        require(self.rank == D::RANK, "a tile must have as many axes as its tensor");
        let size = each_axis(|axis| D::EXTENTS[axis].into());
        let piece = self.piece(size, index);
        (piece.ptr.cast(), each_axis(|axis| piece.present[axis] as i32), self.corner_of(size, index))
    }

    pub(crate) fn load<D: Dims>(&self, index: [i32; MAX_RANK]) -> Tile<E, D> {
        if let Some(region) = self.region {
            require(self.rank == D::RANK, "a tile must have as many axes as its tensor");
            return region.load(each_axis(|axis| i64::from(index[axis]) * i64::from(D::EXTENTS[axis])), self.padding);
        }
        let (origin, [a, b, c, d, e, f], [g, h, i, j, k, l]) = self.tile_at::<D>(index);
        let ([p, q, r, s, t, u], boxed) = (self.strides, self.is_boxed::<D>(index));
        let (padding, chosen) = (self.padding.map_or(0, to_bits), self.padding.is_some());
        // SAFETY: only the elements that are present are read.
        loaded(|form| unsafe {
            raw::tile_load(form, origin, a, b, c, d, e, f, p, q, r, s, t, u, g, h, i, j, k, l, boxed, padding, chosen)
        })
    }

    pub(crate) fn store<D: Dims>(&self, tile: Tile<E, D>, index: [i32; MAX_RANK]) -> Token {
        require(self.region.is_none(), "a narrowed view of a tensor cannot be written; use a `ScatterTensor`");
        let (origin, [a, b, c, d, e, f], [g, h, i, j, k, l]) = self.tile_at::<D>(index);
        let (form, [p, q, r, s, t, u], boxed) = (form::<E, D>(), self.strides, self.is_boxed::<D>(index));
        // SAFETY: only the elements that are present are written, and only owners of the window get here.
        unsafe { raw::tile_store(form, origin, a, b, c, d, e, f, p, q, r, s, t, u, g, h, i, j, k, l, boxed, tile.0) };
        Token
    }

    pub(crate) fn tiles<D: Dims>(&self) -> [i32; MAX_RANK] {
        each_axis(|axis| {
            (self.extents[axis] as u64).div_ceil(D::EXTENTS[axis].max(1) as u64).min(i32::MAX as u64) as i32
        })
    }

    #[track_caller]
    pub(crate) fn checked<D: Dims>(&self, index: &[i32]) -> [i32; MAX_RANK] {
        let (index, tiles) = (padded(index), self.tiles::<D>());
        each_axis(|axis| {
            let (index, tiles) = (index[axis], tiles[axis]);
            let is_valid = axis >= D::RANK || (index as u32) < tiles as u32 || !raw::tile_checks_indices();
            assert!(is_valid, "tile index out of bounds: axis {axis} has {tiles} tiles but the index is {index}");
            index
        })
    }
}

/// Any tensor that is cut into tiles.
pub trait Tiled {
    /// The tile's shape.
    type Dims: Dims;

    #[doc(hidden)]
    fn tiles(&self) -> [i32; MAX_RANK];
}

macro_rules! partitions {
    ($($(#[$doc:meta])* $Name:ident($borrow:ty) $token:ident;)*) => {$(
        $(#[$doc])*
        pub struct $Name<'a, E, D>(pub(crate) Window<E>, PhantomData<($borrow, D)>);

        impl<E: ElementType, D: Dims> $Name<'_, E, D> {
            pub(crate) fn new(window: Window<E>) -> Self {
                Self(window, PhantomData)
            }

            /// Has loads give `value` past the tensor's edge.
            pub fn with_padding(self, value: E) -> Self {
                Self::new(Window { padding: Some(value), ..self.0 })
            }
        }

        impl<E: ElementType, D: Dims> Tiled for $Name<'_, E, D> {
            type Dims = D;

            fn tiles(&self) -> [i32; MAX_RANK] {
                self.0.tiles::<D>()
            }
        }

        pub fn $token<E, D>(_partition: &$Name<'_, E, D>) -> Token {
            Token
        }
    )*};
}

partitions! {
    /// A tensor cut into tiles of shape `D`, for reading by tile number.
    Partition(&'a ()) get_partition_token;
    /// A tensor cut into tiles of shape `D`, for writing by tile number.
    PartitionMut(&'a mut ()) get_partition_token_mut;
}

impl<E: ElementType, D: Dims> Partition<'_, E, D> {
    /// Panics if there is no such tile.
    #[track_caller]
    pub fn load(&self, index: D::Index) -> Tile<E, D> {
        self.0.load(self.0.checked::<D>(index.as_ref()))
    }

    #[track_caller]
    pub fn load_pipelined<const LATENCY: i32>(&self, index: D::Index) -> Tile<E, D> {
        self.load(index)
    }

    #[track_caller]
    pub fn load_index(&self, index: PartitionIndex<D>) -> Tile<E, D> {
        self.load(index.coords())
    }
}

impl<E: ElementType, D: Dims> PartitionMut<'_, E, D> {
    /// Panics if there is no such tile.
    #[track_caller]
    pub fn store(&mut self, tile: Tile<E, D>, index: D::Index) -> Token {
        self.0.store(tile, self.0.checked::<D>(index.as_ref()))
    }

    #[track_caller]
    pub fn store_index(&mut self, tile: Tile<E, D>, index: PartitionIndex<D>) -> Token {
        self.store(tile, index.coords())
    }

    /// # Safety
    /// Nothing is required: a tile that does not exist is all padding.
    pub unsafe fn load(&self, index: D::Index) -> Tile<E, D> {
        self.0.load(padded(index.as_ref()))
    }

    /// # Safety
    /// Nothing is required: a tile that does not exist is not written.
    pub unsafe fn store_unchecked(&mut self, tile: Tile<E, D>, index: D::Index) -> Token {
        self.0.store(tile, padded(index.as_ref()))
    }
}

/// The number of tiles along an axis.
pub fn num_tiles<V: Tiled>(partition: &V, axis: i32) -> i32 {
    partition.tiles()[..V::Dims::RANK][axis as usize]
}

/// The number of tiles along each axis.
pub fn get_index_space_shape<V: Tiled>(partition: &V) -> <V::Dims as Dims>::Index {
    V::Dims::index(partition.tiles())
}

pub(crate) fn with_mode<E: ElementType, P: padding::Mode>(window: Window<E>) -> Window<E> {
    use padding::Which::{Nan, NegInf, NegZero, PosInf, Zero};
    let value = match P::WHICH {
        padding::Which::None => return window,
        Zero => 0.0,
        NegZero => -0.0,
        Nan => f32::NAN,
        PosInf => f32::INFINITY,
        NegInf => f32::NEG_INFINITY,
    };
    let is_infinite = P::WHICH == PosInf || P::WHICH == NegInf;
    let lacks_infinity = const { size_of::<E>() == 1 && !same_name(E::NAME, "f8e5m2") } && is_float::<E>();
    require(
        !(is_infinite && lacks_infinity),
        "this element type has no infinity; use `.padded(..)` after a cast to `f32`",
    );
    require(P::WHICH != Nan || const { !same_name(E::NAME, "f4e2m1fn") }, "`f4e2m1fn` has no NaN");
    require(P::WHICH != Nan || is_float::<E>(), "only floats can be padded with NaN");
    expect(
        !is_infinite || is_float::<E>(),
        "pads integers with an infinity, which becomes their least or greatest value",
    );
    let padding = if P::WHICH == Zero {
        E::ZERO
    } else if is_infinite && const { same_name(E::NAME, "f8e5m2") } {
        from_bits(if P::WHICH == PosInf { 0x7c } else { 0xfc }) // A conversion would saturate.
    } else {
        value.cast()
    };
    Window { padding: Some(padding), ..window }
}

/// The result borrows the tensor.
pub fn make_partition_view<'a, E: ElementType, S: Dims, R: Dims, P: padding::Mode, M: dim_map::Mode>(
    tensor: &'a Tensor<E, S>,
    _shape: Shape<'_, R>,
    _padding: P,
    _order: M,
    _token: Token,
) -> Partition<'a, E, R> {
    Partition::new(with_mode::<E, P>(tensor.window().permuted(M::ORDER)))
}

/// # Safety
/// It covers the whole tensor, so no other block may use the tiles that this one writes.
pub unsafe fn make_partition_view_mut<'a, E: ElementType, S: Dims, R: Dims, P: padding::Mode>(
    tensor: &'a Tensor<E, S>,
    _shape: Shape<'_, R>,
    _padding: P,
    _token: Token,
) -> PartitionMut<'a, E, R> {
    PartitionMut::new(with_mode::<E, P>(tensor.whole()))
}

/// An unchecked load. A tile that does not exist is all padding.
pub fn load_view_tko<E: ElementType, D: Dims, O: ordering::LoadMode, C: scope::Mode, T: tma::Mode>(
    partition: &Partition<'_, E, D>,
    index: D::Index,
    _ordering: O,
    _scope: C,
    _latency: Option<i32>,
    _tma: T,
) -> Tile<E, D> {
    require(
        O::WHICH == ordering::Which::Weak,
        "a load of a whole tile is `ordering::Weak`; `load_ptr_tko` has the others",
    );
    partition.0.load(padded(index.as_ref()))
}

/// # Safety
/// As for [`PartitionMut::store_unchecked`].
pub unsafe fn store_view_tko_mut<E: ElementType, D: Dims, O: ordering::StoreMode, C: scope::Mode, T: tma::Mode>(
    partition: &mut PartitionMut<'_, E, D>,
    tile: Tile<E, D>,
    index: D::Index,
    _ordering: O,
    _scope: C,
    _latency: Option<i32>,
    _tma: T,
) -> Token {
    require(
        O::WHICH == ordering::Which::Weak,
        "a store of a whole tile is `ordering::Weak`; `store_ptr_tko` has the others",
    );
    unsafe { partition.store_unchecked(tile, index) }
}
