//! The API of Tile kernels, and with the default feature `host`, that of their hosts.
//!
//! A Tile kernel is the code of one block, which works on whole tiles. The compiler chooses its threads, layouts and
//! instructions. Kernels are functions marked [`macro@entry`] in a module marked [`macro@module`], which starts with
//! `use cutile::core::*;`.
//!
//! A tile is an opaque handle, and the compiler knows only the few operations in `intrinsics`. All arithmetic is
//! ordinary Rust that it maps over a tile's elements, and views are ordinary structs.
//!
//! ```
//! #[cutile::module]
//! mod kernels {
//!     use cutile::core::*;
//!
//!     #[cutile::entry]
//!     fn axpy(y: &mut Tensor<f32, { [1024] }>, a: f32, x: &Tensor<f32, { [-1] }>) {
//!         let sum = y.load() + load_tile_like(x, y) * a;
//!         y.store(sum);
//!     }
//! }
//! ```
#![allow(non_camel_case_types)]

#[macro_use]
mod declare;
#[macro_use]
mod element;

mod aliases;
mod atomics;
mod bounded;
mod debug;
mod derived;
mod dims;
mod global;
#[cfg(feature = "host")]
mod host;
mod insert;
mod intrinsics;
mod irregular;
mod mapped;
mod math;
mod modes;
mod multicast;
mod narrow;
mod nibbles;
mod operators;
mod packing;
mod partition;
mod pointer;
mod ranks;
mod reduce;
mod region;
mod rounded;
mod sort;
mod split;
mod strided;
mod tile;
pub mod tileir;
mod tuples;
mod views;

#[cfg(feature = "half")]
pub use ::half;
#[cfg(not(feature = "half"))]
pub use cuda_device::half;
pub use cuda_macros::{entry, foreign, module};
#[cfg(feature = "host")]
pub use host::{
    DType, DTypeId, api, bench, cuda_async, cuda_core, error, jit_cache, prelude, tensor, tile_kernel, tune, utils,
};

/// The name of cutile-rs's compiler, which modules of kernels import for the sake of its macros. Rutile's need nothing
/// from it.
pub mod cutile_compiler {
    #[cfg(feature = "host")]
    pub use crate::jit_cache;
}

/// Everything that a kernel uses.
pub mod core {
    pub use crate::debug::print_tko;
    pub use crate::dims::{
        Array, Dims, Dims0, Dims1, Dims2, Dims3, Dims4, Dims5, Dims6, Shape, get_shape_dim, permute_array,
    };
    pub use crate::element::{ByteElement, ElementType, Scalar, ceil_div, convert_scalar, max, min};
    pub use crate::half::{bf16, f16};
    pub use crate::irregular::{AtomicTensor, IndexElement, Narrowed, ScatterTensor};
    pub use crate::mapped::{MappedPartitionMut, PartitionIndex, StoreIndex, swizzle_partition_index_2d};
    pub use crate::multicast::memory_fence_alias_tko;
    pub use crate::narrow::{f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu, tf32};
    pub use crate::nibbles::{f4e2m1fn, f4e2m1fnx2, i4};
    pub use crate::packing::{mmaf_scaled, pack, unpack};
    pub use crate::split::{split_all_reduce, split_reduce};
    pub use crate::tuples::{reduce_tiles, scan_tiles};
    pub use crate::views::{atomic_red_view_raw, load_view_raw, load_view_tko_mut, store_view_raw};
    pub use crate::{aliases::*, global::*, insert::insert};
    pub use crate::{bounded::*, math::*, modes::*, partition::*, pointer::*, reduce::*, strided::*, tile::*};
    pub use crate::{const_array, const_shape, cuda_tile_assert, shape};
    pub use cuda_macros::cuda_tile_print;
}

#[doc(hidden)]
pub mod __private {
    pub use crate::debug::{Printable, Shown, print};
    pub use cuda_device::__private::Kernel;
    #[cfg(feature = "host")]
    pub use {
        crate::host::arguments::{Argument, Bind, Input, Mapped, Optional, Plain, Pointer, Slab, Written},
        crate::host::entry::{Entry, Module},
        crate::host::generics::{Generic, is_named},
        crate::host::tile_kernel::launch,
        cuda_async::device_operation::{Zip, Zippable},
        cuda_core::__private::Prebuilt,
        std::vec,
    };
}
