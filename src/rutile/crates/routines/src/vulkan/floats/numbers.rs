//! The parts of a float, numbers of twice its precision, and polynomials.

use super::{F, I, U, fma};

pub const DIGITS: i32 = F::MANTISSA_DIGITS as i32;
pub const BIAS: i32 = F::MAX_EXP - 1;
pub const IS_DOUBLE: bool = DIGITS > 24;

/// Chooses a count by the precision.
pub const fn terms(single: usize, double: usize) -> usize {
    if IS_DOUBLE { double } else { single }
}

/// Takes the first coefficients of the list that suits the precision.
pub const fn chosen<const N: usize>(single: &[f64], double: &[f64]) -> [F; N] {
    let (mut all, mut k) = ([0.0; N], 0);
    while k < N {
        (all[k], k) = (if IS_DOUBLE { double[k] } else { single[k] } as F, k + 1);
    }
    all
}

/// 2 to the power of a normal number's exponent.
pub const fn power(exponent: i32) -> F {
    F::from_bits(((exponent + BIAS) as U) << (DIGITS - 1))
}

/// `x * 2^exponent`, for an exponent of up to twice a normal number's.
pub fn scaled(x: F, exponent: i32) -> F {
    x * power(exponent >> 1) * power(exponent - (exponent >> 1))
}

/// Gives the 32 bits that have a number's sign and exponent.
pub fn high_word(x: F) -> u32 {
    (x.to_bits() >> (U::BITS - 32)) as u32
}

/// Makes an `f64` of two words.
pub fn from_words(high: u32, low: u32) -> F {
    F::from_bits((u64::from(high) << 32 | u64::from(low)) as U)
}

/// Whether a number is zero. A device that flushes subnormal numbers would compare those as equal to it.
pub fn is_zero(x: F) -> bool {
    x.to_bits() << 1 == 0
}

/// Splits the magnitude of a finite number other than zero into `significand * 2^exponent`, with `DIGITS` bits.
pub fn parts(x: F) -> (U, i32) {
    let bits = x.to_bits() << 1 >> 1;
    let shift = (bits.leading_zeros() as i32 - (U::BITS as i32 - DIGITS)).max(0);
    let biased = ((bits >> (DIGITS - 1)) as i32).max(1) - shift;
    ((bits << shift) & ((1 << (DIGITS - 1)) - 1) | 1 << (DIGITS - 1), biased - BIAS - (DIGITS - 1))
}

/// The ways to round, numbered as in `intrinsics/number_instructions.py`.
pub const NEAREST: u32 = 0;
pub const DOWN: u32 = 2;
pub const UP: u32 = 3;

/// Whether a way of rounding takes a number with this sign away from zero.
pub fn goes_outward(rounding: u32, is_negative: bool) -> bool {
    rounding == if is_negative { DOWN } else { UP }
}

/// Rounds `significand * 2^exponent`, with a sign. The significand is not 0, and its last bit may be sticky.
pub fn rounded(significand: U, exponent: i32, is_negative: bool, rounding: u32) -> F {
    let (shift, is_outward) = (significand.leading_zeros() as i32, goes_outward(rounding, is_negative));
    let (top, biased) = (significand << shift, exponent - shift + U::BITS as i32 - 1 + BIAS);
    let dropped = U::BITS as i32 - DIGITS + (1 - biased).max(0);
    let bits = if biased > 2 * BIAS {
        F::MAX.to_bits() + U::from(rounding == NEAREST || is_outward)
    } else if dropped > U::BITS as i32 {
        U::from(is_outward)
    } else {
        let (kept, rest) = (top >> 1 >> (dropped - 1), top << (U::BITS as i32 - dropped));
        let grows = if rounding == NEAREST { rest | (kept & 1) > 1 << (U::BITS - 1) } else { is_outward && rest != 0 };
        (((biased - 1).max(0) as U) << (DIGITS - 1)) + kept + U::from(grows)
    };
    F::from_bits(bits | U::from(is_negative) << (U::BITS - 1))
}

