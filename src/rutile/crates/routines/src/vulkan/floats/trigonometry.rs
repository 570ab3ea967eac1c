//! Trigonometric functions, for angles of any size, and their inverses.

use super::arithmetic::quotient;
use super::numbers::*;
use super::{F, U, fma, square_root};
use core::f64::consts::{FRAC_2_PI, FRAC_PI_2, SQRT_2};

/// What is left of a right angle after `Pair::HALF_PI`.
const HALF_PI_REST: F = match IS_DOUBLE {
    true => -1.4973849048591698e-33_f64 as F,
    false => (FRAC_PI_2 - Pair::HALF_PI.0 as f64 - Pair::HALF_PI.1 as f64 + 6.123233995736766e-17) as F,
};

/// Fits of `(sin(r) - r) / r^3` in `r^2`, up to half a right angle.
#[rustfmt::skip]
const SINE: [F; terms(3, 6)] = chosen(
    &[-0.16666654, 0.008332133, -0.00019511457],
    &[
        -0.16666666666666666, 0.008333333333330936, -0.0001984126983673957, 2.7557316092699358e-06,
        -2.5051129792547896e-08, 1.5917981501330638e-10,
    ],
);

/// The same of `cos(r)`.
#[rustfmt::skip]
const COSINE: [F; terms(5, 8)] = chosen(
    &[1.0, -0.5, 0.04166662, -0.0013886628, 0.0000243786],
    &[
        1.0, -0.5, 0.041666666666666664, -0.0013888888888887389,
        2.48015872987538e-05, -2.7557317265565887e-07, 2.0876144984413206e-09, -1.1382539967131492e-11,
    ],
);

/// Fits of `(atan(t) - t) / t^3` in `t^2`, up to the tangent of an eighth of a half turn.
#[rustfmt::skip]
const ARC: [F; terms(5, 11)] = chosen(
    &[-0.33333316, 0.19998468, -0.14243484, 0.10593423, -0.060771823],
    &[
        -0.3333333333333333, 0.19999999999995505, -0.1428571428466294, 0.11111111014966638,
        -0.0909090456635431, 0.07692182917459461, -0.06664507597541397, 0.058581154761476226,
        -0.050852748009423465, 0.03922660549288564, -0.019170700373929955,
    ],
);

/// Fits of `(asin(t) - t) / t^3` in `t^2`, up to a half.
#[rustfmt::skip]
const ARCSINE: [F; terms(5, 13)] = chosen(
    &[0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236],
    &[
        0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531257,
        0.022372172942149614, 0.017352392720874542, 0.01397121297350463, 0.01147917741551141,
        0.010322814348811953, 0.005457506721887408, 0.017400879439959844, -0.014851887075208636,
        0.028757851375067995,
    ],
);

/// The bits of `2 / pi`, after 64 zeros.
#[rustfmt::skip]
static TWO_OVER_PI: [u64; 21] = [
    0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561, 0xb7246e3a424dd2e0,
    0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4,
    0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab, 0xf0cfbc209af4361d,
];

/// Reduces a large angle by Payne and Hanek's method, which skips the bits of `2 / pi` that only add whole turns.
#[inline(never)]
fn reduced_exactly(x: F) -> (F, i32) {
    let (significand, exponent) = parts(x);
    let start = (exponent + 62) as usize;
    let product = |n: usize| {
        // SAFETY: the table reaches 256 bits beyond the greatest exponent.
        let [high, low] = [0, 1].map(|next| unsafe { *TWO_OVER_PI.get_unchecked(start / 64 + n + next) });
        u128::from(high << (start % 64) | low >> 1 >> (63 - start % 64)) * significand as u128
    };
    let turns = (product(0) << 64).wrapping_add(product(1)).wrapping_add(product(2) >> 64);
    let (quadrant, fraction) = ((turns.wrapping_add(1 << 125) >> 126) as i32, (turns << 2) as i128);
    let shift = fraction.unsigned_abs().leading_zeros();
    let top = fraction.unsigned_abs().wrapping_shl(shift) >> 64;
    let angle = rounded_wide(top * 0xc90fdaa22168c235, -127 - shift as i32, (fraction < 0) != (x < 0.0), NEAREST);
    (if x.is_finite() { angle } else { F::NAN }, if x < 0.0 { -quadrant } else { quadrant })
}

/// The same for an `f32`, in a tenth of the instructions, which a driver repeats at each call.
#[inline(never)]
fn single_reduced_exactly(x: F) -> (F, i32) {
    let significand = u64::from(high_word(x) & 0x007f_ffff | 1 << 23);
    let start = (high_word(x) >> 23 & 255).wrapping_sub(88);
    // SAFETY: the angle is above 2^16, so the words are within the table. The higher of each two comes second.
    let word = |n: u32| unsafe { *TWO_OVER_PI.as_ptr().cast::<u32>().add(((start / 32 + n) ^ 1) as usize) };
    let product = |n: u32| ((u64::from(word(n)) << 32 | u64::from(word(n + 1))) << (start % 32) >> 32) * significand;
    let turns = (product(0) << 32).wrapping_add(product(1)).wrapping_add(product(2) >> 32);
    let turns = if x < 0.0 { turns.wrapping_neg() } else { turns };
    let fraction = (turns << 2) as i64 >> 2;
    let high = fraction as F;
    // SAFETY: the number has 62 bits at most.
    let low = (fraction - unsafe { high.to_int_unchecked::<i64>() }) as F;
    let angle = Pair(high, low).times(Pair::HALF_PI).value();
    // The product with zero is NaN for an infinite angle.
    (fma(angle, power(-62), x * 0.0), (turns.wrapping_add(1 << 61) >> 62) as i32)
}

