//! Gives each block the total of all blocks before it, within one launch.
//!
//! This is Merrill and Garland's decoupled look-back, on two levels. Each block publishes its own total. The last block
//! of each group of 32 also publishes the group's total, and later the total up to the group's end. So a block at place
//! 3 of group 9 combines the nearest such prefix, say that of group 6, with groups 7 and 8, and then with places 0 to 2.
//!
//! A prefix is always the one before it combined with one group. So a sum of floats has the same bits whichever prefix a
//! block happens to find.
//!
//! Vulkan does not promise that a block runs while another waits for it. There the host launches each such kernel twice,
//! and no block waits. The first launch fills the cells, and the second replaces what that wrote to the outputs.

use super::tiles::{LANES, Plain, WARPS, block, blocks, lane, of_lane, scan_warp, warp};
use cuda_device::arch;
use cuda_device::prelude::*;

const EMPTY: u32 = 0;
const TOTAL: u32 = 1;
const PREFIX: u32 = 2;
/// The wait between two looks, in nanoseconds. It keeps them from crowding out the stores that they wait for.
const PAUSE: u32 = 100;
/// So few blocks do not crowd anything out.
const FEW_BLOCKS: usize = 128;

fn pause() {
    if blocks() > FEW_BLOCKS {
        cuda_device::__private::pause(PAUSE);
    }
}

/// The zeroed cells that a launch needs: those of each block, and then those of each group.
pub const fn cells<T: Plain>(blocks: usize) -> usize {
    (blocks + blocks / LANES + 1) * T::WORDS
}

/// Each word of a value shares a cell with a status, so no fence is needed.
#[device]
fn publish<T: Plain>(cells: &[DeviceAtomicU64], status: u32, value: T) {
    #[unroll]
    for index in 0..T::WORDS {
        cells[index].store(u64::from(status) << 32 | u64::from(value.word(index)), AtomicOrdering::Relaxed);
    }
}

/// A value whose words have different statuses is being replaced, and counts as empty.
fn look<T: Plain>(cells: &[DeviceAtomicU64]) -> (u32, T) {
    let mut status = TOTAL | PREFIX;
    let value = T::from_words(|index| {
        let cell = cells[index].load(AtomicOrdering::Relaxed);
        status &= (cell >> 32) as u32;
        cell as u32
    });
    (status, value)
}

/// One whole warp calls this, with the block's total. Each lane watches one block of the group, and one earlier group.
fn before_block<T: Plain>(cells: &[DeviceAtomicU64], total: T, identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (group, place, lane) = (block() / LANES, block() % LANES, lane());
    let cells_at = |index: usize| &cells[index * T::WORDS..][..T::WORDS];
    if lane == 0 {
        publish(cells_at(block()), TOTAL, total);
    }
    let (of_group, speaks_for_group) = (cells_at(blocks() + group), place == LANES - 1 && lane == 0);
    let watched = [group * LANES + lane.min(place), blocks() + group.saturating_sub(lane + 1)].map(cells_at);
    let look_at_both = || {
        let (near, far) = (look(watched[0]), look(watched[1]));
        (if lane < place { near } else { (TOTAL, total) }, if lane < group { far } else { (PREFIX, identity) })
    };

    let (mut near, mut far) = look_at_both();
    while warp::any(near.0 == EMPTY) {
        pause();
        (near, far) = look_at_both();
    }
    let scanned = scan_warp(near.1, &combine);
    let (in_group, group_total) = (of_lane(scanned, place.wrapping_sub(1)), of_lane(scanned, LANES - 1));
    if speaks_for_group {
        publish(of_group, TOTAL, group_total);
    }

    let nearest = loop {
        let nearest = warp::ballot(far.0 == PREFIX).trailing_zeros();
        if nearest < warp::ballot(far.0 == EMPTY).trailing_zeros() {
            break nearest as usize;
        }
        pause();
        (_, far) = look_at_both();
    };
    let mut before = of_lane(far.1, nearest);
    for later in (0..nearest).rev() {
        before = combine(before, of_lane(far.1, later));
    }
    if speaks_for_group {
        publish(of_group, PREFIX, combine(before, group_total));
    }
    if place == 0 { before } else { combine(before, in_group) }
}

/// Does the work of `before_block` in the second of two launches, with the same order of operations.
///
/// No block reads the cell after the last whole group's, so it counts the blocks of the first launch. The one that
/// arrives last publishes the prefix of every group.
fn without_waiting<T: Plain>(cells: &[DeviceAtomicU64], total: T, identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (group, place, lane, groups) = (block() / LANES, block() % LANES, lane(), blocks() / LANES);
    let cells_at = |index: usize| &cells[index * T::WORDS..][..T::WORDS];
    let (arrivals, mut arrived) = (&cells_at(blocks() + groups)[0], 0);
    if lane == 0 {
        publish(cells_at(block()), TOTAL, total);
        arrived = arrivals.fetch_add(1, AtomicOrdering::AcqRel) as usize + 1;
    }
    let mut prefix = identity;
    warp::sync_mask(u32::MAX);
    if warp::ballot(arrived == blocks()) != 0 {
        arrivals.load(AtomicOrdering::Acquire);
        for group in 0..groups {
            let scanned = scan_warp(look(cells_at(group * LANES + lane)).1, &combine);
            prefix = combine(prefix, of_lane(scanned, LANES - 1));
            if lane == 0 {
                publish(cells_at(blocks() + group), PREFIX, prefix);
            }
        }
    }
    if warp::ballot(arrived > blocks()) == 0 {
        return identity;
    }
    let scanned = scan_warp(look(cells_at(group * LANES + lane.min(place))).1, &combine);
    let in_group = of_lane(scanned, place.wrapping_sub(1));
    let before = if group == 0 { identity } else { look(cells_at(blocks() + group - 1)).1 };
    if place == 0 { before } else { combine(before, in_group) }
}

/// Combines the totals of all the launch's warps before this one. Every thread calls it, with its warp's total.
#[device]
pub fn before_warp<T: Plain>(cells: &[DeviceAtomicU64], total: T, identity: T, combine: impl Fn(T, T) -> T) -> T {
    const { assert!(T::WORDS > 0, "a scan needs elements that have a size") };
    let totals = shared!([T; WARPS]);
    if lane() == 0 {
        totals[warp()] = total;
    }
    thread::sync_threads();
    let starts = shared!([T; WARPS]);
    if warp() == 0 {
        let scanned = scan_warp(if lane() < WARPS { totals[lane()] } else { identity }, &combine);
        let below = of_lane(scanned, lane().wrapping_sub(1));
        let total = of_lane(scanned, WARPS - 1);
        let before = match arch::is_vulkan() {
            true => without_waiting(cells, total, identity, &combine),
            false => before_block(cells, total, identity, &combine),
        };
        if lane() < WARPS {
            starts[lane()] = if lane() == 0 { before } else { combine(before, below) };
        }
    }
    thread::sync_threads();
    starts[warp()]
}
