//! mbarriers, named barriers, and the fences of asynchronous work.
//!
//! A phase of an mbarrier ends when all its arrivals have come, and the bytes that they announced. Arrivals and
//! `mbarrier_test_wait` need sm_80, and bytes, parities and clusters need sm_90.
//!
//! # Safety
//! A barrier is in shared memory. One thread initialises it, and a barrier of the block or cluster comes between that
//! and its use. A token or a parity is that of the present phase or the one before.
#![allow(clippy::missing_safety_doc)]

use crate::instruction::text;
use crate::shared::cvta_generic_to_shared_offset;
use crate::{SharedArray, arch, block, thread};
use core::marker::PhantomData;
use cuda_macros::each;

/// An mbarrier: `static mut FULL: Barrier = Barrier::UNINIT;`.
#[repr(transparent)]
pub struct Barrier(SharedArray<u64, 1>);

impl Barrier {
    /// The initialiser of a shared `static mut`.
    pub const UNINIT: Self = Self(SharedArray::UNINIT);
}

instructions! {
    /// Starts its first phase. Each phase takes `count` arrivals.
    unsafe fn mbarrier_init(barrier: *mut Barrier, count: u32) = barrier_init(barrier, count);
    /// Frees its memory for other uses.
    unsafe fn mbarrier_inval(barrier: *mut Barrier) = barrier_invalidate(barrier);
    /// Arrives, and gives a token of the phase.
    unsafe fn mbarrier_arrive(barrier: *const Barrier) -> u64 = barrier_token(barrier);
    /// An arrival that must not be the phase's last.
    unsafe fn mbarrier_arrive_no_complete(barrier: *const Barrier) -> u64 = barrier_token_unfinished(barrier);
    /// Arrives at the same barrier in the block `rank`. It is quicker, and does not show that block the thread's writes.
    unsafe fn mbarrier_arrive_in(barrier: *const Barrier, rank: u32) = barrier_arrive_in(barrier, true, rank);
    /// Whether the token's phase has ended.
    unsafe fn mbarrier_test_wait(barrier: *const Barrier, token: u64) -> bool = barrier_test(barrier, token);
    /// As `mbarrier_test_wait`, but it may wait a while first. It needs sm_90.
    unsafe fn mbarrier_try_wait(barrier: *const Barrier, token: u64) -> bool = barrier_try(barrier, token);

    /// Puts the thread's earlier accesses to shared memory before those of TMA and `wgmma`.
    unsafe fn fence_proxy_async_shared_cta() = fence_async();
    /// Lets the cluster's next barrier, even a relaxed one, show the thread's `mbarrier_init` to the other blocks.
    unsafe fn fence_mbarrier_init_release_cluster() = fence_barrier_init();
    /// The PTX instruction of this name.
    unsafe fn fence_proxy_async_generic_release_shared_cta_cluster() = fence_async_release();
    /// The PTX instruction of this name.
    unsafe fn fence_proxy_async_generic_acquire_shared_cluster_cluster() = fence_async_acquire();
    /// Sleeps for about so long on a GPU.
    unsafe fn nanosleep(nanoseconds: u32);

    /// Waits until `threads` threads, in whole warps, have come to the barrier `number`, which is from 1 to 15.
    unsafe fn sync_group(number: u32, threads: u32);
    /// Counts towards `sync_group` without waiting.
    unsafe fn arrive_group(number: u32, threads: u32);
}

each!(scope in ["", _cluster] => instructions! {
    /// Announces bytes that TMA will bring, and arrives once. The count is not used.
    unsafe fn @[mbarrier_arrive_expect_tx @scope](barrier: *const Barrier, _count: u32, bytes: u32) -> u64
        = @[barrier_token_expect @scope](barrier, bytes);
    /// Whether the last phase with this parity has ended. The first has parity 0.
    unsafe fn @[mbarrier_try_wait_parity @scope](barrier: *const Barrier, parity: u32) -> bool
        = @[barrier_try_parity @scope](barrier, parity);
});

/// Arrives at a barrier of any block in the cluster. It takes the address that `cluster::map_shared_rank` gives, or that
/// address's `cvta_generic_to_shared_offset`.
pub unsafe fn mbarrier_arrive_cluster(address: u64) {
    unsafe {
        let offset = if address >> 32 == 0 { address } else { cvta_generic_to_shared_offset(address as *const u8) };
        crate::__instruction!([text("barrier_arrive_remote")], offset as u32)
    }
}

