//! The operations that have one right result.

use super::super::{rough_inverse_root, rough_quotient};
use super::numbers::*;
use super::{F, I, U, fma, square_root};
use crate::packed::{FTZ, SAT};

/// Gives `1 / x` to some 20 bits. Both must be normal numbers.
///
/// An `f64` gets there by its bits, which is faster than by conversions, and keeps its range. The last bit is set so
/// that Newton's method does not stop at a tie, as it would for a significand of all ones.
fn rough_reciprocal(x: F) -> F {
    if !IS_DOUBLE {
        return rough_quotient(1.0, x as f32) as F;
    }
    let high = high_word(x);
    let inverse = rough_quotient(1.0, f32::from_bits(high << 3 & 0x007f_ffff | 1f32.to_bits())).to_bits() >> 3;
    from_words((inverse + ((2 * 1023 - 127) << 20)).wrapping_sub(high & 0xfff0_0000), 1)
}

/// Gives `1 / x` to about half a unit in the last place. Both must be normal numbers.
pub fn reciprocal(x: F) -> F {
    let rough = rough_reciprocal(x);
    let error = fma(-x, rough, 1.0);
    if !IS_DOUBLE {
        return fma(error, rough, rough);
    }
    let guess = fma(fma(error, error, error), rough, rough);
    fma(fma(-x, guess, 1.0), guess, guess)
}

/// Divides by Markstein's method. Neither the quotient nor the remainder may overflow or underflow.
pub fn quotient(a: F, b: F) -> F {
    let inverse = reciprocal(b);
    let guess = a * inverse;
    fma(fma(-b, guess, a), inverse, guess)
}

/// Gives the square root of a number that is far from the ends of `f32`.
fn root(x: F) -> F {
    let refined = |y: F| fma(fma(-x * y, y, 1.0), 0.5 * y, y);
    let inverse = rough_inverse_root(x as f32) as F;
    let inverse = if IS_DOUBLE { refined(refined(inverse)) } else { inverse };
    let guess = x * inverse;
    fma(fma(-guess, guess, x), 0.5 * inverse, guess)
}

fn is_ordinary(x: F) -> bool {
    x.is_finite() & !is_zero(x)
}

/// Whether the exponent of an `f64` is within 500 of zero, which takes one comparison of 32 bits.
fn is_moderate(x: F) -> bool {
    (high_word(x) << 1).wrapping_sub((1023 - 500) << 21) < 1000 << 21
}

/// Divides any two numbers, a bit at a time.
#[inline(never)]
fn long_division(a: F, b: F, rounding: u32) -> F {
    let sign = F::from_bits(a.to_bits() ^ b.to_bits());
    if !is_ordinary(a) | !is_ordinary(b) {
        let is_undefined = a.is_nan() | b.is_nan() | (is_zero(a) & is_zero(b)) | (a.is_infinite() & b.is_infinite());
        let magnitude = if a.is_infinite() | is_zero(b) { F::INFINITY } else { 0.0 };
        return if is_undefined { F::NAN } else { magnitude.copysign(sign) };
    }
    let ((mut rest, above), (divisor, below), mut bits) = (parts(a), parts(b), 0);
    // The quotient has a bit more if the dividend's significand is the greater.
    let end = 1 << (DIGITS + 1 + i32::from(rest >= divisor));
    while bits < end {
        let fits = rest >= divisor;
        (bits, rest) = (bits << 1 | U::from(fits), (if fits { rest - divisor } else { rest }) << 1);
    }
    rounded(bits << 1 | U::from(rest != 0), above - below - DIGITS - 3, sign.is_sign_negative(), rounding)
}

#[inline(never)]
fn any_root(x: F, rounding: u32) -> F {
    if !is_ordinary(x) | x.is_sign_negative() {
        return if is_zero(x) | (x > 0.0) { x } else { F::NAN };
    }
    let (significand, exponent) = parts(x);
    let square = significand as F * power(exponent & 1);
    let nearest = root(square);
    let excess = if rounding == NEAREST { 0.0 } else { fma(nearest, nearest, -square) };
    let step = if rounding == UP { I::from(excess < 0.0) } else { -I::from(excess > 0.0) };
    F::from_bits(nearest.to_bits().wrapping_add_signed(step)) * power(exponent >> 1)
}

