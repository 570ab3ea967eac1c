//! The products of floats of 4 to 8 bits on sm_120 and sm_121, with and without block scales, and their loads.

use super::{Four, Two};
use cuda_macros::each;

/// A thread's part of a factor's scales: one, two or four for each row of A, or for each column of B.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scales {
    pub bytes: u32,
    /// The first of `bytes` that is used, a multiple of the number of scales.
    pub byte: u16,
    /// Which of each four lanes give the scales: the first or the second pair for A, and one of the four for B.
    pub lanes: u16,
}

macro_rules! narrow_products {
    ($($firsts:tt $seconds:tt;)*) => {$(
        each!((total, C) in [(f32, [f32; 4]), (f16, Two)], a in $firsts, b in $seconds => instructions! {
            /// `c + a * b`. Each element has a byte: its low six bits, or the middle four of those.
            unsafe fn @[mma_m16n8k32_ @total _ @a _ @b](c: @C, a: Four, b: Two) -> @C = @[mma_narrow_m16n8k32_ @total _ @a _ @b](a, b, c);
        });
    )*};
}

narrow_products! {
    [e4m3, e5m2] [e3m2, e2m3, e2m1];
    [e3m2, e2m3, e2m1] [e4m3, e5m2, e3m2, e2m3, e2m1];
}

each!(a in [e4m3, e5m2, e3m2, e2m3, e2m1], b in [e4m3, e5m2, e3m2, e2m3, e2m1] =>
    instructions! {
        /// `c + a * b`, with a power of two as the scale of each row of `a` and each column of `b`.
        unsafe fn @[mma_m16n8k32_scaled_f32_ @a _ @b _ue8m0](c: [f32; 4], a: Four, b: Two, of_a: Scales, of_b: Scales) -> [f32; 4]
            = @[mma_narrow_m16n8k32_f32_ @a _ @b _ue8m0](a, b, c, of_a, of_b);
        /// The same for a sparse `a`.
        unsafe fn @[mma_sp_ordered_metadata_m16n8k64_scaled_f32_ @a _ @b _ue8m0](c: [f32; 4], a: Four, b: Four, metadata: u32, selector: u32, of_a: Scales, of_b: Scales) -> [f32; 4]
            = @[mma_narrow_sparse_m16n8k64_f32_ @a _ @b _ue8m0](a, b, c, metadata, selector, of_a, of_b);
    }
);

each!((total, C) in [(f32, [f32; 4]), (f16, Two)], a in [e4m3, e5m2, e3m2, e2m3, e2m1], b in [e4m3, e5m2, e3m2, e2m3, e2m1] => instructions! {
    /// `c + a * b`, for a sparse `a`.
    unsafe fn @[mma_sp_ordered_metadata_m16n8k64_kind_f8f6f4_ @total _ @a _ @b _ @total](c: @C, a: Four, b: Four, metadata: u32, selector: u32) -> @C
        = @[mma_narrow_sparse_m16n8k64_ @total _ @a _ @b](a, b, c, metadata, selector);
});

each!(scale in [ue8m0, ue4m3] => instructions! {
    /// `c + a * b`, with two elements to a byte. There is a `ue8m0` for each 32 (MXFP4), or a `ue4m3` for each 16 (NVFP4).
    unsafe fn @[mma_m16n8k64_scaled_f32_e2m1_e2m1_ @scale](c: [f32; 4], a: Four, b: Two, of_a: Scales, of_b: Scales) -> [f32; 4]
        = @[mma_narrow_m16n8k64_f32_e2m1_e2m1_ @scale](a, b, c, of_a, of_b);
    /// The same for a sparse `a`, where each scale covers twice as much of K.
    unsafe fn @[mma_sp_ordered_metadata_m16n8k128_scaled_f32_e2m1_e2m1_ @scale](c: [f32; 4], a: Four, b: Four, metadata: u32, selector: u32, of_a: Scales, of_b: Scales) -> [f32; 4]
        = @[mma_narrow_sparse_m16n8k128_f32_e2m1_e2m1_ @scale](a, b, c, metadata, selector, of_a, of_b);
});

each!((count, Words) in [(x1, u32), (x2, Two), (x4, Four)], form in [b4x16_p64, b6x16_p32] => instructions! {
    /// Loads matrices of 8 rows, each of 16 packed elements, and gives every element a byte. All of Blackwell has it.
    unsafe fn @[ldmatrix_m8n16_ @count _b8x16_ @form](row: *const u8) -> @Words;
});

each!((count, Words) in [(x1, Two), (x2, Four)], form in [b8, b8x16_b4x16_p64, b8x16_b6x16_p32] => instructions! {
    /// Loads and transposes matrices of 16 x 16 bytes, or of packed elements. All of Blackwell has it.
    unsafe fn @[ldmatrix_m16n16_ @count _trans_ @form](row: *const u8) -> @Words;
});
