//! Views whose tiles overlap, leave gaps, or take scattered rows. Only an `unsafe fn` entry may access them.
//!
//! Every function has the safety conditions of `load_view_raw`, `store_view_raw` or `atomic_red_view_raw`.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

use crate::dims::{Array, Dims, Dims1, MAX_RANK, Shape};
use crate::element::ElementType;
use crate::intrinsics::require;
use crate::modes::{Token, atomic, dim_map, ordering, padding, scope, tma};
use crate::partition::{PartitionMut, Window, with_mode};
use crate::strided::Tensor;
use crate::tile::Tile;
use crate::views::{Tiling, View, ViewIndex, atomic_red_view_raw, load_view_raw};
use ::core::marker::PhantomData;

pub use crate::aliases::ptr_with_attr_none as ptr_with_attr_unicast;
pub use crate::multicast::{
    multimem, multimem_load_reduce_view_tko, multimem_reduce_view_tko, multimem_store_view_tko, ptr_with_attr_multicast,
};

/// A view whose index along the axis `SPARSE` is a tile of coordinates. Along the others it is the first coordinate.
pub struct GatherScatterView<'a, E, D, const SPARSE: i32>(Window<E>, PhantomData<(&'a (), D)>);

/// A view whose tiles start `STEPS` elements apart. Tile axis `k` is along the tensor's axis `ORDER[k]`.
pub struct StridedView<'a, E, D, STEPS, ORDER>(Window<E>, PhantomData<(&'a (), D, STEPS, ORDER)>);

impl<E: ElementType, D: Dims, const SPARSE: i32> View<E, D> for GatherScatterView<'_, E, D, SPARSE> {
    fn tiling(&self) -> Tiling<E> {
        Tiling { window: self.0, steps: [1; MAX_RANK], sparse: Some(SPARSE as usize) }
    }
}

impl<E: ElementType, D: Dims, STEPS: Dims, ORDER> View<E, D> for StridedView<'_, E, D, STEPS, ORDER> {
    fn tiling(&self) -> Tiling<E> {
        Tiling { window: self.0, steps: STEPS::EXTENTS, sparse: None }
    }
}

/// The view covers the whole tensor, for an output too.
pub unsafe fn make_gather_scatter_view<'a, E: ElementType, S: Dims, D: Dims, const SPARSE: i32, P: padding::Mode>(
    tensor: &'a Tensor<E, S>,
    _shape: Shape<'_, D>,
    _padding: P,
) -> GatherScatterView<'a, E, D, SPARSE> {
    require((SPARSE as usize) < D::RANK, "the sparse axis must be one of the tile's");
    GatherScatterView(with_mode::<E, P>(tensor.whole()), PhantomData)
}

/// The view covers the whole tensor, for an output too.
pub unsafe fn make_strided_view<'a, E: ElementType, S: Dims, D: Dims, STEPS: Dims, ORDER: Dims, P: padding::Mode>(
    tensor: &'a Tensor<E, S>,
    _shape: Shape<'_, D>,
    _padding: P,
) -> StridedView<'a, E, D, STEPS, ORDER> {
    require(STEPS::RANK == D::RANK && ORDER::RANK == D::RANK, "a strided view needs a step and an axis for each axis");
    StridedView(with_mode::<E, P>(tensor.whole().permuted(<Array<ORDER> as dim_map::Mode>::ORDER)), PhantomData)
}

/// Loads from a matrix. `dense` is the first coordinate along the axis that is not sparse.
pub unsafe fn load_gather_scatter_view_tko<
    E: ElementType,
    D: Dims,
    const SPARSE: i32,
    const N: i32,
    O: ordering::AtomicMode,
    C: scope::Mode,
>(
    view: &GatherScatterView<'_, E, D, SPARSE>,
    sparse: Tile<i32, Dims1<N>>,
    dense: i32,
    _token: Token,
    _ordering: O,
    scope: C,
) -> (Tile<E, D>, Token) {
    if const { SPARSE == 0 } {
        (view.tiling().load::<D, O>((sparse, dense), scope), Token)
    } else {
        (view.tiling().load::<D, O>((dense, sparse), scope), Token)
    }
}

pub unsafe fn load_strided_view_tko<
    E: ElementType,
    D: Dims<Index: ViewIndex>,
    STEPS: Dims,
    ORDER,
    O: ordering::AtomicMode,
    C: scope::Mode,
>(
    view: &StridedView<'_, E, D, STEPS, ORDER>,
    index: D::Index,
    _token: Token,
    _ordering: O,
    scope: C,
) -> (Tile<E, D>, Token) {
    (view.tiling().load::<D, O>(index, scope), Token)
}

pub unsafe fn atomic_red_view_tko<
    E: ElementType,
    D: Dims<Index: ViewIndex>,
    A: atomic::Mode,
    O: ordering::AtomicMode,
    C: scope::Mode,
>(
    view: &mut PartitionMut<'_, E, D>,
    tile: Tile<E, D>,
    index: D::Index,
    operation: A,
    ordering: O,
    scope: C,
) -> Token {
    unsafe { atomic_red_view_raw(view, tile, index, operation, ordering, scope, None) }
}

pub unsafe fn atomic_red_view_tko_with_inbounds<
    E: ElementType,
    D: Dims,
    V: View<E, D>,
    I: ViewIndex,
    A: atomic::Mode,
    O: ordering::AtomicMode,
    C: scope::Mode,
>(
    view: &V,
    tile: Tile<E, D>,
    index: I,
    operation: A,
    ordering: O,
    scope: C,
    token: Option<Token>,
    _inbounds: impl AsRef<[bool]>,
) -> Token {
    unsafe { atomic_red_view_raw(view, tile, index, operation, ordering, scope, token) }
}

/// `checks_validity` must be false.
pub unsafe fn load_view_tko_valid_check<
    E: ElementType,
    D: Dims,
    V: View<E, D>,
    I: ViewIndex,
    O: ordering::LoadMode,
    C: scope::Mode,
    T: tma::Mode,
>(
    view: &V,
    index: I,
    token: Option<Token>,
    ordering: O,
    scope: C,
    tma: T,
    latency: Option<i32>,
    inbounds: impl AsRef<[bool]>,
    shape: Shape<'_, D>,
    checks_validity: bool,
) -> (Tile<E, D>, Token) {
    require(!checks_validity, "checking the validity of data needs sm_107, which Rutile does not compile for");
    unsafe { load_view_raw(view, index, token, ordering, scope, tma, latency, inbounds, shape) }
}
