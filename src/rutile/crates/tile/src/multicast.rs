//! cutile's operations on memory that a switch shares among GPUs. Rutile has the names only to say why it refuses them.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

use crate::dims::{Dims, Shape};
use crate::element::ElementType;
use crate::intrinsics::require;
use crate::modes::{Token, modes, ordering, scope};
use crate::pointer::PointerTile;
use crate::tile::{Tile, splat};

modes! {
    multimem { Add, Min, Max, And, Or, Xor, Umin, Umax }
}

fn refuse() {
    require(false, "Rutile does not support multicast memory, which needs several GPUs on an NVSwitch; use NCCL");
}

pub unsafe fn ptr_with_attr_multicast<E: ElementType, S: Dims>(
    pointers: PointerTile<*mut E, S>,
) -> PointerTile<*mut E, S> {
    refuse();
    pointers
}

pub unsafe fn multimem_load_reduce_view_tko<
    E: ElementType,
    S: Dims,
    V,
    I,
    R: multimem::Mode,
    O: ordering::LoadMode,
    C: scope::Mode,
>(
    _view: &V,
    _index: I,
    _reduction: R,
    _ordering: O,
    _scope: C,
    _token: Option<Token>,
    _inbounds: impl AsRef<[bool]>,
    _shape: Shape<'_, S>,
) -> (Tile<E, S>, Token) {
    refuse();
    (splat(E::ZERO), Token)
}

pub unsafe fn multimem_reduce_view_tko<
    E: ElementType,
    S: Dims,
    V,
    I,
    R: multimem::Mode,
    O: ordering::AtomicStoreMode,
    C: scope::Mode,
>(
    _view: &V,
    _tile: Tile<E, S>,
    _index: I,
    _reduction: R,
    _ordering: O,
    _scope: C,
    _token: Option<Token>,
    _inbounds: impl AsRef<[bool]>,
) -> Token {
    refuse();
}

pub unsafe fn multimem_store_view_tko<E: ElementType, S: Dims, V, I, O: ordering::StoreMode, C: scope::Mode>(
    _view: &V,
    _tile: Tile<E, S>,
    _index: I,
    _ordering: O,
    _scope: C,
    _token: Option<Token>,
    _inbounds: impl AsRef<[bool]>,
) -> Token {
    refuse();
}

/// Orders the accesses through two mappings of the same memory.
pub unsafe fn memory_fence_alias_tko(_token: Token) -> Token {
    require(false, "Rutile does not support access to the same memory through two mappings in one kernel");
}
