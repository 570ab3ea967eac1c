//! Exponentials, logarithms, powers and hyperbolic functions.

use super::super::{clamp, rough_exp2, rough_log2, rough_quotient};
use super::arithmetic::{quotient, reciprocal};
use super::numbers::*;
use super::{F, U, fma, rint, square_root};

/// A number whose exponential overflows, and whose negative's underflows.
const BEYOND: F = (BIAS + DIGITS + 8) as F * Pair::LN_2.0;
/// A number whose exponential is too large for an added 1 to change it.
const LARGE: F = (DIGITS + 2) as F * Pair::LN_2.0;

/// Taylor's series and a Chebyshev fit of `(e^r - 1 - r) / r^2`.
#[rustfmt::skip]
const EXPONENTIAL: [F; terms(6, 10)] = chosen(
    &[1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0],
    &[
        0.5000000000000001, 0.16666666666666669, 0.04166666666662404, 0.008333333333330055,
        0.0013888888917258759, 0.00019841269863088255, 2.480152122598656e-05, 2.7557268406190893e-06,
        2.762012171733418e-07, 2.5100411081978176e-08,
    ],
);

/// Gives `e^r - 1` for `|r| <= ln(2) / 2`.
fn small_expm1(r: F) -> F {
    fma(r * r, polynomial(r, const { inverse_factorials::<{ terms(6, 12) }>(2, 1, 1.0) }), r)
}

fn small_exp(r: F) -> F {
    fma(fma(polynomial(r, EXPONENTIAL), r, 1.0), r, 1.0)
}

/// Splits a number into `r + n * ln(2)`.
fn reduced(x: F) -> (F, i32) {
    let (multiple, n) = nearest_product(x, Pair::LOG2_E.0);
    (fma(multiple, -Pair::LN_2.1, fma(multiple, -Pair::LN_2.0, x)), n)
}

/// Gives `factor * e^x`, with no overflow on the way.
pub fn exp_of_pair(x: Pair, factor: F) -> F {
    let (r, n) = reduced(limited(x.0, BEYOND));
    scaled(small_exp(if x.0.abs() < BEYOND { r + x.1 } else { r }) * factor, n)
}

/// Splits a positive number into `2^n * (1 + f)`, where `1 + f` is within a factor of the square root of 2 from 1.
fn near_one(x: F) -> (F, F) {
    const LEAST: U = (core::f64::consts::FRAC_1_SQRT_2 as F).to_bits();
    let is_subnormal = x < F::MIN_POSITIVE;
    let normal = if is_subnormal { x * power(DIGITS) } else { x };
    let field = normal.to_bits().wrapping_sub(LEAST) & U::MAX << (DIGITS - 1);
    let n = high_word(F::from_bits(field)) as i32 as F;
    let f = F::from_bits(normal.to_bits().wrapping_sub(field)) - 1.0;
    (f, fma(n, power(U::BITS as i32 - 31 - DIGITS), if is_subnormal { -DIGITS as F } else { 0.0 }))
}

/// Splits a positive number into `2^n * (1 + s) / (1 - s)`, where `|s| < 0.172`. Its logarithm is a series in `s`.
fn split(x: F) -> (Pair, F) {
    let (f, n) = near_one(x);
    let inverse = reciprocal(f + 2.0);
    let s = f * inverse;
    (Pair(s, fma(-s, f, fma(-2.0, s, f)) * inverse), n)
}

/// A Chebyshev fit of `(ln((1 + s) / (1 - s)) - 2s) / s^3` in `s^2`.
#[rustfmt::skip]
const LOGARITHM: [f64; 7] = [
    0.666666666666667, 0.3999999999989924, 0.28571428626095885, 0.22222211115145046,
    0.18182890556639314, 0.1533167403182704, 0.14617037530436613,
];