/// Computes `a * b + c` in integers.
#[inline(never)]
fn long_fma(a: F, b: F, c: F, rounding: u32) -> F {
    let is_negative = a.is_sign_negative() != b.is_sign_negative();
    let cancelled = if rounding == DOWN { -0.0 } else { 0.0 };
    if !a.is_finite() | !b.is_finite() {
        let is_undefined = a.is_nan() | b.is_nan() | is_zero(a) | is_zero(b);
        return c + if is_undefined {
            F::NAN
        } else if is_negative {
            F::NEG_INFINITY
        } else {
            F::INFINITY
        };
    }
    if !c.is_finite() | is_zero(a) | is_zero(b) {
        return if is_zero(c) & (c.is_sign_negative() != is_negative) { cancelled } else { c };
    }
    // Both terms start near the top of 128 bits. The smaller is shifted down, with a sticky last bit.
    let ((x, first), (y, second), (z, third)) = (parts(a), parts(b), parts(c));
    let product = ((x as u128 * y as u128) << (126 - 2 * DIGITS), first + second - (126 - 2 * DIGITS));
    let addend = if is_zero(c) { (0, product.1) } else { ((z as u128) << (126 - DIGITS), third - (126 - DIGITS)) };
    let exponent = product.1.max(addend.1);
    let aligned = |(bits, own): (u128, i32), is_negative: bool| {
        let shift = (exponent - own).min(127);
        let kept = (bits >> shift | u128::from(bits >> shift << shift != bits)) as i128;
        if is_negative { -kept } else { kept }
    };
    let sum = aligned(product, is_negative) + aligned(addend, c.is_sign_negative());
    if sum == 0 { cancelled } else { rounded_wide(sum.unsigned_abs(), exponent, sum < 0, rounding) }
}

/// Gives `|a| mod |b|` for ordinary numbers, and whether the quotient is odd.
fn modulo(a: F, b: F) -> (F, bool) {
    let ((mut rest, above), (divisor, below), mut is_odd) = (parts(a), parts(b), false);
    if above < below {
        return (a.abs(), false);
    }
    for left in (0..above - below + 1).rev() {
        is_odd = rest >= divisor;
        rest = (if is_odd { rest - divisor } else { rest }) << (left > 0) as u32;
    }
    (if rest == 0 { 0.0 } else { rounded(rest, below, false, NEAREST) }, is_odd)
}

#[inline(never)]
fn long_fmod(a: F, b: F) -> F {
    if is_ordinary(a) & is_ordinary(b) { modulo(a, b).0.copysign(a) } else { special_remainder(a, b) }
}

fn special_remainder(a: F, b: F) -> F {
    if a.is_finite() & !is_zero(b) & !b.is_nan() { a } else { F::NAN }
}

