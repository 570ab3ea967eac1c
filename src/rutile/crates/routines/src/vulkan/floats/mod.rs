//! Float functions for Vulkan, whose own may be wrong by thousands of units in the last place, or absent.
//!
//! They are written once, over the types `F`, `U` and `I`, and compiled for `f32` and for `f64`. Those of `f32` use no
//! `f64`, which some devices lack. They rest on sums, products and a fused multiply-add, and on the
//! approximations below.
//! `docs/vulkan.md` gives their accuracy.
#![allow(clippy::duplicate_mod, clippy::unnecessary_cast, reason = "each file serves both widths")]
#![allow(clippy::eq_op, clippy::manual_clamp, reason = "NaN is handled on purpose")]

/// Exports each function as `vulkan_<name>_<type>`.
macro_rules! functions {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(export_name = concat!("rutile.routine.vulkan_", stringify!($name), "_", width!()))]
        pub fn $name($($argument: $kind),*) -> $result $body
    )*};
}

/// Compiles the functions for one type.
macro_rules! family {
    ($F:ty, $U:ty, $I:ty) => {
        type F = $F;
        type U = $U;
        type I = $I;

        unsafe extern "Rust" {
            #[link_name = concat!("rutile.float.fma.", width!())]
            safe fn fma(a: F, b: F, c: F) -> F;
            #[link_name = concat!("rutile.float.sqrt.", width!())]
            safe fn square_root(x: F) -> F;
            #[link_name = concat!("rutile.float.rint.", width!())]
            safe fn rint(x: F) -> F;
        }

        pub mod arithmetic;
        pub mod exponentials;
        mod numbers;
        pub mod special;
        pub mod trigonometry;
    };
}

unsafe extern "Rust" {
    /// The device's own division and reciprocal square root, which are good to 2.5 units in the last place.
    #[link_name = "rutile.spirv.FDiv.f32"]
    safe fn rough_quotient(a: f32, b: f32) -> f32;
    #[link_name = "rutile.glsl.InverseSqrt.f32"]
    safe fn rough_inverse_root(x: f32) -> f32;
    /// It is good to 4 units for `|x| <= 1/2`.
    #[link_name = "rutile.glsl.Exp2.f32"]
    safe fn rough_exp2(x: f32) -> f32;
    /// Its absolute error is below `2^-20` from 1 to 8.
    #[link_name = "rutile.glsl.Log2.f32"]
    safe fn rough_log2(x: f32) -> f32;
    /// Between 0 and 1, it is part of the instruction before it. NaN gives `least`.
    #[link_name = "rutile.glsl.NClamp.f32"]
    safe fn clamp(x: f32, least: f32, most: f32) -> f32;
}

routines! {
    fn vulkan_rough_reciprocal(x: f32) -> f32 {
        rough_quotient(1.0, x)
    }
}

#[path = "."]
pub mod single {
    macro_rules! width {
        () => {
            "f32"
        };
    }
    family!(f32, u32, i32);
}

#[path = "."]
pub mod double {
    macro_rules! width {
        () => {
            "f64"
        };
    }
    family!(f64, u64, i64);
}
