//! The types that a tensor can hold.

use cuda_device::narrow::*;
use cuda_macros::each;

/// The name of an element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DTypeId(#[doc(hidden)] pub &'static str);

#[allow(non_upper_case_globals)]
impl DTypeId {
    each!((name, kind) in [
        (Bool, bool), (U8, u8), (U16, u16), (U32, u32), (U64, u64), (I8, i8), (I16, i16), (I32, i32), (I64, i64),
        (F16, f16), (BF16, bf16), (F32, f32), (TF32, tf32), (F64, f64), (F8E4M3FN, f8e4m3fn), (F8E5M2, f8e5m2),
        (F8E5M3FNU, f8e5m3fnu), (F8E8M0FNU, f8e8m0fnu), (F4E2M1FNX2, f4e2m1fnx2)
    ] => pub const @name: Self = Self(stringify!(@kind)););

    /// Of an element in memory, where one of four bits takes a byte.
    pub fn size_in_bytes(self) -> usize {
        match self {
            Self::U64 | Self::I64 | Self::F64 | Self("usize") => 8,
            Self::U32 | Self::I32 | Self::F32 | Self::TF32 => 4,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            _ => 1,
        }
    }

    /// As a kernel's generics spell it.
    pub const fn as_str(self) -> &'static str {
        self.0
    }
}

/// # Safety
/// The type must be the one that kernels know by its name. Any bits must be a value of it, unless it is `bool`.
pub unsafe trait DType: Copy + std::fmt::Debug + Send + Sync + 'static {
    const DTYPE: DTypeId;

    /// As `as` converts.
    #[doc(hidden)]
    fn from_number(value: f64) -> Self;

    fn zero() -> Self {
        Self::from_number(0.0)
    }

    fn one() -> Self {
        Self::from_number(1.0)
    }
}

macro_rules! dtypes {
    ($($t:ident),*: |$value:ident| $convert:expr) => {$(
        unsafe impl DType for $t {
            const DTYPE: DTypeId = DTypeId(stringify!($t));

            fn from_number($value: f64) -> Self {
                $convert
            }
        }
    )*};
}
dtypes!(u8, u16, u32, u64, usize, i8, i16, i32, i64, f32, f64: |value| value as Self);
dtypes!(bool: |value| value != 0.0);
dtypes!(tf32, f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu, f4e2m1fn: |value| Self::from_f64(value));
dtypes!(f4e2m1fnx2: |value| Self::from_bits(0x11 * f4e2m1fn::from_f64(value).0));
dtypes!(i4: |value| Self((value as i8).clamp(-8, 7) as u8 & 15));

const _: () = {
    use cuda_device::half::{bf16, f16};
    dtypes!(f16, bf16: |value| Self::from_f64(value));
};

#[cfg(feature = "half")]
const _: () = {
    use half::{bf16, f16};
    dtypes!(f16, bf16: |value| Self::from_f64(value));
};
