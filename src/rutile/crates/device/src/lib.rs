//! The API that SIMT kernels import.
//!
//! A kernel is a function marked [`macro@kernel`]. Every thread of a launch runs it, and learns its place from
//! [`thread`].
//!
//! ```
//! use cuda_device::{kernel, thread};
//!
//! #[kernel]
//! pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
//!     let i = thread::index_1d();
//!     if i < x.len() {
//!         y[i] += a * x[i];
//!     }
//! }
//! ```
#![no_std]
#![cfg_attr(feature = "f16", feature(f16))]

#[macro_use]
mod declare;
#[macro_use]
mod instruction;
#[macro_use]
mod packed;

pub mod access;
pub mod arch;
pub mod async_copy;
pub mod atomic;
pub mod barrier;
pub mod block;
pub mod clc;
pub mod cluster;
pub mod config;
pub mod constant;
pub mod cooperative_groups;
pub mod cusimd;
pub mod debug;
pub mod disjoint;
pub mod fence;
pub mod float;
pub mod grid;
pub mod half;
mod index;
mod intrinsics;
mod irregular;
mod lanes;
pub mod mma_frag;
#[doc(hidden)]
pub mod narrow;
mod proven;
pub mod random;
pub mod shared;
mod spaces;
pub mod swizzle;
pub mod tcgen05;
pub mod thread;
pub mod tma;
pub mod uniform;
pub mod vector;
pub mod view;
pub mod warp;
pub mod wgmma;
pub mod wmma;
mod words;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

pub use barrier::{Barrier, BarrierToken, GeneralBarrier, Invalidated, ManagedBarrier, MmaBarrier, MmaBarrierHandle};
pub use barrier::{Ready, TmaBarrier, TmaBarrier0, TmaBarrier1, TmaBarrierHandle, Uninit};
pub use constant::{ConstantMemory, ConstantMemoryValue};
pub use cuda_macros::{KernelStruct, cluster_launch, convergent, cooperative_launch, ptx_asm, pure, readonly};
pub use cuda_macros::{constant, cuda_module, device, gpu_printf, kernel, launch_bounds, launch_contract};
pub use cusimd::{CuSimd, Float2, Float4, TmemRegs4, TmemRegs32};
pub use disjoint::{DisjointSlice, SpaceLayout};
pub use fence::*;
pub use irregular::{Appender, ScatterSlice, SegmentsMut};
pub use packed::*;
pub use shared::{DynamicSharedArray, SharedArray};
pub use tcgen05::{TensorMemoryHandle, TmemAddress, TmemF32x4, TmemF32x32};
pub use tcgen05::{TmemDeallocated, TmemGuard, TmemReady, TmemUninit};
pub use thread::*;
pub use tma::TmaDescriptor;
pub use uniform::Uniform;
pub use view::*;

/// The names that a lone kernel file can use without importing them.
pub mod prelude {
    pub use crate::atomic::{self, AtomicOrdering};
    pub use crate::atomic::{BlockAtomicF16, DeviceAtomicF16, SystemAtomicF16, SystemAtomicU32, SystemAtomicU64};
    pub use crate::atomic::{BlockAtomicF32, BlockAtomicF64, BlockAtomicI32, BlockAtomicI64};
    pub use crate::atomic::{BlockAtomicU32, BlockAtomicU64, DeviceAtomicF32, DeviceAtomicF64};
    pub use crate::atomic::{DeviceAtomicI32, DeviceAtomicI64, DeviceAtomicU32, DeviceAtomicU64};
    pub use crate::atomic::{SystemAtomicF32, SystemAtomicF64, SystemAtomicI32, SystemAtomicI64};
    pub use crate::fence::{threadfence, threadfence_block, threadfence_system};
    pub use crate::half::{self, bf16, f16};
    pub use crate::random::{self, Rng};
    pub use crate::thread::{self, Index1D, Index2D, Runtime2DIndex, ThreadIndex};
    pub use crate::{Appender, ScatterSlice, SegmentsMut};
    pub use crate::{Barrier, TmaDescriptor, arch, async_copy, barrier, cluster, grid, tma, wgmma, wmma};
    pub use crate::{ConstantMemory, DisjointSlice, DynamicSharedArray, SharedArray, View2D, ViewMut2D};
    pub use crate::{block, gpu_assert, gpu_printf, shared, warp};
    pub use cuda_macros::{KernelStruct, cluster_launch, cooperative_launch, ptx_asm};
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
