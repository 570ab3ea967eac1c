//! The barrier over a cooperative launch, on a GPU.

use crate::position::{packed_block, packed_thread};
use crate::reports::poll;
use core::sync::atomic::{AtomicU32, Ordering::*};

supplied! {
    fn sync_threads();
    fn sync_threads_any(vote: bool) -> u32;
    fn exit() -> !;
    fn envreg1() -> u32;
    fn envreg2() -> u32;
    fn grid_dim_x() -> u32;
    fn grid_dim_y() -> u32;
    fn grid_dim_z() -> u32;
}

routines! {
    /// One thread of each block adds to a counter of the driver's. The shares come to 2^31, so its top bit flips when
    /// the last has come.
    fn sync_grid() {
        sync_threads();
        if packed_thread() == 0 {
            let workspace = u64::from(envreg1()) << 32 | u64::from(envreg2());
            let counter = AtomicU32::from_ptr((workspace + 4) as *mut u32);
            let others = grid_dim_x() * grid_dim_y() * grid_dim_z() - 1;
            let before = counter.fetch_add(if packed_block() == 0 { (1 << 31) - others } else { 1 }, Release);
            let mut rounds = 0;
            while (counter.load(Acquire) ^ before) >> 31 == 0 {
                poll(&mut rounds);
            }
        }
        // If that thread has ended in a panic, nobody has waited for the other blocks, so the rest must not go on.
        if sync_threads_any(packed_thread() == 0) == 0 {
            exit();
        }
    }
}
