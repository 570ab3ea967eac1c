//! TMA: one thread moves a whole box of a tensor between global and shared memory. It needs sm_90.
//!
//! Coordinates are those of the box's corner, from the contiguous axis outwards. Elements outside the tensor load as
//! zeros, and are not stored.
//!
//! # Safety
//! The shared address is a multiple of 128 bytes, and of 8 times any swizzle. The first coordinate is at a multiple of 16
//! bytes. A load's bytes are announced on its barrier, and a store is waited for before its source changes or the block ends.

use crate::barrier::Barrier;
use cuda_macros::each;

/// What `rutile.tma_descriptor` makes. A kernel takes a `*const TmaDescriptor`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct TmaDescriptor([u8; 128]);

impl TmaDescriptor {
    pub const UNINIT: Self = Self([0; 128]);
}

macro_rules! copies {
    ($($rank:tt: $($c:ident)*;)*) => {$(each!(rank in [$rank] => instructions! {
        /// Starts loading a box. Its bytes count on the barrier as they land.
        unsafe fn @[cp_async_bulk_tensor_ @rank d_g2s](target: *mut u8, map: *const TmaDescriptor, $($c: i32,)* barrier: *mut Barrier)
            = @[tensor_load_ @rank](true, map, target, barrier $(, $c)*);
        /// Starts loading a box into each block of the cluster that `blocks` has a bit for, on that block's own barrier.
        unsafe fn @[cp_async_bulk_tensor_ @rank d_g2s_multicast](target: *mut u8, map: *const TmaDescriptor, $($c: i32,)* barrier: *mut Barrier, blocks: u16)
            = @[tensor_load_many_ @rank](true, map, target, barrier $(, $c)*, blocks);
        /// The same where a barrier may be in the other block of a pair that shares [`crate::tcgen05`]'s products.
        unsafe fn @[cp_async_bulk_tensor_ @rank d_g2s_multicast_cg2](target: *mut u8, map: *const TmaDescriptor, $($c: i32,)* barrier: *mut Barrier, blocks: u16)
            = @[tensor_load_across_ @rank](true, map, target, barrier $(, $c)*, blocks);
        /// Starts storing a box.
        unsafe fn @[cp_async_bulk_tensor_ @rank d_s2g](source: *const u8, map: *const TmaDescriptor $(, $c: i32)*)
            = @[tensor_store_ @rank](true, map, source $(, $c)*);
    });)*};
}

copies! {
    1: x;
    2: x y;
    3: x y z;
    4: x y z u;
    5: x y z u v;
}

instructions! {
    /// Ends a group of the thread's stores.
    safe fn cp_async_bulk_commit_group() = commit_stores();
    /// Waits for all groups but the newest `pending`, which is a constant.
    safe fn cp_async_bulk_wait_group(pending: u32) = wait_stores(pending);
    /// Waits only until they have read their sources.
    safe fn cp_async_bulk_wait_group_read(pending: u32) = wait_stores_read(pending);
    /// Fetches a descriptor ahead of its first use.
    unsafe fn prefetch_descriptor(map: *const TmaDescriptor);
}
