//! 16-bit floats. Each operation rounds once, to nearest even.
#![allow(non_camel_case_types)]

#[cfg(rutile_device)]
use crate::intrinsics as conversions;
use core::cmp::Ordering;
use core::fmt;
use core::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Rem, RemAssign, Sub, SubAssign};

/// IEEE half precision: 5 bits of exponent and 10 of fraction.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct f16(u16);

/// The upper half of an `f32`: 8 bits of exponent and 7 of fraction.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct bf16(u16);

impl f16 {
    pub fn from_f32(value: f32) -> Self {
        Self(conversions::f32_to_f16(value))
    }

    pub fn to_f32(self) -> f32 {
        conversions::f16_to_f32(self.0)
    }
}

impl bf16 {
    pub fn from_f32(value: f32) -> Self {
        Self(conversions::f32_to_bf16(value))
    }

    pub fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

/// A host has no instructions that it can count on.
#[cfg(not(rutile_device))]
mod conversions {
    /// Drops the low `count` bits, rounding to nearest even.
    fn round_off(bits: u32, count: u32) -> u16 {
        ((bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count) as u16
    }

    pub fn f32_to_bf16(value: f32) -> u16 {
        if value.is_nan() { 0x7fff } else { round_off(value.to_bits(), 16) }
    }

    pub fn f32_to_f16(value: f32) -> u16 {
        const SMALLEST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
        let magnitude = match value.abs() {
            // The last place of an `f32` from 0.5 up is that of a subnormal `f16`, so the sum does the rounding.
            size @ ..SMALLEST_NORMAL => (size + 0.5).to_bits() as u16,
            size @ SMALLEST_NORMAL.. => round_off(size.min(65536.0).to_bits() - (112 << 23), 13),
            _ => return 0x7fff,
        };
        (value.to_bits() >> 16) as u16 & 0x8000 | magnitude
    }

    pub fn f16_to_f32(bits: u16) -> f32 {
        let shifted = u32::from(bits & 0x8000) << 16 | u32::from(bits & 0x7fff) << 13;
        match bits & 0x7c00 {
            0x7c00 => f32::from_bits(shifted | 0x7f80_0000),
            _ => f32::from_bits(shifted) * f32::from_bits((127 + 112) << 23),
        }
    }
}

/// Narrows so that rounding the result again, to fewer bits, is the same as rounding `value` directly.
#[doc(hidden)]
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

macro_rules! operators {
    ($t:ident: $($Trait:ident $method:ident $Assign:ident $assign:ident),*) => {$(
        impl $Trait for $t {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                // An `f32` has over twice the digits, so the two roundings act as one.
                Self::from_f32(self.to_f32().$method(other.to_f32()))
            }
        }

        impl $Assign for $t {
            fn $assign(&mut self, other: Self) {
                *self = (*self).$method(other);
            }
        }
    )*};
}

macro_rules! float {
    ($t:ident, fraction = $fraction:literal, one = $one:literal, infinity = $infinity:literal) => {
        impl $t {
            pub const ZERO: Self = Self(0);
            pub const NEG_ZERO: Self = Self(0x8000);
            pub const ONE: Self = Self($one);
            pub const NEG_ONE: Self = Self($one | 0x8000);
            pub const INFINITY: Self = Self($infinity);
            pub const NEG_INFINITY: Self = Self($infinity | 0x8000);
            pub const NAN: Self = Self($infinity | 1 << ($fraction - 1));
            pub const MAX: Self = Self($infinity - 1);
            pub const MIN: Self = Self(($infinity - 1) | 0x8000);
            pub const MIN_POSITIVE: Self = Self(1 << $fraction);
            pub const EPSILON: Self = Self($one - ($fraction << $fraction));

            pub const fn from_bits(bits: u16) -> Self {
                Self(bits)
            }

            pub const fn to_bits(self) -> u16 {
                self.0
            }

            pub const fn from_ne_bytes(bytes: [u8; 2]) -> Self {
                Self(u16::from_ne_bytes(bytes))
            }

            pub const fn to_ne_bytes(self) -> [u8; 2] {
                self.0.to_ne_bytes()
            }

            pub fn from_f64(value: f64) -> Self {
                Self::from_f32(round_to_odd(value))
            }

            pub fn to_f64(self) -> f64 {
                f64::from(self.to_f32())
            }

            pub const fn is_nan(self) -> bool {
                self.abs().0 > $infinity
            }

            pub const fn is_infinite(self) -> bool {
                self.abs().0 == $infinity
            }

            pub const fn is_finite(self) -> bool {
                self.abs().0 < $infinity
            }

            pub const fn is_sign_negative(self) -> bool {
                self.0 >= 0x8000
            }

            pub const fn is_sign_positive(self) -> bool {
                self.0 < 0x8000
            }

            pub const fn abs(self) -> Self {
                Self(self.0 & 0x7fff)
            }

            pub fn max(self, other: Self) -> Self {
                Self::from_f32(self.to_f32().max(other.to_f32()))
            }

            pub fn min(self, other: Self) -> Self {
                Self::from_f32(self.to_f32().min(other.to_f32()))
            }
        }

        operators!($t: Add add AddAssign add_assign, Sub sub SubAssign sub_assign, Mul mul MulAssign mul_assign,
            Div div DivAssign div_assign, Rem rem RemAssign rem_assign);

        impl Neg for $t {
            type Output = Self;
            fn neg(self) -> Self {
                Self(self.0 ^ 0x8000)
            }
        }

        impl PartialEq for $t {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $t {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl core::iter::Sum for $t {
            /// Adds in `f32`, and rounds at the end.
            fn sum<I: Iterator<Item = Self>>(values: I) -> Self {
                Self::from_f32(values.map(Self::to_f32).sum())
            }
        }

        impl From<$t> for f32 {
            fn from(value: $t) -> f32 {
                value.to_f32()
            }
        }

        impl From<$t> for f64 {
            fn from(value: $t) -> f64 {
                value.to_f64()
            }
        }

        impl fmt::Debug for $t {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $t {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float!(f16, fraction = 10, one = 0x3c00, infinity = 0x7c00);
float!(bf16, fraction = 7, one = 0x3f80, infinity = 0x7f80);
