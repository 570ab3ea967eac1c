//! Matrix products of one warp, on fragments in its registers. The layouts are those of `mma.sync` in the PTX manual.
//!
//! # Safety
//! All 32 lanes call these together. The address of a row is in shared memory, and a multiple of 16 bytes.

use cuda_macros::each;

each!((shape, kind, name, depth) in [
    (m16n8k16, f16_f16, f16, 2), (m16n8k16, bf16_bf16, bf16, 2), (m16n8k8, tf32_tf32, tf32, 2),
    (m16n8k8, f16_f16, f16, 1), (m16n8k8, bf16_bf16, bf16, 1), (m16n8k4, tf32_tf32, tf32, 1),
    (m16n8k32, e4m3_e4m3, e4m3, 2), (m16n8k32, e5m2_e5m2, e5m2, 2),
    (m16n8k32, e4m3_e5m2, e4m3_e5m2, 2), (m16n8k32, e5m2_e4m3, e5m2_e4m3, 2),
] => instructions! {
    /// `c + a * b`.
    unsafe fn @[mma_ @shape _f32_ @name](c: [f32; 4], a: [u32; @depth + @depth], b: [u32; @depth]) -> [f32; 4]
        = @[mma_ @shape _ @kind](a, b, c);
});

each!((shape, depth) in [(m16n8k32, 2), (m16n8k16, 1)], (kind, name) in [(s8_s8, s8), (u8_u8, u8), (s8_u8, s8_u8), (u8_s8, u8_s8)] =>
    instructions! {
        /// `c + a * b`, wrapping.
        unsafe fn @[mma_ @shape _s32_ @name](c: [i32; 4], a: [u32; @depth + @depth], b: [u32; @depth]) -> [i32; 4]
            = @[mma_ @shape _ @kind](a, b, c);
    }
);

instructions! {
    /// `c + a * b`.
    unsafe fn mma_m8n8k4_f64(c: [f64; 2], a: f64, b: f64) -> [f64; 2];
    /// Transposes an 8 x 8 fragment of 16-bit elements.
    unsafe fn movmatrix_trans_b16(fragment: u32) -> u32;
}

each!((count, Fragments) in [(1, u32), (2, [u32; 2]), (4, [u32; 4])], form in ["", _trans] => instructions! {
    /// Loads 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` names row `r` of matrix `m`.
    unsafe fn @[ldmatrix_x @count @form](row: *const u32) -> @Fragments;
    /// The reverse of `ldmatrix`. It needs sm_90.
    unsafe fn @[stmatrix_x @count @form](row: *mut u32, fragments: @Fragments);
});
