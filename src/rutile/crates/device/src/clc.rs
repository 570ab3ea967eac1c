//! Cluster launch control: a block cancels the launch of one that has not started, and does its work. It needs sm_100.
//!
//! # Safety
//! A response is 16 aligned bytes of shared memory, which are announced on the barrier. A query takes its two halves once
//! they have landed. After a response that cancelled nothing, the block may neither ask for its place nor try again.

use crate::barrier::Barrier;
use cuda_macros::each;

instructions! {
    /// Starts an attempt to cancel a cluster.
    unsafe fn clc_try_cancel(response: *mut u8, barrier: *mut Barrier);
    /// The same, with the response for every block of this cluster, none of which may have ended.
    unsafe fn clc_try_cancel_multicast(response: *mut u8, barrier: *mut Barrier);
    /// Gives 1 if a cluster was cancelled, and otherwise 0.
    unsafe fn clc_query_is_canceled(low: u64, high: u64) -> u32;
}

each!(axis in [x, y, z] => instructions! {
    /// Gives the index of the cancelled cluster's first block.
    unsafe fn @[clc_query_get_first_ctaid_ @axis](low: u64, high: u64) -> u32;
});
