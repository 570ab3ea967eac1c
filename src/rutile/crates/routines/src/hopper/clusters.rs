//! Clusters, and the barrier over a grid. The scheduler lays the shared memories of a cluster side by side.

use super::{place, thread};
use crate::checks::{self, fail};
use crate::interface::Gate;
use crate::models::SERVICES;

/// The same place in the shared memory of the cluster's block `rank`.
pub(super) unsafe fn mapped(address: u64, rank: u32) -> u64 {
    unsafe {
        let (first, stride) = (first_memory(), u64::from(place().shared_stride).max(1));
        if rank >= place().cluster_size {
            fail("the cluster has no block of rank {}", rank.into());
        }
        if address.wrapping_sub(first) >= stride * u64::from(place().cluster_size) {
            fail("the address {} is not in the cluster's shared memory", address);
        }
        first + (address - first) % stride + u64::from(rank) * stride
    }
}

/// The reverse of `model_shared_offset`, which counts from the block's own memory.
pub(super) unsafe fn at_offset(offset: i32) -> u64 {
    unsafe {
        let address = (place().shared as u64).wrapping_add_signed(offset.into());
        if address.wrapping_sub(first_memory()) >= u64::from(place().shared_stride * place().cluster_size) {
            fail("the offset {} is not in the cluster's shared memory", (offset as u32).into());
        }
        address
    }
}

unsafe fn first_memory() -> u64 {
    let place = unsafe { place() };
    place.shared as u64 - u64::from(place.cluster_rank) * u64::from(place.shared_stride)
}

/// What the checker knows the thread's next or current round by. No mbarrier has an odd address.
unsafe fn round(gate: Gate) -> (u64, u32) {
    unsafe { (if gate == Gate::Grid { 1 } else { first_memory() + 1 }, thread().rounds[gate as usize] & 3) }
}

unsafe fn arrive(gate: Gate, releases: bool) {
    unsafe {
        if core::mem::replace(&mut thread().has_arrived[gate as usize], true) {
            fail("the thread arrives twice in round {} of the cluster's barrier", thread().rounds[0].into());
        }
        if releases {
            let (object, key) = round(gate);
            checks::release(object, key);
        }
        (SERVICES.arrive)(gate);
    }
}

unsafe fn wait(gate: Gate) {
    unsafe {
        if !core::mem::take(&mut thread().has_arrived[gate as usize]) {
            fail("the thread waits for round {} of the cluster's barrier without arriving", thread().rounds[0].into());
        }
        (SERVICES.pass)(gate);
        let (object, key) = round(gate);
        checks::acquire(object, key);
        thread().rounds[gate as usize] += 1;
    }
}

routines! {
    fn model_cluster_rank(_operands: *const u64, results: *mut u32) {
        *results = place().cluster_rank;
    }

    fn model_cluster_size(_operands: *const u64, results: *mut u32) {
        *results = place().cluster_size;
    }

    fn model_map_shared(operands: *const u64, results: *mut u32) {
        results.cast::<u64>().write_unaligned(mapped(*operands, *operands.add(1) as u32));
    }

    /// This lets the cluster's next barrier be relaxed.
    fn model_fence_barrier_init(_operands: *const u64, _results: *mut u32) {
        let (object, key) = round(Gate::Cluster);
        checks::release(object, key);
    }

    fn model_cluster_arrive(_operands: *const u64, _results: *mut u32, releases: u32) {
        arrive(Gate::Cluster, releases != 0);
    }

    fn model_cluster_wait(_operands: *const u64, _results: *mut u32) {
        wait(Gate::Cluster);
    }

    fn model_sync_cluster(_operands: *const u64, _results: *mut u32) {
        arrive(Gate::Cluster, true);
        wait(Gate::Cluster);
    }

    fn model_sync_grid(_operands: *const u64, _results: *mut u32) {
        arrive(Gate::Grid, true);
        wait(Gate::Grid);
    }
}
