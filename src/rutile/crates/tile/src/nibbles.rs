//! Numbers of four bits. An element of a tile or a tensor takes a whole byte, of which the upper half is ignored.

use crate::element::{Class, ElementType, is_float, same_bits, same_name};
use crate::intrinsics::require;
pub use cuda_device::narrow::{f4e2m1fn, f4e2m1fnx2, i4};

narrow_floats!(f4e2m1fn u8);

/// To and from an integer, it converts as its byte does.
impl ElementType for f4e2m1fnx2 {
    const ZERO: Self = Self::from_bits(0);
    const NAME: &'static str = "f4e2m1fnx2";
    const CLASS: Class = Class::U32;
    type Register = u8;
    type Printed = u32;

    fn from_wide_f32(value: f32) -> Self {
        Self::from_wide_f64(value.into())
    }
    fn from_wide_f64(_: f64) -> Self {
        require(false, "a `f4e2m1fnx2` is two numbers: cast to `f4e2m1fn`, and then `pack` the tile");
        Self::ZERO
    }
    fn from_wide_i64(value: i64) -> Self {
        Self::from_bits(value as u8)
    }
    fn from_wide_u64(value: u64) -> Self {
        Self::from_bits(value as u8)
    }
    fn cast<T: ElementType>(self) -> T {
        require(!is_float::<T>(), "a `f4e2m1fnx2` is two numbers: `unpack` the tile before you cast it");
        self.to_bits().cast()
    }
}

impl ElementType for i4 {
    const ZERO: Self = Self(0);
    const NAME: &'static str = "i4";
    const CLASS: Class = Class::I32;
    type Register = u8;
    type Printed = i32;

    fn from_wide_f32(value: f32) -> Self {
        Self::from_wide_i64((value as i32).clamp(-8, 7).into())
    }
    fn from_wide_f64(value: f64) -> Self {
        Self::from_wide_i64((value as i32).clamp(-8, 7).into())
    }
    fn from_wide_i64(value: i64) -> Self {
        Self(value as u8 & 15)
    }
    fn from_wide_u64(value: u64) -> Self {
        Self(value as u8 & 15)
    }
    fn cast<T: ElementType>(self) -> T {
        if const { same_name(T::NAME, "i4") } { same_bits(self) } else { ((self.0 << 4) as i8 >> 4).cast() }
    }
}

/// The bits of an element that count, and that it takes once it is packed.
pub const fn width<E: ElementType>() -> usize {
    if same_name(E::NAME, "f4e2m1fn") || same_name(E::NAME, "i4") { 4 } else { 8 * size_of::<E>() }
}
