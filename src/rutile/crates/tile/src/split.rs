//! A reduction whose parts are computed by several blocks, and combined in a fixed order.
//!
//! `compiler/tile/passes/split_blocks.py` decides whether each part gets a block of its own.

use crate::dims::Dims;
use crate::element::ElementType;
use crate::intrinsics::{self as raw, Handle, require};
use crate::tile::Tile;

/// What one part of a split reduction gives: a tile, or a tuple of up to four tiles of any shapes.
pub trait Partial: Copy {
    #[doc(hidden)]
    fn each(this: Self, f: impl Fn(Handle) -> Handle + Copy) -> Self;
}

impl<E: ElementType, S: Dims> Partial for Tile<E, S> {
    fn each(this: Self, f: impl Fn(Handle) -> Handle + Copy) -> Self {
        Tile::new(f(this.typed()))
    }
}

macro_rules! tuples {
    ($($($T:ident $index:tt),*;)*) => {$(
        impl<$($T: Partial),*> Partial for ($($T,)*) {
            fn each(this: Self, f: impl Fn(Handle) -> Handle + Copy) -> Self {
                ($($T::each(this.$index, f),)*)
            }
        }
    )*};
}

tuples! {
    A 0, B 1;
    A 0, B 1, C 2;
    A 0, B 1, C 2, D 3;
}

/// An intrinsic cannot be passed as a function.
fn publish(tile: Handle) -> Handle {
    raw::tile_publish(tile)
}

/// Gives `(0..parts).map(compute).reduce(combine)`. On a GPU with clusters, the parts run side by side in a block each.
///
/// `parts` is a constant from 1 to 8. The results are combined from the first to the last on every device.
pub fn split_reduce<T: Partial>(parts: i32, compute: impl Fn(i32) -> T, combine: impl Fn(T, T) -> T) -> T {
    require((1..=8).contains(&parts), "the number of parts of `split_reduce` must be a constant from 1 to 8");
    let is_split = raw::tile_splits(parts);
    let first = if is_split { raw::tile_split_part() } else { 0 };
    let (mut part, mut earlier) = (first, None);
    let mut total = loop {
        let own = compute(part);
        let total = if let Some(earlier) = earlier { combine(earlier, own) } else { own };
        if is_split || parts == 1 || part + 1 >= parts {
            break total;
        }
        (part, earlier) = (part + 1, Some(total));
    };
    if is_split {
        let published = T::each(total, publish);
        raw::tile_split_meet();
        if first != 0 {
            raw::tile_split_meet(); // Its shared memory must last until the first block has read it.
            raw::tile_split_leave();
        }
        for part in 1..parts {
            total = combine(total, T::each(published, |tile| raw::tile_fetch(tile, part)));
        }
        raw::tile_split_meet();
    }
    total
}

/// Reduces over parts as [`split_reduce`] does, and then gives every part the total, as a softmax of a long row needs.
///
/// The total is `(0..parts).map(load).map(summarize).reduce(combine)`, and `finish` gets it with each part's `load`. A
/// block that has only one part loads it once, and keeps it in registers.
pub fn split_all_reduce<P: Copy, T: Partial>(
    parts: i32,
    load: impl Fn(i32) -> P,
    summarize: impl Fn(P) -> T,
    combine: impl Fn(T, T) -> T,
    finish: impl Fn(P, T),
) {
    require((1..=8).contains(&parts), "the number of parts of `split_all_reduce` must be a constant from 1 to 8");
    if !raw::tile_splits(parts) {
        let total = (1..parts).fold(summarize(load(0)), |total, part| combine(total, summarize(load(part))));
        return (0..parts).for_each(|part| finish(load(part), total));
    }
    let part = raw::tile_split_part();
    let own = load(part);
    let published = T::each(summarize(own), publish);
    raw::tile_split_meet();
    let fetch = |part| T::each(published, |tile| raw::tile_fetch(tile, part));
    let total = (1..parts).fold(fetch(0), |total, part| combine(total, fetch(part)));
    raw::tile_split_meet();
    finish(own, total);
    if part != 0 {
        raw::tile_split_leave();
    }
}