/// The same for a significand of 128 bits, which may be 0.
pub fn rounded_wide(significand: u128, exponent: i32, is_negative: bool, rounding: u32) -> F {
    let shift = significand.leading_zeros();
    let top = significand.wrapping_shl(shift);
    let kept = (top >> (128 - U::BITS)) as U | U::from(top << U::BITS != 0);
    if significand == 0 { 0.0 } else { rounded(kept, exponent + 128 - (U::BITS + shift) as i32, is_negative, rounding) }
}

/// Rounds `a * b` to an integer, which it gives as both types. The product must be far below `2^DIGITS`.
pub fn nearest_product(a: F, b: F) -> (F, i32) {
    const SHIFT: F = 1.5 * power(DIGITS - 1);
    let shifted = fma(a, b, SHIFT);
    (shifted - SHIFT, (shifted.to_bits() as I).wrapping_sub(SHIFT.to_bits() as I) as i32)
}

/// Keeps a number within `-limit..=limit`. NaN stays.
pub fn limited(x: F, limit: F) -> F {
    if x.abs() > limit { limit.copysign(x) } else { x }
}

/// Evaluates a polynomial whose constant term comes first.
#[inline(always)]
pub fn polynomial<const N: usize>(x: F, coefficients: [F; N]) -> F {
    let (mut sum, mut n) = (coefficients[N - 1], N - 1);
    while n > 0 {
        n -= 1;
        sum = fma(sum, x, coefficients[n]);
    }
    sum
}

/// The coefficients `sign^k / (first + step * k)!` of a Taylor series.
pub const fn inverse_factorials<const N: usize>(first: usize, step: usize, sign: f64) -> [F; N] {
    let (mut all, mut k, mut n, mut value) = ([0.0; N], 0, 0, 1.0);
    while k < N {
        if n == first + step * k {
            (all[k], k, value) = (value as F, k + 1, value * sign);
        }
        n += 1;
        value /= n as f64;
    }
    all
}

/// The coefficients `scale * sign^k / (first + 2k)` of a Taylor series.
pub const fn inverse_odds<const N: usize>(first: usize, mut scale: f64, sign: f64) -> [F; N] {
    let (mut all, mut k) = ([0.0; N], 0);
    while k < N {
        (all[k], scale, k) = ((scale / (first + 2 * k) as f64) as F, scale * sign, k + 1);
    }
    all
}

/// A number as the sum of a float and a much smaller one.
#[derive(Clone, Copy)]
pub struct Pair(pub F, pub F);

impl Pair {
    pub const LN_2: Self = Self::of(core::f64::consts::LN_2, 2.3190468138462996e-17);
    pub const LN_10: Self = Self::of(core::f64::consts::LN_10, -2.1707562233822494e-16);
    pub const LOG2_E: Self = Self::of(core::f64::consts::LOG2_E, 2.0355273740931033e-17);
    pub const LOG10_E: Self = Self::of(core::f64::consts::LOG10_E, 1.098319650216765e-17);
    pub const HALF_PI: Self = Self::of(core::f64::consts::FRAC_PI_2, 6.123233995736766e-17);

    pub const fn of(high: f64, low: f64) -> Self {
        Self(high as F, (high - high as F as f64 + low) as F)
    }

    pub fn sum(a: F, b: F) -> Self {
        let sum = a + b;
        Self(sum, (a - (sum - (sum - a))) + (b - (sum - a)))
    }

    pub fn plus(self, other: Self) -> Self {
        let Self(high, low) = Self::sum(self.0, other.0);
        let low = low + (self.1 + other.1);
        Self(high + low, low - (high + low - high))
    }

    pub fn times(self, other: Self) -> Self {
        let high = self.0 * other.0;
        Self(high, fma(self.0, other.1, fma(self.1, other.0, fma(self.0, other.0, -high))))
    }

    pub fn by(self, factor: F) -> Self {
        let high = self.0 * factor;
        Self(high, fma(self.1, factor, fma(self.0, factor, -high)))
    }

    pub fn value(self) -> F {
        self.0 + self.1
    }
}