/// Gives `ln(m)` and `n`, where the number is `m * 2^n`.
fn log_parts(x: F) -> (Pair, F) {
    if !IS_DOUBLE {
        // A Chebyshev fit of `(ln(1 + f) - f) / f^2`.
        let fit = [
            -0.49999997,
            0.3333333,
            -0.2500078,
            0.20001234,
            -0.16626646,
            0.14204855,
            -0.13127555,
            0.12722673,
            -0.07673641,
        ];
        let (f, n) = near_one(x);
        return (Pair(f, f * f * polynomial(f, fit)), n);
    }
    let (Pair(s, rest), n) = split(x);
    let series = polynomial(s * s, const { chosen::<7>(&LOGARITHM, &LOGARITHM) });
    (Pair(2.0 * s, fma(s * s * s, series, 2.0 * rest)), n)
}

/// Gives the logarithm of a positive, finite number, with some 11 more bits than a float has.
pub fn precise_log(x: F) -> Pair {
    let (s, n) = split(x);
    let square = s.times(s);
    let series = square.0 * polynomial(square.0, const { inverse_odds::<{ terms(5, 11) }>(5, 2.0, 1.0) });
    let odd_terms = square.times(s).times(Pair::of(2.0 / 3.0, 3.700743415417188e-17).plus(Pair(series, 0.0)));
    Pair::LN_2.by(n).plus(Pair(2.0 * s.0, 2.0 * s.1).plus(odd_terms))
}

/// Gives `usual`, unless the logarithm of `x` is infinite or undefined.
fn logarithm(x: F, usual: F) -> F {
    let is_special = high_word(x) >= high_word(F::INFINITY);
    let unless_zero = if is_special { fma(x, F::INFINITY, F::INFINITY) } else { usual };
    if x == 0.0 { F::NEG_INFINITY } else { unless_zero }
}

/// Gives `2^n` and `-n`, for the exponent `n` of a normal `f32` that is nearest to `x * factor`.
fn nearest_power(x: F, factor: F) -> (F, F) {
    const SHIFT: F = 1.5 * power(DIGITS - 1) + 127.0;
    let share = clamp(fma(x, factor / 253.0, 126.0 / 253.0) as f32, 0.0, 1.0) as F;
    let shifted = fma(share, 253.0, SHIFT - 126.0);
    (F::from_bits(shifted.to_bits() << (DIGITS - 1)), SHIFT - shifted)
}

fn half_exp(x: F) -> F {
    let (r, n) = reduced(limited(x, BEYOND));
    scaled(small_exp(r), n - 1)
}

