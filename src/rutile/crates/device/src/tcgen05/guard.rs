//! Tensor memory whose type says whether it is allocated.

use super::{tcgen05_alloc, tcgen05_dealloc, tcgen05_fence_after_thread_sync, tcgen05_fence_before_thread_sync};
use crate::{thread, warp};
use core::marker::PhantomData;
use cuda_macros::each;

/// An address in tensor memory.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct TmemAddress {
    addr: u32,
}

/// The same, with a public field.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct TensorMemoryHandle {
    pub addr: u32,
}

each!(Name in [TmemAddress, TensorMemoryHandle] => impl @Name {
    pub const unsafe fn from_raw(addr: u32) -> Self {
        Self { addr }
    }

    pub const fn raw(self) -> u32 {
        self.addr
    }
});

each!(State in [TmemUninit, TmemReady, TmemDeallocated] =>
    /// A state of a [`TmemGuard`].
    pub struct @State;
);

/// `COLUMNS` of tensor memory. All threads of the block allocate and free it together, and one warp does the work.
pub struct TmemGuard<State, const COLUMNS: u32> {
    slot: *mut u32,
    state: PhantomData<State>,
}

unsafe impl<State, const COLUMNS: u32> Send for TmemGuard<State, COLUMNS> {}

impl<State, const COLUMNS: u32> TmemGuard<State, COLUMNS> {
    /// Waits for the block, with the fences that keep work on tensor memory on its side of the barrier.
    fn meet<Next>(self) -> TmemGuard<Next, COLUMNS> {
        tcgen05_fence_before_thread_sync();
        thread::sync_threads();
        tcgen05_fence_after_thread_sync();
        TmemGuard { slot: self.slot, state: PhantomData }
    }
}

impl<const COLUMNS: u32> TmemGuard<TmemUninit, COLUMNS> {
    /// `slot` is a word of shared memory, which will hold the address.
    pub fn from_static(slot: *mut u32) -> Self {
        const {
            assert!(
                COLUMNS.is_power_of_two() && COLUMNS >= 32 && COLUMNS <= 512,
                "the columns must be a power of two from 32 to 512"
            )
        };
        Self { slot, state: PhantomData }
    }

    pub unsafe fn alloc(self) -> TmemGuard<TmemReady, COLUMNS> {
        unsafe { self.alloc_by(0) }
    }

    pub unsafe fn alloc_by(self, warp: u32) -> TmemGuard<TmemReady, COLUMNS> {
        if warp::warp_id() == warp {
            unsafe { tcgen05_alloc(self.slot, COLUMNS) };
        }
        self.meet()
    }
}

impl<const COLUMNS: u32> TmemGuard<TmemReady, COLUMNS> {
    pub fn address(&self) -> TmemAddress {
        TmemAddress { addr: self.raw_address() }
    }

    pub fn raw_address(&self) -> u32 {
        unsafe { self.slot.read() }
    }

    pub const fn n_cols(&self) -> u32 {
        COLUMNS
    }

    pub unsafe fn dealloc(self) -> TmemGuard<TmemDeallocated, COLUMNS> {
        unsafe { self.dealloc_by(0) }
    }

    pub unsafe fn dealloc_by(self, warp: u32) -> TmemGuard<TmemDeallocated, COLUMNS> {
        let (address, unused) = (self.raw_address(), self.meet::<TmemReady>());
        if warp::warp_id() == warp {
            unsafe { tcgen05_dealloc(address, COLUMNS) };
        }
        unused.meet()
    }
}
