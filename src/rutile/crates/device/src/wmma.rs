//! Matrix products of one warp, on fragments in its registers. The layouts are those of `mma.sync` in the PTX manual.
//!
//! A name has the shape, the type of the totals, that of A, and that of B if it differs. Integer totals wrap, or with
//! `satfinite` stop at their limits. Totals in `f16` come in pairs.
//!
//! A sparse product, `mma_sp`, takes only half of A: two of each four elements along K, one of each two of `tf32`, and two
//! of each four pairs of 4-bit integers. `metadata` says which, and the constant `selector` which lanes give that.
//!
//! # Safety
//! All 32 lanes call these together. The address of a row is in shared memory, and a multiple of 16 bytes.

mod narrow;

use cuda_macros::each;
pub use narrow::*;

type Two = [u32; 2];
type Four = [u32; 4];

/// Each row has a shape, and the registers of the totals, A and B. `kinds` are parts of our names and of the table's.
macro_rules! products {
    (dense $total:ident: $shapes:tt $kinds:tt $forms:tt) => {
        each!((shape, C, A, B) in $shapes, (name, kind) in $kinds, (form, entry) in $forms => instructions! {
            /// `c + a * b`.
            unsafe fn @[mma_ @shape _ $total _ @name @form](c: @C, a: @A, b: @B) -> @C = @[mma_ @shape _ @kind @entry](a, b, c);
        });
    };
    (sparse $total:ident: $shapes:tt $kinds:tt $forms:tt) => {
        each!(
            (order, sparse) in [("", _sparse), (_ordered_metadata, _sparse_ordered)],
            (shape, C, A, B) in $shapes, (name, kind) in $kinds, (form, entry) in $forms => instructions! {
                /// `c + a * b`, for a sparse `a`.
                unsafe fn @[mma_sp @order _ @shape _ $total _ @name @form](c: @C, a: @A, b: @B, metadata: u32, selector: u32) -> @C
                    = @[mma_ @shape _ @kind @entry @sparse](a, b, c, metadata, selector);
            }
        );
    };
}

macro_rules! families {
    ($($total:ident $kinds:tt $forms:tt: $($density:ident $shapes:tt),*;)*) => {
        $($(products!($density $total: $shapes $kinds $forms);)*)*
    };
}

families! {
    f32 [(f16, f16_f16), (bf16, bf16_bf16)] [("", "")]:
        dense [(m16n8k8, [f32; 4], Two, u32), (m16n8k16, [f32; 4], Four, Two)],
        sparse [(m16n8k16, [f32; 4], Two, Two), (m16n8k32, [f32; 4], Four, Four)];
    f16 [(f16, f16_f16)] [("", _half)]:
        dense [(m16n8k8, Two, Two, u32), (m16n8k16, Two, Four, Two)],
        sparse [(m16n8k16, Two, Two, Two), (m16n8k32, Two, Four, Four)];
    f32 [(tf32, tf32_tf32)] [("", "")]:
        dense [(m16n8k4, [f32; 4], Two, u32), (m16n8k8, [f32; 4], Four, Two)],
        sparse [(m16n8k8, [f32; 4], Two, Two), (m16n8k16, [f32; 4], Four, Four)];
    f32 [(e4m3, e4m3_e4m3), (e5m2, e5m2_e5m2), (e4m3_e5m2, e4m3_e5m2), (e5m2_e4m3, e5m2_e4m3)] [("", "")]:
        dense [(m16n8k16, [f32; 4], Two, u32), (m16n8k32, [f32; 4], Four, Two)],
        sparse [(m16n8k64, [f32; 4], Four, Four)];
    f16 [(e4m3, e4m3_e4m3), (e5m2, e5m2_e5m2), (e4m3_e5m2, e4m3_e5m2), (e5m2_e4m3, e5m2_e4m3)] [("", _half)]:
        dense [(m16n8k16, Two, Two, u32), (m16n8k32, Two, Four, Two)];
    s32 [(s8, s8_s8), (u8, u8_u8), (s8_u8, s8_u8), (u8_s8, u8_s8)] [("", ""), (_satfinite, _satfinite)]:
        dense [(m8n8k16, [i32; 2], u32, u32), (m16n8k16, [i32; 4], Two, u32), (m16n8k32, [i32; 4], Four, Two)],
        sparse [(m16n8k32, [i32; 4], Two, Two), (m16n8k64, [i32; 4], Four, Four)];
    s32 [(s4, s4_s4), (u4, u4_u4), (s4_u4, s4_u4), (u4_s4, u4_s4)] [("", ""), (_satfinite, _satfinite)]:
        dense [(m8n8k32, [i32; 2], u32, u32), (m16n8k32, [i32; 4], Two, u32), (m16n8k64, [i32; 4], Four, Two)],
        sparse [(m16n8k64, [i32; 4], Two, Two), (m16n8k128, [i32; 4], Four, Four)];
    s32 [(b1, b1_b1)] [(_xor_popc, _xor), (_and_popc, _and)]:
        dense [(m8n8k128, [i32; 2], u32, u32), (m16n8k128, [i32; 4], Two, u32), (m16n8k256, [i32; 4], Four, Two)];
}

// Other names for the products of FP8.
each!(total in [f32, f16], shape in [m16n8k16, m16n8k32], (short, both) in [(e4m3, e4m3_e4m3), (e5m2, e5m2_e5m2), (e4m3_e5m2, e4m3_e5m2), (e5m2_e4m3, e5m2_e4m3)] =>
    pub use @[mma_ @shape _ @total _ @short] as @[mma_ @shape _fp8_ @total _ @both];
);
each!(total in [f32, f16], kind in [e4m3, e5m2] => pub use @[mma_m16n8k32_ @total _ @kind] as @[mma_m16n8k32_ @total _ @kind _ @kind];);

each!((shape, C, A, B) in [
    (m8n8k4, [f64; 2], f64, f64), (m16n8k4, [f64; 4], [f64; 2], f64), (m16n8k8, [f64; 4], [f64; 4], [f64; 2]),
    (m16n8k16, [f64; 4], [f64; 8], [f64; 4]),
] => instructions! {
    /// `c + a * b`. The shapes of 16 rows need sm_90.
    unsafe fn @[mma_ @shape _f64](c: @C, a: @A, b: @B) -> @C = @[mma_ @shape _f64_f64](a, b, c);
});

instructions! {
    /// Transposes an 8 x 8 fragment of 16-bit elements.
    unsafe fn movmatrix_trans_b16(fragment: u32) -> u32;
}

each!((count, Fragments) in [(1, u32), (2, [u32; 2]), (4, [u32; 4])], form in ["", _trans] => instructions! {
    /// Loads 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` names row `r` of matrix `m`.
    unsafe fn @[ldmatrix_x @count @form](row: *const u32) -> @Fragments;
    /// The reverse of `ldmatrix`. It needs sm_90.
    unsafe fn @[stmatrix_x @count @form](row: *mut u32, fragments: @Fragments);
});
