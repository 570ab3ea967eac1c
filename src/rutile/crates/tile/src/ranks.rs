//! Maps elements to unsigned integers that have the same order, so that a sort or an argmax compares only those.
//!
//! NaN is greater than every number. All NaNs have one rank, so a NaN loses its sign and its payload.

use crate::dims::{Dims, MAX_RANK, each_axis};
use crate::element::{Class, ElementType, from_bits, is_float, is_scale, same_name, to_bits};
use crate::intrinsics::require;
use crate::nibbles::width;
use crate::tile::{Tile, map2, splat};

/// The greatest rank.
pub fn top<E: ElementType>() -> u64 {
    const { u64::MAX >> (64 - width::<E>()) }
}

fn sign<E: ElementType>() -> u64 {
    const { 1 << (width::<E>() - 1) }
}

fn has_sign_and_magnitude<E: ElementType>() -> bool {
    is_float::<E>() && !const { is_scale::<E>() }
}

fn is_nan<E: ElementType>(value: E) -> bool {
    match const { E::CLASS } {
        Class::F32 => value.cast::<f32>().is_nan(),
        Class::F64 => value.cast::<f64>().is_nan(),
        _ => false,
    }
}

/// Gives the bits to invert in order to go between an element and its rank.
fn inverted<E: ElementType>(is_negative: bool) -> u64 {
    if has_sign_and_magnitude::<E>() {
        if is_negative { top::<E>() } else { sign::<E>() }
    } else if const { matches!(E::CLASS, Class::I32 | Class::I64) } {
        sign::<E>()
    } else {
        0
    }
}

/// Gives an element's rank. That of -0 is just below that of 0.
pub fn exact_rank<E: ElementType>(value: E) -> u64 {
    require(!const { same_name(E::NAME, "f4e2m1fnx2") }, "packed numbers have no order; unpack them first");
    let bits = to_bits(value) & top::<E>();
    if is_nan(value) { top::<E>() } else { bits ^ inverted::<E>(bits & sign::<E>() != 0) }
}

/// Undoes `exact_rank`.
pub fn from_rank<E: ElementType>(rank: u64) -> E {
    from_bits(rank ^ inverted::<E>(rank & sign::<E>() == 0))
}

pub fn is_negative_zero<E: ElementType>(value: E) -> bool {
    has_sign_and_magnitude::<E>() && to_bits(value) & top::<E>() == sign::<E>()
}

/// Gives an element's rank, which -0 shares with 0.
pub fn rank<E: ElementType>(value: E) -> u64 {
    if is_negative_zero(value) { sign::<E>() } else { exact_rank(value) }
}

/// As `rank`, but NaN is less than every number.
pub fn rank_with_least_nan<E: ElementType>(value: E) -> u64 {
    if is_nan(value) { 0 } else { rank(value).wrapping_add(const { is_scale::<E>() as u64 }) }
}

/// Whether 32 bits have room for a rank, a position in a tile, and one more bit.
pub const fn fits_a_word<E: ElementType, S: Dims>() -> bool {
    let (mut bits, mut axis) = (width::<E>() as u32 + 1, 0);
    while axis < MAX_RANK {
        bits += S::EXTENTS[axis].trailing_zeros();
        axis += 1;
    }
    bits <= 32
}

/// Joins a rank and a number that breaks its ties into one key, of the type `u32` or `u64`.
pub fn key<E: ElementType, K: ElementType>(rank: u64, tie: u32) -> K {
    from_bits(rank << tie_bits::<E, K>() | u64::from(tie))
}

/// Undoes `key`.
pub fn split_key<E: ElementType, K: ElementType>(key: K) -> (u64, u32) {
    (to_bits(key) >> tie_bits::<E, K>(), (to_bits(key) & !(u64::MAX << tie_bits::<E, K>())) as u32)
}

fn tie_bits<E: ElementType, K: ElementType>() -> u32 {
    const { if size_of::<K>() == 8 { 32 } else { 32u32.saturating_sub(width::<E>() as u32) } }
}

/// Turns row-major positions in a tile of the shape `S` into indices along an axis.
pub fn indices<S: Dims, R: Dims>(positions: Tile<u32, R>, axis: i32) -> Tile<i32, R> {
    let bits = |wanted: fn(i32, i32) -> bool| {
        let [a, b, c, d, e, f] = each_axis(|k| if wanted(k as i32, axis) { S::EXTENTS[k].trailing_zeros() } else { 0 });
        a + b + c + d + e + f
    };
    let (below, own) = (bits(|k, axis| k > axis), bits(|k, axis| k == axis));
    map2(positions >> below, splat::<u32, R>(!u32::MAX.wrapping_shl(own)), |shifted, mask| (shifted & mask) as i32)
}
