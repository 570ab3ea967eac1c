//! The API that SIMT kernels import.
//!
//! A kernel is a function marked [`macro@kernel`]. Every thread of a launch runs it, and learns its place from
//! [`thread`].
#![no_std]

#[macro_use]
mod declare;

pub mod atomic;
pub mod block;
pub mod constant;
pub mod disjoint;
pub mod fence;
pub mod half;
mod index;
mod intrinsics;
pub mod random;
pub mod shared;
pub mod thread;
pub mod view;
pub mod warp;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

pub use constant::{ConstantMemory, ConstantMemoryValue};
pub use cuda_macros::{constant, cuda_module, device, gpu_printf, kernel, launch_bounds, launch_contract};
pub use disjoint::{DisjointSlice, SpaceLayout};
pub use fence::*;
pub use shared::{DynamicSharedArray, SharedArray};
pub use thread::*;
pub use view::{View2D, ViewMut2D};

/// The names that a lone kernel file can use without importing them.
pub mod prelude {
    pub use crate::atomic::{self, AtomicOrdering};
    pub use crate::atomic::{BlockAtomicF32, BlockAtomicF64, BlockAtomicI32, BlockAtomicI64};
    pub use crate::atomic::{BlockAtomicU32, BlockAtomicU64, DeviceAtomicF32, DeviceAtomicF64};
    pub use crate::atomic::{DeviceAtomicI32, DeviceAtomicI64, DeviceAtomicU32, DeviceAtomicU64};
    pub use crate::atomic::{SystemAtomicF32, SystemAtomicF64, SystemAtomicI32, SystemAtomicI64};
    pub use crate::atomic::{SystemAtomicU32, SystemAtomicU64};
    pub use crate::fence::{threadfence, threadfence_block, threadfence_system};
    pub use crate::half::{self, bf16, f16};
    pub use crate::random::{self, Rng};
    pub use crate::thread::{self, Index1D, Index2D, Runtime2DIndex, ThreadIndex};
    pub use crate::{ConstantMemory, DisjointSlice, DynamicSharedArray, SharedArray, View2D, ViewMut2D};
    pub use crate::{block, gpu_assert, gpu_printf, shared, warp};
    pub use cuda_macros::{constant, cuda_module, device, kernel, launch_bounds, launch_contract};
}

/// Panics if the condition is false, like `assert!`.
#[macro_export]
macro_rules! gpu_assert {
    ($condition:expr $(,)?) => {
        ::core::assert!($condition)
    };
    ($condition:expr, $message:literal $(,)?) => {
        ::core::assert!($condition, "{}", $message)
    };
}