/// Waits for the end of the token's phase.
pub unsafe fn mbarrier_wait(barrier: *const Barrier, token: u64) {
    unsafe {
        if arch::is_cpu() {
            mbarrier_wait_parity(barrier, token as u32 & 1);
        } else if arch::compute_capability() >= 90 {
            while !mbarrier_try_wait(barrier, token) {}
        } else {
            while !mbarrier_test_wait(barrier, token) {}
        }
    }
}

/// Waits for the end of the last phase with this parity.
pub unsafe fn mbarrier_wait_parity(barrier: *const Barrier, parity: u32) {
    unsafe {
        if arch::is_cpu() {
            // The scheduler knows this wait, and so can tell a deadlock.
            return crate::__instruction!([text("barrier_wait")], barrier, parity);
        }
        while !mbarrier_try_wait_parity(barrier, parity) {}
    }
}

/// Arrives, and waits for the end of the phase.
pub unsafe fn mbarrier_arrive_and_wait(barrier: *const Barrier) {
    unsafe { mbarrier_wait(barrier, mbarrier_arrive(barrier)) }
}

each!(Name in [Uninit, Ready, Invalidated, TmaBarrier, MmaBarrier, GeneralBarrier] =>
    /// A state or a kind of [`ManagedBarrier`].
    pub struct @Name;
);

/// An mbarrier whose type says whether it may be used.
pub struct ManagedBarrier<State, Kind, const ID: usize = 0>(*mut Barrier, PhantomData<(State, Kind)>);

pub type TmaBarrierHandle<State> = ManagedBarrier<State, TmaBarrier>;
pub type MmaBarrierHandle<State> = ManagedBarrier<State, MmaBarrier>;
pub type TmaBarrier0<State> = ManagedBarrier<State, TmaBarrier, 0>;
pub type TmaBarrier1<State> = ManagedBarrier<State, TmaBarrier, 1>;

/// Stands for the phase of an arrival.
#[derive(Clone, Copy)]
pub struct BarrierToken(u64);

impl BarrierToken {
    pub const fn raw(self) -> u64 {
        self.0
    }

    pub const fn from_raw(token: u64) -> Self {
        Self(token)
    }
}

impl<Kind, const ID: usize> ManagedBarrier<Uninit, Kind, ID> {
    pub fn from_static(barrier: *mut Barrier) -> Self {
        Self(barrier, PhantomData)
    }

    /// The whole block calls it, and its first thread does the work.
    pub unsafe fn init(self, count: u32) -> ManagedBarrier<Ready, Kind, ID> {
        unsafe { self.init_by(count, 0) }
    }

    pub unsafe fn init_by(self, count: u32, thread: u32) -> ManagedBarrier<Ready, Kind, ID> {
        if block::rank() == thread {
            unsafe { mbarrier_init(self.0, count) };
            if arch::compute_capability() >= 90 {
                unsafe { fence_proxy_async_shared_cta() };
            }
        }
        thread::sync_threads();
        ManagedBarrier(self.0, PhantomData)
    }
}

// SAFETY, of the safe methods: whoever called `init` vouched for the address.
impl<Kind, const ID: usize> ManagedBarrier<Ready, Kind, ID> {
    pub fn as_ptr(&self) -> *const Barrier {
        self.0
    }

    pub fn arrive(&self) -> BarrierToken {
        BarrierToken(unsafe { mbarrier_arrive(self.0) })
    }

    pub fn arrive_expect_tx(&self, bytes: u32) -> BarrierToken {
        BarrierToken(unsafe { mbarrier_arrive_expect_tx(self.0, 1, bytes) })
    }

    pub fn wait(&self, token: BarrierToken) {
        unsafe { mbarrier_wait(self.0, token.0) }
    }

    pub fn try_wait(&self, token: BarrierToken) -> bool {
        unsafe { mbarrier_try_wait(self.0, token.0) }
    }

    pub fn test_wait(&self, token: BarrierToken) -> bool {
        unsafe { mbarrier_test_wait(self.0, token.0) }
    }

    pub fn try_wait_parity(&self, parity: u32) -> bool {
        unsafe { mbarrier_try_wait_parity(self.0, parity) }
    }

    /// The whole block calls it, and its first thread does the work.
    pub unsafe fn inval(self) -> ManagedBarrier<Invalidated, Kind, ID> {
        unsafe { self.inval_by(0) }
    }

    pub unsafe fn inval_by(self, thread: u32) -> ManagedBarrier<Invalidated, Kind, ID> {
        thread::sync_threads();
        if block::rank() == thread {
            unsafe { mbarrier_inval(self.0) };
        }
        ManagedBarrier(self.0, PhantomData)
    }
}