functions! {
    /// For `f32` it takes the device's `2^x` near 0. Far outside the range of `n`, that overflows or underflows by itself.
    fn exp(x: F) -> F {
        if !IS_DOUBLE {
            let (whole, less) = nearest_power(x, Pair::LOG2_E.0);
            return rough_exp2(fma(x, Pair::LOG2_E.1, fma(x, Pair::LOG2_E.0, less)) as f32) as F * whole;
        }
        let (r, n) = reduced(limited(x, BEYOND));
        scaled(small_exp(r), n)
    }

    fn exp2(x: F) -> F {
        if !IS_DOUBLE {
            let (whole, less) = nearest_power(x, 1.0);
            return rough_exp2((x + less) as f32) as F * whole;
        }
        let x = limited(x, (BIAS + DIGITS + 8) as F);
        let (whole, n) = nearest_product(x, 1.0);
        scaled(small_exp((x - whole) * Pair::LN_2.0), n)
    }

    fn exp10(x: F) -> F {
        exp_of_pair(Pair::LN_10.by(x), 1.0)
    }

    fn expm1(x: F) -> F {
        let (r, n) = reduced(if x < -LARGE { -LARGE } else { limited(x, BEYOND) });
        let (small, whole) = (small_expm1(r), power(n.min(BIAS)));
        if x > LARGE { scaled(1.0 + small, n) } else if x == 0.0 { x } else { fma(whole, small, whole - 1.0) }
    }

    fn log(x: F) -> F {
        let (Pair(high, low), n) = log_parts(x);
        logarithm(x, fma(n, Pair::LN_2.0, high + fma(n, Pair::LN_2.1, low)))
    }

    fn log2(x: F) -> F {
        let (small, n) = log_parts(x);
        logarithm(x, n + small.times(Pair::LOG2_E).value())
    }

    fn log10(x: F) -> F {
        let (small, n) = log_parts(x);
        logarithm(x, Pair::LN_2.by(n).plus(small).times(Pair::LOG10_E).value())
    }

    fn log1p(x: F) -> F {
        let sum = 1.0 + x;
        let correction = if (sum > 0.0) & (sum < power(DIGITS)) { (x - (sum - 1.0)) * reciprocal(sum) } else { 0.0 };
        if sum == 1.0 { x } else { log(sum) + correction }
    }

    fn pow(x: F, y: F) -> F {
        let is_whole = rint(y) == y;
        let is_odd = is_whole & (rint(0.5 * y) != 0.5 * y);
        let magnitude = if (y == 0.0) | (x == 1.0) | ((x == -1.0) & is_whole) {
            1.0
        } else if x.is_nan() | y.is_nan() | ((x < 0.0) & x.is_finite() & !is_whole) {
            F::NAN
        } else if is_zero(x) | x.is_infinite() | y.is_infinite() {
            if (x.abs() > 1.0) == (y > 0.0) { F::INFINITY } else { 0.0 }
        } else {
            exp_of_pair(precise_log(x.abs()).by(y), 1.0)
        };
        if is_odd { magnitude.copysign(x) } else { magnitude }
    }

    fn cbrt(x: F) -> F {
        let (significand, exponent) = parts(x);
        let exponent = exponent + DIGITS - 1;
        let small = significand as F * power(exponent.rem_euclid(3) + 1 - DIGITS);
        let rough = rough_exp2(rough_log2(small as f32) * (1.0 / 3.0));
        let (rough, slope) = (rough as F, rough_quotient(1.0 / 3.0, rough * rough) as F);
        let guess = if IS_DOUBLE { fma(fma(-rough * rough, rough, small), slope, rough) } else { rough };
        let cube = Pair(guess, 0.0).by(guess).by(guess);
        let root = fma(small - cube.0 - cube.1, slope, guess);
        if x.is_finite() & !is_zero(x) { (root * power(exponent.div_euclid(3))).copysign(x) } else { x }
    }

    fn sinh(x: F) -> F {
        let less_one = expm1(limited(x.abs(), LARGE));
        let small = 0.5 * fma(less_one, reciprocal(less_one + 1.0), less_one);
        (if x.abs() < LARGE { small } else { half_exp(x.abs()) }).copysign(x)
    }

    fn cosh(x: F) -> F {
        let half = half_exp(x.abs());
        if x.abs() < LARGE { fma(0.25, reciprocal(half), half) } else { half }
    }

    fn tanh(x: F) -> F {
        let (r, n) = reduced(2.0 * limited(x.abs(), LARGE / 2.0));
        let less_one = fma(power(n), small_expm1(r), power(n) - 1.0);
        quotient(less_one, less_one + 2.0).copysign(x)
    }

    fn asinh(x: F) -> F {
        let (a, is_large) = (x.abs(), x.abs() > power(DIGITS));
        let excess = fma(a * a, reciprocal(1.0 + square_root(fma(a, a, 1.0))), a);
        (log1p(if is_large { a } else { excess }) + if is_large { Pair::LN_2.0 } else { 0.0 }).copysign(x)
    }

    fn acosh(x: F) -> F {
        let (t, is_large) = (x - 1.0, x > power(DIGITS));
        let excess = if x < 1.0 { F::NAN } else { t + square_root(fma(t, t, 2.0 * t)) };
        log1p(if is_large { x } else { excess }) + if is_large { Pair::LN_2.0 } else { 0.0 }
    }

    fn atanh(x: F) -> F {
        (0.5 * log1p(2.0 * x.abs() / (1.0 - x.abs()))).copysign(x)
    }
}
