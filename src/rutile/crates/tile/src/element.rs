//! The types of elements, and the conversions between them.

use crate::half::{bf16, f16};

/// The type that an element computes in. A narrower one is widened, and the result is narrowed once.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    F32,
    F64,
    I32,
    U32,
    I64,
    U64,
}

/// A type that tiles and tensors can hold.
pub trait ElementType: Copy + Sync + 'static {
    const ZERO: Self;

    #[doc(hidden)]
    const NAME: &'static str;
    #[doc(hidden)]
    const CLASS: Class;
    /// How the compiler holds one: as `f32`, `f64`, or an unsigned integer of its size.
    #[doc(hidden)]
    type Register: Copy;
    /// The type that it is printed as. It has at least 4 bytes, so that the host marks where a long tile is cut.
    #[doc(hidden)]
    type Printed: ElementType + ::core::fmt::Debug;

    #[doc(hidden)]
    fn from_wide_f32(value: f32) -> Self;
    #[doc(hidden)]
    fn from_wide_f64(value: f64) -> Self;
    #[doc(hidden)]
    fn from_wide_i64(value: i64) -> Self;
    #[doc(hidden)]
    fn from_wide_u64(value: u64) -> Self;

    /// Converts as `as` does: to the nearest float, toward zero and saturating to an integer, or by wrapping.
    fn cast<T: ElementType>(self) -> T;
}

/// A value that stands beside tiles. Every element type is one.
pub trait Scalar: ElementType {}
impl<E: ElementType> Scalar for E {}

/// An element type that can hold what `pack` gives. That function checks that it is one byte wide.
pub trait ByteElement: ElementType {}
impl<E: ElementType> ByteElement for E {}

pub fn is_float<E: ElementType>() -> bool {
    const { matches!(E::CLASS, Class::F32 | Class::F64) }
}

/// Reinterprets between an element, its register, and other types of that size.
pub fn same_bits<A: Copy, B: Copy>(value: A) -> B {
    from_bits(to_bits(value))
}

pub fn to_bits<T: Copy>(value: T) -> u64 {
    let at = &raw const value;
    // SAFETY: elements and registers have one of these sizes, and no padding.
    unsafe {
        match size_of::<T>() {
            1 => at.cast::<u8>().read().into(),
            2 => at.cast::<u16>().read_unaligned().into(),
            4 => at.cast::<u32>().read_unaligned().into(),
            _ => at.cast::<u64>().read_unaligned(),
        }
    }
}

pub fn from_bits<T: Copy>(bits: u64) -> T {
    // SAFETY: the low bytes come first, and callers pass only the bits of a `T`.
    unsafe { (&raw const bits).cast::<T>().read() }
}

/// Evaluates an expression with the named elements widened to the types of their class.
macro_rules! widened {
    ($E:ident: $($x:ident),* => float $float:expr, integer $integer:expr) => {
        match const { $E::CLASS } {
            $crate::element::Class::F32 => widened!(@ f32: $($x),* => $float),
            $crate::element::Class::F64 => widened!(@ f64: $($x),* => $float),
            $crate::element::Class::I32 => widened!(@ i32: $($x),* => $integer),
            $crate::element::Class::U32 => widened!(@ u32: $($x),* => $integer),
            $crate::element::Class::I64 => widened!(@ i64: $($x),* => $integer),
            $crate::element::Class::U64 => widened!(@ u64: $($x),* => $integer),
        }
    };
    ($E:ident: $($x:ident),* => float $float:expr) => {{
        $crate::intrinsics::require($crate::element::is_float::<$E>(), "this operation needs a tile of floats");
        match const { $E::CLASS } {
            $crate::element::Class::F64 => widened!(@ f64: $($x),* => $float),
            _ => widened!(@ f32: $($x),* => $float),
        }
    }};
    ($E:ident: $($x:ident),* => integer $integer:expr) => {{
        $crate::intrinsics::require(!$crate::element::is_float::<$E>(), "this operation needs a tile of integers or of `bool`");
        match const { $E::CLASS } {
            $crate::element::Class::I32 => widened!(@ i32: $($x),* => $integer),
            $crate::element::Class::U32 => widened!(@ u32: $($x),* => $integer),
            $crate::element::Class::I64 => widened!(@ i64: $($x),* => $integer),
            _ => widened!(@ u64: $($x),* => $integer),
        }
    }};
    ($E:ident: $($x:ident),* => any $expression:expr) => {
        widened!($E: $($x),* => float $expression, integer $expression)
    };
    (@ $wide:ty: $($x:ident),* => $expression:expr) => {{
        $(let $x: $wide = $x.cast();)*
        #[allow(unused_comparisons, clippy::absurd_extreme_comparisons, clippy::manual_is_multiple_of)]
        $crate::element::ElementType::cast($expression)
    }};
}

/// Whether it is one of the 8-bit floats without a sign, which serve as scale factors.
pub(crate) const fn is_scale<E: ElementType>() -> bool {
    same_name(E::NAME, "f8e8m0fnu") || same_name(E::NAME, "f8e5m3fnu")
}

/// Whether a float has the range of `f32`. In any other, every integer that `f32` cannot hold is out of range.
const fn has_wide_range<T: ElementType>() -> bool {
    same_name(T::NAME, "bf16") || same_name(T::NAME, "tf32") || same_name(T::NAME, "f8e8m0fnu")
}

