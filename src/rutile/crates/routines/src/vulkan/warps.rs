//! Warps of 32 lanes.
//!
//! A subgroup of 32 is a warp, and a larger one is several. Smaller subgroups meet in shared memory, between barriers of
//! the whole block. Those are right under divergence too, since the compiler brings every thread to every barrier.

use super::position::{rank, subgroup_lane, threads};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

unsafe extern "Rust" {
    /// A constant, which is 0 if the size is not known.
    #[link_name = "rutile.spirv.subgroup_size"]
    safe fn subgroup_size() -> u32;
    #[link_name = "rutile.spirv.barrier"]
    fn barrier(scope: u32, orders_global_memory: bool);
    #[link_name = "rutile.spirv.GroupNonUniformShuffle"]
    fn subgroup_shuffle(scope: u32, value: u32, lane: u32) -> u32;
    #[link_name = "rutile.spirv.GroupNonUniformShuffleXor"]
    fn subgroup_butterfly(scope: u32, value: u32, lanes: u32) -> u32;
    /// Gives one word of the subgroup's votes.
    #[link_name = "rutile.spirv.ballot"]
    fn subgroup_ballot(predicate: bool, word: u32) -> u32;
    /// Shared memory with a word for each thread.
    #[link_name = "rutile.spirv.lane_words"]
    fn lane_words() -> *mut u32;
    /// Shared memory with a word for each warp. A lane's bit is clear, except while it votes.
    #[link_name = "rutile.spirv.warp_words"]
    fn warp_words() -> *mut u32;
}

const WORKGROUP: u32 = 2;
const SUBGROUP: u32 = 3;

fn is_emulated() -> bool {
    subgroup_size() < 32
}

fn lane() -> u32 {
    rank() % 32
}

/// The first lane of this warp in its subgroup.
fn first_lane() -> u32 {
    if subgroup_size() == 32 { 0 } else { subgroup_lane() & !31 }
}

/// Whether the block has a thread for a lane of this warp.
fn exists(lane: u32) -> bool {
    threads().is_multiple_of(32) | (rank() & !31 | lane < threads())
}

/// Gives the value of lane `source`, or the caller's own if there is no such lane.
unsafe fn value_of(value: u32, source: u32) -> u32 {
    let source = if (source < 32) & exists(source) { source } else { lane() };
    unsafe {
        if !is_emulated() {
            return subgroup_shuffle(SUBGROUP, value, first_lane() | source);
        }
        *lane_words().add(rank() as usize) = value;
        barrier(WORKGROUP, false);
        let found = *lane_words().add((rank() & !31 | source) as usize);
        barrier(WORKGROUP, false);
        found
    }
}

unsafe fn votes() -> &'static AtomicU32 {
    unsafe { AtomicU32::from_ptr(warp_words().add(rank() as usize / 32)) }
}

/// Folds the numbers and the values of the lanes in `mask` that are there. Also gives those lanes.
#[inline(always)]
unsafe fn fold(mask: u32, value: u32, first: u32, step: impl Fn(u32, u32, u32) -> u32) -> (u32, u32) {
    unsafe {
        if is_emulated() {
            *lane_words().add(rank() as usize) = value;
        }
        let present = vulkan_ballot(mask, true);
        let (mut result, mut rest) = (first, present);
        while rest != 0 {
            let lane = rest.trailing_zeros();
            let found = match is_emulated() {
                true => *lane_words().add((rank() & !31 | lane) as usize),
                false => subgroup_shuffle(SUBGROUP, value, first_lane() | lane),
            };
            (result, rest) = (step(result, lane, found), rest & (rest - 1));
        }
        if is_emulated() {
            barrier(WORKGROUP, false);
        }
        (result, present)
    }
}

routines! {
    fn vulkan_sync_threads() {
        barrier(WORKGROUP, true)
    }

    fn vulkan_sync_warp(_mask: u32) {
        if is_emulated() { barrier(WORKGROUP, true) } else { barrier(SUBGROUP, true) }
    }

    fn vulkan_shuffle_idx(_mask: u32, value: u32, lane: u32) -> u32 {
        value_of(value, lane % 32)
    }

    fn vulkan_shuffle_up(_mask: u32, value: u32, delta: u32) -> u32 {
        value_of(value, lane().wrapping_sub(delta % 32))
    }

    fn vulkan_shuffle_down(_mask: u32, value: u32, delta: u32) -> u32 {
        value_of(value, lane() + delta % 32)
    }

    fn vulkan_shuffle_bfly(_mask: u32, value: u32, lanes: u32) -> u32 {
        value_of(value, lane() ^ (lanes % 32))
    }

    /// The same, for a constant that keeps within a subgroup.
    fn vulkan_shuffle_nearby(_mask: u32, value: u32, lanes: u32) -> u32 {
        let found = subgroup_butterfly(SUBGROUP, value, lanes % 32);
        if exists(lane() ^ (lanes % 32)) { found } else { value }
    }

    /// Starts a kernel whose ballots are emulated.
    fn vulkan_clear_vote() {
        votes().fetch_and(!(1 << lane()), Relaxed);
    }

    fn vulkan_ballot(mask: u32, predicate: bool) -> u32 {
        if !is_emulated() {
            return subgroup_ballot(predicate, first_lane() / 32) & mask;
        }
        votes().fetch_or(u32::from(predicate) << lane(), Relaxed);
        barrier(WORKGROUP, false);
        let found = *votes().as_ptr();
        barrier(WORKGROUP, false);
        vulkan_clear_vote();
        found & mask & u32::MAX >> (rank() | 31).saturating_sub(threads() - 1)
    }

    fn vulkan_active_mask() -> u32 {
        vulkan_ballot(u32::MAX, true)
    }

    fn vulkan_match_any_sync(mask: u32, own: u32) -> u32 {
        fold(mask, own, 0, |alike, lane, value| alike | u32::from(value == own) << lane).0
    }

    fn vulkan_match_any_i64_sync(mask: u32, own: u64) -> u32 {
        vulkan_match_any_sync(mask, own as u32) & vulkan_match_any_sync(mask, (own >> 32) as u32)
    }

    fn vulkan_match_all_sync(mask: u32, own: u32) -> u32 {
        let (differences, present) = fold(mask, own, 0, |differences, _, value| differences | value ^ own);
        if differences == 0 { present } else { 0 }
    }

    fn vulkan_match_all_i64_sync(mask: u32, own: u64) -> u32 {
        vulkan_match_all_sync(mask, own as u32) & vulkan_match_all_sync(mask, (own >> 32) as u32)
    }

    fn vulkan_match_byte(mask: u32, own: u32) -> u32 {
        if is_emulated() {
            return vulkan_match_any_sync(mask, own & 0xff);
        }
        (0..8).fold(vulkan_ballot(mask, true), |alike, bit| {
            let is_set = own >> bit & 1 == 1;
            alike & (vulkan_ballot(mask, is_set) ^ if is_set { 0 } else { u32::MAX })
        })
    }

    /// `operation` is numbered as in `intrinsics/warp_instructions.py`.
    fn vulkan_redux(mask: u32, own: u32, operation: u32) -> u32 {
        let others = |total, other, value| if other == lane() { total } else { crate::lanes::reduced(operation, total, value) };
        fold(mask, own, own, others).0
    }
}
