//! Clusters: blocks that run at once, and can reach each other's shared memory. They need sm_90 and `#[cluster_launch]`.
//!
//! # Safety
//! A block's shared memory may be reached only after it has started and before it ends, so put `cluster_sync` on both
//! sides. A thread that arrives at the barrier must wait before it arrives again. All lanes of a warp call the
//! `_aligned` forms together.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use crate::instruction::text;
use crate::intrinsics::{self, block_x, block_y, block_z, cluster_x, cluster_y, cluster_z, grid_dim_x, grid_dim_y};
use cuda_macros::each;

each!((Axis, axis) in [(X, x), (Y, y), (Z, z)] =>
    /// The block's place in its cluster.
    pub fn @[cluster_ctaid @Axis]() -> u32 {
        @[block_ @axis]() % @[cluster_ @axis]()
    }

    /// The blocks in a cluster.
    pub fn @[cluster_nctaid @Axis]() -> u32 {
        @[cluster_ @axis]()
    }
);

/// The block's number in its cluster, with x fastest.
pub fn block_rank() -> u32 {
    cluster_ctaidX() + cluster_x() * (cluster_ctaidY() + cluster_y() * cluster_ctaidZ())
}

/// The blocks in a cluster.
pub fn cluster_size() -> u32 {
    cluster_x() * cluster_y() * cluster_z()
}

/// The cluster's number in the grid, with x fastest.
pub fn cluster_idx() -> u32 {
    let row = block_y() / cluster_y() + grid_dim_y() / cluster_y() * (block_z() / cluster_z());
    block_x() / cluster_x() + grid_dim_x() / cluster_x() * row
}

/// The clusters in the grid.
pub fn num_clusters() -> u32 {
    grid_dim_x() * grid_dim_y() * intrinsics::grid_dim_z() / cluster_size()
}

instructions! {
    /// Waits until every thread of the cluster is here. Their earlier writes are then visible to each other.
    safe fn cluster_sync() = sync_cluster();
}

each!(form in ["", _aligned] => instructions! {
    /// The first half of `cluster_sync`.
    unsafe fn @[barrier_cluster_arrive @form]();
    /// The first half of `cluster_sync`, without making earlier writes visible.
    unsafe fn @[barrier_cluster_arrive_relaxed @form]();
    /// The second half of `cluster_sync`.
    unsafe fn @[barrier_cluster_wait @form]();
});

/// The same place in the shared memory of the block `rank`, as an ordinary pointer.
pub unsafe fn map_shared_rank<T>(local: *const T, rank: u32) -> *const T {
    unsafe { crate::__instruction!([text("map_shared")], local, rank) }
}

/// As [`map_shared_rank`].
pub unsafe fn map_shared_rank_mut<T>(local: *mut T, rank: u32) -> *mut T {
    unsafe { map_shared_rank(local, rank).cast_mut() }
}

/// Reads the same place in the shared memory of the block `rank`.
pub unsafe fn dsmem_read_u32(local: *const u32, rank: u32) -> u32 {
    unsafe { map_shared_rank(local, rank).read() }
}