/// Whether `E` is an integer that can reach the narrow float `T` without `f64`, which is slow on a GPU.
const fn goes_through_f32<E: ElementType, T: ElementType>() -> bool {
    let is_narrow = matches!(T::CLASS, Class::F32) && !same_name(T::NAME, "f32");
    is_narrow && !matches!(E::CLASS, Class::F32 | Class::F64) && (size_of::<E>() <= 4 || !has_wide_range::<T>())
}

/// Gives an `f32` that rounds to the same `T` as the integer does. `nearest` is the integer rounded to `f32`.
fn integer_to_f32<E: ElementType, T: ElementType>(value: i64, nearest: f32) -> f32 {
    if const { size_of::<E>() < 4 || !has_wide_range::<T>() } {
        return nearest;
    }
    // Rounding to an odd multiple of 256 leaves 24 bits, and keeps which side of any tie the value is on.
    let odd = (value as u32 | ((value as u32 & 0xff) + 0xff)) & !0xff;
    if const { matches!(E::CLASS, Class::I32) } {
        (if (value as i32).unsigned_abs() >> 24 == 0 { value as i32 } else { odd as i32 }) as f32
    } else {
        (if value as u32 >> 24 == 0 { value as u32 } else { odd }) as f32
    }
}

macro_rules! primitives {
    ($($t:ident $name:literal $class:ident $register:ident $printed:ident $from:ident;)*) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl ElementType for $t {
            const ZERO: Self = 0 as $t;
            const NAME: &'static str = $name;
            const CLASS: Class = Class::$class;
            type Register = $register;
            type Printed = $printed;

            fn from_wide_f32(value: f32) -> Self { value as $t }
            fn from_wide_f64(value: f64) -> Self { value as $t }
            fn from_wide_i64(value: i64) -> Self { value as $t }
            fn from_wide_u64(value: u64) -> Self { value as $t }
            fn cast<T: ElementType>(self) -> T {
                if const { goes_through_f32::<Self, T>() } {
                    return T::from_wide_f32(integer_to_f32::<Self, T>(self as i64, self as f32));
                }
                T::$from(self as _)
            }
        }
    )*};
}

primitives! {
    f32 "f32" F32 f32 f32 from_wide_f32;
    f64 "f64" F64 f64 f64 from_wide_f64;
    i8 "i8" I32 u8 i32 from_wide_i64;
    i16 "i16" I32 u16 i32 from_wide_i64;
    i32 "i32" I32 u32 i32 from_wide_i64;
    i64 "i64" I64 u64 i64 from_wide_i64;
    u8 "u8" U32 u8 u32 from_wide_u64;
    u16 "u16" U32 u16 u32 from_wide_u64;
    u32 "u32" U32 u32 u32 from_wide_u64;
    u64 "u64" U64 u64 u64 from_wide_u64;
    usize "u64" U64 u64 u64 from_wide_u64;
}

impl ElementType for bool {
    const ZERO: Self = false;
    const NAME: &'static str = "bool";
    const CLASS: Class = Class::U32;
    type Register = u8;
    type Printed = u32;

    fn from_wide_f32(value: f32) -> Self {
        value != 0.0
    }
    fn from_wide_f64(value: f64) -> Self {
        value != 0.0
    }
    fn from_wide_i64(value: i64) -> Self {
        value != 0
    }
    fn from_wide_u64(value: u64) -> Self {
        value != 0
    }
    fn cast<T: ElementType>(self) -> T {
        u8::from(self).cast()
    }
}

/// For a type with `from_f32`, `from_f64` and `to_f32`.
macro_rules! narrow_floats {
    ($($t:ident $register:ident),*) => {$(
        impl $crate::element::ElementType for $t {
            const ZERO: Self = Self::from_bits(0);
            const NAME: &'static str = stringify!($t);
            const CLASS: $crate::element::Class = $crate::element::Class::F32;
            type Register = $register;
            type Printed = f32;

            fn from_wide_f32(value: f32) -> Self { Self::from_f32(value) }
            fn from_wide_f64(value: f64) -> Self { Self::from_f64(value) }
            fn from_wide_i64(value: i64) -> Self { Self::from_f64(value as f64) }
            fn from_wide_u64(value: u64) -> Self { Self::from_f64(value as f64) }
            fn cast<T: $crate::element::ElementType>(self) -> T {
                if const { size_of::<T>() == size_of::<Self>() && $crate::element::same_name(T::NAME, Self::NAME) } {
                    return $crate::element::same_bits(self);
                }
                T::from_wide_f32(self.to_f32())
            }
        }
    )*};
}
narrow_floats!(f16 u16, bf16 u16);

pub const fn same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

pub fn convert_scalar<T: Scalar>(value: impl Scalar) -> T {
    value.cast()
}

/// The smaller of two scalars. A NaN loses.
pub fn min<E: ElementType>(a: E, b: E) -> E {
    widened!(E: a, b => any a.min(b))
}

/// The larger of two scalars. A NaN loses.
pub fn max<E: ElementType>(a: E, b: E) -> E {
    widened!(E: a, b => any a.max(b))
}

/// `a / b` for scalars, rounded up.
#[track_caller]
pub fn ceil_div<E: ElementType>(a: E, b: E) -> E {
    widened!(E: a, b => float (a / b).ceil(), integer if a % b != 0 && (a < 0) == (b < 0) { a / b + 1 } else { a / b })
}
