//! The parts of [`crate::warp`] that are about sets of lanes.

use crate::instruction::{Pair, text};
use crate::intrinsics;
use crate::warp::{Words, lane_id};
use cuda_macros::each;

/// The thread's own lane, as a mask.
pub fn lanemask_eq() -> u32 {
    1 << lane_id()
}

each!((name, mask) in [(lt, own - 1), (le, own | (own - 1)), (ge, !(own - 1)), (gt, !(own | (own - 1)))] =>
    /// The lanes whose numbers compare so with the thread's own.
    pub fn @[lanemask_ @name]() -> u32 {
        let own = lanemask_eq();
        @mask
    }
);

instructions! {
    /// The lanes that happen to be here together.
    safe fn active_mask() -> u32;
    /// The warp's present slot in its multiprocessor, which may change.
    safe fn warpid() -> u32;
    /// What `warpid` is below.
    safe fn nwarpid() -> u32;
}

each!((width, T) in [("", u32), (_i64, u64)] => instructions! {
    /// The lanes of `mask` that have the same value.
    safe fn @[match_any @width _sync](mask: u32, value: @T) -> u32;
    /// `mask` if all its lanes have the same value, and otherwise 0.
    safe fn @[match_all @width _sync](mask: u32, value: @T) -> u32;
});

each!((name, T) in [(add, u32), (and, u32), (or, u32), (xor, u32), (min_u32, u32), (max_u32, u32), (min_i32, i32), (max_i32, i32)] =>
    instructions! {
        /// Combines the values of the lanes in `mask`. It needs sm_80.
        safe fn @[redux_sync_ @name](mask: u32, value: @T) -> @T;
    }
);

/// Chooses one lane of `mask`. Gives its number, and whether it is the caller. It needs sm_90.
pub fn elect_sync(mask: u32) -> (u32, bool) {
    let Pair(lane, is_caller) = unsafe { crate::__instruction!([text("elect_sync")], mask) };
    (lane, is_caller)
}

/// Whether `elect_sync` chooses the caller.
pub fn is_elected_sync(mask: u32) -> bool {
    elect_sync(mask).1
}

/// The lanes that this warp has in a 1-D block: 32, or fewer in the last.
pub fn live_lanes_1d() -> u32 {
    (intrinsics::block_dim_x() - intrinsics::thread_x() / 32 * 32).min(32)
}

fn reduce_partial<T: Words>(mut value: T, live_lanes: u32, combine: impl Fn(T, T) -> T) -> T {
    let mask = u32::MAX >> (32 - live_lanes.clamp(1, 32));
    for distance in [16, 8, 4, 2, 1] {
        let above = value.through(|word| intrinsics::shuffle_down(mask, word, distance));
        if lane_id() + distance < live_lanes.min(32) {
            value = combine(value, above);
        }
    }
    value.through(|word| intrinsics::shuffle_idx(mask, word, 0))
}

each!(T in [f32, f64], (name, combine) in [(sum, core::ops::Add::add), (max, FloatType::max), (min, FloatType::min)] =>
    /// Combines the values of the first `live_lanes` lanes, which are those that call it. Each gets the result.
    pub fn @[reduce_ @name _ @T _partial](value: @T, live_lanes: u32) -> @T {
        type FloatType = @T;
        reduce_partial::<FloatType>(value, live_lanes, @combine)
    }
);
