//! `cp.async`: copies from global to shared memory that go on in the background. They need sm_80.
//!
//! # Safety
//! Both addresses are aligned to the copy's size. Nothing may use the target, or write the source, until the thread has
//! waited for the copy; other threads need a barrier after that too.
#![allow(clippy::missing_safety_doc)]

use crate::barrier::Barrier;
use cuda_macros::each;

each!((cache, size, entry) in [(ca, 4, copy_async_4), (ca, 8, copy_async_8), (ca, 16, copy_async_cached_16), (cg, 16, copy_async_16)] =>
    instructions! {
        /// Starts a copy of so many bytes. `cg` goes past the L1 cache.
        unsafe fn @[cp_async_ @cache _ @size](target: *mut u32, source: *const u32) = @entry(target, source, @size);
        /// Starts a copy of `bytes`, followed by zeros up to its size.
        unsafe fn @[cp_async_ @cache _zfill_ @size](target: *mut u32, source: *const u8, bytes: u32) = @entry(target, source, bytes);
    }
);

instructions! {
    /// Ends a group of the thread's copies.
    unsafe fn cp_async_commit_group() = commit_copies();
    /// Waits for all groups but the newest `pending`, which is a constant.
    unsafe fn cp_async_wait_group(pending: u32) = wait_copies(pending);
}

/// Waits for all the thread's copies.
pub unsafe fn cp_async_wait_all() {
    unsafe {
        cp_async_commit_group();
        cp_async_wait_group(0);
    }
}

each!(space in ["", _shared] => instructions! {
    /// Keeps the barrier's phase from ending until the thread's copies so far are done.
    unsafe fn @[cp_async_mbarrier_arrive @space](barrier: *mut Barrier) = barrier_after_copies(barrier);
    /// Makes one of the phase's arrivals when the thread's copies so far are done.
    unsafe fn @[cp_async_mbarrier_arrive_noinc @space](barrier: *mut Barrier) = barrier_after_copies_noinc(barrier);
});