/// Gives the sine and the cosine of what is left of an angle after some right angles, and the number of those.
#[inline(always)]
fn in_quadrant(x: F) -> (F, F, i32) {
    let (multiple, n) = nearest_product(x, FRAC_2_PI as F);
    let r = [Pair::HALF_PI.0, Pair::HALF_PI.1, HALF_PI_REST].iter().fold(x, |r, part| fma(multiple, -*part, r));
    let exactly = if IS_DOUBLE { reduced_exactly } else { single_reduced_exactly };
    let (r, n) = if x.abs() > power(terms(16, 30) as i32) { exactly(x) } else { (r, n) };
    let square = r * r;
    (fma(r * square, polynomial(square, SINE), r), polynomial(square, COSINE), n)
}

/// Gives the angle of a point in the first quadrant. Its coordinates' sum and difference must stay within the range.
fn angle(y: F, x: F) -> Pair {
    let is_steep = y > x;
    let (short, long) = if is_steep { (x, y) } else { (y, x) };
    let is_wide = short > long * (SQRT_2 - 1.0) as F;
    // As choices between constants, these give an optimiser no reason to copy the rest for each case.
    let (eighths, finite) = (F::from(is_wide), long.min(F::MAX));
    let t = fma(-eighths, finite, short) / fma(eighths, short, long);
    let small = fma(t * t * t, polynomial(t * t, ARC), t);
    let right_angles = fma(eighths, 0.5, F::from(is_steep & !is_wide));
    Pair(right_angles * Pair::HALF_PI.0, right_angles * Pair::HALF_PI.1 + if is_steep { -small } else { small })
}

/// Gives `asin(|x|)` up to a half, and `acos(|x|) / 2` beyond, and tells whether it is the latter.
fn small_arc(x: F) -> (F, bool) {
    let is_outer = x.abs() > 0.5;
    let square = if is_outer { fma(x.abs(), -0.5, 0.5) } else { x * x };
    let root = square_root(fma(x.abs(), -0.5, 0.5));
    let t = if is_outer { root } else { x.abs() };
    (fma(t * square, polynomial(square, ARCSINE), t), is_outer)
}

functions! {
    fn sincos(x: F) -> (F, F) {
        let (sine, cosine, n) = in_quadrant(x);
        let (sine, cosine) = if n & 1 == 0 { (sine, cosine) } else { (cosine, sine) };
        let signed = |y: F, n: i32| F::from_bits(y.to_bits() ^ ((n & 2) as U) << (U::BITS - 2));
        (if x == 0.0 { x } else { signed(sine, n) }, signed(cosine, n.wrapping_add(1)))
    }

    fn sin(x: F) -> F {
        sincos(x).0
    }

    fn cos(x: F) -> F {
        sincos(x).1
    }

    fn tan(x: F) -> F {
        let (sine, cosine, n) = in_quadrant(x);
        let (above, below) = if n & 1 == 0 { (sine, cosine) } else { (-cosine, sine) };
        if x == 0.0 { x } else { quotient(above, below) }
    }

    fn atan(x: F) -> F {
        angle(x.abs(), 1.0).value().copysign(x)
    }

    fn atan2(y: F, x: F) -> F {
        let (rise, run) = (y.abs(), x.abs());
        let (rise, run) = if rise == run { (F::from(!is_zero(y)), 1.0) } else { (rise, run) };
        let scale = if rise + run > power(DIGITS) { 0.25 } else { power(2 * DIGITS) };
        let Pair(high, low) = angle(rise * scale, run * scale);
        let behind = (2.0 * Pair::HALF_PI.0 - high) + (2.0 * Pair::HALF_PI.1 - low);
        (if x.is_sign_negative() { behind } else { high + low }).copysign(y)
    }

    fn asin(x: F) -> F {
        let (arc, is_outer) = small_arc(x);
        (if is_outer { fma(arc, -2.0, Pair::HALF_PI.0) + Pair::HALF_PI.1 } else { arc }).copysign(x)
    }

    fn acos(x: F) -> F {
        let (arc, is_outer) = small_arc(x);
        let (right_angles, factor) = if is_outer { (if x < 0.0 { 2.0 } else { 0.0 }, 2.0) } else { (1.0, -1.0) };
        fma(right_angles, Pair::HALF_PI.0, fma(factor, arc.copysign(x), right_angles * Pair::HALF_PI.1))
    }
}