functions! {
    // `targets/spirv/divisions.py` puts the next eight together.

    fn short_quotient(a: F, b: F) -> F {
        quotient(a, b)
    }

    /// Tells whether the short way was right.
    ///
    /// For an `f32`, one test finds a remainder that underflows, a reciprocal that does, and the NaN that follows from an
    /// overflow or a special operand. Its bound needs only the divisor, so quotients that share one share that too.
    fn is_quotient(result: F, a: F, b: F) -> bool {
        if IS_DOUBLE {
            return is_moderate(a) & is_moderate(b);
        }
        result.abs() >= fma(b.abs(), power(-123), reciprocal(b).abs() * power(-99))
    }

    #[inline(never)]
    fn long_quotient(a: F, b: F) -> F {
        let result = quotient(a, b);
        if is_quotient(result, a, b) { result } else { long_division(a, b, NEAREST) }
    }

    /// Divides any two of `f32`, where subnormal numbers count as zero.
    ///
    /// One scale takes both operands away from the ends of the range, and another does so for the quotient.
    #[inline(never)]
    fn normal_quotient(a: F, b: F) -> F {
        let scale = if a.abs() + b.abs() > power(60) { 0.25 } else { power(60) };
        let (before, after) = if a.abs() > b.abs() { (0.25, 4.0) } else { (4.0, 0.25) };
        let (x, y) = (a * scale * before, b * scale);
        let usual = quotient(x, y);
        after * if usual.abs() > 0.0 { usual } else { x * rough_reciprocal(y) }
    }

    fn short_root(x: F) -> F {
        root(x)
    }

    fn is_root(_result: F, x: F) -> bool {
        high_word(x).wrapping_sub(high_word(power(-100))) < high_word(power(126)) - high_word(power(-100))
    }

    #[inline(never)]
    fn long_root(x: F) -> F {
        any_root(x, NEAREST)
    }

    /// Gives the square root of any `f32`, where subnormal numbers count as zero.
    #[inline(never)]
    fn normal_root(x: F) -> F {
        let (before, after) = if x < 1.0 { (power(64), power(-32)) } else { (0.25, 2.0) };
        let (usual, special) = (root(x * before) * after, if x < 0.0 { F::NAN } else { x });
        if (x > 0.0) & (x < F::INFINITY) { usual } else { special }
    }

    /// For a device that cannot fuse.
    fn fused(a: F, b: F, c: F) -> F {
        long_fma(a, b, c, NEAREST)
    }

    /// PTX's arithmetic with a chosen rounding, for each number of operands. `floats.rs` has the CPU's models.
    fn directed_3(a: F, b: F, c: F, operation: u32, rounding: u32, modifiers: u32) -> F {
        let flushed = |x: F| if modifiers & FTZ != 0 && x.abs() < F::MIN_POSITIVE { (0.0 as F).copysign(x) } else { x };
        let (a, b, c) = (flushed(a), flushed(b), flushed(c));
        let result = flushed(match (operation, rounding) {
            (0, NEAREST) => a + b,
            (1, NEAREST) => a * b,
            (2, NEAREST) => a / b,
            (3, NEAREST) => fma(a, b, c),
            (0, _) => long_fma(a, 1.0, b, rounding),
            (1, _) => long_fma(a, b, if rounding == DOWN { 0.0 } else { -0.0 }, rounding),
            (2, _) => long_division(a, b, rounding),
            (3, _) => long_fma(a, b, c, rounding),
            (4, _) => long_division(1.0, a, rounding),
            _ => any_root(a, rounding),
        });
        if modifiers & SAT == 0 { result } else if result > 0.0 { result.min(1.0) } else { 0.0 }
    }

    fn directed_2(a: F, b: F, operation: u32, rounding: u32, modifiers: u32) -> F {
        directed_3(a, b, 0.0, operation, rounding, modifiers)
    }

    fn directed_1(a: F, operation: u32, rounding: u32, modifiers: u32) -> F {
        directed_3(a, 0.0, 0.0, operation, rounding, modifiers)
    }

    /// Where the quotient has bits to spare, the remainder from the whole number nearest to it is exact.
    fn fmod(a: F, b: F) -> F {
        let (x, y) = (a.abs(), b.abs());
        let inverse = reciprocal(y);
        if !((y > power(-100)) & (y < power(100)) & (x * inverse < power(DIGITS - 4))) {
            return long_fmod(a, b);
        }
        let rest = fma(-nearest_product(x, inverse).0, y, x);
        (if x < y { x } else if rest < 0.0 { rest + y } else { rest }).copysign(a)
    }

    #[inline(never)]
    fn remainder(a: F, b: F) -> F {
        if !is_ordinary(a) | !is_ordinary(b) {
            return special_remainder(a, b);
        }
        let (rest, is_odd) = modulo(a, b);
        let other = b.abs() - rest;
        let nearest = if (rest > other) | ((rest == other) & is_odd) { -other } else { rest };
        if a.is_sign_negative() { -nearest } else { nearest }
    }

    fn fdim(a: F, b: F) -> F {
        if a <= b { 0.0 } else { a - b }
    }

    fn nextafter(from: F, to: F) -> F {
        if from < to { from.next_up() } else if from > to { from.next_down() } else if from == to { to } else { F::NAN }
    }

    fn ldexp(x: F, exponent: i32) -> F {
        let (significand, own) = parts(x);
        if is_ordinary(x) { rounded(significand, own + exponent.clamp(-4 * BIAS, 4 * BIAS), x.is_sign_negative(), NEAREST) } else { x }
    }

    /// Multiplies in the order of the compiler's own library, as the CPU device does.
    fn powi(base: F, exponent: i32) -> F {
        let (mut product, mut square, mut rest) = (1.0, base, exponent.unsigned_abs());
        while rest != 0 {
            (product, square, rest) = (if rest & 1 == 1 { product * square } else { product }, square * square, rest >> 1);
        }
        if exponent < 0 { 1.0 / product } else { product }
    }

    fn hypot(a: F, b: F) -> F {
        let (long, short) = if a.abs() > b.abs() { (a.abs(), b.abs()) } else { (b.abs(), a.abs()) };
        let exponent = ((long.to_bits() >> (DIGITS - 1)) as i32 - BIAS).clamp(1 - BIAS, BIAS - 1);
        let (x, y) = (long * power(-exponent), short * power(-exponent));
        let length = square_root(fma(x, x, y * y)) * power(exponent);
        if a.is_infinite() | b.is_infinite() { F::INFINITY } else { length }
    }

    fn from_u128(number: u128) -> F {
        rounded_wide(number, 0, false, NEAREST)
    }

    fn from_i128(number: i128) -> F {
        rounded_wide(number.unsigned_abs(), 0, number < 0, NEAREST)
    }

    /// Truncates a number that fits `i128` or `u128`.
    fn to_i128(x: F) -> u128 {
        let (significand, exponent) = parts(x);
        let magnitude = match exponent {
            ..0 => significand as u128 >> (-exponent).min(127),
            _ => (significand as u128) << exponent.min(127),
        };
        if x < 0.0 { magnitude.wrapping_neg() } else { magnitude }
    }
}
