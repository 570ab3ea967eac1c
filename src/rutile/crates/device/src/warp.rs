//! Operations among the 32 threads of a warp.
//!
//! A function that ends in `_sync` takes the mask of the lanes that call it. The others are called by the whole warp.
//!
//! The last warp of a block is short unless the block's size is a multiple of 32. Votes and reductions then cover the lanes
//! that exist, and a shuffle from a lane that does not gives the caller's own value.

pub use crate::lanes::*;
use crate::{block, intrinsics};

pub(crate) const ALL: u32 = u32::MAX;

/// The thread's number in its warp.
pub fn lane_id() -> u32 {
    intrinsics::lane()
}

/// `threadIdx_x() / 32`.
pub fn warp_id() -> u32 {
    intrinsics::thread_x() / 32
}

/// Waits for the lanes in `mask`.
pub fn sync_mask(mask: u32) {
    intrinsics::sync_warp(mask);
}

/// A value that travels between lanes as 32-bit words: a number of 32 or 64 bits, or a pair of such values.
pub trait Words: Copy + Send + 'static + sealed::Sealed {
    #[doc(hidden)]
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self;
}

mod sealed {
    pub trait Sealed {}
    impl<T: super::Words, U: super::Words> Sealed for (T, U) {}
    macro_rules! numbers {
        ($($t:ty),*) => {$(impl Sealed for $t {})*};
    }
    numbers!(u32, i32, f32, u64, i64, f64, usize, isize);
}

macro_rules! as_words {
    ($($t:ty as $bits:ty),*) => {$(
        impl Words for $t {
            fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
                (self as $bits).through(shuffle) as $t
            }
        }
    )*};
}
as_words!(i32 as u32, i64 as u64, usize as u64, isize as u64);

impl<T: Words, U: Words> Words for (T, U) {
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
        (self.0.through(&shuffle), self.1.through(&shuffle))
    }
}

impl Words for u32 {
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
        shuffle(self)
    }
}

impl Words for u64 {
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
        u64::from(shuffle(self as u32)) | u64::from(shuffle((self >> 32) as u32)) << 32
    }
}

impl Words for f32 {
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
        Self::from_bits(self.to_bits().through(shuffle))
    }
}

impl Words for f64 {
    fn through(self, shuffle: impl Fn(u32) -> u32) -> Self {
        Self::from_bits(self.to_bits().through(shuffle))
    }
}

macro_rules! shuffles {
    ($($what:literal $intrinsic:ident($operand:ident): $($t:ty => $name:ident $masked:ident),*;)*) => {$($(
        #[doc = $what]
        pub fn $name(value: $t, $operand: u32) -> $t {
            $masked(ALL, value, $operand)
        }

        #[doc = $what]
        pub fn $masked(mask: u32, value: $t, $operand: u32) -> $t {
            value.through(|word| intrinsics::$intrinsic(mask, word, $operand))
        }
    )*)*};
}

shuffles! {
    "The `value` of lane `lane % 32`." shuffle_idx(lane):
        u32 => shuffle shuffle_sync, f32 => shuffle_f32 shuffle_f32_sync,
        u64 => shuffle_u64 shuffle_u64_sync, f64 => shuffle_f64 shuffle_f64_sync;
    "The `value` of lane `lane_id() ^ lanes`." shuffle_bfly(lanes):
        u32 => shuffle_xor shuffle_xor_sync, f32 => shuffle_xor_f32 shuffle_xor_f32_sync,
        u64 => shuffle_xor_u64 shuffle_xor_u64_sync, f64 => shuffle_xor_f64 shuffle_xor_f64_sync;
    "The `value` of lane `lane_id() + delta`, or the caller's own past the last lane." shuffle_down(delta):
        u32 => shuffle_down shuffle_down_sync, f32 => shuffle_down_f32 shuffle_down_f32_sync,
        u64 => shuffle_down_u64 shuffle_down_u64_sync, f64 => shuffle_down_f64 shuffle_down_f64_sync;
    "The `value` of lane `lane_id() - delta`, or the caller's own before lane 0." shuffle_up(delta):
        u32 => shuffle_up shuffle_up_sync, f32 => shuffle_up_f32 shuffle_up_f32_sync,
        u64 => shuffle_up_u64 shuffle_up_u64_sync, f64 => shuffle_up_f64 shuffle_up_f64_sync;
}

/// A bit for each lane in `mask` whose `predicate` is true.
pub fn ballot_sync(mask: u32, predicate: bool) -> u32 {
    intrinsics::ballot(mask, predicate)
}

/// Whether `predicate` is true in every lane of `mask`.
pub fn all_sync(mask: u32, predicate: bool) -> bool {
    ballot_sync(mask, !predicate) == 0
}

/// Whether `predicate` is true in any lane of `mask`.
pub fn any_sync(mask: u32, predicate: bool) -> bool {
    ballot_sync(mask, predicate) != 0
}

/// Whether `predicate` is the same in all lanes of `mask`.
pub fn uni_sync(mask: u32, predicate: bool) -> bool {
    let others = ballot_sync(mask, !predicate);
    ballot_sync(mask, predicate) == 0 || others == 0
}

/// A bit for each lane whose `predicate` is true.
pub fn ballot(predicate: bool) -> u32 {
    ballot_sync(ALL, predicate)
}

/// Whether `predicate` is true in every lane.
pub fn all(predicate: bool) -> bool {
    all_sync(ALL, predicate)
}

/// Whether `predicate` is true in any lane.
pub fn any(predicate: bool) -> bool {
    any_sync(ALL, predicate)
}

/// The number of lanes whose `predicate` is true.
pub fn popc(predicate: bool) -> u32 {
    ballot(predicate).count_ones()
}

/// Gives every lane of `mask` the combination of their values, by an exchange across each of the `distances` in turn.
pub(crate) fn butterfly<T: Words>(
    mask: u32,
    first_lane: u32,
    distances: impl Iterator<Item = u32>,
    value: T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let across = |value: T, distance| value.through(|word| intrinsics::shuffle_bfly(mask, word, distance));
    if block::size().is_multiple_of(32) {
        return distances.fold(value, |value, distance| combine(value, across(value, distance)));
    }
    // A lane whose partner is missing also misses the values that would have come through it. The first lane misses none.
    let total = distances.fold(value, |value, distance| {
        let other = across(value, distance);
        if block::rank() ^ distance < block::size() { combine(value, other) } else { value }
    });
    total.through(|word| intrinsics::shuffle_idx(mask, word, first_lane))
}

macro_rules! reductions {
    ($($name:ident($t:ty, $combine:expr);)*) => {$(
        /// Combines the values of all lanes that the warp has. Every lane gets the result.
        pub fn $name(value: $t) -> $t {
            butterfly(ALL, 0, [16, 8, 4, 2, 1].into_iter(), value, $combine)
        }
    )*};
}

reductions! {
    reduce_sum_f32(f32, core::ops::Add::add);
    reduce_max_f32(f32, f32::max);
    reduce_min_f32(f32, f32::min);
    reduce_sum_f64(f64, core::ops::Add::add);
    reduce_max_f64(f64, f64::max);
    reduce_min_f64(f64, f64::min);
}
