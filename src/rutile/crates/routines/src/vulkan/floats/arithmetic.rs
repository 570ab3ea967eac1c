//! The operations that have one right result.

use super::super::{rough_inverse_root, rough_quotient};
use super::numbers::*;
use super::{F, U, fma, square_root};

/// Gives `1 / x` to about half a unit in the last place. Both must be normal numbers of `f32`.
pub fn reciprocal(x: F) -> F {
    let refined = |guess| fma(fma(-x, guess, 1.0), guess, guess);
    let guess = refined(rough_quotient(1.0, x as f32) as F);
    if IS_DOUBLE { refined(guess) } else { guess }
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

fn is_within(x: F, exponent: i32) -> bool {
    (x.abs() >= power(-exponent)) & (x.abs() <= power(exponent))
}

/// Divides any two numbers, a bit at a time.
#[inline(never)]
fn long_division(a: F, b: F) -> F {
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
    rounded(bits << 1 | U::from(rest != 0), above - below - DIGITS - 3).copysign(sign)
}

#[inline(never)]
fn extreme_root(x: F) -> F {
    if !is_ordinary(x) | x.is_sign_negative() {
        return if is_zero(x) | (x > 0.0) { x } else { F::NAN };
    }
    let (significand, exponent) = parts(x);
    root(significand as F * power(exponent & 1)) * power(exponent >> 1)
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
    (if rest == 0 { 0.0 } else { rounded(rest, below) }, is_odd)
}

fn special_remainder(a: F, b: F) -> F {
    if a.is_finite() & !is_zero(b) & !b.is_nan() { a } else { F::NAN }
}

functions! {
    fn divide(a: F, b: F) -> F {
        let (above, below) = if IS_DOUBLE { (800, 120) } else { (75, 50) };
        if is_within(a, above) & is_within(b, below) { quotient(a, b) } else { long_division(a, b) }
    }

    fn sqrt(x: F) -> F {
        if (x >= power(-100)) & (x <= power(120)) { root(x) } else { extreme_root(x) }
    }

    /// For a device that cannot fuse.
    #[inline(never)]
    fn fused(a: F, b: F, c: F) -> F {
        if !is_ordinary(a) | !is_ordinary(b) | is_zero(c) {
            return if is_ordinary(a) & is_ordinary(b) { a * b } else { a * b + c };
        }
        if !c.is_finite() {
            return c;
        }
        // Both terms start near the top of 128 bits. The smaller is shifted down, with a sticky last bit.
        let ((x, first), (y, second), (z, third)) = (parts(a), parts(b), parts(c));
        let is_negative = a.is_sign_negative() != b.is_sign_negative();
        let product = ((x as u128 * y as u128) << (126 - 2 * DIGITS), first + second - (126 - 2 * DIGITS));
        let addend = ((z as u128) << (126 - DIGITS), third - (126 - DIGITS));
        let exponent = product.1.max(addend.1);
        let [product, addend] = [(product, is_negative), (addend, c.is_sign_negative())].map(|((bits, own), is_negative)| {
            let shift = (exponent - own).min(127);
            let kept = (bits >> shift | u128::from(bits >> shift << shift != bits)) as i128;
            if is_negative { -kept } else { kept }
        });
        let magnitude = rounded_wide((product + addend).unsigned_abs(), exponent);
        if product + addend < 0 { -magnitude } else { magnitude }
    }

    #[inline(never)]
    fn fmod(a: F, b: F) -> F {
        if is_ordinary(a) & is_ordinary(b) { modulo(a, b).0.copysign(a) } else { special_remainder(a, b) }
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
        if is_ordinary(x) { rounded(significand, own + exponent.clamp(-4 * BIAS, 4 * BIAS)).copysign(x) } else { x }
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
        rounded_wide(number, 0)
    }

    fn from_i128(number: i128) -> F {
        if number < 0 { -from_u128(number.unsigned_abs()) } else { from_u128(number as u128) }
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
