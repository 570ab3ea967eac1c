//! Float arithmetic with a chosen rounding, and the GPU's approximate functions, named after their PTX.
//!
//! `rn` rounds to nearest, `rz` towards zero, `rm` down and `rp` up. `ftz` flushes subnormals to zero, and `sat` clamps
//! to 0..=1. None of these is ever fused with its neighbours.

use cuda_macros::each;

each!(rounding in [rn, rz, rm, rp], (form, T) in [("", f32), (_ftz, f32), (_sat, f32), (_ftz_sat, f32), ("", f64)] => instructions! {
    /// `a + b`.
    safe fn @[add_ @rounding @form _ @T](a: @T, b: @T) -> @T;
    /// `a * b + c`, rounded once.
    safe fn @[fma_ @rounding @form _ @T](a: @T, b: @T, c: @T) -> @T;
});

each!(rounding in [rn, rz, rm, rp], (form, T) in [("", f32), (_ftz, f32), ("", f64)] => instructions! {
    /// `a * b`.
    safe fn @[mul_ @rounding @form _ @T](a: @T, b: @T) -> @T;
    /// `a / b`.
    safe fn @[div_ @rounding @form _ @T](a: @T, b: @T) -> @T;
    /// `1 / a`.
    safe fn @[rcp_ @rounding @form _ @T](a: @T) -> @T;
    /// The square root.
    safe fn @[sqrt_ @rounding @form _ @T](a: @T) -> @T;
});

each!(name in [sin, cos, lg2, ex2, rsqrt, sqrt], form in ["", _ftz] => instructions! {
    /// Right to 20 bits. For `lg2` near 1, and for `sin` and `cos`, that is the absolute error, from -pi to pi.
    safe fn @[@name _approx @form _f32](a: f32) -> f32;
});

instructions! {
    /// Right to 11 bits.
    safe fn tanh_approx_f32(a: f32) -> f32;
    /// `1 / a`, to 23 bits.
    safe fn rcp_approx_ftz_f32(a: f32) -> f32;
    /// `1 / a`, to 19 bits.
    safe fn rcp_approx_ftz_f64(a: f64) -> f64;
    /// `1 / sqrt(a)`, to a few ulps.
    safe fn rsqrt_approx_f64(a: f64) -> f64;
}

extremes!(f32, f32; "", _ftz);
