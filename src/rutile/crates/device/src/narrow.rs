//! Numbers for storage and for matrix products. Arithmetic on the floats goes through `f32`.
//!
//! `cutile::core` and `cuda_core` both export them.
#![allow(non_camel_case_types)]

use crate::half::{f16, round_to_odd};

/// An `f32` with 10 bits of fraction. A matrix product of these may use tensor cores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct tf32(pub u32);

/// 4 bits of exponent and 3 of fraction. It has no infinity, so a conversion saturates at 448.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f8e4m3fn(pub u8);

/// 5 bits of exponent and 2 of fraction. A conversion saturates at 57344, as a GPU's does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f8e5m2(pub u8);

/// A power of two, as a scale factor. A conversion keeps the exponent, so it rounds toward zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f8e8m0fnu(pub u8);

/// A scale factor with 5 bits of exponent, 3 of fraction and no sign. A conversion from a negative number gives NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f8e5m3fnu(pub u8);

/// Drops the low `count` bits, rounding to nearest even.
fn round_off(bits: u32, count: u32) -> u32 {
    (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// Gives the exponent and the fraction of the nearest number in a small format. A NaN, or any number above
/// `largest`, counts as `largest`.
fn rounded_magnitude(value: f32, fraction: u32, bias: u32, largest: f32) -> u8 {
    let (size, least_exponent) = (value.abs().min(largest), (128 - bias) << 23);
    let exponent = (size.to_bits() & 0x7f80_0000).max(least_exponent);
    // The last place of this sum is that of the result, so the sum does the rounding.
    let units = (size + f32::from_bits(exponent + ((23 - fraction) << 23))).to_bits();
    (units + ((exponent - least_exponent) >> (23 - fraction))) as u8
}

fn to_byte(value: f32, fraction: u32, bias: u32, largest: f32) -> u8 {
    let magnitude = rounded_magnitude(value, fraction, bias, largest);
    (value.to_bits() >> 24) as u8 & 0x80 | if value.is_nan() { 0x7f } else { magnitude }
}

impl tf32 {
    pub fn from_f32(value: f32) -> Self {
        Self(if value.is_nan() { 0x7fff_e000 } else { round_off(value.to_bits(), 13) << 13 })
    }

    pub fn to_f32(self) -> f32 {
        f32::from_bits(self.0 & !0x1fff)
    }
}

impl f8e4m3fn {
    pub fn from_f32(value: f32) -> Self {
        Self(to_byte(value, 3, 7, 448.0))
    }

    pub fn to_f32(self) -> f32 {
        let shifted = f16::from_bits(u16::from(self.0 & 0x80) << 8 | u16::from(self.0 & 0x7f) << 7);
        if self.0 & 0x7f == 0x7f { f32::NAN } else { shifted.to_f32() * 256.0 }
    }
}

impl f8e5m2 {
    pub fn from_f32(value: f32) -> Self {
        Self(to_byte(value, 2, 15, 57344.0))
    }

    pub fn to_f32(self) -> f32 {
        f16::from_bits(u16::from(self.0) << 8).to_f32()
    }
}

impl f8e5m3fnu {
    pub fn from_f32(value: f32) -> Self {
        Self(if value >= 0.0 { rounded_magnitude(value, 3, 15, 114688.0) } else { 0xff })
    }

    pub fn to_f32(self) -> f32 {
        let normal = f32::from_bits((u32::from(self.0) << 20) + ((127 - 15) << 23));
        match self.0 {
            0..8 => f32::from(self.0) / (1 << 17) as f32,
            0xff => f32::NAN,
            _ => normal,
        }
    }
}

impl f8e8m0fnu {
    pub fn from_f32(value: f32) -> Self {
        Self(if value.is_nan() { 0xff } else { (value.abs().min(f32::MAX).to_bits() >> 23) as u8 })
    }

    pub fn to_f32(self) -> f32 {
        if self.0 == 0xff { f32::NAN } else { f32::from_bits((u32::from(self.0) << 23).max(1 << 22)) }
    }
}

/// 2 bits of exponent and 1 of fraction. It has no infinity and no NaN: a conversion saturates at 6, and gives 6 for a
/// NaN, as a GPU's does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f4e2m1fn(pub u8);

/// Two [`f4e2m1fn`] in one byte. The first is in the low bits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct f4e2m1fnx2(u8);

/// An integer from -8 to 7, in two's complement.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct i4(pub u8);

impl f4e2m1fn {
    pub fn from_f32(value: f32) -> Self {
        let sign = if value.is_nan() { 0 } else { (value.to_bits() >> 28) as u8 & 8 };
        Self(sign | rounded_magnitude(value, 1, 1, 6.0))
    }

    pub fn to_f32(self) -> f32 {
        f16::from_bits(u16::from(self.0 & 8) << 12 | u16::from(self.0 & 7) << 9).to_f32() * 16384.0
    }
}

impl f4e2m1fnx2 {
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// Takes the low four bits of each.
    pub const fn from_nibbles(low: u8, high: u8) -> Self {
        Self(low & 15 | high << 4)
    }

    pub const fn to_bits(self) -> u8 {
        self.0
    }

    pub const fn low(self) -> f4e2m1fn {
        f4e2m1fn(self.0 & 15)
    }

    pub const fn high(self) -> f4e2m1fn {
        f4e2m1fn(self.0 >> 4)
    }
}

macro_rules! common {
    ($($t:ident $bits:ident),*) => {$(
        impl $t {
            pub const fn from_bits(bits: $bits) -> Self {
                Self(bits)
            }

            pub const fn to_bits(self) -> $bits {
                self.0
            }

            pub fn from_f64(value: f64) -> Self {
                Self::from_f32(round_to_odd(value))
            }
        }
    )*};
}
common!(tf32 u32, f8e4m3fn u8, f8e5m2 u8, f8e5m3fnu u8, f8e8m0fnu u8, f4e2m1fn u8);
