//! Numbers packed in integers. Half-precision values travel as bits, with the first of a pair in the low half.

macro_rules! arithmetic {
    ($kind:ident; $($form:tt),*; $($fused:tt),*; $($flush:tt),*) => {
        cuda_macros::each!(name in [add, sub, mul], form in [$($form),*] => instructions! {
            /// Works on each half, and rounds to nearest.
            safe fn @[@name @form _ $kind](a: u32, b: u32) -> u32;
        });
        cuda_macros::each!(form in [$($form,)* $($fused),*] => instructions! {
            /// `a * b + c` in each half, rounded once.
            safe fn @[fma @form _ $kind](a: u32, b: u32, c: u32) -> u32;
        });
        cuda_macros::each!(name in [neg, abs], flush in [$($flush),*] => instructions! {
            /// Works on each half.
            safe fn @[@name @flush _ $kind](a: u32) -> u32;
        });
        extremes!($kind, u32; $($flush),*);
    };
}

macro_rules! extremes {
    ($kind:ident, $bits:ty; $($flush:tt),*) => {
        cuda_macros::each!(name in [min, max], flush in [$($flush),*], nan in ["", _nan], sign in ["", _xorsign_abs] => instructions! {
            /// A NaN loses, or with `nan` wins. `xorsign_abs` compares magnitudes, and multiplies the signs.
            safe fn @[@name @flush @nan @sign _ $kind](a: $bits, b: $bits) -> $bits;
        });
    };
}

/// Pairs of `f16`. `ftz` flushes subnormals to zero, `sat` clamps to 0..=1, and `relu` clamps at 0.
pub mod f16x2 {
    arithmetic!(f16x2; "", _ftz, _sat, _ftz_sat; _relu, _ftz_relu; "", _ftz);
}

/// Pairs of `bf16`. They need sm_80, and `add`, `sub` and `mul` need sm_90.
pub mod bf16x2 {
    arithmetic!(bf16x2; ""; _relu; "");
}

/// The bits of one `f16`.
pub mod f16 {
    extremes!(f16, u16; "", _ftz);
}

/// The bits of one `bf16`.
pub mod bf16 {
    extremes!(bf16, u16; "");
}

/// Conversions, named after their PTX. `rn` rounds to nearest, `rna` with ties away from zero, and `rz` towards zero.
pub mod convert {
    use crate::half::{bf16, f16};
    use cuda_macros::each;

    each!(T in [f16, bf16], rounding in [rn, rz], relu in ["", _relu] => instructions! {
        /// Packs two floats. It needs sm_80.
        safe fn @[cvt_ @rounding @relu _ @T x2_f32](low: f32, high: f32) -> u32;
    });

    each!(T in [f16, bf16] =>
        /// Packs two floats, rounding to nearest, on any architecture.
        pub fn @[cvt_ @T x2_f32](low: f32, high: f32) -> u32 {
            if crate::arch::compute_capability() >= 80 {
                return @[cvt_rn_ @T x2_f32](low, high);
            }
            u32::from(@T::from_f32(low).to_bits()) | u32::from(@T::from_f32(high).to_bits()) << 16
        }

        /// Both halves.
        pub fn @[cvt_f32x2_ @T x2](pair: u32) -> (f32, f32) {
            (@[cvt_f32_ @T x2_lo](pair), @[cvt_f32_ @T x2_hi](pair))
        }

        /// The first half.
        pub fn @[cvt_f32_ @T x2_lo](pair: u32) -> f32 {
            @T::from_bits(pair as u16).to_f32()
        }

        /// The second half.
        pub fn @[cvt_f32_ @T x2_hi](pair: u32) -> f32 {
            @[cvt_f32_ @T x2_lo](pair >> 16)
        }
    );

    each!(form in [rna, rn, rz, rn_relu, rz_relu] => instructions! {
        /// The bits of an `f32` with 10 digits. `rna` needs sm_80, and the others sm_90.
        safe fn @[cvt_ @form _tf32_f32](value: f32) -> u32;
        /// The same, but never infinite. `rna` needs sm_80, and the others sm_100.
        safe fn @[cvt_ @form _satfinite_tf32_f32](value: f32) -> u32;
    });

    each!(kind in [e4m3x2, e5m2x2], relu in ["", _relu] => instructions! {
        /// Packs two floats in 8 bits each. It needs sm_89.
        safe fn @[cvt_rn_satfinite @relu _ @kind _f32](low: f32, high: f32) -> u16;
        /// Widens two 8-bit floats. It needs sm_89.
        safe fn @[cvt_rn @relu _f16x2_ @kind](pair: u16) -> u32;
    });
}

/// Dot products of packed integers.
pub mod dotprod {
    cuda_macros::each!((kind, T) in [(s32, i32), (u32, u32)] => instructions! {
        /// `total` and the products of the four bytes of `a` and `b`.
        safe fn @[dp4a_ @kind](a: u32, b: u32, total: @T) -> @T;
        /// `total` and the products of the two halves of `a` with the low two bytes of `b`.
        safe fn @[dp2a_ @kind](a: u32, b: u32, total: @T) -> @T;
    });
}

/// Byte permutations, with the modes of PTX's `prmt`.
pub mod prmt {
    cuda_macros::each!(mode in ["", _f4e, _b4e] => instructions! {
        /// Picks four of the bytes of `a`, numbered 0 to 3, and `b`, numbered 4 to 7.
        safe fn @[prmt @mode](a: u32, b: u32, control: u32) -> u32;
    });

    cuda_macros::each!(mode in [rc8, rc16, ecl, ecr] => instructions! {
        /// Repeats bytes of `a`.
        safe fn @[prmt_ @mode](a: u32, control: u32) -> u32 = @[prmt_ @mode](a, 0u32, control);
    });
}
